--- `moth.grad(f)(x, ...)` gives the gradient of `f` by `x`, a tree of tensors, and then any further results of `f`.
return require("moth.wrappers.autograd.reverse").transform("grad")
