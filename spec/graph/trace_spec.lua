local helpers = require("spec.support.helpers")
local moth = require("moth")

local close, raises, T = helpers.close, helpers.raises, moth.tensor

local function op_names(graph)
  local names = {}
  for i, node in ipairs(graph.nodes) do
    names[i] = node.op.name
  end
  return table.concat(names, " ")
end

describe("trace", function()
  it("prints inputs, constants, views, writes and numbers", function()
    local w = T({ 1, 2 })
    local graph = moth.trace(function(x, dt)
      x[1]:add_(w * (dt / 2), { alpha = 3 })
      return x:sum(1, { dtype = "float64" }), "done"
    end, moth.zeros({ 3, 2 }), 0.5)
    local lines = {
      "graph(%1: float32[3,2], %2: number)",
      "%3: float32[2] = constant",
      "%4: float32[2] = select(%1, 1, 1)",
      "%5: number = div(%2, 2)",
      "%6: float32[2] = mul(%3, %5)",
      "add_(%4, %6, alpha = 3)",
      '%7: float64[2] = sum(%1, {1}, dtype = "float64")',
      'return %7, "done"',
    }
    assert.equal(table.concat(lines, "\n  "), tostring(graph))
    close({ { 7, 13 }, "done" }, { graph(moth.ones({ 1, 2 }):pad({ 0, 0, 0, 2 }), 4) })
  end)

  it("keeps an example apart from itself, given twice or captured", function()
    local w = T({ 1, 2 })
    close({ 9, 18 }, moth.trace(function(a, b) return a - b + w end, w, w)(T({ 10, 20 }), T({ 2, 4 })))
  end)

  it("takes and gives nested tables", function()
    local graph = moth.trace(
      function(state, how) return { sum = state.x + state.more[1], how = how }, nil, state.k * 2 end,
      { x = T({ 1 }), more = { T({ 2 }) }, k = 3 },
      "fast"
    )
    local result, none, k = graph({ x = T({ 5 }), more = { T({ 6 }) }, k = 0.1 }, "fast")
    assert.same({ { 11 }, "fast", 0.2 }, { result.sum:totable(), result.how, k })
    assert.is_nil(none)
    raises(function() graph({ x = T({ 5 }) }, "fast") end, "argument 1", "same keys")
    raises(function() graph({ x = T({ 5 }), more = { T({ 6 }) }, k = 1 }, "slow") end, "argument 2", "slow")
    raises(function()
      moth.trace(function(state) state.x = -state.x end, { x = T({ 1 }) })
    end, "assigned to a table")
    local cyclic = {}
    cyclic[1] = cyclic
    raises(
      function() moth.trace(print, cyclic) end,
      "trace: tables may not contain themselves, as the one at [1][1] does"
    )
  end)

  it("checks the inputs of a replay", function()
    local graph = moth.trace(function(x, n) return x * n end, helpers.ints({ 1, 2 }), 3)
    raises(function() graph(helpers.ints({ 1 }), 3) end, "trace_spec.lua:", "input 1 must be int64[2]", "got int64[1]")
    raises(function() graph(T({ 1, 2 }), 3) end, "got float32[2]")
    raises(function() graph(helpers.ints({ 1, 2 })) end, "takes 2 arguments")
    raises(function() graph(helpers.ints({ 1, 2 }), "3") end, "argument 2 must be number")
    raises(function() graph(helpers.ints({ 1, 2 }), 0.5) end, "traced as an integer")
    local freed = helpers.ints({ 1, 2 })
    freed:free()
    raises(function() graph(freed, 3) end, "freed")
  end)

  it("refuses each way of reading, at its line", function()
    local x = T({ 1, 0 })
    for name, read in pairs({
      item = function(t) return (t:get(1)) end,
      totable = function(t) return (t:totable()) end,
      data = function(t) return (t:data()) end,
      nonzero = function(t) return (t:nonzero()) end,
      index = function(t) return (t:index({ t:gt(0) })) end,
      equal = function(t) return (t:equal(t)) end,
      resize_ = function(t) return (t:resize_({ 1 })) end,
    }) do
      raises(
        function() moth.trace(read, x) end,
        ("trace_spec.lua:%d: %s"):format(debug.getinfo(read).linedefined, name)
      )
    end
    assert.equal(1, x:data()[0])
  end)

  it("lets kernels and enclosing modes read, but not composites", function()
    local lib = moth.library("tracing")
    finally(function() lib:close() end)
    lib:def("first(Tensor x) -> Tensor")
    lib:impl("first", "cpu", function(x) return T({ x:data()[0] }) end)
    lib:def("baked(Tensor x) -> Tensor")
    lib:impl("baked", function(x) return x * x:get(1) end)
    local reader = moth.mode({
      name = "reader",
      fallback = function(_, call)
        local result = call:forward()
        assert(result:sum():item() and result:data())
        return result
      end,
    })
    local graph = moth.with(reader, moth.trace, function(x) return moth.ops.tracing.first(x) + 1 end, T({ 1, 2 }))
    close({ 6 }, graph(T({ 5, 6 })))
    raises(function() moth.trace(moth.ops.tracing.baked, T({ 1 })) end, "item")
    lib:impl("baked", function(x) return x * x:data()[0] end)
    raises(function() moth.trace(moth.ops.tracing.baked, T({ 1 })) end, "data")
  end)

  it("records a backward pass, with what autograd saves for itself", function()
    local w = T({ 1, 2 }):requires_grad_()
    local function step(x)
      local y = (x * w):clone()
      y:mul_(y)
      local loss = moth.mse_loss(y, x):exp():log() + y:std()
      loss:backward()
      return loss:detach()
    end
    local graph = moth.trace(step, T({ 0.1, 0.2 }))
    w.grad = nil
    local loss, gradient = step(T({ 0.5, -0.3 })), w.grad
    w.grad = nil
    close({ loss, gradient }, { graph(T({ 0.5, -0.3 })), w.grad })
    graph(T({ 0.5, -0.3 }))
    close(gradient * 2, w.grad)
    local adding = moth.trace(step, T({ 0.1, 0.2 }))
    local replacing = moth.trace(function(x)
      w.grad = nil
      step(x)
    end, T({ 0.1, 0.2 }))
    replacing(T({ 0.5, -0.3 }))
    close(gradient, w.grad)
    raises(function() adding(T({ 0, 0 })) end, "has been replaced")
    close({ 3, 12 }, moth.trace(moth.grad(function(x) return (x ^ 3):sum() end), T({ 0, 0 }))(T({ 1, 2 })))
  end)

  it("replays under gradients and wrappers, and keeps no_grad", function()
    local function f(x) return (x * moth.no_grad(moth.exp, x)):sum() end
    local graph = moth.trace(f, T({ 0, 0 }))
    close(T({ 1, 2 }):exp(), moth.grad(graph)(T({ 1, 2 })))
    close({ 0, math.exp(1) }, moth.vmap(graph)(T({ { 0, 0 }, { 1, 0 } })))
    local blind = moth.no_grad(moth.trace, f, T({ 0, 0 }))
    raises(function() blind(T({ 1, 2 }):requires_grad_()) end, "traced under no_grad")
  end)

  it("refuses what it would get wrong: a wrapper below it, and a derivative of backward", function()
    local Low = helpers.forwarding_wrapper("low", "autograd")
    local function through(x) return (Low:wrap(x) * 2).inner end
    raises(function() moth.trace(through, T({ 1 })) end, "'low'")
    local step = moth.compile(through)
    close({ { 2 }, { 10 } }, { step(T({ 1 })), step(T({ 5 })) })
    local slope = moth.trace(function(x)
      x:requires_grad_():square():backward()
      return x.grad
    end, T(1))
    close(6, slope(T(3)))
    raises(function() moth.grad(slope)(T(3)) end, "calls backward")
  end)

  it("replays a training step, unless the optimizer's state is in Lua", function()
    local w = T({ 1 }):requires_grad_()
    local function trace_step(optimizer)
      return moth.trace(function(x)
        optimizer:zero_grad();
        (w * x):sum():backward()
        optimizer:step()
      end, T({ 1 }))
    end
    local sgd = moth.optim.SGD({ w }, { lr = 1, momentum = 0.5 })
    raises(function() trace_step(sgd)(T({ 1 })) end, "trace a later step")
    trace_step(sgd)(T({ 2 }))
    close({ 1 - 1 - 1.5 - 2.75 }, w)
    local adam = trace_step(moth.optim.Adam({ w }))
    assert.matches("adam_step_", tostring(adam))
    raises(function() adam:optimize()(T({ 1 })) end, "steps Adam")
    raises(function() moth.save("unwritten.mothgraph", adam) end, "steps Adam")
  end)

  it("keeps a composite whole if it has its own derivative", function()
    local lib = moth.library("tracing")
    finally(function() lib:close() end)
    lib:def("snap(Tensor x) -> Tensor")
    lib:impl("snap", function(x) return x:round() end)
    lib:derivative("snap", { x = function(grad) return grad end })
    local x = T({ 0.3 }):requires_grad_()
    moth.trace(moth.ops.tracing.snap, T({ 0 }))(x):backward()
    close({ 1 }, x.grad)
  end)

  it("outlasts its scope, and is confined to its coroutine", function()
    local graph = moth.scope(function()
      local w = T({ 2 })
      return moth.trace(function(x) return x * w + T({ 1 }) end, T({ 0 }))
    end)
    close({ 7 }, moth.with(helpers.spy("spy", {}), graph, T({ 3 })))
    local job = coroutine.wrap(moth.trace)
    job(function(x) return coroutine.yield() or x:neg() end, T({ 1 }))
    assert.equal(4, T({ 4 }):abs():data()[0])
    assert.equal("neg", op_names(job()))
  end)

  it("is also a mode", function()
    local trace, x = require("moth.modes.trace")(), T({ 1 })
    local graph = trace:graph(moth.with(trace, function() return x:neg() * 2 end))
    x:fill_(4)
    close({ -8 }, graph())
  end)
end)

