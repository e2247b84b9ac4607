--- Complex tensors. Each holds a real one, whose last dimension has the real part and the imaginary part. Gradients
--- are those of that tensor, which is PyTorch's convention.
local install = require("moth.wrappers.named.install")
local moth = require("moth")

jit.off(true, true)

---@class moth.ComplexTensor: moth.Tensor
---@field inner moth.Tensor

---@class moth.Complex: moth.Wrapper
local Complex = moth.wrapper({ name = "complex" })
local blank = Complex.new --[[@as function]]

---@param pairs moth.Tensor
---@return moth.ComplexTensor
local function make(pairs)
  local shape = pairs:shape()
  shape[#shape] = nil
  local description = { shape = shape, dtype = pairs:dtype(), device = pairs:device() }
  return blank(Complex, description, { inner = pairs }) --[[@as moth.ComplexTensor]]
end

--- The parts of a tensor or a number. A real one has no second.
---@return any real
---@return any imaginary
local function parts(z)
  if not Complex:is(z) then return z end
  return z.inner:select(-1, 1), z.inner:select(-1, 2)
end

--- Joins two parts, which are broadcast and promoted.
local function joined(re, im)
  local is_alike = re:dtype() == im:dtype() and re:ndim() == im:ndim()
  for dim = 1, re:ndim() do
    is_alike = is_alike and re:size(dim) == im:size(dim)
  end
  if not is_alike then
    re, im = re + im:zeros_like(), im + re:zeros_like()
  end
  return make(moth.stack({ re, im }, -1))
end

--- The pairs of any operand. A number, or a real 0-d tensor, takes the dtype and the device of `like`.
local function pairs_of(value, like)
  if Complex:is(value) then return value.inner end
  if not moth.is_tensor(value) then
    return moth.tensor({ value, 0 }, { dtype = like:dtype(), device = like:device() })
  end
  value = value:ndim() == 0 and like and value:to(like:device(), like:dtype()) or value
  return moth.stack({ value, value:zeros_like() }, -1)
end

--- A real factor that broadcasts with pairs.
local function scalar(x) return moth.is_tensor(x) and x:ndim() > 0 and x:unsqueeze(-1) or x end

-- Arithmetic

local function first_complex(a, b) return Complex:is(a) and a or b end

--- Lifts a function that is linear in each of two real operands.
local function bilinear(multiply, x, y)
  local a, b = parts(x)
  local c, d = parts(y)
  if b and d then return joined(multiply(a, c) - multiply(b, d), multiply(a, d) + multiply(b, c)) end
  return joined(multiply(a, c), multiply(b or a, d or c))
end

local function multiplied(x, y)
  if Complex:is(x) and Complex:is(y) then return bilinear(moth.mul, x, y) end
  return make(Complex:is(x) and x.inner * scalar(y) or scalar(x) * y.inner)
end

local function abs(z) return moth.hypot(parts(z)) end

--- At 0, where the gradient would be NaN, this is the angle of 1.
local function angle(z)
  local re, im = parts(z)
  local is_zero = re:eq(0):logical_and(im:eq(0))
  return moth.atan2(im:masked_fill(is_zero, 0), re:masked_fill(is_zero, 1))
end

local function conj(z) return make(z.inner * moth.tensor({ 1, -1 }, { dtype = z:dtype(), device = z:device() })) end

local function polar(size, turn) return joined(size * turn:cos(), size * turn:sin()) end

local function divided(x, y)
  if not Complex:is(y) then return make(x.inner / scalar(y)) end
  local size = abs(y) -- whose square could overflow
  return divided(multiplied(x, conj(divided(y, size))), size)
end

local function exp(z)
  local re, im = parts(z)
  return polar(re:exp(), im)
end

local function log(z) return joined(abs(z):log(), angle(z)) end

local function power(z, exponent)
  if exponent == 2 then return multiplied(z, z) end
  if not Complex:is(exponent) then return polar(abs(z) ^ exponent, angle(z) * exponent) end
  return exp(multiplied(log(make(pairs_of(z, exponent))), exponent))
end

local function in_both(op)
  return function(a, b, ...) return op(pairs_of(a, b), pairs_of(b, a), ...) end
end

--- The ops that are functions of their first arguments.
local FUNCTIONS = {
  abs = abs,
  mul = multiplied,
  div = divided,
  exp = exp,
  log = log,
  pow = power,
  add = in_both(function(a, b) return make(a + b) end),
  sub = in_both(function(a, b) return make(a - b) end),
  eq = in_both(function(a, b) return a:eq(b):all(-1) end),
  ne = in_both(function(a, b) return a:ne(b):any(-1) end),
  equal = in_both(moth.equal),
  allclose = in_both(moth.allclose),
  square = function(z) return multiplied(z, z) end,
  sqrt = function(z) return power(z, 0.5) end,
  reciprocal = function(z) return divided(1, z) end,
  matmul = function(a, b) return bilinear(moth.matmul, a, b) end,
  isnan = function(z) return z.inner:isnan():any(-1) end,
  isfinite = function(z) return z.inner:isfinite():all(-1) end,
  totable = function(z) return z.inner:totable() end,
}

-- Ops that treat both parts alike

local function set_of(names)
  local set = {}
  for name in names:gmatch("%S+") do
    set[name] = true
  end
  return set
end

--- These take the pairs as they are.
local ON_PAIRS = set_of("neg clone contiguous detach to zeros_like empty_like zero_")

--- These, and the views, are linear in the arguments that are named here.
local LINEAR = set_of([[sum mean cumsum cat stack flip roll tile tril triu pad index index_select gather where
  masked_fill index_put index_add scatter scatter_add copy_ fill_ linalg_trace]])
local OPERANDS = set_of("x A a b tensors value values src source")

--- Runs a linear op on both parts at once, as a batch of two, so that a view of them is a view of the pairs.
---@param call moth.Call
---@param like moth.Tensor one of its complex tensors
---@return any
local function on_both_parts(call, like)
  local operands = {}
  for i, arg in ipairs(call.op.args) do
    local value = call[i]
    if OPERANDS[arg.name] and arg.holds_tensors then
      operands[i] = arg.list and moth.map(value, pairs_of) or pairs_of(value, like)
    elseif Complex:is(value) or OPERANDS[arg.name] and (value or 0) ~= 0 then
      call:error("'%s' cannot be %s here", arg.name, Complex:is(value) and "complex" or "other than 0")
    end
  end
  local result = moth.vmap(function(own)
    local each = moth.map(call, function(t) return t end)
    for i in ipairs(call.op.args) do
      each[i] = own[i] or each[i]
    end
    return (each:forward())
  end, -1, -1)(operands)
  return call.op.tags.inplace and call[1] or moth.map(result, make)
end

---@param call moth.Call
---@return any result nil to have a library's op decomposed
local function handle(call)
  local op, z, like = call.op, call[1], nil
  for _, t in ipairs(call:tensors()) do
    like = first_complex(like, t)
  end
  if not Complex:is(like) then return call:forward() end -- as inside `moth.with`
  if not op.is_builtin and op.tags.composite then return nil end
  if op.tags.inplace and not Complex:is(z) then call:error("cannot write complex numbers into a real tensor") end
  local name = op.tags.inplace and not ON_PAIRS[op.name] and not LINEAR[op.name] and op.name:sub(1, -2) or op.name
  if FUNCTIONS[name] and op.overload == "" then
    if name == op.name then return (FUNCTIONS[name](unpack(call, 1, call.n))) end
    local before = moth.map(call, function(t) return rawequal(t, z) and make(z.inner:clone()) or t end)
    z.inner:copy_(pairs_of(FUNCTIONS[name](unpack(before, 1, call.n))))
    return z
  elseif ON_PAIRS[name] then
    local pairs = Complex:unwrap(call):forward()
    if not pairs:is_floating_point() then call:error("the parts must stay floats; take :real() or :abs() first") end
    return rawequal(pairs, z.inner) and z or make(pairs)
  elseif LINEAR[name] or op.tags.view and name ~= "as_strided" then
    return (on_both_parts(call, like))
  end
  return call:error("it is not defined for complex tensors; apply it to :real(), :imag() or :abs()")
end

-- Methods

local methods = { angle = angle, conj = conj }

function methods:real() return self.inner:select(-1, 1) end

function methods:imag() return self.inner:select(-1, 2) end

function methods:view_as_real() return self.inner end

function methods:is_contiguous() return self.inner:is_contiguous() end

function methods:shape() return { unpack(self.inner:shape(), 1, self:ndim()) } end

function methods:size(dim) return methods.real(self):size(dim) end

function methods:numel() return self.inner:numel() / 2 end

function methods:strides() return methods.real(self):strides() end

function methods.with_inner(_, pairs) return Complex:wrap(pairs) end

function methods:__tostring()
  local function shown(part) return (tostring(part):gsub("\n", "\n" .. (" "):rep(#"complex(real="))) end
  return ("complex(real=%s,\n        imag=%s)"):format(shown(methods.real(self)), shown(methods.imag(self)))
end

install(
  Complex,
  handle,
  methods,
  "real imag angle conj view_as_real is_contiguous numel shape strides",
  function(t, method)
    if not (Complex:is(t) and t.inner) then moth.raise("%s: call it on a complex tensor, with a colon", method) end
  end
)

-- Constructors

local function check_real(caller, x)
  if moth.is_tensor(x) and x:is_floating_point() and not Complex:is(x) then return end
  moth.raise("%s: call it with a colon, on real tensors of a float dtype", caller)
end

--- Views the last dimension of a tensor as real and imaginary parts, like `torch.view_as_complex`.
---@param pairs moth.Tensor
---@return moth.ComplexTensor
function Complex.wrap(_, pairs)
  check_real("wrap", pairs)
  if pairs:ndim() == 0 or pairs:size(-1) ~= 2 then moth.raise("wrap: a complex tensor needs a last dimension of 2") end
  return make(pairs)
end

function Complex.new() moth.raise("new: a complex tensor needs its parts; make it by from, polar or wrap") end

--- Like `torch.complex`.
---@param real moth.Tensor
---@param imag moth.Tensor? zeros by default
---@return moth.ComplexTensor
function Complex.from(_, real, imag)
  check_real("from", real)
  check_real("from", imag or real)
  return joined(real, imag or real:zeros_like())
end

--- Like `torch.polar`.
---@param size moth.Tensor
---@param turn moth.Tensor in radians
---@return moth.ComplexTensor
function Complex.polar(_, size, turn)
  check_real("polar", size)
  check_real("polar", turn)
  return polar(size, turn)
end

return Complex
