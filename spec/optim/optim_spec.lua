local helpers = require("spec.support.helpers")
local json = require("dkjson")
local moth = require("moth")

local close, raises, nn, optim = helpers.close, helpers.raises, moth.nn, moth.optim

local function leaf(list) return moth.tensor(list, { dtype = "float64" }):requires_grad_() end

--- Takes steps on the function that spec/support/recorded/training.py descends.
local function descend(optimizer, a, b, steps, before_step)
  for _ = 1, steps do
    moth.scope(function()
      optimizer:zero_grad()
      moth.add((a * b):square():sum(), a:sin():sum()):backward()
      if before_step then before_step() end
      optimizer:step()
    end)
  end
end

local function start(class, options, second)
  local a, b = leaf({ 1, -2 }), leaf({ 0.5 })
  second = second or {}
  second.params = { b }
  return optim[class]({ { params = { a } }, second }, options), a, b
end

describe("an optimizer takes PyTorch's steps, fused and by their parts:", function()
  for line in io.lines("spec/support/recorded/optimizers.jsonl") do
    local case = json.decode(line)
    it(line:match('"class":(.*),"norms"'), function()
      local function check()
        local optimizer, a, b = start(case.class, case.options, case.second)
        local norms = {}
        descend(optimizer, a, b, 5, case.clip and function()
          local norm = optim[case.clip[1]]({ a, b, a }, unpack(case.clip, 2))
          norms[#norms + 1] = norm and norm:item()
        end)
        close({ case.result, case.norms }, { { a, b }, norms }, 1e-12)
      end
      check()
      moth.with(moth.mode({ name = "splitter" }), check)
    end)
  end
end)

describe("an optimizer", function()
  it("lets a script change its options, which reach the groups that have none of their own", function()
    local a, b, c = leaf({ 0 }), leaf({ 0 }), leaf({ 0 })
    local optimizer = optim.SGD({ a })
    optimizer:add_param_group({ params = { b }, lr = 5 })
    optimizer:add_param_group({ params = { c } })
    optimizer.lr, optimizer.param_groups[3].lr = 2, 3
    moth.sum(a + b + c):backward()
    optimizer:step()
    close({ { -2 }, { -5 }, { -3 } }, { a, b, c })
  end)

  it("takes the same steps when they are compiled", function()
    local results = {}
    for i, compile in ipairs({ moth.compile, function(fn) return fn end }) do
      local w = moth.linspace(-2, 2, 5000):requires_grad_()
      local optimizer = optim.RMSprop({ w }, { momentum = 0.5, centered = true })
      local schedule = optim.lr_scheduler.StepLR(optimizer, 2)
      local step = compile(function()
        w:sin():sum():backward()
        optimizer:step()
        optimizer:zero_grad()
        schedule:step()
      end)
      for _ = 1, 7 do
        moth.scope(step)
      end
      results[i] = w
    end
    assert.is_true(results[1]:equal(results[2]))
  end)

  it("skips a parameter without a gradient", function()
    local w = leaf({ 1 })
    optim.AdamW({ w }):step()
    close({ 1 }, w, 0)
  end)

  it("follows a module that is converted, with its state", function()
    for class, options in pairs({
      Adam = { lr = 0.1 },
      SGD = { lr = 0.1, momentum = 0.9 },
      RMSprop = { centered = true },
    }) do
      local results = {}
      for i, dtype in ipairs({ "float32", "float64" }) do
        moth.seed(3)
        local model = nn.Linear(2, 1)
        local optimizer = optim[class](model:parameters(), options)
        descend(optimizer, model.weight, model.bias, 2)
        model:to(dtype)
        descend(optimizer, model.weight, model.bias, 2)
        results[i] = model:parameters()
      end
      close(results[1], results[2])
    end
  end)

  it("refuses bad parameters and options", function()
    local w = leaf({ 1 })
    raises(function() optim.SGD({}) end, "optim_spec.lua", "SGD", "list of tensors")
    raises(function() optim.SGD(nn.Sequential(nn.Linear(1, 1))) end, "parameter 1 must be a tensor")
    raises(function() optim.SGD({ w, w }) end, "1 and 2 are the same tensor")
    raises(function() optim.SGD({ { params = { w } }, { params = { w } } }) end, "1 and 2 are the same tensor")
    raises(function() optim.SGD({ { lr = 1 } }) end, "'params' of a group")
    raises(function() optim.SGD({ w * 2 }) end, "not a leaf")
    raises(function() optim.SGD({ w }, { lr = -1 }) end, "lr")
    raises(function() optim.SGD({ w }, { nesterov = true }) end, "nesterov needs a momentum")
    raises(function() optim.RMSprop({ w }, { alpha = 1.5 }) end, "RMSprop", "alpha must be from 0 to 1")
    raises(function() optim.Adam({ w }, { rate = 1 }) end, "rate", "lr")
    raises(function() optim.AdamW({ { params = { w }, betas = { 0.9, 1 } } }) end, "AdamW", "betas")
  end)
end)

describe("an optimizer's state", function()
  local RUNS = {
    AdamW = { { lr = 0.1, betas = { 0.8, 0.9 } }, { weight_decay = 0 } },
    SGD = { { lr = 0.1, momentum = 0.9, nesterov = true }, { lr = 0.01 } },
  }

  local function resume(class, state, at)
    local optimizer, a, b = start(class, nil, { weight_decay = 7 })
    moth.no_grad(function() return a:copy_(at[1]), b:copy_(at[2]) end)
    moth.scope(optimizer.load_state_dict, optimizer, state)
    descend(optimizer, a, b, 3)
    return { a, b }
  end

  for class, run in pairs(RUNS) do
    it("of " .. class .. " resumes with the same bits, and files that users have still load", function()
      local optimizer, a, b = start(class, unpack(run))
      descend(optimizer, a, b, 2)
      local state, at = optimizer:state_dict(), { a:detach():clone(), b:detach():clone() }
      descend(optimizer, a, b, 3)
      close({ a, b }, resume(class, state, at), 0)
      close({ a, b }, resume(class, state, at), 0)

      -- These were written once, from this run. They stand for users' checkpoints, so never write them again.
      local stored = moth.load("spec/support/recorded/" .. class:lower() .. "_state.safetensors")
      close({ a, b }, resume(class, stored, at), 1e-12)
      for name, t in pairs(state) do
        assert.same({ t:dtype(), t:shape() }, { stored[name]:dtype(), stored[name]:shape() })
      end
    end)
  end

  it("of RMSprop has only the buffers that its options need, and resumes with the same bits", function()
    local optimizer, a, b = start("RMSprop", nil, { momentum = 0.9, centered = true })
    descend(optimizer, a, b, 2)
    local state, at = optimizer:state_dict(), { a:detach():clone(), b:detach():clone() }
    for name, is_needed in pairs({ square_avg = true, momentum_buffer = false, grad_avg = false }) do
      assert.same({ is_needed, true }, { state["state.0." .. name] ~= nil, state["state.1." .. name] ~= nil })
    end
    descend(optimizer, a, b, 3)
    close({ a, b }, resume("RMSprop", state, at), 0)
    state["state.1.square_avg"] = nil
    raises(function() resume("RMSprop", state, at) end, "missing: state.1.square_avg")
  end)

  it("from before the first step clears what has built up", function()
    local optimizer, a, b = start("Adam")
    local fresh = optimizer:state_dict()
    descend(optimizer, a, b, 1)
    optimizer:load_state_dict(fresh)
    assert.is_nil(optimizer:state_dict()["state.0.step"])
  end)

  it("is refused with a list of all that is wrong, and then nothing is loaded", function()
    local state, optimizer = moth.load("spec/support/recorded/adamw_state.safetensors"), start("AdamW")
    raises(function() start("SGD"):load_state_dict(state) end, "missing: defaults.dampening", "state.0.exp_avg")
    raises(function() optim.AdamW({ leaf({ 1, 2 }), leaf({ 1 }) }):load_state_dict(state) end, "group has 2")
    state["state.0.exp_avg"], state["state.0.step"] = moth.ones({ 3 }), nil
    state["state.1.step"], state["defaults.eps"] = moth.tensor(-1), moth.tensor(0 / 0)
    raises(
      function() optimizer:load_state_dict(state) end,
      "state.0.exp_avg must have the shape {2}",
      "missing: state.0.step",
      "state.1.step must be an integer from 0",
      "eps must be a number from 0"
    )
    assert.equal(1e-3, optimizer.lr)
    assert.is_nil(optimizer:state_dict()["state.1.exp_avg"])
  end)
end)

describe("clipping", function()
  local function with_grad(list, dtype)
    local t = moth.zeros({ #list }, { dtype = dtype })
    t.grad = moth.tensor(list, { dtype = dtype })
    return t
  end

  it("takes one tensor, none, the infinity norm, and float16 whose norm is past its range", function()
    local w = with_grad({ 3, -4 })
    close({ 4, { 1.5, -2 } }, { optim.clip_grad_norm_(w, 2, { norm_type = math.huge }), w.grad })
    close(0, optim.clip_grad_norm_({ leaf({ 1 }) }, 1))
    w = with_grad({ 48000, 64000 }, "float16")
    close({ 80000, { 600, 800 } }, { optim.clip_grad_norm_({ w, with_grad({ 0 }) }, 1000), w.grad }, 1e-3)
  end)

  it("refuses bad arguments, and a norm that is not finite if it is asked to", function()
    local w = with_grad({ 1, math.huge })
    raises(
      function() optim.clip_grad_norm_(w, 1, { error_if_nonfinite = true }) end,
      "the norm of the gradients is inf"
    )
    close({ 1, math.huge }, w.grad)
    raises(function() optim.clip_grad_norm_(nn.Linear(1, 1), 1) end, "a list of tensors")
    raises(function() optim.clip_grad_norm_(w, -1) end, "max_norm")
    raises(function() optim.clip_grad_value_({ w, 1 }, 1) end, "clip_grad_value_", "parameter 2")
  end)
end)

describe("a list of parameters", function()
  it("is refused if some would be left out", function()
    local layer = moth.nn.Linear(1, 1)
    for _, given in ipairs({ layer, layer:state_dict(), { layer.weight, bias = layer.bias } }) do
      raises(function() moth.optim.SGD(given) end, "a list of tensors")
      raises(function() moth.optim.SGD({ { params = given } }) end, "'params' of a group must be a list of tensors")
      raises(function() moth.optim.clip_grad_norm_(given, 1) end, "a list of tensors")
    end
  end)
end)
