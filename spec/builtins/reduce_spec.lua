local helpers = require("spec.support.helpers")
local moth = require("moth")
local reference = require("spec.support.reference")

local close, raises, check = helpers.close, helpers.raises, reference.check
local random, tensor, INF, NAN = reference.random, reference.tensor, math.huge, 0 / 0

--- An array whose elements are the lists of values that go into each result.
local function groups_of(x, dims, keepdim)
  local gone, kept, shape, groups = {}, {}, {}, {}
  for _, dim in ipairs(dims or {}) do
    gone[dim > 0 and dim or dim + #x.shape + 1] = true
  end
  for dim, size in ipairs(x.shape) do
    kept[dim] = (gone[dim] or not dims) and 1 or size
    if keepdim or (dims and not gone[dim]) then shape[#shape + 1] = kept[dim] end
  end
  for i = 1, reference.numel(kept) do
    groups[i] = {}
  end
  for position, index in reference.indices(x.shape) do
    local group = groups[reference.position(kept, index)]
    group[#group + 1] = x.values[position]
  end
  return { shape = shape, values = groups }
end

local function fold(start, step)
  return function(list)
    local total = start
    for i = 1, #list do
      total = step(total, list[i])
    end
    return total
  end
end

--- The first extreme, or the first NaN.
local function search(sign)
  return function(list)
    local best = 1
    for i = 1, #list do
      if list[i] ~= list[i] then return i end
      if sign * list[i] > sign * list[best] then best = i end
    end
    return best
  end
end

local sum, argmax, argmin = fold(0, function(a, b) return a + b end), search(1), search(-1)

local function same(dtype) return dtype end
local function wide(dtype) return reference.is_float(dtype) and dtype or "int64" end
local function truth(dtype) return dtype == "uint8" and dtype or "bool" end
local function position() return "int64" end

local OPS = {
  { "sum", wide, sum },
  { "prod", wide, fold(1, function(a, b) return a * b end) },
  { "mean", same, function(list) return sum(list) / #list end, dtypes = reference.FLOATS },
  { "any", truth, fold(false, function(a, b) return a or b ~= 0 end) },
  { "all", truth, fold(true, function(a, b) return a and b ~= 0 end) },
  { "amax", same, function(list) return list[argmax(list)] end, extreme = true },
  { "amin", same, function(list) return list[argmin(list)] end, extreme = true },
  { "max", same, function(list) return list[argmax(list)] end, extreme = true, one_dim = true },
  { "min", same, function(list) return list[argmin(list)] end, extreme = true, one_dim = true },
  { "argmax", position, argmax, extreme = true, one_dim = true },
  { "argmin", position, argmin, extreme = true, one_dim = true },
}

local function try(row, t, groups, dims, keepdim)
  local expected = reference.array(groups.shape, row[2](t:dtype()), function(_, i) return row[3](groups.values[i]) end)
  local label = ("%s of {%s} by {%s}"):format(row[1], table.concat(t:shape(), ", "), table.concat(dims or {}, ", "))
  check(expected, moth[row[1]](t, row.one_dim and dims and dims[1] or dims, keepdim), label)
end

describe("reductions", function()
  before_each(function() reference.seed(3) end)

  for _, row in ipairs(OPS) do
    it(row[1] .. " agrees with the reference", function()
      for _ = 1, 150 do
        local x = random(reference.shape(), reference.pick(row.dtypes or reference.DTYPES))
        local count = reference.integer(0, math.min(#x.shape, row.one_dim and 1 or 4))
        local dims = count > 0 and { unpack(reference.permutation(#x.shape), 1, count) } or nil
        if dims and reference.integer(0, 1) == 0 then dims[1] = dims[1] - #x.shape - 1 end
        if row[1] == "prod" then x = reference.map(function(a) return math.fmod(a, 2) end, x.dtype, x) end
        for i = 1, reference.is_float(x.dtype) and #x.values or 0, 23 do
          x.values[i] = reference.pick({ NAN, INF, -INF, 0, 1, 1, 1 })
        end
        local keepdim = reference.integer(0, 1) == 0
        if #x.values > 0 or not row.extreme then try(row, tensor(x), groups_of(x, dims, keepdim), dims, keepdim) end
      end
    end)
  end

  -- Rows are folded in lanes from 32 elements, in blocks of 1024 and in pieces of 65536, and columns 2048 at a time.
  for _, case in ipairs({
    { { 5, 31 }, { 2 } },
    { { 5, 33 }, { 2 } },
    { { 3, 1024 }, { 2 } },
    { { 3, 1025 }, { 2 } },
    { { 3, 2049 }, { 1 } },
    { { 131075 } },
    { { 43700, 3 }, { 1 } },
    { { 17000, 3 }, { 2 } },
    { { 37, 5, 41 }, { 1, 3 } },
    { { 37, 5, 41 }, { 2 } },
  }) do
    local shape, dims = case[1], case[2]
    it(("are right for {%s} by {%s}"):format(table.concat(shape, ", "), table.concat(dims or {}, ", ")), function()
      local x = random(shape, "float32")
      x.values[1], x.values[#x.values] = -9, 9
      local groups = groups_of(x, dims)
      for _, t in ipairs({ tensor(x, "contiguous"), tensor(x, #shape > 1 and "reversed" or "stepped") }) do
        for _, row in ipairs(OPS) do
          local wanted = row[1] == "sum" or row[1] == "amin" or (row[1] == "argmax" and #(dims or {}) < 2)
          if wanted then try(row, t, groups, dims, false) end
        end
      end
    end)
  end

  it("are right along a middle dimension, where a task starts within a run of columns", function()
    local x = moth.randint(-99, 99, { 90, 19, 53 }):to("float32"):narrow(3, 2, 50)
    local rows = x:transpose(2, 3):contiguous()
    assert.is_true(x:sum(2):equal(rows:sum(3)) and x:amax(2):equal(rows:amax(3)))
  end)

  it("find one odd element wherever it is", function()
    for _, at in ipairs({ 1, 16, 17, 1024, 1025, 70000, 140001 }) do
      local x = moth.ones({ 140001 })
      x[at] = NAN
      close({ NAN, NAN, NAN, at, at }, { x:sum(), x:amax(), x:amin(), x:argmax(), x:argmin() }, 0)
      x[at] = 0
      close({ false, true, 0 }, { x:all(), x:logical_not():any(), x:prod() }, 0)
    end
  end)

  it("take the first of equal extremes in long rows, whatever their sign", function()
    for _, values in ipairs({ { -1, 0, -0.0 }, { -1, -0.0, 0 }, { -math.huge, -2, -2 }, { math.huge, NAN, -NAN } }) do
      local x = moth.full({ 2, 1000 }, values[1])
      x:select(2, 300):fill_(values[2])
      x:slice(2, 301):fill_(values[3])
      assert.same({ { 300, 300 }, { 300, 300 } }, { x:argmax(2):totable(), x:neg():argmin(2):totable() })
    end
  end)

  it("give the index with the value, and reduce expanded tensors", function()
    local x = moth.tensor({ 3, 7, 7, 1 }):expand({ 2, 4 })
    close({ { 7, 7 }, { 2, 2 } }, { x:max(2) }, 0)
    close({ 1, 4 }, { x:min(), x:argmin() }, 0)
    close({ 6, 14, 14, 2 }, x:sum(1), 0)
  end)

  it("accumulate in more digits than the elements have", function()
    close(1e5, moth.full({ 1e6 }, 0.1):sum(), 1e-7)
    close(4096, moth.ones({ 4096 }, { dtype = "bfloat16" }):sum(), 0)
    close(60000, moth.full({ 9 }, 60000, { dtype = "float16" }):mean(), 0)
    close(100 * (2 ^ 31 - 1), moth.full({ 100 }, 2 ^ 31 - 1, { dtype = "int32" }):sum(), 0)
    close(1, helpers.ints({ 2 ^ 60, 1, -2 ^ 60 }):sum(), 0)
  end)

  it("convert the elements to a dtype that is given", function()
    close(2, moth.tensor({ 1.9, 1.9 }):sum({ dtype = "int32" }), 0)
    close(1.5, helpers.ints({ 1, 2 }):mean({ dtype = "float64" }), 0)
  end)

  it("refuse bad dimensions and dtypes, and the extreme of nothing", function()
    local x = moth.ones({ 2, 0 })
    raises(function() x:sum(0) end, "sum", "start at 1")
    raises(function() x:mean(3) end, "mean", "dimension 3", "out of range")
    raises(function() x:sum({ 2, -1 }) end, "dimension 2", "twice")
    raises(function() x:sum(1.5) end, "'dim'", "1.5")
    raises(function() x:sum({ dtype = "bool" }) end, "bool")
    raises(function() x:amax(2) end, "amax", "empty")
    raises(function() x:argmin() end, "argmin", "empty")
    raises(function() helpers.ints({ 1 }):mean() end, "mean", "int64")
    assert.same({ 0 }, x:amax(1):shape())
    assert.same({ 0 }, x:argmax(1):shape())
  end)
end)

describe("a float32 sum", function()
  it("does not overflow on the way to a result that fits", function()
    local huge = moth.full({ 600, 40 }, 2 ^ 127)
    close(2 ^ 127, huge:mean())
    close(huge[1], huge:mean(1))
    assert.equal(0, moth.cat({ huge, -huge }):sum():item())
    assert.equal(math.huge, huge:sum():item())
  end)
end)

describe("softmax and the losses", function()
  it("follow their formulas without overflow", function()
    local x, third = moth.tensor({ { 1000, 1000 + math.log(2) }, { 0, -INF } }, { dtype = "float64" }), 1 / 3
    close({ { third, 2 * third }, { 1, 0 } }, x:softmax(2), 1e-12)
    close({ { math.log(third), math.log(2 * third) }, { 0, -INF } }, x:log_softmax(-1), 1e-12)
    close({ math.log(3), 0 }, x:cross_entropy(helpers.ints({ 1, 1 }), { reduction = "none" }), 1e-12)
    close(math.log(3) / 2, x:cross_entropy(helpers.ints({ 1, 1 })), 1e-12)
    close(2.5, moth.tensor({ 1, 2 }):mse_loss(moth.zeros({ 2 })))
  end)

  it("refuse bad classes, shapes and dtypes", function()
    local x = moth.ones({ 2, 3 })
    raises(function() x:cross_entropy(helpers.ints({ 0, 1 })) end, "cross_entropy", "+ 1")
    raises(function() x:cross_entropy(helpers.ints({ -1, 1 })) end, "cross_entropy", "-1")
    raises(function() x:cross_entropy(helpers.ints({ 1 })) end, "cross_entropy", "2x3")
    raises(function() x:mse_loss(x, { reduction = "max" }) end, "mse_loss", "max")
    raises(function() x:to("int64"):softmax(1) end, "softmax", "int64")
  end)
end)
