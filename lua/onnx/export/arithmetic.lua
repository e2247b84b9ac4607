--- Translates a tape's intrinsics: its sizes, its arithmetic and its guards. A number is an int64 while it is certain
--- to be whole, and else a float64, as in Lua.
local intrinsics = require("moth.graph.intrinsics")
local numbers = require("moth.graph.numbers")
local onnx = require("moth.onnx.export.nodes")
local shapes = require("moth.onnx.export.shapes")

jit.off(true, true)

local arithmetic = {}

local cast, is_whole = onnx.cast, onnx.is_whole

local OPERATORS = { add = "Add", sub = "Sub", mul = "Mul", div = "Div", pow = "Pow", max = "Max", min = "Min" }
OPERATORS.neg, OPERATORS.floor = "Neg", "Floor"
local COMPARISONS = { eq = "Equal", lt = "Less", le = "LessOrEqual" }

---@param name string of an intrinsic
---@return any
local function calculate(name, a, b)
  if onnx.is_fixed({ a, b }) then return intrinsics[name].calculate(a, b) end
  if COMPARISONS[name] and a == b and is_whole(a) then return name == "lt" and 0 or 1 end
  if (name == "floor" or name == "whole") and is_whole(a) then return name == "floor" and a or 1 end
  local is_real = name == "div" or name == "pow" or name == "mod" and not (type(b) == "number" and b > 0)
  local dtype = is_whole(a) and is_whole(b or 0) and not is_real and "int64" or "float64"
  a, b = cast(a, dtype), b and cast(b, dtype)
  if name == "mod" then return dtype == "int64" and onnx.Mod(a, b) or a - onnx.Floor(a / b) * b end
  if name == "whole" then
    return cast(onnx.And(onnx.Equal(onnx.Floor(a), a), onnx.LessOrEqual(onnx.Abs(a), 2 ^ 53)), "int64")
  end
  local value = onnx.node(OPERATORS[name] or COMPARISONS[name], { a, b })
  return COMPARISONS[name] and cast(value, "int64") or value
end

local UNKNOWN = "it cannot be split at these dynamic sizes; make fewer dimensions dynamic"

--- The certain sizes of a result that a composite has only inferred, which no node computes; or nil.
---@param tape moth.onnx.Translation
---@param value moth.GraphValue
---@return any[]?
local function inferred(tape, value)
  local node = assert(value.node)
  tape.shapes[value], onnx.origin = nil, node.args[1].name
  shapes.follow(tape, { op = node.args[1], args = node.args[2], results = node.results[1] })
  return tape.shapes[value]
end

---@param tape moth.onnx.Translation
---@param value moth.GraphValue
---@param dim integer
---@return any
local function size_of(tape, value, dim)
  local place = tape.places[value]
  if place then return onnx.Gather(onnx.Shape(place.first), cast(dim - 1, "int64")) end
  local size = numbers.argument((inferred(tape, value) or {})[dim], tape)
  if size and (type(size) == "number" or size.node.args[1] ~= value) then return arithmetic.number(tape, size) end
  return onnx.refuse(UNKNOWN)
end

--- The value of a tape's number, or a Lua number if that is the same at every run.
---@param tape moth.onnx.Translation
---@param number moth.GraphValue|number|nil
---@return any
function arithmetic.number(tape, number)
  if type(number) ~= "table" then return number end
  if tape.computed[number] then return tape.computed[number] end
  local op, args = number.node.op, number.node.args
  tape.computed[number] = op.name == "size" and size_of(tape, args[1], args[2])
    or op.calculate and calculate(op.name, arithmetic.number(tape, args[1]), (arithmetic.number(tape, args[2])))
    or onnx.refuse("it reads the strides of a tensor that has dynamic sizes")
  return tape.computed[number]
end

--- A zero that cannot be computed where a guard fails; nil for any other node, and for a guard that always holds.
---@param tape moth.onnx.Translation
---@param node moth.GraphNode
---@return moth.onnx.Value?
function arithmetic.guard(tape, node)
  local subject, expected, message = unpack(node.args, 1, 3)
  if node.op == intrinsics.check then
    local number = arithmetic.number(tape, subject)
    return onnx.is_value(number) and onnx.check(onnx.Equal(number, expected), message) or nil
  end
  if node.op ~= intrinsics.check_shape then return nil end
  if not tape.places[subject] then -- any other op only copies sizes, so those that seem fixed are
    return shapes.RESIZES[subject.node.args[1].name] and not inferred(tape, subject) and onnx.refuse(UNKNOWN) or nil
  end
  local holds
  for dim, size in ipairs(expected) do
    local same = size >= 0 and onnx.Equal(size_of(tape, subject, dim), size)
    holds = holds and same and onnx.And(holds, same) or holds or same
  end
  return holds and onnx.check(holds, message) or nil
end

return arithmetic
