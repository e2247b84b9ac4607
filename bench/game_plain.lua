--- The frame of examples/love as loops over FFI arrays, with the network's gradient written out. See game.lua.
local ffi = require("ffi")
local moth = require("moth")

local max, min, random, sin, sqrt, tanh = math.max, math.min, math.random, math.sin, math.sqrt, math.tanh

local MOTHS, EMBERS, BATCH, FICKLE = 2000, 100000, 125, 2
local THRUST, GUST, SPEED, SIGHT, LOOK_AHEAD = 10, 2, 1.5, 3, 0.15

local function floats(count) return ffi.new("float[?]", count) end

---@param t moth.Tensor
local function copy_of(t)
  local array = floats(t:numel())
  moth.from_pointer(array, t:shape()):copy_(t:detach())
  return array
end

local function clamp(x, limit) return max(-limit, min(limit, x)) end

---@param t moth.Tensor
local function new_parameter(t)
  local count = t:numel()
  return { count = count, value = copy_of(t), grad = floats(count), mean = floats(count), square = floats(count) }
end

---@param linear moth.nn.Module
local function new_layer(linear)
  local inputs, outputs = linear.in_features, linear.out_features
  local layer = { inputs = inputs, outputs = outputs, x = floats(inputs), dx = floats(inputs) }
  layer.weight, layer.bias = new_parameter(linear.weight), new_parameter(linear.bias)
  return layer
end

--- Sets `out` from the layer's `x`, and raises what is under `floor`.
local function forward(layer, out, floor)
  local x, weight, bias, inputs = layer.x, layer.weight.value, layer.bias.value, layer.inputs
  for row = 0, layer.outputs - 1 do
    local sum, first = bias[row], row * inputs
    for i = 0, inputs - 1 do
      sum = sum + weight[first + i] * x[i]
    end
    out[row] = max(sum, floor)
  end
end

--- Adds to the layer's gradients, and sets its `dx`, through the ReLU before it.
local function backward(layer, dout)
  local x, dx, weight, inputs = layer.x, layer.dx, layer.weight, layer.inputs
  ffi.fill(dx, 4 * inputs)
  for row = 0, layer.outputs - 1 do
    local d, first, value, grad = dout[row], row * inputs, weight.value, weight.grad
    layer.bias.grad[row] = layer.bias.grad[row] + d
    for i = 0, inputs - 1 do
      grad[first + i], dx[i] = grad[first + i] + d * x[i], dx[i] + d * value[first + i]
    end
  end
  for i = 0, inputs - 1 do
    if x[i] == 0 then dx[i] = 0 end
  end
end

local function adam(parameter, step, rate)
  local value, grad, mean, square = parameter.value, parameter.grad, parameter.mean, parameter.square
  local size, scale = rate / (1 - 0.9 ^ step), 1 / (1 - 0.999 ^ step)
  for i = 0, parameter.count - 1 do
    mean[i], square[i] = 0.9 * mean[i] + 0.1 * grad[i], 0.999 * square[i] + 0.001 * grad[i] * grad[i]
    value[i], grad[i] = value[i] - size * mean[i] / (sqrt(square[i] * scale) + 1e-8), 0
  end
end

--- Makes a copy of the world, with a new optimizer.
---@param world game.World
return function(world)
  local flock, lamps, time, wind, lessons = world.flock, world.lamps, world.time, 0, 0
  local moths, radius, lamp =
    copy_of(moth.cat({ flock.position, flock.velocity }, 2)), copy_of(flock.radius), flock.lamp:totable()
  local embers = copy_of(moth.stack({ world.embers.x, world.embers.y, world.embers.age }))
  local layers = { new_layer(flock.brain[1]), new_layer(flock.brain[3]), new_layer(flock.brain[5]) }
  local stray, out, turn = copy_of(world.embers.stray), floats(2), flock.turn

  local function steer(i)
    local x, to, state = layers[1].x, lamps[lamp[i + 1]], moths + 4 * i
    x[0], x[1] = clamp(state[0] - to[1], SIGHT), clamp(state[1] - to[2], SIGHT)
    x[2], x[3], x[4] = state[2], state[3], radius[i]
    forward(layers[1], layers[2].x, 0)
    forward(layers[2], layers[3].x, 0)
    forward(layers[3], out, -math.huge)
    return tanh(out[0]), tanh(out[1])
  end

  local function study(i)
    local sx, sy = steer(i)
    local x = layers[1].x
    local vx, vy = x[2] + (sx * THRUST + wind * GUST) * LOOK_AHEAD, x[3] + sy * THRUST * LOOK_AHEAD
    local px, py = x[0] + vx * LOOK_AHEAD, x[1] + vy * LOOK_AHEAD
    local distance = sqrt(px * px + py * py + 1e-4)
    local ux, uy, homing = px / distance, py / distance, 2 * clamp(radius[i] - distance, 1)
    local ex, ey = (vx + SPEED * uy - ux * homing) / BATCH, (vy - SPEED * ux - uy * homing) / BATCH
    local dux, duy = -SPEED * ey - homing * ex, SPEED * ex - homing * ey
    local dr = (math.abs(homing) < 2 and 2 * (ex * ux + ey * uy) or 0) - (dux * ux + duy * uy) / distance
    out[0] = (ex + (dux / distance + dr * ux) * LOOK_AHEAD) * THRUST * LOOK_AHEAD * (1 - sx * sx)
    out[1] = (ey + (duy / distance + dr * uy) * LOOK_AHEAD) * THRUST * LOOK_AHEAD * (1 - sy * sy)
    backward(layers[3], out)
    backward(layers[2], layers[3].dx)
    backward(layers[1], layers[2].dx)
  end

  local function learn()
    for i = 0, BATCH - 1 do
      study(turn * BATCH % MOTHS + i)
    end
    turn, lessons = turn + 1, lessons + 1
    for _, layer in ipairs(layers) do
      adam(layer.weight, lessons, flock.optimizer.lr)
      adam(layer.bias, lessons, flock.optimizer.lr)
    end
    for i = 1, FICKLE do
      lamp[turn * FICKLE % MOTHS + i] = turn % #lamps + 1
    end
  end

  local function fly(dt, nerves)
    for i = 0, MOTHS - 1 do
      local state, sx, sy = moths + 4 * i, steer(i)
      state[2] = clamp(state[2] + ((sx + (random() - 0.5) * nerves) * THRUST + wind * GUST) * dt, 3 * SPEED)
      state[3] = clamp(state[3] + (sy + (random() - 0.5) * nerves) * THRUST * dt, 3 * SPEED)
      state[0], state[1] = state[0] + state[2] * dt, state[1] + state[3] * dt
    end
  end

  local function rise(dt)
    for i = 0, EMBERS - 1 do
      local x, y, age = embers[i], embers[EMBERS + i], embers[2 * EMBERS + i]
      local older = age + dt / 7
      if older >= 1 then
        x, y, older = stray[i] * 0.08 + 6.1, 6.75 - (older - 1) * 7, older - 1
      else
        local vx = (sin(y * 1.7 + time * 0.9) * 0.9 + stray[i] * 0.25 + wind * 0.4) * age * 2
        x, y = x + vx * dt, y + (sin(x * 2.3 - time * 0.7) * age * 1.3 - 0.9) * dt
      end
      embers[i], embers[EMBERS + i], embers[2 * EMBERS + i] = x, y, older
    end
  end

  local function step(dt, nerves)
    time = time + dt
    wind = sin(time / 5)
    learn()
    fly(dt, nerves)
    rise(dt)
  end

  return { step = step, moths = moths, embers = embers }
end
