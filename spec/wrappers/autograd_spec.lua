local helpers = require("spec.support.helpers")
local moth = require("moth")

local close, raises, T, no_grad = helpers.close, helpers.raises, moth.tensor, moth.no_grad

local function leaf(data) return T(data or { 1, 2 }):requires_grad_() end

--- The gradient at x = {1, 2} of the sum of what `code` returns. It also has `y`, which is `x * 1`, and `z`, which
--- is {3, 4} and requires no grad.
local function gradient_of(code)
  local x = leaf()
  assert(loadstring("local moth, x, y, z = ...\n" .. code, "@game.lua"))(moth, x, x * 1, T({ 3, 4 })):sum():backward()
  return x.grad
end

describe("autograd", function()
  local x
  before_each(function() x = leaf() end)

  it("follows float results of what requires grad", function()
    assert.is_true((x + 1):requires_grad())
    assert.is_false(no_grad(moth.neg, x):requires_grad())
    for _, t in ipairs({ T(1), x:detach(), x:gt(1), x:to("int32"), x:argmax(), x:zeros_like() }) do
      assert.is_false(t:requires_grad())
    end
    assert.is_false((x:requires_grad_(false) + 1):requires_grad())
  end)

  it("adds to .grad until it is cleared, and only on leaves", function()
    local y = x * 3
    y:sum():backward()
    x:sum():backward()
    close({ 4, 4 }, x.grad)
    assert.same({ false }, { x.grad:requires_grad(), y.grad })
    x.grad = nil
    x:backward(T({ 5, 6 }))
    close({ 5, 6 }, x.grad)
  end)

  it("gives each leaf a gradient of its own", function()
    local other, given = leaf(), T({ 1, 1 })
    moth.add(x, other):backward(given)
    x.grad:mul_(5)
    close({ { 1, 1 }, { 1, 1 } }, { other.grad, given })
  end)

  it("accumulates rightly when the gradient given is another leaf's .grad", function()
    local other = leaf()
    x.grad, other.grad = T({ 1, 1 }), T({ 1, 1 })
    moth.add(x, other):backward(x.grad)
    close({ { 2, 2 }, { 2, 2 } }, { x.grad, other.grad })
    moth.add(x, other):backward(other.grad)
    close({ { 4, 4 }, { 4, 4 } }, { x.grad, other.grad })
  end)

  it("releases the graph unless it is retained", function()
    local loss = (x * x):sum()
    loss:backward({ retain_graph = true })
    loss:backward()
    raises(function() loss:backward() end, "backward", "retain_graph")
    close({ 4, 8 }, x.grad)
  end)

  it("keeps the nodes that only rearrange leaves", function()
    local joined = moth.cat({ x:view({ 2, 1 }):t()[1], x })
    for _ = 1, 2 do
      (joined * 3):sum():backward()
    end
    close({ 12, 12 }, x.grad)
  end)

  it("adds up two passes that take turns over shared nodes", function()
    local shared, jobs = x * 1, {}
    local yielding =
      moth.mode({ name = "yielding", fallback = function(_, call) return coroutine.yield() or call:forward() end })
    for i = 1, 2 do
      local loss = (shared * i + shared * shared + shared[1]):sum()
      jobs[i] = coroutine.create(function() moth.with(yielding, loss.backward, loss, { retain_graph = true }) end)
    end
    for turn = 1, 200 do
      local job = jobs[turn % 2 + 1]
      assert(coroutine.status(job) == "dead" or coroutine.resume(job))
    end
    close({ 3 + 4 + 4, 3 + 8 }, x.grad)
  end)

  it("raises for a write through a library's view, also of a detached tensor", function()
    local lib = moth.library("aliasing")
    finally(function() lib:close() end)
    lib:def("same(Tensor(a) x) -> Tensor(a)")
    lib:impl("same", "cpu", function(t) return t end)
    local function f(w)
      local z = moth.ones({ 2 }):detach()
      moth.ops.aliasing.same(z):mul_(w[2])
      return (z * w):sum()
    end
    raises(function() f(x) end, "another view")
    raises(function() moth.grad(f)(T({ 1, 2 })) end, "another view")
  end)

  it("changes no gradient if backward fails", function()
    local other, factor = leaf(), T({ 3, 4 })
    local loss = (other + x * factor + other):sum()
    factor:add_(1)
    raises(function() loss:backward() end, "mul", "changed", "autograd_spec.lua")
    assert.same({}, { x.grad, other.grad })
    assert.is_true((x + 1):requires_grad())
  end)

  it("lets no_grad update a leaf, and backward run inside it", function()
    local loss = (x * x):sum()
    no_grad(function()
      loss:backward()
      x:sub_(x.grad)
    end)
    x.grad = nil
    x:square():sum():backward()
    close({ -2, -4 }, x.grad)
  end)

  it("refuses what makes no sense", function()
    raises(function() helpers.ints({ 1 }):requires_grad_() end, "requires_grad_", "int64")
    raises(function() (x * 2):requires_grad_(false) end, "leaf", "detach")
    raises(function() T(1):backward() end, "backward", "requires grad")
    raises(function() x:backward() end, "backward", "sum")
    raises(function() x:backward(T({ 1 })) end, "backward", "{2}", "{1}")
    raises(function() x.grad = T({ 1, 2, 3 }) end, "grad", "{2}", "{3}")
    raises(function() x:add_(1) end, "add_", "leaf", "no_grad")
    raises(function() x:view({ 2, 1 })[1] = 0 end, "fill_", "leaf", "no_grad")
    close({ 1, 2 }, x)
  end)

  it("walks a deep graph, and one with 2^40 paths", function()
    local deep, wide = x, x
    for _ = 1, 20000 do
      deep = deep + 1
    end
    deep:sum():backward()
    close({ 1, 1 }, x.grad)
    for _ = 1, 40 do
      wide = (wide + wide) / 2
    end
    wide:sum():backward()
    close({ 2, 2 }, x.grad)
  end)

  for _, case in ipairs({
    { "return x * x + x", { 3, 5 } },
    { "return x * x:detach()", { 1, 2 } },
    { "return moth.cat({ x, z, x * 2 })", { 3, 3 } },
    { "return x:unbind()[2]", { 0, 1 } },
    { "return x:expand({ 3, 2 }):t()[1]", { 3, 0 } },
    { "return x:to('float64') * z", { 3, 4 } },
    { "return x:contiguous():to('float32')", { 1, 1 } },
    { "return y:mul_(3):add_(x)", { 4, 4 } },
    { "return y:mul_(y)", { 2, 4 } },
    { "local d = y:detach(); d:mul_(x); return y + d", { 2, 3 } },
    { "local p = y:detach():requires_grad_(); y:mul_(2); return p * x", { 2, 4 } },
    { "return y:view({ 2, 1 }):t()[1][2] + y:expand({ 3, 2 })[2]:view({ 1, 2 })[1][1] * 5", { 5, 1 } },
    { "return z:mul_(x)", { 3, 4 } },
    { "return z:copy_(x[2])", { 0, 2 } },
    { "return y:fill_(7) + x", { 1, 1 } },
    { "local before = y + y; y:mul_(5); return before + y", { 7, 7 } },
    { "local product = x * z; moth.no_grad(x.add_, x, 1); return product", { 3, 4 } },
    { "local sum = y:sum(); y:zero_(); return sum", { 1, 1 } },
    { "local square = y * y; y:mul_(5); return square", { 2, 4 } },
    { "return (x - x:detach()):exp():mul_(5)", { 5, 5 } },
    { "y[1]:mul_(3); return y", { 3, 1 } },
    { "y[1] = 0; return y", { 0, 1 } },
    { "y:set(1, 0); return y:detach() + y", { 0, 1 } },
    { "local first = y[1]; y:mul_(3); return first", { 3, 0 } },
    { "local a, b = y[1], y:view({ 2 }); a:mul_(3); return b", { 3, 1 } },
    { "y[1] = 0; y:mul_(2); return y", { 0, 2 } },
    { "z[1] = x[2]; return z + x", { 1, 2 } },
    { "z[1] = x[2]; return z[1] + x", { 1, 3 } },
    { "z[1] = x[2]; return z:clone():add_(x)", { 1, 2 } },
    { "z[1] = x[2]; z:mul_(2); return z + x", { 1, 3 } },
    { "z[1] = x[2]; moth.no_grad(z.add_, z, 0); return z + x", { 1, 2 } },
    { "local first = z[1]; z:mul_(x); return first + x[2]", { 3, 1 } },
    { "z:view({ 2 }):add_(x); return moth.cat({ z, x })", { 2, 2 } },
    { "local a, b = unpack(y:unbind()); a:mul_(b); return y", { 2, 2 } },
    { "local v = y:view({ 2 }); v:mul_(3); return v + y", { 6, 6 } },
    { "z:mul_(x); local v = z[1]; z:mul_(2); return v", { 6, 0 } },
    { "local rows = moth.zeros({ 2 }); rows[1] = x[1]; rows[2] = rows[1] * x[2]; return rows", { 3, 1 } },
    { "local d = y:detach(); local first = d[1]; d:mul_(x); return first + x[2]", { 1, 1 } },
    { "local d = y:detach(); y[1] = x[2]; return d * x", { 2, 2 } },
    { "local d = moth.zeros({ 2, 3 }):t():slice(1, 1, 3, 2):detach(); d[2] = x; return d:t()[1] * 3", { 3, 0 } },
    {
      "local a, b = moth.scope(function() local w = z * 1; return w[1], w:view({ 2 }) end); a:mul_(x[2]); return b",
      { 0, 3 },
    },
    {
      "local a, b = moth.scope(function() local w = x * 1; return w[1], w:view({ 2 }) end); a:mul_(3); return b",
      { 3, 1 },
    },
    { "local h = y:to('bfloat16'); h[1] = h[2] * 3; return h[1] + h[2] + h:sum()", { 0, 8 } },
  }) do
    it("is right for " .. case[1], function() close(case[2], gradient_of(case[1])) end)
  end

  for _, case in ipairs({
    { "local product = x * z; z[1] = 0; return product" },
    { "local product = x * z; z:detach():zero_(); return product" },
    { "local square = x * x; moth.no_grad(x.zero_, x); return square" },
    { "local i = moth.tensor({ 1 }):to('int64'); local v = x:index({ i }); i:add_(1); return v" },
    { "local top, at = x:max(1); at:fill_(1); return top" },
    { "local mask = z:gt(3); local v = moth.where(mask, x, 0); mask:fill_(true); return v" },
    { "local v = moth.no_grad(y.view, y, { 2 }); v:mul_(x); return y", "made under no_grad" },
    { "local v = moth.no_grad(y.view, y, { 2 }); y:mul_(x); return v * x", "no_grad" },
    { "y:expand({ 2, 2 }):add_(x)", "share memory" },
  }) do
    it("raises for " .. case[1], function()
      raises(function() gradient_of(case[1]) end, case[2] or "changed in place")
    end)
  end

  describe("with wrappers", function()
    it("acts on the inner tensor of one that is above it", function()
      local inner = T({ 1, 2 })
      local t = helpers.forwarding_wrapper("w"):wrap(inner):requires_grad_()
      moth.sum(t * t):backward()
      assert.same({ true, true, { 2, 4 } }, { t:requires_grad(), inner:requires_grad(), inner.grad:totable() })
      assert.equal(inner.grad, t.grad)
      t.grad = nil
      assert.is_nil(inner.grad)
    end)

    it("runs backward through one that is below it", function()
      local Low = helpers.forwarding_wrapper("low", "autograd")
      local t = Low:wrap(T({ 1, 2 })):requires_grad_()
      moth.sum(t * t * x):backward()
      assert.same({ true, false }, { Low:is(t.grad), t.inner:requires_grad() })
      close({ { 2, 8 }, { 1, 4 } }, { t.grad, x.grad })
    end)

    for _, below in ipairs({ false, "autograd" }) do
      local function wrap(t) return helpers.forwarding_wrapper("w", below or nil):wrap(t) end
      local place = below and "below" or "above"

      it("loses no history that is wrapped " .. place .. " it", function()
        moth.sum(wrap(x * 3) * x):backward()
        close({ 6, 12 }, x.grad)
      end)

      it("is right or raises if what is wrapped " .. place .. " it comes to require grad", function()
        local inner = T({ 3, 4 })
        local wrapped = wrap(inner)
        local ok, message = pcall(function()
          inner:requires_grad_()
          moth.sum(wrapped * x):backward()
        end)
        if ok then return close({ 1, 2 }, inner.grad) end
        assert.matches("wrap", message)
      end)

      it("notices a saved tensor that changes under a wrapper " .. place .. " it", function()
        local factor = T({ 3, 4 })
        local loss = moth.sum(wrap(factor) * x)
        factor:zero_()
        raises(function() loss:backward() end, "changed")
      end)

      it("follows a write through a view that is wrapped " .. place .. " it", function()
        local z = wrap(T({ 3, 4 }))
        z[1] = x[2]
        moth.sum(z + x):backward()
        close({ 1, 2 }, x.grad)
      end)
    end
  end)

  describe("with modes", function()
    it("shows backward ops to those that are active at backward", function()
      local log = {}
      local loss = moth.with(helpers.spy("early", log), moth.sin, x):sum()
      moth.with(helpers.spy("late", log), loss.backward, loss)
      assert.matches("^early:sin late:.*late:cos", table.concat(log, " "))
      assert.not_matches("early", table.concat(log, " ", 2))
    end)

    it("differentiates what a handler really did", function()
      moth
        .with(moth.mode({ name = "m", ops = { neg = function(_, call) return call[1] * 5 end } }), moth.neg, x)
        :sum()
        :backward()
      close({ 5, 5 }, x.grad)
    end)
  end)

  it("lends its rules to a script's own forward mode", function()
    local autograd = require("moth.wrappers.autograd")
    local Dual = moth.wrapper({
      name = "dual",
      fallback = function(self, call)
        local plain = self:unwrap(call)
        local out, rule = plain:forward(), autograd:rules_of(call.op)[call.op.args[1].name]
        return self:wrap(out, { slope = rule(call[1].slope, out, unpack(plain, 1, plain.n)) })
      end,
    })
    close(6 * math.cos(9), (Dual:wrap(T(3), { slope = T(1) }) ^ 2):sin().slope)
    assert.same({ false }, { autograd:rules_of(moth.op("detach")), autograd:rules_of(moth.op("div.mode")) })
    raises(function() autograd:rules_of("sin") end, "rules_of", "an op")
    raises(function() autograd:rules_of({ library_rules = {} }) end, "rules_of", "an op")
  end)

  describe("with scopes", function()
    it("keeps the graph of a result, and .grad of an older leaf", function()
      local loss = moth.scope(function()
        return moth.scope(function() return (x * T({ 3, 4 })):square() end):sum()
      end)
      moth.scope(moth.scope, loss.backward, loss)
      close({ 18, 64 }, x.grad)
    end)

    it("keeps the graph that an older tensor gains in place", function()
      local total = T(0)
      for _ = 1, 2 do
        moth.scope(function() total:add_((x * x * 1):sum()) end)
      end
      total:backward()
      close({ 4, 8 }, x.grad)
    end)

    it("keeps the graph of a kept tensor", function()
      local loss
      moth.scope(function() loss = (x * T({ 3, 4 })):sum():keep() end)
      loss:backward()
      close({ 3, 4 }, x.grad)
    end)

    it("keeps what the graph of an unscoped tensor reaches", function()
      local loss
      moth.scope(function()
        local factor = T({ 3, 4 })
        moth.unscoped(function() loss = (x * factor):sum() end)
      end)
      loss:backward()
      close({ 3, 4 }, x.grad)
    end)

    it("keeps what the graph of a waiting job reaches", function()
      local job = coroutine.wrap(function(factor)
        moth.scope(function()
          local loss = (x * factor):sum()
          coroutine.yield()
          loss:backward()
        end)
      end)
      moth.scope(function() job(T({ 3, 4 })) end)
      job()
      close({ 3, 4 }, x.grad)
    end)

    it("holds nothing from step to step", function()
      local function step() (x * x):exp():sum():backward() end
      moth.scope(step)
      local before = moth.memory().tensors
      for _ = 1, 20 do
        moth.scope(step)
      end
      assert.is_true(moth.memory().tensors <= before)
    end)

    it("raises for a saved tensor that was freed", function()
      local factor = T({ 3, 4 })
      local loss = (x * factor):sum()
      factor:free()
      raises(function() loss:backward() end, "backward", "freed")
    end)
  end)
end)

