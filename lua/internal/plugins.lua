--- Keeps a state up with native libraries, which any thread may add and remove at any time.
local entries = require("moth.internal.entries")
local foreign = require("moth.internal.foreign")
local keys = require("moth.internal.keys")
local layers = require("moth.internal.layers")
local library = require("moth.internal.library")
local ops = require("moth.internal.ops")

local plugins = {}

--- The native ops that scripts know of, by id.
---@type table<integer, moth.Outline>
local admitted = {}

function plugins.catch_up()
  layers.catch_up()
  for _, layer in entries(layers.shared) do
    if layer.kind ~= "backend" and not layer.key then keys.expose(layer) end
  end
  local present = {}
  for _, outline in ipairs(foreign.library_ops()) do
    present[outline.id] = true
    if not admitted[outline.id] then
      admitted[outline.id] = outline
      library.admit(outline)
      ops.families[outline.name].is_native = true
    end
  end
  for id, outline in entries(admitted) do
    if not present[id] then
      admitted[id] = nil
      library.dismiss(outline)
    end
  end
  for id in entries(ops.outlines) do
    layers.refresh(layers.composites, id)
  end
end

--- An object's method: the op of that name in its class's namespace, if a form of it takes the object first.
---@param object userdata
---@param name any
---@return function?
function plugins.method(object, name)
  local class = foreign.class_of(object)
  foreign.catch_up()
  local family = type(name) == "string" and ops.families[class:match("^.*::") .. name] or {}
  for _, outline in ipairs(family) do
    local first = ops.details[outline.id].op.args[1]
    if first and first.type:match("^[%w_:]*") == class then return family.entry end
  end
end

foreign.Object.__index = plugins.method

---@param object userdata
---@return string
function foreign.Object.__tostring(object) return ("%s: %p"):format(foreign.class_of(object), object) end

return plugins
