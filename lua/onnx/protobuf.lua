--- Protocol Buffers as Lua tables, by a schema; backends/protobuf has the wire format.
---
--- A field is an `int`, a `float`, a `string`, a message or a **span**, and with `[]` a list of them. A span is read as
--- the `offset` and `size` of its bytes in the input, and written from a string or a tensor.
local elements = require("moth.io.elements")
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local ffi = require("ffi")
local streams = require("moth.io.streams")

local raise = errors.raise

jit.off(true, true)

local wire = require("moth.io.bind")("libmoth_protobuf.so, which is built with nanopb", { "libmoth_protobuf.so" }, {
  moth_protobuf_read_field = "int (*)(const void *, int, void *)",
  moth_protobuf_read_varints = "int (*)(const void *, int, int64_t *, int *)",
  moth_protobuf_write_field = "int (*)(void *, int, const void *)",
})

local Field = ffi.typeof("struct { union { int64_t integer; float real; }; uint32_t number, wire_type; }")
local VARINT, LENGTH, FIXED32 = 0, 2, 5
local WIRE_TYPES = { int = VARINT, float = FIXED32 }

--- The longest key with its value or length, and how much is read at a time.
local HEAD_BYTES, WINDOW_BYTES = 15, 2 ^ 13
local MOST_FIELDS, MOST_DEPTH, MOST_TEXT_BYTES = 2 ^ 21, 100, 2 ^ 26
--- An input with more fields gets a dry run, which checks all of it before the rest take memory.
local TRUSTED_FIELDS = 2 ^ 16

---@alias moth.onnx.Span { offset: integer, size: integer }
---@alias moth.onnx.Field { number: integer, kind: string, is_list: boolean, name: string, schema: moth.onnx.Schema? }
---@alias moth.onnx.Schema { fields: moth.onnx.Field[], numbered: table<integer, moth.onnx.Field>, __index: table }

local protobuf = {}

--- A schema is also the metatable of the messages that are read by it, in which an absent list or string is empty.
---@param declarations table<string, string> for each message, its fields, as in "1 int[] dims, 8 string name"
---@return table<string, moth.onnx.Schema>
function protobuf.schemas(declarations)
  local schemas = {}
  for name in entries(declarations) do
    schemas[name] = { fields = {}, numbered = {}, __index = {} }
  end
  for message, schema in entries(schemas) do
    for number, kind, list, name in declarations[message]:gmatch("(%d+) (%a+)(%S*) ([%w_]+)") do
      local field =
        { number = tonumber(number), kind = kind, is_list = list ~= "", name = name, schema = schemas[kind] }
      table.insert(schema.fields, field)
      schema.numbered[field.number], schema.__index[name] =
        field, field.is_list and {} or kind == "string" and "" or nil
    end
  end
  return schemas
end

--- Calls `take(values, count)` for each run of the varints in a span.
---@param input moth.files.Input
---@param span moth.onnx.Span
---@param take fun(values: ffi.cdata*, count: integer)
function protobuf.each_varints(input, span, take)
  local room = math.min(span.size, WINDOW_BYTES)
  local bytes, values, count = ffi.new("char[?]", room), ffi.new("int64_t[?]", room), ffi.new("int[1]")
  local offset, stop = span.offset, span.offset + span.size
  while offset < stop do
    local size = math.min(room, stop - offset)
    input.read(offset, bytes, size)
    local used = wire.moth_protobuf_read_varints(bytes, size, values, count)
    if used == 0 then raise("it is damaged: the integer at byte %d is malformed", offset) end
    take(values, count[0])
    offset = offset + used
  end
end

