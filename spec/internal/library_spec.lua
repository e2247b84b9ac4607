local helpers = require("spec.support.helpers")
local moth = require("moth")

local close, raises, T, with = helpers.close, helpers.raises, moth.tensor, moth.with

local lib, core, x

--- Defines an op of `lib`, implements it by the further arguments if there are any, and returns its function.
local function define(schema, ...)
  lib:def(schema)
  if ... then lib:impl(schema:match("^[%w_.]+"), ...) end
  return moth.ops.game[schema:match("^[%w_]+")]
end

local function constant(value)
  return function() return value end
end

describe("a library", function()
  before_each(function()
    lib, core, x = moth.library("game"), moth.library("core", { fragment = true }), T({ 1, 2 })
  end)
  after_each(function()
    lib:close()
    core:close()
  end)

  describe("composite", function()
    it("gets gradients, wrappers, modes and meta for free", function()
      local damp, log = define("damp(Tensor x, float k=0.5) -> Tensor", moth.mul), {}
      local W = helpers.forwarding_wrapper("w")
      close({ 0.5, 1 }, with(helpers.spy("s", log), damp, W:wrap(x)).inner)
      assert.same({ "s:game::damp" }, log)
      assert.same({ 5, 7 }, damp(moth.empty({ 5, 7 }, { device = "meta" })):shape())
      damp(x:requires_grad_(), { k = 3 }):sum():backward()
      close({ 3, 3 }, x.grad)
    end)

    it("gives way to a fused kernel, which breaks neither gradients nor other backends", function()
      local twice = define("twice(Tensor x) -> Tensor", function(t) return t * 2 end)
      lib:impl("twice", "cpu", constant(T({ 0, 0 })))
      close({ 0, 0 }, twice(x))
      assert.equal("meta", twice(x:to("meta")):device())
      twice(x:requires_grad_()):sum():backward()
      close({ 2, 2 }, x.grad)
    end)

    it("is named in the errors of its parts, and may not loop", function()
      local total = define("total(Tensor x, dim dim) -> Tensor", moth.sum)
      local loop = define("loop(Tensor x) -> Tensor", function(t) return -moth.ops.game.loop(t) end)
      raises(function() total(x, 5) end, "game::total: sum")
      raises(function() loop(x) end, "game::loop")
    end)
  end)

  describe("kernel", function()
    it("stacks, and is removed in any order", function()
      local which, added = define("which(Tensor x) -> int"), {}
      for i = 1, 3 do
        added[i] = lib:impl("which", "cpu", constant(i))
      end
      added[2]:remove()
      added[2]:remove()
      assert.equal(3, which(x))
      added[3]:remove()
      assert.equal(1, which(x))
      added[1]:remove()
      raises(function() which(x) end, "game::which", "cpu")
    end)

    it("is missed with the keys that do have one", function()
      local f = define("f(Tensor x) -> Tensor", "cpu", moth.neg)
      raises(function() f(x:to("meta")) end, "game::f", "meta", "handled by cpu")
    end)

    it("overrides a built-in one, also in a hot loop", function()
      local total = 0
      for i = 1, 1500 do
        if i == 1001 then core:impl("neg", "cpu", function(t) return t * 0 end) end
        total = total + moth.neg(x):get(1)
      end
      core:close()
      close({ -1000, { -1, -2 } }, { total, -x })
    end)

    it("may be for a mode or a wrapper", function()
      local f, mode, W =
        define("f(Tensor x) -> int", "cpu", constant(0)), moth.mode({ name = "m" }), moth.wrapper({ name = "w" })
      lib:impl("f", mode, constant(1))
      lib:impl("f", W, constant(2))
      assert.same({ 0, 1, 2 }, { f(x), with(mode, f, x), f(W:wrap(x)) })
    end)

    it("never returns its argument, unless it writes it", function()
      assert.not_equal(x, define("same(Tensor x) -> Tensor", "cpu", function(t) return t end)(x))
      local function poke(t)
        t:data()[0] = 9
        return t
      end
      local start = x:version()
      assert.equal(x, define("poke_(Tensor(a!) x) -> Tensor(a!)", "cpu", poke)(x))
      assert.same({ { 9, 2 }, start + 1 }, { x:totable(), x:version() })
    end)

    it("has its results checked", function()
      raises(function() define("f(Tensor x) -> int", "cpu", constant(1.5))(x) end, "game::f", "1.5", "int")
      raises(function() define("g(Tensor x) -> (Tensor, str)", "cpu", moth.neg)(x) end, "game::g", "result 2")
    end)

    it("receives no wrapper, from any kind of slot, and no other device's tensor", function()
      local f = define("f(Tensor? a, Tensor[] b, Tensor?[] c, Tensor|Scalar d) -> Tensor", "cpu", constant(x))
      local W = helpers.forwarding_wrapper("w")
      local function in_each_slot(t)
        return { { t, {}, {}, x }, { nil, { x, t }, {}, 1 }, { x, {}, { false, t }, 1 }, { x, {}, {}, t } }
      end
      for _, args in ipairs(in_each_slot(W:wrap(x))) do
        assert.is_true(W:is(f(unpack(args, 1, 4))))
      end
      for _, args in ipairs(in_each_slot(x:to("meta"))) do
        raises(function() f(unpack(args, 1, 4)) end, "game::f", "different devices")
      end
    end)

    it("may close its own library", function()
      local function last_words(t)
        lib:close()
        collectgarbage()
        return -t
      end
      close({ -1, -2 }, define("f(Tensor x) -> Tensor", "cpu", last_words)(x))
    end)
  end)

  describe("schema", function()
    local function echo(parameter)
      return define("echo(" .. parameter .. ") -> Any", function(value) return value end)
    end

    for _, case in ipairs({
      { "int a", good = -3, bad = 1.5 },
      { "int a=-2", gives = -2, bad = 0 / 0 },
      { "float a=1e-3", gives = 1e-3, bad = "1" },
      { "float a", good = 1 / 0, bad = true },
      { "bool a=True", gives = true, bad = 0 },
      { 'str a="a, b)"', gives = "a, b)", bad = 1 },
      { "str a", good = "", bad = {} },
      { "Scalar a", good = true, bad = T(1) },
      { "Tensor|Scalar a", good = 0.5, bad = "1" },
      { "Tensor? a=None", bad = 1 },
      { "int? a", bad = false },
      { "int[] a", good = 3, gives = { 3 }, bad = { 1, "2" } },
      { "int[] a=[1, 2]", gives = { 1, 2 }, bad = { 1, [3] = 3 } },
      { "float[] a", good = { 0.5, 2 }, bad = { T(1) } },
      { "Tensor?[] a", good = { false }, bad = { true } },
      { "Tensor[] a", good = {}, bad = { false } },
      { "dim a", good = "C", bad = 1.5 },
      { "dim[] a", good = { "C", -1 }, bad = { true } },
      { "dtype a", good = "int8", bad = "int7" },
      { "device a", good = "meta", bad = "tpu" },
      { "Any a", good = { other = 1 } },
      { "Any a", good = print },
      { "*, int a=1", good = { a = 2 }, gives = 2, bad = 2 },
    }) do
      it("takes and refuses values for " .. case[1], function()
        local f = echo(case[1])
        assert.same(case.gives or case.good, f(case.good))
        if case.bad ~= nil then raises(function() f(case.bad) end, "game::echo") end
      end)
    end

    for _, case in ipairs({
      { "f(Tensr x) -> Tensor", "Tensr" },
      { "f(Tensor x -> Tensor", "->" },
      { "f(Tensor x)", "at its end" },
      { "f(Tensor) -> Tensor", "name" },
      { "f(Tensor x, int x) -> Tensor", "x" },
      { "f(int a=1.5) -> int", "default" },
      { 'f(str a="open) -> int', "open" },
      { "f(*, *, int a) -> int", "*" },
      { "f(Tensor x) -> Tensor y extra", "extra" },
      { "f(int(a!) n) -> int", "(a!)" },
      { "(Tensor x) -> Tensor", "name" },
      { "other::f(Tensor x) -> Tensor", "namespace" },
      { "", "name" },
    }) do
      it("is refused, and changes nothing: " .. case[1], function()
        local before = moth.list_ops()
        raises(function() lib:def(case[1]) end, "library_spec.lua", case[2])
        assert.same(before, moth.list_ops())
      end)
    end

    it("never cuts a string short at a zero byte", function()
      local ok, result = pcall(echo("str a"), "a\0b")
      assert.is_true(not ok or #result == 3)
      raises(function() x:to("int8\0b") end, "to")
    end)

    it("has no results, optional ones, or several", function()
      local s = helpers.spy("s", {})
      assert.equal(0, select("#", with(s, define("none(Tensor x) -> ()", "cpu", constant()), x)))
      assert.is_nil(with(s, define("maybe(Tensor x) -> Tensor?", "cpu", constant()), x))
      local three = define(
        "three(Tensor x) -> (Tensor? a, str b, Tensor[] c)",
        "cpu",
        function(t) return nil, "b", { t } end
      )
      close({ nil, "b", { x } }, { with(s, three, x) })
    end)

    it("has overloads, tried in order", function()
      define("kind.whole(int a) -> str", constant("whole"))
      define("kind(float a) -> str", constant("real"))
      local kind = define("kind.tensor(Tensor t) -> str", constant("tensor"))
      assert.same({ "whole", "real", "tensor", "tensor" }, { kind(1), kind(1.5), kind(x), kind({ t = x }) })
      raises(function() kind("one") end, "kind.whole(int a)", "kind(float a)", "kind.tensor(Tensor t)")
    end)
  end)

  describe("derivative", function()
    it("is needed by a primitive, and the newest wins", function()
      local snap = define("snap(Tensor x) -> Tensor", "cpu", moth.round)
      local function gradient()
        local leaf = x:clone():requires_grad_()
        snap(leaf):sum():backward()
        return leaf.grad
      end
      raises(gradient, "game::snap", "no derivative")
      lib:derivative("snap", { x = function(grad) return grad * 7 end })
      local newer = lib:derivative("snap", { x = function(grad, out) return grad * out end })
      close({ 1, 2 }, gradient())
      newer:remove()
      close({ 7, 7 }, gradient())
    end)

    it("is not kept alive once it is removed", function()
      local held = setmetatable({}, { __mode = "v" })
      local function use()
        local factor = { 3 }
        local given = core:derivative("clone", { x = function(grad) return grad * factor[1] end })
        moth.scope(function() x:clone():requires_grad_():clone():sum():backward() end)
        held[1] = factor
        given:remove()
      end
      use()
      jit.flush() -- a trace keeps the functions that it has met
      collectgarbage()
      collectgarbage()
      assert.is_nil(held[1])
    end)

    it("runs only the rules that are needed, and has broadcasting and promotion undone", function()
      local scale = define(
        "scale(Tensor a, Tensor b, float k) -> Tensor",
        "cpu",
        function(a, b, k) return a * b * k end
      )
      lib:derivative("scale", { a = function(grad, _, _, b, k) return grad * b * k end, b = error })
      scale(x:requires_grad_(), moth.ones({ 3, 2 }, { dtype = "float64" }), 2):sum():backward()
      assert.same({ { 6, 6 }, "float32" }, { x.grad:totable(), x.grad:dtype() })
    end)

    it("may give several gradients at once, by name", function()
      local mix = define("mix(Tensor a, Tensor[] rest, Tensor c) -> Tensor", "cpu", function(a) return a:clone() end)
      lib:derivative("mix", {
        a = function(grad) return { a = grad * 2, rest = { grad * 3, grad * 4 } } end,
        rest = error,
        c = function(grad) return grad * 5 end,
      })
      local leaves = moth.ones({ 4, 1 }):requires_grad_()
      mix(leaves[1], { leaves[2], leaves[3] }, leaves[4]):backward()
      close({ { 2 }, { 3 }, { 4 }, { 5 } }, leaves.grad)
    end)

    it("gets lists for several results, with zeros for an unused one", function()
      local pair = define("pair(Tensor x) -> (Tensor, Tensor)", "cpu", function(t) return t * 2, t:exp() end)
      lib:derivative("pair", { x = function(grad, out) return grad[1] * 2 + grad[2] * out[2] end })
      select(2, pair(x:requires_grad_())):sum():backward()
      close(x:exp(), x.grad)
    end)

    it("is checked", function()
      local f = define("f(Tensor x, int n=1) -> Tensor", "cpu", function(t) return -t end)
      raises(function() lib:derivative("f", { n = print }) end, "derivative", '"n"')
      for _, wrong in ipairs({ 1, moth.ones({ 3 }), T(1) }) do
        lib:derivative("f", { x = constant(wrong) })
        raises(function() f(x:requires_grad_()):sum():backward() end, "game::f", "'x'")
      end
    end)
  end)

  it("lists and describes its ops", function()
    lib:def("f(Tensor x) -> Tensor", { tags = { pointwise = true } })
    lib:impl("f", "cpu", assert(loadstring("\nreturn function() end", "@game.lua"))())
    local op = moth.op("game::f")
    assert.same({ "game::f", { pointwise = true } }, { op.name, op.tags })
    assert.matches("^game::f%(Tensor x%) %-> Tensor\n +cpu +kernel +game%.lua:2$", op:dump())
    assert.matches(" game::f ", table.concat(moth.list_ops(), " "))
  end)

  it("reaches a mode that named its op beforehand, also after a reload", function()
    local mode = moth.mode({ name = "m", ops = { ["game::f"] = constant(1) } })
    local f = define("f(Tensor x) -> int", constant(0))
    assert.equal(1, with(mode, f, x))
    lib:close()
    lib = moth.library("game")
    define("f(Tensor x, int n) -> int", constant(2))
    assert.same({ 2, 1 }, { f(x, 0), with(mode, f, x, 0) })
  end)

  it("takes its ops away on closing, also from kept calls", function()
    local before, kept = moth.list_ops(), nil
    local f = define("f(Tensor x) -> Tensor", moth.neg)
    local function keep(_, call)
      kept = call
      return call:forward()
    end
    with(moth.mode({ name = "keeper", fallback = keep }), f, x)
    lib:close()
    assert.same(before, moth.list_ops())
    assert.is_nil(moth.ops.game.f)
    raises(function() f(x) end, "game::f", "closed")
    raises(function() kept:forward() end, "game::f", "closed")
    raises(function() lib:def("g() -> ()") end, "game", "closed")
  end)

  it("can add a function and a method to core", function()
    core:def("halve(Tensor x) -> Tensor")
    core:impl("halve", function(t) return t / 2 end)
    close({ 0.25, 0.5 }, moth.halve(x):halve())
    core:close()
    assert.same({}, { moth.halve, x.halve })
  end)

  it("refuses conflicts and unknown names", function()
    define("f(Tensor x) -> Tensor")
    raises(function() moth.library("game") end, "game", "library_spec.lua", "fragment")
    raises(function() moth.library("core") end, "core")
    raises(function() moth.library("a b") end, "a b")
    raises(function() lib:def("f(Tensor y) -> Tensor") end, "game::f", "already")
    raises(function() core:def("add.mine(str a) -> int") end, "add", "already")
    raises(function() core:def("scope(Tensor x) -> Tensor") end, "scope")
    raises(function() lib:def("g() -> ()", { tags = { fast = true } }) end, "fast")
    raises(function() lib:impl("g", print) end, "game::g")
    raises(function() lib:impl("f", "cpuu", print) end, "cpuu")
    raises(function() lib:impl("f", "cpu") end, "impl", "function")
  end)
end)
