--- NumPy's .npy format: a signature, a version, the length of a header, the header, which is a Python dictionary, and
--- then the elements.
local elements = require("moth.io.elements")
local file_errors = require("moth.io.file_errors")
local raise = require("moth.internal.errors").raise
local streams = require("moth.io.streams")
local strings = require("moth.io.strings")

local quote = file_errors.quote

local SIGNATURE = "\147NUMPY"

local npy = { options = {}, SIGNATURE = SIGNATURE }

--- The width of the header's length, by major version. Versions 2 and 3 differ only in how field names are encoded.
local LENGTH_BYTES = { 2, 4, 4 }
local LONGEST_HEADER = 2 ^ 20
local ALIGNMENT = 64

--- The kinds that Moth lacks, by NumPy's letter.
local KINDS = {
  c = "complex numbers",
  f = "extended floats",
  O = "pickled Python objects; if they are strings, save them with astype(str)",
  V = "raw bytes, which is also how NumPy saves bfloat16",
  M = "datetimes",
  m = "timedeltas",
}

--- Patterns for a Python literal. Each captures its text and the position after it.
local LITERALS = { "^u?('[^']*')()", '^u?("[^"]*")()', "^(%b())()", "^(%b[])()", "^(%a+)()" }

--- The text of each value of a dictionary, or nil if it is not one.
---@param text string
---@return table<string, string>?
local function parse_dictionary(text)
  local fields, at = {}, text:match("^%s*{%s*()")
  while at and not text:find("^}%s*$", at) do
    local name, start = text:match("^u?['\"]([%w_]+)['\"]%s*:%s*()", at)
    if not name or fields[name] then return nil end
    for _, literal in ipairs(LITERALS) do
      fields[name], at = text:match(literal, start)
      if at then break end
    end
    at = at and (text:match("^%s*,%s*()", at) or text:match("^%s*()}", at))
  end
  return at and fields
end