--- Reads the whole input as one message.
---@param input moth.files.Input
---@param root moth.onnx.Schema
---@param is_dry boolean? keeps no field
---@return table
function protobuf.read(input, root, is_dry)
  local window, from, to, head = ffi.new("uint8_t[?]", WINDOW_BYTES), 0, 0, Field() --[[@as any]]
  local fields, text_bytes = 0, 0

  local function bytes_at(offset, size)
    if offset < from or offset + size > to then
      from, to = offset, math.min(offset + WINDOW_BYTES, input.size)
      input.read(from, window, to - from)
    end
    return window + (offset - from)
  end

  local function count()
    fields = fields + 1
    if fields == TRUSTED_FIELDS and not is_dry then protobuf.read(input, root, true) end
    if fields > MOST_FIELDS then raise("it has over %d fields besides its weights, which is the limit", MOST_FIELDS) end
  end

  local function text(offset, size)
    text_bytes = text_bytes + size
    if text_bytes > MOST_TEXT_BYTES then raise("it has over %d bytes of text, which is the limit", MOST_TEXT_BYTES) end
    return size > WINDOW_BYTES and streams.text(input, offset, size) or ffi.string(bytes_at(offset, size), size)
  end

  local function put(message, field, value)
    if is_dry then return end
    if not field.is_list then
      message[field.name] = value
    elseif rawget(message, field.name) then
      table.insert(message[field.name], value)
    else
      message[field.name] = { value }
    end
  end

  local function put_packed(message, field, span)
    if field.kind == "int" then
      return protobuf.each_varints(input, span, function(values, length)
        for i = 0, length - 1 do
          count()
          put(message, field, errors.as_number(values[i]))
        end
      end)
    end
    if span.size % 4 ~= 0 then raise("it is damaged: the floats at byte %d end in a part of one", span.offset) end
    for offset = span.offset, span.offset + span.size - 4, 4 do
      count()
      ffi.copy(head, bytes_at(offset, 4), 4)
      put(message, field, head.real)
    end
  end

  --- A message that comes in parts is merged into `message`, as the format demands.
  local function read(message, schema, offset, stop, depth)
    if depth > MOST_DEPTH then raise("its messages nest over %d deep, which is the limit", MOST_DEPTH) end
    while offset < stop do
      count()
      local room = math.min(HEAD_BYTES, stop - offset)
      local used = wire.moth_protobuf_read_field(bytes_at(offset, room), room, head)
      local wire_type, field = head.wire_type, schema.numbered[head.number]
      local start, size = offset + used, wire_type == LENGTH and tonumber(head.integer) or 0
      if used == 0 or size < 0 or start + size > stop then
        local is_cut = depth == 1 and (used > 0 or room < HEAD_BYTES)
        raise("it is %s: the field at byte %d does not end by byte %d", is_cut and "cut off" or "damaged", offset, stop)
      end
      if field and field.kind == "span" then
        local value = wire_type == LENGTH and start or offset + 1 -- an element that is not packed follows a short key
        put(message, field, { offset = value, size = start + size - value })
      elseif field and field.is_list and WIRE_TYPES[field.kind] and wire_type == LENGTH then
        put_packed(message, field, { offset = start, size = size })
      elseif field and wire_type ~= (WIRE_TYPES[field.kind] or LENGTH) then
        raise("it is damaged: the field '%s' at byte %d has another type", field.name, offset)
      elseif field and field.schema then
        local inner = is_dry and message or not field.is_list and message[field.name] or setmetatable({}, field.schema)
        put(message, field, read(inner, field.schema, start, start + size, depth + 1))
      elseif field and field.kind == "string" then
        put(message, field, text(start, size))
      elseif field then
        put(message, field, field.kind == "float" and head.real or errors.as_number(head.integer))
      end
      offset = start + size
    end
    return message
  end

  return (read(setmetatable({}, root), root, 0, input.size, 1))
end

--- A field's key, with its number or its length.
---@param field moth.onnx.Field
---@param value number|ffi.cdata*
---@return string
local function key_of(field, value)
  local head = Field() ---@type any
  local bytes = ffi.new("char[?]", HEAD_BYTES)
  head.number, head.wire_type = field.number, WIRE_TYPES[field.kind] or LENGTH
  head[field.kind == "float" and "real" or "integer"] = value
  return ffi.string(bytes, wire.moth_protobuf_write_field(bytes, HEAD_BYTES, head))
end

--- Appends the strings and tensors that make up a message, and returns their size.
---@param pieces (string|moth.Tensor)[]
---@param schema moth.onnx.Schema
---@param message table
---@return integer
local function encode(pieces, schema, message)
  local total = 0
  for _, field in ipairs(schema.fields) do
    local given = rawget(message, field.name)
    for _, value in ipairs(field.is_list and given or { given }) do
      local at, size = #pieces + 1, 0
      pieces[at] = ""
      if field.schema then
        size = encode(pieces, field.schema, value)
      elseif not WIRE_TYPES[field.kind] then
        pieces[at + 1], size = value, type(value) == "string" and #value or value:numel() * value:element_size()
      end
      pieces[at] = key_of(field, WIRE_TYPES[field.kind] and value or size)
      total = total + #pieces[at] + size
    end
  end
  return total
end

---@param output moth.files.Output
---@param schema moth.onnx.Schema
---@param message table
function protobuf.write(output, schema, message)
  local pieces, first = {}, 1
  local size = encode(pieces, schema, message)
  if size >= 2 ^ 31 then raise("it would take %d bytes, and a Protocol Buffer holds under 2 GB", size) end
  for i = 1, #pieces + 1 do
    if type(pieces[i]) ~= "string" then
      output.write(table.concat(pieces, "", first, i - 1))
      if pieces[i] then elements.write(output, pieces[i]) end
      first = i + 1
    end
  end
end

return protobuf
