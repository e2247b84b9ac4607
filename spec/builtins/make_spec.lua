local helpers = require("spec.support.helpers")
local moth = require("moth")
local reference = require("spec.support.reference")

local close, raises, check, array = helpers.close, helpers.raises, reference.check, reference.array

local function constant(shape, dtype, value)
  return array(shape, dtype, function() return value end)
end

describe("factories", function()
  after_each(function() moth.configure({ max_bytes = 0 }) end)

  it("fill every dtype and shape", function()
    for _, dtype in ipairs(reference.DTYPES) do
      for _, shape in ipairs({ {}, { 0 }, { 2, 0, 3 }, { 3, 700 }, { 1, 2, 1, 2, 1, 2, 1, 2 } }) do
        local options = { dtype = dtype }
        local model = moth.empty(shape, options)
        for _, row in ipairs({
          { 0, moth.zeros(shape, options), model:zeros_like(), model:clone():zero_() },
          { 1, moth.ones(shape, options), model:ones_like() },
          { 2.7, moth.full(shape, 2.7, options), model:full_like(2.7, options) },
          { 3, model:full_like(3), model:empty_like():fill_(3) },
        }) do
          local expected = constant(shape, dtype, row[1])
          for i = 2, #row do
            check(expected, row[i], dtype, 0)
          end
        end
      end
      for _, shape in ipairs({ { 3, 3 }, { 2, 4 }, { 4, 2 }, { 0, 2 } }) do
        local expected = array(shape, dtype, function(index) return index[1] == index[2] end)
        check(expected, moth.eye(shape[1], shape[2], { dtype = dtype }), "eye", 0)
      end
    end
  end)

  it("choose a dtype when none is given", function()
    for dtype, tensors in pairs({
      float32 = { moth.tensor({ 1 }), moth.full({}, 1), moth.eye(1), moth.range(1, 2, 0.5), moth.linspace(1, 2, 2) },
      bool = { moth.tensor({ true }), moth.full({}, false) },
      int64 = { moth.range(1, 2), moth.randint(1, 2, { 1 }), moth.randperm(2) },
    }) do
      for _, t in ipairs(tensors) do
        assert.equal(dtype, t:dtype())
      end
    end
  end)

  it("read nested tables", function()
    assert.same({ 2, 0 }, moth.tensor({ {}, {} }):shape())
    assert.same({ { true }, { false } }, moth.tensor({ { true }, { false } }):totable())
    assert.equal(2 ^ 53, moth.tensor(2 ^ 53, { dtype = "int64" }):totable())
    local endless = {}
    endless[1] = endless
    for _, data in ipairs({ { { 1, 2 }, { 3 } }, { { 1 }, 2 }, { 1, { 2 } }, { "1" }, "1", endless }) do
      raises(function() moth.tensor(data) end, "make_spec.lua", "tensor")
    end
    raises(function() moth.tensor({ 256 }, { dtype = "uint8" }) end, "256", "uint8")
  end)

  it("count as Lua's for does", function()
    for _, row in ipairs({ { 1, 5, 1 }, { 1, 6, 2 }, { 5, -5, -3 }, { 2, 1, 1 }, { 0, 1, 0.25 }, { 1, 40000, 1 } }) do
      local values = {}
      for value = row[1], row[2], row[3] do
        values[#values + 1] = value
      end
      check(reference.vector(values, row[3] % 1 == 0 and "int64" or "float32"), moth.range(unpack(row)), "range", 0)
    end
    close({ 0, 0.1, 0.2, 0.3 }, moth.range(0, 0.3, 0.1))
    close({ 2 ^ 53 - 1, 2 ^ 53 }, moth.range(2 ^ 53 - 1, 2 ^ 53), 0)
  end)

  it("space numbers evenly, with exact ends", function()
    close({ {}, { 2 }, { 2, 1, 0 } }, { moth.linspace(2, 0, 0), moth.linspace(2, 0, 1), moth.linspace(2, 0, 3) }, 0)
    local spaced = moth.linspace(0.1, 0.7, 20001, { dtype = "float64" })
    check(array({ 20001 }, "float64", function(_, i) return 0.1 + (i - 1) * 3e-5 end), spaced, "linspace")
    close({ 0.1, 0.7 }, { spaced[1], spaced[-1] }, 0)
  end)

  it("refuse bad sizes and options", function()
    for _, row in ipairs({
      { "zeros", { { 2, -1 } }, "negative" },
      { "zeros", { { 1.5 } }, "'shape'" },
      { "zeros", { { 2 ^ 32, 2 ^ 32 } }, "too large" },
      { "zeros", { { 0, 2 ^ 32, 2 ^ 32 } }, "too large" },
      { "ones", { { 1, 1, 1, 1, 1, 1, 1, 1, 1 } }, "at most 8" },
      { "ones", { { 1 }, { dtype = "float" } }, "float32" },
      { "ones", { { 1 }, { device = "tpu" } }, "tpu" },
      { "ones", { { 1 }, { dtpye = "bool" } }, "dtpye" },
      { "full", { { 1 }, -1, { dtype = "uint8" } }, "uint8" },
      { "eye", { -1 }, "negative" },
      { "range", { 1, 2, 0 }, "steps of 0" },
      { "range", { 1, math.huge }, "inf" },
      { "range", { 0, 1e300 }, "too many" },
      { "range", { 1, 200, { dtype = "int8" } }, "int8" },
      { "linspace", { 0, 1, -1 }, "negative" },
      { "rand", { { 1 }, { dtype = "int32" } }, "float" },
      { "randint", { 2, 1, { 1 } }, "empty" },
      { "randint", { 0, 256, { 1 }, { dtype = "uint8" } }, "256" },
      { "randperm", { -1 }, "negative" },
      { "randperm", { 200, { dtype = "int8" } }, "200" },
    }) do
      raises(function() moth[row[1]](unpack(row[2])) end, "make_spec.lua", row[1], row[3])
    end
  end)

  it("stop at max_bytes, which shapes alone do not count against", function()
    moth.configure({ max_bytes = moth.memory().bytes + 2 ^ 20 })
    raises(function() moth.zeros({ 2 ^ 40 }) end, "zeros", "out of memory", "max_bytes")
    assert.equal(2 ^ 40, moth.zeros({ 2 ^ 40 }, { device = "meta" }):numel())
  end)
end)

describe("random tensors", function()
  before_each(function() moth.seed(1) end)

  it("follow from the seed alone, and move on", function()
    local function draw()
      local model = moth.empty({ 9 })
      local all = { moth.rand({ 9 }), moth.randn({ 9 }), moth.randint(1, 1e6, { 9 }), moth.randperm(9) }
      return moth.stack({ model:rand_like(), model:randn_like(), unpack(all) })
    end
    local first, second = draw(), draw()
    moth.seed(1)
    close(first, draw(), 0)
    moth.seed(2)
    assert.is_true(first:ne(second):any(2):all():item())
    assert.is_true(first:ne(draw()):any(2):all():item())
  end)

  it("are one stream, however it is cut", function()
    local whole = moth.rand({ 40000 })
    moth.seed(1)
    assert.is_true(moth.cat({ moth.rand({ 17001 }), moth.rand({ 22999 }) }):eq(whole):all():item())
  end)

  it("are uniform below 1, or normal", function()
    for _, dtype in ipairs(reference.FLOATS) do
      local uniform = moth.rand({ 40000 }, { dtype = dtype }):to("float64")
      local normal = moth.randn({ 40000 }, { dtype = dtype }):to("float64")
      assert.is_true(uniform:amin():item() >= 0 and uniform:amax():item() < 1, dtype)
      close({ 1 / 2, 1 / 3 }, { uniform:mean(), uniform:square():mean() }, 0.01)
      close({ 0, 1, 3 }, { normal:mean(), normal:square():mean(), (normal ^ 4):mean() }, 0.04)
    end
  end)

  it("include both ends of a range of integers", function()
    close({ 0.25, 0.25, 0.25, 0.25 }, (moth.randint(-1, 2, { 20000 }) + 2):one_hot(4):sum(1) / 20000, 0.01)
    close({ 7, 7 }, moth.randint(7, 7, { 2 }), 0)
    close(0.5, moth.randint(-2 ^ 53, 2 ^ 53, { 20000 }):gt(0):mean({ dtype = "float32" }), 0.01)
  end)

  it("permute 1 to n, each way as often", function()
    for _, count in ipairs({ 0, 1, 3000 }) do
      assert.is_true(moth.zeros({ count }):scatter(1, moth.randperm(count), 1):all():item())
    end
    local seen = {}
    for _ = 1, 1200 do
      local order = table.concat(moth.randperm(3):totable())
      seen[order] = (seen[order] or 0) + 1
    end
    for _, order in ipairs({ "123", "132", "213", "231", "312", "321" }) do
      close(200, seen[order], 0.25)
    end
  end)
end)
