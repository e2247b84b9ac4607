--- Translates a graph by running it on meta tensors, under a mode that emits nodes for each op. So composites are split
--- as they always are, with dynamic sizes as tracers on a tape of the translation's own.
---
--- ONNX has no views or writes. A write gives the **base** of a view a new value, and each view of that base is
--- computed again when it is next read.
local arithmetic = require("moth.onnx.export.arithmetic")
local blocks = require("moth.internal.blocks")
local composites = require("moth.internal.handler_tables").composites
local errors = require("moth.internal.errors")
local form = require("moth.graph.form")
local moth = require("moth")
local native = require("moth.internal.native")
local numbers = require("moth.graph.numbers")
local onnx = require("moth.onnx.export.nodes")
local ops = require("moth.internal.ops")
local replay = require("moth.graph.replay")
local shapes = require("moth.onnx.export.shapes")
local sizes = require("moth.graph.sizes")
local translate_scan = require("moth.onnx.export.scan")
local translations = require("moth.onnx.export.ops")

jit.off(true, true)

--- What is known of a tensor's elements.
---@class moth.onnx.Place
---@field value moth.onnx.Value
---@field first moth.onnx.Value before any write, which tells its sizes
---@field outside string? of a base that may not be written: what it is
---@field base moth.onnx.Place? of a view
---@field view (fun(base: moth.onnx.Value): moth.onnx.Value)? computes it from its base
---@field seen moth.onnx.Value? the value of the base that `value` is from
---@field is_arranged boolean? it may not be contiguous
---@field may_overlap boolean? two of its elements may be one of the base
---@field shape (integer|string|false)[]? of one that has views
---@field is_unsure boolean? it may be a copy at other sizes

---@class moth.onnx.Translation: moth.SizedTape
---@field mode moth.Mode
---@field places table<moth.GraphValue, moth.onnx.Place>
---@field constants table<moth.Tensor, moth.Tensor> the stand-ins of captured tensors
---@field names table<moth.GraphValue, string> of the inputs' dynamic sizes
---@field computed table<moth.GraphValue, any> the numbers that the present scope has
---@field checks moth.onnx.Value[] zeros that the present scope must compute
local Translation = {}
Translation.__index = Translation

--- Calls `fn` with no mode on.
local function isolated(fn, ...)
  local stack, depth = native.enter_backend()
  return blocks.run(stack, depth, nil, fn, ...)
end

--- Calls a factory, whose result must outlast the scope of a composite.
local function made(factory, ...) return (isolated(moth.unscoped, factory, ...)) end

--- Calls `fn` so that its ops are translated.
function Translation:inside(fn, ...) return isolated(moth.with, self.mode, fn, ...) end

--- A meta tensor that stands for a value.
---@param value moth.onnx.Value
---@param shape any[] with tracers among them
---@param outside string?
---@return moth.Tensor
function Translation:stand_in(value, shape, outside)
  local t = made(moth.empty, numbers.map(shape, numbers.plain), { dtype = value.dtype, device = "meta" })
  self.values[t] = form.value_like(t)
  sizes.declare(self, self.values[t], shape)
  self.places[self.values[t]] = { value = value, first = value, outside = outside }
  return t
end

--- The stand-in of a tensor. One that is none yet is a constant.
---@param t moth.Tensor
---@return moth.Tensor
function Translation:adopted(t)
  if self.values[t] then return t end
  if not self.constants[t] then
    local value = form.is_plain(t) and t:device() ~= "meta" and onnx.value({ data = t }, t:dtype())
      or onnx.refuse("it uses a captured tensor that is sparse, a wrapper's or on meta", t:dtype())
    self.constants[t] = self:stand_in(value, t:shape(), "a captured tensor")
  end
  return self.constants[t]
end

local UNSURE = "whether a write reaches a reshaped tensor depends on the sizes; trace with no dynamic size below 2"

