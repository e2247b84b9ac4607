--- Stands in for the functions that could change something for good, take minutes, or be given a wild address.
local ffi = require("ffi")
local moth = require("moth")
local round = require("spec.fuzz.round")

jit.off(true, true)

local between, chance, pick = round.between, round.chance, round.pick

local guarded = {}

local TENSOR = [[void *data; int32_t device, device_index, ndim; uint8_t code, bits; uint16_t lanes;
  int64_t *shape, *strides; uint64_t offset;]]
local PLAIN = ffi.typeof("struct {" .. TENSOR .. "void *context; void (*delete)(void *); } *")
local VERSIONED = ffi.typeof(
  "struct { uint32_t major, minor; void *context; void (*delete)(void *); uint64_t flags;" .. TENSOR .. "} *"
)

--- Each leaves a description that is refused, or that lies within the same memory.
local DAMAGE = {
  function(held)
    held.device, held.device_index = pick({ 0, 1, 4, 13, -1 }), between(-1, 1)
  end,
  function(held) held.ndim = pick({ -1, 9, 2 ^ 31 - 1 }) end,
  function(held)
    held.code, held.lanes = pick({ 0, 1, 2, 3, 4, 5, 255 }), pick({ 0, 1, 1, 4 })
  end,
  function(held) held.bits = pick({ 0, 1, 7, 128 }) end,
  function(held) held.data = nil end,
  function(held) held.shape = nil end,
  function(held) held.shape[0] = pick({ 0, -1, 2 ^ 54, 2 ^ 62 }) end,
  function(held) held.strides[0] = pick({ 0, 2 ^ 62 }) end,
}

--- A pointer that is refused stays with its holder, who deletes it.
function guarded.to_dlpack(t, options)
  options = getmetatable(options) == nil and options or nil -- both must get the same answer from it
  local pointer = moth.to_dlpack(t, options)
  local held = ffi.cast(options and options.versioned and VERSIONED or PLAIN, pointer)
  if held.ndim > 0 and chance(0.5) then pick(DAMAGE)(held) end
  local ok, taken = pcall(moth.from_dlpack, pointer, options)
  if not ok then held.delete(pointer) end
  return assert(ok and taken, taken)
end

--- Moth knows the size of an array, but must take a script's word for that of a userdata.
function guarded.from_pointer(pointer, ...) return moth.from_pointer(type(pointer) ~= "userdata" and pointer, ...) end

function guarded.configure(settings)
  local ok, fault = pcall(moth.configure, settings)
  moth.configure({ max_bytes = pick({ 300, 5000, round.MAX_BYTES, round.MAX_BYTES }), threads = 2 })
  assert(ok, fault)
end

for _, name in ipairs({ "check_mode", "check_wrapper" }) do
  guarded[name] = function(key, options)
    if options == nil or type(options) == "table" and not rawget(options, "ops") then
      options = getmetatable(options) == nil and options or {}
      options.ops = { pick({ "neg", "view", "copy_", "zeros", "dot" }) }
    end
    return moth.testing[name](key, options)
  end
end

--- Billions of steps are within the limit, and take hours.
function guarded.scan(fn, carry, xs)
  local is_long = type(xs) == "number" and xs > 255 and xs <= 2 ^ 53
  pcall(moth.tree.map, function(t) is_long = is_long or t:size(1) > 255 end, xs)
  return moth.scan(fn, carry, is_long and 255 or xs)
end

--- An operator stays registered, with all that its function holds.
function guarded.register(name, fn)
  local harmless = type(fn) == "function" and moth.neg or 0
  return require("moth.onnx").register(name, harmless)
end

function guarded.update(key, ...) return package.loaded["moth.wrappers." .. key.name] == key or key:update(...) end

return guarded
