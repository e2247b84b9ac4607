--- Every op on a device, on the samples of spec/matrix, against the CPU.
--- MOTH_DEVICE names another device than "cuda", and MOTH_LARGE=1 adds samples of millions of elements.
--- MOTH_SHARE=2/8 takes the second of every eight ops.
local cases = require("spec.matrix.cases")
local compare = require("spec.matrix.compare")
local helpers = require("spec.support.helpers")
local moth = require("moth")

local DEVICE = os.getenv("MOTH_DEVICE") or "cuda"
local SHARE, SHARES = (os.getenv("MOTH_SHARE") or "1/1"):match("^(%d+)/(%d+)$")
local EVERY, MILLIONS = math.huge, 2 ^ 21 + 17

local function moved(tensors)
  return moth.map(tensors, function(t) return t:to(DEVICE) end)
end

local function still_there(results)
  local device = moth.empty({}, { device = DEVICE }):device()
  for i, t in ipairs(results) do
    assert(t:device() == device, ("result %d is on %s"):format(i, t:device()))
  end
  return results
end

local function plain(case, expected)
  local tensors = moved(case:tensors())
  local got = still_there(case:outcome(tensors, DEVICE))
  compare.values(case, expected, got)
  assert(rawequal(got[1], tensors[1]) == (case.name:find("_$") ~= nil) or not got[1], "it returned the wrong tensor")
  if not case.writes and not case.is_large then compare.values(case, compare.read(case:tensors()), tensors, 0) end
end

local function strided(case, expected) compare.strided(case, expected, DEVICE) end

local function stepped(case, expected)
  if case.inputs[1] and case.is_first then compare.in_layout(case, expected, "stepped", DEVICE) end
end

local function expanded(case, expected) compare.expanded(case, expected, DEVICE) end

--- Each 0-d tensor in turn stays on the CPU: any operand of a pointwise op, and any that may be a number.
local function beside_the_cpu(case, expected)
  local host = case:tensors()
  local args, named = case:arguments(host)
  for i, arg in ipairs(host[2] and case.op.args or {}) do
    local given = args[i] or named[arg.name]
    local may_stay = arg.kind == "Tensor|Scalar" or case.op.tags.pointwise and not arg.written
    if may_stay and moth.is_tensor(given) and given:ndim() == 0 then
      local tensors = moth.map(host, function(t) return t == given and t or t:to(DEVICE, { copy = true }) end)
      local got = case:outcome(tensors, DEVICE)
      still_there({ got[1] })
      compare.values(case, expected, got)
    end
  end
end

local function gradients(case)
  local expected = not case.is_rough and compare.gradients(case, case:tensors())
  if not expected then return end
  expected = compare.read(expected)
  compare.same_gradients(case, expected, still_there(compare.gradients(case, moved(case:tensors()), DEVICE)))
  if case.is_large then return end
  local arranged = compare.arranged(case, compare.layouts(case)[1], DEVICE)
  compare.same_gradients(case, expected, compare.gradients(case, arranged, DEVICE))
end

local PLAIN, STRIDED = { "on " .. DEVICE, plain }, { "strided on " .. DEVICE, strided }
local GRADIENTS = { "its gradient on " .. DEVICE, gradients }
local STEPPED = { "stepped on " .. DEVICE, stepped }
local EXPANDED = { "expanded on " .. DEVICE, expanded, once = true }
local BESIDE = { "with a 0-d tensor on the CPU", beside_the_cpu }

-- Each has its checks, and the last arguments of cases.of.
local PASSES = {
  { "in every dtype", { PLAIN }, EVERY, EVERY },
  { "in every layout", { STRIDED, EXPANDED, BESIDE, GRADIENTS }, EVERY, 2 },
  { "across blocks", { PLAIN }, EVERY, 1, cases.EDGES },
  { "across blocks in every layout", { STRIDED, GRADIENTS }, 2, 1, cases.EDGES },
}
if os.getenv("MOTH_LARGE") == "1" then
  table.insert(PASSES, { "on millions of elements", { PLAIN, STEPPED, GRADIENTS }, 1, 1, MILLIONS })
end

--- The cases less those in which an integer overflows beside a Lua number, which both devices must refuse alike.
local function without_overflows(list)
  local kept = {}
  for _, case in ipairs(list) do
    local ok, message = true, nil
    if case.dtype == "uint8" and not case.is_large then
      ok, message = pcall(case.run, case, case:tensors())
    end
    if not ok and message:find("does not fit in uint8") then
      local expected = message:match("%w+_?: [^:]*does not fit")
      helpers.raises(function() case:run(moved(case:tensors()), DEVICE) end, expected)
    else
      kept[#kept + 1] = case
    end
  end
  return kept
end

-- The small samples go first: an emulated GPU slows down as more of its memory has been used.
describe(DEVICE .. " agrees with the CPU", function()
  for _, pass in ipairs(PASSES) do
    local title, checks, first, rest, n = unpack(pass)
    local ops = cases.ops()
    for i = tonumber(SHARE), #ops, tonumber(SHARES) do
      local name = ops[i]
      local list = n == MILLIONS and not cases.has_kernel(name) and {} or cases.of(name, first, rest, n)
      if list[1] or not n then
        it(("for %s, %s"):format(name, title), function()
          assert(list[1], "there is no sample for it in lua/testing/samples")
          cases.check(without_overflows(list), checks, compare.expected)
        end)
      end
    end
  end
end)
