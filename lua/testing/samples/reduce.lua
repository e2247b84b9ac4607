local input = require("moth.testing.input")

local FLOATS, INF, NAN, NUMERIC = input.FLOATS, input.INF, input.NAN, input.NUMERIC
local between, distinct, given, real = input.between, input.distinct, input.given, input.real

local SPECIAL = input.special()
local STEPS = given({ 0, 1, 1, 1, 3, 4 })
local ROWS = given({ { 1, NAN, 3, NAN }, { -INF, 2, INF, 0 }, { -INF, -INF, -INF, -INF }, { 1, INF, 2, 3 } })

--- Over the last dimension at each length, then over the first, the middle and all. Long sums should not cancel.
local function large(x, of_all)
  return function(n)
    local count = math.floor(n / 33)
    return input.rows(
      n,
      function(rows, length) return { x(rows, length), dim = 2 } end,
      { x(n, 3), dim = 1 },
      { x(3, n), dim = 1 },
      { x(count, 33), dim = 1 },
      { x(3, count, 11), dim = 2 },
      of_all and { x(3, n) } or nil
    )
  end
end

local function over_dims(ops, dtypes, x)
  return {
    ops = ops,
    dtypes = dtypes,
    large = large(x, true),
    { real(2, 9), dim = 2 },
    { real(2, 3) },
    { real(2, 3, 2), dim = { 1, -1 } },
    { real(2, 3, 2), dim = 2, keepdim = true },
    { real(3, 2), dim = 1 },
    { real(2, 3), keepdim = true },
    { real(), dim = 1 },
    { real(0, 3), dim = 2 },
  }
end

local function small(...) return between(0, 1, ...) end
local function ones(...) return between(1, 1, ...) end
local function rare(...) return between(0, 100, ...) end

