--- Libraries: ops, kernels, composites and derivatives that scripts define.
local entries = require("moth.internal.entries")
local dispatch = require("moth.internal.dispatch")
local errors = require("moth.internal.errors")
local foreign = require("moth.internal.foreign")
local layers = require("moth.internal.layers")
local ops = require("moth.internal.ops")
local tensor = require("moth.internal.tensor")

local library = {
  --- The function of each op, by namespace: `moth.ops.game.damp`.
  ---@type table<string, table<string, function>>
  namespaces = { core = {} },
}

--- Looking for a name that is not there is the time to learn what native libraries have added.
local CATCHING_UP = {
  __index = function(names, name)
    foreign.catch_up()
    return rawget(names, name)
  end,
}
setmetatable(library.namespaces, CATCHING_UP)

---@param name string
---@return table<string, function>
local function namespace_named(name)
  if not rawget(library.namespaces, name) then library.namespaces[name] = setmetatable({}, CATCHING_UP) end
  return library.namespaces[name]
end

--- Where the library that owns each namespace was opened.
local owners = { core = "Moth" }

--- The module `moth`, which also has the ops of `core`.
local module

--- The names whose overloads never change, so that their functions can be the faster kind.
local builtin = {}

--- From the end, where `close` finds each at once.
---@param list table
---@param item any which is there at most once
local function remove_from(list, item)
  for i = #list, 1, -1 do
    if list[i] == item then return table.remove(list, i) end
  end
end

--- Makes the places that hold an op's function agree with whether the op exists.
---@param family moth.Family
local function publish(family)
  local namespace, name = family.name:match("^(.*)::(.*)$")
  namespace, name = namespace or "core", name or family.name
  family.entry = family.entry or dispatch.entry(family, builtin[name] and namespace == "core")
  namespace_named(namespace)[name] = family[1] and family.entry
  if namespace == "core" then
    module[name] = family[1] and family.entry
    tensor.methods[name] = family[1] and family[1].method and family.entry or nil
  end
end

---@param moth table
function library.publish_builtins(moth)
  module = moth
  for name, family in entries(ops.families) do
    builtin[name] = true
    publish(family)
  end
end

--- Makes an op that C has defined known to scripts.
---@param outline moth.Outline
function library.admit(outline)
  local family = ops.add(outline)
  layers.notice(outline.id)
  ops.mark_composite(outline.id, foreign.has_composite(outline.id))
  publish(family)
end

--- The opposite, once C has removed it.
---@param outline moth.Outline
function library.dismiss(outline)
  local family = ops.families[outline.name]
  ops.details[outline.id] = nil
  remove_from(family, outline)
  publish(family)
end

---@class moth.Registration
---@field package _undo function?
local Registration = {}
Registration.__index = Registration

--- Undoes the registration. Doing so twice is harmless.
function Registration:remove()
  errors.check_self(getmetatable(self) == Registration and self, "remove")
  local undo = self._undo
  self._undo = nil
  if undo then undo() end
end

---@class moth.Library
---@field namespace string
---@field package _owner boolean
---@field package _registrations moth.Registration[]? nil once closed
local Library = {}
Library.__index = Library

---@param self moth.Library
---@param who string
local function check_open(self, who)
  if getmetatable(self) ~= Library then errors.raise("%s: call it on a library, with a colon", who) end
  if not self._registrations then errors.raise("%s: the library '%s' is closed", who, self.namespace) end
end

