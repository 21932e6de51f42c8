# With FERRULE_SANITIZE, the components and their tests run under ASan and UBSan, and the first
# report ends the process. That is a second build of nearly everything, so it is made cheap: no
# optimisation, no debug information, and precompiled headers.

set(ferrule_standard_headers
    <algorithm> <array> <atomic> <bit> <cmath> <functional> <map> <memory> <mutex> <numeric>
    <optional> <ranges> <set> <span> <sstream> <string> <thread> <unordered_map> <variant> <vector>)
if(FERRULE_SANITIZE)
  add_link_options(-fsanitize=address,undefined)
endif()

# ferrule_sanitize(<target> <group> [<header>...]): the targets of a group share precompiled headers.
function(ferrule_sanitize target group)
  if(NOT FERRULE_SANITIZE)
    return()
  endif()
  target_compile_options(${target} PRIVATE -O0 -D_GLIBCXX_ASSERTIONS -fno-sanitize-recover=all
                         -fsanitize=address,undefined,float-cast-overflow
                         --param=asan-instrumentation-with-call-threshold=0)
  if(NOT target STREQUAL ferrule_runtime)
    # These take a quarter of the build. They stay where raw bytes are read and addresses computed.
    target_compile_options(${target} PRIVATE -fno-sanitize=null,vptr,pointer-overflow,alignment)
  endif()
  # A precompiled header serves only targets that define the same macros.
  target_link_libraries(${target} PRIVATE ferrule_xxhash)
  get_property(first GLOBAL PROPERTY ferrule_first_of_${group})
  if(first)
    target_precompile_headers(${target} REUSE_FROM ${first})
  else()
    set_property(GLOBAL PROPERTY ferrule_first_of_${group} ${target})
    list(TRANSFORM ARGN REPLACE "(.+)>" "$<$<COMPILE_LANGUAGE:CXX>:\\1$<ANGLE-R>>"
         OUTPUT_VARIABLE headers)
    target_precompile_headers(${target} PRIVATE ${headers})
  endif()
endfunction()

# Moves the sources that include LLVM or MLIR from the list `from` to the list `to`. Their inline
# functions must agree with the uninstrumented archives on how memory is poisoned.
function(ferrule_separate_uninstrumented from to)
  set(found)
  foreach(source IN LISTS ${from})
    file(STRINGS ${source} includes REGEX "^#include [<\"](llvm|mlir)/")
    if(FERRULE_SANITIZE AND includes)
      list(APPEND found ${source})
      list(REMOVE_ITEM ${from} ${source})
    endif()
  endforeach()
  set(${from} ${${from}} PARENT_SCOPE)
  set(${to} ${found} PARENT_SCOPE)
endfunction()
