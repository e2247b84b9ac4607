--- Reads and writes the elements of a tensor, for every file format.
local errors = require("moth.internal.errors")
local ffi = require("ffi")
local native = require("moth.internal.native")
local moth = require("moth")
local is = require("moth.internal.tensor").is

local raise = errors.raise

local elements = {}

jit.off(true, true) -- compiled code may collect a tensor while a pointer into it is in use

--- The most bytes that a save copies at a time.
local PIECE_BYTES = 2 ^ 22
local MAX_DIMS = 8

--- A type that files store.
---@class moth.files.Type
---@field name string
---@field size integer
---@field npy string?
---@field safetensors string?
---@field onnx integer? its TensorProto.DataType
---@field dtype string? what it is read as, if Moth does not have it
---@field torch string? its class of storage, if it has one
---@field float moth.files.Float8?
---@field unit integer? of strings, which make no tensor: the bytes of a character

--- An 8-bit float. Each of its values is also a bfloat16.
---@class moth.files.Float8
---@field mantissa integer how many bits
---@field bias integer of the exponent
---@field nan integer the least NaN without its sign; 128 if -0 is the only one, and 255 if there is no sign and no zero
---@field infinity integer?

---@param float moth.files.Float8
---@return moth.files.Type
local function float8(name, safetensors, onnx, float)
  return { name = name, size = 1, safetensors = safetensors, onnx = onnx, dtype = "bfloat16", float = float }
end

---@type moth.files.Type[]
local TYPES = {
  { name = "bool", size = 1, npy = "b1", safetensors = "BOOL", onnx = 9, torch = "BoolStorage" },
  { name = "uint8", size = 1, npy = "u1", safetensors = "U8", onnx = 2, torch = "ByteStorage" },
  { name = "int8", size = 1, npy = "i1", safetensors = "I8", onnx = 3, torch = "CharStorage" },
  { name = "uint16", size = 2, npy = "u2", safetensors = "U16", onnx = 4, dtype = "int32" },
  { name = "int16", size = 2, npy = "i2", safetensors = "I16", onnx = 5, torch = "ShortStorage", dtype = "int32" },
  { name = "uint32", size = 4, npy = "u4", safetensors = "U32", onnx = 12, dtype = "int64" },
  { name = "int32", size = 4, npy = "i4", safetensors = "I32", onnx = 6, torch = "IntStorage" },
  { name = "uint64", size = 8, npy = "u8", safetensors = "U64", onnx = 13, dtype = "int64" },
  { name = "int64", size = 8, npy = "i8", safetensors = "I64", onnx = 7, torch = "LongStorage" },
  { name = "float16", size = 2, npy = "f2", safetensors = "F16", onnx = 10, torch = "HalfStorage" },
  { name = "bfloat16", size = 2, safetensors = "BF16", onnx = 16, torch = "BFloat16Storage" },
  { name = "float32", size = 4, npy = "f4", safetensors = "F32", onnx = 1, torch = "FloatStorage" },
  { name = "float64", size = 8, npy = "f8", safetensors = "F64", onnx = 11, torch = "DoubleStorage" },
  float8("float8_e4m3fn", "F8_E4M3", 17, { mantissa = 3, bias = 7, nan = 127 }),
  float8("float8_e4m3fnuz", "F8_E4M3FNUZ", 18, { mantissa = 3, bias = 8, nan = 128 }),
  float8("float8_e5m2", "F8_E5M2", 19, { mantissa = 2, bias = 15, nan = 125, infinity = 124 }),
  float8("float8_e5m2fnuz", "F8_E5M2FNUZ", 20, { mantissa = 2, bias = 16, nan = 128 }),
  float8("float8_e8m0fnu", "F8_E8M0", 24, { mantissa = 0, bias = 127, nan = 255 }),
}

---@param field "name"|"npy"|"safetensors"|"onnx"|"torch"
---@param value string|integer
---@return moth.files.Type?
function elements.find_type(field, value)
  for _, each in ipairs(TYPES) do
    if each[field] == value then return each end
  end
end

--- What a header says of one tensor.
---@class moth.files.Array
---@field type moth.files.Type
---@field shape integer[]
---@field offset integer of its first byte in the input
---@field swapped boolean? the most significant byte is first
---@field fortran boolean? the first index varies fastest

--- Such as "2x3 float32", for a message.
---@param array moth.files.Array
---@return string
function elements.show(array)
  return ("%s %s"):format(array.shape[1] and table.concat(array.shape, "x") or "0-d", array.type.name)
end

