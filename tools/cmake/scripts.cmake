# Writes scripts.c, which embeds the Lua modules, and adds it to SOURCES. It also finds LuaJIT, as the target MOTH_LUAJIT.

set(MOTH_LUAJIT "" CACHE STRING "The target of LuaJIT's library and headers; by default, what pkg-config finds")
set(MOTH_EMBED "" CACHE FILEPATH "For a cross build: the program of the target moth_embed, from a native build")

if(MOTH_LUAJIT STREQUAL "")
  find_package(PkgConfig QUIET)
  if(PKG_CONFIG_FOUND)
    pkg_check_modules(MOTH_SYSTEM_LUAJIT QUIET IMPORTED_TARGET luajit)
  endif()
  set(MOTH_LUAJIT PkgConfig::MOTH_SYSTEM_LUAJIT)
  if(NOT MOTH_SYSTEM_LUAJIT_FOUND)
    message(FATAL_ERROR "Moth needs LuaJIT's headers and library (on Debian: libluajit2-5.1-dev and pkg-config). "
      "Or set MOTH_LUAJIT to your own target for them, or MOTH_SCRIPTS to none.")
  endif()
elseif(NOT TARGET ${MOTH_LUAJIT})
  message(FATAL_ERROR "MOTH_LUAJIT must be a target that is defined before Moth is added, got '${MOTH_LUAJIT}'")
endif()

if(MOTH_EMBED)
  set(embed "${MOTH_EMBED}")
elseif(CMAKE_CROSSCOMPILING)
  message(FATAL_ERROR "Moth runs a program to embed its scripts. Build the target moth_embed for this machine, "
    "with the same version of LuaJIT, and set MOTH_EMBED to that file. Or set MOTH_SCRIPTS to none.")
else()
  add_executable(moth_embed tools/embed.c)
  moth_compile(moth_embed -O2)
  target_link_libraries(moth_embed PRIVATE ${MOTH_LUAJIT})
  set(embed $<TARGET_FILE:moth_embed>)
endif()

# The commands are in a script, as they are too long for the shell of Windows.
set(commands "")
macro(moth_embed_into file)
  string(JOIN "\" \"" words "${embed}" ${ARGN})
  string(APPEND commands
    "execute_process(COMMAND \"${words}\" OUTPUT_FILE \"${PROJECT_BINARY_DIR}/${file}\" COMMAND_ERROR_IS_FATAL ANY)\n")
endmacro()

set(arguments ${EMBEDDED})
set(families ${EMBEDDED})
list(FILTER families INCLUDE REGEX "^lua/builtins/[^/]*$")
list(REMOVE_ITEM families lua/builtins/init.lua)
if(families)
  moth_embed_into(index.lua --run tools/index.lua ${families})
  list(APPEND arguments "lua/builtins/support/index.lua=${PROJECT_BINARY_DIR}/index.lua")
endif()
if(MOTH_SMALL)
  list(PREPEND arguments --strip)
endif()
moth_embed_into(scripts.c ${arguments})

set(script "${PROJECT_BINARY_DIR}/embed$<CONFIG>.cmake")
file(GENERATE OUTPUT "${script}" CONTENT "${commands}")
add_custom_command(OUTPUT scripts.c COMMAND ${CMAKE_COMMAND} -P "${script}"
  DEPENDS "${script}" "${embed}" tools/index.lua ${EMBEDDED} WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}" VERBATIM)
list(APPEND SOURCES "${PROJECT_BINARY_DIR}/scripts.c")
