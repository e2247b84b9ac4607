--- The derivatives of a scan, which are scans too. A loop that may be differentiated runs as a **saving** variant,
--- whose further results are its **history**, the carries that the rules read as they were before each step, and its
--- **draws**, what its random ops gave. A step of a derivative computes the rest again from those.
local errors = require("moth.internal.errors")
local form = require("moth.graph.form")
local handler_tables = require("moth.internal.handler_tables")
local loops = require("moth.graph.scan.loop")
local moth = require("moth")
local native = require("moth.internal.native")
local replay = require("moth.graph.replay")
local reverse = require("moth.wrappers.autograd.reverse")
local scan = require("moth.graph.scan.op")
local walk = require("moth.wrappers.autograd.walk")

jit.off(true, true)

local joined, split = loops.joined, loops.split

local derivative = {}

-- Draws

--- Whether a node must not run twice for one step.
---@param node moth.GraphNode
---@return boolean
local function draws(node)
  local op = node.op
  return op.tags.random or op.tags.side_effects and not op.is_builtin or false
end

--- How many tensors the draws of one step are.
---@param loop moth.Loop
---@return integer
local function count_draws(loop)
  local count = 0
  for _, node in ipairs(loop.body.nodes) do
    count = count + (node.op.is_scan and count_draws(node.args[1]) or draws(node) and #form.made(node) or 0)
  end
  return count
end

--- Runs a scan inside a body, as a loop that is derived for these inputs.
---@param node moth.GraphNode
---@param args any[]
---@param more_xs moth.Tensor[]
---@param step fun(loop: moth.Loop, inputs: any[], more_rows: moth.Tensor[]): moth.Tensor[]
---@return moth.Tensor[]
local function run_inner(node, args, more_xs, step)
  local loop, count, inputs, captured_numbers = unpack(args, 1, 4)
  local carries, xs, others = split(inputs, loop.carries, loop.xs)
  local variant = scan.derive(carries, joined(xs, more_xs), others, loop.reverse, function(flat)
    local own, more_rows, rest = split(flat, #carries + #xs, #more_xs)
    return (step(loop, joined(own, rest, captured_numbers), more_rows))
  end)
  local run = node.no_grad and moth.no_grad or function(fn, ...) return fn(...) end
  return (run(scan.run_variant, variant, count, joined(carries, xs, more_xs, others)))
end

--- Runs one step, and returns its outputs and then its draws.
---@param loop moth.Loop
---@param inputs any[]
---@return moth.Tensor[]
local function drawing(loop, inputs)
  local drawn = {}
  local outputs = replay.op_by_op(loop.body, inputs, function(graph, node, args)
    if node.op.is_scan and count_draws(args[1]) > 0 then
      local results, more = split(run_inner(node, args, {}, drawing), #args[1].body.outputs)
      drawn = joined(drawn, more)
      return results
    end
    local result = replay.node(graph, node, args)
    for _, t in ipairs(draws(node) and moth.tree.flatten(result) or {}) do
      drawn[#drawn + 1] = t:clone()
    end
    return result
  end)
  return joined(outputs, drawn)
end

--- Runs one step again, with the draws that it had.
---@param loop moth.Loop
---@param inputs any[]
---@param drawn moth.Tensor[]
---@return moth.Tensor[]
local function redoing(loop, inputs, drawn)
  local function take(count)
    local taken
    taken, drawn = split(drawn, count)
    return taken
  end
  return replay.op_by_op(loop.body, inputs, function(graph, node, args)
    local op = node.op
    local inner_draws = op.is_scan and count_draws(args[1]) or 0
    if inner_draws > 0 then return (run_inner(node, args, take(inner_draws), redoing)) end
    if not draws(node) then return (replay.node(graph, node, args)) end
    for _, t in ipairs(not (op.is_builtin or node.no_grad) and op.returns[1] and moth.tree.flatten(args) or {}) do
      if t:requires_grad() then
        errors.raise("scan: cannot differentiate %s, which is random or has effects", op.name)
      end
    end
    local results = form.map(node.results, function() return take(1)[1]:clone() end)
    for i = 1, op.result_count do
      if op.returned_args[i] then results[i] = args[op.returned_args[i]]:copy_(results[i]) end
    end
    return op.result_count == 1 and results[1] or results
  end)
end

---@param flags any[]
---@param count integer
---@return string
local function marks(flags, count)
  local text = ""
  for i = 1, count do
    text = text .. (flags[i] and "1" or "0")
  end
  return text
end

-- What both derivatives share

--- What a table has for each of some keys.
---@param list table
---@param keys any[]
---@return any[]
local function picked(list, keys)
  local items = {}
  for k, key in ipairs(keys) do
    items[k] = list[key]
  end
  return items
end

--- Unlike `zeros_like`, it is no use of `t`.
---@param t moth.Tensor
---@return moth.Tensor
local function zeros_shaped(t) return moth.zeros(t:shape(), { dtype = t:dtype(), device = t:device() }) end

--- What a saving loop's call has left. `xs` has the history, the draws and then the original's own.
---@class moth.SavedScan
---@field loop moth.Loop the original
---@field inputs moth.Tensor[]
---@field numbers any[]
---@field kept integer[] the positions of the carries in the history
---@field xs moth.Tensor[]
---@field others moth.Tensor[]
---@field step fun(primals: moth.Tensor[], drawn: moth.Tensor[]): moth.Tensor[] gives the outputs and then the history

---@param saving moth.Loop
---@param inputs moth.Tensor[]
---@param results moth.Tensor[]
---@return moth.SavedScan
local function saved_scan(saving, inputs, results)
  local loop = saving.original or errors.raise("scan: cannot differentiate by a tensor that did not require grad")
  local captured_numbers = saving.original_numbers
  inputs = split(inputs, #saving.needs)
  local _, xs, others = split(inputs, loop.carries, loop.xs)
  local _, further = split(results, #loop.body.outputs)
  local function step(primals, drawn)
    return joined(redoing(loop, joined(primals, captured_numbers), drawn), picked(primals, saving.kept))
  end
  return {
    loop = loop,
    inputs = inputs,
    numbers = captured_numbers,
    kept = saving.kept,
    xs = joined(further, xs),
    others = others,
    step = step,
  }
end

--- The inputs of the original's step, and its draws, from a row of each of the `xs` and the `others`. Zeros stand in
--- for a carry that is not in the history, and only dead code reads them.
---@param saved moth.SavedScan
---@param rows moth.Tensor[]
---@param others moth.Tensor[]
---@param is_forward boolean?
---@return moth.Tensor[] primals
---@return moth.Tensor[] drawn
local function primals_of(saved, rows, others, is_forward)
  local history, drawn, xs = split(rows, #saved.kept, #saved.xs - #saved.kept - saved.loop.xs)
  if #saved.kept < saved.loop.carries and (is_forward or not saved.loop:is_settled()) then
    errors.raise("scan: the rules that differentiate it have changed since it ran; run it again")
  end
  local carries = {}
  for k, i in ipairs(saved.kept) do
    carries[i] = history[k]
  end
  for i = 1, saved.loop.carries do
    carries[i] = carries[i] or zeros_shaped(saved.inputs[i])
  end
  return joined(carries, xs, others), drawn
end

--- The positions, from `first` to `last`, at which a list has something.
---@param list table<integer, any>
---@param first integer
---@param last integer
---@return integer[]
local function positions_in(list, first, last)
  local found = {}
  for i = first, last do
    found[#found + 1] = list[i] and i or nil
  end
  return found
end

---@param positions integer[]
---@param fn fun(position: integer): any
---@return any[]
local function each_of(positions, fn)
  local items = {}
  for k, i in ipairs(positions) do
    items[k] = fn(i)
  end
  return items
end

--- The step as a function of the primals at some positions.
---@param saved moth.SavedScan
---@param primals moth.Tensor[]
---@param drawn moth.Tensor[]
---@param positions integer[]
---@return fun(variables: moth.Tensor[]): moth.Tensor[]
local function step_of(saved, primals, drawn, positions)
  return function(variables)
    local all = joined(primals)
    for k, i in ipairs(positions) do
      all[i] = variables[k]
    end
    return (saved.step(all, drawn))
  end
end

--- Records a step for reverse mode, by the inputs that are `given` and each carry that comes to depend on those.
---@param saved moth.SavedScan
---@param primals moth.Tensor[]
---@param drawn moth.Tensor[]
---@param given table<integer, any>
---@return moth.Recording
---@return integer[] positions of those inputs
local function record_active(saved, primals, drawn, given)
  local active = table.move(given, 1, #primals, 1, {})
  while true do
    local positions, has_grown = positions_in(active, 1, #primals), false
    local variables = picked(primals, positions)
    local recording = reverse.record("scan", step_of(saved, primals, drawn, positions), variables)
    for i = 1, saved.loop.carries do
      has_grown, active[i] = has_grown or recording.histories[i] and not active[i], active[i] or recording.histories[i]
    end
    if not has_grown then return recording, positions end
  end
end

---@param list moth.Tensor[]
---@param count integer
---@return integer[] positions of the float tensors among the first `count`
local function floats_in(list, count)
  local found = {}
  for i = 1, count do
    found[#found + 1] = list[i]:is_floating_point() and i or nil
  end
  return found
end

-- Reverse mode

--- The gradients of a step's inputs, by position. An input that none reaches has none.
---@param recording moth.Recording
---@param positions integer[]
---@param seeds table<integer, moth.Tensor>
---@return table<integer, moth.Tensor>
local function pull(recording, positions, seeds)
  local pass, gradients = walk.new("scan", true), {}
  for i, history in ipairs(recording.histories) do
    if history and seeds[i] then pass.totals:add(history, seeds[i]) end
  end
  walk.run(pass)
  for k, leaf in ipairs(recording.leaves) do
    gradients[positions[k]] = pass.totals:take(leaf) or nil
  end
  return gradients
end

--- Which inputs a step's backward pass reads, if every output has a gradient.
---@param loop moth.Loop without effects
---@param inputs moth.Tensor[]
---@param captured_numbers any[]
---@param needs boolean[]
---@return boolean[] by the position of the input
local function read_by_rules(loop, inputs, captured_numbers, needs)
  local function step(primals) return (replay.op_by_op(loop.body, joined(primals, captured_numbers))) end
  local carries, xs, others = split(inputs, loop.carries, loop.xs)
  local backward = scan.derive(carries, xs, others, false, function(primals)
    local recording, positions = record_active({ loop = loop, step = step } --[[@as any]], primals, {}, needs)
    local gradients = pull(recording, positions, moth.map(recording.roots, zeros_shaped))
    return picked(gradients, positions_in(gradients, 1, #primals))
  end).loop.body
  local is_used = {}
  for _, node in ipairs(backward.nodes) do
    for _, value in ipairs(form.used(node)) do
      is_used[value] = true
    end
  end
  for _, value in ipairs(backward.outputs) do
    is_used[value] = true
  end
  return picked(is_used, backward.inputs)
end

--- Whether a level of `jvp` is open, whose rules may read other carries than those of reverse mode.
---@return boolean
local function is_under_jvp()
  for _, number in ipairs({ native.included() }) do
    local handlers = handler_tables.all[number]
    if handlers.kind == "level" and handlers.key.recorder and handlers.key.recorder.is_forward then return true end
  end
  return false
end

--- The saving variant of a loop. Its history has every carry, unless it is certain which ones the rules will read. An
--- op that has no derivative is an error only once a backward pass reaches it.
---@param loop moth.Loop
---@param inputs moth.Tensor[]
---@param captured_numbers any[]
---@param needs boolean[] which inputs may be differentiated
---@return moth.Variant
function derivative.saving(loop, inputs, captured_numbers, needs)
  local keeps_all = loop.has_effect or is_under_jvp()
  local name = (keeps_all and "saving all" or "saving") .. marks(needs, #inputs)
  return loop:variant(name, inputs, captured_numbers, function(is_cached)
    local is_known, read = is_cached and not keeps_all, nil
    if is_known then
      is_known, read = pcall(read_by_rules, loop, inputs, captured_numbers, needs)
    end
    local kept = positions_in(is_known and read or inputs, 1, loop.carries)
    local carries, xs, others = split(inputs, loop.carries, loop.xs)
    local variant = scan.derive(carries, xs, others, loop.reverse, function(flat)
      local outputs, drawn = split(drawing(loop, joined(flat, captured_numbers)), #loop.body.outputs)
      return joined(outputs, picked(flat, kept), drawn)
    end)
    variant.loop.original, variant.loop.needs, variant.loop.original_numbers = loop, needs, captured_numbers
    variant.loop.kept = kept
    return variant
  end)
end

--- The rule for `backward` and `grad`. Its loop goes the other way. That one's carries are the gradients of the float
--- carries, and the totals for the captured tensors. Its results are the gradients of the xs.
---@param grads (moth.Tensor|false)[]
---@param results moth.Tensor[]
---@param saving moth.Loop
---@param count any
---@param inputs moth.Tensor[]
---@return table<integer, moth.Tensor>
function derivative.vjp(grads, results, saving, count, inputs)
  local saved, needs = saved_scan(saving, inputs, results), assert(saving.needs)
  local loop, seeded = saved.loop, #saved.loop.body.outputs + #saved.kept
  local carried, stacked = floats_in(inputs, loop.carries), positions_in(grads, loop.carries + 1, seeded)
  local rowed = positions_in(needs, loop.carries + 1, loop.carries + loop.xs)
  local summed = positions_in(needs, loop.carries + loop.xs + 1, #needs)
  local carries = joined(
    each_of(carried, function(i) return grads[i] or results[i]:zeros_like() end),
    each_of(
      summed,
      function(i) return inputs[i]:zeros_like({ dtype = inputs[i]:element_size() == 2 and "float32" or nil }) end
    )
  )
  local xs = joined(saved.xs, picked(grads, stacked))

  local function step(flat)
    local incoming, totals, rows, row_grads, others = split(flat, #carried, #summed, #saved.xs, #stacked)
    local primals, drawn = primals_of(saved, rows, others)
    local recording, positions = record_active(saved, primals, drawn, needs)
    local seeds, gradients = {}, nil
    for k, i in ipairs(stacked) do
      seeds[i] = row_grads[k]
    end
    repeat -- until each carry that gets a gradient is seeded, and no other, where 0 * inf could give NaN
      local has_grown = not gradients
      for k, i in ipairs(carried) do
        if not seeds[i] and (grads[i] or gradients and gradients[i]) then
          seeds[i], has_grown = incoming[k], true
        end
      end
      gradients = has_grown and pull(recording, positions, seeds) or gradients
    until not has_grown
    for k, i in ipairs(carried) do
      incoming[k] = gradients[i] or seeds[i] and incoming[k]:zeros_like() or incoming[k]
    end
    for k, i in ipairs(summed) do
      local term, dtype = gradients[i], totals[k]:dtype()
      totals[k] = term and totals[k] + (term:dtype() == dtype and term or term:to(dtype)) or totals[k]
    end
    return joined(incoming, totals, each_of(rowed, function(i) return gradients[i] or primals[i]:zeros_like() end))
  end

  local variant = saving:variant(
    "vjp" .. marks(grads, seeded),
    saved.inputs,
    saved.numbers,
    function() return scan.derive(carries, xs, saved.others, not loop.reverse, step) end
  )
  local outputs, gradients = scan.run_variant(variant, count, joined(carries, xs, saved.others)), {}
  for k, i in ipairs(joined(carried, summed, rowed)) do
    gradients[i] = outputs[k]
  end
  return gradients
end

-- Forward mode

--- The rule for `jvp`. Its loop's carries are the tangents of the float carries.
---@param tangents table<integer, moth.Tensor> of some inputs
---@param results moth.Tensor[]
---@param saving moth.Loop
---@param count any
---@param inputs moth.Tensor[]
---@return moth.Tensor[] tangents of the float results
function derivative.jvp(tangents, results, saving, count, inputs)
  local saved = saved_scan(saving, inputs, results)
  local loop, carried = saved.loop, floats_in(inputs, saved.loop.carries)
  local rowed = positions_in(tangents, loop.carries + 1, loop.carries + loop.xs)
  local fixed = positions_in(tangents, loop.carries + loop.xs + 1, #saved.inputs)
  local function tangent_at(i) return tangents[i] or inputs[i]:zeros_like() end
  local carries, xs = each_of(carried, tangent_at), joined(saved.xs, each_of(rowed, tangent_at))
  local others = joined(saved.others, each_of(fixed, tangent_at))

  local function step(flat)
    local incoming, rows, row_tangents, own, other_tangents = split(flat, #carried, #saved.xs, #rowed, #saved.others)
    local primals, drawn = primals_of(saved, rows, own, true)
    local _, positions = record_active(saved, primals, drawn, tangents)
    local given, all = {}, joined(incoming, row_tangents, other_tangents)
    for k, i in ipairs(joined(carried, rowed, fixed)) do
      given[i] = all[k]
    end
    local outputs, moved = moth.jvp(
      step_of(saved, primals, drawn, positions),
      { picked(primals, positions) },
      { picked(given, positions) }
    )
    return picked(moved, floats_in(outputs, #outputs))
  end

  local variant = saving:variant(
    "jvp" .. marks(tangents, #saved.inputs),
    saved.inputs,
    saved.numbers,
    function() return scan.derive(carries, xs, others, loop.reverse, step) end
  )
  local moved = scan.run_variant(variant, count, joined(carries, xs, others))
  for i = #loop.body.outputs + #saved.kept + 1, #results do
    moved[#moved + 1] = results[i]:is_floating_point() and results[i]:zeros_like() or nil
  end
  return moved
end

return derivative
