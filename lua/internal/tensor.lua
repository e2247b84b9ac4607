--- The tensor object and its metadata methods. A tensor is a table with a **handle**, the number of its C tensor.
--
-- Compiled code may collect a tensor whose handle is still in use. So pass tensors around, and read `_handle` only
-- on the way into a native function.
--
-- Note [Table templates]: in saved bytecode, which the library embeds, a table constructor loses the keys whose
-- values are not constants, and the table then grows key by key. So hot code starts a tensor from constants.
--
-- Note [Bases]: autograd follows a write through a view to the tensor that the view was taken of, which may not require
-- grad until then. So the result of a built-in op that shares its argument's storage has the field `_base`: the tensor
-- at the start of its chain of views. `detach` starts a new chain.
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local native = require("moth.internal.native")

local band, getmetatable, setmetatable, rawget, rawset = bit.band, getmetatable, setmetatable, rawget, rawset
local Tensor, owners, inspect, state = native.Tensor, native.owners, native.inspect, native.state

--- Each op whose first argument is a tensor is a method too.
---@class moth.Tensor
---@field grad moth.Tensor?
---@field inner moth.Tensor? what a wrapper tensor wraps
---@field _handle number
---@field _handlers moth.HandlerTable? of its wrapper
---@field [string] any
---@field [integer] moth.Tensor
---@operator add(moth.Tensor|number): moth.Tensor
---@operator sub(moth.Tensor|number): moth.Tensor
---@operator mul(moth.Tensor|number): moth.Tensor
---@operator div(moth.Tensor|number): moth.Tensor
---@operator mod(moth.Tensor|number): moth.Tensor
---@operator pow(moth.Tensor|number): moth.Tensor
---@operator unm: moth.Tensor
local methods = {}

local tensor = {
  methods = methods,
  --- Fields that are computed, such as `grad`.
  ---@type table<string, { get: (fun(t: moth.Tensor): any), set: fun(t: moth.Tensor, value: any) }>
  properties = {},
  --- The traces that are being recorded, which must know what is done to a tensor without an op.
  ---@type table<moth.Recorder, true>
  watchers = setmetatable({}, { __mode = "k" }),
  --- Records a call that autograd has observed; see dispatch_observe in src/core/dispatch.h.
  ---@type fun(op: moth.Op, result: moth.Tensor, a: any, b: any, c: any, rest: any)
  observe = nil,
  --- Answers for the sizes of tensors while a trace has dynamic ones; see graph/sizes.lua.
  ---@type table?
  sizes = nil,
  is_watched = false, -- false only if there is no watcher; the test is free in compiled code
}

local C = native.constants
local ASK_NDIM, ASK_NUMEL, ASK_DTYPE, ASK_VERSION = C.ASK_NDIM, C.ASK_NUMEL, C.ASK_DTYPE, C.ASK_VERSION
local ASK_FLAGS, ASK_BACKEND, ASK_DEVICE_INDEX, ASK_STORAGE =
  C.ASK_FLAGS, C.ASK_BACKEND, C.ASK_DEVICE_INDEX, C.ASK_STORAGE
local ASK_WATCHED_VERSION, INDEX_MASK, DTYPES = C.ASK_WATCHED_VERSION, bit.lshift(1, C.INDEX_BITS) - 1, native.dtypes()

