--- Checks that this build, on this machine, gives the recorded bits in a deterministic context. It needs only Moth.
--
-- usage: moth tests/lockstep.lua [plain|compiled THREADS]...
-- Each run hashes 100 training steps, 1,000 simulation steps and a sweep of the maths functions. Without arguments,
-- the runs are `plain 1 compiled 3`.
local ffi = require("ffi")
local moth = require("moth")

local nn = moth.nn

local RECORDED = "1d91f1fa-ce0aad22-b74f478c"

--- Two polynomials of the elements' bits, modulo primes that keep their arithmetic exact. All NaNs count alike.
local function hash(tensors)
  local first, second = 1, 1
  for _, t in ipairs(tensors) do
    local own = t:detach():nan_to_num(12345):contiguous()
    local words = ffi.cast("const uint16_t *", own:data())
    for i = 0, own:numel() * own:element_size() / 2 - 1 do
      first, second = (first * 92821 + words[i]) % 4294967291, (second * 486187 + words[i]) % 4294967279
    end
    own:free()
  end
  return ("%04x%04x"):format(first % 65536, second % 65536)
end

--- A classifier learns which of four filters answers most to an image: its convolutions by SGD, and the rest by Adam.
local function train(prepare)
  local body = nn.Sequential(
    nn.Conv2d(2, 12, 3, { padding = 1 }),
    nn.BatchNorm2d(12),
    nn.ReLU(),
    nn.MaxPool2d(2),
    nn.Conv2d(12, 16, 3, { padding = 1 }),
    nn.SiLU(),
    nn.AvgPool2d(2)
  )
  local head =
    nn.Sequential(nn.Flatten(), nn.Linear(144, 300), nn.GELU(), nn.LayerNorm(300), nn.Dropout(0.1), nn.Linear(300, 4))
  local sgd = moth.optim.SGD(body:parameters(), { lr = 0.02, momentum = 0.9 })
  local adam = moth.optim.Adam(head:parameters(), { lr = 0.002 })
  local schedule = moth.optim.lr_scheduler.CosineAnnealingLR(adam, 100)
  local filters, losses = moth.randn({ 288, 4 }), moth.zeros({ 100 })
  local learn = prepare(function(images, labels)
    local loss = moth.cross_entropy(head(body(images)), labels)
    loss:backward()
    sgd:step()
    adam:step()
    return loss:detach()
  end)
  for step = 1, 100 do
    moth.scope(function()
      local images = moth.randn({ 16, 2, 12, 12 })
      losses[step] = learn(images, images:flatten(2):matmul(filters):argmax(2))
      sgd:zero_grad()
      adam:zero_grad()
      schedule:step()
    end)
  end
  assert(losses:slice(1, 91):mean():item() < losses:slice(1, 1, 10):mean():item(), "it has not learnt")
  return { losses, unpack(nn.Sequential(body, head):parameters()) }
end

--- Particles swirl about their centre, and a network steers the first few. The least difference grows.
local function simulate(prepare)
  local position, velocity = moth.randn({ 2100, 2 }), moth.zeros({ 2100, 2 })
  local brain = nn.Sequential(nn.Linear(2, 24), nn.Tanh(), nn.Linear(24, 2))
  local advance = prepare(function(time)
    local offset = position - position:mean(1)
    local distance = (offset:square():sum(2, true) + 0.01):sqrt()
    local swirl = (position:flip(2) * 3 + time):sin() * (-distance):exp()
    velocity:mul_(0.99):add_(swirl - offset / distance, { alpha = 0.05 })
    velocity:slice(1, 1, 20):add_(brain(offset:slice(1, 1, 20)):softmax(2), { alpha = 0.01 })
    position:add_(velocity, { alpha = 0.05 })
  end)
  for step = 1, 1000 do
    moth.scope(moth.no_grad, advance, step / 64)
    if step == 500 and moth.wait_for_loops then moth.wait_for_loops() end
  end
  assert(position:isfinite():all():item(), "the particles have flown off")
  return { position, velocity }
end

local UNARY = "exp expm1 log log1p log2 log10 sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc "
  .. "erfinv digamma sigmoid elu gelu softplus sqrt floor round"

--- Numbers of both signs and many sizes, which include subnormal results and far angles.
local function sweep(prepare)
  local results = {}
  for _, dtype in ipairs({ "float32", "float64" }) do
    local x = moth.randn({ 301 }, { dtype = dtype })
    x = moth.cat({ x, x * 40, (x * 15):exp() })
    for name in UNARY:gmatch("%S+") do
      results[#results + 1] = prepare(moth[name])(x)
    end
    for name in ("pow atan2 hypot logaddexp remainder"):gmatch("%S+") do
      results[#results + 1] = prepare(moth[name])(x, x:roll(150, 1))
    end
  end
  return results
end

local function run(way, threads)
  assert((way == "plain" or way == "compiled") and threads, "usage: lockstep.lua [plain|compiled THREADS]...")
  moth.configure({ deterministic = true, threads = threads })
  local prepare, hashes = way == "compiled" and moth.compile or function(fn) return fn end, {}
  for i, part in ipairs({ train, simulate, sweep }) do
    moth.seed(i)
    hashes[i] = moth.scope(function() return hash(part(prepare)) end)
  end
  return table.concat(hashes, "-")
end

local runs, agree = arg[1] and arg or { "plain", 1, "compiled", 3 }, true
for i = 1, #runs, 2 do
  local found = run(runs[i], tonumber(runs[i + 1]))
  print(("%s, threads %d: %s"):format(runs[i], runs[i + 1], found))
  agree = agree and found == RECORDED
end
if not agree then error("the recorded hash is " .. RECORDED .. ", for training, simulation and sweep", 0) end
