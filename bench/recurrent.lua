--- Recurrent layers, and the update of the PPO example. recurrent.py is its twin. Both start from the same
--- numbers, and return a result to compare.
local moth = require("moth")
local timing = require("timing")

local work = {}

--- Numbers without a pattern, from -scale to scale.
---@param shape integer[]
---@param scale number
---@return moth.Tensor
local function wave(shape, scale)
  local t = moth.empty(shape)
  return t:copy_((moth.range(1, t:numel(), { dtype = "float64" }):square():sin() * scale):view(shape))
end

---@param module moth.nn.Module
---@param scale number
---@return moth.nn.Module module
local function filled(module, scale)
  for _, parameter in ipairs(module:parameters()) do
    parameter:detach():copy_(wave(parameter:shape(), scale))
  end
  return module
end

--- Forward and backward through one layer, whose input is as wide as its state.
---@param class string
---@param steps integer
---@param batch integer
---@param size integer
---@return number seconds, number norm of a weight's gradient
function work.layer(class, steps, batch, size)
  local model, x = filled(moth.nn[class](size, size), size ^ -0.5), wave({ steps, batch, size }, 1)
  local function pass()
    model(x):sum():backward()
    model:zero_grad()
  end
  local seconds = timing.best(function() moth.scope(pass) end)
  model(x):sum():backward()
  return seconds, model.weight_hh_l0.grad:norm():item()
end

--- One step of Adam in examples/ppo.lua, on a batch of its size.
---@return number seconds, number loss at the fifth step
function work.ppo()
  local steps, carts, width = 25, 32, 32
  local agent, numbers = filled(require("ppo.agent")(3, 2, width), 0.2), wave({ 5, steps, carts }, 1)
  local learn = agent:learner(moth.optim.Adam(agent:parameters(), { lr = 5e-3 }))
  local batch = {
    state = wave({ 1, carts, width }, 0.5),
    observations = wave({ steps, carts, 3 }, 1),
    actions = numbers[1]:gt(0):to("int64") + 1,
    log_probs = numbers[2] * 0.2 - 0.7,
    advantages = numbers[3],
    returns = numbers[4] + 1,
    alive = numbers[5]:gt(-0.9),
  }
  local loss
  for _ = 1, 5 do
    loss = learn(batch):item()
  end
  return timing.best(function() moth.scope(learn, batch) end), loss
end

return work
