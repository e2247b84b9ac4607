local helpers = require("spec.support.helpers")
local moth = require("moth")
local named = require("moth.wrappers.named")
local nested = require("moth.wrappers.nested")

local T, close, raises = moth.tensor, helpers.close, helpers.raises

local ROWS = { T({ { 1, 2 } }), T({ { 3, -4 }, { 5, 6 }, { 0, 1 } }) }

local function batch() return nested:from(ROWS) end

local function matrix() return named:wrap(T({ { 1, 2, 3 }, { 4, 5, 6 } }), { names = { "N", "C" } }) end

--- Of a weight and a batch, and made of ops that would go wrong if they counted padding.
local function loss(weight, x)
  local hidden = (x:linear(weight) + weight[1]):tanh()
  return (hidden:softmax(2) * moth.attention(hidden, hidden, x)):mean(2):sum() + hidden:var(2, false):sum()
end

local function looped(weight) return loss(weight, ROWS[1]:unsqueeze(1)) + loss(weight, ROWS[2]:unsqueeze(1)) end

local WEIGHT = T({ { 0.1, -0.2 }, { 0.3, 0.1 } })

describe("names on a nested tensor", function()
  it("stand for its dimensions, the ragged one too", function()
    local x = named:wrap(batch(), { names = { "N", "L", "C" } })
    assert.same({ { 2, "ragged", 2 }, 8, 6 }, { x:shape(), x:numel(), x:get(2, 2, 2) })
    assert.same({ "N", "C" }, x:mean("L").names)
    close(batch():mean(2), x:mean("L"))
    close(batch():transpose(2, 3):to_padded(), x:align_to({ "N", "C", "L" }):rename():to_padded())
    assert.same(
      { "N", "L", false, false },
      x:unflatten("C", { { false, 2 }, { false, 1 } }):view({ 2, -1, 1, 2 }).names
    )
    assert.matches('^named%(nested%({tensor.*names={"N", "L", "C"}%)$', tostring(x))
  end)

  it("come from named rows, or a named operand", function()
    local rows = named:wrap(ROWS, { names = { "L", "C" } })
    assert.same({ false, "L", "C" }, nested:from(rows).names)
    close(batch():sum(2), nested:from(rows):sum("L"))
    close({ 1, 9 }, nested:from_padded(matrix(), { 1, 2 }):sum("C"))
    local sum = batch() + named:wrap(T({ 10, 20 }), { names = { "C" } })
    assert.same({ false, false, "C" }, sum.names)
    close({ { 11, 22 } }, sum[1])
    local gains = named:wrap(T({ { { 1 } }, { { 1.5 } } }), { names = { "N", false, false } })
    local gradient = moth.grad(function(x) return (x * gains):mean(2):amax("N"):sum() end)(batch())
    close({ { 0, 1 } }, gradient[1])
    close({ { 3, 4 } }, batch():add_(gains + 1)[1])
  end)
end)

