--- A tensor as text: aligned columns, with the middle of a large tensor left out.
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local autograd = require("moth.internal.keys").autograd
local without = require("moth.internal.blocks").without
local tensor = require("moth.internal.tensor")

jit.off(true, true)

local SUMMARY_FROM, EDGE, LINE_WIDTH, GAP = 1000, 3, 80, "..."

--- The elements as nested lists. In a summary, GAP stands for the middle of each long dimension.
---@param t moth.Tensor
---@param summary boolean
local function visible(t, summary)
  if not summary or t:ndim() == 0 then return t:totable() end
  local size, items = t:size(1), {}
  for i = 1, math.min(size, 2 * EDGE + 1) do
    local shortened = size > 2 * EDGE
    items[i] = shortened and i == EDGE + 1 and GAP or visible(t[shortened and i > EDGE and i - 2 * EDGE - 2 or i], true)
  end
  return items
end

---@param visit fun(element: number|boolean)
local function each_element(items, visit)
  if type(items) ~= "table" then return not rawequal(items, GAP) and visit(items) end
  for _, item in ipairs(items) do
    each_element(item, visit)
  end
end

--- Chooses one notation for all the elements, as PyTorch does.
---@param is_float boolean
---@return fun(element: number|boolean): string
local function notation(items, is_float)
  local least, most, whole = math.huge, 0, true
  each_element(is_float and items or {}, function(x)
    local size = math.abs(x --[[@as number]])
    if size > 0 and size < math.huge then
      least, most, whole = math.min(least, size), math.max(most, size), whole and size % 1 == 0
    end
  end)
  local pattern = whole and "%.0f." or "%.4f"
  if most > 1e8 or most / least > 1000 or least < 1e-4 then pattern = "%.4e" end
  return function(x)
    if type(x) == "boolean" or is_float and x * 0 ~= 0 then return tostring(x) end
    return is_float and pattern:format(x) or errors.digits(x)
  end
end

---@param ndim integer
---@param indent integer
---@param show fun(element: any): string
---@return string
local function layout(items, ndim, indent, show)
  if rawequal(items, GAP) then return GAP end
  if type(items) ~= "table" then return show(items) end
  local text, column, margin = {}, indent + 1, (" "):rep(indent + 1)
  for i, item in ipairs(items) do
    local piece = layout(item, ndim - 1, indent + 1, show)
    if i > 1 and (ndim > 1 or column + #piece + 3 > LINE_WIDTH) then
      piece, column = "," .. ("\n"):rep(math.max(ndim - 1, 1)) .. margin .. piece, indent + 1 + #piece
    else
      piece = (i > 1 and ", " or "") .. piece
      column = column + #piece
    end
    text[i] = piece
  end
  return "{" .. table.concat(text) .. "}"
end

---@param t moth.Tensor
---@param indent integer
---@return string
local function elements(t, indent)
  local items, is_float = visible(t, t:numel() > SUMMARY_FROM), t:is_floating_point()
  each_element(items, function(x)
    local suits = type(x) == "number" or not is_float and errors.is_scalar(x)
    errors.check(suits, "print", "each element from totable", "a number", x)
  end)
  local show, width = notation(items, is_float), 0
  each_element(items, function(x) width = math.max(width, #show(x)) end)
  return layout(items, t:ndim(), indent, function(x) return (" "):rep(width - #show(x)) .. show(x) end)
end

---@return string
local function brief(value)
  if not errors.is_table(value) or getmetatable(value) then return errors.show(value) end
  local parts = {}
  for i = 1, math.min(#value, 8) do
    parts[i] = errors.show(value[i])
  end
  return "{" .. table.concat(parts, ", ") .. (next(value) and #parts ~= math.max(#value, 1) and " ...}" or "}")
end

--- A sparse tensor's indices, values and shape, each on its own line.
---@param t moth.Tensor
---@param indent integer
---@return string
local function stored(t, indent)
  local text = ""
  for _, part in ipairs({ "indices", "values" }) do
    local listed = t[part](t)
    local shown = listed:numel() > 0 and elements(listed, indent + #part + 1) or "{}"
    text = text .. part .. "=" .. shown .. ",\n" .. (" "):rep(indent)
  end
  return text .. "shape=" .. brief(t:shape())
end

---@param t moth.Tensor
---@param indent integer
---@return string
local function format(t, indent)
  if tensor.is_freed(t) then return "tensor(freed)" end
  if tensor.is(t, "revoked", "print") then return "tensor(revoked)" end
  local handlers, inner = rawget(t, "_handlers"), rawget(t, "inner")
  local own = handlers and handlers.methods.__tostring
  if own then return (own(t):gsub("\n", "\n" .. (" "):rep(indent))) end
  local name, parts = handlers and handlers.name or t:layout() == "strided" and "tensor" or t:layout(), {}
  local shown = not handlers and name == "tensor" and t:device() ~= "meta" and t:numel() > 0
  local describe = shown and elements or not handlers and name == "sparse_coo" and stored
  if handlers and tensor.is_tensor(inner) then
    parts[1] = format(inner, indent + #name + 1)
  else
    parts[1] = describe and without(autograd, describe, t, indent + #name + 1) or "shape=" .. brief(t:shape())
    local evident = t:dtype() == "float32" or (shown and (t:dtype() == "int64" or t:dtype() == "bool"))
    if not evident then parts[#parts + 1] = "dtype=" .. brief(t:dtype()) end
    if t:device() ~= "cpu" then parts[#parts + 1] = "device=" .. brief(t:device()) end
  end
  if rawget(t, "_node") then parts[#parts + 1] = "requires_grad=true" end
  local fields = {}
  for field, value in entries(handlers and t or {}) do
    if field ~= "inner" and not tensor.is_reserved(field) then fields[#fields + 1] = field .. "=" .. brief(value) end
  end
  table.sort(fields)
  table.move(fields, 1, #fields, #parts + 1, parts)
  return name .. "(" .. table.concat(parts, ", ") .. ")"
end

return format
