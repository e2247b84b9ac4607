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
local intrinsics = require("moth.graph.intrinsics")
local json = require("moth.io.json")
local lower = require("moth.graph.lower")
local moth = require("moth")
local names = require("moth.graph.names")
local output_types = require("moth.graph.output_types")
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

---@param graph moth.Graph
---@return boolean
local function has_no_grad(graph)
  for _, node in ipairs(graph.nodes) do
    if node.no_grad or node.op.is_scan and has_no_grad(node.args[1].body) then return true end
  end
  return graph.no_grad or false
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
  for i, input in ipairs(description.inputs) do
    input.name = graph.input_names[i]
  end
  description.output_types = output_types(graph)
  local no_grad = has_no_grad(graph)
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

local OLD_ARITHMETIC = { add = true, sub = true, mul = true, div = true, pow = true, floor = true, neg = true }

--- Joins the three steps that version 1 has for arithmetic on numbers. The first two are then dead.
---@param node moth.GraphNode
---@return moth.GraphNode?
local function as_arithmetic(node)
  local operation = node.op.name == "item" and feeding(node)
  local widening = operation and OLD_ARITHMETIC[operation.op.full_name] and feeding(operation)
  if not (operation and widening and widening.op.name == "full" and widening.args[3] == "float64") then return nil end
  local other, alpha = operation.args[2], operation.args[3]
  if widening.args[1][1] or (alpha or 1) ~= 1 or (form.is_value(other) and not other.number) then return nil end
  return build.arithmetic(intrinsics[operation.op.name], { widening.args[2], other })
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
    if is_number and (truncates or intrinsics.whole.calculate(number, 0) == 1) then
      node.args[i] = ffi.new("int64_t", number)
    end
  end
end

--- Raises unless a step of a file is one that Moth writes, as far as Lua relies on that.
---@param ok any
---@param step table
local function check_step(ok, step)
  if not ok then errors.raise("the file is damaged: the arguments of a step do not suit %s", step.op) end
end

local function is_number(item) return type(item) == "number" or form.is_value(item) and item.number end

local function is_tensor(item) return form.is_value(item) and not item.number end

local function is_list(item)
  for i = 1, tree.is_plain(item) and #item or 0 do
    if not is_number(item[i]) then return false end
  end
  return tree.is_plain(item)
end

local function is_string(item) return type(item) == "string" end

--- A test for each argument of an intrinsic, by its name.
local SUITS = { a = is_number, b = is_number, number = is_number, expected = is_number, dim = is_number }
SUITS.x, SUITS.view, SUITS.base, SUITS.shape, SUITS.message, SUITS.dtype =
  is_tensor, is_tensor, is_tensor, is_list, is_string, is_string

local function example_of(item) return form.is_value(item) and item.example or tonumber(item) end

---@param step table
---@param args any[]
---@return moth.GraphNode
local function intrinsic_node(step, args)
  local op = intrinsics[step.op:sub(2)]
  for i, arg in ipairs(op.args) do
    check_step(SUITS[arg.name](args[i]), step)
  end
  if op.calculate then return build.arithmetic(op, args) end
  local node = { op = op, args = args, results = {} }
  local tested = op.name == "check" and feeding(node)
  if tested and tested.op == intrinsics.whole and form.is_value(tested.args[1]) then
    tested.args[1].example = tested.args[1].example or args[2] == 1 and 1 or 0.5 -- which decides a dtype
  elseif op.name == "blank" then
    local shape = form.map(args[1], function(value) return value.example or 1 end)
    node.results[1] = form.value({ shape = shape, dtype = args[2], device = "meta", node = node })
  elseif op.returns[1] then
    local example = op.name == "size" and args[1].shape and args[1].shape[args[2]] or nil
    node.results[1] = form.value({ number = true, example = example, is_whole = true, node = node })
  end
  return node
end

local restore_nodes

