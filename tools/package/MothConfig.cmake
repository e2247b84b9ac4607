# find_package(Moth) gives the targets Moth::moth, Moth::moth_static and Moth::plugin. A host of Lua links LuaJIT itself.
if(NOT TARGET Moth::moth)
  get_filename_component(_moth_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
  add_library(Moth::moth SHARED IMPORTED)
  set_target_properties(Moth::moth PROPERTIES
    IMPORTED_LOCATION "${_moth_prefix}/lib/libmoth.so"
    IMPORTED_SONAME libmoth.so
    INTERFACE_INCLUDE_DIRECTORIES "${_moth_prefix}/include")
  add_library(Moth::moth_static STATIC IMPORTED)
  set_target_properties(Moth::moth_static PROPERTIES
    IMPORTED_LOCATION "${_moth_prefix}/lib/libmoth.a"
    INTERFACE_INCLUDE_DIRECTORIES "${_moth_prefix}/include"
    INTERFACE_LINK_LIBRARIES "-pthread;m;${CMAKE_DL_LIBS}")
  add_library(Moth::plugin INTERFACE IMPORTED)
  set_target_properties(Moth::plugin PROPERTIES INTERFACE_INCLUDE_DIRECTORIES "${_moth_prefix}/include")
  unset(_moth_prefix)
endif()
