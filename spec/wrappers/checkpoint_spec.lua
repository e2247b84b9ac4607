local helpers = require("spec.support.helpers")
local moth = require("moth")

local checkpoint, close, raises, T, nn = moth.checkpoint, helpers.close, helpers.raises, moth.tensor, moth.nn

local function plainly(fn, ...) return fn(...) end

describe("checkpoint", function()
  it("runs its function once more, and passes all values through", function()
    local calls, w = 0, T({ 1, 2 }):requires_grad_()
    local function f(given, nothing, power)
      calls = calls + 1
      return (given.x * w):pow(power):sin(), nothing, "word"
    end
    local y, nothing, word = checkpoint(f, { x = T({ 0, 1 }) }, nil, 2)
    assert.same({ 1, nil, "word" }, { calls, nothing, word })
    y:sum():backward({ retain_graph = true })
    y:sum():backward()
    close({ 2, { 0, 8 * math.cos(4) } }, { calls, w.grad })
    raises(function() checkpoint(w) end, "checkpoint", "a function")
  end)

  it("holds none of the function's activations", function()
    local w = moth.ones({ 1e4 }):requires_grad_()
    collectgarbage()
    collectgarbage()
    local before = moth.memory().bytes
    local y = checkpoint(function() return w:sin():sin():sin():sin():sum() end)
    collectgarbage()
    collectgarbage()
    assert.is_true(moth.memory().bytes - before < 4000 and y:requires_grad())
  end)

  local function gradients_by(run, around)
    moth.seed(1)
    local stream, x = moth.generator(2), moth.randn({ 6, 4 })
    local inner = nn.Sequential(nn.ReLU(true), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Tanh())
    local last = nn.Linear(4, 4)
    local function block(h) return last(run(inner, h * 1)):dropout(0.3, { generator = stream }):sin() end
    moth.scope(function()
      local loss = around(function() return run(block, run(block, x)):square():sum() end)
      loss:backward()
    end)
    local state = inner:state_dict()
    return { inner[2].weight.grad, last.bias.grad, state, moth.rand({ 1 }), moth.rand({ 1 }, { generator = stream }) }
  end

  for name, around in pairs({
    alone = plainly,
    ["in a scope that has ended"] = moth.scope,
    ["under autocast"] = function(fn) return moth.with(require("moth.modes.autocast")(), fn) end,
    ["under a mode that changes results"] = function(fn)
      return moth.with(moth.mode({ name = "m", ops = { tanh = function(_, call) return call[1]:cos() end } }), fn)
    end,
  }) do
    it(
      "nests, draws the same numbers, and updates statistics once, " .. name,
      function() close(gradients_by(plainly, around), gradients_by(checkpoint, around), 0) end
    )
  end

  it("has higher derivatives, and works under vmap and a trace", function()
    local function f(x)
      return checkpoint(function(v) return (v * x):sin() end, x):sum()
    end
    local x = T({ 0.5, 1 })
    local slope = 2 * x * (x * x):cos()
    close(2 * (x * x):cos() - 4 * x * x * (x * x):sin(), moth.hessian(f)(x):diagonal())
    close(
      { slope, slope, slope },
      { moth.vmap(moth.grad(f))(x), moth.jacfwd(f)(x), moth.trace(moth.grad(f), x * 2)(x) }
    )
  end)

  it("is right if an argument is overwritten afterwards", function()
    local w = T({ 1, 2 }):requires_grad_()
    local function f(v)
      local x = v * 1
      return x:add_(checkpoint(moth.square, x)):sum()
    end
    f(w):backward()
    close({ { 3, 5 }, { 3, 5 } }, { w.grad, moth.grad(f)(T({ 1, 2 })) })
  end)

  it("is right if the function writes an argument that it is given twice", function()
    local w = T({ 1, 2 }):requires_grad_()
    local x = w * 1
    checkpoint(function(a, b) return a:mul_(2) * b end, x, x):sum():backward()
    close({ 8, 16 }, w.grad)
  end)

  it("is right for a captured tensor that the function adds to, and for 16-bit statistics", function()
    local function gradient(run)
      moth.seed(1)
      local w, total = moth.randn({ 4, 2 }):requires_grad_(), moth.ones({ 4, 2 })
      local norm = nn.BatchNorm1d(2, { dtype = "bfloat16" })
      local function step() return norm((total:sin() * total:add_(w):sin()):to("bfloat16")):square()[1]:sum() end
      moth.add(run(step), run(step)):backward()
      return { w.grad, total:detach(), norm.running_mean }
    end
    close(gradient(plainly), gradient(checkpoint), 0)
  end)

  it("runs again with the tensors of a functional_call", function()
    local Net = nn.Module:extend("Net")
    function Net:init() self.layer = nn.Linear(2, 3) end
    function Net:forward(x, run)
      return run(function(v) return self.layer(v):softmax(-1) end, x)[1]
    end
    local net, given = Net(), { ["layer.weight"] = moth.randn({ 3, 2 }) }
    local gradient = moth.grad(function(p, run) return nn.functional_call(net, p, T({ 1, 2 }), run) end)
    close(gradient(given, plainly), gradient(given, checkpoint))
  end)

  it("keeps what the function captures from a scope, and frees nothing that it stores", function()
    local w, stored = T({ 1, 2 }):requires_grad_(), nil
    moth
      .scope(function()
        local factor = T({ 3, 4 })
        return checkpoint(function()
          stored = w * factor
          return stored:square():sum()
        end)
      end)
      :backward()
    close({ { 18, 64 }, { 3, 8 } }, { w.grad, stored })
  end)

  it("holds one region at a time of a graph that is retained", function()
    local y = moth.ones({ 1e4 }):requires_grad_()
    for _ = 1, 10 do
      y = checkpoint(function(v) return v:sin():sin():sin():sin() end, y)
    end
    collectgarbage()
    collectgarbage()
    local before = moth.memory().bytes
    y:sum():backward({ retain_graph = true })
    for _ = 1, 3 do
      collectgarbage()
    end
    assert.is_true(moth.memory().bytes - before < 6 * 4e4)
  end)

  it("draws the same numbers although others draw while it waits, and leaves theirs alone", function()
    local yielding =
      moth.mode({ name = "yielding", fallback = function(_, call) return coroutine.yield() or call:forward() end })
    local w, seen, noise = moth.ones({ 8 }):requires_grad_(), {}, nil
    local job = coroutine.create(function()
      moth.with(yielding, function()
        noise = checkpoint(function() return w * moth.rand({ 8 }) * moth.rand({ 8 }) end)
        noise:sum():backward()
      end)
    end)
    while coroutine.status(job) ~= "dead" do
      assert(coroutine.resume(job))
      local number = moth.rand({}, { dtype = "float64" }):item()
      assert.is_nil(seen[number])
      seen[number] = true
    end
    close(noise, w.grad)
  end)

  it("raises if the function computes something else the second time", function()
    local w, factor, layer = T({ 1, 2 }):requires_grad_(), 2, nn.Dropout(0.5)
    for _, change in ipairs({
      function() factor = 3 end,
      function() w:detach():add_(1) end,
      function() layer:eval() end,
    }) do
      local loss = checkpoint(function() return (w * factor):sin() + layer(w) end):sum()
      change()
      raises(function() loss:backward() end, "checkpoint", "has changed")
    end
    local shift = 1
    local loss = checkpoint(function() return w:roll({ shift }):softmax(1) end)[1]
    shift = 0
    raises(function() loss:backward() end, "checkpoint", "has changed")
    assert.is_nil(w.grad)
  end)

  it("leaves alone what other coroutines record while it waits", function()
    local w = T({ 1, 2 }):requires_grad_()
    local job = coroutine.wrap(function()
      checkpoint(function()
          local y = w:square()
          coroutine.yield()
          return y
        end)
        :sum()
        :backward()
    end)
    job()
    local loss = w:square():sum()
    job()
    job()
    loss:backward()
    close({ 4, 8 }, w.grad)
  end)
end)
