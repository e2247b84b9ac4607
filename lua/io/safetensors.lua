--- The safetensors format: the length of a JSON header in 8 bytes, the header, and then all the elements.
local elements = require("moth.io.elements")
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local file_errors = require("moth.io.file_errors")
local json = require("moth.io.json")
local streams = require("moth.io.streams")

local raise = errors.raise

local safetensors = { named = true, options = { metadata = "table" } }

local LENGTH_BYTES = 8
local LONGEST_HEADER = 100000000 -- the format's own limit
local METADATA = "__metadata__"
--- The alignment of the first element in a saved file: enough for any vector load from a memory map.
local ALIGNMENT = 64

---@param input moth.files.Input
---@return table header
---@return integer start of the elements
local function read_header(input)
  local length = streams.unpack_number(streams.text(input, 0, LENGTH_BYTES))
  if length > LONGEST_HEADER then
    raise("its header claims %.0f bytes, which is too large: the limit is %d", length, LONGEST_HEADER)
  end
  if LENGTH_BYTES + length > input.size then
    raise("it is cut off: its header needs %d bytes, and there are %d", LENGTH_BYTES + length, input.size)
  end
  local header, reason = json.decode(streams.text(input, LENGTH_BYTES, length))
  if not json.is_object(header) then raise("its header is not a valid JSON object: %s", reason or "it is an array") end
  return assert(header), LENGTH_BYTES + length
end

local function check_metadata(metadata)
  if not json.is_object(metadata) then raise("the metadata must be strings by name, got %s", errors.show(metadata)) end
  for name, value in entries(metadata) do
    if type(name) ~= "string" or name:find("%z") then
      raise("a name in the metadata must be a string without zero bytes, got %s", errors.show(name))
    end
    if type(value) ~= "string" then
      raise("the metadata %s must be a string, got %s", file_errors.quote(name), errors.show(value))
    end
  end
end

--- The bytes of one tensor.
---@class moth.files.Span
---@field name string
---@field offset integer
---@field bytes integer
---@field array moth.files.Array? if the tensor is wanted

---@param name string
---@param entry any
---@param start integer
---@return moth.files.Span
local function locate(name, entry, start)
  if not json.is_object(entry) or type(entry.dtype) ~= "string" or not json.is_array(entry.shape) then
    raise("its entry in the header must have a dtype and a shape")
  end
  local range = json.is_array(entry.data_offsets) and entry.data_offsets or {}
  if #range ~= 2 or not errors.is_whole(range[1], 0) or not errors.is_whole(range[2], range[1]) then
    raise("its data_offsets must be two integers from 0 to 2^53, in order")
  end
  return { name = name, offset = start + range[1], bytes = range[2] - range[1] }
end

---@param span moth.files.Span
---@param entry { dtype: string, shape: integer[] }
---@return moth.files.Array
local function describe(span, entry)
  local stored = elements.find_type("safetensors", entry.dtype)
    or raise("its dtype is %s, which Moth does not have", file_errors.quote(entry.dtype))
  local array = { type = stored, shape = entry.shape, offset = span.offset }
  local needed = elements.measure(array)
  if needed ~= span.bytes then
    local shown = elements.show(array)
    raise("its sizes do not add up: %s needs %.0f bytes, and its offsets span %d", shown, needed, span.bytes)
  end
  return array
end

---@param span moth.files.Span
---@param previous moth.files.Span?
---@param expected integer where the previous one ends
---@param size integer of the file
local function check_place(span, previous, expected, size)
  if span.offset + span.bytes > size then
    raise("the file is cut off: the tensor ends at byte %d, and the file at %d", span.offset + span.bytes, size)
  end
  if span.offset > expected then raise("there is a gap of %d bytes before it", span.offset - expected) end
  if previous and span.offset < expected then
    raise("its bytes overlap those of %s", file_errors.quote(previous.name))
  end
end

