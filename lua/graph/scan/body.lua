--- Records the body of a scan. The recorder is a mode, so it lies above the transforms around the scan, and takes their
--- tensors as captured ones; those inside the function reach it as plain ops.
---
--- A **rehearsal** runs no kernel and draws nothing: its tensors are **placeholders**, whose elements mean nothing, and
--- which are freed at its end. Otherwise the recorder forwards each call, as a step of the loop.
---
--- A rehearsal may have a **guide**, which is a body that it will probably repeat. While its calls match the guide's
--- nodes, it shares those and their values, and so neither checks the calls nor builds anything.
local Graph = require("moth.graph.graph")
local build = require("moth.graph.build")
local dispatch = require("moth.internal.dispatch")
local errors = require("moth.internal.errors")
local form = require("moth.graph.form")
local handler_tables = require("moth.internal.handler_tables")
local held = require("moth.internal.held")
local loops = require("moth.graph.scan.loop")
local metadata = require("moth.wrappers.autograd.metadata")
local moth = require("moth")
local native = require("moth.internal.native")
local new_table = require("table.new")
local numbers = require("moth.graph.numbers")
local sameness = require("moth.graph.scan.sameness")
local sizes = require("moth.graph.sizes")
local tensor = require("moth.internal.tensor")
local transform = require("moth.internal.call").transform

jit.off(true, true)

local getmetatable, type, rawequal, maxn, Tensor = getmetatable, type, rawequal, table.maxn, native.Tensor
local is_tensor, placeholder, signature = tensor.is_tensor, native.placeholder, metadata.signature
local repeats, node_repeats, is_alike = sameness.repeats, sameness.node_repeats, sameness.is_alike

---@class moth.BodyRecorder: moth.SizedTape
---@field mode moth.Mode
---@field inputs moth.GraphValue[] the carries and the rows
---@field outputs moth.GraphValue[]
---@field captured moth.Tensor[]
---@field captured_values moth.GraphValue[]
---@field tracers moth.Tracer[] that it has captured
---@field tracer_values moth.GraphValue[]
---@field literals table<moth.Tensor, table> the arguments of each captured tensor that `moth.tensor` made
---@field originals table<moth.Tensor, moth.Tensor>? for the inputs of a step; nil in a rehearsal
---@field placeholders moth.Tensor[]
---@field grad_enabled boolean
---@field guide moth.Graph|false until the first node that differs from its own
---@field earlier moth.BodyRecorder|false the run that this one must repeat
---@field twins table<moth.GraphValue, moth.GraphValue> the values of that run
---@field compared integer how many nodes are known to repeat it
local Recorder = { tracers = {}, tracer_values = {}, literals = {} } -- a run gets its own when it first adds to one
Recorder.__index = Recorder

local body = {}

local CAPTURED = "a tensor that it has captured"

-- Comparing two runs

---@param what string
local function differs(what)
  errors.raise(
    "scan: the function must do the same at every step, but %s when it ran again; put what changes in the carry or "
      .. "the xs",
    what
  )
end

--- Raises unless the nodes so far repeat those of the earlier run.
function Recorder:compare()
  for i = self.compared + 1, #self.nodes do
    local node, earlier = self.nodes[i], self.earlier.nodes[i]
    if node ~= earlier and not node_repeats(node, earlier, self.twins) then
      if earlier and earlier.op == node.op then differs(node.op.name .. " got other numbers or tensors") end
      differs(("it called %s in place of %s"):format(node.op.name, earlier and earlier.op.name or "nothing"))
    end
  end
  self.compared = #self.nodes
end

-- What the function does without an op

---@param name string
local function refuse_read(name)
  errors.raise("%s: cannot read a tensor's elements inside scan, whose function does not run at each step", name)
end

--- Whether the function itself is running, rather than a key below the recorder or another coroutine.
---@return boolean
function Recorder:is_on()
  for _, number in ipairs({ native.included() }) do
    if handler_tables.all[number].key == self.mode then return true end
  end
  return false
