--- The pointwise ops. vmap and the wrappers need no rules for them, only their tag.
local common = require("moth.builtins.support.common")
local errors = require("moth.internal.errors")
local exact = require("moth.internal.exact")
local kits = require("moth.builtins.support.kits")
local moth = require("moth")

jit.off(true, true)

local infer, narrowed, widened = common.infer, common.narrowed, common.widened
local same, zero = common.same, common.zero
local is_tensor, where = moth.is_tensor, moth.where
local INF, ERF_SLOPE = math.huge, 2 / math.sqrt(math.pi)
local LOG_2, LOG_10 = 0.6931471805599453, 2.302585092994046

local builtins = {} ---@type table<string, moth.Builtin>

-- Unary

local function unary(rule) return { vjp = { x = rule } } end

builtins.abs = unary(function(grad, _, x) return grad * x:sign() end)
builtins.neg = unary(function(grad) return -grad end)
builtins.square = unary(function(grad, _, x) return grad * 2 * x end)
builtins.sqrt = unary(function(grad, out) return grad / (2 * out) end)
builtins.rsqrt = unary(function(grad, out) return -0.5 * grad * out * out * out end)
builtins.reciprocal = unary(function(grad, out) return -grad * out * out end)
builtins.exp = unary(function(grad, out) return grad * out end)
builtins.expm1 = unary(function(grad, out) return grad * (out + 1) end)
builtins.log = unary(function(grad, _, x) return grad / x end)
builtins.log1p = unary(function(grad, _, x) return grad / (x + 1) end)
builtins.log2 = unary(function(grad, _, x) return grad / (x * LOG_2) end)
builtins.log10 = unary(function(grad, _, x) return grad / (x * LOG_10) end)
builtins.sin = unary(function(grad, _, x) return grad * x:cos() end)
builtins.cos = unary(function(grad, _, x) return -grad * x:sin() end)
builtins.tan = unary(function(grad, out) return grad * (1 + out * out) end)
builtins.asin = unary(function(grad, _, x) return grad * (1 - x * x):rsqrt() end)
builtins.acos = unary(function(grad, _, x) return -grad * (1 - x * x):rsqrt() end)
builtins.atan = unary(function(grad, _, x) return grad / (1 + x * x) end)
builtins.sinh = unary(function(grad, _, x) return grad * x:cosh() end)
builtins.cosh = unary(function(grad, _, x) return grad * x:sinh() end)
builtins.tanh = unary(function(grad, out) return moth.tanh_backward(grad, out) end)
builtins.asinh = unary(function(grad, _, x) return grad / x:hypot(1) end)
builtins.acosh = unary(function(grad, _, x) return grad * (x - 1):rsqrt() * (x + 1):rsqrt() end)
builtins.atanh = unary(function(grad, _, x) return grad / ((1 - x) * (1 + x)) end)
builtins.erf = unary(function(grad, _, x) return grad * (-x * x):exp() * ERF_SLOPE end)
builtins.erfc = unary(function(grad, _, x) return grad * (-x * x):exp() * -ERF_SLOPE end)
builtins.erfinv = unary(function(grad, out) return grad * (out * out):exp() / ERF_SLOPE end)
builtins.lgamma = unary(function(grad, _, x) return grad * x:digamma() end)
builtins.hardtanh = unary(function(grad, _, x, min, max) return where(x:le(min):logical_or(x:ge(max)), 0, grad) end)
builtins.sigmoid = unary(function(grad, out) return moth.sigmoid_backward(grad, out) end)
builtins.leaky_relu = unary(function(grad, _, x, slope) return where(x:gt(0), grad, grad * slope) end)
builtins.elu = unary(function(grad, _, x, alpha) return where(x:le(0), grad * alpha * x:clamp(nil, 0):exp(), grad) end)
builtins.silu = unary(function(grad, _, x)
  local gate = x:sigmoid()
  return grad * gate * (1 + x * (1 - gate))
end)
builtins.softplus = unary(function(grad, _, x, beta, threshold)
  local z = x * beta
  return where(z:gt(threshold), grad, grad * z:sigmoid())
end)
builtins.nan_to_num = unary(function(grad, _, x) return where(x:isfinite(), grad, 0) end)
for _, name in ipairs({ "sign", "floor", "ceil", "round", "trunc" }) do
  builtins[name] = unary(zero)
