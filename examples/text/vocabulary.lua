--- Reads the files of a byte-level BPE tokenizer: tokenizer.json, or else GPT-2's vocab.json and merges.txt.
local hub = require("hub")
local json = require("dkjson")

jit.off(true, true) -- compiled code would keep the decoded file alive

--- Ids run from 1, so they are those of the files + 1.
---@class text.Vocabulary
---@field path string
---@field spellings string all tokens as the file has them. A string for each would take five times the memory
---@field ends integer[] where each token ends in that
---@field byte_ids table<integer, integer|false> false for a byte that is left out of a text
---@field ranks table<integer, integer> the place of each merge in the list, by `vocabulary.pair` of its two tokens
---@field merged integer[] the token that each merge makes
---@field added { text: string, id: integer, special: boolean }[] tokens that are found before a text is split
---@field digits "each"|"runs"|nil how digits are set apart before that
---@field size integer the highest id that ordinary text can become

local vocabulary = {}

local MOST_IDS = 2 ^ 24

---@param left integer
---@param right integer
---@return integer
function vocabulary.pair(left, right) return left * MOST_IDS + right end

-- The files spell each byte as a visible character: itself in Latin-1, or else the next one from U+0100.
local BYTES, spare = {}, 256
for byte = 0, 255 do
  local point = byte
  if byte <= 32 or (byte >= 127 and byte <= 160) or byte == 173 then
    point, spare = spare, spare + 1
  end
  local symbol = point < 128 and string.char(point) or string.char(192 + math.floor(point / 64), 128 + point % 64)
  BYTES[symbol] = string.char(byte)
end

--- The bytes that a token stands for.
---@param self text.Vocabulary
---@param id integer
---@return string
function vocabulary.bytes_of(self, id)
  for _, token in ipairs(self.added) do
    if token.id == id then return token.text end
  end
  local token = id >= 1 and self.ends[id] and self.spellings:sub(self.ends[id - 1] + 1, self.ends[id]) or ""
  if token == "" then error(("%s has no token with the id %d"):format(self.path, id - 1), 0) end
  return (token:gsub("[^\128-\191][\128-\191]*", BYTES))
end

--- A vocabulary without merges.
---@param path string
---@param ids table<string, integer> from 0
---@return text.Vocabulary
local function start(path, ids)
  local self, tokens =
    { path = path, ends = { [0] = 0 }, byte_ids = {}, ranks = {}, merged = {}, added = {}, size = 0 }, {}
  for token, id in pairs(ids) do
    if not hub.is_integer(id, 0) or id >= MOST_IDS then
      error(("%s is no vocabulary: %q has no integer id"):format(path, token), 0)
    end
    if tokens[id + 1] then error(("%s: %q and %q have the same id"):format(path, tokens[id + 1], token), 0) end
    tokens[id + 1] = token
    if BYTES[token] then
      self.byte_ids[BYTES[token]:byte()], self.size = id + 1, math.max(self.size, id + 1)
    end
  end
  for id = 1, table.maxn(tokens) do
    tokens[id] = tokens[id] or ""
    self.ends[id] = self.ends[id - 1] + #tokens[id]
  end
  self.spellings = table.concat(tokens)
  return self
end

--- Returns false if the two tokens, or the one that they make, have no id.
---@param self text.Vocabulary
---@param ids table<string, integer>
---@param left string
---@param right string
---@return boolean
local function add_merge(self, ids, left, right)
  local both, rank = ids[left .. right], #self.merged + 1
  if not (both and ids[left] and ids[right]) then return false end
  self.ranks[vocabulary.pair(ids[left] + 1, ids[right] + 1)], self.merged[rank] = rank, both + 1
  self.size = math.max(self.size, both + 1)
  return true
end

---@param folder string
---@return text.Vocabulary
local function from_two_files(folder)
  local ids, path, made = hub.read_json(folder .. "/vocab.json"), folder .. "/merges.txt", {}
  local self = start(folder .. "/vocab.json", ids)
  local function is_made(token) return made[token] or BYTES[token] and ids[token] end
  for line, number in hub.lines(path) do
    if not line:find("^#version") then
      local left, right = line:match("^(%S+)%s+(%S+)$")
      local fault = not left and "is not two tokens"
        or not add_merge(self, ids, left, right) and "does not fit vocab.json; are both from one model?"
        or not (is_made(left) and is_made(right)) and "joins a token that no earlier line makes"
      if fault then error(("%s:%d: '%.80s' %s"):format(path, number, line, fault), 0) end
      made[left .. right] = true
    end
  end
  -- A token that two others spell needs a merge. Special tokens have none, but no two others spell them.
  for token in pairs(ids) do
    for i = 1, is_made(token) and 0 or #token - 1 do
      if is_made(token:sub(1, i)) and is_made(token:sub(i + 1)) then
        error(("%s has no merge for '%s' of vocab.json; is it cut off, or from another model?"):format(path, token), 0)
      end
    end
  end
  local end_of_text = "<|endoftext|>"
  self.added[1] = ids[end_of_text] and { text = end_of_text, id = ids[end_of_text] + 1, special = true }
  return self
