local helpers = require("spec.support.helpers")
local moth = require("moth")

local close, raises, ints, tensor = helpers.close, helpers.raises, helpers.ints, moth.tensor

local function shares(samples, classes) return samples:one_hot(classes):to("float64"):mean(1) end

describe("a generator", function()
  local halves = moth.full({ 40 }, 0.5)
  local ARGUMENTS = {
    rand = { { 40 } },
    randn = { { 40 } },
    randint = { 1, 100, { 40 } },
    randperm = { 40 },
    rand_like = { halves },
    randn_like = { halves },
    bernoulli = { halves },
    dropout = { halves },
    multinomial = { halves, 20 },
  }

  local function draw(name, generator)
    local args = { unpack(ARGUMENTS[name]) }
    args[#args + 1] = { generator = generator }
    return moth[name](unpack(args))
  end

  for name in pairs(ARGUMENTS) do
    it("is all that " .. name .. " draws from, under a mode or a wrapper too", function()
      moth.seed(5)
      local first, second = draw(name), draw(name)
      local default_state, generator = moth.default_generator:get_state(), moth.generator(5)
      assert.is_false(first:equal(second))
      assert.is_true(draw(name, generator):equal(first))
      assert.is_true(moth.with(helpers.spy("spy", {}), draw, name, generator):equal(second))
      assert.is_true(moth.with(helpers.forwarding_wrapper("outer"), draw, name, moth.generator(5)):equal(first))
      assert.is_true(moth.default_generator:get_state():equal(default_state))
    end)
  end

  it("goes on from a state that it or another gave", function()
    for _, generator in ipairs({ moth.generator(-2 ^ 53), moth.default_generator:manual_seed(9) }) do
      draw("randn", generator)
      local state, expected = generator:get_state(), draw("randn", generator)
      local other = moth.generator(0):set_state(state)
      assert.is_true(draw("randn", other):equal(expected))
      assert.is_true(draw("randn", generator:set_state(state)):equal(expected))
      assert.equal(generator:initial_seed(), other:initial_seed())
    end
    assert.equal("generator: seed 9, position 80", tostring(moth.default_generator))
  end)

  it("is a type in a library's schemas", function()
    local lib = moth.library("dice")
    finally(function() lib:close() end)
    lib:def("throw(Generator generator) -> (Tensor, Generator)")
    lib:impl("throw", function(generator) return draw("randint", generator), generator end)
    local generator = moth.generator(3)
    local thrown, returned = moth.ops.dice.throw(generator)
    assert.equal(generator, returned)
    assert.is_true(thrown:equal(draw("randint", moth.generator(3))))
  end)

  it("refuses what is not one, and a bad seed or state", function()
    raises(function() draw("rand", 7) end, "rand: argument 'generator' must be Generator?, got 7")
    raises(function() draw("rand", io.stdout) end, "got a userdata")
    raises(function() moth.generator(0.5) end, "generator: the seed must be an integer, got 0.5")
    raises(function() moth.generator(1).get_state() end, "get_state: call it on a generator, with a colon")
    for _, state in ipairs({ 7, tensor({ 1, 2 }), ints({ 1 }), ints({ 1, -1 }) }) do
      raises(function() moth.generator(1):set_state(state) end, "set_state: the state must be the two int64")
    end
  end)
end)

describe("the random composites", function()
  before_each(function() moth.seed(1) end)

  it("bernoulli gives 1 with each probability, finer than a narrow dtype could draw it", function()
    local p = tensor({ 0, 2 ^ -12, 0.25, 1 }, { dtype = "bfloat16" })
    local samples = p:expand({ 40000, 4 }):bernoulli()
    local counts = samples:sum(1, { dtype = "float64" }):totable()
    assert.same({ "bfloat16", 0, 40000 }, { samples:dtype(), counts[1], counts[4] })
    assert.near(10, counts[2], 9)
    assert.near(10000, counts[3], 300)
  end)

  it("bernoulli refuses what is no probability", function()
    for _, p in ipairs({ -0.1, 1.1, 0 / 0 }) do
      raises(function() tensor({ 0.5, p }):bernoulli() end, "bernoulli: each probability must be from 0 to 1")
    end
  end)

  it("dropout zeroes a share and scales the rest, and the gradient likewise", function()
    local x = moth.ones({ 20000 }):requires_grad_()
    local y = x:dropout(0.75)
    y:sum():backward()
    assert.is_true(y:eq(0):logical_or(y:eq(4)):all():item() and x.grad:equal(y))
    assert.near(1, y:mean():item(), 0.04)
    close({ 0, 0 }, tensor({ 1, 2 }):dropout(1))
    raises(function() x:dropout(1.5, false) end, "dropout: p must be from 0 to 1, got 1.5")
    raises(function() ints({ 1 }):dropout() end, "dropout: needs a float dtype")
  end)

  it("dropout draws and changes nothing outside training", function()
    close({ 1, 2 }, tensor({ 1, 2 }):dropout(0.5, false))
    close({ 1, 0 }, moth.default_generator:get_state())
  end)

  it("dropout passes the gradient on where it returns its argument, under a mode or a wrapper too", function()
    local x, outer = tensor({ 1, 2 }):requires_grad_(), helpers.forwarding_wrapper("outer")
    x:dropout(0.5, false):sum():backward()
    moth.with(helpers.spy("spy", {}), moth.dropout, x, 0):sum():backward()
    outer:wrap(x):dropout(0):sum():backward()
    close({ 3, 3 }, x.grad)
  end)

  it("multinomial draws by each row's weights, and never one of 0", function()
    local samples = tensor({ { 0, 1, 0, 3, 0 }, { 5, 0, 0, 0, 5 } }):multinomial(20000, true)
    close({ 0, 0.25, 0, 0.75, 0 }, shares(samples[1], 5), 0.01)
    close({ 0.5, 0, 0, 0, 0.5 }, shares(samples[2], 5), 0.01)
    assert.is_true(samples[1]:remainder(2):eq(0):all():item())
    close({ 50257 }, ints(50257):one_hot():to("float16"):multinomial(1))
  end)

  it("multinomial without replacement draws from what is left", function()
    local samples = tensor({ 2, 0, 1, 1 }):expand({ 20000, 4 }):multinomial(3)
    assert.is_true(samples:sort():eq(ints({ 1, 3, 4 })):all():item())
    close({ 0.5, 0, 0.25, 0.25 }, shares(samples:select(2, 1), 4), 0.01)
    close({ 1 / 3, 0, 1 / 3, 1 / 3 }, shares(samples:select(2, 2), 4), 0.01)
  end)

  it("multinomial refuses weights that are no distribution, and too many samples", function()
    for _, row in ipairs({ { 0, 0 }, { 2, -1 }, { 1, 0 / 0 }, { 1, math.huge } }) do
      raises(function() tensor({ { 1, 1 }, row }):multinomial(1) end, "multinomial: the weights must be finite")
    end
    raises(function() tensor({ 1, 0 }):multinomial(2) end, "cannot take 2 samples without replacement")
    raises(function() tensor({ 1 }):multinomial(0) end, "multinomial: needs at least 1 sample")
    raises(function() tensor(1):multinomial(1) end, "multinomial: needs a row of weights")
  end)

  it("give their shapes on meta, where there is nothing to check", function()
    local x = moth.empty({ 2, 5 }, { device = "meta" })
    assert.same({ { 2, 5 }, { 2, 5 } }, { x:bernoulli():shape(), x:dropout():shape() })
    assert.same({ { 2, 3 }, { 2, 9 } }, { x:multinomial(3):shape(), x:multinomial(9, true):shape() })
  end)
end)
