local input = require("moth.testing.input")

local FLOATS, INF, NUMERIC, between, real = input.FLOATS, input.INF, input.NUMERIC, input.between, input.real

local function positive(...) return between(0, 1, ...) end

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
}
