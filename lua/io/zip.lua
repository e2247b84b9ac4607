--- Zip archives, by libzip.
local bind = require("moth.io.bind")
local elements = require("moth.io.elements")
local errors = require("moth.internal.errors")
local file_errors = require("moth.io.file_errors")
local ffi = require("ffi")
local native = require("moth.internal.native")
local streams = require("moth.io.streams")

local raise = errors.raise

local zip = {}

jit.off(true, true) -- compiled code may collect a string while libzip reads it

local C = bind("libzip", { "libzip.so.5", "libzip.so.4" }, {
  zip_error_strerror = "const char *(*)(void *)",
  zip_error_fini = "void (*)(void *)",
  zip_strerror = "const char *(*)(void *)",
  zip_file_strerror = "const char *(*)(void *)",
  zip_source_buffer_create = "void *(*)(const void *, uint64_t, int, void *)",
  zip_source_filep_create = "void *(*)(void *, uint64_t, int64_t, void *)",
  zip_source_file_create = "void *(*)(const char *, uint64_t, int64_t, void *)",
  zip_source_free = "void (*)(void *)",
  zip_open_from_source = "void *(*)(void *, int, void *)",
  zip_close = "int (*)(void *)",
  zip_discard = "void (*)(void *)",
  zip_get_num_entries = "int64_t (*)(void *, uint32_t)",
  zip_stat_index = "int (*)(void *, uint64_t, uint32_t, void *)",
  zip_fopen_index = "void *(*)(void *, uint64_t, uint32_t)",
  zip_fread = "int64_t (*)(void *, void *, uint64_t)",
  zip_fclose = "int (*)(void *)",
  zip_file_add = "int64_t (*)(void *, const char *, void *, uint32_t)",
  zip_set_file_compression = "int (*)(void *, uint64_t, int32_t, uint32_t)",
  zip_file_set_dostime = "int (*)(void *, uint64_t, uint16_t, uint16_t, uint32_t)",
  zip_file_set_external_attributes = "int (*)(void *, uint64_t, uint32_t, uint8_t, uint32_t)",
})
local Error = ffi.typeof("struct { int code, system_code; char *text; }")
local Stat = ffi.typeof([[struct {
  uint64_t valid; const char *name; uint64_t index, size, packed; int64_t time; uint32_t crc; uint16_t method, cipher;
  uint32_t flags;
}]])
local COMPARE_HEADERS, TRUNCATE, READ_ONLY = 4, 8, 16
local RAW_NAME, UTF_8_NAME = 64, 2048
local STORE, DEFLATE = 0, 8
local TO_THE_END = -1

--- What every saved entry is given, so that equal tensors make equal files: zlib's usual level, 1 January 1980, and
--- the Unix mode of a plain file.
local LEVEL, DATE, UNIX, MODE = 6, 0x21, 3, tonumber("100644", 8) * 2 ^ 16

local BYTE = elements.find_type("name", "uint8")
local BLOCK_BYTES = 2 ^ 20
--- An entry that claims more than this many times its packed size gets a dry run, which checks that claim before memory
--- is set aside for it.
local TRUSTED_RATIO = 4