--- The bytes that an array takes in its file. Raises if no tensor can have its shape.
---@param array moth.files.Array
---@return integer
function elements.measure(array)
  if #array.shape > MAX_DIMS then raise("it has %d dimensions, and a tensor has at most %d", #array.shape, MAX_DIMS) end
  local span, numel = 1, 1
  for _, size in ipairs(array.shape) do
    if type(size) ~= "number" or size < 0 or size % 1 ~= 0 then
      raise("a size in its shape must be an integer from 0, got %s", errors.show(size))
    end
    span, numel = span * math.max(size, 1), numel * size
  end
  if span >= 2 ^ 53 then raise("its shape is too large: %s", elements.show(array)) end
  return numel * array.type.size
end

---@param float moth.files.Float8
---@param byte integer
---@return number
local function float8_value(float, byte)
  local has_sign, steps = float.nan < 255, 2 ^ float.mantissa
  local bits, sign = has_sign and byte % 128 or byte, has_sign and byte >= 128 and -1 or 1
  if byte == float.nan or bits >= float.nan then return 0 / 0 end
  if bits == float.infinity then return sign * math.huge end
  local exponent, fraction = math.floor(bits / steps), bits % steps / steps
  return sign * math.ldexp(exponent == 0 and has_sign and 2 * fraction or 1 + fraction, exponent - float.bias)
end

--- The bfloat16 of each byte, by the type.
---@type table<moth.files.Float8, ffi.cdata*>
local widened = setmetatable({}, {
  __index = function(widened, float)
    local bits, number = ffi.new("uint16_t[256]"), ffi.new("union { float value; uint16_t halves[2]; }") --[[@as any]]
    for byte = 0, 255 do
      number.value = float8_value(float, byte)
      bits[byte] = number.halves[1]
    end
    widened[float] = bits
    return bits
  end,
})

--- Makes the tensor of an array that has been measured, and lies within the input.
---@param input moth.files.Input
---@param array moth.files.Array
---@return moth.Tensor
function elements.read(input, array)
  local stored, bytes = array.type, elements.measure(array)
  local dtype = stored.dtype or stored.name
  -- To a file, any byte but 0 is true, but the kernels count on 1.
  local converted = stored.dtype or dtype == "bool" or (array.swapped and stored.size > 1)
  local place = (input.start or 0) + array.offset
  if input.mmap and bytes > 0 and not converted and place % stored.size == 0 then
    local mapped = native.mapped_tensor(array.shape, dtype, array.fortran, input.file, place)
    if mapped then return mapped end
  end
  local t = native.host_tensor(array.shape, dtype, array.fortran)
  input.read(array.offset, native.data(native.state, t._handle), bytes)
  if stored.float then
    native.look_up_elements(t, widened[stored.float])
  elseif converted then
    local fits = native.convert_elements(t, stored.size, stored.name == "int16", array.swapped)
    if stored.name == "uint64" and not fits then raise("it is uint64, with a value that is too large for int64") end
  end
  return t
end

--- Writes a contiguous CPU copy. `copy_` fetches the elements from any wrapper or device, or raises.
---@param output moth.files.Output
---@param t moth.Tensor
local function write_copy(output, t)
  local shape, bytes = t:shape(), t:numel() * t:element_size()
  for d, size in ipairs(shape) do
    shape[d] = math.max(tonumber(size) or 0, 0)
  end
  local copy = native.host_tensor(shape, t:dtype())
  copy:copy_(t)
  if copy:numel() * copy:element_size() ~= bytes then raise("its shape and dtype do not match its number of bytes") end
  output.write(copy:data(), bytes)
end

--- Writes slices along the first dimension, and slices of those where one row is more than a piece.
---@param output moth.files.Output
---@param t moth.Tensor
local function write_in_pieces(output, t)
  local bytes = t:numel() * t:element_size()
  if bytes <= PIECE_BYTES then return write_copy(output, t) end
  local rows = math.floor(PIECE_BYTES / (bytes / t:size(1)))
  for first = 1, t:size(1), math.max(rows, 1) do
    moth.scope(function() write_in_pieces(output, rows > 0 and t:slice(1, first, first + rows - 1) or t[first]) end)
  end
end

--- Writes the elements with the last index varying fastest.
---@param output moth.files.Output
---@param t moth.Tensor
function elements.write(output, t)
  if t:numel() == 0 then return end
  if rawget(t, "_handlers") or t:device() ~= "cpu" or not t:is_contiguous() or is(t, "revoked", "save") then
    return moth.no_grad(moth.scope, write_in_pieces, output, t)
  end
  native.settle(t, "save")
  output.write(native.data(native.state, t._handle), t:numel() * t:element_size()) -- `t:data()` would expose `t`
end

return elements
