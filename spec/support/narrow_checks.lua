-- Holds the kernels for 16-bit floats and quantised blocks to float64. It is a program, so that it can run at each
-- SIMD level. The factors are small integers, so every order of summing gives the same float32 total.
local moth = require("moth")

moth.seed(1)

local function check(got, wanted, ...)
  local agrees = got:eq(wanted):logical_or(got:isnan():logical_and(wanted:isnan())):all():item()
  assert(agrees and got:numel() == wanted:numel(), table.concat({ ... }, " "))
end

local function integers(dtype, ...) return moth.randint(-3, 3, { ... }):to(dtype) end

local function check_product(a, b, ...)
  local wanted = a:to("float64"):matmul(b:to("float64"))
  check(a:matmul(b), wanted:to(a:dtype()), ...)
end

-- Rows, terms and columns: on each side of each change of method, with and without whole blocks.
local SIZES = {
  { 1, 4100, 37 },
  { 1, 4200, 70 },
  { 2, 700, 530 },
  { 6, 2100, 70 },
  { 530, 33, 40 },
  { 300, 601, 3 },
  { 20, 9, 130 },
}
for _, m in ipairs({ 1, 2, 3, 4, 5, 8, 9, 16, 17, 41 }) do
  for _, rest in ipairs({ { 1, 17 }, { 7, 2 }, { 31, 33 }, { 64, 64 }, { 99, 1 }, { 545, 47 } }) do
    SIZES[#SIZES + 1] = { m, rest[1], rest[2] }
  end
end

local function check_16_bit_products(dtype, m, k, n)
  -- They lie among NaNs, which would show in the result if anything else were read.
  local function amid_nans(rows, columns)
    local all = moth.full({ rows + 2, columns + 3 }, 0 / 0, { dtype = dtype })
    return all:narrow(1, 2, rows):narrow(2, 2, columns):copy_(integers(dtype, rows, columns))
  end
  for i, a in ipairs({ amid_nans(m, k), amid_nans(k, m):t() }) do
    for j, b in ipairs({ amid_nans(k, n), amid_nans(n, k):t() }) do
      check_product(a, b, dtype, m, k, n, "layout", i, j)
    end
  end
  local x, weight, bias = integers(dtype, m, k), integers(dtype, n, k), integers(dtype, n)
  local wanted = x:to("float64"):linear(weight:to("float64"), bias:to("float64"))
  check(x:linear(weight, bias), wanted:to(dtype), dtype, m, k, n, "bias")
  weight[{ n, k }], weight[{ 1, math.max(k - 8, 1) }] = math.huge, -math.huge
  check_product(x, weight:t(), dtype, m, k, n, "infinite")
end

local function check_quantized_product(bits, m, k, n)
  local blocks = moth.randint(0, 255, { n, math.ceil(k / 32), 4 * bits + 2 }):to("uint8") -- the padding is not zeros
  blocks:select(3, -2):fill_(0)
  blocks:select(3, -1):copy_(moth.randint(63, 64, { n, blocks:size(2) })) -- scales of 0.5 and 2
  local x, bias = integers("float32", m, k), integers("float32", n)
  local weight = moth.op("dequantize"):rule("composite")(blocks, k, "float64")
  check(moth.dequantize(blocks, k), weight, bits, k, n)
  check(moth.quantized_linear(x, blocks, bias), x:to("float64"):linear(weight) + bias, bits, m, k, n)
  check(moth.quantized_linear(x:to("float64"), blocks), x:to("float64"):linear(weight), bits, m, k, n)
end

for _, size in ipairs(SIZES) do
  moth.scope(check_16_bit_products, "bfloat16", unpack(size))
  moth.scope(check_16_bit_products, "float16", unpack(size))
  moth.scope(check_quantized_product, 8, unpack(size))
  moth.scope(check_quantized_product, 4, unpack(size))
end

for _, dtype in ipairs({ "bfloat16", "float16" }) do
  check_product(integers(dtype, 2, 1, 20, 40), integers(dtype, 3, 40, 35), dtype, "batches")
  check_product(integers(dtype, 50, 40), integers(dtype, 3, 2, 40, 4), dtype, "weights first")
  check_product(integers(dtype, 3, 50, 40), integers(dtype, 40, 4), dtype, "a batch of weights first")
  check_product(integers(dtype, 9, 1):expand({ 9, 40 }), integers(dtype, 40, 70):slice(2, 1, 70, 2), dtype, "gaps")
end

-- Where many rows go through fixed point, that costs at most 2^-14 of the largest input in each block. Inputs that
-- it cannot hold are multiplied as they are.
for _, bits in ipairs({ 8, 4 }) do
  local blocks, x = moth.randn({ 40, 70 }):quantize(bits), moth.randn({ 20, 70 })
  local weight = blocks:dequantize(70, { dtype = "float64" })
  for _, size in ipairs({ 1, 1e30, 1e-30, 1e-36 }) do
    local err = (x * size):quantized_linear(blocks) - (x * size):to("float64"):linear(weight)
    assert(err:abs():amax():item() < 2e-3 * size, size)
  end
  x[{ 3, 70 }] = math.huge
  check(x:quantized_linear(blocks)[3], weight:select(2, 70) * math.huge, bits, "infinite")
end

-- Subnormal operands and totals are kept.
for _, powers in ipairs({ { -130, 100 }, { 100, -130 }, { -65, -65 }, { -56, -56 } }) do
  local a, b = integers("bfloat16", 20, 41) * 2 ^ powers[1], integers("bfloat16", 41, 40) * 2 ^ powers[2]
  assert(a:matmul(b):ne(0):any():item())
  check_product(a, b, "powers", unpack(powers))
  check_product(a, b:t():contiguous():t(), "powers", unpack(powers))
end

-- Long rows are converted by vectors, and elements with gaps between them one by one.
local function spread(t) return moth.stack({ t, t }, 2):select(2, 1) end

local fractions = moth.range(0, 4098, { dtype = "float32" }) / 4096
local numbers = (moth.range(-150, 127, { dtype = "float32" }):exp2():unsqueeze(2) * fractions):flatten()
numbers = moth.cat({ numbers, -numbers, moth.tensor({ math.huge, -math.huge, 0 / 0, 65519.99, 65520 }):tile({ 9 }) })
for _, dtype in ipairs({ "bfloat16", "float16" }) do
  local narrow = spread(numbers):to(dtype)
  check(numbers:to(dtype):to("float64"), narrow:to("float64"), "to", dtype)
  check(narrow:to("float32"), narrow:to("float64"), "from", dtype)
end
