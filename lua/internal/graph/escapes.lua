--- Finds out whether a function has stored a tensor that it made, as `state = state or moth.zeros(...)` does. A replay
--- would store nothing, and would make the tensor anew.
--
-- Lua cannot report such an assignment, and a function may reach a whole game. So the search goes breadth first, and
-- ends after a fixed number of steps.
local entries = require("moth.internal.entries")
local moth = require("moth")

jit.off(true, true)

local getinfo, getupvalue, is_tensor = debug.getinfo, debug.getupvalue, moth.is_tensor

local MOST_STEPS, MOST_ENTRIES = 3000, 300

---@param fn function
---@return any[]
local function reached_by(fn)
  local info, found = getinfo(fn, "Su"), {}
  if info.what ~= "Lua" or info.source:find("^=moth/") then return found end
  for i = 1, info.nups do
    found[i] = select(2, getupvalue(fn, i))
  end
  found[info.nups + 1] = getfenv(fn)
  return found
end

---@param roots any[] the function, and the arguments that it gets as they are
---@param is_made fun(t: moth.Tensor): boolean
---@return boolean
return function(roots, is_made)
  local queue, steps = { roots }, 0
  local seen = { [moth] = true, [package] = true } -- which lead to Moth's own tables
  for _, holder in ipairs(queue) do
    local last = math.min(steps + MOST_ENTRIES, MOST_STEPS)
    for _, item in entries(type(holder) == "function" and reached_by(holder) or holder) do
      if is_tensor(item) then
        if is_made(item) then return true end
      elseif (type(item) == "table" or type(item) == "function") and not seen[item] then
        queue[#queue + 1], seen[item] = item, true
      end
      steps = steps + 1
      if steps >= last then break end
    end
    if steps >= MOST_STEPS then break end
  end
  return false
end
