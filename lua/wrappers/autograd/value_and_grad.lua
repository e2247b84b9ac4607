--- `moth.value_and_grad(f)(x, ...)` gives the value of `f`, and then what `moth.grad(f)` gives.
return require("moth.wrappers.autograd.reverse").transform("value_and_grad")
