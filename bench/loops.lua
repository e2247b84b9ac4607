--- Simulation loops, written as a user would write them. loops.py, jitted.py and loops.c are its twins. Each gives a
--- number that depends on its results as its note.
local ffi = require("ffi")
local moth = require("moth")
local timing = require("timing")

local DT, SOFTENING = 0.01, 0.01

--- What runs the fused loops: generated C, or the block executor alone.
---@alias bench.Executor "generated"|"blocks"

--- Chooses the executor, and calls `fn` until its loops are planned and compiled.
---@param executor bench.Executor
---@param fn function
local function warm_up(executor, fn)
  assert(executor == "generated" or executor == "blocks", "the executor must be 'generated' or 'blocks'")
  moth.configure({ cc = executor == "generated" and "cc" })
  for _ = 1, 5 do
    moth.scope(fn)
  end
  moth.wait_for_loops()
end

--- Elements from -1 to 1 that look random, and are the same on all sides.
---@param shape integer[]
---@param rate number another gives other elements
---@return moth.Tensor
local function scattered(shape, rate)
  local count = moth.empty(shape, { device = "meta" }):numel()
  return (moth.range(1, count):to("float64"):square() * rate):sin():to("float32"):view(shape):clone()
end

---@param t moth.Tensor
---@return number
local function mean_square(t) return t:to("float64"):square():mean():item() end

--- Times `fn` in a scope. The note is of what it returns once it is warm.
---@param executor bench.Executor
---@param fn fun(): moth.Tensor
---@return number, string
local function timed(executor, fn)
  local function discarded() fn() end
  warm_up(executor, discarded)
  local note = ("%.4g"):format(mean_square(fn()))
  return timing.best(function() moth.scope(discarded) end), note
end

local work = {}

--- A loop of loops.c.
---@param build string the folder of the build
---@param name string
---@param size integer
function work.in_c(build, name, size) return timing.printed_by(("%s/bench/loops %s %d"):format(build, name, size)) end

--- Times the particle step of compiled.lua. The note is of the first step from the starting state.
---@param executor bench.Executor
---@param x moth.Tensor
---@param v moth.Tensor
---@return number, string
local function time_particles(executor, x, v)
  local g = moth.tensor({ 0.5, -9.8, 0.25 })
  local step = moth.compile(function()
    v:add_((g - 0.1 * v) * DT)
    x:add_(v * DT)
    local below = x:lt(0)
    x:copy_(moth.where(below, -x, x))
    v:copy_(moth.where(below, -0.8 * v, v))
  end)
  warm_up(executor, step)
  x:copy_(scattered(x:shape(), 0.7))
  v:copy_(scattered(v:shape(), 0.3))
  step()
  local note = ("%.4g"):format(mean_square(x) * mean_square(v))
  return timing.best(function() moth.scope(step) end), note
end

---@param count integer
---@param executor bench.Executor
function work.particles(count, executor)
  return time_particles(executor, moth.zeros({ count, 3 }), moth.zeros({ count, 3 }))
end

--- The particles lie in a host's array of 32-byte structs.
---@param count integer
---@param executor bench.Executor
function work.structs(count, executor)
  local all = ffi.new(ffi.typeof("$[?]", ffi.typeof("struct { float x[3], v[3], mass; int32_t id; }")), count)
  local function field(offset)
    local layout = { dtype = "float32", byte_strides = { 32, 4 }, owner = all }
    return moth.from_pointer(ffi.cast("float *", all) + offset, { count, 3 }, layout)
  end
  return time_particles(executor, field(0), field(3))
end

--- A step of diffusion on a square grid, into a second one.
---@param size integer
---@param executor bench.Executor
function work.stencil(size, executor)
  local function inner(t, down, right) return t:slice(1, 2 + down, down - 2):slice(2, 2 + right, right - 2) end
  local diffuse = moth.compile(function(u, out)
    local centre = inner(u, 0, 0)
    local around = inner(u, -1, 0) + inner(u, 1, 0) + inner(u, 0, -1) + inner(u, 0, 1)
    inner(out, 0, 0):copy_(centre + 0.2 * (around - 4 * centre))
    return out
  end)
  local u, out = scattered({ size, size }, 0.7), moth.zeros({ size, size })
  return timed(executor, function() return diffuse(u, out) end)
