--- The fire's embers, stepped by one compiled function in the buffer that LÖVE draws them from.
local moth = require("moth")

local FIRE_X, FIRE_Y, LIFE = 6.1, 6.75, 7

---@class game.Embers
---@field x moth.Tensor
---@field y moth.Tensor
---@field age moth.Tensor from 0 to 1
---@field stray moth.Tensor how each drifts from the others
local Embers = { COUNT = 100000, FIRE_X = FIRE_X, FIRE_Y = FIRE_Y }
Embers.__index = Embers

--- Its ops fuse into one loop over the embers.
local rise = moth.compile(function(x, y, age, stray, time, wind, dt)
  local vx = ((y * 1.7 + time * 0.9):sin() * 0.9 + stray * 0.25 + wind * 0.4) * age * 2
  local vy = (x * 2.3 - time * 0.7):sin() * age * 1.3 - 0.9
  local older = age + dt / LIFE
  local is_out = older:ge(1)
  x:copy_(moth.where(is_out, stray * 0.08 + FIRE_X, x + vx * dt))
  y:copy_(moth.where(is_out, FIRE_Y - (older - 1) * LIFE, y + vy * dt))
  age:copy_(moth.where(is_out, older - 1, older))
end)

---@param state moth.Tensor three rows: x, y and age. A loop over whole rows is faster than one over structs.
---@return game.Embers
function Embers.new(state)
  local x, y, age = unpack(state:unbind())
  return setmetatable({
    x = x:fill_(FIRE_X),
    y = y:fill_(100), -- out of sight, until the fire first gives each off
    age = age:copy_(moth.rand({ Embers.COUNT })),
    stray = moth.randn({ Embers.COUNT }),
  }, Embers)
end

---@param time number
---@param wind number
---@param dt number
function Embers:rise(time, wind, dt) rise(self.x, self.y, self.age, self.stray, time, wind, dt) end

return Embers
