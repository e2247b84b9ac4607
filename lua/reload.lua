--- `moth.reload`: runs the file of a mode or a wrapper again, into the key that it made before.
--
-- A wrapper's handlers name their own key, as in `Units:wrap(x)`. So while the file runs, defining a key of the old
-- one's name updates and returns the old one, and a failure is undone afterwards.
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local layers = require("moth.internal.layers")
local moth = require("moth")

jit.off(true, true)

---@param from table
---@param into table
---@return table into
local function copy(from, into)
  for name, value in entries(from) do
    into[name] = value
  end
  return into
end

---@param path string
---@return string? text
---@return string? fault
local function read_file(path)
  local file, fault = io.open(path, "rb")
  if not file then return nil, fault end
  local text, not_read = file:read("*a")
  file:close()
  return text, not_read
end

--- Like `update`, but it removes the handlers that the definition lacks.
---@param layer moth.Layer
---@param definition table
local function replace(layer, definition)
  local removed = { ops = false, fallback = false }
  if layer.kind ~= "mode" then removed.methods = false end
  layer.__index.update(layer.key, copy(definition, removed)) -- the key may have an `update` of its own
end

--- Runs the file, and the function that it returns, if any. Raises unless they define the key.
---@param key moth.Key
---@param path string
---@param text string
---@param options table?
local function run(key, path, text, options)
  local chunk, fault = load(text, "@" .. path, "t")
  local made = (chunk or error(fault, 0))()
  if type(made) == "function" then made = made(options) end
  if not rawequal(made, key) then
    error(("%s must return the %s, or a function that makes it"):format(path, tostring(key)), 0)
  end
end

--- Calls `run` while `moth.mode` or `moth.wrapper` redefines the key.
---@param layer moth.Layer
---@param key moth.Key
---@return boolean ok
---@return any fault
local function redefine(layer, key, ...)
  local field, is_pending = layer.kind == "mode" and "mode" or "wrapper", true
  local define = moth[field]
  moth[field] = function(definition)
    if not (is_pending and errors.is_table(definition) and definition.name == layer.name) then
      return define(definition)
    end
    local is_level, hidden = not not definition.level, definition.batch_dims or 0
    if field == "wrapper" and (is_level ~= (layer.kind == "level") or hidden ~= layer.batch_dims) then
      errors.raise("reload: the level and batch_dims of %s cannot change", tostring(key))
    end
    replace(layer, definition)
    is_pending = false
    return key
  end
  local ok, fault = pcall(run, key, ...)
  moth[field], is_pending = define, false -- the file may have kept the function
  return ok, fault
end

---@class moth.ReloadOptions
---@field read (fun(path: string): string?, any)? gives the file's text, or nil and why not
---@field options table? for the function that the file returns
---@field check fun()? runs with the new version in place, and rejects it by raising

--- Gives a key the handlers and functions that its file has now. The key keeps its state, its place and its tensors.
--- If the file fails, nothing changes.
---@param key moth.Key
---@param path string
---@param options moth.ReloadOptions?
---@return true? reloaded
---@return string? fault
return function(key, path, options)
  local layer = layers.of(key)
  errors.check(layer and layer.kind ~= "autograd", "reload", "the first argument", "a mode or a wrapper", key)
  ---@cast layer -nil
  layers.check_scripted(layer, "reload")
  errors.check(type(path) == "string" and path:find("^%Z+$"), "reload", "the path", "the name of a file", path)
  options = errors.options("reload", options, { read = "function", options = "table", check = "function" })
  local text, not_read = (options.read or read_file)(path)
  if type(text) ~= "string" then return nil, ("cannot read %s: %s"):format(path, tostring(not_read)) end

  local fields = copy(key, {})
  local handlers = { ops = layer.named, fallback = layer.fallback }
  if layer.kind ~= "mode" then handlers.methods = layer.methods end
  local ok, fault = redefine(layer, key, path, text, options.options)
  for name, value in entries(fields) do
    if type(value) ~= "function" then key[name] = value end -- a constructor sets the state of a new key
  end
  if ok and options.check then
    ok, fault = pcall(options.check)
  end
  if ok then return true end
  replace(layer, handlers)
  for name in entries(key) do
    key[name] = nil
  end
  copy(fields, key)
  return nil, tostring(fault)
end
