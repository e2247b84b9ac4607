local helpers = require("spec.support.helpers")
local moth = require("moth")

local close, raises, ints = helpers.close, helpers.raises, helpers.ints
local tensor, INF, NAN = moth.tensor, math.huge, 0 / 0

local DTYPES = { "bool", "uint8", "int8", "int32", "int64", "float16", "bfloat16", "float32", "float64" }

local function noise(shape, dtype)
  local x = moth.randn(shape, { dtype = "float64", generator = moth.generator(#shape + shape[1]) })
  return (dtype == "bool" and x:gt(0) or x * 40):to(dtype)
end

--- The indices that sort a list, by Lua's own sort.
local function order_of(list, descending)
  local order = {}
  for i = 1, #list do
    order[i] = i
  end
  table.sort(order, function(i, j)
    if list[i] == list[j] then return i < j end
    return list[i] < list[j] ~= descending
  end)
  return order
end

local function on_threads(threads, fn)
  moth.configure({ threads = threads })
  finally(function() moth.configure({ threads = 0 }) end)
  return fn()
end

describe("cumsum", function()
  it("adds along any dimension, of any strides", function()
    for _, shape in ipairs({ { 3, 4, 5 }, { 2, 1100 }, { 1100, 3 } }) do
      local x = noise(shape, "int32"):transpose(1, -1)
      for dim = 1, #shape do
        local sums = x:cumsum(dim)
        assert.is_true(sums:select(dim, 1):equal(x:select(dim, 1)))
        assert.is_true((sums:slice(dim, 2) - sums:slice(dim, 1, -2)):equal(x:slice(dim, 2)))
        assert.is_true(x:to("float64"):cumsum(dim):equal(sums))
      end
    end
  end)

  it("widens integers, or gives the dtype that is asked for", function()
    close({ 200, 400 }, tensor({ 200, 200 }, { dtype = "uint8" }):cumsum(1))
    assert.equal("int64", tensor({ true }):cumsum(1):dtype())
    close({ 1, 3 }, tensor({ 1.9, 2.9 }):cumsum(1, { dtype = "int32" }))
    raises(function() tensor({ 1 }):cumsum(1, { dtype = "bool" }) end, "cumsum: cannot accumulate in bool")
  end)

  it("does not stall where a narrow total would", function()
    assert.equal(4096, moth.ones({ 4096 }, { dtype = "bfloat16" }):cumsum(1):get(-1))
    assert.equal(2 ^ 24 + 4, tensor({ 2 ^ 24, 1, 1, 1, 1 }):cumsum(1):get(-1))
  end)

  it("takes 0-d and empty tensors, and carries infinity and NaN on", function()
    close(3, tensor(3):cumsum(-1))
    assert.same({ 2, 0 }, moth.zeros({ 2, 0 }):cumsum(2):shape())
    close({ 1, INF, NAN, NAN }, tensor({ 1, INF, -INF, 1 }):cumsum(1))
    raises(function() tensor({ 1 }):cumsum(2) end, "cumsum: dimension 2 is out of range")
  end)
end)

describe("sort", function()
  for _, dtype in ipairs(DTYPES) do
    it("is stable in both directions on " .. dtype, function()
      for _, length in ipairs({ 1, 64, 65, 1500 }) do
        local x = noise({ length, 2 }, dtype)
        for _, descending in ipairs({ false, true }) do
          local values, indices = x:sort(1, descending)
          assert.same(order_of(x:select(2, 2):to("float64"):totable(), descending), indices:select(2, 2):totable())
          assert.is_true(values:equal(x:gather(1, indices)))
          assert.is_true(indices:equal(x:argsort(1, descending)))
        end
      end
    end)
  end

  it("puts NaN of either sign last, and keeps -0 where it was among the zeros", function()
    for _, copies in ipairs({ 1, 20 }) do
      local x = tensor({ NAN, 0, INF, 0, -INF, NAN }) * tensor({ 1, 1, 1, -1, 1, 1 })
      x[6] = -x[6]
      local values, indices = x:tile(copies):sort()
      local zeros = copies + 1
      close({ 2, 4 }, indices:narrow(1, zeros, 2))
      close({ INF, -INF }, 1 / values:narrow(1, zeros, 2))
      close({ 1, 6 }, indices:narrow(1, 4 * copies + 1, 2))
      close({ 1, 6 }, x:tile(copies):argsort(1, true):slice(1, 1, 2))
    end
  end)

  it("orders the whole range of int64 exactly", function()
    local least = ints({ -2 ^ 53 }) * 1024
    local x = moth.cat({ least - ints(1), least + 1, least - ints(2), least })
    close({ 4, 2, 3, 1 }, x:argsort())
    close({ 4, 2, 3, 1 }, (x:tile(30):argsort():slice(1, 1, -1, 30)))
    close({ 1, 5 }, (select(2, x:tile(30):topk(2))))
  end)

  it("takes 0-d and empty tensors", function()
    close({ 5, 1 }, { tensor(5):sort() })
    assert.same({ 0, 3 }, moth.zeros({ 0, 3 }):argsort():shape())
  end)

  it("gives the same on any number of threads, as cumsum does", function()
    local x = noise({ 67, 2000 }, "float32")
    local function results() return { x:argsort(), x:cumsum(1), x:cumsum(2), (x:topk(5, 1)) } end
    local one = on_threads(1, results)
    for i, result in ipairs(on_threads(3, results)) do
      assert.is_true(result:equal(one[i]))
    end
  end)
end)

describe("topk", function()
  it("gives the start of what sort gives, as its composite does", function()
    local splitting = moth.mode({ name = "splitting" })
    local rising = moth.range(1, 1300):view({ 1, -1 })
    for _, x in ipairs({ noise({ 3, 1300 }, "int8"), noise({ 1300, 2 }, "float32"):t(), rising, rising * 0 }) do
      for _, k in ipairs({ 0, 1, 7, 100, 1300 }) do
        for _, largest in ipairs({ true, false }) do
          local values, indices = x:topk(k, 2, largest)
          assert.is_true(indices:equal(x:argsort(2, largest):narrow(2, 1, k)))
          local split_values, split_indices = moth.with(splitting, moth.topk, x, k, 2, largest)
          assert.is_true(values:equal(split_values) and indices:equal(split_indices))
        end
      end
    end
  end)

  it("refuses more than there are", function()
    for _, k in ipairs({ 3, -1 }) do
      local message = ("topk: cannot take %d of 2 elements"):format(k)
      raises(function() tensor({ 1, 2 }):topk(k) end, message)
      raises(function() moth.with(moth.mode({ name = "splitting" }), moth.topk, tensor({ 1, 2 }), k) end, message)
    end
  end)
end)
