--- A conversation in ChatML, where a turn is <|im_start|>, the speaker's role, a line end, the words and <|im_end|>.
local generate = require("text.generate")
local hub = require("hub")

local START, END = "<|im_start|>", "<|im_end|>"

-- The Jinja template of ChatML, and its clause for a default system message, both as `outline` gives them.
local CHATML = "{%formessageinmessages%}{{<|im_start|>+message[role]+~+message[content]+<|im_end|>+~}}{%endfor%}"
  .. "{%ifadd_generation_prompt%}{{<|im_start|>assistant~}}{%endif%}"
local DEFAULT_SYSTEM = "{%%ifloop%.firstandmessages%[0%]%[role%]!=system%%}{{<|im_start|>system~[^{}]*}}{%%endif%%}"

--- A template without spaces and quotes, and with ~ for a line end in a string.
---@param template string
---@return string
local function outline(template)
  return (template:gsub("%b''", function(s) return s:gsub("\n", "~") end):gsub("[%s']", ""))
end

--- Refuses a model whose template is not ChatML, and returns the template's system message, if it has one.
---@param folder string
---@return string?
local function default_system(folder)
  local has_own_file = hub.exists(folder .. "/chat_template.jinja")
  local path = folder .. (has_own_file and "/chat_template.jinja" or "/tokenizer_config.json")
  local template = has_own_file and hub.read(path) or hub.read_json(path).chat_template
  if type(template) ~= "string" then error(path .. " has no chat_template; is the model one that chats?", 0) end
  template = template:gsub("\r\n?", "\n"):gsub("\\n", "\n")
  if outline(template):gsub(DEFAULT_SYSTEM, "") ~= CHATML then
    error(path .. ": the chat template is not plain ChatML, which is the only one that is supported", 0)
  end
  return template:match("<|im_start|>system\n(.-)<|im_end|>")
end

---@class chat.Options: text.Options
---@field system string? in place of the model's own system message; "" for none
---@field context integer? how many tokens are remembered

---@class chat.Conversation
---@field forgotten integer how many exchanges have been dropped to make room
---@field private model moth.nn.Module
---@field private tokenizer text.Tokenizer
---@field private options chat.Options
---@field private cache text.Cache
---@field private system integer[]? the ids of a turn, between its two marks
---@field private turns integer[][] the user's and the model's, in turn
local Conversation = {}

local CONTEXT = 2048

---@param folder string
---@param model moth.nn.Module
---@param tokenizer text.Tokenizer
---@param options chat.Options
---@return chat.Conversation
function Conversation.new(folder, model, tokenizer, options)
  local own_system = default_system(folder)
  for _, mark in ipairs({ START, END }) do
    if not tokenizer:special(mark) then error(("%s/tokenizer.json has no special token %s"):format(folder, mark), 0) end
  end
  table.insert(model.stops, tokenizer:special(END))
  local self = setmetatable({ model = model, tokenizer = tokenizer, options = options }, { __index = Conversation })
  local system = options.system or own_system or ""
  self.system, self.turns, self.forgotten = system ~= "" and self:turn("system", system) or nil, {}, 0
  self.cache = model:new_cache(1, options.context or math.min(CONTEXT, model.config.max_position_embeddings))
  return self
end

---@private
---@param role string
---@param words string in which nothing counts as a special token
---@return integer[]
function Conversation:turn(role, words) return self.tokenizer:encode(role .. "\n" .. words, { literal = true }) end

--- The ids of the system message, the turns from `first` on, a question, and the start of its answer.
---@private
---@param first integer
---@param question integer[]
---@param answer integer[]
---@return integer[]
function Conversation:prompt(first, question, answer)
  local ids, opening, closing = {}, self.tokenizer:encode(START), self.tokenizer:encode(END .. "\n")
  local function add(...)
    for _, list in ipairs({ ... }) do
      table.move(list, 1, #list, #ids + 1, ids)
    end
  end
  if self.system then add(opening, self.system, closing) end
  for i = first, #self.turns do
    add(opening, self.turns[i], closing)
  end
  add(opening, question, closing, opening, answer)
  return ids
end

--- Returns an iterator over the reply: for each token, the whole characters that it completes. The oldest exchanges are
--- forgotten until the reply has room for all its tokens, or a quarter of the context. An error changes nothing.
---@param message string
---@return fun(): string?
function Conversation:reply(message)
  local options, context = self.options, self.cache.capacity
  local question, answer, first = self:turn("user", message), self:turn("assistant", ""), 1
  local prompt = self:prompt(first, question, answer)
  while self.turns[first] and #prompt + math.min(options.tokens, context / 4) > context do
    first = first + 2
    prompt = self:prompt(first, question, answer)
  end
  if #prompt > context then
    error(
      ("the message needs %d tokens, but the context has %d; shorten it, or raise --context"):format(#prompt, context),
      0
    )
  end
  self.turns, self.forgotten = table.move(self.turns, first, #self.turns, 1, {}), self.forgotten + (first - 1) / 2
  table.move({ question, answer }, 1, 2, #self.turns + 1, self.turns)

  local tokens = math.min(options.tokens, context - #prompt + 1)
  local sampling = { tokens = tokens, temperature = options.temperature, top_k = options.top_k }
  local next_id, text_of = generate(self.model, prompt, sampling, self.cache), self.tokenizer:stream()
  return function()
    local id = next_id()
    answer[#answer + 1] = id
    local text = text_of(id)
    return (id or text ~= "") and text or nil
  end
end

return Conversation
