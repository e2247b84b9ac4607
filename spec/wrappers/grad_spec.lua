local autograd = require("moth.wrappers.autograd")
local cases = require("spec.matrix.cases")
local helpers = require("spec.support.helpers")
local moth = require("moth")
local named = require("moth.wrappers.named")
local nested = require("moth.wrappers.nested")

local close, raises, T, nn = helpers.close, helpers.raises, moth.tensor, moth.nn
local grad, value_and_grad, jvp, no_grad = moth.grad, moth.value_and_grad, moth.jvp, moth.no_grad

local function cube(x) return (x * x * x):sum() end

--- The sum of what `code` returns, as a function of `x`. It also has `y`, which is `x * 1`, and `z`, which is {3, 4}.
local function program(code)
  local chunk = assert(loadstring("local moth, x, y, z = select(1, ...)\n" .. code, "@game.lua"))
  return function(x) return chunk(moth, x, x * 1, T({ 3, 4 })):sum() end
end

--- The gradient of such a function at {1, 2}, by each mode of differentiation.
local WAYS = {
  grad = function(f) return grad(f)(T({ 1, 2 })) end,
  jvp = function(f)
    local function along(direction) return (select(2, jvp(f, T({ 1, 2 }), T(direction)))) end
    return { along({ 1, 0 }), along({ 0, 1 }) }
  end,
}

