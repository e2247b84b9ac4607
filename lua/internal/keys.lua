--- The keys that scripts define. A **mode** is on for a block, like a TorchDispatchMode. A **wrapper** is carried by
--- tensors, like a tensor subclass. A **level** is a wrapper that one call of a transform makes.
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local native = require("moth.internal.native")
local handler_tables = require("moth.internal.handler_tables")
local modules = require("moth.internal.modules")
local new_table = require("table.new")
local ops = require("moth.internal.ops")
local scope = require("moth.internal.scope")
local tensor = require("moth.internal.tensor")
local transform = require("moth.internal.call").transform

local getmetatable, rawget, rawset = getmetatable, rawget, rawset
local Tensor, state, native_wrap, adopt = native.Tensor, native.state, native.wrap, tensor.adopt
local may_outlive, setmetatable = native.may_outlive, setmetatable
local ndim = tensor.methods.ndim -- the true one, which C counts on, whatever a wrapper's method says

local keys = {}

--- A key's other fields are its own state.
---@class moth.Key
---@field name string
---@field [string] any
local Key = {}

---@class moth.Mode: moth.Key

---@class moth.Wrapper: moth.Key
local Wrapper = setmetatable({}, { __index = Key })

---@return moth.HandlerTable
local function table_of(key, caller)
  return handler_tables.of(key) or errors.raise("%s: call it on a mode or a wrapper, with a colon", caller)
end

---@param handlers { name: string, kind: string }
---@param what string
local function check_handler(handlers, what, handler)
  if handler == handler_tables.fallthrough and handlers.kind ~= "mode" then
    errors.raise("%s: only a mode can fall through, since a wrapper must open its tensors", handlers.name)
  end
  local is_handler = handler == handler_tables.fallthrough or errors.is_callable(handler)
  errors.check(is_handler, handlers.name, what, "a function", handler)
end

--- Checks all of a definition's handlers, so that a bad one changes nothing. Returns its `ops`, as a copy.
---@param handlers { name: string, kind: string }
---@param definition table
---@return table<string, moth.Handler|table>
local function checked_handlers(handlers, definition)
  if definition.fallback then check_handler(handlers, "fallback", definition.fallback) end
  for _, name in ipairs(handlers.kind == "mode" and { "on_kernel", "on_module" } or {}) do
    local method = definition[name]
    errors.check(not method or errors.is_callable(method), handlers.name, name, "a function", method)
  end
  local own, methods = definition.ops, handlers.kind ~= "mode" and definition.methods
  errors.check(not own or errors.is_table(own), handlers.name, "ops", "a table", own)
  errors.check(not methods or errors.is_table(methods), handlers.name, "methods", "a table", methods)
  local named, fields = {}, handlers.kind ~= "mode" and definition.tensors
  errors.check(
    not fields or errors.is_table(fields) and (fields[1] or not entries(fields)(fields)),
    handlers.name,
    "tensors",
    "a list of the names of fields",
    fields
  )
  for _, name in ipairs(fields or named) do
    errors.check(type(name) == "string", handlers.name, "each item of tensors", "the name of a field", name)
  end
  for name, handler in entries(own or named) do
    errors.check(type(name) == "string", handlers.name, "each key of ops", "an op's name", name)
    name = name:gsub("^core::", "")
    -- A library's op may be defined later. A built-in one exists by now, or is misspelt.
    if not name:find("::") and not ops.left_out[name] then ops.find(handlers.name, name) end
    check_handler(handlers, "the handler of " .. name, handler)
    named[name] = handler
  end
  return named
end

--- Whoever asks for a shape or for strides may change the list, so a wrapper's own methods give copies.
---@param methods table<string, any>
---@return table<string, any>
local function copying_lists(methods)
  local copying = methods
  for _, name in ipairs({ "shape", "strides" }) do
    if errors.is_callable(methods[name]) then
      copying = copying == methods and setmetatable({}, { __index = methods }) or copying
      copying[name] = function(...)
        local list = methods[name](...)
        errors.check(errors.is_table(list), name, "what the wrapper's method returns", "a list", list)
        return { unpack(list) }
      end
    end
  end
  return copying
end

local HANDLER_FIELDS = { ops = true, fallback = true }
local WRAPPER_FIELDS = { methods = true, below = true, level = true, batch_dims = true, tensors = true }

