# The library, for add_subdirectory and FetchContent; see docs/embedding.md. Its lists come from the Makefile.
#
#   Moth::moth         the shared library
#   Moth::moth_static  the static one, but for Windows and macOS
#   Moth::plugin       what a native library links
cmake_minimum_required(VERSION 3.21)

file(STRINGS src/moth.h version REGEX "^#define MOTH_VERSION ")
string(REGEX MATCH "[0-9.]+" version "${version}")
project(Moth VERSION ${version} LANGUAGES C)

if(MSVC OR NOT CMAKE_C_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "Moth is written in GNU C, and needs GCC or Clang. With another compiler, link the library that "
    "one of those has built; see docs/installing.md.")
endif()

include(CheckSymbolExists)
include(tools/cmake/lists.cmake)
include(tools/cmake/selection.cmake)

# ---- Compiling ----

# The host's build type does not apply, as unoptimised kernels are too slow even to debug a game with.
set(MOTH_CFLAGS "" CACHE STRING "How Moth is optimised; by default -O3, or -Os with MOTH_SMALL")
option(MOTH_LTO "With GCC on ELF, optimise Moth as a whole" ON)

separate_arguments(optimise NATIVE_COMMAND "${MOTH_CFLAGS}")
if(MOTH_CFLAGS STREQUAL "")
  set(optimise $<IF:$<BOOL:${MOTH_SMALL}>,-Os,-O3>)
  set(optimise_loops $<IF:$<BOOL:${MOTH_SMALL}>,-O2,-O3>)
else()
  set(optimise_loops ${optimise})
endif()

string(COMPARE EQUAL "${CMAKE_EXECUTABLE_FORMAT}" ELF is_elf)
string(COMPARE EQUAL "${CMAKE_C_COMPILER_ID}" GNU is_gcc)
set(lto -fno-lto)
if(MOTH_LTO AND is_elf AND is_gcc)
  set(lto -flto=auto)
  if(MOTH_SMALL)
    list(APPEND lto -flto-partition=1to1)
  elseif(MOTH_IS_FOR_X86_64)
    list(APPEND lto -mstringop-strategy=libcall)
  endif()
endif()

moth_read(LANGUAGE)
list(FILTER LANGUAGE EXCLUDE REGEX "^-I")

# These options come after the host's, whose warnings, fast math and settings for CMake then do not apply.
function(moth_compile target)
  string(JOIN " " options -w ${ARGN} -fno-fast-math ${LANGUAGE} -ffunction-sections -fdata-sections)
  target_compile_options(${target} PRIVATE "SHELL:${options}")
  target_include_directories(${target} BEFORE PRIVATE src backends)
  set_target_properties(${target} PROPERTIES C_STANDARD 11 C_EXTENSIONS OFF C_VISIBILITY_PRESET hidden
    POSITION_INDEPENDENT_CODE ON UNITY_BUILD OFF EXCLUDE_FROM_ALL ON)
endfunction()

set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)
foreach(config IN LISTS CMAKE_BUILD_TYPE CMAKE_CONFIGURATION_TYPES)
  string(TOUPPER ${config} config)
  set(CMAKE_INTERPROCEDURAL_OPTIMIZATION_${config} OFF)
endforeach()

file(CONFIGURE OUTPUT selection.h CONTENT "${SELECTION}" @ONLY)
set(objects "")

function(moth_objects target)
  cmake_parse_arguments(PARSE_ARGV 1 own "" "" "FILES;OPTIONS")
  add_library(${target} OBJECT ${own_FILES})
  moth_compile(${target} ${own_OPTIONS} "$<${is_elf}:-fno-semantic-interposition -fno-plt>")
  target_compile_options(${target} PRIVATE "SHELL:-include \"${PROJECT_BINARY_DIR}/selection.h\"")
  set(objects ${objects} $<TARGET_OBJECTS:${target}> PARENT_SCOPE)
endfunction()

# A Lua error unwinds through the binding's frames, and through no others.
if(MOTH_SMALL AND is_elf)
  set(unwound ${SOURCES} ${LOOPS})
  list(FILTER unwound EXCLUDE REGEX "^src/lua/")
  set_source_files_properties(${unwound} PROPERTIES COMPILE_OPTIONS "-fno-asynchronous-unwind-tables;-fno-unwind-tables")
endif()

if(EMBEDDED)
  include(tools/cmake/scripts.cmake)
endif()

moth_objects(moth_objects FILES ${SOURCES} OPTIONS ${optimise} ${lto})
if(EMBEDDED)
  target_link_libraries(moth_objects PRIVATE ${MOTH_LUAJIT})
endif()

