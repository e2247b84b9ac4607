-- Holds each fused kernel of the network ops against its composite, on seeded random cases.
local moth = require("moth")

local TOLERANCES = { float64 = 1e-11, float32 = 3e-5, float16 = 2e-3, bfloat16 = 2e-2 }
local FLOATS = { "float32", "float64", "float32", "float16", "float32", "bfloat16" }

local function between(low, high) return moth.randint(low, high, {}):item() end

local function pick(list) return list[between(1, #list)] end

local function maybe(value) return between(0, 1) == 1 and value or nil end

local function pair(low, high) return { between(low, high), between(low, high) } end

-- The same elements, contiguous, transposed or spaced out.
local function laid_out(t)
  local layout = between(1, 4)
  if layout == 1 then return t:transpose(1, -1):contiguous():transpose(1, -1) end
  return layout == 2 and moth.stack({ t, t }, -1):select(-1, 2) or t
end

local function decomposing(ops)
  local handlers = {}
  for _, op in ipairs(ops) do
    handlers[op] = function(_, call) return call:decompose() end
  end
  return moth.mode({ name = "decomposing", ops = handlers })
end

local BACKWARD = {}
for _, op in ipairs(moth.list_ops()) do
  BACKWARD[#BACKWARD + 1] = op:find("_backward") and op or nil
end

-- The result of a case and the gradients of its float inputs, for a gradient of the result that is the same each time.
local function run(case, convert)
  local inputs = moth.map(
    case.inputs,
    function(t) return t:is_floating_point() and convert(t):detach():requires_grad_() or t end
  )
  local results = { case.call(unpack(inputs, 1, table.maxn(inputs))) }
  if not results[1]:requires_grad() then return results end
  case.grad = case.grad or laid_out(moth.randn(results[1]:shape()):to(results[1]:dtype()))
  results[1]:backward(convert(case.grad))
  for i = 1, table.maxn(inputs) do
    results[#results + 1] = inputs[i] and inputs[i].grad
  end
  return results
end

local function as_is(t) return t end

local function exact(t) return t:to("float64") end

local function compare(expected, got, tolerance, what)
  assert.equal(#expected, #got, what)
  for i, want in ipairs(expected) do
    assert.same(want:shape(), got[i]:shape(), what)
    local a, b = exact(want:detach()), exact(got[i]:detach())
    local scale = a:numel() > 0 and a:nan_to_num(0, 0, 0):abs():amax():item() + 1 or 0
    local agrees = (a - b):abs():le(tolerance * scale):logical_or(a:eq(b)):logical_or(a:isnan():logical_and(b:isnan()))
    assert.is_true(agrees:all():item(), ("result %d of %s"):format(i, what))
  end
end

local function check_case(op, make, seed, dtype)
  moth.seed(seed)
  local function random(shape)
    if TOLERANCES[dtype] then return laid_out(moth.randn(shape):to(dtype)) end
    return laid_out(moth.randint(dtype == "uint8" and 0 or -9, 9, shape):to(dtype))
  end
  local case, what = make(random, seed), ("%s in %s with seed %d"):format(op, dtype, seed)
  local tolerance = TOLERANCES[dtype] or 0
  moth.configure({ threads = 1 })
  local fused = run(case, as_is)
  assert.equal(dtype, fused[1]:dtype())
  local reference = moth.with(decomposing({ op }), run, case, exact)
  compare(reference, fused, tolerance, what)
  compare(
    reference,
    moth.with(decomposing({ op, unpack(BACKWARD) }), run, case, as_is),
    4 * tolerance,
    what .. ", in parts"
  )
  compare(reference, moth.with(decomposing(BACKWARD), run, case, as_is), 4 * tolerance, what .. ", backward in parts")
  moth.configure({ threads = 3 })
  compare(fused, run(case, as_is), 0, what .. ", on three threads")
end

-- `make(random, seed)` gives the inputs and a call. The first seeds are for cases larger than a tile or a task.
local function fused(op, count, make, dtypes)
  it(op .. " agrees with its composite", function()
    dtypes = dtypes or FLOATS
    for seed = 1, tonumber(os.getenv("MOTH_SEEDS")) or count do
      moth.scope(check_case, op, make, seed, dtypes[(seed - 1) % #dtypes + 1])
    end
  end)
end

local NUMBERS =
  { "float32", "float64", "float32", "float32", "float32", "float16", "int32", "bfloat16", "int64", "uint8" }

local function small_shape(least_ndim)
  local shape = {}
  for dim = 1, between(least_ndim, 4) do
    shape[dim] = pick({ 2, 3, 5, 9, dim == 2 and 37 or 4, between(1, 6) == 1 and 0 or 1 })
  end
  return shape
end

local function images(channels, least)
  local shape = { channels, between(least[1], least[1] + 9), between(least[2], least[2] + 19) }
  return maybe(shape) or { between(0, 3), unpack(shape) }
end

describe("the fused kernel of", function()
  after_each(function() moth.configure({ threads = 0 }) end)

  for _, op in ipairs({ "softmax", "log_softmax" }) do
    fused(op, 18, function(random, seed)
      local x = random(({ { 20, 2100 }, { 300, 130 }, { 3, 70, 300 } })[seed] or small_shape(0))
      local dim = ({ -1, 1, 2 })[seed] or between(1, math.max(x:ndim(), 1))
      return { inputs = { x }, call = function(t) return moth[op](t, dim) end }
    end)
  end

  fused("layer_norm", 24, function(random, seed)
    local x = random(({ { 40, 2100 }, { 3000, 33 } })[seed] or small_shape(1))
    local sizes = { unpack(x:shape(), seed <= 2 and 2 or between(1, x:ndim())) }
    return {
      inputs = { x, maybe(random(sizes)), maybe(random(sizes)) },
      call = function(t, weight, bias) return t:layer_norm(sizes, weight, bias, 0.1) end,
    }
  end)

  fused("rms_norm", 24, function(random, seed)
    local x = random(({ { 40, 2100 }, { 3000, 33 } })[seed] or small_shape(1))
    local sizes, eps = { unpack(x:shape(), seed <= 2 and 2 or between(1, x:ndim())) }, seed > 2 and 0.1 or nil
    return {
      inputs = { x, maybe(random(sizes)) },
      call = function(t, weight) return t:rms_norm(sizes, weight, eps) end,
    }
  end)

  fused("batch_norm", 30, function(random, seed)
    local x = random(({ { 3, 9, 50, 45 }, { 2100, 33 } })[seed] or small_shape(2))
    local channels, training = { x:size(2) }, x:numel() ~= x:size(2) and (seed <= 2 or seed % 4 > 0)
    local mean, variance = random(channels), random(channels):abs()
    return {
      inputs = { x, maybe(random(channels)), maybe(random(channels)) },
      call = function(t, weight, bias)
        local means, variances = mean:to(t:dtype(), { copy = true }), variance:to(t:dtype(), { copy = true })
        return t:batch_norm(means, variances, weight, bias, training, 0.3, 0.1), means, variances
      end,
    }
  end)

  fused("cross_entropy", 36, function(random, seed)
    local shape = ({ { 20, 2100 }, { 4000, 10 } })[seed] or small_shape(1)
    local dim = math.min(#shape, 2)
    shape[dim] = math.max(shape[dim], 2)
    local x, classes = random(shape), table.remove(shape, dim)
    local weight, ignored = maybe(random({ classes }):abs() + 0.5), maybe(2)
    local reduction, smoothing = pick({ "mean", "sum", "none" }), maybe(0.25)
    local target = seed % 5 < 3 and laid_out(moth.randint(1, classes, shape)) or random(x:shape()):softmax(dim)
    return {
      inputs = { x, target },
      call = function(t, labels)
        local options = { reduction = reduction, ignore_index = ignored, label_smoothing = smoothing }
        options.weight = weight and weight:to(t:dtype())
        return t:cross_entropy(labels, options)
      end,
    }
  end)

  -- The input, the weight, and the stride, padding and dilation.
  local LARGE = {
    { { 2, 23, 25, 21 }, { 19, 23, 3, 3 }, 1, 1, 1 },
    { { 1, 30, 7, 7 }, { 260, 30, 3, 3 }, 2, 1, 1 },
    { { 2, 2, 3, 1000 }, { 5, 2, 2, 5 }, { 1, 2 }, 3, { 1, 3 } },
    { { 1, 3, 61, 50 }, { 8, 3, 7, 7 }, 2, 3, 1 },
    { { 19, 1, 30, 16 }, { 2, 1, 14, 15 }, 1, { 20, 0 }, { 3, 1 } },
  }

  fused("conv2d", 60, function(random, seed)
    local groups, case = LARGE[seed] and 1 or between(1, 3), LARGE[seed]
    if not case then
      local kernel, dilation, inputs = pair(1, 4), pair(1, 3), between(seed % 20 == 0 and 0 or 1, 3)
      local least = { dilation[1] * (kernel[1] - 1) + 1, dilation[2] * (kernel[2] - 1) + 1 }
      local weight = { groups * between(1, 9), inputs, unpack(kernel) }
      case = { images(groups * inputs, least), weight, pair(1, 4), pair(0, 3), dilation }
    end
    return {
      inputs = { random(case[1]), random(case[2]), maybe(random({ case[2][1] })) },
      call = function(x, weight, bias) return x:conv2d(weight, bias, case[3], case[4], case[5], groups) end,
    }
  end, NUMBERS)

  local function pooling_window()
    local kernel = pair(1, 4)
    return kernel, maybe(pair(1, 3)), { between(0, math.floor(kernel[1] / 2)), between(0, math.floor(kernel[2] / 2)) }
  end

  fused("max_pool2d", 50, function(random, seed)
    local kernel, stride, padding = pooling_window()
    local dilation, ceil_mode = pair(1, 2), maybe(true)
    local least = { dilation[1] * kernel[1], dilation[2] * kernel[2] }
    if seed % 3 == 1 then
      kernel, stride, padding, dilation, least = { 2, 2 }, nil, 0, 1, { 7, 7 }
    end
    local x = random(seed == 1 and { 5, 18, 28, 28 } or images(5, least))
    return {
      inputs = { x:is_floating_point() and maybe(x:round()) or x }, -- with ties
      call = function(t) return t:max_pool2d(kernel, stride, padding, dilation, ceil_mode) end,
    }
  end, NUMBERS)

  fused("avg_pool2d", 40, function(random, seed)
    local kernel, stride, padding = pooling_window()
    local ceil_mode, count_include_pad, divisor = maybe(true), between(0, 1) == 1, maybe(maybe(pick({ 3, -2 })))
    return {
      inputs = { random(seed == 1 and { 5, 18, 28, 28 } or images(2, kernel)) },
      call = function(t) return t:avg_pool2d(kernel, stride, padding, ceil_mode, count_include_pad, divisor) end,
    }
  end, NUMBERS)

  fused("adaptive_avg_pool2d", 24, function(random)
    local size = pair(0, 8)
    return { inputs = { random(images(2, { 1, 1 })) }, call = function(t) return t:adaptive_avg_pool2d(size) end }
  end)

  it("attention of one query for each head, where heads share their keys and values", function()
    local options = { dtype = "float64" }
    local query = moth.randn({ 2, 100, 3, 1, 8 }, options):transpose(2, 3)
    local key = moth.randn({ 2, 3, 1, 7, 8 }, options):expand({ 2, 3, 100, 7, 8 })
    local value = moth.randn({ 2, 3, 1, 7, 5 }, options):expand({ 2, 3, 100, 7, 5 })
    for _, case in ipairs({ {}, { is_causal = true }, { attn_mask = moth.randn({ 3, 100, 1, 7 }):gt(0) } }) do
      local apart = query:attention(key:contiguous(), value:contiguous(), case)
      assert.near(0, (query:attention(key, value, case) - apart):abs():amax():item(), TOLERANCES.float64)
    end
  end)

  fused("attention", 42, function(random, seed)
    local function size() return between(1, 12) == 1 and 0 or pick({ 1, 2, 5, 19 }) end
    local queries, keys, features, values = unpack(
      ({ { 200, 130, 16, 9 }, { 100, 300, 5, 33 }, { 1, 300, 64, 64 } })[seed] or { size(), size(), size(), size() }
    )
    local batch = seed <= 3 and { 2 } or pick({ {}, { 3 }, { 2, 3 } })
    local function shape(rows, columns)
      local sizes = { unpack(batch) }
      sizes[#batch + 1], sizes[#batch + 2] = rows, columns
      return sizes
    end
    local mask = maybe(random(pick({ shape(queries, keys), { queries, keys }, { keys }, { queries, 1 } })))
    local is_causal, scale = seed == 1 or maybe(true), maybe(0.3)
    local key = maybe(random({ keys, features }):expand(shape(keys, features))) or random(shape(keys, features))
    return {
      inputs = {
        random(shape(queries, features)),
        key,
        random(shape(keys, values)),
        mask and maybe(mask:gt(-0.5)) or mask,
      },
      call = function(q, k, v, attn_mask) return q:attention(k, v, attn_mask, is_causal, scale) end,
    }
  end)
end)

describe("the gradient of pooling", function()
  it("is 0 at once where there are no windows, however many rows they have", function()
    local grad = moth.empty({ 1, 2 ^ 40, 0 })
    assert.same({ { { 0, 0 } } }, grad:adaptive_avg_pool2d_backward({ 1, 1, 2 }):totable())
  end)
end)
