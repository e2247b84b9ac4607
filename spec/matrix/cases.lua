--- The cases that moth.testing ships, with what only the specs ask of them.
local input = require("moth.testing.input")
local moth = require("moth")
local shipped = require("moth.testing.cases")

local cases = setmetatable({
  --- The n of large samples that cross the edges of vectors, warps and blocks.
  EDGES = 4099,
}, { __index = shipped })
local Case = shipped.Case

--- The ops that make or read sparse tensors, which have a spec of their own.
local SPARSE = " sparse_coo to_sparse to_dense coalesce is_coalesced indices values "

cases.all_ops = shipped.ops

--- The built-in ops that must have samples.
function cases.ops()
  local names = {}
  for _, name in ipairs(cases.all_ops()) do
    names[#names + 1] = not SPARSE:find(" " .. name .. " ", 1, true) and name or nil
  end
  return names
end

--- Whether an op has a kernel of its own: its largest samples are not worth their time otherwise.
function cases.has_kernel(name) return not cases.functional(name) and moth.op(name):dump():find("cpu +kernel") end

--- The dtypes that an op takes.
function cases.dtypes(name)
  local taken, list = {}, {}
  for _, group in ipairs(cases.groups[name] or {}) do
    for _, dtype in ipairs(group.dtypes) do
      taken[dtype] = true
    end
  end
  for _, dtype in ipairs(input.ALL) do
    list[#list + 1] = taken[dtype] and dtype or nil
  end
  return list, taken
end

--- The overload that the case reaches.
function Case:overload()
  local reached
  local spy = moth.mode({
    name = "spy",
    fallback = function(_, call)
      reached = reached or call.op
      return call:forward()
    end,
  })
  moth.with(spy, self.run, self, self:tensors())
  return reached
end

--- The cases that the suite runs on the CPU, and that are recorded from PyTorch.
function cases.usual(name)
  local list = cases.of(name, math.huge, 2)
  for _, case in ipairs(not cases.functional(name) and cases.of(name, 1, 1, cases.EDGES) or {}) do
    list[#list + 1] = case
  end
  return list
end

--- Runs each check, a title and a function, on each case, and then raises with all the failures. A check is given the
--- case and what `prepare` made of it. One that is marked `once` gets each small sample in one dtype.
function cases.check(list, checks, prepare)
  local failures, seen = {}, {}
  local function attempt(case, title, fn, ...)
    local ok, result = pcall(moth.scope, fn, case, ...)
    if not ok then failures[#failures + 1] = ("%s in %s, %s: %s"):format(case.call, case.dtype, title, result) end
    return ok, result
  end
  for i = #list, 1, -1 do -- floats first, so that they get those checks
    local case = list[i]
    local ok, prepared = attempt(case, "on the CPU", prepare)
    for _, check in ipairs(ok and checks or {}) do
      if not (check.once and (case.is_large or seen[case.sample])) then attempt(case, check[1], check[2], prepared) end
    end
    seen[case.sample] = true
  end
  if failures[1] then error(("%d failed\n%s"):format(#failures, table.concat(failures, "\n")), 0) end
end

return cases
