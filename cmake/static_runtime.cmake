# Defines `runtime_static`, libferrule_runtime.a. Its one object holds the runtime and what that uses
# of libstdc++ and libgcc, and only ferrule_* is global in it. So a C linker is enough, and a C++
# host's own libstdc++ neither clashes with this one nor replaces it.

set(header ${PROJECT_SOURCE_DIR}/include/ferrule/runtime.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${header})
file(READ ${header} declarations)
string(REGEX MATCHALL "\nFERRULE_API [^(]*" roots "${declarations}")
list(TRANSFORM roots REPLACE "^[^(]*[ *\n](ferrule_[a-z0-9_]+)$" "-Wl,--undefined=\\1")

set(script ${CMAKE_CURRENT_LIST_DIR}/static_runtime.ld)
set(object ${PROJECT_BINARY_DIR}/ferrule_runtime.o)
add_custom_command(
  OUTPUT ${object} DEPENDS ferrule_runtime ${script} ${FERRULE_NEWER_GLIBC}
  VERBATIM COMMENT "Prelinking the runtime"
  # Section groups are dissolved, or the host's linker would swap them for its own of the same name.
  COMMAND ${CMAKE_CXX_COMPILER} -fuse-ld=bfd -r -nostdlib -o ${object} -T ${script} ${roots}
          -Wl,--gc-sections,--force-group-allocation,-z,noexecstack
          -Wl,--whole-archive $<TARGET_FILE:ferrule_runtime> -Wl,--no-whole-archive
          ${FERRULE_NEWER_GLIBC}
          -Wl,--start-group -l:libstdc++.a -l:libgcc_eh.a -l:libgcc.a -Wl,--end-group
  # GCC's "unique" symbols can be made local only once they are weak.
  COMMAND ${CMAKE_OBJCOPY} --wildcard --weaken-symbol=_Z* ${object}
  COMMAND ${CMAKE_OBJCOPY} --wildcard --keep-global-symbol=ferrule_* ${object}
  COMMAND ${CMAKE_OBJCOPY} --strip-unneeded ${object})

add_library(runtime_static STATIC ${object})
set_target_properties(runtime_static PROPERTIES LINKER_LANGUAGE C OUTPUT_NAME ferrule_runtime
                      ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/static)
# Before glibc 2.34, threads and dlopen had libraries of their own. The private unwinder finds frames only
# through their index, which `cc -static` leaves out unless asked.
target_link_libraries(runtime_static INTERFACE m ${CMAKE_DL_LIBS} -pthread -Wl,--eh-frame-hdr)
