--- `entries(t)` replaces `pairs(t)` throughout the runtime. LuaJIT has two bugs in compiled loops over a table. In
--- releases up to 2026, a loop that names `pairs` or `next` gets a bytecode of its own, which can skip entries. And in
--- the 2.1 betas on x64, any compiled `next` that reaches the end can, rarely, crash the process, by swapping only 32
--- bits of its result. So loops use another iterator than the built-in one, which in those betas is never compiled.
local next, is_beta = next, jit.arch == "x64" and jit.version:find("beta")

local function compiled(t, key) return next(t, key) end

local next_entry = is_beta and require("moth.internal.bridge").next_entry or compiled

---@param t table
---@return function, table, nil
local function entries(t) return next_entry, t, nil end

return entries
