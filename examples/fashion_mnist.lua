-- Trains a 784-256-10 network on Fashion-MNIST.
-- usage: moth examples/fashion_mnist.lua [epochs [folder of the data]]
local idx = require("idx")
local moth = require("moth")

local EPOCHS, BATCH = assert(tonumber(arg[1] or 3), "the number of epochs must be a number"), 64

local images, labels = idx.fashion_mnist("train", arg[2])
local test_images, test_labels = idx.fashion_mnist("t10k", arg[2])

moth.seed(1)
local nn = moth.nn
local model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))
local optimizer = moth.optim.Adam(model:parameters(), { lr = 1e-3 })

---@param order moth.Tensor
---@param first integer
---@return number loss
local function train_step(order, first)
  local rows = order:slice(1, first, first + BATCH - 1)
  local loss = moth.cross_entropy(model(images:index_select(1, rows)), labels:index_select(1, rows))
  loss:backward()
  optimizer:step()
  optimizer:zero_grad() -- now rather than before the next step, so that the scope frees the gradients too
  return loss:item()
end

---@return number
local function test_accuracy() return model(test_images):argmax(2):eq(test_labels):to("float32"):mean():item() end

---@param epoch integer
---@param done number from 0 to 1
---@param loss number
local function show_progress(epoch, done, loss)
  local filled = math.floor(30 * done)
  io.write(("\repoch %d/%d [%s%s] loss %.4f"):format(epoch, EPOCHS, ("#"):rep(filled), (" "):rep(30 - filled), loss))
  io.flush()
end

for epoch = 1, EPOCHS do
  local start, count, total = moth.clock(), labels:numel(), 0
  local order, steps = moth.randperm(count), math.ceil(count / BATCH)
  for step = 1, steps do
    total = total + moth.scope(train_step, order, (step - 1) * BATCH + 1)
    if step % 32 == 0 or step == steps then show_progress(epoch, step / steps, total / step) end
  end
  local seconds = moth.clock() - start
  print((", %.2f s, test accuracy %.2f%%"):format(seconds, 100 * moth.scope(moth.no_grad, test_accuracy)))
end
