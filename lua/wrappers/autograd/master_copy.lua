--- A 16-bit float drops a term that is small beside it, so a gradient that many passes add to saturates, and a weight
--- that takes small steps never moves. Such a tensor is therefore updated through its master copy in float32.
local moth = require("moth")

--- Brings a master copy up to date, or makes one. An element that no longer rounds to that of `t` has been set by
--- someone else, and starts from there again. The caller updates the copy, and then writes it to `t`.
---@param t moth.Tensor
---@param master moth.Tensor?
---@return moth.Tensor master
return function(t, master)
  if not master then return t:to("float32") end
  return master:copy_(moth.where(master:to(t:dtype()):eq(t), master, t))
end
