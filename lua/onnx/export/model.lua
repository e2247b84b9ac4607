--- Turns the nodes that some outputs need into ONNX's messages.
local elements = require("moth.io.elements")
local entries = require("moth.internal.entries")
local moth = require("moth")
local raise = require("moth.internal.errors").raise

jit.off(true, true)

--- The first opset with bitwise operators and with a scatter's `min` and `max`. ONNX Runtime has had it since 1.14.
local OPSET, IR_VERSION = 18, 8

local FLOAT, INT, STRING, TENSOR, GRAPH, INTS, STRINGS = 1, 2, 3, 4, 5, 7, 8 -- the types of attributes

local function type_of(dtype) return assert(elements.find_type("name", dtype)).onnx end

--- The nodes that the outputs need, in the order in which they were made.
---@param outputs moth.onnx.Value[]
---@return moth.onnx.ExportedNode[]
---@return table<moth.onnx.ExportedNode, integer> counts of their outputs, up to the last that is used
local function needed(outputs)
  local nodes, counts = {}, {}
  local function use(values)
    for _, value in ipairs(values) do
      if value and not counts[value.node] then nodes[#nodes + 1] = value.node end
      if value then counts[value.node] = math.max(counts[value.node] or value.node.outputs or 1, value.index) end
    end
  end
  use(outputs)
  for _, node in ipairs(nodes) do -- which grows
    use(node.inputs)
    use(node.attributes.body and node.attributes.body.outputs or {})
  end
  table.sort(nodes, function(a, b) return a.serial < b.serial end)
  return nodes, counts
end

---@param nodes moth.onnx.ExportedNode[]
local function check_refusals(nodes)
  local lines = {}
  for _, node in ipairs(nodes) do
    if node.refusal and not lines[node.refusal] then
      lines[#lines + 1], lines[node.refusal] = node.refusal, true
    end
  end
  if lines[1] then raise("ONNX cannot hold these ops of the graph:\n  %s", table.concat(lines, "\n  ")) end
end

local function tensor_of(t, name)
  local data_type = type_of(t:dtype())
  return { name = name, dims = t:shape(), data_type = data_type, raw_data = t }
end

---@param value moth.onnx.Value
---@param name string
---@return table
local function value_info(value, name)
  local dims = {}
  for i, size in ipairs(value.shape) do
    dims[i] = { [type(size) == "string" and "dim_param" or "dim_value"] = size or nil }
  end
  return { name = name, type = { tensor_type = { elem_type = type_of(value.dtype), shape = { dim = dims } } } }
end

---@param name string
---@param value any
---@return table
local function attribute(name, value)
  if name == "to" then return { name = name, type = INT, i = type_of(value) } end
  if name == "alpha" or name == "epsilon" then return { name = name, type = FLOAT, f = value } end
  if type(value) == "string" then return { name = name, type = STRING, s = value } end
  if type(value) ~= "table" then return { name = name, type = INT, i = value == true and 1 or value or 0 } end
  if type(value[1]) == "string" then return { name = name, type = STRINGS, strings = value } end
  return { name = name, type = INTS, ints = value }
end

local function show(item)
  if type(item) ~= "table" then return type(item) == "number" and ("%a"):format(item) or tostring(item) end
  local parts = {}
  for key, each in entries(item) do
    parts[#parts + 1] = key .. "=" .. show(each)
  end
  table.sort(parts)
  return "{" .. table.concat(parts, ",") .. "}"
end

--- The model of a graph, whose inputs and outputs have names. Of equal nodes it has only the first.
---@param main moth.onnx.Scope
---@return table model
return function(main)
  local nodes, counts = needed(main.outputs)
  check_refusals(nodes)
  local graphs, names, taken, first_of = { [main] = { node = {}, initializer = {} } }, {}, {}, {}
  for _, values in ipairs({ main.inputs, main.outputs }) do
    for _, value in ipairs(values) do
      names[value.node], taken[value.name] = { value.name }, true
    end
  end
  local count = 0
  local function name_of(value)
    local node = first_of[value.node] or value.node
    names[node] = names[node] or {}
    while not names[node][value.index] do
      count = count + 1
      local name = ("%s_%d"):format(node.op_type or node.data and "weight" or "state", count)
      names[node][value.index] = not taken[name] and name or nil
    end
    return names[node][value.index]
  end
  local function finished(scope, name)
    local graph = graphs[scope]
    graph.name, graph.input, graph.output = name, {}, {}
    for field, values in entries({ input = scope.inputs, output = scope.outputs }) do
      for i, value in ipairs(values) do
        graph[field][i] = value_info(value, name_of(value))
      end
    end
    return graph
  end
  local function message_of(node, inputs)
    local message = { op_type = node.op_type, input = inputs, output = {}, attribute = {} }
    for i = 1, counts[node] do
      message.output[i] = name_of({ node = node, index = i })
    end
    message.name = node.name and ("%s (%s)"):format(node.name, message.output[1]) or message.output[1]
    for name, value in entries(node.attributes) do
      local body = name == "body" and { name = name, type = GRAPH, g = finished(value, message.name) }
      table.insert(message.attribute, body or attribute(name, value))
    end
    table.sort(message.attribute, function(a, b) return a.name < b.name end)
    if node.data == nil then return message end
    local data = type(node.data) == "table" and moth.tensor(node.data, { dtype = node.dtype })
      or moth.full({}, node.data, { dtype = node.dtype })
    message.attribute[1] = { name = "value", type = TENSOR, t = tensor_of(data) }
    return message
  end

  for _, node in ipairs(nodes) do
    local scope, inputs = node.scope or main, {}
    for i, input in ipairs(node.inputs) do
      inputs[i] = input and name_of(input) or ""
    end
    if node.op_type then
      local is_own = node.op_type:find("^Random") or node.op_type == "Loop" or node.op_type == "Identity"
      local key = is_own and node
        or ("%p"):format(scope)
          .. show({ node.op_type, counts[node], inputs, node.attributes, node.data, node.dtype })
      graphs[scope], first_of[key] = graphs[scope] or { node = {} }, first_of[key] or node
      first_of[node] = first_of[key]
      if first_of[node] == node then table.insert(graphs[scope].node, message_of(node, inputs)) end
    elseif node.data then
      table.insert(graphs[main].initializer, tensor_of(node.data, name_of({ node = node, index = 1 })))
    end
  end
  local opsets = { { domain = "", version = OPSET } }
  return { ir_version = IR_VERSION, producer_name = "Moth", opset_import = opsets, graph = finished(main, "main") }
end
