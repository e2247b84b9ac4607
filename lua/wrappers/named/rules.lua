--- Helpers for the rules of named tensors, and the default rules for an op's tags.
local moth = require("moth")
local names = require("moth.wrappers.named.names")

jit.off(true, true)

--- A rule returns the names of the op's result. `x` has those of the first tensor, and `of(t)` gives those of any. A
--- rule runs before the op, and leaves a dimension out of range for the op to report. A rule that needs the result
--- returns a function of it instead.
---@alias moth.NameRule fun(call: moth.Call, x: moth.Names, of: fun(t: moth.Tensor): moth.Names): any

local rules = { DROP_THEM = "drop them with :rename(), and name the result with named:wrap" }

function rules.positive(dim, ndim) return dim < 0 and dim + ndim + 1 or dim end

--- Whether `b` adds nothing to the last names of `a`.
---@param b moth.Names
---@param a moth.Names
---@return boolean
local function is_end_of(b, a)
  local before = #a - #b
  for i = 1, #b do
    if b[i] and b[i] ~= a[before + i] then return false end
  end
  return before >= 0
end

--- The names of two tensors that broadcast. From the right, each pair must be equal unless one is missing.
---@param call moth.Call
---@param a moth.Names
---@param b moth.Names
---@return moth.Names
function rules.unify(call, a, b)
  if is_end_of(b, a) then return a end
  local unified, count, err = {}, math.max(#a, #b), nil
  for i = 1, count do
    local left, right = a[i - count + #a], b[i - count + #b]
    if left and right and left ~= right then err = ("%q meets %q"):format(left, right) end
    unified[i] = left or right or false
  end
  local twice = not err and names.repeated(unified)
  if twice then err = ("%q is at different places from the right"):format(twice) end
  if err then
    call:error("the names %s and %s do not match: %s; use align_to or rename", names.show(a), names.show(b), err)
  end
  return unified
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
