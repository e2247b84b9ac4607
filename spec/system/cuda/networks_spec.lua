--- What the op matrix does not reach in the kernels of networks, such as rows too long for registers.
local helpers = require("spec.support.helpers")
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

  it("attention on the tensor cores crosses its tiles, with each kind of mask", function()
    -- The queries, the keys, and the sizes of a key and a value.
    for i, sizes in ipairs({ { 130, 70, 64, 40 }, { 33, 131, 8, 16 }, { 70, 70, 128, 72 }, { 3, 65, 24, 128 } }) do
      local queries, keys, key_size, value_size = unpack(sizes)
      local function heads(count, size) return normal(count, 2, size):transpose(1, 2) end
      local query, key, value = heads(queries, key_size), heads(keys, key_size), heads(keys, value_size)
      local seen = normal(2, queries, keys):gt(-1)
      seen[1][1]:fill_(false)
      local masks = { {}, { is_causal = true }, { attn_mask = seen }, { attn_mask = normal(keys), is_causal = true } }
      for k, options in ipairs(masks) do
        local dtype = (i + k) % 2 == 0 and "float16" or "bfloat16"
        agrees(dtype, "attention", query, key, value, options)
        agrees(dtype, "attention_backward", heads(queries, value_size), query, key, value, options)
      end
    end
  end)

  it("convolutions are right with cuDNN and without it", function()
    local code = [[
      local function all(device)
        moth.seed(1)
        local x, weight, bias = moth.randn({ 2, 4, 9, 11 }), moth.randn({ 6, 2, 3, 2 }), moth.randn({ 6 })
        local inputs = moth.map({ x, weight, bias }, function(t) return t:to(device):requires_grad_() end)
        local out = moth.conv2d(inputs[1], inputs[2], inputs[3], { 1, 2 }, { 2, 1 }, { 2, 1 }, 2)
        out:sin():sum():backward()
        return { out:detach(), inputs[1].grad, inputs[2].grad }
      end
      moth.testing.assert_close(all("cuda"), all("cpu"), { check_device = false, atol = 1e-4, rtol = 1e-4 })
      local ffi = require("ffi")
      ffi.cdef("extern int emulated_convolutions;")
      print(select(2, pcall(function() return ffi.load(%q).emulated_convolutions end)))]]
    for setting, count in pairs({ ["MOTH_CUDNN=1"] = "3\n", ["MOTH_CUDNN=0"] = "0\n" }) do
      local printed =
        support.apart(code:format(helpers.build .. "/libmoth_cuda.so"), "MOTH_EMULATED_CUDNN=1 " .. setting)
      assert.is_true(printed == count or not support.is_emulated, printed)
    end
  end)

  it("products are right on both sides of the size at which cuBLAS takes over", function()
    for _, sizes in ipairs({ { 17, 300, 33 }, { 1, 5000, 1 }, { 150, 1100, 70 }, { 300, 9, 1 } }) do
      local m, k, n = unpack(sizes)
      agrees("float64 float32 float16", "linear", normal(m, k), normal(n, k), normal(n))
      agrees("float32 bfloat16", "matmul", normal(2, k, m):transpose(2, 3), normal(2, k, n))
    end
  end)

  it("sort and topk keep the order of equal elements, in lines of any length", function()
    for _, sizes in ipairs({ { 70, 100, 7 }, { 2, 4096, 4096 }, { 2, 4097, 1025 }, { 2, 21000, 1000 } }) do
      local x = moth.randint(-300, 300, { sizes[1], sizes[2] }):to("float32")
      x[1][3], x[2][5] = 0 / 0, -math.huge
      for _, largest in ipairs({ true, false }) do
        local expected, got = { x:topk(sizes[3], 2, largest) }, { x:to("cuda"):topk(sizes[3], 2, largest) }
        moth.testing.assert_close(got, expected, { equal_nan = true, check_device = false, atol = 0, rtol = 0 })
      end
      assert.is_true(x:t():to("cuda"):argsort(1):to("cpu"):equal(x:t():argsort(1)))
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
