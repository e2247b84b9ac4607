--- Works out which sizes of a result are certain. The probes of graph/sizes.lua only suggest that a size is fixed, or
--- is that of an argument, and leave the proof to a guard. Here most need none, so a model has few nodes besides its
--- ops, and the names of dynamic dimensions reach its outputs.
local form = require("moth.graph.form")
local numbers = require("moth.graph.numbers")
local sizes = require("moth.graph.sizes")

jit.off(true, true)

local shapes = {}

--- These compute a size, and may clamp or round it, so one that two probes agree on may still vary.
local RESIZES = { slice = true, diagonal = true, unfold = true, range = true, pad = true }
RESIZES.conv2d, RESIZES.max_pool2d, RESIZES.avg_pool2d = true, true, true

shapes.RESIZES = RESIZES

local function count_dynamic(tape, value)
  local count = 0
  for dim, size in ipairs(value and value.shape and tape.probes[value] or {}) do
    count = count + (size ~= value.shape[dim] and 1 or 0)
  end
  return count
end

--- The dynamic sizes among a node's arguments, by example and probe; false where two that may differ have the same.
---@return table<string, moth.Tracer|false> known
---@return boolean is_certain whether the arguments' fixed sizes are
---@return boolean has_size whether a number among the arguments is dynamic
local function offered(tape, node)
  local known, is_certain, has_size = {}, true, false
  local function offer(size)
    if not numbers.is_tracer(size) then return end
    local key = numbers.plain(size) .. ":" .. numbers.probe(size)
    local other = known[key]
    known[key] = other == nil and size
      or other and numbers.argument(other, tape) == numbers.argument(size, tape) and other
  end
  for _, value in ipairs(form.used(node)) do
    local probe = tape.probes[value]
    if probe and value.number then
      has_size, is_certain = true, is_certain and probe ~= value.example
      if node.op.name ~= "range" or value.node.op.name == "size" then offer(numbers.tracer(tape, value)) end
    elseif probe then
      is_certain = is_certain and tape.shapes[value] ~= nil
      numbers.map(tape.shapes[value], offer)
    end
  end
  return known, is_certain, has_size
end

--- Gives a node's results their probes, and their sizes where those are certain.
---@param tape moth.SizedTape
---@param node moth.GraphNode whose results are a flat list
function shapes.follow(tape, node)
  local op, depends = node.op, false
  local args = form.map(node.args, function(value)
    depends = depends or tape.probes[value] ~= nil
    if value.number then return tape.probes[value] or value.example end
    return sizes.Blank:new({ shape = tape.probes[value] or value.shape, dtype = value.dtype, device = "meta" })
  end)
  if not depends then return end
  local fits, described = pcall(op.infer, op, unpack(args, 1, #op.args))
  if not fits then return sizes.follow(tape, node) end
  local known, is_certain, has_size = offered(tape, node)
  local least = RESIZES[op.name] and count_dynamic(tape, form.used(node)[1]) + (has_size and 1 or 0) or 0
  for i, value in ipairs(node.results) do
    local probe, shape = (described[i] or described).shape, {}
    if #probe ~= #value.shape then return sizes.follow(tape, node) end
    local clamped = op.name == "slice" and node.args[2] % (#probe + 1) or op.name == "diagonal" and #probe
    tape.probes[value] = probe
    for dim, size in ipairs(value.shape) do
      shape[dim] = size == probe[dim] and size
        or dim ~= clamped and known[size .. ":" .. probe[dim]]
        or sizes.read(tape, "size", { value, dim }, size, probe[dim])
    end
    tape.shapes[value] = is_certain and count_dynamic(tape, value) >= least and shape or nil
  end
end

--- A value's sizes, with false for each that may vary, or its name if `names` has one for that number.
---@param tape moth.SizedTape
---@param value moth.GraphValue
---@param names table<moth.GraphValue, string>
---@return (integer|string|false)[]
function shapes.known(tape, value, names)
  local own, shape = not tape.probes[value] and value.shape or tape.shapes[value], {}
  for dim = 1, #value.shape do
    local size = own and numbers.argument(own[dim], tape)
    shape[dim] = type(size) == "number" and size or names[size or false] or false
  end
  return shape
end

return shapes
