--- `moth.prepare_luajit`: the one function that changes the host's Lua state.
local next_entry = require("moth.internal.entries")({})

local builtin_pairs = pairs -- luacheck: ignore
local builtin_next = builtin_pairs({})

--- `pairs`, with the iterator of entries.lua. A `__pairs` metamethod still counts where LuaJIT honours one.
---@return function, any, any
local function safe_pairs(t)
  if type(t) ~= "table" and not pcall(builtin_pairs, t) then
    error(("bad argument #1 to 'pairs' (table expected, got %s)"):format(type(t)), 2)
  end
  local iterator, state, first = builtin_pairs(t)
  return iterator == builtin_next and next_entry or iterator, state, first
end

return function()
  rawset(_G, "pairs", safe_pairs)
  rawset(_G, "next", next_entry)
  -- The default 512 KB of machine code runs out at about a thousand hot call sites, and 100 side traces are too
  -- few for the loop of a backward pass, which has some for each derivative rule.
  if jit.opt then jit.opt.start("maxmcode=16384", "maxtrace=16000", "maxside=1000") end
end
