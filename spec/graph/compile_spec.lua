local ffi = require("ffi")
local helpers = require("spec.support.helpers")
local moth = require("moth")

local close, raises, T = helpers.close, helpers.raises, moth.tensor

--- Compiles `fn`, and counts in `runs[1]` how often its Lua code runs.
local function counted(fn)
  local runs = { 0 }
  return moth.compile(function(...)
    runs[1] = runs[1] + 1
    return fn(...)
  end), runs
end

local function particle_step(x, v, g, dt)
  v:add_((g - 0.1 * v) * dt)
  x:add_(v * dt)
  local below = x:lt(0)
  x:copy_(moth.where(below, -x, x))
  v:copy_(moth.where(below, -0.8 * v, v))
end

describe("compile", function()
  it("takes numbers as inputs, and computes with them as Lua does", function()
    local function f(x, a, b) return x * (1 - a ^ 2 % b / 3), -a * b, x:to("float32") + a end
    local step, runs = counted(f)
    local x = T({ 1 }, { dtype = "float64" })
    for _, a in ipairs({ 0.1, 2, -7, 1e30, 1 / 3 }) do
      close({ f(x, a, 0.7) }, { step(x, a, 0.7) }, 0)
      assert.equal("float32", select(3, step(x, a, 0.7)):dtype())
    end
    assert.equal(1, runs[1])
  end)

  it("follows the dtype that a number gives an integer tensor", function()
    local function f(x, n) return moth.ones_like(x * n) / 2, x:div(n, { rounding_mode = "trunc" }) * (n / 2) end
    local direct, derived = moth.compile(function(x, n) return moth.full_like(x * n, 1) end), moth.compile(f)
    for _, n in ipairs({ 2, 0.5, 3, 1.5, 4 }) do
      local x = helpers.ints({ 7 })
      assert.equal((x * n):dtype(), direct(x, n):dtype())
      assert.equal(select(2, f(x, n)):dtype(), select(2, derived(x, n)):dtype())
      close({ f(x, n) }, { derived(x, n) })
    end
  end)

  it("assigns a number, and gives it to vmap, without rounding it", function()
    local set, x = moth.compile(function(t, n) t[1] = n end), T({ 0, 0 }, { dtype = "float64" })
    set(x, 0.3)
    set(x, 0.1)
    assert.same({ 0.1, 0 }, x:totable())
    local scale = moth.compile(moth.vmap(function(t, n) return (t + 1) * n end, { 1, false }))
    scale(x, 0.3)
    assert.equal(0.1, scale(x, 0.1):get(2))
  end)

  it("takes a number as an option, a fill and an element, also under transforms", function()
    local lib, lazy = moth.library("compiling"), require("moth.wrappers.lazy")
    finally(function() lib:close() end)
    lib:def("damp(Tensor x, float k) -> Tensor")
    lib:impl("damp", function(x, k) return x * (1 - k) end)
    local function f(x, n)
      local y = x:add(x, { alpha = n }):sub_(x, { alpha = n / 3 }):leaky_relu(n)
      return moth.ops.compiling.damp(y, n) * moth.full_like(x, n) + T({ n, -n }, { dtype = "float64" })
    end
    for _, fn in ipairs({
      f,
      moth.grad(function(x, n) return f(x, n):sum() end),
      function(x, n)
        return moth.vmap(function(row) return f(row, n) end)(moth.stack({ x, -x }))
      end,
    }) do
      local step, runs = counted(fn)
      local x = T({ -1, 2 }, { dtype = "float64" })
      for _, n in ipairs({ 1, 0.1, -2 }) do
        close(fn(x, n), step(x, n), 0)
      end
      assert.equal(1, runs[1])
    end
    local x = T({ -1, 2 })
    close(f(x, 3), moth.trace(function(t, n) return f(lazy:wrap(t), n):eval() end, x, 0.5)(x, 3))
  end)

  it("raises for a number that is used as a size or a condition", function()
    raises(function()
      moth.compile(function(n) return moth.zeros({ n }) end)(2)
    end, "compile_spec.lua", "zeros", "capture that number")
    raises(function() moth.compile(moth.norm)(T({ 1 }), 2) end, "norm: 'p' must be known")
    raises(function() moth.compile(moth.range)(1, 2) end, "cannot decide a size")
    raises(function()
      moth.compile(function(x, n) return n > 0 and x end)(T({ 1 }), 2)
    end, "compile_spec.lua")
    raises(function()
      moth.compile(function(n) return n:item() end)(2)
    end, "item")
  end)

  it("records again for other shapes, dtypes and fixed arguments, and forgets the oldest", function()
    local step, runs = counted(function(x, name) return x[name](x) end)
    for _ = 1, 2 do
      close({ { -1 }, { 1, 2 }, { 1 } }, { step(T({ 1 }), "neg"), step(T({ -1, 2 }), "abs"), step(T({ 1 }), "abs") })
      assert.equal("int64", step(helpers.ints({ 1 }), "neg"):dtype())
    end
    assert.equal(4, runs[1])
    for size = 3, 40 do
      step(moth.ones({ size }), "neg")
      step(T({ 1 }), "abs")
    end
    assert.equal(42, runs[1])
    step(T({ 1 }), "neg")
    assert.equal(43, runs[1])
  end)

  it("returns any number of results, its arguments as they are, and tensors of their own", function()
    for count = 0, 6 do
      local step = moth.compile(function(x) return unpack({ x, x + 1, x + 1, T({ 5 }), 7, { x } }, 1, count) end)
      local x, earlier = T({ 1 }), nil
      for _ = 1, 3 do
        local results = { step(x) }
        assert.equal(count, select("#", step(x)))
        close({ unpack({ { 1 }, { 2 }, { 2 }, { 5 }, 7, { { 1 } } }, 1, count) }, results)
        assert.is_true(count == 0 or results[1] == x)
        if count >= 4 then
          results[2]:zero_()
          results[4]:zero_()
          close({ 2 }, results[3])
          assert.is_true(not earlier or earlier[3]:item() == 2)
        end
        earlier = results
      end
    end
  end)

  it("writes a host's array of structs, and asks the host for no memory when warm", function()
    local count, step, g = 3000, moth.compile(particle_step), T({ 0, -9.8, 0 })
    local structs = ffi.new("float[?]", count * 8)
    local x = moth.from_pointer(structs, { count, 3 }, { byte_strides = { 32, 4 } })
    local v = moth.from_pointer(structs + 4, { count, 3 }, { byte_strides = { 32, 4 }, owner = structs })
    x:copy_(moth.rand({ count, 3 }))
    v:copy_(moth.randn({ count, 3 }))
    local plain_x, plain_v = x:clone(), v:clone()
    for _ = 1, 13 do
      particle_step(plain_x, plain_v, g, 0.1)
    end
    local before
    for frame = 1, 13 do
      step(x, v, g, 0.1)
      before = frame == 3 and moth.memory().allocations or before
    end
    assert.equal(before, moth.memory().allocations)
    assert.is_true(x:equal(plain_x) and v:equal(plain_v))
    assert.equal(0, structs[3])
    x:revoke()
    raises(function() step(x, v, g, 0.1) end, "revoked")
  end)

  it("holds captured tensors by reference", function()
    local w = T({ 1 })
    local step = moth.compile(function(x) return x * w:add_(1) end)
    close({ { 2 }, { 3 } }, { step(T({ 1 })), step(T({ 1 })) })
    w:resize_({ 2 }):fill_(9)
    close({ 10, 10 }, step(T({ 1 })))
    w:requires_grad_()
    raises(function() step(T({ 1 })) end, "leaf")
  end)

  it("records again once a captured tensor is freed, or its memory has moved", function()
    local w, host = T({ 1 }), moth.from_pointer(ffi.new("float[1]", 2), { 1 })
    local step, runs = counted(function() return w + host end)
    close({ { 3 }, { 3 } }, { step(), step() })
    w:free()
    raises(step, "freed")
    w = T({ 10 })
    close({ 12 }, step())
    host:revoke()
    host = moth.from_pointer(ffi.new("float[1]", 5), { 1 })
    close({ { 15 }, { 15 } }, { step(), step() })
    assert.equal(4, runs[1])
    local floats = ffi.new("float[1]")
    local borrowing = moth.compile(function() moth.from_pointer(floats, { 1 }):add_(1) end)
    for _ = 1, 3 do
      floats = ffi.new("float[1]")
      borrowing()
      assert.equal(1, floats[0])
    end
  end)

  it("follows a function that stores what it makes", function()
    local total, object = nil, setmetatable({ last = T({ 1 }) }, {})
    local starting, runs = counted(function(x)
      total = total or moth.zeros({ 1 })
      return total:add_(x) * 1
    end)
    local replacing = moth.compile(function(self) self.last = self.last * 2 end)
    for i = 1, 4 do
      replacing(object)
      close({ { i }, { 2 ^ i } }, { starting(T({ 1 })), object.last })
    end
    assert.equal(2, runs[1])
  end)

  it("finds what is stored however far off it is, and an argument too", function()
    local lib, world, hidden, holder = moth.library("compiling"), {}, {}, T({ 0 })
    finally(function() lib:close() end)
    for i = 1, 5000 do
      world[i] = {}
    end
    local function keeping(place)
      return function(x)
        place().total = (place().total or 0) + x
        return place().total
      end
    end
    local function fresh()
      local place = {}
      return keeping(function() return place end)
    end
    lib:def("tally(Tensor x) -> Tensor")
    lib:impl("tally", fresh())
    local global = "return function(x) return (function() total = (total or 0) + x return total end)() end"
    local function as_method(fn)
      return function(_, x) return fn(x) end
    end
    local object, struct_globals = newproxy(true), {}
    getmetatable(object).__index = { tally = as_method(fresh()) }
    local methods = { tally = as_method(setfenv(loadstring(global), struct_globals)()) }
    local struct = require("ffi").metatype("struct { int unused; }", { __index = methods })()
    for name, fn in pairs({
      far = keeping(function() return world[5000] end),
      field = keeping(function() return holder end),
      metatable = setmetatable({}, {
        __call = function(_, x)
          return keeping(function() return hidden end)(x)
        end,
      }),
      global = setfenv(loadstring(global), {})(),
      unnamed = setfenv(keeping(setfenv(function() return getfenv(1) end, { getfenv = getfenv })), {}),
      compiled = moth.compile(fresh()),
      module = moth.compile(setmetatable({}, { __call = as_method(fresh()) })),
      coroutine = coroutine.wrap(function(x)
        local total = x * 1
        while true do
          total = total + coroutine.yield(total)
        end
      end),
      userdata = function(x) return object:tally(x) end,
      struct = setfenv(function(x) return struct:tally(x) end, struct_globals),
      mod = moth.sandbox():take(fresh()),
      composite = moth.ops.compiling.tally,
    }) do
      local step = moth.compile(fn)
      for i = 1, 4 do
        assert.equal(i, step(T({ 1 })):item(), name)
      end
    end
    local previous = T({ 0 })
    local change = moth.compile(function(x)
      local difference = x - previous
      previous = x
      return difference
    end)
    close({ { 1 }, { 3 }, { 5 }, { 7 } }, { change(T({ 1 })), change(T({ 4 })), change(T({ 9 })), change(T({ 16 })) })
  end)

  it("stops recording what it can never replay", function()
    local lib, w, recordings = moth.library("compiling"), T({ 2 }):requires_grad_(), 0
    finally(function() lib:close() end)
    lib:def("same(Tensor x) -> Tensor")
    lib:impl("same", "cpu", function(x) return x end)
    local step = moth.compile(function(n)
      recordings = recordings + (moth.is_tensor(n) and 1 or 0)
      return moth.ops.compiling.same(w) * n
    end)
    for n = 1, 6 do
      close({ 2 * n }, moth.no_grad(step, n))
    end
    assert.equal(3, recordings)
  end)

  it("follows a function that catches an op's error, or returns a leaf", function()
    local x = T({ 1, 2 })
    local step = moth.compile(function(i) return pcall(moth.index_select, x, 1, i) and x or -x end)
    close({ { -1, -2 }, { 1, 2 } }, { step(helpers.ints({ 9 })), step(helpers.ints({ 1 })) })
    local leaf = moth.compile(function() return (x * 2):requires_grad_() end)
    assert.is_true(leaf():requires_grad() and leaf():requires_grad())
  end)

  it("follows the changes of a module", function()
    local model = moth.nn.Sequential(moth.nn.Embedding(1, 8), moth.nn.Dropout(0.9))
    local step, runs = counted(function(i) return moth.no_grad(model, i) end)
    local first = helpers.ints({ 1 })
    step(first)
    for _ = 1, 2 do
      model:eval()
      close(model[1].weight, step(first))
    end
    assert.equal(2, runs[1])
    model:to("float64")
    assert.equal("float64", step(first):dtype())
    model[1].weight = moth.ones({ 1, 2 })
    close({ { 1, 1 } }, step(first))
  end)

  it("draws what the plain function draws, and keeps its checks", function()
    local function f(p) return moth.randn({ 2 }) and moth.bernoulli(p) + moth.rand({ 2 }) - moth.rand({ 2 }) end
    local step, p = moth.compile(f), T({ 0.5, 0.5 })
    moth.seed(3)
    local expected = { f(p), f(p), f(p) }
    moth.seed(3)
    close(expected, { step(p), step(p), step(p) }, 0)
    raises(function() step(T({ 2, 0 })) end, "from 0 to 1")
    local seeded = moth.compile(function() return moth.rand({ 2 }, { generator = moth.generator(1) }) end)
    close({ seeded(), seeded() }, { seeded(), seeded() }, 0)
    local draw, generator =
      moth.compile(function(own) return moth.rand({ 2 }, { generator = own }) end), moth.generator(1)
    local drawn = { draw(generator), draw(generator) }
    generator:manual_seed(1)
    close({ moth.rand({ 2 }, { generator = generator }), moth.rand({ 2 }, { generator = generator }) }, drawn, 0)
  end)

  it("runs neither dead nor repeated work", function()
    local lib, calls = moth.library("compiling"), 0
    finally(function() lib:close() end)
    lib:def("dear(Tensor x) -> Tensor")
    lib:impl("dear", "cpu", function(x)
      calls = calls + 1
      return x * 2
    end)
    local dear = moth.ops.compiling.dear
    local step = moth.compile(function(x) return dear(x + 1) and dear(x) + dear(x) end)
    step(T({ 1 }))
    calls = 0
    close({ 8 }, step(T({ 2 })))
    assert.equal(1, calls)
  end)

  it("is the plain function under modes and wrappers, and inside another", function()
    local step, log = moth.compile(function(x, n) return x * n end), {}
    step(T({ 1 }), 2)
    close({ 3 }, moth.with(helpers.spy("spy", log), step, T({ 1 }), 3))
    assert.same({ "spy:mul" }, log)
    local Wrapper = helpers.forwarding_wrapper("forwarding")
    assert.is_true(Wrapper:is(step(Wrapper:wrap(T({ 1 })), 2)) and Wrapper:is(moth.with(Wrapper, step, T({ 1 }), 2)))
    close({ { 2 }, { 4 } }, moth.vmap(step, { 1, false })(T({ { 1 }, { 2 } }), 2))
    local outer = moth.compile(function(x, n) return step(x, n + 1) end)
    close({ { 2 }, { 6 } }, { outer(T({ 1 }), 1), outer(T({ 2 }), 2) })
    local wrapped = Wrapper:wrap(T({ 2 }))
    local capturing = moth.compile(function(x) return x * wrapped end)
    assert.is_true(Wrapper:is(capturing(T({ 1 }))) and Wrapper:is(capturing(T({ 1 }))))
  end)

  it("gives the plain function's gradients", function()
    local w = T({ 2 })
    local step = moth.compile(function(x, k) return (x * w * k):sum() end)
    step(T({ 1 }), 1)
    local x = T({ 3 }):requires_grad_()
    step(x, 2):backward()
    w:requires_grad_()
    step(T({ 5 }), 1):backward()
    step(T({ 5 }), 3):backward()
    close({ { 4 }, { 20 } }, { x.grad, w.grad })
    local norm = moth.compile(function() return w.grad:abs() end)
    norm()
    w.grad = T({ -7 })
    close({ 7 }, norm())
    local written = T({ 2 })
    moth.compile(function(t) t:mul_(w) end)(written)
    written:square():backward()
    close({ -7 + 16 }, w.grad)
  end)

  it("trains as the plain function does", function()
    local function train(wrap)
      moth.seed(1)
      local model, loss = moth.nn.Linear(2, 1), nil
      local optimizer = moth.optim.Adam(model:parameters(), { lr = 0.1 })
      local update = wrap(function() optimizer:step() end)
      local step = wrap(function(x)
        optimizer:zero_grad()
        local each = model(x):square():sum()
        each:backward()
        return each:item()
      end)
      for _ = 1, 4 do
        loss = step(T({ 1, 2 }))
        update()
      end
      return loss
    end
    assert.equal(train(function(fn) return fn end), train(moth.compile))
  end)

  it("replays a model under no_grad, outside or inside, and grad and vmap inside", function()
    local model, x = moth.nn.Linear(2, 2), T({ 1, 2 })
    local outside, outside_runs = counted(model)
    local inside, inside_runs = counted(function(input) return moth.no_grad(model, input) end)
    local slopes, slopes_runs = counted(moth.vmap(moth.grad(function(each) return each:square() end)))
    for i = 1, 3 do
      moth.no_grad(moth.add_, model.bias, 1)
      close({ model(x), model(x), x * 2 * i }, { moth.no_grad(outside, x), inside(x), slopes(x * i) })
    end
    assert.same({ 1, 1, 1 }, { outside_runs[1], inside_runs[1], slopes_runs[1] })
    assert.is_true(outside(x):requires_grad() and not inside(x):requires_grad())
  end)

  it("makes the assignments to a table that it is given", function()
    local step, state = moth.compile(function(s)
      s.x, s.n = s.x * 2, s.n + 1
    end), { x = T({ 1 }), n = 0 }
    step(state)
    step(state)
    assert.same({ { 4 }, 2 }, { state.x:totable(), state.n })
  end)

  it("works in scopes, and after an error", function()
    local fails = true
    local step = moth.compile(function(x) return assert(not fails, "not yet") and x * T({ 2 }) end)
    raises(function() step(T({ 1 })) end, "not yet")
    fails = false
    local x = T({ 4 })
    local function frame() return step(x):item() end
    moth.scope(frame)
    collectgarbage()
    collectgarbage()
    local before = moth.memory().tensors
    assert.same({ 8, 8 }, { moth.scope(frame), moth.scope(frame) })
    assert.is_true(moth.memory().tensors <= before)
  end)
end)
