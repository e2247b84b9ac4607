--- Runs a graph: in one native call, or op by op where modes, wrappers or autograd must see each.
local dispatch = require("moth.internal.dispatch")
local errors = require("moth.internal.errors")
local form = require("moth.graph.form")
local native = require("moth.internal.native")
local lower = require("moth.graph.lower")
local moth = require("moth")
local native_graph = require("moth.graph.native_graph")
local numbers = require("moth.graph.numbers")
local sizes = require("moth.graph.sizes")
local tensor = require("moth.internal.tensor")

jit.off(true, true)

local replay = {}

--- A graph's outputs, and after them each leaf that it gives a gradient, and that gradient.
---@param graph moth.Graph
---@return any[]
local function all_outputs(graph)
  local outputs = form.map(graph.outputs, function(value) return value end)
  for _, pair in ipairs(graph.gradients) do
    table.insert(outputs, pair.leaf)
    table.insert(outputs, pair.gradient)
  end
  return outputs
end

local MOST_VALUES = 4000 -- that pass through Lua's stack at once
local MOST_SCANS = 4 -- inside each other; MAX_BODY_DEPTH in src/graph/graph.h

---@param graph moth.Graph
---@return boolean
local function suits_a_program(graph)
  for _, output in ipairs(graph.outputs) do
    if type(output) == "string" and output:find("%z") then return false end
  end
  for _, node in ipairs(graph.nodes) do
    if node.op.is_scan and node.args[1].depth > MOST_SCANS then return false end
    for _, value in ipairs(form.used(node)) do
      if value.tensor and (rawget(value.tensor, "_handlers") or tensor.is_freed(value.tensor)) then return false end
    end
  end
  return #graph.inputs <= MOST_VALUES and #graph.outputs + 2 * #graph.gradients <= MOST_VALUES
end

--- The graph's native program, made on first need; nil if it can have none.
---@param graph moth.Graph
---@return moth.graph.Program?
function replay.program_of(graph)
  if graph._program == nil then
    graph._program = suits_a_program(graph) and native_graph.program(lower(graph, all_outputs(graph))) or false
  end
  return graph._program or nil
end

local function outputs_if(ran, ...) return ran and { ... } or nil end

--- The flat outputs; nil if the program has declined, having done nothing.
---@param program any
---@param inputs any[]
---@return any[]?
function replay.natively(program, inputs) return (outputs_if(program:run(unpack(inputs)))) end

--- What the intrinsics do, but for arithmetic. Inside another trace, they pass on what is dynamic there.
---@type table<string, function>
local INTRINSICS = { check = numbers.check }

function INTRINSICS.size(x, dim) return (x:size(dim)) end

function INTRINSICS.check_shape(x, shape, message)
  local fits = x:ndim() == #shape
  for dim, size in ipairs(shape) do
    fits = fits and (size < 0 or x:size(dim) == size)
  end
  if not fits then errors.raise("graph: %s, got %s", message, table.concat(native.shape(x), "x")) end
end

function INTRINSICS.stride(x, dim) return x:strides()[dim] end

function INTRINSICS.offset(view, base)
  local function offset_of(t) return native.inspect(native.state, t._handle, native.constants.ASK_OFFSET) end
  if not (base:is_contiguous() and view:shares_storage(base)) then
    errors.raise("graph: it differentiates a write through a view, whose base must be contiguous")
  end
  local offset = offset_of(view) - offset_of(base)
  local window = tensor.sizes and tensor.sizes.window(view, base, offset)
  return window and window[3] or view:numel() > 0 and offset or 0
end

function INTRINSICS.blank(shape, dtype) return (sizes.Blank:new({ shape = shape, dtype = dtype })) end

