--- The op behind `moth.scan`, which runs a loop (see loop.lua) natively. Autograd, `vmap` and `trace` handle it whole.
--- No script can name it, and no other key gets it: under those, the loop's ops are called one by one.
local Graph = require("moth.graph.graph")
local autograd = require("moth.wrappers.autograd")
local body = require("moth.graph.scan.body")
local errors = require("moth.internal.errors")
local form = require("moth.graph.form")
local handler_tables = require("moth.internal.handler_tables")
local is_ordinary = require("moth.wrappers.autograd.metadata").is_ordinary
local loops = require("moth.graph.scan.loop")
local moth = require("moth")
local native = require("moth.internal.native")
local numbers = require("moth.graph.numbers")
local ops = require("moth.internal.ops")
local replay = require("moth.graph.replay")

jit.off(true, true)

local joined, split = loops.joined, loops.split

local scan = {}

-- Step by step

--- The ops of the steps that are left, one by one.
---@param loop moth.Loop
---@param count integer
---@param inputs moth.Tensor[] with the carries that the steps so far have given
---@param captured_numbers any[]
---@param rows moth.Tensor[][] the other outputs of those steps
---@return moth.Tensor[]
function scan.unrolled(loop, count, inputs, captured_numbers, rows)
  local carries, xs, captured = split(inputs, loop.carries, loop.xs)
  for step = #rows + 1, count do
    local position, given = loop.reverse and count + 1 - step or step, {}
    for i, x in ipairs(xs) do
      given[i] = x:select(1, position)
    end
    local outputs = replay.op_by_op(loop.body, joined(carries, given, captured, captured_numbers))
    carries, rows[position] = split(outputs, loop.carries)
  end
  for i = 1, #loop.body.outputs - loop.carries do
    local column = {}
    for position = 1, count do
      column[position] = rows[position][i]
    end
    if count == 0 then errors.raise("scan: a graph needs at least one step to stack outputs or for a gradient") end
    carries[loop.carries + i] = moth.stack(column)
  end
  return carries
end

--- Whether a key would get the op that does not know it: any but those of autograd, `vmap` and `trace`. A rehearsal of
--- an outer scan hides the keys below it.
---@param inputs moth.Tensor[]
---@return boolean
function scan.is_watched(inputs)
  local included = { native.included() }
  for i = #included, 1, -1 do
    local handlers = handler_tables.all[included[i]]
    if handlers.rehearses then return false end
    local is_transform = handlers.kind == "level" and (handlers.key.recorder or handlers.name == "vmap")
    if not (is_transform or handlers.keeps_scans) then return true end
  end
  for _, t in ipairs(inputs) do
    if not (is_ordinary(t) and t:layout() == "strided") then return true end
  end
  return false
end

--- Raises if a count is a dynamic size, which only the native loop can take.
---@param count any
---@return integer
function scan.fixed(count)
  if numbers.tape_of(count) then
    errors.raise("scan: a mode or a wrapper must see each step, so their number cannot be a dynamic size")
  end
  return (numbers.plain(count))
end

-- Natively

--- The graph that takes a count and a loop's inputs, of any sizes, and only runs that loop.
---@param loop moth.Loop
---@return moth.Graph
local function runner_of(loop)
  local count, tensors, captured_numbers, results = form.value({ number = true }), {}, {}, {}
  for i, input in ipairs(loop.body.inputs) do
    local like = { number = input.number, dtype = input.dtype, device = input.device, shape = {}, dynamic = {} }
    for dim = 1, input.number and 0 or #input.shape + (i > loop.carries and i <= loop.carries + loop.xs and 1 or 0) do
      like.shape[dim], like.dynamic[dim] = 0, ""
    end
    table.insert(input.number and captured_numbers or tensors, form.value(like))
  end
  local node = { op = scan.op_of(loop), args = { loop, count, tensors, captured_numbers }, results = { results } }
  for i = 1, #loop.body.outputs do
    results[i] = form.value({ node = node })
  end
  return Graph.new({ inputs = joined({ count }, tensors, captured_numbers), nodes = { node }, outputs = results })
end

--- The kernel, on every backend. A body that no native program can hold runs from Lua.
---@param call moth.Call
---@return moth.Tensor[]
local function kernel(_, call)
  local loop, count, inputs, captured_numbers = unpack(call, 1, 4)
  loop.runner = loop.runner or runner_of(loop)
  local program = replay.program_of(loop.runner)
  local outputs = program and replay.natively(program, joined({ count }, inputs, captured_numbers))
  if outputs then return outputs end
  outputs = scan.unrolled(loop, count, inputs, captured_numbers, {})
  for i = 1, loop.carries do
    outputs[i] = outputs[i]:clone()
  end
  return outputs
end

local RULES = {
  vjp = { inputs = function(...) return require("moth.graph.scan.derivative").vjp(...) end },
  jvp = function(...) return require("moth.graph.scan.derivative").jvp(...) end,
  vmap = function(...) return require("moth.graph.scan.batching")(...) end,
}

