--- The helper modules of vmap and of named and nested tensors, and the rules that many ops share. Each module loads
--- when a rule first uses it, so a family that is loaded for its composites loads no transform.

---@param name string
---@return any
local function on_use(name)
  return setmetatable({}, {
    __index = function(known, field)
      known[field] = require("moth.wrappers." .. name)[field]
      return known[field]
    end,
  })
end

local batch, naming = on_use("batched.batch"), on_use("named.rules")
local packed, dimensions, elements = on_use("nested.packed"), on_use("nested.dimensions"), on_use("nested.elements")

local kits = { batch = batch, naming = naming, packed = packed, dimensions = dimensions, elements = elements }
kits.names, kits.padding, kits.Rows = on_use("named.names"), on_use("nested.padding"), on_use("nested.rows")

--- For vmap: the op treats a further first dimension like its others.
---@type moth.BatchingRule
function kits.stacked(level, call) return batch.stacked(level, call) end

--- For named tensors: the result has the names of the first tensor.
---@type moth.NameRule
function kits.same_names(_, x) return x end

--- For named tensors: the result has the names of all the tensors, unified.
---@type moth.NameRule
function kits.unified_names(call, x, of) return naming.broadcast(call, x, of) end

--- For named tensors: as `unified_names`, with a nameless dimension inserted where the second argument says.
---@type moth.NameRule
function kits.with_new_dim(call, x, of)
  local dim = naming.positive(call[2], #x + 1)
  return kits.names.spliced(naming.broadcast(call, x, of), dim, dim - 1, { false })
end

--- For named tensors: the result is 0-d, or no tensor.
---@type moth.NameRule
function kits.no_names() return {} end

--- For nested tensors: the op runs on the packed values of its tensors, which broadcast.
---@type moth.NestedRule
function kits.elementwise(call, x) return elements.pointwise(call, x) end

--- For nested tensors: the op runs on the packed values of its first argument.
---@type moth.NestedRule
function kits.on_values(call, x) return elements.on_last(call, x, 0) end

--- For nested tensors: the op runs along dimensions that all rows share.
---@type moth.NestedRule
function kits.on_shared_dims(call, x) return dimensions.regular(call, x, dimensions.chosen(call, x)) end

--- For nested tensors: the op's composite is right for them.
---@type moth.NestedRule
function kits.decomposed() end

return kits
