--- The forward hooks of a module.
local add_hook = require("moth.internal.hooks")
local errors = require("moth.internal.errors")
local tree = require("moth.nn.tree")

local hooks = {}

--- Adds a hook to one of a module's lists.
---@param module moth.nn.Module
---@param list "forward_hooks"|"forward_pre_hooks"
---@param hook function
---@return moth.HookHandle
function hooks.add(module, list, hook)
  local caller = "register_" .. list:sub(1, -2)
  tree.check_self(module, caller)
  return (add_hook(getmetatable(module), list, hook, caller))
end

--- The hooks in one of a module's lists. An empty list is dropped, so that the module is as fast as before.
---@param module moth.nn.Module
---@param list string
---@return moth.HookHandle[]
local function handles_in(module, list)
  local record = getmetatable(module)
  local handles = record[list] and record[list].handles
  if handles and not handles[1] then record[list] = nil end
  return handles or {}
end

local function pack(...) return { n = select("#", ...), ... } end

--- Calls a module with its hooks.
---@param module moth.nn.Module
---@return any ...
function hooks.call(module, ...)
  local inputs = pack(...)
  for _, handle in ipairs(handles_in(module, "forward_pre_hooks")) do
    local given = pack(handle.hook(module, inputs))
    if given.n == 1 and errors.is_table(given[1]) and given[1][1] ~= nil then given = given[1] end
    if given[1] ~= nil then inputs = pack(unpack(given, 1, given.n or table.maxn(given))) end
  end
  local outputs = pack(module:forward(unpack(inputs, 1, inputs.n)))
  for _, handle in ipairs(handles_in(module, "forward_hooks")) do
    local given = pack(handle.hook(module, inputs, unpack(outputs, 1, outputs.n)))
    if given[1] ~= nil then outputs = given end
  end
  return unpack(outputs, 1, outputs.n)
end

return hooks
