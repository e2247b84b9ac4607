--- Operators that make a tensor from sizes, or draw random numbers.
--- Those draw from `moth.default_generator`, so `moth.seed` repeats them, and their attribute `seed` does not.
local common = require("moth.builtins.support.common")
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local known = require("moth.onnx.known")
local moth = require("moth")
local numbers = require("moth.graph.numbers")
local size_math = require("moth.builtins.support.size_math")
local support = require("moth.onnx.operators.support")
local tensors = require("moth.onnx.tensors")

jit.off(true, true)

local operators = {} ---@type table<string, moth.onnx.Operator>

operators.ConstantOfShape = {
  "@ shape:list | value:tensor?",
  function(run, a, shape)
    local value = a.value or known.new({ 0 }, "float32")
    local count, item = not known.has_tracer(shape) and common.product(shape), run:number(value)
    if #shape == 1 and count and count >= 0 and count <= known.MOST_ITEMS then
      return value:reshape({}):expand(shape)
    end
    return moth.full(shape, item, run:place(value.type))
  end,
  folds = true,
}

operators.Range = {
  "@ start:setting limit:number delta:number | stash_type?",
  function(run, _, start, limit, delta)
    local first, dtype = run:number(start), start:dtype()
    if delta == 0 then errors.raise("delta must not be 0") end
    local span = known.doubles(limit - first) / known.doubles(delta)
    local count = size_math.max(size_math.ceil(dtype == "float32" and known.float32(span) or span), 0)
    if not numbers.is_tracer(count) and count <= known.MOST_ITEMS then
      local steps = known.new(support.span(0, count - 1), dtype)
      local folded = type(first) == "number"
        and type(delta) == "number"
        and known.map(function(i) return first + i * delta end, dtype, steps)
      if folded then return folded end
    end
    local steps = support.iota(count, run.device, dtype:find("int") and "int64" or "float64")
    steps = rawequal(delta, 1) and steps or steps * delta
    return common.narrowed(rawequal(first, 0) and steps or steps + first, run:dtype(dtype))
  end,
  folds = true,
}

--- The options of a result that is like `x`, but for the attribute `dtype`.
local function like(run, a, x) return run:place(a.dtype and tensors.dtype(a.dtype) or x:dtype()) end

local function check_dtype(a) return a.dtype and tensors.dtype(a.dtype) end

operators.EyeLike = {
  "@ x | dtype? k=0",
  function(run, a, x) return moth.ones(x:shape(), like(run, a, x)):triu(a.k):tril(a.k) end,
  check = check_dtype,
}

local DISTRIBUTIONS = {
  RandomNormal = { "mean=0 scale=1", function(a, ...) return moth.randn(...) * a.scale + a.mean end },
  RandomUniform = { "low=0 high=1", function(a, ...) return moth.rand(...) * (a.high - a.low) + a.low end },
}

for name, distribution in entries(DISTRIBUTIONS) do
  local attributes, draw = unpack(distribution)
  operators[name] = {
    "@ | shape:list dtype=1 seed? " .. attributes,
    function(run, a) return draw(a, a.shape, like(run, a)) end,
    check = check_dtype,
  }
  operators[name .. "Like"] = {
    "@ x | dtype? seed? " .. attributes,
    function(run, a, x) return draw(a, x:shape(), like(run, a, x)) end,
    check = check_dtype,
  }
end

operators.Bernoulli = {
  "@ x | dtype? seed?",
  function(run, a, x) return x:bernoulli():to(like(run, a, x).dtype) end,
  check = check_dtype,
}

operators.Multinomial = {
  "x | dtype=6 sample_size=1 seed?",
  function(a, x) return (x:softmax(2):multinomial(a.sample_size, true) - 1):to(tensors.dtype(a.dtype)) end,
  check = check_dtype,
}

operators.Dropout = {
  "x ratio:number? training_mode:number? | seed?",
  function(a, x, ratio, is_training)
    if (is_training or 0) == 0 then return x, a.output_count > 1 and moth.ones_like(x, { dtype = "bool" }) end
    local is_kept = moth.rand_like(x):ge(ratio or 0.5)
    return x * is_kept / (1 - (ratio or 0.5)), is_kept
  end,
}

return operators
