--- A graph as text, and in Graphviz's language.
local errors = require("moth.internal.errors")
local form = require("moth.graph.form")
local printable = require("moth.internal.printable")

jit.off(true, true)

local show = {}

local MOST_ITEMS, LONGEST_LINE = 16, 200

--- A string on one line, as Lua reads it.
local function quoted(text) return '"' .. printable((text:gsub('["\\]', "\\%0"))) .. '"' end

---@param item any
---@param name_of fun(value: moth.GraphValue): string
---@return string
local function show_item(item, name_of)
  if form.is_value(item) then return name_of(item) end
  if type(item) == "string" then return quoted(item) end
  if type(item) == "table" and rawget(item, "full_name") then return item.full_name end
  if type(item) ~= "table" or getmetatable(item) then
    return (errors.is_scalar(item) or item == nil) and tostring(item) or "<object>"
  end
  local parts = {}
  for i = 1, table.maxn(item) do
    if i > MOST_ITEMS and not form.is_value(item[i]) and type(item[i]) ~= "boolean" then
      parts[i] = "..."
      break
    end
    parts[i] = show_item(item[i], name_of)
  end
  return "{" .. table.concat(parts, ", ") .. "}"
end

--- Arguments that have their defaults are left out, and those after them are named.
---@param node moth.GraphNode
---@param name_of fun(value: moth.GraphValue): string
---@return string
local function show_call(node, name_of)
  local parts, loop = {}, node.op.is_scan and node.args[1]
  if loop then
    local count, inputs = show_item(node.args[2], name_of), show_item(form.values({ unpack(node.args, 3) }), name_of)
    local options = (loop.reverse and ", reverse = true" or "")
    return ("scan(%s, %s, carries = %d, xs = %d%s)"):format(count, inputs, loop.carries, loop.xs, options)
  end
  for i, arg in ipairs(node.op.args) do
    if node.args[i] ~= arg.default then
      local is_named = arg.keyword_only or #parts < i - 1
      parts[#parts + 1] = (is_named and arg.name .. " = " or "") .. show_item(node.args[i], name_of)
    end
  end
  return ("%s(%s)"):format((node.op.full_name:gsub("^@", "")), table.concat(parts, ", "))
end

--- Numbers the inputs, then the constants, and then the results.
---@param graph moth.Graph
---@return fun(value: moth.GraphValue): string name_of
---@return moth.GraphValue[] constants
local function naming(graph)
  local numbers, count, constants = {}, 0, {}
  local function name_of(value)
    if not numbers[value] then
      count = count + 1
      numbers[value] = count
    end
    return "%" .. numbers[value]
  end
  form.map(graph.inputs, name_of)
  local function note(item)
    for _, value in ipairs(form.values(item)) do
      if value.tensor and not numbers[value] then
        constants[#constants + 1] = value
        name_of(value)
      end
    end
  end
  for _, node in ipairs(graph.nodes) do
    note(node.args)
  end
  note(graph.outputs)
  return name_of, constants
end

---@param node moth.GraphNode
---@param name_of fun(value: moth.GraphValue): string
---@return string
local function show_node(node, name_of)
  local made = {}
  for _, value in ipairs(form.made(node)) do
    if value.node == node then made[#made + 1] = name_of(value) .. ": " .. form.type_of(value) end
  end
  return (made[1] and table.concat(made, ", ") .. " = " or "") .. show_call(node, name_of)
end

---@param graph moth.Graph
---@param name_of fun(value: moth.GraphValue): string
---@return string
local function show_return(graph, name_of)
  local parts = {}
  for i, output in ipairs(graph.outputs) do
    parts[i] = " " .. show_item(output, name_of)
  end
  return "return" .. table.concat(parts, ",")
end

---@param graph moth.Graph
---@return string
function show.text(graph)
  local name_of, constants = naming(graph)
  local inputs = {}
  for i, input in ipairs(graph.inputs) do
    inputs[i] = name_of(input) .. ": " .. form.type_of(input)
  end
  local lines = { ("graph(%s)"):format(table.concat(inputs, ", ")) }
  for _, value in ipairs(constants) do
    lines[#lines + 1] = ("%s: %s = constant"):format(name_of(value), form.type_of(value))
  end
  for _, node in ipairs(graph.nodes) do
    lines[#lines + 1] = show_node(node, name_of)
    if node.op.is_scan then lines[#lines + 1] = "  " .. show.text(node.args[1].body):gsub("\n", "\n    ") end
  end
  lines[#lines + 1] = show_return(graph, name_of)
  return table.concat(lines, "\n  ")
end

--- Graphviz reads escapes and entities in a quoted string.
local function dot_escaped(text) return (text:gsub('["\\]', "\\%0"):gsub("&", "&amp;")) end

--- It takes no string over 16 KB, so a long label is a sum of lines.
local function dot_label(text)
  local lines, first = {}, 1
  while first <= #text do
    local following = text:find("[^\128-\191]", first + LONGEST_LINE) or #text + 1
    lines[#lines + 1], first = dot_escaped(text:sub(first, following - 1)), following
  end
  return '"' .. table.concat(lines, '\\n" + "') .. '"'
end

--- It reads the backslashes of a tooltip twice.
local function dot_tooltip(text) return '"' .. dot_escaped((printable(text):gsub("\\", "\\\\"))) .. '"' end

--- An edge comes from the node that made a value, or from the last that wrote it.
---@param graph moth.Graph
---@return string
function show.dot(graph)
  local name_of, constants = naming(graph)
  local lines, origins, count = { "digraph {" }, {}, 0
  local function add(label, shape, source, read, made)
    count = count + 1
    local tooltip = source and ", tooltip=" .. dot_tooltip(source) or ""
    lines[#lines + 1] = ("  n%d [label=%s, shape=%s%s];"):format(count, dot_label(label), shape, tooltip)
    for _, value in ipairs(form.values(read)) do
      lines[#lines + 1] = ("  n%d -> n%d;"):format(origins[value], count)
    end
    for _, value in ipairs(made) do
      origins[value] = count
    end
  end
  for _, value in ipairs(graph.inputs) do
    add(name_of(value) .. ": " .. form.type_of(value), "ellipse", nil, nil, { value })
  end
  for _, value in ipairs(constants) do
    add(name_of(value) .. ": " .. form.type_of(value), "note", nil, nil, { value })
  end
  for _, node in ipairs(graph.nodes) do
    add(show_node(node, name_of), "box", node.source, node.args, form.values({ node.results, form.written(node) }))
  end
  add(show_return(graph, name_of), "ellipse", nil, graph.outputs, {})
  return table.concat(lines, "\n") .. "\n}\n"
end

return show
