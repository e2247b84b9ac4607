--- Pointwise operators. Those that shape arithmetic uses also compute with known values.
local common = require("moth.builtins.support.common")
local entries = require("moth.internal.entries")
local known = require("moth.onnx.known")
local moth = require("moth")
local numbers = require("moth.graph.numbers")
local size_math = require("moth.builtins.support.size_math")
local support = require("moth.onnx.operators.support")
local tensors = require("moth.onnx.tensors")

local calculate, narrowed = numbers.calculate, common.narrowed

jit.off(true, true)

local operators = {} ---@type table<string, moth.onnx.Operator>

local UNARY = "Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Exp Expm1 IsNaN Log Log1p Mish HardSwish Reciprocal Relu "
  .. "Sigmoid Sign Sin Sinh Softplus Softsign Tan Tanh"

for name in UNARY:gmatch("%S+") do
  local op = name:lower()
  operators[name] = { "x", function(_, x) return moth[op](x) end }
end

for name, op in entries({ And = "and", Or = "or", Xor = "xor" }) do
  operators["Bitwise" .. name] = { "a b", function(_, a, b) return moth["bitwise_" .. op](a, b) end }
end

operators.BitwiseNot = { "x", function(_, x) return x:bitwise_not() end }
operators.Identity = { "x:any", function(_, x) return x end }
operators.Celu = { "x | alpha=1", function(a, x) return x:celu(a.alpha) end }
operators.Elu = { "x | alpha=1", function(a, x) return x:elu(a.alpha) end }
operators.Gelu = { "x | approximate=none", function(a, x) return x:gelu(a.approximate) end }
operators.GeGLU = { "x gate | approximate=none", function(a, x, gate) return x:gelu(a.approximate) * gate end }
operators.HardSigmoid = { "x | alpha=0.2 beta=0.5", function(a, x) return (x * a.alpha + a.beta):hardtanh(0, 1) end }
operators.LeakyRelu = { "x | alpha=0.01", function(a, x) return x:leaky_relu(a.alpha) end }
operators.PRelu = { "x slope", function(_, x, slope) return moth.where(x:lt(0), x * slope, x) end }
operators.Selu = { "x | alpha=1.67326319 gamma=1.05070102", function(a, x) return x:elu(a.alpha) * a.gamma end }
operators.ThresholdedRelu = { "x | alpha=1", function(a, x) return moth.where(x:gt(a.alpha), x, 0) end }

local function swish(a, x) return a.alpha == 1 and x:silu() or x * (x * a.alpha):sigmoid() end

operators.Swish = { "x | alpha=1", swish }
operators.SwiGLU = { "x gate | alpha=1", function(a, x, gate) return swish(a, x) * gate end }

operators.Shrink = {
  "x | bias=0 lambd=0.5",
  function(a, x)
    return narrowed(moth.where(x:gt(a.lambd), x - a.bias, moth.where(x:lt(-a.lambd), x + a.bias, 0)), x:dtype())
  end,
}

operators.IsInf = {
  "x | detect_negative=1 detect_positive=1",
  function(a, x) return x:isinf():logical_and(moth.where(x:gt(0), a.detect_positive, a.detect_negative)) end,
}

operators.BitShift = {
  "x count | direction:string",
  function(a, x, count)
    return moth[support.choose(a, "direction", { LEFT = "bitwise_left_shift", RIGHT = "bitwise_right_shift" })](
      x,
      count
    )
  end,
}

--- What an op gets for a value. A known float beside a float tensor is a Lua number, which needs no tensor.
local function operand(run, value, other)
  local is_number = known.is(value) and value:ndim() == 0 and value:is_floating_point()
  return is_number and moth.is_tensor(other) and other:is_floating_point() and value.items[1] or run:tensor(value)
end

local function truncated(x) return size_math.floor(size_math.max(x, 0)) - size_math.floor(size_math.max(-x, 0)) end

--- An operator that computes known values by `on_items` and tensors by `op`. Its result is a bool if `gives_bool`.
---@param op function
---@param on_items function
---@param gives_bool boolean?
---@return moth.onnx.Operator
local function binary(op, on_items, gives_bool)
  local function compute(run, _, a, b)
    return known.is(a) and known.map(on_items, gives_bool and "bool" or a.type, a, b)
      or op(operand(run, a, b), operand(run, b, a))
  end
  return { "@ a:any b:any", compute, folds = true }
end

local function unary(op, on_items)
  local function compute(run, _, x) return known.is(x) and known.map(on_items, x.type, x) or moth[op](run:tensor(x)) end
  return { "@ x:any", compute, folds = true }
end

local function by(name)
  return function(a, b) return (calculate(name, a, b)) end
end

local function swapped(name)
  return function(a, b) return (calculate(name, b, a)) end
end

--- Rounds a half to the even number, without a branch on a dynamic size.
local function rounded(x) return size_math.floor(x) + calculate("lt", 0.5, x % 1) + calculate("eq", x % 2, 1.5) end

operators.Abs = unary("abs", function(x) return size_math.max(x, -x) end)
operators.Ceil = unary("ceil", size_math.ceil)
operators.Floor = unary("floor", size_math.floor)
operators.Neg = unary("neg", by("neg"))
operators.Not = unary("logical_not", function(x) return 1 - x end)
operators.Round = unary("round", rounded)
operators.Sqrt = unary("sqrt", function(x) return x ^ 0.5 end)