---@param self moth.Library
---@param undo function
---@return moth.Registration
local function register(self, undo)
  local registrations, registration = assert(self._registrations), setmetatable({}, Registration)
  function registration._undo()
    remove_from(registrations, registration)
    undo()
  end
  registrations[#registrations + 1] = registration
  return registration
end

--- Puts the library's namespace before a name or a schema. Built-in ops have none.
---@param self moth.Library
---@param who string
---@param text any
---@return string
local function qualify(self, who, text)
  check_open(self, who)
  errors.check(type(text) == "string" and not text:find("%z"), who, "the first argument", "a string", text)
  local namespace, rest = text:match("^%s*([%w_]+)::(.*)$")
  if namespace and namespace ~= self.namespace then
    errors.raise("%s: %s is not in the namespace '%s' of this library", who, errors.show(text), self.namespace)
  end
  return (self.namespace == "core" and "" or self.namespace .. "::") .. (rest or text:match("^%s*(.*)$"))
end

local TAGS = foreign.tag_names()

---@param tags table<string, boolean>?
---@return integer
local function tag_bits(tags)
  local bits = 0
  for name, on in entries(tags or {}) do
    errors.check(TAGS[name] or name == "composite", "def", "each key of tags", "a tag, such as pointwise", name)
    bits = bits + (on and TAGS[name] or 0)
  end
  return bits
end

---@param schema string
local function check_free(schema)
  foreign.catch_up()
  local name, overload = schema:match("^([%w_:]*)%s*%.?%s*([%w_]*)")
  local family = ops.families[name] or {}
  for _, outline in ipairs(family) do
    if outline.overload == overload or builtin[name] then
      local schema_there = ops.details[outline.id].op.schema
      errors.raise("def: %s is defined already, at %s, as %s", name, outline.source or "start-up", schema_there)
    end
  end
  if not family[1] and not name:find("::") and (module[name] or tensor.methods[name] or tensor.properties[name]) then
    errors.raise("def: moth or its tensors already have something named %s", name)
  end
end

--- Declares an op.
---@param schema string
---@param options { tags: table<string, boolean>? }?
---@return moth.Registration
function Library:def(schema, options)
  schema = qualify(self, "def", schema)
  local bits = tag_bits(errors.options("def", options, { tags = "table" }).tags)
  check_free(schema)
  local outline = foreign.define(schema, bits)
  outline.source = errors.position()
  library.admit(outline)
  return register(self, function()
    foreign.undefine(outline.id)
    library.dismiss(outline)
  end)
end

--- Makes a handler of a function that takes and returns plain values.
---@param fn function
---@param outline moth.Outline
---@return moth.Handler
local function boxed(fn, outline)
  local count = outline.arg_count
  if outline.result_count > 1 then
    return function(_, call) return { fn(unpack(call, 1, count)) } end
  end
  return function(_, call) return (fn(unpack(call, 1, count))) end
end

---@param key any
---@return moth.Layer
local function layer_for(key)
  if layers.is_backend(key) then return key end
  local found = layers.find(key)
  if found[2] then errors.raise("impl: %d keys are named '%s'; pass the key itself", #found, key) end
  return found[1] or errors.raise("impl: there is no key %s", errors.show(key))
end

--- Implements an op for one key or, without a key, as a composite of other ops. The newest wins.
---@param name string
---@param key moth.Key|moth.Layer|string|function
---@param fn function|table?
---@return moth.Registration
function Library:impl(name, key, fn)
  local outline, layer = ops.outline("impl", qualify(self, "impl", name)), layers.composites
  if fn == nil and type(key) ~= "string" and not layers.of(key) then
    fn = key
  else
    layer = layer_for(key)
    layers.check_scripted(layer, "impl")
  end
  local skips = fn == layers.fallthrough and layer.kind == "mode"
  errors.check(skips or errors.is_callable(fn), "impl", "the last argument", "a function", fn)
  local stack = layer.stacks[outline.id] or {}
  local added = {
    handler = skips and fn or boxed(fn --[[@as function]], outline),
    origin = fn,
  }
  layer.stacks[outline.id], stack[#stack + 1] = stack, added
  layers.refresh(layer, outline.id)
  return register(self, function()
    remove_from(stack, added)
    layers.refresh(layer, outline.id)
  end)
end

--- Gives an op its derivative: for each tensor argument, by name, `function(grad, out, ...)`. The newest wins.
---@param name string
---@param rules table<string, function>
---@return moth.Registration
function Library:derivative(name, rules)
  local id = ops.outline("derivative", qualify(self, "derivative", name)).id
  errors.check(errors.is_table(rules), "derivative", "the rules", "a table", rules)
  local details, tensor_names, added = ops.details[id], {}, { rules = {} }
  for _, i in ipairs(details.tensor_args) do
    tensor_names[details.op.args[i].name] = true
  end
  for arg, rule in entries(rules) do
    if not tensor_names[arg] then
      errors.raise("derivative: there is no tensor argument %s in %s", errors.show(arg), details.op.schema)
    end
    errors.check(errors.is_callable(rule), "derivative", "the rule for " .. arg, "a function", rule)
    added.rules[arg] = rule
  end
  local stack = ops.derivatives[id] or {}
  ops.derivatives[id], stack[#stack + 1] = stack, added
  layers.refresh(layers.composites, id)
  return register(self, function()
    remove_from(stack, added)
    layers.refresh(layers.composites, id)
  end)
end

--- Undoes all of the library's registrations, and gives up its namespace. Doing so twice is harmless.
function Library:close()
  if getmetatable(self) == Library and not self._registrations then return end
  check_open(self, "close")
  local registrations = assert(self._registrations)
  while registrations[1] do
    registrations[#registrations]:remove()
  end
  self._registrations = nil
  if self._owner then owners[self.namespace] = nil end
end

--- Opens a library that owns a namespace or, as a fragment, adds to one. It lasts until it is closed.
---@param namespace string
---@param options { fragment: boolean? }?
---@return moth.Library
function library.open(namespace, options)
  local is_name = type(namespace) == "string" and namespace:find("^[%a_][%w_]*$")
  errors.check(is_name, "library", "the namespace", "a name of letters, digits and underscores", namespace)
  local owner = not errors.options("library", options, { fragment = "boolean" }).fragment
  local native_owner = owner and foreign.namespace_owner(namespace)
  if owner and (owners[namespace] or native_owner) then
    errors.raise(
      "library: '%s' is owned already, by %s; pass { fragment = true } to add to it",
      namespace,
      owners[namespace] or ("the native library added at " .. native_owner)
    )
  end
  if owner then owners[namespace] = "the library opened at " .. (errors.position() or "?") end
  namespace_named(namespace)
  return setmetatable({ namespace = namespace, _owner = owner, _registrations = {} }, Library)
end

--- Defines built-in ops, each by its schema and, unless it is a primitive, its composite. A bare name in place of
--- the schema gives the composite of an op that is in the op table, and has fused kernels.
---@param overloads { [1]: string, [2]: function?, tags: table<string, boolean>? }[]
function library.define_builtins(overloads)
  local added = {}
  for _, row in ipairs(overloads) do
    local outline = row[1]:find("(", 1, true) and foreign.define(row[1], tag_bits(row.tags))
    if outline then added[ops.add(outline)] = true end
    outline = outline or ops.outline("define", row[1])
    if row[2] then
      local fn = assert(row[2])
      local function spread(_, call) return (fn(call[1], call[2], call[3], call[4])) end -- unpack ends a trace
      layers.composites.stacks[outline.id] =
        { { handler = outline.arg_count > 4 and boxed(fn, outline) or spread, origin = fn } }
      layers.refresh(layers.composites, outline.id)
    end
  end
  for family in entries(added) do
    builtin[family.name], family.entry = true, nil -- its function may have been made for a single form
    publish(family)
  end
end

-- As in ops.lua, start-up is not worth compiling.
for _, fn in ipairs({ publish, library.publish_builtins, library.define_builtins, dispatch.entry }) do
  jit.off(fn)
end

return library
