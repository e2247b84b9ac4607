--- Works out how the shapes of a graph's outputs follow its dynamic dimensions.
--
-- A **probe** runs the shape rules and the guards with another size for one name. A dimension is fixed if no probe
-- changes it, and has a name if it equals that name's size in each. The probes are a sample, so a run from C checks
-- its outputs against what they have told.
local build = require("moth.graph.build")
local form = require("moth.graph.form")
local intrinsics = require("moth.graph.intrinsics")
local moth = require("moth")

jit.off(true, true)

--- What a probe changes: the shape of a tensor, or a number.
---@alias moth.Probe table<moth.GraphValue, integer[]|number>

--- A value as it is in a probe.
---@param probe moth.Probe
---@param value moth.GraphValue
---@return moth.GraphValue
local function probed(probe, value)
  if value.number then
    return form.value({ number = true, example = probe[value] or value.example, is_whole = value.is_whole })
  end
  return form.value({ shape = probe[value] or value.shape, dtype = value.dtype, device = value.device })
end

local function number_of(item) return form.is_value(item) and item.example or tonumber(item) end

--- What each intrinsic gives in a probe, from its arguments there. A guard raises if it fails.
---@type table<string, function>
local INTRINSICS = {}

function INTRINSICS.size(x, dim) return x.shape[dim] end

function INTRINSICS.check(number, expected) assert((number_of(number) or expected) == expected) end

function INTRINSICS.check_shape(x, shape)
  assert(#x.shape == #shape)
  for dim, size in ipairs(shape) do
    assert(size < 0 or size == x.shape[dim])
  end
end

function INTRINSICS.blank(shape) return form.map(shape, number_of) end

--- A stride or an offset decides no shape.
function INTRINSICS.stride() return 1 end
function INTRINSICS.offset() return 0 end

local run_probe

--- The shapes of a scan's results. The body's inputs are its tensors, with a row of each of the xs, and its numbers.
---@return integer[][]
local function scan_shapes(loop, count, tensors, numbers)
  local probe, shapes = {}, {}
  for i, input in ipairs(loop.body.inputs) do
    local is_row = i > loop.carries and i <= loop.carries + loop.xs
    probe[input] = tensors[i] and { unpack(tensors[i].shape, is_row and 2 or 1) } or number_of(numbers[i - #tensors])
  end
  run_probe(loop.body, probe)
  for i, output in ipairs(loop.body.outputs) do
    shapes[i] = i <= loop.carries and tensors[i].shape or { number_of(count), unpack(probe[output] or output.shape) }
  end
  return shapes
end

--- What a node's results are in a probe.
---@param op moth.Op|moth.Intrinsic
---@param args any[]
---@return (integer[]|number)[]
local function results_of(op, args)
  if op.is_scan then return scan_shapes(unpack(args, 1, 4)) end
  if op == intrinsics.infer then return results_of(args[1], args[2]) end
  if op.calculate then
    return {
      build.arithmetic(op --[[@as moth.Intrinsic]], args).results[1].example,
    }
  end
  if op.is_intrinsic then return { INTRINSICS[op.name](unpack(args, 1, #op.args)) } end
  local shapes = {}
  for i, value in ipairs(form.made(build.set_results({ op = op, args = args }, build.infer(op, args)))) do
    shapes[i] = value.shape
  end
  return shapes
end

--- Adds all that follows from the inputs in `probe`. Raises if the graph cannot run on those, or if that is unknown.
---@param graph moth.Graph
---@param probe moth.Probe
function run_probe(graph, probe)
  local function in_probe(value) return probed(probe, value) end
  for _, node in ipairs(graph.nodes) do
    local depends = false
    for _, value in ipairs(form.used(node)) do
      depends = depends or probe[value] ~= nil
    end
    local results = depends and results_of(node.op, form.map(node.args, in_probe)) or {}
    for i, value in ipairs(form.made(node)) do
      probe[value] = results[i] or probe[value]
    end
  end
end

--- The probe in which the dimensions of one name have another size; nil if the graph does not run on that.
---@param graph moth.Graph
---@param name string
---@param size integer
---@return moth.Probe?
local function probe_with(graph, name, size)
  local probe = {}
  for _, input in ipairs(graph.inputs) do
    for dim = 1, input.dynamic and #input.shape or 0 do
      if input.dynamic[dim] == name then
        probe[input] = probe[input] or { unpack(input.shape) }
        probe[input][dim] = size
      end
    end
  end
  return pcall(moth.scope, run_probe, graph, probe) and probe or nil
end

--- The probes of one name. The large sizes are past any likely bound of a slice. They keep the example's remainders
--- by 2, 3 and 4, so that most shapes which fit the example fit them too.
---@param graph moth.Graph
---@param name string
---@param example integer
---@return { size: integer, probe: moth.Probe }[]
local function probes_of(graph, name, example)
  local probes, step = {}, 12 * math.max(example, 1)
  for _, change in ipairs({ -example, 1 - example, 1, 2, step, step * 2 ^ 8, step * 2 ^ 20 }) do
    local size = example + change
    local probe = change ~= 0 and probe_with(graph, name, size)
    if probe then probes[#probes + 1] = { size = size, probe = probe } end
  end
  return probes
end

--- Notes in `dynamic` which dimensions of an output the probes of one name change, and how.
---@param output moth.GraphValue
---@param dynamic table<integer, string>
---@param name string
---@param example integer
---@param probes { size: integer, probe: moth.Probe }[]
---@return boolean keeps_rank
local function note_changes(output, dynamic, name, example, probes)
  local is_tried = probes[1] and probes[#probes].size > 1 -- 0 and 1 alone tell too little
  for dim, size in ipairs(output.shape) do
    local is_fixed, is_equal = is_tried, is_tried and size == example and not dynamic[dim]
    for _, each in ipairs(probes) do
      local shape = each.probe[output] or output.shape
      if #shape ~= #output.shape then return false end
      is_fixed, is_equal = is_fixed and shape[dim] == size, is_equal and shape[dim] == each.size
    end
    if not is_fixed then dynamic[dim] = is_equal and name or "" end
  end
  return true
end

---@param graph moth.Graph
---@return moth.graph.Type[]
return function(graph)
  local types, seen = {}, {}
  for i, output in ipairs(graph.outputs) do
    local is_tensor = form.is_value(output) and not output.number
    types[i] = not is_tensor and { number = true }
      or output.shape and { dtype = output.dtype, shape = output.shape, device = output.device, dynamic = {} }
      or { unknown = true }
  end
  for _, input in ipairs(graph.inputs) do
    for dim, example in ipairs(input.shape or {}) do
      local name = input.dynamic and input.dynamic[dim]
      if name and not seen[name] then
        local probes = probes_of(graph, name, example)
        for i, output in ipairs(graph.outputs) do
          if types[i].shape and not note_changes(output, types[i].dynamic, name, example, probes) then
            types[i] = { unknown = true }
          end
        end
        seen[name] = true
      end
    end
  end
  for i, name in ipairs(graph.output_names) do
    types[i].name = name
  end
  return types
end
