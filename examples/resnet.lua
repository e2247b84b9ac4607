-- Classifies images with ResNet-18. Try: build/moth examples/resnet.lua photo.jpg
local ResNet18 = require("resnet.model")
local flags = require("flags")
local hub = require("hub")
local image = require("resnet.image")
local moth = require("moth")
local preprocess = require("resnet.preprocess")

local parser = flags.parser("Classifies images with ResNet-18.")
parser:argument("images", "PNG or JPEG files."):args("+")
parser:option("--model", "A folder with the model. Without it, timm/resnet18.a1_in1k is downloaded.")
parser:option("--top", "How many classes to show.", "5", flags.integer(1))
local options = parser:parse()

local model = ResNet18.from_pretrained(options.model or ResNet18.download(), options.device)
local config = model.config

-- A model with classes of its own may name them, as timm writes it: in a list, or by index from 0.
local names = config.label_names or {}
if not config.label_names and config.num_classes == 1000 then
  local path = arg[0]:gsub("%.lua$", "/classes.txt")
  for line in hub.lines(path) do
    if not line:find("^#") then names[#names + 1] = line end
  end
  if #names ~= 1000 then error(("%s has %d names, but the model has 1000 classes"):format(path, #names), 0) end
end

---@param path string
local function classify(path)
  local input = preprocess(image.read(path), config.pretrained_cfg):to(options.device, model.fc.weight:dtype())
  local chances, classes = model(input)[1]:softmax(1):topk(math.min(options.top, config.num_classes))
  print(path)
  for rank, class in ipairs(classes:totable()) do
    local name = names[class] or names[tostring(class - 1)] or ("class " .. class)
    print(("%7.2f%%  %s"):format(100 * chances:get(rank), name))
  end
end

for _, path in ipairs(options.images) do
  moth.scope(classify, path)
end
