--- Errors that say where they arose. The code that raises one gives its cause, and each caller adds what it knows,
--- as in `load: w.safetensors: tensor "bias": the cause`.
local errors = require("moth.internal.errors")
local printable = require("moth.internal.printable")

local file_errors = {}

local LONGEST_QUOTE = 200

--- Text from a file, made fit for a message.
---@param text string
---@return string
function file_errors.quote(text)
  local shown = text:sub(1, LONGEST_QUOTE):gsub("%c", function(byte) return ("\\x%02x"):format(byte:byte()) end)
  return '"' .. printable(shown) .. (#text > LONGEST_QUOTE and '..."' or '"')
end

local function explain(subject, ok, ...)
  if ok then return ... end
  local message = select(1, ...)
  if type(message) ~= "string" then error(message, 0) end
  local position = (errors.position() or "") .. ": "
  if message:sub(1, #position) == position then message = message:sub(#position + 1) end
  errors.raise("%s: %s", subject, message)
end

--- Calls `fn`, and puts `subject` before the text of its error.
---@param subject string
---@param fn function
---@return any ...
function file_errors.about(subject, fn, ...) return explain(subject, pcall(fn, ...)) end

---@param name string? nil for a file's only tensor, which needs no mention
---@param fn function
---@return any ...
function file_errors.about_tensor(name, fn, ...)
  if not name then return fn(...) end
  return file_errors.about("tensor " .. file_errors.quote(name), fn, ...)
end

local function finish(close, resource, ok, ...)
  close(resource)
  if not ok then error(select(1, ...), 0) end
  return ...
end

--- Calls `fn`, and then `close(resource)`, also on an error.
---@param close function|ffi.cdata*
---@param resource any
---@param fn function
---@return any ...
function file_errors.closing(close, resource, fn, ...) return finish(close, resource, pcall(fn, ...)) end

return file_errors
