--- The layers of a transformer's encoder and decoder, and the stacks of them.
local MultiheadAttention = require("moth.nn.attention")
local copy = require("moth.nn.copy")
local errors = require("moth.internal.errors")
local layer = require("moth.nn.layer")
local moth = require("moth")
local nn = require("moth.nn")
local tree = require("moth.nn.tree")

local COUNT, FLAG, TENSOR = layer.COUNT, layer.FLAG, layer.TENSOR
local MODULE = layer.kind("a module", tree.is_module)
local ACTIVATION = layer.kind(
  '"relu", "gelu" or a function',
  function(value) return value == "relu" or value == "gelu" or errors.is_callable(value) end
)

local classes = {}

--- Adds a class whose `init` and `forward` get their arguments bound, by name.
---@param name string
---@param signature moth.nn.Argument[]
---@param init fun(self: moth.nn.Module, given: table<string, any>)
---@param inputs moth.nn.Argument[]
---@param forward fun(self: moth.nn.Module, given: table<string, any>): moth.Tensor
local function define(name, signature, init, inputs, forward)
  local class = nn.Module:extend(name)
  local function method(called, body, bind)
    class[called] = function(self, ...)
      tree.check_self(self, called)
      return (body(self, bind(...)))
    end
  end
  method("init", init, layer.binder(name, signature, name:find("Layer") ~= nil))
  method("forward", forward, layer.binder(name, inputs))
  classes[name] = class
end

local function mask(name) return { name, TENSOR, optional = true } end

-- The layers

local OF_A_LAYER = {
  { "d_model", COUNT },
  { "nhead", COUNT },
  { "dim_feedforward", COUNT, 2048 },
  { "dropout", layer.FRACTION, 0.1 },
  { "activation", ACTIVATION, "relu" },
  { "layer_norm_eps", layer.NUMBER, 1e-5 },
  { "batch_first", FLAG, false },
  { "norm_first", FLAG, false },
  { "bias", FLAG, true },
}

--- The `init` of a layer that has attentions of these names, and then a feed-forward block.
---@param attentions string[]
---@return fun(self: moth.nn.Module, given: table<string, any>)
local function with_blocks(attentions)
  return function(self, given)
    local size, shared = given.d_model, { bias = given.bias, device = given.device, dtype = given.dtype }
    for _, name in ipairs(attentions) do
      self[name] = MultiheadAttention(size, given.nhead, given.dropout, shared)
      self[name].batch_first = given.batch_first
    end
    self.linear1 = nn.Linear(size, given.dim_feedforward, shared)
    self.dropout = nn.Dropout(given.dropout)
    self.linear2 = nn.Linear(given.dim_feedforward, size, shared)
    for block = 1, #attentions + 1 do
      self["norm" .. block] = nn.LayerNorm(size, given.layer_norm_eps, shared)
    end
    for block = 1, #attentions + 1 do
      self["dropout" .. block] = nn.Dropout(given.dropout)
    end
    self.norm_first = given.norm_first
    self.activation = type(given.activation) == "string" and moth[given.activation] or given.activation
  end
end

--- Adds a block's result to its input, and normalizes before or after. `block` gets the layer, its input, and `...`.
---@param self moth.nn.Module
---@param number integer of the block, in the names of its norm and dropout
---@param block fun(self: moth.nn.Module, x: moth.Tensor, ...): moth.Tensor
---@param x moth.Tensor
---@return moth.Tensor
local function residual(self, number, block, x, ...)
  local norm, dropout = self["norm" .. number], self["dropout" .. number]
  if self.norm_first then return x + dropout(block(self, norm(x), ...)) end
  return norm(x + dropout(block(self, x, ...)))
end

--- Attends to `memory`, or without one to `x` itself.
local function attend(self, x, memory, attn_mask, key_padding_mask, is_causal)
  local attention, source = memory and self.multihead_attn or self.self_attn, memory or x
  return (attention(x, source, source, key_padding_mask, false, attn_mask, true, is_causal))
end

local function feed_forward(self, x) return self.linear2(self.dropout(self.activation(self.linear1(x)))) end

local SOURCE, SOURCE_PADDING, IS_CAUSAL = { "src", TENSOR }, mask("src_key_padding_mask"), { "is_causal", FLAG, false }
local OF_A_DECODER = {
  { "tgt", TENSOR },
  { "memory", TENSOR },
  mask("tgt_mask"),
  mask("memory_mask"),
  mask("tgt_key_padding_mask"),
  mask("memory_key_padding_mask"),
  { "tgt_is_causal", FLAG, false },
  { "memory_is_causal", FLAG, false },
}

local function encode(self, given)
  local x = residual(self, 1, attend, given.src, nil, given.src_mask, given.src_key_padding_mask, given.is_causal)
  return residual(self, 2, feed_forward, x)
end

local function decode(self, given)
  local x = residual(self, 1, attend, given.tgt, nil, given.tgt_mask, given.tgt_key_padding_mask, given.tgt_is_causal)
  x =
    residual(self, 2, attend, x, given.memory, given.memory_mask, given.memory_key_padding_mask, given.memory_is_causal)
  return residual(self, 3, feed_forward, x)
end

local OF_AN_ENCODER_LAYER = { SOURCE, mask("src_mask"), SOURCE_PADDING, IS_CAUSAL }
define("TransformerEncoderLayer", OF_A_LAYER, with_blocks({ "self_attn" }), OF_AN_ENCODER_LAYER, encode)
define("TransformerDecoderLayer", OF_A_LAYER, with_blocks({ "self_attn", "multihead_attn" }), OF_A_DECODER, decode)

-- The stacks

--- Defines a stack of copies of a layer. Each gets the result of the one before, and the other arguments in order.
---@param name string
---@param signature moth.nn.Argument[] which starts with the layer
---@param inputs moth.nn.Argument[]
local function define_stack(name, signature, inputs)
  local function init(self, given)
    self.layers, self.num_layers = nn.ModuleList(), given.num_layers
    for _ = 1, given.num_layers do
      self.layers:append(copy(given[signature[1][1]]))
    end
    self.norm = given.norm
  end
  define(name, signature, init, inputs, function(self, given)
    local arguments = {}
    for i, argument in ipairs(inputs) do
      arguments[i] = given[argument[1]]
    end
    for _, each in ipairs(self.layers) do
      arguments[1] = each(unpack(arguments, 1, #inputs))
    end
    return self.norm and self.norm(arguments[1]) or arguments[1]
  end)
end

local NUM_LAYERS, NORM = { "num_layers", layer.DEPTH }, { "norm", MODULE, optional = true }

-- The last two arguments choose among PyTorch's fast paths, and have no effect.
define_stack("TransformerEncoder", {
  { "encoder_layer", MODULE },
  NUM_LAYERS,
  NORM,
  { "enable_nested_tensor", FLAG, true },
  { "mask_check", FLAG, true },
}, { SOURCE, mask("mask"), SOURCE_PADDING, IS_CAUSAL })
define_stack("TransformerDecoder", { { "decoder_layer", MODULE }, NUM_LAYERS, NORM }, OF_A_DECODER)

return classes
