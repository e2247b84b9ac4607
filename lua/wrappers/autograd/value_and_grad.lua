local reverse = require("moth.wrappers.autograd.reverse")

--- Like `grad`, but the function that it makes gives the value of `f` before the gradient.
---@param f function its first result is a tensor of one float
---@return fun(x: any, ...): moth.Tensor, any, ...
return function(f, extra)
  reverse.check("value_and_grad", f, extra)
  return function(x, ...)
    local value, gradient, further = reverse.differentiate("value_and_grad", f, x, ...)
    return value, gradient, unpack(further, 1, further.n)
  end
end
