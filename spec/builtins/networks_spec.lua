local helpers = require("spec.support.helpers")
local moth = require("moth")

local close, raises, ints = helpers.close, helpers.raises, helpers.ints
local INF, NAN = math.huge, 0 / 0

local function ones(...) return moth.ones({ ... }) end

local function counting(...)
  local t = moth.empty({ ... })
  return moth.range(1, t:numel(), { dtype = "float32" }):view(t:shape())
end

local parts = moth.mode({
  name = "parts",
  fallback = function(_, call) return call.op.tags.composite and call:decompose() or call:forward() end,
})

-- A test of both the fused kernels and the composites.
local function both(title, test)
  it(title, test)
  it(title .. ", in parts", function() moth.with(parts, test) end)
end

describe("softmax", function()
  it("is right for rows of any short length, and gives equal rows equal bits", function()
    for _, dtype in ipairs({ "float32", "float64" }) do
      for length = 1, 130 do
        local x, grad = moth.randn({ 23, length }):to(dtype), moth.randn({ 23, length }):to(dtype)
        local shares = x:exp() / x:exp():sum(2, true)
        close(shares, x:softmax(2))
        close(shares:log(), x:log_softmax(2))
        close((grad - (grad * shares):sum(2, true)) * shares, grad:softmax_backward(shares, 2))
        close(grad - shares * grad:sum(2, true), grad:log_softmax_backward(shares:log(), 2))
        close(-shares:select(2, 1):log():mean(), x:cross_entropy(moth.ones({ 23 }, { dtype = "int64" })))
        assert.is_true(x:log_softmax(2)[-1]:equal(x[-1]:log_softmax(1)) and x:softmax(2)[1]:equal(x[1]:softmax(1)))
      end
    end
  end)

  both("takes any finite numbers, and gives NaN where PyTorch does", function()
    local x =
      moth.tensor({ { 1e30, 1e30, -1e30 }, { 0, -INF, -200 }, { -INF, -INF, -INF }, { INF, 0, 0 }, { 0, NAN, 0 } })
    local undefined = { NAN, NAN, NAN }
    close({ { 0.5, 0.5, 0 }, { 1, 0, 0 }, undefined, undefined, undefined }, x:softmax(2), 0)
    close(
      { { -math.log(2), -math.log(2), -2e30 }, { 0, -INF, -200 }, undefined, undefined, undefined },
      x:log_softmax(2)
    )
    local wide = x:tile({ 2, 1 })
    close({ wide:softmax(2), wide:log_softmax(2) }, { wide:t():softmax(1):t(), wide:t():log_softmax(1):t() })
  end)

  both("converts to a dtype first", function()
    close({ 0.5, 0.5 }, ints({ 7, 7 }):softmax(1, { dtype = "float64" }))
    close({ 0.5, 0.5 }, moth.tensor({ 256, 256.5 }):softmax(1, { dtype = "bfloat16" }))
    local x = moth.tensor({ 0, 0 }, { dtype = "float16" }):requires_grad_()
    local y = x:log_softmax(1, { dtype = "float32" })
    y[1]:backward()
    assert.same({ "float32", "float16", { 0.5, -0.5 } }, { y:dtype(), x.grad:dtype(), x.grad:totable() })
  end)

  it("stays accurate on a long row", function()
    local x = moth.full({ 2 ^ 21 }, -0.1)
    x[1] = 0
    close(1, x:softmax(1)[1] * (1 + (2 ^ 21 - 1) * math.exp(-0.1)), 1e-6)
  end)
end)

