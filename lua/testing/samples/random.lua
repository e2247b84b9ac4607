local input = require("moth.testing.input")

local DTYPE, FLOATS, GENERATOR = input.DTYPE, input.FLOATS, input.GENERATOR
local between, positive, real = input.between, input.positive, input.real

local groups = {
  {
    ops = "rand randn",
    dtypes = FLOATS,
    large = function(n) return { { { n, 3 }, dtype = DTYPE } } end,
    { { 3, 7 }, dtype = DTYPE },
    { {} },
    { { 0, 2 } },
    { { 5 }, generator = GENERATOR },
  },
  {
    ops = "rand_like randn_like",
    dtypes = FLOATS,
    gradient = "none",
    { real(3, 7) },
    { real(), dtype = "float64" },
    { real(0) },
    { real(5), generator = GENERATOR },
  },
  {
    ops = "randint",
    large = function(n) return { { 0, 1, { n, 3 }, dtype = DTYPE } } end,
    { 0, 1, { 3, 7 }, dtype = DTYPE },
    { -3, 6, { 9 } },
    { -2 ^ 50, 2 ^ 50, { 5 } },
    { 2, 2, {} },
    { 1, 6, { 0 } },
    { 1, 6, { 5 }, generator = GENERATOR },
  },
  {
    ops = "randperm",
    dtypes = input.INTEGERS,
    large = function(n) return { { n } } end,
    { 37, dtype = DTYPE },
    { 1 },
    { 0 },
    { 5, generator = GENERATOR },
  },
  {
    ops = "bernoulli",
    dtypes = FLOATS,
    gradient = "none",
    large = function(n) return { { between(0, 1, n, 3) } } end,
    { between(0, 1, 3, 7) },
    { between(0, 1) },
    { between(0, 1, 0) },
    { between(0, 1, 9), generator = GENERATOR },
  },
  {
    ops = "multinomial",
    dtypes = FLOATS,
    large = function(n) return { { positive(3, n), 33 }, { positive(31), n, true } } end,
    { positive(3, 7), 4 },
    { positive(5), 9, true },
    { positive(0, 3), 2 },
    { positive(5), 2, generator = GENERATOR },
  },
  {
    ops = "dropout",
    dtypes = FLOATS,
    large = function(n) return { { real(n, 3), 0.25 } } end,
    { real(3, 7) },
    { real(9), 0.25 },
    { real(3), 1 },
    { real(3), 0.5, false },
    { real() },
    { real(0) },
    { real(9), generator = GENERATOR },
  },
  { ops = "normal_ uniform_", dtypes = FLOATS, { real(3, 7) }, { real(), 1, 3, generator = GENERATOR }, { real(0) } },
  { ops = "exponential_", dtypes = FLOATS, { real(3, 7) }, { real(), 3, generator = GENERATOR }, { real(0) } },
}

for _, group in ipairs(groups) do
  group.values = "random"
end

return groups
