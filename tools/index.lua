--- Prints the index of the given families: a flat list with, for each entry, its name, its family, whether it has a
--- composite, its schema or false, and its tags. It runs before Moth is built, so all that a family requires is a
--- dummy.
--- usage: embed --run tools/index.lua lua/builtins/FAMILY.lua...
local dummy = {}
setmetatable(dummy, { __index = function() return dummy end, __call = function() return dummy end })
local environment = setmetatable({ require = function() return dummy end }, { __index = _G })

local rows, seen = {}, {}
for _, path in ipairs({ ... }) do
  for name, entry in pairs(setfenv(assert(loadfile(path)), environment)()) do
    assert(not seen[name], name .. " has entries in two families")
    local schema = entry.schema and ("%q"):format(name .. entry.schema)
    seen[name] = true
    rows[#rows + 1] = ("%q, %q, %s, %s, %q,"):format(
      name,
      path:match("(%w+)%.lua$"),
      entry.composite ~= nil,
      schema or false,
      entry.tags or ""
    )
  end
end
table.sort(rows) -- which puts the default overload of each name first
print("return {\n" .. table.concat(rows, "\n") .. "\n}")
