cmake_minimum_required(VERSION 3.16)
project(host CXX)

find_package(Moth 0.2 REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(LUAJIT REQUIRED luajit)

include_directories(SYSTEM ${LUAJIT_INCLUDE_DIRS})
add_compile_options(-std=c++11 -Wall -Wextra -Wpedantic -Werror)

add_executable(shared host.cpp)
target_link_libraries(shared Moth::moth ${LUAJIT_LIBRARIES})

add_library(plugin MODULE ../plugins/cpp.cpp)
target_link_libraries(plugin Moth::plugin)
target_compile_options(plugin PRIVATE -Wno-missing-field-initializers)

add_executable(static host.cpp)
target_link_libraries(static Moth::moth_static -Wl,-Bstatic ${LUAJIT_LIBRARIES} -Wl,-Bdynamic)
