--- Makes values of each kind, and now and then a wrong one. The kinds are the types of schemas, and those that
--- callbacks.lua and signatures.lua add.
local complex = require("moth.wrappers.complex")
local ffi = require("ffi")
local input = require("moth.testing.input")
local lazy = require("moth.wrappers.lazy")
local moth = require("moth")
local named = require("moth.wrappers.named")
local nested = require("moth.wrappers.nested")
local quantized = require("moth.wrappers.quantized")
local round = require("spec.fuzz.round")

jit.off(true, true)

local between, chance, pick, words = round.between, round.chance, round.pick, round.words

local kinds = {}
local values = { kinds = kinds }

local EXTREMES = { 0, -1, -2, 9, 33, 255, 65536, 0.5, -0.0, 1e-320, 1e308, 0 / 0, math.huge, -math.huge }
for _, power in ipairs({ 26, 31, 32, 40, 52, 53, 62, 63, 64 }) do
  for _, number in ipairs({ 2 ^ power, -2 ^ power, 2 ^ power - 1 }) do
    EXTREMES[#EXTREMES + 1] = number
  end
end

local STRINGS =
  words("none mean sum tanh floor trunc same valid constant reflect circular N C ... ij,jk->ik ii ...i->i")
local ODD_STRINGS = { "", "\0", "a\0b", "%s%n%d", "\255\254", '"\n', "1", "cpu:-1", "cpu:99999999999", ("x"):rep(5000) }

function values.extreme() return pick(EXTREMES) end

local function list_of(count, make, ...)
  local list = {}
  for i = 1, count do
    list[i] = make(...)
  end
  return list
end

local function raise() error("a metamethod raises") end

local TENSOR_METHODS = require("moth.internal.tensor").methods
local RAISING = { __index = raise, __newindex = raise, __tostring = raise, __call = raise }

local WRONG = {
  function() return nil end,
  function() return chance(0.5) end,
  values.extreme,
  values.extreme,
  values.extreme,
  function() return pick(ODD_STRINGS) end,
  function() return {} end,
  function() return list_of(between(1, 10), values.extreme) end,
  function() return list_of(pick({ 9, 33, 300 }), chance(0.5) and kinds.int or round.recall, "tensor") end,
  function() return { [2] = 1, [2 ^ 40] = 2, [0.5] = 3, [true] = 4, name = values.wrong() } end,
  function() return { values.wrong(), values.wrong() } end,
  function()
    local cycle = { round.recall("tensor") }
    cycle[pick({ 1, 2, "inner", "params" })] = cycle
    return cycle
  end,
  function()
    local deep = round.recall("tensor")
    for _ = 1, chance(0.05) and 30000 or pick({ 8, 9, 250 }) do
      deep = { deep }
    end
    return deep
  end,
  function() return setmetatable({ 1, 2 }, RAISING) end,
  function()
    local function answer(_, name)
      round.is_misled = round.is_misled or name == "with_inner" or name == "__tostring" or TENSOR_METHODS[name] ~= nil
      return values.wrong()
    end
    return setmetatable({}, { __index = answer, __metatable = false })
  end,
  function() return pick({ newproxy(true), coroutine.create(raise), ffi.new("int64_t", 2), ffi.new("void *") }) end,
  function() return round.recall(pick(round.sorted_keys(round.met)) or "tensor") end,
  function() return kinds.fn() end,
  function() return kinds.Tensor() end,
  function() return kinds.Tensor() end,
}

function values.wrong() return (pick(WRONG)()) end

--- `wanted` is the name of a kind, with `[]` for a list or `?` for nil too; or a table of such, for a table in which
--- each name may be left out.
function values.make(wanted)
  if chance(round.rudeness) then return values.wrong() end
  if type(wanted) == "table" then
    local made = values.arguments(wanted)
    made.n = nil
    for _, name in ipairs(round.sorted_keys(wanted)) do
      if chance(0.5) then made[name] = values.make(wanted[name]) end
    end
    return made
  end
  if wanted:find("?$") then return chance(0.6) and values.make(wanted:sub(1, -2)) or nil end
  local item = wanted:match("^(.*)%[%d*%]$")
  if item then return list_of(pick({ 0, 1, 1, 2, 2, 2, 3, 4 }), values.make, item) end
  if kinds[wanted] then return (kinds[wanted]()) end
  return round.recall(wanted)
end

function values.arguments(list)
  local args = { n = #list }
  for i, wanted in ipairs(list) do
    args[i] = values.make(wanted)
  end
  return args
end

function values.one_of(text)
  local list = words(text)
  return function() return pick(list) end
end

function kinds.int() return chance(round.rudeness) and values.extreme() or pick({ 1, 1, 2, 2, 3, 4, 0, -1 }) end

function kinds.float() return chance(round.rudeness) and values.extreme() or pick({ 0, 0.1, 0.5, 1, 2, -1.5 }) end

function kinds.bool() return chance(0.5) end

function kinds.str() return pick(STRINGS) end

function kinds.dim() return chance(0.05) and pick({ "N", "C" }) or pick({ 1, 1, 2, -1, -2, 3 }) end

function kinds.dtype() return chance(0.5) and "float32" or pick(input.ALL) end

function kinds.device() return chance(0.7) and "cpu" or "meta" end

function kinds.Generator() return round.recall("generator") or moth.default_generator end

function kinds.Scalar() return kinds[pick({ "int", "float", "bool" })]() end

function kinds.Any() return values.make(pick({ "float", "float[]", "int[][]", "bool[]", "Tensor" })) end

function kinds.shape() return list_of(pick({ 0, 1, 1, 2, 2, 2, 3, 4, 8 }), pick, { 1, 2, 2, 2, 3, 3 }) end

kinds["Tensor|Scalar"] = function() return chance(0.6) and kinds.Tensor() or kinds.Scalar() end

--- Tensors of several dtypes lie over the same bytes, so that a write can change its own indices.
local function borrowed(t)
  round.buffer = round.buffer or ffi.new("int64_t[1024]")
  local dtype = t:dtype() == "bool" and "uint8" or t:dtype()
  return moth.from_pointer(round.buffer, t:shape(), { dtype = dtype }):copy_(t)
end

local function resized(t, size)
  local shape = t:shape()
  shape[between(1, math.max(#shape, 1))] = size
  return shape
end

local function vast(t) return resized(t, pick({ 2 ^ 31, 2 ^ 32 + 1, 2 ^ 45 })) end

local DISGUISES = {
  function(t) return t:requires_grad_() end,
  function(t) return t:requires_grad_() * 1 end,
  function(t) return t:transpose(1, -1):contiguous():transpose(1, -1) end,
  function(t) return moth.stack({ t, t }, -1):select(-1, 2) end,
  function(t) return t:slice(1, 1, 1):expand(t:shape()) end,
  function(t) return t:to(kinds.dtype()) end,
  function(t) return t:to("meta") end,
  function(t) return t:to_sparse() end,
  function(t) return complex:from(t, t) end,
  function(t) return quantized:from(t, { bits = pick({ 4, 8 }) }) end,
  function(t) return lazy:wrap(t) end,
  function(t) return lazy:wrap(t) * 1 end,
  function(t) return named:wrap(t, { names = { unpack({ "N", "C", false, "W", "X" }, 1, t:ndim()) } }) end,
  function(t) return nested:from({ t[1], t[1]:slice(1, 2) }) end,
  function(t) return round.recall("wrapper"):wrap(t) end,
  function(t) return round.recall("wrapper"):new({ shape = t:shape(), dtype = t:dtype() }) end,
  function(t) return moth.zeros(resized(t, 0), { dtype = t:dtype() }) end,
  function(t) return round.zeros(resized(t, kinds.int()), t:dtype()) end,
  function(t) return moth.zeros(vast(t), { dtype = t:dtype(), device = "meta" }) end,
  function(t) return round.zeros(vast(moth.zeros(resized(t, 0))), t:dtype()) end,
  function(t)
    return moth.sparse_coo(moth.ones({ t:ndim(), 1 }, { dtype = "int64" }), t:flatten():slice(1, 1, 1), vast(t))
  end,
  function(t) return moth.full_like(t, values.extreme()) end,
  function(t) return t, t:free() end,
  borrowed,
  borrowed,
  function(t)
    local over = borrowed(t)
    return over, over:revoke()
  end,
}

--- A tensor much like `t`, with other strides, elements or sizes, in a wrapper, freed or revoked.
function values.disguise(t)
  local ok, changed = pcall(pick(DISGUISES), t)
  if not ok then return t end
  round.meet(changed)
  return chance(0.2) and values.disguise(changed) or changed
end

function kinds.fresh()
  local t = input.real(unpack(kinds.shape())):make(kinds.dtype())
  round.meet(t)
  return chance(0.4) and values.disguise(t) or t
end

function kinds.Tensor() return chance(0.75) and round.recall("tensor") or kinds.fresh() end

function kinds.leaf() return input.real(unpack(kinds.shape(), 1, between(0, 1))):make("float32"):requires_grad_() end

local LARGE_DISGUISES = {
  moth.clone,
  moth.clone,
  DISGUISES[1],
  DISGUISES[3],
  DISGUISES[5],
  DISGUISES[6],
  function(t) return moth.from_pointer(ffi.new("float[?]", t:numel()), t:shape()):copy_(t) end,
}

function kinds.large() return pick(LARGE_DISGUISES)(moth.rand({ 72, 64 })) end

function kinds.rows() return chance(0.3) and between(0, 6) or values.disguise(moth.rand({ between(0, 6), 1 })) end

--- Each has a class, its arguments, and the shape of an input.
local LAYERS = {
  { "Linear", { 4, 2 }, { 2, 4 } },
  { "Conv1d", { 2, 2, 2 }, { 2, 2, 4 } },
  { "Conv3d", { 2, 1, 2 }, { 1, 2, 2, 3, 3 } },
  { "ConvTranspose2d", { 2, 2, 2, 2 }, { 1, 2, 2, 2 } },
  { "GroupNorm", { 2, 4 }, { 2, 4, 2 } },
  { "InstanceNorm2d", { 2 }, { 2, 2, 2, 2 } },
  { "RMSNorm", { 4 }, { 2, 4 } },
  { "Upsample", { 3 }, { 1, 2, 2, 2 } },
  { "RNN", { 4, 2, 2 }, { 3, 2, 4 } },
  { "GRU", { 4, 2, 1 }, { 3, 2, 4 } },
  { "LSTM", { 4, 2, 2 }, { 3, 2, 4 } },
  { "LSTMCell", { 4, 2 }, { 2, 4 } },
  { "MultiheadAttention", { 4, 2 }, { 3, 2, 4 } },
  { "TransformerEncoderLayer", { 4, 2, 3 }, { 3, 2, 4 } },
}

function kinds.layer()
  local name, sizes, shape = unpack(pick(LAYERS))
  local args = { n = #sizes, unpack(sizes) }
  if chance(round.rudeness * 2) then args[between(1, args.n)] = values.wrong() end
  return name, args, shape
end

--- What a transform takes and gives.
function kinds.tree()
  return values.make(chance(0.5) and "Tensor" or pick({ "float", "Tensor[]", { w = "Tensor", b = "Tensor[]" } }))
end

return values
