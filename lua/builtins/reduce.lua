--- The reductions, and the ops that compare whole tensors.
local common = require("moth.builtins.support.common")
local fusion = require("moth.builtins.support.fusion")
local kits = require("moth.builtins.support.kits")
local moth = require("moth")
local ops = require("moth.internal.ops")
local raise = require("moth.internal.errors").raise
local size_math = require("moth.builtins.support.size_math")

jit.off(true, true)

local packed, dimensions = kits.packed, kits.dimensions
local check_float, narrowed, widened = common.check_float, common.narrowed, common.widened
local blank, except_zero = common.blank, common.except_zero
local INF = math.huge

local builtins = {} ---@type table<string, moth.Builtin>

local OVER_DIMS = "(Tensor x, dim[]? dim=None, bool keepdim=False) -> Tensor"

--- The set of dimensions that a reduction takes away, of `ndim`.
local function reduced_dims(ndim, dims)
  local chosen, listed = {}, type(dims) == "table" and dims or { dims }
  for _, dim in ipairs(listed) do
    chosen[common.rule_dim(dim, ndim)] = true
  end
  for dim = 1, listed[1] and 0 or ndim do
    chosen[dim] = true
  end
  return chosen
end

--- A reduction's result with its dimensions kept, so that it broadcasts against the input. It changes `shape`, the
--- input's.
local function kept(result, shape, dims)
  if result:ndim() == 0 or result:ndim() == #shape then return result end
  local chosen = reduced_dims(#shape, dims)
  for dim = 1, #shape do
    shape[dim] = chosen[dim] and 1 or shape[dim]
  end
  return result:reshape(shape)
end

-- Sums and products

builtins.sum =
  { vjp = { x = function(grad, _, x, dims) return kept(grad, x:shape(), dims):expand(x:shape()) end }, neutral = 0 }

--- For each element of a matrix, the product of the others in its row. Multiplying halves, without dividing, keeps the
--- higher derivatives right at a zero.
local function others_in_row(x)
  local count = x:size(2)
  if count <= 1 then return moth.ones(x:shape(), { dtype = x:dtype(), device = x:device() }) end
  local half = size_math.ceil(count / 2)
  local left, right = x:narrow(2, 1, half), x:slice(2, half + 1):pad({ 0, count % 2 }, "constant", 1)
  local beyond = others_in_row(left * right)
  return moth.cat({ beyond * right, beyond * left }, 2):narrow(2, 1, count)
end

local function product_of_others(grad, out, x, dims)
  if x:numel() == 0 then return blank(grad, x:shape()) end
  local chosen, order = reduced_dims(x:ndim(), dims), {}
  for dim = 1, x:ndim() do
    table.insert(order, chosen[dim] and #order + 1 or 1, dim)
  end
  local moved = x:to((grad:dtype() == "float64" or x:dtype() == "float64") and "float64" or "float32"):permute(order)
  local others = others_in_row(moved:reshape({ out:numel(), -1 })):reshape(moved:shape())
  return kept(grad, x:shape(), dims) * others:permute(common.inverse_of(order))
end

builtins.prod = { vjp = { x = product_of_others }, neutral = 1 }
builtins.any, builtins.all = { neutral = 0 }, { neutral = 1 }

builtins.assert_all = { named = kits.no_names, nested = kits.elementwise, sandbox = "assert_all", lacks = "flops" }

function builtins.assert_all.vmap(level, call)
  local holds = call[1].inner:reshape({ level.size, call[1]:numel() }):all(2)
  holds:assert_all(call[2])
  return holds
end

builtins.logsumexp = {
  schema = OVER_DIMS,
  tags = "reduction autocast_float32",
  neutral = -INF,
  nested = function(call, x) -- an integer cannot be padded with an infinity
    call[1] = x:is_floating_point() and x or x:to("float32")
    return dimensions.reduce(call, call[1])
  end,
}

--- How many elements of `x` went into each of `total`, its sum over `dims`. A ragged dimension has no size, and raises.
local function count_in(total, x, dims)
  if not (dims and dims[1]) or x:ndim() == 0 then return x:numel() end
  local count = 1
  for _, dim in ipairs(dims) do
    if type(dim) == "string" then return x:numel() / size_math.max(total:numel(), 1) end
    count = count * x:size(dim)
  end
  return count
end

--- Subtracts the maximum first, so that exp cannot overflow, unless the maximum is infinite, which would give NaN.
--- Where all elements are -inf, the gradient is 0.
function builtins.logsumexp.composite(x, dims, keepdim)
  x = x:is_floating_point() and x or x:to("float32")
  local numel = x:numel() -- of a trace's dynamic sizes, only those in `dims` get a guard
  if (type(numel) == "number" and numel or count_in(x, x, dims)) == 0 then return x:sum(dims, keepdim):log() end
  local wide = widened(x)
  local largest = wide:detach():amax(dims, true):nan_to_num(0, 0, 0)
  local logs = except_zero((wide - largest):exp():sum(dims, keepdim), -INF, moth.log)
  return narrowed(logs + largest:view(logs:shape()), x:dtype())
end

-- Extremes

--- A number for each row, laid out to broadcast against a reduction's result.
---@param t moth.Tensor
---@param x moth.NestedTensor
---@param of_length fun(length: integer): number
---@return moth.Tensor
local function per_row(t, x, of_length)
  local numbers, shape = {}, {}
  for row, length in ipairs(x._rows.lengths) do
    numbers[row] = of_length(length)
  end
  for dim = 1, t:ndim() do
    shape[dim] = dim == 1 and x:size(1) or 1
  end
  return moth.tensor(numbers, { dtype = t:dtype(), device = t:device() }):view(shape)
end

--- Makes the nested rule of a maximum or minimum, which pads the rows. If ties share the gradient, a row that is all
--- `infinity` would lose some to its padding. A factor gives that back, and leaves the infinite result as it is.
---@param infinity number? the padding, if ties share the gradient
---@return moth.NestedRule
local function nested_extreme(infinity)
  local function unshared(t, x)
    if not t:is_floating_point() then return t end
    local wide = widened(t)
    local factors = per_row(wide, x, function(length) return x._rows.longest / length end)
    return (wide * moth.where(wide:eq(assert(infinity)), factors, 1)):to(t:dtype())
  end
  local function within_rows(call, x)
    for row, length in ipairs(x._rows.lengths) do
      if length == 0 then call:error("row %d is empty, and has no such element", row) end
    end
    return dimensions.padded(call, x, infinity and unshared)
  end
  return function(call, x) return dimensions.reduce(call, x, within_rows) end
end

--- The derivative of amax and amin. Ties share the gradient evenly.
local function extreme(grad, out, x, dims)
  local winners = x:eq(kept(out, x:shape(), dims))
  return kept(grad, x:shape(), dims) / winners:sum(dims, true) * winners
end

local function chosen_extreme(grads, outs, x, dim)
  if not dim then return extreme(grads[1], outs[1], x) end
  local function lined(t) return t:ndim() < x:ndim() and t:unsqueeze(dim) or t end
  return blank(grads[1], x:shape()):scatter(dim, lined(outs[2]), lined(grads[1]))
end

for _, name in ipairs({ "max", "min" }) do
  local neutral, of_two = name == "max" and -INF or INF, name .. "imum"
  builtins["a" .. name] =
    { vjp = { x = extreme }, neutral = neutral, nested = nested_extreme(neutral), lacks = "autocast" }
  builtins[name] = { vjp = { x = chosen_extreme }, neutral = neutral, nested = nested_extreme(), lacks = "autocast" }
  builtins[name .. ".other"] = {
    schema = "(Tensor x, Tensor other) -> Tensor",
    composite = function(x, other) return x[of_two](x, other) end,
    named = kits.unified_names,
    nested = kits.elementwise,
  }
  builtins["arg" .. name] = {
    schema = "(Tensor x, dim? dim=None, bool keepdim=False) -> Tensor",
    tags = "reduction discrete",
    -- The op's own function gives the index without `dim` too.
    composite = function(x, dim, keepdim) return (select(2, ops.sets[name].call(x, dim, keepdim))) end,
    neutral = neutral,
    nested = nested_extreme(),
  }
end

-- Means, spreads and norms

--- Divides each row of a reduction's result by a function of how many elements went into it.
---@param total moth.Tensor
---@param x moth.NestedTensor
---@param chosen moth.Chosen
---@param divisor fun(count: integer): number
---@return moth.Tensor
local function divided(total, x, chosen, divisor)
  local others = 1
  for _, dim in ipairs(chosen.given) do
    others = dim == x._ragged and others or others * x:size(dim)
  end
  return total / per_row(total, x, function(length) return divisor(length * others) end)
end

local function nested_mean(call, x, chosen)
  x = call:arg("dtype") and x:to(call:arg("dtype")) or x
  check_float(x)
  return divided(widened(x):sum(chosen.given, call:arg("keepdim")), x, chosen, math.abs):to(x:dtype())
end

builtins.mean = {
  vjp = {
    x = function(grad, out, x, dims)
      local count = x:numel() / out:numel()
      return kept(grad / count, x:shape(), dims):expand(x:shape())
    end,
  },
  nested = function(call, x) return dimensions.reduce(call, x, nested_mean) end,
  lacks = "autocast",
}

function builtins.mean.composite(x, dims, keepdim, dtype)
  x = dtype and x:to(dtype) or x
  check_float(x)
  local total = widened(x):sum(dims, keepdim)
  return narrowed(total / count_in(total, x, dims), x:dtype())
end

--- The pth root, with a gradient of 0 at 0.
local function root(x, p)
  if p == 2 then return except_zero(x, 0, moth.sqrt) end
  return except_zero(x, 0 ^ (1 / p), moth.pow, 1 / p)
end

--- Subtracts the mean twice: where the mean is large, its rounding error can exceed the spread.
local function deviations(x, dims)
  local wide = widened(x)
  local offsets = wide - wide:detach():mean(dims, true)
  return offsets - offsets:mean(dims, true)
end

local function wide_variance(x, dims, unbiased, keepdim, correction)
  check_float(x)
  if correction and unbiased ~= nil then raise("takes unbiased or correction, not both") end
  local total = deviations(x, dims):square():sum(dims, keepdim)
  return total / size_math.max(count_in(total, x, dims) - (correction or unbiased == false and 0 or 1), 0)
end

local function var(x, ...) return narrowed(wide_variance(x, ...), x:dtype()) end

local function std(x, ...) return narrowed(root(wide_variance(x, ...), 2), x:dtype()) end

--- Computes var or std within each row of a nested tensor.
local function nested_spread(call, x, chosen)
  local dims, unbiased, keepdim, correction = chosen.given, call[3], call[4], call[5]
  if correction and unbiased ~= nil then call:error("takes unbiased or correction, not both") end
  local function freedom(count) return math.max(count - (correction or unbiased == false and 0 or 1), 0) end
  check_float(x)
  local is_var, centred = call.op.name == "var", deviations(x, dims)
  local total = is_var and centred:square():sum(dims, keepdim) or centred:norm(2, dims, keepdim)
  local function root_of_freedom(count) return math.sqrt(freedom(count)) end
  return divided(total, x, chosen, is_var and freedom or root_of_freedom):to(x:dtype())
end

for _, name in ipairs({ "var", "std" }) do
  local composite = fusion.where_large(name == "var" and var or std)
  builtins[name] = {
    schema = "(Tensor x, dim[]? dim=None, bool? unbiased=None, bool keepdim=False, *, float? correction=None)"
      .. " -> Tensor",
    tags = "reduction autocast_float32",
    composite = composite,
    nested = function(call, x) return dimensions.reduce(call, x, nested_spread) end,
  }
  builtins[name .. ".unbiased"] = {
    schema = "(Tensor x, bool unbiased) -> Tensor",
    composite = function(x, unbiased) return composite(x, nil, unbiased) end,
    named = kits.no_names,
  }
end

--- Returns |x| ^ p. Where its slope at 0 is infinite, the gradient is 0.
local function powers(x, p)
  if p == 2 then return x:square() end
  return p > 1 and x:abs() ^ p or except_zero(x:abs(), p < 0 and INF or 0, moth.pow, p)
end

builtins.norm = {
  schema = "(Tensor x, float p=2, dim[]? dim=None, bool keepdim=False, *, dtype? dtype=None) -> Tensor",
  tags = "reduction autocast_float32",
  neutral = function(call) return call:arg("p") < 0 and INF or 0 end,
  nested = function(call, x)
    local p = call:arg("p")
    return (math.abs(p) == INF and nested_extreme(p < 0 and INF or nil) or dimensions.reduce)(call, x)
  end,
}

local function norm(x, p, dims, keepdim, dtype)
  check_float(x)
  x = dtype and x:to(dtype) or x
  check_float(x)
  if p == INF then return x:abs():amax(dims, keepdim) end
  if p == -INF then return x:abs():amin(dims, keepdim) end
  if p == 1 then return x:abs():sum(dims, keepdim) end
  local total = powers(widened(x), p):sum(dims, keepdim)
  return narrowed(p == 0 and total or root(total, p), x:dtype())
end

builtins.norm.composite = fusion.where_large(norm)

-- Comparing

builtins.allclose = {
  schema = "(Tensor a, Tensor b, float rtol=1e-5, float atol=1e-8, bool equal_nan=False) -> bool",
  tags = "data_dependent discrete autocast_widest",
  named = kits.unified_names,
  nested = kits.elementwise,
}

function builtins.allclose.composite(a, b, rtol, atol, equal_nan)
  common.check_same_dtype(a, b)
  if not (rtol >= 0 and atol >= 0) then raise("rtol and atol cannot be negative, got %g and %g", rtol, atol) end
  local close = a:eq(b)
  if equal_nan then close = close:logical_or(a:isnan():logical_and(b:isnan())) end
  if rtol > 0 or atol > 0 then
    local function real(x) return x:is_floating_point() and widened(x:detach()) or x:to("float64") end
    a, b = real(a), real(b)
    local gap = (a - b):abs()
    close = close:logical_or(gap:isfinite():logical_and(gap:le(b:abs() * rtol + atol)))
  end
  return close:all():item()
end

builtins.equal = {
  schema = "(Tensor a, Tensor b) -> bool",
  tags = "data_dependent discrete",
  composite = function(a, b) return size_math.same_shape(a:shape(), b:shape()) and a:eq(b):all():item() end,
  named = kits.unified_names,
  nested = function(call)
    local a, b = call[1], call[2]
    local alike = packed.is(a) and packed.is(b) and a._ragged == b._ragged and a._rows.signature == b._rows.signature
    return alike and a.inner:equal(b.inner)
  end,
}

common.compile(reduced_dims, kept, builtins.assert_all.vmap, others_in_row, extreme)

return builtins
