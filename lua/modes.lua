--- What the built-in modes share, and a user's may too: checked options, a view of the real work,
--- and the text of reports.
local errors = require("moth.internal.errors")
local moth = require("moth")

local modes = {}

--- Checks a constructor's options against the Lua type of each, such as `{ ms = "number" }`. Returns them, or an
--- empty table for nil.
---@type fun(name: string, options: any, types: table<string, string>): table
modes.check_options = errors.options

--- Makes a mode whose handler gets each call after autograd and the wrappers have had it, as the ops on plain tensors
--- that they turn it into.
---@param handler moth.Handler
---@param definition { name: string, [string]: any } its state and methods
---@return moth.Mode
function modes.under_wrappers(handler, definition)
  errors.check(errors.is_callable(handler), "under_wrappers", "the handler", "a function", handler)
  local mode = moth.mode(definition)
  local function handle(_, call) return handler(mode, call) end
  local lower = moth.wrapper({ name = mode.name .. " (lower half)", below = "autograd", fallback = handle })
  mode:update({ fallback = function(_, call) return moth.with(lower, call.forward, call) end })
  return mode
end

--- An amount in the largest unit that it reaches, where each unit is 1,000 of the one before: "1.5 kB".
---@param amount number
---@param units string[]
---@return string
function modes.format_amount(amount, units)
  local i = 1
  while amount >= 1000 and units[i + 1] do
    amount, i = amount / 1000, i + 1
  end
  return (i == 1 and "%.0f %s" or "%.1f %s"):format(amount, units[i])
end

---@param bytes number
---@return string
function modes.format_bytes(bytes) return modes.format_amount(bytes, { "B", "kB", "MB", "GB", "TB" }) end

--- Lines up rows of cells. `align` has an "l" or an "r" for each column.
---@param align string
---@param rows (string|number)[][]
---@return string
function modes.format_table(align, rows)
  local widths, lines = {}, {}
  for _, row in ipairs(rows) do
    for column, cell in ipairs(row) do
      widths[column] = math.max(widths[column] or 0, #tostring(cell))
    end
  end
  for i, row in ipairs(rows) do
    local cells = {}
    for column, cell in ipairs(row) do
      local padding = (" "):rep(widths[column] - #tostring(cell))
      cells[column] = align:sub(column, column) == "r" and padding .. cell or cell .. padding
    end
    lines[i] = table.concat(cells, "  "):gsub(" +$", "")
  end
  return table.concat(lines, "\n")
end

return modes
