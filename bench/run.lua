-- Prints the tables of docs/performance.md.
-- usage: moth bench/run.lua MOTH PYTHON [only the rows with this text]
package.path = (arg[0]:match("^(.*/)") or "./") .. "?.lua;" .. package.path
local compare = require("compare")
local moth = require("moth")

compare.describe()

compare.table({
  title = "Small work, on one thread",
  threads = { 1 },
  rounds = 8,
  rows = {
    { title = "A mix of small ops, in a scope", work = "small plain mix scope", peer = "small plain mix", target = 24 },
    { title = "The mix, collected", work = "small plain mix", target = 10 },
    { title = "The mix under 1 mode", work = "small modes 1 mix scope", peer = "small modes 1 mix", target = 16 },
    { title = "The mix under 3 modes", work = "small modes 3 mix scope", peer = "small modes 3 mix", target = 13 },
    { title = "The mix through a wrapper", work = "small wrapper mix scope", peer = "small wrapper mix", target = 10 },
    { title = "The mix, JIT off", work = "small plain mix jit-off", peer = "small plain mix", target = 6 },
    { title = "The mix, JIT off, 1 mode", work = "small modes 1 mix jit-off", peer = "small modes 1 mix", target = 8 },
    { title = "4-element add, in a scope", work = "small plain add scope", peer = "small plain add", target = 24 },
    { title = "4-element add, collected", work = "small plain add", target = 10 },
    { title = "4-element add under 1 mode", work = "small modes 1 add scope", peer = "small modes 1 add", target = 16 },
    { title = "4-element add, typed, from C", work = "typed add " .. arg[1]:match("^(.*)/"), target = 10 },
    { title = "A program of 400 call sites, for each op", work = "small call_sites", target = 9 },
    { title = "64-128-128-8 ReLU network, one input", work = "small network", target = 6 },
    { title = "An epoch of the Fashion-MNIST example", work = "small epoch", target = 1.5, rounds = 3 },
  },
})

compare.table({
  title = "Gradients: forward and backward, on one thread",
  threads = { 1 },
  rounds = 8,
  checks_notes = true,
  rows = {
    { title = "A chain of 100 4-element ops, for each op", work = "gradients chain 25", target = 5 },
    { title = "A GRU written by hand, 50 steps of 16x32", work = "gradients gru 50 16 32", target = 2.5 },
    { title = "A training step of an 8-64-64-2 network, batch 32", work = "gradients training 32 64", target = 3.5 },
    { title = "A step with a gradient penalty", work = "gradients penalty 32 64", target = 1 },
    { title = "300 steps of 48 springs, written through views", work = "gradients springs 300 48" },
    { title = "A transformer's training step", work = "gradients transformer 8 128 128 4", rounds = 2 },
  },
})

compare.table({
  title = "Recurrent layers: forward and backward, on one thread",
  threads = { 1 },
  rounds = 5,
  checks_notes = true,
  rows = {
    { title = "An LSTM of 128, 100 steps, batch 32", work = "recurrent layer LSTM 100 32 128", target = 1 },
    { title = "The same, batch 1", work = "recurrent layer LSTM 100 1 128", target = 2 },
    { title = "A GRU of 128, 100 steps, batch 32", work = "recurrent layer GRU 100 32 128" },
    { title = "The PPO example's update", work = "recurrent ppo", target = 3 },
  },
})

compare.table({
  title = "Gradients: peak memory in tensors",
  threads = { 1 },
  rounds = 1,
  checks_notes = true,
  in_bytes = true,
  rows = {
    {
      title = "That transformer: 8x128 tokens, width 128, 4 layers",
      work = "gradients transformer_peak 8 128 128 4",
      target = 1,
    },
    { title = "4x256 tokens, width 256, 4 layers", work = "gradients transformer_peak 4 256 256 4", target = 1 },
  },
})

compare.alone({
  title = "Gradients: peak memory of the process",
  rounds = 1,
  in_bytes = true,
  rows = {
    { title = "A backward pass through a million small ops (target: 1 GB)", work = "gradients long_peak 1000000" },
  },
})

