--- `moth.tree`: the tensors in nested plain tables. See lua/internal/tree.lua for the terms.
local errors = require("moth.internal.errors")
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
  local leaves, root = tree.flatten("tree.flatten", value, is_tensor)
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
  local leaves, structure = tree.flatten("tree.map", first, is_tensor)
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

return public
