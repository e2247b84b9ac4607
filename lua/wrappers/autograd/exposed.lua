--- Saving tensors that are exposed: those that the host or a script can write through a pointer, where no version
--- counts it. A node saves a copy of each such tensor whose elements its rules may read. See also src/core/exposure.h.
local entries = require("moth.internal.entries")
local foreign = require("moth.internal.foreign")
local tensor = require("moth.internal.tensor")

local is, transform = tensor.is, require("moth.internal.call").transform

local exposed = {}

--- The built-in ops whose rules read only the shapes of floats. Several of them take less time than a copy would.
local READS_NO_FLOATS = {}
for name in
  ([[
  add sub neg clone contiguous to copy fill where masked_fill sum mean cumsum cat
  view reshape squeeze unsqueeze expand transpose permute select slice diagonal
  index index_select gather index_put index_add scatter scatter_add]]):gmatch("%S+")
do
  READS_NO_FLOATS[name], READS_NO_FLOATS[name .. "_"] = true, true
end

--- Whether a tensor is exposed, or a wrapper's tensor holds one that is.
---@param t moth.Tensor
---@param who string
---@return boolean
function exposed.is(t, who)
  if not rawget(t, "_layer") then return is(t, "exposed", who) end
  for name, value in entries(t) do
    if not tensor.is_reserved(name) and tensor.is_tensor(value) and not tensor.is_freed(value) then
      if name == "inner" and exposed.is(value, who) or is(value, "exposed", who) then return true end
    end
  end
  return false
end

--- The last copy of each tensor, for as long as a graph holds it.
---@type table<moth.Tensor, moth.Tensor>
local last_copies = setmetatable({}, { __mode = "kv" })

--- A weight that a loop uses at each step is copied once, unless it changes, or a trace or a graph records the copy.
---@param t moth.Tensor
---@return moth.Tensor
local function copy_of(t)
  if tensor.is_watched or rawget(t, "_layer") or rawget(t, "_node") and foreign.is_grad_enabled() then
    return t:clone()
  end
  local last = last_copies[t]
  if not last or tensor.is_freed(last) or not foreign.same_bytes(t, last) then last = t:clone() end
  last_copies[t] = last
  return last
end

---@param t moth.Tensor
---@param node moth.Node
---@return moth.Tensor
local function saved(t, node)
  local op = node.call.op
  if not exposed.is(t, op.name) then return t end
  if READS_NO_FLOATS[op.name] and t:is_floating_point() and not op:has_derivative() then return t end
  local copy = copy_of(t)
  node.versions[copy] = tensor.deep_version(copy)
  return copy
end

--- A node's call or result, with copies in place of the exposed tensors that its rules may read.
---@generic T
---@param value T
---@param node moth.Node
---@return T
function exposed.copied(value, node) return (transform(value, saved, node)) end

return exposed
