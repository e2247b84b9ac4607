--- Each folder requires or includes only those below it; see docs/architecture.md.
local helpers = require("spec.support.helpers")

--- For each folder, the others that it may use. The longest match of a path counts.
local PUBLIC = "lua/init.lua lua/modes.lua lua/wrappers/autograd/init.lua"
local MAY_USE = {
  ["src/base"] = "src/moth.h",
  ["src/core"] = "src/moth.h src/base",
  ["src/ops"] = "src/moth.h src/base src/core",
  ["src/interop"] = "src/moth.h src/base src/core",
  ["src/graph"] = "src/moth.h src/base src/core src/ops",
  ["src/lua"] = "src/moth.h src/base src/core src/graph",
  ["src/launcher"] = "src/moth.h src/base src/core src/lua",
  ["backends/common"] = "src/moth.h src/graph/nest.h",
  ["backends/cpu"] = "src/moth.h src/graph/nest.h src/base/build.h src/base/os.h backends/common",
  ["backends/cuda"] = "src/moth.h src/graph/nest.h backends/common",
  ["backends/fft"] = "src/moth.h backends/common",
  ["backends/protobuf"] = "src/moth.h",
  ["backends/sparse"] = "src/moth.h",
  ["backends/mpi"] = "src/moth.h",
  ["backends/builtin.c"] = "src/moth.h backends/cpu/cpu.h backends/sparse/sparse.h",

  ["lua/init.lua"] = "lua",
  ["lua/internal"] = "",
  ["lua/builtins"] = "lua/init.lua lua/internal lua/wrappers lua/graph/compile.lua",
  ["lua/fft"] = "lua/init.lua lua/internal lua/wrappers/complex.lua",
  ["lua/graph"] = "lua/init.lua lua/internal lua/io lua/wrappers/autograd",
  ["lua/io"] = "lua/init.lua lua/internal lua/graph/native_graph.lua lua/graph/saved.lua lua/onnx",
  ["lua/onnx"] = "lua/init.lua lua/internal lua/io lua/nn lua/graph lua/builtins/support lua/wrappers/complex.lua",
  ["lua/nn"] = "lua/init.lua lua/internal lua/wrappers/autograd/master_copy.lua",
  ["lua/optim"] = "lua/init.lua lua/internal lua/nn/layer.lua lua/nn/mismatches.lua "
    .. "lua/wrappers/autograd/master_copy.lua",
  ["lua/distributed"] = "lua/init.lua lua/internal lua/io lua/nn",
  ["lua/sandbox"] = "lua/init.lua lua/internal lua/nn lua/optim",
  ["lua/testing"] = "lua/init.lua lua/internal lua/wrappers",
  ["lua/cli"] = "lua/init.lua lua/internal lua/modes lua/io lua/onnx lua/graph/describe.lua",
  ["lua/modes"] = PUBLIC,
  ["lua/wrappers"] = PUBLIC,
  ["lua/wrappers/autograd"] = "lua/init.lua lua/internal",
  ["lua"] = "lua/init.lua lua/internal",
}

local files = {}
for path in helpers.shell("find src backends lua -type f"):gmatch("[^\n]+") do
  files[path] = true
end

local function is_in(path, folder) return path == folder or path:sub(1, #folder + 1) == folder .. "/" end

local function folder_of(path)
  while not MAY_USE[path] and path:find("/") do
    path = path:match("^(.*)/")
  end
  return path
end

--- The project's files that a file includes or requires.
local function used_by(path)
  local file, used = assert(io.open(path)), {}
  local text = file:read("*a")
  file:close()
  for name in text:gmatch('#include "(.-)"') do
    assert(not name:find("..", 1, true), path .. " includes by a relative path")
    used[#used + 1] = files["src/" .. name] and "src/" .. name
      or files["backends/" .. name] and "backends/" .. name
      or nil
  end
  for name in text:gmatch('require%("moth([%w_.]*)"') do
    local stem = "lua" .. name:gsub("%.$", ""):gsub("%.", "/")
    used[#used + 1] = files[stem .. "/init.lua"] and stem .. "/init.lua" or name:find("%.$") and stem or stem .. ".lua"
  end
  return used
end

describe("the layout", function()
  it("has each file in a known folder, using only what that folder may", function()
    local wrong, count = {}, 0
    for path in pairs(files) do
      local folder = folder_of(path)
      for _, other in ipairs(used_by(path)) do
        local is_allowed = folder_of(other) == folder
        for allowed in assert(MAY_USE[folder], path .. " is in no known folder"):gmatch("%S+") do
          is_allowed = is_allowed or is_in(other, allowed)
        end
        wrong[#wrong + 1], count = not is_allowed and path .. " uses " .. other or nil, count + 1
      end
    end
    table.sort(wrong)
    assert.same({}, wrong)
    assert.is_true(count > 500)
  end)
end)
