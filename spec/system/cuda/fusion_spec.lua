--- Fused kernels against the same ops one by one. Each program takes a while to compile.
local helpers = require("spec.support.helpers")
local moth = require("moth")
local programs = require("spec.support.programs")

describe("a chain on a GPU", function()
  it("gives the bits of its ops one by one", function()
    for seed = 1, tonumber(os.getenv("MOTH_SEEDS")) or 2 do
      moth.scope(programs.check_random, seed, "cuda", 12)
    end
  end)

  --- Prints the sum, and how many tensors of x's size were made on the GPU for a replay.
  local COUNTING = [[
    local moth = require("moth")
    local x = moth.ones({ 4096 }, { device = "cuda" })
    local program = require("moth.graph.native_graph").program({
      inputs = { { dtype = "float32", shape = { 4096 }, device = "cuda" } },
      steps = { { op = "add", args = { { value = 1 }, 1 } }, { op = "mul", args = { { value = 2 }, 3 } } },
      outputs = { { value = 3 } },
    })
    local _, y = program:run(x)
    local made = moth.cuda.memory().peak_bytes / (4 * 4096) - 1
    print(y:sum():item(), math.floor(made))]]

  it("makes only its result", function() assert.equal("24576\t1\n", (helpers.launch({ "-e", COUNTING }))) end)

  local title = "runs op by op without NVRTC"
  if moth.cuda.get_device_name():lower():find("emulated") then
    it(title, function() assert.equal("24576\t2\n", (helpers.launch({ "-e", COUNTING }, "MOTH_EMULATE_NVRTC=0"))) end)
  else
    pending(title .. ": needs the emulated GPU")
  end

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
