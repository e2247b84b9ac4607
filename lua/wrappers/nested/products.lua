--- Matrix products and attention, in which a row of one tensor meets the same row of another.
local moth = require("moth")
local packed = require("moth.wrappers.nested.packed")
local padding = require("moth.wrappers.nested.padding")

jit.off(true, true)

local Nested, make, refuse, show_shape = packed.key, packed.make, packed.refuse, packed.show_shape

---@type table<string, moth.NestedRule>
local rules = {}

---@param call moth.Call
---@return moth.Call
local function padded(call)
  return moth.map(call, function(t)
    return Nested:is(t) and padding.pad(t --[[@as moth.NestedTensor]], 0) or t
  end)
end

--- Raises unless a plain operand's dimensions in front of its matrices broadcast against those of `x`.
---@param call moth.Call
---@param x moth.NestedTensor
---@param t moth.Tensor
local function check_batch(call, x, t)
  local missing = x:ndim() - t:ndim()
  local fits = missing > 0 or missing == 0 and (t:size(1) == 1 or t:size(1) == x:size(1))
  local meets_ragged = x._ragged <= x:ndim() - 2 and x._ragged > missing
  if not fits or meets_ragged and t:size(x._ragged - missing) ~= 1 then
    call:error("cannot broadcast the batches of %s and %s", show_shape(x), show_shape(t))
  end
end

---@param call moth.Call
---@param a moth.NestedTensor
---@param b moth.NestedTensor
---@return moth.Tensor
local function of_two_nested(call, a, b)
  local ndim = a:ndim()
  local sums_ragged, batched =
    a._ragged == ndim and b._ragged == ndim - 1, a._ragged == b._ragged and a._ragged < ndim - 1
  if b:ndim() ~= ndim or not (sums_ragged or batched) then
    local hint = "a result has at most one ragged dimension, so for scores use scaled_dot_product_attention"
    call:error("cannot multiply %s by %s; %s", show_shape(a), show_shape(b), hint)
  end
  packed.check_lengths(call, a, b)
  if batched then return make(a.inner:matmul(b.inner), a._rows, a._ragged) end
  return padding.in_groups(call, a, function(group) return padded(group):forward() end)
end

function rules.matmul(call, x)
  local side, ndim = x == call[1] and 1 or 2, x:ndim()
  local other = call[3 - side]
  if ndim < 3 then refuse(call, "each row must be a matrix, or a batch of them, got %s", show_shape(x)) end
  if Nested:is(other) then return of_two_nested(call, x, other) end
  if x._ragged == ndim + 1 - side then
    call:error("cannot multiply %s by %s, of which only one is ragged", show_shape(call[1]), show_shape(call[2]))
  end
  if other:ndim() <= 2 then
    local values = Nested:unwrap(call):forward()
    return make(values, x._rows, math.min(x._ragged, values:ndim() + 1))
  end
  check_batch(call, x, other)
  return padding.in_groups(
    call,
    x,
    function(group) return padding.unpad(padded(group):forward(), group[side]._rows, x._ragged) end
  )
end

--- No query attends to the padding of the keys, and what the padding of the queries gives is left out.
---@param call moth.Call
---@return moth.Tensor
local function attend(call)
  local query, key, plain = call[1], call[2], padded(call)
  if Nested:is(key) then
    local shape = { key:size(1) }
    for dim = 2, key:ndim() do
      shape[dim] = dim == key:ndim() and key._rows.longest or 1
    end
    plain[4] = key._rows:mask(key:device()):view(shape)
  end
  local out = plain:forward()
  return Nested:is(query) and padding.unpad(out, query._rows, query._ragged) or out
end

function rules.attention(call, x)
  local key, value = call[2], call[3]
  if call[4] then call:error("nested tensors take no attn_mask; their lengths are the mask, and is_causal works") end
  for _, t in ipairs({ call[1], key, value }) do
    if Nested:is(t) and (t:ndim() < 3 or t._ragged ~= t:ndim() - 1) then
      call:error(
        "the ragged dimension must be the last but one, got %s; transpose the heads to the front",
        show_shape(t)
      )
    elseif Nested:is(t) then
      packed.check_layout(call, x, t)
      packed.check_count(call, x, t)
    else
      check_batch(call, x, t)
    end
  end
  if Nested:is(key) ~= Nested:is(value) then call:error("the key and the value must both be nested, or both plain") end
  if Nested:is(key) then packed.check_lengths(call, key, value) end
  return padding.in_groups(call, x, attend)
end
rules.scaled_dot_product_attention = rules.attention

return rules
