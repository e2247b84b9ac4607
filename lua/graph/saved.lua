--- Between a graph and the description that a file holds.
--
-- The description's `layout` is JSON: { "arguments": [item...], "results": [item...] }. An item is the position of a
-- flat input or output, from 1; or ["nil"]; or ["fixed", a string or a boolean]; or ["table", key, item, key, item...].
-- "no_grad" is true if any op ran under no_grad. There is no layout if that is false, each argument is an input and
-- each result an output.
local Graph = require("moth.graph.graph")
local build = require("moth.graph.build")
local errors = require("moth.internal.errors")
local ffi = require("ffi")
local form = require("moth.graph.form")
local json = require("moth.io.json")
local lower = require("moth.graph.lower")
local moth = require("moth")
local tree = require("moth.internal.tree")

jit.off(true, true)

local saved = {}

---@param value any a key, or a fixed argument
---@return string
local function encode_literal(value)
  if type(value) == "string" then return json.quote(value) end
  if type(value) == "boolean" then return tostring(value) end
  if type(value) == "number" and math.abs(value) < math.huge then return ("%.17g"):format(value) end
  return errors.raise("the graph's arguments have %s, which no file can hold; capture it", errors.show(value))
end

--- Well within what Jansson reads back.
local DEEPEST = 1000

---@param item moth.Structure
---@param depth integer
---@return string
local function encode_item(item, depth)
  if type(item) == "number" then return tostring(item) end
  if not item.keys then return item.fixed == nil and '["nil"]' or '["fixed",' .. encode_literal(item.fixed) .. "]" end
  if depth > DEEPEST then errors.raise("a file cannot hold tables that nest more than %d deep", DEEPEST) end
  local parts = { '"table"' }
  for i, key in ipairs(item.keys) do
    parts[i + 1] = encode_literal(key) .. "," .. encode_item(item.items[key], depth + 1)
  end
  return "[" .. table.concat(parts, ",") .. "]"
end

---@param values moth.Values
---@return string
local function encode_items(values)
  local parts = {}
  for i = 1, values.n do
    parts[i] = encode_item(values.items[i] or {}, 1)
  end
  return "[" .. table.concat(parts, ",") .. "]"
end

---@param graph any
---@return table description
function saved.describe(graph)
  if not Graph.is(graph) then
    errors.raise("this format holds a graph, as moth.trace gives, got %s", errors.show(graph))
  end
  if graph.unrepeatable then errors.raise("the graph cannot be replayed, as the function %s", graph.unrepeatable) end
  for _, output in ipairs(graph.outputs) do
    if type(output) == "string" and output:find("%z") then
      errors.raise("the graph returns %s, but a file cannot hold a result with a zero byte", errors.show(output))
    end
  end
  local description = lower(graph, graph.outputs)
  local no_grad = graph.no_grad or false
  for _, node in ipairs(graph.nodes) do
    no_grad = no_grad or node.no_grad or false
  end
  if no_grad or not (Graph.is_flat(graph.arguments) and Graph.is_flat(graph.results)) then
    local arguments, results = encode_items(graph.arguments), encode_items(graph.results)
    description.layout = ('{"arguments":%s,"results":%s,"no_grad":%s}'):format(arguments, results, no_grad)
  end
  return description
end

local function check(ok)
  if not ok then errors.raise("the file is damaged: its layout does not fit its inputs and outputs") end
end

