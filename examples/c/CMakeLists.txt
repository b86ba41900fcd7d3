cmake_minimum_required(VERSION 3.21)
project(digits C)

find_package(trainexport REQUIRED)
add_executable(train train.c)
target_link_libraries(train PRIVATE trainexport::trainexport)
