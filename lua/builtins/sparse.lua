--- The ops that make and read sparse tensors. The gradient of a sparse tensor is strided, as it need not be zero where
--- the tensor is.
local common = require("moth.builtins.support.common")
local kits = require("moth.builtins.support.kits")
local moth = require("moth")

jit.off(true, true)

local builtins = {} ---@type table<string, moth.Builtin>

---@type moth.BatchingRule
local function unbatchable(_, call) call:error("inside vmap, sparse tensors cannot be batched; make one outside it") end

builtins.sparse_coo = {
  vjp = { values = function(grad, _, indices) return grad:index(indices:unbind(1)) end },
  vmap = unbatchable,
  lacks = "named nested",
}
builtins.to_sparse = { vjp = { x = common.same }, vmap = unbatchable, named = kits.same_names, lacks = "nested" }
builtins.coalesce = builtins.to_sparse
builtins.to_dense =
  { vjp = { x = common.same }, vmap = kits.stacked, named = kits.same_names, lacks = "nested flops autocast" }
builtins.indices = { vmap = unbatchable, lacks = "named nested" }
builtins.is_coalesced = builtins.indices

local function of_values(grad, _, x)
  if not x:is_coalesced() then moth.raise("backward: values has a derivative only after :coalesce()") end
  return common.blank(grad, x:shape()):index_put(x:indices():unbind(1), grad, true)
end

builtins.values = { vjp = { x = of_values }, vmap = unbatchable, lacks = "named nested" }

return builtins