describe("the norms", function()
  both("keep the digits of small changes in large numbers", function()
    close({ -1, 1, -1, 1 }, moth.tensor({ 1e6, 1e6 + 1, 1e6, 1e6 + 1 }):layer_norm({ 4 }, { eps = 0 }))
    close({ { -1 }, { 1 } }, moth.tensor({ { 1e6 }, { 1e6 + 1 } }):batch_norm(nil, nil, { training = true, eps = 0 }))
  end)

  it(
    "give zeros for a constant row",
    function() assert.equal(0, moth.full({ 777 }, 1234.567):layer_norm({ 777 }):abs():amax():item()) end
  )

  both("take float32 parameters beside 16-bit inputs", function()
    local x, weight = moth.tensor({ { 1, 3 }, { 3, 1 } }, { dtype = "float16" }), ones(2):requires_grad_()
    for _, y in ipairs({ x:layer_norm({ 2 }, weight), x:batch_norm(ones(2), ones(2), weight, nil, true) }) do
      assert.equal("float16", y:dtype())
      y[1]:sum():backward()
    end
    close({ -2, 2 }, weight.grad)
  end)

  both("batch_norm moves the running statistics only when training", function()
    local x, mean, variance = moth.tensor({ { 1 }, { 5 } }), moth.zeros({ 1 }), ones(1)
    close({ { 1 }, { 5 } }, x:batch_norm(mean, variance, { eps = 0 }))
    moth.zeros({ 0, 1 }):batch_norm(mean, variance, { training = true })
    close({ { 0 }, { 1 } }, { mean, variance })
    x:requires_grad_():batch_norm(mean, variance, { training = true, momentum = 0.5 }):sum():backward()
    close({ { 1.5 }, { 4.5 } }, { mean, variance })
    assert.is_false(mean:requires_grad())
  end)

  both("batch_norm has an infinite mean wherever the infinity is", function()
    local mean = moth.zeros({ 2 })
    moth.tensor({ { INF, 1 }, { 1, -INF } }):batch_norm(mean, ones(2), { training = true })
    close({ INF, -INF }, mean)
  end)

  it("batch_norm counts a write only when training", function()
    local shared = ones(1):expand({ 3 })
    close({ { 0, 1, 2 } }, counting(1, 3):batch_norm(shared, shared, { eps = 0 }))
    assert.equal(ones(1):version(), shared:version())
    local mean = ones(3)
    ones(2, 3):batch_norm(mean, ones(3), { training = true })
    assert.equal(shared:version() + 1, mean:version())
  end)

  both("refuse what does not fit", function()
    local x = ones(2, 3)
    raises(function() x:layer_norm({ 2 }) end, "layer_norm", "last sizes", "2x3")
    raises(function() x:layer_norm({}) end, "layer_norm", "a list of 0")
    raises(function() x:layer_norm({ 3 }, nil, ones(1)) end, "'bias' must be of shape 3, got 1")
    raises(function() x:layer_norm({ 3 }, ones(3):to("float64")) end, "float32 and float64")
    raises(function() x:to("int64"):layer_norm({ 3 }) end, "layer_norm", "int64")
    raises(function() x:rms_norm({ 1, 2, 3 }) end, "rms_norm", "last sizes")
    raises(function() x:rms_norm({ 3 }, ones(1)) end, "rms_norm", "'weight'")
    raises(function() x:batch_norm(nil, nil) end, "batch_norm", "running_mean")
    raises(function() x:batch_norm(ones(3), nil, { training = true }) end, "running_var")
    raises(function() x:batch_norm(ones(3), ones(2)) end, "'running_var' must be of shape 3")
    raises(function() ones(1, 3):batch_norm(nil, nil, { training = true }) end, "more than one value")
    raises(function() ones(3):batch_norm(ones(3), ones(3)) end, "{batch, channels, ...}")
  end)
end)

