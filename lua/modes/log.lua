--- Writes a line for each op: where it was called, what it got and what it gave. It reads no tensor's elements.
local modes = require("moth.modes")
local moth = require("moth")

local LONGEST_LIST, DEEPEST_LIST = 8, 2

---@param depth integer? of the lists around it
---@return string
local function show(value, depth)
  if moth.is_tensor(value) then
    local device = value:device() == "cpu" and "" or " on " .. value:device()
    local layout = value:layout() == "strided" and "" or value:layout() .. " "
    return layout .. value:dtype() .. modes.format_shape(value) .. device
  end
  if type(value) == "string" then return (("%q"):format(value):gsub("\\\n", "\\n")) end
  if type(value) ~= "table" then return tostring(value) end
  if depth == DEEPEST_LIST then return "{...}" end
  local items = {}
  for i = 1, math.min(#value, LONGEST_LIST) do
    items[i] = show(value[i], (depth or 0) + 1)
  end
  return "{" .. table.concat(items, ", ") .. (#value > LONGEST_LIST and ", ...}" or "}")
end

--- Arguments that have their default are left out, and those after one are named.
---@param call moth.Call
---@return string
local function show_call(call)
  local shown = {}
  for i, parameter in ipairs(call.op.args) do
    local text = show(call[i])
    if text ~= show(parameter.default) then
      local is_named = parameter.keyword_only or #shown < i - 1
      shown[#shown + 1] = is_named and parameter.name .. " = " .. text or text
    end
  end
  return ("%s: %s(%s)"):format(call:source(), call.op.name, table.concat(shown, ", "))
end

---@type moth.Handler
local function log(self, call)
  local line = show_call(call) -- first, as the op may resize an argument
  local ok, result = pcall(call.forward, call)
  self.write(modes.format_text(line .. " -> " .. (ok and show(result) or "error")))
  if not ok then error(result, 0) end
  return result
end

--- `write` gets each line, without its end. It is `print` unless given.
---@param options { write: fun(line: string)? }?
---@return moth.Mode
return function(options)
  options = modes.check_options("log", options, { write = "function" })
  return moth.mode({ name = "log", write = options.write or print, fallback = log })
end
