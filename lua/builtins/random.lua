--- The built-in random ops that are made of other ops.
local common = require("moth.builtins.common")
local errors = require("moth.internal.errors")
local library = require("moth.internal.library")
local moth = require("moth")

jit.off(true, true) -- each caller would take a copy of a composite into the trace cache, and gain little

local raise, check_float = errors.raise, common.check_float

local function bernoulli(x, generator)
  check_float(x)
  x:ge(0):logical_and(x:le(1)):assert_all("each probability must be from 0 to 1")
  local dtype = x:dtype() == "float64" and "float64" or "float32"
  return x:rand_like({ dtype = dtype, generator = generator }):lt(x):to(x:dtype())
end

local function dropout(x, p, training, generator)
  errors.check(p >= 0 and p <= 1, "dropout", "p", "from 0 to 1", p)
  if not training or p == 0 then return x end
  check_float(x)
  local kept = x:rand_like({ dtype = "float32", generator = generator }):ge(p)
  return x * kept * (p < 1 and 1 / (1 - p) or 0)
end

--- For each of `targets`, the index of the first in its row of `totals` that is larger, by binary search.
local function first_above(totals, targets)
  local found, length = targets:ones_like({ dtype = "int64" }), totals:size(-1)
  while length > 1 do
    local half = math.floor(length / 2)
    found = found:add(totals:gather(-1, found + (half - 1)):le(targets), { alpha = half })
    length = length - half
  end
  return found
end

local function multinomial(x, count, replacement, generator)
  check_float(x)
  if x:ndim() < 1 or x:ndim() > 2 or x:size(-1) == 0 then
    raise("needs a row of weights, or a matrix of such rows, got %s", common.shape_of(x))
  end
  if count < 1 then raise("needs at least 1 sample, got %.0f", count) end
  local weights, options = x:detach(), { dtype = "float64", device = x:device(), generator = generator }
  local totals = weights:cumsum(-1, { dtype = "float64" })
  local total = totals:slice(-1, -1)
  local valid = weights:amin(-1, true):ge(0):logical_and(total:gt(0)):logical_and(total:isfinite())
  valid:assert_all("the weights must be finite and not negative, and no row may be all 0")
  if replacement or count == 1 then
    local shape = x:shape()
    shape[#shape] = count
    return first_above(totals, moth.rand(shape, options) * total)
  end
  local too_many = ("cannot take %.0f samples without replacement, as a row has fewer weights above 0"):format(count)
  if count > x:size(-1) then raise("%s", too_many) end
  weights:gt(0):sum(-1):ge(count):assert_all(too_many)
  -- Each category arrives after an exponential wait whose rate is its weight, and the first to arrive are taken.
  return (select(2, (weights / -weights:rand_like(options):log()):topk(count)))
end

local RANDOM, FACTORY = { random = true }, { factory = true, random = true }
local GENERATOR = "Generator? generator=None) -> Tensor"
local LIKE = "_like(Tensor x, *, dtype? dtype=None, device? device=None, " .. GENERATOR

library.define_builtins({
  { "rand" .. LIKE, common.like("rand"), tags = FACTORY },
  { "randn" .. LIKE, common.like("randn"), tags = FACTORY },
  { "bernoulli(Tensor x, *, " .. GENERATOR, bernoulli, tags = RANDOM },
  { "dropout(Tensor(a) x, float p=0.5, bool training=True, *, " .. GENERATOR .. "(a)", dropout, tags = RANDOM },
  { "multinomial(Tensor x, int num_samples, bool replacement=False, *, " .. GENERATOR, multinomial, tags = RANDOM },
})
