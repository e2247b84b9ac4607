--- What the export is tried on. A program gives a function, and a maker of its inputs for a size, in which
--- `sized(t, names)` marks the dynamic dimensions.
local helpers = require("spec.support.helpers")
local moth = require("moth")

local nn, randn = moth.nn, moth.randn

local programs = {}

local function example(name)
  local path = package.path
  package.path = "examples/?.lua;" .. path
  local module = require(name)
  package.path = path
  return module
end

local function batch_of(...)
  local shape = { ... }
  return function(n, sized) return sized(randn({ n, unpack(shape) }), { "batch" }) end
end

programs["the example cnn"] = function() return example("cnn.model")(), batch_of(1, 28, 28) end

programs["the example fashion_mnist"] = function()
  return nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10)), batch_of(784)
end

programs["the example love"] = function()
  local flock = {}
  dofile("examples/love/flock.lua").forget(flock)
  flock.brain:load_state_dict(moth.load("examples/love/brain.safetensors"))
  return flock.brain, batch_of(5)
end

programs["the example resnet"] = function()
  return example("resnet.model")({ num_classes = 7 }):eval(),
    function(n, sized) return sized(randn({ n, 3, 9 * n, 11 }), { "batch", nil, "height", "width" }) end
end

programs["the example gpt2"] = function()
  local gpt = example("gpt2.model")({ n_embd = 8, n_head = 2, n_layer = 2, n_positions = 16, vocab_size = 30 })
  local function both(ids) return gpt(ids, gpt:new_cache(ids:size(1), 16)), gpt:loss(ids) end
  return both, function(n, sized) return sized(moth.randint(1, 30, { n, 6 }), { "batch" }) end
end

programs["the example gpt2, at any length"] = function()
  local gpt = example("gpt2.model")({ n_embd = 8, n_head = 2, n_layer = 2, n_positions = 16, vocab_size = 30 })
  local function logits(ids)
    local x = gpt.wte(ids) + gpt.wpe(moth.range(1, ids:size(2)))
    return gpt.lm_head(gpt.ln_f(gpt.h[2](gpt.h[1](x)))), gpt:loss(ids)
  end
  return logits, function(n, sized) return sized(moth.randint(1, 30, { n, n + 3 }), { "batch", "length" }) end
end

programs["the example chat"] = function()
  local config = { vocab_size = 30, hidden_size = 8, intermediate_size = 6, num_hidden_layers = 2, head_dim = 4 }
  config.num_attention_heads, config.num_key_value_heads, config.max_position_embeddings = 4, 2, 16
  config.rope_theta, config.rms_norm_eps, config.eos_token_id = 500, 1e-5, {}
  local llama, Cache = example("chat.model")(config), example("text.cache")
  local function logits(ids)
    return llama:next_logits(ids, Cache.new(2, { 2, ids:size(1), 2, 6, 4 }, llama.norm.weight, 16))
  end
  return function(ids) return moth.no_grad(logits, ids) end, function(n, sized)
    return sized(moth.randint(1, 30, { n, 6 }), { "batch" })
  end
end

programs["the example ppo"] = function()
  local agent = example("ppo.agent")(4, 2, 8)
  local function act(observations, state)
    local policy, values, remembered = agent(observations, state)
    return policy.logits, policy:entropy(), values, remembered
  end
  return act,
    function(n, sized)
      return sized(randn({ n + 1, n, 4 }), { "steps", "carts" }), sized(randn({ 1, n, 8 }), { [2] = "carts" })
    end
end

programs["the example engine"] = function()
  local step = dofile("examples/engine/step.lua")
  local calm = moth.mode({
    name = "calm",
    fallback = moth.fallthrough,
    ops = { randn = function(_, call) return moth.ones(call[1]) end },
  })
  local function pure(position, velocity, x, y)
    position, velocity = position:clone(), velocity:clone()
    return moth.with(calm, step, position, velocity, x, y), position, velocity
  end
  return pure,
    function(n, sized) return sized(randn({ n, 2 }), { "birds" }), sized(randn({ n, 2 }), { "birds" }), n / 4, -n end
end

programs["the example cloth"] = function()
  local file = assert(io.open("examples/cloth.lua"))
  local simulation = file:read("*a"):match("\n(local SIZE, .-)\nlocal winds")
  file:close()
  local frame, hanging =
    assert(loadstring("local moth, options = ...\n" .. simulation .. "\nreturn frame, hanging"))(moth, { size = 4 })
  local function play(winds)
    return (moth.scan(function(cloth, wind) return frame(cloth, wind) end, hanging, winds))
  end
  return play, batch_of(4, 1, 3)
end

for _, name in ipairs({ "LSTM", "GRU", "RNN" }) do
  programs["two layers of " .. name] = function()
    return nn[name](3, 4, { num_layers = 2, bidirectional = true, batch_first = true, bias = name ~= "RNN" }),
      function(n, sized) return sized(randn({ n, n + 1, 3 }), { "batch", "steps" }) end
  end
