--- Each operator beside ONNX Runtime, on the cases of files/operators.py.
local ffi = require("ffi")
local moth = require("moth")

local cases = {}
for key, t in pairs(moth.load(os.getenv("MOTH_ONNX_CASES") or "spec/onnx/files/operators.npz")) do
  local operator, number, part, i = key:match("^(%w+) (%d+)/(%a+)(%d*)$")
  cases[operator] = cases[operator] or {}
  local case = cases[operator][number] or { ["in"] = {}, out = {} }
  cases[operator][number] = case
  if part == "model" then
    case.bytes = ffi.string(t:data(), t:numel())
  else
    case[part][tonumber(i)] = t
  end
end

--- These read elements, and so are breaks and cannot be traced.
local READERS = { Compress = true, NonMaxSuppression = true, NonZero = true, RoiAlign = true, Unique = true }

local function check(case, subject, ...)
  assert.equal(#case.out, select("#", ...), subject)
  for i, got in ipairs({ ... }) do
    local wanted = case.out[i]
    assert.same({ wanted:dtype(), wanted:shape() }, { got:dtype(), got:shape() }, subject)
    local is_close = wanted:is_floating_point() and got:allclose(wanted, 1e-4, 2e-5, true) or got:equal(wanted)
    if not is_close then error(("%s, output %d is\n%s\nand not\n%s"):format(subject, i, got, wanted)) end
  end
end

--- A graph whose first input is dynamic in its last dimension is right at other sizes, or a guard raises.
local function check_other_sizes(model, first, ...)
  if not first or first:ndim() == 0 or first:numel() == 0 then return end
  local graph = moth.trace(model, moth.dynamic(first, { [-1] = "width" }), ...)
  for _, width in ipairs({ 1, first:size(-1) + 1, 2 * first:size(-1) + 3 }) do
    local x = moth.cat({ first, first:flip(-1), first, first, first }, -1):narrow(-1, 1, width)
    local plain, traced = { pcall(model, x, ...) }, { pcall(graph, x, ...) }
    if plain[1] and traced[1] then
      check({ out = { unpack(plain, 2) } }, "at the width " .. width, unpack(traced, 2))
    end
    if plain[1] and not traced[1] then assert.matches("trace", traced[2]) end
  end
end

local function try(operator, case)
  local model = moth.decode(case.bytes)
  local compiled = moth.compile(model)
  check(case, "plain", model(unpack(case["in"])))
  check(case, "compiled", compiled(unpack(case["in"])))
  if READERS[operator] then return end
  for _, each in ipairs(moth.compile_stats(compiled).breaks) do
    assert.equal("scan", each.reason)
  end
  local examples = {}
  for i, t in ipairs(case["in"]) do
    local names = {}
    for dim = 1, t:ndim() do
      names[dim] = "size_" .. t:size(dim)
    end
    examples[i] = moth.dynamic(t, names)
  end
  check(case, "traced", moth.trace(model, unpack(examples))(unpack(case["in"])))
  check_other_sizes(model, unpack(case["in"]))
end

describe("ONNX's operator", function()
  for operator, numbered in pairs(cases) do
    it(operator .. " gives what ONNX Runtime does: plain, compiled without a break, and traced", function()
      local failures = {}
      for number, case in pairs(numbered) do
        local ok, message = pcall(moth.scope, try, operator, case)
        failures[#failures + 1] = not ok and number .. ": " .. tostring(message) or nil
      end
      assert(not failures[1], table.concat(failures, "\n"))
    end)
  end
end)
