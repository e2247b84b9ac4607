--- What the built-in layers share: arguments that are bound as an op's are, and PyTorch's initial values.
local Module = require("moth.nn.module")
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local is_list = require("moth.internal.is_list")
local moth = require("moth")
local tree = require("moth.nn.tree")

local layer = {}

---@alias moth.nn.Kind { wanted: string, accepts: fun(value: any): any }

--- One argument of a layer: its name, its kind and its default. Without a default it must be given, unless it is
--- optional.
---@alias moth.nn.Argument { [1]: string, [2]: moth.nn.Kind, [3]: any, optional: boolean? }

---@param wanted string
---@param accepts fun(value: any): any
---@return moth.nn.Kind
function layer.kind(wanted, accepts) return { wanted = wanted, accepts = accepts } end

---@param ... string
---@return moth.nn.Kind
function layer.one_of(...)
  local listed = '"' .. table.concat({ ... }, '" or "') .. '"'
  local words = {}
  for _, word in ipairs({ ... }) do
    words[word] = true
  end
  return layer.kind(listed, function(value) return words[value] end)
end

--- One size for all dimensions, or a list with one for each.
---@param least integer
---@param count integer? of the dimensions; any, if nil
---@return moth.nn.Kind
function layer.sizes(least, count)
  return layer.kind(("an integer from %d, or a list of %s"):format(least, count or "them"), function(value)
    if not errors.is_table(value) then return errors.is_whole(value, least) end
    for i = 1, #value do
      if not errors.is_whole(value[i], least) then return false end
    end
    return #value == (count or math.max(#value, 1))
  end)
end

layer.COUNT = layer.kind("a positive integer", function(value) return errors.is_whole(value, 1) end)
layer.DEPTH = layer.kind("an integer from 1 to 65536", function(n) return errors.is_whole(n, 1) and n <= 2 ^ 16 end)
layer.INDEX = layer.kind("an integer", function(value) return errors.is_whole(value, -2 ^ 53) end)
layer.FLAG = layer.kind("a boolean", function(value) return type(value) == "boolean" end)
layer.NUMBER = layer.kind("a number", function(value) return type(value) == "number" and value == value end)
layer.FRACTION = layer.kind("a number from 0 to 1", function(p) return type(p) == "number" and p >= 0 and p <= 1 end)
layer.TENSOR = layer.kind("a tensor", moth.is_tensor)

--- Converts an int64 cdata, or each in a list, to a Lua number.
local function with_numbers(value)
  if not is_list(value) then return errors.as_number(value) end
  local numbers = {}
  for i = 1, table.maxn(value) do
    numbers[i] = errors.as_number(value[i])
  end
  return numbers
end

--- The arguments by name, checked and with their defaults. A last table that is not a list holds keyword arguments.
---@param caller string
---@param signature moth.nn.Argument[]
---@param types table<string, string> of the names that the table may have
---@return table<string, any>
local function bind(caller, signature, types, ...)
  local given, count, bound = { ... }, select("#", ...), {}
  local last = given[count]
  if errors.is_table(last) and last[1] == nil and not tree.is_module(last) then
    given[count], count = nil, count - 1
    for name, value in entries(errors.options(caller, last, types)) do
      bound[name] = value
    end
  end
  if table.maxn(given) > #signature then
    errors.raise("%s: takes at most %d arguments, got %d; a last table names any others", caller, #signature, count)
  end
  for i, argument in ipairs(signature) do
    local name, kind = argument[1], argument[2]
    if given[i] ~= nil and bound[name] ~= nil then errors.raise("%s: %s is given twice", caller, name) end
    if given[i] ~= nil then bound[name] = given[i] end
    if bound[name] == nil then bound[name] = argument[3] end
    local value = with_numbers(bound[name])
    bound[name] = value
    errors.check((value == nil and argument.optional) or kind.accepts(value), caller, name, kind.wanted, value)
  end
  return bound
end

--- Makes a function that binds the arguments of a call, as `bind` does.
---@param caller string
---@param signature moth.nn.Argument[]
---@param has_place boolean? whether `device` and `dtype` can be named too
---@return fun(...): table<string, any>
function layer.binder(caller, signature, has_place)
  local types = has_place and { device = "string", dtype = "string" } or {}
  for _, argument in ipairs(signature) do
    types[argument[1]] = "any"
  end
  return function(...) return (bind(caller, signature, types, ...)) end
end

--- A tensor's shape, or a list of sizes, for a message. The sizes may be dynamic.
---@param value moth.Tensor|integer[]
---@return string
function layer.show_shape(value)
  local sizes = moth.is_tensor(value) and value:shape() or value
  local shown = {}
  for dim, size in ipairs(sizes) do
    shown[dim] = type(size) == "string" and size or errors.format("%d", size)
  end
  return "{" .. table.concat(shown, ", ") .. "}"
end

local function show(value)
  if not errors.is_table(value) then return errors.show(value) end
  local items = {}
  for i = 1, #value do
    items[i] = errors.show(value[i])
  end
  return "{" .. table.concat(items, ", ") .. "}"
end

--- Makes a class whose arguments become the fields of its modules. With `build`, which makes a module's tensors, the
--- arguments `device` and `dtype` can be named too, and reach it as `place`.
---@param name string
---@param signature moth.nn.Argument[]
---@param forward fun(self: moth.nn.Module, x: moth.Tensor, target: moth.Tensor): moth.Tensor
---@param build fun(self: moth.nn.Module, place: table)?
---@return moth.nn.Module
function layer.define(name, signature, forward, build)
  local class, bind_all = Module:extend(name), layer.binder(name, signature, build ~= nil)

  function class.init(self, ...)
    tree.check_self(self, "init")
    local bound = bind_all(...)
    for _, argument in ipairs(signature) do
      local value = bound[argument[1]]
      self[argument[1]] = moth.is_tensor(value) and layer.Buffer(value) or value
    end
    if build then build(self, { device = bound.device, dtype = bound.dtype }) end
  end

  function class.forward(self, x, target)
    tree.check_self(self, "forward")
    return (forward(self, x, target))
  end

  function class.extra_repr(self)
    errors.check_self(self, "extra_repr")
    local parts = {}
    for _, argument in ipairs(signature) do
      local value = self[argument[1]]
      if value == nil and argument[3] == true then value = false end -- a bias that was left out
      if value ~= nil and value ~= argument[3] and not moth.is_tensor(value) then
        parts[#parts + 1] = argument[1] .. "=" .. show(value)
      end
    end
    return table.concat(parts, ", ")
  end

  return class
end

--- A tensor over the same elements that becomes a parameter of the module that it is assigned to.
---@param t moth.Tensor
---@param options { requires_grad: boolean? }?
---@return moth.Tensor
function layer.Parameter(t, options)
  errors.check(moth.is_tensor(t), "Parameter", "the first argument", "a tensor", t)
  local parameter = t:detach()
    :requires_grad_(errors.options("Parameter", options, { requires_grad = "boolean" }).requires_grad)
  tree.marks[parameter] = "parameter"
  return parameter
end

--- Like `Parameter`, for state that is not trained. With `persistent = false`, state_dict leaves the buffer out.
---@param t moth.Tensor
---@param options { persistent: boolean? }?
---@return moth.Tensor
function layer.Buffer(t, options)
  errors.check(moth.is_tensor(t), "Buffer", "the first argument", "a tensor", t)
  local buffer = t:detach()
  options = errors.options("Buffer", options, { persistent = "boolean" })
  tree.marks[buffer] = options.persistent == false and "transient" or "buffer"
  return buffer
end

return layer
