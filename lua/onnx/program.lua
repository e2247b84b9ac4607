--- Turns the messages of a model into a **program**: graphs of steps that have been checked, in the order in which they
--- run. Each value has a **slot**, a number that is unique in the whole model. The model's own functions are inlined.
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local file_errors = require("moth.io.file_errors")
local known = require("moth.onnx.known")
local moth = require("moth")
local operators = require("moth.onnx.operators")
local schedule = require("moth.onnx.schedule")
local signature = require("moth.onnx.signature")
local tensors = require("moth.onnx.tensors")

local raise, quote = errors.raise, file_errors.quote

jit.off(true, true)

---@class moth.onnx.Step
---@field name string of its operator
---@field label string which node it is, for an error
---@field operator moth.onnx.Operator
---@field attributes table with `opset`, `output_count`, and `stored`: the type in the file of each constant input
---@field inputs any[] slots, with false for one that is left out
---@field outputs any[]
---@field graphs moth.onnx.Graph[] among its attributes
---@field uses integer[] its inputs, and the slots that its graphs take from outside
---@field memo table? see run.lua
---@field last_uses integer[] the slots that no later step needs

---@class moth.onnx.Graph
---@field inputs integer[]
---@field outputs integer[]
---@field ports moth.onnx.Port[] what the file says of its outputs
---@field steps moth.onnx.Step[]
---@field outer_uses integer[] the slots that it takes from outside

---@class moth.onnx.Constant
---@field slot integer
---@field name string
---@field stored string its type in the file
---@field is_initializer boolean?
---@field count integer of its elements
---@field read fun(): moth.Tensor|moth.onnx.Known

--- Where nodes stand: the slots of the names in sight, and for the body of a function, the attributes of its call.
---@alias moth.onnx.Site { slots: table<string, integer|false>, opset: integer?, passed: table?, depth: integer }

local MOST_SLOTS, MOST_DEPTH, MOST_LISTED = 2 ^ 19, 32, 4096

--- By AttributeProto.AttributeType: its field, its kind in a signature, and what a writer may leave out.
local ATTRIBUTES = {
  { "f", "number", 0 },
  { "i", "number", 0 },
  { "s", "string" },
  { "t", "tensor" },
  { "g", "graph" },
  { "floats", "list" },
  { "ints", "list" },
  { "strings", "strings" },
}

---@class moth.onnx.Builder
---@field input moth.files.Input
---@field functions table<string, table>
---@field slot_count integer
---@field constants table<integer, moth.onnx.Constant>
---@field aliases table<integer, integer> the input of each Identity, by its output
---@field claimed table<string, integer>
local Builder = {}
Builder.__index = Builder

local program = {}

--- Such as "Conv" or "com.microsoft.Attention", for a node or a function.
---@return string
local function full_name(domain, name)
  if domain == "" or domain == "ai.onnx" then return name end
  return domain .. "." .. name
end

local function function_key(message, name) return full_name(message.domain, name) .. ":" .. message.overload end

--- The version of ONNX's own operators that a model or a function uses.
---@param message table
---@return integer?
function program.opset_of(message)
  for _, each in ipairs(message.opset_import) do
    if full_name(each.domain, "") == "" then return tonumber(each.version) end
  end
end

local function functions_of(model)
  local functions = {}
  for _, each in ipairs(model.functions) do
    functions[function_key(each, each.name)] = each
  end
  return functions
end