return {
  over_dims("sum logsumexp", input.ALL, small),
  over_dims("mean var std norm", FLOATS, small),
  over_dims("prod", input.ALL, ones),
  over_dims("amax amin", input.ALL, distinct),
  over_dims("any all", input.ALL, rare),
  { ops = "assert_all", pytorch = false, { ones(2, 3), "no zeros" }, { ones(), "no zeros" }, { real(0), "no zeros" } },
  { ops = "sum prod any all logsumexp", { real(0, 3), dim = 1 }, { real(0) } },
  { ops = "mean var std norm", dtypes = FLOATS, gradient = "rough", { real(0, 3), dim = 1 }, { real(0) } },
  {
    ops = "sum mean prod amax amin any all logsumexp var std norm max min argmax argmin cumsum sort argsort",
    dtypes = FLOATS,
    gradient = "rough",
    { ROWS, dim = 2 },
    { ROWS, dim = 1 },
  },
  { ops = "sum prod", { real(2, 3), 2, dtype = "float64" }, { between(0, 2, 2, 3), dtype = "int8" } },
  {
    ops = "mean",
    dtypes = FLOATS,
    { real(2, 3), 2, dtype = "float64" },
    { real(2, 3):as("int32"), dtype = "float32" },
  },
  { ops = "sum", dtypes = input.INTEGERS, { between(90, 120, 3, 9), 2 } },
  { ops = "sum amax max", dtypes = { "int64" }, { given({ 2 ^ 40 + 1, 2 ^ 40 + 2, -2 ^ 33, 5 }) } },
  { ops = "prod", dtypes = FLOATS, { given({ 2, 0, 3 }) }, { given({ 0, 0, 3 }) } },
  {
    ops = "var std",
    dtypes = FLOATS,
    { real(2, 5), dim = 2, correction = 0 },
    { real(2, 5), correction = 0.5 },
    { real(2, 5), 2, false },
    { real(2, 5), false },
  },
  {
    ops = "norm",
    dtypes = FLOATS,
    { real(2, 5), 1, 2 },
    { real(2, 5), 3 },
    { real(2, 5), dtype = "float64" },
    { real(2, 5), 0, 1 },
    { real(2, 5), INF, 2 },
    { real(2, 5), -INF, 2 },
    { input.positive(2, 5), -1.5, 2, true },
  },
  {
    ops = "max min argmax argmin",
    large = large(distinct, true),
    { real(2, 9), 2 },
    { real(2, 3) },
    { real(2, 3), 1 },
    { real(2, 3, 2), -2, true },
    { real(2, 3), keepdim = true },
    { real(), 1 },
    { real(0, 3), 2 },
  },
  { ops = "max min", { real(2, 3), real(3) } },
  { ops = "max argmin", large = function(n) return { { real(3, n), 2 }, { real(n, 3), 1 } } end },
  {
    ops = "cumsum",
    large = large(small),
    { real(2, 9), 2 },
    { real(3, 2, 2), 1 },
    { real(2, 3), -1, dtype = "float64" },
    { real(), 1 },
    { real(0, 3), 1 },
  },
  {
    ops = "sort argsort",
    large = large(real),
    { real(2, 9) },
    { real(9, 2), dim = 1, descending = true },
    { real(2, 3, 2), dim = 2, stable = true },
    { real() },
    { real(0, 3), dim = 1 },
  },
  { ops = "sort argsort", dtypes = FLOATS, { SPECIAL }, { SPECIAL, descending = true } },
  {
    ops = "topk",
    dtypes = NUMERIC,
    large = function(n) return { { distinct(3, n), 33 }, { distinct(n, 3), 2, 1, false } } end,
    { distinct(2, 9), 3 },
    { distinct(5, 2), 2, 1, false, true },
    { distinct(4), 4 },
    { distinct(4), 0 },
    { real(), 1 },
    { real(0, 3), 2 },
  },
  { ops = "topk", dtypes = { "bool" }, { given({ 0, 1, 0 }), 1 } },
  { ops = "topk", dtypes = FLOATS, { SPECIAL, 4 }, { SPECIAL, 4, largest = false } },
  {
    ops = "equal allclose",
    { given({ 1, 0, 1 }), given({ 1, 0, 1 }) },
    { real(2, 9), real(2, 9) },
    { ones(), ones() },
    { real(0), real(0) },
  },
  { ops = "equal", needs_data = false, { ones(2, 3), ones(3) } },
  { ops = "allclose", { ones(2, 3), ones(3) } },
  { ops = "equal allclose", dtypes = FLOATS, { SPECIAL, SPECIAL } },
  {
    ops = "allclose",
    dtypes = FLOATS,
    { SPECIAL, SPECIAL, equal_nan = true },
    { real(9), real(9), atol = 9 },
    { given({ 2 }), given({ 3 }), 0.4, 0 },
    { given({ 3 }), given({ 2 }), 0.4, 0 },
  },
  {
    ops = "cumprod",
    { between(-2, 2, 2, 7), 2 },
    { between(-2, 2, 3, 2, 2), 1, dtype = "float64" },
    { real(), 1 },
    { real(0, 3), 1 },
    { given({ { 2, 0, 3, 1, 2 }, { 0, 3, 0, 2, 1 } }), 2 },
  },
  { ops = "cummax cummin", large = function(n) return { { real(2, n), 2 } } end, { real(2, 9), 2 } },
  { ops = "logcumsumexp", dtypes = FLOATS, { real(2, 7), 2 }, { given({ -300, 200, 0, 201 }), 1 } },
  { ops = "logcumsumexp cummax cummin", dtypes = FLOATS, { real(3, 2, 2), 1 }, { real(), 1 }, { real(0, 3), 1 } },
  { ops = "cumprod logcumsumexp cummax cummin median", dtypes = { "float32" }, gradient = "rough", { ROWS, 2 } },
  {
    ops = "diff",
    { real(2, 5) },
    { real(4, 2), 2, 1, real(1, 2), real(2, 2) },
    { real(3), append = real(1) },
    { real(3), 5 },
  },
  { ops = "count_nonzero", { input.unit(2, 3, 2), { 1, -1 } }, { input.unit(2, 3) }, { real() }, { real(0, 3), 1 } },
  { ops = "median", { real(2, 6), 2 }, { real(3, 2), 1, true }, { real(2, 3) }, { real(), 1 }, { real(0, 3), 2 } },
  { ops = "median", dtypes = FLOATS, gradient = "rough", { SPECIAL }, { real(0) } },
  {
    ops = "quantile",
    dtypes = FLOATS,
    { distinct(2, 6), given({ 0.25, 0.5, 0.875 }), 2 },
    { distinct(2, 3), 0.25, keepdim = true },
    { distinct(5, 2), 0.625, 1, true, interpolation = "nearest" },
    { distinct(6), 0.5, interpolation = "midpoint" },
    { distinct(6), 0.5, interpolation = "lower" },
    { distinct(6), 0.5, interpolation = "higher" },
    { real(), 1 },
  },
  { ops = "quantile", dtypes = { "float32" }, gradient = "rough", { ROWS, 0.5, 1 } },
  {
    ops = "searchsorted",
    { STEPS, between(0, 5, 2, 9) },
    { given({ { 0, 1, 1 }, { 1, 2, 4 } }), between(0, 5, 2, 4), right = true, out_int32 = true },
    { STEPS, 1, side = "right" },
    { given({ 3, 0, 1 }), between(0, 4, 5), sorter = input.indices({ 2, 3, 1 }) },
    { real(0), real(2) },
  },
  { ops = "searchsorted", dtypes = FLOATS, { STEPS, SPECIAL } },
  {
    ops = "bincount",
    dtypes = input.INTEGERS,
    { input.index(5, 9):tested() },
    { input.index(3, 9), real(9):as("float32"), 6 },
    { input.index(3, 0), minlength = 2 },
  },
  {
    ops = "histc",
    dtypes = FLOATS,
    gradient = "none",
    { real(2, 9), 4, -2, 2 },
    { given({ 0, 1, 2.5, 4, 4 }), 4 },
    { ones(3), 3 },
    { real(0), 2 },
    { SPECIAL, 2, -1, 1 },
  },
  {
    ops = "unique",
    gradient = "none",
    { input.unit(2, 9) },
    { input.unit(2, 3), true, true, true },
    { input.unit(9, 2), return_inverse = true, dim = 1 },
    { real(), return_counts = true },
    { input.unit(2, 9), true, dim = 2 },
    { real(0) },
  },
}