describe("the losses", function()
  it("mse_loss promotes as sub does", function()
    for _, dtype in ipairs({ "int64", "float16", "float32", "float64" }) do
      for _, shapes in ipairs({ { {}, {} }, { { 2 }, {} }, { {}, { 2 } }, { { 2 }, { 2 } } }) do
        local x, target = moth.ones(shapes[1]), moth.zeros(shapes[2], { dtype = dtype })
        assert.equal((x - target):dtype(), x:mse_loss(target):dtype())
        assert.equal(1, target:mse_loss(x):item())
      end
    end
  end)

  it(
    "mse_loss gives a mean that fits, although the sum does not",
    function() close(2 ^ 126, moth.full({ 100 }, 2 ^ 63):mse_loss(moth.zeros({ 100 })):item()) end
  )

  both("leave out a class that is masked by -inf and has no share", function()
    local x, expected = moth.tensor({ { -INF, 1, 1 } }):requires_grad_(), math.log(2)
    local loss = moth.cross_entropy(x, moth.tensor({ { 0, 0.75, 0.25 } }))
    loss:backward()
    close({ expected, { { 0, -0.25, 0.25 } } }, { loss, x.grad })
    close(expected, moth.cross_entropy(x, ints({ 2 }), { weight = moth.tensor({ 0, 1, 1 }), label_smoothing = 1e-9 }))
    close(INF, moth.cross_entropy(x, moth.tensor({ { 0.5, 0.5, 0 } })))
  end)

  both("cross_entropy leaves out ignored targets, and impossible classes", function()
    local x = moth.tensor({ { 0, 0, -INF }, { NAN, 0, 0 } }):requires_grad_()
    close(math.log(2), x:cross_entropy(ints({ 1, -100 })))
    close({ math.log(2), 0 }, x:cross_entropy(ints({ 1, 0 }), { ignore_index = 0, reduction = "none" }))
    close(NAN, x:cross_entropy(ints({ -100, -100 })))
    close(NAN, ones(2, 0):cross_entropy(ones(2, 0)))
    close(INF, x[1]:cross_entropy(ints(3)))
  end)

  both("cross_entropy takes no NaN from an ignored sample, or from the weight of another class", function()
    local x = moth.tensor({ { 0, 0, -INF }, { -INF, -INF, -INF }, { NAN, 0, 0 } }):requires_grad_()
    local loss = x:cross_entropy(ints({ 1, -100, -100 }), { weight = moth.tensor({ 2, INF, NAN }) })
    loss:backward()
    close({ math.log(2), { { -0.5, 0.5, 0 }, { 0, 0, 0 }, { 0, 0, 0 } } }, { loss, x.grad })
    close(x.grad, moth.cross_entropy_backward(ones(), x, ints({ 1, -100, -100 }), "mean", moth.tensor({ 2, INF, NAN })))
    close(NAN, x[1]:cross_entropy(ints(3), { weight = moth.tensor({ 1, 1, 0 }) }))
  end)

  both("cross_entropy weighs and smooths", function()
    local x, weight = moth.tensor({ { 1, 3 }, { 1, 1 } }):log(), moth.tensor({ 1, 2 })
    local quarter, half, rest = math.log(4), math.log(2), math.log(4 / 3)
    close((quarter + 2 * half) / 3, x:cross_entropy(ints({ 1, 2 }), { weight = weight }))
    close(0.9 * quarter + 0.1 * rest, x[1]:cross_entropy(ints(1), { label_smoothing = 0.2 }))
    close((quarter + 2 * half) / 2, x:cross_entropy(moth.eye(2), { weight = weight }))
  end)

  it("mse_loss squares 16-bit floats without overflow", function()
    local x = moth.tensor({ 256, 0, 0, 0 }, { dtype = "float16" })
    local loss = x:mse_loss(moth.zeros_like(x))
    assert.same({ 16384, "float16" }, { loss:item(), loss:dtype() })
  end)

  both("binary_cross_entropy_with_logits is exact at 0 and far from it", function()
    local x = moth.tensor({ 0, -1000, 1000, -30 }):requires_grad_()
    local losses = x:binary_cross_entropy_with_logits(moth.tensor({ 1, 1, 1, 0 }), { reduction = "none" })
    losses:sum():backward()
    close({ math.log(2), 1000, 0, 0 }, losses)
    close(1, losses[4] / math.exp(-30))
    close({ -0.5, -1, 0, 0 }, x.grad)
  end)

  both("refuse what does not fit", function()
    local x = ones(2, 3)
    raises(function() x:cross_entropy(ints({ 1, 4 })) end, "cross_entropy", "from 1 to 3, got 4")
    raises(function() x:cross_entropy(ones(2)) end, "integer classes of 2", "probabilities of 2x3")
    raises(function() x:cross_entropy(x, { weight = ones(2) }) end, "'weight' must be of shape 3")
    raises(function() x:cross_entropy(x, { label_smoothing = NAN }) end, "label_smoothing")
    raises(function() x:cross_entropy(x, { reduction = "max" }) end, "reduction", "max")
    raises(function() x:binary_cross_entropy_with_logits(ones(3)) end, "2x3", "same shape")
    raises(function() ones(3):binary_cross_entropy_with_logits(ones(3), x) end, "binary_cross_entropy_with_logits")
  end)
end)

