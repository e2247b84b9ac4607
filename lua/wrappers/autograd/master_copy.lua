--- Master copies, as in mixed-precision training. Adding a small term to a 16-bit float has no effect, so a 16-bit
--- weight, gradient or running statistic is updated in a float32 copy, which is then rounded into the tensor.
local moth = require("moth")

--- Makes or refreshes the master copy of `t`. Where the master no longer rounds to `t`, other code has written `t`, and
--- the master takes that value. The caller updates the master, and then copies it to `t`.
---@param t moth.Tensor
---@param master moth.Tensor?
---@return moth.Tensor master
return function(t, master)
  if not master then return t:to("float32") end
  return master:copy_(moth.where(master:to(t:dtype()):eq(t), master, t))
end