describe("autograd refuses", function()
  it("a recorded write to a view that was made under no_grad", function()
    local y = moth.ones({ 2 }):requires_grad_() * 2
    local view = moth.no_grad(moth.select, y, 1, 1)
    helpers.raises(function() view:mul_(10) end, "mul_", "no_grad")
    helpers.close({ 2, 2 }, y)
  end)

  it("to add to any gradient if one was freed", function()
    local a, b = moth.ones({ 1 }):requires_grad_(), moth.ones({ 1 }):requires_grad_()
    for _, pair in ipairs({ { a, b }, { b, a } }) do
      a.grad, b.grad = moth.zeros({ 1 }), moth.zeros({ 1 })
      pair[1].grad:free()
      helpers.raises(function() (a + b):backward() end, "backward", "freed")
      helpers.close({ 0 }, pair[2].grad)
    end
  end)

  it("to let a wrapper below it open a tensor that has a history", function()
    local Low, x = helpers.forwarding_wrapper("low", "autograd"), leaf()
    local holding, recorded = Low:wrap(x * 1), Low:wrap(T(1)) * x
    raises(function() return holding * recorded end, "mul", "'low'", "a gradient would be lost")
    raises(function() return moth.cat({ recorded, holding }) end, "cat", "a gradient would be lost")
    close({ 1, 4 }, no_grad(moth.mul, holding, recorded))
  end)

  it("requires_grad as a field", function()
    helpers.raises(function() moth.ones({ 1 }).requires_grad = true end, "requires_grad_")
  end)
end)

