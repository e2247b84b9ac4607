--- The derivatives of the ops that make and read sparse tensors. The gradient of a sparse tensor is strided, as it
--- need not be zero where the tensor is.
local moth = require("moth")

local same = { x = function(grad) return grad end }

return {
  sparse_coo = { values = function(grad, _, indices) return grad:index(indices:unbind(1)) end },
  to_sparse = same,
  to_dense = same,
  coalesce = same,
  values = {
    x = function(grad, _, x)
      if not x:is_coalesced() then moth.raise("backward: values has a derivative only after :coalesce()") end
      local blank = moth.zeros(x:shape(), { dtype = grad:dtype(), device = grad:device() })
      return blank:index_put(x:indices():unbind(1), grad, true)
    end,
  },
}
