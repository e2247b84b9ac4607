--- `moth.tree`: the tensors in nested plain tables. See lua/internal/tree.lua for the terms.
local errors = require("moth.internal.errors")
local held = require("moth.internal.held")
local is_tensor = require("moth.internal.tensor").is_tensor
local tree = require("moth.internal.tree")

jit.off(true, true)

---@class moth.tree
local public, Structure = {}, {}

--- Lists the tensors in a value, depth first, in the order of their keys.
---@param value any
---@return moth.Tensor[] leaves
---@return table structure the rest of the value, for `unflatten`
function public.flatten(value)
  local leaves, root = tree.flatten("tree.flatten", value, tree.is_variable)
  return leaves, setmetatable({ _root = root, _count = #leaves }, Structure)
end

--- Builds new tables like those that were flattened, with `leaves` in place of the tensors.
---@param structure table
---@param leaves any[]
---@return any
function public.unflatten(structure, leaves)
  errors.check(getmetatable(structure) == Structure, "tree.unflatten", "the structure", "from tree.flatten", structure)
  errors.check(tree.is_plain(leaves), "tree.unflatten", "the leaves", "a list", leaves)
  local count, last = structure._count, table.maxn(leaves)
  if last ~= count then errors.raise("tree.unflatten: the structure has %d leaves, got %.14g", count, last) end
  for i = 1, count do
    if leaves[i] == nil then errors.raise("tree.unflatten: leaf %d is nil", i) end
  end
  return (tree.unflatten(structure._root, leaves))
end

local function has_no_tensor(_, value) return not tree.flatten("tree.map", value, is_tensor)[1] end

--- Copies `first`, with `fn(t, ...)` in place of each tensor. The `...` are the other trees' tensors at that place.
---@param fn fun(t: moth.Tensor, ...: moth.Tensor): any
---@param first any
---@return any
function public.map(fn, first, ...)
  errors.check(errors.is_callable(fn), "tree.map", "the first argument", "a function", fn)
  local leaves, structure = tree.flatten("tree.map", first, tree.is_variable)
  local others, args = {}, {}
  for k = 1, select("#", ...) do
    others[k] = {}
    local path, wanted, found = tree.match(structure, select(k, ...), others[k], is_tensor, has_no_tensor)
    if path then errors.check(false, "tree.map", "tree" .. k + 1 .. path, wanted or "free of tensors", found) end
  end
  for i, leaf in ipairs(leaves) do
    for k, other in ipairs(others) do
      args[k] = other[i]
    end
    leaves[i] = fn(leaf, unpack(args))
  end
  return (tree.unflatten(structure, leaves))
end

--- The fields of a wrapper tensor that its wrapper's `tensors` names, or nil for any other value. If `caller` is given,
--- it raises in that name for a tensor that holds others without declaring them.
---@param t any
---@param caller string?
---@return table<string, any>?
function public.held(t, caller)
  if caller ~= nil then
    errors.check(type(caller) == "string", "tree.held", "the caller", "a string", caller)
    held.check(t, caller)
  end
  if not held.is_compound(t) then return nil end
  return (held.declared(t))
end

if jit.opt then jit.on(public.held) end

--- A tensor like `t`, with other values in the fields that `tree.held` gives.
---@param t moth.Tensor
---@param fields table<string, any>
---@param shape integer[]? by default, it gains or loses first dimensions as the first field does
---@return moth.Tensor
function public.holding(t, fields, shape)
  errors.check(held.is_compound(t), "tree.holding", "the first argument", "a tensor whose wrapper has `tensors`", t)
  local _, structure = tree.flatten("tree.holding", held.declared(t), is_tensor)
  local path, wanted, found = tree.match(structure, fields, {}, is_tensor, has_no_tensor)
  if path then errors.check(false, "tree.holding", "fields" .. path, wanted or "free of tensors", found) end
  local all = held.fields(t)
  for _, name in ipairs(structure.keys) do
    all[name] = fields[name]
  end
  return (held.rebuild(held.model(t), all, shape))
end

return public
