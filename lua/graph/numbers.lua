--- A **tracer** stands for a number that varies between the runs of a graph: a number input, a dynamic size, or what is
--- computed from those. It is a cdata, since only that kind of value sees an `==` with a number. Ops take it as a
--- number (src/lua/values.c), and its arithmetic adds nodes to its **tape**, the recording that it belongs to. Once
--- that has ended, it acts as the number that it had.
---
--- A **guard** is a node that raises if a comparison does not come out as it did for the examples. Moth's own rules and
--- composites branch on guards. A script may compare two sizes so, and any other comparison raises.
local errors = require("moth.internal.errors")
local ffi = require("ffi")
local form = require("moth.graph.form")
local intrinsics = require("moth.graph.intrinsics")
local last_index = require("moth.internal.last_index")
local moth = require("moth")
local native = require("moth.internal.native")
local tree = require("moth.internal.tree")

jit.off(true, true)

---@class moth.Tape
---@field nodes moth.GraphNode[]
---@field values table<moth.Tensor, moth.GraphValue>
---@field serial integer a later tape is inside the earlier ones that are still open
---@field outer moth.Tape? the tape that a scan's body must not leak a size to
---@field numbers moth.GraphValue[] of its tracers
---@field known table<string, any> its tracers and guards, by how they were computed
---@field probes table<moth.GraphValue, any> of the values that depend on a dynamic size; see sizes.lua
---@field capture (fun(self: moth.Tape, tracer: moth.Tracer): moth.GraphValue)? takes in a tracer of an outer tape

---@class moth.Tracer: ffi.cdata*
---@field _number number
---@field _tape integer
---@field _outer integer
---@field _index integer

local numbers, Tracer = {}, ffi.typeof("struct { double _number; int _tape, _outer, _index; }")

---@type table<integer, moth.Tape>, integer
local open, serial = setmetatable({}, { __mode = "v" }), 0

---@param item any
---@return boolean
function numbers.is_tracer(item) return type(item) == "cdata" and ffi.istype(Tracer, item) end

local is_tracer = numbers.is_tracer

--- A tracer's tape; nil if that has ended, and for any other value.
---@param item any
---@return moth.Tape?
local function tape_of(item)
  if not is_tracer(item) then return nil end
  if not open[item._tape] and open[item._outer] then
    errors.raise("scan: a dynamic size that its function has read cannot be used outside that run of it")
  end
  return open[item._tape]
end

numbers.tape_of = tape_of

--- The number that a tracer has for the examples, or else the item itself.
---@param item any
---@return any
function numbers.plain(item) return is_tracer(item) and item._number or item end

local plain = numbers.plain

--- A tracer's number at the probe sizes, or else the item itself; nil if it depends on a number input.
---@param item any
---@return any
function numbers.probe(item)
  local tape = tape_of(item)
  if not tape then return plain(item) end
  return tape.probes[tape.numbers[item._index]]
end

--- Gives src/lua/values.c a `tracer_kind` and the number. It must not allocate.
function native.read_tracer(item)
  if not is_tracer(item) then return 0, 0 end
  local tape = open[item._tape]
  if not tape then return open[item._outer] and 0 or 1, item._number end
  return tape.probes[tape.numbers[item._index]] and 3 or 2, item._number
end

---@param tape table
function numbers.open(tape)
  serial = serial + 1
  open[serial], tape.serial, tape.numbers, tape.known, tape.probes = tape, serial, {}, {}, {}
end

---@param tape moth.Tape
function numbers.close(tape) open[tape.serial] = nil end

