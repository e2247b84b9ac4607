--- `moth.sandbox`: a view of the module for mod scripts, with no ffi, pointers, files or native libraries. It lists
--- what a mod may use, so whatever else the module or its objects have, or gain, is out of reach.
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local handler_tables = require("moth.internal.handler_tables")
local membrane = require("moth.sandbox.membrane")
local moth = require("moth")
local nn = require("moth.nn")
local ops = require("moth.internal.ops")
local tensor = require("moth.internal.tensor")

---@param text string
---@return table<string, true>
local function set_of(text)
  local set = {}
  for name in text:gmatch("%S+") do
    set[name] = true
  end
  return set
end

local FUNCTIONS = set_of([[
  clock compile generator grad hessian is_grad_enabled is_tensor jacfwd jacrev jvp map memory value_and_grad vjp vmap]])
local NN = set_of("Buffer Parameter functional_call init isinstance")
local OPTIM = set_of("Adam AdamW RMSprop SGD clip_grad_norm_ clip_grad_value_")
local TENSOR = set_of([[
  backward device dtype element_size free get grad is_contiguous is_floating_point keep layout ndim numel requires_grad
  requires_grad_ set shape shares_storage size strides version
  align_as align_to names refine_names rename unflatten  lengths offsets to_padded  eval]])
local MODULE = set_of([[
  append apply buffers eval extra_repr forward init items load_state_dict modules named_buffers named_modules
  named_parameters parameters requires_grad_ state_dict to train zero_grad]])
local OPTIMIZER = set_of("add_param_group load_state_dict state_dict step zero_grad")
local GENERATOR = set_of("get_state initial_seed manual_seed set_state")
local CALL = set_of("arg decompose error forward infer source tensors")
local OP = set_of("args name overload returns schema tags")
local KEY = set_of("from from_packed from_padded is unwrap")
local DEFINITION = set_of("batch_dims below fallback level methods ops tensors")

local function is_public(key) return type(key) == "number" or (type(key) == "string" and key:find("^[^_]") ~= nil) end

--- The built-in op that a mod gets under a name, if any. One that may show old memory, or has side effects, is refused
--- unless its entry names an op for it.
---@return string?
local function op_named(name)
  local set = type(name) == "string" and moth.ops.core[name] and ops.sets[name]
  local op = set and ops.by_id[set[1].id]
  if op and (op.tags.uninitialized or op.tags.side_effects) then return (op:rule("sandbox")) end
  return op and name or nil
end

--- A method that refuses any other `self`, which it might write to.
---@param is fun(value: any): any
---@param method function
---@return function
local function guarded(is, name, method)
  return function(self, ...)
    errors.check_self(is(self) and {}, name)
    return method(self, ...)
  end
end

--- Makes the `get` of a kind: the listed methods, and the data and the mod's own functions whose keys `shows` accepts.
---@param is fun(value: any): any
---@param methods table<string, true>
---@param shows (fun(key: any): any)?
---@return fun(self: moth.Sandbox, real: any, key: any): any
local function getter(is, methods, shows)
  return function(self, real, key)
    if not is_public(key) then return nil end
    local value = real[key]
    if type(value) == "function" and not self._own[value] then
      return methods[key] and self:give(guarded(is, key, value))
    end
    if shows and shows(key) then return self:give(value) end
  end
end

---@param self moth.Sandbox
---@return true
local function store(self, real, key, value)
  real[key] = self:take(value)
  return true
end

--- The host sizes its buffers by what methods such as `numel` return, so a wrapper's tensor may not have its own.
local function check_member(name)
  if tensor.methods[name] and not moth.ops.core[name] then
    errors.raise("sandbox: a mod cannot replace the method %s of a tensor", errors.show(name))
  end
end

--- Converts a wrapper's methods or fields, which the mod can read back. A proxy is refused: it would expose its object.
---@param self moth.Sandbox
---@param what string
local function take_members(self, what, members)
  if not members then return members end
  errors.check(type(members) == "table", "sandbox", what, "a table", members)
  local taken = {}
  for name, value in entries(members) do
    errors.check(is_public(name) or name == "__tostring", "sandbox", "a name in " .. what, "without a first _", name)
    check_member(name)
    taken[name] = self:take(value)
  end
  return taken
