local input = require("moth.testing.input")

local FLOATS, INF, NUMERIC, between, real = input.FLOATS, input.INF, input.NUMERIC, input.between, input.real

local function positive(...) return between(0, 1, ...) end

local WIDE_FLOATS = { "float32", "float64" }

--- A batch of matrices that are far from singular, and whose singular values lie apart. A square one's triangles are
--- each that of a positive definite matrix.
local function regular(count, rows, columns)
  local matrices = {}
  for item = 1, count do
    matrices[item] = {}
    for i = 1, rows do
      matrices[item][i] = {}
      for j = 1, columns or rows do
        matrices[item][i][j] = math.sin(item + 3 * i + 5 * j * j) / rows + (i == j and 1 + 2 * i / rows or 0)
      end
    end
  end
  local made = input.given(matrices)
  made.text = ("regular(%s)"):format(input.show({ count, rows, columns }))
  return made
end

--- For LAPACK, and for the threads.
local function large_matrices(n)
  local side = math.min(math.floor(math.sqrt(n)), 70)
  return { { regular(2, side) }, { regular(math.min(math.floor(n / 9), 5000), 3) } }
end

--- Quantised blocks. As the high byte of a scale, these make it from 2^-11 to 2^-3.
local function blocks(...) return between(58, 61, ...):as("uint8") end