end

--- The acceleration of each body by all the others.
---@param x moth.Tensor
---@param masses moth.Tensor
---@return moth.Tensor
local function gravity(x, masses)
  local offsets = x:unsqueeze(1) - x:unsqueeze(2)
  local inverse = (offsets:square():sum(3) + SOFTENING):rsqrt()
  return (offsets * (masses * inverse * inverse * inverse):unsqueeze(3)):sum(2)
end

--- Gravity, or the gradient by the positions of the sum of its squares, compiled, on `count` bodies.
---@param count integer
---@param is_gradient boolean
---@return fun(): moth.Tensor
local function on_bodies(count, is_gradient)
  local function loss(x, masses) return gravity(x, masses):square():sum() end
  local compiled = moth.compile(is_gradient and moth.grad(loss) or gravity)
  local x, masses = scattered({ count, 3 }, 0.7), (scattered({ count }, 0.3) + 2) / count
  return function() return compiled(x, masses) end
end

---@param count integer
---@param executor bench.Executor
function work.gravity(count, executor) return timed(executor, on_bodies(count, false)) end

---@param count integer
---@param executor bench.Executor
function work.gravity_gradient(count, executor) return timed(executor, on_bodies(count, true)) end

--- The peak of the memory in tensors, for gravity with its gradient.
---@param count integer
---@param executor bench.Executor
function work.gravity_peak(count, executor)
  local gradient = on_bodies(count, true)
  warm_up(executor, gradient)
  assert(mean_square(gradient()) > 0)
  return moth.memory().peak_bytes
end

--- How each boid steers, in two dimensions: towards its neighbours, along with them, and away from the closest.
---@param count integer
---@param executor bench.Executor
function work.boids(count, executor)
  local steer = moth.compile(function(x, v)
    local offsets = x:unsqueeze(1) - x:unsqueeze(2)
    local squared = offsets:square():sum(3, true)
    local near = squared:lt(0.04):to("float32")
    local neighbours = near:sum(2)
    local cohesion = (near * offsets):sum(2) / neighbours
    local alignment = (near * v):sum(2) / neighbours - v
    local separation = (near / (squared + SOFTENING) * offsets):sum(2)
    return cohesion + 0.5 * alignment - 0.01 * separation
  end)
  local x, v = scattered({ count, 2 }, 0.7), scattered({ count, 2 }, 0.3)
  return timed(executor, function() return steer(x, v) end)
end

--- The gradient, by their stiffness, of a loss on a chain of springs after some steps.
---@param steps integer
---@param points integer
---@param how "plain"|"traced"
---@param executor bench.Executor
function work.springs(steps, points, how, executor)
  local stiffness, start = moth.tensor(3), scattered({ points }, 0.7)
  local gradient = moth.grad(function(k)
    local last = moth.scan(function(state)
      local pull = (state.x:slice(1, 2) - state.x:slice(1, 1, -2)) * k
      local v = state.v + (pull:pad({ 0, 1 }) - pull:pad({ 1, 0 })) * DT
      return { x = state.x + v * DT, v = v }
    end, { x = start, v = moth.zeros({ points }) }, steps)
    return last.x:square():sum()
  end)
  local run = how == "traced" and moth.trace(gradient, stiffness) or gradient
  return timed(executor, function() return run(stiffness) end)
end

--- The distances between two sets of points in space, outside any compiled function.
---@param count integer
---@param executor bench.Executor
function work.cdist(count, executor)
  local a, b = scattered({ count, 3 }, 0.7), scattered({ count, 3 }, 0.3)
  return timed(executor, function() return moth.cdist(a, b) end)
end

return work
