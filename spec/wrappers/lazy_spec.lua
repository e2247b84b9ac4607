local ffi = require("ffi")
local helpers = require("spec.support.helpers")
local lazy = require("moth.wrappers.lazy")
local moth = require("moth")

local close, raises, T = helpers.close, helpers.raises, moth.tensor

describe("lazy", function()
  it("gives shapes and errors at once, and neither works nor copies", function()
    local x = moth.ones({ 500, 500 })
    local before = moth.memory().bytes
    local y = (lazy:wrap(x) * 2):matmul(x):to("float64"):t():flip({ 1 })
    local huge = moth.with(lazy, function() return moth.ones({ 1e6, 1e6 }):exp():sum(1) end)
    assert.is_true(moth.memory().bytes < before + 1e4)
    assert.same({ { 500, 500 }, "float64", { 1e6 } }, { y:shape(), y:dtype(), huge:shape() })
    raises(function() return huge + y end, "lazy_spec.lua", "add")
    raises(function() return (lazy:wrap(T({ { 1, 2 }, { 3, 4 } })) * 2):t():view({ 4 }) end, "use reshape")
    raises(function() return huge + moth.ones({ 1e6 }, { device = "meta" }) end, "different devices")
  end)

  it("runs only what is read, and that once", function()
    local lib, calls = moth.library("deferring"), 0
    finally(function() lib:close() end)
    lib:def("dear(Tensor x) -> Tensor")
    lib:impl("dear", "meta", function(x) return moth.empty_like(x) end)
    lib:impl("dear", "cpu", function(x)
      calls = calls + 1
      return x * 2
    end)
    lib:def("opaque(Tensor x) -> Tensor")
    lib:impl("opaque", "cpu", function(x) return x + 1 end)
    local shared = moth.ops.deferring.dear(lazy:wrap(T({ 1 })))
    moth.ops.deferring.dear(shared)
    assert.equal(0, calls)
    close({ { 3 }, { 4 }, { 3 } }, { shared + 1, shared + 2, moth.ops.deferring.opaque(shared) })
    assert.equal(1, calls)
    assert.equal(shared:eval(), shared:eval())
  end)

  it("never sees a later write, however it is made", function()
    local floats = ffi.new("float[1]", 1)
    local plain, pointed, early = T({ 1 }), T({ 1 }), T({ 1 })
    local borrowed, revoked, pointer = moth.from_pointer(floats, { 1 }), moth.from_pointer(floats, { 1 }), early:data()
    local step = moth.compile(function(x) x:mul_(3):add_(1) end)
    local large = moth.ones({ 20000 })
    step(large:clone())
    local results = lazy:wrap({ plain, pointed, early, borrowed, revoked, large })
    results = moth.map(results, function(t) return (t * 2):mean() end)
    plain[1]:add_(1)
    pointed:data()[0], pointer[0], floats[0] = 5, 5, 5
    revoked:revoke()
    step(large)
    plain:free()
    close({ 2, 2, 2, 2, 2, 2 }, results)
  end)

  it("shares memory between a deferred result and its views", function()
    local y = lazy:wrap(T({ { 1, 2 }, { 3, 4 } })) * 1
    local row, column = y[1], y:t()[1]
    local before = column + 0
    row:mul_(10)
    close({ { { 10, 20 }, { 3, 4 } }, { 10, 3 }, { 1, 3 } }, { y, column, before })
  end)

  it("computes a result again whose tensor has gone, after its view was read", function()
    local function make()
      local y = lazy:wrap(T({ 1, 2 })):cumsum(1)
      return y[2], y + 1
    end
    local view, later = make()
    collectgarbage()
    collectgarbage()
    view:zero_()
    close({ 2, 4 }, later)
  end)

  it("tells the version and the strides that the plain tensor has", function()
    local y = lazy:wrap(T({ { 1, 2 }, { 3, 4 } })) * 1
    assert.same(
      { 0, true, false, { 1, 2 } },
      { y:version(), y:is_contiguous(), y:t():is_contiguous(), y:t():strides() }
    )
    assert.is_false(helpers.forwarding_wrapper("forwarding"):wrap((y * 1):t()):is_contiguous())
    y = y * 1
    y[1] = 0
    assert.equal(1, y:version())
  end)

  it("draws random numbers at once", function()
    moth.seed(5)
    local first, second = moth.rand({ 2 }), moth.rand({ 2 })
    moth.seed(5)
    local a, b = moth.with(lazy, function() return moth.rand({ 2 }), moth.rand({ 2 }) end)
    close({ second, first }, { b, a }, 0)
  end)

  it("keeps the gradient state of each op's moment", function()
    local w = T({ 3 }):requires_grad_()
    local tracked = lazy:wrap(w) * w
    local untracked = moth.no_grad(moth.mul, lazy:wrap(w), 5)
    assert.is_true(tracked:requires_grad() and not untracked:requires_grad())
    moth.no_grad(moth.zero_, w)
    assert.is_true(moth.no_grad(tracked.eval, tracked):requires_grad());
    (tracked * 2 + untracked * w):sum():backward()
    close({ 27 }, w.grad)
    local leaf = (lazy:wrap(T({ 1 })) + 1):requires_grad_()
    leaf:square():backward()
    close({ 4 }, leaf.grad)
    close({ 6 }, moth.grad(function(x) return x:square():sum() end)(lazy:wrap(T({ 1 })) * 3))
  end)

  it("shows each op to a mode once, and works in scopes, traces and other wrappers", function()
    local log, x = {}, T({ 1, 2 })
    moth.with(helpers.spy("spy", log), function() return (lazy:wrap(x) * 2):eval() end)
    assert.same({ "spy:mul", "spy:detach" }, log)
    local y = moth.scope(function() return lazy:wrap(x * 2) + 1 end)
    moth.scope(function() return y:sum():item() and y:totable() end)
    close({ 3, 5 }, y)
    close({ 6, 8 }, moth.trace(function(t) return (lazy:wrap(t) * 2):eval() end, x)(T({ 3, 4 })))
    local Wrapper = helpers.forwarding_wrapper("forwarding")
    close({ 4, 8 }, Wrapper:wrap(lazy:wrap(x) * 2) + lazy:wrap(Wrapper:wrap(x)) * 2)
    close({ 3, 6 }, moth.vmap(function(t) return t * 3 end)(lazy:wrap(x) + 0))
  end)

  it("prints its values and its graph", function()
    local y = lazy:wrap(T({ 1 })):neg():relu()
    assert.matches("neg%(%%1%).*relu%(%%2%)", tostring(y:graph()))
    assert.equal("lazy " .. tostring(T({ 0 })), tostring(y))
  end)

  it("keeps a long loop within bounds", function()
    local count = os.getenv("MOTH_SEEDS") and 100000 or 5000
    local y = lazy:wrap(T({ 0 }))
    for _ = 1, count do
      y = y + 1
    end
    assert.is_true(#y:graph().nodes <= 256)
    assert.equal(count, y:item())
  end)
end)
