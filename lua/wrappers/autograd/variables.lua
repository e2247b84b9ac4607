--- What `grad` and `jvp` differentiate by: a float tensor, or a table of them, to any depth.
local moth = require("moth")

local entries = pairs -- luacheck: ignore (it is never compiled here; see docs/architecture.md)

local variables = {}

jit.off(true, true)

local MAX_DEPTH = 100

---@param value any
---@return string
local function show(value)
  if type(value) == "string" then return ("%q"):format(value:sub(1, 60)) end
  if type(value) == "number" or type(value) == "boolean" or value == nil then return tostring(value) end
  return moth.is_tensor(value) and "a tensor" or "a " .. type(value)
end

--- Raises for an argument or a result of the wrong kind.
---@param who string
---@param what string
---@param wanted string
---@param value any
function variables.reject(who, what, wanted, value)
  moth.raise("%s: %s must be %s, got %s", who, what, wanted, show(value))
end

---@param who string
---@param what string
---@param f any
function variables.check_function(who, what, f)
  local metatable = getmetatable(f)
  if type(f) ~= "function" and not (type(metatable) == "table" and metatable.__call) then
    variables.reject(who, what, "a function", f)
  end
end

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
    if not value:is_floating_point() then moth.raise("%s: %s needs a float dtype, got %s", who, path, value:dtype()) end
    return fn(value, partners, path)
  end
  local is_object = type(value) == "table" and getmetatable(value)
  local wanted = "a tensor or a plain table of them" .. (is_object and " (for a module, see nn.functional_call)" or "")
  if type(value) ~= "table" or is_object then variables.reject(who, path, wanted, value) end
  if depth == MAX_DEPTH then moth.raise("%s: the tables contain themselves, or nest over %d deep", who, depth) end
  local copy, is_paired = {}, type(partners) == "table" and not moth.is_tensor(partners)
  for name, item in entries(value) do
    local below = ("%s[%s]"):format(path, show(name))
    copy[name] = variables.map(who, below, item, fn, is_paired and partners[name] or nil, (depth or 0) + 1)
  end
  for name in entries(is_paired and partners or copy) do
    if value[name] == nil then moth.raise("%s: there is a tangent for %s[%s], which is nil", who, path, show(name)) end
  end
  return copy
end

return variables
