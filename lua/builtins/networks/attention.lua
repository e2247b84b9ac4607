--- Attention, made of other ops.
local common = require("moth.builtins.common")
local infer = require("moth.builtins.networks.infer")
local library = require("moth.internal.library")
local moth = require("moth")
local raise = require("moth.internal.errors").raise

jit.off(true, true)

local shape_of, widened, narrowed, INF = common.shape_of, common.widened, common.narrowed, math.huge

local attention = {}

---@param query moth.Tensor
---@param scale number?
---@return number
local function scale_of(query, scale) return scale or math.max(query:size(-1), 1) ^ -0.5 end

--- A hidden key or value must take no part, but a weight of 0 times an infinity or a NaN is NaN. So where there is a
--- mask, the products get zeros in place of such elements, which are then put back for the queries that see them.
---@param t moth.Tensor keys or values
---@return moth.Tensor finite
---@return moth.Tensor rest with zeros where `t` is finite
local function split_finite(t)
  t = widened(t)
  local is_finite = t:isfinite()
  return moth.where(is_finite, t, 0), moth.where(is_finite, 0, t:detach())
end

--- The product of each row of `x` with each of `t`.
---@param x moth.Tensor
---@param t moth.Tensor keys or values
---@param is_masked any
---@return moth.Tensor
local function by_rows(x, t, is_masked)
  if not is_masked then return widened(x):matmul(widened(t):transpose(-1, -2)) end
  local finite, rest = split_finite(t)
  return widened(x):matmul(finite:transpose(-1, -2)) + (rest * 0):sum(-1):unsqueeze(-2)
end

--- Sums of the rows of `t`.
---@param factors moth.Tensor
---@param t moth.Tensor keys or values
---@param weights moth.Tensor|false|nil if there is a mask, the weights, which are 0 for the rows that it hides
---@return moth.Tensor
local function weighted(factors, t, weights)
  if not weights then return factors:matmul(widened(t)) end
  local finite, rest = split_finite(t)
  local sees_rest = weights:detach():matmul(rest:ne(0):any(-1, true):to(weights:dtype())):gt(0)
  return factors:matmul(finite) + moth.where(sees_rest, rest:sum(-2, true), 0)
end

--- How much each query attends to each key. One that may attend to none gets zeros.
---@return moth.Tensor
local function weights_of(query, key, mask, is_causal, scale)
  local scores = by_rows(query, key, mask or is_causal) * scale_of(query, scale)
  if mask and mask:dtype() == "bool" then
    scores = moth.where(mask, scores, -INF)
  elseif mask then
    scores = (scores + mask):masked_fill(mask:eq(-INF), -INF)
  end
  if is_causal then
    local function positions(t) return moth.range(1, t:size(-2), { device = t:device() }) end
    scores = scores:masked_fill(positions(key):gt(positions(query):unsqueeze(2)), -INF)
  end
  local blind = scores:eq(-INF):all(-1, true)
  return scores:masked_fill(blind, 0):softmax(-1):masked_fill(blind, 0)
end

local function attend(query, key, value, mask, is_causal, scale)
  infer("attention", query, key, value, mask, is_causal, scale)
  local weights = weights_of(query, key, mask, is_causal, scale)
  return narrowed(weighted(weights, value, (mask or is_causal) and weights), query:dtype())
end

--- The gradient of the scores, which is that of a float mask, and the weights.
---@return moth.Tensor, moth.Tensor
function attention.score_gradient(grad, query, key, value, mask, is_causal, scale)
  local weights, of_weights = weights_of(query, key, mask, is_causal, scale), by_rows(grad, value, mask or is_causal)
  if mask or is_causal then of_weights = of_weights:masked_fill(weights:eq(0), 0) end
  return of_weights:softmax_backward(weights, -1), weights
end

