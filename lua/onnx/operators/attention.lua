--- Attention, and rotary position embeddings.
local common = require("moth.builtins.support.common")
local errors = require("moth.internal.errors")
local exact = require("moth.internal.exact")
local moth = require("moth")
local size_math = require("moth.builtins.support.size_math")
local support = require("moth.onnx.operators.support")

local along, iota, narrowed, widened = support.along, support.iota, common.narrowed, common.widened

jit.off(true, true)

local operators = {} ---@type table<string, moth.onnx.Operator>

--- Batch x heads x positions x width, from that or from batch x positions x (heads x width).
local function by_head(x, heads)
  if x:ndim() == 4 then return x end
  if not heads then errors.raise("an input of 3 dimensions needs the number of its heads") end
  return (x:unflatten(3, { heads, x:size(3) / heads }):transpose(2, 3))
end

local function like_input(y, x) return x:ndim() == 4 and y or y:transpose(2, 3):flatten(3) end

--- Which keys each query may see, by their positions alone; nil for all. `offset` keys come before the first query.
local function visible(a, q, k, offset, lengths)
  local keys = iota(k:size(3), k)
  local seen = lengths and keys:lt(along(lengths, 1, 4))
  local left, right = a.left_window_size, a.is_causal ~= 0 and 0 or a.right_window_size
  if left < 0 and right < 0 then return seen end
  local ahead = keys - (iota(q:size(3), q):unsqueeze(2) + (offset or lengths and along(lengths, 1, 4) - q:size(3) or 0))
  if right >= 0 then seen = ahead:le(right):logical_and(seen or true) end
  return left >= 0 and ahead:ge(-left):logical_and(seen or true) or seen
end

--- Attention step by step, for a cap on the scores, or for the output that shows them.
local function stepwise(a, q, k, v, mask)
  local group = q:size(2) / k:size(2)
  k, v = widened(k):repeat_interleave(group, 2), widened(v):repeat_interleave(group, 2)
  local stages = { widened(q):matmul(k:transpose(3, 4)) * (a.scale or exact.inverse_root(q:size(4))) }
  stages[2] = a.softcap > 0 and (stages[1] / a.softcap):tanh() * a.softcap or stages[1]
  stages[3] = not mask and stages[2]
    or mask:dtype() == "bool" and moth.where(mask, stages[2], -math.huge)
    or stages[2] + mask
  local is_blind = stages[3]:amax(4, true):eq(-math.huge)
  stages[4] = stages[3]:masked_fill(is_blind, 0):softmax(4):masked_fill(is_blind, 0)
  local is_ambiguous = a.qk_matmul_output_mode == 1 or a.qk_matmul_output_mode == 2 and mask and a.softcap > 0
  if is_ambiguous and a.output_count > 3 and (a.opset or 25) < 25 then
    errors.raise("ONNX's releases disagree on what this qk_matmul_output_mode gives before opset 25")
  end
  local shown = stages[a.qk_matmul_output_mode + 1] or errors.raise("qk_matmul_output_mode must be from 0 to 3")
  return narrowed(stages[4]:matmul(v), q:dtype()), narrowed(shown, q:dtype())
end

operators.Attention = {
  "q k v mask? past_k? past_v? lengths? | is_causal=0 scale? softcap=0 q_num_heads? kv_num_heads? "
    .. "qk_matmul_output_mode=0 softmax_precision? left_window_size=-1 right_window_size=-1",
  function(a, query, k, v, mask, past_k, past_v, lengths)
    local q = by_head(query, a.q_num_heads)
    k, v = by_head(k, a.kv_num_heads), by_head(v, a.kv_num_heads)
    if past_k then
      k, v = moth.cat({ past_k, k }, 3), moth.cat({ past_v, v }, 3)
    end
    local is_bool = mask and mask:dtype() == "bool"
    if mask and not size_math.broadcast(mask:size(-1), k:size(3)) then
      mask = mask:pad({ 0, k:size(3) - mask:size(-1) }, "constant", is_bool and 0 or -math.huge)
    end
    local seen = visible(a, q, k, past_k and past_k:size(3), lengths)
    if mask and seen then mask = is_bool and mask:logical_and(seen) or moth.where(seen, mask, -math.huge) end
    mask = mask or seen
    if a.softcap > 0 or a.output_count > 3 then
      local y, shown = stepwise(a, q, k, v, mask)
      return like_input(y, query), k, v, shown
    end
    local y = q:scaled_dot_product_attention(k, v, mask, { scale = a.scale, enable_gqa = q:size(2) ~= k:size(2) })
    return like_input(y, query), k, v
  end,
}

operators.RotaryEmbedding = {
  "x cos:state sin:state positions? | interleaved=0 num_heads? rotary_embedding_dim=0",
  function(a, input, cos, sin, positions)
    local x = by_head(input, a.num_heads)
    local width = a.rotary_embedding_dim > 0 and a.rotary_embedding_dim or x:size(4)
    local function fitted(cache)
      return (positions and cache[positions + 1] or cache):narrow(3, 1, width / 2):unsqueeze(2)
    end
    local pair = a.interleaved ~= 0 and 5 or 4
    local first, second =
      unpack(x:narrow(4, 1, width):unflatten(4, pair == 5 and { width / 2, 2 } or { 2, width / 2 }):unbind(pair))
    cos, sin = fitted(cos), fitted(sin)
    local y = moth.stack({ first * cos - second * sin, first * sin + second * cos }, pair):flatten(4)
    return like_input(width == x:size(4) and y or moth.cat({ y, x:narrow(4, width + 1, x:size(4) - width) }, 4), input)
  end,
}

return operators
