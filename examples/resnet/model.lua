--- ResNet-18 (He et al., 2015), under the names of timm and torchvision.
local download = require("download")
local hub = require("hub")
local moth = require("moth")

local nn = moth.nn

local function conv(inputs, outputs, size, stride)
  return nn.Conv2d(inputs, outputs, size, { stride = stride, padding = (size - 1) / 2, bias = false })
end

local BasicBlock = nn.Module:extend("BasicBlock")

function BasicBlock:init(inputs, outputs, stride)
  self.conv1 = conv(inputs, outputs, 3, stride)
  self.bn1 = nn.BatchNorm2d(outputs)
  self.conv2 = conv(outputs, outputs, 3, 1)
  self.bn2 = nn.BatchNorm2d(outputs)
  if stride > 1 then self.downsample = nn.Sequential(conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs)) end
end

function BasicBlock:forward(x)
  local y = self.bn1(self.conv1(x)):relu_()
  y = self.bn2(self.conv2(y))
  return y:add_(self.downsample and self.downsample(x) or x):relu_()
end

local function stage(inputs, outputs, stride)
  return nn.Sequential(BasicBlock(inputs, outputs, stride), BasicBlock(outputs, outputs, 1))
end

local ResNet18 = nn.Module:extend("ResNet18")

function ResNet18:init(config)
  self.config = config
  self.conv1 = conv(3, 64, 7, 2)
  self.bn1 = nn.BatchNorm2d(64)
  self.maxpool = nn.MaxPool2d(3, { stride = 2, padding = 1 })
  self.layer1 = stage(64, 64, 1)
  self.layer2 = stage(64, 128, 2)
  self.layer3 = stage(128, 256, 2)
  self.layer4 = stage(256, 512, 2)
  self.avgpool = nn.AdaptiveAvgPool2d(1)
  self.fc = nn.Linear(512, config.num_classes)
end

function ResNet18:forward(x)
  x = self.maxpool(self.bn1(self.conv1(x)):relu_())
  x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
  return self.fc(self.avgpool(x):flatten(2))
end

--- Whether `list` is three numbers, each above `bound`.
---@param list any
---@param bound number
---@return boolean
local function is_triple(list, bound)
  local function fits(i) return type(list[i]) == "number" and list[i] > bound end
  return type(list) == "table" and #list == 3 and fits(1) and fits(2) and fits(3)
end

---@param folder string
---@param config table
local function check_config(folder, config)
  local input, names = config.pretrained_cfg, config.label_names
  if config.architecture ~= "resnet18" or type(input) ~= "table" then
    error(folder .. "/config.json is not that of timm's resnet18", 0)
  end
  local check = hub.checker(folder, config)
  check("num_classes", "a positive integer", hub.is_integer(config.num_classes, 1))
  check("global_pool", "avg", (config.global_pool or "avg") == "avg")
  local named = type(names) == "table" and (#names == 0 or #names == config.num_classes) -- a list, or names by index
  check("label_names", "a name for each class", names == nil or named)

  local arguments = type(config.model_args) == "table" and config.model_args or {}
  check = hub.checker(folder, arguments)
  check("act_layer", "relu", (arguments.act_layer or "relu") == "relu")
  check("output_stride", 32, (arguments.output_stride or 32) == 32)

  local size, crop = input.input_size, input.crop_pct
  check = hub.checker(folder, input)
  check("input_size", "[3, n, n]", is_triple(size, 0) and size[1] == 3 and size[2] % 1 == 0 and size[2] == size[3])
  check("interpolation", "bilinear or bicubic", input.interpolation == "bilinear" or input.interpolation == "bicubic")
  check("crop_mode", "center", (input.crop_mode or "center") == "center")
  check("crop_pct", "above 0 and at most 1", type(crop) == "number" and crop > 0 and crop <= 1)
  check("mean", "three numbers", is_triple(input.mean, -math.huge))
  check("std", "three positive numbers", is_triple(input.std, 0))
end

--- Reads a model in the form that timm writes.
---@param folder string
---@param device string?
---@return moth.nn.Module
function ResNet18.from_pretrained(folder, device)
  local config = hub.read_json(folder .. "/config.json")
  check_config(folder, config)
  return hub.build(ResNet18, folder, config, moth.load(folder .. "/model.safetensors") --[[@as table]], device)
end

---@return string folder
function ResNet18.download()
  return download({
    repository = "timm/resnet18.a1_in1k",
    commit = "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    files = {
      ["config.json"] = "a15887d36094642dbffa237f2c7b66101d7f8ab704c45981b9fafb107cd99d28",
      ["model.safetensors"] = "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
    },
  })
end

return ResNet18
