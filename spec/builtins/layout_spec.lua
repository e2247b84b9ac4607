-- The CPU's faster ways through large tensors: tiles for transposed ones, and streams for reductions.
local moth = require("moth")
local reference = require("spec.support.reference")

local check, map, random, tensor = reference.check, reference.map, reference.random, reference.tensor

describe("a transposed tensor", function()
  before_each(function() reference.seed(6) end)

  for _, shape in ipairs({ { 64, 64 }, { 65, 129 }, { 16, 70 }, { 3, 67, 17 }, { 17, 2, 3, 66 }, { 270, 257 } }) do
    it(("of {%s} is copied right, from and to any layout"):format(table.concat(shape, ", ")), function()
      local array = random(shape, "float32")
      for _, from in ipairs({ "reversed", "shuffled" }) do
        for _, to in ipairs(reference.LAYOUTS) do
          local target = tensor(array, to):zero_()
          check(array, target:copy_(tensor(array, from)), from .. " to " .. to, 0)
        end
      end
    end)
  end

  it("is converted on the way", function()
    for _, from in ipairs(reference.DTYPES) do
      local array, to = random({ 70, 67 }, from), reference.pick(reference.DTYPES)
      local target = moth.zeros(array.shape, { dtype = to }):copy_(tensor(array, "reversed"))
      check(map(function(x) return x end, to, array), target, from .. " to " .. to, 0)
    end
  end)

  it("may be either operand of a pointwise op, or both, also in place", function()
    local a, b = random({ 67, 70 }, "float32"), random({ 67, 70 }, "int8")
    local difference = map(function(x, y) return x - y end, "float32", a, b)
    for _, left in ipairs({ "contiguous", "reversed" }) do
      for _, right in ipairs({ "contiguous", "reversed" }) do
        local label = left .. " and " .. right
        check(difference, tensor(a, left) - tensor(b, right), label, 0)
        check(difference, tensor(a, left):sub_(tensor(b, right)), label, 0)
        check(map(function(x, y) return x > y end, "bool", a, b), tensor(a, left):gt(tensor(b, right)), label, 0)
      end
    end
  end)
end)

describe("a long reduction", function()
  it("meets each element once, on both sides of a whole number of streams", function()
    for _, length in ipairs({ 16, 143, 144, 145, 272, 1000, 4099 }) do
      local line = moth.range(1, length):to("float32")
      local rows = line * moth.range(1, 37):unsqueeze(2)
      local expected = (moth.range(1, 37) * (length * (length + 1) / 2)):to("float32"):totable()
      assert.same(expected, rows:sum(2):totable())
      assert.same(expected, rows:t():contiguous():sum(1):totable())
    end
  end)

  it("finds the first extreme, or the first NaN, in whichever block it lies", function()
    for _, position in ipairs({ 1, 1024, 1025, 2500, 4095 }) do
      for name, value in pairs({ argmax = 2, argmin = -2 }) do
        for _, odd in ipairs({ value, 0 / 0 }) do
          local x = moth.zeros({ 2, 5200 })
          x:select(2, position):fill_(odd)
          x:select(2, position + 1024):fill_(odd)
          assert.same({ position, position }, moth[name](x, 2):totable())
        end
      end
    end
  end)
end)
