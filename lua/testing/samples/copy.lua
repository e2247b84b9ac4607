local input = require("moth.testing.input")

local DEVICE, DTYPE, FLOATS, between, real = input.DEVICE, input.DTYPE, input.FLOATS, input.between, input.real
local SPECIAL = input.special()

local function matrices(n)
  return input.rows(n, function(rows, length) return { real(rows, length) } end)
end

local groups = {
  { ops = "clone", large = matrices },
  { ops = "clone contiguous", { real(2, 9) }, { real() }, { real(0, 2) } },
  { ops = "clone contiguous totable", dtypes = FLOATS, { SPECIAL } },
  {
    ops = "to",
    large = function(n) return { { between(0, 9, n), "float16" }, { between(0, 9, n), "int32" } } end,
    { real(2, 3), DTYPE },
    { real(3), DTYPE, copy = true },
    { real(2, 3), DEVICE },
    { real(3), DEVICE, "float64", copy = true },
    { real(), "float64" },
    { real(0), "int8" },
  },
  { ops = "to", dtypes = FLOATS, { SPECIAL, "float16" }, { SPECIAL, "bfloat16" }, { SPECIAL, "bool" } },
  {
    ops = "copy_",
    large = function(n)
      return { { real(n, 3), real(n, 3) }, { real(33, math.floor(n / 31)), real(33, 1):as("uint8") } }
    end,
    { real(2, 9), real(2, 9) },
    { real(2, 3), real(3) },
    { real(2, 3), between(0, 9, 3):as("float64") },
    { real(3), real() },
    { real(0, 3), real(3) },
  },
  {
    ops = "fill_",
    large = function(n) return { { real(n, 3), 1 } } end,
    { real(2, 9), 1 },
    { real(3), real() },
    { real(), 2 },
    { real(0), 1 },
  },
  { ops = "fill_", dtypes = FLOATS, gradient = "rough", { real(3), input.NAN }, { real(3), 0.1 } },
  { ops = "zero_", { real(2, 3) }, { real() }, { real(0) } },
  {
    ops = "resize_",
    plain_only = true,
    gradient = "rough",
    layouts = {},
    { real(2, 3), { 3, 2 } },
    { real(2, 3), { 4 } },
    { real(3), {} },
    { real(3), { 0 } },
  },
  { ops = "resize_", plain_only = true, gradient = "rough", values = "undefined", layouts = {}, { real(3), { 9, 9 } } },
  {
    ops = "resize_as_",
    plain_only = true,
    gradient = "rough",
    layouts = {},
    { real(2, 3), real(4) },
    { real(3), real() },
  },
  {
    ops = "cat",
    large = function(n) return { { { real(n, 2), real(n, 1) }, 2 }, { { real(33), real(n), real(1) } } } end,
    { { real(2, 1), real(0), real(2, 3), real(2, 0) }, -1 },
    { { real(2, 3), real(1, 3) } },
    { { real(2), real(3):as("int32") } },
    { { real(0, 2) } },
  },
  {
    ops = "stack",
    large = function(n) return { { { real(n), real(n), real(n) }, 2 }, { { real(2, n), real(2, n) }, 2 } } end,
    { { real(3), real(3) }, 2 },
    { { real(2, 3), real(2, 3), real(2, 3) } },
    { { real(), real() } },
    { { real(0) } },
    { { real(2, 17), real(2, 17):as("int32") }, -2 },
  },
  {
    ops = "flip",
    large = function(n) return { { real(n, 3), { 1, 2 } } } end,
    { real(2, 3, 2), { 1, -2 } },
    { real(3), { 1 } },
    { real(3), {} },
    { real(), { 1 } },
    { real(0, 2), { 1, 2 } },
  },
  {
    ops = "roll",
    { real(3, 4), { 1, -5 }, { 1, 2 } },
    { real(2, 3), 2 },
    { real(2, 3), 3, -1 },
    { real(), 1 },
    { real(0, 2), 1, 1 },
  },
  {
    ops = "tile",
    { real(2, 3), { 2, 1, 2 } },
    { real(2, 3), { 2 } },
    { real(), { 2 } },
    { real(2), { 0 } },
    { real(0), { 2 } },
  },
  {
    ops = "tril triu",
    { real(2, 3, 4) },
    { real(3, 3), 1 },
    { real(4, 2), diagonal = -1 },
    { real(2, 2), 9 },
    { real(0, 2) },
  },
  {
    ops = "tril triu",
    dtypes = FLOATS,
    gradient = "rough",
    { input.given({ { input.NAN, input.INF }, { input.NAN, 1 } }) },
  },
  {
    ops = "pad",
    large = function(n) return { { real(n, 3), { 1, 0 } }, { real(3, n), { -1, 2, 1, 0 }, value = 1 } } end,
    { real(2, 3), { 1, 2 } },
    { real(2, 3, 4), { -1, 1, 2, -1 }, "constant", 1 },
    { real(3), { 0, 0 } },
    { real(0, 2), { 0, 0, 1, 1 }, value = 1 },
    { real(2, 3), { -3, 2 } },
    { real(2, 19), { -1, -1 } },
  },
  { ops = "item", { real(1, 1) }, { real() } },
  { ops = "totable", { real(2, 3) }, { real() }, { real(2, 0) } },
  {
    ops = "pad",
    { real(2, 3, 4), { 3, 1, 0, 2 }, "reflect" },
    { real(1, 5), { -2, 4 }, "reflect" },
    { real(1, 2, 3), { 4, -1, 1, 2 }, "replicate" },
    { real(1, 1, 3, 4), { -1, 2, 3, 1 }, "circular" },
    { real(0, 2, 3), { 1, 1 }, "circular" },
  },
  {
    ops = "repeat_interleave",
    { real(2, 3), 2, 2 },
    { real(2, 2), 3, output_size = 12 },
    { real(), 2 },
    { real(2), 0 },
  },
  {
    ops = "repeat_interleave",
    needs_data = true,
    { real(4, 2), input.given({ 0, 2, 1, 0 }):as("int64"), 1, output_size = 3 },
    { real(2, 2), input.given({ 2 }):as("int64") },
  },
  {
    ops = "kron",
    { real(2, 3), real(2, 2) },
    { real(3), real(2, 1, 2) },
    { real(2, 2), real(2) },
    { real(), real(0) },
  },
  {
    ops = "meshgrid",
    { { real(2), real(3), real() } },
    { real(2), real(3), real(2), indexing = "xy" },
    { { real(0) }, indexing = "xy" },
  },
  { ops = "diag", { real(3) }, { real(2), -1 }, { real(3, 4), 1 }, { real(0) } },
  { ops = "diag_embed", { real(2, 3) }, { real(2, 2), 1, 3, 1 }, { real(0), 2 } },
  { ops = "pixel_shuffle", { real(2, 4, 1, 2), 2 }, { real(0, 9, 1, 2), 3 } },
  { ops = "pixel_unshuffle", { real(2, 2, 4), 2 }, { real(2, 1, 1, 2), 1 } },
  {
    ops = "tensordot",
    dtypes = input.NUMERIC,
    { real(2, 3, 2), real(3, 2, 2) },
    { real(2, 3, 2), real(2, 2, 3), { { 2, -1 }, { 3, 1 } } },
    { real(2), real(3), 0 },
    { real(2, 0), real(0, 3), 1 },
  },
}

-- Each dtype to each.
for _, dtype in ipairs(input.ALL) do
  table.insert(groups, { ops = "to", gradient = dtype ~= "float64" and "rough" or nil, { between(0, 9, 9), dtype } })
end

return groups