--- The value that a tensor has now.
---@param t moth.Tensor
---@return moth.onnx.Value
function Translation:read(t)
  local own = self.values[self:adopted(t)]
  local place = self.places[own]
  if place.base and place.seen ~= place.base.value then
    place.value = onnx.cast(place.is_unsure and onnx.refuse(UNSURE) or place.view(place.base.value), t:dtype())
    place.seen = place.base.value
  end
  return place.value:like({ shape = shapes.known(self, own, self.names) })
end

--- Gives a tensor the elements of another of its shape.
---@param t moth.Tensor
---@param source moth.Tensor
---@return moth.Tensor t
function Translation:write(t, source)
  local place, value = self.places[self.values[t]], onnx.cast(self:read(source), t:dtype())
  local base = place.base or place
  if base.outside then
    local reason = "it writes to %s, and an ONNX model changes nothing; write to a clone, and return that"
    table.insert(self.checks, onnx.refuse(reason:format(base.outside)))
  elseif place.base then
    local written = translations.put(base.value:like(base), place.view, value)
    base.value = onnx.cast(place.is_unsure and onnx.refuse(UNSURE) or written, t:dtype())
    place.seen = not place.may_overlap and base.value or nil
  end
  place.value = value
  return t
end

--- An argument as a rule takes it.
function Translation:argument(item)
  if moth.is_tensor(item) then return self:read(item) end
  if numbers.is_tracer(item) then return arithmetic.number(self, numbers.argument(item, self)) end
  if type(item) ~= "table" or getmetatable(item) then return item end
  local list = {}
  for i = 1, table.maxn(item) do
    list[i] = self:argument(item[i]) or false
  end
  return list
end

local KEEP_ORDER = { view = true, reshape = true, contiguous = true, squeeze = true, unsqueeze = true, detach = true }
local OVERLAP = { expand = true, unfold = true, as_strided = true }

--- The place of a view of `x`.
---@param name string of the op
---@param x moth.Tensor
---@param view fun(x: moth.onnx.Value): moth.onnx.Value
---@return table
function Translation:view_of(name, x, view)
  local own = self.values[x]
  local parent, known = self.places[own], { shape = shapes.known(self, own, self.names) }
  local place = { base = parent.base or parent, is_unsure = parent.is_unsure }
  parent.shape, place.seen = known.shape, place.base.value
  place.is_arranged, place.may_overlap = parent.is_arranged or not KEEP_ORDER[name], parent.may_overlap or OVERLAP[name]
  for dim, size in ipairs(parent.is_arranged and (name == "reshape" or name == "contiguous") and own.shape or {}) do
    place.is_unsure = place.is_unsure or size < 2 and type(known.shape[dim]) ~= "number"
  end
  function place.view(base) return view((parent.view and parent.view(base) or base):like(known)) end
  return place
end

--- Runs a call's shape rule, and gives its results their values by `rule`; returns nil if that declines.
---@param call moth.Call
---@param rule function
---@return any
function Translation:emit(call, rule)
  local op = call.op
  -- The shape rule of index_put would read a mask.
  local checked = op.name == "index_put" and setmetatable({ call[1] }, moth.op("clone")) or call --[[@as moth.Call]]
  local result, node = numbers.without_tracers(checked):forward(), { op = checked.op, args = {}, results = {} }
  local tensors = moth.is_tensor(result) and { result } or result
  for i = 1, checked.n do
    node.args[i] = numbers.map(moth.map(call[i], function(t) return self.values[t] end), numbers.argument, self)
  end
  for i, t in ipairs(tensors) do
    node.results[i] = form.value_like(t)
    node.results[i].node = node
  end
  shapes.follow(self, node)
  local out = { dtype = tensors[1]:dtype(), shape = shapes.known(self, node.results[1], self.names) }
  out.ndim = #out.shape
  local args = {}
  for i = 1, call.n do
    args[i] = self:argument(call[i])
  end
  local values = { rule(out, unpack(args, 1, call.n)) }
  if not values[1] then return nil end
  local function view(x) return rule(out, x, unpack(args, 2, call.n)) end
  for i, t in ipairs(tensors) do
    local is_view = op.returns[1].view_of and t:shares_storage(call[1])
    local place = is_view and self:view_of(op.name, call[1], view) or {}
    -- ONNX Runtime mistakes or crashes on some empty results, so one that no dynamic size affects is a constant.
    local is_empty = t:numel() == 0 and (op.name == "expand" or not is_view) and not self.probes[node.results[i]]
    local value = is_empty and onnx.Reshape({}, t:shape(), { allowzero = 1 }) or values[i] or values[1]
    place.value = onnx.cast(value, t:dtype())
    place.first = place.value
    self.values[t], self.places[node.results[i]] = node.results[i], place
  end
  return result
