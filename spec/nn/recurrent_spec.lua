local helpers = require("spec.support.helpers")
local json = require("dkjson")
local moth = require("moth")

local close, raises, nn = helpers.close, helpers.raises, moth.nn
local splitter = moth.mode({ name = "splitter" }) -- it has no handlers, so composites are split down to primitives

--- As in spec/support/recorded/toolkit.py.
local function wave(shape, phase)
  return (moth.range(1, moth.empty(shape):numel(), { dtype = "float64" }) * phase):sin():view(shape)
end

--- Runs a module forward and backward. Returns its results, and the gradients of its arguments and parameters.
local function differentiate(module, x, h, c)
  local leaves = moth.map({ x, h, c }, function(t) return t:detach():requires_grad_() end)
  local results, loss = {}, 0
  for _, result in ipairs({ module(leaves[1], c and { leaves[2], leaves[3] } or leaves[2]) }) do
    for _, t in ipairs(moth.is_tensor(result) and { result } or result) do
      results[#results + 1] = t
      loss = (t * wave(t:shape(), #results + 1)):sum() + loss
    end
  end
  module:zero_grad()
  loss:backward()
  table.move(module:parameters(), 1, #module:parameters(), #leaves + 1, leaves)
  return { results, moth.map(leaves, function(t) return t.grad:flatten() end) }
end

local function near(expected, got, tolerance)
  moth.testing.assert_close(got, expected, { rtol = tolerance, atol = tolerance })
end

describe("a recurrent layer has PyTorch's parameters, results and gradients, fused and by its parts:", function()
  for line in io.lines("spec/support/recorded/recurrent.jsonl") do
    local case = json.decode(line)
    it(case.class .. " " .. line:match('"arguments":(.*),"input"'), function()
      local module, names, weights = nn[case.class](unpack(case.arguments)):to("float64"), {}, {}
      for name, t in module:named_parameters() do
        names[#names + 1] = { name, t:shape() }
        weights[name] = wave(t:shape(), #names)
      end
      assert.same(case.parameters, names)
      module:load_state_dict(weights)
      local x, h = wave(case.input, 0.5), case.state and wave(case.state, 1.5)
      local c = h and case.class:find("LSTM") and wave(case.state, 2.5) or nil
      close({ case.results, case.gradients }, differentiate(module, x, h, c), 1e-8)
      close({ case.results, case.gradients }, moth.with(splitter, differentiate, module, x, h, c), 1e-8)
    end)
  end
end)

describe("a recurrent layer", function()
  before_each(function() moth.seed(1) end)

  it("agrees in float32, where its weight is packed, with float64, for any batch and width", function()
    for _, case in ipairs({ { "LSTM", 1, 136 }, { "GRU", 15, 40 }, { "LSTM", 35, 32 }, { "RNN", 3, 70 } }) do
      local module, x = nn[case[1]](2, case[3]), moth.randn({ 8, case[2], 2 })
      local narrow = moth.map(differentiate(module, x), function(t) return t:to("float64") end)
      near(differentiate(module:to("float64"), x:to("float64")), narrow, 1e-4)
    end
  end)

  it("starts uniform within 1 / sqrt(hidden_size), and prints as PyTorch's does", function()
    for _, t in ipairs(nn.GRU(3, 100):parameters()) do
      close({ 0.1, -0.1 }, { t:amax(), t:amin() }, 4e-3)
    end
    assert.equal("LSTM(input_size=2, hidden_size=3, num_layers=2)", tostring(nn.LSTM(2, 3, 2)))
  end)

  it("drops out between layers, and only in training", function()
    local x, single, stacked =
      moth.randn({ 3, 2, 4 }), nn.GRU(4, 8, { dropout = 0.5 }), nn.GRU(4, 8, 2, { dropout = 0.5 })
    assert.is_true(single(x):equal((single(x))))
    assert.is_false(stacked(x):equal((stacked(x))))
    assert.is_true(stacked:eval()(x):equal((stacked(x))))
  end)

  for _, class in ipairs({ "RNN", "LSTM", "GRU" }) do
    it(class .. " has forward and second derivatives, and gradients for each example", function()
      local module, x = nn[class](1, 2, { dtype = "float64" }), wave({ 3, 2, 1 }, 1)
      local function run(input, weight)
        local weights = module:state_dict()
        weights.weight_hh_l0 = weight
        local output, state = nn.functional_call(module, weights, input)
        return output:sum(1) * (class == "LSTM" and state[2] or 1)
      end
      local weight = module.weight_hh_l0:detach()
      moth.testing.gradcheck(run, { x, weight })
      local slope = moth.grad(function(own, input) return run(input, own):square():sum() end)
      near(
        moth.stack({ slope(weight, x[{ {}, 1 }]), slope(weight, x[{ {}, 2 }]) }),
        moth.vmap(slope, { false, 2 })(weight, x),
        1e-12
      )
    end)
  end

  it("runs compiled, traced for any length and batch, on meta and under autocast", function()
    local module, x = nn.LSTM(2, 3, { bidirectional = true }), moth.randn({ 5, 4, 2 })
    near(differentiate(module, x), moth.compile(differentiate)(module, x), 0)
    local example = moth.dynamic(moth.zeros({ 3, 2, 2 }), { "steps", "batch" })
    near({ module(x) }, { moth.trace(function(input) return module(input) end, example)(x) }, 0)
    local low = moth.with(require("moth.modes.autocast")({ dtype = "bfloat16" }), module, x)
    near(module(x), low:to("float32"), 0.02)
    low:sum():backward()
    assert.same({ 5, 4, 6 }, module:to("meta")(x:to("meta")):shape())
  end)

  it("is its cell in a scan, also in its gradient", function()
    local module, cell, x = nn.GRU(2, 3), nn.GRUCell(2, 3), moth.randn({ 9, 4, 2 })
    for name in cell:named_parameters() do
      cell[name] = module[name .. "_l0"]
    end
    local function step(h, row) return cell(row, h) end
    local scanned = moth.value_and_grad(function(input) return moth.scan(step, moth.zeros({ 4, 3 }), input):sum() end)
    close({ moth.value_and_grad(function(input) return module(input)[-1]:sum() end)(x) }, { scanned(x) })
  end)

  it("takes an empty batch, and keeps a NaN to its own sequence", function()
    local module, x = nn.LSTM(2, 3), moth.ones({ 9, 2, 2 })
    local results, gradients = unpack(differentiate(module, x:narrow(2, 1, 0)))
    assert.same({ { 9, 0, 3 }, 0 }, { results[1]:shape(), gradients[3]:abs():sum():item() })
    x[{ 8, 1 }] = 0 / 0
    assert.same({ 6, 0 }, module(x):isnan():sum({ 1, 3 }):totable())
  end)

  it("names what is wrong with its arguments", function()
    local lstm, x, h = nn.LSTM(2, 3), moth.ones({ 4, 5, 2 }), moth.ones({ 1, 5, 3 })
    raises(function() lstm(h) end, "recurrent_spec.lua", "LSTM: the input", "the last of size 2, got {1, 5, 3}")
    raises(function() lstm(x, h) end, "the state must be a list { h, c }")
    raises(function() lstm(x, { h }) end, "c must be a tensor")
    raises(function() lstm(x[{ {}, 1 }], { h, h }) end, "h must have the shape {1, 3}, got {1, 5, 3}")
    raises(function() lstm(x:narrow(1, 1, 0)) end, "at least one step")
    raises(function() lstm(x, { h, h:to("float64") }) end, "float32", "float64")
    raises(function() nn.GRUCell(2, 3)(x) end, "GRUCell: the input must have 1 or 2 dimensions")
    raises(function() nn.RNN(2, 3, 1, "gelu") end, '"tanh" or "relu"')
    raises(function() x:recurrence(x[1], nil, moth.eye(2), nil, "lstm") end, "needs 'c'")
    raises(function() x:recurrence(x[1], nil, moth.eye(2), nil, "gru") end, "'weight' must be of shape 6x2")
    raises(function() x:recurrence(x[1], nil, moth.eye(2), nil, "elu") end, "the cell must be")
  end)
end)
