--- Saves exposed tensors for the backward pass. A tensor is "exposed" if the host or a script has a pointer to its
--- elements, and so can write them without a version bump. A node saves a copy instead. See also src/core/exposure.h.
local entries = require("moth.internal.entries")
local native = require("moth.internal.native")
local tensor = require("moth.internal.tensor")

local is, transform = tensor.is, require("moth.internal.call").transform

local exposed = {}

--- The built-in ops whose rules read only the shapes of their float tensors, which therefore need no copy.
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
---@param caller string
---@return boolean
function exposed.is(t, caller)
  if not rawget(t, "_handlers") then return is(t, "exposed", caller) end
  for name, value in entries(t) do
    if not tensor.is_reserved(name) and tensor.is_tensor(value) and not tensor.is_freed(value) then
      if name == "inner" and exposed.is(value, caller) or is(value, "exposed", caller) then return true end
    end
  end
  return false
end

--- The last copy of each view, by its address and strides, for as long as a graph holds the copy.
---@type table<string, moth.Tensor>
local last_copies = setmetatable({}, { __mode = "v" })

--- Copies an exposed tensor, or reuses the last copy of an equal view if the elements are unchanged, so that a loop
--- holds one copy of a weight. A copy that a trace or autograd records is always new.
---@param t moth.Tensor
---@return moth.Tensor
local function copy_of(t)
  local is_recorded = tensor.is_watched or rawget(t, "_node") and native.is_grad_enabled()
  local is_contiguous = t:is_contiguous()
  if is_recorded or rawget(t, "_handlers") or not is_contiguous and t:layout() ~= "strided" then return t:clone() end
  local view = ("%s %d"):format(tostring(native.data(native.state, t._handle)), t:numel())
  if t:ndim() > 1 then view = view .. " " .. table.concat(t:strides(), " ") end
  local last, elements = last_copies[view], is_contiguous and t or t:contiguous()
  if last and not tensor.is_freed(last) and native.same_bytes(elements, last) then
    if not is_contiguous then elements:free() end
    return last
  end
  last = is_contiguous and t:clone() or elements
  last_copies[view] = last
  return last
end

---@param t moth.Tensor
---@param node moth.Node
---@param is_distinct boolean? the copy may not be shared
---@return moth.Tensor
local function saved(t, node, is_distinct)
  local op = node.call.op
  if not exposed.is(t, op.name) then return t end
  if READS_NO_FLOATS[op.name] and t:is_floating_point() and not op:has_derivative() then return t end
  local copy = is_distinct and t:clone() or copy_of(t)
  node.versions[copy] = tensor.deep_version(copy)
  return copy
end

--- A node's call or result, with copies in place of the exposed tensors that its rules may read. A node tells its
--- outputs apart by identity, so those in a list never share a copy.
---@generic T
---@param value T
---@param node moth.Node
---@return T
function exposed.copied(value, node) return (transform(value, saved, node, not getmetatable(value))) end

return exposed
