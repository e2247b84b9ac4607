--- The C half of the binding (src/lua), with its FFI functions made callable.
local entries = require("moth.internal.entries")
local ffi = require("ffi")

---@class moth.Foreign
---@field [string] any
local foreign = require("moth.internal.native")

for name, row in entries(foreign.ffi) do
  foreign[name] = ffi.cast(row.type, row.address)
end
foreign.state = ffi.cast("void *", foreign.bridge)
foreign.pcall, foreign.xpcall = pcall, xpcall -- see Note [Tracebacks] in src/lua/stack.c

local clock = foreign.clock

--- Seconds on a clock that never goes back.
---@return number
function foreign.clock() return (clock()) end

return foreign
