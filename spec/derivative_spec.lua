local helpers = require("spec.helpers")
local moth = require("moth")
local reference = require("spec.reference")

local close, ints = helpers.close, helpers.ints
local FLOAT64 = { dtype = "float64" }

--- Stands for a float64 tensor, whose values are scattered between `low` and `high`.
local function between(low, high, ...) return { low = low, high = high, shape = { ... } } end
local function real(...) return between(-2, 2, ...) end
local function positive(...) return between(0.5, 2, ...) end
local function given(values) return { shape = { #values }, values = values } end

local MASK, ROWS = moth.tensor({ true, false, true }), ints({ 2, -1, 1 })
local CELLS = ints({ { 3, 1 }, { 2, -1 } })

-- For each op, lists of arguments. An in-place form uses those of its op whose first argument fits the result.
local CASES = {
  leaky_relu = { { real(2, 3), 0.2 } },
  elu = { { real(2, 3), 1.5 } },
  gelu = { { real(2, 3) }, { real(2, 3), "tanh" } },
  softplus = { { real(2, 3), 2, 1 } },
  pow = { { positive(2, 3), real(3) }, { real(3), 2 }, { real(3), 3 }, { real(3), 0 }, { 0.1, real(3) } },
  where = { { MASK, real(2, 3), real(2, 1) }, { MASK, 1, real() } },
  masked_fill = { { real(2, 3), MASK, real() }, { real(2, 3), MASK, 1 } },
  clamp = { { real(4, 3), real(3), real(4, 1) }, { real(9), -1, 1 }, { real(9), real() }, { real(9), { max = 0 } } },
  lerp = { { real(2, 3), real(3), real(2, 1) }, { real(3), real(3), 0.7 } },

  prod = { { real(2, 3) }, { real(2, 3), 1, true }, { given({ 2, 0, 3 }) }, { given({ 0, 0, 3 }) }, { real() } },
  softmax = { { real(2, 3), 1 }, { real(), 1 } },
  log_softmax = { { real(2, 3), -1 } },
  cross_entropy = { { real(2, 3), ints({ 3, 1 }) }, { real(2, 3, 2), CELLS:abs(), { reduction = "none" } } },
  mse_loss = { { real(2, 3), real(3) }, { real(3), real(3), { reduction = "sum" } } },

  view = { { real(2, 3), { 3, -1 } } },
  reshape = { { real(2, 3), { 6 } }, { real(), { 1, 1 } } },
  flatten = { { real(2, 3, 2), 2 } },
  squeeze = { { real(1, 3, 1) }, { real(1, 3, 1), -1 }, { real(), 1 }, { real(1, 3), {} } },
  unsqueeze = { { real(2, 3), -2 }, { real(), 1 } },
  transpose = { { real(2, 3, 2), 1, -2 }, { real(), 1, -1 } },
  t = { { real(2, 3) }, { real(3) } },
  permute = { { real(2, 3, 2), { 2, -1, 1 } } },
  expand = { { real(3, 1), { 2, 3, 2 } }, { real(1), { 0 } } },
  select = { { real(2, 3), -1, -2 }, { real(3), 1, 1 } },
  slice = { { real(2, 5), -1, 2, 9, 2 }, { real(3), 1, 3, 1 } },
  narrow = { { real(2, 4), 2, -3, 2 } },
  diagonal = { { real(3, 2, 3), 1, 3, 1 }, { real(2, 2), 5 } },
  split = { { real(5), 2 }, { real(2, 3), { 1, 2 }, 2 } },
  chunk = { { real(5), 2 } },
  unbind = { { real(2, 3), 2 } },
  to = { { real(3), "float64" }, { real(3), "float64", { copy = true } } },
  copy_ = { { real(2, 3), real(3) } },
  fill_ = { { real(3), real() }, { real(3), 2 } },
  zero_ = { { real(3) } },
  cat = { { { real(2, 1), real(0), real(2, 3), real(2, 0) }, -1 } },
  stack = { { { real(3), real(3) }, 2 } },

  index = { { real(2, 3), { ROWS } }, { real(2, 2, 3), { ints({ 2, 1 }), false, MASK } } },
  index_put = {
    { real(2, 3), { false, MASK }, real(2) },
    { real(2, 3), { ROWS }, real(3, 3), true },
    { real(3), { MASK }, 1 },
  },
  index_select = { { real(2, 3), 1, ROWS }, { real(3), 1, ints(2) }, { real(), 1, ints({ 1 }) } },
  index_add = { { real(2, 3), 1, ROWS, real(3, 3) }, { real(), 1, ints({ 1 }), real() } },
  gather = { { real(3, 3), 2, CELLS }, { real(2), 1, ROWS }, { real(), 1, ints({ 1, 1 }) } },
  scatter = { { real(2, 3), 2, CELLS, real(3, 3) }, { real(2, 3), 2, CELLS, 1 }, { real(3), 1, ints(2), real(2) } },
  scatter_add = { { real(2), 1, ROWS, real(3) }, { real(2, 3), 2, CELLS, real(3, 2) } },

  matmul = {
    { real(2, 3), real(3, 2) },
    { real(3), real(3) },
    { real(3), real(3, 2) },
    { real(3), real(2, 3, 2) },
    { real(2, 2, 3), real(3) },
    { real(2, 2, 3), real(3, 1) },
    { real(2, 1, 2, 3), real(2, 3, 2) },
    { real(0, 3), real(3, 2) },
  },
  linear = { { real(2, 2, 3), real(2, 3), real(2) }, { real(3), real(2, 3) }, { real(2, 3), real(3), real() } },
  dot = { { real(3), real(3) } },
  outer = { { real(2), real(3) } },
}

local function share(cases, names)
  for name in names:gmatch("%S+") do
    CASES[name] = cases
  end
end

share({ { real(2, 3) }, { real() } }, "abs neg sign square relu floor ceil round trunc exp expm1 sin cos atan")
share({ { real(2, 3) } }, "sinh cosh tanh erf sigmoid silu clone contiguous")
share({ { positive(2, 3) } }, "sqrt rsqrt reciprocal log log1p log2")
share({ { between(-0.9, 0.9, 2, 3) } }, "tan asin acos")
share(
  { { real(2, 3), positive(3) }, { real(2, 1), positive(1, 3) }, { real(3), 0.7 }, { 0.7, positive(3) } },
  "mul div remainder floor_divide atan2 maximum minimum"
)
share({ { real(2, 3), real(3), { alpha = 0.3 } }, { real(), real(3) }, { 2, real(3) } }, "add sub")
share({ { real(2, 3) }, { real(2, 3, 2), { 1, -1 } }, { real(2, 3), 2, true }, { real(), 1 } }, "sum mean amax amin")
share({ { real(2, 3) }, { real(2, 3), 1 }, { real(2, 3), -1, true }, { real(), 1 } }, "max min")

-- Ops without a gradient.
local CONSTANT = {
  adam_step_ = { { real(3), real(3), real(3), positive(3), 2, { lr = 0.1, weight_decay = 0.5 } } },
  full = { { { 2, 3 }, 4 } },
  full_like = { { real(2, 3), 4 } },
  eye = { { 2 }, { 2, 3, { dtype = "int8" } }, { 0 } },
  range = { { 1, 7, 2 } },
  linspace = { { 0, 1, 5 } },
  randint = { { 1, 6, { 2, 3 } } },
  randperm = { { 4 } },
  one_hot = { { ints({ 1, 3 }), 3 } },
  tensor = { { { 1, 2 } } },
}
for names, cases in pairs({
  ["empty zeros ones rand randn"] = { { { 2, 3 } }, { {}, FLOAT64 } },
  ["detach empty_like zeros_like ones_like rand_like randn_like"] = { { real(2, 3) } },
  ["isnan isinf isfinite logical_not item totable nonzero"] = { { real(1) } },
  ["eq ne lt le gt ge logical_and logical_or logical_xor"] = { { real(2, 3), real(3) } },
  ["any all argmax argmin"] = { { real(2, 3) }, { real(2, 3), 1, true } },
}) do
  for name in names:gmatch("%S+") do
    CONSTANT[name] = cases
  end
end

--- The arguments of a case, the same each time, and a list of the float64 tensors among them.
local function build(case)
  local inputs = {}
  local function fill(value)
    if type(value) ~= "table" or moth.is_tensor(value) then return value end
    if value.shape then
      local array = reference.array(value.shape, "float64", function(_, position)
        if value.values then return value.values[position] end
        return value.low + (value.high - value.low) * reference.integer(1, 1e9) / 1e9
      end)
      inputs[#inputs + 1] = reference.tensor(array, "contiguous")
      return inputs[#inputs]
    end
    local copy = {}
    for key, item in pairs(value) do
      copy[key] = fill(item)
    end
    return copy
  end
  reference.seed(123456789)
  return fill(case), inputs
end

--- The op's results as a flat list. An op that writes is given a copy.
local function run(name, args)
  local first = name:find("_$") and args[1]:clone() or args[1]
  local results = { moth[name](first, unpack(args, 2)) }
  return (type(results[1]) ~= "table" or moth.is_tensor(results[1])) and results or results[1]
end

--- One number that depends on each float of the results in a different way.
local function loss(name, args)
  local total = 0
  for i, t in ipairs(run(name, args)) do
    if t:is_floating_point() then
      total = total + (t * moth.range(i, i + t:numel() - 1, FLOAT64):sin():view(t:shape())):sum()
    end
  end
  return total
end

local function check_gradients(name, case)
  local args, inputs = build(case)
  local slopes, step = {}, 1e-6
  for i, input in ipairs(inputs) do
    local data = input:data()
    slopes[i] = reference.array(input:shape(), "float64", function(_, position)
      local middle, ends = data[position - 1], {}
      for side, value in ipairs({ middle - step, middle + step }) do
        data[position - 1] = value
        ends[side] = loss(name, args):item()
      end
      data[position - 1] = middle
      return (ends[2] - ends[1]) / (2 * step)
    end)
  end
  for _, input in ipairs(inputs) do
    input:requires_grad_()
  end
  loss(name, args):backward()
  for i, input in ipairs(inputs) do
    reference.check(slopes[i], input.grad, ("%s, by tensor %d"):format(name, i), 1e6)
  end
end

local function describe_all(results)
  local texts = {}
  for i, t in ipairs(results) do
    texts[i] = reference.show({ dtype = t:dtype(), shape = t:shape() })
  end
  return texts
end

local function cases_of(name)
  if CASES[name] or CONSTANT[name] then return CASES[name] or CONSTANT[name] end
  local functional = name:match("^(.*)_$")
  assert(CASES[functional] or CONSTANT[functional], "there is no case for " .. name)
  local fitting = {}
  for _, case in ipairs(CASES[functional] or CONSTANT[functional]) do
    local args = build(case)
    local fits = moth.is_tensor(args[1]) and args[1]:numel() == run(functional, args)[1]:numel()
    fitting[#fitting + 1] = fits and case or nil
  end
  assert(fitting[1], "no case fits " .. name)
  return fitting
end

local function for_each_op(title, test)
  describe(title, function()
    for _, name in ipairs(moth.list_ops()) do
      local check = not name:find("::") and test(name, moth.op(name).tags)
      if check then it(name, function() moth.scope(check, cases_of(name)) end) end
    end
  end)
end

for_each_op("the gradient agrees with finite differences for", function(name)
  if CONSTANT[name] or CONSTANT[name:match("^(.*)_$")] then return nil end
  return function(cases)
    for _, case in ipairs(cases) do
      check_gradients(name, case)
    end
  end
end)

for_each_op("the parts agree with the whole for", function(name, tags)
  if not tags.composite or name:find("^empty") then return nil end
  return function(cases)
    local splitter = moth.mode({ name = "splitter" })
    for _, case in ipairs(cases) do
      local args, inputs = build(case)
      local same_args, same_inputs = build(case)
      moth.seed(1)
      local whole = run(name, args)
      moth.seed(1)
      local parts = moth.with(splitter, run, name, same_args)
      assert.same(describe_all(whole), describe_all(parts))
      close({ whole, inputs }, { parts, same_inputs }, 1e-12)
    end
  end
end)

for_each_op("meta gives the shapes and dtypes of", function(name, tags)
  return function(cases)
    for _, case in ipairs(cases) do
      local args = build(case)
      local shapes = moth.map(args, function(t) return t:to("meta") end)
      if tags.factory then
        local has_options = type(shapes[#shapes]) == "table" and rawget(shapes[#shapes], "dtype")
        shapes[#shapes + (has_options and 0 or 1)] = { device = "meta", dtype = has_options or nil }
      end
      local by_mask = name:find("^index") and type(case[2]) == "table" and case[2][#case[2]] == MASK
      if tags.data_dependent or by_mask then
        helpers.raises(function() run(name, shapes) end, name, "meta")
      else
        local results = run(name, shapes)
        assert.same(describe_all(run(name, args)), describe_all(results))
        assert.equal("meta", results[1]:device())
      end
    end
  end
end)

describe("a gradient", function()
  local function gradient(values, fn)
    local x = moth.tensor(values, FLOAT64):requires_grad_()
    fn(x):sum():backward()
    return x.grad
  end

  it("is shared in a tie", function()
    close({ 0.5, 0.5, 0 }, gradient({ 3, 3, 1 }, moth.amax))
    close({ 1, 0, 0 }, gradient({ 3, 3, 1 }, moth.max))
    close({ 0.5, 0, 1 }, gradient({ 2, 1, 3 }, function(x) return x:maximum(2) end))
  end)

  it("is finite at the corners", function()
    for _, fn in ipairs({ moth.abs, moth.relu, function(x) return x ^ 0 end, function(x) return 0 ^ (x + 1) end }) do
      close({ 0 }, gradient({ 0 }, fn), 0)
    end
    close({ 0, 0 }, gradient({ 0, 0 }, function(x) return x[1]:atan2(x[2]) end), 0)
  end)

  it("has the dtype of its tensor after a conversion", function()
    local grad = gradient({ 1, 2 }, function(x) return x:to("float16") * 3 end)
    reference.check(reference.vector({ 3, 3 }, "float64"), grad, "to", 0)
  end)

  for name, fn in pairs({
    mul = moth.mul,
    div = function(x, other) return other / x end,
    pow = moth.pow,
    remainder = function(x, other) return other % x end,
    atan2 = moth.atan2,
    lerp = function(x, other) return x:lerp(2 * x, other) end,
  }) do
    it("of " .. name .. " is not computed in the dtype of a narrower operand", function()
      for dtype, values in pairs({ uint8 = { 3, 20 }, int8 = { -128, 20 }, float16 = { 0.0001, 300 } }) do
        local other = moth.tensor(values, { dtype = dtype })
        local expected = gradient({ 0.99, 1.01 }, function(x) return fn(x, other:to("float64")) end)
        close(expected, gradient({ 0.99, 1.01 }, function(x) return fn(x, other) end), 1e-12)
      end
    end)
  end

  it("passes through a clamp whose bounds are equal", function()
    close({ 1 }, gradient({ 1 }, function(x) return moth.zeros({ 1 }, FLOAT64):clamp(x, x) end))
  end)

  it("does not reach a value that a repeated index overwrote", function()
    check_gradients("index_put", { real(2), { ROWS }, real(3) })
    check_gradients("scatter", { real(2), 1, ROWS, real(3) })
  end)
end)
