--- `load`, `decode` and `save`. A format of tensors has `read(input, reader)`, which gives the content and the
--- metadata. One that is saved has `write`, the `options` of its save, and `named` if it holds tensors by name. A
--- format of graphs has `read(input, options)`, and `save` in place of `write`.
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local file_errors = require("moth.io.file_errors")
local held = require("moth.internal.held")
local identify = require("moth.io.identify")
local moth = require("moth")
local readers = require("moth.io.readers")
local streams = require("moth.io.streams")
local tensor = require("moth.internal.tensor")

local raise = errors.raise

local files = {}

--- The formats of tensors, by what `identify` calls them.
files.BY_CONTENT = {
  safetensors = require("moth.io.safetensors"),
  npy = require("moth.io.npy"),
  zip = require("moth.io.archive"),
  torch = require("moth.io.torch"),
  index = require("moth.io.shards"),
}
files.BY_EXTENSION = {
  safetensors = require("moth.io.safetensors"),
  npy = require("moth.io.npy"),
  npz = require("moth.io.npz"),
  pt = require("moth.io.torch"),
  pth = require("moth.io.torch"),
}
local READ_OPTIONS = { device = "string", filter = "function", metadata = "boolean" }
local LOAD_OPTIONS = { device = "string", filter = "function", metadata = "boolean", mmap = "boolean" }

---@class moth.files.ReadOptions
---@field device string?
---@field filter (fun(name: string): any)?
---@field metadata boolean?
---@field mmap boolean?

---@class moth.files.Item
---@field name string
---@field tensor moth.Tensor

local function check_path(caller, path)
  errors.check(type(path) == "string" and path:find("^%Z+$"), caller, "the path", "the name of a file", path)
end

---@param input moth.files.Input
---@param options moth.files.ReadOptions
---@return any
---@return table<string, string>? metadata
local function read(input, options)
  local device = options.device
  input.mmap = options.mmap
  if device then moth.empty({ 0 }, { device = device }):free() end -- a bad device fails before anything is read
  local name_of_format = identify(input)
  if name_of_format == "mothgraph" then return require("moth.io.mothgraph").read(input, options) end
  if name_of_format == "onnx" then return require("moth.onnx.reader").read(input, options) end
  local content, metadata = moth.scope(files.BY_CONTENT[name_of_format].read, input, readers.loading(options))
  if options.metadata then return content, metadata or {} end
  return content
end

---@param path string
---@param options moth.files.ReadOptions?
---@return any
---@return table<string, string>? metadata
function files.load(path, options)
  check_path("load", path)
  options = errors.options("load", options, LOAD_OPTIONS)
  return file_errors.about("load: " .. path, streams.reading, path, read, options)
end

---@param bytes string
---@param options moth.files.ReadOptions?
---@return any
---@return table<string, string>? metadata
function files.decode(bytes, options)
  errors.check(type(bytes) == "string", "decode", "the first argument", "a string of a file's bytes", bytes)
  options = errors.options("decode", options, READ_OPTIONS)
  return file_errors.about("decode", read, streams.of_string(bytes), options)
end

local function check_tensor(t)
  if not moth.is_tensor(t) then raise("it must be a tensor, got %s", errors.show(t)) end
  if tensor.is_freed(t) then tensor.reject(t, "it cannot be read") end
  for dim, size in ipairs(t:shape()) do
    if size == "ragged" then raise("its dimension %d is ragged; save its rows, or the result of to_padded", dim) end
  end
end

--- Lists the tensors, sorted by name. Refuses an object: a module has no entries, and would give an empty file.
---@param tensors any
---@return moth.files.Item[]
local function list_items(tensors)
  if not errors.is_table(tensors) then
    raise("this format holds tensors by name, as in { w = w }, got %s", errors.show(tensors))
  end
  if getmetatable(tensors) then
    raise("this format holds a plain table of tensors, got an object; for a module, pass its :state_dict()")
  end
  local items, taken = {}, {}
  for name, t in entries(tensors) do
    if type(name) ~= "string" or name:find("%z") then
      raise("the name of a tensor must be a string without zero bytes, got %s", errors.show(name))
    end
    local parts, names = { t }, { name }
    if held.is_compound(t) then
      parts, names = held.parts(t, name)
    end
    for i, own in ipairs(names) do
      if taken[own] or own ~= name and tensors[own] then raise("two tensors have the name %s", errors.show(own)) end
      file_errors.about_tensor(own, check_tensor, parts[i])
      items[#items + 1], taken[own] = { name = own, tensor = parts[i] }, true
    end
  end
  table.sort(items, function(a, b) return a.name < b.name end)
  return items
end

---@param path string
---@param tensors moth.Tensor|table<string, moth.Tensor>|table a graph too
---@param options { metadata: table<string, string>?, compress: boolean? }?
function files.save(path, tensors, options)
  check_path("save", path)
  options = errors.options("save", options, { metadata = "table", compress = "boolean" })
  file_errors.about("save: " .. path, function()
    local extension = (path:match("%.(%w+)$") or ""):lower()
    local format = extension == "mothgraph" and require("moth.io.mothgraph")
      or extension == "onnx" and require("moth.onnx.export")
      or files.BY_EXTENSION[extension]
      or raise("the name must end in .safetensors, .npy, .npz, .pt or .pth, or .mothgraph or .onnx for a graph")
    for name, value in entries(options) do
      if value and not format.options[name] then raise("a .%s file has no option %s", extension, name) end
    end
    if format.save then return format.save(path, tensors) end
    if not format.named then
      if errors.is_table(tensors) then raise("this format holds one tensor, got a table; use .npz or .safetensors") end
      if held.is_compound(tensors) then raise("this format holds one tensor, but its wrapper has several; use .npz") end
      check_tensor(tensors)
    end
    local content = format.named and list_items(tensors) or tensors
    streams.replacing(path, function(output) format.write(output, content, options) end)
  end)
end

return files
