--- Turns a graph into the description that native.lua runs and saves.
local native = require("moth.internal.native")
local form = require("moth.graph.form")
local optimize = require("moth.graph.optimize")
local tensor = require("moth.internal.tensor")

jit.off(true, true)

--- Unlike `detach`, it is no op, which a mode would see.
---@param t moth.Tensor
---@return moth.Tensor
local function detached(t)
  local alias = tensor.alias(t)
  native.mark_grad(native.state, alias._handle, false, false)
  return alias
end

--- A native run declines a constant that requires grad, so one that is used only under `no_grad` goes without that.
---@param nodes moth.GraphNode[]
---@param outputs any[]
---@param resolve fun(value: moth.GraphValue): moth.GraphValue
---@return moth.GraphValue[] values
---@return moth.Tensor[] tensors
---@return moth.Tensor[] originals
local function constants_of(nodes, outputs, resolve)
  local values, exposed = {}, {}
  local function note(used, no_grad)
    for _, value in ipairs(used) do
      value = resolve(value)
      if value.tensor then
        if exposed[value] == nil then values[#values + 1] = value end
        exposed[value] = exposed[value] or not no_grad
      end
    end
  end
  for _, node in ipairs(nodes) do
    note(form.used(node), node.no_grad and not node.op.tags.inplace)
  end
  note(form.values(outputs), false)
  local tensors, originals = {}, {}
  for i, value in ipairs(values) do
    local t = value.tensor --[[@as moth.Tensor]]
    tensors[i], originals[i] = not exposed[value] and t:requires_grad() and detached(t) or t, t
  end
  return values, tensors, originals
end

--- Lua does arithmetic in doubles, which here takes three steps. saved.lua knows them again.
---@param name string
---@param args any[]
---@param count integer of the values so far
---@return table[]
local function arithmetic_steps(name, args, count)
  return {
    { op = "full", args = { {}, args[1], "float64" } },
    { op = name, args = { { value = count + 1 }, args[2], args[3] } },
    { op = "item", args = { { value = count + 2 } } },
  }
end

---@param graph moth.Graph
---@param outputs any[]
---@return table description
return function(graph, outputs)
  local nodes, replacements = optimize(graph.nodes, outputs)
  local function resolve(value) return replacements[value] or value end
  local constants, tensors, originals = constants_of(nodes, outputs, resolve)
  local inputs, steps, numbers = {}, {}, {}
  for i, input in ipairs(graph.inputs) do
    inputs[i] = { number = input.number, dtype = input.dtype, shape = input.shape, device = input.device }
    numbers[input] = i
  end
  for i, constant in ipairs(constants) do
    numbers[constant] = #inputs + i
  end
  local count = #inputs + #constants
  local function refer(value) return { value = numbers[resolve(value)] } end
  for _, node in ipairs(nodes) do -- ahead of the rest, where they cut no chain
    if form.is_arithmetic(node) then
      for _, step in ipairs(arithmetic_steps(node.op.name, form.map_args(node, refer), count)) do
        steps[#steps + 1], count = step, count + 1
      end
      numbers[node.results[1]] = count
    end
  end
  for _, node in ipairs(nodes) do
    if not form.is_arithmetic(node) then
      local step = { op = false, args = false } -- see Note [Table templates]
      step.op, step.args = node.op.full_name, form.map_args(node, refer)
      steps[#steps + 1] = step
      for i = 1, #node.op.returns do
        local result = node.results[i]
        if form.is_value(result) and result.node == node then numbers[result] = count + i end
      end
      count = count + #node.op.returns
    end
  end
  outputs = form.map(outputs, refer)
  return { inputs = inputs, constants = tensors, watched = originals, steps = steps, outputs = outputs }
end