end

--- The ops that need more than a rule.
---@type table<string, function>
local SPECIAL = {}

function SPECIAL.tensor(translation, call)
  local function literal(plain)
    return moth.clone(translation:adopted(made(moth.tensor, plain[1], { dtype = plain[2] })))
  end
  return translation:inside(numbers.literal, call, literal)
end

function SPECIAL.copy_(translation, call)
  local x, source = call[1], call[2]
  return translation:write(
    x,
    translation:inside(function()
      if not moth.is_tensor(source) then return moth.full(x:shape(), source, { dtype = x:dtype() }) end
      return source:expand(x:shape())
    end)
  )
end
SPECIAL.fill_ = SPECIAL.copy_

function SPECIAL.assert_all(translation, call)
  local holds = translation:read(translation:inside(function() return call[1]:all() end))
  table.insert(translation.checks, onnx.check(onnx.cast(holds, "bool"), call[2]))
  return translation:stand_in(holds, {})
end

---@param call moth.Call
---@return any
function Translation:handle(call)
  local op = call.op
  for i, arg in ipairs(op.args) do
    call[i] = arg.kind == "device" and "meta" or moth.map(call[i], function(t) return self:adopted(t) end)
  end
  if SPECIAL[op.full_name] then return SPECIAL[op.full_name](self, call) end
  if op.functional then
    local pure = setmetatable({ unpack(call, 1, call.n) }, ops.by_id[op.functional]) --[[@as moth.Call]]
    return self:write(call[1], self:inside(pure.forward, pure))
  end
  local rule = translations.rule_for(op)
  local result = rule and self:emit(call, rule)
  if result then return result end
  for _, t in ipairs(op.tags.composite and not composites.by_op[op.id] and call:tensors() or {}) do
    if self.probes[self.values[t]] then errors.raise("a native composite cannot take dynamic sizes") end
  end
  if not op.tags.composite then errors.raise("it has no translation") end
  return (call:decompose())
end

