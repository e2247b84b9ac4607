--- Times a function. timing.py is its twin.
local moth = require("moth")

local timing = {}

local cycles = 0 -- of the collector

local function count_next_cycle()
  getmetatable(newproxy(true)).__gc = function()
    cycles = cycles + 1
    count_next_cycle()
  end
end

count_next_cycle()

---@param fn function
---@param calls integer
local function repeated(fn, calls)
  for _ = 1, calls do
    fn()
  end
end

--- The best seconds for one call of `fn`. The first part of the time warms up, and the rest goes to batches.
---
--- The collector rests for most of a cycle, and the best of some short batches would be one without it. So where the
--- work keeps it going, a batch runs from the end of one cycle to the end of a later one.
---@param fn function
---@param seconds? number how long to take; 0.7 unless given
---@return number
function timing.best(fn, seconds)
  seconds = seconds or 0.7
  local calls, start, first_cycle = 0, moth.clock(), cycles
  repeat
    fn()
    calls = calls + 1
  until moth.clock() > start + 0.3 * seconds
  local is_collected = cycles > first_cycle + 1
  local least, stretch = math.ceil(calls / 40), math.ceil(calls / 2000)

  ---@return number
  local function batch()
    local before, made = moth.clock(), least
    repeated(fn, least)
    local cycle = cycles
    while is_collected and cycles == cycle and moth.clock() < before + seconds do
      repeated(fn, stretch)
      made = made + stretch
    end
    return (moth.clock() - before) / made
  end

  if is_collected then batch() end
  local best, batches = math.huge, 0
  repeat
    best, batches = math.min(best, batch()), batches + 1
  until batches >= 3 and moth.clock() > start + seconds
  return best
end

--- The seconds that a program prints, having timed itself, and any number after them, which is its note.
---@param command string
---@return number?, number?
function timing.printed_by(command)
  local pipe = assert(io.popen(command))
  local seconds, note = pipe:read("*n", "*n")
  pipe:close()
  return seconds, note
end

return timing
