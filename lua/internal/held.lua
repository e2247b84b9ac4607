--- Wrapper tensors that hold several others. A wrapper declares those fields by `tensors`, and its tensors are then
--- **compounds**: transforms, modules and files take one apart into its **parts**, and put it together again.
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local handler_tables = require("moth.internal.handler_tables")
local ops = require("moth.internal.ops")
local tensor = require("moth.internal.tensor")

local is_tensor = tensor.is_tensor

local held = { is_in_use = false } -- until a wrapper has declared its parts

---@param value any
---@return boolean
function held.is_compound(value)
  local handlers = is_tensor(value) and rawget(value, "_handlers")
  return handlers and handlers.tensors and true or false
end

--- Whether `suits` holds for a value, or for any in its plain tables.
---@param value any
---@param suits fun(value: any): any
---@param seen table<table, true>
---@return boolean
local function has(value, suits, seen)
  if suits(value) then return true end
  if type(value) ~= "table" or getmetatable(value) or seen[value] then return false end
  seen[value] = true
  for _, item in entries(value) do
    if has(item, suits, seen) then return true end
  end
  return false
end

--- A wrapper tensor's own fields.
---@param t moth.Tensor
---@return table<string, any>
function held.fields(t)
  local fields = {}
  for name, value in entries(t) do
    if not tensor.is_reserved(name) then fields[name] = value end
  end
  return fields
end

---@param handlers moth.HandlerTable
---@param name string of a field
---@return boolean
function held.is_declared(handlers, name)
  return handlers.tensors and (name == "inner" or handlers.tensors[name]) or false
end

--- The fields that hold a compound's parts.
---@param t moth.Tensor
---@return table<string, any>
function held.declared(t)
  local fields = { inner = rawget(t, "inner") }
  for _, name in ipairs(t._handlers.tensors) do
    fields[name] = rawget(t, name)
  end
  return fields
end

---@param t moth.Tensor
---@param caller string
local function check_fields(t, caller)
  local handlers = t._handlers --[[@as moth.HandlerTable]]
  for name, value in entries(held.fields(t)) do
    local is_lost = not held.is_declared(handlers, name)
      and has(value, name == "inner" and held.is_compound or is_tensor, {})
    if is_lost then
      local text = "%s: a '%s' tensor holds a tensor in its field '%s', which would be lost; list that field in the "
        .. "wrapper's `tensors`"
      errors.raise(text, caller, handlers.name, name)
    end
  end
  held.check(rawget(t, "inner"), caller)
end

jit.off(check_fields)

--- Raises if a value is a wrapper tensor that holds tensors which its wrapper does not declare.
---@param value any
---@param caller string
function held.check(value, caller)
  local handlers = is_tensor(value) and rawget(value, "_handlers")
  if handlers and handlers.kind ~= "level" and handlers.tensors ~= false then check_fields(value, caller) end
end

--- What it takes to make a tensor like a compound, which may have been freed by then.
---@class moth.CompoundModel: moth.Description
---@field handlers moth.HandlerTable
---@field first integer[]? the shape of its first part
---@field typed integer? the position of the first part that has its dtype

---@param t moth.Tensor a compound
---@return moth.CompoundModel
function held.model(t)
  local parts, model = held.parts(t), { handlers = t._handlers, dtype = t:dtype(), device = t:device() }
  model.shape, model.first = tensor.example_shape(t), parts[1] and tensor.example_shape(parts[1])
  for i = #parts, 1, -1 do
    model.typed = parts[i]:dtype() == model.dtype and i or model.typed
  end
  return model
end

