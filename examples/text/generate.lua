--- Continues a text, token by token. A model has `new_cache`, a `forward` that gives the logits of the next token, and
--- `stops`, the list of the ids that end a text.
local moth = require("moth")

local CHUNK = 64 -- a long prompt is read in even pieces of up to so many tokens, to bound the memory

---@class text.Options
---@field tokens integer how many to add, at most
---@field temperature number? above 0 samples; else the likeliest token is taken
---@field top_k integer? samples among so many of the likeliest

---@param logits moth.Tensor
---@param options text.Options
---@return integer
local function choose(logits, options)
  if (options.temperature or 0) == 0 then return logits:argmax():item() end
  local best, ids = logits:topk(math.min(options.top_k or math.huge, logits:numel()))
  local chances = ((best - best[1]):to("float64") / options.temperature):softmax(1)
  return ids:get(chances:multinomial(1):item())
end

--- Rewinds the cache to what it shares with the prompt, and returns the rest. The last token is always read again, for
--- its logits.
---@param cache text.Cache
---@param prompt integer[]
---@return integer[]
local function unread_part(cache, prompt)
  local shared, rest = 0, {}
  while shared < math.min(cache.length, #prompt - 1) and cache.ids[shared + 1] == prompt[shared + 1] do
    shared = shared + 1
  end
  cache.length = shared
  for i = shared + 1, #prompt do
    rest[i - shared] = prompt[i]
  end
  return rest
end

--- An iterator over the new ids, which stops before one that ends the text. Ids run from 1.
---@param model moth.nn.Module
---@param prompt integer[]
---@param options text.Options
---@param cache text.Cache? of an earlier call; the start that the two texts share is not read again
---@return fun(): integer?
return function(model, prompt, options, cache)
  prompt = prompt[1] and prompt or { model.stops[1] }
  cache = cache or model:new_cache(1, #prompt + math.max(options.tokens - 1, 0))
  local unread, left = unread_part(cache, prompt), options.tokens

  local function next_id()
    for i, id in ipairs(unread) do
      cache.ids[cache.length + i] = id
    end
    local all, logits = moth.tensor({ unread }, { dtype = "int64", device = cache.device }), nil
    for _, ids in ipairs(all:split(math.ceil(#unread / math.ceil(#unread / CHUNK)), 2)) do
      if logits then logits:free() end
      logits = moth.scope(model --[[@as function]], ids, cache)
    end
    return choose(logits[1], options)
  end

  return function()
    if left == 0 then return nil end
    unread, left = { moth.scope(moth.no_grad, next_id) }, left - 1
    for _, id in ipairs(model.stops) do
      if unread[1] == id then
        left = 0
        return nil
      end
    end
    return unread[1]
  end
end