--- Calls a function of libzip's that takes an error last and returns a pointer, and raises if it fails.
---@param fn ffi.cdata*
---@return ffi.cdata*
local function make(fn, ...)
  local err = Error() --[[@as any]]
  local arguments = { ... }
  arguments[#arguments + 1] = err
  local made = fn(unpack(arguments))
  local reason = made == nil and ffi.string(C.zip_error_strerror(err))
  C.zip_error_fini(err)
  return reason and raise("%s", reason) or made
end

--- Opens an archive. Its finalizer closes it if a coroutine is dropped while using it.
---@param source ffi.cdata* which this takes over
---@param flags integer
---@return ffi.cdata*
local function open(source, flags)
  local ok, archive = pcall(make, C.zip_open_from_source, source, flags)
  if ok then return ffi.gc(archive, C.zip_discard) end
  C.zip_source_free(source)
  error(archive, 0)
end

local function discard(archive) C.zip_discard(ffi.gc(archive, nil)) end

---@class moth.files.Archive
---@field input moth.files.Input
---@field handle ffi.cdata*
---@field entries moth.files.Entry[]
---@field starts table<moth.files.Entry, integer>? where the entries' bytes are in the input

---@class moth.files.Entry
---@field name string
---@field size integer as the archive claims
---@field packed integer its bytes in the archive
---@field packed_so_far integer those, and the bytes of the entries before it
---@field is_stored boolean its bytes are neither compressed nor encrypted
---@field crc integer
---@field archive moth.files.Archive
---@field index integer

---@param input moth.files.Input
---@param handle ffi.cdata*
---@return moth.files.Entry[]
local function list(input, handle)
  local archive, total = { input = input, handle = handle, entries = {} }, 0
  local stat = Stat() --[[@as any]]
  for index = 0, tonumber(C.zip_get_num_entries(handle, 0)) - 1 do
    if C.zip_stat_index(handle, index, RAW_NAME, stat) ~= 0 then raise("%s", ffi.string(C.zip_strerror(handle))) end
    total = total + tonumber(stat.packed)
    archive.entries[index + 1] = {
      name = ffi.string(stat.name),
      size = tonumber(stat.size),
      packed = tonumber(stat.packed),
      packed_so_far = total,
      is_stored = stat.method == STORE and stat.cipher == 0 and stat.size == stat.packed,
      crc = stat.crc,
      archive = archive,
      index = index,
    }
  end
  return archive.entries
end

---@param input moth.files.Input
---@param flags integer
---@return ffi.cdata*
local function open_input(input, flags)
  local start = input.start or 0
  local source = input.bytes
      and make(C.zip_source_buffer_create, ffi.cast("const char *", input.bytes) + start, input.size, 0)
    or make(C.zip_source_filep_create, native.stream_file(input.file), start, input.size)
  return file_errors.about("its zip archive is cut off or damaged", open, source, flags)
end

--- Calls `fn` with the entries of an archive, which last until it returns, and returns its results.
---@param input moth.files.Input
---@param fn fun(entries: moth.files.Entry[]): ...
---@return any ...
function zip.reading(input, fn)
  local handle = open_input(input, READ_ONLY)
  return file_errors.closing(discard, handle, function() return fn(list(input, handle)) end)
end

--- No CRC covers a name, so this compares its two copies. Call it last, as its error cannot say which entry is damaged.
---@param input moth.files.Input
function zip.compare_names(input) discard(open_input(input, READ_ONLY + COMPARE_HEADERS)) end

--- Raises if the entries overlap, so that a small file could fill any amount of memory.
---@param entry moth.files.Entry
function zip.check_claim(entry)
  if entry.packed_so_far > entry.archive.input.size then
    raise("its sizes do not add up: the entries claim more bytes than the file has")
  end
end

--- libzip does not tell where an entry is. This follows the headers that precede the entries, while they are in order.
---@param archive moth.files.Archive
---@return table<moth.files.Entry, integer>
local function find_starts(archive)
  local input, starts, at = archive.input, {}, 0
  for _, entry in ipairs(archive.entries) do
    local header = streams.text(input, at, 30 + #entry.name)
    if header:sub(1, 4) ~= "PK\3\4" or header:sub(31) ~= entry.name then break end
    local start = at + 30 + streams.unpack_number(header:sub(27, 28)) + streams.unpack_number(header:sub(29, 30))
    if start + entry.packed > input.size then break end
    starts[entry], at = start, start + entry.packed
    local has_descriptor = (header:byte(7) or 0) % 16 >= 8 -- which follows the entry, and takes 12 to 24 bytes
    at = at + (has_descriptor and streams.text(input, at, 28):find("PK\3\4", 13, true) or 1) - 1
  end
  return starts
end

--- An entry as a part of the archive's input, if it is stored as it is. Its CRC is not checked.
---@param entry moth.files.Entry
---@return moth.files.Input?
function zip.part(entry)
  local archive = entry.archive
  archive.starts = archive.starts or find_starts(archive)
  local start = entry.is_stored and archive.starts[entry]
  return start and streams.part(archive.input, start, entry.size) or nil
end

--- Unpacks an entry as far as `fn` reads it, which must be in order. Reading to its end checks its size and its CRC.
---@param entry moth.files.Entry
---@param fn fun(input: moth.files.Input, ...): ...
---@return any ...
function zip.unpacking(entry, fn, ...)
  local handle = entry.archive.handle
  local file, position = C.zip_fopen_index(handle, entry.index, 0), 0
  if file == nil then raise("its zip entry cannot be opened: %s", ffi.string(C.zip_strerror(handle))) end

  local function take(into, count)
    local got = tonumber(C.zip_fread(file, into, count))
    if got < 0 then raise("its zip entry is damaged: %s", ffi.string(C.zip_file_strerror(file))) end
    position = position + got
    return got
  end

  local function fill(into, count)
    local start = position
    while position < start + count do
      if take(ffi.cast("char *", into) + (position - start), math.min(start + count - position, BLOCK_BYTES)) == 0 then
        raise("its sizes do not add up: its zip entry claims %.0f bytes, and holds %d", entry.size, position)
      end
    end
  end

  local function read(offset, into, count)
    local skipped = ffi.new("char[?]", math.min(offset - position, BLOCK_BYTES))
    while position < offset do
      fill(skipped, math.min(offset - position, BLOCK_BYTES))
    end
    fill(into, count)
    if position == entry.size and take(ffi.new("char[1]"), 1) > 0 then
      raise("its sizes do not add up: its zip entry claims %.0f bytes, and holds more", entry.size)
    end
  end

  return file_errors.closing(C.zip_fclose, file, fn, { size = entry.size, read = read }, ...)
end

--- `unpacking`, for an `fn` that sets aside memory for the whole entry.
---@param entry moth.files.Entry
---@param fn fun(input: moth.files.Input, ...): ...
---@return any ...
function zip.consuming(entry, fn, ...)
  zip.check_claim(entry)
  if entry.size > TRUSTED_RATIO * entry.packed then zip.unpacking(entry, streams.text, entry.size, 0) end
  return zip.unpacking(entry, fn, ...)
end

--- Calls `fn` with an entry that it may read in any order. A compressed one is first unpacked into memory.
---@param entry moth.files.Entry
---@param fn fun(input: moth.files.Input, ...): ...
---@return any ...
function zip.seeking(entry, fn, ...)
  local part = zip.part(entry)
  if part then return fn(part, ...) end
  local buffer = zip.consuming(entry, elements.read, { type = BYTE, shape = { entry.size }, offset = 0 })
  local input = streams.of_string(native.data(native.state, buffer._handle), entry.size)
  return file_errors.closing(buffer.free, buffer, fn, input, ...)
end

---@class moth.files.Part
---@field name string
---@field offset integer
---@field size integer

--- libzip would cut a longer name short, and let these sequences pass for UTF-8, which Python then cannot read.
local LONGEST_NAME = 65535
local NOT_UTF_8 = { "[\192\193\245-\255]", "\224[\128-\159]", "\237[\160-\191]", "\240[\128-\143]", "\244[\144-\191]" }

local function may_name(name)
  for _, pattern in ipairs(NOT_UTF_8) do
    if name:find(pattern) then return false end
  end
  return #name <= LONGEST_NAME
end

---@param archive ffi.cdata*
---@param path string
---@param part moth.files.Part
---@param method integer
local function add(archive, path, part, method)
  local source = make(C.zip_source_file_create, path, part.offset, part.size)
  local index = may_name(part.name) and C.zip_file_add(archive, part.name, source, UTF_8_NAME) or -1
  if index < 0 then
    C.zip_source_free(source)
    raise("%s cannot name a zip entry, which needs printable UTF-8 of under 65,536 bytes", file_errors.quote(part.name))
  end
  local status = C.zip_set_file_compression(archive, index, method, method == DEFLATE and LEVEL or 0)
    + C.zip_file_set_dostime(archive, index, 0, DATE, 0)
    + C.zip_file_set_external_attributes(archive, index, 0, UNIX, MODE)
  if status ~= 0 then raise("%s", ffi.string(C.zip_strerror(archive))) end
end

--- Replaces the temporary file with a zip archive of the byte ranges in `parts`. The entries come from a file because
--- libzip reads them inside `zip_close`, where no op can run.
---@param output moth.files.Output
---@param parts moth.files.Part[]
---@param compress boolean?
function zip.pack(output, parts, compress)
  if #parts == 0 then return output.write("PK\5\6" .. ("\0"):rep(18)) end -- libzip writes no empty archive
  output.finish()
  local archive = open(make(C.zip_source_file_create, output.path, 0, TO_THE_END), TRUNCATE)
  local ok, message = pcall(function()
    for _, part in ipairs(parts) do
      add(archive, output.path, part, compress and DEFLATE or STORE)
    end
    if C.zip_close(archive) ~= 0 then raise("%s", ffi.string(C.zip_strerror(archive))) end
  end)
  if not ok then
    discard(archive)
    error(message, 0)
  end
  ffi.gc(archive, nil) -- zip_close has freed it
end

return zip
