local ffi = require("ffi")
local helpers = require("spec.support.helpers")
local moth = require("moth")
local reference = require("spec.support.reference")

local close, raises, check = helpers.close, helpers.raises, reference.check
local integer, random, tensor = reference.integer, reference.random, reference.tensor
local INF, NAN = math.huge, 0 / 0

local function with(list, dim, value)
  local copy = { unpack(list) }
  copy[dim] = value
  return copy
end

describe("views", function()
  before_each(function() reference.seed(6) end)

  it("reshape keeps the order, and shares storage just when view can", function()
    local shapes =
      { { 24 }, { 4, 6 }, { 6, 4 }, { 2, 12 }, { 2, 3, 4 }, { 2, 2, 6 }, { 4, 1, 3, 2 }, { 1, 2, 3, 2, 2, 1 } }
    for _ = 1, 300 do
      local x, shape = random(reference.pick(shapes), "float32"), reference.pick(shapes)
      local t, expected = tensor(x), { shape = shape, dtype = x.dtype, values = x.values }
      local reshaped = t:reshape(with(shape, integer(1, #shape), -1))
      local possible, view = pcall(moth.view, t, shape)
      check(expected, reshaped, "reshape", 0)
      if possible then check(expected, view, "view", 0) end
      assert.equal(possible, reshaped:data() == t:data())
    end
    assert.same({ 12, 2, 1 }, moth.ones({ 4, 12 }):slice(2, 1, 6):view({ 4, 3, 2 }):strides())
  end)

  it("cut a tensor into parts", function()
    local x = moth.range(1, 5)
    close({ { 1, 2 }, { 3, 4 }, { 5 } }, x:split(2))
    close({ { 1 }, {}, { 2, 3, 4, 5 } }, x:split({ 1, 0, 4 }))
    close({ { 1, 2, 3 }, { 4, 5 } }, x:chunk(2))
    close({ { 1, 3 }, { 2, 4 } }, x:slice(1, 1, 4):view({ 2, 2 }):unbind(2))
  end)

  it("give the shapes of the edge cases", function()
    local point, x, empty = moth.ones({}), moth.ones({ 2, 1, 3, 1 }), moth.ones({ 0, 3 })
    for _, row in ipairs({
      { point:flatten(), { 1 } },
      { point:t(), {} },
      { point:squeeze(1), {} },
      { point:view({ 1, -1 }), { 1, 1 } },
      { point:expand({ 0 }), { 0 } },
      { x:squeeze(), { 2, 3 } },
      { x:squeeze({ 1, -1 }), { 2, 1, 3 } },
      { x:flatten(1, 3), { 6, 1 } },
      { x:flatten(2), { 2, 3 } },
      { x:slice(1, 2 ^ 53, -2 ^ 53, 2 ^ 53), { 0, 1, 3, 1 } },
      { empty:view({ -1, 5 }), { 0, 5 } },
      { empty:t():flatten(), { 0 } },
      { empty:chunk(2)[1], { 0, 3 } },
    }) do
      assert.same(row[2], row[1]:shape())
    end
  end)

  it("refuse bad shapes, dimensions and indices", function()
    local x = moth.ones({ 2, 3 })
    for _, row in ipairs({
      { "view", { { 4 } }, "2x3" },
      { "view", { { -1, -1 } }, "only one" },
      { "view", { { -2, -3 } }, "negative" },
      { "reshape", { { 0, -1 } }, "0x-1" },
      { "reshape", { { 1, 1, 1, 1, 1, 1, 1, 1, 6 } }, "at most 8" },
      { "expand", { { 4, 3 } }, "size of 1" },
      { "expand", { { 3 } }, "2x3" },
      { "expand", { { -1, 2, 3 } }, "-1x2x3" },
      { "expand", { { 2 ^ 53, 2, 3 } }, "too large" },
      { "permute", { { 1, -2 } }, "twice" },
      { "permute", { { 1 } }, "1 dimensions" },
      { "transpose", { 0, 1 }, "start at 1" },
      { "unsqueeze", { 4 }, "out of range" },
      { "select", { 1, 0 }, "start at 1" },
      { "select", { 2, -4 }, "-4" },
      { "slice", { 1, 1, 2, 0 }, "step" },
      { "narrow", { 2, 2, 3 }, "size 3" },
      { "diagonal", { 0, 1, 1 }, "twice" },
      { "flatten", { 2, 1 }, "after" },
      { "split", { 0 }, "at least 1" },
      { "split", { { 1, 1 }, 2 }, "add up to 2" },
      { "chunk", { 0 }, "at least 1" },
      { "item", {}, "2x3" },
    }) do
      raises(function() moth[row[1]](x, unpack(row[2])) end, "view_spec.lua", row[1], row[3])
    end
    raises(function() x:t():view({ 6 }) end, "use reshape")
  end)
end)

describe("copies", function()
  before_each(function() reference.seed(7) end)

  it("read and write memory as the strides say", function()
    local memory = ffi.new("int32_t[8]", 1, 2, 3, 4, 5, 6, 7, 8)
    local t = moth.from_pointer(memory, { 3, 2 }, { byte_strides = { 4, 16 } })
    assert.same({ { 1, 5 }, { 2, 6 }, { 3, 7 } }, t:totable())
    t:copy_(moth.tensor({ -1, -2 }))
    close({ -1, -1, -1, 4, -2, -2, -2, 8 }, moth.from_pointer(memory, { 8 }), 0)
  end)

  it("convert between all dtypes and layouts", function()
    for _, from in ipairs(reference.DTYPES) do
      for _, to in ipairs(reference.DTYPES) do
        for _, shape in ipairs({ { 3, 19 }, reference.shape() }) do
          local x, target = random(reference.narrower(shape), from), random(shape, to)
          check(reference.map(function(a) return a end, to, x), tensor(x):to(to), from, 0)
          check(reference.map(function(a) return a end, to, x, target), tensor(target):copy_(tensor(x)), from, 0)
        end
      end
    end
  end)

  it("are right across blocks and tasks, and leave the gaps alone", function()
    local x = random({ 67, 1031 }, "int32")
    for _, layout in ipairs(reference.LAYOUTS) do
      check(x, tensor(x, layout):clone(), layout, 0)
    end
    local frame = moth.zeros({ 69, 1033 })
    frame:slice(1, 2, -2):slice(2, 2, -2):fill_(1)
    close({ 67 * 1031, 0, 0 }, { frame:sum(), frame[-1]:sum(), frame:select(2, 1):sum() }, 0)
  end)

  it("share storage only when nothing has to change", function()
    local x = moth.ones({ 2, 3 })
    assert.is_true(x:to("float32"):data() == x:data() and x:contiguous():data() == x:data())
    assert.is_false(x:to("float32", { copy = true }):data() == x:data() or x:clone():data() == x:data())
    assert.same({ 2, 1 }, x:t():contiguous():strides())
  end)

  it("join tensors, with promotion", function()
    for _ = 1, 50 do
      local shape = reference.shape(1)
      local dim = integer(1, #shape)
      local a, b = random(shape, "int8"), random(with(shape, dim, integer(0, 3)), "float16")
      local expected = reference.array(with(shape, dim, shape[dim] + b.shape[dim]), "float16", function(index)
        if index[dim] <= shape[dim] then return reference.at(a, index) end
        return reference.at(b, with(index, dim, index[dim] - shape[dim]))
      end)
      check(expected, moth.cat({ tensor(a), tensor(b) }, reference.pick({ dim, dim - #shape - 1 })), "cat", 0)
    end
    local v = moth.tensor({ 1, 2 })
    close({ { 1, -1 }, { 2, -2 } }, moth.stack({ v, -v }, -1))
    close({ { 1, 2 } }, moth.cat({ moth.ones({ 0 }), v:view({ 1, 2 }) }, 2))
  end)

  it("read an overlapping source before they write it", function()
    for _, size in ipairs({ 4, 300 }) do
      for name, source in pairs({
        copy_ = function(t) return t:t() end,
        add_ = function(t) return t:t() end,
        sub_ = function(t) return t[1] end,
        mul_ = function(t) return t end,
        fill_ = function(t) return t[2][2] end,
      }) do
        local x = moth.range(1, size * size):view({ size, size })
        local expected = moth[name](x:clone(), source(x):clone())
        assert.is_true(moth[name](x, source(x)):eq(expected):all():item(), name)
      end
      local x = moth.range(1, size * size)
      x:slice(1, 2):copy_(x:slice(1, 1, -2))
      assert.is_true(x:eq(moth.range(0, size * size - 1):clamp(1)):all():item())
    end
  end)

  it("refuse what does not fit", function()
    local x = moth.ones({ 2, 3 }, { dtype = "uint8" })
    raises(function() x[1]:copy_(x) end, "copy_", "2x3 into 3")
    raises(function() x:fill_(256) end, "fill_", "256", "uint8")
    raises(function() x:fill_(NAN) end, "fill_", "nan", "uint8")
    raises(function() x:fill_(x) end, "fill_", "0-d")
    raises(function() x[1]:expand({ 2, 3 }):copy_(x) end, "copy_", "share memory")
    raises(function() x:to("half") end, "to", "half")
    raises(function() x:to("meta"):to("cpu") end, "to", "meta")
    raises(function() moth.cat({}) end, "cat", "at least one")
    raises(function() moth.cat({ x, x:t() }) end, "cat", "2x3 and 3x2")
    raises(function() moth.stack({ x, x:t() }) end, "stack", "3x2")
  end)
end)

describe("conversions", function()
  for dtype, fraction_bits in pairs({ float16 = 10, bfloat16 = 7 }) do
    local top, bias = 2 ^ (15 - fraction_bits) - 1, 2 ^ (14 - fraction_bits) - 1
    local function decode(bits)
      local exponent, fraction = math.modf(bits / 2 ^ fraction_bits)
      return (math.min(exponent, 1) + fraction) * 2 ^ (math.max(exponent, 1) - bias)
    end

    it("decode every " .. dtype, function()
      local patterns = ffi.new("uint16_t[65536]")
      local expected = reference.array({ 65536 }, "float64", function(_, position)
        patterns[position - 1] = position - 1
        local magnitude, infinity = (position - 1) % 32768, top * 2 ^ fraction_bits
        local value = magnitude > infinity and NAN or magnitude == infinity and INF or decode(magnitude)
        return position > 32768 and -value or value
      end)
      check(expected, moth.from_pointer(patterns, { 65536 }, { dtype = dtype }):to("float64"), dtype, 0)
    end)

    it("round to the nearest " .. dtype .. ", and ties to even", function()
      local values = { NAN, INF, -INF, 1e-45, 3.4e38 }
      for bits = top * 2 ^ fraction_bits - 1, 0, -7 do
        for _, share in ipairs({ 0, 0.499, 0.5, 0.501 }) do
          values[#values + 1] = (decode(bits) * (1 - share) + decode(bits + 1) * share) * (bits % 3 == 0 and -1 or 1)
        end
      end
      local x = reference.vector(values, "float32")
      check(reference.vector(x.values, dtype), tensor(x):to(dtype), dtype, 0)
      assert.equal(-INF, 1 / moth.tensor(-1e-44):to(dtype):item())
    end)
  end

  it("drop the fraction, wrap narrow integers, and saturate int64", function()
    local x = moth.tensor({ 1.9, -1.9, 300, NAN, INF, -1e30 })
    close({ 1, -1, 300, 0, helpers.int64(-2 ^ 63) - 1, -2 ^ 63 }, x:to("int64"), 0)
    close({ 1, 255, 44 }, x:slice(1, 1, 3):to("uint8"), 0)
    close({ true, true, true, false }, moth.tensor({ 0.5, NAN, 256, 0 }):to("bool"))
  end)
end)
