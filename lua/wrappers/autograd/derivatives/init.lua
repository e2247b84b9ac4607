--- The derivatives of the built-in ops: for each tensor argument, `function(grad, out, ...)` of the op's arguments.
--- Autograd undoes broadcasting and promotion. An op that is composite and not here is differentiated by its parts,
--- and false says that the result does not depend on the values of the arguments.
local entries = require("moth.internal.entries")
local moth = require("moth")

local is_tensor, where, INF = moth.is_tensor, moth.where, math.huge

---@type table<string, table<string, function>|false>
local derivatives = {}

for _, family in ipairs({ "networks", "products", "sparse" }) do
  for name, rules in entries(require("moth.wrappers.autograd.derivatives." .. family)) do
    derivatives[name] = rules
  end
end

for _, name in ipairs({ "detach", "empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like" }) do
  derivatives[name] = false
end

derivatives.resize_as_ = false

local function same(grad) return grad end

local function zero(grad) return moth.zeros_like(grad) end

--- Zeros of the shape of `x`, to receive parts of `grad`.
local function blank(grad, x) return moth.zeros(x:shape(), { dtype = grad:dtype(), device = grad:device() }) end

--- An operand as a tensor of the result's dtype, for a rule whose arithmetic would wrap or round in its own.
local function promoted(value, grad)
  if not is_tensor(value) then return moth.full({}, value, { dtype = grad:dtype(), device = grad:device() }) end
  return value:dtype() == grad:dtype() and value or value:to(grad:dtype())
end

-- Unary

for name, rule in entries({
  abs = function(grad, _, x) return grad * x:sign() end,
  neg = function(grad) return -grad end,
  square = function(grad, _, x) return grad * 2 * x end,
  sqrt = function(grad, out) return grad / (2 * out) end,
  rsqrt = function(grad, out) return -0.5 * grad * out * out * out end,
  reciprocal = function(grad, out) return -grad * out * out end,
  exp = function(grad, out) return grad * out end,
  expm1 = function(grad, out) return grad * (out + 1) end,
  log = function(grad, _, x) return grad / x end,
  log1p = function(grad, _, x) return grad / (x + 1) end,
  log2 = function(grad, _, x) return grad / (x * math.log(2)) end,
  sin = function(grad, _, x) return grad * x:cos() end,
  cos = function(grad, _, x) return -grad * x:sin() end,
  tan = function(grad, out) return grad * (1 + out * out) end,
  asin = function(grad, _, x) return grad * (1 - x * x):rsqrt() end,
  acos = function(grad, _, x) return -grad * (1 - x * x):rsqrt() end,
  atan = function(grad, _, x) return grad / (1 + x * x) end,
  sinh = function(grad, _, x) return grad * x:cosh() end,
  cosh = function(grad, _, x) return grad * x:sinh() end,
  tanh = function(grad, out) return grad * (1 - out * out) end,
  erf = function(grad, _, x) return grad * (-x * x):exp() * (2 / math.sqrt(math.pi)) end,
  sigmoid = function(grad, out) return grad * out * (1 - out) end,
  leaky_relu = function(grad, _, x, slope) return where(x:gt(0), grad, grad * slope) end,
  elu = function(grad, _, x, alpha) return where(x:le(0), grad * alpha * x:clamp(nil, 0):exp(), grad) end,
  silu = function(grad, _, x)
    local gate = x:sigmoid()
    return grad * gate * (1 + x * (1 - gate))
  end,
  softplus = function(grad, _, x, beta, threshold)
    local z = x * beta
    return where(z:gt(threshold), grad, grad * z:sigmoid())
  end,
  nan_to_num = function(grad, _, x) return where(x:isfinite(), grad, 0) end,
  sign = zero,
  floor = zero,
  ceil = zero,
  round = zero,
  trunc = zero,
  clone = same,
  contiguous = same,
  to = same,
}) do
  derivatives[name] = { x = rule }
end

-- Binary and ternary

local function scaled(grad, alpha) return alpha == 1 and grad or grad * alpha end

derivatives.add = { a = same, b = function(grad, _, _, _, alpha) return scaled(grad, alpha) end }
derivatives.sub = { a = same, b = function(grad, _, _, _, alpha) return -scaled(grad, alpha) end }
derivatives.mul = {
  a = function(grad, _, _, b) return grad * b end,
  b = function(grad, _, a) return grad * a end,
}
derivatives.div = {
  a = function(grad, _, _, b) return grad / b end,
  b = function(grad, _, a, b) return -grad * (a / b) / b end,
}
derivatives.pow = {
  a = function(grad, _, a, b)
    if not is_tensor(b) then return b == 0 and zero(grad) or grad * b * (b == 2 and a or a ^ (b - 1)) end
    a, b = promoted(a, grad), promoted(b, grad)
    local flat = b:eq(0):logical_and(a:reciprocal():isfinite():logical_not())
    return where(flat, 0, grad * b * where(flat, 1, a) ^ (b - 1))
  end,
  b = function(grad, out, a, b)
    a = promoted(a, grad)
    local flat = a:eq(0):logical_and(b:ge(0))
    return where(flat, 0, grad * out * where(flat, 1, a):log())
  end,
}
derivatives.remainder = { a = same, b = function(grad, _, a, b) return -grad * moth.floor_divide(a, b) end }
derivatives.floor_divide = { a = zero, b = zero }