--- The positions must run from 1 to `count`, as those of `Graph.flatten` do.
---@param list any
---@param count integer
---@return moth.Values
local function decode_items(list, count)
  local position = 0
  local function decode(item, depth)
    if type(item) == "number" then
      position = position + 1
      check(item == position)
      return position
    end
    check(json.is_array(item) and depth <= DEEPEST + 1)
    if item[1] == "nil" then return {} end
    if item[1] == "fixed" and (type(item[2]) == "string" or type(item[2]) == "boolean") then
      return { fixed = item[2] }
    end
    check(item[1] == "table" and #item % 2 == 1)
    local keys, items = {}, {}
    for i = 1, (#item - 1) / 2 do
      keys[i] = item[2 * i]
      check(type(keys[i]) ~= "table" and not items[keys[i]])
      items[keys[i]] = decode(item[2 * i + 1], depth + 1)
    end
    return { keys = keys, items = items }
  end
  check(json.is_array(list))
  local keys, items = {}, {}
  for i, item in ipairs(list) do
    keys[i], items[i] = i, decode(item, 1)
  end
  check(position == count)
  return { keys = keys, items = items, n = #keys }
end

---@param item any
---@param values moth.GraphValue[]
---@return any
local function resolve(item, values)
  if not tree.is_plain(item) then return item end
  if item.value then return values[item.value] end
  local resolved = {}
  for i = 1, table.maxn(item) do
    resolved[i] = resolve(item[i], values)
  end
  return resolved
end

--- The node that computes a node's first argument.
---@param node moth.GraphNode
---@return moth.GraphNode?
local function feeding(node) return form.is_value(node.args[1]) and node.args[1].node or nil end

--- Joins the three steps that lower.lua makes of arithmetic on numbers. The first two are then dead.
---@param node moth.GraphNode
---@return moth.GraphNode
local function as_arithmetic(node)
  local operation = node.op.name == "item" and feeding(node)
  local widening = operation and form.arithmetic[operation.op.full_name] and feeding(operation)
  if not (operation and widening and widening.op.name == "full" and widening.args[3] == "float64") then return node end
  local other, alpha = operation.args[2], operation.args[3]
  if widening.args[1][1] or (alpha or 1) ~= 1 or (form.is_value(other) and not other.number) then return node end
  return { op = operation.op, args = { widening.args[2], other, alpha }, results = {} }
end

--- In a file of version 1, these ops wrap on a whole number, and those that are true here also drop a fraction.
local INTEGER_OPS = {
  add = false,
  sub = false,
  mul = false,
  pow = false,
  floor_divide = false,
  fill = true,
  masked_fill = true,
  index_put = true,
  scatter = true,
  scatter_add = true,
}

--- Migrates a node from version 1: beside integer tensors, its numbers become the int64 that means the same now.
---@param node moth.GraphNode
local function migrate(node)
  local truncates, has_integers = INTEGER_OPS[(node.op.name:gsub("_$", ""))], false
  for i = 1, truncates == nil and 0 or truncates and 1 or 2 do
    local dtype = form.is_value(node.args[i]) and node.args[i].dtype or ""
    if dtype:find("float") then return end
    has_integers = has_integers or dtype ~= ""
  end
  for i, arg in ipairs(has_integers and node.op.args or {}) do
    local number = node.args[i]
    local is_number = (arg.kind == "Scalar" or arg.kind == "Tensor|Scalar") and type(number) == "number"
    if is_number and (truncates or form.is_whole(number)) then node.args[i] = ffi.new("int64_t", number) end
  end
end

--- A file has no shapes but its inputs', so they are worked out again, as far as shape rules tell them.
---@param step table
---@param values moth.GraphValue[]
---@param version integer
---@return moth.GraphNode
local function node_for(step, values, version)
  local node = { op = moth.op(step.op), args = resolve(step.args, values), results = {} }
  if version == 1 then migrate(node) end
  if node.op.returns[1] and node.op.returns[1].kind == "Scalar" then
    node = as_arithmetic(node)
    node.results = { form.value({ number = true, node = node }) }
    return node
  end
  local known, described = pcall(build.infer, node)
  return build.set_results(node, known and described or nil)
end

---@param description table which has been checked, but for its layout
---@return moth.Graph
function saved.restore(description)
  local fields, values = { inputs = {}, nodes = {} }, {}
  for i, input in ipairs(description.inputs) do
    values[i] = form.value({ number = input.number, shape = input.shape, dtype = input.dtype, device = input.device })
    fields.inputs[i] = values[i]
  end
  for _, t in ipairs(description.constants) do
    values[#values + 1] = form.constant(t)
  end
  for i, step in ipairs(description.steps) do
    fields.nodes[i] = node_for(step, values, description.version)
    for _, result in ipairs(fields.nodes[i].results) do
      values[#values + 1] = result
    end
  end
  fields.outputs = resolve(description.outputs, values)
  if description.layout and description.layout ~= "" then
    local layout = json.decode(description.layout)
    check(json.is_object(layout))
    fields.arguments = decode_items(assert(layout).arguments, #fields.inputs)
    fields.results = decode_items(assert(layout).results, #fields.outputs)
    fields.no_grad = assert(layout).no_grad == true
  end
  return Graph.new(fields):optimize()
end

return saved
