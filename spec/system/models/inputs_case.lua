local files = require("spec.io.files.support")
local helpers = require("spec.support.helpers")
local json = require("dkjson")
local moth = require("moth")
local support = require("spec.system.models.support")

local GPT2, ResNet18, Tokenizer = require("gpt2.model"), require("resnet.model"), require("text.tokenizer")
local raises = helpers.raises

local MERGES = "#version: 0.2\na b\n# #\nĠ ab\nab ab\n"
local VOCAB = '{\n"a": 0, "b": 1, "#": 2, "Ġ": 3, "ab": 4, "##": 5, "Ġab": 6, "abab": 7, "<|endoftext|>": 8\n}\n'
local CONFIG = '{\n"n_embd": 4, "n_head": 2, "n_layer": 1, "n_positions": 8, "vocab_size": 9, "eos_token_id": 8\n}\n'
local TEXTS = { ["merges.txt"] = MERGES, ["vocab.json"] = VOCAB, ["config.json"] = CONFIG }

describe("a small GPT-2's folder", function()
  local folder

  local function write(name, bytes) support.write(folder .. "/" .. name, bytes) end
  local function open() return Tokenizer.from_pretrained(folder, GPT2.from_pretrained(folder).config.vocab_size) end
  local function refused(name, bytes, ...)
    write(name, bytes)
    raises(open, folder, name, ...)
    write(name, TEXTS[name])
  end

  before_each(function()
    folder = files.make_folder():gsub("/$", "")
    for name, text in pairs(TEXTS) do
      write(name, text)
    end
    local weights = {}
    for name, t in pairs(GPT2(json.decode(CONFIG)):state_dict()) do
      weights[name] = name:find("%.c_%a+%.weight$") and t:t() or t
    end
    moth.save(folder .. "/model.safetensors", weights)
  end)
  after_each(function() files.remove_folder(folder) end)

  for form, save in pairs({
    ["CRLF"] = function(text) return text:gsub("\n", "\r\n") end,
    ["CR"] = function(text) return text:gsub("\n", "\r") end,
    ["a byte-order mark"] = function(text) return "\239\187\191" .. text end,
    ["blank lines"] = function(text) return "\n" .. text:gsub("\n", "\n \n\n") end,
    ["spaces around lines"] = function(text) return text:gsub("\n", " \t\n  ") end,
    ["tabs"] = function(text) return text:gsub(" ", "\t") end,
    ["no last line end"] = function(text) return text:sub(1, -2) end,
    ["no #version"] = function(text) return text:gsub("^#version.-\n", "") end,
  }) do
    it("gives the same tokens with " .. form, function()
      for name, text in pairs(TEXTS) do
        write(name, (save(text)))
      end
      assert.same({ 8, 7, 6, 9 }, open():encode("abab ab##<|endoftext|>"))
    end)
  end

  it("is refused if something else stands in a file's place", function()
    for name, text in pairs(TEXTS) do
      refused(name, "", "it is empty")
      refused(name, "\239\187\191\r\n", "it is empty")
      refused(name, "\n<!DOCTYPE html>\n<html>", "it is a web page")
      refused(name, "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 9\n", "git lfs pull")
      refused(name, "\255\254" .. text:gsub(".", "%0\0"), "save it as UTF-8")
      refused(name, '{"error": "Entry not found"}')
    end
  end)

  it("is refused if a file is cut off, at any byte", function()
    for name, text in pairs(TEXTS) do
      for length = 0, #text - 2 do
        refused(name, text:sub(1, length))
      end
    end
    refused("merges.txt", MERGES:gsub("ab ab\n", ""), "has no merge for 'abab'", "cut off")
  end)

  it("is refused if a file is malformed", function()
    refused("merges.txt", MERGES:gsub("\n", "\r\n") .. "\r\na b a", "merges.txt:7: 'a b a' is not two tokens")
    refused("merges.txt", "ab ab\n" .. MERGES, "merges.txt:1: 'ab ab' joins a token that no earlier line makes")
    refused("vocab.json", VOCAB:gsub("7", "6"), "have the same id")
    refused("vocab.json", VOCAB:gsub("7", '"7"'), '"abab" has no integer id')
    refused("config.json", CONFIG .. CONFIG, "more text follows")
    refused("config.json", CONFIG:gsub(":", "", 1), "a name and a colon")
    refused("config.json", CONFIG:gsub('"n_head": 2,', ""), "n_head must be a positive integer, got nothing")
    refused("config.json", CONFIG:gsub("2", "3"), "n_head must be a divisor of n_embd, got 3")
    refused("config.json", CONFIG:gsub("8\n", "[8]"), "eos_token_id must be an integer from 0, got [8]")
    refused("config.json", CONFIG:gsub("{", '{"n_inner": 0,'), "n_inner must be")
    refused("config.json", CONFIG:gsub("{", '{"layer_norm_epsilon": "1e-5",'), "layer_norm_epsilon must be")
  end)

  it("is refused if its files are from different models", function()
    refused("merges.txt", MERGES .. "b a\n", "merges.txt:6: 'b a' does not fit vocab.json")
    refused("vocab.json", VOCAB:gsub("7", "9"), "has 10 tokens, but the vocab_size of config.json is 9")
    refused("config.json", CONFIG:gsub("4", "6"), "model.safetensors does not fit", "wte.weight")
    raises(function() Tokenizer.from_pretrained(folder, 50257) end, "has 9 tokens", "is 50257")
  end)

  it("may have more special tokens than its model, or fewer", function()
    write("vocab.json", (VOCAB:gsub("{", '{"<pad>": 9,')))
    assert.same({ 5 }, open():encode("ab"))
    assert.same({ 5 }, Tokenizer.from_pretrained(folder, 64):encode("ab"))
  end)
end)

describe("a ResNet's config.json", function()
  local TIMM = [[{"architecture": "resnet18", "num_classes": 2, "global_pool": "avg", "label_names": ["x", "y"],
    "model_args": {"act_layer": "relu", "output_stride": 32}, "pretrained_cfg": {"input_size": [3, 8, 8],
    "interpolation": "bicubic", "crop_mode": "center", "crop_pct": 0.9, "mean": [0, 0, 0], "std": [1, 1, 1]}}]]

  for _, case in ipairs({
    { '"num_classes": 2,', "", "num_classes must be a positive integer, got nothing" },
    { "avg", "max", 'global_pool must be avg, got "max"' },
    { '"x", ', "", 'label_names must be a name for each class, got ["y"]' },
    { "relu", "silu", "act_layer must be relu" },
    { "32", "8", "output_stride must be 32, got 8" },
    { "8, 8", "8, 6", "input_size must be [3, n, n], got [3,8,6]" },
    { "bicubic", "lanczos", "interpolation must be bilinear or bicubic" },
    { "center", "squash", "crop_mode must be center" },
    { "0%.9", "1.15", "crop_pct must be above 0 and at most 1, got 1.15" },
    { "0, 0, 0", "0", "mean must be three numbers" },
    { "1, 1, 1", "1, 0, 1", "std must be three positive numbers" },
  }) do
    it("is refused by name: " .. case[3], function()
      local folder = support.scratch(finally)
      support.write(folder .. "/config.json", (TIMM:gsub(case[1], case[2])))
      raises(function() ResNet18.from_pretrained(folder) end, folder .. "/config.json: " .. case[3])
    end)
  end
end)
