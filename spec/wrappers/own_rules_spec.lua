--- A library's derivative is used as it was meant, or that is an error.
local helpers = require("spec.support.helpers")
local moth = require("moth")

local close, raises, T = helpers.close, helpers.raises, moth.tensor

local lib

--- Defines the op `own::f`, as a composite or, with a key, as a kernel.
local function define(rule, implementation, options)
  options = options or {}
  lib:def("f(Tensor x" .. (options.arguments or "") .. ") -> Tensor", { tags = options.tags })
  if options.key then lib:impl("f", options.key, implementation) end
  if not options.key then lib:impl("f", implementation) end
  if rule then lib:derivative("f", { x = rule }) end
  return moth.ops.own.f
end

local function identity(x) return x end

local function gradient(fn, values)
  local x = T(values):requires_grad_()
  fn(x):sum():backward()
  return x.grad
end

local function with_library(title, body)
  describe(title, function()
    before_each(function() lib = moth.library("own") end)
    after_each(function() lib:close() end)
    body()
  end)
end

with_library("a straight-through op", function()
  local function pass(self, call) return self:wrap(self:unwrap(call):forward()) end

  it("raises where a wrapper would split it, if a gradient is at stake", function()
    local f, Few = define(identity, moth.round), moth.wrapper({ name = "few", ops = { round = pass } })
    local w = T({ 0.3 }):requires_grad_()
    raises(function() f(Few:wrap(w)) end, "own::f", "lose its own derivative", "give 'few' a handler")
    close({ { 0 }, { 0 } }, { f(Few:wrap(w:detach())).inner, moth.no_grad(f, Few:wrap(w)).inner })
    Few:update({ ops = { ["own::f"] = pass } })
    close({ 1 }, gradient(function(x) return f(Few:wrap(x)).inner end, { 0.3 }))
  end)

  it("raises where a wrapper's handler decomposes it", function()
    local f = define(identity, moth.round)
    local function split(self, call) return call.op.tags.composite and call:decompose() or pass(self, call) end
    local Splitter = moth.wrapper({ name = "splitter", fallback = split })
    raises(function() f(Splitter:wrap(T({ 0.3 }):requires_grad_())) end, "lose its own derivative")
  end)

  it("keeps its rule under a mode that decomposes it, which still sees the parts", function()
    local f, seen = define(identity, moth.round), {}
    local splitter = moth.mode({
      name = "splitter",
      fallback = function(_, call)
        seen[call.op.name] = true
        return call.op.tags.composite and call:decompose() or call:forward()
      end,
    })
    close({ 1 }, moth.with(splitter, gradient, f, { 0.3 }))
    assert.is_true(seen.round)
    close({ 1 }, moth.with(splitter, moth.grad(function(x) return f(x):sum() end), T({ 0.3 })))
    close({ 1 }, moth.grad(function(x) return moth.with(splitter, f, x):sum() end)(T({ 0.3 })))
  end)
end)