--- Installs a definition's handlers and functions, and any of its state that the key lacks.
---@param handlers moth.HandlerTable
---@param definition table
---@param named table<string, moth.Handler|table>
local function install(handlers, definition, named)
  if definition.tensors ~= nil and handlers.kind ~= "mode" then
    require("moth.internal.held").declare(handlers, definition.tensors)
  end
  if definition.ops ~= nil then handler_tables.set_handlers(handlers, named) end
  if definition.fallback ~= nil then handler_tables.set_fallback(handlers, definition.fallback or nil) end
  if definition.methods ~= nil and handlers.kind ~= "mode" then
    handlers.methods = copying_lists(definition.methods or {})
  end
  for field, value in entries(definition) do
    local is_state = not HANDLER_FIELDS[field] and (handlers.kind == "mode" or not WRAPPER_FIELDS[field])
    if is_state and (rawget(handlers.key, field) == nil or type(value) == "function") then
      handlers.key[field] = value
    end
  end
end

--- Replaces the `ops`, `fallback`, `methods` and other functions that `definition` has; false removes one of the
--- first three. The key keeps its place and its state, and gains any state that is new.
---@param definition table
function Key:update(definition)
  local handlers = table_of(self, "update")
  handler_tables.check_scripted(handlers, "update")
  errors.check(errors.is_table(definition), "update", "the definition", "a table", definition)
  install(handlers, definition, checked_handlers(handlers, definition))
end

--- Keeps alive the handler tables that are included or excluded outside all blocks.
---@type table<string, table<moth.HandlerTable, true>>
local switched = { include = {}, exclude = {} } -- luacheck: ignore 241

---@param key moth.Key
---@param which "include"|"exclude"
---@param on boolean
local function switch(key, which, on)
  local handlers = table_of(key, which)
  errors.check(type(on) == "boolean", which, "the argument", "true or false", on)
  native.switch(handlers.native, which == "exclude", on)
  if handlers.kind == "mode" then modules.may_be_watched = true end
  switched[which][handlers] = on or nil
end

--- Includes the key outside all blocks, or stops doing so.
---@param on boolean
function Key:include(on) switch(self, "include", on) end

--- Excludes the key outside all blocks, whatever `include` says, or stops doing so.
---@param on boolean
function Key:exclude(on) switch(self, "exclude", on) end

--- Whether the running coroutine is in a `with` of this key that it opened itself, rather than one of its resumer's.
---@return boolean
function Key:is_entered() return (select(2, native.standing(table_of(self, "is_entered").native))) end

--- For each tensor, the wrapper tensors below autograd that hold it. They are ranked again if it comes to require grad.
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
    native.hold(state, holder._handle, held._handle)
    keys.lift_holders(holder)
  end
end

--- Ranks `holder` above each tensor in `value`.
---@param holder moth.Tensor
---@param value table
---@param seen table<table, true>?
local function hold(holder, value, seen)
  if getmetatable(value) == Tensor then
    native.hold(state, holder._handle, value._handle)
    scope.note_link(holder, value)
    if holder._handlers.below_autograd then note_low_holder(holder, value) end
  elseif not handler_tables.of(value) and not (seen and seen[value]) then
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
      errors.raise("%s: a field of a tensor cannot be named %s", t._handlers.name, errors.show(name))
    end
    rawset(t, name, value)
    if type(value) == "table" then hold(t, value) end
  end
end

---@param inner moth.Tensor
---@param handlers moth.HandlerTable
---@param fields table?
---@return moth.Tensor
local function wrap_one(inner, handlers, fields)
  local hidden = handlers.batch_dims
  if hidden > 0 and ndim(inner) < hidden then
    errors.raise("wrap: '%s' hides %d dimensions, but the tensor has %d", handlers.name, hidden, ndim(inner))
  end
  local handle = native_wrap(state, handlers.native, inner._handle, hidden)
  if handle == 0 then
    tensor.reject(inner, "wrap")
    errors.raise("wrap: out of memory")
  end
  local t = { _handle = 0, _handlers = false, inner = false } -- see Note [Table templates] in tensor.lua
  t._handle, t._handlers, t.inner = handle < 0 and -handle or handle, handlers, inner
  if handle < 0 and not fields then
    setmetatable(t, Tensor)
  else
    adopt(t)
  end
  if handlers.below_autograd then note_low_holder(t, inner) end
  if fields then set_fields(t, fields) end
  if scope.is_open and may_outlive(state, t._handle, inner._handle) then scope.note_holder(t) end
  return t
end

--- Wraps a tensor, or each one in a list or a call. The result has `fields`, and the tensor as `inner`.
---@generic T
---@param value T
---@param fields table?
---@return T
function Wrapper:wrap(value, fields)
  local handlers = getmetatable(self) -- the usual case calls no helper; see the note in dispatch.lua
  if type(handlers) ~= "table" or not rawequal(rawget(handlers, "key"), self) then table_of(self, "wrap") end
  if handlers.is_shared then handler_tables.check_scripted(handlers, "wrap") end
  if not rawequal(fields, nil) then errors.check(errors.is_table(fields), "wrap", "the fields", "a table", fields) end
  if getmetatable(value) == Tensor then return (wrap_one(value, handlers, fields)) end
  return (transform(value, wrap_one, handlers, fields))
