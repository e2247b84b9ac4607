--- cdist and its gradient. Both take the points of `a` in batches, so neither holds all the differences at once.
local common = require("moth.builtins.support.common")
local errors = require("moth.internal.errors")
local fusion = require("moth.builtins.support.fusion")
local kits = require("moth.builtins.support.kits")
local moth = require("moth")
local size_math = require("moth.builtins.support.size_math")

jit.off(true, true)

local narrowed, shape_of, widened = common.narrowed, common.shape_of, common.widened
local raise = errors.raise

local builtins = {} ---@type table<string, moth.Builtin>

--- Makes a function that gives the Euclidean distances to `b` by a matrix product. The terms cancel for near points,
--- so they are in float64, and what is within their rounding error is 0.
---@param b moth.Tensor
---@return fun(a: moth.Tensor): moth.Tensor
local function by_product(b)
  b = b:to("float64"):transpose(-1, -2)
  local b_squares = b:square():sum(-2, true)
  return function(a)
    a = a:to("float64")
    local squares = a:square():sum(-1, true) + b_squares
    local squared = squares:sub(a:matmul(b), { alpha = 2 })
    return common.except_zero(squared:masked_fill(squared:lt(squares * 2 ^ -48), 0), 0, moth.sqrt)
  end
end

---@param b moth.Tensor
---@param p number
---@return fun(a: moth.Tensor): moth.Tensor
local function by_differences(b, p)
  b = widened(b):unsqueeze(-3)
  return function(a) return (widened(a):unsqueeze(-2) - b):norm(b:size(-1) == 0 and 1 or p, -1) end
end

--- For each compute_mode, how many points either side may have before a product is used.
local DIRECT_UP_TO =
  { use_mm_for_euclid_dist_if_necessary = 25, use_mm_for_euclid_dist = 0, donot_use_mm_for_euclid_dist = math.huge }

--- A batch holds about this many elements, unless that takes too many batches.
local STEP_ELEMENTS, MOST_STEPS = 2 ^ 18, 2 ^ 12
local PRODUCT_ROWS = 64 -- fewer would slow the product
local MOST_UNROLLED = 4 -- coordinates, whose differences a fused loop keeps in registers

---@return boolean direct whether to take the differences rather than a product
---@return integer? points in a batch; nil for one batch, as while sizes are dynamic
---@return boolean fuses
local function plan(a, b, p, compute_mode)
  local limit = DIRECT_UP_TO[compute_mode] or raise("there is no compute_mode %s", errors.show(compute_mode))
  local pairs_of_point = common.product(common.broadcast(a, b, 2)) * b:size(-2)
  local may_fuse = limit > 0 and not rawget(b, "_handlers") and fusion.pays(a, pairs_of_point * a:size(-2))
  if may_fuse and b:size(-1) <= MOST_UNROLLED then return true, nil, true end
  local direct = p ~= 2 or math.max(size_math.example(a:size(-2)), size_math.example(b:size(-2))) <= limit
  local for_each_point = pairs_of_point * (direct and b:size(-1) or 1)
  if type(for_each_point * a:size(-2)) ~= "number" then return direct, nil, false end
  local points = math.max(STEP_ELEMENTS / (for_each_point + 1), a:size(-2) / MOST_STEPS, direct and 1 or PRODUCT_ROWS)
  return direct, math.ceil(points), false
end

---@param x moth.Tensor
---@param points integer?
---@return moth.Tensor[]
local function batches(x, points) return points and x:split(points, -2) or { x } end

local function power_or_zero(x, power) return common.except_zero(x, 0, moth.pow, power) end

--- The gradient of each difference, from that of its norm.
---@return moth.Tensor
local function of_differences(grad, norms, differences, p)
  if p == 0 or differences:size(-1) == 0 then return differences:zeros_like() * grad end
  if p == 1 then return differences:sign() * grad end
  if p == 2 then return differences * (grad * power_or_zero(norms, -1)) end
  local sizes = differences:abs()
  if p < math.huge then
    return differences:sign() * power_or_zero(sizes, p - 1) * (grad * power_or_zero(norms, 1 - p))
  end
  local is_largest = sizes:eq(sizes:amax(-1, true))
  return differences:sign() * is_largest * (grad / is_largest:sum(-1, true))
end

