--- Modes and wrappers: the keys that scripts define.
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local foreign = require("moth.internal.foreign")
local layers = require("moth.internal.layers")
local new_table = require("table.new")
local ops = require("moth.internal.ops")
local scope = require("moth.internal.scope")
local tensor = require("moth.internal.tensor")
local transform = require("moth.internal.call").transform

local getmetatable, rawget, rawset = getmetatable, rawget, rawset
local Tensor, state, native_wrap, adopt = foreign.Tensor, foreign.state, foreign.wrap, tensor.adopt
local ndim = tensor.methods.ndim -- the true one, which C counts on, whatever a wrapper's method says

local keys = {}

--- Its other fields are its own state.
---@class moth.Key
---@field name string
---@field [string] any
local Key = {}

---@class moth.Mode: moth.Key

---@class moth.Wrapper: moth.Key
local Wrapper = setmetatable({}, { __index = Key })

---@param key any
---@param who string
---@return moth.Layer
local function layer_of(key, who)
  return layers.of(key) or errors.raise("%s: call it on a mode or a wrapper, with a colon", who)
end

---@param layer { name: string, kind: string }
---@param what string
---@param handler any
local function check_handler(layer, what, handler)
  if handler == layers.fallthrough and layer.kind ~= "mode" then
    errors.raise("%s: only a mode can fall through, since a wrapper must open its tensors", layer.name)
  end
  errors.check(handler == layers.fallthrough or errors.is_callable(handler), layer.name, what, "a function", handler)
end

--- Checks all of a definition's handlers, so that a bad one changes nothing. Returns its `ops`, as a copy.
---@param layer { name: string, kind: string }
---@param definition table
---@return table<string, moth.Handler|table>
local function checked_handlers(layer, definition)
  if definition.fallback then check_handler(layer, "fallback", definition.fallback) end
  local own, methods = definition.ops, layer.kind ~= "mode" and definition.methods
  errors.check(not own or errors.is_table(own), layer.name, "ops", "a table", own)
  errors.check(not methods or errors.is_table(methods), layer.name, "methods", "a table", methods)
  local named = {}
  for name, handler in entries(own or named) do
    errors.check(type(name) == "string", layer.name, "each key of ops", "an op's name", name)
    name = name:gsub("^core::", "")
    -- A library's op may be defined later. A built-in one exists by now, or is misspelt.
    if not name:find("::") and not ops.left_out[name] then ops.find(layer.name, name) end
    check_handler(layer, "the handler of " .. name, handler)
    named[name] = handler
  end
  return named
end

local HANDLER_FIELDS = { ops = true, fallback = true }
local WRAPPER_FIELDS = { methods = true, below = true, level = true, batch_dims = true }

--- Takes the handlers that a definition has, and the state that the key lacks.
---@param layer moth.Layer
---@param definition table
---@param named table<string, moth.Handler|table>
local function install(layer, definition, named)
  if definition.ops ~= nil then layers.set_handlers(layer, named) end
  if definition.fallback ~= nil then layers.set_fallback(layer, definition.fallback or nil) end
  if definition.methods ~= nil and layer.kind ~= "mode" then layer.methods = definition.methods or {} end
  for field, value in entries(definition) do
    local is_state = not HANDLER_FIELDS[field] and (layer.kind == "mode" or not WRAPPER_FIELDS[field])
    if is_state and (rawget(layer.key, field) == nil or type(value) == "function") then layer.key[field] = value end
  end
end

--- Replaces the `ops`, `fallback`, `methods` and other functions that `definition` has; false removes one of the
--- first three. The key keeps its place and its state, and gains any state that is new.
---@param definition table
function Key:update(definition)
  local layer = layer_of(self, "update")
  layers.check_scripted(layer, "update")
  errors.check(errors.is_table(definition), "update", "the definition", "a table", definition)
  install(layer, definition, checked_handlers(layer, definition))
end

--- The layers that are switched on or off, which must outlive every reference to them.
---@type table<string, table<moth.Layer, true>>
keys.switched = { include = {}, exclude = {} }