local FLAGS = {}
for name, value in entries(C) do
  if name:find("^FLAG_") then FLAGS[name:sub(#"FLAG_" + 1):lower()] = value end
end

--- The backends' names, by position. A library may add more.
local BACKENDS = setmetatable({}, {
  __index = function(known, position)
    known[position] = native.backends()[position]
    return known[position]
  end,
})

---@param value any
---@return boolean
function tensor.is_tensor(value) return getmetatable(value) == Tensor end

--- Makes a table with a new handle in it the tensor that owns that handle.
---@param fields table
---@return moth.Tensor
function tensor.adopt(fields)
  rawset(owners, band(fields._handle, INDEX_MASK), setmetatable(fields, Tensor))
  return fields
end

--- Raises, saying why, unless `t` is a live tensor.
---@type fun(t: any, caller: string)
tensor.reject = native.check_tensor

---@param t moth.Tensor
---@param question integer
---@return integer
local function ask(t, question, caller)
  local value = getmetatable(t) == Tensor and inspect(state, t._handle, question) or -1
  if value < 0 then tensor.reject(t, caller) end
  return value
end

---@param t moth.Tensor
---@return boolean
function tensor.is_freed(t) return inspect(state, t._handle, ASK_NDIM) < 0 end

---@param t moth.Tensor
---@param flag string one of the FLAG_ constants of src/lua/bridge.h, in lower case
---@param caller string
---@return boolean
function tensor.is(t, flag, caller) return band(ask(t, ASK_FLAGS, caller), FLAGS[flag]) ~= 0 end

--- A number that is the same for all live tensors over one storage, and for no other.
---@param t moth.Tensor
---@return integer
function tensor.storage_of(t) return (ask(t, ASK_STORAGE, "shares_storage")) end

--- Whether two indices of a tensor may name one element, as after `expand`.
---@param t moth.Tensor
---@return boolean
function tensor.overlaps(t) return ask(t, C.ASK_OVERLAPS, "autograd") == 1 end

--- Calls a method of each recorder; see graph/recorder.lua.
---@param event "on_alias"|"on_data"|"on_grad"|"on_native_call"|"on_unrepeatable"
---@param t any what it happens to
---@param detail any
function tensor.notify(event, t, detail)
  if not tensor.is_watched then return end
  tensor.is_watched = false
  for watcher in entries(tensor.watchers) do
    tensor.is_watched = true
    watcher[event](watcher, t, detail)
  end
end

--- Another tensor over the same elements, with the same wrapper and fields, that autograd knows nothing of.
---@param t moth.Tensor
---@return moth.Tensor
function tensor.alias(t)
  local alias = native.alias(t)
  tensor.notify("on_alias", t, alias)
  if rawget(t, "_handlers") then
    for name, value in entries(t) do
      if name == "_handlers" or not tensor.is_reserved(name) then rawset(alias, name, value) end
    end
  end
  return alias
end

local RESERVED = {}
for name in ("_handle _handlers _base _node _grad _master _saved _cells _shadows _user _hooks"):gmatch("%S+") do
  RESERVED[name] = true
end

--- Whether Moth keeps a field of this name on tensors.
---@param name any
---@return boolean
function tensor.is_reserved(name) return RESERVED[name] or false end

---@return integer
function methods:ndim() return (ask(self, ASK_NDIM, "ndim")) end

--- The tensor inside `t` whose wrapper has its own method `name`, and so knows better than C, if there is one.
---@return moth.Tensor?
local function authority(t, name)
  local inner = getmetatable(t) == Tensor and rawget(t, "_handlers") and rawget(t, "inner")
  local handlers = getmetatable(inner) == Tensor and rawget(inner, "_handlers")
  if not handlers then return nil end
  return handlers.methods[name] and inner or authority(inner, name)
end
tensor.authority = authority

--- What knows the shape of `t` better than C, which has only a bound for a ragged size and an example of a dynamic one.
---@return moth.Tensor?
local function shaper(t)
  local found = authority(t, "shape")
  return found and found:ndim() == methods.ndim(t) and found or tensor.sizes and tensor.sizes.of(t)
end

---@return integer
function methods:numel()
  local other = shaper(self)
  return other and other:numel() or ask(self, ASK_NUMEL, "numel")
end

---@return integer[]
function methods:shape()
  local other = shaper(self)
  return other and other:shape() or native.shape(self)
end

--- In elements.
---@return integer[]
function methods:strides()
  local other = shaper(self)
  return other and other:strides() or native.strides(self)
end

---@param dim integer
---@return integer
function methods:size(dim)
  local ndim, other = ask(self, ASK_NDIM, "size"), shaper(self)
  if type(dim) == "cdata" then dim = errors.as_number(dim) end
  if other then return (other:size(dim)) end
  errors.check(type(dim) == "number" and dim % 1 == 0, "size", "the dimension", "an integer (shape() gives all)", dim)
  if dim == 0 then errors.raise("size: dimensions start at 1, got 0") end
  if dim > ndim or dim < -ndim then
    errors.raise("size: dimension %.14g is out of range for %d dimensions", dim, ndim)
  end
  return (ask(self, dim > 0 and dim or dim + ndim + 1, "size"))
end

---@return string
function methods:dtype() return DTYPES[ask(self, ASK_DTYPE, "dtype")].name end

--- In bytes.
---@return integer
function methods:element_size() return DTYPES[ask(self, ASK_DTYPE, "element_size")].size end

---@return boolean
function methods:is_floating_point() return DTYPES[ask(self, ASK_DTYPE, "is_floating_point")].is_float end

---@return boolean
function methods:is_contiguous()
  local is_contiguous = tensor.is(self, "contiguous", "is_contiguous")
  local other = is_contiguous and authority(self, "is_contiguous")
  if other then return (other:is_contiguous()) end
  return is_contiguous
end

---@return string
function methods:device()
  local name, index = BACKENDS[ask(self, ASK_BACKEND, "device") + 1], ask(self, ASK_DEVICE_INDEX, "device")
  return index == 0 and name or name .. ":" .. index
end

--- How many times its storage has been written.
---@return integer
function methods:version() return (ask(self, ASK_VERSION, "version")) end

--- Whether two tensors lie in one storage, so that a write to either counts in the version of both.
---@param other moth.Tensor
---@return boolean
function methods:shares_storage(other) return tensor.storage_of(self) == tensor.storage_of(other) end

--- The shape, with the present number for each size that is dynamic in a trace.
---@param t moth.Tensor
---@return integer[]
function tensor.example_shape(t) return tensor.sizes and native.shape(t) or t:shape() end

--- A tensor's dtype, shape and device as text, which its gradient or tangent must match.
---@param t moth.Tensor
---@return string
function tensor.describe(t)
  return ("%s {%s} on %s"):format(t:dtype(), table.concat(tensor.example_shape(t), ", "), t:device())
end

--- A number that grows when the tensor is written, or one that a wrapper tensor has as a field. A wrapper that
--- has its own method `version` reports its own.
---@param t moth.Tensor
---@param question integer? ASK_SAVED_VERSION, if a backward pass will read the elements
---@return integer
function tensor.deep_version(t, question)
  question = question or ASK_WATCHED_VERSION
  local version = ask(t, question, "version")
  local handlers = rawget(t, "_handlers")
  if not handlers then return version end
  if handlers.methods.version then return handlers.methods.version(t) end
  for name, value in entries(t) do
    if not RESERVED[name] and tensor.is_tensor(value) and not tensor.is_freed(value) then
      version = version + (name == "inner" and tensor.deep_version(value, question) or ask(value, question, "version"))
    end
  end
  return version
end

return tensor