---@param name string
---@param tags integer
---@return moth.Op
local function define(name, tags)
  local op = native.op(native.define(name .. "(Any loop, int count, Tensor[] inputs, Any numbers) -> Tensor[]", tags))
  ops.defined[op.id], op.is_builtin, op.is_scan, op.skips_zeros = op, true, true, true
  ops.by_id[op.id].entry = RULES
  handler_tables.each_backend(function(backend)
    backend.stacks[op.id] = { { handler = kernel, origin = kernel } }
    handler_tables.refresh(backend, op)
  end)
  op.name = "scan"
  return op
end

-- vmap batches a random op even where no argument is batched.
local PLAIN, RANDOM = define("moth::scan", 0), define("moth::random_scan", native.tag_names().random)

---@param loop moth.Loop
---@return moth.Op
function scan.op_of(loop) return loop.is_random and RANDOM or PLAIN end

--- Whether autograd, or a level of any depth, may differentiate by a tensor.
---@param t moth.Tensor
---@return boolean
local function is_tracked(t)
  if not t:is_floating_point() then return false end
  if t:requires_grad() or rawget(rawget(t, "_base") or t, "_shadows") then return true end
  return rawget(t, "_handlers") and is_tracked(t.inner --[[@as moth.Tensor]]) or false
end

---@param loop moth.Loop
---@param count any
---@param inputs moth.Tensor[]
---@param captured_numbers any[]
---@return moth.Tensor[]
local function call(loop, count, inputs, captured_numbers)
  local boxed = setmetatable({ loop, count, inputs, captured_numbers }, scan.op_of(loop)) --[[@as moth.Call]]
  return (boxed:forward())
end

--- Runs a loop, and returns the last carries and the stacked results.
---@param loop moth.Loop
---@param count any a number, or a dynamic size
---@param inputs moth.Tensor[]
---@param captured_numbers any[]
---@return moth.Tensor[]
function scan.run(loop, count, inputs, captured_numbers)
  if rawequal(count, 0) and not loop.output_probes then
    local results = loop:describe(0) ---@type any[]
    for i, each in ipairs(results) do
      results[i] = i <= loop.carries and inputs[i]
        or moth.zeros(each.shape, { dtype = each.dtype, device = each.device })
    end
    return results
  end
  if scan.is_watched(inputs) then return (scan.unrolled(loop, scan.fixed(count), inputs, captured_numbers, {})) end
  local needs, is_needed = {}, false
  for i, t in ipairs(moth.is_grad_enabled() and inputs or needs) do
    needs[i] = is_tracked(t)
    is_needed = is_needed or needs[i]
  end
  if not is_needed then return (call(loop, count, inputs, captured_numbers)) end
  local saving = require("moth.graph.scan.derivative").saving(loop, inputs, captured_numbers, needs)
  return (split(call(saving.loop, count, joined(inputs, saving.captured), saving.tracers), #loop.body.outputs))
end

--- A loop that is derived from another, with what it has captured.
---@alias moth.Variant { loop: moth.Loop, captured: moth.Tensor[], tracers: moth.Tracer[] }

--- Records a variant's body. Gradients are on, so that what the original has under `no_grad` is noted as such.
---@param carries moth.Tensor[]
---@param xs moth.Tensor[]
---@param others moth.Tensor[]
---@param reverse boolean
---@param fn fun(inputs: moth.Tensor[]): moth.Tensor[]
---@return moth.Variant
function scan.derive(carries, xs, others, reverse, fn)
  local recording = moth.with(autograd, body.rehearse, fn, body.inputs(carries, xs, others))
  local loop = loops.new(body.graph(recording):optimize(), #carries, #xs, reverse)
  loop.output_probes = body.probes(recording)
  return { loop = loop, captured = recording.captured, tracers = recording.tracers }
end

--- Runs a variant on the inputs that it was derived for.
---@param variant moth.Variant
---@param count any
---@param inputs moth.Tensor[]
---@return moth.Tensor[]
function scan.run_variant(variant, count, inputs)
  return (scan.run(variant.loop, count, joined(inputs, variant.captured), variant.tracers))
end

--- Runs the loop of a graph's node, whose sizes and numbers may be others than when it was recorded.
---@param loop moth.Loop
---@param count any
---@param inputs moth.Tensor[]
---@param captured_numbers any[]
---@return moth.Tensor[]
function scan.replay(loop, count, inputs, captured_numbers)
  local carries, xs, others = split(inputs, loop.carries, loop.xs)
  local fitted = loop:variant("fitted", inputs, captured_numbers, function()
    return scan.derive(
      carries,
      xs,
      others,
      loop.reverse,
      function(given) return (replay.op_by_op(loop.body, joined(given, captured_numbers))) end
    )
  end)
  return (scan.run_variant(fitted, count, inputs))
end

return scan
