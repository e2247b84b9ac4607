local helpers = require("spec.helpers")
local moth = require("moth")

local close, raises, nn, optim = helpers.close, helpers.raises, moth.nn, moth.optim

describe("nn", function()
  it("names parameters as PyTorch does, in a fixed order", function()
    local model = nn.Sequential(nn.Linear(4, 3), nn.ReLU(), nn.Sequential(nn.Linear(3, 2, { bias = false })))
    local shapes = {}
    for name, t in pairs(model:state_dict()) do
      shapes[name] = t:shape()
      assert.is_false(t:requires_grad())
    end
    assert.same({ ["0.weight"] = { 3, 4 }, ["0.bias"] = { 3 }, ["2.0.weight"] = { 2, 3 } }, shapes)
    local parameters = model:parameters()
    assert.equal(3, #parameters)
    assert.equal(model[1].bias, parameters[2])
    assert.equal(model[3][1].weight, parameters[3])
  end)

  it("lists a shared layer's parameters once", function()
    local layer = nn.Linear(2, 2)
    assert.equal(2, #nn.Sequential(layer, layer):parameters())
  end)

  it("runs its layers in order", function()
    local model = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    local state = model:state_dict()
    state["0.weight"]:copy_(moth.tensor({ { 1, 2 }, { -3, -4 } }))
    state["0.bias"]:fill_(0.5)
    close({ { 3.5, 0 } }, model(moth.ones({ 1, 2 })))
  end)

  it("starts Linear within 1 / sqrt(in_features), and keeps it from a scope", function()
    local layer
    moth.scope(function() layer = nn.Linear(100, 50) end)
    close({ 0.1, -0.1 }, { layer.weight:amax(), layer.weight:amin() }, 1e-3)
  end)

  it("refuses bad sizes, options and children", function()
    raises(function() nn.Linear(0, 2) end, "Linear", "in_features")
    raises(function() nn.Linear(2, 2, { biass = false }) end, "biass")
    raises(function() nn.Sequential(nn.ReLU(), moth.relu) end, "argument 2", "module")
    raises(function() nn.Linear(3, 2)(moth.ones({ 4 })) end, "linear", "nn_spec.lua")
  end)
end)

describe("optim", function()
  -- Three steps on sum(w^2) from w = {1, -2}.
  local function descend(make, options)
    local w = moth.tensor({ 1, -2 }, { dtype = "float64" }):requires_grad_()
    local optimizer = make({ w }, options)
    for _ = 1, 3 do
      moth.scope(function()
        optimizer:zero_grad()
        w:square():sum():backward()
        optimizer:step()
      end)
    end
    return w
  end

  it("follows SGD's formula, with momentum and decay", function()
    close({ 0.512, -1.024 }, descend(optim.SGD, { lr = 0.1 }), 1e-12)
    local w, velocity = 1, 0
    for _ = 1, 3 do
      velocity = 0.9 * velocity + 2.5 * w
      w = w - 0.1 * velocity
    end
    close({ w, -2 * w }, descend(optim.SGD, { lr = 0.1, momentum = 0.9, weight_decay = 0.5 }), 1e-12)
  end)

  it("follows Adam's formula, fused and by its parts", function()
    local expected = {}
    for i, w in ipairs({ 1, -2 }) do
      local m, v = 0, 0
      for step = 1, 3 do
        local g = 2.5 * w
        m, v = 0.8 * m + 0.2 * g, 0.9 * v + 0.1 * g * g
        w = w - 0.1 * m / (1 - 0.8 ^ step) / (math.sqrt(v / (1 - 0.9 ^ step)) + 0.01)
      end
      expected[i] = w
    end
    local options = { lr = 0.1, betas = { 0.8, 0.9 }, eps = 0.01, weight_decay = 0.5 }
    close(expected, descend(optim.Adam, options), 1e-12)
    close(expected, moth.with(moth.mode({ name = "splitter" }), descend, optim.Adam, options), 1e-12)
  end)

  it("skips a parameter without a gradient", function()
    local w = moth.ones({ 1 }):requires_grad_()
    optim.Adam({ w }):step()
    close({ 1 }, w)
  end)

  it("refuses bad parameters and options", function()
    local w = moth.ones({ 1 })
    raises(function() optim.SGD({}) end, "SGD", "list of tensors")
    raises(function() optim.SGD({ w, w }) end, "same tensor")
    raises(function() optim.SGD({ w }, { lr = -1 }) end, "lr")
    raises(function() optim.Adam({ w }, { rate = 1 }) end, "rate", "lr")
    raises(function() optim.Adam({ w }, { betas = { 0.9, 1 } }) end, "betas")
  end)
end)
