local helpers = require("spec.support.helpers")
local json = require("dkjson")
local moth = require("moth")

local close, raises, nn = helpers.close, helpers.raises, moth.nn

local function doubles(list) return moth.tensor(list, { dtype = "float64" }) end

--- Builds the layer of a recorded case, and its inputs.
local function build(case)
  local arguments = case.arguments
  for _, holder in ipairs(case.class:find("Loss") and { arguments, arguments[#arguments] } or {}) do
    for key, value in pairs(holder) do
      if type(value) == "table" and value[1] then holder[key] = doubles(value) end
    end
  end
  local module, state = nn[case.class](unpack(arguments)):to("float64"), {}
  for name, value in pairs(case.before) do
    state[name] = doubles(value)
  end
  module:load_state_dict(state)
  local x = case.class == "Embedding" and helpers.ints(case.inputs[1]) or doubles(case.inputs[1]):requires_grad_()
  return module, x, case.inputs[2] and (case.class == "CrossEntropyLoss" and helpers.ints or doubles)(case.inputs[2])
end

describe("a layer gives PyTorch's results, gradients and state:", function()
  local covered = { Module = true, ModuleList = true, Sequential = true, Parameter = true, Buffer = true }
  for line in io.lines("spec/support/recorded/layers.jsonl") do
    local case = json.decode(line)
    covered[case.class] = true
    it(case.class .. " " .. line:match('"arguments":(.*),"inputs"'), function()
      local module, x, target = build(case)
      module(x * (x:is_floating_point() and 2 or 1), target)
      local y, gradients = module(x * 1, target), {}
      close(case.training, y, 1e-9)
      y:sin():sum():backward()
      for _, leaf in ipairs({ x, unpack(module:parameters()) }) do
        gradients[#gradients + 1] = leaf.grad
      end
      close(case.gradients, gradients, 1e-9)
      for name, t in pairs(module:state_dict()) do
        close(case.after[name], t, 1e-9)
      end
      close(case.evaluating, module:eval()(x:clone(), target), 1e-9)
    end)
  end

  it("every layer has a case", function()
    for name in pairs(nn) do
      assert.is_true(covered[name] or type(nn[name]) == "function", name)
    end
  end)
end)

describe("a layer", function()
  it("starts as PyTorch's does", function()
    moth.seed(1)
    for _, module in ipairs({ nn.Linear(100, 400), nn.Conv1d(20, 400, 5), nn.Conv2d(8, 400, 5, { groups = 2 }) }) do
      close({ 0.1, -0.1 }, { module.weight:amax(), module.weight:amin() }, 1e-4)
      close({ 0.1, -0.1 }, { module.bias:amax(), module.bias:amin() }, 3e-3)
    end
    local rows = nn.Embedding(200, 100, 3).weight
    close({ 0, 1 }, { rows:mean(), rows:std() }, 0.02)
    assert.is_false(rows[3]:any():item())
    for _, module in ipairs({ nn.LayerNorm(2), nn.BatchNorm2d(2) }) do
      close({ { 1, 1 }, { 0, 0 } }, module:parameters())
    end
    close({ { 1, 1 } }, nn.RMSNorm(2):parameters())
  end)

  it("is made on a device, in a dtype", function()
    local place = { device = "meta", dtype = "float16" }
    local model = nn.Sequential(nn.Embedding(5, 2, 1, place), nn.Conv1d(3, 2, 1, place), nn.BatchNorm1d(2, place))
    for name, t in pairs(model:state_dict()) do
      assert.same({ "meta", name:find("tracked") and "int64" or "float16" }, { t:device(), t:dtype() })
    end
    assert.same({ 4, 2, 2 }, model(moth.empty({ 4, 3 }, { dtype = "int64", device = "meta" })):shape())
  end)

  it("drops elements only in training", function()
    for _, inplace in ipairs({ false, true }) do
      local dropout, x = nn.Dropout(0.75, inplace), moth.ones({ 4000 })
      local y = dropout(x)
      assert.equal(inplace, x == y)
      close({ 4, 0.75 }, { y:amax(), y:eq(0):to("float32"):mean() }, 0.02)
      close({ 1, 1 }, dropout:eval()(moth.ones({ 2 })))
    end
  end)

  it("takes a bias later, and gives one up", function()
    local linear = nn.Linear(2, 1, { bias = false })
    linear.bias = moth.ones({ 1 })
    close({ 1 }, linear:state_dict().bias)
    linear.bias = nil
    assert.equal(1, #linear:parameters())
  end)

  it("refuses bad arguments and inputs", function()
    raises(function() nn.Linear(0, 2) end, "nn_spec.lua", "Linear: in_features must be a positive integer, got 0")
    raises(function() nn.Linear(2) end, "out_features", "got nil")
    raises(function() nn.Linear(2, 2, { biass = false }) end, "biass", "bias, device, dtype")
    raises(function() nn.Linear(2, 2, true, { bias = false }) end, "bias is given twice")
    raises(function() nn.Linear(2, 2, true, "cpu") end, "at most 3 arguments")
    raises(function() nn.Linear(2, 2, { dtype = "int64" }) end, "int64")
    raises(function() nn.Conv2d(1, 1, { 3, 3, 3 }) end, "Conv2d", "kernel_size", "a list of 2")
    raises(function() nn.Conv2d(1, 1, 3, { padding = "full" }) end, "padding", '"same"')
    raises(function() nn.Conv1d(4, 6, 3, { groups = 4 }) end, "4 groups")
    raises(function() nn.Embedding(3, 2, 0) end, "padding_idx", "from 1 to 3")
    raises(function() nn.Dropout(1.5) end, "from 0 to 1")
    raises(function() nn.MaxPool2d(2, { return_indices = true }) end, "return_indices must be false")
    raises(function() nn.Linear(3, 2)(moth.ones({ 4 })) end, "linear", "nn_spec.lua")
    raises(function() nn.GELU()("x") end, "gelu", "nn_spec.lua")
    local norm = nn.BatchNorm2d(2)
    raises(function() norm(moth.ones({ 3, 2 })) end, "BatchNorm2d", "{N, C, H, W}", "{3, 2}")
    raises(function() norm(moth.ones({ 2, 3, 1, 1 })) end, "batch_norm")
    assert.equal(0, norm.num_batches_tracked:item())
  end)
end)

describe("16-bit running statistics", function()
  local WAYS = {
    plain = function(norm) return norm end,
    scoped = function(norm)
      return function(x) return moth.scope(norm, x) end
    end,
    compiled = function(norm)
      local compiled = moth.compile(norm)
      return function(x) return moth.no_grad(compiled, x) end
    end,
    traced = moth.trace,
    differentiated = function(norm)
      return moth.grad(function(x) return norm(x):sum() end)
    end,
  }

  for name, way in pairs(WAYS) do
    it("do not saturate when " .. name, function()
      local norm = nn.BatchNorm1d(1, { momentum = 0.01 }):to("bfloat16")
      local x = moth.tensor({ { 99 }, { 101 } }, { dtype = "bfloat16" })
      local run = way(norm, x)
      for _ = 1, 800 do
        assert.equal("bfloat16", run(x):dtype())
      end
      local state = norm:state_dict()
      assert.same({ 100, 2 }, { state.running_mean:item(), state.running_var:item() })
      assert.same({ "bfloat16", 5 }, { state.running_mean:dtype(), #moth.tree.flatten(state) })
      norm.running_mean:zero_()
      run(x)
      assert.equal(1, norm.running_mean:item())
    end)
  end
end)
