# Builds and installs libtremula, with its headers and its files for CMake and pkg-config.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

find_path(DLPACK_INCLUDE_DIR dlpack/dlpack.h)
if(NOT DLPACK_INCLUDE_DIR)
  message(FATAL_ERROR
    "libtremula needs DLPack's header. On Debian or Ubuntu, run\n"
    "    sudo apt-get install libdlpack-dev")
endif()

add_library(tremula SHARED src/capi/capi.cpp)
target_compile_options(tremula PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
target_include_directories(tremula
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
         $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_include_directories(tremula SYSTEM PUBLIC $<BUILD_INTERFACE:${DLPACK_INCLUDE_DIR}>)
target_link_libraries(tremula PRIVATE tremula_export)
# It is never unloaded, since its workers outlive the models.
target_link_options(tremula PRIVATE LINKER:--exclude-libs,ALL LINKER:--gc-sections LINKER:-z,nodelete)
set_target_properties(tremula PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)

set(package_files ${CMAKE_INSTALL_LIBDIR}/cmake/Tremula)
file(RELATIVE_PATH up_to_prefix ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_PREFIX})
configure_file(cmake/tremula.pc.in tremula.pc @ONLY)
write_basic_package_version_file(TremulaConfigVersion.cmake COMPATIBILITY AnyNewerVersion)

# A wheel has none of this.
set(component COMPONENT library)
if(SKBUILD)
  list(APPEND component EXCLUDE_FROM_ALL)
endif()
install(TARGETS tremula EXPORT Tremula LIBRARY ${component})
install(DIRECTORY include/ TYPE INCLUDE ${component})
install(EXPORT Tremula NAMESPACE Tremula:: FILE TremulaConfig.cmake DESTINATION ${package_files}
        ${component})
install(FILES ${PROJECT_BINARY_DIR}/TremulaConfigVersion.cmake DESTINATION ${package_files}
        ${component})
install(FILES ${PROJECT_BINARY_DIR}/tremula.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig
        ${component})
install(FILES LICENSE NOTICE TYPE DOC ${component})
