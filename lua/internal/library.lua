--- `moth.library`, like torch.library: the ops, kernels, composites and rules that scripts define. Each is a
--- **registration**, which can be undone. To **publish** an op is to put its function in `moth.ops`.
local entries = require("moth.internal.entries")
local dispatch = require("moth.internal.dispatch")
local errors = require("moth.internal.errors")
local native = require("moth.internal.native")
local handler_tables = require("moth.internal.handler_tables")
local ops = require("moth.internal.ops")
local tensor = require("moth.internal.tensor")

local composites = handler_tables.composites

local library = {
  --- The function of each op, by namespace: `moth.ops.game.damp`.
  ---@type table<string, table<string, function>>
  namespaces = { core = {} },
}

--- A lookup that misses first checks whether a native library has added the name.
local CATCHING_UP = {
  __index = function(names, name)
    native.catch_up()
    return rawget(names, name)
  end,
}
setmetatable(library.namespaces, CATCHING_UP)

---@return table<string, function>
local function namespace_named(name)
  if not rawget(library.namespaces, name) then library.namespaces[name] = setmetatable({}, CATCHING_UP) end
  return library.namespaces[name]
end

--- Where the library that owns each namespace was opened.
local owners = { core = "Moth" }

--- The module `moth`, which also has the ops of `core`.
local module

--- Removes `item`. Searches from the end, where `close` finds each registration at once.
---@param list table
---@param item any which is there at most once
local function remove_from(list, item)
  for i = #list, 1, -1 do
    if list[i] == item then return table.remove(list, i) end
  end
end

--- Makes `fn` the function of a name in `core`, for the module and, unless `is_method` is false, for tensors.
---@param name string
---@param fn function?
---@param is_method boolean?
function library.publish_core(name, fn, is_method)
  module[name], library.namespaces.core[name], tensor.methods[name] = fn, fn, is_method ~= false and fn or nil
end

--- Makes the places that hold an op's function agree with whether the op exists.
---@param set moth.OverloadSet
local function publish(set)
  local namespace, name = set.name:match("^(.*)::(.*)$")
  set.call = set.call or dispatch.entry(set, set[1].is_builtin)
  if not namespace then return library.publish_core(set.name, set[1] and set.call, set[1] and set[1].is_method) end
  namespace_named(namespace)[name] = set[1] and set.call
end

library.publish = publish

--- Gives the module the functions of the built-in ops, once all of those are defined.
---@param moth table
function library.publish_builtins(moth)
  module = moth
  for _, set in entries(ops.sets) do
    publish(set)
  end
end

--- Makes an op that C has defined known to scripts, and to the keys that named it before it existed.
---@param op moth.Op
function library.admit(op)
  local set = ops.add(op)
  for _, handlers in entries(handler_tables.all) do
    if handler_tables.registered(handlers, op) then handler_tables.refresh(handlers, op) end
  end
  handler_tables.refresh(composites, op)
  publish(set)
end

--- Hides an op that C has removed.
---@param op moth.Op
function library.dismiss(op)
  ops.defined[op.id], ops.by_id[op.id] = nil, nil
  remove_from(ops.sets[op.name], op)
  publish(ops.sets[op.name])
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
local function check_open(self, caller)
  if getmetatable(self) ~= Library then errors.raise("%s: call it on a library, with a colon", caller) end
  if not self._registrations then errors.raise("%s: the library '%s' is closed", caller, self.namespace) end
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
---@return string
local function qualify(self, caller, text)
  check_open(self, caller)
  errors.check(type(text) == "string" and not text:find("%z"), caller, "the first argument", "a string", text)
  local namespace, rest = text:match("^%s*([%w_]+)::(.*)$")
  if namespace and namespace ~= self.namespace then
    errors.raise("%s: %s is not in the namespace '%s' of this library", caller, errors.show(text), self.namespace)
  end
  return (self.namespace == "core" and "" or self.namespace .. "::") .. (rest or text:match("^%s*(.*)$"))
end

local TAGS = native.tag_names()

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
  native.catch_up()
  local name, overload = schema:match("^([%w_:]*)%s*%.?%s*([%w_]*)")
  local set = ops.sets[name] or {}
  for _, op in ipairs(set) do
    if op.overload == overload or op.is_builtin then
      local other = ops.by_id[op.id]
      errors.raise("def: %s is defined already, at %s, as %s", name, other.source or "start-up", other.schema)
    end
  end
  if not set[1] and not name:find("::") and (module[name] or tensor.methods[name] or tensor.properties[name]) then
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
  local op = native.op(native.define(schema, bits))
  op.source = errors.position()
  library.admit(op)
  return register(self, function()
    native.undefine(op.id)
    library.dismiss(op)
  end)
end

--- Makes a handler of a function that takes and returns plain values.
---@param fn function
---@param op moth.Op
---@return moth.Handler
local function boxed(fn, op)
  local count = op.arg_count
  if op.result_count > 1 then
    return function(_, call) return { fn(unpack(call, 1, count)) } end
  end
  if op.is_builtin and count <= 4 then -- unpack would end a trace
    return function(_, call) return (fn(call[1], call[2], call[3], call[4])) end
  end
  return function(_, call) return (fn(unpack(call, 1, count))) end
end

