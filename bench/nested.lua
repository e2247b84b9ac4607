--- Ops on a nested tensor of 1,000 rows, of 1 to 64 elements each. nested.py is its twin.
local moth = require("moth")
local nested = require("moth.wrappers.nested")
local timing = require("timing")

local SECONDS, ROWS, LONGEST, FEATURES, HEADS = 0.4, 1000, 64, 64, 4

local work = {}

---@return moth.NestedTensor
local function batch()
  local lengths, total = {}, 0
  for row = 1, ROWS do
    lengths[row] = 1 + row * 37 % LONGEST
    total = total + lengths[row]
  end
  return nested:from_packed(moth.rand({ total, FEATURES }), lengths)
end

local weight, bias = moth.rand({ FEATURES, FEATURES }), moth.rand({ FEATURES })

local OPS = {
  linear = function(x) return x:linear(weight, bias) end,
  gelu = function(x) return x:gelu() end,
  layer_norm = function(x) return x:layer_norm({ FEATURES }, bias, bias) end,
  mean = function(x) return x:mean(2) end,
  softmax = function(x) return x:softmax(2) end,
  to_padded = function(x) return x:to_padded(0) end,
  attention = function(x)
    local heads = x:view({ ROWS, -1, HEADS, FEATURES / HEADS }):transpose(2, 3)
    return moth.scaled_dot_product_attention(heads, heads, heads)
  end,
}

---@param op string
---@param x moth.Tensor
---@return number
local function best(op, x)
  local function discarding() OPS[op](x) end
  return timing.best(function() moth.scope(discarding) end, SECONDS)
end

---@param op string
function work.ragged(op) return best(op, batch()) end

--- With a note of how many times as long it takes as on the same elements in one plain matrix.
function work.linear()
  local x, ragged, dense = batch(), math.huge, math.huge
  for _ = 1, 2 do
    ragged, dense = math.min(ragged, best("linear", x)), math.min(dense, best("linear", x:values()))
  end
  return ragged, ("%.2f times dense"):format(ragged / dense)
end

return work
