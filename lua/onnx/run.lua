--- A **run** is one call of a model. It holds the values by slot, and gives each operator its inputs in the form that
--- its signature asks for. A value is a tensor, a known value, a **sequence**, which is a list of values, or nil.
local errors = require("moth.internal.errors")
local file_errors = require("moth.io.file_errors")
local known = require("moth.onnx.known")
local moth = require("moth")
local signature = require("moth.onnx.signature")

local raise, is_known, is_tensor = errors.raise, known.is, moth.is_tensor

jit.off(true, true)

---@class moth.onnx.Run
---@field values table<integer, any>
---@field device string
---@field float string? the dtype that the model's floats have been converted to
---@field step moth.onnx.Step? that is running
local Run = {}
Run.__index = Run

--- The dtype that stands for one in the file.
---@param dtype string
---@return string
function Run:dtype(dtype) return self.float and dtype:find("float") and self.float or dtype end

--- The options of a factory.
---@param dtype string
---@return { dtype: string, device: string }
function Run:place(dtype) return { dtype = self:dtype(dtype), device = self.device } end

---@param value any
---@return moth.Tensor
function Run:tensor(value)
  if is_tensor(value) then return value end
  if not is_known(value) then raise("an input must be a tensor, got %s", value and "a sequence" or "none") end
  local place = self:place(value.type)
  if not value.sizes[1] then return (moth.full({}, value.items[1], place)) end
  local t = moth.tensor(value.items, place)
  return value.sizes[2] and t:view(value.sizes) or t
end

--- A value as a script gets it.
---@param value any
---@return moth.Tensor|moth.Tensor[]?
function Run:result(value)
  if value == nil or is_tensor(value) or is_known(value) then return value and self:tensor(value) end
  local list = {}
  for i, item in ipairs(value) do
    list[i] = self:tensor(item)
  end
  return list
end

local MOST_LISTED = 4096

--- The elements of a value that an operator needs as Lua numbers.
---@param value any
---@return any[]
function Run:items(value)
  value = is_known(value) and value or self:tensor(value)
  local count = value:numel()
  if count > MOST_LISTED then raise("an input that lists sizes or settings has %d elements", count) end
  return (known.items(value))
end

---@param value any
---@return any
function Run:number(value)
  local items = self:items(value)
  return #items == 1 and items[1] or raise("an input must have one element, got %d", #items)
end

--- For each kind of input, what an operator gets of a value.
local KINDS = { tensor = Run.tensor, state = Run.tensor, number = Run.number }

function KINDS.list(run, value) return (known.doubles(run:items(value))) end

function KINDS.scalar(run, value)
  if is_known(value) and not value.sizes[1] then return value.items[1] end
  return run:tensor(value)
end

function KINDS.any(_, value) return value end

KINDS.data, KINDS.setting = KINDS.any, KINDS.any

---@param step moth.onnx.Step
---@return any ...
function Run:call(step)
  local operator, values, inputs, args, stays_known = step.operator, self.values, step.inputs, {}, true
  for i = 1, #inputs do
    local parameter, value = operator.inputs[i] or signature.input(operator, i), values[inputs[i]]
    local kind = parameter.kind
    if value ~= nil or inputs[i] and not parameter.is_optional then
      args[i] = KINDS[kind](self, value)
      if kind == "data" and not is_known(value) or kind == "list" and known.has_tracer(args[i]) then
        stays_known = false
      end
    elseif kind ~= "tensor" then
      args[i] = step.attributes[parameter.name]
    end
  end
  for i = 1, operator.folds and not stays_known and #inputs or 0 do
    if signature.input(operator, i).kind == "data" then args[i] = self:tensor(args[i]) end
  end
  if operator.takes_run then return operator[2](self, step.attributes, unpack(args, 1, #inputs)) end
  return operator[2](step.attributes, unpack(args, 1, #inputs))
end

--- Shape arithmetic mostly repeats that of the call before. So a step's `memo` has its last known result, and the
--- inputs too if those alone decide it. An equal result stays the same object, by which the next steps recognise it.
---@param step moth.onnx.Step
---@param result moth.onnx.Known
---@return moth.onnx.Known
local function remembered(step, values, result)
  local last = step.memo and step.memo.result
  if last and not step.operator.folds and known.are_equal(last, result) then return last end
  local memo = { result = result, is_decided = step.operator.folds }
  for i, slot in ipairs(step.inputs) do
    memo[i] = is_known(values[slot]) and values[slot] or nil
    memo.is_decided = memo.is_decided and (memo[i] or not slot)
  end
  step.memo = memo
  return result
end

---@param step moth.onnx.Step
---@return moth.onnx.Known?
local function recalled(step, values)
  local memo, inputs = step.memo, step.inputs
  if not (memo and memo.is_decided) then return nil end
  for i = 1, #inputs do
    if memo[i] ~= values[inputs[i]] then return nil end
  end
  return memo.result
end

---@param step moth.onnx.Step
function Run:store(step, ...)
  local values, outputs = self.values, step.outputs
  for i = 1, #outputs do
    local result = (select(i, ...))
    if is_known(result) then
      result = #result.items > known.MOST_ITEMS and self:tensor(result)
        or not outputs[2] and remembered(step, values, result)
        or result
    elseif result == nil and outputs[i] and not step.operator.may_give_none then
      raise("it gives no output %d", i)
    end
    if outputs[i] then values[outputs[i]] = result end
  end
end

--- Runs a graph, and returns the list of its outputs.
---@param graph moth.onnx.Graph
---@param inputs any[]
---@return any[]
function Run:graph(graph, inputs)
  local values, outer, outputs = self.values, self.step, {}
  for i, slot in ipairs(graph.inputs) do
    values[slot] = inputs[i]
  end
  for _, step in ipairs(graph.steps) do
    local result, last_uses = recalled(step, values), step.last_uses
    if result then
      values[step.outputs[1]] = result
    else
      self.step = step
      self:store(step, self:call(step))
    end
    for i = 1, #last_uses do
      values[last_uses[i]] = nil
    end
  end
  self.step = outer
  for i, slot in ipairs(graph.outputs) do
    outputs[i] = values[slot]
  end
  return outputs
end

--- Runs a model's main graph. An error names the node.
---@param graph moth.onnx.Graph
---@param inputs any[]
---@return any ...
function Run:main(graph, inputs)
  local ok, outputs = pcall(self.graph, self, graph, inputs)
  if not ok then file_errors.about(self.step and self.step.label or "the model", error, outputs, 0) end
  for i = 1, #graph.outputs do
    outputs[i] = self:result(outputs[i])
  end
  return unpack(outputs, 1, #graph.outputs)
end

return Run
