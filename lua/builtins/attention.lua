--- Attention.
local common = require("moth.builtins.support.common")
local exact = require("moth.internal.exact")
local kits = require("moth.builtins.support.kits")
local moth = require("moth")
local raise = require("moth.internal.errors").raise
local size_math = require("moth.builtins.support.size_math")

jit.off(true, true)

local batch, naming, packed, padding = kits.batch, kits.naming, kits.packed, kits.padding
local infer, narrowed, shape_of, widened = common.infer, common.narrowed, common.shape_of, common.widened
local INF = math.huge

local builtins = {} ---@type table<string, moth.Builtin>

local function scale_of(query, scale) return scale or exact.inverse_root(size_math.max(query:size(-1), 1)) end

--- Separates the finite elements from the rest. A masked key or value must take no part, but a weight of 0 times an
--- infinity or a NaN is NaN. So the products use the finite part, and the rest is added for the queries that see it.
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

--- Returns `factors:matmul(t)`, in which a masked row of `t` takes no part even if it is not finite.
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

--- The attention weights. A query whose keys are all masked gets zeros.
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

--- The gradient of the scores, which is that of a float mask, and the weights.
---@return moth.Tensor, moth.Tensor
local function score_gradient(grad, query, key, value, mask, is_causal, scale)
  local weights, of_weights = weights_of(query, key, mask, is_causal, scale), by_rows(grad, value, mask or is_causal)
  if mask or is_causal then of_weights = of_weights:masked_fill(weights:eq(0), 0) end
  return of_weights:softmax_backward(weights, -1), weights
end

--- Expands the tensors to the same leading dimensions.
---@param tensors moth.Tensor[]
---@return moth.Tensor, moth.Tensor, moth.Tensor
local function batched_alike(tensors)
  local ndim, shape = math.max(tensors[1]:ndim(), tensors[2]:ndim(), tensors[3]:ndim()), {}
  local alike = true
  for dim = 1, ndim - 2 do
    for _, t in ipairs(tensors) do
      local size = dim > ndim - t:ndim() and t:size(dim - ndim - 1) or 1
      alike = alike and t:ndim() == ndim and rawequal(size, shape[dim] or size)
      shape[dim] = size_math.broadcast(shape[dim] or 1, size)
      if not shape[dim] then
        local shapes = ("%s, %s and %s"):format(shape_of(tensors[1]), shape_of(tensors[2]), shape_of(tensors[3]))
        raise("cannot broadcast the batches of %s; for fewer key heads than query heads, set enable_gqa", shapes)
      end
    end
  end
  for i, t in ipairs(alike and {} or tensors) do
    shape[ndim - 1], shape[ndim] = t:size(-2), t:size(-1)
    tensors[i] = t:expand(shape)
  end
  return tensors[1], tensors[2], tensors[3]
end

