--- The state of one round of the fuzzer: its random numbers, the values that it has met, and the calls that it makes.
local moth = require("moth")

jit.off(true, true)

local KEPT, MOST_ELEMENTS = 16, 1024
local plain = moth.zeros({})
local numel, device, layout = plain.numel, plain.device, plain.layout -- a wrapper's own may lie

local round = { calls = 0, failures = 0, MAX_BYTES = 2 ^ 22 }

--- The errors that Lua raised inside Moth, where a check of Moth's should have come first: the first from each line.
round.raw_errors = {}

local state = 1

--- From 0 to below 1.
function round.draw()
  state = state * 48271 % 2147483647
  return (state - 1) / 2147483646
end

function round.chance(p) return round.draw() < p end

function round.between(low, high) return low + math.floor(round.draw() * (high - low + 1)) end

function round.pick(list) return list[round.between(1, #list)] end

function round.words(text)
  local list = {}
  for word in text:gmatch("%S+") do
    list[#list + 1] = word
  end
  return list
end

function round.sorted_keys(map)
  local keys = {}
  for key in pairs(map) do
    keys[#keys + 1] = type(key) == "string" and key or nil
  end
  table.sort(keys)
  return keys
end

function round.start(seed)
  state = (seed * 7919 + 1) % 2147483646 + 1
  for _ = 1, 4 do
    round.draw()
  end
  round.seed, round.met, round.depth, round.fuel, round.is_misled = seed, {}, 0, 0, false
  round.rudeness = round.pick({ 0.01, 0.04, 0.1, 0.25 }) -- the chance that a value is a wrong one
  round.sandbox = round.chance(0.15) and moth.sandbox() or nil
end

--- Any op on a view that `expand` has made vast would take hours, as it should.
local function is_slow(t) return numel(t) > MOST_ELEMENTS and device(t) ~= "meta" and layout(t) == "strided" end

--- In a compiled function `zeros` takes no memory, so the limit does not refuse a size that would take hours.
function round.zeros(shape, dtype)
  local zeros = moth.zeros(shape, { dtype = dtype })
  return assert(numel(zeros) <= round.MAX_BYTES and zeros, "too large")
end

--- Keeps a value for later calls. Tensors are found in tables too.
function round.meet(value, kind)
  if moth.is_tensor(value) then
    local ok, slow = pcall(is_slow, value)
    kind = ok and not slow and "tensor" or nil
  elseif type(value) == "table" and not getmetatable(value) and not kind then
    for i = 1, 3 do
      if moth.is_tensor(value[i]) then round.meet(value[i]) end
    end
  end
  if not kind or value == nil or not round.met then return end
  local list = round.met[kind] or {}
  round.met[kind], list[#list + 1] = list, value
  local has_effects = kind == "library" or kind == "mode" or kind == "wrapper" -- the round's end undoes those
  if #list > KEPT and not has_effects then table.remove(list, 1) end
end

--- One of the values of a kind that have been met, most likely a recent one.
function round.recall(kind)
  local list = round.met[kind] or {}
  return list[#list - math.floor(round.draw() ^ 2 * #list)]
end

function round.switch_off(keys)
  for _, key in ipairs(keys) do
    pcall(function() return key:include(false), key:exclude(false) end)
  end
end

local function show(value, depth)
  if moth.is_tensor(value) then
    local ok, shape = pcall(plain.shape, value)
    local wrapper = rawget(value, "_handlers")
    return ("<%s %s %s>"):format(
      wrapper and wrapper.name or "tensor",
      ok and table.concat(shape, "x") or "freed",
      ok and plain.dtype(value) .. " " .. device(value) or ""
    )
  end
  if type(value) == "string" then return ("%q"):format(value:sub(1, 80)) end
  if type(value) == "number" or type(value) == "boolean" then return tostring(value) end
  if type(value) ~= "table" or depth > 2 or getmetatable(value) then return type(value) end
  local parts = {}
  for i = 1, math.min(table.maxn(value), 12) do
    parts[i] = show(value[i], depth + 1)
  end
  for _, key in ipairs(round.sorted_keys(value)) do
    parts[#parts + 1] = key ~= "n" and key .. " = " .. show(value[key], depth + 1) or nil
  end
  return "{" .. table.concat(parts, ", ") .. "}"
end

--- Moth trusts what a wrapper's own methods and `inner` say of its tensors. Once that is false, any error will do.
local function note_if_raw(name, args, message)
  if round.is_misled or message:find("stack overflow") or message:find("the scope has been collected") then return end
  local line = message:match("%f[%w/]moth/[%w_/.]+:%d+: ") or message:match("^bad argument #%d+ to '.-'")
  if line and not round.raw_errors[line] then
    round.raw_errors[line] = ("seed %d: %s%s: %s"):format(round.seed, name, show(args, 0), message)
  end
end

local function finish(name, args, kind, ok, ...)
  local first = select(1, ...)
  if not ok then
    round.failures = round.failures + 1
    if type(first) == "string" then note_if_raw(name, args, first) end
    if round.log then round.log("error: " .. (type(first) == "string" and first:sub(1, 300) or type(first))) end
    error(first, 0)
  end
  round.meet(first, kind)
  round.meet((select(2, ...)))
  local _, slow = pcall(is_slow, first)
  if slow ~= true then return ... end -- a transform may run further ops on what a callback returns
end

--- Makes one call, and meets its results: the first as one of `kind`.
function round.call(name, fn, args, kind)
  round.calls = round.calls + 1
  if round.log then round.log(("  "):rep(round.depth) .. name .. show(args, 0)) end
  return finish(name, args, kind, pcall(fn, unpack(args, 1, args.n)))
end

return round
