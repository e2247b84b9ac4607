--- Hooks on tensors and on modules, and retain_grad.
local helpers = require("spec.support.helpers")
local moth = require("moth")

local close, raises, T, nn = helpers.close, helpers.raises, moth.tensor, moth.nn

describe("a tensor's hook", function()
  local x
  before_each(function() x = T({ 1, 2 }):requires_grad_() end)

  it("gets the whole gradient once, after the hooks before it, until it is removed", function()
    local seen, y = {}, x * 1
    local first = y:register_hook(function(grad) return grad * 10 end)
    y:register_hook(function(grad) table.insert(seen, grad:totable()) end)
    local loss = (y + y * 2):sum()
    loss:backward({ retain_graph = true })
    first:remove()
    first:remove()
    loss:backward()
    close({ { { 30, 30 }, { 3, 3 } }, { 33, 33 } }, { seen, x.grad })
  end)

  it("may write its gradient, which others do not share", function()
    local other = T({ 1, 2 }):requires_grad_()
    x:register_hook(function(grad) grad:zero_() end)
    moth.add(x, other):sum():backward()
    close({ { 0, 0 }, { 1, 1 } }, { x.grad, other.grad })
  end)

  it("may keep a large gradient, remove itself, and run another pass", function()
    local w, kept, handle = moth.ones({ 1e5 }):requires_grad_(), nil, nil
    local y = w * 2
    handle = y:register_hook(function(grad)
      kept = grad
      handle:remove()
      moth.with(moth.key("autograd"), function() x:sum():backward() end)
    end)
    moth.add(y * 3, x[1]):sum():backward()
    close({ 3e5, 6e5, { 1e5 + 1, 1 } }, { kept:sum(), w.grad:sum(), x.grad })
  end)

  it("works on one of several results, inside grad, and through a wrapper", function()
    local function f(v)
      local values = v:sort()
      values:register_hook(function(grad) return grad * 5 end)
      return (values * values):sum()
    end
    close({ 10, 20 }, moth.grad(f)(T({ 1, 2 })))
    close({ { 10, 20 } }, moth.vmap(moth.grad(f))(T({ { 1, 2 } })))
    f(helpers.forwarding_wrapper("w"):wrap(x)):backward()
    close({ 10, 20 }, x.grad)
  end)

  it("gets and gives named gradients", function()
    local named = require("moth.wrappers.named"):wrap(x, { names = { "C" } })
    named:register_hook(function(grad) return grad * grad:sum("C") end)
    named:sum("C"):backward()
    close({ { 2, 2 }, { "C" }, true }, { x.grad, named.grad.names, x.grad.names == nil })
  end)

  it("keeps a trace from being called, which would leave the hook out", function()
    local graph = moth.trace(function(v) return (v * 2):register_hook(moth.neg) and v end, x)
    raises(function() graph(x) end, "registers a hook")
  end)

  it("stays on a parameter that is frozen for a time, or converted", function()
    local layer = nn.Linear(1, 1)
    layer.bias:register_hook(moth.neg)
    layer:requires_grad_(false):requires_grad_():to("float64")
    layer.bias:sum():backward()
    close({ -1 }, layer.bias.grad)
  end)

  it("is refused where it makes no sense", function()
    raises(function() T(1):register_hook(moth.neg) end, "register_hook", "does not require grad")
    raises(function() x:register_hook(3) end, "register_hook", "a function")
    x:register_hook(moth.sum)
    raises(
      function() x:sum():backward() end,
      "a hook must return nothing, or a gradient of float32 {2} on cpu, got float32 {}"
    )
    assert.is_nil(x.grad)
  end)
end)

describe("retain_grad", function()
  it("adds to .grad of a result, also after a write to it or to its base", function()
    local x = T({ 1, 2 }):requires_grad_():retain_grad()
    local y = (x * 1):retain_grad()
    local first = y[1]:retain_grad()
    y:mul_(3)
    local loss = y:square():sum() + first
    loss:backward({ retain_graph = true })
    loss:backward()
    close({ { 14, 24 }, 2, { 42, 72 } }, { y.grad, first.grad, x.grad })
    raises(function() T(1):retain_grad() end, "retain_grad", "does not require grad")
  end)
end)

describe("a module's hooks", function()
  local Pair = nn.Module:extend("Pair")
  function Pair.forward(_, a, b) return a + b, a - b end

  it("see and may replace the arguments and the results", function()
    local pair, seen = Pair(), nil
    local before = pair:register_forward_pre_hook(function(_, inputs) return { inputs[2], inputs[1] } end)
    pair:register_forward_pre_hook(function(_, inputs) return inputs[1] * 10, inputs[2] end)
    local after = pair:register_forward_hook(function(module, inputs, sum, difference)
      seen = { module == pair, inputs[1], inputs[2], inputs.n }
      return difference, sum
    end)
    close({ 19, 21 }, { pair(T(1), T(2)) })
    close({ true, 20, 1, 2 }, seen)
    before:remove()
    after:remove()
    close({ 12, 8 }, { pair(T(1), T(2)) })
    raises(function() pair:register_forward_hook() end, "register_forward_hook", "a function")
  end)

  it("may replace an argument that is a table", function()
    local pair = Pair()
    function pair.forward(_, given) return given.x end
    pair:register_forward_pre_hook(function() return { x = T(5) } end)
    close(5, pair({ x = T(1) }))
  end)

  it("run in each call of a compiled function", function()
    local model, calls = nn.Sequential(nn.ReLU()), 0
    local compiled = moth.compile(model)
    compiled(T({ 1 }))
    local handle = model[1]:register_forward_hook(function() calls = calls + 1 end)
    for _ = 1, 4 do
      compiled(T({ 1 }))
    end
    handle:remove()
    close({ { 1 }, 4 }, { compiled(T({ 1 })), calls })
  end)
end)

describe("a method of a tensor inside grad", function()
  it("is the ordinary one for any other tensor", function()
    moth.grad(function(x)
      assert.is_false(x.requires_grad(T(1)))
      raises(function() x.register_hook(T(1), print) end, "the tensor does not require grad")
      raises(function() x.register_hook(print) end, "register_hook")
      return x
    end)(T(2))
  end)
end)
