--- The Lua side of each key: its handlers. C chooses the key, and knows only which ops a key answers for.
local entries = require("moth.internal.entries")
local foreign = require("moth.internal.foreign")
local ops = require("moth.internal.ops")

---@alias moth.Handler fun(self: any, call: moth.Call): any

---@class moth.Registered
---@field handler moth.Handler|table the table is `fallthrough`
---@field origin any the function as the user wrote it

--- A layer is the metatable of the key that scripts hold, which leaves that table to the key's own state.
---@class moth.Layer
---@field name string
---@field kind "backend"|"autograd"|"wrapper"|"level"|"mode"|"composite"
---@field key table? what handlers get as `self`
---@field native userdata?
---@field below_autograd boolean?
---@field handlers table<integer, moth.Handler> what answers now, by the op's id
---@field fallback (moth.Handler|table)?
---@field named table<string, moth.Handler|table> the `ops` of its definition
---@field stacks table<integer, moth.Registered[]> what libraries have registered, newest last
---@field methods table<string, any> of a wrapper's tensors
---@field __index table?

local layers = {
  --- As a mode's handler or fallback, lets the call pass the mode at no cost.
  fallthrough = setmetatable({}, { __tostring = function() return "moth.fallthrough" end }),
  --- Every layer that is alive.
  ---@type table<any, moth.Layer>
  all = foreign.layers,
  ---@type moth.Layer[]
  backends = {},
}

-- As in src/key.h.
local NONE, SCRIPT, FALLTHROUGH = 0, 1, 2

---@param handler any
---@return integer
local function answer_of(handler) return handler == layers.fallthrough and FALLTHROUGH or handler and SCRIPT or NONE end

---@param kind string
---@param name string
---@param below moth.Layer?
---@return moth.Layer
function layers.new(kind, name, below)
  local layer = { kind = kind, name = name, handlers = {}, named = {}, stacks = {}, methods = {} }
  layer.below_autograd = below and (below.kind == "autograd" or below.below_autograd)
  if kind ~= "composite" then layer.native = foreign.key(layer, kind, name, below and below.native) end
  return layer
end

layers.composites = layers.new("composite", "composite")
layers.autograd = layers.new("autograd", "autograd")
for i, name in ipairs((foreign.backends())) do
  layers.backends[i] = layers.new("backend", name)
end

--- The layer of a mode, a wrapper or autograd; nil for any other value.
---@param key any
---@return moth.Layer?
function layers.of(key)
  local layer = getmetatable(key)
  if type(layer) == "table" and rawequal(rawget(layer, "key"), key) then return layer end
end

--- The layers that a key, or a name, stands for.
---@param key any
---@return moth.Layer[]
function layers.find(key)
  if type(key) ~= "string" then return { layers.of(key) } end
  local found = {}
  for _, layer in entries(layers.all) do
    if layer.name == key then found[#found + 1] = layer end
  end
  return found
end

--- What answers for an op: a library's newest, or else the key's own, by overload and then by name.
---@param layer moth.Layer
---@param id integer
---@return moth.Registered?
function layers.registered(layer, id)
  local stack, outline = layer.stacks[id], ops.outlines[id]
  if stack and stack[1] then return stack[#stack] end
  local own = layer.named[outline.name .. "." .. outline.overload] or layer.named[outline.name]
  return own and { handler = own, origin = own }
end

--- Tells C what now answers for an op.
---@param layer moth.Layer
---@param id integer
function layers.refresh(layer, id)
  local registered = layers.registered(layer, id)
  local handler = registered and registered.handler
  foreign.answer(layer.native, id, answer_of(handler))
  layer.handlers[id] = handler --[[@as moth.Handler]]
  if layer == layers.composites then ops.mark_composite(id, handler ~= nil) end
end

--- Replaces the handlers of a key's definition.
---@param layer moth.Layer
---@param named table<string, moth.Handler|table>
function layers.set_handlers(layer, named)
  local before = layer.named
  layer.named = named
  for _, changed in ipairs({ before, named }) do
    for name in entries(changed) do
      for _, outline in ipairs(ops.matching(name)) do
        layers.refresh(layer, outline.id)
      end
    end
  end
end

---@param layer moth.Layer
---@param fallback (moth.Handler|table)?
function layers.set_fallback(layer, fallback)
  layer.fallback = fallback
  foreign.answer(layer.native, nil, answer_of(fallback))
end

--- Connects a new op to the keys that named it before it existed.
---@param id integer
function layers.notice(id)
  for _, layer in entries(layers.all) do
    if next(layer.named) and layers.registered(layer, id) then layers.refresh(layer, id) end
  end
end

return layers
