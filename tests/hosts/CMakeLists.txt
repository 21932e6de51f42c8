# Hosts of an installed Ferrule; tests/python/test_hosts.py builds and runs them.
cmake_minimum_required(VERSION 3.16)
project(hosts LANGUAGES C CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)
add_compile_options(-Wall -Wextra -Wpedantic -Werror)
# CMake would otherwise hide the warnings of Ferrule's headers.
set(CMAKE_NO_SYSTEM_FROM_IMPORTED ON)

find_package(ferrule 0.1 REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(shared REQUIRED IMPORTED_TARGET ferrule)
pkg_check_modules(static REQUIRED ferrule-static)

add_subdirectory(../../examples/c example)

foreach(abi 0 1)
  add_library(abi${abi} OBJECT host.cpp)
  target_compile_definitions(abi${abi} PRIVATE _GLIBCXX_USE_CXX11_ABI=${abi})
  target_link_libraries(abi${abi} PRIVATE ferrule::runtime)
  foreach(host cmake-shared cmake-static pkgconfig-shared pkgconfig-static)
    add_executable(abi${abi}-${host} $<TARGET_OBJECTS:abi${abi}>)
  endforeach()
  target_link_libraries(abi${abi}-cmake-shared PRIVATE ferrule::runtime)
  # Two copies of libstdc++ and of the unwinder then lie in one program.
  target_link_libraries(abi${abi}-cmake-static
                        PRIVATE ferrule::runtime_static -static-libstdc++ -static-libgcc)
  target_link_libraries(abi${abi}-pkgconfig-shared PRIVATE PkgConfig::shared)
  target_link_libraries(abi${abi}-pkgconfig-static PRIVATE ${static_LDFLAGS})
endforeach()
