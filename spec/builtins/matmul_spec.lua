local helpers = require("spec.support.helpers")
local moth = require("moth")
local reference = require("spec.support.reference")

local close, raises, check = helpers.close, helpers.raises, reference.check
local random, tensor = reference.random, reference.tensor

--- The product of two stacks of matrices. The generated values are so short that every sum is exact.
local function product(a, b)
  local m, k, n = a.shape[#a.shape - 1], a.shape[#a.shape], b.shape[#b.shape]
  local left, right = { unpack(a.shape, 1, #a.shape - 2) }, { unpack(b.shape, 1, #b.shape - 2) }
  local shape, values, x, y = reference.broadcast({ left, right }), {}, a.values, b.values
  for _, index in reference.indices(shape) do
    local from_a, from_b = (reference.position(left, index) - 1) * m * k, (reference.position(right, index) - 1) * k * n
    for row = from_a, from_a + (m - 1) * math.max(k, 1), math.max(k, 1) do
      for column = from_b + 1 - n, from_b do
        local total = 0
        for i = 1, k do
          total = total + x[row + i] * y[column + i * n]
        end
        values[#values + 1] = reference.cast(total, a.dtype)
      end
    end
  end
  shape[#shape + 1], shape[#shape + 2] = m, n
  return { shape = shape, dtype = a.dtype, values = values }
end

local function reshaped(array, shape) return { shape = shape, dtype = array.dtype, values = array.values } end

local function matmul(a, b)
  local result = product(
    #a.shape == 1 and reshaped(a, { 1, a.shape[1] }) or a,
    #b.shape == 1 and reshaped(b, { b.shape[1], 1 }) or b
  )
  if #a.shape == 1 then table.remove(result.shape, #result.shape - 1) end
  if #b.shape == 1 then table.remove(result.shape) end
  return result
end

local function stacked(batch, rows, columns)
  local shape = reference.narrower(batch)
  shape[#shape + 1], shape[#shape + 2] = rows, columns
  return shape
end

local function add(a, b) return a + b end

describe("matmul", function()
  before_each(function() reference.seed(4) end)

  it("is right for a transposed right side of a few columns, or of whole and partial panels", function()
    for _, dtype in ipairs({ "int32", "int64", "float32", "float64" }) do
      for _, sizes in ipairs({
        { 17, 35, 2 },
        { 20, 16, 4 },
        { 7, 8, 32 },
        { 16, 19, 70 },
        { 18, 7, 33 },
        { 23, 50, 65 },
      }) do
        local a, b = random({ sizes[1], sizes[2] }, dtype), random({ sizes[2], sizes[3] }, dtype)
        check(matmul(a, b), tensor(a):matmul(tensor(b):t():contiguous():t()), table.concat(sizes, "x"))
      end
    end
  end)

  it("agrees with the reference for vectors, matrices and stacks of every dtype and layout", function()
    for _ = 1, 400 do
      local sizes, dtype, batch =
        { 0, 1, 1, 2, 3, 5, 9, 17, 17 }, reference.pick(reference.NUMERIC), reference.shape(0, 2)
      local m, k, n = reference.pick(sizes), reference.pick(sizes), reference.pick(sizes)
      local a = random(reference.integer(1, 5) == 1 and { k } or stacked(batch, m, k), dtype)
      local b = random(reference.integer(1, 5) == 1 and { k } or stacked(batch, k, n), dtype)
      check(matmul(a, b), tensor(a):matmul(tensor(b)), reference.show(a) .. " by " .. reference.show(b), 0)
    end
  end)

  -- BLAS takes over from 257 rows, or 17 without AVX2, and a right side of over 64x64, in tiles of up to
  -- 512. One tile is halved from 2^22 multiplications. With fewer rows, a large right side goes by passes or, from 7
  -- rows, by blocks, and from 2^18 elements k is cut into pieces.
  for _, case in ipairs({
    { { 16, 65 }, { 65, 66 } },
    { { 17, 64 }, { 64, 64 } },
    { { 17, 65 }, { 65, 66 } },
    { { 19, 257 }, { 257, 17 } },
    { { 257, 65 }, { 65, 66 } },
    { { 21, 531 }, { 531, 67 } },
    { { 23, 600 }, { 600, 5 } },
    { { 514, 9 }, { 9, 515 } },
    { { 3, 203 }, { 203, 170 } },
    { { 7, 53 }, { 53, 790 } },
    { { 11, 331 }, { 331, 101 } },
    { { 2, 1031 }, { 1031, 261 } },
    { { 9 }, { 9, 4099 } },
    { { 2, 8203 }, { 8203, 3 } },
    { { 513, 3 }, { 3, 5 } },
    { { 5, 3 }, { 3, 1030 } },
    { { 60, 1 }, { 1, 50 } },
    { { 70 }, { 70, 2049 } },
    { { 1030, 131 }, { 131 } },
    { { 5000 }, { 5000 } },
    { { 50, 2100 }, { 2100, 41 } },
    { { 7, 80, 6 }, { 6, 9 } },
    { { 3, 1, 20, 11 }, { 2, 11, 19 } },
    { { 2, 520, 3 }, { 2, 3, 1 } },
    { { 3000, 3, 3 }, { 3000, 3, 3 } },
  }) do
    it(("is right for {%s} by {%s}"):format(table.concat(case[1], ", "), table.concat(case[2], ", ")), function()
      local a, b = random(case[1], "float32"), random(case[2], "float32")
      local expected = matmul(a, b)
      for _, left in ipairs(reference.LAYOUTS) do
        for _, right in ipairs({ "contiguous", "reversed", "padded" }) do
          local x, y = tensor(a, left), tensor(b, right)
          check(expected, x:matmul(y), left .. " by " .. right, 0)
        end
      end
      local wide = tensor(a):to("float64"):matmul(tensor(b):to("float64"))
      check(expected, wide:to("float32"), "float64", 0)
    end)
  end

  it("adds a bias once, however the sum is cut up", function()
    for _, dtype in ipairs({ "int32", "int64", "float32", "float64" }) do
      for _, rows in ipairs({ 1, 9 }) do
        local x, bias = moth.ones({ rows, 4101 }, { dtype = dtype }), moth.range(1, 131):to(dtype)
        local weight = bias:unsqueeze(2):expand({ 131, 4101 })
        for _, laid_out in ipairs({ weight:contiguous(), weight:t():contiguous():t() }) do
          assert.is_true(x:linear(laid_out, bias):eq(4102 * bias):all():item(), dtype)
        end
      end
    end
  end)

  it("keeps the digits of a long dot product", function()
    local x = moth.full({ 2 ^ 22 }, 0.1)
    assert.near(1, x:dot(x):item() / (2 ^ 22 * x:get(1) ^ 2), 1e-5)
  end)

  it("multiplies many tiny matrices, whichever side is broadcast", function()
    for _, case in ipairs({
      { { 9001, 3, 3 }, { 9001, 3, 3 } },
      { { 7, 1, 4, 4 }, { 1301, 4, 4 } },
      { { 7, 1301, 2, 3 }, { 7, 1, 3, 4 } },
      { { 1301, 1, 3, 4 }, { 1301, 1, 4, 1 } },
      { { 4, 3 }, { 9001, 3, 2 } },
    }) do
      local a, b = moth.randint(-9, 9, case[1]):to("float32"), moth.randint(-9, 9, case[2]):to("float32")
      local expected = (a:unsqueeze(-1) * b:unsqueeze(-3)):sum(-2)
      assert.is_true(a:matmul(b):equal(expected))
      assert.is_true(b:transpose(-1, -2):matmul(a:transpose(-1, -2)):equal(expected:transpose(-1, -2)))
    end
  end)

  it("takes expanded factors", function()
    for _, size in ipairs({ 3, 20 }) do
      local row, column = random({ 1, size }, "float32"), random({ size, 1 }, "float32")
      local a, b = tensor(row):expand({ size, size }), tensor(column):expand({ 2, size, size })
      check(matmul(reference.read(a), reference.read(b)), a:matmul(b), "rows by columns", 0)
      check(matmul(reference.read(b), reference.read(a)), b:matmul(a), "columns by rows", 0)
    end
  end)

  it("gives NaN for zero times infinity, on every path", function()
    for _, rows in ipairs({ 1, 2, 40, 500 }) do
      assert.is_true(moth.zeros({ rows, 70 }):matmul(moth.full({ 70, 70 }, math.huge)):isnan():all():item())
    end
  end)

  it("refuses factors that do not fit", function()
    local x = moth.ones({ 2, 3 })
    raises(function() x:matmul(moth.ones({ 4, 5 })) end, "matmul_spec.lua", "matmul", "2x3 by 4x5", "3 ~= 4")
    raises(function() x:matmul(moth.ones({})) end, "0-d")
    raises(function() x:matmul(x:t():to("float64")) end, "float32 and float64")
    raises(function() x:to("bool"):matmul(x:t():to("bool")) end, "bool")
    raises(function() moth.ones({ 2, 1, 1 }):matmul(moth.ones({ 3, 1, 1 })) end, "matmul", "2 ~= 3")
  end)
end)

describe("linear, dot and outer", function()
  it("agree with the reference", function()
    reference.seed(5)
    for _, dtype in ipairs({ "int32", "float32", "float64" }) do
      for _, shape in ipairs({ { 7 }, { 1, 7 }, { 0, 7 }, { 3, 0 }, { 2, 3, 7 }, { 530, 7 } }) do
        for _, outputs in ipairs({ 1, 6 }) do
          local x, weight = random(shape, dtype), random({ shape[#shape], outputs }, dtype)
          local expected, label = matmul(x, weight), reference.show(x)
          local bias = random(reference.narrower(expected.shape), dtype)
          check(expected, tensor(x):linear(tensor(weight):t()), label, 0)
          check(reference.map(add, dtype, expected, bias), tensor(x):linear(tensor(weight):t(), tensor(bias)), label, 0)
        end
      end
    end
    local v = moth.tensor({ 1, 2 })
    close({ 5, 5, { { 1, 2 }, { 2, 4 } } }, { v:dot(v), v:linear(v), v:outer(v) }, 0)
  end)

  it("refuse shapes that do not fit", function()
    local x = moth.ones({ 2, 3 })
    raises(function() x:linear(x:t()) end, "linear", "Nx3", "3x2")
    raises(function() x:linear(x, moth.ones({ 3 })) end, "linear", "bias of 3")
    raises(function() x:dot(x) end, "dot", "vectors")
    raises(function() x:outer(x) end, "outer", "vectors")
  end)
end)
