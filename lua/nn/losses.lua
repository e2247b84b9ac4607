--- The losses. Their arguments are best named, as PyTorch's have deprecated ones in between.
local layer = require("moth.nn.layer")
local moth = require("moth")

local REDUCTION = { "reduction", layer.one_of("mean", "sum", "none"), "mean" }
local WEIGHT = { "weight", layer.TENSOR, optional = true }

local losses = {}

losses.MSELoss = layer.define(
  "MSELoss",
  { REDUCTION },
  function(self, x, target) return moth.mse_loss(x, target, { reduction = self.reduction }) end
)

losses.CrossEntropyLoss = layer.define(
  "CrossEntropyLoss",
  {
    WEIGHT,
    { "ignore_index", layer.INDEX, optional = true },
    REDUCTION,
    { "label_smoothing", layer.FRACTION, 0 },
  },
  function(self, x, target)
    return moth.cross_entropy(x, target, {
      weight = self.weight,
      ignore_index = self.ignore_index,
      reduction = self.reduction,
      label_smoothing = self.label_smoothing,
    })
  end
)

losses.BCEWithLogitsLoss = layer.define("BCEWithLogitsLoss", {
  WEIGHT,
  REDUCTION,
  { "pos_weight", layer.TENSOR, optional = true },
}, function(self, x, target)
  local options = { weight = self.weight, reduction = self.reduction, pos_weight = self.pos_weight }
  return moth.binary_cross_entropy_with_logits(x, target, options)
end)

return losses
