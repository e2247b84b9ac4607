--- A checkpoint is one safetensors file, which only rank 0 writes and reads. Users keep such files, so the names in
--- it, which docs/distributed.md lists, must go on loading.
local distributed = require("moth.distributed")
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local file_errors = require("moth.io.file_errors")
local moth = require("moth")
local native = require("moth.internal.native")
local tree = require("moth.internal.tree")

local checkpoint = {}

---@alias moth.distributed.Parts table<string, moth.nn.Module|moth.optim.Optimizer|moth.Generator>

local function is_generator(part) return getmetatable(part) == getmetatable(moth.default_generator) end

local function check(caller, path, parts)
  local is_path = type(path) == "string" and path:find("%.safetensors$")
  errors.check(is_path, caller, "the path", "a .safetensors file's", path)
  errors.check(tree.is_plain(parts), caller, "the parts", "as in { model = model }", parts)
  for name, part in entries(parts) do
    errors.check(type(name) == "string" and name:find("^[%w_]+$"), caller, "the name of a part", "a word", name)
    local suits = is_generator(part)
      or (errors.is_table(part) and errors.is_callable(part.state_dict) and errors.is_callable(part.load_state_dict))
    errors.check(suits, caller, name, "a module, an optimizer or a generator", part)
  end
end

--- Returns rank 0's `text`, which may be nil, on every rank.
---@param text string?
---@return string?
local function broadcast_text(text)
  local size = distributed.broadcast(moth.tensor(text and #text or -1, { dtype = "int64" })):item() --[[@as integer]]
  if size < 0 then return nil end
  local characters = {}
  for i = 1, size do
    characters[i] = text and text:byte(i) or 0
  end
  for i, byte in ipairs(distributed.broadcast(moth.tensor(characters, { dtype = "uint8" })):totable()) do
    characters[i] = string.char(byte)
  end
  return table.concat(characters)
end

--- Calls `fn` on rank 0 alone, but raises its error on every rank, so that they stay in step.
---@param fn function
---@return any result nil on the other ranks
local function on_first_rank(fn, ...)
  local ok, result = true, nil
  if distributed.rank() == 0 then
    ok, result = pcall(fn, ...)
  end
  local err = broadcast_text(not ok and tostring(result) or nil)
  if err then error(err, 0) end
  return result
end

--- The keys of a table, in an order that is the same on every rank and in every run.
local function sorted_keys(map)
  local keys = {}
  for key in entries(map) do
    keys[#keys + 1] = key
  end
  table.sort(keys)
  return keys
end

--- The random generators, by their names in the file.
---@param parts moth.distributed.Parts
---@return table<string, moth.Generator>
local function streams_of(parts)
  local streams = { generators = moth.default_generator }
  for name, part in entries(parts) do
    streams[name .. ".generators"] = is_generator(part) and part or nil
  end
  return streams
end

local function write(path, parts, step)
  local tensors, streams = { step = moth.tensor(step, { dtype = "int64" }) }, streams_of(parts)
  for _, key in ipairs(sorted_keys(streams)) do
    tensors[key] = distributed.all_gather(streams[key]:get_state())
  end
  on_first_rank(function()
    for name, part in entries(parts) do
      for key, t in entries(is_generator(part) and {} or part:state_dict()) do
        tensors[name .. "." .. key] = t
      end
    end
    moth.save(path, tensors)
  end)
end

--- Saves rank 0's parts, the state of each rank's generators, and the step. The file is replaced atomically.
---@param path string
---@param parts moth.distributed.Parts
---@param step integer
function checkpoint.save(path, parts, step)
  check("save_checkpoint", path, parts)
  errors.check(errors.is_integer(step) and step >= 0, "save_checkpoint", "the step", "an integer from 0", step)
  moth.scope(write, path, parts, step)
end

--- The tensors of rank 0's file, on every rank.
---@param path string
---@return table<string, moth.Tensor>?
local function fetch(path)
  local own, listed = on_first_rank(function() return native.path_exists(path) and moth.load(path) or nil end), {}
  for name, t in entries(own or {}) do
    listed[#listed + 1] = ("%s %s;%s\0"):format(t:dtype(), table.concat(t:shape(), " "), name)
  end
  local listing, tensors = broadcast_text(own and table.concat(listed)), {}
  if not listing then return nil end
  for dtype, sizes, name in listing:gmatch("(%w+) ([%d ]*);(%Z*)%z") do
    local shape = {}
    for size in sizes:gmatch("%d+") do
      shape[#shape + 1] = tonumber(size)
    end
    tensors[name] = distributed.broadcast(own and own[name] or moth.empty(shape, { dtype = dtype }))
  end
  return tensors
end

local function read(path, parts)
  local tensors = fetch(path)
  if not tensors then return nil end
  if not tensors.step or not tensors.generators then errors.raise("load_checkpoint: %s is no checkpoint", path) end
  local streams = streams_of(parts)
  for key in entries(streams) do
    if not tensors[key] then errors.raise("load_checkpoint: %s has no %s", path, key) end
  end
  for _, name in ipairs(sorted_keys(parts)) do
    local part, own = parts[name], {}
    for key, t in entries(tensors) do
      if key:sub(1, #name + 1) == name .. "." then own[key:sub(#name + 2)] = t end
    end
    if not is_generator(part) then
      file_errors.about(("load_checkpoint: %s: %s"):format(path, name), part.load_state_dict, part, own)
    end
  end
  for key, stream in entries(streams) do
    stream:set_state(tensors[key][distributed.rank() % tensors[key]:size(1) + 1])
  end
  return tensors.step:item()
end

--- Loads the parts and the random streams on every rank, and gives the step; or nil, if there is no such file.
---@param path string
---@param parts moth.distributed.Parts
---@return integer?
function checkpoint.load(path, parts)
  check("load_checkpoint", path, parts)
  return moth.scope(read, path, parts)
end

return checkpoint
