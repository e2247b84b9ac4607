--- Helpers for writing modes: checked options and methods, a handler below the wrappers, and the text of reports.
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local handler_tables = require("moth.internal.handler_tables")
local moth = require("moth")
local native = require("moth.internal.native")
local printable = require("moth.internal.printable")

local modes = {}

--- Checks a constructor's options against the Lua type of each, such as `{ ms = "number" }`. Returns them, or an
--- empty table for nil.
---@param name string
---@param options any
---@param types table<string, string>
---@return table
function modes.check_options(name, options, types)
  errors.check(errors.is_table(types), "check_options", "the types", "a table", types)
  return errors.options(name, options, types)
end

--- Gives a key methods, which raise unless they are called on it.
---@generic K: moth.Key
---@param key K
---@param methods table<string, function>
---@return K key
function modes.add_methods(key, methods)
  errors.check(handler_tables.of(key), "add_methods", "the first argument", "a mode or a wrapper", key)
  errors.check(errors.is_table(methods), "add_methods", "the methods", "a table", methods)
  for name, method in entries(methods) do
    errors.check(errors.is_callable(method), "add_methods", "each method", "a function", method)
    key[name] = function(self, ...)
      if not rawequal(self, key) then errors.raise("%s: call it on the mode, with a colon", name) end
      return method(self, ...)
    end
  end
  return key
end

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

--- Makes a function that gives a name to what `call:module()` returns: the path, or nil outside all modules. Where two
--- models have a module at one path, the later one's name ends in " #2", and so on.
---@return fun(path: string?, module: moth.nn.Module?): string?
function modes.module_namer()
  local names, owners = setmetatable({}, { __mode = "k" }), setmetatable({}, { __mode = "v" })
  return function(path, module)
    if path == nil then return nil end
    errors.check(type(path) == "string", "module_namer", "the path", "a string", path)
    local is_module = moth.nn.isinstance(module, moth.nn.Module --[[@as any]])
    errors.check(is_module, "module_namer", "the module", "a module", module)
    ---@cast module moth.nn.Module
    names[module] = names[module] or {}
    if names[module][path] then return names[module][path] end
    -- A script may make a module without tensors, such as a loss, anew for each step.
    local owner = path == "" and not (getmetatable(module).names[1] or module[1]) and getmetatable(module).class
      or module
    local name, count = path, 1
    while (owners[name] or owner) ~= owner do
      count = count + 1
      name = ("%s #%d"):format(path, count)
    end
    owners[name], names[module][path] = owner, name
    return name
  end
end

--- A name from `module_namer`, for a report.
---@param name string?
---@return string
function modes.format_module(name)
  errors.check(rawequal(name, nil) or type(name) == "string", "format_module", "the name", "a string", name)
  return name and (name == "" or name:find("^ #")) and "(outermost)" .. name or name or "(no module)"
end

--- How many ops compiled functions have deferred so far. It has grown after `call:forward()` if that only recorded.
---@type fun(): integer
modes.deferred_count = native.deferred_count or function() return 0 end

---@param suits fun(item: any): boolean
local function is_list_of(list, suits)
  if not errors.is_table(list) then return false end
  for _, item in ipairs(list) do
    if not suits(item) then return false end
  end
  return true
end

local function is_cell(item) return type(item) == "string" or type(item) == "number" end

local function is_row(item) return is_list_of(item, is_cell) end

--- One line of valid UTF-8. Control characters, and bytes that are not UTF-8, become Lua's escapes, such as `\010`.
---@param text string
---@return string
function modes.format_text(text)
  errors.check(type(text) == "string", "format_text", "the text", "a string", text)
  return printable(text)
end

--- A tensor's shape, as in "[2,3]". A size that is dynamic in a trace shows as "?".
---@param t moth.Tensor
---@return string
function modes.format_shape(t)
  errors.check(moth.is_tensor(t), "format_shape", "the argument", "a tensor", t)
  local sizes = {}
  for dim, size in ipairs(t:shape()) do
    sizes[dim] = type(size) == "cdata" and "?" or tostring(size)
  end
  return "[" .. table.concat(sizes, ",") .. "]"
end

--- An amount in the largest unit that it reaches, where each unit is 1,000 of the one before: "1.5 kB".
---@param amount number
---@param units string[]
---@return string
function modes.format_amount(amount, units)
  errors.check(type(amount) == "number", "format_amount", "the amount", "a number", amount)
  errors.check(is_list_of(units, is_cell) and units[1], "format_amount", "the units", "a list of strings", units)
  local i = 1
  while math.abs(amount) >= 1000 and units[i + 1] do
    amount, i = amount / 1000, i + 1
  end
  return (i == 1 and "%.0f %s" or "%.1f %s"):format(amount, units[i])
end

---@param bytes number
---@return string
function modes.format_bytes(bytes)
  errors.check(type(bytes) == "number", "format_bytes", "the amount", "a number", bytes)
  return modes.format_amount(bytes, { "B", "kB", "MB", "GB", "TB" })
end

--- The number of characters in UTF-8 text.
local function width_of(text) return #text:gsub("[\128-\191]", "") end

--- Lines up rows of cells. `align` has an "l" or an "r" for each column.
---@param align string
---@param rows (string|number)[][]
---@return string
function modes.format_table(align, rows)
  errors.check(type(align) == "string", "format_table", "the alignment", 'a string such as "lrr"', align)
  errors.check(is_list_of(rows, is_row), "format_table", "the rows", "lists of strings and numbers", rows)
  local widths, lines = {}, {}
  for _, row in ipairs(rows) do
    for column, cell in ipairs(row) do
      widths[column] = math.max(widths[column] or 0, width_of(printable(tostring(cell))))
    end
  end
  for i, row in ipairs(rows) do
    local cells = {}
    for column, cell in ipairs(row) do
      local text = printable(tostring(cell))
      local padding = (" "):rep(widths[column] - width_of(text))
      cells[column] = align:sub(column, column) == "r" and padding .. text or text .. padding
    end
    lines[i] = table.concat(cells, "  "):gsub(" +$", "")
  end
  return table.concat(lines, "\n")
end

return modes