---@param a moth.files.Span
---@param b moth.files.Span
local function by_place(a, b)
  if a.offset ~= b.offset then return a.offset < b.offset end
  if a.bytes ~= b.bytes then return a.bytes < b.bytes end
  return a.name < b.name
end

---@param input moth.files.Input
---@param reader moth.files.Reader
---@return table<string, any> tensors
---@return table<string, string>? metadata
function safetensors.read(input, reader)
  local header, start = read_header(input)
  local spans, metadata = {}, header[METADATA] or nil
  if metadata then check_metadata(metadata) end
  for name, entry in entries(header) do
    if name ~= METADATA then spans[#spans + 1] = file_errors.about_tensor(name, locate, name, entry, start) end
  end
  table.sort(spans, by_place)
  local expected, tensors = start, {}
  for i, span in ipairs(spans) do
    local dtype = header[span.name].dtype
    if reader.stand_in and not elements.find_type("safetensors", dtype) then
      tensors[span.name] = reader.stand_in(("a tensor of %s"):format(file_errors.quote(dtype)))
    elseif reader.is_wanted(span.name) then
      span.array = file_errors.about_tensor(span.name, describe, span, header[span.name])
    end
    file_errors.about_tensor(span.name, check_place, span, spans[i - 1], expected, input.size)
    expected = span.offset + span.bytes
  end
  if expected < input.size then
    raise("its sizes do not add up: the last %d bytes belong to no tensor", input.size - expected)
  end
  for _, span in ipairs(spans) do
    if span.array then tensors[span.name] = reader.deliver(span.name, span.array, elements.read, input, span.array) end
  end
  return tensors, metadata
end

---@param metadata table<string, string>
---@return string
local function encode_metadata(metadata)
  check_metadata(metadata)
  local fields = {}
  for name, value in entries(metadata) do
    fields[#fields + 1] = json.quote(name) .. ":" .. json.quote(value)
  end
  table.sort(fields)
  return ('"%s":{%s}'):format(METADATA, table.concat(fields, ","))
end

---@param items moth.files.Item[]
---@param metadata table<string, string>?
---@return string
local function encode_header(items, metadata)
  local fields, offset = { metadata and encode_metadata(metadata) }, 0
  for _, item in ipairs(items) do
    if item.name == METADATA then raise("no tensor can be named %s; the format keeps that name", METADATA) end
    local t, sizes = item.tensor, {}
    for d, size in ipairs(t:shape()) do
      sizes[d] = ("%d"):format(size)
    end
    local code, after = elements.find_type("name", t:dtype()).safetensors, offset + t:numel() * t:element_size()
    local field = '%s:{"dtype":"%s","shape":[%s],"data_offsets":[%d,%d]}'
    fields[#fields + 1] = field:format(json.quote(item.name), code, table.concat(sizes, ","), offset, after)
    offset = after
  end
  local header = "{" .. table.concat(fields, ",") .. "}"
  return header .. (" "):rep(-(LENGTH_BYTES + #header) % ALIGNMENT)
end

--- The format allows no gaps, so only this order aligns every tensor.
---@param a moth.files.Item
---@param b moth.files.Item
local function widest_first(a, b)
  local difference = a.tensor:element_size() - b.tensor:element_size()
  return difference > 0 or (difference == 0 and a.name < b.name)
end

---@param output moth.files.Output
---@param items moth.files.Item[]
---@param options { metadata: table<string, string>? }
function safetensors.write(output, items, options)
  table.sort(items, widest_first)
  local header = encode_header(items, options.metadata)
  if #header > LONGEST_HEADER then
    raise("its header would take %d bytes, which is too large: the limit is %d", #header, LONGEST_HEADER)
  end
  output.write(streams.pack_number(#header, LENGTH_BYTES) .. header)
  for _, item in ipairs(items) do
    file_errors.about_tensor(item.name, elements.write, output, item.tensor)
  end
end

return safetensors
