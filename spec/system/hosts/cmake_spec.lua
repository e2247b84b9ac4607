--- CMakeLists.txt: examples/cmake fetches it from a git repository, and it selects what the Makefile does.
local files = require("spec.io.files.support")
local helpers = require("spec.support.helpers")

local quote = helpers.quote
local folder

local function try(command, ...)
  local script = "(unset MAKEFLAGS MAKELEVEL CFLAGS LUA_PATH LUA_CPATH; CHECKOUT=$PWD; cd %s && %s)"
  return helpers.shell(script:format(quote(folder), command:format(...)))
end

local function sh(...)
  local output, status = try(...)
  assert.equal(0, status, output)
  return output
end

local function sorted(text, pattern)
  local found = {}
  for match in text:gmatch(pattern) do
    found[#found + 1] = match
  end
  table.sort(found)
  return found
end

local STATIC_HOST = [[
add_executable(static game.c)
target_link_libraries(static Moth::moth_static PkgConfig::LUAJIT)
set_target_properties(static PROPERTIES ENABLE_EXPORTS ON)
add_executable(plain "${moth_SOURCE_DIR}/tests/host/loader.c")
target_link_libraries(plain Moth::moth)
]]

describe("CMake", function()
  setup(function()
    folder = files.make_folder() .. "my game/"
    helpers.shell("mkdir " .. quote(folder))
  end)
  teardown(function() helpers.shell("rm -rf " .. quote(folder:match("^(.*/).+"))) end)

  describe("by FetchContent", function()
    -- The flags are those of a careless host. This tests the packaging, so Moth is hardly optimised.
    setup(function()
      sh('mkdir repository && tar -C "$CHECKOUT" --exclude=./build --exclude=./.git -c . | tar -C repository -x')
      sh("cd repository && git init -qb main && git add . && git -c user.name=x -c user.email=x commit -qm x")
      sh("cp -r repository/examples/cmake game")
      files.write(folder .. "game/CMakeLists.txt", files.read(folder .. "game/CMakeLists.txt") .. STATIC_HOST)
      local flags = "-DCMAKE_C_FLAGS='-ffast-math -Wall -Wextra -Wpedantic -Werror' -DCMAKE_C_STANDARD=99"
      sh('cmake -S game -B built -DMOTH_REPOSITORY="$PWD/repository" -DMOTH_CFLAGS=-Og %s', flags)
      sh("cmake --build built -j $(nproc)")
    end)

    it("builds a host and its plugin, on the shared and the static library", function()
      assert.equal("tensor({0.5000, 0.5000})\n", sh("built/game built/libdamp.so"))
      assert.equal("tensor({0.5000, 0.5000})\n", sh("built/static built/libdamp.so"))
      assert.not_matches("moth", sh("objdump -p built/static built/libdamp.so | grep NEEDED"))
    end)

    it("serves a host without LuaJIT", function()
      assert.equal("found\n", sh("built/plain built/libdamp.so game::damp"))
      assert.not_matches("luajit", sh("ldd built/plain"))
    end)

    it("keeps only the chosen ops, and the host's fast math out of them", function()
      local script = [[local moth = require("moth") local x = moth.tensor({ 0 / 0, 1 })
        print(x:ne(x):get(1), x:ne(x):get(2), select(2, pcall(moth.exp, x)))]]
      assert.matches("^true\tfalse\t.*exp: this op was left out", sh("built/game built/libdamp.so %s", quote(script)))
    end)

    it("exports only moth_* and luaopen_*", function()
      for _, words in ipairs({ "-D libmoth.so", "libmoth.a" }) do
        local symbols =
          sh("cd built/_deps/moth-build && nm --defined-only --extern-only --format=just-symbols %s", words)
        assert.matches("\nmoth_open\n", symbols)
        for name in symbols:gmatch("%S+") do
          assert(name:find("^moth_") or name:find("^luaopen_moth"), name)
        end
      end
    end)

    it(
      "has nothing to build a second time",
      function() assert.not_matches("%] %u%l+ing ", sh("cmake --build built")) end
    )
  end)

  describe("by add_subdirectory", function()
    setup(function()
      sh("mkdir parent")
      files.write(
        folder .. "parent/CMakeLists.txt",
        [[
        cmake_minimum_required(VERSION 3.21)
        project(parent C)
        add_subdirectory("${CHECKOUT}" moth)
        foreach(name SOURCES EMBEDDED SELECTION)
          get_directory_property(value DIRECTORY "${CHECKOUT}" DEFINITION ${name})
          file(WRITE "${CMAKE_BINARY_DIR}/${name}" "${value}")
        endforeach()
      ]]
      )
    end)

    local function configure(variables)
      local options = (" " .. variables):gsub(" (%u+=)", " -DMOTH_%1")
      return try('cmake -S parent -B chosen -DCHECKOUT="$CHECKOUT" -U"MOTH_[ODBSG]*" %s', options)
    end

    for _, variables in ipairs({
      "",
      "SMALL=1 OPS='matmul add relu' DTYPES=float32",
      "SMALL=1 OPS='conv1d sparse_coo linalg_pinv' DTYPES='bfloat16 int8' BACKENDS='cpu sparse' BLAS=yes",
      "SCRIPTS=none GRAPHS=yes SIMD=portable BLAS=no",
    }) do
      it("selects as make " .. variables, function()
        local output, status = configure(variables)
        assert.equal(0, status, output)
        local function of_make(name)
          return sh([[make -s -C "$CHECKOUT" --eval 'show: ; @printf "%%s\n" $(%s)' show %s]], name, variables)
        end
        local function of_cmake(name) return files.read(folder .. "chosen/" .. name) end
        for _, name in ipairs({ "SOURCES", "EMBEDDED" }) do
          assert.same(sorted(of_make(name), "[^\n]+"), sorted(of_cmake(name):gsub(";/.*/scripts.c$", ""), "[^;]+"))
        end
        local defines = of_make("SELECTION"):gsub(
          "%-D([^=\n]+)(=?) ?([^\n]*)",
          function(name, has_value, value) return ("#define %s %s"):format(name, has_value == "" and 1 or value) end
        )
        assert.same(sorted(defines, '[^%s"]+'), sorted(of_cmake("SELECTION"), '[^%s"]+'))
      end)
    end

    it("names a wrong option", function()
      for variables, message in pairs({
        ["OPS=mull"] = "MOTH_OPS cannot be 'mull'; docs/ops.md lists the ops",
        ["SCRIPTS=some"] = "MOTH_SCRIPTS cannot be 'some'; it takes all core none",
        ["BLAS=perhaps"] = "MOTH_BLAS cannot be 'perhaps'",
        ["BACKENDS=sparse"] = "MOTH_BACKENDS must have cpu",
      }) do
        local output, status = configure(variables)
        assert.is_truthy(status ~= 0 and output:find(message, 1, true), output)
      end
    end)
  end)
end)