describe("a mode that splits composites", function()
  local function splitter(log)
    local function note(_, call)
      log[#log + 1] = call[1]:ndim()
      return call:forward()
    end
    return moth.mode({ name = "splitter", ops = { matmul = note } })
  end

  it("gets the parts of the ops on a nested tensor's values", function()
    local log = {}
    close(batch():linear(WEIGHT, WEIGHT[1]), moth.with(splitter(log), moth.linear, batch(), WEIGHT, WEIGHT[1]))
    assert.same({ 2 }, log)
    close(looped(WEIGHT), moth.with(splitter({}), loss, WEIGHT, batch()))
    close(batch() * 0, moth.with(splitter({}), moth.zero_, batch()))
    raises(function() moth.with(splitter({}), moth.flip, batch(), 2) end, "flip", "ragged")
  end)

  it("leaves the names as they would be", function()
    local result = moth.with(splitter({}), function() return matrix():transpose("N", "C"):flatten(2):zeros_like() end)
    assert.same({ "C", "N" }, result.names)
  end)
end)

describe("a wrapper around a nested tensor", function()
  local Split = moth.wrapper({
    name = "split",
    fallback = function(self, call)
      return call.op.tags.composite and call:decompose() or self:wrap(self:unwrap(call):forward())
    end,
  })
  local Forward = helpers.forwarding_wrapper("forward")

  it("has its shape, so that no composite counts the padding", function()
    local x = Split:wrap(Forward:wrap(batch()))
    assert.same({ { 2, "ragged", 2 }, 8, 2 }, { x:shape(), x:numel(), x:size(3) })
    close(batch():mean(), x:mean())
    close(batch():var(3), x:var(3))
    for _, op in ipairs({ x.size, moth.mean, moth.flip }) do
      raises(function() op(x, 2) end, "wrappers_together_spec.lua", "ragged")
    end
  end)

  it("is told when a decomposition needs the ragged size", function()
    local x = Split:wrap(batch())
    raises(function() x:flatten(2) end, "wrappers_together_spec.lua", "flatten", "ragged", "forward")
    raises(function() x:pad({ 0, 0, 1, 1 }) end, "pad", "ragged")
    raises(function() moth.kron(WEIGHT, x) end, "kron", "ragged")
    raises(function() x:flatten(7) end, "flatten", "out of range")
  end)

  it("is refused by the transforms", function()
    local x = Forward:wrap(batch())
    raises(function() moth.vmap(moth.mean)(x) end, "vmap", "ragged")
    raises(function()
      moth.grad(function(bias) return (x + bias):sum() end)(WEIGHT[1])
    end, "ragged")
    raises(function()
      moth.grad(function(t) return t:sum("N"):sum() end)(Forward:wrap(matrix()))
    end, '"N"', "give its number")
  end)
end)

describe("batch_norm, unless it is training,", function()
  it("writes no statistics under any layer", function()
    local mean, variance, x = T({ 0, 0 }), T({ 1, 1 }), moth.ones({ 1, 2 })
    local function normed(input, weight) return moth.batch_norm(input, mean, variance, weight):sum() end
    normed(x:clone():requires_grad_())
    moth.grad(normed)(x)
    close({ 3, 7 }, moth.vmap(normed, { false, 1 })(named:wrap(x), T({ { 1, 2 }, { 3, 4 } })))
    assert.same({ 0, 0 }, { mean:version(), variance:version() })
  end)
end)

describe("a method of a named or nested tensor", function()
  it("raises if it is called on another tensor, as a lazy one's does", function()
    local x, lazy = T({ 1 }), require("moth.wrappers.lazy")
    for kind, t in pairs({ named = named:wrap(x), nested = batch(), lazy = lazy:wrap(x) }) do
      raises(function() t.version(x) end, "wrappers_together_spec.lua", "version: call it on a " .. kind .. " tensor")
    end
    raises(function() named:new({ shape = { 1 } }):get(1) end, "get: call it on a named tensor, as named:wrap makes")
  end)

  it("says so if it is called with a dot", function()
    raises(function() batch().to_padded(0) end, "to_padded", "with a colon")
    raises(function() matrix().align_to({ "C", "N" }) end, "align_to", "with a colon")
  end)
end)

describe("backward", function()
  it("gives all the gradient of a row's infinite extreme to the row", function()
    for sign, op in pairs({ [-1] = moth.amax, [1] = moth.amin }) do
      local x = nested:from({ T({ math.huge, math.huge }) * sign, T({ 1, 1, 1, 1 }) }):requires_grad_()
      local extremes = op(x, 2)
      extremes:sum():backward()
      close({ { sign * math.huge, 1 }, { { 0.5, 0.5 }, { 0.25, 0.25, 0.25, 0.25 } } }, { extremes, x.grad })
    end
  end)

  it("gives a gradient of the tensor's own kind, and takes one", function()
    local x, y = batch():requires_grad_(), matrix():requires_grad_()
    x:square():backward(batch())
    close(2 * batch():square(), x.grad)
    y:sum("C"):sum():backward()
    assert.same({ "N", "C" }, y.grad.names)
    moth.optim.SGD({ x }, { lr = 0.5 }):step()
    close(batch() - batch():square(), x)
  end)
end)

describe("grad and jvp", function()
  it("differentiate through a nested tensor that is captured", function()
    close(moth.grad(looped)(WEIGHT), moth.grad(loss)(WEIGHT, batch()))
    local function of_batch(weight) return loss(weight, batch()) end
    close({ moth.jvp(looped, WEIGHT, WEIGHT) }, { moth.jvp(of_batch, WEIGHT, WEIGHT) })
    local function second(f)
      return moth.grad(function(weight) return moth.grad(f)(weight):square():sum() end)(WEIGHT)
    end
    close(second(looped), second(of_batch), 1e-4)
  end)

  it("differentiate by a nested or a named tensor", function()
    local gradient = moth.grad(function(x) return x:mean(2):sum() end)(batch())
    close({ { { 1, 1 } }, { { 1 / 3, 1 / 3 }, { 1 / 3, 1 / 3 }, { 1 / 3, 1 / 3 } } }, gradient)
    gradient = moth.grad(function(x) return x:align_to({ "C", "N" }):amax("C"):sum() end)(matrix())
    assert.same({ { "N", "C" }, { { 0, 0, 1 }, { 0, 0, 1 } } }, { gradient.names, gradient:totable() })
    close(2 * batch():square(), select(2, moth.jvp(moth.square, batch(), batch())))
  end)
end)

describe("vmap", function()
  it("maps over a named tensor, whose examples keep the other names", function()
    local result = moth.vmap(function(row) return row / row:sum("C") end)(matrix())
    assert.same({ false, "C" }, result.names)
    close(matrix():normalize(1, "C"), result)
    raises(function()
      moth.vmap(function(row) return row:sum("N") end)(matrix())
    end, 'no dimension "N"')
  end)

  it("takes a nested tensor that is captured", function()
    local weights, x = moth.stack({ WEIGHT, -2 * WEIGHT }), batch()
    close({ looped(weights[1]), looped(weights[2]) }, moth.vmap(function(weight) return loss(weight, x) end)(weights))
    close(moth.vmap(moth.grad(looped))(weights), moth.vmap(moth.grad(loss), { 1, false })(weights, x))
  end)

  it("refuses to map over a nested tensor, or to stack such", function()
    raises(function() moth.vmap(moth.mean)(batch()) end, "vmap", "ragged")
    raises(function()
      moth.vmap(function(factor) return batch() * factor end)(T({ 1, 2 }))
    end, "vmap", "ragged")
  end)
end)

describe("the samples of every op", function()
  --- The ops of a report's list that do not say that they lack a rule.
  local function unexcused(list, transform)
    local found = {}
    for _, name in ipairs(list) do
      found[#found + 1] = not (moth.op(name):rule("lacks") or ""):find(transform) and name or nil
    end
    return found
  end

  it("agree on tensors whose names are all false, so that each rule gives one name for each dimension", function()
    local report = moth.testing.check_wrapper(named, { gradients = false })
    assert.same({ {}, { "resize_", "resize_as_" } }, { report.wrong, report.unsupported }, tostring(report))
  end)

  it("take a name on the last dimension, unless the op says that it lacks a rule", function()
    local report = moth.testing.check_wrapper(named, {
      gradients = false,
      wrap = function(t) return t:ndim() > 0 and named:wrap(t, { names = { "...", "last" } }) or nil end,
    })
    local without_rule = {}
    for _, name in ipairs(report.unsupported) do
      without_rule[#without_rule + 1] = report.reasons[name]:find("does not support names, and got") and name or nil
    end
    assert.same({ {}, {} }, { report.wrong, unexcused(without_rule, "named") }, tostring(report))
    assert.is_true(#without_rule > 10 and #report.agree > 150)
  end)

  it("agree on nested tensors of equal rows, or are refused for their shapes, unless the op lacks a rule", function()
    local without_rule = {}
    local function wrap(t)
      if t:ndim() < 2 or t:size(1) == 0 then return nil end
      return nested:from_padded(t, moth.full({ t:size(1) }, t:size(2)))
    end
    local options = { gradients = false, wrap = wrap, unwrap = function(t) return t:to_padded() end }
    local report = moth.testing.check_wrapper(nested, options)
    for _, name in ipairs(report.unsupported) do
      without_rule[#without_rule + 1] = report.reasons[name]:find(name .. ": it does not support nested") and name
        or nil
    end
    assert.same({ {}, {} }, { report.wrong, unexcused(without_rule, "nested") }, tostring(report))
    assert.is_true(#without_rule > 10 and #report.agree > 80)
    assert.matches(" assert_all .* exp .* flatten .* index_select ", table.concat(report.agree, " "))
  end)
end)

describe("built-in modes and lazy tensors", function()
  it("leave the results as they are", function()
    local wanted = { looped(WEIGHT), { 6, 15 } }
    local function program() return { loss(WEIGHT, batch()), matrix():sum("C") } end
    for _, name in ipairs({ "flops", "nan", "profile", "autocast" }) do
      close(wanted, moth.with(require("moth.modes." .. name)(), program), name == "autocast" and 0.02 or 1e-5)
    end
    close(wanted, moth.with(require("moth.wrappers.lazy"), program))
    local compiled = moth.compile(function(weight) return loss(weight, batch()) end)
    compiled(-WEIGHT)
    close(wanted[1], compiled(WEIGHT))
  end)
end)

describe("the units example", function()
  it("works out units, also of a gradient, and refuses to add unlike ones", function()
    local output, status = helpers.launch({ "examples/units.lua" })
    assert.equal(0, status, output)
    assert.matches("velocity\ttensor({3., 4.}) m s^-1\nenergy\ttensor(25.) kg m^2 s^-2\n", output, 1, true)
    assert.matches("momentum\ttensor({6., 8.}) kg m s^-1\n", output, 1, true)
    assert.matches("add: expected m, got s", output, 1, true)
  end)
end)

describe("a composite with a derivative of its own", function()
  local lib, snap
  setup(function()
    lib = moth.library("snapping")
    lib:def("snap(Tensor x) -> Tensor")
    lib:impl("snap", function(x) return x:round() end)
    lib:derivative("snap", { x = function(grad) return grad * 7 end })
    snap = moth.ops.snapping.snap
  end)
  teardown(function() lib:close() end)

  it("keeps it under a mode that gets its parts", function()
    local mode = moth.mode({ name = "flooring", ops = { round = function(_, call) return call[1]:floor() end } })
    local outer = moth.mode({ name = "shifting", ops = { floor = function(_, call) return call:forward() + 10 end } })
    local function f(x) return moth.with(outer, moth.with, mode, snap, x) - 10 end
    local x = T(1.75):requires_grad_()
    f(x):backward()
    close({ 1, 1, 7 }, { f(x:detach()), f(x), x.grad })
    close({ 1, 7 }, { moth.value_and_grad(f)(T(1.75)) })
    close({ 1, 7 }, { moth.jvp(f, T(1.75), T(1)) })
    close({ { 1, 2 }, { 7, 7 } }, { moth.with(mode, moth.vmap(moth.value_and_grad(snap)), T({ 1.75, 2.75 })) })
  end)

  it("keeps it on named and nested tensors, or is refused", function()
    close(7, moth.grad(snap)(named:wrap(T(1.75))))
    raises(function() snap(matrix()) end, "does not support names")
    raises(function() snap(batch()) end, "does not support nested")
  end)
end)