end
builtins.relu = unary(function(grad, out) return moth.relu_backward(grad, out) end)
builtins.gelu = unary(function(grad, _, x, approximate) return moth.gelu_backward(grad, x, approximate) end)

--- The derivative of digamma, in float64. It reflects an x below 1/2, raises it by 10 through the recurrence, and there
--- sums the asymptotic series.
local function trigamma(x)
  x = x:to("float64")
  local is_reflected = x:lt(0.5)
  local z = where(is_reflected, 1 - x, x)
  local r = (z + 10):reciprocal()
  local s = r * r
  local total = r + s / 2 + r * s * (1 / 6 - s * (1 / 30 - s * (1 / 42 - s * (1 / 30 - s * (5 / 66)))))
  for k = 9, 0, -1 do
    total = total + (z + k) ^ -2
  end
  local sine = (where(is_reflected, x - x:round(), 0.5) * math.pi):sin()
  return where(is_reflected, (math.pi / sine):square() - total, total)
end

builtins.digamma = unary(function(grad, _, x) return grad * narrowed(trigamma(x), grad:dtype()) end)

--- Adds the entries of a unary composite, and of its in-place form.
---@param name string
---@param tags string
---@param composite fun(x: moth.Tensor): moth.Tensor
local function with_in_place(name, tags, composite)
  builtins[name] = { schema = "(Tensor x) -> Tensor", tags = tags, composite = composite }
  builtins[name .. "_"] = { schema = "(Tensor(a!) x) -> Tensor(a!)", tags = tags }
  builtins[name .. "_"].composite = function(x)
    local result = composite(x)
    if result:is_floating_point() then common.check_float(x) end
    return x:copy_(result)
  end
end

with_in_place("exp2", "pointwise", function(x) return moth.pow(2, x:is_floating_point() and x or x:to("float32")) end)
with_in_place("frac", "pointwise", function(x)
  common.check_float(x)
  return x - x:detach():trunc()
end)
with_in_place(
  "bitwise_not",
  "pointwise discrete",
  function(x) return x:bitwise_xor(x:dtype() == "bool" or x:dtype() == "uint8" and 255 or -1) end
)

builtins.relu_backward = {}

function builtins.relu_backward.composite(grad, out)
  local _, dtype = infer("relu_backward", grad, out)
  return where(out:le(0), 0, narrowed(grad, dtype))
end

--- The entry of the backward op of an activation whose slope is a function of its result.
---@param name string
---@param slope fun(out: moth.Tensor): moth.Tensor
---@param curvature fun(out: moth.Tensor): moth.Tensor the derivative of `slope`
local function by_result(name, slope, curvature)
  builtins[name] = {
    vjp = {
      grad = function(outer, _, _, out) return moth[name](outer, out) end,
      out = function(outer, _, grad, out) return outer * grad * curvature(out) end,
    },
    composite = function(grad, out) return narrowed(grad * slope(widened(out)), select(2, infer(name, grad, out))) end,
  }
  common.compile(curvature)
end

by_result("tanh_backward", function(out) return 1 - out * out end, function(out) return -2 * out end)
by_result("sigmoid_backward", function(out) return out * (1 - out) end, function(out) return 1 - 2 * out end)

local ROOT_HALF, ROOT_2_OVER_PI = math.sqrt(0.5), math.sqrt(2 / math.pi)

local function gelu_slope(x, approximate)
  if approximate == "none" then return (1 + (x * ROOT_HALF):erf() + x * (-0.5 * x * x):exp() * ROOT_2_OVER_PI) / 2 end
  local t = (ROOT_2_OVER_PI * (x + 0.044715 * x * x * x)):tanh()
  return (1 + t + x * (1 - t * t) * ROOT_2_OVER_PI * (1 + 3 * 0.044715 * x * x)) / 2
end

builtins.gelu_backward = {}

function builtins.gelu_backward.composite(grad, x, approximate)
  local _, dtype = infer("gelu_backward", grad, x, approximate)
  return narrowed(grad * gelu_slope(widened(narrowed(x, dtype)), approximate), dtype)
end

local function round(x, decimals)
  common.check_float(x)
  local wide, scale = widened(x), exact.power(10, math.abs(decimals))
  local rounded = decimals < 0 and (wide / scale):round() * scale or (wide * scale):round() / scale
  return narrowed(rounded, x:dtype())
end

