local helpers = require("spec.support.helpers")
local moth = require("moth")
local support = require("spec.system.models.support")

local GPT2, Tokenizer, generate = require("gpt2.model"), require("text.tokenizer"), require("text.generate")
local from_python, hub, raises = support.from_python, require("hub"), helpers.raises

local facts, logits = hub.read_json(support.recorded .. "gpt2.json"), moth.load(support.recorded .. "gpt2.safetensors")

local function collect(iterator)
  local ids = {}
  for id in iterator do
    ids[#ids + 1] = id
  end
  return ids
end

describe("GPT-2", function()
  local given = support.needing(GPT2.download, it, pending)
  local prompt, loaded = from_python(facts.texts[2].ids), nil
  local function model_in(folder)
    loaded = loaded or GPT2.from_pretrained(folder)
    return loaded
  end

  given("has the tokens of the real tokenizer, and gets the text back", function(folder)
    local tokenizer = Tokenizer.from_pretrained(folder)
    for _, case in ipairs(facts.texts) do
      assert.same(from_python(case.ids), tokenizer:encode(case.text), case.text)
      assert.equal(case.text, tokenizer:decode(from_python(case.ids)))
    end
    raises(function() tokenizer:encode("caf\233 au lait") end, "not valid UTF-8")
  end)

  given("reads its real merges as editors save them, and ends with an error if the last is lost", function(folder)
    local copy, merges = support.scratch(finally), hub.read(folder .. "/merges.txt")
    helpers.shell(("ln -s %s/* %s && rm %s/merges.txt"):format(helpers.quote(folder), copy, copy))
    support.write(copy .. "/merges.txt", (merges:gsub("\n", " \r")))
    assert.same(prompt, Tokenizer.from_pretrained(copy):encode(facts.prompt))
    support.write(copy .. "/merges.txt", merges:match("^(.*\n)."))
    local output, status = helpers.launch({ "examples/gpt2.lua", "--model", copy, facts.prompt })
    assert.equal(1, status)
    assert.matches(copy .. "/merges.txt has no merge for 'Ġgazed'", output, 1, true)
  end)

  given("has PyTorch's logits within 1e-3: for a prompt, token by token, and on the whole context", function(folder)
    local model = model_in(folder)
    local function check(name, pieces)
      local cache, last = model:new_cache(1, 1024), nil
      for _, ids in ipairs(pieces) do
        last = moth.scope(model, ids:unsqueeze(1), cache)
      end
      support.within(1e-3, logits[name], last[1]:slice(1, 1, -1, 10))
    end
    check("prompt", { helpers.ints(prompt) })
    check("continued", { helpers.ints(prompt), unpack(helpers.ints(from_python(facts.greedy)):split(1)) })
    check("long", (moth.range(0, 1023) * 7919 % 50257 + 1):split(400))
  end)

  given("gives PyTorch's 50 greedy tokens, under the profiler too", function(folder)
    assert.same(from_python(facts.greedy), collect(generate(model_in(folder), prompt, { tokens = 50 })))
    local output, status = helpers.launch({ "--mode", "profile", "examples/gpt2.lua", facts.prompt })
    assert.equal(0, status, output)
    assert.matches(facts.prompt .. facts.continuation .. "\n50 tokens", output, 1, true)
    assert.matches("\nlayer_norm +650 ", output)
  end)

  given("samples by its seed, and among the likeliest", function(folder)
    local function sample(seed, top_k)
      moth.seed(seed)
      return collect(generate(model_in(folder), prompt, { tokens = 6, temperature = 1, top_k = top_k }))
    end
    assert.same(sample(1), sample(1))
    assert.are_not.same(sample(1, 50), sample(2, 50))
    assert.same({ unpack(from_python(facts.greedy), 1, 6) }, sample(1, 1))
  end)

  given("takes under 1.3 times the memory of its weights, with a full context on 4 threads", function(folder)
    local bytes = 0
    for _, parameter in ipairs(model_in(folder):parameters()) do
      bytes = bytes + parameter:numel() * parameter:element_size()
    end
    local run =
      "arg = { [0] = 'gpt2', '--tokens', '20', (' moth'):rep(1005) } package.path = 'examples/?.lua;' .. package.path"
    local report = "dofile('examples/gpt2.lua') print(io.open('/proc/self/status'):read('*a'))"
    local output = helpers.launch({ "-e", "require('moth').configure({ threads = 4 })", "-e", run, "-e", report })
    local peak = 1024 * assert(tonumber(output:match("20 tokens.*VmHWM:%s*(%d+)")), output)
    assert.is_true(peak < 1.3 * bytes, ("%.3f times"):format(peak / bytes))
  end)

  given("starts from an empty prompt, and refuses to go past its context", function(folder)
    assert.equal(2, #collect(generate(model_in(folder), {}, { tokens = 2 })))
    raises(function() generate(model_in(folder), prompt, { tokens = 1026 - #prompt }) end, "1025 positions", "has 1024")
  end)

  given("learns a sentence with LoRA", function()
    local output, status = helpers.launch({ "examples/lora.lua", "The moth keeps its tensors in a lantern." })
    assert.equal(0, status, output)
    assert.not_matches("before: The moth keeps", output, 1, true)
    assert.matches("after: The moth keeps its tensors in a lantern.\n", output, 1, true)
  end)

  it("refuses bad flags, and a folder with another model", function()
    local folder = support.scratch(finally)
    assert.matches("an integer from 0, got '1.5'", (helpers.launch({ "examples/gpt2.lua", "a", "--tokens", "1.5" })))
    raises(function() GPT2.from_pretrained(folder) end, "cannot open " .. folder .. "/config.json")
    support.write(folder .. "/config.json", '{"n_embd": 4, "activation_function": "relu"}')
    raises(function() GPT2.from_pretrained(folder) end, 'activation_function must be gelu_new, got "relu"')
    support.write(folder .. "/config.json", "{")
    raises(function() GPT2.from_pretrained(folder) end, "config.json is no JSON object")
  end)
end)
