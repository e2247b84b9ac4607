--- The activations that are made of other ops. Those with kernels are in pointwise.lua.
local common = require("moth.builtins.support.common")
local fusion = require("moth.builtins.support.fusion")
local kits = require("moth.builtins.support.kits")
local moth = require("moth")
local raise = require("moth.internal.errors").raise

jit.off(true, true)

local check_float, narrowed, shape_of, widened = common.check_float, common.narrowed, common.shape_of, common.widened

local builtins = {} ---@type table<string, moth.Builtin>

---@param composite function
---@param parameters string? the schema's arguments after the tensor
---@return moth.Builtin
local function pointwise(composite, parameters)
  return { schema = ("(Tensor x%s) -> Tensor"):format(parameters or ""), tags = "pointwise", composite = composite }
end

--- The composite of an activation of floats that takes several steps, and rounds a 16-bit result once.
---@param formula function
---@return function
local function in_steps(formula)
  return fusion.where_large(function(x, ...)
    check_float(x)
    return narrowed(formula(widened(x), ...), x:dtype())
  end)
end

local SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805

--- Unlike hardtanh, PyTorch's has no gradient at NaN.
local function hardsigmoid(x) return (moth.where(x:isnan(), x:detach(), x):hardtanh(-3, 3) + 3) / 6 end

local function celu(x, alpha)
  if alpha == 0 then raise("alpha cannot be 0") end
  return moth.where(x:le(0), (x:clamp(nil, 0) / alpha):expm1() * alpha, x)
end

local softsign = in_steps(function(x) return x / (x:abs() + 1) end)

builtins.relu6 = pointwise(function(x) return x:hardtanh(0, 6) end)
builtins.logsigmoid = pointwise(function(x) return x:softplus(-1, common.SOFTPLUS_LINEAR) end)
builtins.hardsigmoid = pointwise(in_steps(hardsigmoid))
builtins.hardswish = pointwise(in_steps(function(x) return x * (x:hardtanh(-3, 3) + 3) / 6 end))
builtins.mish = pointwise(in_steps(function(x) return x * x:softplus():tanh() end))
builtins.selu = pointwise(in_steps(function(x) return x:elu(SELU_ALPHA) * SELU_SCALE end))
builtins.celu = pointwise(in_steps(celu), ", float alpha=1")
builtins.softsign = pointwise(function(x) return softsign(x:is_floating_point() and x or x:to("float32")) end)

builtins.prelu = {
  schema = "(Tensor x, Tensor weight) -> Tensor",
  tags = "autocast_widest",
  named = kits.same_names,
  nested = function(call, x) return kits.elements.on_last(call, x, call[2]:numel() == 1 and 0 or x:ndim()) end,
  lacks = "flops",
}

function builtins.prelu.composite(x, weight)
  check_float(x)
  common.check_same_dtype(x, weight)
  local count, shape = weight:numel(), {}
  if weight:ndim() > 1 or count ~= 1 and (x:ndim() < 2 or count ~= x:size(2)) then
    raise("needs one weight, or one for each channel in dimension 2 of %s, got %s", shape_of(x), shape_of(weight))
  end
  for dim = 2, x:ndim() do
    shape[dim - 1] = dim == 2 and count or 1
  end
  return moth.where(x:gt(0), x, x * weight:view(shape))
end

builtins.glu = { schema = "(Tensor x, dim dim=-1) -> Tensor", tags = "along_dim", lacks = "neutral autocast" }

builtins.glu.composite = in_steps(function(x, dim)
  dim = common.resolve(dim, x:ndim())
  local size = x:ndim() > 0 and x:size(dim) or 1
  if size % 2 ~= 0 then raise("cannot halve dimension %d of %s", dim, shape_of(x)) end
  return x:narrow(dim, 1, size / 2) * x:slice(dim, size / 2 + 1):sigmoid()
end)

return builtins
