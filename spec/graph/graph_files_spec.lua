local ffi = require("ffi")
local helpers = require("spec.support.helpers")
local moth = require("moth")
local support = require("spec.io.files.support")

local T, raises = moth.tensor, helpers.raises

--- Saved by the first release of the format, from
---
---   function(input, gain)
---     local y = input.x:linear(weight, bias:to("float32")):relu() * (gain * 0.5)
---     state:add_(y)
---     return moth.cat({ y, row }):sum(1, { keepdim = true }), { y:gelu("tanh"):gt(moth.ones({ 2 })), "text" }
---   end
---
--- where weight is { { 1, 2, 3 }, { -4, -5, -6 } }, bias { 0.5, 1 }, state 2x2 zeros, and row a view of its second.
local FIXTURE = support.sample("version_1.mothgraph")

describe("a graph file", function()
  local folder, path
  before_each(function()
    folder = support.make_folder()
    path = folder .. "g.mothgraph"
  end)
  after_each(function() support.remove_folder(folder) end)

  it("of the first version loads, and keeps its state in constants that share memory", function()
    local graph = moth.load(FIXTURE)
    for _, wanted in ipairs({ 26, 39 }) do
      local total, rest = graph({ x = moth.ones({ 3 }) }, 4)
      assert.same({ { wanted }, { true, false }, "text" }, { total:totable(), rest[1]:totable(), rest[2] })
    end
  end)

  -- Saved by 0.4.0, from function(x) return x * 2, x:clone():fill_(2.5), x + 0.5, x:max() end, on two uint8.
  it("of the first version still wraps, and still gives the index of max", function()
    local graph, x = moth.load(support.sample("version_1_integers.mothgraph")), T({ 200, 10 }, { dtype = "uint8" })
    local wanted = { { 144, 20 }, { 2, 2 }, { 200.5, 10.5 }, 200, 1 }
    helpers.close(wanted, { graph(x) }, 0)
    helpers.close(wanted, { moth.with(helpers.spy("spy", {}), graph, x) }, 0)
    moth.save(path, graph)
    helpers.close(wanted, { moth.load(path)(x) }, 0)
  end)

  it("tells a Lua number from an int64", function()
    local small, large = T({ 2 }, { dtype = "uint8" }), T({ 200 }, { dtype = "uint8" })
    moth.save(path, moth.trace(function(a, b) return a * 2, b * ffi.new("int64_t", 2) end, small, small))
    helpers.close({ { 4 }, { 144 } }, { moth.load(path)(small, large) }, 0)
    raises(function() moth.load(path)(large, small) end, "200 * 2 does not fit in uint8")
  end)

  it("loads to another device", function()
    local total, rest = moth.load(FIXTURE, { device = "meta" })({ x = moth.ones({ 3 }, { device = "meta" }) }, 4)
    assert.same({ "meta", "meta" }, { total:device(), rest[1]:device() })
  end)

  it("keeps constants of any layout, and nothing that lies between their elements", function()
    local memory = ffi.new("char[32]", "aaaaSECRETSECRETbbbbSECRETSECRE")
    local field = moth.from_pointer(memory, { 2 }, { dtype = "int32", byte_strides = { 16 }, owner = memory })
    local whole = moth.range(1, 12):view({ 3, 4 })
    local constants = { field, field:slice(1, 2), whole:t(), whole[2], T(3):expand({ 2, 2 }), moth.ones({ 0, 2 }) }
    constants[#constants + 1] = moth.range(1, 9):slice(1, 2, -1, 3)
    local function copies() return moth.map(constants, moth.clone) end
    moth.save(path, moth.trace(copies))
    assert.same(moth.map(constants, moth.totable), moth.map(moth.load(path)(), moth.totable))
    assert.is_nil(support.read(path):find("SECRET"))
  end)

  it("is refused if any byte is changed, missing or added", function()
    local bytes = support.read(FIXTURE)
    for at = 1, #bytes do
      local changed = bytes:sub(1, at - 1) .. string.char((bytes:byte(at) + 1) % 256) .. bytes:sub(at + 1)
      assert(not pcall(moth.decode, changed) and not pcall(moth.decode, bytes:sub(1, at - 1)), at)
    end
    raises(function() moth.decode(bytes:sub(1, -2)) end, "decode: it is cut off")
    raises(function() moth.decode(bytes .. "x") end, "decode: it is damaged: it goes on after its end")
    raises(function() moth.decode((bytes:gsub("relu", "tanh"))) end, "decode: it is damaged: a checksum is wrong")
    support.write(path, bytes:sub(1, 8) .. "\3" .. bytes:sub(10))
    raises(function() moth.load(path) end, "load: " .. path .. ": it is a graph of version 3", "use a newer one")
  end)

  it("is refused if its checksum is right and its content is not", function()
    local bytes = support.read(FIXTURE)
    local size = bytes:byte(13) + 256 * bytes:byte(14)
    local function refuses(old, new, message)
      local description, crc = bytes:sub(17, 16 + size), -1
      local at = assert(description:find(old, 1, true))
      description = description:sub(1, at - 1) .. new .. description:sub(at + #old)
      for i = 0, 8 * size - 1 do
        crc = i % 8 == 0 and bit.bxor(crc, description:byte(i / 8 + 1)) or crc
        crc = bit.bxor(bit.rshift(crc, 1), bit.band(-bit.band(crc, 1), 0xedb88320))
      end
      local forged = bytes:sub(1, 16) .. description .. ffi.string(ffi.new("int32_t[1]", bit.bnot(crc)), 4)
      raises(function() moth.decode(forged .. bytes:sub(21 + size)) end, message)
    end
    refuses("relu", "rely", "it needs the op 'rely'")
    refuses("float16", "float17", "it needs the dtype 'float17'")
    refuses("float16\0\1\0\0\0\2", "float16\0\1\0\0\0\9", "a constant does not lie in its buffer")
    refuses("float16\0\1\0\0", "float16\0\1\0\9", "a list is longer than its description")
    refuses("relu\0\1", "relu\0\2", "does not suit relu(Tensor x) -> Tensor")
    refuses("relu\0\1\0\0\0\1\0\0\0\1\10", "relu\0\1\0\0\0\1\0\0\0\1\11", "value 12 is used where there are only 11")
  end)

  it("refuses what a C host could not run, and leaves the old file", function()
    support.write(path, "old")
    local lib, x, generator = moth.library("scripted"), moth.ones({ 2 }), moth.generator(1)
    lib:def("twice(Tensor x) -> Tensor")
    lib:impl("twice", "cpu", function(a) return a * 2 end)
    local scripted = moth.trace(function(a) return moth.ops.scripted.twice(a) end, x)
    raises(function() moth.save(path, scripted) end, "save: ", "twice is written in Lua")
    lib:close()
    local random = moth.trace(function() return moth.rand({ 2 }, { generator = generator }) end)
    raises(function() moth.save(path, random) end, "'generator' is a generator, which cannot be saved")
    raises(function() moth.save(path, { x = x }) end, "a graph")
    assert.same({ "g.mothgraph\n", "old" }, { support.list(folder), support.read(path) })
  end)

  it("leaves the old file whole when the disk is full", function()
    support.write(path, "old")
    local code = "local moth = require('moth') local w = moth.ones({ 4000 }) "
      .. ("moth.save(%q, moth.trace(function(x) return x + w end, w:clone()))"):format(path)
    assert.matches("File too large", (helpers.launch({ "-e", code }, "trap '' XFSZ; prlimit --fsize=4096")))
    assert.same({ "g.mothgraph\n", "old" }, { support.list(folder), support.read(path) })
  end)
end)
