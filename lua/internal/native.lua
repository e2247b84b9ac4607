--- The C half of the binding (src/lua), with its FFI functions made callable.
local entries = require("moth.internal.entries")
local ffi = require("ffi")

---@class moth.Native
---@field [string] any
local native = require("moth.internal.bridge")

for name, row in entries(native.ffi) do
  native[name] = ffi.cast(row.type, row.address)
end
native.state = ffi.cast("void *", native.bridge)
native.pcall, native.xpcall = pcall, xpcall -- see Note [Tracebacks] in src/lua/stack.c

local Int64, Uint64, int64 = ffi.typeof("int64_t"), ffi.typeof("uint64_t"), ffi.cast("int64_t *", native.int64_address)

--- Whether a value is a 64-bit cdata integer, such as `1LL`, that int64 can hold.
---@param value any
---@return boolean
function native.is_int64(value)
  return type(value) == "cdata" and (ffi.istype(Int64, value) or ffi.istype(Uint64, value) and value < 2 ^ 63)
end

--- Passes an int64 cdata to C. Never compiled, as C is then reading a call's arguments and the collector must not run.
---@param value any
---@return boolean
function native.store_int64(value)
  if not native.is_int64(value) then return false end
  int64[0] = value
  return true
end
jit.off(native.store_int64)

---@return ffi.cdata*
function native.load_int64() return int64[0] end

local clock = native.clock

--- Seconds on a clock that never goes back.
---@return number
function native.clock() return (clock()) end

return native
