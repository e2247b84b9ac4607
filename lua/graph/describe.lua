--- A graph's inputs, outputs, constants and ops, in the form that `moth.onnx.describe` gives for a model.
local form = require("moth.graph.form")
local output_types = require("moth.graph.output_types")

---@param name string
---@param value { dtype: string?, shape: integer[]?, dynamic: table<integer, string>?, number: boolean? }
---@return table
local function typed(name, value)
  local shape = value.shape and {}
  for dim, size in ipairs(value.shape or {}) do
    shape[dim] = value.dynamic and value.dynamic[dim] or size
  end
  return { name = name, dtype = value.number and "number" or value.dtype, shape = shape }
end

---@param graph moth.Graph
---@return { inputs: table[], outputs: table[], tensors: table[], operators: table[] }
return function(graph)
  local found, seen = { inputs = {}, outputs = {}, tensors = {}, operators = {} }, {}
  for i, input in ipairs(graph.inputs) do
    found.inputs[i] = typed(graph.input_names[i], input)
  end
  for i, output in ipairs(output_types(graph)) do
    found.outputs[i] = typed(graph.output_names[i], output)
  end
  local function note_constants(values)
    for _, value in ipairs(values) do
      if value.tensor and not seen[value] then
        seen[value] = true
        table.insert(found.tensors, typed("constant " .. #found.tensors + 1, value))
      end
    end
  end
  local function note_nodes(nodes)
    for _, node in ipairs(nodes) do
      local name = node.op.is_scan and "scan" or node.op.full_name
      if not (seen[name] or name:find("^[@?]")) then -- those are arithmetic on sizes, and checks
        seen[name] = { name = name, count = 0, is_supported = true }
        table.insert(found.operators, seen[name])
      end
      if seen[name] then seen[name].count = seen[name].count + 1 end
      note_constants(form.used(node))
      if node.op.is_scan then note_nodes(node.args[1].body.nodes) end
    end
  end
  note_nodes(graph.nodes)
  note_constants(form.values(graph.outputs))
  return found
end