---@param key moth.Key
---@param which "include"|"exclude"
---@param on boolean
local function switch(key, which, on)
  local layer = layer_of(key, which)
  errors.check(type(on) == "boolean", which, "the argument", "true or false", on)
  foreign.switch(layer.native, which == "exclude", on)
  keys.switched[which][layer] = on or nil
end

--- Includes the key outside all blocks, or stops doing so.
---@param on boolean
function Key:include(on) switch(self, "include", on) end

--- Excludes the key outside all blocks, whatever `include` says, or stops doing so.
---@param on boolean
function Key:exclude(on) switch(self, "exclude", on) end

--- Whether the running coroutine is in a `with` of this key that it opened itself, rather than one of its resumer's.
---@return boolean
function Key:is_entered() return (select(2, foreign.standing(layer_of(self, "is_entered").native))) end

--- For each tensor, those that hold it and rank below autograd, which it may yet come to outrank.
---@type table<moth.Tensor, table<moth.Tensor, true>>
local low_holders = setmetatable({}, { __mode = "k" })

---@param holder moth.Tensor
---@param held moth.Tensor
local function note_low_holder(holder, held)
  low_holders[held] = low_holders[held] or setmetatable({}, getmetatable(low_holders))
  low_holders[held][holder] = true
end

--- Ranks the holders of a tensor above it again, now that it requires grad.
---@param held moth.Tensor
function keys.lift_holders(held)
  for holder in entries(low_holders[held] or {}) do
    foreign.hold(state, holder._handle, held._handle)
    keys.lift_holders(holder)
  end
end

--- Ranks `holder` above each tensor in `value`.
---@param holder moth.Tensor
---@param value table
---@param seen table<table, true>?
local function hold(holder, value, seen)
  if getmetatable(value) == Tensor then
    foreign.hold(state, holder._handle, value._handle)
    scope.note_link(holder, value)
    if holder._layer.below_autograd then note_low_holder(holder, value) end
  elseif not layers.of(value) and not (seen and seen[value]) then
    seen = seen or {}
    seen[value] = true
    for _, item in entries(value) do
      if type(item) == "table" then hold(holder, item, seen) end
    end
  end
end

---@param t moth.Tensor
---@param fields table
local function set_fields(t, fields)
  for name, value in entries(fields) do
    if type(name) ~= "string" or tensor.is_reserved(name) or tensor.properties[name] or rawget(t, name) then
      errors.raise("%s: a field of a tensor cannot be named %s", t._layer.name, errors.show(name))
    end
    rawset(t, name, value)
    if type(value) == "table" then hold(t, value) end
  end
end

---@param inner moth.Tensor
---@param layer moth.Layer
---@param fields table?
---@return moth.Tensor
local function wrap_one(inner, layer, fields)
  local hidden = layer.batch_dims
  if hidden > 0 and ndim(inner) < hidden then
    errors.raise("wrap: '%s' hides %d dimensions, but the tensor has %d", layer.name, hidden, ndim(inner))
  end
  local handle = native_wrap(state, layer.native, inner._handle, hidden)
  if handle < 0 then
    tensor.reject(inner, "wrap")
    errors.raise("wrap: out of memory")
  end
  local t = { _handle = 0, _layer = false, inner = false } -- see Note [Table templates] in tensor.lua
  t._handle, t._layer, t.inner = handle, layer, inner
  adopt(t)
  if layer.below_autograd then note_low_holder(t, inner) end
  if fields then set_fields(t, fields) end
  scope.note_link(t, inner)
  return t
end

--- Wraps a tensor, or each one in a list or a call. The result has `fields`, and the tensor as `inner`.
---@generic T
---@param value T
---@param fields table?
---@return T
function Wrapper:wrap(value, fields)
  local layer = layer_of(self, "wrap")
  if layer.is_shared then layers.check_scripted(layer, "wrap") end
  errors.check(rawequal(fields, nil) or errors.is_table(fields), "wrap", "the fields", "a table", fields)
  return (transform(value, wrap_one, layer, fields))
end

