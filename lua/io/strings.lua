--- Python's text as UTF-8, and NumPy's arrays of strings as lists.
local raise = require("moth.internal.errors").raise

local char, floor = string.char, math.floor

local strings = {}

local MOST_STRINGS, MOST_BYTES = 2 ^ 24, 2 ^ 28

---@param code integer of a character
---@return string
function strings.utf8(code)
  if code < 0x80 then return char(code) end
  if code > 0x10FFFF then raise("its text is damaged: there is no character %.0f", code) end
  local tail, room = "", 64 -- the lead byte has one bit less for each byte that follows it
  repeat
    tail, code, room = char(128 + code % 64) .. tail, floor(code / 64), room / 2
  until code < room
  return char(256 - 2 * room + code) .. tail
end

--- The type of NumPy's code for strings: "U" and a count of characters in UTF-32, or "S" and a count of bytes.
---@param code string
---@return moth.files.Type?
function strings.find_type(code)
  local letter, count = code:match("^([US])(%d%d?%d?%d?%d?%d?%d?%d?%d?)$")
  local unit = letter == "U" and 4 or 1
  return letter and { name = "strings", size = unit * tonumber(count), unit = unit }
end

---@param bytes string
---@param array moth.files.Array
---@return string
local function decode_one(bytes, array)
  local length = bytes:match("^.*%Z()") or 1 -- NumPy pads with zeros
  if array.type.unit == 1 then return bytes:sub(1, length - 1) end
  return (
    bytes:sub(1, 4 * math.ceil((length - 1) / 4)):gsub("....", function(unit)
      local a, b, c, d = (array.swapped and unit:reverse() or unit):byte(1, 4)
      return strings.utf8(a + 256 * (b + 256 * (c + 256 * d)))
    end)
  )
end

--- How many strings and lists an array makes, at most. Raises past the limits. The array must have been measured.
---@param array moth.files.Array
---@return integer
function strings.count(array)
  local count, level = 0, 1
  for _, size in ipairs(array.shape) do
    level = level * size
    count = count + level
  end
  if count > MOST_STRINGS or level * array.type.size > MOST_BYTES then
    raise("it has too much text: the limit is %d strings in %d bytes", MOST_STRINGS, MOST_BYTES)
  end
  return count
end

--- Nested lists of strings, or one string if the array is 0-d.
---@param array moth.files.Array that has been counted
---@param bytes string of its elements
---@return table|string
function strings.decode(array, bytes)
  local shape, strides, stride = array.shape, {}, array.type.size
  for i = 1, #shape do
    local dim = array.fortran and i or #shape + 1 - i
    strides[dim], stride = stride, stride * shape[dim]
  end
  local function decode(dim, at)
    if dim > #shape then return decode_one(bytes:sub(at + 1, at + array.type.size), array) end
    local list = {}
    for i = 1, shape[dim] do
      list[i] = decode(dim + 1, at + (i - 1) * strides[dim])
    end
    return list
  end
  return decode(1, 0)
end

return strings
