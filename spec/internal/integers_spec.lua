local ffi = require("ffi")
local helpers = require("spec.support.helpers")
local lazy = require("moth.wrappers.lazy")
local moth = require("moth")
local named = require("moth.wrappers.named")
local nested = require("moth.wrappers.nested")

local LL, close, ints, raises = helpers.int64, helpers.close, helpers.ints, helpers.raises
local BIG = LL(2 ^ 53) + 1

local function of(dtype, list) return moth.tensor(list, { dtype = dtype }) end

--- Each gives `fn(x)` by another way to the kernel.
local WAYS = {
  plain = function(fn, x) return fn(x) end,
  ["under a mode"] = function(fn, x) return moth.with(helpers.spy("spy", {}), fn, x) end,
  ["in a wrapper"] = function(fn, x) return fn(helpers.forwarding_wrapper("forwarding"):wrap(x)).inner end,
  ["under vmap"] = function(fn, x) return moth.vmap(fn)(x:unsqueeze(1))[1] end,
  named = function(fn, x) return fn(named:wrap(x, { names = { "N" } })):rename() end,
  nested = function(fn, x) return fn(nested:from({ x })):values() end,
  lazy = function(fn, x) return fn(lazy:wrap(x)):eval() end,
  compiled = function(fn, x)
    local compiled = moth.compile(fn)
    compiled(x:zeros_like())
    return compiled(x)
  end,
  sandboxed = function(fn, x)
    local sandbox = moth.sandbox()
    return sandbox:take(sandbox:give(fn)(sandbox:give(x)))
  end,
}

