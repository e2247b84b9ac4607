--- Dynamic sizes. While a trace has them, `size`, `shape`, `numel` and `infer` ask here, through `tensor.sizes`.
---
--- Each value that depends on a dynamic size has a **probe**: its shape at other, larger sizes, by the op's shape rule.
--- A dimension that differs there is read as a tracer, from a node that asks the tensor at each run. Any other is a
--- plain number, which a guard checks at each run. So a probe that misleads costs an error, and never a wrong result.
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local form = require("moth.graph.form")
local handler_tables = require("moth.internal.handler_tables")
local intrinsics = require("moth.graph.intrinsics")
local moth = require("moth")
local native = require("moth.internal.native")
local numbers = require("moth.graph.numbers")
local ops = require("moth.internal.ops")
local tensor = require("moth.internal.tensor")

jit.off(true, true)

local plain = numbers.plain

---@class moth.SizedTape: moth.Tape
---@field keys table<moth.Key, true> while one of them is included, the tape gets the ops that are called
---@field shapes table<moth.GraphValue, any[]> the sizes that have been read, with tracers among them

local sizes = { calculate = numbers.calculate, fixed = numbers.fixed, plain = plain } -- these serve size_math.lua

--- Its tensors stand for values in a call that is only checked.
sizes.Blank = moth.wrapper({ name = "graph value" })

---@type table<integer, moth.SizedTape> by their serial numbers
local tapes = setmetatable({}, { __mode = "v" })

--- The shapes, with tracers among them, of wrapper tensors that were made by `new`.
---@type table<moth.Tensor, any[]>
local declared = setmetatable({}, { __mode = "k" })

--- Stops tensors from asking here once there is no tape. That of an abandoned coroutine goes without being closed.
local function retire()
  if entries(tapes)(tapes) then return end
  tensor.sizes, ops.on_infer = nil, nil
end