---@param tape moth.Tape
---@param value moth.GraphValue a number, with an `example`
---@return moth.Tracer
function numbers.tracer(tape, value)
  table.insert(tape.numbers, value)
  return Tracer(value.example, tape.serial, tape.outer and tape.outer.serial or 0, #tape.numbers) --[[@as moth.Tracer]]
end

--- What a node of `tape` has for a number or a tracer.
---@param item any
---@param tape moth.Tape
---@return any
function numbers.argument(item, tape)
  local own = tape_of(item)
  if not own then return plain(item) end
  if own == tape then return tape.numbers[item._index] end
  if not tape.capture then
    errors.raise("trace: the function uses a number input or a dynamic size of another trace; pass it as an argument")
  end
  return tape:capture(item)
end

--- Applies `fn(tracer, context)` to an argument that is a tracer, or to each tracer in a copy of a list.
---@param item any
---@param fn function
---@return any item the same if it has no tracer
function numbers.map(item, fn, context)
  if is_tracer(item) then return (fn(item, context)) end
  local copy
  for i = 1, tree.is_plain(item) and last_index(item) or 0 do
    if is_tracer(item[i]) then
      copy = copy or table.move(item, 1, table.maxn(item), 1, {})
      copy[i] = fn(item[i], context)
    end
  end
  return copy or item
end

--- A call with plain numbers in place of its tracers; the same if it has none.
---@param call moth.Call
---@return moth.Call
function numbers.without_tracers(call)
  local copy
  for i = 1, call.n do
    local item = numbers.map(call[i], plain)
    if not rawequal(item, call[i]) and (type(call[i]) == "cdata" or type(item) == "table") then
      copy = copy or setmetatable({ unpack(call, 1, call.n) }, getmetatable(call))
      copy[i] = item
    end
  end
  return copy or call
end

native.without_tracers = numbers.without_tracers

--- Adds a node that gives a number.
---@param tape moth.Tape
---@param name string of an intrinsic
---@param args any[]
---@param example number
---@param probe number?
---@return moth.Tracer
function numbers.emit(tape, name, args, example, probe)
  local node = { op = intrinsics[name], args = args }
  local value = form.value({ number = true, example = example, node = node })
  node.results, tape.probes[value] = { value }, probe
  table.insert(tape.nodes, node)
  return numbers.tracer(tape, value)
end

local function key_of(item)
  return tape_of(item) and ("%d:%d"):format(item._tape, item._index) or ("%a"):format(plain(item) or 0)
end

local function is_whole(item)
  local tape = tape_of(item)
  if tape then return tape.numbers[item._index].is_whole end
  return item == nil or plain(item) % 1 == 0
end

local KEEP_WHOLE = { add = true, sub = true, mul = true, neg = true, max = true, min = true }

--- Does arithmetic on numbers and tracers. The same work twice gives the same tracer.
---@param name string of an intrinsic
---@return any
function numbers.calculate(name, a, b)
  local calculate, of_a, of_b = assert(intrinsics[name].calculate), tape_of(a), tape_of(b)
  local tape = of_a and of_b and (of_a.serial > of_b.serial and of_a or of_b) or of_a or of_b
  if not tape then return calculate(plain(a), plain(b)) end
  if name == "mul" and (rawequal(a, 1) or rawequal(b, 1)) then return of_a and a or b end
  local key = name .. " " .. key_of(a) .. " " .. key_of(b)
  if not tape.known[key] then
    local first, second = numbers.probe(a), b and numbers.probe(b)
    local probe = first and (second or not b) and calculate(first, second) or nil
    local args = { numbers.argument(a, tape), (numbers.argument(b, tape)) }
    tape.known[key] = numbers.emit(tape, name, args, calculate(plain(a), plain(b)), probe)
    tape.numbers[#tape.numbers].is_whole = probe and KEEP_WHOLE[name] and is_whole(a) and is_whole(b) or nil
  end
  return tape.known[key]
end

--- Raises unless a number is `expected`: now, and for a tracer at each run.
---@param number any
---@param expected number
---@param message string
function numbers.check(number, expected, message)
  local tape = tape_of(number)
  if plain(number) ~= expected then errors.raise("graph: %s", message) end
  if not tape or tape.known[key_of(number)] then return end
  tape.known[key_of(number)] = true
  local args = { numbers.argument(number, tape), expected, message }
  table.insert(tape.nodes, { op = intrinsics.check, args = args, results = {} })
end

--- The Lua number that a tracer has now. A graph raises for any other.
---@param number any
---@return number
function numbers.fixed(number)
  if not tape_of(number) then return plain(number) end
  local text = "the op at %s was traced for %.14g parts, and these sizes give another number; trace again"
  numbers.check(number, plain(number), text:format(errors.position(), plain(number)))
  return plain(number)
end

--- Lets an error's message show a tracer as its number.
local function format(text, ...) return text:format(unpack(numbers.map({ ... }, plain), 1, select("#", ...))) end

errors.format, errors.is_tracer = format, is_tracer

--- Whether it is a number's being whole that decides the dtype of a call's result.
---@param call moth.Call
---@return boolean
local function promotes(call)
  if call.op.name == "range" then return call:arg("dtype") == nil end
  local integers = false
  for i, t in ipairs(call.op.tags.inplace and {} or call:tensors()) do
    if not (call.op.name == "where" and i == 1) then
      if t:is_floating_point() then return false end
      integers = true
    end
  end
  return integers
end

--- The dtype of a call's result with `number` for each tracer; nil if the shape rule does not tell.
---@param call moth.Call
---@param number number
---@return string?
local function dtype_with(call, number)
  local args = numbers.map({ unpack(call, 1, call.n) }, function() return number end)
  local ok, described = pcall(native.infer, call.op.id, unpack(args, 1, call.n))
  return ok and described and described.dtype or nil
end

local OTHER_DTYPE = "a number beside an integer tensor was traced as %s, and now gives another dtype; trace again"

--- Guards the dtype of a result, where that depends on the call's tracers.
---@param call moth.Call
---@param result any
function numbers.guard_dtype(call, result)
  if not (moth.is_tensor(result) and result:dtype() ~= "bool" and promotes(call)) then return end
  if result:dtype() == dtype_with(call, 1) and result:dtype() == dtype_with(call, 0.5) then return end
  for i, arg in ipairs(call.op.args) do
    if arg.kind:find("Scalar") and tape_of(call[i]) and not is_whole(call[i]) then
      local whole = numbers.calculate("whole", call[i])
      numbers.check(whole, plain(whole), OTHER_DTYPE:format(plain(whole) == 1 and "an integer" or "a fraction"))
    end
  end
end

--- `moth.tensor({ dt, 0 })` is a literal, into which each tracer is then written.
---@param call moth.Call
---@param make fun(call: moth.Call): moth.Tensor makes the literal
---@return moth.Tensor
function numbers.literal(call, make)
  local tracers, positions, position = {}, {}, 0
  local function stripped(item, depth)
    if tree.is_plain(item) and depth <= 8 then
      local before, copy = #tracers, {}
      for i = 1, #item do
        copy[i] = stripped(item[i], depth + 1)
      end
      return #tracers > before and copy or item
    end
    position = position + 1
    if not is_tracer(item) then return item end
    table.insert(tracers, item)
    table.insert(positions, position)
    return plain(item)
  end
  local made = make(setmetatable({ stripped(call[1], 0), call[2], call[3] }, call.op) --[[@as moth.Call]])
  local flat = tracers[1] and made:view({ -1 })
  for i, tracer in ipairs(tracers) do
    flat[positions[i]] = tracer
  end
  return made
end

-- The operators

local metatable = {}

local function is_number(item) return type(item) == "number" or is_tracer(item) end

for _, name in ipairs({ "add", "sub", "mul", "div", "mod", "pow" }) do
  metatable["__" .. name] = function(a, b)
    if moth.is_tensor(b) then return (moth[name == "mod" and "remainder" or name](a, b)) end
    local other = is_tracer(a) and b or a
    errors.check(is_number(other), "trace", "what is computed with a number input or a size", "a number", other)
    return (numbers.calculate(name, a, b))
  end
end

function metatable.__unm(a) return (numbers.calculate("neg", a)) end

local SIGNS = { eq = { [0] = "~=", "==" }, lt = { [0] = ">=", "<" }, le = { [0] = ">", "<=" } }
local NO_ROLES = {}

local function is_size(item) return tape_of(item) and numbers.probe(item) end

---@param name string
---@param is_by_script boolean
---@return boolean
local function compare(name, a, b, is_by_script)
  if name == "eq" and not (is_number(a) and is_number(b) or native.is_int64(a) or native.is_int64(b)) then
    return false
  end
  if not (is_number(a) and is_number(b)) then
    errors.raise("trace: cannot compare a number input or a size with %s", errors.show(is_tracer(a) and b or a))
  end
  if is_size(a) and rawequal(a, b) then return name ~= "lt" end
  if is_by_script and (tape_of(a) or tape_of(b)) and not (is_size(a) and is_size(b)) then
    errors.raise(
      "trace: cannot compare a number input or a dynamic size with a number, as a replay would keep this run's "
        .. "answer; use ops such as where, or compare outside and pass the boolean"
    )
  end
  local holds = numbers.calculate(name, a, b)
  if is_tracer(holds) then
    local text = "the trace took a branch for %.14g %s %.14g at %s, and these inputs need the other; trace it for them"
    numbers.check(holds, plain(holds), text:format(plain(a), SIGNS[name][plain(holds)], plain(b), errors.position()))
  end
  return plain(holds) == 1
end

for _, name in ipairs({ "eq", "lt", "le" }) do
  metatable["__" .. name] = function(a, b) return (compare(name, a, b, select(2, native.blame(2, NO_ROLES)) == 2)) end
end

function metatable.__tostring(a)
  return (tape_of(a) and "a traced number (%.14g for the examples)" or "%.14g"):format(a._number)
end

function metatable.__index(_, key)
  errors.raise("trace: a number input or a dynamic size is a number, and has no field %s", errors.show(key))
end

ffi.metatype(Tracer, metatable)

return numbers