describe("an integer tensor with a Lua number", function()
  local RANGES = { uint8 = { 0, 255 }, int8 = { -128, 127 }, int32 = { -2 ^ 31, 2 ^ 31 - 1 } }
  local OPS = {
    add = function(a, b) return a + b end,
    sub = function(a, b) return a - b end,
    mul = function(a, b) return a * b end,
    pow = function(a, b) return a ^ b end,
    floor_divide = function(a, b) return math.floor(a / b) end,
  }

  for name, true_value in pairs(OPS) do
    it(("gives the true value of %s, and raises only if that does not fit"):format(name), function()
      local numbers = { -2 ^ 31, -128, -3, -2, -1, 0, 1, 2, 3, 7, 127, 128, 255, 300, 2 ^ 31 - 1 }
      for dtype, range in pairs(RANGES) do
        local function fits(value) return value >= range[1] and value <= range[2] and value % 1 == 0 end
        local lists = { { 0, 1, 2 }, { -1, 1 }, { -2, -1, 2 }, { 1, 7 }, { 2, range[2] }, { range[1], 2 } }
        for case = 0, 4 * #lists * #numbers - 1 do
          local swapped, copies = case % 2 == 1, case % 4 < 2 and 1 or 100 -- many elements are checked by their range
          local list, number = lists[math.floor(case / 4) % #lists + 1], numbers[math.floor(case / 4 / #lists) + 1]
          local wanted, all_fit = {}, name ~= "floor_divide" or fits(number)
          for i, element in ipairs(list) do
            wanted[i] = true_value(swapped and number or element, swapped and element or number)
            all_fit = all_fit
              and fits(wanted[i])
              and (name ~= "pow" or (swapped and element or number) >= 0 or swapped and math.abs(number) == 1)
          end
          if fits(list[1]) then
            local x = of(dtype, list):tile(copies)
            local ok, got = pcall(moth[name], swapped and number or x, swapped and x or number)
            local label = ("%s %s, %.0f, %s"):format(dtype, helpers.show(list), number, swapped)
            assert.equal(all_fit, ok, label)
            if ok then assert.is_true(got:dtype() == dtype and got:equal(of(dtype, wanted):tile(copies)), label) end
          end
        end
      end
    end)
  end

  for name, way in pairs(WAYS) do
    it("raises and names the cure, or wraps with an int64: " .. name, function()
      local x = of("uint8", { 10, 200 }):tile(5000)
      raises(function()
        way(function(t) return t * 2.0 - t end, x)
      end, "200 * 2 does not fit in uint8", ":to(", "LL")
      close({ 10, 200 }, way(function(t) return t * LL(2) - t end, x):slice(1, 1, 2), 0)
      close(
        { 25, 95 },
        way(function(t) return t + 5 + t:floor_divide(1) - t:gt(99):to("uint8") * 54 end, x):slice(1, 1, 2),
        0
      )
    end)
  end

  it("is checked in int64, with alpha, and as the argument of a compiled function", function()
    raises(function() return ints({ 2 ^ 62 }) * 2 end, "does not fit in int64")
    local a, b = of("uint8", { { 5 }, { 10 } }), of("uint8", { 1, 2 })
    close({ { 3, 1 }, { 8, 6 } }, a:sub(b, { alpha = 2 }), 0)
    raises(function() a:sub(b, { alpha = 3 }) end, "5 - 3 * 2 does not fit")
    close(
      { 2, 0 },
      of("uint8", { 5, 24 }):tile(100):sub(of("uint8", { 1, 8 }):tile(100), { alpha = 3 }):slice(1, 1, 2),
      0
    )
    local scale = moth.compile(function(x, k) return x * k end)
    scale(b, 2)
    raises(function() scale(b, 200) end, "2 * 200 does not fit")
  end)

  it("writes nothing if it raises", function()
    local x = of("int8", { 1, 100 })
    raises(function() x:add_(100) end, "100 + 100")
    assert.same({ { 1, 100 }, 0 }, { x:totable(), x:version() })
  end)

  it("is checked where it is added at repeated indices", function()
    local counts, often = of("uint8", { 0, 250 }), ints({ 1 }):expand({ 255 })
    close({ 255, 250 }, counts:scatter_add(1, often, 1), 0)
    close({ 200, 255 }, counts:index_put({ ints({ 1 }):tile(40):pad({ 0, 1 }, "constant", 2) }, 5, true), 0)
    raises(function() counts:scatter_add_(1, often, 2) end, "does not fit in uint8")
    raises(function() counts:index_put_({ ints({ 2, 2 }) }, 3, true) end, "does not fit in uint8")
    close({ 0, 250 }, counts, 0)
    close({ 254, 250 }, counts:scatter_add(1, often, LL(2)), 0)
  end)

  it("does not drop a fraction that is written, unless a dtype is asked for", function()
    local x, first = ints({ { 1, 2 } }), ints({ 1 })
    for _, write in ipairs({
      function() x[1] = 2.5 end,
      function() x[1] = { 1, 2.5 } end,
      function() x:set(1, 1, 2.5) end,
      function() x:masked_fill(x:gt(0), 2.5) end,
      function() x:index_put({ first }, 2.5) end,
      function() x[1]:scatter_add(1, first, 2.5) end,
      function() x:pad({ 1, 1 }, "constant", 2.5) end,
      function() x:full_like(2.5) end,
    }) do
      raises(write, "2.5 does not fit in int64")
    end
    close({ { 2 }, { 2 } }, { ints({ 2.5 }), moth.full({ 1 }, 2.5, { dtype = "int64" }) }, 0)
  end)

  it("is compared exactly", function()
    assert.is_true(ints(2 ^ 24 + 1):gt(2 ^ 24 + 0.5):item())
    assert.is_true(ints(2):lt(2 + 1e-9):item())
    assert.is_false(ints(LL(2 ^ 60) + 1):eq(2 ^ 60):item())
  end)
end)

describe("an int64", function()
  it("comes out as a number within 2^53, and as cdata beyond", function()
    local x = ints({ 7, -2 ^ 53, BIG, -BIG })
    for _, list in ipairs({
      x:totable(),
      { x[1]:item(), x:get(2), x[3]:item(), moth.with(helpers.spy("spy", {}), x.get, x, 4) },
    }) do
      assert.same({ "number", "number", "cdata" }, { type(list[1]), type(list[2]), type(list[3]) })
      assert.is_true(list[1] == 7 and list[2] == -2 ^ 53 and list[3] == BIG and list[4] == -BIG)
    end
    assert.equal("tensor({ 9007199254740993, -9007199254740993})", tostring(x:slice(1, 3)))
  end)

  it("makes int64 tensors", function()
    for _, x in ipairs({
      moth.tensor({ 1, BIG }),
      moth.full({ 2 }, BIG),
      moth.range(BIG - 1, BIG),
      moth.randint(BIG, BIG, { 2 }),
      moth.where(moth.tensor({ false, true }), BIG, LL(0)),
      ints({ 0, 0 }):fill_(ffi.cast("uint64_t", BIG)),
      ints({ 0 }):pad({ 0, 1 }, "constant", BIG),
      ints({ 0, 2 ^ 60 }):clamp(nil, BIG),
      ints({ 0, BIG * 3 }):div(LL(3), { rounding_mode = "trunc" }),
      nested:from({ ints({ 1 }) }):to_padded(BIG, { LL(1), LL(2) })[1],
    }) do
      assert.is_true(x:dtype() == "int64" and x:numel() == 2 and x:get(2) == BIG, tostring(x))
    end
    raises(function() moth.tensor({ 0.5, BIG }) end, "data[1] is 0.5, which does not fit in int64")
    raises(function() of("int32", { BIG }) end, "does not fit in int32")
    raises(function() ints({ ffi.cast("uint64_t", -1) }) end, "no int64")
    raises(function() return ints({ 1 }) + ffi.new("int[1]") end, "no int64")
  end)

  it("serves as a size, an index, a dimension, an option and a seed", function()
    local one, two = LL(1), LL(2)
    local x = moth.range(one, LL(6)):view({ two, LL(3) }):to("float32")
    x[one] = two
    close({ 6, 15, 2, 5, 4 }, {
      x:sum(two)[one],
      x:sum({ two }):get(two),
      x:size(one),
      x:get(two, two),
      x:flip(one):narrow(two, one, one):get(1, 1),
    })
    close({ 6, 7, 8 }, moth.vmap(moth.sum, { two })(x))
    assert.same({ 1, 2, 2, 2 }, moth.nn.Conv2d(two, one, { two, two }).weight:shape())
    moth.configure({ threads = LL(0) })
    local generator = moth.generator(BIG)
    local restored = moth.generator(0):set_state(generator:get_state())
    assert.is_true(restored:initial_seed() == BIG)
    assert.is_false(
      moth.rand({ 4 }, { generator = restored }):equal(moth.rand({ 4 }, { generator = moth.generator(2 ^ 53) }))
    )
  end)

  it("is a number like any other beside floats, with gradients too", function()
    local function f(x, k)
      return (x * k + x:add(x, { alpha = k }) + x ^ k + moth.pow(k, x) + x:clamp(k) + x:lerp(k, k) + x / k):sum()
    end
    local x = moth.tensor({ 1, 4 })
    close({ moth.value_and_grad(f)(x, 3) }, { moth.value_and_grad(f)(x, LL(3)) })
  end)
end)

describe("max and min", function()
  it("give one value without dim, and the indices too with it", function()
    local x = moth.tensor({ { 4, 9, 6 } })
    local function count(...) return select("#", ...) end
    for _, op in ipairs({ moth.max, x.min, moth.ops.core.max }) do
      assert.same(
        { 1, 1, 1, 1 },
        { count(op(x)), count(op(x, nil, true)), count(op(x, { keepdim = true })), count(op(x, x)) }
      )
      assert.same(
        { 2, 2, 2, 2 },
        { count(op(x, 1)), count(op(x, LL(1))), count(op(x, { dim = 1 })), count(op({ x = x, dim = 1 })) }
      )
    end
    close({ { 4, 9, 6 } }, x:clamp(x:min()))
  end)
end)
