# With FERRULE_SYSROOT, what is shipped links against that older glibc instead of the system's. Only
# the links change, so the portable wheel holds the very objects and LLVM that the tests have run.
# A symbol that is in neither that glibc nor src/portable fails the link.

set(FERRULE_SYSROOT "" CACHE PATH "A root folder with the glibc to link against")

if(FERRULE_SYSROOT)
  if(NOT EXISTS ${FERRULE_SYSROOT}/usr/lib64/libc.so)
    message(FATAL_ERROR "FERRULE_SYSROOT must hold usr/lib64/libc.so, and ${FERRULE_SYSROOT} does not")
  endif()
  add_library(ferrule_newer_glibc OBJECT src/portable/newer_glibc.c)
  set(FERRULE_NEWER_GLIBC $<TARGET_OBJECTS:ferrule_newer_glibc>)
endif()

function(ferrule_link_against_sysroot target)
  if(NOT FERRULE_SYSROOT)
    return()
  endif()
  # The compiler would look in the system's folders first, whatever the root.
  target_link_options(${target} PRIVATE --sysroot=${FERRULE_SYSROOT} -B${FERRULE_SYSROOT}/usr/lib64
                      -L${FERRULE_SYSROOT}/usr/lib64)
  target_link_libraries(${target} PRIVATE ferrule_newer_glibc -lpthread -ldl)
endfunction()
