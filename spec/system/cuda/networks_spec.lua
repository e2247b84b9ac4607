--- What the op matrix does not reach in the kernels of networks, such as rows too long for registers.
local moth = require("moth")
local support = require("spec.system.cuda.support")

local agrees, normal = support.agrees, support.normal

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
end)
