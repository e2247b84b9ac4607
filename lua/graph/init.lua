--- `moth.graph`: what a mode or a wrapper needs to build graphs.
local Graph = require("moth.graph.graph")
local build = require("moth.graph.build")
local errors = require("moth.internal.errors")
local native = require("moth.internal.native")
local form = require("moth.graph.form")
local moth = require("moth")
local tensor = require("moth.internal.tensor")

jit.off(true, true)

---@class moth.graph
local graph = { is_plain = form.is_plain }

--- The values in a node's `args` or `results`, those in lists too.
---@param list any[]
---@return moth.GraphValue[]
function graph.values(list)
  errors.check(errors.is_table(list), "graph.values", "the argument", "a table", list)
  return form.values(list)
end

--- A constant with the elements that `t` has now. They are copied only when they are about to change.
---@param t moth.Tensor
---@return moth.GraphValue
function graph.snapshot(t)
  tensor.reject(t, "graph.snapshot")
  local device = t:device()
  local is_built_in = device == "cpu" or device:find("^cuda")
  local is_followed = next(tensor.watchers) or (t:requires_grad() and moth.is_grad_enabled())
  local is_plain = form.is_plain(t) and not tensor.is(t, "revoked", "graph.snapshot")
  local value = form.constant(is_built_in and is_plain and not is_followed and native.snapshot(t) or t:clone())
  value.version = value.tensor:version()
  return value
end

local function check_call(call, caller)
  errors.check(errors.is_table(call) and getmetatable(call) and call.op, caller, "the first argument", "a call", call)
end

--- Whether a call is of a composite for which the backend has no kernel, so that a graph is better off with its parts.
---@param call moth.Call
---@return boolean
function graph.has_parts(call)
  check_call(call, "graph.has_parts")
  return build.has_parts(call)
end

--- Checks a call, and makes its node without running it. Gives nil if the call must run now.
---@param call moth.Call
---@param value_of fun(t: moth.Tensor): moth.GraphValue
---@return moth.GraphNode?
function graph.node(call, value_of)
  check_call(call, "graph.node")
  errors.check(errors.is_callable(value_of), "graph.node", "the second argument", "a function", value_of)
  return (build.deferred(call, value_of))
end

--- The graph, without inputs, of the nodes that some values are computed from. None of them may write.
---@param outputs moth.GraphValue[]
---@return moth.Graph
function graph.of(outputs)
  errors.check(errors.is_table(outputs), "graph.of", "the argument", "a list of values", outputs)
  local nodes, opened, listed, pending = {}, {}, {}, {}
  local function visit(value)
    if value.tensor then
      if value.version and value.tensor:version() ~= value.version then
        errors.raise("graph.of: native code wrote to a tensor without an op, and its earlier elements are lost")
      end
    elseif not value.node then
      errors.raise("graph.of: a value depends on the input of another graph")
    elseif not opened[value.node] then
      pending[#pending + 1] = value.node
    end
    return value
  end
  for _, output in ipairs(outputs) do
    errors.check(form.is_value(output), "graph.of", "each output", "a value", output)
  end
  outputs = form.map(outputs, visit)
  while pending[1] do
    local node = pending[#pending]
    if opened[node] then
      pending[#pending] = nil
      if not listed[node] then
        nodes[#nodes + 1], listed[node] = node, true
      end
    else
      opened[node] = true
      for _, value in ipairs(form.used(node)) do
        visit(value)
      end
    end
  end
  return Graph.new({ inputs = {}, nodes = nodes, outputs = outputs })
end

--- A mode that records the ops under it, and a function that gives their graph so far. Every tensor that it has not
--- seen made is a constant.
---@return moth.Mode
---@return fun(...: moth.Tensor): moth.Graph graph_of which takes the outputs
function graph.recorder()
  local recorder = require("moth.graph.recorder")()
  return recorder.mode,
    function(...)
      local nodes, outputs = table.move(recorder.nodes, 1, #recorder.nodes, 1, {}), {}
      for i = 1, select("#", ...) do
        tensor.reject((select(i, ...)), "graph")
        outputs[i] = recorder:value_of((select(i, ...)))
      end
      return Graph.new({ inputs = {}, nodes = nodes, outputs = outputs, no_grad = not recorder.grad_enabled })
    end
end

return graph
