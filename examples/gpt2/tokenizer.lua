--- GPT-2's tokenizer: byte-pair encoding of the words that a pattern finds. Ids run from 1, so they are Python's + 1.
local ffi = require("ffi")
local hub = require("hub")

ffi.cdef([[
void *pcre2_compile_8(const char *pattern, size_t length, uint32_t options, int *fault, size_t *where, void *context);
void *pcre2_match_data_create_8(uint32_t pairs, void *context);
int pcre2_match_8(void *code, const char *text, size_t length, size_t start, uint32_t options, void *match,
                  void *context);
size_t *pcre2_get_ovector_pointer_8(void *match);
]])
local pcre = ffi.load("libpcre2-8.so.0")
local UTF, NO_UTF_CHECK = 0x00080000, 0x40000000

-- GPT-2's pattern, with Unicode's white space spelt out, as PCRE's \s has one character more.
local WORD = ([['s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^_\p{L}\p{N}]+|[_]+(?![^_])|[_]+]]):gsub(
  "_",
  [[\t-\r\x85\p{Z}]]
)
local END_OF_TEXT = "<|endoftext|>"

local word_code = pcre.pcre2_compile_8(WORD, #WORD, UTF, ffi.new("int[1]"), ffi.new("size_t[1]"), nil)
local match = pcre.pcre2_match_data_create_8(1, nil)

---@param text string
---@return fun(): string?
local function words_of(text)
  local done = 0
  return function()
    if done == #text then return nil end
    local start = done
    if pcre.pcre2_match_8(word_code, text, #text, start, start > 0 and NO_UTF_CHECK or 0, match, nil) < 0 then
      error("the text is not valid UTF-8", 0)
    end
    done = assert(tonumber(pcre.pcre2_get_ovector_pointer_8(match)[1]))
    return text:sub(start + 1, done)
  end
end

-- The files spell each byte as a visible character: itself in Latin-1, or else the next one from U+0100.
local SYMBOLS, BYTES, spare = {}, {}, 256
for byte = 0, 255 do
  local point = byte
  if byte <= 32 or (byte >= 127 and byte <= 160) or byte == 173 then
    point, spare = spare, spare + 1
  end
  local symbol = point < 128 and string.char(point) or string.char(192 + math.floor(point / 64), 128 + point % 64)
  SYMBOLS[byte], BYTES[symbol] = symbol, string.char(byte)
end

--- Starts from a word's bytes, and joins neighbours for as long as it can, the pair of the lowest rank first.
---@param word string
---@param ranks table<string, integer>
---@return string[]
local function tokens_of(word, ranks)
  local parts = {}
  for i = 1, #word do
    parts[i] = SYMBOLS[word:byte(i)]
  end
  local function rank(i) return parts[i + 1] and ranks[parts[i] .. " " .. parts[i + 1]] or math.huge end
  while true do
    local best, joined, i = math.huge, {}, 1
    for each = 1, #parts do
      best = math.min(best, rank(each))
    end
    if best == math.huge then return parts end
    while parts[i] do
      local last = rank(i) == best and i + 1 or i
      joined[#joined + 1], i = table.concat(parts, "", i, last), last + 1
    end
    parts = joined
  end
end

--- The tokens, by id from 1.
---@param path string
---@param ids table<string, integer>
---@return string[]
local function invert(path, ids)
  local tokens = {}
  for token, id in pairs(ids) do
    if not hub.is_integer(id, 0) then error(("%s is no vocabulary: %q has no integer id"):format(path, token), 0) end
    if tokens[id + 1] then error(("%s: %q and %q have the same id"):format(path, tokens[id + 1], token), 0) end
    tokens[id + 1] = token
  end
  return tokens
end

--- Returns the rank of each pair in merges.txt, and the ids of the tokens that text can become: bytes and pairs.
---@param path string
---@param ids table<string, integer>
---@return table<string, integer> ranks
---@return table<string, integer> reachable
local function read_merges(path, ids)
  local ranks, reachable = {}, {}
  for symbol in pairs(BYTES) do
    reachable[symbol] = ids[symbol]
  end
  for line, number in hub.lines(path) do
    if not line:find("^#version") then
      local left, right = line:match("^(%S+)%s+(%S+)$")
      local fault = not left and "is not two tokens"
        or not (ids[left] and ids[right] and ids[left .. right]) and "does not fit vocab.json; are both from one model?"
        or not (reachable[left] and reachable[right]) and "joins a token that no earlier line makes"
      if fault then error(("%s:%d: '%.80s' %s"):format(path, number, line, fault), 0) end
      ranks[left .. " " .. right], reachable[left .. right] = number, ids[left .. right]
    end
  end
  -- A token that two others spell needs a merge. Special tokens have none, but no two others spell them.
  for token in pairs(ids) do
    for i = 1, reachable[token] and 0 or #token - 1 do
      if reachable[token:sub(1, i)] and reachable[token:sub(i + 1)] then
        error(("%s has no merge for '%s' of vocab.json; is it cut off, or from another model?"):format(path, token), 0)
      end
    end
  end
  return ranks, reachable
end

local SPARE_IDS = 1024 -- a model may have so many beyond its vocabulary, for padding and special tokens

---@class gpt2.Tokenizer
---@field private path string of vocab.json
---@field private ids table<string, integer> from 0, as in the file
---@field private tokens string[]
---@field private ranks table<string, integer>
local Tokenizer = {}

---@param folder string with vocab.json and merges.txt
---@param vocab_size integer? that of the model which the tokenizer must fit
---@return gpt2.Tokenizer
function Tokenizer.from_pretrained(folder, vocab_size)
  local path = folder .. "/vocab.json"
  local ids = hub.read_json(path)
  local tokens, size = invert(path, ids), 0
  local ranks, reachable = read_merges(folder .. "/merges.txt", ids)
  for _, id in pairs(reachable) do
    size = math.max(size, id + 1)
  end
  if vocab_size and (size > vocab_size or table.maxn(tokens) + SPARE_IDS < vocab_size) then
    local message = "%s has %d tokens, but the vocab_size of config.json is %d; are they from one model?"
    error(message:format(path, table.maxn(tokens), vocab_size), 0)
  end
  return setmetatable({ path = path, ids = ids, tokens = tokens, ranks = ranks }, { __index = Tokenizer })
end

---@param text string
---@return integer[]
function Tokenizer:encode(text)
  local ids = {}
  local function add(token) ids[#ids + 1] = (self.ids[token] or error(self.path .. " lacks " .. token, 0)) + 1 end
  for document in (text .. END_OF_TEXT):gmatch("(.-)" .. END_OF_TEXT) do
    for word in words_of(document) do
      for _, token in ipairs(tokens_of(word, self.ranks)) do
        add(token)
      end
    end
    add(END_OF_TEXT)
  end
  ids[#ids] = nil
  return ids
end

--- One token may hold only part of a character.
---@param ids integer[]
---@return string
function Tokenizer:decode(ids)
  local tokens = {}
  for i, id in ipairs(ids) do
    tokens[i] = self.tokens[id] or error(("%s has no token with the id %d"):format(self.path, id - 1), 0)
  end
  return (table.concat(tokens):gsub("[^\128-\191][\128-\191]*", BYTES))
end

return Tokenizer
