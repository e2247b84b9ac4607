--- The built-in products that are made of other ops.
local common = require("moth.builtins.common")
local errors = require("moth.internal.errors")
local library = require("moth.internal.library")
local moth = require("moth")

jit.off(true, true) -- each caller would take a copy of a composite into the trace cache, and gain little

local raise, shape_of, check_same_dtype = errors.raise, common.shape_of, common.check_same_dtype
local widened, narrowed = common.widened, common.narrowed

local function linear(x, weight, bias)
  local product = x:matmul(weight:t())
  if bias then check_same_dtype(x, bias) end
  return bias and product + bias:expand(product:shape()) or product
end

local function dot(a, b)
  if a:ndim() ~= 1 or b:ndim() ~= 1 then raise("needs two vectors, got %s and %s", shape_of(a), shape_of(b)) end
  return a:matmul(b)
end

local function outer(a, b)
  if a:ndim() ~= 1 or b:ndim() ~= 1 then raise("needs two vectors, got %s and %s", shape_of(a), shape_of(b)) end
  return a:unsqueeze(2) * b
end

local function cross(a, b, dim)
  check_same_dtype(a, b)
  for each = dim and 0 or a:ndim(), 1, -1 do
    dim = a:size(each) == 3 and each or dim
  end
  dim = dim and common.resolve(dim, a:ndim())
  if a:ndim() ~= b:ndim() or a:shape()[dim] ~= 3 or b:size(dim) ~= 3 then
    raise("needs as many dimensions on each side, and a size of 3 in `dim`, got %s and %s", shape_of(a), shape_of(b))
  end
  local u, v = widened(a):unbind(dim), widened(b):unbind(dim)
  local parts = { u[2] * v[3] - u[3] * v[2], u[3] * v[1] - u[1] * v[3], u[1] * v[2] - u[2] * v[1] }
  return narrowed(moth.stack(parts, dim), a:dtype())
end

local function einsum(equation, operands) return require("moth.builtins.einsum")(equation, operands) end

local function einsum_spread(equation, ...)
  local operands = { ... }
  for i = 1, table.maxn(operands) do
    operands[i] = operands[i] or false
  end
  return moth.einsum(equation, operands)
end

library.define_builtins({
  { "linear", linear },
  { "dot(Tensor a, Tensor b) -> Tensor", dot },
  { "outer(Tensor a, Tensor b) -> Tensor", outer },
  { "cross(Tensor a, Tensor b, dim? dim=None) -> Tensor", cross },
  { "einsum(str equation, Tensor[] operands) -> Tensor", einsum },
  {
    "einsum.spread(str equation, Tensor a, Tensor? b=None, Tensor? c=None, Tensor? d=None, Tensor? e=None) -> Tensor",
    einsum_spread,
  },
})
