--- Every op, on its samples, in a trace with number inputs or dynamic sizes, and in the function of a scan.
local cases = require("spec.matrix.cases")
local compare = require("spec.matrix.compare")
local helpers = require("spec.support.helpers")
local moth = require("moth")

local spy = moth.mode({ name = "spy", fallback = function(_, call) return call:forward() end })

--- The op as a function from a list of tensors to a list of results. It writes only to copies. `number`, if
--- given, replaces the argument at `key`.
local function applying(case)
  return function(tensors, key, number)
    local args, named = case:arguments(case.writes and moth.map(tensors, moth.clone) or tensors)
    if key then (type(key) == "string" and named or args)[key] = number end
    local count = table.maxn(args) + (next(named) and 1 or 0)
    args[count] = next(named) and named or args[count]
    return (moth.tree.flatten({ moth[case.name](unpack(args, 1, count)) }))
  end
end

--- The gradients of a sum of `fn`'s float results, for the case's variables.
local function differentiating(case, fn)
  return function(tensors)
    local positions, variables = case:variables(tensors), {}
    for k, i in ipairs(positions) do
      variables[k] = tensors[i]
    end
    return moth.grad(function(own)
      local all, total = { unpack(tensors) }, moth.zeros({})
      for k, i in ipairs(positions) do
        all[i] = own[k]
      end
      for _, result in ipairs(fn(all)) do
        total = result:is_floating_point() and total + result:sin():sum() or total
      end
      return total
    end)(variables)
  end
end

local function seeded(fn, tensors)
  moth.seed(1)
  return fn(tensors)
end

--- The cases that a graph can hold.
local function traceable(name, dtype)
  local list = {}
  for _, case in ipairs(cases.of(name, dtype, dtype)) do
    local is_repeatable = case.inputs[1] and case.group.values ~= "undefined" and not case.call:find("GENERATOR")
    list[#list + 1] = is_repeatable and pcall(moth.trace, applying(case), case:tensors()) and case or nil
  end
  return list
end

--- Whether the case has a gradient that a graph can hold. That of a write under a mask reads the mask.
local function has_gradient(case, apply)
  return case:variables(case:tensors())[1] and pcall(moth.trace, differentiating(case, apply), case:tensors())
end

local function in_a_scan(case, apply)
  local function scanned(xs)
    return (select(2, moth.scan(function(_, rows) return nil, apply(rows) end, nil, xs)))
  end
  local function looped(xs)
    local function row(i)
      return apply(moth.map(xs, function(x) return x[i] end))
    end
    return moth.tree.map(function(...) return moth.stack({ ... }) end, row(1), row(2))
  end
  for _, has_gaps in ipairs(case.group.layouts and { false } or { false, true }) do
    local xs = moth.map(case:tensors(), function(t)
      local x = moth.stack({ t, t })
      return has_gaps and x:transpose(1, -1):contiguous():transpose(1, -1) or x
    end)
    helpers.close(seeded(looped, xs), seeded(scanned, xs))
    if has_gradient(case, apply) then
      helpers.close(seeded(differentiating(case, looped), xs), seeded(differentiating(case, scanned), xs), 1e-4)
    end
  end
end

--- The case's tensors, with `new` for each size that is `old`.
local function resized(case, old, new)
  local tensors = {}
  for i, input in ipairs(case.inputs) do
    local shape = {}
    for dim, size in ipairs(input.shape or {}) do
      shape[dim] = size == old and new or size
    end
    tensors[i] = input:with("", { shape = shape }):make(case.dtype)
  end
  return tensors
end

local right, refused = 0, 0

--- Makes each dimension of the size `old` dynamic. A graph must be right for other sizes, or a guard must refuse them.
local function at_other_sizes(case, fn, old)
  local examples = case:tensors()
  for i, t in ipairs(examples) do
    local names = {}
    for dim, size in ipairs(case.inputs[i].shape or {}) do
      names[dim] = size == old and "n" or nil
    end
    examples[i] = moth.dynamic(t, names)
  end
  local graph = moth.trace(fn, examples)
  local function op_by_op(tensors) return moth.with(spy, graph, tensors) end
  for _, new in ipairs({ old, old + 3, 1, 0 }) do
    local tensors = resized(case, old, new)
    local is_valid, expected = pcall(seeded, fn, tensors)
    for _, run in ipairs({ graph, op_by_op }) do
      local ok, got = pcall(seeded, run, tensors)
      if is_valid and not ok then
        assert(new ~= old and got:find("graph: .*trace"), got)
        refused = refused + 1
      elseif ok then
        assert(is_valid, expected)
        compare.shapes(compare.read(expected), got)
        helpers.close(expected, got, 1e-4)
        right = right + 1
      end
    end
  end
end

local function with_dynamic_sizes(case, apply)
  local seen = { [0] = true, true }
  for _, input in ipairs(case.inputs) do
    for _, size in ipairs(input.shape or {}) do
      if not seen[size] then at_other_sizes(case, apply, size) end
      if not seen[size] and has_gradient(case, apply) then at_other_sizes(case, differentiating(case, apply), size) end
      seen[size] = true
    end
  end
end

--- Makes each number among the arguments an input. A graph must be right for other numbers, unless it is refused.
local function with_number_inputs(case, apply)
  for key, example in pairs(case.sample) do
    local function run(given) return apply(given.tensors, key, given.number) end
    local function slopes(given)
      return differentiating(case, function(own) return apply(own, key, given.number) end)(given.tensors)
    end
    for _, fn in ipairs(type(example) ~= "number" and {} or has_gradient(case, apply) and { run, slopes } or { run }) do
      local is_traced, graph = pcall(moth.trace, fn, { tensors = case:tensors(), number = example })
      assert(is_traced or graph:find("number input"), graph)
      for _, number in ipairs(is_traced and { example, 0, 1, 2, -3, 0.25 } or {}) do
        local given = { tensors = case:tensors(), number = number }
        local is_valid, expected = pcall(seeded, fn, given)
        local ok, got = pcall(seeded, graph, given)
        assert(
          ok == is_valid or not ok and got:find("graph: .*trace"),
          ("for %s: %s"):format(number, ok and expected or got)
        )
        if ok then moth.testing.assert_close(got, expected, { equal_nan = true }) end
      end
    end
  end
end

local CHECKS = {
  { "with number inputs", with_number_inputs },
  { "in a scan", in_a_scan },
  { "with dynamic sizes", with_dynamic_sizes },
}

describe("in a graph, the op", function()
  for _, name in ipairs(cases.ops()) do
    local list = cases.functional(name) and {} or traceable(name, 1)
    if list[1] then
      it(name, function()
        cases.check(list, CHECKS, applying)
        cases.check(traceable(name, "int32"), { CHECKS[1] }, applying)
      end)
    end
  end

  it("is seldom refused", function() assert.is_true(refused <= right / 20, refused .. " of " .. right) end)
end)