local squares = {}
for _, op in ipairs({
  { "add", "add" },
  { "exp", "exp" },
  { "tanh", "tanh" },
  { "sum", "sum" },
  { "sum over the first dimension", "sum_first" },
  { "softmax", "softmax" },
  { "layer_norm", "layer_norm" },
  { "transposed copy", "transpose" },
}) do
  for _, size in ipairs({ 1024, 4096 }) do
    local title, work = ("%s, %d²"):format(op[1], size), ("arrays square %s %d"):format(op[2], size)
    squares[#squares + 1] = { title = title, work = work, target = 0.95 }
  end
end
compare.table({ title = "Large arrays", threads = { 1, 2 }, rounds = 3, rows = squares, mean = 1.3 })

compare.table({
  title = "Products and points",
  threads = { 1, 2 },
  rounds = 3,
  rows = {
    { title = "add of 100,000x3 and 3", work = "arrays translate 100000", target = 3 },
    { title = "amax of each row, 1024²", work = "arrays square amax 1024" },
    { title = "argmax of each row, 1024²", work = "arrays square argmax 1024" },
    { title = "randn, 1024²", work = "arrays square randn 1024" },
    { title = "matmul, 100,000x3 by 3x3", work = "arrays matmul 100000 3 3" },
    { title = "matmul, 100,000 pairs of 3x3", work = "arrays stacks 100000 3" },
    { title = "matmul, 64²", work = "arrays matmul 64 64 64", target = 0.9 },
    { title = "matmul, 256²", work = "arrays matmul 256 256 256", target = 0.9 },
    { title = "matmul, 1024²", work = "arrays matmul 1024 1024 1024", target = 0.9 },
    { title = "Weights: 1x768 by 768x3072", work = "arrays weights 1 768 3072" },
    { title = "Weights: 1x768 by 50257x768 transposed", work = "arrays weights 1 768 50257 transposed" },
    { title = "Weights: 8x768 by 3072x768 transposed", work = "arrays weights 8 768 3072 transposed" },
  },
})

--- A row for a linear layer with a weight of 1,100x1,000.
local function layer(title, kind, rows, row)
  row.title, row.work = title, ("products linear %s %d 1000 1100"):format(kind, rows)
  return row
end

compare.table({
  title = "16-bit and quantised products: a weight of 1,100x1,000",
  threads = { 1, 2 },
  rounds = 3,
  checks_notes = true,
  rows = {
    layer("bfloat16, 1 row", "bfloat16", 1, { target = 1.2 }),
    layer("bfloat16, 8 rows", "bfloat16", 8, {}),
    layer("bfloat16, 900 rows", "bfloat16", 900, { target = 0.8 }),
    layer("float16, 1 row", "float16", 1, {}),
    layer(
      "float32, 900 rows, against ONNX Runtime",
      "float32",
      900,
      { peer = "products onnx_linear 900 1000 1100", target = 0.95 }
    ),
    layer("8 bits, 1 row, against bfloat16", "q8", 1, { peer = "products linear bfloat16 1 1000 1100" }),
    layer("8 bits, 900 rows, against bfloat16", "q8", 900, { peer = "products linear bfloat16 900 1000 1100" }),
    { title = "float32 to bfloat16, 1024²", work = "products convert float32 bfloat16 1024" },
    { title = "float16 to float32, 1024²", work = "products convert float16 float32 1024" },
    {
      title = "Gradients of 3 layers of 1,024, batch 512, under autocast",
      work = "products training bfloat16 512 1024",
    },
    {
      title = "The same, against Moth without autocast",
      work = "products training bfloat16 512 1024",
      lua_peer = "products training float32 512 1024",
      target = 1.2,
    },
  },
})

compare.table({
  title = "Models",
  threads = { 1, 2 },
  rounds = 3,
  rows = {
    { title = "An epoch of a small CNN", work = "models cnn_epoch", target = 1.2, rounds = 2 },
    { title = "GPT-2, for each token", work = "models gpt2", target = 1.2 },
    { title = "ResNet-18, one image", work = "models resnet18", target = 0.8 },
  },
})

compare.table({
  title = "Compiled inference, against ONNX Runtime",
  threads = { 1, 2 },
  rounds = 3,
  checks_notes = true,
  rows = {
    { title = "ResNet-18, one image", work = "models compiled_resnet18 1 224", target = 1.2 },
    { title = "MobileNetV2 from an ONNX file", work = "models onnx_mobilenet 1 224", target = 0.9 },
    { title = "MiniLM from its ONNX file, 48 tokens", work = "models onnx_minilm 48", target = 0.9 },
    { title = "MiniLM, 8 tokens", work = "models onnx_minilm 8" },
    { title = "MiniLM, 256 tokens", work = "models onnx_minilm 256" },
    {
      title = "MobileNetV2, traced",
      work = "models onnx_mobilenet 1 224 traced",
      peer = "models onnx_mobilenet 1 224",
    },
    { title = "MiniLM, 8 tokens, traced", work = "models onnx_minilm 8 traced", peer = "models onnx_minilm 8" },
  },
})

compare.table({
  title = "SmolLM2-135M, against llama.cpp",
  threads = { 1, 2 },
  rounds = 2,
  rows = {
    { title = "A token in bfloat16", work = "chat decode 16 16", target = 1.5 },
    { title = "A token in 8 bits", work = "chat decode 8 16", target = 1 },
    { title = "A token in 4 bits", work = "chat decode 4 16", target = 0.8 },
    { title = "A token in 8 bits, after 1,000", work = "chat decode 8 1000", rounds = 1 },
    { title = "A prompt of 223 tokens in bfloat16", work = "chat prompt 16 223", target = 0.9 },
    { title = "The same in 8 bits", work = "chat prompt 8 223" },
  },
})

compare.table({
  title = "SmolLM2-135M: predicting a text, against llama.cpp",
  threads = { 1 },
  rounds = 1,
  rows = {
    { title = "float32, against bfloat16", work = "chat perplexity 32", peer = "chat perplexity 16" },
    { title = "8 bits, against Q8_0", work = "chat perplexity 8" },
    { title = "4 bits, against Q4_0", work = "chat perplexity 4" },
  },
})

compare.alone({
  title = "SmolLM2-135M: peak memory of the process, less the cache (target: 1.3 times the weights)",
  rounds = 1,
  in_bytes = true,
  rows = {
    { title = "bfloat16", work = "chat peak 16 512" },
    { title = "8 bits", work = "chat peak 8 512" },
    { title = "4 bits", work = "chat peak 4 512" },
  },
})

compare.table({
  title = "Transforms",
  threads = { 1 },
  rounds = 8,
  rows = {
    { title = "4-element add under vmap", work = "transforms op add", target = 3 },
    { title = "A broadcast under vmap", work = "transforms op broadcast", target = 3 },
    { title = "matmul under vmap", work = "transforms op matmul", target = 3 },
    { title = "view under vmap", work = "transforms op view", target = 3 },
    { title = "A whole vmap call of two ops", work = "transforms call", target = 5 },
    { title = "The example's gradients for each of 64 images", work = "transforms per_example", target = 1 },
  },
})

local ragged = { { title = "linear", work = "nested linear" } }
for op in ("gelu layer_norm mean softmax to_padded attention"):gmatch("%S+") do
  ragged[#ragged + 1] = { title = op, work = "nested ragged " .. op }
end
compare.table({ title = "Nested: 1,000 rows of up to 64x64", threads = { 1 }, rounds = 4, rows = ragged })

compare.table({
  title = "Sparse products",
  threads = { 1, 2 },
  rounds = 2,
  rows = {
    { title = "100² with 500 values, by 8 columns", work = "sparse matmul 100 500 8", target = 1 },
    { title = "10,000² with 100,000 values, by a column", work = "sparse matmul 10000 100000 1", target = 1 },
    { title = "The same by 64 columns", work = "sparse matmul 10000 100000 64", target = 1 },
    { title = "Coalesced, with its gradient", work = "sparse gradient 10000 100000 64", target = 1 },
    {
      title = "Coalesced, against the peer's CSR",
      work = "sparse matmul 10000 100000 64",
      peer = "sparse matmul 10000 100000 64 csr",
    },
  },
})

compare.table({
  title = "Linear algebra and FFTs in float32, on one thread",
  threads = { 1 },
  rounds = 3,
  checks_notes = true,
  rows = {
    { title = "`solve`, 256², for a vector", work = "linalg solve 1 256 1", target = 0.9 },
    { title = "`solve`, 256², for 256 columns", work = "linalg solve 1 256 256", target = 0.9 },
    { title = "`solve`, 100,000 of 3x3", work = "linalg solve 100000 3 1", target = 5 },
    { title = "`cholesky`, 256²", work = "linalg unary cholesky 1 256", target = 0.9 },
    { title = "`eigh`, 256²", work = "linalg unary eigh 1 256", target = 0.9 },
    { title = "`svd`, 10,000 of 3x3", work = "linalg unary svd 10000 3" },
    { title = "`rfft`, 256 rows of 1,024", work = "linalg fourier rfft 256 1024", target = 0.5 },
    { title = "`fft2`, 256²", work = "linalg fourier fft2 256 256" },
  },
})

compare.table({
  title = "Distributed: an epoch on ranks of one thread",
  threads = { 1 },
  rounds = 2,
  rows = {
    { title = "One rank, batches of 64", work = "distributed epoch 1 64" },
    { title = "Two ranks, batches of 64", work = "distributed epoch 2 64", target = 1 },
    { title = "Two ranks, batches of 1,024", work = "distributed epoch 2 1024", target = 1 },
  },
})

compare.apart("Frames", "frames.lua")

compare.table({
  title = "Compiled",
  threads = { 1 },
  rounds = 3,
  rows = {
    { title = "A step of 100,000 particles", work = "compiled particles", target = 8 },
    {
      title = "The same, against torch.compile",
      work = "compiled particles",
      peer = "compiled particles_compiled",
      rounds = 2,
    },
    { title = "64-128-128-8 network, one input", work = "compiled network", target = 8 },
    {
      title = "64-128-128-8 network, one input, against ONNX Runtime",
      work = "compiled network",
      peer = "compiled network_onnx",
    },
    {
      title = "A policy for 50 to 100 agents, a new count on each frame, against Moth uncompiled",
      work = "compiled crowd 100",
      lua_peer = "compiled crowd 100 plain",
      target = 1,
    },
    {
      title = "The same for 2,500 to 5,000",
      work = "compiled crowd 5000",
      lua_peer = "compiled crowd 5000 plain",
      target = 1,
    },
  },
})

compare.table({
  title = "Compiled gradients",
  threads = { 1 },
  rounds = 5,
  checks_notes = true,
  rows = {
    {
      title = "A training step of an 8-64-64-2 network, batch 32, against JAX",
      work = "gradients training 32 64 compiled",
      peer = "jitted training 32 64",
      target = 2,
    },
    {
      title = "The same of a 784-256-10 network, batch 64",
      work = "gradients classifier 64 256 compiled",
      peer = "jitted classifier 64 256",
      target = 1.3,
    },
    {
      title = "`grad` of 300 steps of 48 springs, against Moth uncompiled",
      work = "gradients rollout 300 48 compiled",
      lua_peer = "gradients rollout 300 48",
    },
    { title = "The same, traced", work = "gradients rollout 300 48 traced", lua_peer = "gradients rollout 300 48" },
  },
})

compare.alone({
  title = "Compiled: the costs",
  rounds = 5,
  rows = {
    {
      title = "The particle step's first call, beside 500,000 tables (target: 5 ms)",
      work = "compiled first_call 500000",
    },
    { title = "A warm call in a scope (target: no request to the allocator)", work = "compiled warm_call" },
  },
})

--- Each row with generated C. One that has a target also runs with no compiler, and a third of that.
---@param rows bench.Row[]
---@return bench.Row[]
local function with_both_executors(rows)
  local both = {}
  for _, row in ipairs(rows) do
    for _, executor in ipairs({ "generated", row.target and "blocks" }) do
      local is_blocks = executor == "blocks"
      both[#both + 1] = {
        title = row.title .. (is_blocks and ", with no compiler" or ""),
        work = row.work .. " " .. executor,
        peer = row.peer or row.work,
        lua_peer = row.lua_peer,
        target = row.target and is_blocks and math.ceil(row.target / 3 * 100 - 1e-9) / 100 or row.target,
      }
    end
  end
  return both
end

local in_c = ("loops in_c %s "):format(arg[1]:match("^(.*)/"))
compare.table({
  title = "Simulation loops",
  threads = { 1 },
  rounds = 3,
  checks_notes = true,
  rows = with_both_executors({
    { title = "100,000 particles, against Numba", work = "loops particles 100000", target = 0.9 },
    { title = "100,000 particles, against C", work = "loops particles 100000", lua_peer = in_c .. "particles 100000" },
    {
      title = "100,000 particles in a host's structs, against C",
      work = "loops structs 100000",
      lua_peer = in_c .. "structs 100000",
    },
    { title = "A five-point stencil, 600², against Numba", work = "loops stencil 600", target = 0.9 },
    { title = "A five-point stencil, 600², against C", work = "loops stencil 600", lua_peer = in_c .. "stencil 600" },
    { title = "Gravity of 900 bodies, against C", work = "loops gravity 900", lua_peer = in_c .. "gravity 900" },
    { title = "Gravity of 900 bodies, against Numba", work = "loops gravity 900", target = 0.5 },
    {
      title = "The gradient of a loss on that gravity, against JAX",
      work = "loops gravity_gradient 900",
      peer = "jitted gravity_gradient 900",
    },
    { title = "1,000 boids, against Numba", work = "loops boids 1000" },
    {
      title = "`grad` of a scan of 300 steps of 48 springs, against JAX",
      work = "loops springs 300 48 plain",
      peer = "jitted springs 300 48",
      target = 0.7,
    },
    {
      title = "`grad` of that scan, traced, against JAX",
      work = "loops springs 300 48 traced",
      peer = "jitted springs 300 48",
      target = 0.7,
    },
    { title = "cdist of 2,000x3 points, against PyTorch", work = "loops cdist 2000" },
  }),
})

local threaded = with_both_executors({
  { title = "A five-point stencil, 2,000²", work = "loops stencil 2000" },
  { title = "Gravity of 4,000 bodies", work = "loops gravity 4000" },
})
for _, row in ipairs(threaded) do
  row.lua_peer, row.target = row.work, 1.6
end
compare.table({
  title = "Simulation loops on two threads, against Moth on one",
  threads = { 2 },
  peer_threads = 1,
  rounds = 3,
  checks_notes = true,
  rows = threaded,
})

compare.alone({
  title = "Simulation loops: peak memory in tensors",
  rounds = 1,
  in_bytes = true,
  rows = with_both_executors({
    { title = "Gravity of 20,000 bodies with its gradient", work = "loops gravity_peak 20000" },
  }),
})

compare.table({
  title = "The game, against plain LuaJIT",
  threads = { 1 },
  rounds = 3,
  rows = { { title = "A frame's tensor work (target: 2 ms)", work = "game frame", lua_peer = "game plain_frame" } },
})

compare.table({
  title = "In lockstep, against Moth outside it",
  threads = { 1 },
  rounds = 3,
  rows = {
    { title = "The game's frame", work = "lockstep game frame", lua_peer = "game frame", target = 0.5 },
    {
      title = "A training step of an 8-64-64-2 network",
      work = "lockstep gradients training 32 64",
      lua_peer = "gradients training 32 64",
      checks_notes = true,
    },
    { title = "exp, 1024²", work = "lockstep arrays square exp 1024", lua_peer = "arrays square exp 1024" },
    {
      title = "softmax, 1024²",
      work = "lockstep arrays square softmax 1024",
      lua_peer = "arrays square softmax 1024",
    },
    {
      title = "matmul, 1024²",
      work = "lockstep arrays matmul 1024 1024 1024",
      lua_peer = "arrays matmul 1024 1024 1024",
    },
    {
      title = "ResNet-18, compiled",
      work = "lockstep models compiled_resnet18 1 224",
      lua_peer = "models compiled_resnet18 1 224",
      checks_notes = true,
    },
  },
})

compare.apart("Scaling", "scaling.lua")

-- The time includes starting a shell, and the process ends when it has printed its peak memory.
local FIRST_OP = [[-e 'local _ = require("moth").ones({ 4 }) + 1
  print(io.open("/proc/self/status"):read("*a"):match("VmHWM:%s*(%d+)"))']]
if compare.is_chosen("Start-up") then
  local fastest, kilobytes = math.huge, 0
  for _ = 1, 30 do
    local start = moth.clock()
    kilobytes = assert(tonumber(compare.output_of("exec " .. arg[1] .. " " .. FIRST_OP)))
    fastest = math.min(fastest, moth.clock() - start)
  end
  local line = "\nStart-up to the first op: %.1f ms and %.1f MB (targets: 10 ms, 15 MB)"
  print(line:format(fastest * 1e3, kilobytes / 1024))
end

compare.finish()
