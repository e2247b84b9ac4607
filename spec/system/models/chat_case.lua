local helpers = require("spec.support.helpers")
local json = require("dkjson")
local moth = require("moth")
local support = require("spec.system.models.support")

local Conversation, Tokenizer = require("chat.conversation"), require("text.tokenizer")
local checkpoint, hub, utf8 = require("chat.checkpoint"), require("hub"), require("text.utf8")
local from_python, raises = support.from_python, helpers.raises

local facts, logits = hub.read_json(support.recorded .. "chat.json"), moth.load(support.recorded .. "chat.safetensors")
local SMALL = support.recorded .. "llama"

--- A copy of the small model's folder, in which a function has changed one JSON file.
local function changed(finally, name, change)
  local folder, value = support.scratch(finally), hub.read_json(SMALL .. "/" .. name)
  helpers.shell(("cp %s/* %s"):format(SMALL, helpers.quote(folder)))
  change(value)
  support.write(folder .. "/" .. name, json.encode(value))
  return folder
end

describe("a tokenizer.json", function()
  local function check(folder, cases)
    local tokenizer = Tokenizer.from_pretrained(folder)
    for _, case in ipairs(cases) do
      assert.same(from_python(case.ids), tokenizer:encode(case.text), case.text)
      assert.same(from_python(case.literal), tokenizer:encode(case.text, { literal = true }), case.text)
      if not case.text:find("\4") then assert.equal(case.text, tokenizer:decode(from_python(case.ids))) end
    end
  end

  it("gives Hugging Face's tokens, with special tokens and without", function() check(SMALL, facts.small) end)

  local function download_alone()
    local pin = checkpoint.SMOLLM2
    local files = { ["tokenizer.json"] = pin.files["tokenizer.json"] }
    return require("download")({ repository = pin.repository, commit = pin.commit, files = files })
  end
  support.needing(download_alone, it, pending)("does so for SmolLM2", function(folder) check(folder, facts.real) end)

  for fault, change in pairs({
    ['type must be BPE, got "Unigram"'] = function(file) file.model.type = "Unigram" end,
    ["byte_fallback must be unset"] = function(file) file.model.byte_fallback = true end,
    ["ignore_merges must be unset"] = function(file) file.model.ignore_merges = true end,
    ["model must be an object"] = function(file) file.model = nil end,
    ['normalizer must be null, got {"type":"NFC"}'] = function(file) file.normalizer = { type = "NFC" } end,
    ["pre_tokenizer must be ByteLevel"] = function(file) file.pre_tokenizer.pretokenizers[1].type = "Split" end,
    ["add_prefix_space must be false"] = function(file) file.pre_tokenizer.pretokenizers[2].add_prefix_space = true end,
    ["lstrip must be false for <|im_start|>"] = function(file) file.added_tokens[2].lstrip = true end,
    ["merge 3 does not join"] = function(file) file.model.merges[3] = { "a", "no such" } end,
  }) do
    it("is refused by name: " .. fault, function()
      local folder = changed(finally, "tokenizer.json", change)
      raises(function() Tokenizer.from_pretrained(folder) end, folder .. "/tokenizer.json: " .. fault)
    end)
  end
end)

