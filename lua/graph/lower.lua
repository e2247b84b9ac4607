--- Turns a graph into the description that native_graph.lua runs and saves.
local native = require("moth.internal.native")
local form = require("moth.graph.form")
local intrinsics = require("moth.graph.intrinsics")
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

--- A node as a step has it: the name, the arguments with their count, and the results.
---@param node moth.GraphNode
---@return string
---@return any[]
---@return integer
---@return any[]
local function flattened(node)
  local op, args = node.op, node.args
  if op == intrinsics.infer then return "?" .. args[1].full_name, args[2], #args[1].args, node.results[1] end
  if not op.is_scan then return op.full_name, args, #op.args, node.results end
  local flat = { args[2], args[1].reverse, args[1].carries, args[1].xs }
  table.move(args[4], 1, #args[4], 5 + #args[3], table.move(args[3], 1, #args[3], 5, flat))
  return "@scan", flat, #flat, node.results[1]
end

---@param item any
---@return boolean
local function has_numbers(item)
  if type(item) ~= "table" or getmetatable(item) then return false end
  for _, each in ipairs(item) do
    if form.is_value(each) and each.number then return true end
  end
  return false
end

---@param graph moth.Graph
---@param outputs any[]
---@return table description
local function lower(graph, outputs)
  local nodes, replacements = optimize(graph.nodes, outputs)
  local function resolve(value) return replacements[value] or value end
  local constants, tensors, originals = constants_of(nodes, outputs, resolve)
  local inputs, steps, numbers = {}, {}, {}
  for i, input in ipairs(graph.inputs) do
    inputs[i] = { number = input.number, dtype = input.dtype, shape = input.shape, device = input.device }
    inputs[i].dynamic, numbers[input] = input.dynamic, i
  end
  for i, constant in ipairs(constants) do
    numbers[constant] = #inputs + i
  end
  local count = #inputs + #constants
  local function refer(value) return { value = numbers[resolve(value)] } end
  for _, node in ipairs(nodes) do
    local name, given, arg_count, results = flattened(node)
    local step, args = { op = false, args = false }, { unpack(given, 1, arg_count) } -- see Note [Table templates]
    for i = 1, arg_count do
      if type(args[i]) == "table" then args[i] = form.map(args[i], refer) end
      if has_numbers(given[i]) then
        steps[#steps + 1], count = { op = "@list", args = args[i] }, count + 1
        args[i] = { value = count }
      end
    end
    step.op, step.args = name, args
    steps[#steps + 1] = step
    if node.op.is_scan then step.body = lower(node.args[1].body, node.args[1].body.outputs) end
    local result_count = results == node.results and #node.op.returns or #results
    for i = 1, result_count do
      if form.is_value(results[i]) and results[i].node == node then numbers[results[i]] = count + i end
    end
    count = count + result_count
  end
  outputs = form.map(outputs, refer)
  return { inputs = inputs, constants = tensors, watched = originals, steps = steps, outputs = outputs }
end

return lower
