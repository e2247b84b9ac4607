local errors = require("moth.internal.errors")
local is_tensor = require("moth.internal.tensor").is_tensor

--- Adapts a hook of a wrapper's tensor to its inner one. If the wrapper has `with_inner`, the hook's gradients are in
--- it.
---@param t moth.Tensor
---@param hook any
---@return any
return function(t, hook)
  if not (t.with_inner and errors.is_callable(hook)) then return hook end
  return function(gradient)
    local given = hook(t:with_inner(gradient))
    return is_tensor(given) and given.with_inner and given.inner or given
  end
end