describe("convolution", function()
  both('pads the end more where "same" is uneven', function()
    local x, weight = counting(1, 4):requires_grad_(), moth.tensor({ { { 1, 10 } } })
    local y = x:conv1d(weight, { padding = "same" })
    y:sum():backward()
    close({ { { 21, 32, 43, 4 } }, { { 1, 11, 11, 11 } } }, { y, x.grad })
    close({ { 21, 32, 43 } }, x:conv1d(weight, { padding = "valid" }))
    assert.same({ 1, 5, 6 }, ones(1, 5, 6):conv2d(ones(1, 1, 2, 3), { padding = "same", dilation = 3 }):shape())
  end)

  both("keeps NaN to the windows that hold it", function()
    local x = moth.tensor({ { 1, 1, NAN, 1, 1, 1, 1, 1, 1, 1, INF } })
    close({ { 2, NAN, NAN, 2, 2, 2, 2, 2, 2, INF } }, x:conv1d(ones(1, 1, 2)))
    close(
      { { { { INF, INF } } } },
      ones(1, 1, 9):conv2d_backward_weight(ones(1, 1, 10):index_put({ false, false, ints({ 5 }) }, INF), { 1, 2 })
    )
  end)

  it("keeps an infinite weight to the inputs that it meets", function()
    moth.seed(1)
    for _, options in ipairs({
      { stride = 1 },
      { stride = 2, padding = 1 },
      { stride = { 3, 2 }, dilation = { 2, 3 }, padding = 4 },
    }) do
      local x, weight = ones(2, 9, 8), moth.randn({ 3, 2, 3, 3 })
      weight:set(2, 1, 1, 3, INF)
      local args = { moth.randn(x:conv2d(weight, options):shape()), weight, x:shape(), options }
      close(moth.with(parts, moth.conv2d_backward_input, unpack(args)), moth.conv2d_backward_input(unpack(args)))
    end
  end)

  it("takes the largest strides, paddings and dilations", function()
    local huge, x = 2 ^ 31 - 1, moth.full({ 1, 1, 1 }, 5):requires_grad_()
    local y = x:conv2d(counting(1, 1, 2, 2), nil, huge, huge, huge)
    y:sum():backward()
    close({ { { { 20, 15 }, { 10, 5 } } }, { { { 10 } } } }, { y, x.grad })
  end)

  both("refuses what does not fit", function()
    local x, weight = ones(1, 4, 5, 5), ones(2, 4, 3, 3)
    raises(function() ones(5, 5):conv2d(weight) end, "conv2d", "{batch, channels, height, width}", "5x5")
    raises(function() x:conv2d(ones(2, 3, 3, 3)) end, "takes 3 channels", "has 4")
    raises(function() x:conv2d(ones(2, 4, 0, 3)) end, "weight", "2x4x0x3")
    raises(function() x:conv2d(weight, ones(3)) end, "'bias' must be of shape 2")
    raises(function() x:conv2d(weight:to("float64")) end, "float32 and float64")
    raises(function() x:conv2d(weight, { dilation = 3 }) end, "spans 7", "height is 5")
    raises(function() x:conv2d(weight, { stride = 0 }) end, "stride must be from 1")
    raises(function() x:conv2d(weight, { stride = {} }) end, "stride", "empty list")
    raises(function() x:conv2d(weight, { padding = 2 ^ 53 }) end, "padding must be from 0")
    raises(function() x:conv2d(weight, { groups = 0 }) end, "0 groups")
    raises(function() x:conv2d(ones(3, 2, 1, 1), { groups = 2 }) end, "3 output channels")
    raises(function() x:conv2d(weight, { padding = "full" }) end, '"same"', "full")
    raises(function() x:conv2d(weight, { padding = "same", stride = 2 }) end, "stride of 1, got 2")
    raises(function() x:conv1d(weight[1]) end, "conv1d", "{batch, channels, length}")
    raises(function() x[1]:conv1d(ones(1, 5, 1), { stride = {} }) end, "conv1d", "stride", "empty list")
    raises(function() x:gt(0):conv2d(weight:gt(0)) end, "bool")
  end)
end)