end

function Recorder:on_data()
  if self:is_on() then refuse_read("data") end
end

function Recorder:on_grad()
  if self:is_on() then errors.raise("scan: the function cannot use backward or a .grad; use moth.grad inside it") end
end

function Recorder:on_unrepeatable(_, what)
  if self:is_on() then errors.raise("scan: its steps run no Lua, but the function %s", what) end
end

function Recorder:on_alias(t, alias)
  if self.values[t] then
    self.values[alias] = self.values[t]
    if self.originals then self.originals[alias] = self.originals[t] end
  end
end

function Recorder.on_native_call(_) end

-- Values

--- The value of a tensor. One that the function has not made is captured.
---@param t moth.Tensor
---@param self moth.BodyRecorder
---@return moth.GraphValue
local function value_of(t, self)
  local value = self.values[t]
  if value then return value end
  local position, earlier, code = #self.captured + 1, self.earlier, signature(t)
  local before = earlier and earlier.captured[position]
  local data = before and self.literals[t]
  if earlier and (before == t or data and repeats(data, earlier.literals[before], self.twins)) then
    value = earlier.captured_values[position]
  elseif self.guide and not earlier then
    local known = self.guide.inputs[#self.inputs + position]
    if known and code > 0 and known.signature == code then value = known end
  end
  if not value then
    value = form.value({ shape = native.shape(t), dtype = t:dtype(), device = t:device(), is_captured = true })
    value.outside, value.signature = CAPTURED, code
  end
  self.values[t], self.captured[position], self.captured_values[position] = value, t, value
  if self.shapes then self.probes[value] = sizes.probe_of(t) end
  return value
end

---@param tracer moth.Tracer
---@return moth.GraphValue
function Recorder:capture(tracer)
  for i, known in ipairs(self.tracers) do
    if rawequal(known, tracer) then return self.tracer_values[i] end
  end
  local position, value = #self.tracers + 1, form.value({ number = true, example = numbers.plain(tracer) })
  self.tracers, self.tracer_values = loops.joined(self.tracers, { tracer }), loops.joined(self.tracer_values, { value })
  self.probes[value] = numbers.probe(tracer)
  if self.earlier and rawequal(self.earlier.tracers[position], tracer) then
    self.twins[value] = self.earlier.tracer_values[position]
  end
  return value
end

--- A new placeholder.
---@param like moth.Description|moth.GraphValue
---@return moth.Tensor
function Recorder:placeholder(like)
  local t = placeholder(like.shape, like.dtype, like.device)
  self.placeholders[#self.placeholders + 1] = t
  return t
end

-- Running a call

--- A placeholder in place of a captured tensor, of which a view is to be taken.
---@param t moth.Tensor
---@param self moth.BodyRecorder
---@return moth.Tensor
local function own(t, self) return self.values[t].is_captured and self:placeholder(self.values[t]) or t end

--- Placeholders in place of descriptions, which may be in lists.
---@param described any
---@return any
function Recorder:placeholders_for(described)
  if type(described) ~= "table" then return described end
  if described.shape then return (self:placeholder(described)) end
  for i = 1, table.maxn(described) do
    described[i] = self:placeholders_for(described[i])
  end
  return described
end

--- Checks a call, and describes its results. Only a step can check the values that `index_put` has for a mask.
---@param call moth.Call
---@return any
local function describe(call)
  local op = call.op
  for _, index in ipairs((op.name == "index_put" or op.name == "index_put_") and call[2] or {}) do
    if index and index:dtype() == "bool" then
      return { shape = native.shape(call[1]), dtype = call[1]:dtype(), device = call[1]:device() }
    end
  end
  local described, device = native.infer(op.id, unpack(call, 1, op.arg_count))
  return described or require("moth.internal.infer")(op, device, unpack(call, 1, op.arg_count))
end

--- Checks a call and makes its results, without running a kernel. A view is taken, so that it shares its storage.
---@param call moth.Call without tracers
---@return any result
---@return moth.Call call with the tensors that the result may be a view of
function Recorder:rehearse(call)
  local op = call.op
  if op.is_scan then return self:placeholders_for(call[1]:describe(call[2])), call end
  if op.gives_view and op.returns_tensor or op.name == "detach" then
    call = transform(call, own, self)
    local stack, depth = native.enter_backend()
    local ok, view = errors.try(dispatch.forward, call)
    native.leave(stack, depth)
    if not ok then errors.rethrow(view) end
    self.placeholders[#self.placeholders + 1] = view
    return view, call
  end
  local described = describe(call)
  for _, i in ipairs(op.written_args or {}) do
    moth.map(call[i], native.count_write)
  end
  if op.result_count == 1 then
    return op.returned_args[1] and call[op.returned_args[1]] or self:placeholders_for(described), call
  end
  for i = 1, op.result_count do
    described[i] = op.returned_args[i] and call[op.returned_args[i]] or self:placeholders_for(described[i])
  end
  return described, call
end

---@param t moth.Tensor
---@param self moth.BodyRecorder
---@return moth.Tensor
local function original(t, self) return self.originals[t] or t end

--- The value of a result.
---@param t moth.Tensor
---@param self moth.BodyRecorder
---@param node moth.GraphNode
---@return moth.GraphValue
local function made(t, self, node)
  self.values[t] = form.value({ shape = native.shape(t), dtype = t:dtype(), device = t:device(), node = node })
  return self.values[t]
end

--- Makes the tensor of `moth.tensor`, as a copy of one that is captured.
---@param call moth.Call
---@return moth.Tensor
function Recorder:literal(call)
  local data = moth.map(call[1], function() refuse_read("tensor") end)
  local function make(plain)
    local t = moth.without(self.mode, plain.forward, plain):keep()
    self.literals = rawget(self, "literals") or {}
    self.literals[t] = { plain[1], plain[2], plain[3] }
    return (t:clone())
  end
  call[1] = data
  return (moth.with(self.mode, numbers.literal, call, make))
end

--- Whether a rehearsal records a composite's parts. It does for a random one, since a derivative keeps the draws and
--- runs the rest again. A wrapper may have its own meaning for the whole.
---@param call moth.Call
---@return boolean
local function is_split(call)
  for _, t in ipairs(call:tensors()) do
    if not metadata.is_ordinary(t) then return false end
  end
  return (call.op.tags.random or build.has_parts(call)) and not call.op:has_derivative()
end

---@param call moth.Call
---@return any
function Recorder:record(call)
  local op = call.op
  if op.name == "tensor" then return (self:literal(call)) end
  if build.is_read(call) then refuse_read(op.name) end
  if op.tags.composite and not self.originals and is_split(call) then return (call:decompose()) end

  local args, has_cdata = { unpack(call, 1, op.arg_count) }, false
  for i = 1, op.arg_count do
    local arg = args[i]
    if is_tensor(arg) then
      args[i] = value_of(arg, self)
    elseif type(arg) == "table" or type(arg) == "cdata" then
      args[i], has_cdata = numbers.map(transform(arg, value_of, self), numbers.argument, self), true
    end
  end
  local node = { op = false, args = false, results = false, no_grad = false } -- see Note [Table templates]
  node.op, node.args, node.results, node.no_grad = op, args, {}, self.grad_enabled and not native.is_grad_enabled()
  for _, value in ipairs(form.written(node)) do
    if op.name:find("^resize_") then call:error("cannot change a shape inside scan; make a new tensor") end
    if value.outside then
      call:error("the function of a scan cannot write to %s; clone it, and return what changes", value.outside)
    end
  end

  local result, ran
  if self.originals then
    ran = transform(call, original, self)
    result = ran:forward()
  else
    result, ran = self:rehearse(has_cdata and numbers.without_tracers(call) or call)
  end
  if has_cdata then numbers.guard_dtype(call, result) end
  for i, returned in ipairs(op.returns) do
    local each, source = op.result_count == 1 and result or result[i], returned.view_of
    node.results[i] = op.returned_args[i] and args[source] or transform(each, made, self, node)
    local outside = source and form.is_value(args[source]) and args[source].outside
    for _, t in ipairs(outside and (is_tensor(each) and { each } or each) or {}) do
      local is_view = rawget(t, "_handlers") and op.tags.view or t:shares_storage(ran[source])
      self.values[t].outside = is_view and outside or nil
    end
  end
  self.nodes[#self.nodes + 1], self.guide = node, false
  if self.shapes then sizes.follow(self, node) end
  if self.earlier then self:compare() end
  return result
end

-- Following a guide

--- Whether the first `count` arguments of a call, or items of a list, are those that a node of the guide has.
---@param self moth.BodyRecorder
---@param given any[]
---@param wanted any[]
---@param count integer
---@return boolean
local function matches(self, given, wanted, count)
  for i = 1, count do
    local item, other = given[i], wanted[i]
    if type(item) ~= "table" then
      if not rawequal(item, other) or rawequal(item, 0) and 1 / item ~= 1 / other then return false end
    elseif getmetatable(item) == Tensor then
      if not rawequal(self.values[item] or value_of(item, self), other) then return false end
    elseif getmetatable(item) or type(other) ~= "table" or getmetatable(other) then
      if not rawequal(item, other) then return false end
    elseif not (maxn(item) == maxn(other) and matches(self, item, other, maxn(item))) then
      return false
    end
  end
  return true
end

--- Gives each tensor among a call's results the value that a node has in its place.
---@param values table<moth.Tensor, moth.GraphValue>
---@param results any[]
---@param wanted any[]
local function adopt(values, results, wanted)
  for i = 1, maxn(wanted) do
    if is_tensor(results[i]) then
      values[results[i]] = wanted[i]
    elseif results[i] then
      adopt(values, results[i], wanted[i])
    end
  end
end

--- Takes the guide's next node for a call that matches it, and records any other. A library's op is never taken, as its
--- shape rule may change, nor is a random composite, which is whole only while it has a library's derivative.
---@param mode moth.Mode|{ recorder: moth.BodyRecorder }
---@param call moth.Call
---@return any
local function handle(mode, call)
  local self, op = mode.recorder, getmetatable(call)
  local open = held.is_in_use and held.opener(call) -- the body has the parts of a compound
  if open then return (moth.with(mode, open)) end
  local position = #self.nodes + 1
  local node = self.guide and self.guide.nodes[position]
  if
    not (node and node.op == op and op.is_builtin)
    or op.is_composite and op.tags.random
    or node.no_grad ~= (self.grad_enabled and not native.is_grad_enabled())
    or not matches(self, call, node.args, op.arg_count)
  then
    return (self:record(call))
  end
  self.nodes[position] = node
  if op.returns_new_tensor and not (op.gives_view or op.name == "detach") then
    local t = self:placeholder(node.results[1])
    self.values[t] = node.results[1]
    return t
  end
  local result = self:rehearse(call)
  adopt(self.values, op.result_count == 1 and { result } or result, node.results)
  return result
end

-- Running the function

--- The modes of runs that have ended. Making one costs as much as following several ops.
---@type moth.Mode[]
local spare_modes = {}

---@param self moth.BodyRecorder
---@param fn fun(inputs: moth.Tensor[]): moth.Tensor[]
---@param inputs moth.Tensor[]
---@return moth.Tensor[]
local function run(self, fn, inputs)
  local outputs = moth.with(self.mode, fn, inputs)
  for i, t in ipairs(outputs) do
    tensor.reject(t, "scan")
    self.outputs[i], outputs[i] = value_of(t, self), self.originals and original(t, self) or t
  end
  if not self.earlier then return outputs end
  self:compare()
  local missing = self.earlier.nodes[#self.nodes + 1]
  if missing then differs("it left out " .. missing.op.name) end
  if not repeats(self.outputs, self.earlier.outputs, self.twins) then differs("it returned other tensors") end
  return outputs
end

--- How a run gets a tensor: a step gets `tensor`, and a rehearsal a placeholder with the rest.
---@class moth.BodyInput
---@field tensor moth.Tensor
---@field shape any[]
---@field dtype string
---@field device string
---@field role string
---@field signature integer of a carry; see wrappers/autograd/metadata.lua

--- Runs `fn` on a flat list of inputs. Returns the recording and, for a step, the flat outputs.
---@param fn fun(inputs: moth.Tensor[]): moth.Tensor[]
---@param given moth.BodyInput[]
---@param placeholders moth.Tensor[]? gets those of a rehearsal; nil for a step
---@param earlier moth.BodyRecorder? what it must repeat
---@param guide moth.Graph? whose first inputs are like `given`
---@return moth.BodyRecorder
---@return moth.Tensor[]
local function record(fn, given, placeholders, earlier, guide)
  local is_step, length = not placeholders, guide and #guide.nodes or 0
  local self = setmetatable(new_table(0, 16), Recorder)
  self.nodes, self.values = new_table(length, 0), new_table(0, guide and length + #guide.inputs or 0)
  self.inputs, self.outputs, self.captured, self.captured_values = new_table(#given, 0), new_table(#given, 0), {}, {}
  self.placeholders, self.grad_enabled = placeholders or {}, native.is_grad_enabled()
  self.earlier, self.guide, self.twins, self.compared = earlier or false, guide or false, {}, 0
  self.mode = table.remove(spare_modes) or moth.mode({ name = "scan", fallback = handle })
  self.mode.recorder, getmetatable(self.mode).rehearses = self, not is_step
  numbers.open(self)
  if is_step then
    self.originals = {}
  elseif sizes.tape() then
    self.outer, self.keys = sizes.tape(), { [self.mode] = true }
    sizes.open(self)
  end
  local inputs, shared = new_table(#given, 0), earlier or guide
  for i, each in ipairs(given) do
    local value = shared and shared.inputs[i]
    if not value then
      value = form.value({ shape = numbers.map(each.shape, numbers.plain), dtype = each.dtype, device = each.device })
      value.outside = each.role
    end
    inputs[i] = is_step and tensor.alias(each.tensor) or self:placeholder(value)
    self.inputs[i], self.values[inputs[i]] = value, value
    if is_step then self.originals[inputs[i]] = each.tensor end
    if self.outer then sizes.declare(self, value, each.shape) end
  end
  tensor.watchers[self], tensor.is_watched = true, true
  local ok, outputs = errors.try(run, self, fn, inputs)
  tensor.watchers[self], self.mode.recorder, spare_modes[#spare_modes + 1] = nil, nil, self.mode
  if self.outer then sizes.close(self) end
  numbers.close(self)
  if not ok then errors.rethrow(outputs) end
  return self, outputs
end

--- Runs `fn` as a step of the loop, on the inputs' tensors. Returns the recording and the flat outputs.
---@param fn fun(inputs: moth.Tensor[]): moth.Tensor[]
---@param given moth.BodyInput[]
---@param earlier moth.BodyRecorder? what it must repeat
---@return moth.BodyRecorder
---@return moth.Tensor[]
function body.step(fn, given, earlier) return record(fn, given, nil, earlier) end

--- Records twice, to check that `fn` repeats itself. With dynamic sizes, each node must be followed at the probes.
---@return moth.BodyRecorder
local function record_twice(fn, given, placeholders, _, guide)
  local first = record(fn, given, placeholders, nil, guide)
  return (record(fn, given, placeholders, first, not tensor.sizes and (first.guide or body.graph(first)) or nil))
end

---@param recorder function `record` or `record_twice`
---@param guide moth.Graph?
---@return moth.BodyRecorder
local function rehearse(recorder, fn, given, guide)
  local placeholders = new_table(guide and 2 * (#guide.inputs + #guide.nodes) or 0, 0)
  local ok, recording = errors.try(recorder, fn, given, placeholders, nil, guide)
  for i = 1, #placeholders do
    native.free(placeholders[i]._handle)
  end
  if not ok then errors.rethrow(recording) end
  return recording
end

--- Rehearses `fn` once.
---@param fn fun(inputs: moth.Tensor[]): moth.Tensor[]
---@param given moth.BodyInput[]
---@return moth.BodyRecorder
function body.rehearse(fn, given) return (rehearse(record, fn, given)) end

--- The body of a recording, whose further inputs are its `captured` and its `tracers`.
---@param recording moth.BodyRecorder
---@return moth.Graph
function body.graph(recording)
  local inputs = loops.joined(recording.inputs, recording.captured_values, recording.tracer_values)
  return Graph.new({ inputs = inputs, nodes = recording.nodes, outputs = recording.outputs })
end

--- The probes of a recording's outputs; nil unless it was made inside a trace with dynamic sizes.
---@param recording moth.BodyRecorder
---@return integer[][]?
function body.probes(recording)
  return recording.outer
    and form.map(recording.outputs, function(value) return recording.probes[value] or value.shape end)
end

local MOST_KNOWN = 16

--- The loops that were recorded last, the latest first. They hold no tensors, and spare a call its planning.
---@type moth.Loop[]
local known = {}

--- The latest known loop whose function starts at this line, and whose carries and rows are like these.
---@param line integer
---@param given moth.BodyInput[]
---@param carries integer
---@return moth.Loop?
local function likeliest(line, given, carries)
  for _, loop in ipairs(known) do
    local fits = loop.line == line and loop.carries == carries and loop.xs == #given - carries
    for i = 1, fits and #given or 0 do
      fits = fits and is_alike(given[i], loop.body.inputs[i])
    end
    if fits then return loop end
  end
end

--- Whether a recording is the whole of its guide, and no more.
---@param self moth.BodyRecorder
---@param guide moth.Graph
---@return boolean
local function is_whole(self, guide)
  if self.guide ~= guide or #self.nodes ~= #guide.nodes then return false end
  return #self.inputs + #self.captured == #guide.inputs and repeats(self.outputs, guide.outputs, self.twins)
end

--- Rehearses a script's function twice, and returns its loop and its recording.
---@param fn fun(inputs: moth.Tensor[]): moth.Tensor[]
---@param given moth.BodyInput[]
---@param carries integer
---@param line integer where the script's function starts, which is only a hint
---@return moth.Loop
---@return moth.BodyRecorder
function body.loop(fn, given, carries, line)
  local loop = not tensor.sizes and likeliest(line, given, carries) or nil
  local recording = rehearse(record_twice, fn, given, loop and loop.body)
  local is_new = not (loop and is_whole(recording, loop.body))
  if is_new or not loop then
    loop = loops.new(body.graph(recording), carries, #given - carries, false)
    loop.output_probes = body.probes(recording)
    if loop.output_probes then return loop, recording end
  end
  for i, other in ipairs(known) do
    if other == loop or is_new and sameness.is_same(loop, other) then
      loop = table.remove(known, i)
      break
    end
  end
  table.insert(known, 1, loop)
  loop.line, known[MOST_KNOWN + 1] = line, nil
  return loop, recording
end

--- How a run gets the carries, a row of each of the xs, and any tensors that are the same at each step.
---@param carries moth.Tensor[]
---@param xs moth.Tensor[]
---@param others moth.Tensor[]
---@return moth.BodyInput[]
function body.inputs(carries, xs, others)
  local given = loops.joined(carries, xs, others) ---@type any[]
  for i, t in ipairs(given) do
    local is_row, shape = i > #carries and i <= #carries + #xs, t:shape()
    if is_row then table.remove(shape, 1) end
    local role = is_row and "its x" or i <= #carries and "its carry" or CAPTURED
    given[i] =
      { tensor = t, shape = shape, dtype = t:dtype(), device = t:device(), role = role, signature = signature(t) }
  end
  return given
end

return body
