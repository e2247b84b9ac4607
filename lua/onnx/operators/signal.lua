--- Fourier transforms, and their windows and filters. A last dimension of 2 holds the parts of a complex number.
local common = require("moth.builtins.support.common")
local entries = require("moth.internal.entries")
local moth = require("moth")
local support = require("moth.onnx.operators.support")
local tensors = require("moth.onnx.tensors")

jit.off(true, true)

local operators = {} ---@type table<string, moth.onnx.Operator>

local function as_complex(x)
  x = common.widened(x)
  return x:size(-1) == 1 and x:select(-1, 1) or require("moth.wrappers.complex"):from(x:select(-1, 1), x:select(-1, 2))
end

local function transformed(a, x, length, dim)
  local y, is_inverse = as_complex(x), (a.inverse or 0) ~= 0
  if is_inverse and a.onesided ~= 0 then
    return common.narrowed(moth.fft.irfft(y, length, dim):unsqueeze(-1), x:dtype())
  end
  local is_half = a.onesided ~= 0 and x:size(-1) == 1
  y = moth.fft[is_inverse and "ifft" or is_half and "rfft" or "fft"](y, length, dim)
  y = moth.stack({ y:real(), y:imag() }, -1)
  if a.onesided ~= 0 and not is_half then y = y:narrow(dim, 1, math.floor(y:size(dim) / 2) + 1) end
  return (common.narrowed(y, x:dtype()))
end

operators.DFT = {
  "x length:number? axis:number? | inverse=0 onesided=0",
  function(a, x, length, axis)
    return transformed(a, x, length, support.dim(axis or (a.opset or 20) < 20 and 1 or -2, x:ndim()))
  end,
}

operators.STFT = {
  "x step:number window:state? length:number? | onesided=1",
  function(a, x, step, window, length)
    x = x:ndim() == 2 and x:unsqueeze(3) or x
    local frames = x:unfold(2, length or window and window:size(1) or x:size(2), step):transpose(3, 4)
    return transformed(a, window and frames * window:unsqueeze(2) or frames, nil, 3)
  end,
}

local WINDOWS = {
  HannWindow = function() return 0.5, 0.5, 0 end,
  BlackmanWindow = function() return 0.42, 0.5, 0.08 end,
  HammingWindow = function(a)
    if (a.opset or 0) < 29 then return 25 / 46, 21 / 46, 0 end
    return a.alpha, a.beta, 0
  end,
}

for name, coefficients in entries(WINDOWS) do
  local function compute(run, a, size)
    local angles, first, second, third =
      support.iota(size, run.device, "float64") * (2 * math.pi / (size - 1 + a.periodic)), coefficients(a)
    return (first - angles:cos() * second + (angles * 2):cos() * third):to(run:dtype(tensors.dtype(a.output_datatype)))
  end
  operators[name] = { "@ size:number | periodic=1 output_datatype=1 alpha=0.54 beta=0.46", compute }
end

operators.MelWeightMatrix = {
  "@ count:number length:number rate:number low:number high:number | output_datatype=1",
  function(run, a, count, length, rate, low, high)
    local function mel(hertz) return 2595 * math.log10(1 + hertz / 700) end
    local mels = support.iota(count + 2, run.device, "float64") * ((mel(high) - mel(low)) / (count + 2)) + mel(low)
    local edges = ((moth.pow(10, mels / 2595) - 1) * 700 * (length + 1) / rate):floor()
    local left, middle, right = edges:narrow(1, 1, count), edges:narrow(1, 2, count), edges:narrow(1, 3, count)
    local bins = support.iota(math.floor(length / 2) + 1, run.device, "float64"):unsqueeze(2)
    local slopes = moth.where(bins:lt(middle), (bins - left) / (middle - left), (right - bins) / (right - middle))
    return moth.where(bins:eq(middle), 1, slopes:clamp(0)):to(run:dtype(tensors.dtype(a.output_datatype)))
  end,
}

return operators
