--- `moth.fft`: Fourier transforms, like torch.fft. A spectrum is a tensor of moth.wrappers.complex.
local Complex = require("moth.wrappers.complex")
local arguments = require("moth.fft.arguments")
local errors = require("moth.internal.errors")
local moth = require("moth")

jit.off(true, true)

---@class moth.fft
local fft = {}

--- The power of the length by which each norm divides the forward transform.
local NORMS = { backward = 0, ortho = 0.5, forward = 1 }

--- Checks a dimension, and counts it from the start, where pairs have it too.
local function resolved(caller, x, dim)
  local ndim = x:ndim()
  if errors.is_whole(dim, -ndim) and dim ~= 0 and dim <= ndim then return dim > 0 and dim or dim + ndim + 1 end
  return errors.raise("%s: dimension %s is out of range for %d dimensions", caller, errors.show(dim), ndim)
end

--- Cuts a dimension to `size`, or fills it up with zeros.
local function resized(x, dim, size)
  local more = size - x:size(dim)
  if more == 0 then return x end
  local widths = {}
  for i = 1, 2 * (x:ndim() - dim + 1) do
    widths[i] = 0
  end
  widths[#widths] = more
  return x:pad(widths)
end

---@param caller string
---@param kind string as the op `fourier` takes it
---@param x moth.Tensor
---@param n integer?
---@param dim integer
---@param norm string?
---@return moth.Tensor
local function transform(caller, kind, x, n, dim, norm)
  local power = NORMS[norm or "backward"]
  errors.check(power, caller, "norm", '"backward", "ortho" or "forward"', norm)
  dim = resolved(caller, x, dim)
  n = n or kind == "irfft" and 2 * (x:size(dim) - 1) or x:size(dim)
  errors.check(errors.is_tracer(n) or errors.is_whole(n, 1), caller, "the number of points", "at least 1", n)
  if not Complex:is(x) then
    x = x:is_floating_point() and x or x:to("float32")
    x = kind == "rfft" and x or moth.stack({ x, x:zeros_like() }, -1)
  elseif kind == "rfft" then
    errors.raise("%s: needs a real tensor; a complex one takes %s", caller, caller:sub(2))
  else
    x = x.inner
  end
  power = kind:sub(1, 1) == "i" and 1 - power or power
  x = resized(x, dim, kind == "irfft" and (n - n % 2) / 2 + 1 or n)
  local result = moth.fourier(x, kind, dim, n, power == 0 and 1 or n ^ -power)
  return kind == "irfft" and result or Complex:wrap(result)
end

---@return fun(x: moth.Tensor, ...: any): moth.Tensor
local function along_one(kind)
  local bind = arguments(kind, "x:tensor n:size? dim:dim? norm:string?")
  return function(...)
    local args = bind(...)
    return transform(kind, kind, args.x, args.n, args.dim or -1, args.norm)
  end
end

--- A real transform acts along the second of the dimensions, next to the real signal.
---@return fun(x: moth.Tensor, ...: any): moth.Tensor
local function along_two(kind)
  local caller, other = kind .. "2", kind:gsub("r", "")
  local bind = arguments(caller, "x:tensor s:pair? dim:pair? norm:string?")
  return function(...)
    local args = bind(...)
    local x, sizes, dims = args.x, args.s or {}, args.dim or { -2, -1 }
    if resolved(caller, x, dims[1]) == resolved(caller, x, dims[2]) then
      errors.raise("%s: dimension %d is given twice", caller, dims[1])
    end
    for _, i in ipairs(kind == "irfft" and { 1, 2 } or { 2, 1 }) do
      local n = sizes[i] == -1 and args.x:size(dims[i]) or sizes[i]
      x = transform(caller, i == 2 and kind or other, x, n, dims[i], args.norm)
    end
    return x
  end
end

fft.fft, fft.ifft, fft.rfft, fft.irfft = along_one("fft"), along_one("ifft"), along_one("rfft"), along_one("irfft")
fft.fft2, fft.ifft2, fft.rfft2, fft.irfft2 = along_two("fft"), along_two("ifft"), along_two("rfft"), along_two("irfft")

---@return fun(n: integer, ...: any): moth.Tensor
local function frequencies(caller)
  local bind = arguments(caller, "n:size d:number? dtype:string? device:string?")
  return function(...)
    local args = bind(...)
    local n, dtype, is_half = args.n, args.dtype or "float32", caller == "rfftfreq"
    errors.check(dtype:find("float"), caller, "dtype", "a float", dtype)
    local half = (n - n % 2) / 2
    local cycles = moth.range(0, is_half and half or n - 1, { dtype = "float64", device = args.device })
    return ((is_half and cycles or (cycles + half) % n - half) / (n * (args.d or 1))):to(dtype)
  end
end

fft.fftfreq, fft.rfftfreq = frequencies("fftfreq"), frequencies("rfftfreq")

return fft
