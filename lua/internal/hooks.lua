--- A list of the functions that a script has registered on a tensor or a module, each with a handle that removes it.
local errors = require("moth.internal.errors")

--- The array is replaced rather than changed, so a hook may remove itself, or add another, while the hooks run.
---@class moth.Hooks
---@field handles moth.HookHandle[]

---@class moth.HookHandle
---@field hook function
---@field package _hooks moth.Hooks
local Handle = {}
Handle.__index = Handle

--- Stops the hook from being called. Doing so twice is harmless.
function Handle:remove()
  errors.check_self(getmetatable(self) == Handle and self, "remove")
  local others = {}
  for _, handle in ipairs(self._hooks.handles) do
    others[#others + 1] = handle ~= self and handle or nil
  end
  self._hooks.handles = others
end

--- Adds a hook to the list in a field of `owner`, which it makes if need be.
---@param owner table
---@param field string
---@param hook any
---@param caller string
---@return moth.HookHandle
return function(owner, field, hook, caller)
  errors.check(errors.is_callable(hook), caller, "the hook", "a function", hook)
  local hooks = owner[field] or { handles = {} }
  local handles, handle = { unpack(hooks.handles) }, setmetatable({ hook = hook, _hooks = hooks }, Handle)
  handles[#handles + 1] = handle
  owner[field], hooks.handles = hooks, handles
  return handle
end
