--- GPT-2 (Radford et al., 2019), with a cache of keys and values.
local Cache = require("text.cache")
local download = require("download")
local hub = require("hub")
local moth = require("moth")

local nn = moth.nn

local Attention = nn.Module:extend("Attention")

function Attention:init(config)
  self.n_head = config.n_head
  self.c_attn = nn.Linear(config.n_embd, 3 * config.n_embd)
  self.c_proj = nn.Linear(config.n_embd, config.n_embd)
end

--- `memory` is {2, batch, heads, positions, head width}. Its last positions are for the keys and values of `x`.
--- Autograd does not follow that write, so training goes without.
function Attention:forward(x, memory, mask)
  local batch, length = x:size(1), x:size(2)
  local qkv = self.c_attn(x):view({ batch, length, 3, self.n_head, -1 }):permute({ 3, 1, 4, 2, 5 })
  local fresh = qkv:slice(1, 2, 3)
  if memory then memory:slice(4, -length):copy_(fresh) end
  local known = memory or fresh
  local y = moth.scaled_dot_product_attention(qkv[1], known[1], known[2], { attn_mask = mask, is_causal = not memory })
  return self.c_proj(y:transpose(2, 3):flatten(3))
end

local MLP = nn.Module:extend("MLP")

function MLP:init(config)
  local inner = config.n_inner or (4 * config.n_embd)
  self.c_fc = nn.Linear(config.n_embd, inner)
  self.c_proj = nn.Linear(inner, config.n_embd)
end

function MLP:forward(x) return self.c_proj(self.c_fc(x):gelu({ approximate = "tanh" })) end

local Block = nn.Module:extend("Block")

function Block:init(config)
  self.ln_1 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
  self.attn = Attention(config)
  self.ln_2 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
  self.mlp = MLP(config)
end

function Block:forward(x, memory, mask)
  x = x + self.attn(self.ln_1(x), memory, mask)
  return x + self.mlp(self.ln_2(x))
end

local GPT2 = nn.Module:extend("GPT2")

function GPT2:init(config)
  self.config, self.stops = config, { config.eos_token_id and config.eos_token_id + 1 }
  self.wte = nn.Embedding(config.vocab_size, config.n_embd)
  self.wpe = nn.Embedding(config.n_positions, config.n_embd)
  self.h = nn.ModuleList()
  for i = 1, config.n_layer do
    self.h[i] = Block(config)
  end
  self.ln_f = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
  self.lm_head = nn.Linear(config.n_embd, config.vocab_size, { bias = false })
  self.lm_head.weight = self.wte.weight
end

--- Room for the keys and values of `capacity` positions.
function GPT2:new_cache(batch, capacity)
  local config = self.config
  local shape = { 2, batch, config.n_head, capacity, config.n_embd / config.n_head }
  return Cache.new(config.n_layer, shape, self.wte.weight, config.n_positions)
end

--- Reads `ids`, of {batch, length}, after what the cache has seen, and gives the logits of the next token.
function GPT2:forward(ids, cache)
  local positions, mask = cache:next_positions(ids:size(2))
  local x = self.wte(ids) + self.wpe(positions)
  for i, block in ipairs(self.h) do
    x = moth.scope(block, x, cache:memory(i, ids:size(2)), mask)
  end
  cache.length = cache.length + ids:size(2)
  return self.lm_head(self.ln_f(x:select(2, -1)))
end

--- The mean cross entropy of predicting each of `ids`, of {batch, length}, from those before it.
function GPT2:loss(ids)
  local x = self.wte(ids:slice(2, 1, -2)) + self.wpe(moth.range(1, ids:size(2) - 1, { device = ids:device() }))
  for _, block in ipairs(self.h) do
    x = block(x)
  end
  return moth.cross_entropy(self.lm_head(self.ln_f(x)):flatten(1, 2), ids:slice(2, 2):flatten())
end

-- A model that sets these otherwise computes something else.
local SETTINGS = {
  model_type = "gpt2",
  activation_function = "gelu_new",
  scale_attn_weights = true,
  scale_attn_by_inverse_layer_idx = false,
  tie_word_embeddings = true,
}

---@param folder string
---@param config table
local function check_config(folder, config)
  if not config.n_embd then error(folder .. "/config.json is not that of a GPT-2", 0) end
  local check, epsilon = hub.checker(folder, config), config.layer_norm_epsilon
  for name, wanted in pairs(SETTINGS) do
    check(name, wanted, config[name] == nil or config[name] == wanted)
  end
  for _, name in ipairs({ "n_embd", "n_head", "n_layer", "n_positions", "vocab_size" }) do
    check(name, "a positive integer", hub.is_integer(config[name], 1))
  end
  check("n_head", "a divisor of n_embd", config.n_embd % config.n_head == 0)
  check("n_inner", "a positive integer or null", config.n_inner == nil or hub.is_integer(config.n_inner, 1))
  check("eos_token_id", "an integer from 0", hub.is_integer(config.eos_token_id, 0))
  check("layer_norm_epsilon", "a positive number", epsilon == nil or type(epsilon) == "number" and epsilon > 0)
end

--- Older files also hold masks, which `forward` makes for itself.
local function is_weight(name) return not (name:find("%.attn%.bias$") or name:find("%.masked_bias$")) end

--- Reads a model in the form that Hugging Face's `transformers` writes.
---@param folder string
---@param device string?
---@return moth.nn.Module
function GPT2.from_pretrained(folder, device)
  local config, weights = hub.read_json(folder .. "/config.json"), {}
  check_config(folder, config)
  for name, t in pairs(moth.load(folder .. "/model.safetensors", { filter = is_weight })) do
    weights[name:gsub("^transformer%.", "")] = name:find("%.c_%a+%.weight$") and t:t() or t -- stored as {in, out}
  end
  return hub.build(GPT2, folder, config, weights, device)
end

---@return string folder
function GPT2.download()
  return download({
    repository = "distilbert/distilgpt2",
    commit = "2290a62682d06624634c1f46a6ad5be0f47f38aa",
    files = {
      ["config.json"] = "4ec5947c1d59fee6212cdf3b0ec1a53eac02092554c5ff0a733488cbd2c64f3a",
      ["merges.txt"] = "1ce1664773c50f3e0cc8842619a93edc4624525b728b188a9e0be33b7726adc5",
      ["model.safetensors"] = "e1ff18884359fe8beb795a5f414feb85a6ce3d929ad019c0d958c039d2b94a1b",
      ["vocab.json"] = "196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783",
    },
  })
end

return GPT2
