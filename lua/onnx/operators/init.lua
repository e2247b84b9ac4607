--- The table from ONNX's operators to functions over Moth's ops. signature.lua says how to read an entry.
local entries = require("moth.internal.entries")

local FAMILIES = "attention control convolution detection index make norms pointwise pooling products quantize "
  .. "recurrent reduce resize shape signal"

local operators = {} ---@type table<string, moth.onnx.Operator>

for family in FAMILIES:gmatch("%S+") do
  for name, operator in entries(require("moth.onnx.operators." .. family)) do
    operators[name] = operator
  end
end

return operators
