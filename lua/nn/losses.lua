--- The losses. Pass their arguments by name: PyTorch has deprecated ones in between, so the positions differ.
local layer = require("moth.nn.layer")
local moth = require("moth")

local REDUCTION = { "reduction", layer.one_of("mean", "sum", "none"), "mean" }
local WEIGHT, POS_WEIGHT = { "weight", layer.TENSOR, optional = true }, { "pos_weight", layer.TENSOR, optional = true }
local IGNORE_INDEX = { "ignore_index", layer.INDEX, optional = true }
local SMOOTHING = { "label_smoothing", layer.FRACTION, 0 }

local function mse(self, x, target) return moth.mse_loss(x, target, { reduction = self.reduction }) end

local function cross_entropy(self, x, target)
  return moth.cross_entropy(x, target, {
    weight = self.weight,
    ignore_index = self.ignore_index,
    reduction = self.reduction,
    label_smoothing = self.label_smoothing,
  })
end

local function bce_with_logits(self, x, target)
  local options = { weight = self.weight, reduction = self.reduction, pos_weight = self.pos_weight }
  return moth.binary_cross_entropy_with_logits(x, target, options)
end

return {
  MSELoss = layer.define("MSELoss", { REDUCTION }, mse),
  CrossEntropyLoss = layer.define("CrossEntropyLoss", { WEIGHT, IGNORE_INDEX, REDUCTION, SMOOTHING }, cross_entropy),
  BCEWithLogitsLoss = layer.define("BCEWithLogitsLoss", { WEIGHT, REDUCTION, POS_WEIGHT }, bce_with_logits),
}