describe("grad", function()
  it("gives the gradient, then the further results, and leaves no trace", function()
    local x = T({ 1, 2 })
    local gradient, extra, nothing, word = grad(function(v, k) return cube(v) * k, { v * 2 }, nil, "w" end)(x, 2)
    close({ { 6, 24 }, { { 3, 5 } }, "w" }, { gradient, { extra[1] + 1 }, word })
    assert.same({ false, false }, { x:requires_grad(), gradient:requires_grad(), x.grad, nothing })
    close({ 9, { 3, 12 } }, { value_and_grad(cube)(x) })
  end)

  it("takes tables, and gives zeros for what is not used", function()
    local x = T(3)
    local function f(p)
      local a, b = p.a, table.remove(p.list)
      return a * a * b
    end
    close({ a = 18, list = { { 0 }, 9 } }, grad(f)({ a = x, list = { T({ 1 }), x } }))
    close({ 0, 0 }, grad(function() return T(1) end)(T({ 1, 2 })))
    close(1, grad(function(v) return v end)(x))
  end)

  it("keeps each dtype, on any strides and on meta", function()
    for _, dtype in ipairs({ "float16", "bfloat16", "float64" }) do
      moth.testing.assert_close(grad(cube)(T({ { 1, 2 } }):to(dtype):t()), T({ { 3 }, { 12 } }):to(dtype))
    end
    assert.equal("meta", grad(cube)(moth.empty({ 2 }, { device = "meta" })):device())
    assert.same({ 0, 2 }, grad(function(v) return v:clone():mul_(2):sum() end)(moth.zeros({ 0, 2 })):shape())
  end)

  it("gives gradients that can be written", function()
    local gradients = grad(function(p) return ((p[1] + p[2]) * T({ 3, 4 })):sum() + p[3]:sum() end)(
      T(0):expand({ 3, 2 }):unbind()
    )
    gradients[1]:mul_(2)
    gradients[3]:set(1, 7)
    close({ { 6, 8 }, { 3, 4 }, { 7, 1 } }, gradients)
  end)

  it("nests to any derivative, with jvp and with backward", function()
    local f, x = moth.sin, T(0.5)
    for order = 1, 5 do
      local before = f
      f = order % 2 == 0 and grad(f) or function(v) return (select(2, jvp(before, v, T(1)))) end
      close(math.sin(0.5 + order * math.pi / 2), f(x))
    end
    grad(cube)(x:requires_grad_()):backward()
    close(3, x.grad)
  end)

  it("does not confuse the variables of its levels", function()
    close(
      1,
      grad(function(x)
        return x * grad(function(y) return x + y end)(T(1))
      end)(T(1))
    )
    close(
      2,
      grad(function(x)
        return x * grad(function(y) return x * y end)(x)
      end)(T(1))
    )
    close({ 3, 1 }, {
      jvp(function(x)
        return x * select(2, jvp(function(y) return x + y end, x, T(1)))
      end, T(3), T(1)),
    })
  end)

  it("has higher derivatives that are right at a zero", function()
    local function hessian(f, x)
      return moth.vmap(function(v) return (select(2, jvp(grad(f), x, v))) end)(moth.eye(#x:totable()))
    end
    close({ { 0, 3, 2 }, { 3, 0, 0 }, { 2, 0, 0 } }, hessian(moth.prod, T({ 0, 2, 3 })))
    close({ { 0, 3, 0 }, { 3, 0, 0 }, { 0, 0, 0 } }, hessian(moth.prod, T({ 0, 0, 3 })))
    close({ { 0, 0.5 }, { 0.5, math.log(2) ^ 2 } }, hessian(function(v) return v[1] ^ v[2] end, T({ 2, 0 })))
    close(0, grad(grad(moth.elu))(T(1000)))
  end)

  it("is stopped by a no_grad inside it, and by no other", function()
    close(27, no_grad(grad(cube), T(3)))
    close(27, grad(function(x) return x * no_grad(grad(cube), x) end)(T(3)))
    local waiting = coroutine.wrap(function() no_grad(coroutine.yield) end)
    close(
      27,
      grad(function(x)
        waiting()
        return cube(x)
      end)(T(3))
    )
    close(
      { 1, 2 },
      grad(function(x)
        return moth.vmap(function(v) return v * no_grad(moth.clone, v) end)(x):sum()
      end)(T({ 1, 2 }))
    )
  end)

  it("may yield, and frees in scopes all but its graph", function()
    local function f(x)
      local total = moth.zeros_like(x)
      moth.scope(function() total:add_(x * T({ 3, 4 }) * x) end)
      coroutine.yield()
      return moth.scope(function() return (total * T(2)):sum() end)
    end
    for _, way in ipairs({ grad(f), function(x) return (select(2, jvp(f, x, T({ 1, 1 })))) end }) do
      local job = coroutine.wrap(function() return moth.scope(way, T({ 1, 2 })) end)
      moth.scope(job)
      close(44, job():sum())
    end
  end)

  it("refuses what makes no sense", function()
    local x, cyclic, escaped = T({ 1, 2 }), {}, nil
    cyclic[1] = cyclic
    raises(function() grad(3) end, "grad_spec.lua", "grad: the argument must be a function")
    raises(function() value_and_grad(cube, x) end, "value_and_grad(f)(x, ...)")
    raises(function() grad(cube)(2) end, "grad: the first argument must be a tensor", "got 2")
    raises(function() grad(cube)({ w = { helpers.ints({ 1 }) } }) end, '["w"][1] needs a float dtype, got int64')
    raises(function() grad(cube)(nn.ReLU()) end, "nn.functional_call")
    raises(function() grad(cube)(cyclic) end, "contain themselves")
    raises(function() grad(moth.neg)(x) end, "one float, got float32 {2}", "sum it")
    raises(function() grad(moth.item)(T(1)) end, "first result must be a tensor, got 1")
    raises(function()
      grad(function(v) cube(v):backward() end)(x)
    end, "backward", "use moth.grad")
    grad(function(v)
      escaped = v
      return cube(v)
    end)(x)
    raises(function() return escaped + 1 end, "escaped")
  end)
end)

describe("jvp", function()
  it("takes a list of arguments or one table, and gives a tangent for each tensor", function()
    local function f(a, b) return { product = a * b, best = a:argmax() }, b end
    close(
      { { product = { 3, 6 }, best = 2 }, { product = { 13, 20 }, best = 0 }, 3 },
      { jvp(f, { T({ 1, 2 }), T(3) }, { T({ 1, 0 }), T(10) }) }
    )
    close({ 8, 12 }, { jvp(function(p) return cube(p.w) end, { w = T(2) }, { w = T(1) }) })
  end)

  it("keeps no graph", function()
    local function f(x)
      local before = moth.memory().tensors
      for _ = 1, 100 do
        x = moth.scope(function() return x:flip(1):sin() end)
      end
      collectgarbage()
      collectgarbage()
      assert.is_true(moth.memory().tensors < before + 20)
      return x
    end
    jvp(f, T({ 1, 2 }), T({ 1, 1 }))
  end)

  it("refuses tangents that do not fit", function()
    raises(function() jvp(cube, T({ 1, 2 })) end, "jvp: the tangent of primals must be a tensor, got nil")
    raises(function() jvp(cube, { T({ 1, 2 }) }, { T(1) }) end, "primals[1] must be float32 {2} on cpu, got float32 {}")
    raises(function() jvp(cube, { T(1) }, { T(1), T(1) }) end, "a tangent for primals[2]")
    raises(function() jvp(moth.item, T(1), T(1)) end, "first result must be a tensor or a table")
  end)
end)

for name, way in pairs(WAYS) do
  describe(name, function()
    for _, case in ipairs({
      { "return x * x:detach() + moth.no_grad(moth.exp, x)", { 1, 2 } },
      { "return moth.cat({ x, z, x * 2 })", { 3, 3 } },
      { "return x:to('float64') * z", { 3, 4 } },
      { "return y:mul_(y):add_(x)", { 3, 5 } },
      { "return y:fill_(7) + x", { 1, 1 } },
      { "return y:copy_(x[2])", { 0, 2 } },
      { "moth.no_grad(function() y[1] = 0 end); return y * y", { 0, 4 } },
      { "y:detach():clamp_(0, 1); return y * y", { 2, 2 } },
      { "return (require('moth.wrappers.lazy'):wrap(z) + x) * x", { 5, 8 } },
      { "local before = y + y; y:mul_(5); return before + y", { 7, 7 } },
      { "return x:zeros_like():add_(x * x)", { 2, 4 } },
      { "local w = x:zeros_like(); w[1] = 5; return w * x", { 5, 0 } },
      { "moth.no_grad(y.clamp_, y, 0, 1); return y * y", { 2, 2 } },
      { "return x:to('float64'):mul_(3)", { 3, 3 } },
      { "return x:index({ x:argmax() }) * x:gt(1)", { 0, 1 } },
      {
        "return moth.batch_norm(x:view({ 2, 1 }), moth.zeros({ 1 }), moth.ones({ 1 }), nil, x[1]:view({ 1 }), true)",
        { 2, 0 },
      },
      { "local square = y * y; y:mul_(5); return square", { 2, 4 } },
      { "return z:mul_(x)", { 3, 4 } },
      { "z[1] = x[2]; return z", { 0, 1 } },
      { "y[1] = 0; return y", { 0, 1 } },
      { "local first = y[1]; y:mul_(3); return first", { 3, 0 } },
      { "local w = x:zeros_like(); w[1] = x[2]; return w", { 0, 1 } },
      { "local w = x:zeros_like(); w[1] = x[2]; moth.no_grad(w.add_, w, 0); return w", { 0, 1 } },
      { "local w = x:zeros_like(); w[1] = x[2]; return w:add_(1)", { 0, 1 } },
    }) do
      it("is right for " .. case[1], function() close(case[2], way(program(case[1]))) end)
    end

    for _, case in ipairs({
      { "moth.no_grad(y.view, y, { 2 }):mul_(3); return y", "made under no_grad" },
      { "local w = require('moth.wrappers.lazy'):wrap(z) + 1; w[1] = x[2]; return w", "into one of 'lazy'" },
    }) do
      it("raises for " .. case[1], function()
        raises(function() way(program(case[1])) end, case[2])
      end)
    end

    it("uses a library's rules, and raises without one", function()
      local lib = moth.library("odd")
      finally(function() lib:close() end)
      lib:def("turn(Tensor x) -> Tensor")
      lib:impl("turn", "cpu", function(x) return x:flip(1) * T({ 2, 5 }) end)
      local function f(x) return moth.ops.odd.turn(x):sum() end
      raises(function() way(f) end, name .. ": odd::turn has no derivative for 'x'")
      lib:derivative("turn", { x = function(g) return (g * T({ 2, 5 })):flip(1) end })
      close({ 5, 2 }, way(f))
      lib:derivative("turn", { x = function(g) return T({ 5 * g:get(2), 2 * g:get(1) }) end })
      if name == "jvp" then
        return raises(function() way(f) end, "by item", "no transpose")
      end
      close({ 5, 2 }, way(f))
    end)

    it("uses a library's rule that branches where its gradient is 0, or clips it", function()
      local lib = moth.library("guarded")
      finally(function() lib:close() end)
      lib:def("twice(Tensor x) -> Tensor")
      lib:impl("twice", function(x) return x * 2 end)
      for _, rule in ipairs({
        function(g) return moth.where(g:eq(0), 0, g * 2) end,
        function(g) return 2 * (g:relu() - g:neg():relu()) end,
        function(g) return 2 * g:sign() * g:abs() end,
        function(g) return 2 * g:clamp(-1, 1) end,
      }) do
        lib:derivative("twice", { x = rule })
        close({ 2, 2 }, way(function(x) return moth.ops.guarded.twice(x):sum() end))
      end
    end)

    it("sees through a wrapper, made outside or inside", function()
      local Doubled = moth.wrapper({
        name = "doubled",
        fallback = function(self, call)
          return moth.map(call, function(t) return self:is(t) and t.inner * 2 or t end):forward()
        end,
      })
      local outside = Doubled:wrap(T({ 3, 4 }))
      close({ 12, 16 }, way(function(x) return Doubled:wrap((x * outside):sum()) end))
    end)

    it("tells a mode which op it is differentiating, and from where", function()
      local seen = {}
      local function note(_, call)
        seen = { autograd:differentiating() }
        autograd:watch_gradients(function(gradient) seen[3] = gradient:numel() end)
        return call:forward()
      end
      local mode = moth.mode({ name = "curious", ops = { cos = note } })
      autograd:record_sources(mode)
      moth.with(mode, way, program("local s = x:sin(); return s"))
      assert.same({ "sin", "game.lua:2", 2 }, seen)
      assert.is_nil(autograd:differentiating())
    end)
  end)
end

describe("the levels", function()
  it("go through sparse tensors", function()
    local sparse, ones = T({ { 1, 0 }, { 0, 2 } }):to_sparse(), moth.ones({ 2, 2 })
    close({ { 1, 1 }, { 2, 2 } }, grad(function(x) return sparse:matmul(x):sum() end)(ones))
    close({ { 1, 0 }, { 0, 2 } }, select(2, jvp(function(x) return x * sparse end, ones, ones)))
    close({ { 2, 0 }, { 0, 8 } }, select(2, jvp(function(x) return x * x end, sparse, sparse)))
  end)

  it("under no_grad serve what runs later, and record nothing outside", function()
    local lazy, weight = require("moth.wrappers.lazy"), T(2):requires_grad_()
    local gradient, side = no_grad(grad(function(x) return lazy:wrap(x) * x * weight, weight * 2 end), T(3))
    assert.same({ 12, false, false }, { gradient:item(), gradient:requires_grad(), side:requires_grad() })
  end)

  it("keep running statistics, and do not differentiate by them", function()
    local norm, x = nn.BatchNorm1d(1), T({ { 1 }, { 3 } })
    local function f(given) return nn.functional_call(norm, given, x):sum() end
    close({ { bias = { 2 } }, { 0.2 } }, { grad(f)({ bias = T({ 0 }) }), norm.running_mean })
    raises(function() grad(f)({ running_mean = T({ 0 }) }) end, "batch_norm", "leave those out")
  end)

  it("print their tensors", function()
    assert.equal("grad(tensor(2.))", select(2, grad(function(x) return x, tostring(x) end)(T(2))))
  end)
end)

describe("a write to the argument", function()
  it("is refused by grad, and followed by jvp", function()
    raises(function() WAYS.grad(program("x[1] = 0; return x")) end, "was given")
    close({ 0, 2 }, WAYS.jvp(program("x[1] = 0; return x:mul_(2)")))
  end)
end)

describe("a tensor that two levels write", function()
  it("has the derivatives of both, whichever writes first", function()
    local function outer(a)
      return grad(function(b)
        local z = moth.zeros({ 2 })
        z[1] = a
        z[2] = z[1] * b
        z[1] = z:prod() * b
        return z:sum()
      end)(T(2))
    end
    close({ 39, 25 }, { value_and_grad(outer)(T(3)) })
  end)
end)

describe("a wrapper with with_inner", function()
  it("stays outside a level", function()
    local x = named:wrap(T({ { 1, 2 } }), { names = { "N", "C" } })
    local gradient = grad(function(v) return v:sum("C"):square():sum("N") end)(x)
    close({ { "N", "C" }, { { 6, 6 } } }, { gradient.names, gradient })
    local rows = nested:from({ T({ 1 }), T({ 2, 3 }) })
    close(3, grad(function(b) return (rows + b):sum() end)(T(0)))
    close({ { 3 }, { 12, 27 } }, grad(cube)(rows):unbind())
    close({ { 2 }, { 8, 18 } }, select(2, jvp(moth.square, rows, rows)):unbind())
  end)

  it("may be written with a tensor of one", function()
    local function f(v)
      local target = named:wrap(moth.zeros({ 2 }), { names = { "C" } })
      target:add_(v)[2]:mul_(v[1])
      return target:sum("C")
    end
    close({ 3, 1 }, grad(f)(T({ 1, 2 })))
    close(4, select(2, jvp(f, T({ 1, 2 }), T({ 1, 1 }))))
  end)
end)

describe("nn.functional_call", function()
  local model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1, { bias = false }))
  model[2].weight = model[1].weight
  local weight = model[1].weight

  it("replaces the tensors that it is given, under all their names", function()
    local function f(p) return nn.functional_call(model, p, T({ 5 })):sum() end
    local value, gradients = value_and_grad(f)({ ["0.weight"] = T({ { 2 } }), ["0.bias"] = T({ 1 }) })
    close({ 22, { ["0.weight"] = { { 21 } }, ["0.bias"] = { 2 } } }, { value, gradients })
    assert.equal(weight, model[2].weight)
  end)

  it("takes a whole state_dict that has shared tensors", function()
    local state = model:state_dict()
    close(model(T({ 5 })), nn.functional_call(model, state, T({ 5 })))
    state["0.weight"]:free()
    close(weight, state["1.weight"]:requires_grad_())
    state = model:state_dict()
    state["0.weight"]:requires_grad_()
    raises(function() nn.functional_call(model, state, T({ 5 })) end, "is shared")
  end)

  it("leaves the module as it was after an error, and while it waits", function()
    raises(function() nn.functional_call(model, { ["0.weight"] = T({ 1, 2 }) }, T({ 5 })) end, "linear")
    assert.equal(weight, model[1].weight)
    local pausing =
      moth.mode({ name = "pausing", ops = { linear = function(_, call) return call:forward(), coroutine.yield() end } })
    local job = coroutine.wrap(moth.with)
    job(pausing, nn.functional_call, model, { ["0.weight"] = T({ { 2 } }), ["0.bias"] = T({ 0 }) }, T({ 5 }))
    assert.equal(weight, model[2].weight)
    job()
    close({ 20 }, job())
  end)

  it("refuses what the module does not have", function()
    raises(function() nn.functional_call(model, { weight = weight }) end, 'no parameter or buffer "weight"')
    raises(function() nn.functional_call(model, { ["0.bias"] = 1 }) end, "'0.bias' must be a tensor")
    raises(function() nn.functional_call(model, { ["0.weight"] = T(1), ["1.weight"] = T(2) }) end, "is shared")
    raises(function() nn.functional_call(nn.Linear, {}) end, "must be a module")
  end)
end)