builtins["round.decimals"] = { schema = "(Tensor x, *, int decimals) -> Tensor", tags = "pointwise", composite = round }
builtins["round_.decimals"] = {
  schema = "(Tensor(a!) x, *, int decimals) -> Tensor(a!)",
  tags = "pointwise",
  composite = function(x, decimals) return x:copy_(round(x, decimals)) end,
}

-- Binary and ternary

--- An operand as a tensor of the result's dtype, for a rule whose arithmetic would wrap or round in its own.
local function promoted(value, grad)
  if not is_tensor(value) then return moth.full({}, value, { dtype = grad:dtype(), device = grad:device() }) end
  return value:dtype() == grad:dtype() and value or value:to(grad:dtype())
end

local function scaled(grad, alpha) return rawequal(alpha, 1) and grad or grad * alpha end

builtins.add = { vjp = { a = same, b = function(grad, _, _, _, alpha) return scaled(grad, alpha) end } }
builtins.sub = { vjp = { a = same, b = function(grad, _, _, _, alpha) return -scaled(grad, alpha) end } }
builtins.mul =
  { vjp = {
    a = function(grad, _, _, b) return grad * b end,
    b = function(grad, _, a) return grad * a end,
  } }
builtins.div = {
  vjp = {
    a = function(grad, _, _, b) return grad / b end,
    b = function(grad, _, a, b) return -grad * (a / b) / b end,
  },
}
builtins.pow = {
  vjp = {
    a = function(grad, _, a, b)
      if type(b) == "boolean" then return b and grad or zero(grad) end
      if errors.is_scalar(b) then return b == 0 and zero(grad) or grad * b * (b == 2 and a or a ^ (b - 1)) end
      a, b = promoted(a, grad), promoted(b, grad)
      local flat = b:eq(0):logical_and(a:reciprocal():isfinite():logical_not())
      return where(flat, 0, grad * b * where(flat, 1, a) ^ (b - 1))
    end,
    b = function(grad, out, a, b)
      a = promoted(a, grad)
      local flat = a:eq(0):logical_and(b:ge(0))
      return where(flat, 0, grad * out * where(flat, 1, a):log())
    end,
  },
}
builtins.remainder = { vjp = { a = same, b = function(grad, _, a, b) return -grad * moth.floor_divide(a, b) end } }
builtins.floor_divide = { vjp = { a = zero, b = zero } }

builtins.fmod = { vjp = { a = same, b = function(grad, _, a, b) return -grad * (promoted(a, grad) / b):trunc() end } }
builtins.copysign =
  { vjp = { a = function(grad, out, a) return grad * (promoted(a, grad):sign() * out:sign()) end, b = zero } }

--- A rule of hypot, which is 0 at the origin.
local function along_radius(grad, out, side) return grad * (side / out:masked_fill(out:eq(0), 1)) end

builtins.hypot = {
  vjp = {
    a = function(grad, out, a) return along_radius(grad, out, a) end,
    b = function(grad, out, _, b) return along_radius(grad, out, b) end,
  },
}

--- A rule of logaddexp. Equal infinities share the gradient, as other equal operands do.
local function share_of_sum(grad, own, other)
  own = promoted(own, grad)
  return grad * (own - other):masked_fill(own:isinf():logical_and(own:eq(other)), 0):sigmoid()
end

builtins.logaddexp = {
  vjp = {
    a = function(grad, _, a, b) return share_of_sum(grad, a, b) end,
    b = function(grad, _, a, b) return share_of_sum(grad, b, a) end,
  },
}

--- xlogy's `b`, with 1 wherever a zero in `a` hides that it has no finite logarithm.
local function visible(grad, a, b)
  b = promoted(b, grad)
  return b:masked_fill(b:le(0):logical_and(moth.eq(a, 0)), 1)
end

builtins.xlogy = {
  vjp = {
    a = function(grad, _, a, b) return grad * visible(grad, a, b):log() end,
    b = function(grad, _, a, b) return grad * (a / visible(grad, a, b)) end,
  },
}

--- Whether `a` and `b` promote to an integer dtype, or to bool.
local function are_integers(a, b)
  local function is_integer(x)
    if is_tensor(x) then return not x:is_floating_point() end
    return type(x) == "boolean" or errors.is_integer(x) or errors.is_tracer(x) and x % 1 == 0
  end
  return (is_tensor(a) or is_tensor(b)) and is_integer(a) and is_integer(b)
end

