# The first example again, for projects that use CMake.
cmake_minimum_required(VERSION 3.10)
project(ringbell_examples C)

find_package(ringbell 0.1 REQUIRED)

add_executable(first_write first_write.c)
target_link_libraries(first_write PRIVATE ringbell::ringbell)

add_executable(first_write_static first_write.c)
target_link_libraries(first_write_static PRIVATE ringbell::static)
