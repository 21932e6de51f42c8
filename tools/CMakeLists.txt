# ferrule-run is a host like any other: it sees only the public headers and the static library.

file(GLOB sources CONFIGURE_DEPENDS run/*.cpp)
# Unlike a program's own objects, a library's are compiled as the precompiled header is.
add_library(run_objects OBJECT ${sources})
ferrule_precompile(run_objects components)
target_include_directories(run_objects PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(run_objects PRIVATE ferrule_dlpack ferrule_json)
target_compile_definitions(run_objects PRIVATE FERRULE_VERSION="${PROJECT_VERSION}")
# The work is the runtime's. One lightly optimised unit takes half as long to build and to lint.
target_compile_options(run_objects PRIVATE -Og)
set_target_properties(run_objects PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

add_executable(run_tool $<TARGET_OBJECTS:run_objects>)
set_target_properties(run_tool PROPERTIES OUTPUT_NAME ferrule-run)
target_link_libraries(run_tool PRIVATE runtime_static)
target_link_options(run_tool PRIVATE -static-libstdc++ -static-libgcc LINKER:--as-needed)
ferrule_link_against_sysroot(run_tool)
ferrule_place(run_tool bin/ferrule-run)
