--- What the rules of named tensors share, and those that follow from an op's tags.
local moth = require("moth")
local names = require("moth.wrappers.named.names")

jit.off(true, true)

--- A rule gives the names of the op's result. `x` has those of the first tensor, and `of(t)` gives those of any. It
--- runs before the op, which reports a dimension out of range, so it need only survive one. A rule that needs the
--- result returns a function of it instead.
---@alias moth.NameRule fun(call: moth.Call, x: moth.Names, of: fun(t: moth.Tensor): moth.Names): any

local rules = { DROP_THEM = "drop them with :rename(), and name the result with named:wrap" }

function rules.positive(dim, ndim) return dim < 0 and dim + ndim + 1 or dim end

function rules.unify(call, a, b)
  local unified, err = names.unify(a, b)
  return unified or call:error("%s", err)
end

--- The names for whose dimensions `is_kept` holds.
function rules.filtered(x, is_kept)
  local kept = {}
  for dim, name in ipairs(x) do
    if is_kept(dim) then kept[#kept + 1] = name end
  end
  return kept
end

--- Whether `dims`, which is one dimension or a list, has `dim`. None, or an empty list, has all.
function rules.has(dims, dim, ndim)
  dims = type(dims) == "number" and { dims } or dims or {}
  return not dims[1] or names.find(dims, dim) or names.find(dims, dim - ndim - 1)
end

function rules.without(x, dims)
  return rules.filtered(x, function(dim) return not rules.has(dims, dim, #x) end)
end

function rules.appended(x, ...) return names.spliced(x, #x + 1, #x, { ... }) end

function rules.leading(x, left_out) return { unpack(x, 1, #x - left_out) } end

function rules.broadcast(call, x, of)
  for i, t in ipairs(call:tensors()) do
    if i > 1 then x = rules.unify(call, x, of(t)) end
  end
  return x
end

local function reduction(call, x) return call:arg("keepdim") and x or rules.without(x, call:arg("dim")) end

---@param op moth.Op
---@param name string
---@return boolean
local function takes(op, name)
  for _, arg in ipairs(op.args) do
    if arg.name == name then return true end
  end
  return false
end

--- The rule of an op that has none of its own.
---@param op moth.Op
---@return moth.NameRule?
function rules.default(op)
  if op.tags.pointwise or op.tags.along_dim then return rules.broadcast end
  return op.tags.reduction and takes(op, "dim") and takes(op, "keepdim") and reduction or nil
end

--- Adapts a library's rule, as docs/libraries.md describes it.
---@param fn function
---@return moth.NameRule
function rules.from_library(fn)
  return function(call, _, of)
    local all = {}
    for _, i in ipairs(call.op.tensor_args) do
      all[i] = moth.map(call[i], function(t) return { unpack(of(t)) } end)
    end
    local list = fn(all, unpack(call, 1, call.n))
    local checked, err = names.checked(list, type(list) == "table" and list or {})
    return checked or call:error("its rule for named tensors is wrong: %s", err)
  end
end

return rules
