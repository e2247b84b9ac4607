--- The matrix products. Under vmap, an unbatched operand multiplies all the examples in one product.
local common = require("moth.builtins.support.common")
local kits = require("moth.builtins.support.kits")
local moth = require("moth")
local product_for = require("moth.builtins.support.product_for")
local raise = require("moth.internal.errors").raise
local size_math = require("moth.builtins.support.size_math")

jit.off(true, true)

local batch, names, naming, packed = kits.batch, kits.names, kits.naming, kits.packed
local padding, elements = kits.padding, kits.elements
local narrowed, shape_of, widened = common.narrowed, common.shape_of, common.widened

local builtins = {} ---@type table<string, moth.Builtin>

--- Flattens all dimensions but the last.
local function rows(x)
  if x:ndim() == 2 then return x end
  local shape = x:shape()
  return x:reshape({ common.product(shape, 1, #shape - 1), shape[#shape] })
end

--- Restores in a product's gradient the dimensions that 1-d operands removed.
local function as_matrix(grad, a_ndim, b_ndim)
  grad = b_ndim == 1 and grad:unsqueeze(-1) or grad
  return a_ndim == 1 and grad:unsqueeze(-2) or grad
end

--- The gradient of a sparse matrix: the sum of the outer products of two stacks' rows.
local function over_rows(left, right)
  return require("moth.wrappers.autograd.deferred_product")(rows(left):t(), rows(right):t())
end

--- Up to this length, a batch of dot products is faster as a multiplication and a sum than as a batched matmul.
local SHORT = 64

local function product_names(call, a, of)
  local b = of(call[2])
  local result = naming.unify(call, naming.leading(a, 2), naming.leading(b, 2))
  if #a > 1 then result[#result + 1] = a[#a - 1] end
  if #b > 1 then result[#result + 1] = b[#b] end
  return result
end

---@param call moth.Call
---@param a moth.NestedTensor
---@param b moth.NestedTensor
---@return moth.Tensor
local function of_two_nested(call, a, b)
  local ndim = a:ndim()
  local sums_ragged, batched =
    a._ragged == ndim and b._ragged == ndim - 1, a._ragged == b._ragged and a._ragged < ndim - 1
  if b:ndim() ~= ndim or not (sums_ragged or batched) then
    local hint = "a result has at most one ragged dimension, so for scores use scaled_dot_product_attention"
    call:error("cannot multiply %s by %s; %s", packed.show_shape(a), packed.show_shape(b), hint)
  end
  packed.check_lengths(call, a, b)
  if batched then return packed.make(a.inner:matmul(b.inner), a._rows, a._ragged) end
  return padding.in_groups(call, a, function(group) return padding.with_zeros(group):forward() end)
end

--- Only the stored elements of a sparse side are multiplied.
local function product_flops(out, a, b)
  local flops = 2 * out:numel() * a:size(-1)
  for _, side in ipairs({ a, b }) do
    if side:layout() ~= "strided" and flops > 0 then flops = flops * side:values():numel() / side:numel() end
  end
  return flops
end

builtins.matmul = {
  vjp = {
    a = function(grad, _, a, b)
      grad, b = as_matrix(grad, a:ndim(), b:ndim()), b:ndim() == 1 and b:unsqueeze(1) or b:transpose(-1, -2)
      if a:layout() ~= "strided" then return over_rows(grad:transpose(-1, -2), b) end
      return a:ndim() == 2 and grad:ndim() == 2 and grad:matmul(b) or product_for(a:shape(), grad, b)
    end,
    b = function(grad, _, a, b)
      grad = as_matrix(grad, a:ndim(), b:ndim())
      if b:layout() ~= "strided" then return over_rows(a, grad) end
      local result = b:ndim() <= 2 and rows(a):transpose(1, 2):matmul(rows(grad))
        or product_for(b:shape(), a:ndim() == 1 and a:unsqueeze(2) or a:transpose(-1, -2), grad)
      return b:ndim() == 1 and result:squeeze(-1) or result
    end,
  },
  named = product_names,
  flops = product_flops,
}

function builtins.matmul.vmap(level, call)
  local a, b = call[1], call[2]
  local is_alike = a:dtype() == b:dtype()
  local out = is_alike and call:infer() or batch.infer(level, call)
  local a_ndim, b_ndim = a:ndim(), b:ndim()
  if not level:is(b) and b_ndim <= 2 then return a.inner:matmul(b) end
  if not level:is(a) and a_ndim <= 2 and b_ndim == 1 and a:layout() == "strided" then return b.inner:linear(a) end
  if
    a_ndim + b_ndim == 2
    and size_math.example(a:numel()) <= SHORT
    and is_alike
    and a:is_floating_point()
    and a:element_size() > 2
  then
    return (a.inner * b.inner):sum(2)
  end
  local ndim = math.max(a_ndim, b_ndim, 2)
  a = batch.aligned(level, a, ndim)
  b = level:is(b) and batch.widened(b_ndim == 1 and b.inner:unsqueeze(3) or b.inner, ndim) or b
  local product = a:matmul(b)
  return math.min(a_ndim, b_ndim) > 1 and product or batch.shaped(level, product, out)
end

function builtins.matmul.nested(call, x)
  local side, ndim = x == call[1] and 1 or 2, x:ndim()
  local other = call[3 - side]
  if ndim < 3 then
    packed.refuse(call, "each row must be a matrix, or a batch of them, got %s", packed.show_shape(x))
  end
  if packed.is(other) then return of_two_nested(call, x, other) end
  if x._ragged == ndim + 1 - side then
    local a, b = packed.show_shape(call[1]), packed.show_shape(call[2])
    call:error("cannot multiply %s by %s, of which only one is ragged", a, b)
  end
  if other:ndim() <= 2 then
    local values = packed.unwrap(call):forward()
    return packed.make(values, x._rows, math.min(x._ragged, values:ndim() + 1))
  end
  packed.check_batch(call, x, other)
  local function padded(part) return padding.unpad(padding.with_zeros(part):forward(), part[side]._rows, x._ragged) end
  return padding.in_groups(call, x, padded)
end

builtins.linear = {
  vjp = {
    x = function(grad, _, _, w) return w:ndim() == 1 and grad:unsqueeze(-1) * w or grad:matmul(w) end,
    weight = function(grad, _, x, weight)
      if weight:layout() ~= "strided" then return over_rows(grad, x) end
      return rows(weight:ndim() == 1 and grad:unsqueeze(-1) or grad):transpose(1, 2):matmul(rows(x))
    end,
    bias = common.same,
  },
  named = function(call, x, of)
    local product = names.spliced(x, #x, #x, naming.leading(of(call[2]), 1))
    return call[3] and naming.unify(call, product, of(call[3])) or product
  end,
  nested = function(call, x)
    if call[3] and call[3]:ndim() > 1 then
      packed.refuse(call, "the bias must be a vector, got %s", packed.show_shape(call[3]))
    end
    return elements.on_last(call, x, 1)
  end,
  flops = product_flops,
}

function builtins.linear.composite(x, weight, bias)
  local product = x:matmul(weight:t())
  if bias then common.check_same_dtype(x, bias) end
  return bias and product + bias:expand(product:shape()) or product
end

function builtins.linear.vmap(level, call)
  local x, weight, bias = call[1], call[2], call[3]
  batch.infer(level, call)
  if not (level:is(weight) or level:is(bias)) then return x.inner:linear(weight, bias) end
  local product = x:matmul(weight:t())
  if not bias then return product.inner end
  if bias:dtype() ~= product:dtype() then
    if product:dtype() == x:dtype() and x:dtype() == weight:dtype() then call:infer() end -- no mode has converted them
    bias = bias:to(product:dtype())
  end
  return (product + bias).inner
end

builtins.dot = {
  schema = "(Tensor a, Tensor b) -> Tensor",
  tags = "autocast_widest",
  named = product_names,
  flops = "decompose",
  lacks = "nested",
}

function builtins.dot.composite(a, b)
  if a:ndim() ~= 1 or b:ndim() ~= 1 then raise("needs two vectors, got %s and %s", shape_of(a), shape_of(b)) end
  return a:matmul(b)
end

builtins.outer = {
  schema = "(Tensor a, Tensor b) -> Tensor",
  named = function(call, a, of) return { a[1] or false, of(call[2])[1] or false } end,
  lacks = "nested flops autocast",
}

function builtins.outer.composite(a, b)
  if a:ndim() ~= 1 or b:ndim() ~= 1 then raise("needs two vectors, got %s and %s", shape_of(a), shape_of(b)) end
  return a:unsqueeze(2) * b
end

builtins.cross = {
  schema = "(Tensor a, Tensor b, dim? dim=None) -> Tensor",
  tags = "autocast_widest",
  named = kits.unified_names,
  lacks = "nested flops",
}

function builtins.cross.composite(a, b, dim)
  common.check_same_dtype(a, b)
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

builtins.einsum = {
  schema = "(str equation, Tensor[] operands) -> Tensor",
  tags = "autocast_low",
  composite = function(equation, operands) return require("moth.builtins.support.einsum")(equation, operands) end,
  flops = "decompose",
  lacks = "named nested",
}

local function einsum_spread(equation, ...)
  local operands = { ... }
  for i = 1, table.maxn(operands) do
    operands[i] = operands[i] or false
  end
  return moth.einsum(equation, operands)
end

builtins["einsum.spread"] = {
  schema = "(str equation, Tensor a, Tensor? b=None, Tensor? c=None, Tensor? d=None, Tensor? e=None) -> Tensor",
  composite = einsum_spread,
}

common.compile(rows, as_matrix, builtins.matmul.vmap, builtins.linear.vmap)

return builtins
