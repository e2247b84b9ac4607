--- Steers one flock of the engine. Each flock has a Lua state of its own, and so its own random stream.
local moth = require("moth")

local DT = 1 / 60

--- Each flock has a temperament: how it turns its way to the target into a push.
local temperament = moth.eye(2) + 0.3 * moth.randn({ 2, 2 })

--- The two tensors are the engine's own memory.
---@param position moth.Tensor
---@param velocity moth.Tensor
---@param x number
---@param y number
---@return moth.Tensor centre
local function step(position, velocity, x, y)
  local seek = (moth.tensor({ x, y }) - position):matmul(temperament):tanh()
  local align = velocity:mean(1) - velocity
  velocity:mul_(0.98):add_((20 * seek + align + 5 * moth.randn(position:shape())) * DT)
  return position:add_(velocity * DT):mean(1)
end

return function(position, velocity, x, y) return moth.scope(step, position, velocity, x, y) end
