--- Tests that a library's derivative rule is linear in its gradient, without which `jvp` cannot transpose it.
local chain = require("moth.wrappers.autograd.chain")
local moth = require("moth")

local linearity = {}

local NOT_LINEAR = "jvp: the derivative rule of %s is not linear in its gradient, so it has no forward mode"

--- A few units in the last place, relative to the value.
local ROUNDING = { float16 = 2 ^ -8, bfloat16 = 2 ^ -7, float32 = 2 ^ -21, float64 = 2 ^ -50 }

---@param node moth.Node
---@param gap moth.Tensor how far the node's rule is from linear; a gap that overflowed is ignored
---@param allowed moth.Tensor
local function assert_within(node, gap, allowed)
  gap:gt(allowed):logical_and(gap:isfinite()):logical_not():assert_all(NOT_LINEAR:format(getmetatable(node).name))
end

--- Asserts that a library's pointwise rule is linear at this tangent, by scaling the tangent by a power of two. That is
--- exact, but for overflow and underflow, which the test ignores.
---@param node moth.Node
---@param at integer where the edge starts
---@param tangent moth.Tensor
---@param term moth.Tensor the rule's result for `tangent`
function linearity.check_scaling(node, at, tangent, term)
  local again = chain.unfitted(node, at, tangent * -0.5, "jvp") * -2
  local underflow = term:dtype() == "float16" and 2 ^ -14 or 2 ^ -100
  assert_within(node, (again - term):abs(), term:abs() * (ROUNDING[term:dtype()] or 0) + underflow)
end

--- A made-up gradient for the output `t`: unequal numbers, small enough that a rule which clips gradients leaves them
--- alone.
---@param t moth.Tensor
---@param phase number? selects a different sequence
---@return moth.Tensor
local function small_gradient(t, phase)
  local uneven = (moth.range(0, t:numel(), { device = t:device() }):slice(1, 2) + (phase or 0)):sin() + 2
  return (uneven * (t:dtype() == "float16" and 2 ^ -10 or 2 ^ -20)):to(t:dtype()):view(t:shape())
end

linearity.small_gradient = small_gradient

local function other_gradient(t) return small_gradient(t, 2) * -0.75 end

--- Asserts that a library's rules are linear for gradients up to about 2^-5, and give larger ones no more in
--- proportion. So a rule may clip at 1, but may not normalise, round, or drop small gradients. Tiny gradients may lose
--- digits in float16, so the tight comparison is between two sizes that do not.
---@param node moth.Node
---@param outputs moth.Tensor[]
function linearity.check(node, outputs)
  local function through(gradients) return chain.through(node, chain.arranged(node, gradients), "jvp") end
  local small, other = moth.map(outputs, small_gradient), moth.map(outputs, other_gradient)
  local function size(t) return t:abs():sum({ dtype = "float64" }) end
  local function scaled(factor)
    return through(moth.map(small, function(t) return t * factor end))
  end
  local unit = outputs[1]:dtype() == "float16" and 1 or 2 ^ 10
  local of_small, of_other = through(small), through(other)
  local of_sum = through(moth.tree.map(moth.add, small, other))
  local of_medium, of_large, of_huge = scaled(unit), scaled(unit * 16), scaled(2 ^ 20)
  for i, one in ipairs(of_small) do
    local is_narrow, total, medium = one:element_size() == 2, size(one), size(of_medium[i]) / unit
    local underflow = one:numel() * 2 ^ (is_narrow and -23 or -36)
    local gap = moth.maximum(size(one + of_other[i] - of_sum[i]), size(of_huge[i]) / 2 ^ 20 - total)
    assert_within(node, gap:maximum((medium - total):abs()), (total + size(of_other[i])) / 16 + underflow)
    gap = size(of_large[i] / 16 - of_medium[i]) / unit
    assert_within(node, gap, medium * 2 ^ (is_narrow and -6 or -10) + underflow / unit)
  end
end

return linearity
