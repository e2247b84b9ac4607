local input = require("moth.testing.input")

local HALVES, INF, NAN = { "float16", "bfloat16" }, input.INF, input.NAN
local between, distinct, given, index = input.between, input.distinct, input.given, input.index
local mask, positive, real = input.mask, input.positive, input.real

local ROWS = given({ { 1, NAN, 3 }, { -INF, 2, 0 }, { -INF, -INF, -INF }, { 1, INF, 2 }, { 1000, -1000, 999 } })
local ODD, IMAGE = given({ { 1, NAN, 3 }, { 1, 2, INF }, { 2, 2, 2 } }), given({ { { 1, NAN, -INF, -INF, INF, 1 } } })

local function small(...) return between(-1, 1, ...) end
local function mean(size) return real(size):fixed() end
local function variance(size) return positive(size):fixed() end

--- The side of an image, of which a few channels hold `n` elements.
local function side(n) return math.floor(math.sqrt(n / 6)) end

local groups = {
  {
    ops = "softmax log_softmax",
    large = function(n)
      local function last(rows, length) return { real(rows, length), 2 } end
      return input.rows(n, last, { real(n, 3), 1 }, { real(3, math.floor(n / 33), 11), 2 })
    end,
    { real(2, 9), -1 },
    { real(2, 3), 1 },
    { real(2, 3, 2), 2 },
    { real(), 1 },
    { real(0, 3), 2 },
    { real(3, 0), 2 },
    { real(2, 3), 2, dtype = "float64" },
  },
  { ops = "softmax log_softmax", gradient = "rough", { ROWS, 2 }, { ROWS, 1 } },
  {
    ops = "normalize",
    { real(2, 9) },
    { positive(2, 3, 2), 1, -1 },
    { real(3, 2), dim = 1, eps = 9 },
    { positive(), dim = 1 },
    { real(0, 3) },
  },
  {
    ops = "layer_norm",
    large = function(n)
      return input.rows(n, function(rows, size) return { real(rows, size), { size }, real(size), real(size), 0.1 } end)
    end,
    { real(2, 9), { 9 }, real(9), real(9) },
    { real(2, 2, 3), { 2, 3 }, real(2, 3), eps = 0.5 },
    { real(2, 5), { 5 }, bias = real(5) },
    { real(5), { 5 } },
    { real(0, 3), { 3 }, real(3), real(3) },
  },
  {
    ops = "rms_norm",
    large = function(n) return { { real(3, n), { n }, real(n) } } end,
    { real(2, 9), { 9 }, real(9) },
    { real(2, 2, 3), { 2, 3 }, eps = 0.5 },
    { real(0, 3), { 3 } },
  },
  { ops = "layer_norm rms_norm", gradient = "rough", { ODD, { 3 } } },
  {
    ops = "batch_norm",
    large = function(n)
      local function sample(x, size, training)
        return { x, mean(size), variance(size), real(size), real(size), training }
      end
      local count = math.floor(n / 33)
      return {
        sample(real(2, 3, side(n), side(n) + 1), 3, true),
        sample(real(count, 33), 33, true),
        sample(real(3, count, 11), count, true),
        sample(real(2, 3, side(n), side(n) + 1), 3, false),
      }
    end,
    { real(3, 2, 2, 3), mean(2), variance(2), real(2), real(2), true },
    { real(3, 2, 2), mean(2), variance(2), real(2), real(2) },
    { real(5, 3), mean(3), variance(3), training = true, momentum = 0.25, eps = 0.5 },
    { real(5, 3), nil, nil, real(3), nil, true },
    { real(1, 3), mean(3), variance(3), bias = real(3) },
    { real(0, 3), mean(3), variance(3) },
  },
  { ops = "layer_norm", dtypes = HALVES, { real(2, 9), { 9 }, real(9):as("float32"), real(9):as("float32") } },
  {
    ops = "batch_norm",
    dtypes = HALVES,
    {
      real(5, 2),
      mean(2):as("float32"),
      variance(2):as("float32"),
      real(2):as("float32"),
      real(2):as("float32"),
      true,
    },
  },
  {
    ops = "batch_norm",
    gradient = "rough",
    { ODD, mean(3), variance(3), training = true },
    { ODD, mean(3), variance(3) },
  },
  { ops = "conv2d", gradient = "rough", { IMAGE, positive(2, 1, 1, 2) } },
  { ops = "conv1d", dtypes = input.INTEGERS, { real(2, 2, 6), real(3, 2, 3), real(3) } },
  { ops = "conv2d", dtypes = input.INTEGERS, { real(2, 2, 4, 5), real(3, 2, 3, 2), real(3), padding = 1 } },
  { ops = "max_pool2d avg_pool2d", dtypes = input.INTEGERS, { real(2, 2, 4, 5), 3, 2, 1 } },
  {
    ops = "conv1d",
    { small(2, 2, 6), small(3, 2, 3), real(3) },
    { small(4, 8), small(2, 2, 3), real(2), 3, 1, 2, 2 },
    { small(1, 2, 5), small(1, 2, 4), padding = "same" },
    { small(1, 2, 5), small(1, 2, 2), real(1), 2, "valid", 2, 1 },
    { small(0, 2, 5), small(3, 2, 2) },
  },
  {
    ops = "conv2d",
    large = function(n)
      local x = small(2, 3, side(n), side(n) + 7)
      return {
        { x, small(5, 3, 3, 3), real(5), padding = 1 },
        { x, small(33, 3, 1, 1), stride = 2 },
        { x, small(3, 1, 5, 3), groups = 3, dilation = { 1, 2 } },
        { small(math.ceil(n / 2000), 33, 5, 7), small(17, 33, 3, 3), real(17), 2, 1 },
      }
    end,
    { small(2, 2, 4, 5), small(3, 2, 3, 2), real(3) },
    { small(1, 4, 5, 6), small(2, 2, 2, 3), real(2), { 2, 1 }, { 1, 2 }, { 1, 2 }, 2 },
    { small(2, 4, 4), small(4, 1, 3, 3), padding = 1, groups = 2 },
    { small(2, 3, 2, 3), small(2, 3, 1, 1) },
    { small(1, 1, 4, 4), small(1, 1, 2, 3), padding = "same", dilation = { 1, 2 } },
    { small(1, 2, 4, 4), small(2, 1, 2, 2), real(2), 2, "valid", 1, 2 },
    { small(0, 2, 4, 4), small(3, 2, 3, 3), real(3) },
  },
  {
    ops = "max_pool2d avg_pool2d",
    large = function(n)
      local x = real(2, 3, side(n), side(n) + 7)
      return { { x, 2 }, { x, 3, 2, 1 } }
    end,
    { real(2, 2, 4, 5), 2 },
    { real(2, 5, 5), 3, 2, 1 },
    { real(1, 1, 5, 6), { 3, 2 }, { 2, 3 }, { 1, 0 }, ceil_mode = true },
    { real(1, 1, 4, 4), 2, 1 },
    { real(0, 2, 4, 4), 2 },
  },
  { ops = "max_pool2d", { distinct(1, 1, 5, 6), 2, 1, 1, { 2, 3 } } },
  {
    ops = "avg_pool2d",
    { real(1, 1, 5, 6), 3, 2, 1, true, false },
    { real(1, 1, 4, 4), 3, 2, 1, divisor_override = 5 },
  },
  { ops = "max_pool2d avg_pool2d", gradient = "rough", { IMAGE, { 1, 2 } } },
  {
    ops = "adaptive_avg_pool2d",
    large = function(n)
      local x = positive(2, 3, side(n), side(n) + 7)
      return { { x, { 7, 5 } }, { x, 1 } }
    end,
    { real(1, 2, 5, 7), { 2, 3 } },
    { real(2, 2, 3, 3), 1 },
    { real(1, 2, 3), { 3, 5 } },
    { real(0, 2, 3, 3), 2 },
  },
  {
    ops = "cosine_similarity",
    { real(2, 9), real(2, 9) },
    { real(2, 1, 3), real(4, 3), -1 },
    { real(3, 2), positive(2), 1, 9 },
    { positive(), positive(), 1 },
    { real(0, 3), real(3) },
  },
  { ops = "cosine_similarity", gradient = "rough", { ODD, given({ { 0, 0, 0 } }), eps = 0.01 } },
  {
    ops = "group_norm",
    { real(2, 4, 3), 2, real(4), real(4) },
    { real(2, 6), 2, bias = real(6), eps = 0.5 },
    { real(1, 2, 2, 3), 1 },
    { real(0, 2, 3), 2, real(2) },
  },
  {
    ops = "instance_norm",
    { real(2, 2, 2, 3), weight = real(2), bias = real(2) },
    { real(3, 2, 5), mean(2), variance(2), nil, nil, true, 0.25, 0.5 },
    { real(3, 2, 1), mean(2), variance(2), real(2), use_input_stats = false },
  },
  {
    ops = "conv3d",
    { small(2, 2, 4, 3, 3), small(3, 2, 2, 2, 3), real(3) },
    { small(4, 5, 2, 3), small(2, 2, 2, 1, 2), nil, { 2, 1, 2 }, { 1, 0, 1 }, { 2, 1, 1 }, 2 },
    { small(1, 2, 3, 2, 2), small(2, 1, 2, 1, 3), real(2), 1, "same", { 3, 1, 1 }, 2 },
    { small(0, 1, 2, 2, 2), small(3, 1, 1, 1, 1) },
  },
  { ops = "conv3d", dtypes = input.INTEGERS, { real(2, 3, 2, 3), real(3, 2, 2, 2, 2), real(3), padding = 1 } },
  {
    ops = "conv_transpose1d",
    { small(2, 2, 4), small(2, 3, 3), real(3) },
    { small(4, 3), small(4, 1, 2), nil, 3, 1, 2, 2, 2 },
  },
  {
    ops = "conv_transpose2d",
    { small(2, 2, 2, 3), small(2, 3, 4, 4), real(3), 2, 1 },
    { small(4, 3, 2), small(4, 1, 2, 3), real(2), { 3, 1 }, { 1, 0 }, { 2, 1 }, 2, { 1, 2 } },
    { small(0, 2, 2, 2), small(2, 3, 2, 2) },
  },
  { ops = "conv_transpose1d", dtypes = input.INTEGERS, { real(2, 4), real(2, 3, 3), real(3), 2, 1 } },
  { ops = "conv_transpose2d", dtypes = input.INTEGERS, { real(2, 2, 3), real(2, 3, 3, 2), real(3), 2, 1, 1 } },
  {
    ops = "max_pool1d avg_pool1d",
    { distinct(2, 2, 7), 3, 2, 1 },
    { distinct(2, 7), 2, ceil_mode = true },
  },
  { ops = "avg_pool1d", dtypes = input.INTEGERS, { real(2, 7), 3, 2, 1 } },
  { ops = "max_pool1d", dtypes = input.INTEGERS, pytorch = false, { real(2, 7), 3, 2, 1 } }, -- it takes only floats
  { ops = "max_pool1d", { distinct(1, 7), 2, 1, 0, 3 } },
  { ops = "avg_pool1d", { real(1, 7), 3, 2, 1, true, false } },
  {
    ops = "interpolate",
    dtypes = { "uint8", unpack(input.FLOATS) },
    { real(2, 2, 2, 3), scale_factor = 2 },
    { real(1, 1, 7), 3, mode = "nearest-exact" },
    { real(1, 1, 2, 3, 2), { 3, 2, 2 } },
  },
  {
    ops = "interpolate",
    large = function(n)
      local x, strip = small(2, 3, side(n), side(n)), small(1, 1, 300, math.ceil(n / 300))
      return { { x, scale_factor = 2, mode = "bilinear" }, { strip, { 2, 3 }, mode = "bicubic", antialias = true } }
    end,
    { real(1, 2, 3, 4), { 5, 3 }, mode = "bilinear" },
    { real(1, 2, 5), nil, 1.5, "linear", true },
    { real(1, 1, 5), nil, 1.5, "linear", false, true },
    { real(1, 1, 2, 3, 2), scale_factor = { 2, 0.75, 1.5 }, mode = "trilinear" },
    { real(1, 1, 3, 4), { 4, 7 }, mode = "bicubic" },
    { real(1, 1, 7, 3), { 2, 4 }, mode = "bilinear", antialias = true },
    { real(1, 1, 3, 8), 3, mode = "bicubic", antialias = true },
    { real(1, 2, 5), 2, mode = "area" },
    { real(1, 1, 5, 3), 2, mode = "area" },
    { real(1, 2, 3, 2, 3), { 2, 3, 2 }, mode = "area" },
    { real(0, 2, 2, 2), 3, mode = "bilinear" },
  },
  { ops = "interpolate", dtypes = { "bool", "int8", "int32", "int64" }, pytorch = false, { real(1, 2, 2, 3), 4 } },
  { ops = "interpolate", gradient = "rough", { given({ { { 1, 5, -INF, 2, 3, NAN, 4, 0 } } }), 16, mode = "linear" } },
  {
    ops = "grid_sample",
    large = function(n) return { { small(2, 3, 4, 8), small(2, side(n), side(n), 2) } } end,
    { small(2, 2, 3, 4), between(-1.5, 1.5, 2, 1, 5, 2) },
    { small(1, 1, 3, 4), between(-1.5, 1.5, 1, 3, 2, 2), "bicubic", "border", true },
    { small(1, 1, 3, 4), real(1, 3, 2, 2), padding_mode = "reflection" },
    { small(1, 2, 2, 3, 2), between(-1.5, 1.5, 1, 2, 1, 3, 3), padding_mode = "border" },
    { small(1, 1, 3, 4), between(-1.5, 1.5, 1, 3, 2, 2), "nearest" },
    { small(0, 1, 3, 3), small(0, 4, 4, 2) },
  },
  {
    ops = "affine_grid",
    { real(2, 2, 3), { 2, 1, 3, 4 } },
    { real(1, 3, 4), { 1, 5, 2, 1, 3 }, true },
  },
  {
    ops = "scaled_dot_product_attention",
    large = function(n)
      local length = math.floor(math.sqrt(n) / 2) + 1
      local mask_of_floats = real(length, length):fixed()
      local x, keys = small(1, 2, length, 17), small(2, math.min(math.floor(n / 4) + 1, 8200), 5)
      return { { x, x, x, is_causal = true }, { x, x, x, mask_of_floats }, { small(2, 1, 5), keys, keys } }
    end,
    { small(2, 2, 3, 4), small(2, 2, 5, 4), real(2, 2, 5, 2) },
    { small(2, 3, 4), small(2, 3, 4), real(2, 3, 2), is_causal = true },
    { small(2, 4), small(4, 4), real(4, 2), is_causal = true, scale = 0.75 },
    { small(2, 3, 2), small(2, 4, 2), real(2, 4, 2), real(3, 4), 0 },
    { small(2, 3, 2), small(1, 9, 2), real(1, 9, 2), attn_mask = mask(2, 1, 9) },
    { small(2, 2), small(2, 2), real(2, 2), attn_mask = given({ { 0, 0 }, { 1, 0 } }):as("bool") },
    { small(2, 0, 2), small(2, 3, 2), real(2, 3, 2) },
    { small(1, 4, 2, 2), small(1, 2, 3, 2), real(1, 2, 3, 2), enable_gqa = true },
  },
  {
    ops = "attention",
    { small(2, 2, 3, 4), small(2, 2, 5, 4), real(2, 2, 5, 2) },
    { small(2, 4), small(4, 4), real(4, 2), is_causal = true, scale = 0.75 },
    { small(2, 3, 2), small(2, 4, 2), real(2, 4, 2), real(3, 4) },
    { small(2, 3, 2), small(2, 9, 2), real(2, 9, 2), mask(2, 1, 9) },
    { small(2, 3, 2), small(2, 0, 2), real(2, 0, 2) },
  },
  { ops = "attention", gradient = "rough", { given({ { 1, NAN }, { 1, 2 } }), small(3, 2), real(3, 2) } },
  {
    ops = "scaled_dot_product_attention",
    values = "random",
    { small(3, 2), small(4, 2), real(4, 2), dropout_p = 0.25 },
    { small(3, 2), small(4, 2), real(4, 2), dropout_p = 0.25, generator = input.GENERATOR },
  },
  {
    ops = "cross_entropy",
    large = function(n)
      local function each(rows, size) return { real(rows, size), index(size, rows), reduction = "none" } end
      return input.rows(n, each, { real(n, 3), index(3, n) })
    end,
    { real(2, 3), index(3, 2) },
    { real(2, 3, 2), index(3, 2, 2), reduction = "none" },
    { real(4, 9), index(9, 4), reduction = "sum" },
    { real(3), index(3) },
    { real(4, 3), between(0, 1, 4, 3), weight = positive(3):fixed(), label_smoothing = 0.25 },
    { real(9, 3), index(3, 9), weight = positive(3):fixed(), ignore_index = 2 },
    { real(9, 3), index(3, 9), weight = positive(3):fixed(), label_smoothing = 0.25 },
    { real(3, 4), input.indices({ 1, -100, 4 }), label_smoothing = 0.25, reduction = "none" },
    { real(0, 3), index(3, 0), reduction = "sum" },
  },
  {
    ops = "cross_entropy",
    gradient = "rough",
    { ROWS, input.indices({ 1, 1, 1, 1, 2 }), reduction = "none" },
    { real(0, 3), index(3, 0) },
    { real(0, 3), real(0, 3) },
  },
  {
    ops = "mse_loss binary_cross_entropy_with_logits",
    large = function(n) return { { real(n), between(0, 1, n) } } end,
    { real(2, 3), between(0, 1, 2, 3) },
    { real(3), between(0, 1, 3), reduction = "sum" },
    { real(), between(0, 1), reduction = "none" },
    { real(0), real(0), reduction = "sum" },
  },
  {
    ops = "mse_loss",
    large = function(n) return { { real(n, 1), real(2), reduction = "none" } } end,
    { real(2, 3), real(3) },
    { input.special(), real(11), reduction = "none" },
    { real(2, 1), real(3), reduction = "sum" },
  },
  {
    ops = "binary_cross_entropy_with_logits",
    { real(2, 3), between(0, 1, 2, 3), positive(3), pos_weight = positive(3) },
  },
  { ops = "binary_cross_entropy_with_logits", { given({ 0, 90, -90 }), given({ 0.25, 0, 1 }), reduction = "none" } },
  {
    ops = "adam_step_",
    dtypes = { "float32", "float64" },
    gradient = "rough",
    large = function(n) return { { real(n), real(n), real(n), positive(n), 3, lr = 0.1 } } end,
    { real(2, 3), real(2, 3), real(2, 3), positive(2, 3), 2, lr = 0.1, weight_decay = 0.5 },
    { real(3), real(3), real(3), positive(3), 5, lr = 0.1, weight_decay = 0.5, decoupled_weight_decay = true },
    { real(), real(), real(), positive(), 1, lr = 1.5, beta1 = 0.5, beta2 = 0.75, eps = 0.25 },
    { real(0), real(0), real(0), real(0), 1 },
  },
  {
    ops = "adam_step_",
    dtypes = { "float16", "bfloat16" },
    gradient = "rough",
    pytorch = false, -- it has no float32 state for a 16-bit parameter
    { real(2, 3), real(2, 3), real(2, 3):as("float32"), positive(2, 3):as("float32"), 2, lr = 0.1, weight_decay = 0.5 },
  },
}

for _, group in ipairs(groups) do
  group.dtypes = group.dtypes or input.FLOATS
end

return groups
