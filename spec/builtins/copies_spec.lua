local helpers = require("spec.support.helpers")
local moth = require("moth")

local close, raises, ints, tensor = helpers.close, helpers.raises, helpers.ints, moth.tensor
local x = tensor({ { 1, 2, 3 }, { 4, 5, 6 } })

describe("flip, roll, tile and pad", function()
  it("flip reverses the dimensions that it is given", function()
    close({ { 3, 2, 1 }, { 6, 5, 4 } }, x:flip(-1))
    close({ { 6, 3 }, { 5, 2 }, { 4, 1 } }, x:t():flip({ 1, 2 }))
    raises(function() x:flip({ 2, -1 }) end, "flip: dimension 2 is given twice")
  end)

  it("roll shifts along dimensions, or through all elements", function()
    close({ { 6, 1, 2 }, { 3, 4, 5 } }, x:roll(1))
    close({ { 5, 6, 4 }, { 2, 3, 1 } }, x:roll({ 7, -1 }, { 1, 2 }))
    close(x:roll(2, 2), x:roll(2 ^ 53, 2))
    assert.same({ 2, 0 }, moth.zeros({ 2, 0 }):roll(1, 2):shape())
    raises(function() x:roll({ 1, 1 }, 1) end, "roll: needs a shift for each dimension, got 2 for 1")
  end)

  it("tile aligns its counts with the last dimensions, and has room for all eight", function()
    close({ { 1, 2, 3, 1, 2, 3 }, { 4, 5, 6, 4, 5, 6 } }, x:tile(2))
    close({ { 1, 4 }, { 1, 4 } }, x:select(2, 1):tile({ 2, 1 }))
    assert.same({ 2, 2, 2, 2, 2, 2, 4, 0 }, x:tile({ 2, 2, 2, 2, 2, 2, 2, 0 }):shape())
    raises(function() x:tile(-1) end, "tile: a count cannot be negative, got -1")
  end)

  it("pad starts from the last dimension, and cuts where a width is negative", function()
    close({ { 0, 1, 2, 3 }, { 0, 4, 5, 6 } }, x:pad({ 1, 0 }))
    close({ { 9, 9, 9 }, { 2, 3, 9 } }, x:pad({ -1, 1, 1, -1 }, { value = 9 }))
    assert.same({ true, false }, tensor({ true }):pad({ 0, 1 }):totable())
    raises(function() x:pad({ 1 }) end, "pad: needs two widths for each")
    raises(function() x:pad({ -2, -2 }) end, "pad: cannot cut 4 from dimension 2 of 2x3")
    raises(function() x:pad({ 1, 1 }, "wrap") end, 'pad: mode must be "constant", "reflect",', 'got "wrap"')
    raises(function() ints({ 1 }):pad({ 1, 1 }, { value = math.huge }) end, "does not fit in int64")
  end)

  it("give a copy even where they change nothing", function()
    local own = x:clone()
    for _, result in ipairs({ own:flip({}), own:roll(6), own:roll(0, 1), own:tile({ 1, 1, 1 }), own:pad({ 0, 0 }) }) do
      result:zero_()
      assert.is_true(own:equal(x))
    end
  end)
end)

describe("stack", function()
  it("names the tensor whose shape differs", function()
    raises(function() moth.stack({ x, x, x[1] }) end, "stack: tensor 3 has the shape {3}, but the first has {2x3}")
    raises(function() moth.stack({ x }, 4) end, "stack: dimension 4 is out of range for 3 dimensions")
    raises(function() moth.stack({}) end, "stack: needs at least one tensor")
  end)
end)

describe("a long row of one value", function()
  it("is filled to its end and no further, in every dtype", function()
    for _, dtype in ipairs({ "bool", "int8", "float16", "float32", "int64" }) do
      local column = moth.tensor({ { 3 }, { 0 }, { 5 } }, { dtype = "int32" })
      local wide = moth.zeros({ 3, 20012 }, { dtype = dtype })
      wide:slice(2, 1, -2):copy_(column)
      assert.same((column:to(dtype):to("int64") * 20011):totable(), wide:to("int64"):sum(2, true):totable())
    end
  end)

  it("keeps the sign of a zero", function()
    local negative = tensor(0):neg()
    close(moth.full({ 40 }, -math.huge), 1 / negative:expand({ 40 }):clone())
  end)

  it(
    "is not taken for the rows after it",
    function() close({ 0, 40 }, tensor({ { 0 }, { 1 } }):expand({ 2, 40 }):clone():sum(2)) end
  )
end)