describe("a trace's number input", function()
  local DOUBLE = { dtype = "float64" }

  it("computes as Lua does", function()
    local function f(x, a, b) return x * (1 - a ^ 2 % b / 3), -a * b, x:to("float32") + a end
    local x = T({ 1 }, DOUBLE)
    local graph = moth.trace(f, x, 5, 6)
    for _, a in ipairs({ 0.1, 2, -7, 1e30, 1 / 3 }) do
      close({ f(x, a, 0.7) }, { graph(x, a, 0.7) }, 0)
      close({ f(x, a, 0.7) }, { moth.with(helpers.spy("spy", {}), graph, x, a, 0.7) }, 0)
      assert.equal("float32", select(3, graph(x, a, 0.7)):dtype())
    end
  end)

  it("gives an integer tensor the dtype of the plain function, or raises", function()
    local x = helpers.ints({ 7 })
    local function direct(t, n) return moth.full_like(t * n, 1) end
    local function derived(t, n) return moth.ones_like(t * n) / 2, t:div(n, { rounding_mode = "trunc" }) * (n / 2) end
    for _, fn in ipairs({ direct, derived }) do
      for _, numbers in ipairs({ { 2, 4, 0.5, "an integer" }, { 0.5, 1.5, 4, "a fraction" } }) do
        local graph = moth.trace(fn, x, numbers[1])
        moth.testing.assert_close({ graph(x, numbers[2]) }, { fn(x, numbers[2]) })
        raises(function() graph(x, numbers[3]) end, "was traced as " .. numbers[4], "another dtype")
      end
    end
  end)

  it("is assigned, and given to vmap, without rounding", function()
    local x = T({ 0, 0 }, DOUBLE)
    moth.trace(function(t, n) t[1] = n end, x, 0.3)(x, 0.1)
    assert.same({ 0.1, 0 }, x:totable())
    local scale = moth.trace(moth.vmap(function(t, n) return (t + 1) * n end, { 1, false }), x, 0.3)
    assert.equal(0.1, scale(x, 0.1):get(2))
  end)

  it("is an option, a fill and an element, also under transforms", function()
    local lib, lazy = moth.library("tracing"), require("moth.wrappers.lazy")
    finally(function() lib:close() end)
    lib:def("damp(Tensor x, float k) -> Tensor")
    lib:impl("damp", function(x, k) return x * (1 - k) end)
    local function f(x, n)
      local y = x:add(x, { alpha = n }):sub_(x, { alpha = n / 3 }):leaky_relu(n)
      return moth.ops.tracing.damp(y, n) * moth.full_like(x, n) + T({ n, -n }, DOUBLE)
    end
    for _, fn in ipairs({
      f,
      moth.grad(function(x, n) return f(x, n):sum() end),
      function(x, n)
        return moth.vmap(function(row) return f(row, n) end)(moth.stack({ x, -x }))
      end,
      function(x, n)
        return moth.jvp(function(t) return f(t, n) end, { x }, { x })
      end,
    }) do
      local x = T({ -1, 2 }, DOUBLE)
      local graph = moth.trace(fn, x, 1)
      for _, n in ipairs({ 1, 0.1, -2 }) do
        close({ fn(x, n) }, { graph(x, n) }, 0)
      end
    end
    local x = T({ -1, 2 })
    close(f(x, 3), moth.trace(function(t, n) return f(lazy:wrap(t), n):eval() end, x, 0.5)(x, 3))
  end)

  it("is an operand of each pointwise op, with the right gradient", function()
    local x = T({ 0.5, 1, 2.5 }, DOUBLE)
    local function clamped(a, b) return moth.is_tensor(a) and a:clamp(b, 2) or b:clamp(0, a) end
    local function chosen(a, b) return moth.where(x:gt(0.7), a, b) end
    local ops = { moth.add, moth.sub, moth.mul, moth.div, moth.pow, moth.remainder, moth.maximum, moth.minimum }
    for _, op in ipairs({ clamped, chosen, unpack(ops) }) do
      local function total(t, n) return (op(t, n) * op(n, t)):sum() end
      local function both(t, n) return total(t, n), moth.grad(total)(t, n) end
      for _, example in ipairs({ 0, 1, 2 }) do
        local graph = moth.trace(both, x, example)
        for _, n in ipairs({ 0, 1, 2, 0.75 }) do
          close({ both(x, n) }, { graph(x, n) }, 1e-12)
        end
      end
    end
  end)

  it("raises when it is compared with a number", function()
    for _, compare in ipairs({
      function(n) return n == 0 end,
      function(n) return 0 ~= n end,
      function(n) return n * 2 > 0 end,
      function(n) return n <= helpers.int64(1) end,
      function(n) return n == helpers.int64(0) end,
      function(n, m) return n == m end,
    }) do
      raises(function() moth.trace(compare, 0, 1) end, "trace_spec.lua", "cannot compare a number input")
    end
    assert.equal(4, moth.trace(function(n) return n ~= nil and n ~= "auto" and n + 1 end, 0)(3))
  end)

  it("raises as a size, an index, or an argument of math", function()
    raises(function()
      moth.trace(function(n) return moth.zeros({ n }) end, 2)
    end, "trace_spec.lua", "zeros", "capture that number")
    raises(function() moth.trace(moth.norm, T({ 1 }), 2) end, "norm: 'p' must be known")
    raises(function() moth.trace(moth.range, 1, 2) end, "cannot decide a size")
    raises(function()
      moth.trace(function(x, n) return x[n] end, T({ 1 }), 1)
    end, "select: 'index' must be known")
    raises(function()
      moth.trace(function(n) return n:item() end, 2)
    end, "is a number", "item")
    raises(function()
      moth.trace(function(n) return (math.sqrt(n)) end, 2)
    end, "sqrt", "only in arithmetic and in ops")
  end)

  it("is the example's number once the trace has ended", function()
    local kept
    moth.trace(function(n) kept = n * 2 end, 3)
    assert.is_true(kept == 6 and kept + 1 == 7)
    close({ 12 }, T({ 2 }) * kept)
  end)

  it("raises in another trace, which would keep its number", function()
    raises(function()
      moth.trace(function(x, n)
        return moth.trace(function(y) return y * n end, x)(x)
      end, T({ 1 }), 2)
    end, "of another trace")
  end)
end)

