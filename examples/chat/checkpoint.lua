--- Reads a Llama in the form that Hugging Face's `transformers` writes, and stores its matrices in fewer or more bits.
local Llama = require("chat.model")
local download = require("download")
local hub = require("hub")
local moth = require("moth")
local quantized = require("moth.wrappers.quantized")

local checkpoint = {}

-- A model that sets these otherwise computes something else.
local SETTINGS = { hidden_act = "silu", rope_type = "default", rope_interleaved = false, partial_rotary_factor = 1 }

local DEFAULTS = {
  attention_bias = false,
  mlp_bias = false,
  tie_word_embeddings = false,
  max_position_embeddings = 2048,
  rms_norm_eps = 1e-6,
  rope_theta = 10000,
}

local SIZES = "hidden_size intermediate_size num_hidden_layers num_attention_heads max_position_embeddings vocab_size"

--- Returns config.json with its defaults, and `eos_token_id` as a list.
---@param folder string
---@return table
local function read_config(folder)
  local config = hub.read_json(folder .. "/config.json")
  local check = hub.checker(folder, config)
  check("model_type", "llama", config.model_type == "llama")
  check("rope_scaling", "null", not config.rope_scaling)
  check("quantization_config", "null", not config.quantization_config)
  check("rope_parameters", "an object", type(config.rope_parameters or {}) == "table")
  for name, value in pairs(config.rope_parameters or {}) do
    config[name] = value
  end
  for name, wanted in pairs(SETTINGS) do
    check(name, tostring(wanted), config[name] == nil or config[name] == wanted)
  end
  for name, default in pairs(DEFAULTS) do
    config[name] = config[name] or default
    local is_flag, value = default == false, config[name]
    check(
      name,
      is_flag and "true or false" or "a positive number",
      type(value) == type(default) and (is_flag or value > 0)
    )
  end
  for name in SIZES:gmatch("%S+") do
    check(name, "a positive integer", hub.is_integer(config[name], 1))
  end

  local heads = config.num_attention_heads
  local groups, width = config.num_key_value_heads or heads, config.head_dim or math.floor(config.hidden_size / heads)
  check("num_key_value_heads", "a divisor of num_attention_heads", hub.is_integer(groups, 1) and heads % groups == 0)
  config.num_key_value_heads, config.head_dim = groups, width
  check("head_dim", "a positive even integer", hub.is_integer(width, 2) and width % 2 == 0)
  local ends = type(config.eos_token_id) == "table" and config.eos_token_id or { config.eos_token_id }
  for i = 1, math.max(#ends, 1) do
    check("eos_token_id", "an integer from 0, or a list of such", hub.is_integer(ends[i], 0))
  end
  config.eos_token_id = ends
  return config
end

--- A copy of a tensor as the model holds it: a matrix in so many bits, and anything else in float32.
---@param t moth.Tensor
---@param bits integer
---@return moth.Tensor
local function stored(t, bits)
  if t:ndim() == 2 and bits < 16 then return quantized:from(t, { bits = bits }):to("float32") end
  local dtype = (t:ndim() ~= 2 or bits == 32) and "float32" or t:dtype() == "float16" and "float16" or "bfloat16"
  return moth.empty(t:shape(), { dtype = dtype }):copy_(t)
end

--- The part of the file that is mapped at one time: a whole block, or else one tensor.
---@param name string
---@return string
local function part_of(name) return name:match("^model%.layers%.%d+%.") or name end

--- What has been read of a mapping stays in memory until its tensors are freed, so callers map in a scope.
---@param path string
---@param part string
---@return table<string, moth.Tensor>
local function map(path, part)
  return (moth.load(path, { mmap = true, filter = function(name) return part_of(name) == part end }))
end

local PIECE = 2 ^ 22 -- elements

--- Reads a tensor in pieces of rows, each from its own mapping.
---@param path string
---@param name string
---@param bits integer
---@return moth.Tensor
local function read_in_pieces(path, name, bits)
  local pieces, first, shape = {}, 1, map(path, name)[name]:shape()
  if #shape ~= 2 then return stored(map(path, name)[name], bits) end
  repeat
    local last = math.min(first + math.floor(PIECE / shape[2]), shape[1])
    pieces[#pieces + 1] = moth.scope(function() return stored(map(path, name)[name]:slice(1, first, last), bits) end)
    first = last + 1
  until last == shape[1]
  return moth.cat(pieces)
end

-- The layers of the file whose rows make one layer of the model.
local JOINED = {
  ["self_attn.qkv_proj"] = { "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj" },
  ["mlp.gate_up_proj"] = { "mlp.gate_proj", "mlp.up_proj" },
}

---@param path string
---@param block string the start of its names
---@param bits integer
---@return table<string, moth.Tensor>
local function read_block(path, block, bits)
  local file, weights = map(path, block), {}
  file[block .. "self_attn.rotary_emb.inv_freq"] = nil -- older files hold what the model works out
  for joined, layers in pairs(JOINED) do
    for _, kind in ipairs({ ".weight", ".bias" }) do
      local pieces = {}
      for i, layer in ipairs(file[block .. layers[1] .. kind] and layers or {}) do
        local name = block .. layer .. kind
        pieces[i], file[name] = stored(file[name] or error(path .. " lacks " .. name, 0), bits), nil
      end
      weights[block .. joined .. kind] = pieces[1] and moth.cat(pieces)
    end
  end
  for name, t in pairs(file) do
    weights[name] = stored(t, bits)
  end
  return weights
end

---@param folder string
---@param options { bits: 4|8|16|32|nil, device: string? }? 16 bits by default
---@return moth.nn.Module
function checkpoint.load(folder, options)
  local config, path, bits = read_config(folder), folder .. "/model.safetensors", options and options.bits or 16
  local names, blocks, weights = {}, {}, {}
  moth.load(path, { filter = function(name) names[#names + 1] = name end })
  -- The matrices with a row for each token go first, while there is room to join their pieces. The one that gives the
  -- logits loses most by rounding, so it keeps 8 bits.
  local head = config.tie_word_embeddings and "model.embed_tokens.weight" or "lm_head.weight"
  for _, name in ipairs(names) do
    if part_of(name) == name then
      weights[name:gsub("^model%.", "")] =
        moth.scope(read_in_pieces, path, name, name == head and math.max(bits, 8) or bits)
      moth.empty_cache()
    else
      blocks[part_of(name)] = true
    end
  end
  for block in pairs(blocks) do
    for name, t in pairs(moth.scope(read_block, path, block, bits)) do
      weights[name:gsub("^model%.", "")] = t
    end
  end
  local model = hub.build(Llama, folder, config, weights, options and options.device)
  moth.empty_cache()
  return model
end

---@type download.Pin
checkpoint.SMOLLM2 = {
  repository = "HuggingFaceTB/SmolLM2-135M-Instruct",
  commit = "12fd25f77366fa6b3b4b768ec3050bf629380bac",
  files = {
    ["config.json"] = "8eb740e8bbe4cff95ea7b4588d17a2432deb16e8075bc5828ff7ba9be94d982a",
    ["model.safetensors"] = "5af571cbf074e6d21a03528d2330792e532ca608f24ac70a143f6b369968ab8c",
    ["tokenizer.json"] = "9ca9acddb6525a194ec8ac7a87f24fbba7232a9a15ffa1af0c1224fcd888e47c",
    ["tokenizer_config.json"] = "4ec77d44f62efeb38d7e044a1db318f6a939438425312dfa333b8382dbad98df",
  },
}

---@return string folder
function checkpoint.download() return download(checkpoint.SMOLLM2) end

return checkpoint