return {
  {
    ops = "matmul",
    dtypes = NUMERIC,
    large = function(n)
      local side = math.floor(math.sqrt(n))
      return {
        { real(side + 1, 33), real(33, side - 1) },
        { positive(3, n), positive(n, 2) },
        { positive(n), positive(n) },
        { real(side, side + 1), real(side + 1) },
        { real(side + 1), real(side + 1, side) },
        { real(3, 1, side, 9), real(2, 9, 31) },
      }
    end,
    { real(2, 3), real(3, 2) },
    { real(3), real(3) },
    { real(3), real(3, 2) },
    { real(3), real(2, 3, 2) },
    { real(2, 2, 3), real(3) },
    { real(2, 2, 3), real(3, 1) },
    { real(2, 1, 2, 3), real(2, 3, 2) },
    { real(3, 1), real(1, 3) },
    { real(0, 3), real(3, 2) },
    { real(2, 0), real(0, 2) },
  },
  { ops = "matmul", dtypes = input.INTEGERS, { between(-100, 100, 2, 9), between(-100, 100, 9, 2) } },
  { ops = "matmul", dtypes = FLOATS, { input.special("column"), input.given({ { 0, 1, -INF } }) } },
  {
    ops = "linear",
    dtypes = NUMERIC,
    large = function(n)
      local side = math.floor(math.sqrt(n))
      return { { real(side, 33), real(side + 1, 33), real(side + 1) }, { real(1, side), real(side + 1, side) } }
    end,
    { real(2, 2, 3), real(2, 3), real(2) },
    { real(3), real(2, 3) },
    { real(2, 3), real(3), real() },
    { real(0, 3), real(2, 3), bias = real(2) },
    { real(2, 0), real(3, 0), real(3) },
  },
  {
    ops = "quantize",
    dtypes = FLOATS,
    pytorch = false,
    { real(2, 40) },
    { real(2, 1, 33), 4 },
    { real(3), 4 },
    { real(0, 3) },
    { real(2, 0) },
  },
  {
    ops = "dequantize",
    dtypes = FLOATS,
    pytorch = false,
    { blocks(2, 2, 34), 40, dtype = input.DTYPE },
    { blocks(1, 2, 1, 18), 32, dtype = input.DTYPE },
    { blocks(0, 1, 18), 3 },
  },
  {
    ops = "quantized_linear",
    dtypes = FLOATS,
    pytorch = false,
    { real(1, 33), blocks(3, 2, 34), real(3) },
    { real(2, 2, 5), blocks(2, 1, 18) },
    { real(3), blocks(2, 1, 18), real() },
    { real(0, 3), blocks(2, 1, 34) },
    { real(2, 0), blocks(3, 0, 34), real(3) },
  },
  { ops = "dot", dtypes = NUMERIC, { real(3), real(3) }, { real(0), real(0) } },
  { ops = "outer", { real(2), real(3) }, { real(2), real(3):as("int32") }, { real(0), real(3) } },
  {
    ops = "cross",
    dtypes = NUMERIC,
    { real(2, 3), real(2, 3) },
    { real(3, 2), real(3, 1), dim = 1 },
    { real(3), real(3) },
    { real(0, 3), real(1, 3) },
  },
  {
    ops = "cdist",
    dtypes = FLOATS,
    { real(3, 4), real(2, 4) },
    { real(2, 1, 2, 3), real(2, 3, 3), 1 },
    { real(3, 4), real(2, 4), 3 },
    { real(3, 4), real(2, 4), compute_mode = "use_mm_for_euclid_dist" },
    { real(3, 4), real(2, 4), 0 },
    { real(3, 4), real(2, 4), p = INF },
    { real(0, 4), real(2, 4) },
    { real(3, 0), real(2, 0) },
  },
  {
    ops = "einsum",
    dtypes = NUMERIC,
    { "ij,jk->ik", { real(2, 3), real(3, 2) } },
    { "bij,bkj", { real(2, 2, 3), real(2, 4, 3) } },
    { "ii->i", { real(3, 3) } },
    { "ij->ji", { real(2, 3) } },
    { "i,j->ij", { real(2), real(3) } },
    { "...ij,...j->...i", { real(2, 1, 2, 3), real(2, 3) } },
    { "i,ij,j->", { real(2), real(2, 3), real(3) } },
    { ",i->i", { real(), real(3) } },
    { "i,i,ij,j,j->", real(2), real(2), real(2, 3), real(3), real(3) },
    { "ij,jk->ik", { real(2, 0), real(0, 2) } },
  },
  { ops = "einsum", dtypes = FLOATS, { "ii", { real(3, 3) } }, { "ijk->j", { real(2, 3, 2) } } },
  {
    ops = "linalg_solve",
    dtypes = WIDE_FLOATS,
    large = function(n)
      local samples = large_matrices(n)
      for _, sample in ipairs(samples) do
        sample[2] = real(1, #sample[1].values[1], 20)
      end
      return samples
    end,
    { regular(2, 3), real(2, 3, 2) },
    { regular(3, 3), real(3, 3) },
    { regular(2, 5), real(5) },
    { regular(1, 5), real(2, 1, 5, 2) },
    { regular(2, 4), real(3, 4), left = false },
    { regular(2, 5), real(2, 2, 5), left = false },
    { real(2, 0, 0), real(2, 0, 3) },
  },
  {
    ops = "linalg_solve_triangular",
    dtypes = WIDE_FLOATS,
    { regular(2, 3), real(2, 3, 2), upper = true },
    { regular(2, 4), real(2, 4), upper = false, left = false, unitriangular = true },
    { regular(1, 5), real(2, 5, 2), upper = false },
    { regular(2, 5), real(1, 1, 5), upper = true, left = false, unitriangular = true },
    { real(0, 3, 3), real(3, 1), upper = true },
  },
  {
    ops = "linalg_inv linalg_det linalg_slogdet linalg_adjugate",
    dtypes = WIDE_FLOATS,
    { regular(2, 3) },
    { regular(2, 1) },
    { input.given({ { { 0, 1 }, { 1, 0.5 } } }) },
    { regular(1, 4) },
    { regular(1, 5) },
    { real(2, 0, 0) },
    { real(0, 5, 5) },
  },
  { ops = "linalg_trace", { real(3, 3) }, { real(2, 2, 3) }, { real(0, 2) } },
  -- The gradient of an op that reads one triangle is that of a symmetric matrix.
  {
    ops = "linalg_cholesky",
    dtypes = WIDE_FLOATS,
    gradient = "rough",
    large = large_matrices,
    { regular(2, 3) },
    { regular(2, 4), upper = true },
    { regular(2, 5) },
    { regular(1, 6), upper = true },
    { real(0, 0) },
  },
  {
    ops = "linalg_eigvalsh",
    dtypes = WIDE_FLOATS,
    gradient = "rough",
    { regular(2, 3) },
    { regular(2, 4), "U" },
    { regular(1, 5), "U" },
    { real(2, 0, 0) },
  },
  {
    ops = "linalg_qr",
    dtypes = WIDE_FLOATS,
    large = large_matrices,
    { regular(2, 4, 3) },
    { regular(1, 2, 3), "complete" },
    { regular(1, 5, 2), "r" },
    { regular(1, 3, 5) },
    { real(0, 3) },
  },
  -- The signs of the vectors are arbitrary, so spec/builtins/linalg_spec.lua has what they reconstruct.
  {
    ops = "linalg_eigh",
    dtypes = WIDE_FLOATS,
    gradient = "rough",
    pytorch = false,
    large = large_matrices,
    { regular(2, 3) },
    { regular(1, 5), "U" },
    { regular(2, 2), compute_v = false },
    { real(0, 3, 3) },
  },
  {
    ops = "linalg_svd",
    dtypes = WIDE_FLOATS,
    pytorch = false,
    { regular(2, 3) },
    { regular(1, 4, 2), false },
    { regular(1, 2, 3), full_matrices = false },
    { regular(1, 2, 5), compute_uv = false },
  },
  {
    ops = "linalg_svd",
    dtypes = WIDE_FLOATS,
    gradient = "rough",
    pytorch = false,
    large = large_matrices,
    { real(0, 5) },
  },
  {
    ops = "linalg_svdvals linalg_pinv",
    dtypes = WIDE_FLOATS,
    { regular(2, 3, 2) },
    { regular(1, 2, 4) },
    { regular(1, 5, 3) },
    { real(2, 0, 3) },
  },
  {
    ops = "linalg_pinv",
    dtypes = WIDE_FLOATS,
    gradient = "rough",
    { regular(2, 3), 0.1 },
    { input.given({ { { 2, 1 }, { 1, -3 } } }), hermitian = true, atol = 0.5, rtol = 0.1 },
  },
  {
    ops = "linalg_lstsq",
    dtypes = WIDE_FLOATS,
    { regular(2, 4, 2), real(2, 4, 3) },
    { regular(2, 5, 3), real(2, 5), 1e-3, driver = "gelsd" },
    { regular(1, 2, 3), real(1, 2, 1), driver = "gels" },
  },
}
