# Defines `llvm_jit`: LLVM 19's JIT for this machine's architecture, linked statically.

find_package(LLVM 19.1 CONFIG QUIET HINTS /usr/lib/llvm-19 /usr/lib64/llvm19)
if(NOT LLVM_FOUND)
  message(FATAL_ERROR
    "Tremula needs LLVM 19's development files. On Debian or Ubuntu, run\n"
    "    sudo apt-get install llvm-19-dev libzstd-dev zlib1g-dev\n"
    "Elsewhere, install LLVM 19 and set LLVM_DIR to its lib/cmake/llvm folder.")
endif()

llvm_map_components_to_libnames(llvm_libraries orcjit passes native)
add_library(llvm_jit INTERFACE)
target_include_directories(llvm_jit SYSTEM INTERFACE ${LLVM_INCLUDE_DIRS})
target_link_libraries(llvm_jit INTERFACE ${llvm_libraries})
