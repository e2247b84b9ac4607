--- A batch of carts that each balance a pole, by the equations of Barto, Sutton and Anderson. A cart shows its
--- position, its pole's angle and its last push, but neither velocity, so a policy has to remember.
local moth = require("moth")

local cartpole = { FEATURES = 3, ACTIONS = 2 }

local GRAVITY, FORCE, DT = 9.8, 10, 0.02
local MASS, POLE_MASS, HALF_LENGTH = 1.1, 0.1, 0.5 -- the first is of both the cart and the pole
local MOST_X, MOST_ANGLE = 2.4, math.rad(12)

--- Each field has an element for each cart. `age` counts the steps of its episode, which goes on while it is `alive`.
---@alias Carts table<"x"|"v"|"angle"|"spin"|"push"|"age"|"alive", moth.Tensor>

---@param count integer
---@param device string
---@return Carts
function cartpole.new(count, device)
  local x, v, angle, spin = unpack((moth.rand({ 4, count }, { device = device }) * 0.1 - 0.05):unbind())
  local zeros = x:zeros_like()
  return { x = x, v = v, angle = angle, spin = spin, push = zeros, age = zeros, alive = zeros:eq(0) }
end

---@param carts Carts
---@return moth.Tensor carts x FEATURES
function cartpole.observe(carts) return moth.stack({ carts.x, carts.angle * 10, carts.push }, 2) end

--- Pushes each cart to the left, for action 1, or to the right. One whose episode has ended stays as it is.
---@param carts Carts
---@param actions moth.Tensor
---@return Carts
function cartpole.step(carts, actions)
  local push, sin, cos = actions:to("float32") * 2 - 3, carts.angle:sin(), carts.angle:cos()
  local drive = (FORCE * push + POLE_MASS * HALF_LENGTH * carts.spin:square() * sin) / MASS
  local turn = (GRAVITY * sin - cos * drive) / (HALF_LENGTH * (4 / 3 - POLE_MASS / MASS * cos:square()))
  local dt = carts.alive * DT
  local x, angle = carts.x + carts.v * dt, carts.angle + carts.spin * dt
  return {
    x = x,
    v = carts.v + (drive - POLE_MASS * HALF_LENGTH / MASS * turn * cos) * dt,
    angle = angle,
    spin = carts.spin + turn * dt,
    push = push,
    age = carts.age + carts.alive,
    alive = x:abs():le(MOST_X):logical_and(angle:abs():le(MOST_ANGLE)),
  }
end

--- Starts a new episode for the carts that have `ended`.
---@param carts Carts
---@param ended moth.Tensor
---@return Carts
function cartpole.restart(carts, ended)
  local fresh = cartpole.new(ended:size(1), ended:device())
  for name, field in pairs(carts) do
    fresh[name] = moth.where(ended, fresh[name], field)
  end
  return fresh
end

return cartpole
