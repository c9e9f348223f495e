# Defines `hwloc`, which describes the machine's cores, caches and memory.

find_path(HWLOC_INCLUDE_DIR hwloc.h)
find_library(HWLOC_LIBRARY hwloc)
if(NOT HWLOC_INCLUDE_DIR OR NOT HWLOC_LIBRARY)
  message(FATAL_ERROR
    "Tremula needs the development files of hwloc 2.4 or later. On Debian or Ubuntu, run\n"
    "    sudo apt-get install libhwloc-dev")
endif()

add_library(hwloc INTERFACE)
target_include_directories(hwloc SYSTEM INTERFACE ${HWLOC_INCLUDE_DIR})
target_link_libraries(hwloc INTERFACE ${HWLOC_LIBRARY})
