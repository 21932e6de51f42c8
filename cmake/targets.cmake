# The two kinds of target: a static library for each folder of src/, and the shipped libraries.

# CMake refuses a library without sources, which a folder of headers or a product would be.
set(FERRULE_EMPTY_SOURCE ${PROJECT_BINARY_DIR}/empty.cpp)
file(CONFIGURE OUTPUT ${FERRULE_EMPTY_SOURCE} CONTENT "")

# ferrule_component(<folder> <library>... [PRIVATE <library>...]) defines ferrule_<folder>.
function(ferrule_component folder)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/${folder}/*.cpp)
  if(NOT sources)
    set(sources ${FERRULE_EMPTY_SOURCE})
  endif()
  ferrule_separate_uninstrumented(sources plain)
  add_library(ferrule_${folder} STATIC ${sources})
  ferrule_sanitize(ferrule_${folder})
  if(NOT folder STREQUAL codegen)  # LLVM sets macros that change the standard headers
    ferrule_precompile(ferrule_${folder} components)
  endif()
  target_include_directories(ferrule_${folder}
                             PUBLIC ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(ferrule_${folder} PUBLIC ${ARGN})
  if(plain)
    add_library(ferrule_${folder}_plain OBJECT ${plain})
    target_link_libraries(ferrule_${folder}_plain PUBLIC ${ARGN})
    target_sources(ferrule_${folder} PRIVATE $<TARGET_OBJECTS:ferrule_${folder}_plain>)
  endif()
endfunction()

# With FERRULE_IN_PLACE, each build copies the target to this path in python/ferrule.
function(ferrule_place target file)
  if(FERRULE_IN_PLACE)
    add_custom_target(place_${target} ALL VERBATIM
                      COMMAND ${CMAKE_COMMAND} -DFROM=$<TARGET_FILE:${target}>
                              -DTO=${PROJECT_SOURCE_DIR}/python/ferrule/${file}
                              -P ${PROJECT_SOURCE_DIR}/cmake/place.cmake
                      DEPENDS ${target} COMMENT "Placing ${file} in python/ferrule")
  endif()
endfunction()

# Links a component into a library that exports only `exports` and carries its own libstdc++.
function(ferrule_product target kind component file exports)
  set(script ${PROJECT_BINARY_DIR}/${target}.map)
  file(CONFIGURE OUTPUT ${script} CONTENT "{ global: ${exports}; local: *; };\n")
  add_library(${target} ${kind} ${FERRULE_EMPTY_SOURCE})
  set_target_properties(${target} PROPERTIES
                        OUTPUT_NAME ${file} PREFIX "" SUFFIX "" LINK_DEPENDS ${script})
  target_link_libraries(${target} PRIVATE $<LINK_LIBRARY:WHOLE_ARCHIVE,ferrule_${component}>)
  # The build id is the compiler's identity in the disk cache.
  target_link_options(${target} PRIVATE -static-libstdc++ -static-libgcc
                      LINKER:--version-script=${script},--as-needed,--build-id=sha1)
  ferrule_link_against_sysroot(${target})
  ferrule_place(${target} ${file})
endfunction()
