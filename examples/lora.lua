-- Teaches GPT-2 one sentence, by training a low-rank update of its attention weights. See gpt2/lora.lua.
local GPT2 = require("gpt2.model")
local LoRA = require("gpt2.lora")
local Tokenizer = require("text.tokenizer")
local flags = require("flags")
local generate = require("text.generate")
local moth = require("moth")

local parser = flags.parser("Teaches GPT-2 one sentence, with LoRA.")
parser:argument("text", "The sentence.", "The moth keeps its tensors in a lantern by the sea.")
parser:option("--model", "A folder with the model. Without it, distilbert/distilgpt2 is downloaded.")
parser:option("--rank", "Of the update.", "4", flags.integer(1))
parser:option("--steps", "Of Adam.", "25", flags.integer(0))
local options = parser:parse()

local folder = options.model or GPT2.download()
local model = GPT2.from_pretrained(folder, options.device)
local tokenizer = Tokenizer.from_pretrained(folder, model.config.vocab_size)
local ids = tokenizer:encode(options.text)
if #ids < 3 or #ids > model.config.n_positions then
  parser:error(("the text must have from 3 to %d tokens, got %d"):format(model.config.n_positions, #ids))
end

--- What the model makes of the first two tokens.
local function continuation()
  local said = { ids[1], ids[2] }
  for id in generate(model, { ids[1], ids[2] }, { tokens = #ids - 2 }) do
    said[#said + 1] = id
  end
  return tokenizer:decode(said)
end

moth.seed(1)
local optimizer = moth.optim.Adam(LoRA.adapt(model, "c_attn$", options.rank, 2 * options.rank), { lr = 3e-3 })
local text = moth.tensor({ ids }, { dtype = "int64", device = options.device })
print("before: " .. continuation())
for step = 1, options.steps do
  moth.scope(function()
    local loss = model:loss(text)
    loss:backward()
    optimizer:step()
    optimizer:zero_grad()
    print(("step %d: loss %.3f"):format(step, loss:item()))
  end)
end
print("after: " .. continuation())
