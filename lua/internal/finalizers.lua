--- Runs the finalizers of native objects. LuaJIT skips a finalizer that falls due on a full stack, and then frees its
--- object, although C may still point to that. Resuming a coroutine takes no stack, so they all run in one.
local native = require("moth.internal.native")

jit.off(true, true)

local getmetatable, pcall, yield = getmetatable, pcall, coroutine.yield

---@param object userdata
local function release(object) getmetatable(object).__release(object) end

--- The `__gc` of each userdata of Moth's. Its metatable has the finalizer proper as `__release`.
native.finalize = coroutine.wrap(function()
  while true do
    pcall(release, yield())
  end
end)
native.finalize()

native.Object.__gc = native.finalize
