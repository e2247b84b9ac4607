--- Branches and loops, and the sequences and optionals that they pass.
local errors = require("moth.internal.errors")
local known = require("moth.onnx.known")
local moth = require("moth")
local numbers = require("moth.graph.numbers")
local size_math = require("moth.builtins.support.size_math")
local support = require("moth.onnx.operators.support")

local dim_of, joined, raise = support.dim, support.joined, errors.raise

jit.off(true, true)

local operators = {} ---@type table<string, moth.onnx.Operator>

local function is_true(run, condition) return run:number(condition) ~= 0 end

operators.If = {
  "@ condition:setting | then_branch:graph else_branch:graph",
  function(run, a, condition)
    return unpack(run:graph(is_true(run, condition) and a.then_branch or a.else_branch, {}), 1, a.output_count)
  end,
  may_give_none = true,
}

--- Stacks what the steps gave for one output. With no steps, the result has the type that the body declares.
---@param port moth.onnx.Port
local function stacked(run, rows, port)
  if rows[1] then return (moth.stack(rows)) end
  local shape = { 0 }
  for dim, size in ipairs(port.shape or {}) do
    shape[dim + 1] = type(size) == "number" and size or 0
  end
  return (moth.empty(shape, run:place(port.dtype == "unknown" and "float32" or port.dtype)))
end

--- Repeats `step(carries, i)`, which gives the next carries and then a row of each other output, or nil to stop.
--- A dynamic count needs a native loop, whose carries keep their shapes; `i` is then a tensor.
---@param ports moth.onnx.Port[] of the node's outputs
---@param carries any[]
---@param carry_count integer
---@param count integer
---@param step fun(carries: any[], i: any): any[]?
---@return any[] outputs
local function repeated(run, ports, carries, carry_count, count, step)
  if numbers.is_tracer(count) then
    local function on_tensors(before, i)
      local outputs = run:result(step(before, i))
      return { unpack(outputs, 1, carry_count) }, { unpack(outputs, carry_count + 1) }
    end
    local steps = support.iota(count, run.device)
    local last, rows = moth.scan(on_tensors, run:result(carries), steps)
    return (joined(last or {}, rows or {}))
  end
  local rows = {}
  for i = 0, count - 1 do
    local outputs = step(carries, known.new({ i }, "int64", {}))
    if not outputs then break end
    carries = outputs
    for j = carry_count + 1, #ports do
      rows[j] = rows[j] or {}
      rows[j][i + 1] = run:tensor(outputs[j])
    end
  end
  for j = carry_count + 1, #ports do
    carries[j] = stacked(run, rows[j] or {}, ports[j])
  end
  return carries
end

operators.Loop = {
  "@ count:number? condition:setting? carries:any... | body:graph",
  function(run, a, count, condition, ...)
    local body, carry_count = a.body, select("#", ...)
    local goes_on = condition or known.new({ 1 }, "bool", {})
    local function step(carries, i)
      if numbers.is_tracer(count) and not (known.is(goes_on) and is_true(run, goes_on)) then
        raise("a loop of a dynamic length cannot be traced if it may stop early")
      end
      if not is_true(run, goes_on) then return nil end
      local outputs = run:graph(body, { i, goes_on, unpack(carries, 1, carry_count) })
      goes_on = outputs[1]
      return { unpack(outputs, 2, #body.outputs) }
    end
    local most = known.doubles(count) or math.huge
    return unpack(repeated(run, { unpack(body.ports, 2) }, { ... }, carry_count, most, step), 1, a.output_count)
  end,
  may_give_none = true,
}

operators.Scan = {
  "@ inputs... | body:graph num_scan_inputs scan_input_axes:list? scan_input_directions:list? "
    .. "scan_output_axes:list? scan_output_directions:list?",
  function(run, a, ...)
    local function setting(name, i) return a[name] and a[name][i] or 0 end
    local carry_count = select("#", ...) - a.num_scan_inputs
    if carry_count < 0 or a.num_scan_inputs < 1 then raise("num_scan_inputs must be from 1 to the number of inputs") end
    local scanned = { select(carry_count + 1, ...) }
    for i, x in ipairs(scanned) do
      x = x:movedim(dim_of(setting("scan_input_axes", i), x:ndim()), 1)
      scanned[i] = setting("scan_input_directions", i) ~= 0 and x:flip(1) or x
      if x:size(1) ~= scanned[1]:size(1) then
        raise("its inputs have %d and %d steps", scanned[1]:size(1), x:size(1))
      end
    end
    local function step(carries, at)
      local inputs = { unpack(carries, 1, carry_count) }
      for i, x in ipairs(scanned) do
        inputs[carry_count + i] = x[(known.is(at) and at.items[1] or at) + 1]
      end
      return run:graph(a.body, inputs)
    end
    local outputs =
      repeated(run, a.body.ports, { unpack({ ... }, 1, carry_count) }, carry_count, scanned[1]:size(1), step)
    for i = 1, #outputs - carry_count do
      local y = outputs[carry_count + i]
      y = setting("scan_output_directions", i) ~= 0 and y:flip(1) or y
      outputs[carry_count + i] = y:movedim(1, dim_of(setting("scan_output_axes", i), y:ndim()))
    end
    return unpack(outputs)
  end,
  check = function(a)
    if a.opset == 8 then raise("Moth has this operator from opset 9 on") end
  end,
}

operators.Optional = { "x:any? | type:other?", function(_, x) return x end, may_give_none = true }
operators.OptionalGetElement = { "x:any", function(_, x) return x or raise("the optional is empty") end }
operators.OptionalHasElement = { "x:any?", function(_, x) return known.new({ x and 1 or 0 }, "bool", {}) end }

--- A copy of a sequence, and where in it a position lies, from 1. `room` is 1 if that may be past its end.
local function place_in(sequence, position, room)
  if not errors.is_table(sequence) or known.is(sequence) then raise("its input must be a sequence") end
  local at = size_math.fixed(known.doubles(position))
  if at and (at < -#sequence or at >= #sequence + room) then
    raise("a sequence of %d has no position %d", #sequence, at)
  end
  return joined(sequence), at and (at < 0 and at + #sequence or at) + 1
end

operators.SequenceEmpty = { "| dtype?", function() return {} end }
operators.SequenceConstruct = { "first:any others:any...", function(_, ...) return { ... } end }
operators.SequenceLength = { "sequence:any", function(_, s) return known.new({ #place_in(s) }, "int64", {}) end }

operators.SequenceAt = {
  "sequence:any position:number",
  function(_, sequence, position)
    local list, at = place_in(sequence, position, 0)
    return list[at]
  end,
}

operators.SequenceInsert = {
  "sequence:any item:any position:number?",
  function(_, sequence, item, position)
    local list, at = place_in(sequence, position, 1)
    table.insert(list, at or #list + 1, item)
    return list
  end,
}

operators.SequenceErase = {
  "sequence:any position:number?",
  function(_, sequence, position)
    local list, at = place_in(sequence, position or -1, 0)
    table.remove(list, at)
    return list
  end,
}

operators.ConcatFromSequence = {
  "@ sequence:any | axis new_axis=0",
  function(run, a, sequence)
    local list = run:result((place_in(sequence, 0, 0)))
    return (a.new_axis ~= 0 and moth.stack or moth.cat)(
      list,
      dim_of(a.axis, list[1]:ndim() + (a.new_axis ~= 0 and 1 or 0))
    )
  end,
}

return operators
