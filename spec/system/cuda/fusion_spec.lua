--- Fused kernels against the same ops one by one. Each program takes a while to compile.
local helpers = require("spec.support.helpers")
local moth = require("moth")
local nests = require("spec.support.nests")
local programs = require("spec.support.programs")
local support = require("spec.system.cuda.support")

describe("a loop nest on a GPU", function()
  it("gives the bits of its ops one by one", function()
    for seed = 1, tonumber(os.getenv("MOTH_SEEDS")) or 2 do
      moth.scope(programs.check_random, seed, "cuda", 12)
    end
  end)

  it("agrees with plain ops on random views, joins and reductions", function()
    for seed = 1, tonumber(os.getenv("MOTH_SEEDS")) or 4 do
      local program = nests.program(seed, true)
      local plain = nests.function_of(program)
      program.device, program.size = "cuda", 0
      local expected, compiled = nests.outcome(plain, program, 0), moth.compile(plain)
      nests.compare(expected, nests.outcome(compiled, program, 0), 2e-4, "seed " .. seed)
    end
  end)

  it("sums and counts over all pairs without storing them", function()
    local function distances(x, y) return (x:unsqueeze(2) - y:roll(1, 1)):square():sum(3) end
    local x, y = moth.randn({ 520, 3 }), moth.randn({ 30, 3 })
    for _, fn in ipairs({
      function(a, b) return distances(a, b):amin(2) end,
      function(a, b) return distances(a, b):lt(2):sum(2) end,
    }) do
      local compiled = moth.compile(fn)
      helpers.close(fn(x, y), compiled(x:to("cuda"), y:to("cuda")):to("cpu"), 1e-6)
      assert.is_true(moth.compile_stats(compiled).kernels <= 2)
    end
  end)

  it("loads and stores in packs, where rows allow", function()
    local rows = support.is_emulated and 70 or 9001
    local function blend(x, row, column) return (x:pad({ 0, 0, 1, 0 }) * row + column):relu(), x:gt(0.5) end
    local compiled = moth.compile(blend)
    for _, dtype in ipairs({ "float32", "bfloat16" }) do
      local function random(...) return moth.randn({ ... }, { device = "cuda" }):to(dtype) end
      for _, x in ipairs({ random(rows, 64), random(rows, 65):slice(2, 2) }) do
        local row, column = random(64), random(rows + 1, 1)
        moth.testing.assert_close({ compiled(x, row, column) }, { blend(x, row, column) }, { atol = 0, rtol = 0 })
      end
    end
  end)

  it("shares a long total among threads", function()
    local x = moth.randn({ 513, 700 }, { device = "cuda" })
    for dim = 1, 2 do
      local function fold(a) return a:square():sum(dim), (a + 1):amax(dim) end
      local compiled = moth.compile(fold)
      moth.testing.assert_close({ compiled(x) }, { fold(x) })
      assert.is_true(moth.compile_stats(compiled).kernels <= 2)
    end
  end)

  it("replays a plan as a graph, with the numbers, sizes and tensors of each call", function()
    local weight, emulator = moth.randn({ 5, 5 }, { device = "cuda" }), support.emulator
    local function step(x, gain) return (x:matmul(weight) * gain):softmax(2):matmul(weight):sum(1) end
    local compiled, before, got, expected = moth.compile(step), emulator and emulator.emulated_graph_launches, {}, {}
    for i = 1, 12 do
      local x = moth.randn({ 6 + i % 3, 5 }, { device = "cuda" })
      got[i], expected[i] = compiled(x, i / 4), step(x, i / 4)
    end
    moth.testing.assert_close(got, expected)
    assert.is_true(not emulator or emulator.emulated_graph_launches >= before + 4)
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

  support.it_if(
    support.is_emulated,
    "the emulator",
    "runs op by op without NVRTC",
    function() assert.equal("24576\t2\n", support.apart(COUNTING, "MOTH_EMULATE_NVRTC=0")) end
  )

  -- Without the loader's cache, nothing but NVRTC's own folder leads to the file that it opens as it compiles.
  local nvrtc = support.is_emulated and helpers.shell("/sbin/ldconfig -p"):match("=> (%S+/libnvrtc%.so%.13)\n")
  support.it_if(nvrtc, "the emulator and NVRTC", "is compiled where only an rpath leads to NVRTC", function()
    local launcher = helpers.build .. "/moth"
    local loader = helpers.shell("ldd " .. launcher):match("/%S*ld%-linux%S*")
    local code = ('nvrtc = require("ffi").load(%q) %s'):format(nvrtc, COUNTING)
    local words = { "--inhibit-cache", "--library-path", helpers.build, launcher, "-e", code }
    assert.equal("24576\t1\n", (helpers.execute(loader, words, "ASAN_OPTIONS=detect_leaks=0")))
  end)

  it("follows a change of strides under one plan", function()
    local function blend(a, b) return (a * 2 + b):neg() end
    local step, x = moth.compile(blend), moth.rand({ 4, 4 }):to("cuda")
    for _, other in ipairs({ x + 1, (x + 1):t(), (x + 1)[1]:expand({ 4, 4 }), x + 2 }) do
      helpers.close(blend(x, other):to("cpu"), step(x, other):to("cpu"), 0)
    end
    assert.same({ calls = 4, plans = 1, kernels = 1, breaks = {} }, moth.compile_stats(step))
  end)

  it("is part of a whole training step", function()
    local function train(compile)
      moth.seed(1)
      local model = moth.nn.Sequential(moth.nn.Linear(3, 4), moth.nn.Tanh(), moth.nn.Linear(4, 2)):to("cuda")
      local optimizer = moth.optim.SGD(model:parameters(), { lr = 0.1, momentum = 0.9 })
      local step = compile(function(x, labels)
        moth.cross_entropy(model(x), labels):backward()
        optimizer:step()
        optimizer:zero_grad()
      end)
      for i = 1, 6 do
        optimizer.lr = 0.1 / i
        moth.scope(step, moth.randn({ 4 + i, 3 }):to("cuda"), moth.randint(1, 2, { 4 + i }):to("cuda"))
      end
      return model[1].weight:to("cpu")
    end
    helpers.close(train(function(fn) return fn end), train(moth.compile), 0)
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
