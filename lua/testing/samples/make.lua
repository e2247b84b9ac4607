local input = require("moth.testing.input")

local DTYPE, FLOATS, INF, NAN, NUMERIC, real =
  input.DTYPE, input.FLOATS, input.INF, input.NAN, input.NUMERIC, input.real

local function shapes(n) return { { { n, 3 }, dtype = DTYPE } } end

return {
  {
    ops = "tensor",
    { { { 1, 0, 2 }, { 3, 1, 0 } }, dtype = DTYPE },
    { 1, dtype = DTYPE },
    { {}, dtype = DTYPE },
    { { { {} }, { {} } }, dtype = DTYPE },
  },
  { ops = "tensor", dtypes = { "float32" }, { { 1, 2 } }, { { true, false } }, { { 0.1, NAN, -INF } } },
  { ops = "empty", values = "undefined", { { 2, 3 }, dtype = DTYPE }, { {} }, { { 0, 2 } } },
  { ops = "zeros ones", large = shapes, { { 2, 3 }, dtype = DTYPE }, { {}, dtype = DTYPE }, { { 0, 2 } }, { { 3 } } },
  {
    ops = "full",
    large = function(n) return { { { n, 3 }, 1, dtype = DTYPE } } end,
    { { 2, 3 }, 1, dtype = DTYPE },
    { {}, 4 },
    { { 2 }, true },
    { { 0, 2 }, 0, dtype = DTYPE },
  },
  { ops = "full", dtypes = FLOATS, { { 2 }, 0.1, dtype = DTYPE }, { { 2 }, NAN, dtype = DTYPE }, { { 2 }, -INF } },
  { ops = "full", dtypes = { "int64", "float64" }, { { 2 }, 2 ^ 40 + 1, dtype = DTYPE } },
  {
    ops = "eye",
    large = function(n) return { { 33, math.floor(n / 31), dtype = DTYPE } } end,
    { 2, 3, dtype = DTYPE },
    { 3, 2, dtype = DTYPE },
    { 2 },
    { 0 },
  },
  {
    ops = "range",
    dtypes = NUMERIC,
    { 1, 7, 2, dtype = DTYPE },
    { 9, 2, -3, dtype = DTYPE },
    { 1, 4 },
    { 0, 0.3, 0.1 },
    { 2, 1 },
    { 2 ^ 40, 2 ^ 40 + 2 },
  },
  {
    ops = "range",
    dtypes = { "int32", "int64", "float64" },
    large = function(n) return { { -5, n, dtype = DTYPE } } end,
  },
  {
    ops = "linspace",
    dtypes = NUMERIC,
    large = function(n) return { { 1, 3, n, dtype = DTYPE } } end,
    { 0, 12, 5, dtype = DTYPE },
    { 1, -0.7, 4 },
    { 3, 5, 1, dtype = DTYPE },
    { 0, 1, 0 },
  },
  { ops = "empty_like", values = "undefined", gradient = "none", { real(2, 3) }, { real(0), dtype = "int8" } },
  { ops = "zeros_like ones_like", gradient = "none", { real(2, 3) }, { real() }, { real(0, 2), dtype = "int8" } },
  { ops = "full_like", gradient = "none", { real(2, 3), 1 }, { real(), 0.1, dtype = "float64" }, { real(0), 1 } },
}