--- Runs `fn`, which gives the outputs of a scope, and makes those depend on the checks that it has added.
---@param scope moth.onnx.Scope
---@param fn fun(): moth.onnx.Value[]
function Translation:in_scope(scope, fn)
  local outer, known, computed, checks, first = onnx.scope, self.known, self.computed, self.checks, #self.nodes + 1
  onnx.scope, self.checks = scope, {}
  self.known, self.computed = setmetatable({}, { __index = known }), setmetatable({}, { __index = computed })
  scope.outputs = fn()
  local zero
  for i = first, #self.nodes do
    self.checks[#self.checks + 1] = arithmetic.guard(self, self.nodes[i])
  end
  for i = #self.nodes, first, -1 do
    self.nodes[i] = nil
  end
  for _, check in ipairs(self.checks) do
    zero = zero and zero + check or check
  end
  for i, output in ipairs(scope.outputs) do
    local tied = zero and (i == 1 or not outer) and onnx.Gather(onnx.Unsqueeze(output, { 0 }), zero) or output
    scope.outputs[i] = onnx.Identity(onnx.cast(tied, output.dtype)):like(output)
  end
  onnx.scope, self.known, self.computed, self.checks = outer, known, computed, checks
end

--- Runs a graph on stand-ins. A node that fails gets results that are refused, so that the others are still tried.
---@param graph moth.Graph
---@param inputs any[]
---@return any[] outputs
function Translation:run(graph, inputs)
  return replay.op_by_op(graph, inputs, function(_, node, args)
    onnx.origin = (node.source and node.source .. ": " or "") .. node.op.name
    args = moth.map(args, function(t) return sizes.Blank:is(t) and t or self:adopted(t) end)
    -- All stand-ins are on one device, but a move is no view.
    if node.op.full_name == "to.device" and node.results[1].device ~= node.args[1].device then args[4] = true end
    if node.op.is_scan then return translate_scan(self, unpack(args, 1, 4)) end
    if node.op.is_intrinsic then return replay.node(graph, node, args) end
    local ok, result = pcall(replay.node, graph, node, args)
    if ok then return result end
    local refusal = onnx.refuse(tostring(result):match("[^\n]*"):match(".*:%d+: (.*)") or tostring(result))
    moth.map(args, function(t) table.insert(refusal.node.inputs, self:read(t)) end)
    table.insert(self.checks, refusal)
    result = form.map(node.results, function(value)
      if not value.shape then errors.raise("ONNX cannot hold an op of the graph: %s", refusal.node.refusal) end
      return self:stand_in(refusal:output(1, value.dtype), value.shape)
    end)
    return #node.op.returns == 1 and result[1] or result
  end)
end

--- A number input of a graph that a file has held has no example, so it gets one that passes the guard of its kind.
local function example_for(graph, input)
  for _, node in ipairs(input.example and {} or graph.nodes) do
    local whole = node.op.full_name == "@check" and node.args[2] == 1 and node.args[1].node
    if whole and whole.op.name == "whole" and whole.args[1] == input then return 1 end
  end
  return input.example or 0.5
end

--- Makes the model's inputs, and returns their stand-ins. The probes are those that a trace takes.
---@param graph moth.Graph
---@param main moth.onnx.Scope
---@return any[]
function Translation:inputs(graph, main)
  local stand_ins, named, count = {}, {}, 0
  for i, input in ipairs(graph.inputs) do
    local value, shape = onnx.value({}, input.dtype or "float64"), { unpack(input.shape or {}) }
    stand_ins[i] = self:stand_in(value, shape, "the input " .. graph.input_names[i])
    local own = self.values[stand_ins[i]]
    for dim, size in ipairs(shape) do
      local name = input.dynamic and input.dynamic[dim]
      if name and not named[name] then
        count = count + 1
        named[name] = sizes.read(self, "size", { own, dim }, size, size + math.max(size, 1) * 12 * count ^ 2)
        self.names[numbers.argument(named[name], self)] = name
      elseif name then
        numbers.check(sizes.read(self, "size", { own, dim }, size, 0) - named[name], 0, name .. " must have one size")
      end
      shape[dim] = name and named[name] or size
    end
    sizes.declare(self, own, shape)
    main.inputs[i] = self:read(stand_ins[i])
    if input.number then
      local number = form.value({ number = true, example = example_for(graph, input) })
      stand_ins[i], self.computed[number] = numbers.tracer(self, number), value
    end
  end
  return stand_ins
end

--- The nodes of a graph, as a scope.
---@param graph moth.Graph
---@return moth.onnx.Scope
return function(graph)
  local self = setmetatable({ nodes = {}, values = {}, places = {}, constants = {}, names = {} }, Translation)
  self.mode = moth.mode({ name = "onnx", fallback = function(_, call) return self:handle(call) end })
  self.keys, onnx.scope = { [self.mode] = true }, false
  local main = { inputs = {} }
  numbers.open(self)
  sizes.open(self)
  local ok, raised = errors.try(self.inside, self, self.in_scope, self, main, function()
    local outputs, values = self:run(graph:optimize(), self:inputs(graph, main)), {}
    for i = 1, #graph.outputs do
      local output = self:argument(outputs[i])
      onnx.origin = "the output " .. graph.output_names[i]
      if type(output) == "string" then output = onnx.refuse("it is a string") end
      values[i] = moth.is_tensor(outputs[i]) and output
        or onnx.cast(output, type(output) == "boolean" and "bool" or "float64"):like({ shape = {} })
    end
    return values
  end)
  sizes.close(self)
  numbers.close(self)
  if not ok then errors.rethrow(raised) end
  return main
end
