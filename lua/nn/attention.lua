--- nn.MultiheadAttention.
local errors = require("moth.internal.errors")
local init = require("moth.nn.initializers")
local layer = require("moth.nn.layer")
local Linear = require("moth.nn.weighted").Linear
local moth = require("moth")
local tree = require("moth.nn.tree")

local COUNT, FLAG, TENSOR, Parameter = layer.COUNT, layer.FLAG, layer.TENSOR, layer.Parameter
local NAME, INF = "MultiheadAttention", math.huge

---@param self moth.nn.Module
---@param place table
local function add_projections(self, place)
  local size = self.embed_dim
  if size % self.num_heads ~= 0 then
    errors.raise("%s: %d heads do not divide an embed_dim of %d", NAME, self.num_heads, size)
  end
  local function weight(rows, columns) return Parameter(init.xavier_uniform_(moth.zeros({ rows, columns }, place))) end
  local function extra() return Parameter(init.xavier_normal_(moth.zeros({ 1, 1, size }, place))) end
  local kdim, vdim = self.kdim or size, self.vdim or size
  self.head_dim = size / self.num_heads
  if kdim == size and vdim == size then
    self.in_proj_weight = weight(3 * size, size)
  else
    self.q_proj_weight = weight(size, size)
    self.k_proj_weight = weight(size, kdim)
    self.v_proj_weight = weight(size, vdim)
  end
  self.in_proj_bias = self.bias and Parameter(moth.zeros({ 3 * size }, place)) or nil
  self.out_proj = Linear(size, size, self.bias, place)
  if self.bias then init.zeros_(self.out_proj.bias) end
  self.bias_k = self.add_bias_kv and extra() or nil
  self.bias_v = self.add_bias_kv and extra() or nil
end

--- Raises unless the query, key and value fit each other and the projections.
---@param self moth.nn.Module
---@param inputs moth.Tensor[]
local function check_inputs(self, inputs)
  local query, key, value = inputs[1], inputs[2], inputs[3]
  local sizes, ndim = { self.embed_dim, self.kdim or self.embed_dim, self.vdim or self.embed_dim }, query:ndim()
  local batch, length = self.batch_first and 1 or 2, ndim == 3 and self.batch_first and 2 or 1
  local fits = ndim == 2 or ndim == 3
  for i, t in ipairs(inputs) do
    fits = fits and t:ndim() == ndim and t:size(-1) == sizes[i] and (ndim == 2 or t:size(batch) == query:size(batch))
  end
  if fits and key:size(length) == value:size(length) then return end
  local wanted = self.batch_first and "{N, L, %d}, {N, S, %d} and {N, S, %d}" or "{L, N, %d}, {S, N, %d} and {S, N, %d}"
  local got = ("%s, %s and %s"):format(layer.show_shape(query), layer.show_shape(key), layer.show_shape(value))
  errors.raise("%s: the query, key and value must be %s, or lack N, got %s", NAME, wanted:format(unpack(sizes)), got)
end

--- Projects the query, key and value, and splits each into {batch, heads, length, head_dim}.
---@param self moth.nn.Module
---@param inputs moth.Tensor[]
---@return moth.Tensor, moth.Tensor, moth.Tensor
local function project(self, inputs)
  local joined, bias, projected = self.in_proj_weight, self.in_proj_bias, {}
  if joined and rawequal(inputs[1], inputs[2]) and rawequal(inputs[1], inputs[3]) then
    projected = inputs[1]:linear(joined, bias):chunk(3, -1)
  else
    local weights = joined and joined:chunk(3) or { self.q_proj_weight, self.k_proj_weight, self.v_proj_weight }
    local biases = bias and bias:chunk(3) or {}
    for i, t in ipairs(inputs) do
      projected[i] = t:linear(weights[i], biases[i])
    end
  end
  for i, t in ipairs(projected) do
    t = t:ndim() == 2 and t:unsqueeze(1) or self.batch_first and t or t:transpose(1, 2)
    projected[i] = t:view({ t:size(1), t:size(2), self.num_heads, self.head_dim }):transpose(2, 3)
  end
  return projected[1], projected[2], projected[3]
end

--- Appends to the keys or values those that every query may attend to: the learned one, and zeros.
---@param self moth.nn.Module
---@param t moth.Tensor
---@param learned moth.Tensor?
---@return moth.Tensor
local function extended(self, t, learned)
  local shape, parts = { t:size(1), self.num_heads, 1, self.head_dim }, { t }
  if learned then parts[2] = learned:to(t:dtype()):view({ unpack(shape, 2) }):expand(shape) end
  if self.add_zero_attn then table.insert(parts, moth.zeros(shape, { dtype = t:dtype(), device = t:device() })) end
  return parts[2] and moth.cat(parts, 3) or t
