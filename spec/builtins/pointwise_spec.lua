local helpers = require("spec.support.helpers")
local moth = require("moth")
local reference = require("spec.support.reference")

local LL = require("spec.support.helpers").int64

local close, raises, check = helpers.close, helpers.raises, reference.check
local map, random, tensor = reference.map, reference.random, reference.tensor
local exp, log, INF, NAN = math.exp, math.log, math.huge, 0 / 0

local function erf(x)
  if math.abs(x) > 6 then return x > 0 and 1 or -1 end
  local term, total = x, x
  for n = 1, 150 do
    term = term * 2 * x * x / (2 * n + 1)
    total = total + term
  end
  return total * exp(-x * x) * 2 / math.sqrt(math.pi)
end

local function remainder(a, b)
  local rest = math.fmod(a, b)
  return rest ~= 0 and (rest < 0) ~= (b < 0) and rest + b or rest
end

local function floor_divide(a, b)
  return b == 0 and a / b
    or reference.round((a - math.fmod(a, b)) / b) - (remainder(a, b) == math.fmod(a, b) and 0 or 1)
end

local function maximum(a, b) return (a > b or a ~= a) and a or b end

local function minimum(a, b) return (a < b or a ~= a) and a or b end

-- The dtypes that an op takes, and the dtype that it gives for each.
local function same(dtype) return dtype end
local ANY, NUMERIC, FLOATS = { reference.DTYPES, same }, { reference.NUMERIC, same }, { reference.FLOATS, same }
local REAL = { reference.DTYPES, function(dtype) return reference.is_float(dtype) and dtype or "float32" end }
local TEST = { reference.DTYPES, function() return "bool" end }

local function nonzero(x) return x == 0 and 3 or x end

