--- Compiled functions: a particle step and a small network. compiled.py is its twin.
local moth = require("moth")
local timing = require("timing")

local COUNT, DT, SECONDS = 100000, 0.01, 0.5

--- No part of it is 0, or those speeds would decay to subnormal numbers, which are slow.
local g = moth.tensor({ 0.5, -9.8, 0.25 })

local work = {}

local function particle_step(x, v, dt)
  v:add_((g - 0.1 * v) * dt)
  x:add_(v * dt)
  local below = x:lt(0)
  x:copy_(moth.where(below, -x, x))
  v:copy_(moth.where(below, -0.8 * v, v))
end

---@return function
local function network()
  local nn = moth.nn
  local model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 8))
  for _, parameter in ipairs(model:parameters()) do
    parameter:requires_grad_(false)
  end
  return function(x) return model(x) end
end

function work.particles()
  local step, x, v = moth.compile(particle_step), moth.rand({ COUNT, 3 }), moth.rand({ COUNT, 3 })
  return timing.best(function() step(x, v, DT) end, SECONDS)
end

function work.network()
  local CALLS = 50
  local forward, x = moth.compile(network()), moth.rand({ 1, 64 })
  local function frame()
    for _ = 1, CALLS do
      forward(x)
    end
  end
  return timing.best(function() moth.scope(frame) end, SECONDS) / CALLS
end

--- A policy for a crowd that has another size on each of 64 frames.
---@param most integer agents
---@param how "plain"?
function work.crowd(most, how)
  local nn, FRAMES = moth.nn, 64
  local model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 4))
  local function steer(x, gain) return (model(x) * gain + x:slice(2, 1, 4)):clamp(-1, 1) end
  local all, policy = moth.rand({ most, 16 }), how and steer or moth.compile(steer)
  local function frame(i) policy(all:slice(1, 1, math.ceil(most * (FRAMES + i) / (2 * FRAMES))), i / FRAMES) end
  local function frames()
    for i = 1, FRAMES do
      moth.scope(frame, i)
    end
  end
  return timing.best(function() moth.no_grad(frames) end, SECONDS) / FRAMES
end

--- The first call of the particle step in the process, which also loads the compiler, beside a world that it can reach.
---@param tables integer
function work.first_call(tables)
  local world = { x = moth.rand({ COUNT, 3 }), v = moth.rand({ COUNT, 3 }) }
  for i = 1, tables do
    world[i] = { id = i }
  end
  collectgarbage()
  local start = moth.clock()
  moth.compile(function() particle_step(world.x, world.v, DT) end)()
  return moth.clock() - start
end

--- With a note of the requests to the host allocator in 100 warm calls.
function work.warm_call()
  local step, x, v = moth.compile(particle_step), moth.rand({ COUNT, 3 }), moth.rand({ COUNT, 3 })
  for _ = 1, 10 do
    moth.scope(step, x, v, DT)
  end
  local before, start = moth.memory().allocations, moth.clock()
  for _ = 1, 100 do
    moth.scope(step, x, v, DT)
  end
  return (moth.clock() - start) / 100, ("%d allocations"):format(moth.memory().allocations - before)
end

return work
