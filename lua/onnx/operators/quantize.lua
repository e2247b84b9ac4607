--- Quantising, dequantising, and the products of quantised tensors. Those are summed in float64, which is exact.
local common = require("moth.builtins.support.common")
local errors = require("moth.internal.errors")
local moth = require("moth")
local support = require("moth.onnx.operators.support")
local tensors = require("moth.onnx.tensors")

local Conv = require("moth.onnx.operators.convolution").Conv
local along, widened = support.along, common.widened

jit.off(true, true)

local operators = {} ---@type table<string, moth.onnx.Operator>

--- A scale or a zero point in a shape that broadcasts with `x`: one for all, for each position along the axis, or for
--- each block of positions.
local function fitted(a, t, x)
  if t:numel() == 1 then return (t:reshape({})) end
  local dim = support.dim(a.axis, x:ndim())
  if (a.block_size or 0) == 0 then return (along(t, dim, x:ndim())) end
  return (t:repeat_interleave(a.block_size, dim):narrow(dim, 1, x:size(dim)))
end

--- `stored` is the type of the zero point in the file, which may be narrower than its dtype.
local function quantize(scaled, zero, stored)
  local dtype = zero and zero:dtype() or stored
  local limits = support.LIMITS[stored or dtype]
  if not limits or not (zero and stored or dtype:find("int8")) then
    errors.raise("Moth does not quantise to %s", stored or dtype)
  end
  scaled = scaled:round()
  return ((zero and scaled + zero or scaled):clamp(limits[1], limits[2]):to(dtype))
end

operators.QuantizeLinear = {
  "x scale:state zero:state? | axis=1 block_size=0 output_dtype=0 precision? saturate?",
  function(a, x, scale, zero)
    local stored = a.output_dtype ~= 0 and tensors.type_name(a.output_dtype)
      or a.stored[3]
      or not zero and "uint8"
      or nil
    return quantize(x / fitted(a, scale, x), zero and fitted(a, zero, x), stored)
  end,
}

operators.DequantizeLinear = {
  "@ x scale:state zero:state? | axis=1 block_size=0 output_dtype=0",
  function(run, a, x, scale, zero)
    local y = zero and x:to("float32") - fitted(a, zero, x) or x:to("float32")
    local dtype = a.output_dtype ~= 0 and run:dtype(tensors.dtype(a.output_dtype)) or scale:dtype()
    return common.narrowed(y * fitted(a, widened(scale), x), dtype)
  end,
}

-- ONNX Runtime's quantiser writes these for 4 and 16 bits, in a model from before opset 21.
operators["com.microsoft.QuantizeLinear"] = operators.QuantizeLinear
operators["com.microsoft.DequantizeLinear"] = operators.DequantizeLinear

operators.DynamicQuantizeLinear = {
  "x",
  function(_, x)
    local low, high = x:amin():clamp(nil, 0), x:amax():clamp(0)
    local scale = moth.where(high:eq(low), 1, (high - low) / 255)
    local zero = (-low / scale):clamp(0, 255):round():to("uint8")
    return quantize(x / scale, zero), scale, zero
  end,
}

--- A scale or a zero point for each position along a dimension. One of several dimensions already broadcasts.
local function lined(t, dim, ndim)
  if t:ndim() > 1 then return t end
  return t:numel() == 1 and t:reshape({}) or along(t, dim, ndim)
end

local function centered(x, zero, dim)
  x = x:to("float64")
  return zero and x - lined(zero, dim, x:ndim()) or x
end

local function product(a, b, a_zero, b_zero)
  return (centered(a, a_zero, a:ndim() - 1):matmul(centered(b, b_zero, b:ndim())))
end

local function convolved(a, x, weight, x_zero, weight_zero, bias)
  return (Conv[2](a, centered(x, x_zero, 2), centered(weight, weight_zero, 1), bias and bias:to("float64")))
end

operators.MatMulInteger = { "a b a_zero:state? b_zero:state?", function(_, ...) return product(...):to("int32") end }

local WINDOWS = Conv[1]:match("|.*")

operators.ConvInteger = {
  "x weight x_zero:state? weight_zero:state? " .. WINDOWS,
  function(...) return convolved(...):to("int32") end,
}

local QUANTIZED = "x x_scale:state x_zero:state w w_scale:state w_zero:state y_scale:state y_zero:state "

operators.QLinearMatMul = {
  QUANTIZED,
  function(_, x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero)
    local scale = lined(widened(x_scale), 1, 2) * lined(widened(w_scale), 1, 1) / lined(widened(y_scale), 1, 2)
    return quantize(product(x, w, x_zero, w_zero):to("float32") * scale, lined(y_zero, 1, 2))
  end,
}

operators.QLinearConv = {
  QUANTIZED .. "bias? " .. WINDOWS,
  function(a, x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias)
    local scale = lined(x_scale * w_scale / y_scale, 2, x:ndim())
    return quantize(convolved(a, x, w, x_zero, w_zero, bias):to("float32") * scale, y_zero:reshape({}))
  end,
}

return operators