foreach(level IN LISTS SIMD)
  if(level STREQUAL "portable")
    set(flags "")
    if(avx2 IN_LIST SIMD AND MOTH_CFLAGS STREQUAL "")
      set(flags -O2 -ftree-vectorize)
    endif()
  else()
    moth_read(SIMD_FLAGS_${level} flags)
  endif()
  if(WIN32 AND is_gcc) # It does not align the stack for the wide vectors that it keeps there.
    list(APPEND flags -Wa,-muse-unaligned-vector-move)
  endif()
  moth_objects(moth_${level} FILES ${LOOPS} OPTIONS ${optimise_loops} -fno-lto -DLEVEL=${level} ${flags})
  add_dependencies(moth_objects moth_${level})
endforeach()

# Debian's OpenMP build is preferred, as it starts no threads as it loads. Without a path, Moth seeks the library's name.
if(BLAS AND is_elf AND NOT CMAKE_CROSSCOMPILING)
  find_library(MOTH_OPENBLAS libopenblas.so.0 PATH_SUFFIXES openblas-openmp)
  if(MOTH_OPENBLAS)
    set_source_files_properties(backends/cpu/blas.c PROPERTIES COMPILE_DEFINITIONS "BLAS_PATH=\"${MOTH_OPENBLAS}\"")
  endif()
endif()

include(tools/cmake/companions.cmake)

# ---- Linking ----

add_library(moth_plugin INTERFACE)
add_library(Moth::plugin ALIAS moth_plugin)

# The other headers of src are private, and their names must not hide a host's.
configure_file(src/moth.h include/moth.h COPYONLY)
set(header "${PROJECT_BINARY_DIR}/include")
target_include_directories(moth_plugin SYSTEM INTERFACE "${header}")

if(is_elf)
  # As in the Makefile, the library is one object. Its references to Lua are weak, and what it hides is local.
  set(whole "${PROJECT_BINARY_DIR}/moth.o")
  separate_arguments(host_flags NATIVE_COMMAND "${CMAKE_C_COMPILER_ARG1} ${CMAKE_C_FLAGS}")
  add_custom_command(OUTPUT "${whole}"
    COMMAND ${CMAKE_C_COMPILER} ${host_flags} $<$<BOOL:${CMAKE_C_COMPILER_TARGET}>:--target=${CMAKE_C_COMPILER_TARGET}> -w
      ${optimise} -fno-fast-math ${LANGUAGE} -ffunction-sections -fdata-sections -fPIC ${lto}
      $<${is_gcc}:-flinker-output=nolto-rel> -r -Wl,--unique -nostdlib ${objects} -o "${whole}"
    COMMAND ${CMAKE_OBJCOPY} --localize-hidden --wildcard --weaken-symbol=lua_* --weaken-symbol=luaL_* "${whole}"
    DEPENDS ${objects} COMMAND_EXPAND_LISTS VERBATIM)
  add_custom_target(moth_whole DEPENDS "${whole}")
  add_dependencies(moth_whole moth_objects)

  add_library(moth SHARED "${whole}")
  add_library(moth_static STATIC "${whole}")
  add_library(Moth::moth_static ALIAS moth_static)
  foreach(library moth moth_static)
    add_dependencies(${library} moth_whole)
    set_target_properties(${library} PROPERTIES OUTPUT_NAME moth LINKER_LANGUAGE C)
    target_link_libraries(${library} PRIVATE -pthread m ${CMAKE_DL_LIBS})
  endforeach()
  target_include_directories(moth_static SYSTEM INTERFACE "${header}")
  # The library is never unloaded, since its threads would outlive it.
  target_link_options(moth PRIVATE LINKER:--gc-sections,-z,nodelete)
  if(MOTH_SMALL)
    target_link_options(moth PRIVATE -s LINKER:-z,noseparate-code)
  endif()
else()
  add_library(moth SHARED ${objects})
  if(WIN32)
    set_target_properties(moth PROPERTIES PREFIX "")
    target_link_options(moth PRIVATE -static-libgcc LINKER:--gc-sections)
    target_link_libraries(moth PRIVATE "$<$<BOOL:${EMBEDDED}>:${MOTH_LUAJIT}>")
    target_link_libraries(moth_plugin INTERFACE moth)
  else() # The host gives LuaJIT's functions to Moth, and Moth's to a plugin, as they load.
    target_link_options(moth PRIVATE LINKER:-dead_strip,-undefined,dynamic_lookup)
    target_link_options(moth_plugin INTERFACE LINKER:-undefined,dynamic_lookup)
  endif()
endif()

add_library(Moth::moth ALIAS moth)
target_include_directories(moth SYSTEM INTERFACE "${header}")

# A host builds only what it links.
if(NOT PROJECT_IS_TOP_LEVEL)
  set_property(DIRECTORY PROPERTY EXCLUDE_FROM_ALL ON)
endif()
