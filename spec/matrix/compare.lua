--- What the passes on the CPU and on a device share: agreement of results, layouts, and gradients.
local reference = require("spec.support.reference")

local compare = {
  --- How many times the rounding error of one op two ways of computing a result may differ, and a gradient.
  SLACK = 4,
  GRADIENT_SLACK = 8,
}

function compare.read(tensors)
  local arrays = {}
  for i, t in ipairs(tensors) do
    arrays[i] = reference.read(t)
  end
  return arrays
end

--- The outcome of a case on plain tensors, as arrays.
function compare.expected(case) return compare.read(case:outcome(case:tensors())) end

local function mean_size(array)
  local total = 0
  for _, value in ipairs(array.values) do
    total = total + (value - value == 0 and math.abs(value) or 0)
  end
  return total / math.max(#array.values, 1)
end

function compare.shapes(expected, got)
  if #got ~= #expected then error(("expected %d results, got %d"):format(#expected, #got), 0) end
  for i, t in ipairs(got) do
    local wanted, found = reference.show(expected[i]), reference.show({ dtype = t:dtype(), shape = t:shape() })
    if found ~= wanted then error(("result %d: expected %s, got %s"):format(i, wanted, found), 0) end
  end
end

--- Asserts that tensors agree with arrays. The errors of a long sum go with the size of all its results rather than of
--- each, and those of a large softmax are far below 1, so a large case is held to its mean size.
function compare.values(case, expected, got, slack)
  compare.shapes(expected, got)
  for i, t in ipairs(case.group.values ~= "undefined" and got or {}) do
    local array = expected[i]
    array.floor = array.floor or case.is_large and math.max(mean_size(array), 0.01) or 1
    reference.check(array, t, "result " .. i, slack or compare.SLACK, array.floor)
  end
end

--- The layouts of a case's tensors. In "mixed" each has another. The samples after a group's first, which take turns
--- with the dtypes, do so with the layouts too.
function compare.layouts(case)
  if case.group.layouts then return case.group.layouts end
  local layouts = { "offset", "stepped", "reversed" }
  if case.is_first then return case.inputs[2] and { "mixed", unpack(layouts) } or { "padded", unpack(layouts) } end
  return { "mixed", layouts[(case.seed + #case.dtype) % #layouts + 1] }
end

--- A case's tensors in a layout, and the larger tensors that hold them.
function compare.arranged(case, layout, device)
  local tensors, frames = case:tensors(), {}
  reference.seed(case.seed % 1000 + 1)
  for i, t in ipairs(tensors) do
    local own = layout == "mixed" and reference.LAYOUTS[(case.seed + i) % #reference.LAYOUTS + 1] or layout
    tensors[i], frames[i] = reference.arrange(t, own, device)
  end
  return tensors, frames
end

--- Asserts that a case gives the same in a layout, and writes nothing between its tensors' elements.
function compare.in_layout(case, expected, layout, device)
  local tensors, frames = compare.arranged(case, layout, device)
  compare.values(case, expected, case:outcome(tensors, device))
  for i, t in ipairs(case.writes and tensors or {}) do
    local filler = t:dtype() == "bool" or 99
    t:fill_(filler)
    assert(frames[i]:to("cpu"):eq(filler):all():item(), "it wrote outside a tensor")
  end
end

--- The same for each of its layouts.
function compare.strided(case, expected, device)
  for _, layout in ipairs(case.inputs[1] and compare.layouts(case) or {}) do
    local ok, message = pcall(compare.in_layout, case, expected, layout, device)
    if not ok then error(layout .. ": " .. tostring(message), 0) end
  end
end

--- Asserts that tensors whose first slice is repeated, by a stride of 0, give what their copies give on the CPU.
function compare.expanded(case, _, device)
  if case.writes or case.group.layouts or not case.inputs[1] then return end
  local tensors, copies = case:tensors(), {}
  for i, t in ipairs(tensors) do
    local function repeated(x)
      return (x:ndim() == 0 or case.inputs[i].dtype) and x or x:slice(1, 1, 1):expand(x:shape())
    end
    tensors[i], copies[i] = repeated(t:to(device or "cpu")), repeated(t):clone()
  end
  compare.values(case, compare.read(case:run(copies)), case:run(tensors, device))
end

--- The gradients of a case's loss, or nil if there is none, or nothing to differentiate by.
function compare.gradients(case, tensors, device)
  local variables, gradients = case:variables(tensors), {}
  for _, i in ipairs(variables) do
    tensors[i]:requires_grad_()
  end
  local loss = variables[1] and case:loss(tensors, device)
  if not loss then return nil end
  if case.group.gradient == "none" then return assert(not loss:requires_grad(), "it requires grad") and nil end
  loss:backward()
  for position, i in ipairs(variables) do
    gradients[position] = assert(tensors[i].grad, ("tensor %d has no gradient"):format(i))
  end
  return gradients
end

--- Asserts that gradients agree with arrays. Each sums over several results, so it is held to their mean size, and it
--- has no more digits than the dtype under test.
function compare.same_gradients(case, expected, got)
  compare.shapes(expected, assert(got, "there are no gradients"))
  for i, array in ipairs(expected) do
    local slack = compare.GRADIENT_SLACK
      * math.max(reference.tolerance(case.dtype) / reference.tolerance(array.dtype), 1)
    reference.check(array, got[i], "gradient " .. i, slack, math.max(mean_size(array), case.is_large and 0.01 or 1))
  end
end

return compare
