local helpers = require("spec.helpers")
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
    assert.same({ { 2, -1, 2 }, 8, 6 }, { x:shape(), x:numel(), x:get(2, 2, 2) })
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

describe("backward", function()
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
  it("agree on tensors whose names are all false, so that each rule gives one name for each dimension", function()
    local report = moth.testing.check_wrapper(named, { gradients = false })
    assert.same({ {}, { "resize_", "resize_as_" } }, { report.wrong, report.unsupported }, tostring(report))
  end)

  it("agree on nested tensors of equal rows, or are refused", function()
    local report = moth.testing.check_wrapper(nested, {
      gradients = false,
      wrap = function(t)
        if t:ndim() < 2 or t:size(1) == 0 then return nil end
        return nested:from_padded(t, moth.full({ t:size(1) }, t:size(2)))
      end,
      unwrap = function(t) return t:to_padded() end,
    })
    assert.same({}, report.wrong, tostring(report))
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