end

programs["a recurrence without a projection"] = function()
  local weight = randn({ 2, 2 })
  return function(x) return (x:recurrence(x[1], nil, weight, nil, "relu")) end, batch_of(3, 2)
end

programs["a U-Net, at odd sizes too"] = function()
  local down, up, norm = nn.Conv2d(2, 4, 3, { padding = 1 }), nn.ConvTranspose2d(4, 2, 3, 2, 1), nn.GroupNorm(2, 4)
  local function net(x)
    local deep = norm(down(x)):gelu():max_pool2d(2, { ceil_mode = true })
    return up(deep), moth.cat({ x, deep:interpolate({ x:size(3), x:size(4) }, { mode = "bilinear" }) }, 2)
  end
  return net, function(n, sized) return sized(randn({ n, 2, n + 4, 6 }), { "batch", nil, "height" }) end
end

programs["attention whose keys and mask name one size differently"] = function()
  return function(query, key, mask) return query:attention(key, key, mask:gt(0)) end, function(n, sized)
    return randn({ 2, 4 }), sized(randn({ n, 4 }), { "keys" }), sized(randn({ n }), { "all" })
  end
end

programs["writes through views"] = function()
  local function written(x)
    local y = x:clone()
    local column, turned, before = y:select(2, 2), y:t(), y * 1
    y[1]:mul_(2)
    turned:slice(1, 2, 3):add_(column)
    y[{ -1, 1 }] = 7
    y[y:lt(-1)] = 0
    y:diagonal():neg_()
    local copy = turned:reshape({ -1 }):zero_()
    return y, column, turned, before, copy, y:view({ -1 }):exp_()
  end
  return written, batch_of(3)
end

programs["arithmetic on sizes and numbers"] = function()
  local function computed(x, k)
    local n = x:size(1)
    local half = (n - n % 2) / 2
    return x:slice(1, 1, half) * (k ^ 2 / n), moth.range(1, n) * 3, moth.tensor({ k, n }), x[n], half, -k % 3, 5, true
  end
  return computed, function(n, sized) return sized(randn({ n, 2 }), { "n" }), n + 0.25 end
end

programs["integers"] = function()
  local function computed(a, k)
    local small, large = a:to("int8"), a * helpers.int64(2 ^ 53) + 1
    return a:floor_divide(-3),
      a % -3,
      a:fmod(a:abs() + 1),
      a / 2,
      a * k,
      small * small,
      a ^ 3,
      large:eq(2 ^ 53),
      large % 7
  end
  return computed, function(n, sized) return sized(moth.randint(-50, 50, { n, 4 }), { "n" }), n end
end

programs["integers past 32 bits"] = function()
  local function computed(a)
    local large = a * 2 ^ 29 + a:gt(5):to("int64") * helpers.int64(2 ^ 60) + 1
    local extremes = { large:maximum(1), large:clamp(-5, 2 ^ 32), large:amax(2), large:amin(), (large:sort(2)) }
    return large:sum(2), large:cumsum(1), large:abs(), large:bitwise_right_shift(31), extremes
  end
  return computed, function(n, sized) return sized(moth.randint(-8, 8, { n, 16 }), { "n" }) end
end

programs["NaN and infinities"] = function()
  local function computed(x)
    x = moth.cat({ x, moth.tensor({ { 1, 0 / 0, 1 / 0 }, { -1 / 0, 2, 2 } }) })
    return x:amax(2), x:argmin(2), x:relu(), x:sign(), x:clamp(0, 1), x:erf(), x:nan_to_num(), x:sort(2)
  end
  return computed, batch_of(3)
end

programs["indices from 1"] = function()
  local function picked(x)
    local rows, columns = helpers.ints({ 1, -1, 2 }), helpers.ints({ 3, 1, -2 })
    local best = x:argmax(2, true)
    return x:index({ rows, columns }), x:gather(2, best), x:scatter(2, best, 9), best:one_hot(3), x:topk(2)
  end
  return picked, batch_of(3)
end

programs["16-bit floats"] = function()
  return function(x) return (x:to("float16") * 3):to("float32"), x:to("bfloat16"):t():relu():to("float32") end,
    batch_of(2)
end

programs["a scan and its gradient"] = function()
  local function run(xs, k)
    return moth.scan(function(state, x) return (state * k + x):tanh(), state:slice(1, 2) end, xs[1], xs)
  end
  local function both(xs, k)
    return moth.grad(function(own) return select(2, run(own, k)):square():sum() end)(xs), run(xs, k)
  end
  return both, function(n, sized) return sized(randn({ n, n + 2 }), { "steps", "width" }), 1 / n end
end

return programs