--- The tapes that get the ops which are called now, the innermost first. A kernel runs below them all.
---@return moth.SizedTape[]
local function current()
  retire()
  local found, included = {}, { native.included() }
  for i = #included, 1, -1 do
    for _, tape in entries(tapes) do
      if tape.keys[handler_tables.all[included[i]].key] and found[#found] ~= tape then found[#found + 1] = tape end
    end
  end
  return found
end

--- The value that has a probe, of a tensor or of one that it wraps.
---@param t moth.Tensor
---@return moth.SizedTape?
---@return moth.GraphValue?
local function find(t)
  for _, tape in ipairs(current()) do
    local value = tape.values[t]
    if value and tape.probes[value] and not value.is_captured then return tape, value end
  end
  local inner = rawget(t, "_handlers") and rawget(t, "inner")
  if tensor.is_tensor(inner) then return find(inner) end
end

--- The last `count` items of a list, as a wrapper hides its inner tensor's batch dimensions.
local function last(list, count) return { unpack(list, #list - count + 1) } end

local OTHER_SHAPE = "a shape that was {%s} at %s when it was traced must keep its rank and each size but for ?"

--- A value's sizes. The first read adds the nodes that ask for the dynamic ones, and the guard of the others.
---@param tape moth.SizedTape
---@param value moth.GraphValue
---@return any[]
local function shape_of(tape, value)
  if tape.shapes[value] then return tape.shapes[value] end
  local probe, fixed, shape = tape.probes[value], {}, {}
  for dim, size in ipairs(value.shape) do
    fixed[dim] = probe[dim] == size and size or -1
  end
  local message = OTHER_SHAPE:format((table.concat(fixed, ", "):gsub("%-1", "?")), errors.position())
  table.insert(tape.nodes, { op = intrinsics.check_shape, args = { value, fixed, message }, results = {} })
  for dim, size in ipairs(value.shape) do
    shape[dim] = fixed[dim] < 0 and sizes.read(tape, "size", { value, dim }, size, probe[dim]) or size
  end
  tape.shapes[value] = shape
  return shape
end

--- Adds a node that gives a size, a stride or an offset.
---@param tape moth.Tape
---@param name string
---@param args any[]
---@param example integer
---@param probe integer
---@return moth.Tracer
function sizes.read(tape, name, args, example, probe)
  local tracer = numbers.emit(tape, name, args, example, probe)
  tape.numbers[#tape.numbers].is_whole = true
  return tracer
end

--- Gives an input of a tape its sizes, which need no guard.
---@param tape moth.SizedTape
---@param value moth.GraphValue
---@param shape any[] with tracers among them
function sizes.declare(tape, value, shape)
  local probe = numbers.map(shape, numbers.probe)
  if probe ~= shape then
    tape.probes[value], tape.shapes[value] = probe, shape
  end
end

-- What tensors ask

---@class moth.Sizes
---@field tensor moth.Tensor
---@field list any[]
local Sizes = {}
Sizes.__index = Sizes

function Sizes:shape() return { unpack(self.list) } end

function Sizes:numel()
  local count = 1
  for _, size in ipairs(self.list) do
    count = count * size
  end
  return count
end

function Sizes:size(dim)
  local size = type(dim) == "number" and self.list[dim < 0 and dim + #self.list + 1 or dim]
  return size or errors.raise("size: there is no dimension %s among %d", errors.show(dim), #self.list)
end

function Sizes:strides()
  local strides, tape, value = native.strides(self.tensor), find(self.tensor)
  for dim, stride in ipairs(strides) do
    strides[dim] = tape
        and value
        and sizes.read(tape, "stride", { value, #value.shape - #strides + dim }, stride, stride)
      or errors.raise("strides: inside trace, those of a wrapper's tensor are unknown where a size is dynamic")
  end
  return strides
end

--- What knows a tensor's sizes; nil if they are the same at every run.
---@param t any
---@return moth.Sizes?
function sizes.of(t)
  if not tensor.is_tensor(t) or tensor.is_freed(t) then return nil end
  local own, list, source = native.shape(t), nil, t
  while tensor.is_tensor(source) and not list do
    list, source = declared[source], rawget(source, "_handlers") and rawget(source, "inner")
  end
  local tape, value = find(t)
  list = list or tape and value and shape_of(tape, value)
  if not list then return nil end
  list = last(list, #own)
  for dim, size in ipairs(own) do
    if plain(list[dim]) ~= size then
      errors.raise("trace: cannot tell the dynamic sizes of a tensor of the wrapper '%s'", t._handlers.name)
    end
  end
  return setmetatable({ tensor = t, list = list }, Sizes)
end

--- A tensor's probe, which adds no guard; nil if it has none.
---@param t moth.Tensor
---@return integer[]?
function sizes.probe_of(t)
  if declared[t] then return (numbers.map(declared[t], numbers.probe)) end
  local tape, value = find(t)
  return tape and last(tape.probes[value], t:ndim())
end

--- As `native.blank`, for a shape that may have tracers.
---@return moth.Tensor
function sizes.blank(key, shape, ...)
  local example = numbers.map(shape, plain)
  local t = native.blank(key, example, ...)
  declared[t] = example ~= shape and { unpack(shape) } or nil
  return t
end

---@param t moth.Tensor
---@param alias moth.Tensor
function sizes.on_alias(t, alias) declared[alias] = declared[t] end

--- Where a view lies in its base, as `views.window` tells; nil if that is the same at every run.
---@param view moth.Tensor
---@param base moth.Tensor
---@param offset integer
---@return moth.Window?
function sizes.window(view, base, offset)
  local tape, value = find(view)
  if not (tape and value) then return nil end
  while rawget(base, "_handlers") and rawget(base, "inner") do
    base = rawget(base, "inner")
  end
  if not (tape.values[base] and base:is_contiguous()) then
    errors.raise("trace: with dynamic sizes, a gradient follows a write through a view only of a contiguous tensor")
  end
  return { view:shape(), view:strides(), sizes.read(tape, "offset", { value, tape.values[base] }, offset, offset) }
end

-- Probes

--- A probe for a result that the shape rule cannot give: each size that is a dynamic one of an argument follows that.
---@param tape moth.SizedTape
---@param used moth.GraphValue[]
---@param shape integer[]
---@return integer[]
local function guess(tape, used, shape)
  local follows, probe = {}, {}
  for _, value in ipairs(used) do
    local own = value.number and { tape.probes[value] } or tape.probes[value] or {}
    for dim, size in ipairs(own) do
      local example = value.example or value.shape[dim]
      follows[example] = size ~= example and size or follows[example]
    end
  end
  for dim, size in ipairs(shape) do
    probe[dim] = follows[size] or size
  end
  return probe
end

--- The results' shapes at the probe sizes, as far as they can be told.
---@param tape moth.SizedTape
---@param op moth.Op
---@param args any[]
---@return integer[][]
local function probe_results(tape, op, args)
  args = form.map(args, function(value)
    if value.number then return tape.probes[value] or value.example end
    return sizes.Blank:new({ shape = tape.probes[value] or value.shape, dtype = value.dtype, device = value.device })
  end)
  if op.is_scan then return args[1]:probes(args[2], args[3]) end
  local ok, described = pcall(op.infer, op, unpack(args, 1, #op.args))
  local shapes = {}
  local function collect(item)
    if type(item) ~= "table" then return end
    shapes[#shapes + 1] = item.shape
    for i = 1, item.shape and 0 or table.maxn(item) do
      collect(item[i])
    end
  end
  collect(ok and described)
  return shapes
end

--- The sizes of a pointwise op's result, if those of its arguments tell them for certain. That spares it a guard.
---@param tape moth.SizedTape
---@param used moth.GraphValue[]
---@param ndim integer
---@return any[]?
local function broadcast(tape, used, ndim)
  local shape = {}
  for _, value in ipairs(used) do
    local own = value.number and {} or tape.shapes[value] or not tape.probes[value] and value.shape
    if not own or #own > ndim then return nil end
    for i, size in ipairs(own) do
      local before = shape[ndim - #own + i] or 1
      if not (rawequal(before, 1) or rawequal(size, 1) or rawequal(before, size)) then return nil end
      shape[ndim - #own + i] = rawequal(before, 1) and size or before
    end
  end
  return #shape == ndim and shape or nil
end

--- Gives the results of a node, which the tape already has, their probes.
---@param tape moth.SizedTape
---@param node moth.GraphNode
function sizes.follow(tape, node)
  local used, depends, op, args = form.used(node), false, node.op, node.args
  for _, value in ipairs(used) do
    depends = depends or tape.probes[value]
  end
  if not depends then return end
  if op == intrinsics.infer then
    op, args = args[1], args[2]
  end
  local probes = probe_results(tape, op, args)
  for i, value in ipairs(form.made(node)) do
    if value.node == node then
      tape.probes[value] = probes[i] and #probes[i] == #value.shape and probes[i] or guess(tape, used, value.shape)
      tape.shapes[value] = op.is_builtin and op.tags.pointwise and broadcast(tape, used, #value.shape) or nil
      if op.name == "squeeze" or not op.is_builtin then shape_of(tape, value) end -- the rank may vary too
    end
  end
end

-- Shape inference

--- Adds the nodes that run an op's shape rule at each run, and returns the values that they describe.
---@param tape moth.SizedTape
---@param op moth.Op
---@param args any[]
---@param described table[]
---@return moth.GraphValue[]
local function inferred(tape, op, args, described)
  if not native.infer(op.id, unpack(args, 1, #op.args)) then
    errors.raise("%s: inside trace, only a built-in shape rule can infer a shape from dynamic sizes", op.name)
  end
  local function blank(t)
    local shape = t:shape()
    local node = { op = intrinsics.blank, args = { numbers.map(shape, numbers.argument, tape), t:dtype() } }
    node.results = { form.value({ shape = native.shape(t), dtype = t:dtype(), device = "meta", node = node }) }
    table.insert(tape.nodes, node)
    sizes.declare(tape, node.results[1], shape)
    return node.results[1]
  end
  local node = { op = intrinsics.infer, args = { op, {} }, results = { {} } }
  for i = 1, #op.args do
    node.args[2][i] = numbers.map(moth.map(args[i], blank), numbers.argument, tape)
  end
  for i, each in ipairs(described) do
    node.results[1][i] = form.value({ shape = each.shape, dtype = each.dtype, device = "meta", node = node })
  end
  table.insert(tape.nodes, node)
  sizes.follow(tape, node)
  return node.results[1]
end

--- Makes the shapes that `op:infer` has given dynamic. Most callers only check a call, so that waits until one is read.
---@param op moth.Op
---@param described any
---@return any
local function on_infer(op, described, ...)
  local tape, args, depends = current()[1], { ... }, false
  for i = 1, tape and #op.args or 0 do
    depends = depends or not rawequal(numbers.map(args[i], plain), args[i]) and type(args[i]) ~= "number"
    moth.map(args[i], function(t) depends = depends or sizes.probe_of(t) ~= nil end)
  end
  if not depends or type(described) ~= "table" then return described end
  local list, lazy, values = described.shape and { described } or described, {}, nil
  for i, each in ipairs(list) do
    lazy[i] = setmetatable({ dtype = each.dtype, device = each.device }, {
      __index = function(self, field)
        if field ~= "shape" then return nil end
        values = values or inferred(tape, op, args, list)
        self.shape = { unpack(tape.probes[values[i]] and shape_of(tape, values[i]) or each.shape) }
        return self.shape
      end,
    })
  end
  return described.shape and lazy[1] or lazy
end

--- Lets the tensors of a tape have dynamic sizes, until `sizes.close`.
---@param tape table
function sizes.open(tape)
  tapes[tape.serial], tape.shapes, tensor.sizes, ops.on_infer = tape, {}, sizes, on_infer
end

---@param tape moth.Tape
function sizes.close(tape)
  tapes[tape.serial] = nil
  retire()
end

--- The innermost tape that has dynamic sizes, and gets the ops which are called now.
---@return moth.SizedTape?
function sizes.tape() return tensor.sizes and current()[1] end

return sizes
