--- Running totals and sorting, along one dimension.
local common = require("moth.builtins.support.common")
local raise = require("moth.internal.errors").raise

jit.off(true, true)

local INF = math.huge

local builtins = {} ---@type table<string, moth.Builtin>

builtins.cumsum =
  { vjp = { x = function(grad, _, _, dim) return grad:flip(dim):cumsum(dim):flip(dim) end }, neutral = 0 }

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
