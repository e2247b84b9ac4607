local helpers = require("spec.support.helpers")
local json = require("dkjson")
local moth = require("moth")

local close, raises, lr_scheduler = helpers.close, helpers.raises, moth.optim.lr_scheduler

local function group(lr) return { params = { moth.ones({ 1 }) }, lr = lr } end

local function new_optimizer() return moth.optim.SGD({ group(), group(0.5) }, { lr = 0.1 }) end

--- The schedulers of a recorded case, on a new optimizer.
local function build(case)
  local optimizer, schedulers = new_optimizer(), {}
  for i, part in ipairs(case.parts) do
    schedulers[i] = lr_scheduler[part[1]](optimizer, unpack(part, 2))
  end
  return case.milestones and { lr_scheduler.SequentialLR(optimizer, schedulers, case.milestones) } or schedulers
end

describe("a schedule gives PyTorch's rates, also if it is resumed at each step:", function()
  for line in io.lines("spec/support/recorded/schedules.jsonl") do
    local case = json.decode(line)
    it(line:match('"parts":(.*),"rates"'), function()
      local steady, resumed = build(case), build(case)
      for _, rates in ipairs(case.rates) do
        close({ rates, rates[1] }, { steady[1]:get_last_lr(), steady[1].optimizer.lr }, 1e-9)
        assert.same(steady[1]:get_last_lr(), resumed[1]:get_last_lr())
        local fresh = build(case)
        for i, scheduler in ipairs(steady) do
          scheduler:step()
          resumed[i]:step()
          fresh[i]:load_state_dict(resumed[i]:state_dict())
        end
        resumed = fresh
      end
    end)
  end
end)

describe("a scheduler", function()
  it("takes one function, or one for each group", function()
    local function rising(epoch) return epoch end
    local shared = lr_scheduler.LambdaLR(new_optimizer(), { lr_lambda = rising })
    local own = lr_scheduler.LambdaLR(moth.optim.SGD({ group(), group() }, { lr = 2 }), { rising, math.exp })
    close({ { 0, 0 }, { 0, 2 } }, { shared:get_last_lr(), own:get_last_lr() })
    for _ = 1, 2 do
      shared:step()
      own:step()
    end
    close({ { 0.2, 1 }, { 4, 2 * math.exp(2) }, 2 }, { shared:get_last_lr(), own:get_last_lr(), own.last_epoch })
  end)

  it("follows a rate that the script sets, and a group that it adds", function()
    local optimizer = new_optimizer()
    local scheduler = lr_scheduler.StepLR(optimizer, 1, { gamma = 0.5 })
    scheduler:step()
    optimizer.lr = 8
    optimizer:add_param_group(group())
    optimizer:add_param_group(group(2))
    scheduler:step()
    assert.same({ 4, 0.125, 4, 1 }, scheduler:get_last_lr())
  end)

  it("has a state that a file holds, with the initial rates, and refuses one that does not fit", function()
    local function falling(epoch) return 1 / (1 + epoch) end
    local scheduler, path = lr_scheduler.LambdaLR(new_optimizer(), falling), os.tmpname()
    scheduler:step()
    moth.save(path .. ".safetensors", scheduler:state_dict())
    local state = moth.load(path .. ".safetensors")
    os.remove(path .. ".safetensors")
    os.remove(path)
    local other = lr_scheduler.LambdaLR(moth.optim.SGD({ group(), group() }), falling)
    other:load_state_dict(state)
    other:step()
    close({ 0.1 / 3, 0.5 / 3 }, other:get_last_lr())
    raises(function() lr_scheduler.StepLR(moth.optim.SGD({ group() }), 1):load_state_dict(state) end, "shape {2}")
    state.last_epoch, state.lr = moth.tensor(0.5), -state.lr
    raises(function() other:load_state_dict(state) end, "last_epoch must be an integer", "lr must be numbers from 0")
    assert.equal(2, other.last_epoch)
  end)

  it("names what is wrong with its arguments", function()
    local optimizer = new_optimizer()
    local own, foreign = lr_scheduler.StepLR(optimizer, 1), lr_scheduler.StepLR(new_optimizer(), 1)
    raises(function() lr_scheduler.StepLR(moth.optim.SGD({ group() }), 1):step(10) end, "no epoch")
    raises(function() lr_scheduler.StepLR({}, 1) end, "lr_scheduler_spec.lua", "must be an optimizer")
    raises(function() lr_scheduler.StepLR(optimizer) end, "step_size must be a positive integer")
    raises(function() lr_scheduler.StepLR(optimizer, 1, { step_size = 1 }) end, "given twice")
    raises(function() lr_scheduler.StepLR(optimizer, 1, 0.1, 5) end, "at most 2 arguments")
    raises(function() lr_scheduler.LinearLR(optimizer, 0) end, "start_factor must be above 0")
    raises(function() lr_scheduler.CosineAnnealingLR(optimizer, { steps = 1 }) end, "T_max, eta_min")
    raises(function() lr_scheduler.LambdaLR(optimizer, { math.exp }) end, "1 functions for 2 groups")
    raises(function() lr_scheduler.LambdaLR(optimizer, math.log) end, "the result of lr_lambda")
    raises(function() lr_scheduler.SequentialLR(optimizer, { own }, { 1 }) end, "one more scheduler")
    raises(function() lr_scheduler.SequentialLR(optimizer, { own, foreign }, { 1 }) end, "the same optimizer")
    raises(function() lr_scheduler.SequentialLR(optimizer, { own, own, own }, { 2, 1 }) end, "rising")
    raises(own.step, "colon")
  end)
end)
