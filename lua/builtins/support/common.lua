--- Helpers for the composites and the derivatives of all op families.
local moth = require("moth")
local ops = require("moth.internal.ops")
local raise = require("moth.internal.errors").raise
local size_math = require("moth.builtins.support.size_math")

jit.off(true, true)

local common = {}

--- Above this threshold, softplus(x) equals x, even in float64.
common.SOFTPLUS_LINEAR = 40

---@param x moth.Tensor
---@return string
function common.shape_of(x) return x:ndim() == 0 and "0-d" or size_math.show(x:shape(), "x") end

---@param x moth.Tensor
function common.check_float(x)
  if not x:is_floating_point() then raise("needs a float dtype, got %s", x:dtype()) end
end

--- Converts a 16-bit float to float32, the precision of intermediate results.
---@param x moth.Tensor
---@return moth.Tensor
function common.widened(x) return x:element_size() == 2 and x:to("float32") or x end

---@param x moth.Tensor
---@param dtype string
---@return moth.Tensor
function common.narrowed(x, dtype) return x:dtype() == dtype and x or x:to(dtype) end

--- Checks a dimension, and makes it positive. A 0-d tensor counts as 1-d.
---@param dim integer|string
---@param ndim integer
---@return integer
function common.resolve(dim, ndim)
  local count = math.max(ndim, 1)
  if type(dim) == "string" then raise("a dimension is given by name, but the tensor has no names") end
  if dim == 0 then raise("dimensions start at 1, got 0") end
  if dim > count or dim < -count then raise("dimension %.0f is out of range for %d dimensions", dim, ndim) end
  return dim > 0 and dim --[[@as integer]] or dim + count + 1
end

--- Resolves a list of distinct dimensions into a set.
---@param dims (integer|string)[]
---@param ndim integer
---@return table<integer, true>
function common.resolve_all(dims, ndim)
  local chosen = {}
  for _, given in ipairs(dims) do
    local dim = common.resolve(given, ndim)
    if chosen[dim] then raise("dimension %d is given twice", dim) end
    chosen[dim] = true
  end
  return chosen
end

---@param a moth.Tensor
---@param b moth.Tensor
function common.check_same_dtype(a, b)
  if a:dtype() ~= b:dtype() then
    raise("got %s and %s, which must be the same; convert one with :to()", a:dtype(), b:dtype())
  end
end

--- The composite of a factory's `_like` form.
---@param factory string
---@return function
function common.like(factory)
  return function(x, dtype, device, generator)
    local options = { dtype = dtype or x:dtype(), device = device or x:device(), generator = generator }
    return moth[factory](x:shape(), options)
  end
end

--- The shape to which two tensors broadcast.
---@param a moth.Tensor
---@param b moth.Tensor
---@param left_out integer? how many of their last dimensions take no part
---@return integer[]
function common.broadcast(a, b, left_out)
  local shape, ndim = {}, math.max(a:ndim(), b:ndim())
  for dim = -ndim, -1 - (left_out or 0) do
    local m, n = -dim <= a:ndim() and a:size(dim) or 1, -dim <= b:ndim() and b:size(dim) or 1
    shape[#shape + 1] = size_math.broadcast(m, n)
      or raise("cannot broadcast %s with %s (%.0f ~= %.0f)", common.shape_of(a), common.shape_of(b), m, n)
  end
  return shape
end

--- Returns `fn(x, ...)`, but `at_zero` where x is 0. The gradient there is 0, even if the slope of `fn` is infinite.
---@param x moth.Tensor
---@param at_zero number
---@param fn function
---@return moth.Tensor
function common.except_zero(x, at_zero, fn, ...)
  local is_zero = x:eq(0)
  return fn(x:masked_fill(is_zero, 1), ...):masked_fill(is_zero, at_zero)
end

--- The product of `sizes[first]` to `sizes[last]`; by default, of all.
---@param sizes integer[]
---@param first integer?
---@param last integer?
---@return integer
function common.product(sizes, first, last)
  local total = 1
  for dim = first or 1, last or #sizes do
    total = total * sizes[dim]
  end
  return total
end

--- Checks all the arguments of an op in C's op table, by its shape rule, and describes its first result.
---@param name string
---@return integer[] shape
---@return string dtype
function common.infer(name, ...)
  local results = ops.by_id[ops.sets[name][1].id]:infer(...)
  local first = results[1] or results
  return first.shape, first.dtype
end

--- Lets the JIT compile these functions. A family is otherwise not compiled, as each caller would take a copy of a
--- composite into the trace cache, and gain little. A LuaJIT without `jit.opt` has no compiler.
function common.compile(...)
  for _, fn in ipairs(jit.opt and { ... } or {}) do
    jit.on(fn, true)
  end
end

-- For derivatives

function common.same(grad) return grad end

function common.zero(grad) return moth.zeros_like(grad) end

--- Zeros to scatter `grad` into.
function common.blank(grad, shape) return moth.zeros(shape, { dtype = grad:dtype(), device = grad:device() }) end

--- Makes a dimension positive. A name gets here if a transform has wrapped a wrapper that hides a named tensor.
function common.rule_dim(dim, ndim)
  if type(dim) == "string" then moth.raise("a derivative cannot tell the dimension %q; give its number", dim) end
  return dim > 0 and dim or dim + ndim + 1
end

--- The inverse of a permutation.
function common.inverse_of(order)
  local inverse = {}
  for i, dim in ipairs(order) do
    inverse[common.rule_dim(dim, #order)] = i
  end
  return inverse
end

common.compile(common.check_float, common.widened, common.narrowed, common.product)
common.compile(common.same, common.zero, common.blank, common.rule_dim, common.inverse_of)

return common
