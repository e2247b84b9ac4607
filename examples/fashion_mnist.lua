-- Trains a 784-256-10 network on Fashion-MNIST. Under mpirun, the ranks share each batch.
local flags = require("flags")
local idx = require("idx")
local moth = require("moth")

local parser = flags.parser("Trains a 784-256-10 network on Fashion-MNIST.")
parser:argument("epochs", "How many times to go through the data.", "3", flags.integer(0))
parser:argument("data", "The folder of the data.", idx.folder)
parser:option("--checkpoint", "A .safetensors file to save after each epoch, and to go on from.")
local options = parser:parse()
local EPOCHS, BATCH, device = options.epochs, 64, options.device

local distributed = moth.distributed
local is_first = distributed.rank() == 0
if device == "cuda" then device = "cuda:" .. distributed.rank() % math.max(moth.cuda.device_count(), 1) end

---@param part "train"|"t10k"
local function read(part)
  local images, labels = idx.fashion_mnist(part, options.data)
  return images:to(device), labels:to(device)
end

local images, labels = read("train")
local test_images, test_labels = read("t10k")

moth.seed(1)
local nn = moth.nn
local model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10)):to(device)
local parameters = distributed.broadcast_module(model):parameters()
-- Where a gradient nearly cancels, Adam multiplies its rounding error by lr / eps, and that error depends on the ranks.
local optimizer = moth.optim.Adam(parameters, { lr = 1e-3, eps = 1e-7 })
local saved = { model = model, optimizer = optimizer }

local epochs_done = 0
if options.checkpoint then
  local result = distributed.load_checkpoint(options.checkpoint, saved)
  epochs_done = result or 0
  if is_first and result and result >= EPOCHS then
    print(("%s is already at epoch %d; ask for more epochs to go on"):format(options.checkpoint, result))
  end
end

---@type fun(batch: moth.Tensor): moth.Tensor the loss on this rank's rows
local train_step = moth.compile(function(batch)
  local rows = distributed.shard(batch)
  local loss = moth.cross_entropy(model(images:index_select(1, rows)), labels:index_select(1, rows))
  loss:backward()
  distributed.average_gradients(parameters, { weight = rows:numel() })
  optimizer:step()
  optimizer:zero_grad() -- now rather than before the next step, so that the scope frees the gradients too
  return loss:detach()
end)

---@return number
local function test_accuracy() return model(test_images):argmax(2):eq(test_labels):to("float32"):mean():item() end

for epoch = epochs_done + 1, EPOCHS do
  local start, steps, total, label = moth.clock(), 0, 0, ("epoch %d/%d"):format(epoch, EPOCHS)
  local order = moth.randperm(labels:numel(), { device = device })
  for batch in moth.data.batches(order, BATCH, { shuffle = false, progress = is_first and label }) do
    steps, total = steps + 1, total + moth.scope(train_step, batch):item()
  end
  local seconds = moth.clock() - start
  if options.checkpoint then distributed.save_checkpoint(options.checkpoint, saved, epoch) end
  local accuracy = is_first and 100 * moth.scope(moth.no_grad, test_accuracy)
  if accuracy then
    print(("%s: loss %.4f, %.2f s, test accuracy %.2f%%"):format(label, total / steps, seconds, accuracy))
  end
end
