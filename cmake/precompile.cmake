# ferrule_precompile(<target> <group>): the targets of a group, which must be compiled alike, share
# one precompiled copy of standard_headers.h.
function(ferrule_precompile target group)
  # It serves only targets that define the same macros.
  target_link_libraries(${target} PRIVATE ferrule_xxhash)
  if(group STREQUAL tests)
    target_compile_definitions(${target} PRIVATE FERRULE_FOR_TESTS)
  endif()
  if(CMAKE_DISABLE_PRECOMPILE_HEADERS)  # sharing one would still make each target wait for the first
    return()
  endif()
  get_property(first GLOBAL PROPERTY ferrule_first_of_${group})
  if(first)
    target_precompile_headers(${target} REUSE_FROM ${first})
    return()
  endif()
  set_property(GLOBAL PROPERTY ferrule_first_of_${group} ${target})
  set(header ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/standard_headers.h)
  target_precompile_headers(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:${header}>)
  # The precompiled bytes differ each time, so ccache is given this to go by instead.
  file(SHA1 ${header} checksum)
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/CMakeFiles/${target}.dir)
  file(CONFIGURE OUTPUT ${folder}/cmake_pch.hxx.gch.sum CONTENT ${checksum})
endfunction()
