--- The built-in ops that reduce, rank or compare, and are made of other ops.
local common = require("moth.builtins.common")
local library = require("moth.internal.library")
local ops = require("moth.internal.ops")
local raise = require("moth.internal.errors").raise

jit.off(true, true) -- each caller would take a copy of a composite into the trace cache, and gain little

local check_float, widened, narrowed, root = common.check_float, common.widened, common.narrowed, common.root
local INF = math.huge

--- How many elements of `x` went into each of `total`, its sum over `dims`. A ragged dimension has no size, and raises.
local function count_in(total, x, dims)
  if not (dims and dims[1]) or x:ndim() == 0 then return x:numel() end
  local count = 1
  for _, dim in ipairs(dims) do
    if type(dim) == "string" then return x:numel() / math.max(total:numel(), 1) end
    count = count * x:size(dim)
  end
  return count
end

local function mean(x, dims, keepdim, dtype)
  x = dtype and x:to(dtype) or x
  check_float(x)
  local total = widened(x):sum(dims, keepdim)
  return narrowed(total / count_in(total, x, dims), x:dtype())
end

--- The largest element is taken out first, so that no exponential overflows; an infinite one would give NaN. Where
--- all elements are -inf, the gradient is 0.
local function logsumexp(x, dims, keepdim)
  x = x:is_floating_point() and x or x:to("float32")
  if x:numel() == 0 then return x:sum(dims, keepdim):log() end
  local wide = widened(x)
  local largest = wide:detach():amax(dims, true):nan_to_num(0, 0, 0)
  local total = (wide - largest):exp():sum(dims, keepdim)
  local is_zero = total:eq(0)
  local logs = total:masked_fill(is_zero, 1):log():masked_fill(is_zero, -INF)
  return narrowed(logs + largest:view(logs:shape()), x:dtype())
end

--- The mean is taken out twice: where it is large, its rounding error can exceed the spread.
local function wide_variance(x, dims, unbiased, keepdim, correction)
  check_float(x)
  if correction and unbiased ~= nil then raise("takes unbiased or correction, not both") end
  local wide = widened(x)
  local offsets = wide - wide:detach():mean(dims, true)
  local total = (offsets - offsets:mean(dims, true)):square():sum(dims, keepdim)
  return total / math.max(count_in(total, x, dims) - (correction or unbiased == false and 0 or 1), 0)
end

local function var(x, ...) return narrowed(wide_variance(x, ...), x:dtype()) end

local function std(x, ...) return narrowed(root(wide_variance(x, ...), 2), x:dtype()) end

--- Where the slope of a power is infinite at 0, the gradient is 0.
local function powers(x, p)
  if p == 2 then return x:square() end
  if p > 1 then return x:abs() ^ p end
  local is_zero = x:eq(0)
  return (x:abs():masked_fill(is_zero, 1) ^ p):masked_fill(is_zero, p < 0 and INF or 0)
end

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

--- The composite of `argmax` or `argmin`. It takes the op's own entry, which gives the index without `dim` too.
local function position_of(extreme)
  return function(x, dim, keepdim) return (select(2, ops.families[extreme].entry(x, dim, keepdim))) end
end

local function argsort(x, dim, descending) return (select(2, x:detach():sort(dim, descending))) end

local function topk(x, k, dim, largest)
  local values, indices = x:sort(dim, largest)
  local size = x:ndim() > 0 and x:size(dim) or 1
  if k > size or k < (x:ndim() > 0 and 0 or 1) then raise("cannot take %.0f of %.0f elements", k, size) end
  if k == size then return values, indices end
  return values:narrow(dim, 1, k):clone(), indices:narrow(dim, 1, k):clone()
end

local function allclose(a, b, rtol, atol, equal_nan)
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

local function equal(a, b) return common.shape_of(a) == common.shape_of(b) and a:eq(b):all():item() end

local REDUCTION, READING = { reduction = true }, { data_dependent = true }
local POSITION = "(Tensor x, dim? dim=None, bool keepdim=False) -> Tensor"
local SPREAD = "(Tensor x, dim[]? dim=None, bool? unbiased=None, bool keepdim=False, *, float? correction=None)"

library.define_builtins({
  { "mean", mean },
  { "argmax" .. POSITION, position_of("max"), tags = REDUCTION },
  { "argmin" .. POSITION, position_of("min"), tags = REDUCTION },
  { "logsumexp(Tensor x, dim[]? dim=None, bool keepdim=False) -> Tensor", logsumexp, tags = REDUCTION },
  { "var" .. SPREAD .. " -> Tensor", var, tags = REDUCTION },
  { "std" .. SPREAD .. " -> Tensor", std, tags = REDUCTION },
  { "var.unbiased(Tensor x, bool unbiased) -> Tensor", function(x, unbiased) return var(x, nil, unbiased) end },
  { "std.unbiased(Tensor x, bool unbiased) -> Tensor", function(x, unbiased) return std(x, nil, unbiased) end },
  {
    "norm(Tensor x, float p=2, dim[]? dim=None, bool keepdim=False, *, dtype? dtype=None) -> Tensor",
    norm,
    tags = REDUCTION,
  },
  { "argsort(Tensor x, dim dim=-1, bool descending=False, *, bool stable=False) -> Tensor", argsort },
  { "topk", topk },
  {
    "allclose(Tensor a, Tensor b, float rtol=1e-5, float atol=1e-8, bool equal_nan=False) -> bool",
    allclose,
    tags = READING,
  },
  { "equal(Tensor a, Tensor b) -> bool", equal, tags = READING },
})
