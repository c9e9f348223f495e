cmake_minimum_required(VERSION 3.24)
project(tremula VERSION 0.1.0 LANGUAGES C CXX)  # LLVM's package file needs C

option(TREMULA_TESTS "Build the engine's tests and tools" OFF)
option(TREMULA_PORTABLE "Build a wheel for other machines, with the texts in TREMULA_LICENCES" OFF)
# The compiler and clang-tidy then read the headers only once for each folder.
option(CMAKE_UNITY_BUILD "Compile each folder as one file" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
find_program(CMAKE_CXX_COMPILER_LAUNCHER ccache)
if(NOT CMAKE_CXX_COMPILER_LAUNCHER)
  unset(CMAKE_CXX_COMPILER_LAUNCHER CACHE)
endif()

include(cmake/FindLLVM19.cmake)
include(cmake/FindHwloc.cmake)
include(cmake/FindArchiveLibraries.cmake)
find_package(Threads REQUIRED)
add_link_options(LINKER:--build-id)  # the disk cache tells builds apart by it

# One library for each folder of src/, linked only to the folders that it may use.
function(tremula_layer name)
  file(GLOB sources CONFIGURE_DEPENDS src/${name}/*.cpp)
  add_library(tremula_${name} STATIC ${sources})
  target_include_directories(tremula_${name} PUBLIC src)
  target_compile_options(tremula_${name} PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
  list(TRANSFORM ARGN PREPEND tremula_)
  target_link_libraries(tremula_${name} PUBLIC ${ARGN})
endfunction()

tremula_layer(ir)
tremula_layer(target)
tremula_layer(step ir)
tremula_layer(kernel ir)
tremula_layer(routines ir)
tremula_layer(schedule kernel target)
tremula_layer(passes schedule)
tremula_layer(plan schedule routines)
tremula_layer(lower plan)
tremula_layer(codegen plan)
tremula_layer(runtime plan)
tremula_layer(stablehlo ir)
tremula_layer(compiler stablehlo step passes lower codegen runtime)
tremula_layer(export compiler)
target_link_libraries(tremula_export PRIVATE archive_libraries llvm_jit)
target_link_libraries(tremula_codegen PRIVATE llvm_jit)
target_link_libraries(tremula_target PRIVATE hwloc ${CMAKE_DL_LIBS} PUBLIC Threads::Threads)
set_source_files_properties(src/runtime/peak.cpp src/routines/triangular.cpp
                            PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)
set_source_files_properties(src/routines/twister.cpp PROPERTIES COMPILE_OPTIONS -O3)  # to vectorise

if(TREMULA_TESTS OR NOT SKBUILD)
  include(cmake/Library.cmake)
endif()

if(SKBUILD)
  find_package(Python 3.10 REQUIRED
               COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
  find_package(nanobind CONFIG REQUIRED)
  file(GLOB sources CONFIGURE_DEPENDS src/bindings/*.cpp)
  # A guard and a launcher run in each call, so speed counts for more than size.
  nanobind_add_module(_engine STABLE_ABI NB_STATIC NB_SUPPRESS_WARNINGS NOSTRIP NOMINSIZE ${sources})
  add_library(old_glibc OBJECT src/portable/old_glibc.cpp)
  target_link_libraries(_engine PRIVATE tremula_export old_glibc)
  # TensorFlow and Triton bring their own LLVM, which must never meet ours.
  target_link_options(_engine PRIVATE LINKER:--exclude-libs,ALL LINKER:--gc-sections)
  if(TREMULA_PORTABLE)
    target_link_options(_engine PRIVATE -static-libstdc++)
    install(DIRECTORY ${TREMULA_LICENCES}/ DESTINATION ${SKBUILD_METADATA_DIR}/licenses)
  endif()
  install(TARGETS _engine LIBRARY DESTINATION tremula)
  nanobind_add_stub(engine_stub MODULE _engine OUTPUT _engine.pyi DEPENDS _engine
                    PYTHON_PATH $<TARGET_FILE_DIR:_engine>)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_engine.pyi DESTINATION tremula)
  install(FILES python/tremula.pth DESTINATION .)
endif()

if(TREMULA_TESTS)
  add_executable(tremula-opt src/tools/opt.cpp)
  target_link_libraries(tremula-opt PRIVATE tremula_compiler)

  find_package(GTest REQUIRED)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS tests/engine/*.cpp)
  add_executable(engine_tests ${sources})
  llvm_map_components_to_libnames(arm_back_end AArch64CodeGen)
  target_sources(engine_tests PRIVATE src/capi/capi.cpp)  # or it would have two of LLVM
  target_include_directories(engine_tests PRIVATE include)
  target_include_directories(engine_tests SYSTEM PRIVATE ${DLPACK_INCLUDE_DIR})
  target_link_libraries(engine_tests PRIVATE tremula_export llvm_jit ${arm_back_end} GTest::gtest_main)

  # Only for clang-tidy. The tests build it against the installed library.
  add_library(example OBJECT EXCLUDE_FROM_ALL examples/cpp/fashion_mnist.cpp)
  target_link_libraries(example PRIVATE tremula)
endif()
