--- `pairs`, for the runtime, where luacheck refuses that. Debian 12's LuaJIT has two faults in compiled loops over a
--- table. One that names `pairs` or `next` gets a bytecode of its own, and can skip entries. And on x64, any compiled
--- `next` that reaches the end can, rarely, crash the process, by swapping only 32 bits of its result.
local next_entry = require("moth.internal.native").next_entry

local function uncompiled(t) return next_entry, t, nil end

---@type fun(t: table): (fun(t: table, key: any): any, any), table
local entries = jit.arch == "x64" and jit.version:find("beta") and uncompiled or pairs

return entries
