--- The tokenizer of GPT-2 and its successors: byte-pair encoding of the words that a pattern finds. Ids run from 1, so
--- they are Python's + 1.
local ffi = require("ffi")
local utf8 = require("text.utf8")
local vocabulary = require("text.vocabulary")

ffi.cdef([[
void *pcre2_compile_8(const char *pattern, size_t length, uint32_t options, int *fault, size_t *where, void *context);
void *pcre2_match_data_create_8(uint32_t pairs, void *context);
int pcre2_match_8(void *code, const char *text, size_t length, size_t start, uint32_t options, void *match,
                  void *context);
size_t *pcre2_get_ovector_pointer_8(void *match);
]])
local pcre = ffi.load("libpcre2-8.so.0")
local UTF, NO_UTF_CHECK = 0x00080000, 0x40000000
local match = pcre.pcre2_match_data_create_8(1, nil)

--- Returns a function that iterates over the pieces of a text.
---@param pattern string which matches at every character
---@return fun(text: string): fun(): string?
local function splitter(pattern)
  local code = pcre.pcre2_compile_8(pattern, #pattern, UTF, ffi.new("int[1]"), ffi.new("size_t[1]"), nil)
  return function(text)
    local done = 0
    return function()
      if done == #text then return nil end
      local start = done
      if pcre.pcre2_match_8(code, text, #text, start, start > 0 and NO_UTF_CHECK or 0, match, nil) < 0 then
        error("the text is not valid UTF-8", 0)
      end
      done = assert(tonumber(pcre.pcre2_get_ovector_pointer_8(match)[1]))
      return text:sub(start + 1, done)
    end
  end
end

-- GPT-2's pattern, with Unicode's white space spelt out, as PCRE's \s has one character more.
local WORD = [['s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^_\p{L}\p{N}]+|[_]+(?![^_])|[_]+]]
local words_of = splitter((WORD:gsub("_", [[\t-\r\x85\p{Z}]])))
local AROUND_DIGITS = { each = splitter([[\p{N}|\P{N}+]]), runs = splitter([[\p{N}+|\P{N}+]]), no = splitter("(?s).+") }

--- Starts from a word's bytes, and joins neighbours for as long as it can, the pair of the lowest rank first.
---@param known text.Vocabulary
---@param word string
---@return integer[]
local function ids_of_word(known, word)
  local parts = {}
  for i = 1, #word do
    local id = known.byte_ids[word:byte(i)]
    if id == nil then error(("%s has no token for the byte %d"):format(known.path, word:byte(i)), 0) end
    parts[#parts + 1] = id or nil
  end
  local function rank(i) return parts[i + 1] and known.ranks[vocabulary.pair(parts[i], parts[i + 1])] or math.huge end
  while true do
    local best, joined, i = math.huge, {}, 1
    for each = 1, #parts do
      best = math.min(best, rank(each))
    end
    if best == math.huge then return parts end
    while parts[i] do
      local joins = rank(i) == best
      joined[#joined + 1], i = joins and known.merged[best] or parts[i], i + (joins and 2 or 1)
    end
    parts = joined
  end
end

---@param known text.Vocabulary
---@param text string without added tokens
---@param ids integer[] gets those of the text
local function add_words(known, text, ids)
  for piece in AROUND_DIGITS[known.digits or "no"](text) do
    for word in words_of(piece) do
      for _, id in ipairs(ids_of_word(known, word)) do
        ids[#ids + 1] = id
      end
    end
  end
end

---@class text.Tokenizer
---@field private known text.Vocabulary
local Tokenizer = {}

---@param folder string with tokenizer.json, or with vocab.json and merges.txt
---@param vocab_size integer? that of the model which the tokenizer must fit
---@return text.Tokenizer
function Tokenizer.from_pretrained(folder, vocab_size)
  return setmetatable({ known = vocabulary.read(folder, vocab_size) }, { __index = Tokenizer })
end

--- The id of a special token, if there is one of that text.
---@param text string
---@return integer?
function Tokenizer:special(text)
  for _, token in ipairs(self.known.added) do
    if token.special and token.text == text then return token.id end
  end
end

---@param text string
---@param options { literal: boolean? }? with `literal`, text that spells a special token stays ordinary text
---@return integer[]
function Tokenizer:encode(text, options)
  local ids, from, is_literal = {}, 1, options and options.literal
  repeat
    local first, found = #text + 1, nil -- the next added token, and the longest of those that start together
    for _, token in ipairs(self.known.added) do
      local at = not (is_literal and token.special) and text:find(token.text, from, true)
      if at and (at < first or at == first and #token.text > #assert(found).text) then
        first, found = at, token
      end
    end
    add_words(self.known, text:sub(from, first - 1), ids)
    if found then
      ids[#ids + 1], from = found.id, first + #found.text
    end
  until not found
  return ids
end

--- Returns a function that takes the next id, or nil at the end, and gives the text that this adds. A token may hold
--- only part of a character, which then waits for the rest.
---@return fun(id: integer?): string
function Tokenizer:stream()
  local known, characters = self.known, utf8()
  return function(id) return characters(id and vocabulary.bytes_of(known, id)) end
end

---@param ids integer[]
---@return string
function Tokenizer:decode(ids)
  local text_of, pieces = self:stream(), {}
  for i = 1, #ids + 1 do
    pieces[i] = text_of(ids[i])
  end
  return table.concat(pieces)
end

return Tokenizer
