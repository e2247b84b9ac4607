rockspec_format = "3.0"
package = "moth"
version = "dev-1"

-- `luarocks make` builds this folder. `make rock` writes a copy of this file with a git URL, and packs it.
source = { url = "git+file://." }

description = {
  summary = "A tensor runtime that programs embed",
  detailed = "Tensors, gradients and native kernels for LuaJIT, with modes and wrappers that scripts define.",
  license = "MIT",
}

supported_platforms = { "linux" }

-- LuaJIT 2.1, whose headers pkg-config finds. A tree for Lua 5.1 serves it.
dependencies = { "lua == 5.1" }

-- LuaRocks' own CFLAGS are not passed on, as they would lower the Makefile's -O3.
build = {
  type = "make",
  build_pass = false,
  install_target = "install-rock",
  install_variables = { ROCK_LIBDIR = "$(LIBDIR)", ROCK_BINDIR = "$(BINDIR)" },
  copy_directories = { "docs" },
}
