--- The moths. One small network steers them all, and learns in flight to circle a lamp: the gradient comes straight
--- through the physics. It does not sense the wind, so it has to keep learning as that turns.
local moth = require("moth")

local nn = moth.nn

local THRUST, GUST, SPEED, SIGHT = 10, 2, 1.5, 3
local LOOK_AHEAD, BATCH, LAMPS, FICKLE = 0.15, 125, 3, 2

---@class game.Flock
---@field position moth.Tensor
---@field velocity moth.Tensor
---@field radius moth.Tensor at which each moth likes to circle
---@field lamp moth.Tensor the one that each moth is drawn to
---@field brain moth.nn.Module
---@field weights table<string, moth.Tensor> the brain's elements, unknown to autograd
---@field optimizer moth.optim.Optimizer
---@field lesson moth.Graph? traced at the first turn
---@field turn integer counts the lessons
---@field loss number of the last lesson
local Flock = { COUNT = 2000 }
Flock.__index = Flock

---@param state moth.Tensor a row of x, y, vx and vy for each moth
---@param weights table<string, moth.Tensor>? random ones unless given
---@return game.Flock
function Flock.new(state, weights)
  local self = setmetatable({
    position = state:slice(2, 1, 2):copy_(moth.rand({ Flock.COUNT, 2 }) * moth.tensor({ 12.8, 7.2 })),
    velocity = state:slice(2, 3, 4):zero_(),
    radius = 0.55 + 1.1 * moth.rand({ Flock.COUNT, 1 }) ^ 1.5,
    lamp = moth.randint(1, LAMPS, { Flock.COUNT }),
    turn = 0,
  }, Flock)
  self:forget()
  if weights then self.brain:load_state_dict(weights) end
  return self
end

--- Starts again with a network that knows nothing.
function Flock:forget()
  self.brain = nn.Sequential(nn.Linear(5, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 2), nn.Tanh())
  self.optimizer = moth.optim.Adam(self.brain:parameters(), { lr = 2e-3 })
  self.weights, self.lesson = self.brain:state_dict(), nil
end

--- What the moths from `first` to `last` sense: a row of their offset from their lamp, their velocity and their radius.
---@param lamps number[][]
---@param first integer
---@param last integer
---@return moth.Tensor
function Flock:sense(lamps, first, last)
  local lamp = moth.tensor(lamps):index_select(1, self.lamp:slice(1, first, last))
  local offset = (self.position:slice(1, first, last) - lamp):clamp(-SIGHT, SIGHT)
  return moth.cat({ offset, self.velocity:slice(1, first, last), self.radius:slice(1, first, last) }, 2)
end

---@param velocity moth.Tensor
---@param steering moth.Tensor
---@param wind number
---@param dt number
---@return moth.Tensor
local function accelerated(velocity, steering, wind, dt)
  return velocity + (steering * THRUST + moth.tensor({ GUST, 0 }) * wind) * dt
end

--- The velocities after `dt`.
---@param lamps number[][]
---@param wind number
---@param dt number
---@return moth.Tensor
function Flock:think(lamps, wind, dt)
  local steering = moth.no_grad(self.brain.forward, self.brain, self:sense(lamps, 1, Flock.COUNT))
  return accelerated(self.velocity, steering, wind, dt)
end

---@param lamps number[][]
---@param wind number
---@param dt number
function Flock:fly(lamps, wind, dt)
  self.velocity:copy_(self:think(lamps, wind, dt):clamp(-3 * SPEED, 3 * SPEED))
  self.position:add_(self.velocity, { alpha = dt })
end

--- Flies some moths a little way in thought, and gives how far off their circles they end.
---@return moth.Tensor
local function miss(brain, weights, senses, wind)
  local offset, velocity, radius = unpack(senses:split(2, 2))
  velocity = accelerated(velocity, nn.functional_call(brain, weights, senses), wind, LOOK_AHEAD)
  offset = offset + velocity * LOOK_AHEAD
  local distance = (offset:square():sum(2, true) + 1e-4):sqrt()
  local outward = offset / distance
  local around = outward:flip(2) * moth.tensor({ -SPEED, SPEED })
  local homing = (radius - distance):clamp(-1, 1) * 2
  return moth.mse_loss(velocity, around + outward * homing)
end

--- A graph that gives the miss and its gradient for each weight. Both passes replay as one native call.
---@return moth.Graph
local function lesson_for(brain, weights, senses)
  return moth.trace(moth.value_and_grad(function(...) return miss(brain, ...) end), weights, senses, 0)
end

--- Corrects the network by a lesson of the next few moths.
---@param lamps number[][]
---@param wind number
function Flock:learn(lamps, wind)
  local first = self.turn * BATCH % Flock.COUNT + 1
  local senses = self:sense(lamps, first, first + BATCH - 1)
  self.lesson = self.lesson or lesson_for(self.brain, self.weights, senses)
  local loss, gradients = self.lesson(self.weights, senses, wind)
  for name, parameter in self.brain:named_parameters() do
    parameter.grad = gradients[name]
  end
  self.optimizer:step()
  self.optimizer:zero_grad()
  self.turn, self.loss = self.turn + 1, loss:item()
  local fickle = self.turn * FICKLE % Flock.COUNT + 1 -- and a few take a fancy to another lamp
  self.lamp:slice(1, fickle, fickle + FICKLE - 1):fill_(self.turn % LAMPS + 1)
end

return Flock