--- The shape of a compound, given its new first part. A transform adds or removes first dimensions.
---@param model moth.CompoundModel
---@param part moth.Tensor
---@return integer[]
local function shape_with(model, part)
  local shape, sizes = model.shape, part:shape()
  if table.concat(shape, " ") == table.concat(model.first, " ") then return sizes end
  local added = #sizes - #model.first
  return table.move(shape, 1 + math.max(-added, 0), #shape, math.max(added, 0) + 1, { unpack(sizes, 1, added) })
end

--- A compound with these fields. Its dtype, its device and, unless it is given, its shape follow those of its parts.
---@param model moth.CompoundModel
---@param fields table<string, any> is consumed
---@param shape integer[]?
---@return moth.Tensor
function held.rebuild(model, fields, shape)
  local key, inner, declared = model.handlers.key, fields.inner, {}
  ---@cast key moth.Wrapper
  fields.inner = nil
  if inner then return key:wrap(inner, fields) end
  for i, name in ipairs(model.handlers.tensors) do
    declared[i] = fields[name] or false
  end
  local parts = held.parts(declared)
  return key:new({
    shape = shape or parts[1] and shape_with(model, parts[1]) or model.shape,
    dtype = parts[model.typed] and parts[model.typed]:dtype() or model.dtype,
    device = parts[1] and parts[1]:device() or model.device,
  }, fields)
end

--- Copies a compound, with `fn(part, name)` in place of each part, in the order of their declaration. The names
--- continue `name`, as in "weight.u". Any other tensor is its own one part.
---@param value any
---@param fn fun(part: moth.Tensor, name: string): moth.Tensor?
---@param name string?
---@param is_visit boolean? nothing is copied
---@return any
function held.map(value, fn, name, is_visit)
  local is_compound = held.is_compound(value)
  if is_tensor(value) and not is_compound then return fn(value, name or "") or value end
  if not is_compound and (type(value) ~= "table" or getmetatable(value)) then return value end
  local fields, keys = is_compound and held.fields(value) or {}, {}
  for key, item in entries(is_compound and keys or value) do
    fields[key], keys[#keys + 1] = item, key
  end
  table.sort(keys, function(a, b) return type(a) == type(b) and a < b or type(a) < type(b) end)
  if is_compound then keys = { "inner", unpack(value._handlers.tensors) } end
  for _, key in ipairs(keys) do
    fields[key] = held.map(fields[key], fn, name and name .. "." .. key, is_visit)
  end
  return is_compound and not is_visit and held.rebuild(held.model(value), fields) or fields
end

--- The parts of a tensor, or of those in a plain table, and their names.
---@param t any
---@param name string?
---@return moth.Tensor[] parts
---@return string[] names
function held.parts(t, name)
  if is_tensor(t) and not held.is_compound(t) then return { t }, { name } end
  local parts, names = {}, {}
  held.map(t, function(part, path)
    parts[#parts + 1], names[#names + 1] = part, path
  end, name, true)
  return parts, names
end

--- A list of tensors, with the parts of each compound in its place. Raises for one that does not declare its parts.
---@param list any[]
---@param caller string
---@return any[]
function held.expand(list, caller)
  local all = {}
  for i = 1, table.maxn(list) do
    held.check(list[i], caller)
    local parts = held.is_compound(list[i]) and held.parts(list[i]) or { list[i] or false }
    table.move(parts, 1, #parts, #all + 1, all)
  end
  return all
end

--- Raises for a compound that cannot gain or lose a first dimension in all its parts. One of a lower rank may be meant
--- to broadcast, and would then be aligned with other dimensions.
---@param t moth.Tensor
---@param caller string
function held.check_ranks(t, caller)
  local parts, names = held.parts(t, t._handlers.name)
  for i, part in ipairs(parts) do
    if part:ndim() < t:ndim() then
      errors.raise("%s: %s has fewer dimensions than its tensor; give it all, with sizes of 1", caller, names[i])
    end
  end
end

local function decompose(_, call) return call:decompose() end

--- Makes a function that gives a call to the wrapper of its first compound, whatever ranks above that. Returns nil if
--- the call has none.
---@param call moth.Call
---@return (fun(): any)? run
function held.opener(call)
  for _, t in ipairs(call:tensors()) do
    local handlers = held.is_compound(t) and t._handlers
    if handlers then
      local handler = handlers.by_op[call.op.id] or handlers.fallback
      if not (handler or call.op.tags.composite) then
        call:error("the key '%s' has no handler for it", handlers.name)
      end
      return function() return (handler or decompose)(handlers.key, call) end
    end
  end
end

--- The handler of `to` for a compound, unless its wrapper has one: it moves every part, and converts the float ones.
---@param key moth.Wrapper
---@param call moth.Call
---@return any
function held.convert(key, call)
  local t, out, fallback = call[1], call:infer(), getmetatable(key).fallback
  local is_cast = out.dtype ~= t:dtype()
  if not key:is(t) or is_cast and not (t:is_floating_point() and out.dtype:find("float")) then
    return fallback and fallback(key, call) or call:error("a '%s' tensor cannot become %s", key.name, out.dtype)
  end
  local function convert(part)
    return part:to(
      out.device,
      is_cast and part:is_floating_point() and out.dtype or part:dtype(),
      { copy = call:arg("copy") }
    )
  end
  local converted = held.map(t, convert)
  if converted:dtype() == out.dtype then return converted end
  return key:new(out, held.fields(converted))
end

local function detach(part) return part:detach() end

--- The handlers of a wrapper that declares `tensors`, unless it has its own.
local DEFAULTS = {
  to = held.convert,
  detach = function(key, call) return key:is(call[1]) and held.map(call[1], detach) or call:forward() end,
}

--- Stores the `tensors` of a wrapper's definition, which have been checked.
---@param handlers moth.HandlerTable
---@param names string[]|false
function held.declare(handlers, names)
  handlers.tensors, handlers.declared_tensors = names and {}, names and { unpack(names) }
  for _, name in ipairs(names or {}) do
    if name ~= "inner" and not handlers.tensors[name] then table.insert(handlers.tensors, name) end
    handlers.tensors[name] = true
  end
  if names and not names[1] then handlers.tensors = nil end
  held.is_in_use = held.is_in_use or handlers.tensors and true or false
  handlers.defaults = handlers.tensors and DEFAULTS or nil
  for name in entries(DEFAULTS) do
    for _, op in ipairs(ops.matching(name)) do
      handler_tables.refresh(handlers, op)
    end
  end
end

for _, fn in ipairs({ has, held.model, held.fields, held.map, held.rebuild, held.parts, held.convert, held.opener }) do
  jit.off(fn, true)
end

return held
