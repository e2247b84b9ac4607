--- Work that has gradients on. gradients.py is its twin. Each gives a number that depends on its gradients as its note.
local moth = require("moth")
local timing = require("timing")

local nn = moth.nn

--- The same elements on both sides, without a generator.
---@param shape integer[]
---@param scale number?
---@return moth.Tensor
local function wave(shape, scale)
  local count = moth.empty(shape, { device = "meta" }):numel()
  return ((moth.range(1, count):to("float64") * 0.7):sin() * (scale or 1)):to("float32"):view(shape):clone()
end

---@param model moth.nn.Module
---@return moth.nn.Module
local function with_waves(model)
  for _, parameter in ipairs(model:parameters()) do
    parameter:detach():copy_(wave(parameter:shape(), 0.2))
  end
  return model
end

--- Times `step` in a scope, after a first call that gives the number to check.
---@param step fun(): moth.Tensor
---@return number, string
local function timed(step)
  local note = ("%.3g"):format(step():item())
  local function discarded() step() end
  return timing.best(function() moth.scope(discarded) end), note
end

local work = {}

---@param rounds integer of four ops
function work.chain(rounds)
  local w, x = wave({ 4 }):requires_grad_(), wave({ 4 }, 0.5)
  local seconds, note = timed(function()
    local y = x
    for _ = 1, rounds do
      y = (y * w + x):tanh() - w
    end
    w.grad = nil
    y:sum():backward()
    return w.grad[1]
  end)
  return seconds / (4 * rounds), note
end

function work.gru(steps, batch, width)
  local of_input, of_state = with_waves(nn.Linear(width, 3 * width)), with_waves(nn.Linear(width, 3 * width))
  local inputs, first = wave({ steps, batch, width }), moth.zeros({ batch, width })
  return timed(function()
    local h, states = first, {}
    for t, x in ipairs(inputs:unbind(1)) do
      local a, b = of_input(x):chunk(3, 2), of_state(h):chunk(3, 2)
      local reset, update = (a[1] + b[1]):sigmoid(), (a[2] + b[2]):sigmoid()
      h = (1 - update) * (a[3] + reset * b[3]):tanh() + update * h
      states[t] = h
    end
    of_input:zero_grad()
    of_state:zero_grad()
    moth.stack(states):square():mean():backward()
    return of_state.weight.grad[1][1]
  end)
end

local function network(inputs, width, outputs)
  local layers = { nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, outputs) }
  return with_waves(nn.Sequential(unpack(layers)))
end

---@param how "compiled"?
---@param step function
local function made(how, step) return how and moth.compile(step) or step end

function work.training(batch, width, how)
  local model, x, target = network(8, width, 2), wave({ batch, 8 }), wave({ batch, 2 })
  local optimizer = moth.optim.Adam(model:parameters())
  return timed(made(how, function()
    moth.mse_loss(model(x), target):backward()
    optimizer:step()
    optimizer:zero_grad()
    return model[1].bias[1]
  end))
end

--- A step of the Fashion-MNIST example's network.
function work.classifier(batch, width, how)
  local model = with_waves(nn.Sequential(nn.Linear(784, width), nn.ReLU(), nn.Linear(width, 10)))
  local optimizer, x, labels = moth.optim.Adam(model:parameters()), wave({ batch, 784 }), moth.range(1, batch) % 10 + 1
  return timed(made(how, function()
    local loss = moth.cross_entropy(model(x), labels)
    loss:backward()
    optimizer:step()
    optimizer:zero_grad()
    return loss
  end))
end

function work.penalty(batch, width)
  local critic, x = network(8, width, 1), wave({ batch, 8 })
  local optimizer = moth.optim.Adam(critic:parameters())
  local slopes_at = moth.value_and_grad(function(at) return critic(at):sum() end)
  return timed(function()
    local score, slopes = slopes_at(x)
    local loss = score / batch + 10 * (slopes:norm(2, 2) - 1):square():mean()
    loss:backward()
    optimizer:step()
    optimizer:zero_grad()
    return loss
  end)
end

--- A chain of springs, written with writes through views.
function work.springs(steps, points)
  local stiffness, start = moth.tensor(3):requires_grad_(), wave({ points })
  return timed(function()
    local x, v, path = start, moth.zeros({ points }), moth.zeros({ steps, points })
    for t = 1, steps do
      local pull, force = (x:slice(1, 2) - x:slice(1, 1, -2)) * stiffness, moth.zeros({ points })
      force:slice(1, 1, -2):add_(pull)
      force:slice(1, 2):sub_(pull)
      v = v + force * 0.01
      x = x + v * 0.01
      path[t] = x
    end
    stiffness.grad = nil
    path:square():mean():backward()
    return stiffness.grad
  end)
end

--- The gradient of such a chain's final energy, by `moth.grad`.
---@param how "compiled"|"traced"|nil
function work.rollout(steps, points, how)
  local stiffness, start = moth.tensor(3), wave({ points })
  local gradient = moth.grad(function(k)
    local x, v = start, moth.zeros({ points })
    for _ = 1, steps do
      local pull = (x:slice(1, 2) - x:slice(1, 1, -2)) * k
      v = v + (pull:pad({ 0, 1 }) - pull:pad({ 1, 0 })) * 0.01
      x = x + v * 0.01
    end
    return x:square():sum()
  end)
  local run = how == "traced" and moth.trace(gradient, stiffness) or made(how --[[@as "compiled"?]], gradient)
  return timed(function() return run(stiffness) end)
end

local Block = nn.Module:extend("Block")

function Block:init(width)
  self.first_norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
  self.second_norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
end

function Block:forward(x)
  local heads =
    self.qkv(self.first_norm(x)):view({ x:size(1), x:size(2), 3, 4, -1 }):permute({ 3, 1, 4, 2, 5 }):unbind(1)
  local attended = moth.scaled_dot_product_attention(heads[1], heads[2], heads[3], { is_causal = true })
  x = x + self.out(attended:transpose(2, 3):reshape(x:shape()))
  return x + self.down(self.up(self.second_norm(x)):gelu())
end

---@return fun(): moth.Tensor step
local function transformer(batch, length, width, depth)
  local model = nn.Sequential(nn.Embedding(512, width))
  for _ = 1, depth do
    model:append(Block(width))
  end
  model:append(nn.LayerNorm(width))
  model:append(nn.Linear(width, 512))
  local optimizer, tokens = moth.optim.Adam(with_waves(model):parameters()), moth.range(1, batch * length) * 7 % 512 + 1
  return function()
    local loss = moth.cross_entropy(model(tokens:view({ batch, length })):flatten(1, 2), tokens:flip(1))
    loss:backward()
    optimizer:step()
    optimizer:zero_grad()
    return loss
  end
end

function work.transformer(...) return timed(transformer(...)) end

--- The peak of the bytes in tensors over some steps, with the model and the optimizer's state.
function work.transformer_peak(...)
  local step = transformer(...)
  local note = ("%.3g"):format(moth.scope(function() return step():item() end))
  for _ = 1, 5 do
    moth.scope(function() step() end)
  end
  return moth.memory().peak_bytes, note
end

--- The peak of the process's memory.
function work.long_peak(count)
  local w, y = moth.full({ 4 }, 0.5):requires_grad_(), moth.ones({ 4 })
  for _ = 1, count / 4 do
    y = (y * w + 1):tanh() - w
  end
  y:sum():backward()
  local status = assert(io.open("/proc/self/status")):read("*a")
  return 1024 * status:match("VmHWM:%s*(%d+)")
end

return work
