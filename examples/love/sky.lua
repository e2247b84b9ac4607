--- The clouds: a job far too large for one frame, written as a plain loop. The budget mode spreads it over frames.
local moth = require("moth")

local WAVES, MILLISECONDS = 600, 0.4

---@class game.Sky
---@field pixels moth.Tensor
---@field progress number from 0 to 1
---@field job thread
local Sky = { WIDTH = 256, HEIGHT = 144 }
Sky.__index = Sky

--- Adds a wave in a random direction. The finer it is, the fainter.
---@param pixels moth.Tensor
---@param fineness number
local function add_wave(pixels, fineness)
  local angle, phase = unpack((moth.rand({ 2 }) * 2 * math.pi):totable())
  local across = moth.linspace(0, fineness * math.cos(angle), Sky.WIDTH) + phase
  local down = moth.linspace(0, fineness * math.sin(angle) * 1.5, Sky.HEIGHT):unsqueeze(2)
  pixels:add_((across + down):sin(), { alpha = 0.25 / fineness ^ 0.8 })
end

---@param self game.Sky
local function paint_all(self)
  self.pixels:zero_()
  for wave = 1, WAVES do
    moth.scope(add_wave, self.pixels, 4 * 40 ^ (wave / WAVES))
    self.progress = wave / WAVES
  end
end

---@param pixels moth.Tensor
---@return game.Sky
function Sky.new(pixels)
  local self = setmetatable({ pixels = pixels }, Sky)
  self:start()
  return self
end

--- Starts on a new sky.
function Sky:start()
  local budget = require("moth.modes.budget")({ ms = MILLISECONDS })
  self.progress, self.job = 0, coroutine.create(function() moth.with(budget, paint_all, self) end)
end

--- Does one frame's share, if any is left.
function Sky:paint()
  if coroutine.status(self.job) == "suspended" then assert(coroutine.resume(self.job)) end
end

return Sky
