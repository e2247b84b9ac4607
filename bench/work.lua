-- Times one piece of work on Moth: calls a function of bench/FILE.lua, and prints the seconds and any note that it
-- returns. work.py is its twin.
-- usage: moth bench/work.lua THREADS [lockstep] FILE FUNCTION [ARGUMENT]...
local here = arg[0]:match("^(.*/)") or "./"
package.path = ("%s?.lua;%s../examples/?.lua;%s"):format(here, here, package.path)
local in_lockstep = arg[2] == "lockstep" and table.remove(arg, 2) ~= nil
require("moth").configure({ threads = tonumber(arg[1]), deterministic = in_lockstep })

local arguments = {}
for i = 4, #arg do
  arguments[i - 3] = tonumber(arg[i]) or arg[i]
end
local seconds, note = require(arg[2])[arg[3]](unpack(arguments))
print(seconds .. " " .. (note or ""))
