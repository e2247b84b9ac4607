--- SmolLM2-135M, as the chat example runs it. chat.py is its twin, on llama.cpp.
local Tokenizer = require("text.tokenizer")
local checkpoint = require("chat.checkpoint")
local generate = require("text.generate")
local hub = require("hub")
local moth = require("moth")
local timing = require("timing")

local HERE, CONTEXT = arg[0]:match("^(.*/)") or "./", 2048
local folder = checkpoint.download()

local work = {}

--- The tokens of "1, 2, 3" and so on, which the model continues rightly in any number of bits.
---@return integer[]
local function counting()
  local numbers = {}
  for i = 1, 400 do
    numbers[i] = i
  end
  return Tokenizer.from_pretrained(folder):encode(table.concat(numbers, ", "))
end

--- Each of 64 greedy tokens that follow a prompt of `past`.
function work.decode(bits, past)
  local ids, model, best = counting(), checkpoint.load(folder, { bits = bits }), math.huge
  local cache = model:new_cache(1, CONTEXT)
  for _ = 1, 3 do
    local next_id = generate(model, { unpack(ids, 1, past) }, { tokens = 65 }, cache)
    assert(next_id() == ids[past + 1], "the model miscounts")
    local start = moth.clock()
    for i = past + 2, past + 65 do
      assert(next_id() == ids[i], "the model miscounts")
    end
    best = math.min(best, moth.clock() - start)
  end
  return best / 64
end

function work.prompt(bits, length)
  local ids, model = counting(), checkpoint.load(folder, { bits = bits })
  local cache, prompt = model:new_cache(1, CONTEXT), { unpack(ids, 1, length) }
  return timing.best(function()
    cache.length = 0
    assert(generate(model, prompt, { tokens = 1 }, cache)() == ids[length + 1], "the model miscounts")
  end)
end

--- Predicts each token of chat.txt from all those before it.
function work.perplexity(bits)
  local ids = moth.tensor(
    { Tokenizer.from_pretrained(folder):encode(hub.read(HERE .. "chat.txt")) },
    { dtype = "int64" }
  )
  local model, count, loss = checkpoint.load(folder, { bits = bits }), ids:size(2) - 1, 0
  local cache, start = model:new_cache(1, count), moth.clock()
  for _, piece in ipairs(ids:narrow(2, 1, count):split(128, 2)) do
    moth.scope(function()
      local wanted = ids[1]:narrow(1, cache.length + 2, piece:size(2))
      loss = loss + moth.cross_entropy(model.lm_head(model:features(piece, cache))[1], wanted):item() * piece:size(2)
    end)
  end
  return moth.clock() - start, ("perplexity %.3f"):format(math.exp(loss / count))
end

--- The peak resident bytes of the example itself, on a message that nearly fills the context, less the bytes of the
--- keys and values.
function work.peak(bits, context)
  local script, load, weights, cache = HERE .. "../examples/chat.lua", checkpoint.load, 0, {}
  local function bytes(t) return t:numel() * t:element_size() end
  function checkpoint.load(...) ---@diagnostic disable-line: duplicate-set-field
    local model = load(...)
    for _, parameter in ipairs(model:parameters()) do
      weights = weights + bytes(parameter)
    end
    model:register_forward_pre_hook(function(_, inputs) cache = inputs[2] end)
    return model
  end
  local message = "Count on from here:" .. (" 1"):rep(context / 2 - 28)
  _G.arg = { [0] = script, "--bits", tostring(bits), "--context", tostring(context), message }
  dofile(script)
  local filled = #cache.layers * bytes(cache.layers[1]) * cache.length / context
  local peak = 1024 * hub.read("/proc/self/status"):match("VmHWM:%s*(%d+)") - filled
  return peak, ("%.2f times the weights"):format(peak / weights)
end

return work