end

---@param t moth.Tensor
---@param handlers moth.HandlerTable
---@return moth.Tensor
local function unwrap_one(t, handlers)
  if rawget(t, "_handlers") ~= handlers then return t end
  return rawget(t, "inner")
    or errors.raise("unwrap: this '%s' tensor was made by new, and has no inner one", handlers.name)
end

--- Replaces this wrapper's tensors, in a tensor, a list or a call, by their `inner` ones.
---@generic T
---@param value T
---@return T
function Wrapper:unwrap(value)
  local handlers, op = getmetatable(self), getmetatable(value)
  if type(handlers) ~= "table" or not rawequal(rawget(handlers, "key"), self) then table_of(self, "unwrap") end
  if type(op) ~= "table" or not rawget(op, "is_small") then return (transform(value, unwrap_one, handlers)) end
  local a, b, c = rawget(value, 1), rawget(value, 2), rawget(value, 3)
  if getmetatable(a) == Tensor and rawget(a, "_handlers") == handlers then
    a = rawget(a, "inner") or unwrap_one(a, handlers)
  end
  if getmetatable(b) == Tensor and rawget(b, "_handlers") == handlers then
    b = rawget(b, "inner") or unwrap_one(b, handlers)
  end
  if getmetatable(c) == Tensor and rawget(c, "_handlers") == handlers then
    c = rawget(c, "inner") or unwrap_one(c, handlers)
  end
  return (setmetatable({ a, b, c, (rawget(value, 4)) }, op))
end

---@param t any
---@return boolean
function Wrapper:is(t) return getmetatable(t) == Tensor and rawget(t, "_handlers") == table_of(self, "is") end

local DESCRIPTION = { shape = "any", dtype = "string", device = "string" }

--- Makes a tensor of this wrapper that has no storage.
---@param description { shape: integer[], dtype: string?, device: string? }
---@param fields table?
---@return moth.Tensor
function Wrapper:new(description, fields)
  local handlers = table_of(self, "new")
  handler_tables.check_scripted(handlers, "new")
  description = errors.options("new", description, DESCRIPTION)
  errors.check(rawequal(fields, nil) or errors.is_table(fields), "new", "the fields", "a table", fields)
  local t = (tensor.sizes or native).blank(handlers.native, description.shape, description.dtype, description.device)
  rawset(t, "_handlers", handlers)
  if fields then set_fields(t, fields) end
  return t
end

local function show_key(key) return ("%s '%s'"):format(getmetatable(key).kind, key.name) end

--- Makes the key that scripts hold for a handler table.
---@param handlers moth.HandlerTable
---@return table
function keys.expose(handlers)
  handlers.__index = (handlers.kind == "wrapper" or handlers.kind == "level") and Wrapper or Key
  rawset(handlers, "__tostring", show_key)
  handlers.key = setmetatable(new_table(0, 4), handlers)
  handlers.key.name = handlers.name
  return handlers.key
end

keys.autograd = keys.expose(handler_tables.autograd)

--- The one mode or wrapper that has this name, such as a native library's.
---@param name string
---@return moth.Key
function keys.find(name)
  errors.check(type(name) == "string", "key", "the name", "a string", name)
  local found = handler_tables.find(name)
  if found[2] then errors.raise("key: %d keys are named '%s'", #found, name) end
  return found[1] and found[1].key or errors.raise("key: there is no mode or wrapper %s", errors.show(name))
end

---@param kind string
---@param definition table
---@param below moth.HandlerTable?
---@return table
local function define(caller, kind, definition, below)
  local name = definition.name
  errors.check(type(name) == "string", caller, "name", "a string", name)
  local named = checked_handlers({ name = name, kind = kind }, definition)
  local handlers = handler_tables.new(kind, name, below)
  keys.expose(handlers)
  install(handlers, definition, named)
  return handlers.key
end

---@param definition { name: string, [string]: any } with ops, fallback and any state
---@return moth.Mode
function keys.mode(definition)
  errors.check(errors.is_table(definition), "mode", "the definition", "a table", definition)
  return define("mode", "mode", definition)
end

--- The handler table that a wrapper asks to be placed under. Every wrapper is under the modes already.
---@return moth.HandlerTable?
local function anchor_for(below)
  if below == nil then return nil end
  local found = handler_tables.find(below)
  errors.check(#found == 1 and found[1].kind ~= "backend", "wrapper", "below", "one wrapper, or autograd", below)
  return (found[1].kind == "wrapper" or found[1].kind == "autograd") and found[1] or nil
end

---@param definition { name: string, [string]: any } with the fields in docs/dispatch.md, and any state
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
