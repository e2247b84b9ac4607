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
---@field optimizer moth.optim.Optimizer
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
end

--- Where the moths from `first` to `last` see themselves, relative to their lamps, and their velocities after `dt`.
---@param lamps number[][]
---@param wind number
---@param dt number
---@param first integer
---@param last integer
---@return moth.Tensor offset
---@return moth.Tensor velocity
function Flock:think(lamps, wind, dt, first, last)
  local lamp = moth.tensor(lamps):index_select(1, self.lamp:slice(1, first, last))
  local offset = (self.position:slice(1, first, last) - lamp):clamp(-SIGHT, SIGHT)
  local velocity = self.velocity:slice(1, first, last)
  local steering = self.brain(moth.cat({ offset, velocity, self.radius:slice(1, first, last) }, 2))
  return offset, velocity + (steering * THRUST + moth.tensor({ wind * GUST, 0 })) * dt
end

---@param lamps number[][]
---@param wind number
---@param dt number
function Flock:fly(lamps, wind, dt)
  local _, velocity = moth.no_grad(self.think, self, lamps, wind, dt, 1, Flock.COUNT)
  self.velocity:copy_(velocity:clamp(-3 * SPEED, 3 * SPEED))
  self.position:add_(self.velocity, { alpha = dt })
end

--- Flies the next few moths a little way in thought, and corrects the network by how far off their circles they end.
---@param lamps number[][]
---@param wind number
function Flock:learn(lamps, wind)
  local first = self.turn * BATCH % Flock.COUNT + 1
  local last = first + BATCH - 1
  local offset, velocity = self:think(lamps, wind, LOOK_AHEAD, first, last)
  offset = offset + velocity * LOOK_AHEAD
  local distance = (offset:square():sum(2, true) + 1e-4):sqrt()
  local outward = offset / distance
  local around = outward:flip(2) * moth.tensor({ -SPEED, SPEED })
  local homing = (self.radius:slice(1, first, last) - distance):clamp(-1, 1) * 2
  local loss = moth.mse_loss(velocity, around + outward * homing)
  loss:backward()
  self.optimizer:step()
  self.optimizer:zero_grad()
  self.turn, self.loss = self.turn + 1, loss:item()
  local fickle = self.turn * FICKLE % Flock.COUNT + 1 -- and a few take a fancy to another lamp
  self.lamp:slice(1, fickle, fickle + FICKLE - 1):fill_(self.turn % LAMPS + 1)
end

return Flock
