--- `moth inspect`: lists what a file holds, without reading its weights.
local contents = require("moth.cli.contents")
local errors = require("moth.internal.errors")
local file_errors = require("moth.io.file_errors")
local files = require("moth.io")
local identify = require("moth.io.identify")
local key_name = require("moth.io.pickle").key_name
local moth = require("moth")
local printable = require("moth.internal.printable")
local readers = require("moth.io.readers")
local streams = require("moth.io.streams")

local WIDEST_NAME, LONGEST_VALUE = 60, 70

--- Prints a heading, and two columns under it.
---@param title string
---@param items moth.cli.Item[]
---@param show fun(value: any): string
local function print_section(title, items, show)
  local names, widths, widest = {}, {}, 0
  for i, item in ipairs(items) do
    names[i] = item.name == "" and '""' or printable(item.name or "(no name)")
    widths[i] = select(2, names[i]:gsub("[^\128-\191]", ""))
    widest = widths[i] <= WIDEST_NAME and math.max(widest, widths[i]) or widest
  end
  if items[1] then io.write(title, "\n") end
  for i, item in ipairs(items) do
    io.write("  ", names[i], (" "):rep(widest - widths[i]), "  ", printable(show(item.value)), "\n")
  end
end

--- Such as "float32[batch,3]".
---@param value { dtype: string?, shape: (integer|string)[]? }
---@return string
local function show_type(value)
  local sizes = {}
  for dim, size in ipairs(value.shape or {}) do
    sizes[dim] = size == "" and "?" or key_name(size)
  end
  return (value.dtype or "?") .. (value.shape and "[" .. table.concat(sizes, ",") .. "]" or "")
end

local Foreign = {}

--- A value that is no tensor, of which a long one is cut short.
---@param value any
---@param room integer?
---@return string
local function show_value(value, room)
  room = math.max(room or LONGEST_VALUE, 0)
  if getmetatable(value) == Foreign then return ("cannot be loaded: %s"):format(value.what) end
  if type(value) == "string" then return '"' .. value:sub(1, room) .. (#value > room and '..."' or '"') end
  if type(value) ~= "table" then return key_name(value) end
  local items, shown = (#value == 0 or value[0] ~= nil) and contents.items(value), {}
  for i = 1, #(items or value) do
    local key = items and items[i].name:sub(1, LONGEST_VALUE) .. " = " or ""
    shown[i] = room <= 0 and "..." or key .. show_value((items and items[i] or { value = value[i] }).value, room - 4)
    if room <= 0 then break end
    room = room - #shown[i] - 2
  end
  return shown[1] and ("{ %s }"):format(table.concat(shown, ", ")) or "{}"
end

---@param list { name: string? }[]
---@return moth.cli.Item[]
local function by_name(list)
  local items = {}
  for i, value in ipairs(list) do
    items[i] = { name = value.name, value = value }
  end
  return items
end

---@param items moth.cli.Item[] whose values have a `dtype` and a `shape`
local function print_tensors(items)
  local total = 0
  for _, item in ipairs(items) do
    local numel = 1
    for _, size in ipairs(item.value.shape or {}) do
      numel = numel * size
    end
    total = total + numel
  end
  if not items[1] then io.write("tensors: none\n") end
  print_section(("tensors: %d, elements: %.0f"):format(#items, total), items, show_type)
end

local function show_operator(operator) return operator.count .. (operator.is_supported and "" or ", not supported") end

local function print_model(model)
  print_section("inputs:", by_name(model.inputs), show_type)
  print_section("outputs:", by_name(model.outputs), show_type)
  print_tensors(contents.sort(by_name(model.tensors)))
  print_section("operators:", contents.sort(by_name(model.operators)), show_operator)
end

---@param input moth.files.Input
local function inspect(input)
  local format = identify(input)
  if format == "onnx" then
    local model = require("moth.onnx.reader").describe(input)
    local producer = (model.producer or "") ~= "" and ", from " .. model.producer or ""
    io.write(printable(("ONNX, opset %s%s"):format(model.opset or "none", producer)), "\n")
    return print_model(model)
  elseif format == "mothgraph" then
    return print_model(require("moth.graph.describe")(require("moth.io.mothgraph").read(input, { device = "meta" })))
  end
  local reader = readers.describing()
  function reader.stand_in(what) return setmetatable({ what = what }, Foreign) end
  local content, metadata = moth.scope(files.BY_CONTENT[format].read, input, reader)
  local tensors, others = contents.flatten(content, readers.is_description)
  print_tensors(tensors)
  print_section("other values:", others, show_value)
  print_section("metadata:", contents.items(metadata or {}), show_value)
end

---@param words string[] those after "inspect"
return function(words)
  if words[1] == "--help" or words[1] == "-h" then return io.write("usage: moth inspect FILE\n") end
  if #words ~= 1 then errors.raise("inspect: it takes one file") end
  file_errors.about("inspect: " .. words[1], streams.reading, words[1], inspect)
end
