--- All of a frame's tensor work. It draws nothing, and needs of LÖVE only buffers with `getFFIPointer`.
-- The world is 12.8 wide and 7.2 high, and y points down.
local Embers = require("embers")
local Flock = require("flock")
local Sky = require("sky")
local moth = require("moth")

---@class game.World
---@field flock game.Flock
---@field embers game.Embers
---@field sky game.Sky
---@field mode moth.Mode is on while the moths steer
---@field lamps number[][] x and y of each
---@field time number
---@field wind number
local World = {
  MOTH_BYTES = Flock.COUNT * 4 * 4,
  EMBER_BYTES = Embers.COUNT * 3 * 4,
  SKY_WIDTH = Sky.WIDTH,
  SKY_HEIGHT = Sky.HEIGHT,
}
World.__index = World

--- A tensor over the floats in one of LÖVE's buffers, which it keeps alive.
---@param buffer { getFFIPointer: function }
---@param shape integer[]
---@return moth.Tensor
local function borrow(buffer, shape) return moth.from_pointer(buffer:getFFIPointer(), shape, { owner = buffer }) end

---@param buffers { moths: any, embers: any, sky: any }
---@param weights table<string, moth.Tensor>
---@param mode moth.Mode
---@return game.World
function World.new(buffers, weights, mode)
  return setmetatable({
    flock = Flock.new(borrow(buffers.moths, { Flock.COUNT, 4 }), weights),
    embers = Embers.new(borrow(buffers.embers, { 3, Embers.COUNT })),
    sky = Sky.new(borrow(buffers.sky, { Sky.HEIGHT, Sky.WIDTH })),
    mode = mode,
    lamps = { { 2.4, 4.7 }, { 10.7, 1.9 }, { 9.3, 5 } },
    time = 0,
    wind = 0,
  }, World)
end

---@param x number
---@param y number
function World:hold_lamp(x, y) self.lamps[1] = { x, y } end

---@param dt number
function World:steer(dt) moth.with(self.mode, self.flock.fly, self.flock, self.lamps, self.wind, dt) end

--- Raises if the mode cannot steer, before a NaN of its making gets into the flock.
function World:try_mode()
  local velocity = moth.with(self.mode, self.flock.think, self.flock, self.lamps, self.wind, 1)
  if not velocity:isfinite():all():item() then error("the steering is not finite", 0) end
  self:steer(0)
end

---@param self game.World
---@param dt number
local function advance(self, dt)
  self.flock:learn(self.lamps, self.wind)
  self:steer(dt)
  self.embers:rise(self.time, self.wind, dt)
  self.sky:paint()
end

--- The scope frees the frame's tensors as it ends, so the next frame reuses their memory.
---@param dt number
function World:step(dt)
  self.time = self.time + dt
  self.wind = math.sin(self.time / 5)
  moth.scope(advance, self, dt)
end

return World