describe("pooling", function()
  both("sends the gradient of a tie to its first element, and never to the padding", function()
    local x = moth.tensor({ { { 2, 2, 1 }, { -INF, -INF, -INF } } }):requires_grad_()
    local y = x:max_pool2d({ 1, 3 }, 1, { 0, 1 })
    y:backward(ones(1, 2, 3))
    close({ { { 2, 2, 2 }, { -INF, -INF, -INF } } }, y)
    close({ { { 2, 1, 0 }, { 2, 1, 0 } } }, x.grad)
  end)

  both("passes NaN on", function()
    close({ { { NAN, 4 } } }, moth.tensor({ { { NAN, 9, 3, 4 } } }):max_pool2d({ 1, 2 }))
    close({ { { NAN, 3.5 } } }, moth.tensor({ { { 1, NAN, 3, 4 } } }):adaptive_avg_pool2d({ 1, 2 }))
  end)

  both("with ceil_mode, keeps a last window that starts in the image", function()
    local x = counting(1, 1, 5)
    close({ { { 2, 4, 5 } } }, x:max_pool2d({ 1, 2 }, { ceil_mode = true }))
    close({ { { 1, 3, 5 } } }, x:max_pool2d({ 1, 2 }, { ceil_mode = true, padding = { 0, 1 } }))
    close({ { { 1.5, 3.5, 5 } } }, x:avg_pool2d({ 1, 2 }, { ceil_mode = true }))
  end)

  both("drops the fraction of an average of integers", function()
    close({ { { 1, -1 } } }, ints({ { { 1, 2, -1, -2 } } }):avg_pool2d({ 1, 2 }), 0)
    close({ { { -2 ^ 63 } } }, ints({ { { -2 ^ 63 } } }):avg_pool2d(1, { divisor_override = -1 }), 0)
  end)

  both("refuses what does not fit", function()
    local x = ones(1, 4, 4)
    raises(function() x:max_pool2d(5) end, "max_pool2d", "spans 5")
    raises(function() x:max_pool2d(0) end, "kernel_size must be from 1")
    raises(function() x:avg_pool2d(3, 1, 2) end, "avg_pool2d", "at most half")
    raises(function() x:avg_pool2d(2, { divisor_override = 0 }) end, "divisor_override")
    raises(function() x:adaptive_avg_pool2d(-1) end, "adaptive_avg_pool2d", "output_size")
    raises(function() ones(1, 0, 4):adaptive_avg_pool2d(1) end, "cannot be empty")
  end)
end)

