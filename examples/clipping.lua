-- Per-example gradient clipping: no one example can move the model far. Here a few targets are wildly wrong, which
-- ruins a plain fit and barely shows in a clipped one.
local moth = require("moth")
local nn = moth.nn

moth.seed(1)
local inputs = moth.randn({ 256, 3 })
local truth = inputs:matmul(moth.tensor({ { 1 }, { -2 }, { 3 } }))
local targets = truth + moth.rand({ 256, 1 }):lt(0.05) * 500

local model = nn.Linear(3, 1)

local function loss(parameters, x, y) return moth.mse_loss(nn.functional_call(model, parameters, x), y) end

--- The gradient of one example, scaled down to a norm of `limit` if it is longer.
local function clipped(parameters, x, y, limit)
  local gradient, squares = moth.grad(loss)(parameters, x, y), moth.zeros({})
  for _, part in pairs(gradient) do
    squares = squares + part:square():sum()
  end
  local scale = (limit / squares:sqrt()):clamp(nil, 1)
  return moth.map(gradient, function(part) return part * scale end)
end

local per_example = moth.vmap(clipped, { false, 1, 1, false })

for _, limit in ipairs({ math.huge, 1 }) do
  local parameters = moth.map(model:state_dict(), moth.clone)
  for _ = 1, 100 do
    for name, gradients in pairs(per_example(parameters, inputs, targets, limit)) do
      parameters[name]:sub_(gradients:mean(1), { alpha = 0.2 })
    end
  end
  print(("limit %g: error %.4f"):format(limit, loss(parameters, inputs, truth):item()))
end
