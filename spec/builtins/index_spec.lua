local helpers = require("spec.support.helpers")
local moth = require("moth")
local reference = require("spec.support.reference")

local close, raises, ints, check = helpers.close, helpers.raises, helpers.ints, reference.check
local at, integer, random, tensor = reference.at, reference.integer, reference.random, reference.tensor

--- Indices into a dimension of `size`, counted from both ends.
local function positions(shape, size)
  local dtype = reference.pick({ "int32", "int64" })
  return reference.array(shape, dtype, function() return integer(1, size) - integer(0, 1) * (size + 1) end)
end

local function resolve(position, size) return position < 0 and position + size + 1 or position end

local function source_of(x, dim, index, position)
  local source = { unpack(index) }
  source[dim] = resolve(position, x.shape[dim])
  return source
end

-- A selection is the ops' arguments, the shape that they select, and a function from an index of that to one of x.

local function along(x, count)
  local dim, shape = integer(1, #x.shape), { unpack(x.shape) }
  local chosen = positions({ count or integer(0, 5) }, shape[dim])
  shape[dim] = chosen.shape[1]
  return { dim, tensor(chosen) }, shape, function(index) return source_of(x, dim, index, chosen.values[index[dim]]) end
end

local function elementwise(x, count)
  local dim, shape = integer(1, #x.shape), {}
  for d, size in ipairs(x.shape) do
    shape[d] = d == dim and (count or integer(0, 5)) or integer(1, size)
  end
  local chosen = positions(shape, x.shape[dim])
  return { dim - #shape - 1, tensor(chosen) },
    shape,
    function(index) return source_of(x, dim, index, at(chosen, index)) end
end

--- The indices' dimensions replace the indexed ones if those are adjacent, and otherwise come first.
local function by_list(x, count)
  local widest, certain = count and { count } or reference.shape(0, 2), integer(1, #x.shape)
  local chosen, list, shapes, shape, first, last = {}, {}, {}, {}, nil, nil
  for dim, size in ipairs(x.shape) do
    if dim == certain or integer(0, 1) == 0 then
      chosen[dim] = positions(dim == certain and widest or reference.narrower(widest), size)
      shapes[#shapes + 1], first, last = chosen[dim].shape, first or dim, dim
    else
      shape[#shape + 1] = size
    end
    list[dim] = chosen[dim] and tensor(chosen[dim]) or false
  end
  local start = last - first + 1 == #shapes and first or 1
  for i, size in ipairs(widest) do
    table.insert(shape, start + i - 1, size)
  end
  return { { unpack(list, 1, last) } },
    shape,
    function(index)
      local rest, shared, source = { unpack(index) }, {}, {}
      for i = 1, #widest do
        shared[i] = table.remove(rest, start)
      end
      for dim, size in ipairs(x.shape) do
        source[dim] = chosen[dim] and resolve(at(chosen[dim], shared), size) or table.remove(rest, 1)
      end
      return source
    end
end

local function appended(list, ...)
  local result = { unpack(list) }
  for _, item in ipairs({ ... }) do
    result[#result + 1] = item
  end
  return result
end

local function try(row, x, count)
  local name, args, shape, source = row[1], row[2](x, count)
  if not row.writes then
    local expected = reference.array(shape, x.dtype, function(index) return at(x, source(index)) end)
    return check(expected, moth[name](tensor(x), unpack(args)), name, 0)
  end
  local values = random(row[2] == by_list and reference.narrower(shape) or shape, x.dtype)
  local expected, t = reference.map(function(a) return a end, x.dtype, x), tensor(x)
  for _, index in reference.indices(shape) do
    local position = reference.position(x.shape, source(index))
    local before = row.writes == "adding" and expected.values[position] or 0
    expected.values[position] = reference.cast(before + at(values, index), x.dtype)
  end
  args = appended(args, tensor(values), row.accumulate)
  check(expected, moth[name](t, unpack(args)), name, 0)
  check(x, t, "the input of " .. name, 0)
  check(expected, moth[name .. "_"](t, unpack(args)), name .. "_", 0)
end

describe("indexing", function()
  before_each(function() reference.seed(8) end)

  for _, row in ipairs({
    { "index_select", along },
    { "index_add", along, writes = "adding" },
    { "gather", elementwise },
    { "scatter", elementwise, writes = "replacing" },
    { "scatter_add", elementwise, writes = "adding" },
    { "index", by_list },
    { "index_put", by_list, writes = "replacing" },
    { "index_put", by_list, writes = "adding", accumulate = true },
  }) do
    it(("%s agrees with the reference, %s"):format(row[1], row.writes or "reading"), function()
      for _ = 1, 120 do
        local shape = reference.shape(1)
        for dim, size in ipairs(shape) do
          shape[dim] = math.max(size, 1)
        end
        try(row, random(shape, reference.pick(reference.DTYPES)))
      end
      for _, dtype in ipairs({ "float32", "int8" }) do -- more indices, and longer runs, than a block holds
        try(row, random({ 9 }, dtype), 2049)
        try(row, random({ 2, 1030 }, dtype), 3)
        try(row, random({ 2, 1030 }, dtype), 3)
      end
    end)
  end

  it("takes masks, numbers and 0-d tensors", function()
    local x = moth.tensor({ { 1, 2, 3 }, { 4, 5, 6 } })
    close({ 2, 4, 6 }, x:index({ (x % 2):eq(0) }))
    close({ { 2, 3 }, { 5, 6 } }, x:index({ false, x[1]:gt(1) }))
    close({ 6 }, x:index({ moth.tensor({ false, true }), ints({ 3 }) }))
    close({}, x:index({ x:gt(9) }))
    close({ { 1, 2, 0 }, { 0, 0, 0 } }, x:index_put({ x:gt(2) }, 0))
    close({ { 1, 2, 9 }, { 9, 5, 6 } }, x:scatter(2, ints({ { 3 }, { 1 } }), 9))
    close({ { 1, 2, 1 }, { 4, 5, 6 } }, x:scatter(2, ints({ { 3 }, { 1 } }), x))
    local point = moth.tensor(5)
    close({ 5, { 5, 5 } }, { point:index_select(1, ints({ 1 })), point:gather(1, ints({ 1, -1 })) })
    close({ 10, 10 }, { point:scatter_add(1, ints(1), point), point:index_add(1, ints({ 1 }), point) })
  end)

  it("takes empty tensors", function()
    local empty, none = moth.ones({ 2, 0 }), ints({})
    assert.same({ 3, 0 }, empty:index_select(1, ints({ 1, 2, 1 })):shape())
    assert.same({ 2, 0 }, empty:index({ false, none }):shape())
    assert.same({ 2, 0 }, empty:index_put({ ints({ 2 }) }, 1, true):shape())
    assert.same({ 0, 2 }, empty:nonzero():shape())
    assert.same({ 0, 4 }, none:one_hot(4):shape())
    raises(function() empty:index_select(2, ints({ 1 })) end, "out of range", "size 0")
  end)

  it("reads indices and values that overlap the target before it writes", function()
    local x = ints({ 2, 3, 1 })
    close({ 1, 2, 3 }, x:index_put_({ x }, x))
    close({ 4, 4, 4 }, x:scatter_add_(1, 4 - x, x))
  end)

  it("lists what is not zero, and encodes classes", function()
    for _, dtype in ipairs(reference.DTYPES) do
      local x, rows = random(reference.shape(), dtype), {}
      for position, index in reference.indices(x.shape) do
        if x.values[position] ~= 0 then rows[#rows + 1] = { unpack(index) } end
      end
      assert.same(rows, tensor(x):nonzero():totable())
    end
    close({ { 1 }, { 3 } }, moth.tensor({ 0 / 0, 0, 0.1 }):nonzero())
    close({ { 0, 0, 1 }, { 1, 0, 0 } }, ints({ 3, 9, 1 }):slice(1, 1, 3, 2):one_hot(3))
  end)

  it("checks every index before it writes", function()
    local x, index = moth.zeros({ 3 }), moth.ones({ 3000 }, { dtype = "int64" })
    for bad, message in pairs({ [0] = "start at 1", [4] = "index 4", [-4] = "index -4", [-2 ^ 63] = "out of range" }) do
      index[-1] = bad
      raises(function() x:index_put_({ index }, 1) end, "index_put_", message)
      raises(function() x:scatter_(1, index, 1) end, "scatter_", message)
      raises(function() x:index_add_(1, index, index:to("float32")) end, "index_add_", message)
      raises(function() x:gather(1, index) end, "gather", message)
    end
    close({ 0, 0, 0 }, x, 0)
  end)

  it("reads by many indices on threads, and names the first that is out of range", function()
    finally(function() moth.configure({ threads = 0 }) end)
    moth.configure({ threads = 2 })
    for _, dtype in ipairs({ "bfloat16", "float32", "int64" }) do
      local x = (moth.range(1, 300):unsqueeze(2) % 2 * 100 + moth.range(1, 70)):to(dtype)
      local index = moth.randint(1, 70, { 300, 501 })
      local expected = (index + (x:slice(2, 1, 1):to("int64") - 1)):to(dtype)
      assert.is_true(x:gather(2, index):equal(expected) and x:gather(2, index - 71):equal(expected))
      assert.is_true(x:t():gather(1, index:t()):equal(expected:t()))
      index[300][501], index[200][7] = 0, -71
      raises(function() x:gather(2, index) end, "index -71 is out of range for dimension 2, of size 70")
    end
  end)

  it("refuses bad shapes and dtypes", function()
    local x, two = moth.ones({ 2, 3 }), ints({ 1, 2 })
    for _, row in ipairs({
      { "index", { { two, two, two } }, "too many" },
      { "index", { { two, ints({ 1, 2, 3 }) } }, "2 ~= 3" },
      { "index", { { x } }, "int64" },
      { "index", { { x[1]:gt(0) } }, "mask of 3" },
      { "index", { { two:view({ 2, 1, 1, 1, 1, 1, 1, 1 }) } }, "at most 8" },
      { "index_put", { { two }, moth.ones({ 2 }) }, "2x3" },
      { "index_put", { { two }, x:to("float64") }, "float64" },
      { "index_select", { 1, two:view({ 1, 2 }) }, "1x2" },
      { "index_add", { 2, two, x }, "2x2" },
      { "gather", { 1, two }, "as many dimensions" },
      { "gather", { 2, ints({ { 1 }, { 1 }, { 1 } }) }, "3x1" },
      { "scatter", { 1, two:view({ 1, 2 }), moth.ones({ 1, 1 }) }, "does not cover" },
      { "one_hot", { 3 }, "float32" },
    }) do
      raises(function() moth[row[1]](x, unpack(row[2])) end, "index_spec.lua", row[1], row[3])
    end
    raises(function() two:one_hot(1) end, "one_hot", "1 to 1", "got 2")
    raises(function() two:one_hot(-1) end, "one_hot", "negative")
  end)
end)
