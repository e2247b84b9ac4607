-- Continues a prompt with GPT-2. Try: build/moth examples/gpt2.lua "The moth flew towards"
local GPT2 = require("gpt2.model")
local Tokenizer = require("gpt2.tokenizer")
local flags = require("flags")
local generate = require("gpt2.generate")
local moth = require("moth")

local parser = flags.parser("Continues a prompt with GPT-2.")
parser:argument("prompt", "The start of the text.")
parser:option("--model", "A folder with the model. Without it, distilbert/distilgpt2 is downloaded.")
parser:option("--tokens", "How many to add, at most.", "50", flags.integer(0))
parser:option("--temperature", "Above 0, samples instead of taking the likeliest token.", "0", flags.number(0))
parser:option("--top-k", "Samples among so many of the likeliest tokens.", "50", flags.integer(1))
parser:option("--seed", "For sampling.", "0", flags.integer(0))
local options = parser:parse()

local folder = options.model or GPT2.download()
local model = GPT2.from_pretrained(folder, options.device)
local tokenizer = Tokenizer.from_pretrained(folder, model.config.vocab_size)
local prompt = tokenizer:encode(options.prompt)

moth.seed(options.seed)
local next_id, start, count = generate(model, prompt, options), moth.clock(), 0
io.write(options.prompt)
for id in next_id do
  io.write(tokenizer:decode({ id }))
  io.flush()
  count = count + 1
end
io.write("\n")
io.flush()
io.stderr:write(("%d tokens, %.1f a second\n"):format(count, count / (moth.clock() - start)))
