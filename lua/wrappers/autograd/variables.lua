--- What `grad` and `jvp` differentiate by: a float tensor, or a table of them, to any depth.
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local moth = require("moth")

local variables = {}

local MAX_DEPTH = 100

--- Copies the tables, with `fn(t, partner, path)` in place of each tensor. `partners` has the same structure.
---@param who string
---@param path string what errors call the value
---@param value any
---@param fn fun(t: moth.Tensor, partner: any, path: string): any
---@param partners any
---@param depth integer?
---@return any
function variables.map(who, path, value, fn, partners, depth)
  if moth.is_tensor(value) then
    if not value:is_floating_point() then
      errors.raise("%s: %s needs a float dtype, got %s", who, path, value:dtype())
    end
    return fn(value, partners, path)
  end
  local is_object = type(value) == "table" and getmetatable(value)
  local wanted = "a tensor or a plain table of them" .. (is_object and " (for a module, see nn.functional_call)" or "")
  errors.check(type(value) == "table" and not is_object, who, path, wanted, value)
  if depth == MAX_DEPTH then errors.raise("%s: the tables contain themselves, or nest over %d deep", who, depth) end
  local copy, is_paired = {}, errors.is_table(partners)
  for name, item in entries(value) do
    local below = ("%s[%s]"):format(path, errors.show(name))
    copy[name] = variables.map(who, below, item, fn, is_paired and partners[name] or nil, (depth or 0) + 1)
  end
  for name in entries(is_paired and partners or copy) do
    if value[name] == nil then
      errors.raise("%s: there is a tangent for %s[%s], which is nil", who, path, errors.show(name))
    end
  end
  return copy
end

return variables
