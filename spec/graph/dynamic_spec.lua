local helpers = require("spec.support.helpers")
local moth = require("moth")

local close, raises, T, nn = helpers.close, helpers.raises, moth.tensor, moth.nn

local function randn(...) return moth.randn({ ... }, { dtype = "float64" }) end

local function agents(t) return moth.dynamic(t, { [1] = "agents" }) end

--- Asserts that a graph of `fn` on one tensor of `n` by 4 is right for other `n`, whichever way it runs.
local function follows(fn, sizes, example)
  local graph = moth.trace(fn, agents(randn(example or 4, 4)))
  local loaded = helpers.saved_and_loaded(graph)
  local retraced = moth.trace(loaded, agents(randn(6, 4)))
  for _, n in ipairs(sizes or { 4, 7, 1, 0 }) do
    local x = randn(n, 4)
    local expected = { fn(x) }
    for _, each in ipairs({ graph, graph:rewrite(function() end), loaded, retraced }) do
      moth.testing.assert_close({ each(x) }, expected, { equal_nan = true })
      moth.testing.assert_close({ moth.with(helpers.spy("spy", {}), each, x) }, expected, { equal_nan = true })
    end
  end
end

describe("a dynamic size", function()
  it("serves in shapes, indices and arithmetic", function()
    follows(function(x)
      local n = x:size(1)
      return x:view({ n, 2, 2 }):sum(3) / n,
        x:reshape({ 2 * n, 2 }),
        moth.ones({ n + 1, x:numel() }) * n ^ 0.5,
        moth.range(1, n),
        moth.eye(n),
        x:narrow(1, 1, (n - n % 2) / 2),
        T({ n, 1 }),
        x:t():contiguous():strides()[1] * n,
        n * x:shape()[2]
    end)
    follows(function(x) return x[x:size(1)], x[-1], x:slice(1, 2):mean(1) end, { 4, 7, 2 })
  end)

  it("follows from op to op, and leaves the other sizes numbers", function()
    follows(function(x)
      local pairs_of = (x:unsqueeze(1) - x:unsqueeze(2)):flatten(1, 2)
      local joined = moth.cat({ x, pairs_of, moth.zeros({ 3, 4 }, { dtype = "float64" }) }):t()
      assert(joined:size(1) == 4 and type(x:sum(1):numel()) == "number")
      return joined:size(2), joined:zeros_like(), joined:mean(2), joined:var(2)
    end)
  end)

  it("may be 0 or 1 in the example", function()
    for example = 0, 1 do
      follows(function(x) return x:mean(), x:matmul(x:t()):softmax(2), x:flatten(), x:size(1) end, nil, example)
    end
  end)

  it("goes through a model, its loss and their gradients", function()
    local model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 4)):to("float64")
    local function loss(x)
      local y = model(x)
      local attended = moth.scaled_dot_product_attention(y, y, x, { is_causal = true })
      local classes = moth.ones({ x:size(1) }, { dtype = "int64" })
      return moth.mse_loss(attended, x)
        + moth.cross_entropy(y, classes)
        + moth.einsum("ni,mi->nm", x, y):logsumexp(2):mean()
        + moth.cdist(x, y):mean()
        + (x - x:mean(1, true)):square():sum()
    end
    moth.map(model:parameters(), function(t) return t:requires_grad_(false) end)
    follows(function(x) return loss(x), moth.grad(loss)(x), moth.jvp(loss, { x }, { x }) end, { 4, 30, 1 })
  end)

  it("goes through backward, into the .grad of a parameter", function()
    local w = randn(4):requires_grad_()
    local function step(x) (x * w):tanh():mean():backward() end
    local graph = moth.trace(step, agents(randn(4, 4)))
    for _, n in ipairs({ 9, 1 }) do
      local x, gradients = randn(n, 4), {}
      for i, run in ipairs({ step, graph }) do
        w.grad = nil
        run(x)
        gradients[i] = w.grad
      end
      close(gradients[1], gradients[2], 1e-12)
    end
  end)

  it("is the batch of vmap, or a size of its examples", function()
    follows(function(x)
      local slopes = moth.vmap(moth.grad(function(row) return (row * row:dot(row)):sin():mean() end))
      return slopes(x), slopes(x:t()), moth.vmap(moth.vmap(moth.exp))(x)
    end, { 4, 7, 1 })
  end)

  it("goes through the gradient of a write to a view", function()
    local slope = moth.grad(function(x)
      local y = x:sin()
      y:slice(2, 2, 3):mul_(x:slice(2, 1, 2))
      y[-1] = x[1]
      return y:square():sum()
    end)
    follows(slope, { 4, 7, 1 })
    local graph, batch = moth.trace(slope, agents(randn(4, 4))), randn(2, 7, 4)
    close(moth.vmap(slope)(batch), moth.vmap(graph)(batch), 1e-12)
    close(slope(batch[1]:t():contiguous():t()), graph(batch[1]:t():contiguous():t()), 1e-12)
  end)

  it("lets transforms around the graph work", function()
    local function f(x) return (x:view({ x:numel() }):cumsum(1) / x:size(1)):sin():sum() end
    local graph, x = moth.trace(f, agents(randn(4, 4))), randn(2, 7, 4)
    close(moth.vmap(moth.grad(f))(x), moth.vmap(moth.grad(graph))(x), 1e-12)
    close(f(x[1]), moth.compile(graph)(x[1]), 1e-12)
  end)

  it("has a name in print, and in a table of inputs", function()
    local graph = moth.trace(
      function(s) return s.x:size(-1) + 1 end,
      { x = moth.dynamic(T({ { 1 } }), { [-1] = "n" }) }
    )
    local lines = { "graph(%1: float32[1,n])", "%2: number = size(%1, 2)", "%3: number = add(%2, 1)", "return %3" }
    assert.equal(table.concat(lines, "\n  "), tostring(graph))
    assert.equal(4, graph({ x = moth.ones({ 1, 3 }) }))
  end)

  it("is confined to its coroutine, and ends with it", function()
    local doubled
    local function start()
      local resume = coroutine.wrap(moth.trace)
      resume(function(x)
        doubled = x * 2
        coroutine.yield()
        return doubled / doubled:size(1)
      end, agents(moth.ones({ 3 })))
      return resume
    end
    local resume = start()
    assert.same({ 3 }, doubled:shape())
    close({ 1, 1 }, resume()(moth.ones({ 2 })))
    start()
    collectgarbage()
    collectgarbage()
    assert.same({ 3 }, doubled:shape())
    assert.is_nil(require("moth.internal.tensor").sizes)
  end)

  it("leaves no trace on plain tensors, also after an error", function()
    local x, kept = randn(3, 4), nil
    raises(function()
      moth.trace(function(t)
        kept = t * 2
        error("stop")
      end, agents(x))
    end, "stop")
    assert.same({ { 3, 4 }, { 3, 4 } }, { x:shape(), kept:shape() })
  end)