describe("scaled_dot_product_attention", function()
  local attend = moth.scaled_dot_product_attention

  both("gives zeros, and no gradient, for a query that may see no key", function()
    for _, mask in ipairs({ moth.tensor({ { true }, { false } }), moth.tensor({ { 0 }, { -INF } }) }) do
      local query, value = ones(2, 4):requires_grad_(), counting(2, 1):requires_grad_()
      local out = attend(query, ones(2, 4), value, mask)
      out:sum():backward()
      close({ { { 1.5 }, { 0 } }, { { 0.5 }, { 0.5 } }, moth.zeros({ 2, 4 }) }, { out, value.grad, query.grad })
    end
  end)

  both("lets no hidden key or value reach a result or a gradient, even if it is not finite", function()
    local seen = moth.range(1, 70):le(40)
    for _, options in ipairs({ { seen }, { moth.where(seen, 0, -INF):to("float32") }, { nil, 0, true } }) do
      local function outcome(hidden)
        moth.seed(1)
        local query, key, value = moth.randn({ 2, 40, 8 }), moth.randn({ 2, 70, 8 }), moth.randn({ 2, 70, 8 })
        key:slice(2, 41):fill_(hidden)
        value:slice(2, 41):fill_(hidden)
        local out = attend(query:requires_grad_(), key:requires_grad_(), value:requires_grad_(), unpack(options, 1, 3))
        out:square():sum():backward()
        return { out, query.grad, key.grad, value.grad }
      end
      for _, hidden in ipairs({ NAN, INF, -INF }) do
        close(outcome(0), outcome(hidden))
      end
    end
  end)

  both("passes on a NaN to the queries that see it, and to no others", function()
    local value = moth.tensor({ { 1, 1 }, { NAN, 3 }, { 5, 5 } })
    close({ { 1, 1 }, { NAN, 2 }, { NAN, 3 } }, attend(ones(3, 1), ones(3, 1), value, { is_causal = true }))
    close({ { 1 }, { NAN }, { NAN } }, attend(ones(3, 2), value, ones(3, 1), { is_causal = true }))
  end)

  both("shares keys among heads, and broadcasts batches", function()
    local query, key, value, mask =
      moth.randn({ 2, 6, 3, 4 }), moth.randn({ 2, 5, 4 }), moth.randn({ 1, 2, 5, 2 }), moth.randn({ 6, 1, 5 })
    local heads = ints({ 1, 1, 1, 2, 2, 2 })
    local repeated = attend(query, key:index_select(1, heads), value:index_select(2, heads), mask)
    close(repeated, attend(query, key, value, mask, { enable_gqa = true }))
  end)

  both("drops weights, and scales the rest", function()
    local function draw()
      return attend(ones(50, 1), ones(20, 1), moth.eye(20), { dropout_p = 0.75, generator = moth.generator(1) })
    end
    local weights = draw()
    close(weights, draw(), 0)
    close({ 0, 0.2 }, { weights:amin(), weights:amax() })
    close(0.25, weights:gt(0):to("float32"):mean(), 0.05)
  end)

  it("copies no cache, and holds few scores at once", function()
    local cache, long = ones(4, 2048, 64):narrow(2, 1, 2000), ones(1500, 2)
    collectgarbage()
    finally(function() moth.configure({ max_bytes = 0, threads = 0 }) end)
    moth.configure({ max_bytes = moth.memory().bytes + 2 ^ 20, threads = 1 })
    close(256, attend(ones(4, 1, 64), cache, cache):sum())
    close(3000, attend(long, long, long):sum(), 1e-4)
  end)

  both("refuses what does not fit", function()
    local x = ones(4, 3, 2)
    raises(function() attend(x, ones(4, 3, 5), x) end, "scaled_dot_product_attention", "4x3x5")
    raises(function() attend(x, x, ones(2)) end, "at least 2 dimensions")
    raises(function() attend(x, ones(2, 3, 2), ones(2, 3, 2)) end, "enable_gqa")
    raises(function() attend(x, ones(3, 3, 2), ones(3, 3, 2), { enable_gqa = true }) end, "4 query heads")
    raises(function() attend(x, x, x, ones(2, 3)) end, "mask of 2x3", "4x3x3")
    raises(function() attend(x, x, x, ints({ 1 })) end, "mask", "int64")
    raises(function() attend(x, x, x, { dropout_p = 2 }) end, "scaled_dot_product_attention", "2")
  end)
end)

describe("the backward ops", function()
  both("refuse a gradient that does not fit", function()
    local grad, x, weight = ones(1, 2, 2), ones(1, 3, 3), ones(1, 1, 1, 1)
    for op, args in pairs({
      softmax_backward = { x, 1 },
      log_softmax_backward = { x, 1 },
      layer_norm_backward = { x, { 3 } },
      rms_norm_backward = { x, { 3 } },
      batch_norm_backward = { x, ones(3), ones(3) },
      cross_entropy_backward = { x, x },
      conv2d_backward_input = { weight, x:shape() },
      conv2d_backward_weight = { x, 1 },
      max_pool2d_backward = { x, 1 },
      avg_pool2d_backward = { x:shape(), 1 },
      adaptive_avg_pool2d_backward = { { 2, 3, 3 } },
      attention_backward = { x, x, x },
    }) do
      raises(function() moth[op](grad, unpack(args)) end, op, "'grad' must be of shape")
      raises(function() moth[op](x:to("int64"), unpack(args)) end, op, "int64")
    end
    raises(function() grad:avg_pool2d_backward({ 1, -2, 2 }, 1) end, "bad input of 1x-2x2")
    raises(function() grad:conv2d_backward_input(weight, { 1, 1, 1, 1, 1, 1, 1, 1, 1 }) end, "a longer list")
  end)
end)

