--- The zip of `make windows`, as a user has it once it is unpacked. This file runs under Wine.
local files = require("spec.io.files.support")
local helpers = require("spec.support.helpers")
local moth = require("moth")

local BIN, TESTS = helpers.build .. "/unzipped/bin/", helpers.build .. "/tests/"

local folder
before_each(function() folder = files.make_folder() end)
after_each(function() files.remove_folder(folder) end)

local function copy(from, to) assert.same({ "", 0 }, { helpers.shell(("cp %s %s"):format(from, to)) }) end

local function succeed(program, words)
  local output, status = helpers.execute(program, words)
  assert.equal(0, status, output)
  return output
end

describe("the zip", function()
  it("needs no DLL but its own and those of Windows, apart from the runtime of OpenBLAS", function()
    local list = "x86_64-w64-mingw32-objdump -p $(ls %s* | grep -v openblas) | grep 'DLL Name'"
    local imports = helpers.shell(list:format(BIN)):lower()
    local known = files.list(BIN) .. "kernel32.dll advapi32.dll msvcrt.dll"
    assert.matches("moth.dll", imports)
    for name in imports:gmatch("name: (%S+)") do
      assert.truthy(known:find(name, 1, true), name)
    end
  end)

  it("trains the main job to 83% in an epoch, and goes on from its checkpoint", function()
    local words = { "examples\\fashion_mnist.lua", "1", "--checkpoint", folder .. "größe.safetensors" }
    local output = succeed(BIN .. "moth", words)
    assert.is_true(tonumber(output:match("test accuracy ([%d.]+)")) >= 83, output)
    assert.equal("größe.safetensors\n", files.list(folder))
    assert.matches("is already at epoch 1", succeed(BIN .. "moth", words))
  end)

  it("builds a plugin that links to the DLL", function()
    copy(TESTS .. "particles.dll examples/plugin/main.lua", folder)
    local code = ('require("lfs").chdir(%q) dofile("main.lua")'):format(folder)
    assert.matches("^The overlap fell from", succeed(BIN .. "moth", { "-e", code }))
  end)

  it("builds a C host, which runs a converted ONNX file", function()
    succeed(BIN .. "moth", { "convert", "examples\\policy\\policy.onnx", folder .. "policy.mothgraph" })
    local output = succeed(TESTS .. "policy", { folder .. "policy.mothgraph" })
    local function numbers_in(text)
      local numbers = {}
      for number in text:gmatch("%-?[%d.]+") do
        numbers[#numbers + 1] = tonumber(number)
      end
      return moth.tensor(numbers)
    end
    local found = numbers_in(assert(output:match("^(.*\n)0 requests for memory in the second wave\n$"), output))
    moth.testing.assert_close(found, numbers_in(files.read("spec/system/hosts/policy.txt")), { rtol = 0, atol = 5e-4 })
  end)
end)

describe("a game whose code page is not UTF-8", function()
  local function play(dlls, code)
    copy(("%sgame.exe %s"):format(TESTS, dlls:gsub("%S+", BIN .. "%0")), folder)
    files.write(folder .. "main.lua", ('local moth, folder = require("moth"), %q\n%s'):format(folder, code))
    return succeed(folder .. "game", { ("package.cpath = '%s?.dll' dofile('%smain.lua')"):format(folder, folder) })
  end

  it("saves and loads every format under any name, with the DLLs beside it", function()
    play(
      "*.dll",
      [[
      local ffi = require("ffi")
      ffi.cdef("unsigned GetACP(void);")
      assert(ffi.C.GetACP() ~= 65001)
      moth.configure({ threads = 3 })
      local x = moth.rand({ 400, 400 })
      assert(moth.allclose(moth.fft.irfft(moth.fft.rfft(x)), x, 1e-4, 1e-4) and moth.linalg.qr(x))
      for _, extension in ipairs({ "safetensors", "npz", "pt" }) do
        moth.save(folder .. "蛾🦋." .. extension, { x = x })
        assert(moth.load(folder .. "蛾🦋." .. extension).x:equal(x))
      end
      for _, extension in ipairs({ "mothgraph", "onnx" }) do
        moth.save(folder .. "蛾🦋." .. extension, moth.trace(moth.neg, x))
        assert(moth.load(folder .. "蛾🦋." .. extension)(x):equal(-x))
      end]]
    )
    assert.equal(5, select(2, files.list(folder):gsub("蛾🦋", "")))
  end)

  it("needs only moth.dll to compute, and names a DLL that it lacks", function()
    local code = [[
      local x = moth.ones({ 400, 400 })
      print(x:matmul(x):amax():item(), select(2, pcall(moth.save, folder .. "a.npz", { x = x })))]]
    assert.matches("^400\t.*zip.dll: it, or a DLL that it needs, was not found", play("moth.dll lua51.dll", code))
  end)
end)

describe("a path", function()
  local x = moth.ones({ 3 })

  it("may be longer than 260 characters", function()
    local deep = folder .. (("d"):rep(100) .. "/"):rep(4)
    helpers.shell("mkdir -p " .. deep)
    for _ = 1, 2 do
      moth.save(deep .. "a.npz", { x = x })
    end
    assert.same({ { 1, 1, 1 }, "a.npz\n" }, { moth.load(deep .. "a.npz").x:totable(), files.list(deep) })
  end)

  it("must be UTF-8", function()
    helpers.raises(function() moth.save(folder .. "\233.npy", x) end, "its path is not UTF-8")
    helpers.raises(function() moth.load(folder .. "\233.npy") end, "its path is not UTF-8")
  end)

  it("of a shard cannot leave the index's folder by a backslash or a drive", function()
    helpers.shell("mkdir " .. folder .. "model")
    moth.save(folder .. "a.safetensors", { x = x })
    moth.save(folder .. "model/a.safetensors", { x = x })
    local function load(shard)
      local index = files.write(folder .. "model\\m.safetensors.index.json", ('{"weight_map":{"x":%q}}'):format(shard))
      return moth.load(index)
    end
    assert.same({ 1, 1, 1 }, load("a.safetensors").x:totable())
    for _, shard in ipairs({ "..\\a.safetensors", "\\a.safetensors", "Z:a.safetensors" }) do
      helpers.raises(function() load(shard) end, "it must be in the folder of the file that names it")
    end
  end)
end)

describe("a save", function()
  it("leaves the old file whole, and no draft, if another program holds that open", function()
    local held = assert(io.open(files.write(folder .. "a.npy", "old"), "rb"))
    helpers.raises(function() moth.save(folder .. "a.npy", moth.ones({ 3 })) end, "a.npy: Sharing violation")
    assert.same({ "old", "a.npy\n" }, { held:read("*a"), files.list(folder) })
    held:close()
  end)

  it("replaces a file whose tensors are in use", function()
    local path = folder .. "a.npy"
    moth.save(path, moth.ones({ 2 ^ 20 }))
    local old = moth.load(path, { mmap = true })
    moth.save(path, old * 2)
    assert.same({ 2 ^ 20, 2 ^ 21 }, { old:sum():item(), moth.load(path):sum():item() })
  end)
end)
