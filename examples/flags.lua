--- The command line that the examples share, on argparse.
local argparse = require("argparse")

local flags = {}

--- A parser that already has --device.
---@param description string
---@return table
function flags.parser(description)
  local parser = argparse("moth " .. arg[0], description)
  parser:option("--device", "Where to compute.", "cpu")
  return parser
end

---@param least number
---@param wanted string
---@param whole boolean
---@return fun(text: string): number?, string?
local function converter(least, wanted, whole)
  return function(text)
    local value = tonumber(text)
    if value and value >= least and value < 2 ^ 53 and (value % 1 == 0 or not whole) then return value end
    return nil, ("expected %s from %d, got '%s'"):format(wanted, least, text)
  end
end

---@param least integer
function flags.integer(least) return converter(least, "an integer", true) end

---@param least integer
function flags.number(least) return converter(least, "a number", false) end

--- Adds the options of `text.generate`, and a seed.
---@param parser table
---@param tokens integer the default
function flags.add_sampling(parser, tokens)
  parser:option("--tokens", "How many to add, at most.", tostring(tokens), flags.integer(0))
  parser:option("--temperature", "Above 0, samples instead of taking the likeliest token.", "0", flags.number(0))
  parser:option("--top-k", "Samples among so many of the likeliest tokens.", "50", flags.integer(1))
  parser:option("--seed", "For sampling.", "0", flags.integer(0))
end

return flags
