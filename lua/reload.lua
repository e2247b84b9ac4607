--- `moth.reload`: runs the file of a mode or a wrapper again, into the key that it made before.
--
-- A wrapper's handlers name their own key, as in `Units:wrap(x)`. So while the file runs, defining a key of the old
-- one's name updates and returns the old one, and a failure is undone afterwards.
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local handler_tables = require("moth.internal.handler_tables")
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

---@return string? text
---@return string? err
local function read_file(path)
  local file, err = io.open(path, "rb")
  if not file then return nil, err end
  local text, not_read = file:read("*a")
  file:close()
  return text, not_read
end

--- Like `update`, but it removes the handlers that the definition lacks.
---@param handlers moth.HandlerTable
---@param definition table
local function replace(handlers, definition)
  local removed = { ops = false, fallback = false }
  if handlers.kind ~= "mode" then
    removed.methods, removed.tensors = false, {}
  end
  handlers.__index.update(handlers.key, copy(definition, removed)) -- the key may have an `update` of its own
end

--- Runs the file, and the function that it returns, if any, while `moth.mode` or `moth.wrapper` redefines the key.
---@param handlers moth.HandlerTable
---@param text string
---@param options table?
---@return boolean ok
---@return any err
local function redefine(handlers, path, text, options)
  local key, field, is_pending = handlers.key, handlers.kind == "mode" and "mode" or "wrapper", true
  local define = moth[field]
  moth[field] = function(definition)
    if not (is_pending and errors.is_table(definition) and definition.name == handlers.name) then
      return define(definition)
    end
    local is_level, hidden = not not definition.level, definition.batch_dims or 0
    if field == "wrapper" and (is_level ~= (handlers.kind == "level") or hidden ~= handlers.batch_dims) then
      errors.raise("reload: the level and batch_dims of %s cannot change", tostring(key))
    end
    replace(handlers, definition)
    is_pending = false
    return key
  end
  local running = coroutine.create(pcall) -- so that a yield cannot leave `moth` changed
  local resumed, ok, err = coroutine.resume(running, function()
    local chunk, not_loaded = load(text, "@" .. path, "t")
    local made = (chunk or error(not_loaded, 0))()
    if type(made) == "function" then made = made(options) end
    if not rawequal(made, key) then
      error(("%s must return the %s, or a function that makes it"):format(path, tostring(key)), 0)
    end
  end)
  moth[field], is_pending = define, false -- the file may have kept the function
  if not resumed then return false, ok end
  if coroutine.status(running) ~= "dead" then return false, path .. " cannot yield while it is reloaded" end
  return ok, err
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
---@return string? err
return function(key, path, options)
  local handlers = handler_tables.of(key)
  errors.check(handlers and handlers.kind ~= "autograd", "reload", "the first argument", "a mode or a wrapper", key)
  ---@cast handlers -nil
  handler_tables.check_scripted(handlers, "reload")
  errors.check(type(path) == "string" and path:find("^%Z+$"), "reload", "the path", "the name of a file", path)
  options = errors.options("reload", options, { read = "function", options = "table", check = "function" })
  local text, not_read = (options.read or read_file)(path)
  if type(text) ~= "string" then return nil, ("cannot read %s: %s"):format(path, tostring(not_read)) end

  local fields = copy(key, {})
  local former = { ops = handlers.named, fallback = handlers.fallback }
  if handlers.kind ~= "mode" then
    former.methods, former.tensors = handlers.methods, handlers.declared_tensors
  end
  local ok, err = redefine(handlers, path, text, options.options)
  for name, value in entries(fields) do
    if type(value) ~= "function" then key[name] = value end -- a constructor sets the state of a new key
  end
  if ok and options.check then
    ok, err = pcall(options.check)
  end
  if ok then return true end
  replace(handlers, former)
  for name in entries(key) do
    key[name] = nil
  end
  copy(fields, key)
  return nil, tostring(err)
end
