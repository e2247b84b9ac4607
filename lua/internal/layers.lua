--- The Lua side of each key: its handlers. C chooses the key, and knows only which ops a key handles.
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local foreign = require("moth.internal.foreign")
local new_table = require("table.new")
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
---@field is_shared boolean? a native library added it
---@field removed boolean? and has removed it again
---@field below_autograd boolean?
---@field batch_dims integer how many of the first dimensions of what they wrap a wrapper's tensors hide
---@field handlers table<integer, moth.Handler> the handlers in force, by the op's id
---@field fallback (moth.Handler|table)?
---@field named table<string, moth.Handler|table> the `ops` of its definition
---@field stacks table<integer, moth.Registered[]> what libraries have registered, newest last
---@field methods table<string, any> of a wrapper's tensors
---@field __index table?

local layers = {
  --- As a mode's handler or fallback, lets the call pass the mode at no cost.
  fallthrough = setmetatable({}, { __tostring = function() return "moth.fallthrough" end }),
  --- Every layer that is alive, by the number of its key.
  ---@type table<number, moth.Layer>
  all = foreign.layers,
  ---@type moth.Layer[]
  backends = {},
  --- Those of native keys, by address.
  ---@type table<lightuserdata, moth.Layer>
  shared = {},
}

local C = foreign.constants
local NONE, SCRIPT, FALLTHROUGH = C.HANDLER_NONE, C.HANDLER_SCRIPT, C.HANDLER_FALLTHROUGH

---@param handler any
---@return integer
local function kind_of(handler) return handler == layers.fallthrough and FALLTHROUGH or handler and SCRIPT or NONE end

--- Stands for the `named` and `methods` that a layer lacks. Those are replaced whole, and never changed.
local NOTHING = {}

---@param kind string
---@param name string
---@param below moth.Layer?
---@param address lightuserdata? of a native key
---@return moth.Layer
function layers.new(kind, name, below, address)
  local layer = new_table(0, 16) -- a transform makes one for each call, and growing it would double that cost
  layer.kind, layer.name, layer.batch_dims = kind, name, 0
  layer.handlers, layer.named, layer.stacks, layer.methods = {}, NOTHING, {}, NOTHING
  layer.below_autograd = below and (below.kind == "autograd" or below.below_autograd)
  if kind ~= "composite" then layer.native = foreign.key(layer, kind, name, below and below.native, address) end
  return layer
end

layers.composites = layers.new("composite", "composite")
layers.autograd = layers.new("autograd", "autograd")

---@type fun(backend: moth.Layer)[]
local equippers = {}

--- Calls `equip` for each backend, and for each that is added later.
---@param equip fun(backend: moth.Layer)
function layers.each_backend(equip)
  equippers[#equippers + 1] = equip
  for _, backend in ipairs(layers.backends) do
    equip(backend)
  end
end

--- Gives each native key a layer, and notes which have been removed.
function layers.catch_up()
  local backends, added = {}, {}
  for _, row in ipairs(foreign.shared_keys()) do
    local layer = layers.shared[row.address]
    if not layer then
      layer = layers.new(row.kind, row.name, nil, row.address)
      layers.shared[row.address], layer.is_shared = layer, true
      added[#added + 1] = layer
    end
    layer.removed = row.removed
    if layer.kind == "backend" and not row.removed then backends[#backends + 1] = layer end
  end
  layers.backends = backends
  for _, layer in ipairs(added) do
    for _, equip in ipairs(layer.kind == "backend" and not layer.removed and equippers or {}) do
      equip(layer)
    end
  end
end

layers.catch_up()

--- The layer of a mode, a wrapper or autograd; nil for any other value.
---@param key any
---@return moth.Layer?
function layers.of(key)
  local layer = getmetatable(key)
  if type(layer) == "table" and rawequal(rawget(layer, "key"), key) then return layer end
end

--- A backend has no key, so the runtime's own scripts pass its layer, as a mode may have the same name.
---@param value any
---@return boolean
function layers.is_backend(value)
  return type(value) == "table" and rawget(value, "is_shared") == true and value.kind == "backend"
end

--- The layers that a key, or a name, stands for.
---@param key any
---@return moth.Layer[]
function layers.find(key)
  if type(key) ~= "string" then return { layers.of(key) } end
  foreign.catch_up()
  local found = {}
  for _, layer in entries(layers.all) do
    if layer.name == key and not layer.removed then found[#found + 1] = layer end
  end
  return found
end

--- Raises for a native mode or wrapper, which all states share.
---@param layer moth.Layer
---@param who string
function layers.check_scripted(layer, who)
  if layer.is_shared and layer.kind ~= "backend" then
    errors.raise("%s: the %s '%s' is native, so only native code can do that", who, layer.kind, layer.name)
  end
end

--- The handler for an op: a library's newest, or else the key's own, by overload and then by name.
---@param layer moth.Layer
---@param op moth.Op
---@return moth.Registered?
function layers.registered(layer, op)
  local stack = layer.stacks[op.id]
  if stack and stack[1] then return stack[#stack] end
  local own = layer.named[op.name .. "." .. op.overload] or layer.named[op.name]
  return own and { handler = own, origin = own }
end

--- Tells C which kind of handler an op now has.
---@param layer moth.Layer
---@param op moth.Op
function layers.refresh(layer, op)
  local registered = layers.registered(layer, op)
  local handler = registered and registered.handler
  local is_native = layer == layers.composites and foreign.has_composite(op.id)
  -- A native composite with a derivative is decomposed in Lua, which sees that the derivative is not lost.
  foreign.set_handler_kind(layer.native, op.id, kind_of(handler or is_native and op.tags and op:has_derivative()))
  layer.handlers[op.id] = handler --[[@as moth.Handler]]
  if layer ~= layers.composites then return end
  op.is_composite = (handler or is_native) and true or nil
  if op.tags then op.tags.composite = op.is_composite end
end

--- Replaces the handlers of a key's definition.
---@param layer moth.Layer
---@param named table<string, moth.Handler|table>
function layers.set_handlers(layer, named)
  local before = layer.named
  layer.named = named
  for _, changed in ipairs({ before, named }) do
    for name in entries(changed) do
      for _, op in ipairs(ops.matching(name)) do
        layers.refresh(layer, op)
      end
    end
  end
end

---@param layer moth.Layer
---@param fallback (moth.Handler|table)?
function layers.set_fallback(layer, fallback)
  layer.fallback = fallback
  foreign.set_handler_kind(layer.native, nil, kind_of(fallback))
end

--- Connects a new op to the keys that named it before it existed.
---@param op moth.Op
function layers.notice(op)
  for _, layer in entries(layers.all) do
    if layers.registered(layer, op) then layers.refresh(layer, op) end
  end
  layers.refresh(layers.composites, op)
end

return layers