function INTRINSICS.infer(op, args)
  local described, blanks = op:infer(unpack(args, 1, #op.args)), {}
  for i, each in ipairs(described[1] and described or { described }) do
    blanks[i] = INTRINSICS.blank(each.shape, each.dtype)
  end
  return blanks
end

---@param call moth.Call
---@return any
local function forward(call)
  if call.op.is_scan then return (require("moth.graph.scan.op").replay(unpack(call, 1, call.n))) end
  return (dispatch.forward(call))
end

--- Runs one node on its arguments, and returns what a boxed call does.
---@param graph moth.Graph
---@param node moth.GraphNode
---@param args any[]
---@return any
function replay.node(graph, node, args)
  local op = node.op
  if op.calculate then return (numbers.calculate(op.name, args[1], args[2])) end
  if op.is_intrinsic then return (INTRINSICS[op.name](unpack(args, 1, #op.args))) end
  local call = setmetatable(args, op) --[[@as moth.Call]]
  if node.no_grad then return (moth.no_grad(forward, call)) end
  for _, t in ipairs(graph.no_grad and moth.is_grad_enabled() and call:tensors() or {}) do
    if t:requires_grad() then
      errors.raise("graph: it was traced under no_grad, or saved with such a part, so it cannot give a gradient")
    end
  end
  return (forward(call))
end

--- Runs a graph on flat inputs, which it does not check, and returns the flat outputs.
---@param graph moth.Graph
---@param inputs any[]
---@param run_node function? in place of `replay.node`
---@return any[]
function replay.op_by_op(graph, inputs, run_node)
  local outputs, bound, last_user = all_outputs(graph), {}, {}
  form.bind(graph.inputs, inputs, bound)
  for _, node in ipairs(graph.nodes) do
    for _, value in ipairs(form.used(node)) do
      last_user[value] = node
    end
  end
  for _, value in ipairs(form.values(outputs)) do
    last_user[value] = nil
  end
  local function fetch(value) return bound[value] or value.tensor end
  for _, node in ipairs(graph.nodes) do
    local result = (run_node or replay.node)(graph, node, form.map_args(node, fetch))
    form.bind(node.results, #node.op.returns == 1 and { result } or result, bound)
    for _, value in ipairs(form.used(node)) do
      if last_user[value] == node then bound[value] = nil end
    end
  end
  return form.map(outputs, fetch)
end

--- Checks an input against its value, and its dynamic sizes against the first of each name.
---@param index integer
---@param value moth.GraphValue
---@param given any
---@param named table<string, { size: any, dim: integer, index: integer }>
local function check_input(index, value, given, named)
  local is_number = type(numbers.plain(given)) == "number"
  if not is_number then tensor.reject(given, "graph") end
  local shape = not is_number and given:shape() or {}
  local fits = value.number and is_number
    or not (value.number or is_number)
      and #shape == #value.shape
      and given:dtype() == value.dtype
      and given:device() == value.device
  for dim, size in ipairs(shape) do
    local name = fits and value.dynamic and value.dynamic[dim]
    fits = fits and (name and true or size == value.shape[dim])
    if name and name ~= "" then
      named[name] = named[name] or { size = size, dim = dim, index = index }
      local first = named[name]
      if first.size ~= size then
        local text = "graph: '%s' is %s in dimension %d of input %d, but %s in dimension %d of input %d"
        errors.raise(text, name, numbers.plain(first.size), first.dim, first.index, numbers.plain(size), dim, index)
      end
    end
  end
  if not fits then
    local got = is_number and "number" or form.type_of(form.value_like(given))
    errors.raise("graph: input %d must be %s, as when it was traced, got %s", index, form.type_of(value), got)
  end
end

--- Checks the flat inputs, and returns the flat outputs.
---@param graph moth.Graph
---@param inputs any[]
---@return any[]
function replay.run(graph, inputs)
  if graph.unrepeatable then errors.raise("graph: it cannot be replayed, as the function %s", graph.unrepeatable) end
  local named = {}
  for i, value in ipairs(graph.inputs) do
    check_input(i, value, inputs[i], named)
    if graph.uses_grad and value.shape and rawget(inputs[i], "_handlers") and inputs[i]:requires_grad() then
      errors.raise(
        "graph: a graph cannot stand for the function, as it calls backward, which has no derivative; use moth.grad"
      )
    end
  end
  for _, pair in ipairs(graph.gradients) do
    local leaf, gradient = pair.leaf.tensor, pair.gradient.tensor
    if leaf and gradient and not pair.replaces and leaf.grad ~= gradient then
      errors.raise("graph: a .grad that it uses has been replaced since it was traced; set it to nil, and trace again")
    end
  end
  local program = replay.program_of(graph)
  local outputs = program and replay.natively(program, inputs) or replay.op_by_op(graph, inputs)
  for i = #graph.gradients, 1, -1 do
    local pair, gradient = graph.gradients[i], table.remove(outputs)
    local leaf = table.remove(outputs)
    if pair.gradient.node and leaf.grad and not pair.replaces then
      moth.no_grad(moth.add_, leaf.grad, gradient)
    else
      leaf.grad = gradient
    end
  end
  return outputs
end

return replay