local function attend_backward(grad, query, key, value, mask, is_causal, scale)
  infer("attention_backward", grad, query, key, value, mask, is_causal, scale)
  local of_scores, weights = attention.score_gradient(grad, query, key, value, mask, is_causal, scale)
  of_scores = of_scores * scale_of(query, scale)
  local function product(a, b, seen) return narrowed(weighted(a, b, seen), grad:dtype()) end
  return product(of_scores, key, (mask or is_causal) and weights),
    product(of_scores:transpose(-1, -2), query),
    product(weights:transpose(-1, -2), grad)
end

--- Expands the tensors to the same leading dimensions.
---@param tensors moth.Tensor[]
---@return moth.Tensor, moth.Tensor, moth.Tensor
local function batched_alike(tensors)
  local ndim, batch = math.max(tensors[1]:ndim(), tensors[2]:ndim(), tensors[3]:ndim()), {}
  local alike = true
  for dim = 1, ndim - 2 do
    for _, t in ipairs(tensors) do
      local size = dim > ndim - t:ndim() and t:size(dim - ndim - 1) or 1
      alike = alike and t:ndim() == ndim and size == (batch[dim] or size)
      if size ~= 1 and (batch[dim] or 1) ~= 1 and size ~= batch[dim] then
        local shapes = ("%s, %s and %s"):format(shape_of(tensors[1]), shape_of(tensors[2]), shape_of(tensors[3]))
        raise("cannot broadcast the batches of %s; for fewer key heads than query heads, set enable_gqa", shapes)
      end
      batch[dim] = size ~= 1 and size or batch[dim] or 1
    end
  end
  for i, t in ipairs(alike and {} or tensors) do
    batch[ndim - 1], batch[ndim] = t:size(-2), t:size(-1)
    tensors[i] = t:expand(batch)
  end
  return tensors[1], tensors[2], tensors[3]
end

--- Splits the heads into `groups` runs.
---@param t moth.Tensor
---@param groups integer
---@return moth.Tensor
local function grouped(t, groups)
  local shape = t:shape()
  shape[#shape - 2] = shape[#shape - 2] / groups
  table.insert(shape, #shape - 2, groups)
  return t:view(shape)
end

local function scaled_dot_product_attention(query, key, value, mask, dropout_p, is_causal, scale, enable_gqa, generator)
  if math.min(query:ndim(), key:ndim(), value:ndim()) < (enable_gqa and 3 or 2) then
    local shapes = ("%s, %s and %s"):format(shape_of(query), shape_of(key), shape_of(value))
    raise("the query, key and value need at least %d dimensions, got %s", enable_gqa and 3 or 2, shapes)
  end
  local heads = enable_gqa and query:size(-3)
  local groups = heads and key:size(-3) ~= heads and key:size(-3)
  if groups then
    if heads % groups ~= 0 or value:size(-3) ~= groups then
      raise("%d query heads cannot share %d key heads and %d value heads", heads, groups, value:size(-3))
    end
    query, key, value = grouped(query, groups), key:unsqueeze(-3), value:unsqueeze(-3)
    if mask and mask:ndim() > 2 then
      if mask:size(-3) ~= 1 and mask:size(-3) ~= heads then
        raise("a mask of %s does not fit %d heads", shape_of(mask), heads)
      end
      mask = grouped(mask, mask:size(-3) == 1 and 1 or groups)
    end
  end
  query, key, value = batched_alike({ query, key, value })
  local out
  if dropout_p == 0 then
    out = query:attention(key, value, mask, is_causal, scale)
  else
    infer("attention", query, key, value, mask, is_causal, scale)
    local weights = weights_of(query, key, mask, is_causal, scale):dropout(dropout_p, { generator = generator })
    out = weighted(weights, value, (mask or is_causal) and weights)
  end
  return narrowed(groups and out:flatten(-4, -3) or out, query:dtype())
end

library.define_builtins({
  { "attention", attend },
  { "attention_backward", attend_backward },
  {
    "scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, float dropout_p=0, "
      .. "bool is_causal=False, *, float? scale=None, bool enable_gqa=False, Generator? generator=None) -> Tensor",
    scaled_dot_product_attention,
    tags = { random = true },
  },
})

return attention
