--- Order statistics, searching and counting, all made of sorting and indexing.
local common = require("moth.builtins.support.common")
local errors = require("moth.internal.errors")
local kits = require("moth.builtins.support.kits")
local moth = require("moth")
local size_math = require("moth.builtins.support.size_math")

jit.off(true, true)

local naming, raise = kits.naming, errors.raise
local check_float, narrowed, shape_of, widened = common.check_float, common.narrowed, common.shape_of, common.widened

local builtins = {} ---@type table<string, moth.Builtin>

-- Medians and quantiles

--- The size of the dimension that an order statistic is taken along.
---@param x moth.Tensor
---@param dim integer
---@return integer
local function length_along(x, dim)
  dim = common.resolve(dim, x:ndim())
  local length = x:ndim() > 0 and x:size(dim) or 1
  if length == 0 then raise("dimension %d of %s is empty, and has no such element", dim, shape_of(x)) end
  return length
end

--- The lower of the two middle elements, or else the first NaN, which sorts after all numbers.
local function median(x, dim, keepdim)
  local length, plain = length_along(x, dim), x:detach()
  local numbers = plain:eq(plain):sum(dim, true)
  local rank = moth.where(numbers:eq(length), size_math.ceil(length / 2), numbers + 1)
  local indices = plain:argsort(dim):gather(dim, rank)
  local values = x:gather(dim, indices)
  if keepdim then return values, indices end
  return values:squeeze(dim), indices:squeeze(dim)
end

builtins.median = {
  schema = "(Tensor x, dim dim, bool keepdim=False) -> (Tensor values, Tensor indices)",
  tags = "reduction",
  composite = median,
  nested = kits.on_shared_dims,
  lacks = "autocast",
}

--- The elements that equal the median share its gradient, as those of `amax` do.
local function median_of_all(x)
  if x:numel() == 0 and x:is_floating_point() then return x:mean() end
  local middle = median(x:detach():flatten(), 1)
  if not x:is_floating_point() then return middle end
  return moth.where(x:eq(middle):logical_or(x:isnan()), x, -math.huge):amax()
end

builtins["median.all"] =
  { schema = "(Tensor x) -> Tensor", composite = median_of_all, named = kits.no_names, nested = kits.elementwise }

builtins.quantile = {
  schema = '(Tensor x, Tensor|Scalar q, dim? dim=None, bool keepdim=False, *, str interpolation="linear") -> Tensor',
  tags = "autocast_float32",
  lacks = "nested flops",
}

function builtins.quantile.named(call, x, of)
  local q = moth.is_tensor(call[2]) and of(call[2]) or {}
  return naming.appended(q, unpack(call[4] and x or naming.without(x, call[3])))
end

--- For each interpolation, how a fractional rank is rounded to the element below it.
local ROUNDING = { linear = "floor", midpoint = "floor", lower = "floor", higher = "ceil", nearest = "round" }

--- The ranks of quantiles among `length` elements, counted from 0, as a vector. They are rounded as PyTorch's are,
--- unless float32 cannot tell the elements apart.
local function ranks_of(q, x, length)
  local options = { dtype = size_math.example(length) > 2 ^ 24 and "float64" or x:dtype(), device = x:device() }
  q = moth.is_tensor(q) and q:to(options.device, options.dtype) or moth.full({}, q, options)
  if q:ndim() > 1 then raise("q must be a number or a vector, got %s", shape_of(q)) end
  q:ge(0):logical_and(q:le(1)):assert_all("each q must be from 0 to 1")
  return q:flatten() * (length - 1)
end

