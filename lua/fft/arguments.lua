--- Lets a plain function take its arguments as an op does: in order, and then by name in one last table.
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local tensor = require("moth.internal.tensor")

jit.off(true, true)

local KINDS = {
  tensor = { "a tensor", tensor.is_tensor },
  size = { "an integer from 1", function(value) return errors.is_tracer(value) or errors.is_whole(value, 1) end },
  dim = { "an integer", function(value) return errors.is_whole(value, -2 ^ 53) end },
  pair = { "a list of two", function(value) return errors.is_table(value) and #value == 2 end },
}

for _, name in ipairs({ "boolean", "number", "string" }) do
  KINDS[name] = { "a " .. name, function(value) return type(value) == name end }
end

--- Makes a function that checks the arguments, and returns them by name.
---@param caller string
---@param signature string such as "x:tensor n:size?", where `?` marks what may be left out
---@return fun(...: any): table<string, any>
return function(caller, signature)
  local parameters = {}
  for name, kind, mark in signature:gmatch("([%w_]+):(%a+)(%??)") do
    parameters[#parameters + 1] = { name = name, kind = KINDS[kind], is_optional = mark == "?" }
  end
  return function(...)
    local given, count, bound, named = { ... }, select("#", ...), {}, {}
    if errors.is_table(given[count]) and given[count][1] == nil then
      named, given[count], count = given[count], nil, count - 1
    end
    if count > #parameters then errors.raise("%s: it takes at most %d arguments", caller, #parameters) end
    for i, parameter in ipairs(parameters) do
      local name, value = parameter.name, given[i]
      if value == nil then
        value = named[name]
      elseif named[name] ~= nil then
        errors.raise("%s: %s is given twice", caller, name)
      end
      if value ~= nil or not parameter.is_optional then
        errors.check(parameter.kind[2](value), caller, name, parameter.kind[1], value)
      end
      bound[name] = value
    end
    for name in entries(named) do
      if bound[name] == nil then errors.raise("%s: it has no argument %s", caller, errors.show(name)) end
    end
    return bound
  end
end