---@param step table
---@param args any[] the count, whether it goes backward, how many carries and xs it has, and the body's inputs
---@param version integer
---@return moth.GraphNode
local function scan_node(step, args, version)
  local body = Graph.new(restore_nodes(step.body, version, table.move(args, 5, 4 + #step.body.inputs, 1, {})))
  local tensors, numbers, results = {}, {}, {}
  check_step(is_number(args[1]) and type(args[2]) == "boolean", step)
  for i, input in ipairs(body.inputs) do
    local arg = args[4 + i]
    check_step(
      input.number and is_number(arg) and i > args[3] + args[4] or is_tensor(arg) and input.shape and not numbers[1],
      step
    )
    table.insert(input.number and numbers or tensors, arg)
  end
  local scan = require("moth.graph.scan.op")
  local loop = require("moth.graph.scan.loop").new(body, args[3], args[4], args[2])
  local node = { op = scan.op_of(loop), args = { loop, args[1], tensors, numbers }, results = { results } }
  for i, output in ipairs(body.outputs) do
    check_step(is_tensor(output), step)
    local count = example_of(args[1])
    local shape = i <= args[3] and output.shape or output.shape and count and { count, unpack(output.shape) }
    results[i] = form.value({ shape = shape, dtype = output.dtype, device = output.device, node = node })
  end
  return node
end

--- A file has no shapes but its inputs', so they are worked out again, as far as shape rules tell them.
---@param step table
---@param args any[]
---@param version integer
---@return moth.GraphNode
local function op_node(step, args, version)
  local node = { op = moth.op((step.op:gsub("^%?", ""))), args = args, results = {} }
  if version == 1 then migrate(node) end
  if node.op.returns[1] and node.op.returns[1].kind == "Scalar" then
    node.results = { form.value({ number = true, node = node }) }
    return version == 1 and as_arithmetic(node) or node
  end
  local known, described = pcall(build.infer, node.op, args)
  build.set_results(node, known and described or nil)
  if not step.op:find("^%?") then return node end
  local inferring = { op = intrinsics.infer, args = { node.op, args }, results = { {} } }
  for i, result in ipairs(node.results) do
    check_step(form.is_value(result), step)
    local like = { shape = result.shape, dtype = result.dtype, device = "meta", node = inferring }
    inferring.results[1][i] = form.value(like)
  end
  return inferring
end

---@param description table
---@param version integer
---@param given any[]? for a scan's body, the scan's arguments, which have the examples of its numbers
---@return table fields of a graph
function restore_nodes(description, version, given)
  local fields, values = { inputs = {}, nodes = {} }, {}
  for i, input in ipairs(description.inputs) do
    values[i] = form.value({ number = input.number, shape = input.shape, dtype = input.dtype, device = input.device })
    values[i].example = given and input.number and example_of(given[i]) or nil
    fields.inputs[i], values[i].dynamic = values[i], table.maxn(input.dynamic or {}) > 0 and input.dynamic or nil
  end
  for _, t in ipairs(description.constants) do
    values[#values + 1] = form.constant(t)
  end
  for _, step in ipairs(description.steps) do
    local args = resolve(step.args, values)
    local results = { args } -- of a list, which a node has in its place
    if step.op ~= "@list" then
      local node = (step.body and scan_node or step.op:find("^@") and intrinsic_node or op_node)(step, args, version)
      results = (node.op.is_scan or node.op == intrinsics.infer) and node.results[1] or node.results
      table.insert(fields.nodes, node)
    end
    table.move(results, 1, #results, #values + 1, values)
  end
  fields.outputs = resolve(description.outputs, values)
  return fields
end

---@param types moth.graph.Type[]
---@param kind "input"|"output"
---@return string[]
local function names_of(types, kind)
  local list = {}
  for i, each in ipairs(types) do
    list[i] = each.name
  end
  return names.checked("the file is damaged", list, #list, kind)
end

---@param description table which has been checked, but for its layout and its names
---@return moth.Graph
function saved.restore(description)
  local fields = restore_nodes(description, description.version)
  if description.layout and description.layout ~= "" then
    local layout = json.decode(description.layout)
    check(json.is_object(layout))
    fields.arguments = decode_items(assert(layout).arguments, #fields.inputs)
    fields.results = decode_items(assert(layout).results, #fields.outputs)
    fields.no_grad = assert(layout).no_grad == true
  end
  if description.version > 2 then
    fields.input_names = names_of(description.inputs, "input")
    fields.output_names = names_of(description.output_types, "output")
  end
  return Graph.new(fields):optimize()
end

return saved
