--- Moth as others get it: installed outside the checkout by make, from a packed rock, and from a git URL.
local helpers = require("spec.support.helpers")
local short_data = require("spec.support.short_data")

local IMAGES = 2048
local THROUGH_ONNX = [[local moth = require("moth") local x = moth.ones({ 1 })
  moth.save("neg.onnx", moth.trace(moth.neg, x)) print(moth.load("neg.onnx")(x))]]
local folder

--- Runs a command in the temporary folder, where nothing of the checkout is on Lua's paths.
local function sh(command, ...)
  local output, status = helpers.shell(
    ("(unset MAKEFLAGS MAKELEVEL CFLAGS LUA_PATH LUA_CPATH; CHECKOUT=$PWD; cd %s && %s)"):format(
      folder,
      command:format(...)
    )
  )
  assert.equal(0, status, output)
  return output
end

local function runs_the_main_job(prefix)
  local output = sh("%s/bin/moth --mode profile examples/fashion_mnist.lua 1 data", prefix)
  assert.is_true(tonumber(output:match("test accuracy ([%d.]+)")) > 60, output)
  assert.matches("\nadam_step_ +" .. 4 * IMAGES / 64, output)
  local transform = 'local moth = require("moth") print(moth.fft.rfft(moth.ones({ 4 })):real():get(1))'
  assert.equal("4\n", sh("%s/bin/moth -e '%s'", prefix, transform))
  assert.equal("tensor({-1.})\n", sh("%s/bin/moth -e '%s'", prefix, THROUGH_ONNX))
end

local function serves_luajit(prefix)
  local luajit = ("LUA_CPATH='%s/lib/lua/5.1/?.so' luajit -e"):format(prefix)
  assert.equal("6\n", sh([[%s 'print(require("moth").ones({ 2, 3 }):sum():item())']], luajit))
  assert.equal("true\n", sh([[%s 'print(require("moth.nn") == require("moth").nn)']], luajit))
  assert.equal("autograd\n", sh([[%s 'print(require("moth.wrappers.autograd").name)']], luajit))
  assert.equal("tensor({-1.})\n", sh("%s '%s'", luajit, THROUGH_ONNX))
end