describe("a graph", function()
  it("can be walked and rewritten", function()
    local graph = moth.trace(function(x, k) return (x * k):relu():add_(1) * 1 end, T({ 0, 0 }), 1)
    assert.equal(graph.inputs[1], graph.nodes[1].args[1])
    assert.equal(graph.nodes[4], graph.outputs[1].node)
    assert.matches("trace_spec.lua:%d+", graph.nodes[2].source)
    local rewritten = graph:rewrite(function(node, emit)
      if node.op.name == "relu" then return emit("maximum", emit("abs", node.args[1]), T({ 3, 3 })) end
      if node.op.name == "mul" and node.args[2] == 1 then return node.args[1] end
    end)
    assert.equal("mul abs maximum add_", op_names(rewritten))
    close({ { 11, 4 }, { 1, 3 } }, { rewritten(T({ -5, 1 }), 2), (graph(T({ -5, 1 }), 2)) })
    raises(function()
      graph:rewrite(function(node, emit) return emit("sum", node.args[1]) end)
    end, "must be float32[2]")
    raises(function()
      graph:rewrite(function(node) return node.results[1] end)
    end, "does not have yet")
    raises(function()
      graph:rewrite(function(node, emit) emit("view", node.args[1], { 3 }) end)
    end, "cannot arrange")
    raises(function()
      graph:rewrite(function(node, emit) emit("item", node.args[1]) end)
    end, "reads elements")
    raises(function()
      graph:rewrite(function() return 1 end)
    end, "values, or nothing")
  end)

  it("drops dead and repeated work, but not across a write", function()
    local graph = moth.trace(function(x, y)
      x:cos():add_(1)
      local twice = x:exp() + x:exp()
      y:neg_()
      return twice + x:exp()
    end, T({ 1 }), T({ 1 }))
    assert.equal("exp add neg_ exp add", op_names(graph:optimize()))
  end)

  it("leaves out an op whose recording ran out of memory", function()
    local mode, data = require("moth.modes.trace")(), moth.ones({ 2 ^ 15 }):totable()
    collectgarbage()
    collectgarbage()
    moth.configure({ max_bytes = moth.memory().bytes + 3 * 2 ^ 17 }) -- room for the tensor, but not for its literal
    finally(function() moth.configure({ max_bytes = 0 }) end)
    raises(function() moth.with(mode, T, data, { dtype = "float64" }) end, "memory")
    assert.same({}, mode:graph().nodes)
  end)

  it("is drawn with an edge from the last write", function()
    local dot = moth.trace(function(x) return x:neg_():assert_all("not zero") end, T({ 1 })):to_dot()
    assert.matches("n1 %-> n2;.*n2 %-> n3;.*n3 %-> n4;", dot)
  end)

  it("can be called in a compiled function, numbers and all", function()
    local step = moth.compile(moth.trace(function(x, n) return x:fill_(n % 2) * 2 end, T({ 0 }), 1))
    close({ { 1 }, { 3 } }, { step(T({ 0 }), 2.5), step(T({ 0 }), -0.5) })
  end)

  it("is traced, run and saved in a compiled function, with tensors that are deferred", function()
    local stem = os.tmpname()
    finally(function()
      os.remove(stem)
      os.remove(stem .. ".mothgraph")
    end)
    local function check(x)
      local w = x * 2 + 1
      local graph = moth.trace(function(input) return input + w, w[1] end, x)
      w:mul_(10)
      moth.save(stem .. ".mothgraph", graph)
      w:add_(1)
      return graph(x * 4)
    end
    local compiled = moth.compile(check)
    for i = 1, 8 do
      local x = moth.full({ 5000 }, i)
      close({ x * 24 + 11, 20 * i + 11 }, { compiled(x) }, 0)
      close({ x * 21 + 10, 20 * i + 10 }, { moth.load(stem .. ".mothgraph")(x) }, 0)
    end
    local unused
    moth.compile(function(x) unused = x * 2 + 1 end)(moth.ones({ 5000 }))
    close(
      { 5000 * 3 },
      { moth.trace(function(xs) return (moth.scan(moth.add, T(0), xs)) end, moth.zeros({ 5000 }))(unused) }
    )
  end)

  it("refuses a file's layout that does not fit it", function()
    local saved = require("moth.graph.saved")
    local description = saved.describe(moth.trace(moth.neg, T({ 1 })))
    for _, results in ipairs({
      "[2]",
      "[1,1]",
      "[]",
      "{}",
      '[["table",1]]',
      '[["table",[],1]]',
      '[["fixed",{}],1]',
      "[1",
    }) do
      description.layout = '{"arguments":[1],"results":' .. results .. "}"
      raises(function() saved.restore(description) end, "damaged")
    end
  end)

  it("is saved and loaded, with its tables and its arithmetic", function()
    local path, w = os.tmpname(), T({ { 1, 2 }, { 3, 4 } })
    finally(function()
      os.remove(path)
      os.remove(path .. ".mothgraph")
    end)
    local graph = moth.trace(function(state, flag)
      state.x:add_(-state.dt / 3)
      return { y = moth.einsum("ij,j->i", w, state.x):max(), flag }, nil
    end, { x = T({ 0, 0 }), dt = 1 }, true)
    moth.save(path .. ".mothgraph", graph)
    local file = assert(io.open(path .. ".mothgraph", "rb"))
    local decoded = moth.decode(file:read("*a"))
    file:close()
    assert.equal(tostring(graph:optimize()), tostring(decoded))
    local compiled = moth.compile(decoded)
    for _, loaded in ipairs({ moth.load(path .. ".mothgraph"), decoded, compiled, compiled }) do
      local x = T({ 2, 3 })
      local result = loaded({ x = x, dt = 3 }, true)
      assert.same({ 11, true, { 1, 2 } }, { result.y:item(), result[1], x:totable() })
    end
  end)
end)
