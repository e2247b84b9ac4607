--- Makes one graph from another.
local build = require("moth.graph.build")
local errors = require("moth.internal.errors")
local form = require("moth.graph.form")
local moth = require("moth")
local optimize = require("moth.graph.optimize")

jit.off(true, true)

local rewrite = {}

--- A node like `node`, with results of its own, which are noted in `renamed`.
---@param node moth.GraphNode
---@param renamed table<moth.GraphValue, moth.GraphValue>
---@return moth.GraphNode
local function copy_of(node, renamed)
  local function rename(value) return renamed[value] or value end
  local copy = { op = node.op, args = form.map(node.args, rename), source = node.source, no_grad = node.no_grad }
  copy.results = form.map(node.results, function(value)
    if value.node ~= node then return rename(value) end
    local like = { shape = value.shape, dtype = value.dtype, device = value.device, number = value.number }
    like.example, like.is_whole, like.node = value.example, value.is_whole, copy
    renamed[value] = form.value(like)
    return renamed[value]
  end)
  return copy
end

---@param graph moth.Graph
---@param nodes moth.GraphNode[]
---@param renamed table<moth.GraphValue, moth.GraphValue>
---@return table fields
function rewrite.fields_like(graph, nodes, renamed)
  local function rename(value) return renamed[value] or value end
  return {
    inputs = graph.inputs,
    nodes = nodes,
    outputs = form.map(graph.outputs, rename),
    gradients = form.map(graph.gradients, rename),
    input_names = graph.input_names,
    output_names = graph.output_names,
    arguments = graph.arguments,
    results = graph.results,
    uses_grad = graph.uses_grad,
    unrepeatable = graph.unrepeatable,
    no_grad = graph.no_grad,
  }
end

---@param value moth.GraphValue
---@return string
local function example_type(value)
  return form.type_of({ shape = value.shape, dtype = value.dtype, device = value.device, number = value.number })
end

---@param graph moth.Graph
---@param rule function
---@return table fields of the new graph
function rewrite.apply(graph, rule)
  local nodes, renamed, defined = {}, {}, {}
  local current ---@type moth.GraphNode
  local function note_defined(value) defined[value] = true end
  local function check_defined(value)
    if not (defined[value] or value.tensor) then
      errors.raise("rewrite: at %s, the rule used a value that the new graph does not have yet", current.op.name)
    end
  end
  local function add(node)
    form.map(node.args, check_defined)
    form.map(node.results, note_defined)
    nodes[#nodes + 1] = node
  end
  local function emit(name, ...)
    local node = build.node(name, form.pack(...))
    node.source, node.no_grad = current.source, current.no_grad
    add(node)
    return unpack(node.results, 1, #node.op.returns)
  end

  form.map(graph.inputs, note_defined)
  for _, node in ipairs(graph.nodes) do
    current = copy_of(node, renamed)
    local returned = { rule(current, emit) }
    local given = form.values(moth.map(returned, form.constant))
    errors.check(given[1] or not returned[1], "rewrite", "what the rule returns", "values, or nothing", returned[1])
    if not given[1] then add(current) end
    for i, old in ipairs(given[1] and form.values(node.results) or given) do
      if not given[i] or (old.shape or old.number) and example_type(given[i]) ~= example_type(old) then
        errors.raise("rewrite: result %d of %s must be %s, got %s", i, node.op.name, form.type_of(old), given[i])
      end
      check_defined(given[i])
      if old.node ~= node and given[i] ~= (renamed[old] or old) then
        errors.raise("rewrite: %s writes its argument, so the rule must return that value", node.op.name)
      end
      renamed[old] = given[i]
    end
  end
  return rewrite.fields_like(graph, nodes, renamed)
end

---@param graph moth.Graph
---@return table fields of the new graph
function rewrite.optimized(graph)
  local needed = form.values(graph.outputs)
  for _, pair in ipairs(graph.gradients) do
    needed[#needed + 1] = pair.gradient
  end
  local kept, replacements = optimize(graph.nodes, needed)
  local nodes, renamed = {}, {}
  setmetatable(renamed, {
    __index = function(_, value)
      local replacement = replacements[value]
      return replacement and (renamed[replacement] or replacement)
    end,
  })
  for i, node in ipairs(kept) do
    nodes[i] = copy_of(node, renamed)
  end
  return rewrite.fields_like(graph, nodes, renamed)
end

return rewrite