describe("a package", function()
  setup(function()
    folder = helpers.shell("mktemp -d"):gsub("\n", "")
    sh('mkdir data examples && cp "$CHECKOUT"/examples/*.lua examples && cp -r "$CHECKOUT"/examples/engine .')
    short_data(folder .. "/data", IMAGES)
  end)
  teardown(function() helpers.shell("rm -rf " .. folder) end)

  describe("from make install", function()
    local function make(words) sh('make -C "$CHECKOUT" -o all NVCC= BUILD=%s %s', helpers.build, words) end

    setup(function()
      make(("install DESTDIR=%s/staged PREFIX=%s/usr"):format(folder, folder))
      sh("mv staged%s/usr usr", folder)
    end)

    it("runs the main job", function() runs_the_main_job("usr") end)
    it("serves plain luajit", function() serves_luajit("usr") end)

    it("exports only moth_* and luaopen_*, and links only the C library", function()
      for _, words in ipairs({ "-D usr/lib/libmoth.so", "usr/lib/libmoth.a" }) do
        local symbols = sh("nm --defined-only --extern-only --format=just-symbols %s", words)
        assert.matches("\nmoth_open\n", symbols)
        for name in symbols:gmatch("%S+") do
          assert(name:find("^moth_") or name:find("^luaopen_moth"), name)
        end
      end
      for library in sh("objdump -p usr/lib/libmoth.so"):gmatch("NEEDED +(%S+)") do
        assert(library:find("^lib[cm]%.") or library:find("^libmvec%.") or library:find("^ld%-"), library)
      end
    end)

    it(
      "builds the engine by pkg-config",
      function()
        sh("PKG_CONFIG_PATH=$PWD/usr/lib/pkgconfig make -C engine CFLAGS= && engine/engine engine/step.lua 2 2 2")
      end
    )

    it("builds hosts in C++ by CMake, shared and with all linked statically", function()
      sh('cmake -S "$CHECKOUT"/tests/host -B cmake -DCMAKE_PREFIX_PATH=$PWD/usr && cmake --build cmake')
      assert.equal("3 6 9\n", sh("cmake/shared"))
      assert.equal("3 6 9\n", sh("cmake/static"))
      assert.not_matches("moth", sh("objdump -p cmake/static cmake/libplugin.so | grep NEEDED"))
    end)

    describe("with a native library", function()
      local SHARED = "-Lusr/lib -lmoth -Wl,-rpath,$PWD/usr/lib"

      local function build_host(name, flags)
        sh('cc -Iusr/include "$CHECKOUT"/tests/host/loader.c %s -lm -o %s', flags, name)
      end

      local function build_library(name, flags)
        sh('cc -shared -fPIC "$CHECKOUT"/examples/plugin/*.c %s -Iusr/include -lm -o %s.so', flags, name)
      end

      local function load(host, library) return sh("./%s ./%s.so particles::collide", host, library) end

      setup(function()
        build_host("dynamic", SHARED)
        build_host("exporting", "usr/lib/libmoth.a -rdynamic")
        build_host("hiding", "usr/lib/libmoth.a")
      end)

      it("loads one that links Moth too, or says that the host must export its own", function()
        for name, flags in pairs({ alone = "", linked = SHARED, archived = "usr/lib/libmoth.a" }) do
          build_library(name, flags)
          assert.same({ "found\n", "found\n" }, { load("dynamic", name), load("exporting", name) })
          assert.matches("with -rdynamic", load("hiding", name), 1, true)
        end
        assert.matches("linked.so calls a second copy of Moth", load("hiding", "linked"), 1, true)
      end)

      it("refuses one that has a private copy of Moth", function()
        build_library("private", "usr/lib/libmoth.a -Wl,--exclude-libs,ALL")
        assert.matches("second copy of Moth.*link no Moth into the library", load("dynamic", "private"))
      end)

      it("loads one from a newer header, unless it sets an option that Moth lacks", function()
        sh([[mkdir newer && sed -E 's/^} moth_[a-z]+_options;/int64_t added; &/' usr/include/moth.h >newer/moth.h]])
        build_library("leaves", "-Inewer")
        assert.equal("found\n", load("dynamic", "leaves"))
        sh([[sed -i 's/{name, start, MOTH_SOURCE, NULL/&, 1/' newer/moth.h]])
        build_library("sets", "-Inewer")
        assert.matches("moth_library_options has an option set that Moth [%d.]+ lacks", load("dynamic", "sets"))
      end)
    end)

    it("is all removed by make uninstall, which leaves what others have", function()
      local place = ([["DESTDIR=%s/two words" PREFIX=/opt]]):format(folder)
      make("install " .. place)
      sh("touch 'two words/opt/lib/other.so'")
      make("uninstall " .. place)
      assert.equal("two words/opt/lib/other.so\n", sh("find 'two words' ! -type d"))
    end)
  end)

  describe("from LuaRocks", function()
    --- These builds test the packaging, so they do not optimise, and the second takes the first one's objects.
    local function install(tree, what)
      local cheap = "MAKEFLAGS='CFLAGS=-O0 CXXFLAGS=-O0 LTO= SIMD=portable' CCACHE_DIR=$PWD/ccache CCACHE_NOHASHDIR=1"
      sh("%s luarocks --lua-version 5.1 --tree %s install %s CC='ccache cc'", cheap, tree, what)
    end

    setup(function()
      sh('mkdir repository && tar -C "$CHECKOUT" --exclude=./build --exclude=./.git -c . | tar -C repository -x')
      sh("cd repository && git init -q && git add . && git -c user.name=x -c user.email=x commit -qm x && make rock")
    end)

    it("runs the main job, from a git URL", function()
      install("cloned", "repository/build/moth-dev-1.rockspec")
      runs_the_main_job("cloned")
      serves_luajit("cloned")
    end)

    it("runs the main job, from a packed rock", function()
      sh("mv repository/build/moth-dev-1.src.rock . && rm -rf repository")
      install("unpacked", "moth-dev-1.src.rock")
      runs_the_main_job("unpacked")
      serves_luajit("unpacked")
    end)
  end)
end)
