--- Prints the index of the given families: for each entry, its name, its family, whether it has a composite, and any
--- schema and tags. It runs before Moth is built, so all that a family requires is a dummy.
--- usage: embed --run tools/index.lua lua/builtins/FAMILY.lua...
local dummy = {}
setmetatable(dummy, { __index = function() return dummy end, __call = function() return dummy end })
local environment = setmetatable({ require = function() return dummy end }, { __index = _G })

local rows, seen = {}, {}
for _, path in ipairs({ ... }) do
  for name, entry in pairs(setfenv(assert(loadfile(path)), environment)()) do
    assert(not seen[name], name .. " has entries in two families")
    local tags = entry.tags and entry.tags:gsub("%S+", "%0 = true,")
    local rest = entry.schema and (", %q, { %s }"):format(entry.schema, tags or "") or ""
    seen[name] = true
    rows[#rows + 1] = ("{ %q, %q, %s%s },"):format(name, path:match("(%w+)%.lua$"), entry.composite ~= nil, rest)
  end
end
table.sort(rows) -- which puts the default overload of each name first
print("return {\n" .. table.concat(rows, "\n") .. "\n}")
