local input = require("moth.testing.input")

local between, given, index, indices = input.between, input.given, input.index, input.indices
local positive, real = input.positive, input.real

local function chance(...) return between(0.1, 0.9, ...) end

local groups = {
  {
    ops = "l1_loss smooth_l1_loss huber_loss",
    { real(2, 9), real(2, 9) },
    { real(2, 1), real(3), reduction = "none" },
    { real(0), real(0), reduction = "sum" },
  },
  { ops = "smooth_l1_loss", { real(9), real(9), beta = 2.5 }, { real(), real(), beta = 0 } },
  { ops = "huber_loss", { real(9), real(9), delta = 2.5, reduction = "none" } },
  {
    ops = "kl_div",
    { real(2, 3), positive(2, 3), reduction = "batchmean" },
    { real(2, 3), between(-3, 0, 3), reduction = "none", log_target = true },
    { real(), chance() },
    { real(3), given({ 0, 0.25, 0.75 }):fixed(), reduction = "sum" },
  },
  {
    ops = "binary_cross_entropy",
    { given({ 0.125, 0.5, 0.875 }), given({ 0.75, 0.25, 0.5 }) },
    { chance(2, 3), chance(2, 3), positive(3), reduction = "none" },
    { chance(0), chance(0), reduction = "sum" },
  },
  {
    ops = "binary_cross_entropy",
    gradient = "rough",
    { given({ 0, 0, 1, 1 }), given({ 0, 1, 0, 1 }), reduction = "none" },
  },
  {
    ops = "nll_loss",
    { real(4, 3), index(3, 4) },
    { real(2, 3, 2), index(3, 2, 2), positive(3), reduction = "none" },
    { real(4, 3), indices({ 1, 2, 3, 2 }), positive(3), ignore_index = 2 },
    { real(3), index(3), reduction = "sum" },
    { real(0, 3), index(3, 0), reduction = "sum" },
  },
}

for _, group in ipairs(groups) do
  group.dtypes = input.FLOATS
end

return groups
