--- The translations of products and of the layers of networks, as rules like those of ops.lua. ONNX Runtime has most of
--- these operators for float32 alone, which serves 16-bit floats too, so other dtypes are decomposed.
local onnx = require("moth.onnx.export.nodes")

jit.off(true, true)

local Expand, Gather, Shape, Transpose, Unsqueeze = onnx.Expand, onnx.Gather, onnx.Shape, onnx.Transpose, onnx.Unsqueeze
local cast, is_fixed = onnx.cast, onnx.is_fixed

---@type table<string, function>
local rules = {}

local function is_single(x) return x:is_float() and x.dtype ~= "float64" end

--- ONNX Runtime fuses a MatMul with a Transpose into a kernel that it lacks for float64, so that has an Einsum.
function rules.matmul(out, a, b)
  if out.dtype ~= "float64" or a.shape[a.ndim] == 0 then return onnx.MatMul(a, b) end
  local function batches(ndim) return ("abcdef"):sub(7 - math.max(ndim - 2, 0)) end
  local rows, columns = a.ndim > 1 and "i" or "", b.ndim > 1 and "k" or ""
  local all = batches(math.max(a.ndim, b.ndim))
  local equation = ("%s%sj,%sj%s->%s%s%s"):format(batches(a.ndim), rows, batches(b.ndim), columns, all, rows, columns)
  return onnx.Einsum(a, b, { equation = equation })
end

function rules.linear(_, x, weight, bias)
  if weight.ndim ~= 2 or not is_single(x) then return nil end
  local out = x.ndim == 2 and onnx.Gemm(x, weight, bias or false, { transB = 1 })
    or onnx.MatMul(x, Transpose(weight, { perm = { 1, 0 } }))
  out = bias and x.ndim ~= 2 and out + bias or out
  out.node.linear = (not bias or bias.ndim == 1 and bias.shape[1] == weight.shape[1]) and { x, weight, bias }
  return out
end

function rules.layer_norm(_, x, shape, weight, bias, eps)
  if not is_single(x) then return nil end
  weight = weight or Expand(cast(1, x.dtype), shape)
  return onnx.LayerNormalization(x, weight, bias or false, { axis = -#shape, epsilon = eps })
end

function rules.batch_norm(_, x, mean, variance, weight, bias, training, _, eps)
  if training or not is_single(x) then return nil end
  weight, bias = weight or Expand(cast(1, x.dtype), Shape(mean)), bias or Expand(cast(0, x.dtype), Shape(mean))
  return onnx.BatchNormalization(x, weight, bias, mean, variance, { epsilon = eps })
end

--- A node on images, which gives them a batch if they have none.
local function on_images(op_type, x, ...)
  if not is_single(x) then return nil end
  return x.ndim == 4 and onnx[op_type](x, ...) or onnx.Squeeze(onnx[op_type](Unsqueeze(x, { 0 }), ...), { 0 })
end

local function convolving(stride, padding, dilation, groups)
  return { strides = stride, pads = { padding[1], padding[2], unpack(padding) }, dilations = dilation, group = groups }
end

function rules.conv2d(_, x, weight, bias, ...) return on_images("Conv", x, weight, bias or false, convolving(...)) end

--- The output's padding is as large as it may be, and what lies beyond the shape is then cut off.
function rules.conv2d_backward_input(_, grad, weight, shape, stride, padding, ...)
  if not is_fixed({ stride, padding }) then return nil end
  local attributes = convolving(stride, padding, ...)
  attributes.output_padding = { stride[1] - 1, stride[2] - 1 }
  local spread = on_images("ConvTranspose", grad, weight, attributes)
  return spread and onnx.Slice(spread, { 0, 0 }, { unpack(shape, #shape - 1) }, { -2, -1 })
end

--- Runtimes differ on the last window of `ceil_mode`, so that becomes more padding at the end.
local function pooled(op_type, x, attributes, kernel, stride, padding, dilation, ceil_mode)
  stride = stride and stride[1] and stride or kernel
  if not is_fixed({ kernel, stride, padding, dilation }) then return nil end
  local pads = { unpack(padding) }
  for d = 1, 2 do
    pads[d + 2] = ceil_mode and math.min(padding[d] + stride[d] - 1, dilation[d] * (kernel[d] - 1)) or padding[d]
    if math.max(pads[d], pads[d + 2]) >= kernel[d] then return nil end
  end
  attributes.kernel_shape, attributes.strides, attributes.pads = kernel, stride, pads
  return on_images(op_type, x, attributes)
end

function rules.max_pool2d(_, x, kernel, stride, padding, dilation, ceil_mode)
  for d = 1, 2 do -- a window that may miss the image gives -inf in Moth alone
    if dilation[d] ~= 1 and padding[d] ~= 0 then return nil end
  end
  return pooled("MaxPool", x, { dilations = dilation }, kernel, stride, padding, dilation, ceil_mode)
end

function rules.avg_pool2d(_, x, kernel, stride, padding, ceil_mode, counts_padding, divisor)
  counts_padding = counts_padding and (padding[1] ~= 0 or padding[2] ~= 0)
  if divisor or ceil_mode and counts_padding then return nil end
  return pooled("AveragePool", x, { count_include_pad = counts_padding }, kernel, stride, padding, { 1, 1 }, ceil_mode)
end

function rules.adaptive_avg_pool2d(out, x, size)
  if size[1] == 1 and size[2] == 1 then return on_images("GlobalAveragePool", x) end
  local height, width = x:size(x.ndim - 2), x:size(x.ndim - 1)
  if not (is_fixed({ size, height, width }) and height % size[1] == 0 and width % size[2] == 0) then return nil end
  return rules.avg_pool2d(out, x, { height / size[1], width / size[2] }, nil, { 0, 0 })
end

--- For each cell: the operator, the places of its gates among Moth's, and its attributes.
local CELLS = {
  tanh = { "RNN", { 0 } },
  relu = { "RNN", { 0 }, activations = { "Relu" } },
  lstm = { "LSTM", { 0, 3, 1, 2 } },
  gru = { "GRU", { 1, 0, 2 }, linear_before_reset = 1 },
}

--- ONNX's operators project their input themselves, so they take over the `linear` that made it, or else an identity.
function rules.recurrence(_, inputs, h, c, weight, bias, cell)
  local kind, size = CELLS[cell], h:size(1)
  if not (is_single(h) and is_fixed(size) and size > 0) then return nil end
  local gates, width = kind[2], #kind[2] * size
  local x, projection, shift =
    unpack(inputs.node.linear or { inputs, onnx.EyeLike(Expand(cast(0, "float32"), { width, width })) }, 1, 3)
  local function ordered(t, ...)
    t = t or Expand(cast(0, h.dtype), { width })
    return onnx.Reshape(Gather(onnx.Reshape(t, { #gates, size, -1 }), gates), { 1, width, ... })
  end
  local biases = onnx.Concat(ordered(shift), ordered(bias), { axis = 1 })
  local attributes =
    { hidden_size = size, activations = kind.activations, linear_before_reset = kind.linear_before_reset }
  local node = { x, ordered(projection, -1), ordered(weight, -1), biases, false, Unsqueeze(h, { 0 }) }
  node[7] = c and Unsqueeze(c, { 0 })
  local steps = onnx.node(kind[1], node, attributes)
  return onnx.Squeeze(steps, { 1 }),
    c and onnx.Squeeze(steps:output(3, steps.dtype), { 0 }) or onnx.Slice(h, { 0 }, { 0 }, { 1 }),
    onnx.refuse("ONNX does not give what its gradient needs")
end

return rules
