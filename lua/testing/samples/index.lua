local input = require("moth.testing.input")

local given, index, indices, mask, real, unit =
  input.given, input.index, input.indices, input.mask, input.real, input.unit

local MASK, ROWS, CELLS = given({ 1, 0, 1 }):as("bool"), indices({ 2, -1, 1 }), indices({ { 3, 1 }, { 2, -1 } })

return {
  {
    ops = "index",
    large = function(n) return { { real(33, 3), { index(33, n) } }, { real(3, n), { false, index(n, 1025) } } } end,
    { real(2, 3), { ROWS } },
    { real(2, 3), { false, CELLS } },
    { real(2, 3, 3), { index(2, 2, 1), false, index(3, 4) } },
    { real(2, 3, 3), { false, index(3, 2), indices(2) } },
    { real(3), { index(3, 4):as("int32") } },
    { real(3, 2), { index(3, 0) } },
    { real(3, 0), { ROWS } },
  },
  {
    ops = "index",
    needs_data = true,
    large = function(n) return { { real(n, 3), { mask(n) } } } end,
    { real(2, 2, 3), { indices({ 2, 1 }), false, MASK } },
    { real(3, 4, 2), { mask(3, 4) } },
  },
  {
    ops = "index_put",
    large = function(n)
      local repeated = index(1025, n)
      return { { unit(1025, 3), { repeated }, unit(n, 3), true }, { real(1025, 3), { repeated }, real(n, 3) } }
    end,
    { real(2, 3), { ROWS }, real(3, 3), true },
    { real(2), { ROWS }, real(3) },
    { real(2, 3), { false, indices({ 3, 1 }) }, real(2, 1) },
    { real(2, 3), { index(2, 4), index(3, 4) }, real(), accumulate = true },
    { real(3), { indices(2) }, 1 },
    { real(3), { index(3, 0) }, real(0) },
  },
  {
    ops = "index_put",
    needs_data = true,
    large = function(n) return { { real(n, 3), { mask(n) }, real(3) } } end,
    { real(2, 3), { false, MASK }, real(2) },
    { real(3), { MASK }, 1 },
  },
  {
    ops = "index_select",
    large = function(n) return { { real(1025, 3), 1, index(1025, n) }, { real(3, n), 2, index(n, 1025) } } end,
    { real(2, 3), 1, ROWS },
    { real(2, 3, 2), -2, index(3, 4):as("int32") },
    { real(3), 1, indices(2) },
    { real(), 1, indices({ 1 }) },
    { real(2, 3), 2, index(3, 0) },
  },
  {
    ops = "index_add",
    large = function(n)
      return { { unit(1025, 3), 1, index(1025, n), unit(n, 3) }, { unit(n, 2), 2, index(2, 3), unit(n, 3) } }
    end,
    { real(2, 3), 1, ROWS, real(3, 3) },
    { real(2, 3, 2), 2, index(3, 4):as("int32"), real(2, 4, 2) },
    { real(), 1, indices({ 1 }), real() },
    { real(2, 3), 2, index(3, 0), real(2, 0) },
  },
  { ops = "index_add", dtypes = input.NUMERIC, { real(2, 3), 1, ROWS, real(3, 3), alpha = 2 } },
  {
    ops = "gather",
    large = function(n) return { { real(3, 1025), 2, index(1025, 3, n) }, { real(2, n), 1, index(2, 3, n) } } end,
    { real(3, 3), 2, CELLS },
    { real(2), 1, ROWS },
    { real(3, 2, 2), 1, index(3, 4, 2, 1) },
    { real(), 1, indices({ 1, 1 }) },
    { real(2, 3), 2, index(3, 2, 0) },
  },
  {
    ops = "scatter scatter_add",
    large = function(n)
      return { { unit(3, 1025), 2, index(1025, 3, n), unit(3, n) }, { unit(2, n), 1, index(2, 3, n), unit(3, n) } }
    end,
    { real(2, 3), 2, CELLS, real(3, 3) },
    { real(2, 3), 2, CELLS, real(3, 2) },
    { real(2, 3), 2, CELLS, 1 },
    { real(2), 1, ROWS, real(3) },
    { real(3), 1, indices(2), real(2) },
    { real(2, 3), 2, index(3, 2, 0), real(2, 3) },
  },
  {
    ops = "nonzero",
    large = function(n) return { { unit(n, 3) }, { unit(n) } } end,
    { unit(2, 3, 4) },
    { given(1) },
    { given(0) },
    { real(0, 2) },
  },
  { ops = "nonzero", dtypes = input.FLOATS, { input.special() } },
  {
    ops = "masked_select",
    large = function(n) return { { real(n, 3), mask(n, 3) } } end,
    { real(2, 9), mask(2, 9) },
    { real(2, 1), MASK },
    { real(), MASK },
    { real(0, 3), MASK },
  },
  {
    ops = "embedding",
    large = function(n) return { { index(1025, math.floor(n / 8)), real(1025, 9) } } end,
    { index(4, 2, 3), real(4, 3) },
    { index(4, 3):as("int32"), real(4, 2) },
    { index(4), real(4, 2) },
    { index(4, 0), real(4, 2) },
  },
  { ops = "embedding", gradient = "rough", { index(3, 9), real(3, 2), 2 } },
  {
    ops = "one_hot",
    dtypes = { "int32", "int64" },
    large = function(n) return { { index(3, n), 3 } } end,
    { index(4, 2, 3):tested(), 5 },
    { indices(2), 2 },
    { index(3, 0), 3 },
  },
  { ops = "one_hot", dtypes = { "int64" }, needs_data = true, { index(4, 2, 3) } },
  {
    ops = "take_along_dim",
    { real(3, 4), index(4, 1, 2), 2 },
    { real(3, 1), index(3, 2, 2), 1 },
    { real(2, 3), index(6, 2, 2) },
  },
  {
    ops = "index_copy index_copy_",
    { real(2, 3), 2, indices({ 3, 1 }), real(2, 2) },
    { real(), 1, indices({ 1 }), real() },
    { real(3), 1, index(3, 0), real(0) },
  },
  {
    ops = "index_fill index_fill_",
    { real(2, 3), 2, indices({ 3, 1, 3 }), real() },
    { real(3, 2), 1, indices(2), 1 },
    { real(), 1, indices({ 1 }), 1 },
  },
  { ops = "masked_scatter masked_scatter_", { real(2, 3), mask(2, 3), real(3, 2) }, { real(2, 3), MASK, real(4) } },
  { ops = "masked_scatter", { real(), MASK, real(2) }, { real(0), mask(), real(0) } },
  {
    ops = "scatter_reduce",
    { real(2, 3), 2, index(3, 2, 4), real(3, 5), "amax" },
    { real(3), 1, index(3, 5), real(5), "amin", include_self = false },
    { unit(3, 2), 1, index(3, 4, 2), unit(4, 2), "prod" },
    { real(), 1, indices(1), real(), "sum", include_self = false },
    { real(3), 1, index(3, 0), real(0), "sum" },
  },
  {
    ops = "scatter_reduce",
    dtypes = input.NUMERIC,
    { real(4), 1, index(3, 6), real(6), "mean" },
    { real(4), 1, index(3, 6), real(6), "mean", include_self = false },
    { given({ 0, 2, 3 }), 1, indices({ 1, 1, 2, 2, 2 }), given({ 0, 3, 0, 2, 0 }), "prod", include_self = false },
  },
}
