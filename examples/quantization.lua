-- Trains a network for int8 weights. A wrapper rounds each weight whenever an op reads it, and the gradient passes
-- straight through the rounding, to the float weight that the optimizer moves.
local moth = require("moth")

local nn = moth.nn

--- The nearest int8 values, and the size of a step, which is each row's own.
local function quantize(weight)
  local step = weight:abs():amax(-1, true):clamp(1e-12) / 127
  return (weight / step):round():to("int8"), step
end

local lib = moth.library("int8")
lib:def("fake_quantize(Tensor weight) -> Tensor")
lib:impl("fake_quantize", function(weight) return moth.mul(quantize(weight)) end)
lib:derivative("fake_quantize", { weight = function(grad) return grad end }) -- the true one is 0 almost everywhere

local Int8 = moth.wrapper({
  name = "int8",
  fallback = function(self, call)
    if call.op.tags.inplace then call:error("write to .inner, which is the float weight") end
    return moth.map(call, function(t) return self:is(t) and moth.ops.int8.fake_quantize(t.inner) or t end):forward()
  end,
})

moth.seed(1)
local x = moth.rand({ 256, 2 }) * 4 - 2
local y = (x:select(2, 1):sin() * x:select(2, 2)):unsqueeze(2)
local model = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 1))
local optimizer = moth.optim.Adam(model:parameters(), { lr = 0.03 })
model[1].weight, model[3].weight = Int8:wrap(model[1].weight), Int8:wrap(model[3].weight)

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

-- What would be shipped is the int8 values and their steps. Training has seen exactly those.
for _, layer in ipairs({ model[1], model[3] }) do
  local values, step = quantize(layer.weight.inner:detach())
  layer.weight = values * step
end
report("from int8", model(x))
