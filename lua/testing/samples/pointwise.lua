local input = require("moth.testing.input")

local FLOATS, INF, INTEGERS, NUMERIC, SIGNED = input.FLOATS, input.INF, input.INTEGERS, input.NUMERIC, input.SIGNED
local between, given, mask, positive, real = input.between, input.given, input.mask, input.positive, input.real
local ROW, COLUMN = input.special(), input.special("column")

local MASK = given({ 1, 0, 1 }):as("bool")

local function unary(ops, dtypes, x)
  return {
    ops = ops,
    dtypes = dtypes,
    large = function(n) return { { x(n) } } end,
    { x(2, 9) },
    { x() },
    { x(0, 2) },
  }
end

--- `a` and `b` make the operands.
local function binary(ops, dtypes, a, b)
  return {
    ops = ops,
    dtypes = dtypes,
    large = function(n) return { { a(n), b(n) }, { a(math.floor(n / 33), 33), b(33) } } end,
    { a(2, 9), b(2, 9) },
    { a(2, 1), b(2, 1, 3) },
    { a(2, 3), b(3) },
    { a(3), b() },
    { a(), b(3) },
    { a(), b() },
    { a(0, 3), b(3) },
    { a(3), 2 },
    { a(3), 0.75 },
    { 2, ops == "pow" and a(3) or b(3) },
    { 0.1, b(3) },
    { a(2, 3), b(3):as("int32") },
    { a(2, 3), b(3):as("float16") },
    { a(3), b():as("float64") },
  }
end

local function small(...) return between(-0.9, 0.9, ...) end
local function negative(...) return between(-3, -0.5, ...) end
local function wide(...) return between(-100, 100, ...) end

local SIGNS = "abs neg relu floor ceil round trunc"
local TOTAL =
  "sign square exp expm1 sin cos atan sinh cosh tanh erf sigmoid isnan isinf isfinite logical_not nan_to_num"
local OF_POSITIVE, OF_SMALL = "sqrt rsqrt reciprocal log log1p log2", "tan asin acos"
local ACTIVATIONS = "silu leaky_relu elu gelu softplus"
local COMMUTING = "add mul maximum minimum eq ne lt le gt ge logical_and logical_or logical_xor"
local DIVIDING = "remainder floor_divide"
local COMPOSED = "logsigmoid hardsigmoid hardswish mish selu celu"
local BITS = { "bool", unpack(INTEGERS) }