---@param tuple string
---@return integer[]
local function parse_shape(tuple)
  local sizes, shape, at = tuple:sub(2, -2) .. ",", {}, 1
  while not sizes:find("^%s*,?$", at) do
    local digits, after = sizes:match("^%s*(%-?%d+)L?%s*,()", at) -- Python 2 may write 3 as 3L
    if not digits then raise("its shape must be a tuple of integers, got %s", quote(tuple)) end
    shape[#shape + 1], at = tonumber(digits), after
  end
  return shape
end

---@param literal string
---@return moth.files.Type? type nil if Moth lacks it
---@return any swapped or else what the type is
local function parse_type(literal)
  if literal:find("^[[(]") then
    return nil, ("structured, which Moth does not have; save each field of %s by itself"):format(quote(literal))
  end
  local order, code = literal:match("^['\"]([<>|=]?)(.*).$")
  local stored = code and (elements.find_type("npy", code) or strings.find_type(code))
  if stored then return stored, order == ">" end
  local shown, kind = quote(code and order .. code or literal), code and KINDS[code:sub(1, 1)] or "unknown"
  return nil, ("%s (%s), which Moth does not have"):format(shown, kind)
end

--- Reads the input in order, as a zip entry requires.
---@param input moth.files.Input
---@return string header
---@return integer start of the elements
local function read_header(input)
  local at = 0
  local function take(count)
    if at + count > input.size then
      raise("it is cut off: its header needs at least %d bytes, and there are %d", at + count, input.size)
    end
    at = at + count
    return streams.text(input, at - count, count)
  end
  if take(#SIGNATURE) ~= SIGNATURE then raise("it is not a NumPy array") end
  local major, minor = take(2):byte(1, 2)
  if not LENGTH_BYTES[major] or minor ~= 0 then
    raise("its version is %d.%d; Moth reads 1.0, 2.0 and 3.0", major, minor)
  end
  local length = streams.unpack_number(take(LENGTH_BYTES[major]))
  if length > LONGEST_HEADER then
    raise("its header claims %d bytes, which is too large: the limit is %d", length, LONGEST_HEADER)
  end
  local header = take(length)
  return header, at
end

--- Reads the header, and checks that the elements are there.
---@param input moth.files.Input
---@return moth.files.Array? array nil if Moth lacks its dtype
---@return any after the offset of its end, or else what the dtype is
local function describe_first(input)
  local header, start = read_header(input)
  local fields = parse_dictionary(header) or {}
  local order = fields.fortran_order
  if not (fields.descr and (order == "True" or order == "False") and (fields.shape or ""):find("^%(")) then
    raise(
      "its header must be a dictionary of descr, fortran_order and shape, got %s",
      quote(header:match("^.*%S") or "")
    )
  end
  local stored, swapped = parse_type(fields.descr)
  if not stored then return nil, swapped end
  local array =
    { type = stored, shape = parse_shape(fields.shape), offset = start, swapped = swapped, fortran = order == "True" }
  local needed, present = elements.measure(array), input.size - start
  if needed > present then
    raise("it is cut off: %s needs %.0f bytes, and %d follow the header", elements.show(array), needed, present)
  end
  if stored.unit then strings.count(array) end
  return array, start + needed
end

---@param array moth.files.Array
---@param surplus integer
local function check_end(array, surplus)
  if surplus > 0 then raise("its sizes do not add up: %.0f bytes follow its %s", surplus, elements.show(array)) end
end

--- Reads the header of an input that holds one array, and checks it against the size.
---@param input moth.files.Input
---@return moth.files.Array? array nil if Moth lacks its dtype
---@return string? lacking what that dtype is
function npy.describe(input)
  local array, after = describe_first(input)
  if not array then return nil, after end
  check_end(array, input.size - after)
  return array
end

---@param input moth.files.Input
---@param array moth.files.Array of strings
---@return table|string
function npy.read_strings(input, array)
  return strings.decode(array, streams.text(input, array.offset, elements.measure(array)))
end

--- Gives the array, or a list of them if `numpy.save` was called several times on one open file.
---@param input moth.files.Input
---@param reader moth.files.Reader
---@return any
function npy.read(input, reader)
  reader.is_wanted(nil)
  local arrays, at = {}, 0
  repeat
    local name, rest = arrays[1] and tostring(#arrays + 1), streams.part(input, at, input.size - at)
    local array, after = file_errors.about_tensor(name, describe_first, rest)
    array = array or file_errors.about_tensor(name, raise, "its dtype is %s", after)
    arrays[#arrays + 1], array.offset, at = array, at + array.offset, at + after
    local following = streams.text(input, at, #SIGNATURE)
    if following ~= SIGNATURE then check_end(array, input.size - at) end
  until following == ""
  local values = {}
  for i, array in ipairs(arrays) do
    values[i] = array.type.unit and npy.read_strings(input, array)
      or reader.deliver(arrays[2] and tostring(i), array, elements.read, input, array)
  end
  return values[2] and values or values[1]
end

--- Writes version 1.0, which has room for any shape.
---@param output moth.files.Output
---@param t moth.Tensor
function npy.write(output, t)
  local stored, sizes = assert(elements.find_type("name", t:dtype())), {}
  if not stored.npy then raise('NumPy has no %s; save it as .safetensors, or use :to("float32")', stored.name) end
  for d, size in ipairs(t:shape()) do
    sizes[d] = ("%d"):format(size)
  end
  local shape = table.concat(sizes, ", ") .. (#sizes == 1 and "," or "")
  local descr = (stored.size == 1 and "|" or "<") .. stored.npy
  local header = ("{'descr': '%s', 'fortran_order': False, 'shape': (%s), }"):format(descr, shape)
  local lead = SIGNATURE .. "\1\0"
  header = header .. (" "):rep(-(#lead + LENGTH_BYTES[1] + #header + 1) % ALIGNMENT) .. "\n"
  output.write(lead .. streams.pack_number(#header, LENGTH_BYTES[1]) .. header)
  elements.write(output, t)
end

return npy