-- Along one random direction: the first derivative by both modes, and the second by each over grad.
describe("the levels agree with finite differences", function()
  local function check(case)
    local tensors = case:draw(true)
    local variables, at, direction = case:variables(tensors), {}, {}
    for k, i in ipairs(variables) do
      if tensors[i]:dtype() ~= "float64" then return end
      at[k], direction[k] = tensors[i], tensors[i]:randn_like()
    end
    local function loss(given)
      local own = { unpack(tensors) }
      for k, i in ipairs(variables) do
        own[i] = given[k]
      end
      return case:loss(own)
    end
    if not (at[1] and loss(at) and loss(at):isfinite():item()) then return end
    local function slope(given)
      local total = 0
      for k, gradient in ipairs(grad(loss)(given)) do
        total = (gradient * direction[k]):sum() + total
      end
      return total
    end
    local function differences(f)
      local function moved(step)
        local given = {}
        for k, t in ipairs(at) do
          given[k] = t + step * direction[k]
        end
        return f(given):item()
      end
      return (moved(1e-6) - moved(-1e-6)) / 2e-6
    end
    local function forward(f) return (select(2, jvp(f, { at }, { direction }))) end
    local first, second, twice = differences(loss), differences(slope), 0
    for k, gradient in ipairs(grad(slope)(at)) do
      twice = (gradient * direction[k]):sum():item() + twice
    end
    close({ first, first, second, second }, { slope(at), forward(loss), twice, forward(slope) })
  end

  it("for every op", function()
    local list = {}
    for _, name in ipairs(cases.ops()) do
      local is_sampled = os.getenv("MOTH_SEEDS") or not cases.functional(name)
      for _, case in
        ipairs(is_sampled and cases.of(name, "float64", os.getenv("MOTH_SEEDS") and "float64" or "none") or {})
      do
        list[#list + 1] = not (case.is_rough or case.group.gradient) and case or nil
      end
    end
    assert.is_true(#list > 120)
    cases.check(list, { { "under the levels", check } }, function() end)
  end)
end)
