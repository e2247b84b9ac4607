--- What the built-in derivatives share.
local moth = require("moth")

local is_tensor = moth.is_tensor

local function same(grad) return grad end

local function zero(grad) return moth.zeros_like(grad) end

--- Zeros of the shape of `x`, to receive parts of `grad`.
local function blank(grad, x) return moth.zeros(x:shape(), { dtype = grad:dtype(), device = grad:device() }) end

--- An operand as a tensor of the result's dtype, for a rule whose arithmetic would wrap or round in its own.
local function promoted(value, grad)
  if not is_tensor(value) then return moth.full({}, value, { dtype = grad:dtype(), device = grad:device() }) end
  return value:dtype() == grad:dtype() and value or value:to(grad:dtype())
end

--- A dimension from 1 up. A name gets here if a level has wrapped a wrapper that hides a named tensor.
local function resolved(dim, ndim)
  if type(dim) == "string" then moth.raise("a derivative cannot tell the dimension %q; give its number", dim) end
  return dim > 0 and dim or dim + ndim + 1
end

--- The set of dimensions that a reduction takes away.
local function reduced_dims(x, dims)
  local chosen, listed = {}, type(dims) == "table" and dims or { dims }
  for _, dim in ipairs(listed) do
    chosen[resolved(dim, x:ndim())] = true
  end
  for dim = 1, listed[1] and 0 or x:ndim() do
    chosen[dim] = true
  end
  return chosen
end

--- A reduction's result with its dimensions kept, so that it broadcasts against the input.
local function kept(result, x, dims)
  local shape, chosen = x:shape(), reduced_dims(x, dims)
  for dim = 1, #shape do
    shape[dim] = chosen[dim] and 1 or shape[dim]
  end
  return result:reshape(shape)
end

local function inverse_of(order)
  local inverse = {}
  for i, dim in ipairs(order) do
    inverse[resolved(dim, #order)] = i
  end
  return inverse
end

--- The rule of an op whose results are some elements of `x` along `dim`, and their indices.
local function ranked(grads, outs, x, dim) return blank(grads[1], x):scatter(dim, outs[2], grads[1]) end

return {
  same = same,
  zero = zero,
  blank = blank,
  promoted = promoted,
  reduced_dims = reduced_dims,
  kept = kept,
  inverse_of = inverse_of,
  ranked = ranked,
}
