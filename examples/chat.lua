-- Chats with a small Llama. Try: build/moth examples/chat.lua --bits 8 "Why do moths fly towards a lamp?"
local Conversation = require("chat.conversation")
local Tokenizer = require("text.tokenizer")
local checkpoint = require("chat.checkpoint")
local flags = require("flags")
local moth = require("moth")

local parser = flags.parser("Chats with a small Llama.")
parser:argument("messages", "What you say, turn by turn. Without any, each line of the input is a turn."):args("*")
parser:option("--model", "A folder with the model. Without it, HuggingFaceTB/SmolLM2-135M-Instruct is downloaded.")
parser:option("--bits", "For each weight.", "16", tonumber):choices({ "4", "8", "16", "32" })
parser:option("--system", "The system message, in place of the model's own.")
parser:option("--context", "How many tokens are remembered: 2048, if the model has so many.", nil, flags.integer(1))
parser:option("--budget", "Spreads each reply over frames, with so many milliseconds in each.", nil, flags.number(0))
flags.add_sampling(parser, 256)
local options = parser:parse()

-- LuaJIT's heap never shrinks, and its garbage would add a tenth to the memory of a model of 4 bits.
collectgarbage("setpause", 110)
collectgarbage("setstepmul", 800)

local folder = options.model or checkpoint.download()
local model = checkpoint.load(folder, options)
local chat = Conversation.new(folder, model, Tokenizer.from_pretrained(folder, model.config.vocab_size), options)

--- Runs a job as a game would, a little in each frame, and describes the frames.
---@param job function
---@return string
local function over_frames(job)
  local budget, frames, longest = require("moth.modes.budget")({ ms = options.budget }), 0, 0
  local work = coroutine.wrap(function()
    moth.with(budget, job)
    return true
  end)
  repeat
    local start = moth.clock()
    local is_done = work() -- the rest of a game's frame would follow
    frames, longest = frames + 1, math.max(longest, moth.clock() - start)
  until is_done
  return (", in %d frames of up to %.1f ms"):format(frames, longest * 1000)
end

---@param message string
local function answer(message)
  local forgotten = chat.forgotten
  local reply, start, count = chat:reply(message), moth.clock(), 0
  if chat.forgotten > forgotten then io.stderr:write("The context is full, so the oldest turns are forgotten.\n") end
  local function write_reply()
    for text in reply do
      io.write(text)
      io.flush()
      count = count + 1
    end
  end
  local frames = (options.budget and over_frames or function(job) return job() end)(write_reply)
  io.write("\n")
  io.flush()
  io.stderr:write(("%d tokens, %.1f a second%s\n"):format(count, count / (moth.clock() - start), frames or ""))
end

moth.seed(options.seed)
for _, message in ipairs(options.messages) do
  answer(message)
end
if options.messages[1] then return end

local has_failed = false
io.stderr:write("Type a message on each line. Ctrl-D ends the chat.\n")
for line in io.lines() do
  local message = line:gsub("^\239\187\191", ""):gsub("\r$", "")
  local ok, fault = not message:find("%S"), nil
  if not ok then
    ok, fault = pcall(answer, message)
  end
  if not ok then io.stderr:write(tostring(fault), "\n") end
  has_failed = has_failed or not ok
end
if has_failed then os.exit(1) end