return {
  unary(SIGNS, NUMERIC, real),
  unary(TOTAL, input.ALL, real),
  unary(OF_POSITIVE, input.ALL, positive),
  unary(OF_SMALL, input.ALL, small),
  unary(ACTIVATIONS, FLOATS, real),
  { ops = table.concat({ SIGNS, TOTAL, OF_POSITIVE, OF_SMALL, ACTIVATIONS }, " "), dtypes = FLOATS, { ROW } },
  { ops = "round", dtypes = FLOATS, gradient = "rough", { given({ -2.5, -1.5, -0.5, 0.5, 1.5, 2.5 }) } },
  {
    ops = "round",
    dtypes = FLOATS,
    { wide(9), decimals = -1 },
    { given({ 0.123, -2.718 }), decimals = 2 },
    { ROW, decimals = 1 },
  },
  { ops = "nan_to_num", dtypes = FLOATS, { ROW, 2, 3, -4 }, { ROW, neginf = 0.5 } },
  { ops = "leaky_relu", dtypes = FLOATS, { real(2, 3), negative_slope = 0.2 }, { real(5), -2 } },
  { ops = "elu", dtypes = FLOATS, { real(2, 3), alpha = 1.5 } },
  { ops = "gelu", dtypes = FLOATS, { real(2, 9), approximate = "tanh" }, { ROW, approximate = "tanh" } },
  { ops = "softplus", dtypes = FLOATS, { real(2, 9), 2, 1 }, { real(5), beta = -0.5 } },

  binary(COMMUTING .. " atan2", input.ALL, real, real),
  binary("div", input.ALL, real, positive),
  binary("sub", NUMERIC, real, real),
  binary(DIVIDING, NUMERIC, real, positive),
  binary("pow", NUMERIC, positive, real),
  { ops = COMMUTING .. " sub div pow atan2 " .. DIVIDING, dtypes = FLOATS, { COLUMN, ROW }, { ROW, INF }, { ROW, 0 } },
  { ops = DIVIDING .. " div", dtypes = SIGNED, { real(2, 9), negative(9) } },
  {
    ops = "div",
    dtypes = SIGNED,
    { real(2, 9), positive(9), rounding_mode = "trunc" },
    { real(2, 9), negative(9), rounding_mode = "floor" },
    { real(9), -2, rounding_mode = "trunc" },
  },
  { ops = "add sub mul", dtypes = INTEGERS, { wide(2, 9), wide(9) } },
  {
    ops = COMMUTING .. " sub " .. DIVIDING,
    dtypes = { "int64" },
    { given({ 2 ^ 40 + 1, -2 ^ 35, 2 ^ 32 + 7 }), given({ 3, -5, 7 }) },
  },
  { ops = "add", dtypes = NUMERIC, { real(2, 3), real(3), alpha = 3 } },
  { ops = "sub", dtypes = input.SIGNED, { real(2, 3), real(3), alpha = 3 } },
  { ops = "add sub", dtypes = FLOATS, { real(2, 3), real(3), alpha = 0.3 } },
  { ops = "pow", dtypes = NUMERIC, { real(9), 2 }, { real(9), 3 }, { real(3), 0 }, { real(3), 1 } },
  {
    ops = "pow",
    dtypes = FLOATS,
    { 2, real(3) },
    { positive(9), 0.5 },
    { positive(9), -1 },
    { positive(3), -0.5 },
    { ROW, 3 },
  },
  {
    ops = "add",
    large = function(n)
      local samples = input.rows(n, function(rows, length) return { real(rows, length), real(rows, 1) } end)
      samples[#samples + 1] = { real(n, 3), real(3) }
      samples[#samples + 1] = { real(math.floor(n / 35), 1, 7), real(5, 1):as("int8") }
      return samples
    end,
  },

  {
    ops = "where",
    large = function(n) return { { mask(n), real(n), real(n) } } end,
    { mask(2, 9), real(2, 9), real(2, 9) },
    { MASK, real(2, 3), real(2, 1) },
    { MASK, 1, real() },
    { MASK, real(3), 0.5 },
    { mask(), real(3), real(3):as("int32") },
    { mask(0), real(), real(2, 1) },
  },
  {
    ops = "masked_fill",
    large = function(n) return { { real(n, 3), mask(3), 1 } } end,
    { real(2, 9), mask(2, 9), 1 },
    { real(2, 3), MASK, real() },
    { real(), mask(), 0 },
    { real(0, 3), MASK, 1 },
  },
  { ops = "where", dtypes = FLOATS, { mask(11, 11), ROW, COLUMN } },
  { ops = "masked_fill", dtypes = FLOATS, { ROW, mask(11), -INF } },
  {
    ops = "clamp",
    large = function(n) return { { real(n), real(n), positive(n) } } end,
    { real(4, 3), real(3), real(4, 1) },
    { real(9), 0, 1 },
    { real(9), real() },
    { real(9), max = 0 },
    { real(9), -0.5, 1.5 },
    { real(9), 2, 1 },
    { real(), 1 },
    { real(0), 1 },
  },
  { ops = "clamp", dtypes = FLOATS, { COLUMN, ROW }, { COLUMN, max = ROW }, { ROW, -1, 1 } },
  {
    ops = "lerp",
    dtypes = FLOATS,
    large = function(n) return { { real(n), real(n), small(n) } } end,
    { real(2, 3), real(3), real(2, 1) },
    { real(3), real(3), 0.7 },
    { real(3), real(), 0.25 },
    { real(), real(), real() },
    { real(0), real(1), 1 },
    { COLUMN, ROW, 0.25 },
  },

  { ops = "asinh erfc exp2", { real(2, 9) }, { real() }, { real(0, 2) } },
  { ops = "log10 lgamma digamma", { positive(2, 9) }, { positive(0, 2) } },
  { ops = "lgamma digamma", dtypes = { "float32", "float64" }, { given({ -0.25, -1.5, -7.75, 0.125, 12, 40 }) } },
  { ops = "atanh erfinv", { small(2, 9) }, { small() } },
  { ops = "acosh", { given({ 1.5, 2, 9.25, 100 }) } },
  { ops = "frac frac_ exp2_ " .. COMPOSED, dtypes = FLOATS, { real(2, 9) }, { real() }, { real(0, 2) } },
  { ops = "hardtanh relu6", dtypes = SIGNED, { between(-8, 8, 2, 9) }, { real() } },
  { ops = "relu6", dtypes = { "uint8" }, { between(0, 8, 9) } },
  { ops = "hardtanh", dtypes = NUMERIC, { real(9), 0.5, 2.5 } },
  { ops = "softsign", dtypes = NUMERIC, { real(2, 9) } },
  { ops = "softsign", dtypes = { "bool" }, pytorch = false, { real(3) } },
  { ops = "celu", dtypes = FLOATS, { real(9), 0.5 }, { real(9), -2 } },
  {
    ops = "asinh acosh atanh log10 exp2 erfc erfinv lgamma digamma frac hardtanh relu6 softsign " .. COMPOSED,
    dtypes = { "float32" },
    { ROW },
  },
  { ops = "prelu", dtypes = FLOATS, { real(2, 3, 2), real(3) }, { real(4), real() }, { real(), real(1) } },
  { ops = "glu", dtypes = FLOATS, { real(3, 4) }, { real(4, 3), 1 }, { real(0, 2) } },

  { ops = "copysign", { real(2, 9), real(9) } },
  { ops = "hypot logaddexp", dtypes = FLOATS, { real(2, 9), real(9) }, { real(3), real():as("float64") } },
  { ops = "xlogy", { real(2, 9), positive(9) }, { 2, positive(3) } },
  { ops = "fmod", dtypes = NUMERIC, { real(2, 9), positive(9) }, { real(3), 2 } },
  { ops = "fmod", dtypes = SIGNED, { real(2, 9), negative(9) } },
  { ops = "copysign", dtypes = FLOATS, { real(3), -2 } },
  { ops = "hypot logaddexp xlogy fmod", dtypes = { "float32" }, { COLUMN, ROW } },
  { ops = "bitwise_and bitwise_or bitwise_xor", dtypes = BITS, { wide(2, 9), wide(9) }, { wide(3), 5 } },
  { ops = "bitwise_not bitwise_not_", dtypes = BITS, { wide(2, 9) }, { wide() } },
  {
    ops = "bitwise_left_shift bitwise_right_shift",
    dtypes = INTEGERS,
    { wide(2, 9), between(0, 9, 9) },
    { wide(3), 2 },
  },
  {
    ops = "bitwise_left_shift bitwise_right_shift",
    dtypes = { "int32", "int64" },
    { given({ { -5 }, { 4 } }), given({ -1, 31, 32, 63, 64, 100 }) },
  },
}
