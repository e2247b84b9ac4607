-- Continues a prompt with GPT-2. Try: build/moth examples/gpt2.lua "The moth flew towards"
local GPT2 = require("gpt2.model")
local Tokenizer = require("text.tokenizer")
local flags = require("flags")
local generate = require("text.generate")
local moth = require("moth")

local parser = flags.parser("Continues a prompt with GPT-2.")
parser:argument("prompt", "The start of the text.")
parser:option("--model", "A folder with the model. Without it, distilbert/distilgpt2 is downloaded.")
flags.add_sampling(parser, 50)
local options = parser:parse()

local folder = options.model or GPT2.download()
local model = GPT2.from_pretrained(folder, options.device)
local tokenizer = Tokenizer.from_pretrained(folder, model.config.vocab_size)
local prompt = tokenizer:encode(options.prompt)

moth.seed(options.seed)
local next_id, start, count = generate(model, prompt, options), moth.clock(), 0
local text_of = tokenizer:stream()
io.write(options.prompt)
for id in next_id do
  io.write(text_of(id))
  io.flush()
  count = count + 1
end
io.write(text_of(), "\n")
io.flush()
io.stderr:write(("%d tokens, %.1f a second\n"):format(count, count / (moth.clock() - start)))
