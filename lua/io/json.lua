--- JSON, by Jansson, which refuses duplicate keys, bad UTF-8 and deep nesting.
local bind = require("moth.io.bind")
local errors = require("moth.internal.errors")
local file_errors = require("moth.io.file_errors")
local ffi = require("ffi")

local json = {}

-- A json_t starts with its type, so here a value is a pointer to an int.
local C = bind("Jansson", { "libjansson.so.4" }, {
  json_loadb = "int *(*)(const char *, size_t, size_t, void *)",
  json_dumpb = "size_t (*)(int *, char *, size_t, size_t)",
  json_delete = "void (*)(int *)",
  json_object_iter = "void *(*)(int *)",
  json_object_iter_next = "void *(*)(int *, void *)",
  json_object_iter_key = "const char *(*)(void *)",
  json_object_iter_value = "int *(*)(void *)",
  json_array_size = "size_t (*)(int *)",
  json_array_get = "int *(*)(int *, size_t)",
  json_stringn = "int *(*)(const char *, size_t)",
  json_string_value = "const char *(*)(int *)",
  json_string_length = "size_t (*)(int *)",
  json_number_value = "double (*)(int *)",
})
local Error = ffi.typeof("struct { int line, column, position; char source[80], text[160]; }")
local OBJECT, ARRAY, STRING, INTEGER, REAL, TRUE = 0, 1, 2, 3, 4, 5
local REJECT_DUPLICATES, ALLOW_NUL, ENCODE_ANY = 0x1, 0x10, 0x200

local Array = {}

---@param value any
---@return boolean
function json.is_array(value) return getmetatable(value) == Array end

---@param value any
---@return boolean
function json.is_object(value) return type(value) == "table" and not json.is_array(value) end

---@param value ffi.cdata*
---@return any
local function convert(value)
  local kind = value[0]
  if kind == OBJECT then
    local object, at = {}, C.json_object_iter(value)
    while at ~= nil do
      object[ffi.string(C.json_object_iter_key(at))] = convert(C.json_object_iter_value(at))
      at = C.json_object_iter_next(value, at)
    end
    return object
  elseif kind == ARRAY then
    local array = setmetatable({}, Array)
    for i = 1, tonumber(C.json_array_size(value)) do
      array[i] = convert(C.json_array_get(value, i - 1))
    end
    return array
  end
  if kind == STRING then return ffi.string(C.json_string_value(value), C.json_string_length(value)) end
  if kind == INTEGER or kind == REAL then return C.json_number_value(value) end
  return kind == TRUE
end

--- Reads an object or an array, in which null becomes false. Returns nil and the reason if the text is neither.
---@param text string
---@return table?
---@return string? reason
function json.decode(text)
  local err = Error() --[[@as any]]
  local root = C.json_loadb(text, #text, REJECT_DUPLICATES + ALLOW_NUL, err)
  if root == nil then return nil, ("%s, at byte %d"):format(ffi.string(err.text), err.position) end
  return file_errors.closing(C.json_delete, root, convert, root)
end

--- A string as JSON writes it.
---@param text string
---@return string
function json.quote(text)
  local room = 6 * #text + 2 -- the longest escape is \u0000
  local buffer, value = ffi.new("char[?]", room), C.json_stringn(text, #text)
  if value == nil then errors.raise("%s is not UTF-8 text", file_errors.quote(text)) end
  local length = C.json_dumpb(value, buffer, room, ENCODE_ANY)
  C.json_delete(value)
  if length == 0 then errors.raise("out of memory") end
  return ffi.string(buffer, length)
end

return json
