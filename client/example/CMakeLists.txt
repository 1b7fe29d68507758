# Builds the example against an installed libthrong. Use throng::static to link it in.
cmake_minimum_required(VERSION 3.21)
project(hello LANGUAGES C)
find_package(throng 0.1 REQUIRED)
add_executable(hello hello.c)
target_link_libraries(hello PRIVATE throng::throng)