operators.Add = binary(moth.add, by("add"))
operators.Sub = binary(moth.sub, by("sub"))
operators.Mul = binary(moth.mul, by("mul"))
operators.And = binary(moth.logical_and, by("min"))
operators.Or = binary(moth.logical_or, by("max"))
operators.Xor = binary(moth.logical_xor, function(a, b) return (a + b) % 2 end)
operators.Equal = binary(moth.eq, by("eq"), true)
operators.Less = binary(moth.lt, by("lt"), true)
operators.LessOrEqual = binary(moth.le, by("le"), true)
operators.Greater = binary(moth.gt, swapped("lt"), true)
operators.GreaterOrEqual = binary(moth.ge, swapped("le"), true)

--- One of two binary operators, by what `is_first(attributes, a)` says.
local function either(attributes, is_first, first, second)
  local function compute(run, given, a, b) return (is_first(given, a) and first or second)[2](run, given, a, b) end
  return { "@ a:any b:any |" .. attributes, compute, folds = true }
end

local function has_fractions(_, a) return (known.is(a) or moth.is_tensor(a)) and a:is_floating_point() end

local function divide_whole(a, b) return moth.div(a, b, { rounding_mode = "trunc" }) end

operators.Div = either(
  "",
  has_fractions,
  binary(moth.div, by("div")),
  binary(divide_whole, function(a, b) return truncated(a / b) end)
)

operators.Mod = either(
  "fmod=0",
  function(a) return a.fmod == 0 end,
  binary(moth.remainder, by("mod")),
  binary(moth.fmod, function(a, b) return a - truncated(a / b) * b end)
)

operators.Pow = {
  "@ x:any exponent:scalar",
  function(run, _, x, exponent)
    local is_number = not moth.is_tensor(exponent)
    local folded = is_number and known.is(x) and known.map(by("pow"), x.type, x, known.new({ exponent }, x.type, {}))
    if folded then return folded end
    x = run:tensor(x)
    if rawequal(exponent, 2) then return x:square() end
    local is_exact = x:is_floating_point() or not is_number and not exponent:is_floating_point()
    return narrowed((is_exact and x or x:to("float64")):pow(exponent), x:dtype())
  end,
  folds = true,
}

local function variadic(pair, finish)
  local function compute(run, attributes, total, ...)
    for _, next_one in ipairs({ ... }) do
      total = pair[2](run, attributes, total, next_one)
    end
    return finish and finish(run:tensor(total), 1 + select("#", ...)) or total
  end
  return { "@ first:any others:any...", compute, folds = not finish }
end

operators.Max = variadic(binary(moth.maximum, by("max")))
operators.Min = variadic(binary(moth.minimum, by("min")))
operators.Sum = variadic(operators.Add)
operators.Mean = variadic(operators.Add, moth.div)

operators.Clip = {
  "@ x:any min:scalar? max:scalar?",
  function(run, _, x, min, max)
    local function clipped(item)
      item = min and size_math.max(item, known.doubles(min)) or item
      return max and size_math.min(item, known.doubles(max)) or item
    end
    local folded = known.is(x) and not (moth.is_tensor(min) or moth.is_tensor(max)) and known.map(clipped, x.type, x)
    if folded then return folded end
    x = run:tensor(x)
    if type(min) == "number" and type(max) == "number" and min < max and x:is_floating_point() then
      return x:hardtanh(min, max)
    end
    return (min or max) and x:clamp(min, max) or x
  end,
  folds = true,
}

--- A condition that depends on a dynamic size chooses by arithmetic, which needs no guard.
local function choose(condition, a, b)
  if numbers.is_tracer(condition) then return condition * a + (1 - condition) * b end
  return condition ~= 0 and a or b
end

operators.Where = {
  "@ condition:any a:any b:any",
  function(run, _, condition, a, b)
    local may_fold = known.is(a)
      and known.is(condition)
      and not (a:is_floating_point() and known.has_tracer(condition.items))
    return may_fold and known.map(choose, a.type, condition, a, b)
      or moth.where(run:tensor(condition), operand(run, a, b), operand(run, b, a))
  end,
  folds = true,
}

local function same(x) return x end

local function is_true(x) return 1 - calculate("eq", x, 0) end

local function cast(run, x, dtype)
  if known.is(x) then
    local convert = dtype == "bool" and is_true or x:is_floating_point() and dtype:find("int") and truncated or same
    local folded = x.type == dtype and x or known.map(convert, dtype, x)
    if folded then return folded end
  end
  return (narrowed(run:tensor(x), run:dtype(dtype)))
end

operators.Cast = {
  "@ x:any | to saturate? round_mode:string?",
  function(run, a, x) return cast(run, x, tensors.dtype(a.to)) end,
  check = function(a) tensors.dtype(a.to) end,
  folds = true,
}

operators.CastLike = {
  "@ x:any like:any | saturate? round_mode:string?",
  function(run, _, x, like) return cast(run, x, (known.is(like) and like or run:tensor(like)):dtype()) end,
  folds = true,
}

return operators