with_library("jvp", function()
  local function tangent(f, direction) return (select(2, moth.jvp(f, T({ 1, 2, 3 }), T(direction)))) end

  local NOT_LINEAR = {
    sign = moth.sign,
    square = moth.square,
    relu = moth.relu,
    normalise = function(grad) return grad / grad:norm() end,
    ["normalise, with an epsilon"] = function(grad) return grad / (grad:norm() + 1e-4) end,
    ["normalise, with a large epsilon"] = function(grad) return grad / (grad:norm() + 2) end,
    ["drop small gradients"] = function(grad) return grad * grad:abs():gt(0.4) end,
    ["add a constant"] = function(grad) return grad + 1 end,
  }

  for _, tags in ipairs({ { pointwise = true }, {} }) do
    local kind = tags.pointwise and "pointwise op" or "general op"

    for name, rule in pairs(NOT_LINEAR) do
      it(("raises for a %s whose rule is: %s"):format(kind, name), function()
        local f = define(function(grad) return rule(grad) end, moth.clone, { tags = tags })
        raises(function() tangent(f, { 5, -2, 0.5 }) end, "jvp", "rule")
      end)
    end

    it("is right for a linear rule of a " .. kind, function()
      local f = define(function(grad, out) return moth.where(grad:eq(0), 0, grad * out) end, moth.exp, { tags = tags })
      close(T({ 1, 2, 3 }):exp() * T({ 1e20, 0, -1e-20 }), tangent(f, { 1e20, 0, -1e-20 }))
    end)
  end

  it("raises for a pointwise rule that is only a little off", function()
    local rule
    local f = define(function(grad) return rule(grad) end, moth.clone, { tags = { pointwise = true } })
    for at, each in pairs({ [1.01] = function(grad) return grad:clamp(-1, 1) end, [0.2] = moth.tanh }) do
      rule = each
      raises(function() tangent(f, { at, 0, 0 }) end, "not linear")
    end
  end)

  it("accepts a linear rule in each dtype, and under autocast", function()
    local w = moth.range(1, 9):sin():view({ 3, 3 }) / 8
    local function product(x) return x:matmul(w:to(x:dtype())) end
    local f = define(function(grad) return grad:matmul(w:t():to(grad:dtype())) end, product)
    for _, dtype in ipairs({ "float16", "bfloat16", "float32", "float64" }) do
      local x = T({ { 1, 2, 3 } }, { dtype = dtype })
      close(product(x), select(2, moth.jvp(f, x, x)), 1e-2)
      if x:element_size() == 2 then
        local autocast = require("moth.modes.autocast")({ dtype = dtype })
        close(product(x), select(2, moth.with(autocast, moth.jvp, f, x:to("float32"), x:to("float32"))), 1e-2)
      end
    end
  end)

  it("never gives a clipped tangent", function()
    local function clip(grad) return grad:clamp(-1, 1) end
    close({ 5, -2, 0.5 }, tangent(define(clip, moth.clone), { 5, -2, 0.5 }))
    lib:close()
    lib = moth.library("own")
    local f = define(clip, moth.clone, { tags = { pointwise = true } })
    raises(function() tangent(f, { 5, -2, 0.5 }) end, "own::f is not linear in its gradient")
  end)
end)

with_library("a tensor that an op uses without its being a Tensor argument", function()
  for _, key in ipairs({ "cpu", false }) do
    local kind = key and "a kernel" or "a composite with a rule"

    it("raises in " .. kind .. " if it requires grad", function()
      local w = T({ 3 }):requires_grad_()
      local f = define(identity, function(x) return x * w end, { key = key })
      raises(function() gradient(f, { 2 }) end, "not one of that op's Tensor arguments")
      close({ 6 }, moth.no_grad(f, T({ 2 })))
    end)

    it("raises in " .. kind .. " as an Any argument, and by its pointer", function()
      local w = T({ 3 }):requires_grad_()
      local f = define(
        identity,
        function(x, any) return x * any.w:data()[0] end,
        { key = key, arguments = ", Any any" }
      )
      raises(function() f(T({ 2 }):requires_grad_(), { w = w }) end, "data", "Tensor arguments")
    end)

    it("raises in " .. kind .. " if it belongs to grad or jvp", function()
      local captured
      local f = define(identity, function(x) return x * captured end, { key = key })
      local function loss(x)
        captured = x * 2
        return f(x):sum()
      end
      raises(function() moth.grad(loss)(T({ 2 })) end, "Tensor arguments")
      raises(function() moth.jvp(loss, T({ 2 }), T({ 1 })) end, "Tensor arguments")
    end)

    it("may be used in " .. kind .. " once it is detached, or under no_grad", function()
      local w = T({ 3 }):requires_grad_()
      local f = define(identity, function(x) return moth.no_grad(moth.mul, x * w:detach(), w) end, { key = key })
      close({ 1 }, gradient(f, { 2 }))
    end)
  end

  it("raises too where no argument requires grad", function()
    local w = T({ 3 }):requires_grad_()
    local f = define(identity, function(x) return x * w end, { key = "cpu" })
    raises(function() f(T({ 2 })) end, "Tensor arguments")
  end)

  it("gets its gradient from a composite without a rule", function()
    local w = T({ 3 }):requires_grad_()
    close({ { 3 }, { 2 } }, { gradient(define(nil, function(x) return x * w end), { 2 }), w.grad })
  end)
end)