--- Pushes `added` on `stacks[name]`, until the registration that it returns is removed.
---@param self moth.Library
---@param handlers moth.HandlerTable whose handler for `op` depends on that stack
---@param op moth.Op
---@return moth.Registration
local function push(self, handlers, op, stacks, name, added)
  local stack = stacks[name] or {}
  stacks[name], stack[#stack + 1] = stack, added
  handler_tables.refresh(handlers, op)
  return register(self, function()
    remove_from(stack, added)
    op.plans = {} -- one may hold the rule, and all that it refers to
    handler_tables.refresh(handlers, op)
  end)
end

--- A backend has no key, and a mode may share its name, so the runtime's own scripts pass a backend's handler table.
---@return moth.HandlerTable
local function table_for(key)
  if type(key) == "table" and rawget(key, "is_shared") == true and key.kind == "backend" then return key end
  local found = handler_tables.find(key)
  if found[2] then errors.raise("impl: %d keys are named '%s'; pass the key itself", #found, key) end
  return found[1] or errors.raise("impl: there is no key %s", errors.show(key))
end

--- Implements an op for one key or, without a key, as a composite of other ops. The newest wins.
---@param name string
---@param key moth.Key|moth.HandlerTable|string|function
---@param fn function|table?
---@return moth.Registration
function Library:impl(name, key, fn)
  local op, handlers = ops.find("impl", qualify(self, "impl", name)), composites
  if fn == nil and type(key) ~= "string" and not handler_tables.of(key) then
    fn = key
  else
    handlers = table_for(key)
    handler_tables.check_scripted(handlers, "impl")
  end
  local skips = fn == handler_tables.fallthrough and handlers.kind == "mode"
  errors.check(skips or errors.is_callable(fn), "impl", "the last argument", "a function", fn)
  local handler = skips and fn or boxed(fn --[[@as function]], op)
  return push(self, handlers, op, handlers.stacks, op.id, { handler = handler, origin = fn })
end

--- Gives an op its derivative: for each tensor argument, by name, `function(grad, out, ...)`. The newest wins.
---@param name string
---@param rules table<string, function>
---@return moth.Registration
function Library:derivative(name, rules)
  local op, tensor_names, own = ops.find("derivative", qualify(self, "derivative", name)), {}, {}
  errors.check(errors.is_table(rules), "derivative", "the rules", "a table", rules)
  for _, i in ipairs(op.tensor_args) do
    tensor_names[op.args[i].name] = true
  end
  for arg, rule in entries(rules) do
    if not tensor_names[arg] then
      errors.raise("derivative: there is no tensor argument %s in %s", errors.show(arg), op.schema)
    end
    errors.check(errors.is_callable(rule), "derivative", "the rule for " .. arg, "a function", rule)
    own[arg] = rule
  end
  native.observe(op.id, native.constants.HANDLER_NONE) -- autograd observes only ops with their built-in rules
  return push(self, composites, op, op.library_rules, "vjp", { rule = own })
end

--- The transforms that look rules up with `op:rule`, and so need not be loaded when a library gives one.
local TRANSFORMS = { vmap = "vmap", named = "named", nested = "nested", flops = "flops" }

--- Gives an op its rule for a built-in transform or, as `impl` does, for any other wrapper. The newest wins.
---@param name string
---@param transform string|moth.Wrapper
---@param fn function
---@return moth.Registration
function Library:rule(name, transform, fn)
  local op = ops.find("rule", qualify(self, "rule", name))
  errors.check(errors.is_callable(fn), "rule", "the last argument", "a function", fn)
  local handlers = handler_tables.find(transform)[1]
  local known = TRANSFORMS[handlers and handlers.name or transform]
  if known then return push(self, composites, op, op.library_rules, known, { rule = fn }) end
  local wanted = '"vmap", "named", "nested", "flops" or a wrapper'
  errors.check(handlers and handlers.kind == "wrapper", "rule", "the transform", wanted, transform)
  return self:impl(name, transform, fn)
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
  local native_owner = owner and native.namespace_owner(namespace)
  local taken = owner and owners[namespace] or native_owner and "the native library added at " .. native_owner
  if taken then
    errors.raise("library: '%s' is owned already, by %s; pass { fragment = true } to add to it", namespace, taken)
  end
  if owner then owners[namespace] = "the library opened at " .. (errors.position() or "?") end
  namespace_named(namespace)
  return setmetatable({ namespace = namespace, _owner = owner, _registrations = {} }, Library)
end

--- Defines a built-in op that is not in C's op table.
---@param schema string
---@param tags integer their bits
---@return moth.Op
function library.define_builtin(schema, tags)
  local op = native.op(native.define(schema, tags))
  op.is_builtin = true
  ops.add(op)
  return op
end

--- Sets the composite of a built-in op, below any that a library has given it.
---@param op moth.Op
---@param fn function takes and returns plain values, unless `is_handler`
---@param is_handler boolean?
function library.set_builtin_composite(op, fn, is_handler)
  composites.stacks[op.id] = composites.stacks[op.id] or {}
  composites.stacks[op.id][1] = { handler = is_handler and fn or boxed(fn, op), origin = fn }
  handler_tables.refresh(composites, op)
end

-- As in ops.lua, start-up is not worth compiling.
for _, fn in ipairs({ publish, library.publish_builtins, library.publish_core, dispatch.entry }) do
  jit.off(fn)
end
jit.off(library.define_builtin)
jit.off(library.set_builtin_composite)

return library