-- Each row is the op, its dtypes and its function. `with` lists further arguments, and `tame` keeps an integer
-- operand, the last, in the op's domain.
local OPS = {
  { "abs", NUMERIC, math.abs },
  { "neg", NUMERIC, function(a) return -a end },
  { "sign", ANY, function(a) return a > 0 and 1 or a < 0 and -1 or 0 end },
  { "square", NUMERIC, function(a) return a * a end },
  { "relu", NUMERIC, function(a) return maximum(a, 0) end },
  { "floor", NUMERIC, math.floor },
  { "ceil", NUMERIC, math.ceil },
  { "round", NUMERIC, reference.round },
  { "trunc", NUMERIC, function(a) return (math.modf(a)) end },
  { "sqrt", REAL, math.sqrt },
  { "rsqrt", REAL, function(a) return 1 / math.sqrt(a) end },
  { "reciprocal", REAL, function(a) return 1 / a end },
  { "exp", REAL, exp },
  { "expm1", REAL, function(a) return exp(a) - 1 end },
  { "log", REAL, function(a) return log(a) end },
  { "log1p", REAL, function(a) return log(1 + a) end },
  { "log2", REAL, function(a) return log(a) / log(2) end },
  { "sin", REAL, math.sin },
  { "cos", REAL, math.cos },
  { "tan", REAL, math.tan },
  { "asin", REAL, math.asin },
  { "acos", REAL, math.acos },
  { "atan", REAL, math.atan },
  { "sinh", REAL, math.sinh },
  { "cosh", REAL, math.cosh },
  { "tanh", REAL, math.tanh },
  { "erf", REAL, erf },
  { "sigmoid", REAL, function(a) return 1 / (1 + exp(-a)) end },
  { "silu", FLOATS, function(a) return a / (1 + exp(-a)) end },
  { "leaky_relu", FLOATS, function(a) return a > 0 and a or a / 4 end, with = { 0.25 } },
  { "elu", FLOATS, function(a) return a > 0 and a or 2 * (exp(a) - 1) end, with = { 2 } },
  { "gelu", FLOATS, function(a) return a * (1 + erf(a / math.sqrt(2))) / 2 end },
  {
    "gelu",
    FLOATS,
    function(a) return a * (1 + math.tanh(math.sqrt(2 / math.pi) * (a + 0.044715 * a ^ 3))) / 2 end,
    with = { "tanh" },
  },
  { "softplus", FLOATS, function(a) return 2 * a > 3 and a or log(1 + exp(2 * a)) / 2 end, with = { 2, 3 } },
  {
    "nan_to_num",
    ANY,
    function(a) return a ~= a and 2 or a == INF and 3 or a == -INF and -4 or a end,
    with = { 2, 3, -4 },
  },
  { "isnan", TEST, function(a) return a ~= a end },
  { "isinf", TEST, function(a) return math.abs(a) == INF end },
  { "isfinite", TEST, function(a) return math.abs(a) < INF end },
  { "logical_not", TEST, function(a) return a == 0 end },
  { "add", ANY, function(a, b) return a + b end },
  { "add", NUMERIC, function(a, b) return a + 3 * b end, with = { { alpha = LL(3) } } },
  { "sub", NUMERIC, function(a, b) return a - 2 * b end, with = { { alpha = LL(2) } } },
  { "mul", ANY, function(a, b) return a * b end },
  { "div", REAL, function(a, b) return a / b end },
  { "pow", NUMERIC, math.pow, tame = math.abs },
  { "remainder", NUMERIC, remainder, tame = nonzero },
  { "floor_divide", NUMERIC, floor_divide, tame = nonzero },
  { "atan2", REAL, math.atan2 },
  { "maximum", ANY, maximum },
  { "minimum", ANY, minimum },
  { "tanh_backward", FLOATS, function(a, b) return a * (1 - b * b) end },
  { "sigmoid_backward", FLOATS, function(a, b) return a * b * (1 - b) end },
  { "relu_backward", FLOATS, function(a, b) return b <= 0 and 0 or a end },
  {
    "gelu_backward",
    FLOATS,
    function(a, b) return a * ((1 + erf(b / math.sqrt(2))) / 2 + b * exp(-b * b / 2) / math.sqrt(2 * math.pi)) end,
  },
  {
    "gelu_backward",
    FLOATS,
    function(a, b)
      local t = math.tanh(math.sqrt(2 / math.pi) * (b + 0.044715 * b ^ 3))
      return a * (1 + t + b * (1 - t * t) * math.sqrt(2 / math.pi) * (1 + 3 * 0.044715 * b * b)) / 2
    end,
    with = { "tanh" },
  },
  { "eq", TEST, function(a, b) return a == b end },
  { "ne", TEST, function(a, b) return a ~= b end },
  { "lt", TEST, function(a, b) return a < b end },
  { "le", TEST, function(a, b) return a <= b end },
  { "gt", TEST, function(a, b) return a > b end },
  { "ge", TEST, function(a, b) return a >= b end },
  { "logical_and", TEST, function(a, b) return a ~= 0 and b ~= 0 end },
  { "logical_or", TEST, function(a, b) return a ~= 0 or b ~= 0 end },
  { "logical_xor", TEST, function(a, b) return (a ~= 0) ~= (b ~= 0) end },
  { "where", ANY, function(a, b, c) return a ~= 0 and b or c end, mask = 1 },
  { "masked_fill", ANY, function(a, b, c) return b ~= 0 and c or a end, mask = 2 },
  { "clamp", NUMERIC, function(a, b, c) return minimum(maximum(a, b), c) end },
  { "lerp", FLOATS, function(a, b, c) return c < 0.5 and a + c * (b - a) or b - (1 - c) * (b - a) end },
}

local SPECIAL = { NAN, INF, -INF, 0, 1, -1, 0.5, 2.5, -100, 100 }

