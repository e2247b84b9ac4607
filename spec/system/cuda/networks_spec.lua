--- What the op matrix does not reach in the kernels of networks: the ends of chunks, and rows too long for registers.
--- The sizes are for the emulated GPU, whose chunks are of 2 MiB.
local moth = require("moth")

local TOLERANCES = { float64 = 1e-11, float32 = 1e-4, float16 = 4e-3 }

local function normal(...) return moth.randn({ ... }, { dtype = "float64" }) end

--- Runs an op on the GPU in each of `dtypes`, and on the CPU in float64. Errors count beside the largest element.
local function agrees(dtypes, name, ...)
  local args, count = { ... }, select("#", ...)
  local function run(dtype, computed, device)
    local function moved(t) return (t:is_floating_point() and t:to(dtype):to(computed) or t):to(device) end
    return { moth[name](unpack(moth.map(args, moved), 1, count)) }
  end
  for dtype in dtypes:gmatch("%S+") do
    local got = run(dtype, dtype, "cuda")
    for i, expected in ipairs(run(dtype, "float64", "cpu")) do
      local error = ((got[i]:to("cpu"):to("float64") - expected):abs():amax() / expected:abs():amax()):item()
      assert(error <= TOLERANCES[dtype], ("result %d of %s is off by %g in %s"):format(i, name, error, dtype))
    end
  end
end

describe("on cuda,", function()
  before_each(function() moth.seed(1) end)

  it("cross entropy ignores a masked class that has no share", function()
    local x, target = normal(3, 5), normal(3, 5):softmax(2)
    x:select(2, 2):fill_(-math.huge)
    target:select(2, 2):zero_()
    agrees("float64 float32 float16", "cross_entropy", x, target)
  end)

  it("attention ignores hidden keys and values that are not finite", function()
    local seen, query, grad = moth.range(1, 70):le(40), normal(2, 40, 8), normal(2, 40, 8)
    for _, hidden in ipairs({ 0 / 0, math.huge }) do
      local key, value = normal(2, 70, 8), normal(2, 70, 8)
      key:slice(2, 41):fill_(hidden)
      value:slice(2, 41):fill_(hidden)
      local added = seen:to("float64"):log()
      for _, options in ipairs({ { attn_mask = seen }, { attn_mask = added }, { is_causal = true } }) do
        agrees("float64 float32 float16", "attention", query, key, value, options)
        agrees("float64 float32 float16", "attention_backward", grad, query, key, value, options)
      end
    end
  end)

  it("a convolution crosses chunks of whole images, and chunks within an image", function()
    for _, shape in ipairs({ { 5, 4, 59, 120 }, { 2, 4, 131, 240 } }) do
      local x, weight, options = normal(unpack(shape)), normal(6, 2, 3, 3), { { 1, 2 }, 1, { 2, 1 }, 2 }
      local grad = moth.randn_like(x:conv2d(weight, nil, unpack(options)))
      agrees("float64 float16", "conv2d", x, weight, normal(6), unpack(options))
      agrees("float64 float16", "conv2d_backward_input", grad, weight, shape, unpack(options))
      agrees("float64 float16", "conv2d_backward_weight", grad, x, 3, unpack(options))
    end
  end)

  it("attention crosses chunks of whole heads, and chunks within a head", function()
    for _, sizes in ipairs({ { 5, 200, 301 }, { 2, 520, 511 } }) do
      local heads, queries, keys = unpack(sizes)
      local query, key, value = normal(heads, queries, 3), normal(heads, keys, 3), normal(heads, keys, 2)
      agrees("float64", "attention", query, key, value, normal(heads, queries, keys):gt(-1), true)
      agrees("float16", "attention_backward", normal(heads, queries, 2), query, key, value, normal(queries, keys), true)
    end
  end)

  it("a row may be longer than its threads can hold", function()
    local dtypes, length = "float64 float32 float16", 17003
    local x, grad, classes = normal(2, length), normal(2, length), moth.tensor({ 3, length }, { dtype = "int64" })
    agrees(dtypes, "log_softmax", x, 2)
    agrees(dtypes, "log_softmax_backward", grad, x:log_softmax(2), 2)
    agrees(dtypes, "layer_norm", x, length, normal(length), normal(length))
    agrees(dtypes, "layer_norm_backward", grad, x, length, normal(length))
    agrees(dtypes, "cross_entropy", x, classes, { label_smoothing = 0.5 })
    agrees(dtypes, "cross_entropy_backward", normal(2), x, classes, "none")
  end)

  it("batch norm keeps its precision far from zero", function()
    local x = normal(300, 2, 7) + 100
    agrees("float64 float32", "batch_norm", x, nil, nil, nil, nil, true)
    agrees("float64 float32", "batch_norm_backward", moth.randn_like(x), x, nil, nil, nil, true)
  end)

  it("infinities and NaN reach the results that they reach on the CPU", function()
    local function as_on_cpu(name, ...)
      local args, count = { ... }, select("#", ...)
      local got = { moth[name](unpack(moth.map(args, function(t) return t:to("cuda") end), 1, count)) }
      moth.testing.assert_close(got, { moth[name](...) }, { equal_nan = true, check_device = false, msg = name })
    end
    local inf, nan, T = math.huge, 0 / 0, moth.tensor
    local x, classes = T({ { 0, 1, -inf }, { nan, 0, 0 } }), T({ 1, -100 }, { dtype = "int64" })
    as_on_cpu("cross_entropy", x, classes, { weight = T({ 2, inf, nan }) })
    as_on_cpu("cross_entropy_backward", T(1), x, classes, "mean", T({ 2, inf, nan }))
    local grad = T({ { 1 }, { 2 }, { -4 } })
    as_on_cpu("batch_norm_backward", grad, T({ { 1 }, { 5 }, { 2 } }), nil, nil, T({ inf }), true)
    local mask = T({ { 0, -inf }, { -inf, -inf } })
    as_on_cpu(
      "attention_backward",
      T({ { 1 }, { 2 } }),
      T({ { 1 }, { 2 } }),
      T({ { 1 }, { 3 } }),
      T({ { 1 }, { 2 } }),
      mask
    )
  end)

  it("a class out of range is an error, after which the GPU works", function()
    local scores = moth.zeros({ 2, 3 }, { device = "cuda" })
    local function classes(last) return moth.tensor({ 1, last }, { dtype = "int64", device = "cuda" }) end
    for _, bad in ipairs({ 0, 4, -1 }) do
      local message = "classes run from 1 to 3, got " .. bad
      assert.error_matches(function() scores:cross_entropy(classes(bad)) end, message, 1, true)
      assert.error_matches(function() scores:sum():cross_entropy_backward(scores, classes(bad)) end, message, 1, true)
    end
    assert.near(math.log(3), scores:cross_entropy(classes(3)):item(), 1e-6)
  end)
end)
