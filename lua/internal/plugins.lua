--- Keeps a state up with native libraries, which any thread may add and remove at any time.
local entries = require("moth.internal.entries")
local foreign = require("moth.internal.foreign")
local keys = require("moth.internal.keys")
local layers = require("moth.internal.layers")
local library = require("moth.internal.library")
local ops = require("moth.internal.ops")

local plugins = {}

--- The native ops that scripts know of, by id.
---@type table<integer, moth.Op>
local admitted = {}

function plugins.catch_up()
  layers.catch_up()
  for _, layer in entries(layers.shared) do
    if layer.kind ~= "backend" and not layer.key then keys.expose(layer) end
  end
  local present = {}
  for _, op in ipairs(foreign.library_ops()) do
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
    layers.refresh(layers.composites, op)
  end
end

--- An object's method: the op of that name in its class's namespace, if a form of it takes the object first.
---@param object userdata
---@param name any
---@return function?
function plugins.method(object, name)
  local class = foreign.class_of(object)
  foreign.catch_up()
  local set = type(name) == "string" and ops.sets[class:match("^.*::") .. name] or {}
  for _, op in ipairs(set) do
    local first = ops.by_id[op.id].args[1]
    if first and first.class == class then return set.call end
  end
end

foreign.Object.__index = plugins.method

---@param object userdata
---@return string
function foreign.Object.__tostring(object) return ("%s: %p"):format(foreign.class_of(object), object) end

return plugins
