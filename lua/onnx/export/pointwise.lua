--- The translations of pointwise ops, which follow backends/common/scalar_ops.h. Each gets its operands as values of
--- the dtype in which the op computes, and then its parameters.
local moth = require("moth")
local onnx = require("moth.onnx.export.nodes")

jit.off(true, true)

local Abs, And, Equal, Exp, Greater, IsInf = onnx.Abs, onnx.And, onnx.Equal, onnx.Exp, onnx.Greater, onnx.IsInf
local IsNaN, Less, Log, Not = onnx.IsNaN, onnx.Less, onnx.Log, onnx.Not
local Or, Sqrt, Tanh, Where = onnx.Or, onnx.Sqrt, onnx.Tanh, onnx.Where
local cast = onnx.cast

local INF = math.huge

-- The Max and Min of ONNX Runtime misorder some int64 past 2^31.
local function Max(a, b) return a.dtype == "int64" and Where(Less(a, b), b, a) or onnx.Max(a, b) end
local function Min(a, b) return a.dtype == "int64" and Where(Less(a, b), a, b) or onnx.Min(a, b) end

---@type table<string, function>
local formulas = {}

local SAME = "Abs Acos Acosh Asin Asinh Atan Atanh Cosh Div Exp Log Mul Neg Reciprocal Sin Sinh Sqrt Tan Tanh"
for op_type in SAME:gmatch("%S+") do
  formulas[op_type:lower()] = onnx[op_type]
end
for op_type in ("Ceil Floor Round"):gmatch("%S+") do
  formulas[op_type:lower()] = function(x) return x:is_float() and onnx[op_type](x) or x end
end
for op_type in ("And Or Xor"):gmatch("%S+") do
  formulas["logical_" .. op_type:lower()], formulas["bitwise_" .. op_type:lower()] =
    onnx[op_type], onnx["Bitwise" .. op_type]
end
formulas.eq, formulas.lt, formulas.le, formulas.gt, formulas.ge =
  Equal, Less, onnx.LessOrEqual, Greater, onnx.GreaterOrEqual
formulas.maximum, formulas.minimum, formulas.logical_not, formulas.where = Max, Min, Not, Where

--- A parameter, which may be a number input, in the dtype of `x`.
local function beside(x, number) return cast(number, x.dtype) end

local function constant_of(x) return x.node.op_type == "Constant" and tonumber(x.node.data) or nil end

local function scaled(x, factor) return factor == 1 and x or x * beside(x, factor) end

local function log1p(x)
  local sum = x + 1
  return Where(Or(Equal(sum, 1), IsInf(x)), Where(Less(x, -1), Log(sum), x), Log(sum) * (x / (sum - 1)))
end

local function expm1(x)
  local half = Tanh(x * 0.5)
  return Where(Less(Abs(x), 0.5), Where(Less(Abs(x), 1e-8), x, half * 2 / (1 - half)), Exp(x) - 1)
end

local function is_negative(x) return Or(Less(x, 0), Less(1 / x, 0)) end

--- The quotient of integers, rounded toward 0. A divisor of 0 is an error, and neither it nor -1 reaches the
--- processor, which would trap.
local function quotient(a, b)
  if (constant_of(b) or 0) > 0 then return a / b end
  local zeros = beside(b, onnx.check(Not(Equal(b, 0)), "integer division by zero"))
  return Where(Equal(b, -1), -a, a / Where(Equal(b, -1), 1, b + zeros))
end

function formulas.fmod(a, b) return a:is_float() and onnx.Mod(a, b, { fmod = 1 }) or a - quotient(a, b) * b end

--- The remainder of a division toward 0, and whether a division that rounds down differs from that.
local function rest_of(a, b)
  local rest = formulas.fmod(a, b)
  return rest, And(Not(Equal(rest, 0)), onnx.Xor(Less(rest, 0), Less(b, 0)))
end

function formulas.remainder(a, b)
  local rest, differs = rest_of(a, b)
  return Where(differs, rest + b, rest)
end

function formulas.floor_divide(a, b)
  local rest, differs = rest_of(a, b)
  if not a:is_float() then return quotient(a, b) - beside(a, differs) end
  return Where(Equal(b, 0), a / b, onnx.Round((a - rest) / b) - beside(a, differs))
