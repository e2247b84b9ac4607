--- A frame of examples/love, without LÖVE. Its peer is the same work in plain LuaJIT, in game_plain.lua.
local here = arg[0]:match("^(.*/)") or "./"
local folder = here .. "../examples/love/"
package.path = folder .. "?.lua;" .. package.path

local World = require("world")
local ffi = require("ffi")
local moth = require("moth")
local timing = require("timing")

local DT = 1 / 60

---@param bytes integer
---@return { getFFIPointer: function }
local function new_buffer(bytes)
  local memory = ffi.new("char[?]", bytes)
  return { getFFIPointer = function() return ffi.cast("void *", memory) end }
end

--- The world once its sky is painted, which the game does in slices of a fixed time.
---@return game.World
local function new_world()
  local buffers = {
    moths = new_buffer(World.MOTH_BYTES),
    embers = new_buffer(World.EMBER_BYTES),
    sky = new_buffer(4 * World.SKY_WIDTH * World.SKY_HEIGHT),
  }
  local world = World.new(buffers, moth.load(folder .. "brain.safetensors"), dofile(folder .. "nerves.lua"))
  repeat
    world:step(DT)
  until world.sky.progress == 1
  return world
end

local work = {}

function work.frame()
  local world = new_world()
  return timing.best(function() world:step(DT) end)
end

--- It starts from a copy of Moth's world, and fails unless the two then agree.
function work.plain_frame()
  local world = new_world()
  local plain = require("game_plain")(world)
  world.mode:update({ ops = {} }) -- the two draw different random numbers
  world.flock.optimizer = moth.optim.Adam(world.flock.brain:parameters(), { lr = world.flock.optimizer.lr })
  for _ = 1, 5 do
    world:step(DT)
    plain.step(DT, 0)
  end
  local function agree(ours, floats)
    local theirs = moth.from_pointer(floats, ours:shape())
    assert((ours - theirs):abs():gt(1e-3):sum():item() < 10, "the plain frame does other work")
  end
  agree(moth.cat({ world.flock.position, world.flock.velocity }, 2), plain.moths)
  agree(moth.stack({ world.embers.x, world.embers.y, world.embers.age }), plain.embers)
  return timing.best(function() plain.step(DT, 0.8) end)
end

return work
