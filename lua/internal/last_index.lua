--- The length of a script's list, which may have nils in it.
local raise = require("moth.internal.errors").raise

local LONGEST_GAP = 65536

--- `table.maxn`, but raises for a key so large that a loop up to it would not end.
---@param list table
---@return integer
return function(list)
  local last = table.maxn(list)
  if last > #list + LONGEST_GAP then raise("a table with the key %.14g after a gap is not a list", last) end
  return last
end
