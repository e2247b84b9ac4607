--- The stack machine of Python's pickles, for protocols 0 to 5. It imports nothing and calls nothing: it builds
--- **nodes**, and leaves the meaning of a class to its caller.
local ffi = require("ffi")
local quote = require("moth.io.file_errors").quote
local raise = require("moth.internal.errors").raise
local streams = require("moth.io.streams")
local strings = require("moth.io.strings")

local unpack_number = streams.unpack_number

--- Any value but a number, string or boolean. A list, tuple or set has no kind. A "dict" lists its keys and values
--- in turn. A "class" stands for any class or function. A "foreign" node is an object that Moth cannot represent.
---@class moth.pickle.Node
---@field kind string?
---@field [any] any

--- What a pickle asks of Python.
---@class moth.pickle.Host
---@field call fun(class: any, arguments: any): any
---@field build fun(object: any, state: any)
---@field refer fun(id: any): any finds an object that is stored outside the pickle

local machine = { NONE = { kind = "none" }, LONGEST = 2 ^ 30 }

--- Each instruction makes at most one node, one item or one entry of the memo, so this limits all three.
local MOST_INSTRUCTIONS = 2 ^ 24
local LONGEST_INTEGER = 64
local BLOCK_BYTES = 2 ^ 16

--- Raises unless `ok`, which it returns.
---@generic T
---@param ok T?
---@param fault string
---@return T
function machine.check(ok, fault) return ok or raise("its pickle is damaged: %s", fault) end

local check = machine.check

---@param value any
---@return string? kind "list" for a list, and nil for a number, string or boolean
function machine.kind(value) return type(value) == "table" and (value.kind or "list") or nil end

--- Reads a little-endian integer in two's complement. One past 2^53 is an int64 cdata, or else a string of its digits.
---@param bytes string
---@return any
function machine.integer(bytes)
  if #bytes > LONGEST_INTEGER then return { kind = "foreign", what = ("an integer of %d bytes"):format(#bytes) } end
  local is_negative = (bytes:byte(-1) or 0) >= 128
  if #bytes <= 6 then return unpack_number(bytes) - (is_negative and 256 ^ #bytes or 0) end
  local digits = { 0 } -- the least significant first
  for i = #bytes, 1, -1 do
    local carry, at = is_negative and 255 - bytes:byte(i) + (i == 1 and 1 or 0) or bytes:byte(i), 1
    while digits[at] or carry > 0 do
      carry = carry + 256 * (digits[at] or 0)
      digits[at], carry, at = carry % 10, math.floor(carry / 10), at + 1
    end
  end
  return machine.decimal((is_negative and "-" or "") .. table.concat(digits):reverse())
end

--- Reads an integer's digits, to the same result as `machine.integer`.
---@param text string
---@return any
function machine.decimal(text)
  local sign, digits = text:match("^(%-?)(%d+)L?$")
  if tonumber(check(digits, "an integer has no digits")) < 2 ^ 53 then return tonumber(sign .. digits) end
  local most = sign == "" and "9223372036854775807" or "9223372036854775808"
  if #digits > #most or #digits == #most and digits > most then return sign .. digits end
  local value = ffi.new("int64_t", tonumber(sign .. digits:sub(1, -10))) * 1e9 + tonumber(sign .. digits:sub(-9))
  return digits == "9007199254740992" and tonumber(value) or value
end

local scratch = ffi.new("union { double value; uint8_t bytes[8]; }") --[[@as any]]

--- Reads a big-endian float64.
local function double(bytes)
  for i = 0, 7 do
    scratch.bytes[i] = bytes:byte(8 - i)
  end
  local is_nan = bytes:find("^[\127\255][\240-\255]") and not bytes:find("^.\240%z+$")
  return is_nan and 0 / 0 or scratch.value -- LuaJIT would take some NaNs for values of other types
end

--- Decodes Python's "raw-unicode-escape", which is Latin-1 with escapes.
local function unescape(line)
  local text = line:gsub("[\128-\255]", function(byte) return strings.utf8(byte:byte()) end)
  return (
    text:gsub("\\([uU])(%x+)", function(letter, digits)
      local count = letter == "u" and 4 or 8
      return strings.utf8(tonumber(digits:sub(1, count), 16)) .. digits:sub(count + 1)
    end)
  )
end

-- ---- Instructions ----

---@class moth.pickle.State
---@field stack any[]
---@field top integer
---@field marks integer[]
---@field memo table<number, any>
---@field memo_size integer
---@field host moth.pickle.Host

