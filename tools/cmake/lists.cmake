# Reads the lists of the Makefile, so that each stands once. It needs no make.

set(moth_makefiles "")
foreach(file Makefile tools/selection/build.mk tools/selection/needs.mk)
  file(READ "${PROJECT_SOURCE_DIR}/${file}" text)
  string(APPEND moth_makefiles "\n${text}")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${file}")
endforeach()
string(REGEX REPLACE "\\\\\r?\n" " " moth_makefiles "${moth_makefiles}")

# Sets `out` to the files of the project that match the patterns. `how` is GLOB or GLOB_RECURSE.
function(moth_files out how)
  string(REGEX REPLACE "[][*?]" "[\\0]" root "${PROJECT_SOURCE_DIR}")
  list(TRANSFORM ARGN PREPEND "${root}/")
  file(${how} found RELATIVE "${PROJECT_SOURCE_DIR}" CONFIGURE_DEPENDS ${ARGN})
  set(${out} "${found}" PARENT_SCOPE)
endfunction()

# Sets the variable of this name to the words of make's, or to the files if that is one $(wildcard). A reference to
# another variable is left out. The optional second argument names another variable to set, and allows make to lack it.
function(moth_read name)
  string(REPLACE "." "\\." pattern "${name}")
  set(words "")
  if(moth_makefiles MATCHES "\n${pattern} :?= ([^\r\n]*)")
    string(REGEX REPLACE "\\$\\([A-Z_]+\\)" "" text "${CMAKE_MATCH_1}")
    string(REGEX REPLACE "^\\$\\(wildcard ([^$]*)\\)$" "\\1" plain "${text}")
    if(plain MATCHES "[$]")
      message(FATAL_ERROR "Moth: CMake cannot read ${name} of the Makefile, which must be a plain list: ${text}")
    endif()
    string(REGEX MATCHALL "[^ \t]+" words "${plain}")
    if(NOT plain STREQUAL text)
      moth_files(words GLOB ${words})
    endif()
  elseif(ARGC EQUAL 1)
    message(FATAL_ERROR "Moth: the Makefile has no list ${name}")
  endif()
  list(GET ARGV -1 out)
  set(${out} "${words}" PARENT_SCOPE)
endfunction()