--- The gradient over the squared distance from the origin, and 0 at the origin.
local function over_radius(grad, a, b)
  local squared = promoted(a, grad):square() + promoted(b, grad):square()
  return where(squared:eq(0), 0, grad / squared)
end

derivatives.atan2 = {
  a = function(grad, _, a, b) return over_radius(grad, a, b) * b end,
  b = function(grad, _, a, b) return -over_radius(grad, a, b) * a end,
}

--- The gradient of the side that won, and half of it in a tie.
local function share(grad, a, b, lost) return where(moth.eq(a, b), grad / 2, grad):masked_fill(lost(a, b), 0) end

derivatives.maximum = {
  a = function(grad, _, a, b) return share(grad, a, b, moth.lt) end,
  b = function(grad, _, a, b) return share(grad, a, b, moth.gt) end,
}
derivatives.minimum = {
  a = function(grad, _, a, b) return share(grad, a, b, moth.gt) end,
  b = function(grad, _, a, b) return share(grad, a, b, moth.lt) end,
}
derivatives.where = {
  a = function(grad, _, condition) return where(condition, grad, 0) end,
  b = function(grad, _, condition) return where(condition, 0, grad) end,
}
derivatives.clamp = {
  x = function(grad, _, x, min, max) return where(x:ge(min or -INF):logical_and(x:le(max or INF)), grad, 0) end,
  min = function(grad, _, x, min, max) return where(x:lt(min):logical_and(min:le(max or INF)), grad, 0) end,
  max = function(grad, _, x, min, max) return where(x:gt(max):logical_or(max:lt(min or -INF)), grad, 0) end,
}
derivatives.lerp = {
  a = function(grad, _, _, _, weight) return grad * (1 - promoted(weight, grad)) end,
  b = function(grad, _, _, _, weight) return grad * weight end,
  weight = function(grad, _, a, b) return grad * (promoted(b, grad) - promoted(a, grad)) end,
}
derivatives.masked_fill = {
  x = function(grad, _, _, mask) return grad:masked_fill(mask, 0) end,
  value = function(grad, _, _, mask) return where(mask, grad, 0) end,
}

-- Reductions

--- A dimension from 1 up. A name gets here if a level has wrapped a wrapper that hides a named tensor.
local function resolved(dim, ndim)
  if type(dim) == "string" then moth.raise("a derivative cannot tell the dimension %q; give its number", dim) end
  return dim > 0 and dim or dim + ndim + 1
end

--- The set of dimensions that a reduction takes away.
local function reduced(x, dims)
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
  local shape, chosen = x:shape(), reduced(x, dims)
  for dim = 1, #shape do
    shape[dim] = chosen[dim] and 1 or shape[dim]
  end
  return result:reshape(shape)
end

--- Equal extremes share the gradient.
local function extreme(grad, out, x, dims)
  local winners = x:eq(kept(out, x, dims))
  return kept(grad, x, dims) / winners:sum(dims, true) * winners
end

local function chosen_extreme(grads, outs, x, dim)
  if not dim then
    return blank(grads[1], x):view({ -1 }):scatter(1, outs[2]:view({ 1 }), grads[1]:reshape({ 1 })):view(x:shape())
  end
  return blank(grads[1], x):scatter(dim, kept(outs[2], x, dim), kept(grads[1], x, dim))
end

--- For each element of a matrix, the product of the others in its row. It multiplies halves and never divides, so
--- all its own derivatives are right at a zero too.
local function others_in_row(x)
  local count = x:size(2)
  if count <= 1 then return moth.ones(x:shape(), { dtype = x:dtype(), device = x:device() }) end
  local half = math.ceil(count / 2)
  local left, right = x:narrow(2, 1, half), x:slice(2, half + 1):pad({ 0, count % 2 }, "constant", 1)
  local beyond = others_in_row(left * right)
  return moth.cat({ beyond * right, beyond * left }, 2):narrow(2, 1, count)
end

