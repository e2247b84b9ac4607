--- The ops under `moth.fft` and `moth.stft`. They know no complex tensors, only pairs along a last dimension.
local kits = require("moth.builtins.support.kits")
local moth = require("moth")
local raise = require("moth.internal.errors").raise

jit.off(true, true)

local batch = kits.batch

local builtins = {} ---@type table<string, moth.Builtin>

--- How many of a real signal's `n` frequencies each one in half a spectrum stands for: 2, but for the first and
--- the middle one.
local function multiplicity(half, dim, n)
  local twice = moth.range(0, half:size(dim) - 1, { device = half:device() }) * 2
  local counts = (twice % n):ne(0):to(half:dtype()) + 1
  for _ = dim + 1, half:ndim() do
    counts = counts:unsqueeze(-1)
  end
  return counts
end

builtins.fourier = {
  vjp = {
    x = function(grad, _, x, kind, dim, n, scale)
      dim = dim > 0 and dim or dim + x:ndim() + (kind == "rfft" and 1 or 0)
      if kind == "rfft" then return moth.fourier(grad / multiplicity(grad, dim, n), "irfft", dim, n, scale) end
      local back = moth.fourier(grad, kind == "fft" and "ifft" or kind:sub(2), dim, n, scale)
      return kind == "irfft" and back * multiplicity(back, dim, n) or back
    end,
  },
  vmap = function(level, call)
    batch.infer(level, call)
    call[1], call[3] = call[1].inner, batch.dim(call[3])
    return call:forward()
  end,
  lacks = "named nested flops",
}

builtins.hann_window = {
  schema = "(int window_length, bool periodic=True, *, dtype? dtype=None, device? device=None) -> Tensor",
  tags = "factory",
}

function builtins.hann_window.composite(length, periodic, dtype, device)
  dtype = dtype or "float32"
  if not dtype:find("float") then raise("needs a float dtype, got %s", dtype) end
  if length < 0 then raise("the length cannot be negative, got %.0f", length) end
  if length < 2 then return moth.ones({ length }, { dtype = dtype, device = device }) end
  local positions = moth.range(0, length - 1, { dtype = "float64", device = device })
  return (positions * math.pi / (periodic and length or length - 1)):sin():square():to(dtype)
end

return builtins