describe("the networks' composites", function()
  it("have second derivatives, and forward ones", function()
    moth.seed(1)
    local function randn(...) return moth.randn({ ... }, { dtype = "float64" }) end
    for fn, inputs in pairs({
      [function(x, w) return x:conv_transpose2d(w, nil, 2, 1, 1) end] = { randn(1, 2, 2), randn(1, 2, 2, 2) },
      [moth.conv3d] = { randn(1, 3, 1, 2), randn(1, 1, 2, 1, 2), randn(1) },
      [function(x, w) return x:group_norm(1, w) end] = { randn(1, 2, 2), randn(2) },
      [function(x, w) return x:instance_norm({ weight = w }) end] = { randn(2, 1, 3), randn(1) },
      [function(x) return x:interpolate(3, { mode = "linear" }):square() end] = { randn(1, 1, 2) },
      [function(x, grid) return x:grid_sample(grid, "bicubic") end] = { randn(1, 1, 2, 2), randn(1, 1, 2, 2) },
      [moth.cosine_similarity] = { randn(1, 3), randn(1, 3) },
    }) do
      moth.testing.gradcheck(fn, inputs)
    end
  end)

  it("instance_norm only reads the statistics that it normalizes by", function()
    local mean, variance, x = ones(1), ones(1) * 4, ones(2, 1, 1, 3):requires_grad_()
    local function norm(t) return t:instance_norm(mean, variance, { use_input_stats = false, eps = 0 }) end
    norm(norm(x)):sum():backward()
    helpers.close({ x / 4, x * 0 }, { x.grad, moth.vmap(norm)(x) })
  end)

  it("refuse bad arguments", function()
    local volume, filter, image, kernel = ones(1, 2, 2, 2), ones(1, 1, 1, 1, 1), ones(2, 2, 2), ones(2, 1, 2, 2)
    for text, call in pairs({
      ["conv3d: needs an input of {batch, channels, depth"] = { moth.conv3d, image, filter },
      ["the kernel spans 3, but the input's depth is 2"] = { moth.conv3d, volume, ones(1, 1, 3, 1, 1) },
      ["takes 2 channels in 1 groups, but the input has 1"] = { moth.conv3d, volume, ones(1, 2, 1, 1, 1) },
      ["stride and dilation must be at least 1"] = { moth.conv3d, volume, filter, { stride = 0 } },
      ["needs a weight of {in_channels"] = { moth.conv_transpose1d, image, kernel },
      ["takes 2 channels in 3 groups"] = { moth.conv_transpose2d, image, kernel, { groups = 3 } },
      ["output_padding must be"] = { moth.conv_transpose2d, image, kernel, { output_padding = 1 } },
      ["a padding of 2 leaves nothing"] = { moth.conv_transpose2d, image, kernel, { padding = 2 } },
      ["'bias' must be of shape 1, got 2"] = { moth.conv_transpose2d, image, kernel, ones(2) },
      ["max_pool1d: needs an input of {batch, channels, length}"] = { moth.max_pool1d, volume, 2 },
      ["channels for 3 groups"] = { moth.group_norm, image, 3 },
      ["'weight' must be of shape 2, got 3"] = { moth.group_norm, image, 1, ones(3) },
      ["more than one value in each channel"] = { moth.instance_norm, ones(2, 2, 1) },
      ["eps cannot be negative"] = { moth.cosine_similarity, image, image, 1, -1 },
    }) do
      helpers.raises(function() call[1](unpack(call, 2)) end, "networks_spec.lua", text)
    end
  end)
end)
