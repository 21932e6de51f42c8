# Everything that the build needs besides MLIR. All of it is headers.

find_package(Threads REQUIRED)

if(FERRULE_RUNTIME_ONLY)
  file(GLOB tvm_ffi ${PROJECT_SOURCE_DIR}/.venv/lib/python*/site-packages/tvm_ffi)
  string(CONCAT dlpack_remedy "Take it from a release of DLPack, or from conda-forge's dlpack, and set "
                              "FERRULE_DLPACK_INCLUDE to the folder that holds dlpack/dlpack.h.")
else()
  if(NOT SKBUILD AND NOT Python_EXECUTABLE AND EXISTS ${PROJECT_SOURCE_DIR}/.venv/bin/python)
    set(Python_EXECUTABLE ${PROJECT_SOURCE_DIR}/.venv/bin/python)
  endif()
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  add_library(ferrule_limited_api INTERFACE)
  target_include_directories(ferrule_limited_api SYSTEM INTERFACE ${Python_INCLUDE_DIRS})
  target_compile_definitions(ferrule_limited_api INTERFACE Py_LIMITED_API=0x030A0000)

  # Importing tvm_ffi would import torch, so only ask where it lies.
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(u.find_spec('tvm_ffi').submodule_search_locations[0])"
    OUTPUT_VARIABLE tvm_ffi OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(dlpack_remedy "Install it with:\n  ${Python_EXECUTABLE} -m pip install apache-tvm-ffi")
endif()

find_path(FERRULE_DLPACK_INCLUDE dlpack/dlpack.h NO_CACHE NO_DEFAULT_PATH
          PATHS ${tvm_ffi}/3rdparty/dlpack/include ${tvm_ffi}/include)
find_path(FERRULE_DLPACK_INCLUDE dlpack/dlpack.h NO_CACHE)
set(dlpack_version)
if(EXISTS ${FERRULE_DLPACK_INCLUDE}/dlpack/dlpack.h)
  file(STRINGS ${FERRULE_DLPACK_INCLUDE}/dlpack/dlpack.h dlpack_version
       REGEX "^#define DLPACK_MAJOR_VERSION 1$")
endif()
if(NOT dlpack_version)
  message(FATAL_ERROR "dlpack.h of DLPack 1 is missing. ${dlpack_remedy}")
endif()
add_library(ferrule_dlpack INTERFACE)
# pip's build environments have random names. Through a copy, ccache sees the same flags in each.
configure_file(${FERRULE_DLPACK_INCLUDE}/dlpack/dlpack.h third_party/dlpack/dlpack.h COPYONLY)
target_include_directories(ferrule_dlpack SYSTEM INTERFACE ${PROJECT_BINARY_DIR}/third_party)

find_path(FERRULE_XXHASH_INCLUDE xxhash.h)
if(NOT FERRULE_XXHASH_INCLUDE)
  message(FATAL_ERROR "xxhash.h is missing. Install it with:\n  sudo apt-get install libxxhash-dev")
endif()
add_library(ferrule_xxhash INTERFACE)
target_include_directories(ferrule_xxhash SYSTEM INTERFACE ${FERRULE_XXHASH_INCLUDE})
target_compile_definitions(ferrule_xxhash INTERFACE XXH_INLINE_ALL)

find_path(FERRULE_OPENCL_INCLUDE CL/cl.h)
if(NOT FERRULE_OPENCL_INCLUDE)
  message(FATAL_ERROR "CL/cl.h is missing. Install it with:\n  sudo apt-get install opencl-c-headers")
endif()
add_library(ferrule_opencl INTERFACE)
target_include_directories(ferrule_opencl SYSTEM INTERFACE ${FERRULE_OPENCL_INCLUDE})

find_path(FERRULE_JSON_INCLUDE nlohmann/json.hpp)
if(NOT FERRULE_JSON_INCLUDE)
  message(FATAL_ERROR "nlohmann/json.hpp is missing. Install it with:\n"
                      "  sudo apt-get install nlohmann-json3-dev")
endif()
add_library(ferrule_json INTERFACE)
target_include_directories(ferrule_json SYSTEM INTERFACE ${FERRULE_JSON_INCLUDE})
