--- `moth.trace`: runs a function once, and makes a graph of what it did.
local entries = require("moth.internal.entries")
local Graph = require("moth.graph.graph")
local dynamic = require("moth.graph.dynamic")
local errors = require("moth.internal.errors")
local form = require("moth.graph.form")
local moth = require("moth")
local new_recorder = require("moth.graph.recorder")
local numbers = require("moth.graph.numbers")
local sizes = require("moth.graph.sizes")
local tensor = require("moth.internal.tensor")
local tree = require("moth.internal.tree")

jit.off(true, true)

local LITERALS = { number = true, boolean = true, string = true }

local function is_present(value) return value ~= nil end

---@param reason string
local function refuse(reason) errors.raise("trace: a graph cannot stand for the function, as %s", reason) end

local function is_example(value) return Graph.is_input(value) or dynamic.is(value) end

--- Gives the dynamic dimensions of the inputs their tracers, one for each name. A probe size is a multiple of the
--- example, and has its remainders by 2, 3 and 4, so that most shapes which fit the example fit that too.
---@param recorder moth.Recorder
---@param inputs moth.GraphValue[]
local function declare_sizes(recorder, inputs)
  local named, count = {}, 0
  for i, input in ipairs(inputs) do
    local shape = {}
    for dim, size in ipairs(input.dynamic and input.shape or {}) do
      local name = input.dynamic[dim]
      if name and not named[name] then
        if count == 0 then sizes.open(recorder) end
        count = count + 1
        named[name] = sizes.read(recorder, "size", { input, dim }, size, size + math.max(size, 1) * 12 * count ^ 2)
      elseif name and numbers.plain(named[name]) ~= size then
        errors.raise("trace: '%s' is %d in one example, but %d in input %d", name, numbers.plain(named[name]), size, i)
      end
      shape[dim] = name and named[name] or size
    end
    sizes.declare(recorder, input, shape)
  end
end

--- The function gets tensors of its own, over the same elements. So an example that it has also captured, or that it
--- is given twice, is not taken for one and the same input.
---@param recorder moth.Recorder
---@param examples (moth.Tensor|number)[]
---@return (moth.Tensor|moth.Tracer)[] stand_ins
---@return moth.GraphValue[] inputs
local function stand_ins_for(recorder, examples)
  local stand_ins, inputs = {}, {}
  for i, example in ipairs(examples) do
    if type(example) == "number" then
      inputs[i] = form.value({ number = true, example = example })
      stand_ins[i] = numbers.tracer(recorder, inputs[i])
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

---@param recorder moth.Recorder
---@param result any
---@return any
local function output_for(recorder, result)
  if LITERALS[type(result)] or numbers.is_tracer(result) then return (numbers.argument(result, recorder)) end
  if not moth.is_tensor(result) then refuse("it returned " .. errors.show(result) .. " that is not plain") end
  if rawget(result, "_handlers") then
    refuse(("it returned a tensor of the wrapper '%s'; return a plain one"):format(result._handlers.name))
  end
  return recorder:value_of(result)
end

--- Adds the likely cause to one of Lua's own errors about a tracer.
---@param raised any
---@return any
local function explained(raised)
  local first, rest = (type(raised) == "string" and raised or ""):match("^([^\n]*)(.*)$")
  if not (first:find("cdata") or first:find("'for' %a+.* must be a number") or first:find("'struct %d+'")) then
    return raised
  end
  return first .. "; inside trace, a number input or a dynamic size serves only in arithmetic and in ops" .. rest
end

--- Runs `fn` on the examples, writes included, and returns the graph of its ops.
---@param fn function
---@param ... any tensors, numbers and what `moth.dynamic` gives are inputs, also in plain tables; the rest is fixed
---@return moth.Graph
return function(fn, ...)
  errors.check(errors.is_callable(fn), "trace", "the first argument", "a function", fn)
  local examples, arguments = Graph.flatten("trace", is_example, ...)
  local names = {}
  for i, given in ipairs(examples) do
    local example = dynamic.is(given) and given.example or numbers.plain(given)
    examples[i], names[i] = example, dynamic.is(given) and given.names or nil
    if type(example) ~= "number" then
      tensor.reject(example, "trace")
      if not form.is_plain(example) then
        errors.raise("trace: an example must be a plain, dense tensor; the graph can then be called on others")
      end
    end
  end
  local recorder, given = new_recorder(), { ... }
  local stand_ins, inputs = stand_ins_for(recorder, examples)
  local passed = tree.unflatten(arguments --[[@as any]], stand_ins)
  local tables, originals = {}, {}
  for i, input in ipairs(inputs) do
    input.dynamic = names[i]
  end
  note_tables(passed, given, tables)
  for i, stand_in in ipairs(stand_ins) do
    originals[stand_in] = examples[i]
  end
  local function restore(value)
    if tables[value] then return tables[value].original end
    return (moth.map(numbers.plain(value), function(t) return originals[t] or t end))
  end

  local outputs, results
  local ok, raised = errors.try(function()
    declare_sizes(recorder, inputs)
    outputs, results = Graph.flatten("trace", is_present, moth.with(recorder.mode, fn, unpack(passed, 1, arguments.n)))
    for i, result in ipairs(outputs) do
      outputs[i] = output_for(recorder, result)
    end
  end)
  recorder:stop()
  local has_assigned = assign_back(tables, restore)
  if not ok then errors.rethrow(recorder.numbers[1] and explained(raised) or raised) end
  if has_assigned then refuse("it assigned to a table that it was given; return the value instead") end
  return Graph.new({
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
end
