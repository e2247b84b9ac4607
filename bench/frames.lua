-- A game's frames: 1,000 small ops each, beside a Lua heap of 100 MB. Processor time leaves out what other
-- programs took.
-- usage: moth bench/frames.lua [FRAMES]
local moth = require("moth")

local FRAMES, WARM_UP, OPS, HEAP_MEGABYTES = tonumber(arg[1]) or 10000, 200, 1000, 100

moth.configure({ threads = 1 })

--- Regions of small tables, as a game has, which the collector must all visit.
local world = {}
repeat
  local region = {}
  for i = 1, 1000 do
    region[i] = { x = i, y = #world, items = { i } }
  end
  world[#world + 1] = region
  if collectgarbage("count") >= HEAP_MEGABYTES * 1024 then collectgarbage() end
until collectgarbage("count") >= HEAP_MEGABYTES * 1024

local position, velocity, gravity = moth.zeros({ 4 }), moth.ones({ 4 }), moth.tensor({ 0, -0.1, 0, 0 })

local function run_ops()
  for _ = 1, OPS / 5 do
    velocity:copy_((velocity + gravity) * 0.99)
    position:add_(velocity * 0.016)
  end
end

local function frame() moth.scope(run_ops) end

--- The interpreter leaves a table behind for each new tensor. This is what the collector costs for as many.
local function frame_without_moth()
  for _ = 1, OPS / 5 * 3 do
    world.latest = {}
  end
end

---@param times number[]
---@param share number
---@return number milliseconds
local function percentile(times, share)
  table.sort(times)
  return 1e3 * times[math.ceil(share * #times)]
end

---@param met boolean
---@return string
local function verdict(met) return met and "" or ", short" end

---@param title string
---@param play function
local function measure(title, play)
  local wall, busy = {}, {}
  for i = 1, FRAMES do
    wall[i], busy[i] = 0, 0
  end
  for _ = 1, WARM_UP do
    play()
  end
  local requests = moth.memory().allocations
  for i = 1, FRAMES do
    local wall_start, busy_start = moth.clock(), os.clock()
    play()
    wall[i], busy[i] = moth.clock() - wall_start, os.clock() - busy_start
  end
  requests = moth.memory().allocations - requests
  local tail = percentile(wall, 0.999)
  local median, worst, busy_tail = percentile(wall, 0.5), percentile(wall, 1), percentile(busy, 0.999)
  local row = "| %s | %.2f ms | %.2f ms%s | %.2f ms | %.2f ms | %d%s |"
  print(row:format(title, median, tail, verdict(tail < 2), busy_tail, worst, requests, verdict(requests == 0)))
end

local heap = collectgarbage("count") / 1024
io.write(("\n| %d frames of %d ops, beside %.0f MB of Lua heap | Median "):format(FRAMES, OPS, heap))
print("| 99.9th percentile (target: 2 ms) | The same in processor time | Worst | Requests for memory (target: 0) |")
print("|---|--:|--:|--:|--:|--:|")
measure("JIT on", frame)
jit.off()
jit.flush()
moth.configure({})
measure("JIT off", frame)
measure("JIT off, the same garbage without Moth", frame_without_moth)
