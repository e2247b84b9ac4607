--- Exporters spell some layers out in several nodes. Each such group becomes one step, which calls Moth's op for the
--- layer. Shapes and constants are known only in a run, so where those do not fit, the step runs the nodes after all.
local entries = require("moth.internal.entries")
local known = require("moth.onnx.known")
local moth = require("moth")
local signature = require("moth.onnx.signature")
local support = require("moth.onnx.operators.support")

jit.off(true, true)

--- A pattern is a name, which stands for any value, or a list of an operator and the patterns of its inputs, with the
--- name of its attributes in `as`. A rule gets what the names stand for, and gives the result or nil.
---@alias moth.onnx.Pattern string|table

local function number(value)
  local item = known.is(value) and value:ndim() == 0 and value.items[1]
  return type(item) == "number" and item
end

local function is_near(value, wanted) return number(value) and math.abs(number(value) - wanted) < 1e-6 end

--- Whether these are tensors of one float dtype.
local function are_floats(first, ...)
  for i = 1, 1 + select("#", ...) do
    local t = select(i, first, ...)
    if not (moth.is_tensor(t) and t:dtype() == first:dtype()) then return false end
  end
  return first:is_floating_point()
end

local function is_row(t, length) return t:ndim() == 1 and rawequal(t:size(1), length) end

local function linear(v)
  local fits = are_floats(v.x, v.weight, v.bias) and v.weight:ndim() == 2 and is_row(v.bias, v.weight:size(2))
  return fits and v.x:linear(v.weight:t(), v.bias)
end

local function gelu(v)
  local fits = are_floats(v.x) and is_near(v.root, math.sqrt(2)) and is_near(v.one, 1) and is_near(v.half, 0.5)
  return fits and v.x:gelu()
end

local function is_over_last(x, attributes, given)
  local axes = attributes.axes or known.is(given) and given.items or {}
  return attributes.keepdims ~= 0 and #axes == 1 and (rawequal(axes[1], -1) or rawequal(axes[1], x:ndim() - 1))
end

local function layer_norm(v)
  local x = v.x
  local fits = are_floats(x, v.weight, v.bias) and x:ndim() > 0 and is_near(v.two, 2) and number(v.eps)
  fits = fits and is_over_last(x, v.mean, v.mean_axes) and is_over_last(x, v.variance, v.variance_axes)
  fits = fits and is_row(v.weight, x:size(-1)) and is_row(v.bias, x:size(-1))
  return fits and x:layer_norm(v.weight:shape(), v.weight, v.bias, number(v.eps))
end

--- Opset 9 has no Range.
local function counting(v, run)
  local sizes = known.is(v.shape) and v.shape.items or {}
  local fits = #sizes == 1 and v.fill.value and v.fill.value.items[1] ~= 0
  return fits and support.iota(sizes[1], run.device):unsqueeze(1)
end

local CENTERED = { "Sub", "x", { "ReduceMean", "x", "mean_axes", as = "mean" } }
local VARIANCE = { "ReduceMean", { "Pow", CENTERED, "two" }, "variance_axes", as = "variance" }
local NORMALIZED = { "Div", CENTERED, { "Sqrt", { "Add", VARIANCE, "eps" } } }
local RAISED_ERF = { "Add", { "Erf", { "Div", "x", "root" } }, "one" }

---@type { [1]: moth.onnx.Pattern, [2]: fun(values: table<string, any>, run: moth.onnx.Run): moth.Tensor|false }[]
local RULES = {
  { { "Add", { "Mul", NORMALIZED, "weight" }, "bias" }, layer_norm },
  { { "Mul", { "Mul", "x", RAISED_ERF }, "half" }, gelu },
  { { "Mul", { "Mul", "x", "half" }, RAISED_ERF }, gelu },
  { { "Mul", "x", { "Mul", RAISED_ERF, "half" } }, gelu },
  { { "Add", { "MatMul", "x", "weight" }, "bias" }, linear },
  { { "NonZero", { "ConstantOfShape", "shape", as = "fill" } }, counting },
}

local COMMUTES = { Add = true, Mul = true }

--- Extends `found` by what makes the value in `slot` fit a pattern: slots by name, and steps by their patterns.
---@return table? found nil if it does not fit
local function match(pattern, slot, producers, found)
  local step = producers[slot]
  local value = type(pattern) == "string" and slot or type(pattern) == "table" and step
  if found[pattern] ~= nil then return found[pattern] == value and found or nil end
  if type(pattern) == "table" and not (step and step.name == pattern[1] and not step.operator.takes_any) then
    return nil
  end
  local own = { [pattern] = value }
  for key, each in entries(found) do
    own[key] = each
  end
  if type(pattern) == "string" then return own end
  for flip = 0, COMMUTES[step.name] and 1 or 0 do
    local result = own ---@type table?
    for i = 1, #pattern - 1 do
      result = result and match(pattern[i + 1], step.inputs[flip == 0 and i or 3 - i] or false, producers, result)
    end
    if result then return result end
  end
end

--- The step for a group; nil if another step uses a value from inside it.
---@param last moth.onnx.Step
---@param positions table<moth.onnx.Step, integer>
---@param use_counts table<integer, integer>
---@return moth.onnx.Step?
local function merged(last, found, rule, positions, use_counts)
  local group, inputs, inner_uses = { inputs = {}, outputs = last.outputs, steps = {} }, {}, {}
  for pattern, each in entries(found) do
    if type(pattern) == "table" then table.insert(group.steps, each) end
    if type(pattern) == "string" and each then table.insert(inputs, each) end
    for _, slot in ipairs(type(pattern) == "table" and each.uses or {}) do
      inner_uses[slot] = (inner_uses[slot] or 0) + 1
    end
  end
  for _, step in ipairs(group.steps) do
    if step ~= last and inner_uses[step.outputs[1]] ~= use_counts[step.outputs[1]] then return nil end
    step.last_uses = {}
  end
  table.sort(inputs)
  table.sort(group.steps, function(a, b) return positions[a] < positions[b] end)
  local function compute(run)
    local values = {}
    for pattern, each in entries(found) do
      if type(pattern) == "string" then values[pattern] = run.values[each] end
      if type(pattern) == "table" and pattern.as then values[pattern.as] = each.attributes end
    end
    return rule(values, run) or run:graph(group, {})[1]
  end
  local operator = signature.parse({ "@", compute })
  return {
    name = "group",
    label = last.label,
    operator = operator,
    inputs = {},
    outputs = last.outputs,
    uses = inputs,
    graphs = { group },
  }
end

--- Replaces the last step of each group. The others are then unused.
---@param graph moth.onnx.Graph whose steps are in order
---@param producers table<integer, moth.onnx.Step>
return function(graph, producers)
  local positions, use_counts = {}, {}
  for i = #graph.steps + 1, 1, -1 do
    local step = graph.steps[i] or { uses = graph.outputs }
    positions[step] = i
    for _, slot in ipairs(step.uses) do
      use_counts[slot] = (use_counts[slot] or 0) + 1
    end
  end
  for i, step in ipairs(graph.steps) do
    for _, rule in ipairs(RULES) do
      local found = step.outputs[1] and match(rule[1], step.outputs[1], producers, {})
      local group = found and merged(step, found, rule[2], positions, use_counts)
      if group then
        graph.steps[i], producers[step.outputs[1]] = group, group
      end
    end
  end
end