---@param t moth.Tensor
---@param layer moth.Layer
---@return moth.Tensor
local function unwrap_one(t, layer)
  if rawget(t, "_layer") ~= layer then return t end
  return rawget(t, "inner")
    or errors.raise("unwrap: this '%s' tensor was made by new, and has no inner one", layer.name)
end

--- Replaces this wrapper's tensors, in a tensor, a list or a call, by their `inner` ones.
---@generic T
---@param value T
---@return T
function Wrapper:unwrap(value) return (transform(value, unwrap_one, layer_of(self, "unwrap"))) end

---@param value any
---@return boolean
function Wrapper:is(value) return getmetatable(value) == Tensor and rawget(value, "_layer") == layer_of(self, "is") end

local DESCRIPTION = { shape = "any", dtype = "string", device = "string" }

--- Makes a tensor of this wrapper that has no storage.
---@param description { shape: integer[], dtype: string?, device: string? }
---@param fields table?
---@return moth.Tensor
function Wrapper:new(description, fields)
  local layer = layer_of(self, "new")
  layers.check_scripted(layer, "new")
  description = errors.options("new", description, DESCRIPTION)
  errors.check(rawequal(fields, nil) or errors.is_table(fields), "new", "the fields", "a table", fields)
  local t = foreign.blank(layer.native, description.shape, description.dtype, description.device)
  rawset(t, "_layer", layer)
  if fields then set_fields(t, fields) end
  return t
end

---@param key moth.Key
---@return string
local function show_key(key) return ("%s '%s'"):format(getmetatable(key).kind, key.name) end

--- Gives a layer the key that scripts hold.
---@param layer moth.Layer
---@return table
function keys.expose(layer)
  layer.__index = (layer.kind == "wrapper" or layer.kind == "level") and Wrapper or Key
  rawset(layer, "__tostring", show_key)
  layer.key = setmetatable(new_table(0, 4), layer)
  layer.key.name = layer.name
  return layer.key
end

keys.autograd = keys.expose(layers.autograd)

--- The one mode or wrapper that has this name, such as a native library's.
---@param name string
---@return moth.Key
function keys.find(name)
  errors.check(type(name) == "string", "key", "the name", "a string", name)
  local found = layers.find(name)
  if found[2] then errors.raise("key: %d keys are named '%s'", #found, name) end
  return found[1] and found[1].key or errors.raise("key: there is no mode or wrapper %s", errors.show(name))
end

---@param who string
---@param kind string
---@param definition table
---@param below moth.Layer?
---@return table
local function define(who, kind, definition, below)
  errors.check(type(definition.name) == "string", who, "name", "a string", definition.name)
  local named = checked_handlers({ name = definition.name, kind = kind }, definition)
  local layer = layers.new(kind, definition.name, below)
  keys.expose(layer)
  install(layer, definition, named)
  return layer.key
end

---@param definition { name: string, [string]: any } with ops, fallback and any state
---@return moth.Mode
function keys.mode(definition)
  errors.check(errors.is_table(definition), "mode", "the definition", "a table", definition)
  return define("mode", "mode", definition)
end

--- The layer that a wrapper asks to be placed under. Every wrapper is under the modes already.
---@param below any
---@return moth.Layer?
local function anchor_for(below)
  if below == nil then return nil end
  local found = layers.find(below)
  errors.check(#found == 1 and found[1].kind ~= "backend", "wrapper", "below", "one wrapper, or autograd", below)
  return (found[1].kind == "wrapper" or found[1].kind == "autograd") and found[1] or nil
end

---@param definition { name: string, [string]: any } with ops, fallback, methods, below, level, batch_dims and any state
---@return moth.Wrapper
function keys.wrapper(definition)
  errors.check(errors.is_table(definition), "wrapper", "the definition", "a table", definition)
  if definition.level and definition.below then
    errors.raise("wrapper: a level ranks by its block, and takes no below")
  end
  local hidden = errors.as_number(definition.batch_dims or 0)
  errors.check(errors.is_whole(hidden, 0), "wrapper", "batch_dims", "an integer from 0", hidden)
  local key = define("wrapper", definition.level and "level" or "wrapper", definition, anchor_for(definition.below))
  getmetatable(key).batch_dims = hidden
  return key
end

return keys