end

---@param self moth.Sandbox
---@param t moth.Tensor
---@return boolean?
local function is_of_own_wrapper(self, t) return rawget(t, "_handlers") and self._own[t._handlers.key] end

--- Whether a mod's key into a tensor may be a list or another tensor.
local function is_index(key) return type(key) == "table" or type(key) == "userdata" end

---@type moth.sandbox.Kind
local Tensor = {
  name = "tensor",
  is = moth.is_tensor,
  get = function(self, t, key)
    if is_public(key) and is_of_own_wrapper(self, t) then
      local own = rawget(t, key)
      if own == nil then own = t._handlers.methods[key] end
      if own ~= nil then return self:give(own) end
    end
    if is_index(key) then return self:give(t[self:take(key)]) end
    local name = (type(key) == "number" or TENSOR[key]) and key or op_named(key)
    return name and self:give(t[name])
  end,
  set = function(self, t, key, value)
    if is_index(key) then return store(self, t, self:take(key), value) end
    local is_field = is_public(key) and is_of_own_wrapper(self, t)
    if is_field then check_member(key) end
    return (type(key) == "number" or key == "grad" or is_field) and store(self, t, key, value)
  end,
}

local function is_module(value)
  return nn.isinstance(value, nn.Module --[[@as any]])
end

local get_of_module = getter(is_module, MODULE, is_public)

---@type moth.sandbox.Kind
local Module = {
  name = "module",
  is = is_module,
  is_callable = true,
  get = get_of_module,
  set = function(self, module, key, value) return is_public(key) and store(self, module, key, value) end,
}

local function is_class(value) return type(value) == "table" and value.extend == nn.Module.extend and value._name end

---@type moth.sandbox.Kind
local Class = {
  name = "class",
  is = is_class,
  is_callable = true,
  get = function(self, class, key)
    if key ~= "extend" then return get_of_module(self, class, key) end
    return self:give(guarded(is_class, key, function(parent, name)
      local child = parent:extend(name)
      self._own[child] = true
      return child
    end))
  end,
  set = function(self, class, key, value) return self._own[class] and Module.set(self, class, key, value) end,
}

local function is_optimizer(value) return type(value) == "table" and rawget(value, "_rule") end

---@type moth.sandbox.Kind
local Optimizer = {
  name = "optimizer",
  is = is_optimizer,
  get = getter(is_optimizer, OPTIMIZER, function(key) return key ~= "param_groups" end),
  set = function(self, optimizer, key, value)
    return optimizer._rule.defaults[key] ~= nil and store(self, optimizer, key, value)
  end,
}

local function is_generator(value) return getmetatable(value) == getmetatable(moth.default_generator) end

local Op = getmetatable(moth.op("add"))

local function is_op(value) return getmetatable(value) == Op end

local function is_call(value) return type(value) == "table" and is_op(value.op) end

---@type moth.sandbox.Kind
local Call = {
  name = "call",
  is = is_call,
  get = getter(is_call, CALL, function(key) return type(key) == "number" or key == "n" or key == "op" end),
  set = function(self, call, key, value)
    return type(key) == "number" and not call.op.tags.uninitialized and store(self, call, key, value)
  end,
}

--- Splits a definition of the mod's: its state stays in `state`, and the rest is returned for the host's side.
---@param self moth.Sandbox
---@param state table
local function take_definition(self, definition, state)
  errors.check(type(definition) == "table", "sandbox", "the definition", "a table", definition)
  local taken, below = {}, rawget(definition, "below")
  errors.check(type(below) ~= "string" or below == "autograd", "sandbox", "below", 'a wrapper, or "autograd"', below)
  for name, value in entries(definition) do
    if name == "methods" then
      taken.methods = take_members(self, "the methods", value)
    elseif DEFINITION[name] then
      taken[name] = self:take(value)
    elseif state[name] == nil or type(value) == "function" then
      state[name] = value
    end
  end
  return taken
end

local get_of_key = getter(handler_tables.of, KEY, function(key) return key == "name" end)

