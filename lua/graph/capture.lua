--- Runs a function once, and makes a graph of what it did.
local entries = require("moth.internal.entries")
local Graph = require("moth.graph.graph")
local errors = require("moth.internal.errors")
local escapes = require("moth.graph.escapes")
local native = require("moth.internal.native")
local form = require("moth.graph.form")
local moth = require("moth")
local new_recorder = require("moth.graph.recorder")
local numbers = require("moth.graph.numbers")
local scope = require("moth.internal.scope")
local tensor = require("moth.internal.tensor")
local tree = require("moth.internal.tree")

jit.off(true, true)

local LITERALS = { number = true, boolean = true, string = true }

local function is_present(value) return value ~= nil end

--- The function gets tensors of its own, over the same elements. So an example that it has also captured, or that it
--- is given twice, is not taken for one and the same input.
---@param recorder moth.Recorder
---@param examples (moth.Tensor|number)[]
---@return moth.Tensor[] stand_ins
---@return moth.GraphValue[] inputs
local function stand_ins_for(recorder, examples)
  local stand_ins, inputs = {}, {}
  for i, example in ipairs(examples) do
    if type(example) == "number" then
      inputs[i] = form.value({ number = true })
      stand_ins[i] = numbers.stand_in(recorder, example, inputs[i])
    else
      inputs[i], stand_ins[i] = form.value_like(example), tensor.alias(example)
      recorder.values[stand_ins[i]] = inputs[i]
      if example:requires_grad() then stand_ins[i]:requires_grad_() end
    end
  end
  return stand_ins, inputs
end

--- Pairs each table that the function is given with the caller's, and with its entries as they are now.
---@param copy any
---@param original any
---@param tables table<table, { original: table, before: table }>
local function note_tables(copy, original, tables)
  if not tree.is_plain(copy) then return end
  tables[copy] = { original = original, before = {} }
  for key, item in entries(copy) do
    tables[copy].before[key] = item
    note_tables(item, original[key], tables)
  end
end

--- Makes the function's assignments in the caller's tables. Returns whether there were any.
---@param tables table<table, { original: table, before: table }>
---@param restore fun(value: any): any
---@return boolean
local function assign_back(tables, restore)
  local assigned = false
  for copy, noted in entries(tables) do
    for _, keys in ipairs({ copy, noted.before }) do
      for key in entries(keys) do
        if not rawequal(copy[key], noted.before[key]) then
          noted.original[key], assigned = restore(copy[key]), true
        end
      end
    end
  end
  return assigned
end

--- Gives the caller's tensor any history or gradient that the function gave its stand-in, and says if there was one.
---@param stand_in moth.Tensor
---@param example moth.Tensor
---@return boolean
local function hand_back_gradients(stand_in, example)
  local node, gradient = not rawget(example, "_node") and rawget(stand_in, "_node"), rawget(stand_in, "_grad")
  if node then
    rawset(example, "_node", node)
    node.leaf = node.leaf and example
    native.mark_grad(native.state, example._handle, true, false)
    scope.note_holder(example)
  end
  if gradient then example.grad = gradient end
  return (node or gradient) and true or false
end

---@param recorder moth.Recorder
---@param result any
---@return any output
---@return string? err
local function output_for(recorder, result)
  if LITERALS[type(result)] then return result end
  if not moth.is_tensor(result) then return false, "it returned " .. errors.show(result) .. " that is not plain" end
  if rawget(result, "_handlers") and not recorder.low:is(result) then
    return false, ("it returned a tensor of the wrapper '%s'; return a plain one"):format(result._handlers.name)
  end
  if recorder.variant and result:requires_grad() and recorder:value_of(result).node then
    return false, "it uses gradients"
  end
  return recorder:value_of(result)
end

--- Whether this run of a compiled function may differ from the next.
---@param recorder moth.Recorder
---@param roots any[] what the function can reach
---@return boolean
local function is_unsettled(recorder, roots)
  if recorder.unrepeatable or recorder.unfinished > 0 then return true end
  return escapes(roots, function(t)
    local value = recorder.low:is(t) and t.value() or recorder.values[t]
    return value ~= nil and not value.tensor
  end)
end

--- The graph is nil if no replay could stand for the function.
---@param fn function
---@param variant moth.Variant? of `compile`. It expires if the next run may do something else
---@return table results with their count as `n`
---@return moth.Graph? graph
---@return string? err
return function(fn, variant, ...)
  local recorder, given = new_recorder(variant), { ... }
  local caller = recorder.caller
  local examples, arguments = Graph.flatten(caller, Graph.is_input, ...)
  local stand_ins, inputs = stand_ins_for(recorder, examples)
  local passed, tables, originals = tree.unflatten(arguments, stand_ins), {}, {}
  note_tables(passed, given, tables)
  for i, stand_in in ipairs(stand_ins) do
    originals[stand_in] = examples[i]
  end
  local function restore(value)
    if tables[value] then return tables[value].original end
    return moth.map(value, function(t) return recorder.low:is(t) and form.number_in(t) or originals[t] or t end)
  end

  local outcome = form.pack(errors.try(moth.with, recorder.mode, fn, unpack(passed, 1, arguments.n)))
  local err = recorder.stopped and "it uses gradients or wrappers" or nil
  recorder:stop()
  for i, example in ipairs(variant and examples or {}) do
    if type(example) ~= "number" and hand_back_gradients(stand_ins[i], example) then err = "it uses gradients" end
  end
  if assign_back(tables, restore) then err = "it assigned to a table that it was given; return the value instead" end
  if not outcome[1] then errors.rethrow(outcome[2]) end

  local returned = form.pack(unpack(outcome, 2, outcome.n))
  local flat, results = Graph.flatten(caller, is_present, unpack(returned, 1, returned.n))
  local outputs = {}
  for i, result in ipairs(err and {} or flat) do
    local output, wrong = output_for(recorder, result)
    outputs[i], err = output, err or wrong
  end
  for i = 1, returned.n do
    returned[i] = restore(returned[i])
  end
  if err then return returned, nil, err end
  if variant and is_unsettled(recorder, { fn, given, recorder.composites }) then variant:expire() end
  local graph = Graph.new({
    inputs = inputs,
    nodes = recorder.nodes,
    outputs = outputs,
    arguments = arguments,
    results = results,
    gradients = recorder:gradients(),
    uses_grad = recorder.uses_grad,
    unrepeatable = recorder.unrepeatable,
    no_grad = not recorder.grad_enabled,
  })
  return returned, graph
end