end

---@param value any
---@return table
local function table_or_empty(value) return type(value) == "table" and value or {} end

--- Refuses the settings of tokenizer.json that would give other tokens, and returns how digits are set apart.
---@param folder string
---@param file table
---@return "each"|"runs"|nil
local function check_settings(folder, file)
  local model, splitter = table_or_empty(file.model), table_or_empty(file.pre_tokenizer)
  local check, check_model = hub.checker(folder, file, "tokenizer.json"), hub.checker(folder, model, "tokenizer.json")
  check("model", "an object", model == file.model)
  check_model("type", "BPE", (model.type or "BPE") == "BPE")
  for name in
    ("byte_fallback ignore_merges dropout unk_token continuing_subword_prefix end_of_word_suffix"):gmatch("%S+")
  do
    check_model(name, "unset", not model[name] or model[name] == "")
  end
  check_model("vocab", "an object", type(model.vocab) == "table" and not model.vocab[1])
  check("normalizer", "null", not file.normalizer)

  local steps = splitter.type == "Sequence" and table_or_empty(splitter.pretokenizers) or { splitter }
  local first, last = table_or_empty(steps[1]), table_or_empty(steps[#steps])
  local has_digits = #steps == 2 and first.type == "Digits"
  check("pre_tokenizer", "ByteLevel, alone or after Digits", last.type == "ByteLevel" and (#steps == 1 or has_digits))
  local check_words = hub.checker(folder, last, "tokenizer.json")
  check_words("add_prefix_space", "false", last.add_prefix_space == false)
  check_words("use_regex", "true", last.use_regex ~= false)
  return has_digits and (first.individual_digits and "each" or "runs") or nil
end

--- Visits the items of a JSON list one at a time. Returns where its closing bracket is, or nil if it is malformed.
---@param text string
---@param at integer just after the opening bracket
---@param visit fun(item: any)
---@return integer?
local function walk_list(text, at, visit)
  while not text:find("^%s*%]", at) do
    local item, after, fault = json.decode(text, at)
    if fault then return nil end
    visit(item)
    at = text:match("^%s*,?()", after)
  end
  return at
end

--- The merges are decoded apart from the rest, since LuaJIT would keep the memory that they take all at once.
---@param folder string
---@return text.Vocabulary
local function from_json(folder)
  local path = folder .. "/tokenizer.json"
  local text = hub.read(path)
  local merges = text:match('"merges"%s*:%s*%[()')
  local after = merges and walk_list(text, merges, function() end)
  local file = hub.read_json(path, after and text:sub(1, merges - 1) .. text:sub(after) or text)
  local digits, ids = check_settings(folder, file), file.model.vocab
  local self = start(path, ids)
  self.digits = digits
  if not after then error(path .. " has no list of merges", 0) end
  walk_list(text, merges, function(merge)
    local left, right = unpack(type(merge) == "string" and { merge:match("^(%S+) (%S+)$") } or table_or_empty(merge))
    if type(left) ~= "string" or type(right) ~= "string" or not add_merge(self, ids, left, right) then
      error(("%s: merge %d does not join two tokens of the vocabulary into a third"):format(path, #self.merged + 1), 0)
    end
  end)
  for byte = 0, 255 do
    self.byte_ids[byte] = self.byte_ids[byte] or false -- as in Hugging Face's tokenizers
  end
  for i, token in ipairs(table_or_empty(file.added_tokens)) do
    local check = hub.checker(folder, table_or_empty(token), "tokenizer.json")
    check(
      "content",
      "a text in each added token",
      type(table_or_empty(token).content) == "string" and token.content ~= ""
    )
    check("id", "an integer from 0", hub.is_integer(token.id, 0))
    for _, name in ipairs({ "lstrip", "rstrip", "single_word" }) do
      check(name, "false for " .. token.content, not token[name])
    end
    self.added[i] = { text = token.content, id = token.id + 1, special = token.special }
  end
  return self
end

local SPARE_IDS = 1024 -- a model may have so many beyond its vocabulary, for padding and special tokens

---@param folder string
---@param vocab_size integer? that of the model which the vocabulary must fit
---@return text.Vocabulary
function vocabulary.read(folder, vocab_size)
  local has_one_file = hub.exists(folder .. "/tokenizer.json") or not hub.exists(folder .. "/vocab.json")
  local self = has_one_file and from_json(folder) or from_two_files(folder)
  local count = #self.ends
  if vocab_size and (self.size > vocab_size or count + SPARE_IDS < vocab_size) then
    local message = "%s has %d tokens, but the vocab_size of config.json is %d; are they from one model?"
    error(message:format(self.path, count, vocab_size), 0)
  end
  return self
end

return vocabulary
