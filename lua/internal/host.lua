--- Tensors over the memory of the **host**, the program that embeds Moth, and pointers into tensors. A **lease** is
--- C's token for such a borrowed storage.
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local ffi = require("ffi")
local native = require("moth.internal.native")
local tensor = require("moth.internal.tensor")

local host = {}

local C_TYPES = {
  bool = "bool",
  uint8 = "uint8_t",
  int8 = "int8_t",
  int32 = "int32_t",
  int64 = "int64_t",
  float16 = "uint16_t",
  bfloat16 = "uint16_t",
  float32 = "float",
  float64 = "double",
}

--- The dtypes of the C types, by the names that the FFI prints.
local DTYPES = {
  bool = "bool",
  ["unsigned char"] = "uint8",
  ["signed char"] = "int8",
  char = "int8",
  int = "int32",
  int64_t = "int64",
  float = "float32",
  double = "float64",
}

--- What each borrowed storage keeps alive, until C marks its lease as released.
---@type table<userdata, table>
local leases = {}

function host.drop_released()
  for lease in entries(leases) do
    if native.is_released(lease) then leases[lease] = nil end
  end
end

--- The C type that a pointer leads to, and the size of the memory, if the value is an array that owns it.
---@return string? element
---@return integer? bytes
local function examine(pointer)
  if type(pointer) == "userdata" then return "void" end
  if type(pointer) ~= "cdata" then return nil end
  local name = tostring(ffi.typeof(pointer)):gsub("const ", "")
  local element, kind = name:match("^ctype<(.-) ?([*[(&])")
  if not element and name:find("^ctype<struct") then return "struct", ffi.sizeof(pointer) end
  return element, kind == "[" and not name:find("*", 1, true) and ffi.sizeof(pointer) or nil
end

---@return integer[]
local function checked_strides(strides, shape)
  local count, numbers = type(shape) == "table" and #shape or 1, {}
  errors.check(#strides == count, "from_pointer", "the length of byte_strides", "that of the shape", #strides)
  for i = 1, count do
    numbers[i] = errors.as_number(strides[i])
    errors.check(errors.is_whole(numbers[i], 0), "from_pointer", "a byte stride", "an integer from 0", strides[i])
  end
  return numbers
end

--- The bytes from a tensor's first element to the end of its last.
---@param t moth.Tensor
---@return integer
local function extent(t)
  local last, shape = 0, t:shape()
  for dim, stride in ipairs(t:strides()) do
    last = last + (shape[dim] - 1) * stride
  end
  return t:numel() > 0 and (last + 1) * t:element_size() or 0
end

--- Makes a tensor over the host's memory, without a copy. It keeps `pointer` and `owner` alive. The dtype is by
--- default that of the pointer.
---@param pointer ffi.cdata*|userdata
---@param shape integer[]
---@param options { dtype: string?, byte_strides: integer[]?, owner: any }?
---@return moth.Tensor
function host.from_pointer(pointer, shape, options)
  options = errors.options("from_pointer", options, { dtype = "string", byte_strides = "table", owner = "any" })
  local element, bytes = examine(pointer)
  errors.check(element, "from_pointer", "the first argument", "a pointer", pointer)
  local dtype = options.dtype or DTYPES[element]
  if not dtype and (element ~= "void" and not element:find("^struct")) then
    errors.raise("from_pointer: no dtype is like the C type %s; pass a dtype to read it as one", element)
  end
  local strides = options.byte_strides and checked_strides(options.byte_strides, shape)
  local address = ffi.new("const void *[1]")
  address[0] = pointer
  local t, lease = native.borrow(address, strides, shape, dtype, nil)
  leases[lease] = { pointer, options.owner }
  tensor.notify("on_unrepeatable", t, "calls from_pointer, and that memory may move; call it outside")
  local needed = bytes and extent(t)
  if bytes and needed > bytes then
    t:free()
    errors.raise("from_pointer: the shape spans %.0f bytes, but the array has %.0f", needed, bytes)
  end
  return t
end

--- A typed pointer to the first element, valid for as long as the tensor lives.
---@param t moth.Tensor
---@return ffi.cdata*
function tensor.methods.data(t)
  if tensor.is(t, "revoked", "data") then errors.raise("data: the tensor is over host memory that was revoked") end
  if rawget(t, "_handlers") then
    errors.raise("data: a tensor of the wrapper '%s' has no elements of its own", t._handlers.name)
  end
  if not tensor.is(t, "has_data", "data") then
    if t:layout() == "strided" then errors.raise("data: a tensor on %s has no elements here", t:device()) end
    errors.raise("data: a %s tensor has no strided elements; convert with :to_dense()", t:layout())
  end
  tensor.notify("on_data", t)
  if rawget(t, "_node") or not tensor.is(t, "lent", "data") then native.expose(t) end
  return ffi.cast(C_TYPES[t:dtype()] .. " *", native.data(native.state, t._handle))
end

--- Makes a borrowed tensor and its views count as freed, before the host moves or frees the memory.
---@param t moth.Tensor
function tensor.methods.revoke(t)
  native.revoke(t)
  tensor.notify("on_unrepeatable", t, "calls revoke; call it outside")
end

return host
