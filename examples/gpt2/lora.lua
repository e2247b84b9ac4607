--- LoRA (Hu et al., 2021) as a wrapper: a frozen weight plus the product of two thin matrices, which alone are trained.
--- The layer that has such a weight needs no change.
local moth = require("moth")

local LoRA = moth.wrapper({ name = "lora", tensors = { "down", "up" } })

--- The plain matrix that a tensor stands for.
---@param t moth.Tensor
---@return moth.Tensor
function LoRA.merged(t) return LoRA:is(t) and t.inner + t.up:matmul(t.down) * t.scale or t end

--- Right for every op that only reads the weight.
local function merging(_, call)
  for i, arg in ipairs(call.op.args) do
    if arg.written and LoRA:is(call[i]) then call:error("a LoRA weight cannot be written; merge it first") end
  end
  return moth.map(call, LoRA.merged):forward()
end

--- The op that matters never forms the full matrix.
local function linear(_, call)
  local x, weight, bias = call[1], call[2], call[3]
  if not LoRA:is(weight) then return merging(_, call) end
  return x:linear(weight.inner, bias) + x:linear(weight.down):linear(weight.up) * weight.scale
end

LoRA:update({ fallback = merging, ops = { linear = linear } })

--- Adapts the Linear layers whose names match, and gives the tensors to train. At first the model is unchanged.
---@param model moth.nn.Module
---@param pattern string
---@param rank integer
---@param alpha number the update is scaled by alpha / rank
---@return moth.Tensor[]
function LoRA.adapt(model, pattern, rank, alpha)
  local trained = {}
  for name, layer in model:named_modules() do
    if moth.nn.isinstance(layer, moth.nn.Linear) and name:find(pattern) then
      local weight = layer.weight:detach()
      local like = { dtype = weight:dtype(), device = weight:device() }
      local down = (moth.randn({ rank, weight:size(2) }, like) / math.sqrt(weight:size(2))):requires_grad_()
      local up = moth.zeros({ weight:size(1), rank }, like):requires_grad_()
      layer.weight = LoRA:wrap(weight, { down = down, up = up, scale = alpha / rank })
      trained[#trained + 1], trained[#trained + 2] = down, up
    end
  end
  return trained
end

return LoRA
