--- The ops that derivatives call. Finite differences check them through the ops whose gradients they give.
local input = require("moth.testing.input")

local between, index, mask, positive, real = input.between, input.index, input.mask, input.positive, input.real

local function small(...) return between(-1, 1, ...) end

local groups = {
  {
    ops = "relu_backward tanh_backward sigmoid_backward gelu_backward",
    large = function(n) return { { real(n), real(n) } } end,
    { real(2, 9), real(2, 9) },
    { real(3), real(2, 3) },
    { real(), real() },
    { real(0), real(0) },
    { real(11), input.special() },
  },
  { ops = "gelu_backward", { real(2, 9), real(2, 9), approximate = "tanh" } },
  {
    ops = "softmax_backward log_softmax_backward",
    { real(2, 9), small(2, 9), -1 },
    { real(2, 3, 2), small(2, 3, 2), 2 },
    { real(), small(), 1 },
    { real(3, 0), real(3, 0), 2 },
  },
  {
    ops = "layer_norm_backward rms_norm_backward",
    { real(2, 9), real(2, 9), { 9 }, real(9) },
    { real(2, 2, 3), real(2, 2, 3), { 2, 3 }, eps = 0.5 },
    { real(0, 3), real(0, 3), { 3 }, real(3) },
  },
  {
    ops = "batch_norm_backward",
    { real(3, 2, 4), real(3, 2, 4), real(2), positive(2), real(2), true },
    { real(3, 2, 4), real(3, 2, 4), real(2), positive(2), real(2), false, 0.5 },
    { real(5, 3), real(5, 3), training = true },
  },
  {
    ops = "cross_entropy_backward",
    { real(), real(4, 9), index(9, 4) },
    { real(2, 2), real(2, 3, 2), index(3, 2, 2), "none" },
    { real(), real(5, 3), index(3, 5), "sum", positive(3), 2, 0.25 },
    { real(), real(0, 3), index(3, 0), "sum" },
  },
  {
    ops = "conv2d_backward_input",
    { small(2, 3, 2, 4), small(3, 2, 3, 2), { 2, 2, 4, 5 } },
    { small(1, 2, 3, 6), small(2, 2, 2, 3), { 1, 4, 5, 6 }, { 2, 1 }, { 1, 2 }, { 1, 2 }, 2 },
    { small(0, 3, 2, 2), small(3, 2, 3, 3), { 0, 2, 4, 4 } },
  },
  {
    ops = "conv2d_backward_input",
    { positive(1, 1, 1, 2), input.given({ { { { input.INF, 1 } } } }), { 1, 1, 1, 3 } },
  },
  {
    ops = "conv2d_backward_weight",
    { small(2, 3, 2, 4), small(2, 2, 4, 5), { 3, 2 } },
    { small(1, 2, 3, 6), small(1, 4, 5, 6), { 2, 3 }, { 2, 1 }, { 1, 2 }, { 1, 2 }, 2 },
    { small(0, 3, 2, 2), small(0, 2, 4, 4), 3 },
  },
  {
    ops = "max_pool2d_backward",
    { real(2, 2, 2, 2), real(2, 2, 4, 5), 2 },
    { real(2, 3, 3), real(2, 5, 6), 3, 2, 1, { 1, 2 }, true },
    { real(0, 2, 2, 2), real(0, 2, 4, 4), 2 },
  },
  {
    ops = "avg_pool2d_backward",
    { real(2, 2, 2, 2), { 2, 2, 4, 5 }, 2 },
    { real(2, 3, 4), { 2, 5, 6 }, 3, 2, 1, true, false },
    { real(1, 1, 2, 2), { 1, 1, 4, 4 }, 2, divisor_override = 5 },
  },
  { ops = "adaptive_avg_pool2d_backward", { real(1, 2, 2, 3), { 1, 2, 5, 7 } }, { real(1, 3, 5), { 1, 2, 3 } } },
  {
    ops = "attention_backward",
    { real(2, 3, 2), small(2, 3, 4), small(2, 5, 4), real(2, 5, 2) },
    { real(3, 2), small(3, 4), small(3, 4), real(3, 2), is_causal = true, scale = 0.75 },
    { real(2, 3, 2), small(2, 3, 2), small(2, 9, 2), real(2, 9, 2), mask(3, 9) },
  },
}

for _, group in ipairs(groups) do
  group.dtypes, group.gradient = input.FLOATS, "rough"
end

return groups
