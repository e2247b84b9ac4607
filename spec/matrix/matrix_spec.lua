--- Every op, on its samples, alone and under each layer.
local cases = require("spec.matrix.cases")
local compare = require("spec.matrix.compare")
local digest = require("spec.matrix.digest")
local helpers = require("spec.support.helpers")
local moth = require("moth")
local reference = require("spec.support.reference")
local under_vmap = require("spec.matrix.batched")

local overloads = require("moth.internal.ops").matching

local log = {}
local spy = helpers.spy("spy", log)
local splitter = moth.mode({ name = "splitter" }) -- it has no handlers, so composites are split down to primitives
local Wrapper = helpers.forwarding_wrapper("forwarding")

local function as_pytorch(case, expected)
  if cases.functional(case.name) or case.group.pytorch == false then return end
  digest.check(case, expected, compare.SLACK / 2)
end

local function in_place(case)
  local functional, tensors = cases.functional(case.name), case:tensors()
  local results = case:run(tensors)
  if case.name:find("_$") then
    assert(rawequal(results[1], tensors[1]), "it did not return its first argument")
  elseif not case.writes then
    compare.values(case, compare.read(case:tensors()), tensors, 0)
  end
  if not functional then return end
  local wanted = case:but({ name = functional }):run(case:tensors())[1]:to(tensors[1]:dtype())
  compare.values(case, compare.read({ wanted }), results, 0)
end

local function under_a_mode(case, expected)
  local tensors, seen = case:tensors(), #log
  compare.values(case, expected, moth.with(spy, case.outcome, case, tensors), 0)
  assert.equal("spy:" .. case.name, log[seen + 1])
end

local function through_a_wrapper(case, expected)
  for slot = 1, math.max(#case.inputs, 1) do
    local tensors, calls = case:tensors(), Wrapper.calls
    tensors[slot] = tensors[slot] and Wrapper:wrap(tensors[slot])
    if case.group.plain_only and slot == 1 then
      helpers.raises(function() case:run(tensors) end, case.name, "wrapper")
    else
      local got = tensors[1] and case:outcome(tensors) or moth.with(Wrapper, case.outcome, case, tensors)
      assert(Wrapper.calls > calls, ("the wrapper of tensor %d was not reached"):format(slot))
      compare.values(case, expected, got, 0)
    end
  end
end

local function on_meta(case, expected)
  local tensors = moth.map(case:tensors(), function(t) return t:to("meta") end)
  if case.needs_data then
    return helpers.raises(function() case:run(tensors, "meta") end, case.name, "meta")
  end
  local got = case:outcome(tensors, "meta")
  compare.shapes(expected, got)
  for _, t in ipairs(got) do
    assert(t:device() == "meta", "a result is on " .. t:device())
  end
end

local function by_its_parts(case, expected)
  if not case.op.tags.composite then return end
  compare.values(case, expected, moth.with(splitter, case.outcome, case, case:tensors()))
  local whole = not case.is_rough and compare.gradients(case, case:tensors())
  if not whole then return end
  compare.same_gradients(case, compare.read(whole), moth.with(splitter, compare.gradients, case, case:tensors()))
end

local function has_own_floats(case)
  for _, each in ipairs(case.inputs) do
    if reference.is_float(each.dtype) then return true end
  end
end

--- A narrower float's gradient agrees with float64's, in any layout.
local function narrow_gradients(case)
  if case.is_rough or not reference.is_float(case.dtype) or has_own_floats(case) then return end
  local got = compare.gradients(case, (compare.arranged(case, compare.layouts(case)[1])))
  if not got then return end
  local wide = moth.map(case:tensors(), function(t) return t:is_floating_point() and t:to("float64") or t end)
  local expected = compare.read(compare.gradients(case:but({ dtype = "float64" }), wide))
  for _, array in ipairs(expected) do
    array.dtype = case.dtype
  end
  compare.same_gradients(case, expected, got)
end

local CHECKS = {
  { "against PyTorch", as_pytorch },
  { "strided", compare.strided },
  { "by its parts", by_its_parts },
  { "its gradient against float64's", narrow_gradients },
  { "what it writes", in_place },
  { "expanded", compare.expanded, once = true },
  { "under a mode", under_a_mode, once = true },
  { "through a wrapper", through_a_wrapper, once = true },
  { "under vmap", under_vmap, once = true },
  { "on meta", on_meta },
}

local function finite_differences(case)
  if case.is_rough or has_own_floats(case) then return end
  local tensors, slopes, step = case:draw(true), {}, 1e-6
  local gradients = compare.gradients(case, case:draw(true))
  if not gradients then return end
  for i, position in ipairs(case:variables(tensors)) do
    local data = tensors[position]:data()
    slopes[i] = reference.array(tensors[position]:shape(), "float64", function(_, at)
      local middle, ends = data[at - 1], {}
      for side, value in ipairs({ middle - step, middle + step }) do
        data[at - 1] = value
        ends[side] = case:loss(tensors):item()
      end
      data[at - 1] = middle
      return (ends[2] - ends[1]) / (2 * step)
    end)
  end
  compare.values(case, slopes, gradients, 1e6)
end

--- Asserts that the cases reach each overload of an op, and give each of its arguments.
local function check_coverage(name, list)
  local given, seen = {}, {}
  for _, case in ipairs(list) do
    local op = not seen[case.sample] and moth.scope(case.overload, case)
    for i, arg in ipairs(op and op.args or {}) do
      given[op.overload .. " " .. arg.name] = given[op.overload .. " " .. arg.name]
        or case.sample[i] ~= nil
        or case.sample[arg.name] ~= nil
    end
    seen[case.sample] = true
  end
  for _, op in ipairs(overloads(name)) do
    for _, arg in ipairs(op.args) do
      local is_given = given[op.overload .. " " .. arg.name] or arg.name == "device"
      assert(is_given, ("no sample in lua/testing/samples gives '%s' of %s"):format(arg.name, op.schema))
    end
  end
end

--- The first case in each dtype that none of an op's groups has.
local function refused_cases(name, first)
  local list, _, taken = {}, cases.dtypes(name)
  for _, dtype in ipairs(cases.groups[name] and reference.DTYPES or {}) do
    list[#list + 1] = not taken[dtype] and first:but({ dtype = dtype }) or nil
  end
  return list
end

local function refuses(case)
  helpers.raises(function() case:run(case:tensors()) end, case.name, case.dtype)
end

local function nothing() end

describe("the matrix", function()
  it("has samples only of ops that exist", function()
    for name in pairs(cases.groups) do
      assert.is_function(moth[name], name)
    end
  end)

  for _, name in ipairs(cases.ops()) do
    it("holds for " .. name, function()
      local list = cases.usual(name)
      assert(list[1], "there is no sample for it in lua/testing/samples")
      cases.check(list, CHECKS, compare.expected)
      cases.check(refused_cases(name, list[1]), { { "which it must refuse", refuses } }, nothing)
      cases.check(
        cases.of(name, "float64", "float64"),
        { { "against finite differences", finite_differences } },
        nothing
      )
      check_coverage(name, list)
    end)
  end
end)