end)

describe("a graph with dynamic sizes", function()
  it("checks the other sizes, and that one name has one size", function()
    local graph = moth.trace(moth.add, agents(randn(3, 4)), agents(randn(3, 1)))
    for _, each in ipairs({ graph, helpers.saved_and_loaded(graph) }) do
      raises(function() each(randn(2, 5), randn(2, 1)) end, "input 1 must be float64[agents,4]", "got float64[2,5]")
      raises(function() each(randn(4), randn(2, 1)) end, "input 1 must be float64[agents,4]")
      raises(function() each(randn(2, 4), randn(1, 1)) end, "'agents' is 2 in dimension 1 of input 1, but 1 in")
    end
  end)

  it("broadcasts sizes of two names as the function does, or raises for a gradient", function()
    local a, b = moth.dynamic(randn(3), { "n" }), moth.dynamic(randn(3), { "m" })
    local sum = moth.trace(function(x, y) return (x + y):mean() / (x + y):size(1) end, a, b)
    local slope = moth.trace(moth.grad(function(x, y) return (x * y):sum() end), a, b)
    local one, five = randn(1), randn(5)
    close({ (one + five):mean() / 5, five }, { sum(one, five), slope(five * 2, five) }, 1e-12)
    raises(function() sum(randn(2), five) end, "add", "2", "5")
    raises(function() slope(one, five) end, "graph: the trace took a branch", "dynamic_spec.lua")
  end)

  it("raises where the number of ops, or a rank, would be another", function()
    local rows = moth.trace(function(x) return x:unbind()[2] end, agents(randn(3, 4)))
    raises(function() rows(randn(4, 4)) end, "dynamic_spec.lua", "was traced for 3 parts")
    local squeezed = moth.trace(function(x) return x:squeeze():sum(1) end, agents(randn(3, 4)))
    raises(function() squeezed(randn(1, 4)) end, "must keep its rank")
  end)

  it("raises where a size that seemed fixed is another", function()
    local graph = moth.trace(
      function(x) return x:slice(1, 1, 2):mean(1) / x:slice(1, 1, 2):size(1) end,
      agents(randn(3))
    )
    close(0.75, graph(T({ 1, 2, 9, 9 }, { dtype = "float64" })))
    raises(function() graph(randn(1)) end, "graph: a shape that was {2}", "got 1")
  end)

  it("keeps the answer of a comparison between two sizes, or raises", function()
    local function longer(x, y) return x:size(1) > y:size(1) and x or y end
    local graph = moth.trace(longer, moth.dynamic(randn(3), { "n" }), moth.dynamic(randn(2), { "m" }))
    assert.equal(9, graph(randn(9), randn(1)):size(1))
    raises(function() graph(randn(1), randn(9)) end, "took a branch for 2 < 3")
  end)
end)

