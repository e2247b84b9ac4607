--- Saves a graph as an ONNX model.
local Graph = require("moth.graph.graph")
local errors = require("moth.internal.errors")
local messages = require("moth.onnx.messages")
local model_of = require("moth.onnx.export.model")
local moth = require("moth")
local protobuf = require("moth.onnx.protobuf")
local streams = require("moth.io.streams")
local translate = require("moth.onnx.export.translation")

local export = { options = {} }

--- Gives the inputs and outputs their names. ONNX has one set for both, so an output with an input's gets a suffix.
---@param main moth.onnx.Scope
---@param graph moth.Graph
---@return moth.onnx.Scope main
local function named(main, graph)
  local taken = {}
  for _, name in ipairs(graph.output_names) do
    taken[name] = "output"
  end
  for i, name in ipairs(graph.input_names) do
    main.inputs[i].name, taken[name] = name, "input"
  end
  for i, given in ipairs(graph.output_names) do
    local name = given
    while taken[given] == "input" and taken[name] do
      name = name .. "_out"
    end
    main.outputs[i].name, taken[name] = name, taken[name] or "output"
  end
  return main
end

---@param path string
---@param graph any
function export.save(path, graph)
  if not Graph.is(graph) then
    local wanted = 'a graph, as moth.trace gives, or require("moth.onnx").trace for a loaded model'
    errors.raise("this format holds %s, got %s", wanted, errors.show(graph))
  end
  if graph.unrepeatable then errors.raise("the graph cannot be replayed, as the function %s", graph.unrepeatable) end
  if not graph.outputs[1] then errors.raise("the graph returns nothing, and an ONNX model needs an output") end
  moth.scope(function()
    local model = model_of(named(translate(graph), graph))
    streams.replacing(path, function(output) protobuf.write(output, messages.Model, model) end)
  end)
end

return export