function builtins.quantile.composite(x, q, dim, keepdim, interpolation)
  check_float(x)
  local wanted = '"linear", "lower", "higher", "midpoint" or "nearest"'
  errors.check(ROUNDING[interpolation], "quantile", "interpolation", wanted, interpolation)
  local lines = widened((dim and x:ndim() > 0 and x:movedim(dim, -1)) or x:flatten())
  local length, shape = length_along(dim and x or lines, dim or 1), {}
  local sorted, ranks = lines:sort(), ranks_of(q, lines, length)
  local function at(whole) return sorted:index_select(-1, whole:to("int64") + 1) end
  local below = moth[ROUNDING[interpolation]](ranks:detach())
  local result, last = at(below), sorted:slice(-1, -1)
  if interpolation == "linear" or interpolation == "midpoint" then
    local weight = interpolation == "linear" and narrowed(ranks - below, lines:dtype()) or 0.5
    result = result:lerp(at(ranks:detach():ceil()), weight)
  end
  shape[1] = moth.is_tensor(q) and q:shape()[1] or nil
  for each, size in ipairs(x:shape()) do
    local is_reduced = not dim or each == common.resolve(dim, x:ndim())
    shape[#shape + 1] = not is_reduced and size or keepdim and 1 or nil
  end
  return narrowed(moth.where(last:isnan(), last, result):movedim(-1, 1):contiguous():view(shape), x:dtype())
end

-- Searching

builtins.searchsorted = {
  schema = "(Tensor sorted_sequence, Tensor|Scalar values, *, bool out_int32=False, bool right=False, "
    .. "str? side=None, Tensor? sorter=None) -> Tensor",
  tags = "discrete",
  named = function(call, _, of) return moth.is_tensor(call[2]) and of(call[2]) or {} end,
  lacks = "nested flops",
}

--- A binary search for all the values at once. NaN goes after everything.
function builtins.searchsorted.composite(sequence, values, out_int32, right, side, sorter)
  local is_valid = side == nil or side == "right" or side == "left" and not right
  errors.check(is_valid, "searchsorted", "side", right and '"right", as right is true' or '"left" or "right"', side)
  local shape, rows, ndim = moth.is_tensor(values) and values:shape() or {}, sequence:shape(), sequence:ndim()
  local length = table.remove(rows)
  if ndim == 0 or ndim > 1 and not size_math.same_shape(rows, { unpack(shape, 1, #shape - 1) }) then
    local given = moth.is_tensor(values) and shape_of(values) or "a number"
    raise("needs one sorted vector, or one for each row of the values; got %s and %s", shape_of(sequence), given)
  end
  if sorter and not size_math.same_shape(sorter:shape(), sequence:shape()) then
    raise("the sorter must be %s, got %s", shape_of(sequence), shape_of(sorter))
  end
  sequence = sorter and sequence:detach():gather(-1, sorter) or sequence:detach()
  values = ndim == 1 and shape[2] and values:flatten() or values
  local precedes, after_all = (right or side == "right") and moth.le or moth.lt, length + 1
  local options = { dtype = "int64", device = sequence:device() }
  local found = moth.ones(moth.is_tensor(values) and values:shape() or {}, options)
  while length > 0 do -- the answer is from `found` to `found + length`
    local half = size_math.max(size_math.floor(length / 2), 1)
    found = found:add(precedes(sequence:gather(-1, found + (half - 1)), values), { alpha = half })
    length = length - half
  end
  return narrowed(found:masked_fill(moth.ne(values, values), after_all), out_int32 and "int32" or "int64"):view(shape)
end

-- Counting

builtins.count_nonzero = {
  schema = "(Tensor x, dim[]? dim=None) -> Tensor",
  tags = "reduction discrete",
  composite = function(x, dims) return x:ne(0):sum(dims) end,
  named = function(call, x) return naming.without(x, call[2]) end,
  nested = kits.decomposed,
}

--- The total weight in each of `count` bins, as int64 without weights.
---@param bins moth.Tensor a vector of indices
---@param count integer
---@param weights moth.Tensor?
---@return moth.Tensor
local function tally(bins, count, weights)
  weights = weights or moth.ones({}, { dtype = "int64", device = bins:device() }):expand(bins:shape())
  return common.blank(weights, { count }):index_add(1, bins, weights)
end

local function one_nameless() return { false } end

builtins.bincount = {
  schema = "(Tensor x, Tensor? weights=None, int minlength=0) -> Tensor",
  tags = "data_dependent",
  named = one_nameless,
  lacks = "nested",
}

function builtins.bincount.composite(x, weights, minlength)
  if x:is_floating_point() or x:dtype() == "bool" or x:ndim() ~= 1 then
    raise("needs a vector of integers, got %s of %s", shape_of(x), x:dtype())
  end
  if weights and not size_math.same_shape(weights:shape(), x:shape()) then
    raise("needs a weight for each of %s values, got %s", shape_of(x), shape_of(weights))
  end
  if minlength < 0 then raise("minlength cannot be negative, got %.0f", minlength) end
  local bins = narrowed(x, "int64")
  bins:ge(1):assert_all("it counts the values from 1, got a smaller one; values that count from 0 need + 1")
  local count = bins:pad({ 0, 1 }, "constant", minlength):amax():item()
  local totals = tally(bins, count, weights and weights:to("float64"))
  return weights and weights:dtype() == "float32" and totals:to("float32") or totals
end

builtins.histc = {
  schema = "(Tensor x, int bins=100, float min=0, float max=0) -> Tensor",
  vjp = false,
  named = one_nameless,
  nested = function(call) return kits.packed.key:unwrap(call):forward() end,
  lacks = "flops autocast",
}

--- Equal bounds stand for those of the elements. What lies outside the bounds goes to a further bin, which is dropped.
function builtins.histc.composite(x, bins, min, max)
  check_float(x)
  if bins < 1 then raise("needs at least 1 bin, got %.0f", bins) end
  if not (min <= max and max - min < math.huge) then
    raise("needs finite bounds, with min at most max, got %g and %g", min, max)
  end
  local values = widened(x:detach()):flatten()
  if min == max and x:numel() > 0 then
    min, max = values:amin(), values:amax()
    values:isfinite():assert_all("the range of the elements is not finite; give min and max")
  end
  local share = (values - min) * bins / (max - min)
  if moth.is_tensor(min) then share = share:masked_fill(min:eq(max), bins / 2) end
  local bin = share:to("int64"):clamp(0, bins - 1) + 1
  local is_inside = values:ge(min):logical_and(values:le(max))
  return tally(moth.where(is_inside, bin, bins + 1), bins + 1):narrow(1, 1, bins):to(x:dtype())
end

--- The order of a matrix's rows, as of words in a dictionary, by a stable sort for each column from the last.
local function order_of_rows(rows)
  local order = moth.range(1, rows:size(1), { device = rows:device() })
  if rows:device() == "meta" then raise("it needs the elements, which a tensor on meta does not have") end
  for column = rows:size(1) > 1 and size_math.fixed(rows:size(2)) or 0, 1, -1 do
    order = order:index_select(1, rows:select(2, column):index_select(1, order):argsort())
  end
  return order
end

--- Returns the distinct elements, or slices along `dim`, in order, and then what else is asked for.
local function unique(x, _, with_inverse, with_counts, dim)
  local along = dim and common.resolve(dim, x:ndim()) or 1
  local items = dim and x:ndim() > 0 and x:detach() or x:detach():flatten()
  local rows = items:movedim(along, 1):unsqueeze(-1):flatten(2)
  local order = order_of_rows(rows)
  local sorted = rows:index_select(1, order)
  local is_new =
    sorted:ne(sorted:roll(1, 1)):any(2):logical_or(moth.range(1, rows:size(1), { device = x:device() }):eq(1))
  local results, groups = { items:index_select(along, order:index({ is_new })) }, is_new:cumsum(1)
  if with_inverse then results[2] = groups:scatter(1, order, groups):view(dim and order:shape() or x:shape()) end
  if with_counts then results[#results + 1] = tally(groups, results[1]:size(along)) end
  return unpack(results)
end

builtins.unique = {
  schema = "(Tensor x, bool sorted=True, *, dim? dim=None) -> Tensor",
  tags = "data_dependent",
  composite = function(x, sorted, dim) return (unique(x, sorted, false, false, dim)) end,
  vjp = false,
  lacks = "named nested",
}
builtins["unique.more"] = {
  schema = "(Tensor x, bool sorted=True, bool return_inverse=False, bool return_counts=False, dim? dim=None)"
    .. " -> (Tensor values, Tensor? inverse_or_counts, Tensor? counts)",
  tags = "data_dependent",
  composite = unique,
  vjp = false,
}

return builtins