end

--- Checks a mask, and gives it as what is added to the scores. In a bool mask, true hides a key.
---@param name string
---@param mask moth.Tensor
---@param shape integer[]
---@param dtype string
---@return moth.Tensor
local function additive(name, mask, shape, dtype)
  local fits = mask:ndim() == #shape
  for dim, size in ipairs(shape) do
    fits = fits and mask:size(dim) == size
  end
  if not fits then
    errors.raise("%s: %s must be %s, got %s", NAME, name, layer.show_shape(shape), layer.show_shape(mask))
  end
  if mask:dtype() == "bool" then return moth.where(mask, -INF, 0):to(dtype) end
  errors.check(mask:is_floating_point(), NAME, name, "bool or a float", mask:dtype())
  return mask:to(dtype)
end

--- The sum of the call's masks, which broadcasts to {batch, heads, queries, keys}; nil if there is none.
---@param given table<string, any>
---@param query moth.Tensor
---@param keys integer
---@param is_causal boolean
---@return moth.Tensor?
local function mask_of(given, query, keys, is_causal)
  local batch, heads, queries, dtype = query:size(1), query:size(2), query:size(3), query:dtype()
  local mask, padding = given.attn_mask, given.key_padding_mask
  if is_causal then mask = moth.ones({ queries, keys }, { dtype = "bool", device = query:device() }):triu(1) end
  if mask and mask:ndim() == 3 then
    mask = additive("attn_mask", mask, { batch * heads, queries, keys }, dtype):reshape({ batch, heads, queries, keys })
  elseif mask then
    mask = additive("attn_mask", mask, { queries, keys }, dtype)
  end
  if not padding then return mask end
  padding = additive("key_padding_mask", padding, given.query:ndim() == 2 and { keys } or { batch, keys }, dtype)
  padding = padding:view({ batch, 1, 1, keys })
  return mask and mask + padding or padding
end

local bind = layer.binder(NAME, {
  { "query", TENSOR },
  { "key", TENSOR },
  { "value", TENSOR },
  { "key_padding_mask", TENSOR, optional = true },
  { "need_weights", FLAG, true },
  { "attn_mask", TENSOR, optional = true },
  { "average_attn_weights", FLAG, true },
  { "is_causal", FLAG, false },
})

--- Beside an attn_mask, `is_causal` is only a hint, as in PyTorch. Without one, it hides the later keys.
---@param self moth.nn.Module
---@return moth.Tensor out
---@return moth.Tensor? weights
local function forward(self, ...)
  tree.check_self(self, "forward")
  local given = bind(...)
  local inputs, is_causal = { given.query, given.key, given.value }, given.is_causal and not given.attn_mask
  check_inputs(self, inputs)
  local query, key, value = project(self, inputs)
  local extras, dropout =
    (self.bias_k and 1 or 0) + (self.add_zero_attn and 1 or 0), self.training and self.dropout or 0
  local needs_causal_mask = is_causal and (given.need_weights or extras > 0)
  local mask = mask_of(given, query, key:size(3), needs_causal_mask)
  if mask and extras > 0 then mask = mask:pad({ 0, extras }) end
  key, value = extended(self, key, self.bias_k), extended(self, value, self.bias_v)
  local out, weights
  if given.need_weights then
    local scores = (query * (1 / math.sqrt(self.head_dim))):matmul(key:transpose(3, 4))
    weights = (mask and scores + mask or scores):softmax(-1):dropout(dropout)
    out = weights:matmul(value)
    if given.average_attn_weights then weights = weights:mean(2) end
  else
    out = query:scaled_dot_product_attention(key, value, mask, dropout, is_causal and not needs_causal_mask)
  end
  local has_batch = given.query:ndim() == 3
  out = out:permute(has_batch and not self.batch_first and { 3, 1, 2, 4 } or { 1, 3, 2, 4 }):flatten(3)
  out = self.out_proj(out)
  if has_batch then return out, weights end
  return out:squeeze(1), weights and weights:squeeze(1)
end

local MultiheadAttention = layer.define(NAME, {
  { "embed_dim", COUNT },
  { "num_heads", COUNT },
  { "dropout", layer.FRACTION, 0 },
  { "bias", FLAG, true },
  { "add_bias_kv", FLAG, false },
  { "add_zero_attn", FLAG, false },
  { "kdim", COUNT, optional = true },
  { "vdim", COUNT, optional = true },
  { "batch_first", FLAG, false },
}, forward, add_projections)
MultiheadAttention.forward = forward -- with all its arguments and results

return MultiheadAttention