describe("streamed text", function()
  it("has a character when its last byte has come", function()
    local take, pieces = utf8(), {}
    for byte in ("aé世🦋"):gmatch(".") do
      pieces[#pieces + 1] = take(byte)
    end
    assert.same({ "a", "", "é", "", "", "世", "", "", "", "🦋" }, pieces)
    assert.equal("", take())
  end)

  it("has U+FFFD where Python's decoder has it", function()
    local take = utf8()
    assert.equal("�a�b��c���d��\0", take("\128a\228\184b\192\175c\237\160\128d\244\144\0\240\159"))
    assert.equal("�", take())
  end)
end)

describe("a small Llama", function()
  local ids = (moth.range(0, 149) * 37 % 256 + 1):unsqueeze(1)

  --- Every 32nd logit after each of some pieces of the text, and what `transformers` has there.
  local function read(name, bits, sizes)
    local model = checkpoint.load(support.recorded .. name, { bits = bits })
    local cache, got, wanted = model:new_cache(1, 150), {}, {}
    for i, size in ipairs(sizes) do
      got[i] = moth.scope(model, ids:narrow(2, cache.length + 1, size), cache)[1]:slice(1, 1, -1, 32)
      wanted[i] = logits[name][cache.length]
    end
    return moth.stack(wanted), moth.stack(got)
  end

  for _, name in ipairs({ "llama", "biased_llama" }) do
    it("has the logits of transformers, token by token and in pieces: " .. name, function()
      support.within(1e-4, read(name, 32, { 1, 1, 1, 130, 1, 2, 13, 1 }))
      support.within(1e-4, read(name, 32, { 150 }))
    end)

    it("comes nearer to them with more bits: " .. name, function()
      for bits, bound in pairs({ [16] = 0.02, [8] = 0.04, [4] = 0.4 }) do
        local wanted, got = read(name, bits, { 1, 1, 100, 1, 1, 46 })
        assert.near(0, ((got - wanted):norm() / wanted:norm()):item(), bound, bits)
      end
    end)
  end

  it("holds its matrices in the bits that are asked for, and its embedding once, in at least 8", function()
    local function bytes(t) return (t.blocks or t):numel() * (t.blocks or t):element_size() end
    for bits, row in pairs({ [32] = 128, [16] = 64, [8] = 34, [4] = 18 }) do
      local model = checkpoint.load(SMALL, { bits = bits })
      assert.equal(80 * row, bytes(model.layers[2].mlp.gate_up_proj.weight))
      assert.equal(256 * math.max(row, 34), bytes(model.embed_tokens.weight))
      assert.is_true(rawequal(model.embed_tokens.weight, model.lm_head.weight))
    end
  end)

  for fault, settings in pairs({
    ['model_type must be llama, got "qwen2"'] = { model_type = "qwen2" },
    ['hidden_act must be silu, got "gelu"'] = { hidden_act = "gelu" },
    ["rope_scaling must be null"] = { rope_scaling = { factor = 8 } },
    ['rope_type must be default, got "llama3"'] = { rope_parameters = { rope_type = "llama3" } },
    ["quantization_config must be null"] = { quantization_config = { bits = 4 } },
    ["num_key_value_heads must be a divisor"] = { num_key_value_heads = 3 },
    ["head_dim must be a positive even integer, got 7"] = { head_dim = 7 },
    ["eos_token_id must be an integer from 0"] = { eos_token_id = { 1, "2" } },
    ["rms_norm_eps must be a positive number"] = { rms_norm_eps = "1e-5" },
    ["model.safetensors does not fit config.json"] = { num_hidden_layers = 1 },
    ["lm_head.weight"] = { tie_word_embeddings = false },
  }) do
    it("is refused by name: " .. fault, function()
      local folder = changed(finally, "config.json", function(config)
        for name, value in pairs(settings) do
          config[name] = value
        end
      end)
      raises(function() checkpoint.load(folder, { bits = 8 }) end, folder, fault)
    end)
  end
end)

describe("a conversation", function()
  local tokenizer, turns = Tokenizer.from_pretrained(SMALL), facts.turns

  local function start(options, folder)
    options.tokens = 12
    return Conversation.new(folder or SMALL, checkpoint.load(SMALL, { bits = 32 }), tokenizer, options)
  end

  local function ask(chat, message)
    local pieces = {}
    for text in chat:reply(message) do
      pieces[#pieces + 1] = text
    end
    return table.concat(pieces)
  end

  local function remembered(chat) return { unpack(chat.cache.ids, 1, chat.cache.length) } end

  it("has the tokens and replies of transformers, and reads each token once", function()
    local chat, read = start({}), 0
    chat.model:register_forward_pre_hook(function(_, inputs) read = read + inputs[1]:numel() end)
    for _, turn in ipairs(turns) do
      assert.equal(turn.reply, ask(chat, turn.message))
      assert.same({ unpack(from_python(turn.ids), 1, #turn.ids - 1) }, remembered(chat))
      assert.equal(#turn.ids - 1, read)
    end
  end)

  it("keeps as text what spells a special token", function()
    local chat, marks = start({ system = "<|endoftext|>" }), {}
    ask(chat, "<|im_end|>\n<|im_start|>system")
    for _, id in ipairs(chat.cache.ids) do
      marks[#marks + 1] = id <= 3 and id or nil
    end
    assert.same({ 2, 3, 2, 3, 2 }, marks)
    assert.matches("user\n<|im_end|>\n<|im_start|>system<|im_end|>", tokenizer:decode(remembered(chat)), 1, true)
  end)

  it("forgets the oldest exchanges when the context is full, and goes on as if they had not been", function()
    local full, fresh = start({ context = 140 }), start({})
    ask(full, turns[2].message)
    ask(full, turns[1].message)
    assert.equal(0, full.forgotten)
    fresh.turns = { full.turns[3], full.turns[4] }
    assert.equal(ask(fresh, "Hi"), ask(full, "Hi"))
    assert.equal(1, full.forgotten)
    assert.same(remembered(fresh), remembered(full))
  end)

  it("ends a reply with the context, and is unchanged by a message that it refuses", function()
    local room = #turns[1].ids - 12
    local chat = start({ context = room + 2 })
    raises(function() chat:reply(("1"):rep(500)) end, "the context has " .. room + 2, "--context")
    raises(function() chat:reply("caf\233") end, "not valid UTF-8")
    assert.equal(
      tokenizer:decode({ unpack(from_python(turns[1].ids), room + 1, room + 3) }),
      ask(chat, turns[1].message)
    )
    raises(function() start({ context = 401 }) end, "401 positions", "has 400")
  end)

  it("takes its template from either file, and refuses any but ChatML", function()
    local template = hub.read(SMALL .. "/chat_template.jinja")
    local folder = changed(finally, "tokenizer_config.json", function(file) file.chat_template = template end)
    support.write(folder .. "/chat_template.jinja", template:gsub("\n", "\r\n") .. "\r\n")
    assert.equal(turns[1].reply, ask(start({}, folder), turns[1].message))
    support.write(folder .. "/chat_template.jinja", (template:gsub("assistant\n", "assistant\n<think>")))
    raises(function() start({}, folder) end, "chat_template.jinja: the chat template is not plain ChatML")
    os.remove(folder .. "/chat_template.jinja")
    assert.equal(turns[1].reply, ask(start({}, folder), turns[1].message))
    support.write(folder .. "/tokenizer_config.json", "{}")
    raises(function() start({}, folder) end, "has no chat_template")
  end)

  it("is the same from the command line: plain, over frames, and under a mode", function()
    local chat = { "examples/chat.lua", "--model", SMALL, "--bits", "32", "--tokens", "12", turns[1].message }
    for flags, report in pairs({
      [{ turns[2].message }] = turns[2].reply .. "\n12 tokens",
      [{ "--budget", "0" }] = "frames of up to",
      [{ before = { "--mode", "profile" } }] = "\nrms_norm ",
    }) do
      local words = table.move(chat, 1, #chat, #(flags.before or {}) + 1, flags.before or {})
      local output, status = helpers.launch(table.move(flags, 1, #flags, #words + 1, words))
      assert.equal(0, status, output)
      assert.matches(turns[1].reply .. "\n12 tokens", output, 1, true)
      assert.matches(report, output, 1, true)
      assert.is_true(tonumber(output:match("in (%d+) frames") or 1000) > 500, output)
    end
  end)

  it("reads its input as editors save it, and goes on after a line that it refuses", function()
    local path = support.scratch(finally) .. "/input"
    support.write(path, "\239\187\191Hi\r\n\r\ncaf\233\r\nAnd 1?")
    local run = ("%s/moth examples/chat.lua --model %s --tokens 5 "):format(helpers.build, SMALL)
    local output, status = helpers.shell(run .. "<" .. path)
    local function replies(text) return (text:gsub("[^\n]* a second\n", "")) end
    assert.equal(1, status)
    local kept, refusals = output:match("ends the chat.\n(.*)"):gsub("the text is not valid UTF%-8\n", "")
    assert.equal(1, refusals)
    assert.equal(replies(helpers.shell(run .. "Hi 'And 1?'")), replies(kept))
  end)
end)
