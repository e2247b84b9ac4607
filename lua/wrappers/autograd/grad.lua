local reverse = require("moth.wrappers.autograd.reverse")

--- Makes a function that gives the gradient of `f` by its first argument, a tensor or a table of them, and then any
--- further results of `f`.
---@param f function its first result is a tensor of one float
---@return fun(x: any, ...): any, ...
return function(f, extra)
  reverse.check("grad", f, extra)
  return function(x, ...)
    local _, gradient, further = reverse.differentiate("grad", f, x, ...)
    return gradient, unpack(further, 1, further.n)
  end
end
