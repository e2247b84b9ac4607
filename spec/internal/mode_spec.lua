local helpers = require("spec.support.helpers")
local moth = require("moth")

local close, raises, T, with, without = helpers.close, helpers.raises, moth.tensor, moth.with, moth.without

local x, log

local function spy(name) return helpers.spy(name, log) end

local function handling(op, handler) return moth.mode({ name = "custom", ops = { [op] = handler } }) end

--- The boxed call that `fn` makes.
local function call_of(fn, ...)
  local function catch(self, call)
    self.caught = call
    return call:forward()
  end
  local catcher = moth.mode({ name = "catcher", fallback = catch })
  with(catcher, fn, ...)
  return catcher.caught
end

describe("a list that a handler has changed", function()
  it("is checked when it is forwarded, and each layer has its own", function()
    local function viewed(shape, outer)
      local function replace(_, call)
        call[2] = shape
        return call:forward()
      end
      local mode = moth.mode({ name = "replace", ops = { view = replace } })
      return moth
        .with(outer or moth.mode({ name = "idle" }), moth.with, mode, moth.view, moth.ones({ 2 }), { 2 })
        :shape()
    end
    local function lengthen(_, call)
      table.insert(call[2], 1)
      return call:forward()
    end
    local shape = { 1, -1 }
    assert.same({ 1, 2, 1 }, viewed(shape, moth.mode({ name = "lengthen", ops = { view = lengthen } })))
    assert.same({ { 1, -1 }, { 1, 1, 1, 1, 1, 1, 2 } }, { shape, viewed({ 1, 1, 1, 1, 1, 1, 2 }) })
    for _, wrong in ipairs({ 0.5, "2", true, {} }) do
      helpers.raises(function() viewed({ 1, wrong }) end, "view", "a list with")
    end
  end)
end)

describe("a list beside a wrapper tensor", function()
  it("is checked as it is beside a plain one, and the handler gets its own copy", function()
    local seen
    local Open = moth.wrapper({
      name = "open",
      fallback = function(self, call)
        seen = call[2]
        return self:unwrap(call):forward()
      end,
    })
    local t, shape = Open:wrap(moth.ones({ 2, 3 })), { 3, 2 }
    assert.same({ shape, shape, false }, { t:view(shape):shape(), seen, rawequal(seen, shape) })
    assert.same({ 1, 3 }, t:sum({ 1 }, { keepdim = true }):shape())
    assert.same({ 6 }, t:view({ shape = { 6 } }):shape())
    assert.same({}, t:sum({}):shape())
    for _, wrong in ipairs({ { 1, keepdim = true }, { 1, nil, 2 }, { [0] = 1, 2 }, { 1, [9] = 2 } }) do
      helpers.raises(function() t:sum(wrong) end, "sum", "not a list")
    end
    helpers.raises(function() t:sum({ 1, false }) end, "sum", "a list with a boolean")
    helpers.raises(function() t:view({ 6 }, 1) end, "view", "too many")
  end)
end)

