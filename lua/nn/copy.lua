--- Copies a module and all that it holds, as Python's deepcopy does. What the original shares within itself, the copy
--- shares too. Functions, and objects other than tensors and modules, stay the same.
local Module = require("moth.nn.module")
local add_hook = require("moth.nn.hooks").add
local entries = require("moth.internal.entries")
local held = require("moth.internal.held")
local moth = require("moth")
local tree = require("moth.nn.tree")

---@param t moth.Tensor
---@return moth.Tensor
local function clone(t) return t:detach():clone():requires_grad_(t:requires_grad()) end

---@param value any
---@param copies table<any, any> by their originals
---@return any
local function copy(value, copies)
  if copies[value] then return copies[value] end
  if moth.is_tensor(value) then
    copies[value] = held.map(value, clone):keep()
    tree.marks[copies[value]] = tree.marks[value]
    return copies[value]
  end
  local is_module = tree.is_module(value)
  if not is_module and (type(value) ~= "table" or getmetatable(value) or tree.is_class(value)) then return value end
  local new = is_module and Module() or {}
  copies[value] = new
  if is_module then
    local record, own = getmetatable(value), getmetatable(new)
    own.class = record.class
    setmetatable(own.fields, getmetatable(record.fields))
    for name, field in entries(record.fields) do
      new[name] = copy(field, copies)
    end
    own.names, own.roles = copy(record.names, copies), copy(record.roles, copies)
    for _, list in ipairs({ "forward_hooks", "forward_pre_hooks" }) do
      for _, handle in ipairs(record[list] and record[list].handles or {}) do
        add_hook(new, list, handle.hook)
      end
    end
  end
  for key, item in (is_module and ipairs or entries)(value) do
    new[copy(key, copies)] = copy(item, copies)
  end
  return new
end

---@param module moth.nn.Module
---@return moth.nn.Module
return function(module) return (copy(module, {})) end
