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

--- The function of version_2.mothgraph. It was traced with the dimensions "agents", and "steps" by "agents".
local function pushed(start, pushes, gain)
  local last, totals = moth.scan(function(c, push) return c * gain + push, c:sum() end, start, pushes)
  return last / start:size(1), totals
end

local SCAN_FIXTURE = support.sample("version_2.mothgraph")

--- The function of version_3.mothgraph. It was traced with an `obs` of "agents" by 3, and a `state` of "agents" by 2.
local function acted(given, gain)
  local action = given.obs:slice(2, 1, 2) * gain + given.state + T({ 10, 20 })
  local both = moth.cat({ given.state, given.state })
  return { action = action, both = both, count = given.obs:size(1), previous = given.state }
end

local NAMED_FIXTURE = support.sample("version_3.mothgraph")

local CRC_OF = {}
for byte = 0, 255 do
  local crc = byte
  for _ = 1, 8 do
    crc = bit.bxor(bit.rshift(crc, 1), bit.band(-bit.band(crc, 1), 0xedb88320))
  end
  CRC_OF[byte] = crc
end

--- A file's bytes with `edit(description)` for its description, and the checksum of that.
local function forged(bytes, edit)
  local size = bytes:byte(13) + 256 * bytes:byte(14)
  local description, crc = edit(bytes:sub(17, 16 + size)), -1
  for i = 1, #description do
    crc = bit.bxor(bit.rshift(crc, 8), CRC_OF[bit.band(bit.bxor(crc, description:byte(i)), 255)])
  end
  local header = bytes:sub(1, 12) .. support.pack("uint32_t", #description)
  return header .. description .. support.pack("int32_t", bit.bnot(crc)) .. bytes:sub(21 + size)
end

--- Asserts that a file is refused once the first `old` in its description is `new`.
local function refuses_in(fixture, old, new, message)
  local bytes = forged(support.read(fixture), function(description)
    local at = assert(description:find(old, 1, true))
    return description:sub(1, at - 1) .. new .. description:sub(at + #old)
  end)
  raises(function() moth.decode(bytes) end, message)
end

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

  -- Saved by 0.4.0, from the function below, on two float64 and the numbers 1 and 2.
  it("of the first version computes with its number inputs, wherever it runs", function()
    local function f(x, a, b)
      local y = x:add(x, { alpha = a % b }) * (1 - a ^ 2 / b) + T({ -a, b }, { dtype = "float64" })
      return y, a * b + 1
    end
    local graph, x = moth.load(support.sample("version_1_numbers.mothgraph")), T({ 1, -3 }, { dtype = "float64" })
    moth.save(path, graph)
    for _, each in ipairs({ graph, moth.load(path), moth.trace(graph, x, 5, 6) }) do
      helpers.close({ f(x, -7, 0.3) }, { each(x, -7, 0.3) }, 0)
      helpers.close({ f(x, -7, 0.3) }, { moth.with(helpers.spy("spy", {}), each, x, -7, 0.3) }, 0)
    end
  end)

  it("of the second version has dynamic sizes and a scan, also on another device", function()
    local start, pushes = moth.randn({ 5 }), moth.randn({ 7, 5 })
    helpers.close({ pushed(start, pushes, 0.5) }, { moth.load(SCAN_FIXTURE)(start, pushes, 0.5) })
    local last, totals = moth.load(SCAN_FIXTURE, { device = "meta" })(start:to("meta"), pushes:to("meta"), 0.5)
    assert.same({ "meta", { 5 }, { 7 } }, { last:device(), last:shape(), totals:shape() })
  end)

  it("of the third version has names", function()
    local graph, given = moth.load(NAMED_FIXTURE), { obs = moth.randn({ 5, 3 }), state = moth.randn({ 5, 2 }) }
    assert.same({ "obs", "state", "gain" }, graph.input_names)
    assert.same({ "action", "both", "count", "previous" }, graph.output_names)
    local wanted, found = acted(given, 0.5), graph(given, 0.5)
    for _, name in ipairs(graph.output_names) do
      helpers.close(wanted[name], found[name])
    end
    refuses_in(NAMED_FIXTURE, "both\0", "count\0", "the file is damaged: outputs 2 and 3 are both named 'count'")
    refuses_in(NAMED_FIXTURE, "obs\0\1", "obs\0\3", "an input or an output is of no known kind")
    refuses_in(NAMED_FIXTURE, "gain\0\0", "gain\0\2", "input 3 has no type")
  end)

  it("of an earlier version has the default names", function()
    assert.same({ "x", "input2" }, moth.load(FIXTURE).input_names)
    assert.same({ "output1", "output2" }, moth.load(SCAN_FIXTURE).output_names)
  end)

  it("is refused if a step that is no op is damaged", function()
    local function refuses(...) refuses_in(SCAN_FIXTURE, ...) end
    local function integer(value) return "\4" .. support.pack("int64_t", value) end
    refuses("@size", "@sise", "it needs the step '@sise'")
    refuses("@size\0\1", "@size\0\0", "do not suit @size")
    refuses("@scan\0\2", "@scan\0\3", "a scan's body does not give its results")
    refuses(integer(1) .. integer(1), integer(3) .. integer(1), "a scan whose body does not suit it")
    refuses(integer(1) .. integer(1), integer(1) .. integer(-1), "a scan whose body does not suit it")
    refuses("\3\0" .. integer(1), integer(0) .. integer(1), "the arguments of a step do not suit @scan")
  end)

  it("with any byte of its steps changed, and a right checksum, runs or gives an error of Moth's", function()
    local function slopes(start, pushes)
      local slope = moth.grad(function(v) return v:sin():slice(1, 1, 1):mul_(2):sum() end)(start)
      return moth.ones(moth.op("neg"):infer(slope).shape), pushed(slope, pushes, 2)
    end
    local start, pushes = moth.dynamic(moth.ones({ 2 }), { "n" }), moth.dynamic(moth.ones({ 1, 2 }), { [2] = "n" })
    moth.save(path, moth.trace(slopes, start, pushes))
    local bytes, spy, ran = support.read(path), helpers.spy("spy", {}), 0
    local function try(changed)
      local graph = moth.decode(changed)
      for _, run in ipairs({ graph, function(...) return moth.with(spy, graph, ...) end }) do
        run(moth.ones({ 3 }), moth.ones({ 1, 3 }))
      end
      assert.is_string(tostring(graph))
      ran = ran + 1
    end
    for at = 1, bytes:byte(13) + 256 * bytes:byte(14) do
      local function edit(text) return support.patch(text, at - 1, string.char(bit.bxor(text:byte(at), 1))) end
      if bytes:byte(16 + at) > 0 or bytes:byte(15 + at) > 0 then -- the high bytes of a size would only ask for memory
        local ok, message = pcall(moth.scope, try, forged(bytes, edit))
        assert(ok or not message:find("^moth/") and not message:find("attempt to"), message)
      end
    end
    assert.is_true(ran > 10)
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
    for _, whole in ipairs({ bytes, support.read(SCAN_FIXTURE), support.read(NAMED_FIXTURE) }) do
      for at = 1, #whole do
        local changed = whole:sub(1, at - 1) .. string.char((whole:byte(at) + 1) % 256) .. whole:sub(at + 1)
        assert(not pcall(moth.decode, changed) and not pcall(moth.decode, whole:sub(1, at - 1)), at)
      end
    end
    raises(function() moth.decode(bytes:sub(1, -2)) end, "decode: it is cut off")
    raises(function() moth.decode(bytes .. "x") end, "decode: it is damaged: it goes on after its end")
    raises(function() moth.decode((bytes:gsub("relu", "tanh"))) end, "decode: it is damaged: a checksum is wrong")
    support.write(path, bytes:sub(1, 8) .. "\4" .. bytes:sub(10))
    raises(function() moth.load(path) end, "load: " .. path .. ": it is a graph of version 4", "use a newer one")
  end)

  it("is refused if its checksum is right and its content is not", function()
    local function refuses(...) refuses_in(FIXTURE, ...) end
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
    local function nested(depth, c)
      return depth == 0 and -c or moth.scan(function(s) return nested(depth - 1, s) end, c, 1)
    end
    raises(function()
      moth.save(path, moth.trace(function(c) return nested(5, c) end, x))
    end, "scans nest at most 4 deep")
    raises(function() moth.save(path, { x = x }) end, "a graph")
    assert.same({ "g.mothgraph\n", "old" }, { support.list(folder), support.read(path) })
  end)

  it("leaves the old file whole when the disk is full", function()
    support.write(path, "old")
    local code = "local moth = require('moth') local w = moth.ones({ 4000 }) "
      .. ("moth.save(%q, moth.trace(function(x) return x + w end, w:clone()))"):format(path)
    assert.matches(support.TOO_LARGE, (helpers.launch({ "-e", code }, "trap '' XFSZ; prlimit --fsize=4096")))
    assert.same({ "g.mothgraph\n", "old" }, { support.list(folder), support.read(path) })
  end)
end)
