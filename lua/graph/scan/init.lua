--- `moth.scan`: runs a function twice to record its ops, and repeats those natively.
local body = require("moth.graph.scan.body")
local errors = require("moth.internal.errors")
local form = require("moth.graph.form")
local held = require("moth.internal.held")
local loops = require("moth.graph.scan.loop")
local modules = require("moth.internal.modules")
local native = require("moth.internal.native")
local numbers = require("moth.graph.numbers")
local scan = require("moth.graph.scan.op")
local signature = require("moth.wrappers.autograd.metadata").signature
local tensor = require("moth.internal.tensor")
local tree = require("moth.internal.tree")

jit.off(true, true)

local is_tensor, joined, split = tensor.is_tensor, loops.joined, loops.split

local NOTHING = {} ---@type any the structure of nil, and an empty list

--- The leaves of the xs and the outputs.
local function is_present(value, is_held)
  if held.is_compound(value) then held.check_ranks(value, "scan") end
  return tree.is_part(value) or value ~= nil and not (is_held or is_tensor(value))
end

---@param leaves any[]
---@param structure moth.Structure
---@param name string
local function check_tensors(leaves, structure, name)
  for i, leaf in ipairs(leaves) do
    if not is_tensor(leaf) then errors.check(false, "scan", name .. tree.path(structure, i), "a tensor", leaf) end
  end
end

--- The number of steps, and the tensors that have a row for each.
---@param given any
---@return any count
---@return moth.Tensor[] xs
---@return moth.Structure
local function steps_of(given)
  local count = errors.as_number(given)
  if not numbers.probe(count) and numbers.is_tracer(count) then
    errors.raise("scan: a number input cannot be the count; give xs with a dynamic dimension, or capture the number")
  end
  if errors.is_whole(numbers.plain(count), 0) then return count, NOTHING, NOTHING end
  local xs, structure = tree.arguments("scan", given, is_present)
  local suits = (is_tensor(given) or tree.is_plain(given)) and xs[1] ~= nil
  errors.check(suits, "scan", "the third argument", "a count from 0, a tensor or a table of tensors", given)
  check_tensors(xs, structure, "xs")
  for i, x in ipairs(xs) do
    if x:ndim() == 0 then errors.raise("scan: xs%s is 0-d, and has no rows", tree.path(structure, i)) end
    count = i == 1 and x:size(1) or count
    if x:size(1) ~= count then
      local text = "scan: all the xs must have as many rows, but xs%s has %d and xs%s has %d"
      errors.raise(text, tree.path(structure, 1), numbers.plain(count), tree.path(structure, i), native.shape(x)[1])
    end
  end
  return count, xs, structure
end

local function is_same(fixed, value) return rawequal(fixed, value) end

--- Raises unless a new carry has the dtype, the device and the shape of the one that the function got.
---@param t moth.Tensor
---@param wanted moth.BodyInput
---@param structure moth.Structure
---@param position integer
local function check_carry(t, wanted, structure, position)
  if wanted.signature > 0 and signature(t) == wanted.signature then return end
  local shape = t:shape()
  local fits = t:dtype() == wanted.dtype and t:device() == wanted.device and #shape == #wanted.shape
  for dim, size in ipairs(shape) do
    fits = fits and numbers.plain(size) == numbers.plain(wanted.shape[dim])
  end
  if fits then return end
  local old =
    form.type_of({ shape = numbers.map(wanted.shape, numbers.plain), dtype = wanted.dtype, device = wanted.device })
  local text = "scan: the carry%s must stay %s, but the function returned %s"
  errors.raise(text, tree.path(structure, position), old, form.type_of(form.value_like(t)))
end

--- Calls `fn(carry, x)` for each row `x` of `xs`, or `xs` times. It returns the next carry and an output, if any.
---@param fn function|table
---@param carry any a tensor, or tensors in plain tables
---@param given any the xs, likewise, or a count
---@return any carry the last
---@return any outputs stacked along a new first dimension
return function(fn, carry, given)
  errors.check(errors.is_callable(fn), "scan", "the first argument", "a function", fn)
  local carries, carry_structure = tree.arguments("scan", carry, tree.is_part)
  local count, xs, xs_structure = steps_of(given)
  local inputs, output_structure = body.inputs(carries, xs, {}), nil

  local function step(flat)
    local own, rows = split(flat, #carries)
    local next_carry, output = fn(tree.unflatten(carry_structure, own), tree.unflatten(xs_structure, rows))
    local path, wanted, found = tree.match(carry_structure, next_carry, own, is_tensor, is_same)
    if path then
      errors.check(false, "scan", "the new carry" .. path, wanted or "as it was, since it is no tensor", found)
    end
    for i, t in ipairs(own) do
      check_carry(t, inputs[i], carry_structure, i)
    end
    if output == nil and (output_structure or NOTHING) == NOTHING then
      output_structure = NOTHING
      return own
    end
    local outputs, structure = tree.flatten("scan", output, is_present)
    check_tensors(outputs, structure, "the output")
    if output_structure and tree.match(output_structure, output, {}, is_tensor, is_same) then
      errors.raise("scan: the function must do the same at every step, but its output changed its keys")
    end
    output_structure = structure
    return joined(own, outputs)
  end

  local results
  if scan.is_watched(joined(carries, xs)) and not rawequal(count, 0) then -- the two runs are the first two steps
    local recording, rows, state, calls = nil, {}, carries, modules.watched_calls
    for position = 1, scan.fixed(count) do
      if position == 3 and modules.watched_calls == calls then break end -- only Lua can tell a mode of a module
      for i, input in ipairs(inputs) do
        input.tensor = state[i] or xs[i - #carries]:select(1, position)
      end
      recording, results = body.step(step, inputs, recording)
      state, rows[position] = split(results, #carries)
    end
    ---@cast recording moth.BodyRecorder
    local loop = loops.new(body.graph(recording), #carries, #xs, false)
    results = scan.unrolled(loop, scan.fixed(count), joined(state, xs, recording.captured), recording.tracers, rows)
  else
    local line = type(fn) == "function" and debug.getinfo(fn, "S").linedefined or 0
    local loop, recording = body.loop(step, inputs, #carries, line)
    results = scan.run(loop, count, joined(carries, xs, recording.captured), recording.tracers)
  end
  local last, outputs = split(results, #carries)
  return tree.unflatten(carry_structure, last), tree.unflatten(assert(output_structure), outputs)
end
