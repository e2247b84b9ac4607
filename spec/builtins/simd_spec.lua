local helpers = require("spec.support.helpers")
local moth = require("moth")

-- Gives a table of results, each large enough for several tasks. It is text, so that another process can run it.
local WORK = [[
  local moth = require("moth")
  moth.seed(1)
  local x, y, tall = moth.randn({ 530, 601 }), moth.rand({ 601, 530 }), moth.rand({ 90001, 3 }, { dtype = "float64" })
  local ints, param = moth.randint(-9, 9, { 530, 601 }), x:clone()
  local image, filters = x:view({ 10, 53, 601 }), y:flatten():narrow(1, 1, 630):view({ 7, 10, 3, 3 })
  local brain, half, in_8_bits, in_4_bits = x:to("bfloat16"), x:to("float16"), x:quantize(), x:quantize(4)
  return {
    exact = {
      brain = brain, in_8_bits = in_8_bits, in_4_bits = in_4_bits, dequantized = in_4_bits:dequantize(601),
      randn = x, rand = y, randint = ints, add = x + y:t(), div = tall / tall[1], sqrt = y:sqrt(),
      lerp = x:lerp(x[1], y:t()), floor = (9 * x):floor(), half = x:t():to("float16"), compare = x:gt(ints),
      sum = tall:sum(), rows = x:sum(2), columns = tall:sum(1), mean = x:t():mean(2), amax = x:amax(1),
      argmax = x:argmax(2), integers = ints:matmul(ints[1]),
      few_integers = ints:slice(1, 1, 9):matmul(ints:t():contiguous()),
      adam = param:adam_step_(y:t(), x / 2, x:square(), 3), total = x:sum(), downward = x:sum(1),
      transposed = x:t():contiguous(), max_pool = image:max_pool2d(3, 2, 1), halved = image:max_pool2d(2),
    },
    rounded = {
      exp = x:exp(), tanh = x:tanh(), log = tall:log(), sin = (100 * x):sin(), erf = x:erf(), pow = y ^ y,
      gelu = x:gelu(), softmax = x:softmax(2), matmul = x:matmul(y:slice(2, 1, 40)),
      vector = x:matmul(x[1]), row = y[1]:matmul(x), dot = x:flatten():dot(y:flatten()), gelu_tanh = x:gelu("tanh"),
      three_rows = x:slice(1, 1, 3):matmul(y), ten_rows = x:slice(1, 1, 10):matmul(y),
      five_dots = y:t():slice(1, 1, 5):linear(x), points = tall:matmul(tall:slice(1, 1, 3)),
      brain_row = brain[1]:linear(brain), brain_layer = brain:slice(1, 1, 40):linear(brain),
      half_row = half:t()[1]:matmul(half), half_layer = half:slice(1, 1, 40):linear(half),
      quantized_row = x[1]:quantized_linear(in_8_bits), quantized_layer = x:slice(1, 1, 40):quantized_linear(in_4_bits),
      layer = x:slice(1, 1, 40):linear(x),
      small = x:slice(1, 1, 250):slice(2, 1, 200):matmul(y:slice(1, 1, 200):slice(2, 1, 99)),
      conv = image:conv2d(filters, nil, 2, 1), conv_weight = image:conv2d_backward_weight(image, 3, 1, 1),
      layer_norm = x:layer_norm({ 601 }), attention = x:slice(1, 1, 70):attention(y:t(), x),
      rms_norm = x:rms_norm({ 601 }, x[1]), gelu_backward = x:gelu_backward(x + 1),
      stack = image:matmul(y:slice(2, 1, 20):expand({ 10, 601, 20 })),
    },
  }
]]

-- Prints one line for each result: its name, and a sum in which every element has its own weight.
local REPORT = ([[
  for group, results in pairs((function() %s end)()) do
    for name, t in pairs(results) do
      local weighted = t:to("float64"):flatten():abs() * require("moth").linspace(1, 2, t:numel())
      print(("%%s.%%s %%.17g"):format(group, name, weighted:sum():item()))
    end
  end
]]):format(WORK)

describe("threads", function()
  after_each(function() moth.configure({ threads = 0 }) end)

  it("repeat a number over whole rows when their share starts in the middle of one", function()
    moth.configure({ threads = 2 })
    for number, width in ipairs({ 520, 700, 1000, 1031 }) do
      local wide = moth.ones({ 300, width + 1 })
      for _, x in ipairs({ wide:slice(2, 2), wide:slice(2, 1, 1):expand({ 300, width }) }) do
        local product = x * (number + 1)
        assert.same({ number + 1, number + 1 }, { product:amin():item(), product:amax():item() })
      end
    end
  end)

  it("give the same bits, however many there are", function()
    moth.scope(function()
      local work = assert(loadstring(WORK))
      moth.configure({ threads = 1 })
      local alone = work()
      for _, threads in ipairs({ 2, 5 }) do
        moth.configure({ threads = threads })
        for group, results in pairs(work()) do
          for name, t in pairs(results) do
            assert.is_true(t:eq(alone[group][name]):all():item(), name .. " on " .. threads)
          end
        end
      end
    end)
  end)
end)

describe("the SIMD level", function()
  local function is_available(level)
    return helpers.launch({ "--version" }, "MOTH_SIMD=" .. level):match("SIMD (%w+)") == level
  end

  local function sums(level)
    local output, status = helpers.launch({ "-e", REPORT }, "MOTH_SIMD=" .. level)
    assert.equal(0, status, output)
    local found = {}
    for name, sum in output:gmatch("(%S+) (%S+)\n") do
      found[name] = assert(tonumber(sum), output)
    end
    assert.is_number(found["exact.sum"], output)
    return found
  end

  it("can always be lowered to portable", function() assert.is_true(is_available("portable")) end)

  local function check_narrow_kernels(level)
    local output, status = helpers.launch({ "spec/support/narrow_checks.lua" }, "MOTH_SIMD=" .. level)
    assert.equal(0, status, output)
  end

  it("portable is right for 16-bit and quantised weights", function() check_narrow_kernels("portable") end)

  local portable_sums
  for _, level in ipairs({ "avx2", "avx512", "avx512vnni", "avx512bf16" }) do
    if is_available(level) then
      it(level .. " agrees with portable", function()
        local got = sums(level)
        portable_sums = portable_sums or sums("portable")
        for name, sum in pairs(portable_sums) do
          assert.near(sum, got[name], name:find("^exact") and 0 or 1e-6 * sum, name)
        end
      end)

      it(level .. " is right for 16-bit and quantised weights", function() check_narrow_kernels(level) end)
    else
      pending(level .. " agrees with portable: this processor lacks it")
    end
  end
end)
