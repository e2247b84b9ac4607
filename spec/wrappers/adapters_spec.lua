--- The examples whose wrappers stand in for a layer's weight.
local helpers = require("spec.support.helpers")
local moth = require("moth")

package.path = "examples/?.lua;" .. package.path
local GPT2, LoRA = require("gpt2.model"), require("gpt2.lora")

local close = helpers.close

describe("LoRA over a small GPT-2", function()
  local config = { n_embd = 8, n_head = 2, n_layer = 2, n_positions = 8, vocab_size = 11, layer_norm_epsilon = 1e-5 }
  local ids = helpers.ints({ { 3, 1, 4, 1, 5, 9 } })

  it("has the loss of predicting token by token", function()
    local model = GPT2(config):requires_grad_(false)
    local cache, total = model:new_cache(1, 5), 0
    for i = 1, 5 do
      total = total + moth.cross_entropy(model(ids:narrow(2, i, 1), cache), ids:select(2, i + 1)):item()
    end
    close(total / 5, model:loss(ids))
  end)

  it("starts as the model was, trains the thin matrices alone, and merges", function()
    moth.seed(1)
    local model = GPT2(config):requires_grad_(false)
    local layer, before = model.h[1].attn.c_attn, model:loss(ids):item()
    local frozen, trained = layer.weight:clone(), LoRA.adapt(model, "c_attn$", 2, 4)
    close({ 4, before }, { #trained, model:loss(ids) })
    local optimizer = moth.optim.Adam(trained, { lr = 0.05 })
    for _ = 1, 10 do
      model:loss(ids):backward()
      optimizer:step()
      optimizer:zero_grad()
    end
    local after = model:loss(ids):item()
    assert.is_true(after < 0.8 * before)
    close(frozen, layer.weight.inner, 0)
    helpers.raises(function() layer.weight:zero_() end, "zero_", "merge it first")
    layer.weight = LoRA.merged(layer.weight)
    close(after, model:loss(ids))
  end)
end)

describe("the example of 4-bit weights", function()
  it("learns through the rounding, and its quantised model gives the same loss", function()
    local output, status = helpers.launch({ "examples/quantization.lua" })
    assert.equal(0, status, output)
    local untrained, trained, shipped =
      output:match("untrained: loss (%S+)\ntrained: loss (%S+)\nin 4 bits: loss (%S+)")
    assert.is_true(tonumber(trained) < tonumber(untrained) / 50, output)
    assert.near(tonumber(trained), tonumber(shipped), 2e-5) -- two units in the last digit printed
  end)
end)