--- Runs a row on the arrays that `make(i, dtype)` gives, and in place too if the result fits the first.
local function try(row, dtype, make)
  local name, arrays, args = row[1], {}, {}
  for i, arg in ipairs(moth.op(name).args) do
    if arg.holds_tensors then arrays[i] = make(i, i == row.mask and "bool" or dtype) end
  end
  if row.tame and not reference.is_float(dtype) then arrays[#arrays] = map(row.tame, dtype, arrays[#arrays]) end
  for i, array in ipairs(arrays) do
    args[i] = tensor(array)
  end
  for _, extra in ipairs(row.with or {}) do
    args[#args + 1] = extra
  end
  local expected = map(row[3], row[2][2](dtype), unpack(arrays))
  check(expected, moth[name](unpack(args)), name .. " of " .. dtype)
  if name ~= "where" and not name:find("_backward$") and reference.show(expected) == reference.show(arrays[1]) then
    assert.equal(args[1], moth[name .. "_"](unpack(args)))
    check(expected, args[1], name .. "_ of " .. dtype)
  end
end

describe("pointwise", function()
  before_each(function() reference.seed(1) end)

  for _, row in ipairs(OPS) do
    it(row[1] .. (row.with and " with parameters" or "") .. " agrees with the reference", function()
      for _, dtype in ipairs(row[2][1]) do
        for _, shape in ipairs({ {}, { 37 }, reference.shape(), reference.shape() }) do
          try(row, dtype, function(i, own) return random(i == 1 and shape or reference.narrower(shape), own) end)
        end
      end
      for _, dtype in ipairs(reference.FLOATS) do -- each operand has a dimension of its own, so all values meet
        try(row, dtype, function(i, own)
          local array = reference.vector(SPECIAL, own)
          array.shape = { unpack({ #SPECIAL, 1, 1 }, 1, i) }
          return array
        end)
      end
    end)
  end

  it("is right on both sides of a vector, a block and a task", function()
    for _, size in ipairs({ 15, 16, 17, 1023, 1024, 1025, 2049, 65536, 65537 }) do
      local a, b = random({ size }, "float32"), random({ size }, "int8")
      local sum, sine = map(function(x, y) return x + y end, "float32", a, b), map(math.sin, "float32", a)
      for _, layout in ipairs({ "contiguous", "stepped" }) do
        check(sum, tensor(a, layout):add_(tensor(b, layout)), layout, 0)
        check(sine, tensor(a, layout):sin(), layout)
      end
    end
  end)

  it("repeats a broadcast operand across blocks and tasks", function()
    for _, shapes in ipairs({
      { { 23000, 3 }, { 3 }, {} },
      { { 700, 3 }, { 700, 1 }, { 1, 3 } },
      { { 70, 7, 5 }, { 7, 1 }, { 5 } },
      { { 5, 513 }, { 513 }, { 5, 1 } },
      { { 3, 1024 }, { 1024 }, { 1 } },
      { { 3, 1025 }, { 1025 }, { 3, 1 } },
      { { 40, 1, 3 }, { 1, 30, 1 }, { 40, 30, 1 } },
      { { 2, 3, 2, 3, 2, 3, 2, 3 }, { 3, 1, 3, 1, 3, 1, 3 }, { 2, 1, 2, 1 } },
    }) do
      local a, b, c = random(shapes[1], "float32"), random(shapes[2], "float32"), random(shapes[3], "float32")
      local expected = map(function(x, y, weight) return x + weight * (y - x) end, "float32", a, b, c)
      for _, layout in ipairs({ "contiguous", "reversed", "padded" }) do
        local full = tensor(a, layout):expand(expected.shape)
        check(expected, full:lerp(tensor(b), tensor(c)), layout, 0)
        check(expected, tensor(reference.read(full), layout):lerp_(tensor(b), tensor(c)), layout, 0)
      end
    end
  end)

  it("gives an element the same bits wherever it stands", function()
    for _, name in ipairs({ "exp", "tanh", "log", "sigmoid", "gelu" }) do
      local results = moth[name](moth.full({ 1061 }, 0.7231))
      assert.equal(results:amin():item(), results:amax():item(), name)
      assert.equal(results:get(1), moth[name](moth.tensor(0.7231)):item(), name)
    end
  end)

  it("keeps exp and tanh within a few units in the last place, down to the subnormals", function()
    local magnitudes = moth.linspace(-104, 4.485, 50001, { dtype = "float64" }):exp():to("float32")
    local x = moth.cat({ magnitudes, -magnitudes, moth.linspace(-110, 88.72, 50001) })
    for name, units in pairs({ exp = 1.5, tanh = 3 }) do
      local exact = moth[name](x:to("float64"))
      local last_place = (2 ^ (exact:abs():log2():floor() - 23)):clamp(2 ^ -149)
      assert.is_true(((moth[name](x) - exact):abs() / last_place):amax():item() < units, name)
    end
    assert.same({ INF, INF, 0, 0 }, moth.tensor({ 88.73, 1e30, -104, -1e30 }):exp():totable())
    assert.equal(-INF, 1 / moth.tensor({ 0 }):neg():tanh():item())
  end)

  it("keeps erf, GELU and its slope within a few units in the last place, in the lower tail too", function()
    local magnitudes = moth.linspace(-80, 2.5, 50001, { dtype = "float64" }):exp():to("float32")
    local x = moth.cat({ magnitudes, -magnitudes, moth.linspace(-12.9, 12.9, 100001) })
    local wide = x:to("float64")
    local cdf, rise = (-wide / math.sqrt(2)):erfc() / 2, wide * (-wide * wide / 2):exp() / math.sqrt(2 * math.pi)
    local function units(got, exact, size)
      return ((got - exact):abs() / 2 ^ ((size or exact):abs():clamp(2 ^ -126):log2():floor() - 23)):amax():item()
    end
    assert.near(0, units(x:erf(), wide:erf()), 2)
    assert.near(0, units(x:gelu(), wide * cdf), 10)
    assert.near(0, units(moth.ones_like(x):gelu_backward(x), cdf + rise, cdf + rise:abs()), 8)
    assert.same({ 1, -1, 1 }, moth.tensor({ INF, -1e30, 4 }):erf():totable())
    assert.same({ INF, 0, 20 }, moth.tensor({ INF, -1e30, 20 }):gelu():totable())
    assert.equal(-INF, 1 / moth.tensor({ 0 }):neg():erf():item())
    assert.is_true(moth.cat({ moth.tensor({ NAN }):erf(), moth.tensor({ NAN }):gelu() }):isnan():all():item())
  end)

  it("keeps the digits of small arguments to expm1 and log1p", function()
    local x = moth.tensor({ 1e-20 }, { dtype = "float64" })
    close({ { 1 }, { 1 } }, { x:expm1() / x, x:log1p() / x }, 1e-12)
  end)

  it("replaces infinities by the limits of the dtype, unless told otherwise", function()
    local limits = { 65504, (2 - 2 ^ -7) * 2 ^ 127, (2 - 2 ^ -23) * 2 ^ 127, (2 - 2 ^ -52) * 2 ^ 1023 }
    for i, dtype in ipairs({ "float16", "bfloat16", "float32", "float64" }) do
      local x = moth.tensor({ NAN, INF, -INF, 1.5 }, { dtype = dtype })
      assert.same({ 0, limits[i], -limits[i], 1.5 }, x:nan_to_num():totable())
      assert.same({ 0, limits[i], 7, 1.5 }, x:nan_to_num_({ neginf = 7 }):totable())
    end
  end)

  it("decays a weight beside Adam's step, or through its gradient", function()
    for decoupled, expected in pairs({ [true] = 2 * 0.95 + 0.1, [false] = 2 - 0.1 }) do
      local param, options = moth.tensor({ 2 }), { lr = 0.1, weight_decay = 0.5, decoupled_weight_decay = decoupled }
      close({ expected }, param:adam_step_(moth.tensor({ -0.25 }), moth.zeros({ 1 }), moth.zeros({ 1 }), 1, options))
    end
  end)

  it("takes a number on either side", function()
    local x = moth.tensor({ 1, 4 })
    close({ { 1, -2 }, { 2, 0.5 }, { 2, 16 }, { 0, 3 } }, { 2 - x, 2 / x, 2 ^ x, 7 % x })
    close({ { 1, 16 }, { 1, 2 }, { 1, 0.25 }, { -2, -2 } }, { x ^ 2, x ^ 0.5, x ^ -1, x % -3 })
    close({ { 2, 4 }, { 1, 2 }, { 0, 0 } }, { x:clamp(2), x:clamp({ max = 2 }), x:clamp(3, 0) })
  end)

  it("wraps integers, and keeps all 64 bits", function()
    local function of(dtype, ...) return moth.tensor({ ... }, { dtype = dtype }) end
    close(
      { { 4 }, { -128 }, { -2 ^ 31 } },
      { of("uint8", 250) + LL(10), -of("int8", -128), of("int32", 2 ^ 31 - 1) + LL(1) },
      0
    )
    close({ 1 }, of("int64", 2 ^ 60) + 1 - of("int64", 2 ^ 60), 0)
    close({ { -2 ^ 63 }, { 0 } }, { of("int64", -2 ^ 63):floor_divide(LL(-1)), of("int64", -2 ^ 63) % -1 }, 0)
    close({ { true }, { false } }, { of("int8", 1):lt(300), of("int32", 0):eq(2 ^ 32) })
    close({ 0, 1, -1 }, of("int64", 2, 1, -1) ^ of("int64", -3), 0)
  end)

  it("compares a number or a 0-d tensor as the tensor would hold it", function()
    for _, dtype in ipairs(reference.FLOATS) do
      local x = moth.tensor({ 0.1 }, { dtype = dtype })
      assert.is_true(x:eq(0.1):item(), dtype)
      assert.is_true(x:eq(moth.tensor(0.1, { dtype = "float64" })):item(), dtype)
    end
  end)
end)

describe("promotion", function()
  it("gives two tensors the first dtype that covers both", function()
    local exceptions = { ["uint8 int8"] = "int32", ["float16 bfloat16"] = "float32" }
    reference.seed(2)
    for i, low in ipairs(reference.DTYPES) do
      for _, high in ipairs({ unpack(reference.DTYPES, i) }) do
        local a, b, label = random({ 20 }, low), random({ 20 }, high), low .. " " .. high
        local expected = map(function(x, y) return x * y end, exceptions[label] or high, a, b)
        check(expected, tensor(a) * tensor(b), label, 0)
        check(expected, tensor(b) * tensor(a), label, 0)
      end
    end
  end)

  it("lets a number or a 0-d tensor count only if it is of a higher kind", function()
    local function scalar(dtype) return moth.ones({}, { dtype = dtype }) end
    for _, row in ipairs({
      { "bool", true, "bool" },
      { "bool", 2, "int64" },
      { "int8", 2, "int8" },
      { "int64", 0.5, "float32" },
      { "int64", 2 ^ 60, "float32" },
      { "float16", 0.1, "float16" },
      { "uint8", scalar("int64"), "uint8" },
      { "int32", scalar("float64"), "float64" },
      { "bfloat16", scalar("float64"), "bfloat16" },
    }) do
      assert.equal(row[3], (moth.ones({ 2 }, { dtype = row[1] }) * row[2]):dtype())
    end
    assert.equal("float32", moth.where(scalar("bool"), 1, 0):dtype())
    assert.equal(0.1, (scalar("float64") * 0.1):item())
  end)
end)

describe("pointwise errors", function()
  local floats, ints, flags = moth.ones({ 2, 3 }), helpers.ints({ 1, 0 }), moth.tensor({ true, false })

  it("name the op and what it got", function()
    raises(function() return floats + ints end, "pointwise_spec.lua", "add", "2x3 with 2", "3 ~= 2")
    raises(function() return floats * "2" end, "mul", "'b'")
    raises(function() return flags - flags end, "sub", "bool")
    raises(function() return -flags end, "neg", "bool")
    raises(function() return ints % ints end, "remainder", "division by zero")
    raises(function() return ints ^ -1 end, "pow", "negative power")
    raises(function() ints:floor_divide(0) end, "floor_divide", "division by zero")
    raises(function() ints:add(ints, { alpha = 0.5 }) end, "alpha", "int64")
    raises(function() ints:silu() end, "silu", "float", "int64")
    raises(function() ints:to("uint8"):masked_fill(flags, 256) end, "256", "uint8")
    raises(function() floats:gelu("fast") end, "gelu", "fast")
    raises(function() floats:clamp() end, "clamp", "min or max")
    raises(function() moth.where(ints, 1, 2) end, "where", "bool", "int64")
  end)

  it("leave the target of a write as it was", function()
    raises(function() ints:add_(0.5) end, "add_", "float32", "int64")
    raises(function() ints:add_(ints:view({ 2, 1 })) end, "add_", "2x2")
    raises(function() ints:remainder_(ints) end, "remainder_", "division by zero")
    raises(function() ints:expand({ 3, 2 }):add_(1) end, "add_", "share memory")
    close({ 1, 0 }, ints, 0)
  end)
end)
