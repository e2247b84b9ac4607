--- Reads an ONNX file: as a module, which runs ordinary ops, or as a description.
local elements = require("moth.io.elements")
local errors = require("moth.internal.errors")
local file_errors = require("moth.io.file_errors")
local known = require("moth.onnx.known")
local load_model = require("moth.onnx.model").load
local messages = require("moth.onnx.messages")
local program = require("moth.onnx.program")
local protobuf = require("moth.onnx.protobuf")
local tensors = require("moth.onnx.tensors")

local raise, quote = errors.raise, file_errors.quote

jit.off(true, true)

local NEWEST_OPSET = 29

local reader = {}

---@class moth.onnx.Description
---@field opset integer?
---@field producer string
---@field inputs moth.onnx.Port[]
---@field outputs moth.onnx.Port[]
---@field tensors moth.onnx.Port[]
---@field operators { name: string, count: integer, is_supported: boolean }[]

---@param input moth.files.Input
---@return table model a ModelProto
local function parse(input)
  local model = protobuf.read(input, messages.Model)
  if not (model.graph and model.opset_import[1]) then
    raise("it is cut off, or is no ONNX model: it has no %s", model.graph and "opset" or "graph")
  end
  return model
end

---@param model table
---@return moth.onnx.Description
local function describe(model)
  local weights = {}
  for i, each in ipairs(model.graph.initializer) do
    weights[i] = { name = each.name, dtype = tensors.type_name(each.data_type), shape = known.doubles(each.dims) }
  end
  return {
    opset = program.opset_of(model),
    producer = (model.producer_name .. " " .. model.producer_version):match("^(.-) ?$"),
    inputs = program.ports_of(program.inputs_of(model.graph)),
    outputs = program.ports_of(model.graph.output),
    tensors = weights,
    operators = program.operators_of(model),
  }
end

--- What a file holds, without reading its weights, for `moth inspect`.
---@param input moth.files.Input
---@return moth.onnx.Description
function reader.describe(input) return (describe(parse(input))) end

--- The reader behind `moth.load` and `moth.decode`.
---@param input moth.files.Input
---@param options moth.files.ReadOptions
---@return moth.onnx.Model
---@return table<string, string>? metadata
function reader.read(input, options)
  if options.filter then raise("it holds a model, which needs all its tensors, so it takes no filter") end
  local model = parse(input)
  local description, metadata = describe(model), {}
  if (description.opset or 0) > NEWEST_OPSET then
    raise("its opset is %d, and Moth knows those up to %d; export it for one of them", description.opset, NEWEST_OPSET)
  end
  local graph, constants = program.build(input, model)
  for _, port in ipairs(description.inputs) do
    local stored = elements.find_type("name", port.dtype)
    if not stored or stored.dtype then raise("the input %s: Moth has no dtype %s", quote(port.name), port.dtype) end
  end
  local module = load_model(description, graph, constants, model.graph, options.device or "cpu")
  for _, entry in ipairs(model.metadata_props) do
    metadata[entry.key] = entry.value
  end
  if options.metadata then return module, metadata end
  return module
end

return reader
