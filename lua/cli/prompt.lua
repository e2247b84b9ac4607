--- The launcher's prompt. Prompts and errors go to standard error, so a pipe gets the values alone.
local entries = require("moth.internal.entries")
local line_editor = require("moth.cli.line_editor")
local moth = require("moth")

jit.off(true, true)

local MOST_ITEMS, MOST_DEPTH = 100, 4

--- Writes a plain table as its constructor.
---@param open table<table, true> the tables around it
---@param depth integer their number
---@return string
local function show(value, open, depth)
  if type(value) == "string" and depth > 0 then return (("%q"):format(value):gsub("\\\n", "\\n")) end
  if type(value) ~= "table" or getmetatable(value) then return tostring(value) end
  if open[value] or depth == MOST_DEPTH then return "{...}" end
  open[value] = true
  local items, fields = {}, {}
  for key, item in entries(value) do
    local is_listed = type(key) == "number" and key % 1 == 0 and key >= 1 and key <= #value
    if not is_listed then
      local name = type(key) == "string" and key:match("^[%a_][%w_]*$") or "[" .. show(key, open, depth + 1) .. "]"
      fields[#fields + 1] = name .. " = " .. show(item, open, depth + 1)
    end
  end
  for i = 1, math.min(#value, MOST_ITEMS + 1) do
    items[i] = show(value[i], open, depth + 1)
  end
  open[value] = nil
  table.sort(fields)
  table.move(fields, 1, #fields, #items + 1, items)
  if items[MOST_ITEMS + 1] then items[MOST_ITEMS + 1] = "..." end
  return items[1] and "{ " .. table.concat(items, ", ", 1, math.min(#items, MOST_ITEMS + 1)) .. " }" or "{}"
end

local function print_values(...)
  local shown = {}
  for i = 1, select("#", ...) do
    shown[i] = show(select(i, ...), {}, 0)
  end
  if shown[1] then print(table.concat(shown, "\t")) end
end

local function tell(...)
  io.stdout:flush()
  io.stderr:write(...)
end

---@param mark string
---@return string?
local function read_plain_line(mark)
  tell(mark)
  return io.stdin:read()
end

--- Whether a syntax error means only that the input is unfinished, as in the standard interpreter.
local function is_cut_short(err) return err:find("'?<eof>'?$") ~= nil end

--- Reads lines until they make an expression or a statement, or never can. Gives nothing at the end of the input.
---@param read_line fun(mark: string): string?
---@return function? chunk
---@return string? err
local function read_chunk(read_line)
  local text, err
  repeat
    io.stdout:flush()
    local line = read_line(text and ">> " or "> ")
    if not line then return nil, err end
    text = text and text .. "\n" .. line or line
    local expression, not_expression = loadstring("return " .. text, "=stdin")
    if expression then return expression end
    local statement, not_statement = loadstring(text, "=stdin")
    if statement then
      local global = text:gsub("^%s*local%s", "") -- a local would end with its line
      return loadstring(global, "=stdin") or loadstring(global .. " = nil", "=stdin") or statement
    end
    err = is_cut_short(not_expression) and not_expression or not_statement
  until not is_cut_short(err)
  return nil, err
end

--- Evaluates each line of standard input, until that ends.
return function()
  if rawget(_G, "moth") == nil then rawset(_G, "moth", moth) end
  tell(("moth %s, on %s. The module is `moth`; Ctrl-D leaves.\n"):format(moth.version, jit.version))
  local read_line = line_editor() or read_plain_line
  while true do
    local chunk, err = read_chunk(read_line)
    if not chunk and not err then return tell("\n") end
    local ok, raised = false, err
    if chunk then
      ok, raised = pcall(function() print_values(chunk()) end)
    end
    if not ok then tell(tostring(select(2, pcall(show, raised, {}, 0))), "\n") end
  end
end
