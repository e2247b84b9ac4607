--- Reads the tensors of an ONNX file. Their elements lie in it as bytes or as a list of numbers, or in another file.
local elements = require("moth.io.elements")
local errors = require("moth.internal.errors")
local ffi = require("ffi")
local file_errors = require("moth.io.file_errors")
local moth = require("moth")
local protobuf = require("moth.onnx.protobuf")
local streams = require("moth.io.streams")

local raise = errors.raise

jit.off(true, true)

local tensors = {}

--- The types of TensorProto.DataType that elements.lua lacks.
local OTHER_TYPES = { [8] = "string", [14] = "complex64", [15] = "complex128", [21] = "uint4", [22] = "int4" }
local NIBBLES = { uint4 = "uint8", int4 = "int8" }

--- The field that lists the elements of a type, if that is not `int32_data`.
local LISTS = { float32 = "float_data", float64 = "double_data", int64 = "int64_data" }
LISTS.uint32, LISTS.uint64 = "uint64_data", "uint64_data"

---@param number integer? a TensorProto.DataType
---@return string
function tensors.type_name(number)
  local stored = number and elements.find_type("onnx", number)
  return stored and stored.name or OTHER_TYPES[number] or "number " .. tostring(number)
end

--- The dtype of a type that Moth computes in. Raises for any other.
---@param number integer?
---@return string
function tensors.dtype(number)
  local stored = number and elements.find_type("onnx", number)
  return stored and not stored.dtype and stored.name or raise("Moth has no dtype %s", tensors.type_name(number))
end

--- An input whose one read gives the bytes of the spans, one after another.
local function joined(input, spans)
  local function read(_, into)
    into = ffi.cast("char *", into)
    for _, span in ipairs(spans) do
      input.read(span.offset, into, span.size)
      into = into + span.size
    end
  end
  return { read = read }
end

--- An input whose one read gives the low `width` bytes of each varint in the spans.
local function from_varints(input, spans, width)
  local function read(_, into, bytes)
    local typed, done = ffi.cast(("int%d_t *"):format(8 * width), into), 0
    for _, span in ipairs(spans) do
      protobuf.each_varints(input, span, function(values, count)
        for i = 0, math.min(count, bytes / width - done) - 1 do
          typed[done + i] = values[i]
        end
        done = done + count
      end)
    end
    if done ~= bytes / width then raise("it has %d elements, and its shape needs %d", done, bytes / width) end
  end
  return { read = read }
end

--- Checks the place of a tensor in another file, and returns the function that reads it.
---@param claimed table<string, integer> by path, the bytes that tensors have taken
local function locate_external(input, message, array, claimed)
  local where, bytes = { location = "" }, elements.measure(array)
  for _, entry in ipairs(message.external_data) do
    where[entry.key] = entry.value
  end
  array.offset = tonumber((where.offset or "0"):match("^%d+$")) or raise("its offset is no number")
  if where.length and tonumber(where.length) ~= bytes then
    raise("its length is %s, and %s takes %d bytes", file_errors.quote(where.length), elements.show(array), bytes)
  end
  local subject = "the file " .. file_errors.quote(where.location)
  if not input.path then raise("it lies in %s, which only `load` can find", subject) end
  local path = file_errors.about(subject, streams.beside, input.path, where.location)
  local function within(file, then_read)
    if array.offset + bytes > file.size then
      raise("it is cut off: the tensor ends at byte %d, and the file at %d", array.offset + bytes, file.size)
    end
    file.mmap = input.mmap
    if then_read then return elements.read(file, array) end
    claimed[path] = (claimed[path] or 0) + bytes
    if claimed[path] > file.size then raise("its tensors overlap") end
  end
  file_errors.about(subject, streams.reading, path, within)
  return function() return file_errors.about(subject, streams.reading, path, within, true) end
end

--- Checks the elements of an array against their room in the file, and returns the function that reads them.
local function locate_array(input, message, array, claimed)
  if message.data_location == 1 then return locate_external(input, message, array, claimed) end
  local bytes, field, size = elements.measure(array), LISTS[array.type.name] or "int32_data", 0
  local spans = message.raw_data and { message.raw_data } or message[field]
  local is_varints = not message.raw_data and field:find("int")
  for _, span in ipairs(spans) do
    size = size + span.size
  end
  if is_varints and size < bytes / array.type.size or not is_varints and size ~= bytes then
    raise("it has %d bytes, and %s takes %d", size, elements.show(array), bytes)
  end
  array.offset = spans[1] and spans[1].offset or 0
  local source = is_varints and from_varints(input, spans, array.type.size)
    or spans[2] and joined(input, spans)
    or input
  return function() return elements.read(source, array) end
end

--- Two 4-bit integers lie in a byte, the first in its low half.
local function unpacked(bytes, dtype, shape, count)
  local halves = moth.stack({ bytes:bitwise_left_shift(4), bytes }, 2):view({ -1 }):narrow(1, 1, count)
  return halves:to(dtype):bitwise_right_shift(4):view(shape)
end

--- Checks a TensorProto without reading its elements.
---@param input moth.files.Input
---@param message table
---@param claimed table<string, integer> shared by the tensors of a model
---@return fun(): moth.Tensor read
---@return integer count of its elements
function tensors.locate(input, message, claimed)
  local name, shape = tensors.type_name(message.data_type), { unpack(message.dims, 1, math.min(#message.dims, 64)) }
  local stored = elements.find_type("name", NIBBLES[name] and "uint8" or name) or raise("Moth has no dtype %s", name)
  local count = elements.measure({ type = stored, shape = shape, offset = 0 }) / stored.size
  local array = { type = stored, shape = NIBBLES[name] and { math.ceil(count / 2) } or shape }
  local read = locate_array(input, message, array, claimed)
  if not NIBBLES[name] then return read, count end
  return function() return unpacked(read(), NIBBLES[name], shape, count) end, count
end

return tensors