describe("modes", function()
  before_each(function()
    x, log = T({ 1, 2 }), {}
  end)

  describe("in blocks", function()
    it("run innermost first, see factories, and end with the block", function()
      with(spy("outer"), with, spy("inner"), function() return moth.ones({ 2 }) * 3 end)
      moth.neg(x)
      assert.same({ "inner:ones", "outer:ones", "inner:mul", "outer:mul" }, log)
    end)

    it("pass on all arguments and results", function()
      local function pack(...) return { n = select("#", ...), ... } end
      assert.same(pack(nil, 2, nil), pack(with(spy("s"), without, spy("t"), select, 1, nil, 2, nil)))
    end)

    it("obey the innermost with or without, and run once if entered twice", function()
      local s = spy("s")
      with(s, without, s, function()
        x:exp()
        with(s, with, s, moth.neg, x)
        x:sin()
      end)
      assert.same({ "s:neg" }, log)
    end)

    it("move to the top when entered again", function()
      local a = spy("a")
      with(a, with, spy("b"), function()
        with(a, moth.neg, x)
        x:exp()
      end)
      assert.same({ "a:neg", "b:neg", "b:exp", "a:exp" }, log)
    end)

    it("are excluded by name, all that have it", function()
      with(spy("twin"), with, spy("other"), with, spy("twin"), without, "twin", moth.neg, x)
      assert.same({ "other:neg" }, log)
    end)

    it("are as they were after an error, which arrives unchanged", function()
      local fault = {}
      with(handling("exp", function() error(fault) end), with, spy("s"), function()
        assert.equal(fault, select(2, pcall(moth.exp, x)))
        assert.equal(fault, select(2, pcall(with, spy("t"), moth.exp, x)))
        x:neg()
      end)
      x:exp()
      assert.same({ "s:exp", "t:exp", "s:exp", "s:neg" }, log)
    end)

    it("recover from a stack overflow", function()
      local s = spy("s")
      local function forever() return with(s, forever) + 1 end
      raises(forever, "overflow")
      x:neg()
      assert.same({}, log)
    end)

    it("nest a hundred deep, and outlive a collection", function()
      local function nest(n)
        if n > 0 then return with(spy("m" .. n), nest, n - 1) end
        collectgarbage()
        return -x
      end
      close({ -1, -2 }, nest(100))
      assert.same({ 100, "m1:neg", "m100:neg" }, { #log, log[1], log[100] })
    end)

    it("are collected when unused", function()
      local weak = setmetatable({}, { __mode = "v" })
      coroutine.wrap(function(s) weak[1] = with(s, moth.neg, x) and s end)(spy("s"))
      collectgarbage()
      collectgarbage()
      assert.is_nil(weak[1])
    end)
  end)

  describe("switched on", function()
    local s
    before_each(function() s = spy("s") end)
    after_each(function()
      s:include(false)
      s:exclude(false)
    end)

    it("yield to exclude, and both yield to blocks", function()
      s:include(true)
      x:neg()
      without(s, moth.cos, x)
      s:exclude(true)
      x:exp()
      with(s, moth.sin, x)
      s:exclude(false)
      x:abs()
      assert.same({ "s:neg", "s:sin", "s:abs" }, log)
    end)

    it("are outside all blocks, even if switched inside one", function()
      with(spy("block"), function()
        s:include(true)
        x:neg()
      end)
      x:exp()
      assert.same({ "block:neg", "s:neg", "s:exp" }, log)
    end)

    it("can switch themselves off in a handler", function()
      s:update({
        ops = {
          neg = function(self, call)
            self:include(false)
            return call:forward() * 10
          end,
        },
      })
      s:include(true)
      close({ { -10, -20 }, { -1, -2 } }, { -x, -x })
      assert.same({}, log)
    end)

    it("take effect in a loop that is already hot", function()
      for i = 1, 2000 do
        if i == 1001 or i == 1501 then s:include(i == 1001) end
        x = x + 1
      end
      assert.same({ 500, 2001 }, { #log, x:get(1) })
    end)
  end)

  describe("while handling", function()
    it("send their own ops only to the modes below", function()
      local doubler = handling("neg", function(_, call) return call:forward() * 2 end)
      close({ -2, -4 }, with(spy("below"), with, doubler, with, spy("above"), moth.neg, x))
      assert.same({ "above:neg", "below:neg", "below:mul" }, log)
    end)

    it("may enter keys, themselves too", function()
      local function countdown(self, call)
        if call[2] == 0 then return with(spy("entered"), call.forward, call) end
        return with(self, moth.add, call[1] * 2, call[2] - 1)
      end
      close({ 8, 16 }, with(handling("add", countdown), moth.add, x, 3))
      assert.same({ "entered:add" }, log)
    end)

    it("prefer a handler to the fallback, and skip what falls through", function()
      local mode = spy("s")
      mode:update({ ops = { neg = moth.fallthrough, exp = function(_, call) return call[1] + 1 end } })
      close({ 0, 1 }, with(mode, function() return (-x):exp():abs() end))
      assert.same({ "s:abs" }, log)
    end)

    it("see inside a composite unless a fallback takes it whole", function()
      local w = moth.ones({ 3, 2 })
      local function note(_, call)
        log[#log + 1] = "part:matmul"
        return call:forward()
      end
      with(handling("matmul", note), with, spy("above"), moth.linear, x, w)
      with(moth.mode({ name = "m", ops = { matmul = note }, fallback = moth.fallthrough }), moth.linear, x, w)
      assert.same({ "above:linear", "part:matmul" }, log)
    end)

    it("get the parts of a composite that they decompose", function()
      local mode = spy("s")
      mode:update({ ops = { ones = function(_, call) return call:decompose() end } })
      close({ 1, 1 }, with(spy("below"), with, mode, with, spy("above"), moth.ones, { 2 }))
      assert.same({ "above:ones", "s:full", "below:full" }, log)
    end)

    it("handle all overloads by name, or one", function()
      local function zero() return T(0) end
      close({ 0, 0 }, with(handling("to", zero), function() return { x:to("int32"), x:to("cpu") } end))
      close({ x, 0 }, with(handling("to.device", zero), function() return { x:to("int32"), x:to("cpu") } end))
    end)

    it("give the caller of an in-place op its own argument", function()
      assert.equal(x, with(handling("add_", function(_, call) return call:forward() * 5 end), moth.add_, x, 1))
      close({ 2, 3 }, x)
    end)

    it("do not give the caller of another op its own argument", function()
      assert.not_equal(x, with(handling("abs", function(_, call) return call[1] end), moth.abs, x))
    end)

    it("may not replace a written argument", function()
      local function copy(_, call) return moth.map(call, moth.clone):forward() end
      local function swap(_, call)
        call[1] = call[1]:clone()
        return call:forward()
      end
      raises(function() with(handling("add_", copy), moth.add_, x, 1) end, "add_", "custom", "lost")
      raises(function() with(handling("add_", swap), moth.add_, x, 1) end, "add_", "custom", "lost")
    end)

    for _, case in ipairs({
      { "neg", function() end, "nil" },
      { "neg", function() return 1 end, "1" },
      { "neg", function(_, call) return { call[1] } end, "table" },
      { "item", function(_, call) return call[1] end, "tensor" },
      { "max", function(_, call) return call[1], call[1] end, "list" },
      { "max", function(_, call) return { call[1] } end, "result 2" },
      { "unbind", function(_, call) return { call[1], 2 } end, "item 2" },
    }) do
      it(("are refused a result of %s with a fault about %s"):format(case[1], case[3]), function()
        raises(function() with(handling(case[1], case[2]), moth[case[1]], x) end, case[1], "custom", case[3])
      end)
    end
  end)

  describe("get a call that", function()
    it("has the arguments in schema order, with defaults", function()
      local call = call_of(moth.sum, x, { dim = 1 })
      assert.same({ 4, { 1 }, false }, { call.n, call[2], call:arg("keepdim"), call[4] })
      assert.equal(x, call[1])
      raises(function() call:arg("keepdims") end, "sum", "keepdims")
    end)

    it("describes its op", function()
      local op = call_of(moth.add_, x, 1).op
      assert.same({ "add_", "b", 1 }, { op.name, op.args[2].name, #op.returns })
      assert.same({ pointwise = true, inplace = true, deterministic = true }, op.tags)
      assert.matches("add_(Tensor(a!) a", op.schema, 1, true)
      for name, tag in pairs({
        sum = "reduction",
        t = "view",
        ones = "factory",
        rand = "random",
        linear = "composite",
        nonzero = "data_dependent",
      }) do
        assert.is_true(moth.op(name).tags[tag], name)
      end
    end)

    it("lists its tensors, those in lists too", function()
      local i = helpers.ints({ 1 })
      local found = call_of(moth.index_put, moth.ones({ 2, 2 }), { false, i }, 5):tensors()
      assert.same({ 2, true }, { #found, found[2] == i })
    end)

    it("can be kept, changed and forwarded later", function()
      local list = { x, x }
      local call = call_of(moth.cat, list)
      list[2] = nil
      close({ 1, 2, 1, 2 }, with(spy("later"), call.forward, call))
      close({ -1, -2, -1, -2 }, moth.map(call, moth.neg):forward())
      call[1] = { x }
      close({ 1, 2 }, call:forward())
      call[2] = true
      raises(function() call:forward() end, "cat", "dim")
      assert.same({ "later:cat" }, log)
    end)

    it("is whole, and its own, when a handler that has long only forwarded first keeps one", function()
      local kept = {}
      local function keep_a_few(_, call)
        if call[2] % 200 == 0 then kept[#kept + 1] = call end
        return call:forward()
      end
      with(moth.mode({ name = "rare", fallback = keep_a_few }), function()
        for i = 1, 600 do
          local _ = x + i
        end
      end)
      assert.equal(3, #kept)
      for i, call in ipairs(kept) do
        assert.same({ "add", true, 200 * i, 1 }, { call.op.name, call[1] == x, call[2], call:arg("alpha") })
        close({ 200 * i + 1, 200 * i + 2 }, call:forward())
      end
    end)

    it("forwards to one list for several results", function()
      close({ 2, 2 }, call_of(moth.max, x, 1):forward())
      close({ 2, 2 }, { with(spy("s"), moth.max, x, 1) })
    end)

    it("blames the script's line in call:error", function()
      local script = assert(loadstring("local x = ...\nx:neg()", "@game.lua"))
      local refuser = handling("neg", function(_, call) call:error("%d%% wrong", 100) end)
      assert.equal("game.lua:2: neg: 100% wrong", raises(function() with(refuser, with, spy("s"), script, x) end))
    end)
  end)

  it("map copies nested tables, with their cycles", function()
    local value = { x, name = "n", deep = { y = x } }
    value.deep.up = value
    local copy = moth.map(value, moth.totable)
    assert.same({ { 1, 2 }, "n", { 1, 2 } }, { copy[1], copy.name, copy.deep.y })
    assert.equal(copy, copy.deep.up)
    assert.equal(x, value.deep.y)
  end)

  it("keep their state and place through update, and all of it through a bad one", function()
    local mode = moth.mode({ name = "m", gain = 2, ops = { exp = function() return T(0) end } })
    local result = with(mode, with, spy("above"), function()
      mode:update({ gain = 9, ops = { neg = function(self, call) return call[1] * self.gain end } })
      raises(function() mode:update({ fallback = error, ops = { neg = 1 } }) end, "neg", "function")
      return { -x, x:exp() }
    end)
    assert.same({ "above:neg", "above:exp" }, log)
    close({ { 2, 4 }, x:exp() }, result)
  end)

  it("refuse bad definitions and blocks", function()
    raises(function() moth.mode({}) end, "mode", "name")
    raises(function() moth.mode({ name = "m", fallback = 1 }) end, "fallback", "function")
    raises(function() handling("ad", print) end, "custom", '"ad"')
    raises(function() with(require("moth.modes.profile"), print) end, "with", "mode")
    raises(function() with(spy("s"), x) end, "with", "function")
    raises(function() without("nobody", print) end, "without", "nobody")
    raises(function() without("cpu", print) end, "without", "cpu")
    raises(function() spy("s"):include() end, "include", "true or false")
    raises(function() spy("s").include(true) end, "include", "colon")
    raises(function() call_of(moth.neg, x):decompose() end, "neg", "primitive")
  end)
end)
