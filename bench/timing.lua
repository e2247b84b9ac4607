--- Times a function. timing.py is its twin.
local moth = require("moth")

local timing = {}

--- The best seconds for one call of `fn`. The first part of the time warms up, and the rest goes to about 100 batches.
---@param fn function
---@param seconds? number how long to take; 0.7 unless given
---@return number
function timing.best(fn, seconds)
  seconds = seconds or 0.7
  local calls, start = 0, moth.clock()
  repeat
    fn()
    calls = calls + 1
  until moth.clock() > start + 0.3 * seconds
  calls = math.ceil(calls / 40)
  local best, batches = math.huge, 0
  repeat
    local before = moth.clock()
    for _ = 1, calls do
      fn()
    end
    best, batches = math.min(best, (moth.clock() - before) / calls), batches + 1
  until batches >= 3 and moth.clock() > start + seconds
  return best
end

--- The seconds that a program prints, having timed itself.
---@param command string
---@return number?
function timing.printed_by(command)
  local pipe = assert(io.popen(command))
  local seconds = pipe:read("*n")
  pipe:close()
  return seconds
end

return timing