end

--- ONNX Runtime raises integers to a power in floats, which rounds, so they are multiplied instead.
function formulas.pow(a, b)
  local power, exponent = a * 0 + 1, constant_of(b)
  if exponent == 0.5 or exponent == -0.5 then return exponent > 0 and Sqrt(a) or formulas.rsqrt(a) end
  if a:is_float() then return onnx.Pow(a, b) end
  if not exponent then return onnx.refuse("the exponent of an integer must be a fixed number", a.dtype) end
  while exponent > 0 do
    power, a, exponent = exponent % 2 == 1 and power * a or power, a * a, math.floor(exponent / 2)
  end
  return power
end

--- 2 to the power of `bits`, as an int64 that wraps, and 0 for a number of bits that it does not have.
local function shifted_one(bits)
  local powers = { [64] = -2 ^ 63, [65] = 0 }
  for bit = 0, 62 do
    powers[bit + 1] = 2 ^ bit
  end
  return onnx.Gather(powers, Where(Less(bits, 0), 64, Min(bits, 64)))
end

function formulas.bitwise_left_shift(a, b) return cast(a, "int64") * shifted_one(b) end

function formulas.bitwise_right_shift(a, b)
  local power, wide = shifted_one(b), cast(a, "int64")
  return Where(Greater(power, 0), formulas.floor_divide(wide, Max(power, 1)), -beside(wide, Less(a, 0)))
end

-- ONNX Runtime has no Cos of float64, and fuses a Sigmoid into a kernel that it lacks for that.
function formulas.cos(x) return x.dtype == "float64" and 1 - formulas.square(onnx.Sin(x * 0.5)) * 2 or onnx.Cos(x) end
function formulas.sigmoid(x) return x.dtype == "float64" and 1 / (Exp(-x) + 1) or onnx.Sigmoid(x) end

function formulas.gelu(x, approximate)
  if approximate == "tanh" then return x * 0.5 * (Tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1) end
  return x * (onnx.Erf(x / math.sqrt(2)) + 1) * 0.5
end

function formulas.atan2(a, b)
  local is_diagonal = And(Equal(Abs(a), Abs(b)), Not(Equal(a, 0)))
  local angle = onnx.Atan(Where(is_diagonal, 1, Where(And(Equal(a, 0), Equal(b, 0)), 0, Abs(a / b))))
  return formulas.copysign(Where(is_negative(b), math.pi - angle, angle), a)
end

function formulas.hypot(a, b)
  local larger, smaller = Max(Abs(a), Abs(b)), Min(Abs(a), Abs(b))
  local ratio = smaller / Where(Equal(larger, 0), 1, larger)
  return Where(Or(IsInf(a), IsInf(b)), INF, larger * Sqrt(ratio * ratio + 1))
end

local LARGEST = { float16 = 65504, bfloat16 = (2 - 2 ^ -7) * 2 ^ 127 }
LARGEST.float32, LARGEST.float64 = (2 - 2 ^ -23) * 2 ^ 127, (2 - 2 ^ -52) * 2 ^ 1023

function formulas.nan_to_num(x, nan, posinf, neginf, dtype)
  if not x:is_float() then return x end
  posinf, neginf = beside(x, posinf or LARGEST[dtype]), beside(x, neginf or -LARGEST[dtype])
  return Where(IsNaN(x), beside(x, nan), Where(Equal(x, INF), posinf, Where(Equal(x, -INF), neginf, x)))
end

function formulas.softplus(x, beta, threshold)
  return Where(Greater(scaled(x, beta), beside(x, threshold)), x, log1p(Exp(scaled(x, beta))) / beside(x, beta))
end

function formulas.leaky_relu(x, slope)
  if x.dtype == "float32" and onnx.is_fixed(slope) then return onnx.LeakyRelu(x, { alpha = slope }) end
  return Where(Greater(x, 0), x, scaled(x, slope))
end

function formulas.elu(x, alpha)
  if x.dtype == "float32" and onnx.is_fixed(alpha) then return onnx.Elu(x, { alpha = alpha }) end
  return Where(Greater(x, 0), x, scaled(expm1(x), alpha))
end

