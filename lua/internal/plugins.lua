--- Keeps a Lua state's ops and keys in step with native libraries, which any thread may add and remove at any time.
local entries = require("moth.internal.entries")
local native = require("moth.internal.native")
local keys = require("moth.internal.keys")
local handler_tables = require("moth.internal.handler_tables")
local library = require("moth.internal.library")
local ops = require("moth.internal.ops")

--- The native ops that scripts know of, by id.
---@type table<integer, moth.Op>
local admitted = {}

local function catch_up()
  handler_tables.catch_up()
  for _, handlers in entries(handler_tables.shared) do
    if handlers.kind ~= "backend" and not handlers.key then keys.expose(handlers) end
  end
  local present = {}
  for _, op in ipairs(native.library_ops()) do
    present[op.id] = true
    if not admitted[op.id] then
      admitted[op.id] = op
      library.admit(op)
      ops.sets[op.name].is_native = true
    end
  end
  for id, op in entries(admitted) do
    if not present[id] then
      admitted[id] = nil
      library.dismiss(op)
    end
  end
  for _, op in entries(ops.defined) do
    handler_tables.refresh(handler_tables.composites, op)
  end
end

--- An object's method: the op of that name in its class's namespace, if an overload of it takes the object first.
---@param object userdata
---@param name any
---@return function?
function native.Object.__index(object, name)
  local class = native.class_of(object)
  native.catch_up()
  local set = type(name) == "string" and ops.sets[class:match("^.*::") .. name] or {}
  for _, op in ipairs(set) do
    local first = ops.by_id[op.id].args[1]
    if first and first.class == class then return set.call end
  end
end

---@param object userdata
---@return string
function native.Object.__tostring(object) return ("%s: %p"):format(native.class_of(object), object) end

return catch_up
