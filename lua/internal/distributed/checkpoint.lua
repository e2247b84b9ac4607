--- A checkpoint is one safetensors file, which only rank 0 writes and reads. Users keep such files, so the names in
--- it, which docs/distributed.md lists, must go on loading.
local distributed = require("moth.distributed")
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local ffi = require("ffi")
local moth = require("moth")

local NO_SUCH_FILE = 2

local checkpoint = {}

---@alias moth.distributed.Parts table<string, moth.nn.Module|moth.optim.Optimizer>

---@param who string
---@param path any
---@param parts any
local function check(who, path, parts)
  errors.check(type(path) == "string" and path:find("%.safetensors$"), who, "the path", "a .safetensors file's", path)
  errors.check(errors.is_table(parts) and not getmetatable(parts), who, "the parts", "as in { model = model }", parts)
  for name, part in entries(parts) do
    errors.check(type(name) == "string" and name:find("^[%w_]+$"), who, "the name of a part", "a word", name)
    errors.check(errors.is_table(part) and part.load_state_dict, who, name, "a module or an optimizer", part)
  end
end

local function write(path, parts, step)
  local tensors = {
    step = moth.tensor(step, { dtype = "int64" }),
    generators = distributed.all_gather(moth.default_generator:get_state()),
  }
  for name, part in entries(distributed.rank() == 0 and parts or {}) do
    for key, t in entries(part:state_dict()) do
      tensors[name .. "." .. key] = t
    end
  end
  if distributed.rank() == 0 then moth.save(path, tensors) end
  distributed.barrier()
end

--- Saves rank 0's parts, each rank's place in its default stream of random numbers, and how far training has got.
--- Until it returns, the file is the former one or this one, whole.
---@param path string
---@param parts moth.distributed.Parts
---@param step integer
function checkpoint.save(path, parts, step)
  check("save_checkpoint", path, parts)
  errors.check(errors.is_whole(step, 0), "save_checkpoint", "the step", "an integer from 0", step)
  moth.scope(write, path, parts, step)
end

---@param path string
---@return string? bytes nil if there is no such file
local function read_file(path)
  local file, fault, code = io.open(path, "rb")
  if not file then return code ~= NO_SUCH_FILE and errors.raise("load_checkpoint: cannot open %s", fault) or nil end
  local bytes = file:read("*a")
  file:close()
  return bytes or errors.raise("load_checkpoint: cannot read %s", path)
end

--- Rank 0's file, on every rank.
---@param path string
---@return table<string, moth.Tensor>?
local function fetch(path)
  local bytes = distributed.rank() == 0 and read_file(path) or nil
  local size = distributed.broadcast(moth.tensor(bytes and #bytes or -1, { dtype = "int64" })):item() --[[@as integer]]
  if size < 0 then return nil end
  local shared = moth.empty({ size + 1 }, { dtype = "uint8" })
  if bytes then ffi.copy(shared:data(), bytes) end
  distributed.broadcast(shared)
  local decoded, tensors = pcall(moth.decode, bytes or ffi.string(shared:data(), size))
  shared:free()
  if not decoded then
    errors.raise("load_checkpoint: %s: %s", path, tostring(tensors):match("decode: (.*)") or tensors)
  end
  return tensors --[[@as table]]
end

local function read(path, parts)
  local tensors = fetch(path)
  if not tensors then return nil end
  if not tensors.step or not tensors.generators then errors.raise("load_checkpoint: %s is no checkpoint", path) end
  for name, part in entries(parts) do
    local own = {}
    for key, t in entries(tensors) do
      own[key:match("^" .. name .. "%.(.*)") or ""] = t
    end
    own[""] = nil
    part:load_state_dict(own)
  end
  moth.default_generator:set_state(tensors.generators[distributed.rank() % tensors.generators:size(1) + 1])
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
