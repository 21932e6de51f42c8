# One executable, <folder>_tests, for each folder here. It links the component of the same name, or
# the whole compiler if there is none, and whatever is listed below.

find_package(GTest REQUIRED)

set(passes_needs ferrule_ops)
set(kernel_needs ferrule_codegen)

file(GLOB folders CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *)
foreach(folder IN LISTS folders)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cpp ${folder}/*.c)
  if(NOT sources)
    continue()
  endif()
  set(component ferrule_${folder})
  if(NOT TARGET ${component})
    set(component ferrule_compiler)
  endif()
  add_executable(${folder}_tests ${sources})
  target_include_directories(${folder}_tests PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  # Optimising GoogleTest's templates takes longer than running the tests.
  target_compile_options(${folder}_tests PRIVATE -O0)
  target_link_libraries(${folder}_tests
                        PRIVATE ${component} ${${folder}_needs} GTest::gmock GTest::gtest_main)
  # A precompiled header is for one language.
  list(FILTER sources INCLUDE REGEX "\\.c$")
  set_source_files_properties(${sources} PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
  ferrule_sanitize(${folder}_tests)
  ferrule_precompile(${folder}_tests tests)
  add_test(NAME ${folder} COMMAND ${folder}_tests)
endforeach()

# The interpreter that schedules are compared with would otherwise take most of the tests' time.
set_source_files_properties(compiler/reference.cpp PROPERTIES
                            COMPILE_OPTIONS "-O2;-fno-sanitize=all" SKIP_PRECOMPILE_HEADERS ON)

# scripts/fuzz.sh builds these itself. The target gives clang-tidy their commands.
file(GLOB fuzz_sources CONFIGURE_DEPENDS ../fuzz/*.cpp)
add_library(fuzz_targets OBJECT EXCLUDE_FROM_ALL ${fuzz_sources})
target_link_libraries(fuzz_targets PRIVATE ferrule_ops ferrule_runtime ferrule_schema)