describe("backward refuses", function()
  it("a rule that writes to its gradient", function()
    local lib = moth.library("greedy")
    finally(function() lib:close() end)
    lib:def("twice(Tensor x) -> Tensor")
    lib:impl("twice", "cpu", function(x) return x * 2 end)
    lib:derivative("twice", { x = function(grad) return grad:mul_(2) end })
    local x = moth.ones({ 1 }):requires_grad_()
    helpers.raises(function() (moth.ops.greedy.twice(x) + x):backward() end, "twice", "wrote to its gradient")
  end)

  it("a saved wrapper tensor whose field has changed", function()
    local Boxed = moth.wrapper({
      name = "boxed",
      below = "autograd",
      fallback = function(self, call)
        return moth.map(call, function(t) return self:is(t) and t.value or t end):forward()
      end,
    })
    local value = moth.ones({ 1 })
    local y = moth.ones({ 1 }):requires_grad_() * Boxed:new({ shape = { 1 } }, { value = value })
    value:mul_(10)
    helpers.raises(function() y:backward() end, "mul", "changed")
  end)
end)

describe("many slices of one tensor", function()
  local COUNT = 40

  --- Each row, each column twice over, each window of 7 rows, and the whole, with a weight for each kind.
  local function loss(x)
    local total = x:sum() * 1000
    for i, row in ipairs(x:unbind()) do
      total = total + row:sum() * i + x:select(-1, -1 - i % 2):sum() * 100 + x:slice(1, i, i + 6):sum() * 0.5
    end
    return total + x:slice(1, 3, 2):sum() + x:slice(1, 1, -1, 39):sum() * 0.25
  end

  local expected = {}
  for i = 1, COUNT do
    local slope = 1000 + i + 100 * COUNT / 2 + 0.5 * math.min(i, 7) + (i % 39 == 1 and 0.25 or 0)
    expected[i] = { slope, slope }
  end

  it("give their gradients to backward and to grad, also under vmap", function()
    local x = moth.ones({ COUNT, 2 }):requires_grad_()
    loss(x * 1):backward()
    assert.same(expected, x.grad:totable())
    assert.same({ expected, expected }, moth.vmap(moth.grad(loss))(moth.ones({ 2, COUNT, 2 })):totable())
  end)

  it("have a second derivative", function()
    local function cubes(x) return (moth.stack(x:unbind()) ^ 3):sum() end
    local x = moth.range(1, COUNT):to("float32")
    close(6 * x, moth.grad(function(at) return moth.grad(cubes)(at):sum() end)(x))
    close(6 * x, select(2, moth.jvp(moth.grad(cubes), x, x:ones_like())))
  end)

  it("do not each take a tensor of the whole's size", function()
    local x, log = moth.ones({ COUNT }):requires_grad_(), {}
    local total = moth.stack(x:unbind()):sum()
    moth.with(helpers.spy("spy", log), total.backward, total)
    assert.equal(1, select(2, table.concat(log, " "):gsub("zeros", "")))
    close(x:ones_like(), x.grad)
  end)
end)

describe("autograd:differentiating", function()
  it("is nil after an error, and outside a coroutine that waits in a rule", function()
    local autograd, lib = require("moth.wrappers.autograd"), moth.library("slow")
    finally(function() lib:close() end)
    lib:def("same(Tensor x) -> Tensor")
    lib:impl("same", moth.clone)
    lib:derivative("same", { x = function() error(coroutine.yield(autograd:differentiating())) end })
    local y = moth.ops.slow.same(leaf(1))
    local job = coroutine.wrap(function() return select(2, pcall(y.backward, y)), autograd:differentiating() end)
    assert.equal("slow::same", job())
    assert.is_nil(autograd:differentiating())
    assert.same({ { "fault" } }, { job({ "fault" }) })
  end)
end)
