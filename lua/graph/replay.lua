--- Runs a graph: in one native call, or op by op where modes, wrappers or autograd must see each.
local dispatch = require("moth.internal.dispatch")
local errors = require("moth.internal.errors")
local form = require("moth.graph.form")
local lower = require("moth.graph.lower")
local moth = require("moth")
local native_graph = require("moth.graph.native_graph")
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

---@param graph moth.Graph
---@return boolean
local function suits_a_program(graph)
  for _, output in ipairs(graph.outputs) do
    if type(output) == "string" and output:find("%z") then return false end
  end
  for _, node in ipairs(graph.nodes) do
    if form.is_arithmetic(node) and node.results[1].whole ~= nil then return false end -- it is checked on the way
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

---@param value moth.GraphValue
---@param number any
local function check_wholeness(value, number)
  number = form.number_in(number)
  if value.whole ~= nil and type(number) == "number" and form.is_whole(number) ~= value.whole then
    errors.raise(
      "graph: a number beside an integer tensor was traced as %s, got %.14g, which gives another dtype; trace again",
      value.whole and "an integer" or "a fraction",
      number
    )
  end
end

---@param graph moth.Graph
---@param node moth.GraphNode
---@param args any[]
---@return any
local function run_node(graph, node, args)
  if form.is_arithmetic(node) then
    local number = form.arithmetic[node.op.name](args[1], args[2])
    check_wholeness(node.results[1], number)
    return number
  end
  local call = setmetatable(args, node.op) --[[@as moth.Call]]
  if node.no_grad then return (moth.no_grad(dispatch.forward, call)) end
  for _, t in ipairs(graph.no_grad and moth.is_grad_enabled() and call:tensors() or {}) do
    if t:requires_grad() then
      errors.raise("graph: it was traced under no_grad, or saved with such a part, so it cannot give a gradient")
    end
  end
  return (dispatch.forward(call))
end

---@param graph moth.Graph
---@param inputs any[]
---@return any[]
local function op_by_op(graph, inputs)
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
    local result = run_node(graph, node, form.map_args(node, fetch))
    form.bind(node.results, #node.op.returns == 1 and { result } or result, bound)
    for _, value in ipairs(form.used(node)) do
      if last_user[value] == node then bound[value] = nil end
    end
  end
  return form.map(outputs, fetch)
end

---@param index integer
---@param value moth.GraphValue
---@param given any
local function check_input(index, value, given)
  local got = "number"
  if type(value.number and form.number_in(given) or given) ~= "number" then
    tensor.reject(given, "graph")
    got = form.type_of(form.value_like(given))
  end
  if got ~= form.type_of(value) then
    errors.raise("graph: input %d must be %s, as when it was traced, got %s", index, form.type_of(value), got)
  end
  check_wholeness(value, given)
end

--- Checks the flat inputs, and returns the flat outputs.
---@param graph moth.Graph
---@param inputs any[]
---@return any[]
function replay.run(graph, inputs)
  if graph.unrepeatable then errors.raise("graph: it cannot be replayed, as the function %s", graph.unrepeatable) end
  for i, value in ipairs(graph.inputs) do
    check_input(i, value, inputs[i])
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
  local outputs = program and replay.natively(program, inputs) or op_by_op(graph, inputs)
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
