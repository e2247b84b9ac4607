local helpers = require("spec.support.helpers")
local moth = require("moth")

local close, raises, T, with, without = helpers.close, helpers.raises, moth.tensor, moth.with, moth.without

local x, log

local function spy(name) return helpers.spy(name, log) end

--- A forwarding wrapper that appends "name:op" to the log. `definition` adds fields.
local function logged(name, definition)
  definition = definition or {}
  definition.name = name
  function definition.fallback(self, call)
    log[#log + 1] = name .. ":" .. call.op.name
    return self:wrap(self:unwrap(call):forward())
  end
  return moth.wrapper(definition)
end

--- What `moth.explain` says, as "key how, key how".
local function explained(...)
  local parts = {}
  for i, layer in ipairs(moth.explain(...)) do
    parts[i] = layer.key .. " " .. layer.how
  end
  return table.concat(parts, ", ")
end

describe("wrappers", function()
  before_each(function()
    x, log = T({ 1, 2 }), {}
  end)

  it("describe the inner tensor without a call", function()
    local W, inner = logged("w"), moth.zeros({ 2, 3 }, { dtype = "int32", device = "meta" })
    local t = W:wrap(inner)
    assert.same({ { 2, 3 }, "int32", "meta", 6, {} }, { t:shape(), t:dtype(), t:device(), t:numel(), log })
    assert.same({ true, false, false, false }, { W:is(t), W:is(inner), W:is(logged("w"):wrap(t)), W:is(1) })
    assert.equal(inner, t.inner)
    assert.equal(inner, W:unwrap(t))
  end)

  it("wrap and unwrap lists, and leave other values alone", function()
    local W = logged("w")
    local list = W:wrap({ x, false, 3 }, { tag = "me" })
    assert.same({ "me", false, 3 }, { list[1].tag, list[2], list[3] })
    assert.equal(x, W:unwrap(list)[1])
    assert.equal(x, W:unwrap(x))
  end)

  it("look up fields, then methods, then ops", function()
    local W = logged("w", { methods = { sum = function(t) return t.tag end, neg = error } })
    local t = W:wrap(x, { tag = "me", neg = "field" })
    assert.same({ "field", "me", {} }, { t.neg, t:sum(), log })
    close({ 1, 4 }, t:square())
    close(3, x:sum())
  end)

  it("keep the lists that their methods return, whatever is done to those", function()
    local methods = {}
    function methods.shape(t) return t.sizes or t.inner:shape() end
    function methods.strides(t) return t.steps or t.inner:strides() end
    local t = logged("w", { methods = methods }):wrap(moth.ones({ 3, 2 }), { sizes = { 3, 2 }, steps = { 2, 1 } })
    close({ 3, 3 }, (moth.scan(function(carry, row) return carry + row end, moth.zeros({ 2 }), t)))
    t:strides()[1] = 0
    assert.same({ { 3, 2 }, { 2, 1 } }, { t:shape(), t:strides() })
    t.sizes = x
    raises(function() t:shape() end, "shape", "a list", "tensor")
  end)

  it("get the call from any slot", function()
    local W, m = logged("w"), T({ { 1, 2 }, { 3, 4 } })
    for _, result in ipairs({
      2 - W:wrap(x),
      x:clamp(nil, W:wrap(x)),
      moth.cat({ x, W:wrap(x) }),
      m:index({ false, W:wrap(helpers.ints({ 2 })) }),
      moth.linear(m, m, { bias = W:wrap(x) }),
      moth.zeros_like(W:wrap(x)),
    }) do
      assert.is_true(W:is(result))
    end
    assert.same({ "w:sub", "w:clamp", "w:cat", "w:index", "w:linear", "w:zeros_like" }, log)
  end)

  it("can be read, written and split", function()
    local W = logged("w")
    local t, start = W:wrap(x, { tag = "me" }), x:version()
    assert.equal(t, t:add_(1))
    t[1] = 7
    assert.same({ "me", { 7, 3 }, 3, { 7, 3 } }, { t.tag, t:totable(), t:get(2), x:totable() })
    assert.is_true(t:version() > start)
    assert.is_true(W:is(t:unbind()[2]) and W:is(select(2, t:max(1))))
    local plain = moth.zeros({ 2 })
    assert.equal(plain, plain:add_(t))
    close({ 7, 3 }, plain)
  end)

  it("need handlers for primitives only", function()
    local function forward(self, call) return self:wrap(self:unwrap(call):forward()) end
    local W = moth.wrapper({ name = "picky", ops = { view = forward, mul = forward } })
    close({ { 1, 2 }, { 2, 4 } }, moth.outer(W:wrap(x), x).inner)
    raises(function() W:wrap(x):exp() end, "exp", "picky", "cpu")
  end)

  it("may have no storage", function()
    local Constant = moth.wrapper({
      name = "constant",
      ops = { sum = function(_, call) return T(call[1].value * call[1]:numel()) end },
    })
    local c = Constant:new({ shape = { 1e6, 1e6 }, dtype = "float32", device = "cpu" }, { value = 3 })
    close(3e12, c:sum())
    assert.equal("constant(shape={1000000, 1000000}, value=3)", tostring(c))
    raises(function() Constant:unwrap(c) end, "constant", "no inner")
    raises(function() c:data() end, "data", "constant")
  end)

  it("take new handlers and methods from update", function()
    local W = logged("w")
    local t = W:wrap(x)
    W:update({ ops = { neg = function() return T(0) end }, methods = { hello = function() return "hi" end } })
    close({ 0, "hi", { 1, 2 } }, { -t, t:hello(), t:abs() })
  end)

  it("may not forward their own tensors, or loop", function()
    local Careless = moth.wrapper({ name = "careless", fallback = function(_, call) return call:forward() end })
    local Looping = moth.wrapper({ name = "looping", fallback = function(_, call) return call[1] + 1 end })
    raises(function() Careless:wrap(x):neg() end, "neg", "careless", "unwrap")
    raises(function() Looping:wrap(x):neg() end, "looping")
    close({ -1, -2 }, -logged("w"):wrap(x))
  end)

  -- LuaJIT of early 2022 may end a compiled `pairs` early: by chance, and once in a process.
  -- The test has processes of its own, so the run without the JIT would only repeat it.
  if jit.status() then
    it("lose no item of a list while the compiler warms up", function()
      local code = [[
        local moth, helpers = require("moth"), require("spec.support.helpers")
        local x, W = moth.ones({ 1 }), helpers.forwarding_wrapper("w")
        local values = { { x, x, x }, { x, { x, x }, x }, { { 1, 2 }, x, 3, a = x }, { x, false, 3 } }
        local function same(t) return t end
        math.randomseed(%d)
        jit.flush()
        for _ = 1, 400 do
          local value = values[math.random(#values)]
          local _, count = pcall(function()
            return #moth.map(value, same) + moth.cat({ x, W:wrap(x), W:wrap(x) }):numel()
          end)
          if count ~= 6 then print(count) end
        end]]
      for seed = 1, 24 do
        assert.same({ "", 0 }, { helpers.launch({ "-e", code:format(seed) }) })
      end
    end)
  end

  it("refuse bad definitions and values", function()
    local W = logged("w")
    raises(function() moth.wrapper({ name = "w", fallback = moth.fallthrough }) end, "only a mode")
    raises(function() logged("w", { below = "nobody" }) end, "below", "nobody")
    raises(function() logged("w", { below = "cpu" }) end, "below", "cpu")
    raises(function() logged("w", { below = W, level = true }) end, "level", "below")
    raises(function() W.wrap(x) end, "wrap", "colon")
    raises(function() W:wrap(x, { grad = 1 }) end, "grad")
    raises(function() W:new({ shape = { -1 } }) end, "new", "-1")
    raises(function() W:new({}) end, "new", "shape")
  end)

  describe("rank", function()
    it("under modes, the last defined first", function()
      local A, B = logged("a"), logged("b")
      local sum = with(spy("mode"), moth.add, A:wrap(x), B:wrap(x))
      assert.same({ "mode:add", "b:add", "a:add" }, log)
      assert.is_true(B:is(sum) and A:is(sum.inner))
    end)

    it("lower by below", function()
      local A, B = logged("a"), logged("b")
      local C = logged("c", { below = B })
      local D = logged("d", { below = A })
      moth.cat({ A:wrap(x), B:wrap(x), C:wrap(x), D:wrap(x) })
      assert.same({ "b:cat", "c:cat", "a:cat", "d:cat" }, log)
    end)

    it("above what they hold, in any order of nesting", function()
      local A, B = logged("a"), logged("b")
      assert.is_true(A:is(A:wrap(B:wrap(x)) * B:wrap(x)))
      assert.same({ "a:mul", "b:mul" }, log)
      close({ 2, 4 }, A:wrap(B:wrap(x)) + B:wrap(A:wrap(x)))
      close({ 2, 4 }, A:wrap(A:wrap(x)) + A:wrap(x))
    end)

    it("above what their fields hold", function()
      local function multiply(_, call) return call[1].parts.scale * call[2] end
      local Holder, B = moth.wrapper({ name = "holder", ops = { mul = multiply } }), logged("b")
      close({ 1, 4 }, (Holder:new({ shape = { 2 } }, { parts = { scale = B:wrap(x) } }) * B:wrap(x)).inner)
      assert.same({ "b:mul" }, log)
    end)

    it("the same among a thousand keys", function()
      local first, last = logged("first"), nil
      for i = 1, 1000 do
        last = logged("w" .. i)
      end
      collectgarbage()
      moth.add(first:wrap(x), last:wrap(x))
      assert.same({ "w1000:add", "first:add" }, log)
    end)

    it("as before when the wrapper that they are below is collected", function()
      local A = logged("a")
      local C = logged("c", { below = logged("b") })
      collectgarbage()
      collectgarbage()
      moth.add(A:wrap(x), C:wrap(x))
      assert.same({ "c:add", "a:add" }, log)
    end)
  end)

  describe("that are included", function()
    it("get calls without their tensors, once", function()
      local W = logged("w")
      assert.is_true(W:is(with(W, function() return moth.ones({ 2 }) + x end)))
      assert.same({ "w:ones", "w:add" }, log)
    end)

    it("keep their rank under modes and later wrappers", function()
      local A, B = logged("a"), logged("b")
      with(spy("mode"), with, A, moth.neg, B:wrap(x))
      assert.same({ "mode:neg", "b:neg", "a:neg" }, log)
    end)

    it("still get their own tensors in without", function()
      local W = logged("w")
      with(W, without, W, function() return x:exp(), W:wrap(x):neg() end)
      assert.same({ "w:neg" }, log)
    end)

    it("get their tensors from a handler below", function()
      local A, B = logged("a"), logged("b")
      A:update({ ops = { neg = function(_, call) return B:wrap(call[1].inner) * -1 end } })
      close({ -1, -2 }, (-A:wrap(x)).inner)
      assert.same({ "b:mul" }, log)
    end)
  end)

  describe("that are levels", function()
    it("rank as modes, by their blocks", function()
      local Inner, Outer = logged("inner", { level = true }), logged("outer", { level = true })
      local W = logged("w")
      with(
        spy("low"),
        with,
        Outer,
        with,
        spy("mid"),
        with,
        Inner,
        function() moth.cat({ W:wrap(x), Outer:wrap(x), Inner:wrap(x) }) end
      )
      assert.same({ "inner:cat", "mid:cat", "outer:cat", "low:cat", "w:cat" }, log)
    end)

    it("have tensors that raise afterwards, also inside another wrapper", function()
      local Level = logged("level", { level = true })
      local escaped = with(Level, moth.neg, x)
      local held = with(Level, function() return logged("w"):wrap(escaped) end)
      raises(function() escaped:exp() end, "exp", "level", "ended")
      raises(function() held:exp() end, "exp", "level", "ended")
      close({ -1, -2 }, escaped.inner)
    end)

    it("still get their own tensors in without", function()
      local Level = logged("level", { level = true })
      with(Level, without, Level, function() return x:exp(), Level:wrap(x):neg() end)
      assert.same({ "level:neg" }, log)
    end)

    it("are collected", function()
      local weak = setmetatable({}, { __mode = "k" })
      for _ = 1, 20 do
        local Level = logged("level", { level = true })
        weak[Level] = with(Level, function() return (Level:wrap(x) * 2):numel() end)
      end
      collectgarbage()
      collectgarbage()
      assert.is_nil(next(weak))
    end)
  end)

  describe("in explain", function()
    it("are listed among the other layers, and do not run", function()
      local t = logged("w"):wrap(x:requires_grad_())
      assert.equal("s fallback, w fallback, autograd fallback, cpu kernel", with(spy("s"), explained, "mul", t, 2))
      assert.equal("w fallback, cpu kernel", moth.no_grad(explained, "mul", t, 2))
      assert.same({}, log)
    end)

    it("may be below autograd", function()
      local t = logged("low", { below = "autograd" }):wrap(x):requires_grad_()
      assert.equal("autograd fallback, low fallback, cpu kernel", explained("neg", t))
    end)

    it("have the source of each answer", function()
      local handler = assert(loadstring("\n\nreturn function() end", "@game.lua"))()
      local layers = moth.explain("neg", logged("w", { ops = { neg = handler } }):wrap(x))
      assert.same({ key = "w", how = "handler", source = "game.lua:3" }, layers[1])
      assert.matches("%.c:%d+$", layers[2].source)
    end)

    it("leave out modes that let the call through", function()
      assert.equal("cpu kernel", with(moth.mode({ name = "idle" }), explained, "neg", x))
      assert.equal("cpu composite", explained("outer", x, x))
      assert.equal("meta kernel", explained("empty", { 2 }, { device = "meta" }))
      raises(function() moth.explain("ad", x) end, "explain", '"ad"')
      raises(function() moth.explain("add", x) end, "add", "missing")
    end)
  end)
end)

describe("the author of a wrapper", function()
  it("can raise at the line that called a method", function()
    local refuse = assert(loadstring([[return function(moth) moth.raise("no %s", "way") end]], "@library.lua"))()
    local script = assert(loadstring("return function(f, moth)\nf(moth) end", "@game.lua"))()
    assert.same({ false, "game.lua:2: no way" }, { pcall(script, refuse, moth) })
    raises(function() moth.raise({}) end, "raise", "must be a string")
  end)

  it("can tell whether two tensors lie in one storage", function()
    local t = T({ 1, 2 })
    assert.same({ true, false }, { t[1]:shares_storage(t[2]), t:shares_storage(t:clone()) })
    raises(function() t:shares_storage(1) end, "shares_storage", "expected a tensor")
  end)

  it("cannot hide more dimensions than there are", function()
    local lying = moth.wrapper({ name = "lying", methods = { ndim = function() return 8 end } }):wrap(T(1))
    raises(function() moth.wrapper({ name = "hiding", batch_dims = 2 }):wrap(lying) end, "hides 2 dimensions")
  end)

  it("finds no .grad on a tensor that holds none", function()
    local hollow = moth.wrapper({ name = "hollow" }):new({ shape = { 2 } })
    hollow.grad = nil
    assert.is_nil(hollow.grad)
  end)
end)