function formulas.hardtanh(x, low, high)
  if x:is_float() and onnx.is_fixed({ low, high }) and low <= high then return onnx.Clip(x, low, high) end
  return Where(Less(x, beside(x, low)), beside(x, low), Min(x, beside(x, high)))
end

function formulas.clamp(x, low, high)
  x = low and Max(x, low) or x
  return high and Min(x, high) or x
end

function formulas.add(a, b, alpha) return a + scaled(b, alpha) end
function formulas.sub(a, b, alpha) return a - scaled(b, alpha) end
function formulas.ne(a, b) return Not(Equal(a, b)) end
function formulas.square(x) return x * x end
function formulas.rsqrt(x) return onnx.Reciprocal(Sqrt(x)) end
function formulas.log2(x) return Log(x) / math.log(2) end
function formulas.log10(x) return Log(x) / math.log(10) end
function formulas.erf(x) return Where(IsNaN(x), x, onnx.Erf(x)) end
function formulas.erfc(x) return 1 - formulas.erf(x) end
function formulas.silu(x) return x * formulas.sigmoid(x) end
function formulas.relu(x) return x:is_float() and onnx.Relu(x) or Max(x, 0) end
function formulas.sign(x) return beside(x, Greater(x, 0)) - beside(x, Less(x, 0)) end
function formulas.trunc(x) return x:is_float() and Where(Less(x, 0), onnx.Ceil(x), onnx.Floor(x)) or x end
function formulas.isnan(x) return x:is_float() and IsNaN(x) or Less(x, x) end
function formulas.isinf(x) return x:is_float() and IsInf(x) or Less(x, x) end
function formulas.isfinite(x) return x:is_float() and Less(Abs(x), INF) or Equal(x, x) end
function formulas.copysign(a, b) return Abs(a) * Where(is_negative(b), beside(a, -1), 1) end
function formulas.logaddexp(a, b) return Max(a, b) + log1p(Exp(Where(Equal(a, b), 0, -Abs(a - b)))) end
function formulas.xlogy(a, b) return a * Log(Where(And(Equal(a, 0), Not(IsNaN(b))), 1, b)) end
function formulas.lerp(a, b, c) return Where(Less(c, 0.5), a + c * (b - a), b - (1 - c) * (b - a)) end
function formulas.masked_fill(x, mask, value) return Where(mask, value, x) end
formulas.log1p, formulas.expm1 = log1p, expm1

--- The dtype in which two operands are compared. An integer tensor and a number meet in one that holds both.
---@return string
local function compared_in(a, b)
  local function is_tensor(item) return onnx.is_value(item) and item.shape end
  local function example(t) return moth.empty({ t.ndim > 0 and 1 or nil }, { dtype = t.dtype, device = "meta" }) end
  if is_tensor(a) and is_tensor(b) then return moth.maximum(example(a), example(b)):dtype() end
  local t, number = is_tensor(a) and a or b, is_tensor(a) and b or a
  if not is_tensor(t) then return "float64" end
  if t:is_float() then return t.dtype end
  local is_real = type(number) == "number" and (number % 1 ~= 0 or math.abs(number) >= 2 ^ 63)
  return (is_real or onnx.is_value(number) and number:is_float()) and "float64" or "int64"
end

local pointwise = { formulas = formulas, LARGEST = LARGEST }

--- The rule for a pointwise op, as ops.lua has them; nil if there is none.
---@param op moth.Op
---@return function?
function pointwise.rule_for(op)
  local formula = formulas[op.full_name]
  return formula
    and function(out, ...)
      local args, dtype = { ... }, out.dtype
      if op.tags.discrete and not op.name:find("^bitwise") then
        dtype = op.args[2] and compared_in(...) or args[1].dtype
      end
      for i, arg in ipairs(op.args) do
        if op.name:find("^logical") or arg.name == "condition" or arg.name == "mask" then
          args[i] = cast(args[i], "bool")
        elseif arg.holds_tensors and args[i] ~= nil then
          args[i] = onnx.widened(args[i], dtype)
        end
      end
      args[#op.args + 1] = dtype
      return formula(unpack(args, 1, #op.args + (op.name == "nan_to_num" and 1 or 0)))
    end
end

return pointwise
