local helpers = require("spec.support.helpers")
local moth = require("moth")

local close, ints, raises = helpers.close, helpers.ints, helpers.raises

local function grid() return moth.range(1, 12, { dtype = "float64" }):view({ 3, 4 }) end

local function mask(list) return moth.tensor(list, { dtype = "bool" }) end

--- Each key, and what it reads of the grid.
local KEYS = {
  { { 2, { 1, 3 } }, { 5, 6, 7 } },
  { { {}, 2 }, { 2, 6, 10 } },
  { { -1, helpers.int64(-2) }, 11 },
  { { { 2 }, { -2, -1 } }, { { 7, 8 } } },
  { { { 3, -1 } }, { { 9, 10, 11, 12 } } },
  { { 1, { 3, 2 } }, {} },
  { {}, grid():totable() },
  { ints({ 3, -3 }), { { 9, 10, 11, 12 }, { 1, 2, 3, 4 } } },
  { mask(true), { grid():totable() } },
  { grid():gt(10), { 11, 12 } },
  { mask({ false, true, false }), { { 5, 6, 7, 8 } } },
  { { { 1, 2 }, mask({ true, false, false, true }) }, { { 1, 4 }, { 5, 8 } } },
  { { mask({ true, false, true }), 2 }, { 2, 10 } },
  { { 2, ints({ { 4 }, { 1 } }) }, { { 8 }, { 5 } } },
  { { ints({ 1, 3 }), ints({ 2, 4 }) }, { 2, 12 } },
  { { mask({ true, false, true }), ints({ 2, 4 }) }, { 2, 12 } },
}

describe("indexing by a tensor or a list", function()
  it("reads, and writes a number or a tensor to the same elements", function()
    for _, case in ipairs(KEYS) do
      local key, x = case[1], grid()
      assert.same(case[2], x[key]:totable())
      local total = x[key]:sum():item()
      x[key] = x[key]:to("int64") * 2
      close(78 + total, x:sum())
      x[key] = 0
      close(78 - total, x:sum())
    end
  end)

  it("has gradients, and works under vmap and compile", function()
    for _, case in ipairs(KEYS) do
      local key = case[1]
      local function rewritten(x)
        local y, z = x:clone(), x:clone()
        y[key], z[key] = x[key]:square(), x:mean()
        return y * z
      end
      moth.testing.gradcheck(rewritten, { grid() })
      local both = moth.stack({ grid(), -grid() })
      close({ rewritten(both[1]), rewritten(both[2]) }, moth.vmap(rewritten)(both):unbind())
      close(rewritten(grid()), moth.compile(rewritten)(grid()))
    end
  end)

  it("gives a view for numbers and ranges, and a copy for tensors", function()
    local x = grid():t()
    assert.same({ true, true }, { x[{ {}, 2 }]:shares_storage(x), x[{}]:shares_storage(x) })
    assert.same({ false, false }, { x[ints({ 1 })]:shares_storage(x), rawequal(x[{}], x) })
  end)

  it("counts a mask's dimensions, and takes a list or a broadcast value", function()
    local x = moth.zeros({ 2, 2, 2 })
    x[{ moth.eye(2):eq(1), 2 }] = { 3, 4 }
    x[{ 1, {}, 1 }] = { 1, 2 }
    x[{ 2, ints({ 1 }) }] = moth.tensor({ 5 })
    assert.same({ { { 1, 3 }, { 2, 0 } }, { { 5, 5 }, { 0, 4 } } }, x:totable())
  end)

  it("writes one value under a mask without reading elements, so it is fused, traced and batched", function()
    local function clipped(x)
      local y = x * 2
      y[y:gt(4)] = 4
      return y
    end
    local compiled, x = moth.compile(clipped), moth.tensor({ { 1, 3 }, { 5, 0 } })
    compiled(moth.ones({ 5000 }))
    assert.same({}, moth.compile_stats(compiled).breaks)
    local traced = moth.trace(clipped, moth.dynamic(moth.zeros({ 5, 2 }), { "rows" }))
    for _, fn in ipairs({ traced, moth.vmap(clipped), moth.vmap(moth.vmap(clipped)) }) do
      close({ { 2, 4 }, { 4, 0 } }, fn(x))
    end
    local last = moth.trace(
      function(t) return t[{ { t:size(1) - 1, t:size(1) }, 1 }] end,
      moth.dynamic(grid(), { "n" })
    )
    close({ 1, 5 }, last(grid()[{ { 1, 2 } }]))
  end)

  it("serves a mod", function()
    local mod = moth.sandbox().moth
    local x = mod.tensor({ { 1, 2 }, { 3, 4 } })
    x[x:gt(3)], x[{ 1, {} }] = 0, 7
    assert.same({ 7, 0 }, x[{ {}, 2 }]:totable())
  end)

  it("names what is wrong", function()
    local x, counts = grid(), ints({ 1, 2 })
    raises(function() return x[true] end, "indexing_spec.lua", "a number, a tensor or a list, got true")
    raises(function() x[{ row = 1 }] = 0 end, "a number, a tensor or a list")
    raises(function() return x[{ 1, 1, 1 }] end, "for 3 dimensions", "of 2")
    raises(function() return x[{ nil, 2 }] end, "item 1", "got nil")
    raises(function() return x[{ { 1, 2, 3 } }] end, "item 1", "{ first, last }")
    raises(function() return x[{ 1, 5 }] end, "5", "dimension 2")
    raises(function() return x[{ { 0, 1 } }] end, "start at 1")
    raises(function() x[{ {}, { 2, 5 } }] = 0 end, "the range 2 to 5 does not fit dimension 2, of size 4")
    raises(function() return x[{ { 4 } }] end, "4", "dimension 1")
    raises(function() return x[{ 1.5 }] end, "1.5")
    raises(function() return x[x] end, "float64")
    raises(function() x[mask({ true, false, false, true })] = 0 end, "mask")
    raises(function() counts[counts:gt(1)] = 0.5 end, "0.5")
    raises(function() counts[counts] = { 0.5, 1 } end, "0.5")
    raises(function() x[counts] = "a" end, "values")
  end)
end)