--- Reshapes the dimension of the heads to {groups, heads / groups}.
---@param t moth.Tensor
---@param groups integer
---@return moth.Tensor
local function grouped(t, groups)
  local shape = t:shape()
  shape[#shape - 2] = shape[#shape - 2] / groups
  table.insert(shape, #shape - 2, groups)
  return t:view(shape)
end

local function attention_rule(grad, _, ...)
  local query, key, value = moth.attention_backward(grad, ...)
  return { query = query, key = key, value = value }
end

--- The vmap rule. The required tensors are all batched; the optional mask only has to broadcast.
---@type moth.BatchingRule
local function batched_attention(level, call)
  batch.infer(level, call)
  local ndim = call[1]:ndim()
  for i, arg in ipairs(call.op.args) do
    call[i] = arg.holds_tensors and not arg.optional and batch.of(level, call[i]) or batch.aligned(level, call[i], ndim)
  end
  return call:forward()
end

local function attention_names(call, query, of)
  local key, value = of(call[2]), of(call[3])
  local keys = naming.unify(call, naming.leading(key, 1), naming.leading(value, 1))
  local batches = naming.unify(call, naming.leading(query, 2), naming.leading(keys, 1))
  if call[4] then batches = naming.unify(call, batches, naming.leading(of(call[4]), 2)) end
  return naming.appended(batches, query[#query - 1] or false, value[#value] or false)
end

--- Runs attention on padded rows, masking the padding of the keys and dropping that of the queries.
---@param call moth.Call
---@return moth.Tensor
local function attend_padded(call)
  local query, key, plain = call[1], call[2], padding.with_zeros(call)
  if packed.is(key) then
    local shape = { key:size(1) }
    for dim = 2, key:ndim() do
      shape[dim] = dim == key:ndim() and key._rows.longest or 1
    end
    plain[4] = key._rows:mask(key:device()):view(shape)
  end
  local out = plain:forward()
  return packed.is(query) and padding.unpad(out, query._rows, query._ragged) or out
end

local function nested_attention(call, x)
  local key, value = call[2], call[3]
  if call[4] then call:error("nested tensors take no attn_mask; their lengths are the mask, and is_causal works") end
  for _, t in ipairs({ call[1], key, value }) do
    if packed.is(t) and (t:ndim() < 3 or t._ragged ~= t:ndim() - 1) then
      local rule = "the ragged dimension must be the last but one"
      call:error("%s, got %s; transpose the heads to the front", rule, packed.show_shape(t))
    elseif packed.is(t) then
      packed.check_layout(call, x, t)
      packed.check_count(call, x, t)
    else
      packed.check_batch(call, x, t)
    end
  end
  if packed.is(key) ~= packed.is(value) then call:error("the key and the value must both be nested, or both plain") end
  if packed.is(key) then packed.check_lengths(call, key, value) end
  return padding.in_groups(call, x, attend_padded)
end

--- The flops of `with_keys` matrix products with the keys, and `with_values` with the values.
---@return number
local function flops(query, key, value, with_keys, with_values)
  local queries = query:numel() / size_math.max(query:size(-1), 1)
  return 2 * queries * key:size(-2) * (with_keys * query:size(-1) + with_values * value:size(-1))
end

--- Attention by matrix products, with optional dropout of the weights. 16-bit floats give float32.
local function attend(query, key, value, mask, is_causal, scale, dropout_p, generator)
  infer("attention", query, key, value, mask, is_causal, scale)
  local weights = weights_of(query, key, mask, is_causal, scale)
  if dropout_p then weights = weights:dropout(dropout_p, { generator = generator }) end
  return weighted(weights, value, (mask or is_causal) and weights)
end

builtins.attention = {
  composite = function(query, ...) return narrowed(attend(query, ...), query:dtype()) end,
  vjp = {
    query = attention_rule,
    key = attention_rule,
    value = attention_rule,
    attn_mask = function(grad, _, ...) return (score_gradient(grad, ...)) end,
  },
  vmap = batched_attention,
  named = attention_names,
  nested = nested_attention,
  flops = function(_, query, key, value) return flops(query, key, value, 1, 1) end,
}

builtins.attention_backward = {
  vmap = batched_attention,
  flops = function(_, _, query, key, value) return flops(query, key, value, 3, 2) end, -- recomputes the scores
  lacks = "named nested",
}

function builtins.attention_backward.composite(grad, query, key, value, mask, is_causal, scale)
  infer("attention_backward", grad, query, key, value, mask, is_causal, scale)
  local of_scores, weights = score_gradient(grad, query, key, value, mask, is_causal, scale)
  of_scores = of_scores * scale_of(query, scale)
  local function product(a, b, seen) return narrowed(weighted(a, b, seen), grad:dtype()) end
  return product(of_scores, key, (mask or is_causal) and weights),
    product(of_scores:transpose(-1, -2), query),
    product(weights:transpose(-1, -2), grad)
end

local function scaled_dot_product(query, key, value, mask, dropout_p, is_causal, scale, enable_gqa, generator)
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
  local out = dropout_p == 0 and query:attention(key, value, mask, is_causal, scale)
    or attend(query, key, value, mask, is_causal, scale, dropout_p, generator)
  return narrowed(groups and out:flatten(-4, -3) or out, query:dtype())
end

builtins.scaled_dot_product_attention = {
  schema = "(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, float dropout_p=0, "
    .. "bool is_causal=False, *, float? scale=None, bool enable_gqa=False, Generator? generator=None) -> Tensor",
  tags = "random autocast_low",
  composite = scaled_dot_product,
  named = attention_names,
  nested = nested_attention,
  flops = "decompose",
}

return builtins
