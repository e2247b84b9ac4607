--- The losses. Pass their arguments by name: PyTorch has deprecated ones in between, so the positions differ.
local layer = require("moth.nn.layer")
local moth = require("moth")

local REDUCTION = { "reduction", layer.one_of("mean", "sum", "none"), "mean" }
local WEIGHT, POS_WEIGHT = { "weight", layer.TENSOR, optional = true }, { "pos_weight", layer.TENSOR, optional = true }
local IGNORE_INDEX = { "ignore_index", layer.INDEX, optional = true }
local SMOOTHING = { "label_smoothing", layer.FRACTION, 0 }
local KL_REDUCTION = { "reduction", layer.one_of("mean", "batchmean", "sum", "none"), "mean" }

--- A loss whose op takes each of the layer's arguments by name.
---@param name string
---@param op string
---@param signature moth.nn.Argument[]
---@return moth.nn.Module
local function loss(name, op, signature)
  return layer.define(name, signature, function(self, x, target)
    local options = {}
    for _, argument in ipairs(signature) do
      options[argument[1]] = self[argument[1]]
    end
    return moth[op](x, target, options)
  end)
end

return {
  MSELoss = loss("MSELoss", "mse_loss", { REDUCTION }),
  L1Loss = loss("L1Loss", "l1_loss", { REDUCTION }),
  SmoothL1Loss = loss("SmoothL1Loss", "smooth_l1_loss", { REDUCTION, { "beta", layer.NUMBER, 1 } }),
  HuberLoss = loss("HuberLoss", "huber_loss", { REDUCTION, { "delta", layer.NUMBER, 1 } }),
  KLDivLoss = loss("KLDivLoss", "kl_div", { KL_REDUCTION, { "log_target", layer.FLAG, false } }),
  NLLLoss = loss("NLLLoss", "nll_loss", { WEIGHT, IGNORE_INDEX, REDUCTION }),
  CrossEntropyLoss = loss("CrossEntropyLoss", "cross_entropy", { WEIGHT, IGNORE_INDEX, REDUCTION, SMOOTHING }),
  BCELoss = loss("BCELoss", "binary_cross_entropy", { WEIGHT, REDUCTION }),
  BCEWithLogitsLoss = loss("BCEWithLogitsLoss", "binary_cross_entropy_with_logits", { WEIGHT, REDUCTION, POS_WEIGHT }),
}
