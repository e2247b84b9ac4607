--- A checkpoint in several files, or **shards**, as Hugging Face's libraries save a large model. Its index is JSON,
--- with a `weight_map` from each tensor's name to its shard.
local archive = require("moth.io.archive")
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local file_errors = require("moth.io.file_errors")
local identify = require("moth.io.identify")
local json = require("moth.io.json")
local readers = require("moth.io.readers")
local safetensors = require("moth.io.safetensors")
local streams = require("moth.io.streams")
local torch = require("moth.io.torch")

local quote, raise = file_errors.quote, errors.raise

local shards = {}

local FORMATS = { zip = archive, torch = torch, safetensors = safetensors }
local LONGEST_INDEX = 2 ^ 26

---@param input moth.files.Input
---@return table<string, any>
local function read_map(input)
  if input.size > LONGEST_INDEX then
    raise("it is JSON text, too large for an index of shards: the limit is %d bytes", LONGEST_INDEX)
  end
  local index, reason = json.decode((streams.text(input, 0, input.size):gsub("^\239\187\191", "")))
  if not index then raise("it is JSON text that is cut off or damaged: %s", reason) end
  local map = assert(index).weight_map
  if not json.is_object(map) then
    raise("it is JSON text with no weight_map, such as a model's settings, not its tensors or their index")
  end
  if not input.path then raise("it is an index of shards, which are other files; give its path to load") end
  return map
end

---@param input moth.files.Input
---@param reader moth.files.Reader
---@param mmap boolean?
---@return table<string, any> tensors
---@return table<string, string>? metadata
local function read_shard(input, reader, mmap)
  input.mmap = mmap
  local format = FORMATS[identify(input)]
  local tensors, metadata = (format or raise("it is not a file of tensors by name")).read(input, reader)
  if type(tensors) ~= "table" or getmetatable(tensors) then raise("it is not a file of tensors by name") end
  return tensors, metadata
end

--- Reads the shards that have a wanted tensor. A tensor that the index omits counts too, so that none is lost.
---@param input moth.files.Input
---@param reader moth.files.Reader
---@return table<string, any> tensors
---@return table<string, string> metadata of all the shards
function shards.read(input, reader)
  local map, wanted, listed, files = read_map(input), {}, {}, {}
  for name, file in entries(map) do
    if type(file) ~= "string" then raise("tensor %s: its shard is %s, not a name", quote(name), errors.show(file)) end
    wanted[name] = reader.is_wanted(name) or false
    if wanted[name] and not listed[file] then
      files[#files + 1], listed[file] = file, true
    end
  end
  table.sort(files)

  local function read_all(base)
    local all, all_metadata = {}, {}
    for _, file in ipairs(files) do
      local function is_wanted(name)
        if name and wanted[name] == nil then wanted[name] = reader.is_wanted(name) or false end
        return not name or wanted[name] and (map[name] or file) == file
      end
      local own = { has_filter = reader.has_filter, is_wanted = is_wanted, deliver = base.deliver, view = base.view }
      file_errors.about("shard " .. quote(file), function()
        local tensors, metadata = streams.reading(streams.beside(input.path, file), read_shard, own, input.mmap)
        for name, t in entries(tensors) do
          if all[name] ~= nil then raise("another shard also has %s", errors.show(name)) end
          all[name] = t
        end
        for name, value in entries(metadata or {}) do
          all_metadata[name] = all_metadata[name] or value
        end
      end)
    end
    return all, all_metadata
  end

  local found = read_all(readers.describing()) -- so that a bad shard is refused before any takes memory
  for name, file in entries(map) do
    if wanted[name] and found[name] == nil then raise("shard %s: it has no tensor %s", quote(file), quote(name)) end
  end
  return read_all(reader)
end

return shards
