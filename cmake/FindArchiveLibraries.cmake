# Defines `archive_libraries`, with which exports are read and written: zip files and JSON.

# Not minizip: Debian 12's 1.1 cannot read zip64, which a file over 2 GiB needs.
find_library(LIBZIP_LIBRARY zip)
find_path(LIBZIP_INCLUDE_DIR zip.h)
find_package(nlohmann_json 3.10 CONFIG QUIET)
if(NOT LIBZIP_LIBRARY OR NOT LIBZIP_INCLUDE_DIR OR NOT nlohmann_json_FOUND)
  message(FATAL_ERROR
    "Tremula needs the development files of libzip and nlohmann's JSON. On Debian or Ubuntu, run\n"
    "    sudo apt-get install libzip-dev nlohmann-json3-dev")
endif()

add_library(archive_libraries INTERFACE)
target_include_directories(archive_libraries SYSTEM INTERFACE ${LIBZIP_INCLUDE_DIR})
target_link_libraries(archive_libraries INTERFACE ${LIBZIP_LIBRARY} nlohmann_json::nlohmann_json)