---@return moth.Tensor
local function slopes_of(grad, out, a, b, p)
  local differences = widened(a):unsqueeze(-2) - b:unsqueeze(-3)
  return of_differences(widened(grad):unsqueeze(-1), widened(out):unsqueeze(-1), differences, p)
end

--- The gradients of one batch of `a`, and of `b`, added to `total`.
---@return moth.Tensor, moth.Tensor
local function batch_gradients(direct, fuses, grad, out, a, b, p, total)
  local of_a, of_b
  if fuses then -- a second loop computes the slopes sooner than it would load them
    local function sum_along(dim) return slopes_of(grad, out, a, b, p):sum(dim) end
    of_a, of_b = fusion.scope(true, sum_along, -2), -fusion.scope(true, sum_along, -3)
  elseif direct then
    local slopes = slopes_of(grad, out, a, b, p)
    of_a, of_b = slopes:sum(-2), -slopes:sum(-3)
  else
    local weights = grad:to("float64") * power_or_zero(out:to("float64"), -1)
    local transposed, points = weights:transpose(-1, -2), a:to("float64")
    of_a = points * weights:sum(-1, true) - weights:matmul(b)
    of_b = b * transposed:sum(-1, true) - transposed:matmul(points)
  end
  return of_a, total and total + of_b or of_b
end

--- The derivative of cdist for both arguments. Recomputes the differences, which the decomposition would all save.
---@return { a: moth.Tensor, b: moth.Tensor }
local function cdist_gradients(grad, out, a, b, p, compute_mode)
  local shape = a:shape()
  if b:ndim() == 2 then -- one batch of all the points does not hold a gradient of `b` for each matrix
    grad, out, a = grad:flatten(1, -2), out:flatten(1, -2), a:flatten(1, -2)
  end
  local direct, points, fuses = plan(a, b, p, compute_mode)
  local grads, outs, parts, of_b = batches(grad, points), batches(out, points), batches(a, points), nil
  b = direct and widened(b) or b:to("float64")
  for i, part in ipairs(parts) do
    parts[i], of_b = moth.scope(batch_gradients, direct, fuses, grads[i], outs[i], part, b, p, of_b)
  end
  return { a = b:ndim() == 2 and moth.cat(parts):view(shape) or moth.cat(parts, -2), b = of_b }
end

builtins.cdist = {
  schema = '(Tensor a, Tensor b, float p=2, str compute_mode="use_mm_for_euclid_dist_if_necessary") -> Tensor',
  tags = "autocast_float32",
  vjp = { a = cdist_gradients, b = cdist_gradients },
  flops = "decompose",
  lacks = "named nested",
}

function builtins.cdist.composite(a, b, p, compute_mode)
  common.check_float(a)
  common.check_same_dtype(a, b)
  if a:ndim() < 2 or b:ndim() < 2 or a:size(-1) ~= b:size(-1) then
    raise("needs rows of equal length, in at least 2 dimensions, got %s and %s", shape_of(a), shape_of(b))
  end
  errors.check(p >= 0, "cdist", "p", "0 or more", p)
  local direct, points, fuses = plan(a, b, p, compute_mode)
  local distances_to_b, shape = (direct and by_differences or by_product)(b, p), a:shape()
  if b:ndim() == 2 and a:ndim() > 2 then -- a batch may then take part of a matrix, or several
    a = a:flatten(1, -2)
    points = select(2, plan(a, b, p, direct and "donot_use_mm_for_euclid_dist" or compute_mode))
    shape[#shape] = b:size(1)
  end
  local parts = batches(a, points)
  for i, part in ipairs(parts) do
    parts[i] = fusion.scope(fuses, function() return narrowed(distances_to_b(part), a:dtype()) end)
  end
  local out = parts[2] and moth.cat(parts, -2) or parts[1]
  return out:ndim() < #shape and out:view(shape) or out
end

--- Keeps cdist whole under vmap, since its decomposition would save all the differences for the backward pass.
function builtins.cdist.vmap(level, call)
  local a_ndim, b_ndim = call[1]:ndim(), call[2]:ndim()
  if math.min(a_ndim, b_ndim) < 2 then return nil end -- the composite raises the error
  for i = 1, 2 do
    call[i] = kits.batch.aligned(level, call[i], math.max(a_ndim, b_ndim))
  end
  return call:forward()
end

return builtins
