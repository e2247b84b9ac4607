--- Llama (Touvron et al., 2023), with a cache of keys and values. The projections that share an input are one layer.
--- The activations are float32, however the weights are stored.
local Cache = require("text.cache")
local moth = require("moth")

local nn = moth.nn

--- What all layers need to know of the positions that they read.
---@class chat.Place
---@field cos moth.Tensor
---@field sin moth.Tensor negated for the first half of a head
---@field mask moth.Tensor?

--- A linear layer for float32 activations. They are rounded to the dtype of a 16-bit weight on the way in.
local Linear = nn.Linear:extend("Linear")

function Linear:forward(x)
  if self.weight:dtype() == "float32" then return (x:linear(self.weight, self.bias)) end
  local y = x:to(self.weight:dtype()):linear(self.weight):to("float32")
  return self.bias and y + self.bias or y
end

local Attention = nn.Module:extend("Attention")

function Attention:init(config)
  self.heads, self.groups = config.num_attention_heads, config.num_key_value_heads
  local options = { bias = config.attention_bias }
  self.qkv_proj = Linear(config.hidden_size, (self.heads + 2 * self.groups) * config.head_dim, options)
  self.o_proj = Linear(self.heads * config.head_dim, config.hidden_size, options)
end

--- `memory` is {2, batch, groups, positions, head width}. Its last positions are for the keys and values of `x`.
function Attention:forward(x, memory, place)
  local batch, length, heads, groups = x:size(1), x:size(2), self.heads, self.groups
  local qkv = self.qkv_proj(x):view({ batch, length, heads + 2 * groups, -1 }):transpose(2, 3)
  local qk = qkv:narrow(2, 1, heads + groups)
  qk:copy_(qk * place.cos + qk:roll(qk:size(4) / 2, 4) * place.sin) -- the rotary embedding
  memory:slice(4, -length):transpose(1, 2):copy_(qkv:slice(2, heads + 1):view({ batch, 2, groups, length, -1 }))
  local options = { attn_mask = place.mask, enable_gqa = true }
  local y = moth.scaled_dot_product_attention(qkv:narrow(2, 1, heads), memory[1], memory[2], options)
  return self.o_proj(y:transpose(2, 3):flatten(3))
end

local MLP = nn.Module:extend("MLP")

function MLP:init(config)
  self.width = config.intermediate_size
  self.gate_up_proj = Linear(config.hidden_size, 2 * self.width, { bias = config.mlp_bias })
  self.down_proj = Linear(self.width, config.hidden_size, { bias = config.mlp_bias })
end

function MLP:forward(x)
  local both = self.gate_up_proj(x)
  return self.down_proj(both:slice(3, 1, self.width):silu() * both:slice(3, self.width + 1))
end

local Block = nn.Module:extend("Block")

function Block:init(config)
  self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
  self.self_attn = Attention(config)
  self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
  self.mlp = MLP(config)
end

--- Adds to `x` in place. All blocks share one plan, which fuses their pointwise ops and reuses their memory.
Block.forward = moth.compile(function(self, x, memory, place)
  moth.scope(function() x:add_(self.self_attn(self.input_layernorm(x), memory, place)) end)
  moth.scope(function() x:add_(self.mlp(self.post_attention_layernorm(x))) end)
end)

local Llama = nn.Module:extend("Llama")

function Llama:init(config)
  self.config, self.stops = config, {}
  for i, id in ipairs(config.eos_token_id) do
    self.stops[i] = id + 1
  end
  self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
  self.layers = nn.ModuleList()
  for i = 1, config.num_hidden_layers do
    self.layers[i] = Block(config)
  end
  self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
  self.lm_head = Linear(config.hidden_size, config.vocab_size, { bias = false })
  if config.tie_word_embeddings then self.lm_head.weight = self.embed_tokens.weight end
end

--- Room for the keys and values of `capacity` positions. The cache also gets `step`, a trace of reading one token into
--- it: those ops are so small that running their Lua would take a third of the time.
function Llama:new_cache(batch, capacity)
  local config = self.config
  local shape = { 2, batch, config.num_key_value_heads, capacity, config.head_dim }
  local cache = Cache.new(config.num_hidden_layers, shape, self.norm.weight, config.max_position_embeddings)
  local function step(ids, memory)
    cache.length = memory:size(4) - 1
    return self:next_logits(ids, cache)
  end
  local ids = moth.ones({ batch, 1 }, { dtype = "int64", device = cache.device })
  cache.step = moth.no_grad(moth.trace, step, ids, moth.dynamic(cache:memory(1, 1), { [4] = "positions" }))
  cache.length = 0
  return cache
end

--- Reads `ids`, of {batch, length}, after what the cache has seen, and gives for each what `lm_head` takes.
function Llama:features(ids, cache)
  local positions, mask = cache:next_positions(ids:size(2))
  local half = self.config.head_dim / 2
  local rates = 1 / self.config.rope_theta ^ (moth.range(0, half - 1, { device = ids:device() }) / half)
  local angles = (positions - 1):unsqueeze(2) * rates
  local cos, sin = angles:cos(), angles:sin()
  local place = { cos = moth.cat({ cos, cos }, 2), sin = moth.cat({ sin:neg(), sin }, 2), mask = mask }
  local x = self.embed_tokens(ids):to("float32")
  for i, block in ipairs(self.layers) do
    block(x, cache:memory(i, ids:size(2)), place)
  end
  cache.length = cache.length + ids:size(2)
  return self.norm(x)
end

--- Reads `ids` as `features` does, and gives the logits of the next token.
function Llama:next_logits(ids, cache) return self.lm_head(self:features(ids, cache):select(2, -1)) end

--- As `next_logits`, by the cache's trace where that serves.
function Llama:forward(ids, cache)
  if ids:size(2) > 1 then return self:next_logits(ids, cache) end
  local logits = cache.step(ids, cache:memory(1, 1))
  cache.length = cache.length + 1
  return logits
end

return Llama
