--- Inputs, which read a file, a string or a zip entry, and outputs, which write the temporary file of an atomic save.
local file_errors = require("moth.io.file_errors")
local ffi = require("ffi")
local native = require("moth.internal.native")
local raise = require("moth.internal.errors").raise

local streams = {}

local IS_WINDOWS = ffi.os == "Windows"

--- `read` has no bounds check, so callers must stay within `size`.
---@class moth.files.Input
---@field size integer
---@field read fun(offset: integer, into: ffi.cdata*, count: integer)
---@field start integer? its offset in `file` or `bytes`, if it is only a part of that
---@field file userdata? if it is in a file
---@field path string? if it is a whole file
---@field mmap boolean? whether to memory-map its tensors, where possible
---@field bytes string? if it is in a string

---@class moth.files.Output
---@field size integer so far
---@field path string of the temporary file
---@field write fun(bytes: string|ffi.cdata*, count: integer?)
---@field finish fun() ends the writing, after which a library may replace the temporary file

--- Passes a pointer to a `lua_CFunction`.
local Box = ffi.typeof("const void *[1]")

---@param bytes any a string, or a pointer to `size` bytes
---@param size integer?
---@return moth.files.Input
function streams.of_string(bytes, size)
  local function read(offset, into, count) ffi.copy(into, ffi.cast("const char *", bytes) + offset, count) end
  return { size = size or #bytes, read = read, bytes = bytes }
end

--- A part of an input, which must lie within it.
---@param input moth.files.Input
---@param start integer
---@param size integer
---@return moth.files.Input
function streams.part(input, start, size)
  return {
    size = size,
    read = function(offset, into, count) input.read(start + offset, into, count) end,
    start = (input.start or 0) + start,
    file = input.file,
    mmap = input.mmap,
    bytes = input.bytes,
  }
end

--- Up to `count` bytes from `offset`, as a string.
---@param input moth.files.Input
---@param offset integer
---@param count integer
---@return string
function streams.text(input, offset, count)
  count = math.min(count, input.size - offset)
  local buffer = ffi.new("char[?]", count)
  input.read(offset, buffer, count)
  return ffi.string(buffer, count)
end

--- Calls `fn` with the file as its input, and returns its results.
---@param path string
---@param fn fun(input: moth.files.Input, ...): ...
---@return any ...
function streams.reading(path, fn, ...)
  local file, size = native.open_file(path)
  local function read(offset, into, count) native.read_file(file, offset, Box({ into }), count) end
  return file_errors.closing(native.close_file, file, fn, { size = size, read = read, file = file, path = path }, ...)
end

--- Whether a save to `other` would replace the file at `path`, which exists.
---@param path string
---@param other string
---@return boolean
function streams.is_same_file(path, other)
  local exists, real = pcall(native.real_path, other)
  return exists and real == native.real_path(path)
end

---@param path string
---@return string folder with its last slash
local function folder_of(path) return path:match(IS_WINDOWS and "^.*[/\\:]" or "^.*/") or "./" end

--- The path of a file that the file at `path` names, such as a shard. It must be in the same folder, or below it, also
--- once links are followed. If `path` is a link itself, as in a Hugging Face cache, it may be beside that one's
--- target instead.
---@param path string
---@param name string
---@return string
function streams.beside(path, name)
  name = IS_WINDOWS and name:gsub("\\", "/") or name
  local names_drive = IS_WINDOWS and name:find(":")
  if not name:find("^[^/%z]%Z*$") or ("/" .. name .. "/"):find("/../", 1, true) or names_drive then
    raise("it must be in the folder of the file that names it")
  end
  local real = native.real_path(folder_of(path) .. name)
  local folder = native.real_path(folder_of(path)):gsub("/?$", "/", 1)
  if real:sub(1, #folder) ~= folder and folder_of(real) ~= folder_of(native.real_path(path)) then
    raise("it is a link that leaves the folder of the file that names it; copy the file there")
  end
  return real
end

--- Calls `fn` with a temporary file, which replaces the file at `path` if `fn` succeeds, and is removed otherwise.
---@param path string
---@param fn fun(output: moth.files.Output)
function streams.replacing(path, fn)
  local file, draft = native.create_file(path)
  local output = { size = 0, path = draft }
  function output.write(bytes, count)
    native.write_file(file, Box({ bytes }), count or #bytes)
    output.size = output.size + (count or #bytes)
  end
  function output.finish() native.finish_file(file) end
  file_errors.closing(native.close_file, file, function()
    fn(output)
    native.commit_file(file)
  end)
end

--- Decodes a little-endian unsigned integer.
---@param bytes string
---@return integer
function streams.unpack_number(bytes)
  local number = 0
  for i = #bytes, 1, -1 do
    number = number * 256 + bytes:byte(i)
  end
  return number
end

---@param number integer
---@param count integer of bytes
---@return string
function streams.pack_number(number, count) return ffi.string(ffi.new("uint64_t[1]", number), count) end

return streams
