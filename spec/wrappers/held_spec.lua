--- Wrappers that declare the tensors which they hold.
local helpers = require("spec.support.helpers")
local moth = require("moth")

local close, nn, raises, T = helpers.close, moth.nn, helpers.raises, moth.tensor

local function expanding(name, tensors, plain)
  local function fallback(self, call)
    return moth.map(call, function(t) return self:is(t) and plain(t) or t end):forward()
  end
  return moth.wrapper({ name = name, tensors = tensors, fallback = fallback })
end

local LowRank = expanding("low_rank", { "u", "v" }, function(t) return t.u:matmul(t.v) end)
local Range = expanding("range", { "low", "high" }, function(t) return (t.low + t.high) / 2 end)
local Coded = expanding("coded", { "scale" }, function(t) return t.inner * t.scale end)

local function low_rank(u, v)
  local shape = u:shape()
  shape[#shape] = v:size(-1)
  return LowRank:new({ shape = shape, dtype = u:dtype(), device = u:device() }, { u = u, v = v, note = "kept" })
end

local function range(low, high) return Range:new({ shape = low:shape() }, { low = low, high = high }) end

local function weight() return low_rank(T({ { 1 }, { 2 } }), T({ { 3, 4, 5 } })) end

describe("a wrapper with `tensors`", function()
  it("is mapped over by vmap, as an argument and as a result", function()
    local x = range(moth.zeros({ 2, 3 }), T({ { 1, 2, 3 }, { 4, 5, 6 } }))
    local y = moth.vmap(function(t) return range(t.low - 1, t.high * t:size(1)) end, -1, 1)(x)
    assert.same({ { 3, 2 }, { { 2, 8 }, { 4, 10 }, { 6, 12 } } }, { y:shape(), y.high:totable() })
    local many, z = low_rank(moth.rand({ 5, 2, 1 }), moth.rand({ 5, 1, 3 })), moth.rand({ 3 })
    close(many:matmul(z), moth.vmap(function(w) return w:matmul(z) end)(many))
    raises(function() moth.vmap(moth.sum)(weight()) end, "dimension 1", "{2, 3}", "{1, 3}")
  end)

  it("gets gradients and tangents of its own kind", function()
    local function loss(w) return w:sum() end
    local slope = moth.grad(loss)(weight())
    assert.same({ { { 12 }, { 12 } }, { { 3, 3, 3 } }, "kept" }, { slope.u:totable(), slope.v:totable(), slope.note })
    local value, tangent = moth.jvp(function(w) return low_rank(w.u * w.u, w.v) end, weight(), weight())
    assert.same({ { { 1 }, { 4 } }, { { 2 }, { 8 } } }, { value.u:totable(), tangent.u:totable() })
    local _, pull_back = moth.vjp(function(t) return range(t, t * 3) end, T({ 1, 2 }))
    close({ 7, 7 }, pull_back(range(T({ 1, 1 }), T({ 2, 2 }))))
    raises(function() pull_back(T({ 1, 1 })) end, "a 'range' tensor")
    for _, jacobian in ipairs({ moth.jacrev, moth.jacfwd }) do
      local rows = jacobian(function(w) return w:sum(2) end)(weight())
      assert.same({ { 2, 2, 3 }, { { { 12 }, { 0 } }, { { 0 }, { 12 } } } }, { rows:shape(), rows.u:totable() })
      close({ { 3 } }, jacobian(function(t) return range(t, t * 3) end)(T({ 1 })).high)
    end
    local each = moth.vmap(moth.grad(loss))(low_rank(moth.ones({ 4, 2, 1 }), moth.ones({ 4, 1, 3 })))
    assert.same({ { 4, 2, 3 }, { 4, 2, 1 } }, { each:shape(), each.u:shape() })
  end)

  it("keeps its integers constant under grad", function()
    local codes = helpers.ints({ 1, 2 })
    local Quantized = expanding("quantized", { "codes", "scale" }, function(t) return t.codes * t.scale end)
    local slope = moth.grad(moth.sum)(Quantized:new({ shape = { 2 } }, { codes = codes, scale = T(0.5) }))
    assert.same({ 3, true }, { slope.scale:item(), slope.codes == codes })
    local function quantized(k) return Quantized:new({ shape = { 2 } }, { codes = codes:clone(), scale = T(k) }) end
    close({ 3, 6 }, select(2, moth.jvp(function(t) return t end, quantized(1), quantized(3))) + 0)
  end)

  it("is the carry, the xs and the output of a scan", function()
    local function step(carry, x)
      local next = range(carry.low + x.low, carry.high + x.high)
      return next, next
    end
    local last, all = moth.scan(step, range(T(0), T(0)), range(T({ 1, 2, 3 }), T({ 2, 4, 6 })))
    assert.same({ 12, { 3 }, { 1, 3, 6 } }, { last.high:item(), all:shape(), all.low:totable() })
  end)

  it("runs its own handlers inside a scan", function()
    local Growing = expanding("growing", { "low", "high" }, function(t) return (t.low + t.high) / 2 end)
    local function make(low, high) return Growing:new({ shape = {} }, { low = low, high = high }) end
    Growing:update({ ops = { mul = function(_, call) return make(call[1].low, call[1].high * call[2]) end } })
    local captured = make(T(1), T(1))
    local last, all = moth.scan(
      function(carry, x) return carry * x, { captured * x, carry:sum() } end,
      captured,
      T({ 2, 3, 4 })
    )
    assert.same({ 24, { 2, 3, 4 }, { 1, 1.5, 3.5 } }, { last.high:item(), all[1].high:totable(), all[2]:totable() })
  end)

  it("is stacked right, or refused, where a part has a lower rank", function()
    local x = T({ { 1, 2 }, { 10, 20 } })
    close(x, moth.vmap(function(row) return Coded:wrap(row / row:amax(), { scale = row:amax() }) end)(x) + 0)
    close({ 6, 60 }, moth.vmap(moth.sum)(Coded:wrap(x, { scale = T(2) })))
    raises(function() moth.vmap(moth.sum)(Coded:wrap(x, { scale = x[1] })) end, "holds one of 1")
    raises(function() moth.scan(moth.add, x[1], Coded:wrap(x, { scale = x[1] })) end, "coded.scale has fewer")
  end)

  it("is a branch of a tree, so that a step by its gradient moves the parts", function()
    local moved = moth.tree.map(function(w, g) return w - 0.25 * g end, weight(), moth.grad(moth.sum)(weight()))
    close({ { -2 }, { -1 } }, moved.u)
    assert.same({ u = 2, v = 3, note = "kept" }, moth.tree.map(function(t) return t:numel() end, weight()))
  end)

  it("has its gradients clipped, and refuses what would reach only one part", function()
    local w = Coded:wrap(T({ 3 }), { scale = T(4) }):requires_grad_()
    w:sum():backward()
    close(5, moth.optim.clip_grad_norm_({ w }, 1))
    close({ 0.8 }, w.inner.grad)
    for _, method in ipairs({ w.backward, w.retain_grad, function(t) t:register_hook(print) end }) do
      raises(function() method(w) end, "holds several")
    end
  end)

  it("keeps its declaration when a reload fails", function()
    local function read() return 'return require("moth").wrapper({ name = "low_rank" })' end
    assert.is_nil((moth.reload(LowRank, "low_rank.lua", { read = read, check = error })))
    assert.is_truthy(moth.tree.held(weight()).u)
  end)

  it("has the gradients of its parts, and an optimizer moves those", function()
    local w = weight():requires_grad_()
    local sgd = moth.optim.SGD({ w }, { lr = 0.25 })
    assert.same({ true, nil }, { w:requires_grad(), w.grad })
    w:sum():backward()
    close({ { 3, 3, 3 } }, w.grad.v)
    sgd:step()
    close({ { -2 }, { -1 } }, w.u)
    w.grad = nil
    assert.is_nil(w.u.grad)
  end)

  it("converts its parts by `to`", function()
    local wide = weight():to("float64")
    assert.same({ "float64", "float64", { 2, 3 } }, { wide:dtype(), wide.v:dtype(), wide:shape() })
    assert.equal("meta", weight():to("meta").u:device())
    assert.same({ { 3, 4, 5 }, { 6, 8, 10 } }, weight():to("int32"):totable())
  end)

  describe("in a module", function()
    local function layer()
      local made = nn.Linear(3, 2, false)
      made.weight = nn.Parameter(weight())
      return nn.Sequential(made)
    end

    it("is listed, saved and loaded by its parts", function()
      local net, other, names = layer(), layer(), {}
      for name, parameter in net:named_parameters() do
        names[#names + 1] = parameter:requires_grad() and name
      end
      assert.same({ "0.weight.u", "0.weight.v" }, names)
      moth.no_grad(moth.mul_, net[1].weight.v, 2)
      other:load_state_dict(net:state_dict())
      close({ 24, 48 }, other(moth.ones({ 3 })))
      close({ 12, 12 }, nn.functional_call(layer(), { ["0.weight.u"] = moth.ones({ 2, 1 }) }, moth.ones({ 3 })))
    end)

    it("follows its parts to another dtype and device", function()
      local net = layer():to("float64")
      assert.equal("float64", net[1].weight:dtype())
      close({ 12, 24 }, net(moth.ones({ 3 }, { dtype = "float64" })))
      net:to("meta"):load_state_dict(layer():state_dict(), { assign = true })
      assert.same({ "cpu", "float32" }, { net[1].weight:device(), net[1].weight:dtype() })
    end)
  end)

  it("is saved by its parts, among which is its inner tensor", function()
    local path = os.tmpname()
    finally(function() return os.remove(path), os.remove(path .. ".npz") end)
    local coded = Coded:wrap(T({ 1, 2 }), { scale = T(3) })
    moth.save(path .. ".npz", { w = coded })
    local loaded = moth.load(path .. ".npz")
    assert.same({ { 1, 2 }, 3 }, { loaded["w.inner"]:totable(), loaded["w.scale"]:item() })
    raises(function() moth.save(path .. ".npz", { w = coded, ["w.scale"] = T(1) }) end, "w.scale")
    raises(function() moth.save(path .. ".npy", coded) end, "several")
  end)
end)

describe("a wrapper that holds tensors without declaring them", function()
  it("is refused where they would be lost", function()
    for _, declared in ipairs({ {}, { "other" } }) do
      local t = expanding("careless", declared):wrap(T({ 1, 2 }), { extras = { T(3) } })
      local layer = nn.Linear(2, 1)
      layer.weight = t
      for _, attempt in ipairs({
        function() moth.vmap(moth.sum)(t) end,
        function() moth.grad(moth.sum)({ t }) end,
        function() moth.jvp(moth.sum, t, t) end,
        function() moth.scan(moth.neg, t, 2) end,
        function() moth.optim.SGD({ t }, { lr = 1 }) end,
        function() layer:parameters() end,
      }) do
        raises(attempt, "'careless'", "'extras'", "`tensors`")
      end
    end
    raises(function() moth.vmap(moth.sum)(helpers.forwarding_wrapper("outer"):wrap(weight())) end, "'inner'")
  end)

  it("counts as one tensor with `tensors = false`", function()
    local Whole = expanding("whole", false, function(t) return t.inner * t.scale end)
    close({ 6, 12 }, moth.grad(function(t) return t:square():sum() end)(Whole:wrap(T({ 1, 2 }), { scale = T(3) })))
  end)
end)
