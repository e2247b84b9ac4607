--- Files that each release wrote. Those of graphs and of quantized tensors are with the specs of those.
local job = require("spec.io.files.released.write")
local moth = require("moth")

local assert_close = moth.testing.assert_close

for version, optimizers in pairs({ ["0.4.0"] = "SGD Adam", ["0.5.0"] = "SGD Adam RMSprop" }) do
  local folder = ("spec/io/files/released/%s/"):format(version)

  describe("what Moth " .. version .. " saved", function()
    it("loads as the same tensors", function()
      assert_close(moth.load(folder .. "tensors.safetensors"), job.tensors())
      assert_close(moth.load(folder .. "tensors.npz"), job.tensors())
      assert_close(moth.load(folder .. "tensor.npy"), job.tensors().float32)
    end)

    for name in optimizers:gmatch("%S+") do
      it("resumes a run of " .. name, function()
        local expected, step = job.training(name)
        step()
        local resumed, resumed_step = job.training(name)
        resumed.optimizer:load_state_dict(moth.load(folder .. name .. ".safetensors"))
        assert_close(resumed.optimizer:state_dict(), expected.optimizer:state_dict())

        assert.equal(1, moth.distributed.load_checkpoint(folder .. "checkpoint_" .. name .. ".safetensors", resumed))
        step()
        resumed_step()
        assert_close(resumed.model:state_dict(), expected.model:state_dict())
        assert_close(resumed.stream:get_state(), moth.load(folder .. "generator.npy"))
      end)
    end

    it("goes on with a generator's numbers", function()
      local stream = moth.generator(0)
      stream:set_state(moth.load(folder .. "generator.npy"))
      local expected = moth.rand({ 5 }, { generator = moth.generator(7) }):slice(1, 4)
      assert.is_true(moth.rand({ 2 }, { generator = stream }):equal(expected))
    end)
  end)
end

describe("the formats that came with Moth 0.5.0", function()
  local folder = "spec/io/files/released/0.5.0/"

  it("load as they were saved", function()
    assert_close(moth.load(folder .. "tensors.pt"), job.tensors())
    local optimizer = job.training("SGD").optimizer
    local schedule = moth.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    schedule:load_state_dict(moth.load(folder .. "schedule.safetensors"))
    schedule:step()
    assert.equal(0.025, optimizer.lr)
    local diverge = require("moth.modes.diverge")({ against = folder .. "diverge.txt" })
    assert.has_error(function() moth.with(diverge, moth.range, 1, 6) end)
    moth.with(require("moth.modes.diverge")({ against = folder .. "diverge.txt" }), job.tensors)
  end)
end)
