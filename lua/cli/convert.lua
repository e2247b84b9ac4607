--- `moth convert`: loads a file, and saves it in the format that another name's extension gives.
local contents = require("moth.cli.contents")
local errors = require("moth.internal.errors")
local file_errors = require("moth.io.file_errors")
local files = require("moth.io")
local identify = require("moth.io.identify")
local moth = require("moth")
local printable = require("moth.internal.printable")
local streams = require("moth.io.streams")

local quote, raise = file_errors.quote, errors.raise

local USAGE = [[
usage: moth convert IN OUT [--only KEY] [--size NAME=N]...

  IN             any file that moth.load reads
  OUT            a .safetensors, .npz, .npy, .pt or .pth file for tensors;
                 a .mothgraph or .onnx file for a model
  --only KEY     take only what a checkpoint has under this dotted key, without that prefix
  --size NAME=N  fix a dynamic dimension of an ONNX model
]]

local GRAPHS = { mothgraph = true, onnx = true }
local MOST_NAMED = 20

---@class moth.cli.Conversion
---@field [integer] string the two paths
---@field only string?
---@field sizes table<string, integer>?

---@param words string[]
---@return moth.cli.Conversion? job nil if help is asked for
local function parse(words)
  local job = {}
  while words[1] do
    local word = table.remove(words, 1)
    local option, value = word:match("^(%-%-%l+)=(.*)$")
    option = option or word
    if option == "--help" or option == "-h" then return nil end
    if option == "--only" or option == "--size" then
      value = value or table.remove(words, 1) or raise("convert: %s needs a value", option)
    end
    if option == "--only" then
      job.only = value
    elseif option == "--size" then
      local name, size = value:match("^(.+)=(%d+)$")
      job.sizes = job.sizes or {}
      job.sizes[name or raise("convert: --size needs NAME=N, as in sequence=48, got %s", quote(value))] = tonumber(size)
    else
      job[#job + 1] = word:find("^%-.") and raise("convert: there is no option %s; see moth convert --help", word)
        or word
    end
  end
  return #job == 2 and job or raise("convert: it takes two files, IN and OUT; see moth convert --help")
end

--- Tells the user what OUT does not have.
---@param what string
---@param items moth.cli.Item[]
local function report(what, items)
  local names = {}
  for i = 1, math.min(#items, MOST_NAMED) do
    names[i] = quote(items[i].name or "")
  end
  local rest = #items > MOST_NAMED and (" and %d more"):format(#items - MOST_NAMED) or ""
  if names[1] then
    io.stderr:write(("moth: convert: left out %s: %s%s\n"):format(what, table.concat(names, ", "), rest))
  end
end

--- Loads what is under `key`: the value of that dotted name, or else the entries whose names continue it.
---@param path string
---@param key string
---@return any content
---@return table<string, string>? metadata
local function load_only(path, key)
  local function is_under(name) return (name .. "."):sub(1, #key + 1) == key .. "." end
  local function pick(value, prefix, picked)
    for _, item in ipairs(errors.is_table(value) and contents.items(value, prefix) or {}) do
      if item.name == key and errors.is_table(item.value) then return item.value end
      if is_under(item.name) then picked[item.name == key and key or item.name:sub(#key + 2)] = item.value end
      local found = key:sub(1, #item.name + 1) == item.name .. "." and pick(item.value, item.name, picked)
      if found then return found end
    end
  end
  local content, metadata = moth.load(path, { metadata = true, filter = is_under })
  local picked = {}
  return pick(content, nil, picked) or picked, metadata
end

--- Loads a whole file. If a filter would avoid the error, that names the option which stands for one.
---@param path string
---@return any content
---@return table<string, string>? metadata
local function load_all(path)
  local ok, content, metadata = pcall(moth.load, path, { metadata = true })
  if ok then return content, metadata end
  if not pcall(moth.load, path, { filter = function() return false end }) then error(content, 0) end
  return raise("%s; convert's filter is --only KEY, and moth inspect lists the keys", content)
end

---@param job moth.cli.Conversion
---@param from string the format of IN
---@param to string the extension of OUT
local function convert_tensors(job, from, to)
  local content, metadata = (job.only and load_only or load_all)(job[1], job.only)
  local items, others = contents.flatten(from == "onnx" and content:state_dict() or content, moth.is_tensor)
  if not items[1] then
    raise("convert: %s has no tensors%s", printable(job[1]), job.only and " under " .. quote(job.only) or "")
  end
  if to == "npy" and items[2] then
    raise("convert: a .npy file holds one tensor, and there are %d; choose one with --only, or use .npz", #items)
  end
  local tensors = {}
  for _, item in ipairs(items) do
    local name = item.name or job[1]:match("[^/\\]*$"):gsub("%.%w+$", "")
    if tensors[name] then raise("convert: two tensors would have the name %s; choose with --only", quote(name)) end
    tensors[name] = item.value
  end
  local unsaved = contents.items(metadata or {})
  local options = to == "safetensors" and unsaved[1] and { metadata = metadata } or nil
  moth.save(job[2], to == "npy" and items[1].value or tensors, options)
  report("the values that are not tensors", others)
  report("the metadata", options and {} or unsaved)
  if from == "onnx" then io.stderr:write("moth: convert: left out the model's operators\n") end
end

---@param job moth.cli.Conversion
---@param from string
local function convert_graph(job, from)
  local model, metadata = moth.load(job[1], { metadata = true })
  moth.save(job[2], from == "onnx" and require("moth.onnx").trace(model, job.sizes) or model)
  report("the metadata", contents.items(metadata or {}))
end

---@param words string[] those after "convert"
return function(words)
  local job = parse(words)
  if not job then return io.write(USAGE) end
  local to = (job[2]:match("%.(%w+)$") or ""):lower()
  if not (GRAPHS[to] or files.BY_EXTENSION[to]) then
    raise("convert: OUT must end in .safetensors, .npz, .npy, .pt, .pth, .mothgraph or .onnx, got %s", quote(job[2]))
  end
  local from = file_errors.about("convert: " .. job[1], streams.reading, job[1], identify)
  if streams.is_same_file(job[1], job[2]) then
    raise("convert: IN and OUT are the same file, which would lose what OUT cannot hold; choose another name")
  end
  if job.sizes and not (from == "onnx" and GRAPHS[to]) then
    raise("convert: --size is for a graph from an ONNX model")
  end
  if job.only and GRAPHS[from] then raise("convert: --only is for a file of tensors") end
  if GRAPHS[to] and not GRAPHS[from] then
    raise("convert: %s holds weights, but not the model that uses them; export that to ONNX, or trace it", job[1])
  end
  if from == "mothgraph" and not GRAPHS[to] then
    raise("convert: a graph's constants have no names; convert it to .onnx, which gives them some")
  end
  if GRAPHS[to] then return convert_graph(job, from) end
  convert_tensors(job, from, to)
end
