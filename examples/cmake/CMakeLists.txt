# A game and its plugin, which fetch Moth and build only what they use.
# usage: cmake -S . -B build -DMOTH_REPOSITORY=URL && cmake --build build && build/game build/libdamp.so
cmake_minimum_required(VERSION 3.21)
project(game C)

find_package(PkgConfig REQUIRED)
pkg_check_modules(LUAJIT REQUIRED IMPORTED_TARGET luajit)

include(FetchContent)
set(MOTH_SMALL ON)
set(MOTH_OPS "mul ne")
set(MOTH_DTYPES float32)
set(MOTH_LUAJIT PkgConfig::LUAJIT)
FetchContent_Declare(moth GIT_REPOSITORY ${MOTH_REPOSITORY} GIT_TAG main)
FetchContent_MakeAvailable(moth)

add_executable(game game.c)
target_link_libraries(game Moth::moth PkgConfig::LUAJIT)

add_library(damp MODULE damp.c)
target_link_libraries(damp Moth::plugin)
