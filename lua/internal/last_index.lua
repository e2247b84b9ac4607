local raise = require("moth.internal.errors").raise

local LONGEST_GAP = 65536

--- `table.maxn` for a script's list, which may have nils in it. Raises where counting up to that would not end.
---@param list table
---@return integer
return function(list)
  local last = table.maxn(list)
  if last > #list + LONGEST_GAP then raise("a table with the key %.14g after a gap is not a list", last) end
  return last
end