describe("the gradient of a slice", function()
  it("lies where the slice does, whatever its bounds", function()
    local function gradient(name, ...)
      local leaf = x:clone():requires_grad_()
      leaf[name](leaf, ...):sum():backward()
      return leaf.grad
    end
    for first = -5, 5 do
      for last = -5, 5 do
        for step = 1, 2 do
          local expected = moth.zeros_like(x)
          expected:slice(2, first, last, step):fill_(1)
          close(expected, gradient("slice", 2, first, last, step))
        end
      end
    end
    close({ { 0, 0, 0 }, { 1, 1, 1 } }, gradient("select", -2, -1))
    close({ { 0, 1, 0 }, { 0, 1, 0 } }, gradient("select", 2, 2))
  end)
end)

describe("tril and triu", function()
  it("keep one side of a diagonal, in each matrix of a stack", function()
    close({ { 1, 0, 0 }, { 4, 5, 0 } }, x:tril())
    close({ { 0, 2, 3 }, { 0, 0, 6 } }, x:expand({ 2, 2, 3 }):triu(1)[2])
    close({ { 0, 0, 0 }, { 4, 0, 0 } }, x:tril(-1))
    raises(function() x[1]:tril() end, "tril: needs at least 2 dimensions, got 3")
  end)

  it("clear infinities, and keep the dtype", function()
    close({ { 0, -math.huge }, { 0, 0 } }, moth.full({ 2, 2 }, -math.huge):triu(1))
    assert.same({ { true, false } }, moth.full({ 1, 2 }, true):tril():totable())
  end)
end)

describe("masked_select", function()
  it("broadcasts both sides", function()
    close({ 1, 3, 4, 6 }, x:masked_select(tensor({ true, false, true })))
    close({ 7, 7 }, tensor(7):masked_select(x:gt(4)))
    raises(function() x:masked_select(ints({ 1 })) end, "masked_select: 'mask' must be bool, got int64")
    raises(function() x:masked_select(tensor({ true, true })) end, "masked_select: cannot broadcast 2x3 with 2")
  end)
end)

describe("embedding", function()
  it("gives a row for each index", function()
    close({ { { 4, 5, 6 } }, { { 1, 2, 3 } } }, moth.embedding(ints({ { 2 }, { 1 } }), x))
    close({ 4, 5, 6 }, moth.embedding(tensor(2, { dtype = "int32" }), x))
    assert.same({ 0, 3 }, moth.embedding(moth.zeros({ 0 }, { dtype = "int64" }), x):shape())
  end)

  it("reads the padding row, but gives it no gradient", function()
    for _, padding_idx in ipairs({ 1, -2 }) do
      local weight = x:clone():requires_grad_()
      local rows = moth.embedding(ints({ 1, 2, 2 }), weight, padding_idx)
      rows:sum():backward()
      close(x[1], rows[1])
      close({ { 0, 0, 0 }, { 2, 2, 2 } }, weight.grad)
    end
  end)

  it("refuses an index that is no row, and does not count from the end", function()
    for _, index in ipairs({ 0, -1 }) do
      raises(function() moth.embedding(ints({ 1, index }), x) end, "embedding: indices start at 1", "need + 1")
    end
    raises(function() moth.embedding(ints({ 3 }), x) end, "embedding:", "index 3 is out of range")
    raises(function() moth.embedding(tensor({ 0 }), x) end, "indices must be int64 or int32, got float32")
    raises(function() moth.embedding(ints({ 1 }), x, 0) end, "padding_idx must be a row from 1 to 2")
    raises(function() moth.embedding(ints({ 1 }), x[1]) end, "the weight must have 2 dimensions, got 3")
  end)
end)
