--- Tells a list from a table with named entries, and from an object.
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")

--- Whether a loop from 1 upwards would visit all of the table's entries.
---@param value any
---@return boolean
return function(value)
  if not errors.is_table(value) then return false end
  for key in entries(value) do
    if type(key) ~= "number" and key ~= "n" then return false end -- table.pack adds n
  end
  return value[1] ~= nil or not getmetatable(value)
end
