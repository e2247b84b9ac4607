--- Fused kernels against the same ops one by one. Each program takes a while to compile.
local helpers = require("spec.helpers")
local moth = require("moth")
local programs = require("spec.programs")

describe("a chain on a GPU", function()
  it("gives the bits of its ops one by one", function()
    for seed = 1, tonumber(os.getenv("MOTH_SEEDS")) or 2 do
      moth.scope(programs.check_random, seed, "cuda", 12)
    end
  end)

  it("takes new numbers, sizes and 0-d tensors of the host", function()
    local scale = moth.tensor(2)
    local step = moth.compile(function(x, dt) return x:add_(dt):mul(scale):clamp(nil, 100) end)
    for size = 2, 3 do
      local x = moth.zeros({ size }, { device = "cuda" })
      for dt = 1, 3 do
        helpers.close(step(x, dt):to("cpu"), moth.full({ size }, dt * (dt + 1)))
      end
    end
  end)
end)
