--- A recorded function gets each number argument as a 0-d tensor, its stand-in, and so computes with it by ops.
local form = require("moth.graph.form")
local moth = require("moth")

jit.off(true, true)

local number_in = form.number_in

local numbers = {}

--- The tensor that stands for a number. Its value is behind a function, where no scope searches the graph.
---@param recorder moth.Recorder
---@param number number
---@param value moth.GraphValue
---@return moth.Tensor
function numbers.stand_in(recorder, number, value)
  local stand_in = recorder.low:new({ shape = {}, dtype = "float32" }, { value = function() return value end })
  recorder.has_stand_ins = true
  return (rawset(stand_in, form.NUMBER, number))
end

--- Does an op on numbers alone as Lua would. Gives nil for any other call.
---@param recorder moth.Recorder
---@param call moth.Call
---@return moth.Tensor?
function numbers.calculate(recorder, call)
  local name, operands = call.op.overload == "" and call.op.name, {}
  if not (form.arithmetic[name] or name == "remainder") or (call[3] or 1) ~= 1 then return nil end
  for i = 1, math.min(call.n, 2) do
    operands[i] = recorder.low:is(call[i]) and number_in(call[i]) or call[i]
    if type(operands[i]) ~= "number" then return nil end
  end
  if name == "remainder" then return call[1] - moth.floor(call[1] / call[2]) * call[2] end -- Lua's own definition
  local node = recorder:node_for(call)
  node.results = { form.value({ number = true, node = node }) }
  if not recorder.stopped then table.insert(recorder.nodes, node) end
  return numbers.stand_in(recorder, form.arithmetic[name](operands[1], operands[2]), node.results[1])
end

--- Whether a call has tensors, and none of floats, so that it matters whether a number beside them is whole.
---@param recorder moth.Recorder
---@param call moth.Call
---@return boolean
function numbers.has_only_integers(recorder, call)
  local integers = false
  for i, t in ipairs(call:tensors()) do
    if not recorder.low:is(t) and not (call.op.name == "where" and i == 1) then
      if t:is_floating_point() then return false end
      integers = true
    end
  end
  return integers
end

--- A tensor that is filled with a number.
---@param recorder moth.Recorder
---@param number moth.Tensor
---@param shape integer[]
---@param dtype string
---@return moth.Tensor
function numbers.filled(recorder, number, shape, dtype)
  local call = setmetatable({ shape, number, dtype }, moth.op("full")) --[[@as moth.Call]]
  return recorder:run(call, true)
end

--- Where an op takes no number, one becomes a 0-d tensor: of float32, unless the op is about to convert it.
---@param recorder moth.Recorder
---@param call moth.Call
---@return moth.Call
function numbers.with_tensors(recorder, call)
  local dtype = (call.op.name == "copy_" or call.op.name == "to") and "float64" or "float32"
  local function materialize(t) return recorder.low:is(t) and numbers.filled(recorder, t, {}, dtype) or t end
  for i, arg in ipairs(call.op.args) do
    if arg.kind == "Tensor" then call[i] = moth.map(call[i], materialize) end
  end
  return call
end

--- `moth.tensor({ dt, 0 })` is a literal, into which each stand-in is then written.
---@param recorder moth.Recorder
---@param call moth.Call
---@return moth.Tensor
function numbers.literal(recorder, call)
  local data, has_numbers = call[1], false
  call[1] = moth.map(data, function(t)
    has_numbers = has_numbers or recorder.low:is(t)
    return recorder.low:is(t) and number_in(t) or t
  end)
  local made, position = call:forward(), 0
  local flat = has_numbers and made:view({ -1 })
  local function write(item, ndim)
    if ndim == 0 then position = position + 1 end
    if recorder.low:is(item) then flat[position] = item end
    for i = 1, ndim > 0 and #item or 0 do
      write(item[i], ndim - 1)
    end
  end
  if has_numbers then write(data, made:ndim()) end
  return made
end

return numbers