describe("a trace with dynamic sizes raises", function()
  local function refuses(fn, ...)
    raises(function() moth.trace(fn, agents(randn(3, 4))) end, "dynamic_spec.lua", ...)
  end

  it("where Lua would keep the example's size", function()
    refuses(function(x) return x:size(1) == 3 end, "cannot compare a number input or a dynamic size")
    refuses(function(x) return x:numel() > 0 end, "cannot compare")
    refuses(function(x) return (math.sqrt(x:size(1))) end, "only in arithmetic and in ops")
    refuses(function(x)
      for _ = 1, x:size(1) do
        x = -x
      end
    end, "only in arithmetic and in ops")
    refuses(function(x) return (x:sum(x:size(1) - 2)) end, "sum", "dynamic size")
  end)

  it("an op's own error, with the example's sizes", function()
    refuses(
      function(x) return (x:narrow(1, 2, x:size(1))) end,
      "narrow: 3 elements from 2 do not fit a dimension of size 3"
    )
    refuses(function(x) return (x:rms_norm({ 3 })) end, "rms_norm", "3x4")
    refuses(function(x) return (x:view({ x:size(1) / 2, -1 })) end, "view", "1.5")
    refuses(function(x) x:clone():requires_grad_():neg():backward() end, "needs a gradient")
  end)

  it("for bad arguments", function()
    local x = randn(3, 4)
    raises(function() moth.dynamic(3, { "n" }) end, "dynamic", "tensor")
    raises(function() moth.dynamic(x, "n") end, "dynamic: the names must be a table")
    raises(function() moth.dynamic(x, { [3] = "n" }) end, "one of the example's 2 dimensions, got 3")
    raises(function() moth.dynamic(x, { n = 1 }) end, "each key")
    raises(function() moth.dynamic(x, { true }) end, "each name must be an identifier")
    raises(function() moth.dynamic(x, { [2] = "a", [-1] = "b" }) end, "dimension 2 is given twice")
    raises(function() moth.trace(moth.neg, moth.dynamic(x, { "n", "n" })) end, "'n' is 3 in one example, but 4")
    raises(function() moth.trace(moth.neg, agents(x))(agents(x)) end, "argument 1 must be float64[agents,4]")
  end)
end)