local function div(a, b, mode)
  if mode == "floor" then return moth.floor_divide(a, b) end
  errors.check(mode == "trunc", "div", "rounding_mode", '"trunc" or "floor"', mode)
  if not are_integers(a, b) then return moth.div(a, b):trunc() end
  local floored = moth.floor_divide(a, b) -- a float would round a large integer
  return floored + floored:lt(0):logical_and(moth.remainder(a, b))
end

local function div_in_place(a, b, mode)
  if mode == "floor" then return a:floor_divide_(b) end
  errors.check(mode == "trunc", "div_", "rounding_mode", '"trunc" or "floor"', mode)
  return are_integers(a, b) and a:copy_(div(a, b, mode)) or a:div_(b):trunc_()
end

builtins["div.mode"] =
  { schema = "(Tensor|Scalar a, Tensor|Scalar b, *, str rounding_mode) -> Tensor", tags = "pointwise", composite = div }
builtins["div_.mode"] = {
  schema = "(Tensor(a!) a, Tensor|Scalar b, *, str rounding_mode) -> Tensor(a!)",
  tags = "pointwise",
  composite = div_in_place,
}

--- The gradient over the squared distance from the origin, and 0 at the origin.
local function over_radius(grad, a, b)
  local squared = promoted(a, grad):square() + promoted(b, grad):square()
  return where(squared:eq(0), 0, grad / squared)
end

builtins.atan2 = {
  vjp = {
    a = function(grad, _, a, b) return over_radius(grad, a, b) * b end,
    b = function(grad, _, a, b) return -over_radius(grad, a, b) * a end,
  },
}

--- The entry of maximum or minimum. The operand that won gets the gradient, and in a tie each gets half.
local function extremum(a_loses, b_loses)
  local function share(grad, a, b, loses) return where(moth.eq(a, b), grad / 2, grad):masked_fill(loses(a, b), 0) end
  common.compile(share)
  local function of_a(grad, _, a, b) return share(grad, a, b, a_loses) end
  local function of_b(grad, _, a, b) return share(grad, a, b, b_loses) end
  return { vjp = { a = of_a, b = of_b } }
end

builtins.maximum, builtins.minimum = extremum(moth.lt, moth.gt), extremum(moth.gt, moth.lt)
builtins.where = {
  vjp = {
    a = function(grad, _, condition) return where(condition, grad, 0) end,
    b = function(grad, _, condition) return where(condition, 0, grad) end,
  },
}
builtins.clamp = {
  vjp = {
    x = function(grad, _, x, min, max) return where(x:ge(min or -INF):logical_and(x:le(max or INF)), grad, 0) end,
    min = function(grad, _, x, min, max) return where(x:lt(min):logical_and(min:le(max or INF)), grad, 0) end,
    max = function(grad, _, x, min, max) return where(x:gt(max):logical_or(max:lt(min or -INF)), grad, 0) end,
  },
}
builtins.lerp = {
  vjp = {
    a = function(grad, _, _, _, weight) return grad * (1 - promoted(weight, grad)) end,
    b = function(grad, _, _, _, weight) return grad * weight end,
    weight = function(grad, _, a, b) return grad * (promoted(b, grad) - promoted(a, grad)) end,
  },
}
builtins.masked_fill = {
  vjp = {
    x = function(grad, _, _, mask) return grad:masked_fill(mask, 0) end,
    value = function(grad, _, _, mask) return where(mask, grad, 0) end,
  },
}

local function adam_step(param, grad, exp_avg, exp_avg_sq, step, lr, beta1, beta2, eps, weight_decay, decoupled)
  infer("adam_step_", param, grad, exp_avg, exp_avg_sq, step, lr, beta1, beta2, eps, weight_decay, decoupled)
  grad = widened(grad)
  grad = decoupled and grad or grad:add(param, { alpha = weight_decay })
  exp_avg:lerp_(grad, 1 - beta1)
  exp_avg_sq:lerp_(grad:square(), 1 - beta2)
  if decoupled then param:mul_(1 - lr * weight_decay) end
  local scale = exp_avg_sq:sqrt() / math.sqrt(1 - exact.power(beta2, step)) + eps
  return param:sub_(exp_avg / scale, { alpha = lr / (1 - exact.power(beta1, step)) })
end

builtins.adam_step_ =
  { vmap = kits.stacked, named = kits.unified_names, nested = kits.elementwise, lacks = "flops autocast" }
builtins.adam_step_.composite = adam_step

common.compile(promoted, scaled, over_radius)

return builtins
