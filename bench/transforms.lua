--- Work under vmap and grad. transforms.py is its twin.
local moth = require("moth")
local timing = require("timing")

local FRAME = 20 -- ops between two readings of the clock
local a, b, weight = moth.rand({ 8, 4 }), moth.rand({ 8, 4 }), moth.rand({ 4, 4 })

local OPS = {
  add = function(x, y) return x + y end,
  broadcast = function(x) return x * weight end,
  sum = function(x) return x:sum() end,
  matmul = function(x) return x:matmul(weight) end,
  view = function(x) return x:view({ 2, 2 }) end,
}

local work = {}

--- One op on 8 examples of 4 elements, inside a vmap.
---@param name string
---@return number
function work.op(name)
  local op = OPS[name]
  local function frame(x, y)
    for _ = 1, FRAME do
      op(x, y)
    end
  end
  return moth.vmap(function(x, y)
    return timing.best(function() frame(x, y) end) / FRAME
  end)(a, b)
end

--- Entering vmap, two ops, and leaving it.
---@return number
function work.call()
  local dot = moth.vmap(function(x, y) return (x * y):sum() end)
  return timing.best(function() dot(a, b) end)
end

--- The gradient of each of 64 examples, for the network of the Fashion-MNIST example.
---@return number
function work.per_example()
  local nn = moth.nn
  local model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))
  local parameters, images, labels = model:state_dict(), moth.rand({ 64, 784 }), moth.randint(1, 10, { 64 })
  local function loss(own, image, label) return moth.cross_entropy(nn.functional_call(model, own, image), label) end
  local gradients = moth.vmap(moth.grad(loss), { false, 1, 1 })
  local function step() gradients(parameters, images, labels) end
  return timing.best(function() moth.scope(step) end)
end

return work
