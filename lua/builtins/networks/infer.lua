local ops = require("moth.internal.ops")

--- Checks all the arguments of an op in the op table, by its shape rule, and describes its first result.
---@param name string
---@return integer[] shape
---@return string dtype
return function(name, ...)
  local results = ops.details[ops.families[name][1].id].op:infer(...)
  local first = results[1] or results
  return first.shape, first.dtype
end