--- Adapts a wrapper's `wrap` or `new` for the mod, checking the fields in its last argument.
---@param self moth.Sandbox
---@param method function?
---@return function?
local function maker(self, method)
  return method
    and function(key, value, fields)
      local taken = take_members(self, "the fields", fields)
      return self:give(function(real, inner) return method(real, inner, taken) end)(key, value)
    end
end

--- A mod's key is on only in its own blocks, so it has no `include`.
---@type moth.sandbox.Kind
local Key = {
  name = "key",
  is = handler_tables.of,
  get = function(self, key, name)
    local state = self._own[key] and key._state
    if state and state[name] ~= nil then return state[name] end
    if state and name == "update" then
      return function(_, definition) key:update(take_definition(self, definition, state)) end
    end
    if name == "wrap" or (state and name == "new") then return maker(self, key[name]) end
    return get_of_key(self, key, name)
  end,
  set = function(self, key, name, value)
    if self._own[key] then key._state[name] = value end
    return self._own[key]
  end,
}

---@type moth.sandbox.Kind[]
local KINDS = {
  Tensor,
  Key,
  Module,
  Class,
  Optimizer,
  Call,
  { name = "op", is = is_op, get = getter(is_op, {}, function(key) return OP[key] end) },
  { name = "generator", is = is_generator, get = getter(is_generator, GENERATOR) },
  { name = "marker", is = function(value) return value == moth.fallthrough end, get = function() end },
}

--- Makes the mod's `mode` or `wrapper`.
---@param self moth.Sandbox
---@param name "mode"|"wrapper"
local function definer(self, name)
  return function(definition)
    local state = {}
    local taken = take_definition(self, definition, state)
    errors.check(type(state.name) == "string", name, "name", "a string", state.name)
    taken.name = "mod:" .. state.name -- the host finds its own keys by their names, such as "cpu"
    local key = moth[name](taken) --[[@as moth.Key]]
    key._state, self._own[key] = state, true
    return self:give(key)
  end
end

--- Adds the functions that run a block. The block's arguments and results stay on the mod's side.
---@param self moth.Sandbox
local function add_blocks(self)
  local view = self.moth
  ---@return any
  local function callable(fn)
    if type(fn) == "userdata" and self._taken[fn] then
      return function(...) return fn(...) end
    end
    return type(fn) == "table" and {} or fn
  end
  function view.no_grad(fn, ...) return moth.no_grad(callable(fn), ...) end
  function view.with(key, fn, ...) return moth.with(self:take(key), callable(fn), ...) end
  function view.without(key, fn, ...)
    errors.check(self._own[self:take(key)], "without", "the first argument", "one of the mod's own keys", key)
    return moth.without(self:take(key), callable(fn), ...)
  end
  for _, name in ipairs({ "scope", "unscoped" }) do
    view[name] = function(fn, ...)
      errors.check(errors.is_callable(callable(fn)), name, "the first argument", "a function", fn)
      local results, count
      local function note(...)
        results, count = { ... }, select("#", ...)
        return membrane.objects_in(self, results) -- which the scope spares
      end
      moth[name](function(...) return note(fn(...)) end, ...)
      return unpack(results, 1, count)
    end
  end
end

--- Makes the sandbox of one mod. Its field `moth` is the view, which belongs to that mod alone.
---@return moth.Sandbox
return function()
  local self = membrane.new(KINDS)
  local shown = { version = moth.version, fallthrough = moth.fallthrough, nn = {}, optim = {} }
  for _, name in ipairs(moth.list_ops()) do
    shown[name] = op_named(name) and moth[op_named(name)]
  end
  for name in entries(FUNCTIONS) do
    shown[name] = function(...) return moth[name](...) end -- some load on first use
  end
  for name, value in entries(getmetatable(nn).whole()) do
    shown.nn[name] = (NN[name] or is_class(value)) and value or nil
  end
  for name in entries(OPTIM) do
    shown.optim[name] = moth.optim[name]
  end
  self.moth = self:give(shown)
  self.moth.mode, self.moth.wrapper = definer(self, "mode"), definer(self, "wrapper")
  add_blocks(self)
  return self
end
