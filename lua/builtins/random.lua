--- The random ops.
local common = require("moth.builtins.support.common")
local errors = require("moth.internal.errors")
local kits = require("moth.builtins.support.kits")
local moth = require("moth")
local size_math = require("moth.builtins.support.size_math")

jit.off(true, true)

local batch, check_float, raise = kits.batch, common.check_float, errors.raise

local builtins = {} ---@type table<string, moth.Builtin>

local GENERATOR = "Generator? generator=None) -> Tensor"

--- The vmap rule of a factory, by which each example draws its own numbers.
---@param position integer of the shape
---@return moth.BatchingRule
local function drawn(position)
  return function(level, call)
    call:infer()
    call[position] = batch.shape(level, call[position])
    return call:forward()
  end
end

for _, name in ipairs({ "rand", "randn" }) do
  builtins[name] = { vmap = drawn(1) }
  builtins[name .. "_like"] = {
    schema = "(Tensor x, *, dtype? dtype=None, device? device=None, " .. GENERATOR,
    tags = "factory random",
    composite = common.like(name),
    vjp = false,
    named = kits.same_names,
    nested = kits.on_values,
  }
end
builtins.randint = { vmap = drawn(3) }

builtins.randperm = {}

--- Sorts random keys. Ties, which would bias the permutation, are negligible in float64.
function builtins.randperm.vmap(level, call)
  local out = call:infer()
  local options = { dtype = "float64", device = out.device, generator = call:arg("generator") }
  return moth.rand(batch.shape(level, out.shape), options):argsort(2):to(out.dtype)
end

--- The dtype in which to draw for a float tensor.
local function wide(x) return x:dtype() == "float64" and "float64" or "float32" end

builtins.bernoulli =
  { schema = "(Tensor x, *, " .. GENERATOR, tags = "random", named = kits.same_names, nested = kits.on_values }

function builtins.bernoulli.composite(x, generator)
  check_float(x)
  x:ge(0):logical_and(x:le(1)):assert_all("each probability must be from 0 to 1")
  return x:rand_like({ dtype = wide(x), generator = generator }):lt(x):to(x:dtype())
end

builtins.dropout = {
  schema = "(Tensor(a) x, float p=0.5, bool training=True, *, " .. GENERATOR .. "(a)",
  tags = "random",
  named = kits.same_names,
  nested = kits.on_values,
}

function builtins.dropout.composite(x, p, training, generator)
  errors.check(p >= 0 and p <= 1, "dropout", "p", "from 0 to 1", p)
  if not training or p == 0 then return x end
  check_float(x)
  local kept = x:rand_like({ dtype = "float32", generator = generator }):ge(p)
  return x * kept * (p < 1 and 1 / (1 - p) or 0)
end

--- The entry of an op that fills a float tensor with new numbers.
---@param parameters string
---@param draw fun(x: moth.Tensor, ...: any): moth.Tensor gets the op's arguments
---@return moth.Builtin
local function filling(parameters, draw)
  return {
    schema = ("(Tensor(a!) x, %s, *, %s(a!)"):format(parameters, GENERATOR),
    tags = "random",
    composite = function(x, ...)
      check_float(x)
      return x:copy_(draw(x, ...))
    end,
    named = kits.same_names,
    nested = kits.elementwise,
  }
end

local LARGEST = {
  float16 = 65504,
  bfloat16 = 2 ^ 127 * (2 - 2 ^ -7),
  float32 = 2 ^ 127 * (2 - 2 ^ -23),
  float64 = 2 ^ 1023 * (2 - 2 ^ -52),
}

builtins.normal_ = filling("float mean=0, float std=1", function(x, mean, std, generator)
  errors.check(std >= 0, "normal_", "std", "at least 0", std)
  return x:randn_like({ dtype = wide(x), generator = generator }):mul_(std):add_(mean)
end)

--- A number that rounds up to the open end goes to the other.
builtins.uniform_ = filling("float from=0, float to=1", function(x, from, to, generator)
  if not (from <= to and to - from <= LARGEST[x:dtype()] and size_math.max(-from, to) <= LARGEST[x:dtype()]) then
    raise("needs a range that %s holds, with from at most to, got %g and %g", x:dtype(), from, to)
  end
  local numbers = x:rand_like({ dtype = wide(x), generator = generator }):mul_(to - from):add_(from):to(x:dtype())
  return numbers:masked_fill_(numbers:ge(to), from)
end)

--- Draws in float64, where a wait of exactly 0 is negligible.
builtins.exponential_ = filling("float lambd=1", function(x, lambd, generator)
  errors.check(lambd > 0, "exponential_", "lambd", "above 0", lambd)
  return x:rand_like({ dtype = "float64", generator = generator }):neg_():log1p_():div_(-lambd)
end)

builtins.multinomial = {
  schema = "(Tensor x, int num_samples, bool replacement=False, *, " .. GENERATOR,
  tags = "random discrete",
  lacks = "named nested",
}

function builtins.multinomial.composite(x, count, replacement, generator)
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
    return totals:slice(-1, 1, -2):searchsorted(moth.rand(shape, options) * total, { right = true })
  end
  local too_many = ("cannot take %.0f samples without replacement, as a row has fewer weights above 0"):format(count)
  if count > x:size(-1) then raise("%s", too_many) end
  weights:gt(0):sum(-1):ge(count):assert_all(too_many)
  -- Each category arrives after an exponential wait whose rate is its weight, and the first to arrive are taken.
  return (select(2, (weights / -weights:rand_like(options):log()):topk(count)))
end

return builtins
