--- `moth.compile`.
local errors = require("moth.internal.errors")

---@generic F: function
---@param fn F
---@return F
return function(fn)
  errors.check(errors.is_callable(fn), "compile", "the argument", "a function", fn)
  return function(...) return fn(...) end
end
