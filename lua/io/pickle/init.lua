--- Reads a pickle as Lua values, and runs no code from it. machine.lua makes nodes of its bytes, with the help of
--- classes.lua. This file makes tables of those, in which the tensors' places are left for the caller to fill.
local classes = require("moth.io.pickle.classes")
local machine = require("moth.io.pickle.machine")
local quote = require("moth.io.file_errors").quote
local raise = require("moth.internal.errors").raise

local kind_of = machine.kind

local pickle = {}

local DEEPEST = 100
--- A container that is referred to twice is copied. This is how many values such copies may add.
local MOST_REPEATED = 2 ^ 20
local LONGEST_NAME = 1024

local CONTAINERS = { list = true, dict = true, box = true }
local TENSORS = { tensor = true, storage = true, array = true }

--- Raises if the containers nest too deeply, or would expand too far. It visits each only once.
---@param root any
local function check_expansion(root)
  local sizes, heights, repeated = {}, {}, 0
  local function measure(node, depth)
    if not CONTAINERS[kind_of(node)] then return 0, 0 end
    if depth + (heights[node] or 1) > DEEPEST then
      raise("its containers hold themselves, or nest too deeply: the limit is %d", DEEPEST)
    end
    repeated = repeated + (sizes[node] or 0)
    if repeated > MOST_REPEATED then
      raise("its pickle expands too far: shared containers may repeat %d values", MOST_REPEATED)
    end
    if not sizes[node] then
      local size, height = #node, 0
      for i = 1, #node do
        local inner_size, inner_height = measure(node[i], depth + 1)
        size, height = size + inner_size, math.max(height, inner_height)
      end
      sizes[node], heights[node] = size, height + 1
    end
    return sizes[node], heights[node]
  end
  measure(root, 0)
end

--- Where a tensor goes.
---@class moth.pickle.Place
---@field node moth.pickle.Node
---@field name string? the keys that lead to it, joined by dots
---@field table table
---@field key any

---@class moth.pickle.Walk
---@field reader moth.files.Reader
---@field path any[] the keys that lead to the value at hand
---@field places moth.pickle.Place[]

---@param walk moth.pickle.Walk
---@return string?
local function name_of(walk)
  local parts, length = {}, 0
  for i, key in ipairs(walk.path) do
    parts[i] = pickle.key_name(key)
    length = length + #parts[i] + 1
    if length > LONGEST_NAME + 1 then raise("a tensor's name is too long: the limit is %d bytes", LONGEST_NAME) end
  end
  return parts[1] and table.concat(parts, ".")
end

--- A key's part in a dotted name. A tuple's is its items, joined by commas.
---@param key any
---@return string
function pickle.key_name(key)
  if type(key) == "number" then return ("%.16g"):format(key) end
  if type(key) == "cdata" then return tostring(key):match("^%-?%d+") end
  if type(key) ~= "table" then return tostring(key) end
  local parts, length = {}, 0
  for i, item in ipairs(key) do
    parts[i] = length <= LONGEST_NAME and pickle.key_name(item) or nil
    length = length + #(parts[i] or "") + 1
  end
  return table.concat(parts, ",")
end

---@param foreign moth.pickle.Node
---@param name string?
local function refuse(foreign, name)
  local advice = foreign.advice and "; " .. foreign.advice or ""
  if not name then raise("it holds %s%s", foreign.what, advice) end
  raise("%s, which a filter can leave out, is %s%s", quote(name or ""), foreign.what, advice)
end

--- Returns nil for what no table can have as a key.
---@param node any
---@return any
local function make_key(node)
  if node ~= node then return nil end
  if not kind_of(node) then return node end
  if kind_of(node) ~= "list" then return classes.dtype_name(node) end
  local key = {}
  for i = 1, #node do
    key[i] = make_key(node[i])
    if key[i] == nil then return nil end
  end
  return key
end

local ODD_KEYS =
  { kind = "foreign", what = "a dictionary with a key that is None, NaN or an object, or is there twice" }

--- The keys of a dictionary, if a table can have them.
---@param dict moth.pickle.Node
---@return any[]?
local function make_keys(dict)
  local keys, seen = {}, {}
  for i = 1, #dict / 2 do
    keys[i] = make_key(dict[2 * i - 1])
    if keys[i] == nil or seen[keys[i]] then return nil end
    seen[keys[i]] = true
  end
  return keys
end

--- Stores the value of `node` as `into[key]`, unless it is None or unwanted.
---@param walk moth.pickle.Walk
---@param node any
---@param into table
---@param key any
local function store(walk, node, into, key)
  local kind, path, reader = kind_of(node), walk.path, walk.reader
  if not kind or classes.dtype_name(node) then
    into[key] = classes.dtype_name(node) or node
  elseif kind == "box" then
    store(walk, node[1], into, key)
  elseif kind == "list" then
    local list, depth = {}, #path + 1
    for i = 1, #node do
      path[depth], list[i] = i, false
      store(walk, node[i], list, i)
    end
    path[depth], into[key] = nil, list
  elseif kind == "dict" then
    local keys, dict, depth = make_keys(node), {}, #path + 1
    if not keys then return store(walk, ODD_KEYS, into, key) end
    for i, own in ipairs(keys) do
      path[depth] = own
      store(walk, node[2 * i], dict, own)
    end
    path[depth], into[key] = nil, dict
  elseif kind ~= "none" then
    local name = name_of(walk)
    if not (name or TENSORS[kind] or reader.is_within) then refuse(classes.as_foreign(node)) end
    if not reader.is_wanted(name) then return end
    if TENSORS[kind] then return table.insert(walk.places, { node = node, name = name, table = into, key = key }) end
    local foreign = classes.as_foreign(node)
    into[key] = reader.stand_in and reader.stand_in(foreign.what) or refuse(foreign, name)
  end
end

--- A pickle's value, without its tensors.
---@class moth.pickle.Content
---@field [1] any the value
---@field places moth.pickle.Place[] of the tensors that are wanted
---@field storages table<string, moth.pickle.Node> all that it refers to, by their keys
---@field after integer the offset of its end

---@param input moth.files.Input
---@param start integer
---@param reader moth.files.Reader
---@return moth.pickle.Content
function pickle.read(input, start, reader)
  local after = machine.skip(input, start)
  local context = classes.context(after - start)
  local root = machine.read(input, start, context)
  check_expansion(root)
  local content = { places = {}, storages = context.storages, after = after }
  store({ reader = reader, path = {}, places = content.places }, root, content, 1)
  local is_strict = not (reader.has_filter or reader.stand_in)
  if context.foreign and is_strict then refuse(context.foreign) end -- it is in no container
  return content
end

return pickle