describe("an assignment", function()
  it("drops the value's leading dimensions of size 1", function()
    local x = moth.zeros({ 3, 2 })
    x[1], x[{ 2, 2 }], x[ints(3)] = moth.ones({ 1, 2 }), moth.tensor({ 5 }), moth.tensor({ { { 6, 7 } } })
    close({ { 1, 1 }, { 0, 5 }, { 6, 7 } }, x)
  end)

  it("into what a 0-d tensor picked raises, as it would be lost", function()
    local function write(x, i) x[i][1] = 5 end
    raises(function() write(grid(), ints(2)) end, "x[{ i, j }]")
    raises(function() moth.compile(write)(grid(), ints(2)) end, "x[{ i, j }]")
  end)

  it("by any op, into what a 0-d tensor picked or a view of that, raises under each transform", function()
    local x, i = moth.ones({ 2, 5000 }), ints(2)
    for _, write in ipairs({
      function(row) row:add_(1) end,
      function(row) moth.add_(row, 1) end,
      function(row) row:view({ -1, 2 }):t():zero_() end,
      function(row) row:detach():set(1, 0) end,
    }) do
      local function fn(t) return t:sum(), write((t * 2)[i]) end
      local function scanned(t)
        return moth.scan(function(c) return c + fn(c) end, t, 2)
      end
      for _, run in ipairs({ fn, moth.compile(fn), moth.grad(fn), scanned, function(t) moth.trace(fn, t) end }) do
        raises(function() run(x) end, "x[i] is a copy where i is a tensor")
      end
      raises(function() moth.vmap(fn)(x:unsqueeze(1)) end, "x[i] is a copy where i is a tensor")
    end
  end)

  it("into a clone of what a 0-d tensor picked works, as does an op that only might write", function()
    local ones, i = moth.ones({ 2, 2 }), ints(2)
    assert.same({ 2, 2 }, ones[i]:clone():add_(1):totable())
    assert.same({ { 0, 0 }, { 0, 0 } }, moth.batch_norm(ones, ones[i], ones[i]):totable())
    raises(function() moth.batch_norm(ones, ones[i], ones[i], nil, nil, true) end, "x[i] is a copy")
  end)
end)

it("a range must fit each size that a graph is called with", function()
  local graph = moth.trace(function(x) return x[{ { 2, 5 } }] end, moth.dynamic(moth.ones({ 6 }), { "n" }))
  assert.same({ 4 }, graph(moth.ones({ 5 })):shape())
  raises(function() graph(moth.ones({ 3 })) end, "branch")
end)
