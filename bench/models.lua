--- Whole models. models.py is its twin.
local moth = require("moth")
local timing = require("timing")

local work = {}

function work.cnn_epoch()
  local CNN, idx = require("cnn.model"), require("idx")
  local images, labels = idx.fashion_mnist("train")
  local model = CNN()
  local optimizer = moth.optim.Adam(model:parameters(), { lr = 3e-3 })
  local function step(rows)
    local x = images:index_select(1, rows):view({ -1, 1, 28, 28 })
    moth.cross_entropy(model(x), labels:index_select(1, rows)):backward()
    optimizer:step()
    optimizer:zero_grad()
  end
  local start = moth.clock()
  for _, rows in ipairs(moth.randperm(labels:numel()):split(64)) do
    moth.scope(step, rows)
  end
  local seconds, guesses = moth.clock() - start, {}

  images, labels = idx.fashion_mnist("t10k")
  for i, x in ipairs(images:view({ -1, 1, 28, 28 }):split(100)) do
    guesses[i] = moth.scope(moth.no_grad, model, x):argmax(2)
  end
  local accuracy = 100 * moth.cat(guesses):eq(labels):sum():item() / labels:numel()
  assert(accuracy >= 85, "the accuracy is only " .. accuracy)
  return seconds, ("%.1f%%"):format(accuracy)
end

--- 32 greedy tokens after a prompt of 11, whose time counts too.
function work.gpt2()
  local GPT2, generate = require("gpt2.model"), require("text.generate")
  local folder, bytes, last = GPT2.download(), 0, nil
  local prompt =
    require("text.tokenizer").from_pretrained(folder):encode("Once upon a time, there was a little moth who")
  local model = GPT2.from_pretrained(folder)
  local seconds = timing.best(function()
    for id in generate(model, prompt, { tokens = 32 }) do
      last = id
    end
  end)
  assert(last == 314 + 1, "the last token is " .. last)

  for _, parameter in ipairs(model:parameters()) do
    bytes = bytes + parameter:numel() * parameter:element_size()
  end
  local peak = 1024 * require("hub").read("/proc/self/status"):match("VmHWM:%s*(%d+)")
  return seconds / 32, ("peak memory %.2f times the weights"):format(peak / bytes)
end

function work.resnet18()
  local ResNet18 = require("resnet.model")
  local model, x = ResNet18.from_pretrained(ResNet18.download()), moth.randn({ 1, 3, 224, 224 })
  return timing.best(function() moth.scope(model, x) end, 2)
end

-- Compiled inference. The peer is ONNX Runtime, on the same ONNX file, and the note is a result's mean magnitude.

--- From -0.5 to 0.5, and the same in both twins.
---@param batch integer
---@param size integer
local function images(batch, size)
  local steps = moth.range(1, batch * 3 * size * size, { dtype = "int64" })
  return ((steps * steps % 1009):to("float32") / 1009 - 0.5):view({ batch, 3, size, size })
end

--- Writes a model of images as an ONNX file, beside the downloaded ones.
---@param name string
---@param model fun(x: moth.Tensor): moth.Tensor
---@return string path
local function exported(name, model, x)
  local path = ("%s/../../%s.onnx"):format(require("resnet.model").download(), name)
  moth.save(path, moth.trace(model, x))
  return path
end

---@param way? "traced" for a model from an ONNX file
---@return number, number
local function infer(way, model, ...)
  local compiled, inputs = way and require("moth.onnx").trace(model) or moth.compile(model), { ... }
  local function call() compiled(unpack(inputs)) end
  for _ = 1, 5 do
    moth.scope(moth.no_grad, call)
  end
  return timing.best(function() moth.scope(moth.no_grad, call) end, 1.5), compiled(...):abs():mean():item()
end

function work.compiled_resnet18(batch, size)
  local ResNet18 = require("resnet.model")
  local model, x = ResNet18.from_pretrained(ResNet18.download()), images(batch, size)
  exported("resnet18", model, x)
  return infer(nil, model, x)
end

--- MobileNetV2 (Sandler et al., 2018) with random weights, and without the batch norms, which exporters fold away.
local function mobilenet_v2()
  local function conv(inputs, outputs, size, stride, groups)
    local depth = inputs / groups
    local weight = moth.randn({ outputs, depth, size, size }) * math.sqrt(2 / (depth * size * size))
    local bias = 0.1 * moth.randn({ outputs })
    return function(x) return x:conv2d(weight, bias, stride, (size - 1) / 2, 1, groups) end
  end
  local function block(inputs, outputs, stride, expansion)
    local hidden = inputs * expansion
    local expand = expansion > 1 and conv(inputs, hidden, 1, 1, 1)
    local filter, project = conv(hidden, hidden, 3, stride, hidden), conv(hidden, outputs, 1, 1, 1)
    return function(x)
      local y = project(filter(expand and expand(x):relu6() or x):relu6())
      return inputs == outputs and x + y or y
    end
  end
  local blocks, channels = {}, 32
  -- Of each stage: its channels, its blocks, and the stride of the first.
  for i, stage in ipairs({
    { 16, 1, 1 },
    { 24, 2, 2 },
    { 32, 3, 2 },
    { 64, 4, 2 },
    { 96, 3, 1 },
    { 160, 3, 2 },
    { 320, 1, 1 },
  }) do
    for k = 1, stage[2] do
      blocks[#blocks + 1], channels = block(channels, stage[1], k == 1 and stage[3] or 1, i == 1 and 1 or 6), stage[1]
    end
  end
  local first, last, classes = conv(3, 32, 3, 2, 1), conv(320, 1280, 1, 1, 1), moth.randn({ 1000, 1280 }) / 36
  return function(x)
    x = first(x):relu6()
    for _, each in ipairs(blocks) do
      x = each(x)
    end
    return last(x):relu6():adaptive_avg_pool2d(1):flatten(2):linear(classes)
  end
end

function work.onnx_mobilenet(batch, size, way)
  moth.seed(1)
  local x = images(batch, size)
  return infer(way, moth.load(exported("mobilenet", mobilenet_v2(), x)), x)
end

function work.onnx_minilm(tokens, way)
  local folder = require("download")({
    repository = "Xenova/all-MiniLM-L6-v2",
    commit = "751bff37182d3f1213fa05d7196b954e230abad9",
    files = { ["onnx/model.onnx"] = "759c3cd2b7fe7e93933ad23c4c9181b7396442a2ed746ec7c1d46192c469c46e" },
  })
  local ids = moth.range(1, tokens, { dtype = "int64" }):unsqueeze(1) * 37 + 1000
  return infer(way, moth.load(folder .. "/onnx/model.onnx"), ids, moth.ones_like(ids), moth.zeros_like(ids))
end

return work
