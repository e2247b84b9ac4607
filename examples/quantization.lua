-- Trains a network for 4-bit weights. A wrapper rounds each weight whenever an op reads it, and the gradient passes
-- straight through the rounding, to the float weight that the optimizer moves.
local moth = require("moth")
local quantized = require("moth.wrappers.quantized")

local nn = moth.nn

local lib = moth.library("training")
lib:def("fake_quantize(Tensor weight) -> Tensor")
lib:impl("fake_quantize", function(weight) return quantized:from(weight, { bits = 4 }):clone() end)
lib:derivative("fake_quantize", { weight = function(grad) return grad end }) -- the true one is 0 almost everywhere

local Rounded = moth.wrapper({
  name = "rounded",
  fallback = function(self, call)
    if call.op.tags.inplace then call:error("write to .inner, which is the float weight") end
    local function rounded(t) return self:is(t) and moth.ops.training.fake_quantize(t.inner) or t end
    return moth.map(call, rounded):forward()
  end,
})

moth.seed(1)
local x = moth.rand({ 256, 2 }) * 4 - 2
local y = (x:select(2, 1):sin() * x:select(2, 2)):unsqueeze(2)
local model = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 1))
local optimizer = moth.optim.Adam(model:parameters(), { lr = 0.03 })
model[1].weight, model[3].weight = Rounded:wrap(model[1].weight), Rounded:wrap(model[3].weight)

local function report(what, outputs) print(("%s: loss %.5f"):format(what, moth.mse_loss(outputs, y):item())) end

report("untrained", model(x))
for _ = 1, 200 do
  moth.scope(function()
    moth.mse_loss(model(x), y):backward()
    optimizer:step()
    optimizer:zero_grad()
  end)
end
report("trained", model(x))

-- What is shipped is the quantised model. Training has seen exactly its weights.
model[1].weight, model[3].weight = model[1].weight.inner, model[3].weight.inner
report("in 4 bits", quantized:convert(model, { bits = 4 })(x))
