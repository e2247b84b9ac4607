--- Prints Moth's public names, a line each: those of Lua, the ops with their arguments, and the library's symbols.
--- usage: build/moth spec/builds/surface.lua build/libmoth.so, in the project's root.
local moth = require("moth")
local ops = require("moth.internal.ops")
local tensor = require("moth.internal.tensor")

local lines, is_op = {}, {}

local function matches(command, pattern) return assert(io.popen(command)):read("*a"):gmatch(pattern) end

local function add_fields(prefix, fields)
  for name in pairs(fields) do
    local is_public = type(name) == "string" and not name:find("^_")
    if is_public and not (is_op[name] and (fields == moth or fields == tensor.methods)) then
      lines[prefix .. name] = true
    end
  end
end

local function add_methods(class, object)
  local metatable = getmetatable(object)
  while metatable and type(metatable.__index) == "table" do
    add_fields(class .. ":", metatable.__index)
    metatable = getmetatable(metatable.__index)
  end
end

for _, name in ipairs(moth.list_ops()) do
  is_op[name] = true
  for _, outline in ipairs(ops.matching(name)) do
    local op, arguments = ops.details[outline.id].op, {}
    for i, argument in ipairs(op.args) do
      arguments[i] = argument.name
    end
    lines[("op %s(%s)"):format(op.schema:match("^[^(]*"), table.concat(arguments, ", "))] = true
  end
end

for name in matches("cat lua/init.lua", '\n  ([%w_]+) = "moth%.') do
  if type(moth[name]) == "table" then add_fields("moth." .. name .. ".", moth[name]) end
end
add_fields("moth.", moth)
add_fields("moth.modes.", require("moth.modes"))
for folder, name in matches("ls -d lua/modes/* lua/wrappers/*", "lua/(%w+)/([%w_]+)") do
  lines[("require moth.%s.%s"):format(folder, name)] = true
end

add_fields("Tensor:", tensor.methods)
add_fields("Tensor.", tensor.properties)
add_fields("Call:", ops.call_methods)
add_methods("Op", moth.op("add"))
add_methods("Mode", moth.mode({ name = "listed" }))
add_methods("Wrapper", moth.wrapper({ name = "listed" }))
add_methods("Library", moth.library("listed"))
add_methods("Generator", moth.generator(1))
add_methods("Graph", moth.trace(moth.neg, moth.ones({ 1 })))
add_methods("Module", moth.nn.Module)
add_methods("Optimizer", moth.optim.SGD({ moth.ones({ 1 }):requires_grad_() }, { lr = 1 }))

for symbol in matches("nm --dynamic --defined-only --format=just-symbols " .. arg[1], "%S+") do
  if not symbol:find("^luaopen_moth_") then lines["symbol " .. symbol] = true end
end

local sorted = {}
for line in pairs(lines) do
  sorted[#sorted + 1] = line
end
table.sort(sorted)
print(table.concat(sorted, "\n"))
