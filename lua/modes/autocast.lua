--- Mixed precision: products run in a 16-bit float, and the ops that need range or accuracy in float32. It converts
--- copies, so parameters and their gradients keep their dtype. float64, integers and written tensors are left alone.
local autograd = require("moth.wrappers.autograd")
local modes = require("moth.modes")
local moth = require("moth")

local CONVERTIBLE = { float16 = true, bfloat16 = true, float32 = true }

---@param call moth.Call
---@param dtype string?
local function forward_in(call, dtype)
  local function convert(t) return CONVERTIBLE[t:dtype()] and t:dtype() ~= dtype and t:to(dtype) or t end
  for i, parameter in ipairs(dtype and call.op.args or {}) do
    if not parameter.written then call[i] = moth.map(call[i], convert) end
  end
  return call:forward()
end

--- Casts an op's floats to one dtype: that of the tensor which it writes, or else float32 if they differ.
---@type moth.Handler
local function in_one_dtype(_, call)
  for i, parameter in ipairs(call.op.args) do
    if parameter.written and call[i] then return forward_in(call, CONVERTIBLE[call[i]:dtype()] and call[i]:dtype()) end
  end
  local common
  for _, t in ipairs(call:tensors()) do
    if CONVERTIBLE[t:dtype()] then common = (common and common ~= t:dtype()) and "float32" or t:dtype() end
  end
  return forward_in(call, common)
end

--- Makes a handler that casts to `dtype`. In a backward pass it only makes the floats agree, so that a derivative keeps
--- its forward op's dtypes. Those differ where `grad` saw the op before this mode did.
---@param dtype string? the mode's own, unless given
---@return moth.Handler
local function in_dtype(dtype)
  return function(self, call)
    if autograd:differentiating() then return in_one_dtype(self, call) end
    return forward_in(call, dtype or self.dtype)
  end
end

local in_low_precision, in_float32 = in_dtype(nil), in_dtype("float32")

---@param options { dtype: "bfloat16"|"float16"? }?
---@return moth.Mode
return function(options)
  local dtype = modes.check_options("autocast", options, { dtype = "string" }).dtype or "bfloat16"
  if dtype ~= "bfloat16" and dtype ~= "float16" then
    moth.raise('autocast: dtype must be "bfloat16" or "float16", got %q', dtype)
  end
  local ops = {}
  for _, name in ipairs(moth.list_ops()) do
    local tags = moth.op(name).tags -- an in-place op is converted only so that its floats agree
    ops[name] = tags.autocast_widest and in_one_dtype
      or not tags.inplace and (tags.autocast_low and in_low_precision or tags.autocast_float32 and in_float32)
      or nil
  end
  return moth.mode({ name = "autocast", dtype = dtype, ops = ops, fallback = moth.fallthrough })
end
