cmake_minimum_required(VERSION 3.16)
project(predict LANGUAGES C)

find_package(ferrule 0.1 REQUIRED)

add_executable(predict predict.c)
set_target_properties(predict PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_link_libraries(predict PRIVATE ferrule::runtime)