local function push(state, value)
  state.top = state.top + 1
  state.stack[state.top] = value
end

local function peek(state)
  check(state.top > (state.marks[#state.marks] or 0), "it takes from an empty stack")
  return state.stack[state.top]
end

local function pop(state)
  local value = peek(state)
  state.top = state.top - 1
  return value
end

--- Pops `count` values, or all down to the last mark, as a list.
local function pop_list(state, count)
  local list = {}
  if count then
    for i = count, 1, -1 do
      list[i] = pop(state)
    end
    return list
  end
  local mark = check(table.remove(state.marks), "a mark is missing")
  table.move(state.stack, mark + 1, state.top, 1, list)
  state.top = mark
  return list
end

local function pushing(make)
  return function(state, ...) push(state, make(...)) end
end

local function constant(value)
  return function(state) push(state, value) end
end

local function listing(count)
  return function(state) push(state, pop_list(state, count)) end
end

--- Adds to the container below. What is added to a foreign object is lost with it.
local function adding(kind, count)
  return function(state)
    local items, target = pop_list(state, count), peek(state)
    if machine.kind(target) == "foreign" then return end
    check(
      machine.kind(target) == kind and (kind == "list" or #items % 2 == 0),
      "it adds items to the wrong kind of object"
    )
    table.move(items, 1, #items, #target + 1, target)
  end
end

local function dict(state)
  local items = pop_list(state)
  items.kind = check(#items % 2 == 0, "a key has no value") and "dict"
  push(state, items)
end

local function class(module, name)
  check(type(module) == "string" and type(name) == "string", "a class has no name")
  return { kind = "class", name = module:sub(1, 200) .. "." .. name:sub(1, 200) }
end

--- Calls a class with the list of arguments above it. No class that Moth knows takes keywords.
local function calling(count)
  return function(state)
    local parts = pop_list(state, count)
    push(state, state.host.call(parts[1], parts[2]))
  end
end

local function build(state)
  local fields = pop(state)
  state.host.build(peek(state), fields)
end

local function put(state, index)
  state.memo_size = state.memo_size + (state.memo[index] == nil and 1 or 0)
  state.memo[index] = peek(state)
end

local function get(state, index)
  check(state.memo[index] ~= nil, "it refers to an object that it has not made")
  push(state, state.memo[index])
end

local function indexed(action, decode)
  return function(state, text) action(state, decode(text)) end
end

local function line_index(line) return tonumber(check(line:match("^%d+$"), "an index has no digits")) end

local function boolean_or_decimal(line) return line == "01" or line ~= "00" and machine.decimal(line) end

local function float(line) return check(tonumber(line), "a float has no digits") end

local function ignore() end

--- By opcode: what it does, and its operand. That is so many `bytes`, or so many `lines`, or bytes that follow their
--- count, which takes so many bytes itself (`counted`).
local INSTRUCTIONS = {
  ["\128"] = { function(_, version) check(version:byte() <= 5, "its protocol is past 5") end, bytes = 1 },
  ["\149"] = { ignore, bytes = 8 }, -- a frame
  ["."] = { ignore },
  ["("] = { function(state) table.insert(state.marks, state.top) end },
  ["0"] = { function(state) pop_list(state, state.top > (state.marks[#state.marks] or 0) and 1 or nil) end },
  ["1"] = { function(state) pop_list(state) end },
  ["2"] = { function(state) push(state, peek(state)) end },

  ["N"] = { constant(machine.NONE) },
  ["\136"] = { constant(true) },
  ["\137"] = { constant(false) },
  ["I"] = { pushing(boolean_or_decimal), lines = 1 },
  ["L"] = { pushing(machine.decimal), lines = 1 },
  ["K"] = { pushing(unpack_number), bytes = 1 },
  ["M"] = { pushing(unpack_number), bytes = 2 },
  ["J"] = { pushing(machine.integer), bytes = 4 },
  ["\138"] = { pushing(machine.integer), counted = 1 },
  ["\139"] = { pushing(machine.integer), counted = 4 },
  ["F"] = { pushing(float), lines = 1 },
  ["G"] = { pushing(double), bytes = 8 },

  -- Text and bytes both become Lua strings.
  ["V"] = { pushing(unescape), lines = 1 },
  ["U"] = { push, counted = 1 },
  ["C"] = { push, counted = 1 },
  ["\140"] = { push, counted = 1 },
  ["T"] = { push, counted = 4 },
  ["X"] = { push, counted = 4 },
  ["B"] = { push, counted = 4 },
  ["\141"] = { push, counted = 8 },
  ["\142"] = { push, counted = 8 },
  ["\150"] = { push, counted = 8 },

  [")"] = { listing(0) },
  ["\133"] = { listing(1) },
  ["\134"] = { listing(2) },
  ["\135"] = { listing(3) },
  ["t"] = { listing() },
  ["]"] = { listing(0) },
  ["l"] = { listing() },
  ["a"] = { adding("list", 1) },
  ["e"] = { adding("list") },
  ["\143"] = { listing(0) }, -- a set
  ["\144"] = { adding("list") },
  ["\145"] = { listing() },
  ["}"] = { function(state) push(state, { kind = "dict" }) end },
  ["d"] = { dict },
  ["s"] = { adding("dict", 2) },
  ["u"] = { adding("dict") },

  ["p"] = { indexed(put, line_index), lines = 1 },
  ["q"] = { indexed(put, unpack_number), bytes = 1 },
  ["r"] = { indexed(put, unpack_number), bytes = 4 },
  ["\148"] = { function(state) put(state, state.memo_size) end },
  ["g"] = { indexed(get, line_index), lines = 1 },
  ["h"] = { indexed(get, unpack_number), bytes = 1 },
  ["j"] = { indexed(get, unpack_number), bytes = 4 },

  ["c"] = { pushing(class), lines = 2 },
  ["\147"] = { function(state) push(state, class(unpack(pop_list(state, 2)))) end },
  ["R"] = { calling(2) },
  ["\129"] = { calling(2) },
  ["\146"] = { calling(3) },
  ["i"] = { function(state, ...) push(state, state.host.call(class(...), pop_list(state))) end, lines = 2 },
  ["o"] = { function(state) push(state, state.host.call(pop_list(state)[1], machine.NONE)) end },
  ["b"] = { build },
  ["P"] = { function(state, id) push(state, state.host.refer(id)) end, lines = 1 },
  ["Q"] = { function(state) push(state, state.host.refer(pop(state))) end },
  ["\152"] = { ignore }, -- makes a buffer read-only
}

-- ---- Running ----

--- Passes over the pickle at `start`, runs it if there is a state, and returns the offset of its end.
---@param input moth.files.Input
---@param start integer
---@param state moth.pickle.State?
---@return integer
local function run(input, start, state)
  local at, buffer, base = start, "", start

  local function need(count)
    if at + count > input.size then raise("it is cut off: its pickle does not end") end
    if at + count - start > machine.LONGEST then
      raise("its pickle is too large: the limit is %d bytes", machine.LONGEST)
    end
  end

  local function fill(count)
    need(count)
    buffer, base = streams.text(input, at, math.max(count, BLOCK_BYTES)), at
  end

  local function take(count)
    if at + count > base + #buffer then fill(count) end
    at = at + count
    return buffer:sub(at - base - count + 1, at - base)
  end

  local function line()
    local stop = buffer:find("\n", at - base + 1, true)
    while not stop do
      local searched = math.max(base + #buffer - at, 0)
      fill(math.max(math.min(2 * searched, input.size - at), searched + 1))
      stop = buffer:find("\n", 1, true)
    end
    return take(base + stop - at):sub(1, -2)
  end

  for _ = 1, MOST_INSTRUCTIONS do
    local opcode = take(1)
    local instruction = INSTRUCTIONS[opcode] or raise("its pickle is damaged: there is no opcode %s", quote(opcode))
    local count = instruction.counted and unpack_number(take(instruction.counted)) or instruction.bytes
    local first, second
    if instruction.lines then
      first, second = line(), instruction.lines == 2 and line() or nil
    elseif count and state then
      first = take(count)
    elseif count then
      need(count)
      at = at + count
    end
    if state then instruction[1](state, first, second) end
    if opcode == "." then return at end
  end
  return raise("its pickle is too large: the limit is %d instructions", MOST_INSTRUCTIONS)
end

--- The offset after the pickle at `start`. Raises if it is cut off or past a limit, having built nothing.
---@param input moth.files.Input
---@param start integer
---@return integer
function machine.skip(input, start) return run(input, start) end

--- The value of the pickle at `start`, which `skip` has checked.
---@param input moth.files.Input
---@param start integer
---@param host moth.pickle.Host
---@return any
function machine.read(input, start, host)
  local state = { stack = {}, top = 0, marks = {}, memo = {}, memo_size = 0, host = host }
  run(input, start, state)
  return pop(state)
end

return machine
