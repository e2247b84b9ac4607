--- Running totals and extremes, differences and sorting, along one dimension.
local common = require("moth.builtins.support.common")
local moth = require("moth")
local raise = require("moth.internal.errors").raise

jit.off(true, true)

local INF = math.huge

local builtins = {} ---@type table<string, moth.Builtin>

builtins.cumsum =
  { vjp = { x = function(grad, _, _, dim) return grad:flip(dim):cumsum(dim):flip(dim) end }, neutral = 0 }

--- The elements one place later along the last dimension, with 0 after the end.
local function following(t) return t:pad({ -1, 1 }) end

--- Solves s[i] = terms[i] + factors[i] * s[i + 1] along the rows of a matrix. It joins neighbours in pairs and
--- recurses, so it takes linear time. It never divides, so every derivative is right at a zero.
local function recurrence(terms, factors)
  local count = terms:size(2)
  if count <= 1 then return terms end
  local function pairs_of(t)
    t = t:pad({ 0, count % 2 })
    return t:slice(2, 1, -1, 2), t:slice(2, 2, -1, 2)
  end
  local t1, t2 = pairs_of(terms)
  local f1, f2 = pairs_of(factors)
  local first = recurrence(t1 + f1 * t2, f1 * f2)
  return moth.stack({ first, t2 + f2 * following(first) }, 3):flatten(2):narrow(2, 1, count)
end

--- Runs a derivative on float64 matrices, whose rows are the lines of `grad` and `x` along `dim`.
---@param rule fun(grad: moth.Tensor, x: moth.Tensor): moth.Tensor
---@return function
local function by_lines(rule)
  return function(grad, _, x, dim)
    if x:numel() == 0 then return grad end
    local shape = x:transpose(dim, -1):shape()
    local function rows(t) return t:to("float64"):transpose(dim, -1):reshape({ -1, shape[#shape] or 1 }) end
    return rule(rows(grad), rows(x)):reshape(shape):transpose(dim, -1)
  end
end

local function of_products(grad, x)
  local before = x:pad({ 1, -1 }, "constant", 1):cumprod(2)
  return before * recurrence(grad, following(x))
end

--- No exponential exceeds 1. Until the first element above -inf, the gradient is 0.
local function of_log_sums(grad, x)
  local totals = x:logcumsumexp(2)
  local function ratio(part, whole) return (part - whole):masked_fill(totals:eq(-INF), -INF):exp() end
  return ratio(x, totals) * recurrence(grad, ratio(totals, totals:pad({ -1, 1 }, "constant", INF)))
end

builtins.cumprod = { vjp = { x = by_lines(of_products) }, neutral = 1 }
builtins.logcumsumexp = { vjp = { x = by_lines(of_log_sums) }, neutral = -INF }

builtins.cummax = {
  vjp = {
    x = function(grads, outs, x, dim) return common.blank(grads[1], x:shape()):scatter_add(dim, outs[2], grads[1]) end,
  },
  neutral = 0, -- it comes after the row, and so cannot change it
  lacks = "autocast",
}
builtins.cummin = builtins.cummax

builtins.diff = {
  schema = "(Tensor x, int n=1, dim dim=-1, Tensor? prepend=None, Tensor? append=None) -> Tensor",
  tags = "along_dim",
  lacks = "neutral autocast",
}

function builtins.diff.composite(x, n, dim, prepend, append)
  if x:ndim() == 0 then raise("needs at least 1 dimension, got a 0-d tensor") end
  if n < 0 then raise("n cannot be negative, got %.0f", n) end
  dim = common.resolve(dim, x:ndim())
  if n == 0 then return x:clone() end
  if prepend or append then x = moth.cat(prepend and { prepend, x, append } or { x, append }, dim) end
  if x:numel() == 0 or n >= x:size(dim) then return x:slice(dim, n + 1):clone() end
  repeat
    x, n = (x:dtype() == "bool" and moth.ne or moth.sub)(x:slice(dim, 2), x:slice(dim, 1, -2)), n - 1
  until n == 0
  return x
end

--- The derivative of sort and topk, which return some elements along `dim`, and their indices.
local function ranked(grads, outs, shape, dim) return common.blank(grads[1], shape):scatter(dim, outs[2], grads[1]) end

--- The padding of a ragged row, which must sort last. NaN sorts as the largest.
local function sorted_last(call) return call:arg("descending") and -INF or 0 / 0 end

builtins.sort = {
  vjp = { x = function(grads, outs, x, dim) return ranked(grads, outs, x:shape(), dim) end },
  neutral = sorted_last,
  lacks = "autocast",
}
builtins.argsort = {
  schema = "(Tensor x, dim dim=-1, bool descending=False, *, bool stable=False) -> Tensor",
  tags = "along_dim discrete",
  composite = function(x, dim, descending) return (select(2, x:detach():sort(dim, descending))) end,
  neutral = sorted_last,
}

builtins.topk = {
  vjp = { x = function(grads, outs, x, _, dim) return ranked(grads, outs, x:shape(), dim) end },
  lacks = "neutral autocast",
}

function builtins.topk.composite(x, k, dim, largest)
  local values, indices = x:sort(dim, largest)
  local size = x:ndim() > 0 and x:size(dim) or 1
  if k > size or k < (x:ndim() > 0 and 0 or 1) then raise("cannot take %.0f of %.0f elements", k, size) end
  if k == size then return values, indices end
  return values:narrow(dim, 1, k):clone(), indices:narrow(dim, 1, k):clone()
end

return builtins
