local helpers = require("spec.support.helpers")
local moth = require("moth")
local support = require("spec.system.distributed.support")

local largest_difference = support.largest_difference

describe("the Fashion-MNIST example", function()
  local folder, remove

  -- The last batch has two images, so that one of three ranks gets none.
  setup(function()
    folder, remove = support.folder()
    require("spec.support.short_data")(folder, 5 * 64 + 2)
  end)
  teardown(function() remove() end)

  local function train(ranks, epochs, name)
    local path = ("%s/%s.safetensors"):format(folder, name)
    local words = { "examples/fashion_mnist.lua", tostring(epochs), folder, "--checkpoint", path }
    local output, status
    if ranks == 1 then
      output, status = helpers.launch(words)
    else
      output, status = support.run(ranks, { support.launcher, unpack(words) })
    end
    assert.equal(0, status, output)
    return moth.load(path), output
  end

  it("ends with the weights of one process on 2 and 3 ranks", function()
    local alone = train(1, 2, "one")
    assert.is_true(largest_difference(alone, (train(1, 1, "shorter"))) > 1e-3)
    for ranks = 2, 3 do
      local difference = largest_difference(alone, (train(ranks, 2, "ranks" .. ranks)))
      assert.is_true(difference <= 1e-5, difference)
    end
  end)

  it("resumes from its last checkpoint, to the same bits", function()
    train(2, 1, "resumed")
    local resumed, output = train(2, 2, "resumed")
    assert.is_truthy(output:find("epoch 2/2") and not output:find("epoch 1/2"), output)
    assert.equal(0, largest_difference(train(2, 2, "unbroken"), resumed))
  end)
end)

describe("a checkpoint", function()
  it("takes a job that was killed on to the same result, with each rank's own random numbers", function()
    local folder, remove = support.folder()
    finally(remove)
    local function train(name, fatal_step)
      local code = [[
        local ffi, path = require("ffi"), %q
        ffi.cdef("int raise(int)")
        moth.seed(rank)
        local model = dist.broadcast_module(moth.nn.Linear(4, 1))
        local parts = { model = model, optimizer = moth.optim.SGD(model:parameters(), { lr = 0.1, momentum = 0.9 }) }
        parts.noise = moth.generator(10 + rank)
        for step = (dist.load_checkpoint(path, parts) or 0) + 1, 6 do
          if step == %d and rank == 1 then ffi.C.raise(9) end
          model:zero_grad()
          model(moth.randn({ 3, 4 }) + moth.rand({ 4 }, { generator = parts.noise })):square():mean():backward()
          dist.average_gradients(model:parameters())
          parts.optimizer:step()
          if step %% 2 == 0 then dist.save_checkpoint(path, parts, step) end
        end]]
      local path = folder .. name .. ".safetensors"
      support.job(2, code:format(path, fatal_step))
      return moth.load(path)
    end
    assert.equal(2, train("/killed", 4).step:item())
    local resumed = train("/killed", 1)
    assert.equal(6, resumed.step:item())
    assert.equal(0, largest_difference(train("/unbroken", 0), resumed))
  end)

  it("that is damaged, or is another file, is an error and no fresh start", function()
    local folder, remove = support.folder()
    finally(remove)
    local path, parts = folder .. "/run.safetensors", { model = moth.nn.Linear(2, 2) }
    local function load() return moth.distributed.load_checkpoint(path, parts) end
    assert.is_nil(load())
    moth.save(path, parts.model:state_dict())
    helpers.raises(load, path .. " is no checkpoint")
    moth.distributed.save_checkpoint(path, parts, 1)
    parts.noise = moth.generator(1)
    helpers.raises(load, "has no noise.generators")
    helpers.shell("truncate -s 20 " .. path)
    helpers.raises(load, "load: " .. path)
  end)
end)