--- The operators that a model's nodes name, sorted. One function's nodes count once.
---@param model table
---@return { name: string, count: integer, is_supported: boolean }[]
function program.operators_of(model)
  local functions, list, by_name, pending = functions_of(model), {}, {}, { model.graph }
  for _, graph in ipairs(pending) do
    for _, node in ipairs(graph.node) do
      local name, key = full_name(node.domain, node.op_type), function_key(node, node.op_type)
      if functions[key] ~= nil and not operators[name] then
        pending[#pending + 1], functions[key] = functions[key] or nil, false
      elseif by_name[name] then
        by_name[name].count = by_name[name].count + 1
      else
        by_name[name] = { name = name, count = 1, is_supported = operators[name] ~= nil or name == "Constant" }
        list[#list + 1] = by_name[name]
      end
      for _, attribute in ipairs(node.attribute) do
        pending[#pending + 1] = attribute.g
      end
    end
  end
  table.sort(list, function(a, b) return a.name < b.name end)
  return list
end

--- Gives a name of this scope a new slot; false for the empty name, which stands for no value.
function Builder:define(scope, name)
  self.slot_count = self.slot_count + 1
  if self.slot_count > MOST_SLOTS then raise("it has over %d nodes and values, which is the limit", MOST_SLOTS) end
  if name == "" then return false end
  if rawget(scope.slots, name) then raise("two values have the name %s", quote(name)) end
  scope.slots[name] = self.slot_count
  return self.slot_count
end

local function slot_of(scope, name)
  if name ~= "" and scope.slots[name] == nil then raise("nothing gives the value %s", quote(name)) end
  return name ~= "" and scope.slots[name]
end

--- `message` is a TensorProto.
function Builder:add_constant(slot, name, message, is_initializer)
  local read, count = file_errors.about_tensor(name, tensors.locate, self.input, message, self.claimed)
  local stored = tensors.type_name(message.data_type)
  self.constants[slot or raise("a tensor has no name")] =
    { slot = slot, name = name, stored = stored, count = count, read = read, is_initializer = is_initializer }
end

--- A node's attributes by name. In a function, one may refer to an attribute of the call.
---@return table<string, table>
local function attributes_of(node, scope)
  local found = {}
  for _, each in ipairs(node.attribute) do
    found[each.name] = each.ref_attr_name == "" and each or (scope.passed or {})[each.ref_attr_name]
  end
  return found
end

function Builder:constant_node(node, scope)
  local slot = slot_of(scope, node.output[1] or "") or raise("it has no output") --[[@as integer]]
  local name = node.attribute[1] and node.attribute[1].name or ""
  local attribute = attributes_of(node, scope)[name] or raise("it has no value")
  if name == "value" and attribute.t then return self:add_constant(slot, node.output[1], attribute.t, false) end
  local kind, plural = name:match("^value_(%l-)(s?)$")
  local dtype = ({ int = "int64", float = "float32" })[kind]
    or raise("Moth has no constant of the kind %s", quote(name))
  local items = plural == "s" and attribute[kind .. "s"] or { attribute[kind:sub(1, 1)] or 0 }
  local function read() return known.new(items, dtype, plural == "" and {} or nil) end
  self.constants[slot] = { slot = slot, name = node.output[1], stored = dtype, count = #items, read = read }
end

--- The Lua value of an AttributeProto.
---@param step moth.onnx.Step
function Builder:attribute(step, name, message, scope)
  local field, kind, default = unpack(ATTRIBUTES[message.type] or { "", "other" })
  local value = message[field] or default ---@type any
  local declared = step.operator.attributes[name]
  if not declared and not step.operator.takes_any then raise("Moth does not know its attribute %s", quote(name)) end
  if declared and declared.kind == "other" then return nil end
  if value == nil or declared and declared.kind ~= kind then raise("its attribute %s has another type", quote(name)) end
  if kind == "list" and #value > MOST_LISTED and declared then raise("its attribute %s is too long", quote(name)) end
  if kind == "tensor" then
    local read, count = tensors.locate(self.input, value, self.claimed)
    if declared and count ~= 1 then raise("its attribute %s must have one element, got %d", quote(name), count) end
    return declared and moth.scope(function() return known.of(read()) end) or read():keep()
  end
  if kind == "list" or kind == "number" then return known.doubles(value) end
  if kind ~= "graph" then return value end
  if not declared then raise("its attribute %s is a graph, which a registered operator cannot take", quote(name)) end
  table.insert(step.graphs, (self:graph(value, scope)))
  return step.graphs[#step.graphs]
end

--- Adds the steps of a call of one of the model's functions.
function Builder:inline(steps, node, scope, body)
  local inner = { slots = {}, opset = program.opset_of(body) or scope.opset, depth = scope.depth + 1 }
  inner.passed =
    setmetatable(attributes_of(node, scope), { __index = attributes_of({ attribute = body.attribute_proto }, {}) })
  for i, name in ipairs(body.input) do
    inner.slots[name] = slot_of(scope, node.input[i] or "")
  end
  self:nodes(steps, body.node, inner)
  for i, name in ipairs(node.output) do
    if name ~= "" then self.aliases[scope.slots[name]] = slot_of(inner, body.output[i] or "") or nil end
  end
end

function Builder:node(steps, node, scope, label)
  local name = full_name(node.domain, node.op_type)
  if name == "Constant" then return self:constant_node(node, scope) end
  if not operators[name] then
    return self:inline(steps, node, scope, self.functions[function_key(node, node.op_type)])
  end
  if #node.input > MOST_LISTED or #node.output > MOST_LISTED then
    raise("it has over %d inputs or outputs", MOST_LISTED)
  end
  local operator, attributes = signature.parse(operators[name]), {}
  local step = { name = name, label = label, operator = operator, attributes = attributes }
  step.inputs, step.outputs, step.graphs = {}, {}, {}
  for i, output in ipairs(node.output) do
    step.outputs[i] = slot_of(scope, output)
  end
  for key, message in entries(attributes_of(node, scope)) do
    attributes[key] = self:attribute(step, key, message, scope)
  end
  for i = 1, math.max(#node.input, #operator.inputs) do
    local parameter, slot = signature.input(operator, i), slot_of(scope, node.input[i] or "")
    if not (slot or parameter.is_optional or attributes[parameter.name]) then
      raise("it lacks the input %s", parameter.name)
    end
    if slot or node.input[i] or not parameter.is_repeated then step.inputs[i] = slot end
  end
  for key, declared in entries(operator.attributes) do
    if attributes[key] == nil and not declared.is_optional then raise("it lacks the attribute %s", key) end
    attributes[key] = attributes[key] or declared.default
  end
  setmetatable(attributes, { __index = { opset = scope.opset, output_count = #node.output, stored = {} } })
  if operator.check then operator.check(attributes) end
  if name == "Identity" and step.outputs[1] then
    self.aliases[step.outputs[1]] = step.inputs[1]
  else
    steps[#steps + 1] = step
  end
end

--- All outputs are defined first, as the nodes of some files are not sorted.
function Builder:nodes(steps, nodes, scope)
  if scope.depth > MOST_DEPTH then
    raise("its graphs and functions nest over %d deep, which is the limit", MOST_DEPTH)
  end
  for _, node in ipairs(nodes) do
    self:define(scope, "")
    for _, name in ipairs(node.output) do
      self:define(scope, name)
    end
  end
  for _, node in ipairs(nodes) do
    local label = ("node %s (%s)"):format(quote(node.name ~= "" and node.name or node.output[1] or ""), node.op_type)
    file_errors.about(label, self.node, self, steps, node, scope, label)
  end
end

---@param outer moth.onnx.Site
---@return moth.onnx.Graph
function Builder:graph(message, outer)
  local scope = { slots = setmetatable({}, { __index = outer.slots }), depth = outer.depth + 1 }
  scope.opset, scope.passed = outer.opset, outer.passed
  local graph = { inputs = {}, outputs = {}, steps = {}, ports = program.ports_of(message.output) }
  if message.sparse_initializer[1] then raise("it has sparse initializers, which Moth does not read") end
  if #message.output > MOST_LISTED then raise("it has over %d outputs, which is the limit", MOST_LISTED) end
  for _, each in ipairs(message.initializer) do
    self:add_constant(self:define(scope, each.name), each.name, each, true)
  end
  for i, each in ipairs(program.inputs_of(message)) do
    graph.inputs[i] = self:define(scope, each.name) or raise("an input has no name")
  end
  self:nodes(graph.steps, message.node, scope)
  for i, each in ipairs(message.output) do
    graph.outputs[i] = slot_of(scope, each.name) or raise("an output has no name")
  end
  return graph
end

--- The ValueInfoProtos of a graph's inputs. Older files list their initializers there too.
---@param graph table
---@return table[]
function program.inputs_of(graph)
  local is_initializer, inputs = {}, {}
  for _, each in ipairs(graph.initializer) do
    is_initializer[each.name] = true
  end
  for _, each in ipairs(graph.input) do
    inputs[#inputs + 1] = not is_initializer[each.name] and each or nil
  end
  return inputs
end

---@param values table[] ValueInfoProtos
---@return moth.onnx.Port[]
function program.ports_of(values)
  local ports = {}
  for i, value in ipairs(values) do
    local port, kind = { name = value.name }, value.type or {}
    port.is_optional, kind = kind.optional_type and true, kind.optional_type and kind.optional_type.elem_type or kind
    port.is_sequence, kind = kind.sequence_type and true, kind.sequence_type and kind.sequence_type.elem_type or kind
    local tensor_type = kind.tensor_type or {}
    port.dtype = kind.map_type and "map" or kind.tensor_type and tensors.type_name(tensor_type.elem_type) or "unknown"
    ports[i], port.shape = port, tensor_type.shape and {}
    for dim, each in ipairs(port.shape and tensor_type.shape.dim or {}) do
      local size = tonumber(each.dim_value) or -1
      port.shape[dim] = size >= 0 and size or each.dim_param ~= "" and each.dim_param or "?"
    end
  end
  return ports
end

--- Checks a whole model, and reads none of its weights.
---@param input moth.files.Input
---@param model table
---@return moth.onnx.Graph
---@return table<integer, moth.onnx.Constant> by slot
function program.build(input, model)
  local lacking = {}
  for _, each in ipairs(program.operators_of(model)) do
    lacking[#lacking + 1] = not each.is_supported and quote(each.name) or nil
  end
  if lacking[1] then
    local text = 'it needs operators that Moth lacks: %s; a script can add them by require("moth.onnx").register'
    raise(text, table.concat(lacking, ", "))
  end
  local builder = { input = input, functions = functions_of(model), slot_count = 0 }
  builder.constants, builder.aliases, builder.claimed = {}, {}, {}
  local scope = { slots = {}, opset = program.opset_of(model), depth = 0 }
  local graph = setmetatable(builder, Builder):graph(model.graph, scope)
  schedule(graph, builder.aliases, builder.constants)
  return graph, builder.constants
end

return program