local function inverse_of(order)
  local inverse = {}
  for i, dim in ipairs(order) do
    inverse[resolved(dim, #order)] = i
  end
  return inverse
end

local function product_of_others(grad, out, x, dims)
  if x:numel() == 0 then return blank(grad, x) end
  local chosen, order = reduced(x, dims), {}
  for dim = 1, x:ndim() do
    table.insert(order, chosen[dim] and #order + 1 or 1, dim)
  end
  local moved = x:to((grad:dtype() == "float64" or x:dtype() == "float64") and "float64" or "float32"):permute(order)
  local others = others_in_row(moved:reshape({ out:numel(), -1 })):reshape(moved:shape())
  return kept(grad, x, dims) * others:permute(inverse_of(order))
end

derivatives.sum = { x = function(grad, _, x, dims) return kept(grad, x, dims):expand(x:shape()) end }
derivatives.mean = {
  x = function(grad, out, x, dims) return kept(grad / (x:numel() / out:numel()), x, dims):expand(x:shape()) end,
}
derivatives.prod = { x = product_of_others }
derivatives.amax, derivatives.amin = { x = extreme }, { x = extreme }
derivatives.max, derivatives.min = { x = chosen_extreme }, { x = chosen_extreme }

-- Along a dimension

local function ranked(grads, outs, x, dim) return blank(grads[1], x):scatter(dim, outs[2], grads[1]) end

derivatives.cumsum = { x = function(grad, _, _, dim) return grad:flip(dim):cumsum(dim):flip(dim) end }
derivatives.sort = { x = ranked }
derivatives.topk = { x = function(grads, outs, x, _, dim) return ranked(grads, outs, x, dim) end }

-- Views and copies

local function unflatten(grad, _, x) return grad:reshape(x:shape()) end

local function positions(x, dim) return moth.range(1, x:size(dim), { device = x:device() }) end

for _, name in ipairs({ "view", "reshape", "squeeze", "unsqueeze" }) do
  derivatives[name] = { x = unflatten }
end
derivatives.expand = { x = same }
derivatives.transpose = { x = function(grad, _, _, dim0, dim1) return grad:transpose(dim0, dim1) end }
derivatives.permute = { x = function(grad, _, _, dims) return grad:permute(inverse_of(dims)) end }
derivatives.select = {
  x = function(grad, _, x, dim, index)
    local position = moth.full({ 1 }, index, { dtype = "int64", device = x:device() })
    return blank(grad, x):index_add(dim, position, grad:unsqueeze(dim))
  end,
}
derivatives.slice = {
  x = function(grad, _, x, dim, first, last, step)
    return blank(grad, x):index_add(dim, positions(x, dim):slice(1, first, last, step), grad)
  end,
}
derivatives.diagonal = {
  x = function(grad, _, x, offset, dim1, dim2)
    local at = moth.range(1, x:numel(), { device = x:device() }):view(x:shape()):diagonal(offset, dim1, dim2)
    return blank(grad, x):flatten():index_add(1, at:flatten(), grad:flatten()):view(x:shape())
  end,
}
derivatives.copy_ = { x = zero, src = same }
derivatives.fill_ = { x = zero, value = same }
derivatives.cat = {
  tensors = function(grad, _, tensors, dim)
    local parts, first = {}, 1
    for i, t in ipairs(tensors) do
      local size = t:ndim() == grad:ndim() and t:size(dim) or 0
      parts[i], first = t:numel() > 0 and grad:narrow(dim, first, size) or blank(grad, t), first + size
    end
    return parts
  end,
}

-- Indexing. Where indices repeat in a write that does not add, only the last value counts.

--- The source of a scatter may be larger than its index, and then only its leading corner is used.
local function into_corner(gathered, src)
  if gathered:numel() == 0 then return blank(gathered, src) end
  if src:numel() == gathered:numel() then return gathered:reshape(src:shape()) end
  local corner, widths = gathered:ndim() > 0 and gathered or gathered:unsqueeze(1), {}
  for back = 1, src:ndim() do
    widths[2 * back - 1], widths[2 * back] = 0, src:size(-back) - corner:size(-back)
  end
  return corner:pad(widths)
end

--- Reads the gradient at the positions that were written, leaving 0 for a value that a later one overwrote.
local function of_last_writes(grad, read, write)
  local gathered, options = read(grad), { dtype = "int64", device = grad:device() }
  local order = moth.range(1, gathered:numel(), options):view(gathered:shape())
  return where(read(write(moth.zeros(grad:shape(), options), order)):eq(order), gathered, 0)
end

derivatives.index = { x = function(grad, _, x, indices) return blank(grad, x):index_put(indices, grad, true) end }
derivatives.index_put = {
  x = function(grad, _, _, indices, _, accumulate) return accumulate and grad or grad:index_put(indices, 0) end,
  values = function(grad, _, _, indices, _, accumulate)
    local function read(t) return t:index(indices) end
    return accumulate and read(grad) or of_last_writes(grad, read, function(t, v) return t:index_put(indices, v) end)
  end,
}
derivatives.index_select =
  { x = function(grad, _, x, dim, index) return blank(grad, x):index_add(dim, index, grad) end }
derivatives.index_add = { x = same, source = function(grad, _, _, dim, index) return grad:index_select(dim, index) end }
derivatives.gather = { x = function(grad, _, x, dim, index) return blank(grad, x):scatter_add(dim, index, grad) end }
derivatives.scatter_add = {
  x = same,
  src = function(grad, _, _, dim, index, src) return into_corner(grad:gather(dim, index), src) end,
}
derivatives.scatter = {
  x = function(grad, _, _, dim, index) return grad:scatter(dim, index, 0) end,
  src = function(grad, _, _, dim, index, src)
    local function read(t) return t:gather(dim, index) end
    return into_corner(of_last_writes(grad, read, function(t, v) return t:scatter(dim, index, v) end), src)
  end,
}

return derivatives
