# With FERRULE_SANITIZE, the components and their tests run under ASan and UBSan, and the first
# report ends the process. That is a second build of nearly everything, so it is made cheap: no
# optimisation and no debug information.

if(FERRULE_SANITIZE)
  add_link_options(-fsanitize=address,undefined)
endif()

function(ferrule_sanitize target)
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
