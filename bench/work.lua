-- Times one piece of work on Moth, and prints the best seconds for one repetition. work.py is its twin.
-- usage: moth bench/work.lua NAME [scope | jit-off]
local moth = require("moth")

local here = arg[0]:match("^(.*/)") or "./"
package.path = here .. "../examples/?.lua;" .. package.path
moth.configure({ threads = 1 })

local FRAME = 20 -- ops in one scope
local a, b = moth.rand({ 4 }), moth.rand({ 4 })

--- The best of 100 batches, each of about 5 ms, after a warm-up.
---@param fn function
---@param repetitions integer that one call of `fn` makes
---@return number
local function best_time(fn, repetitions)
  local calls, best = 0, math.huge
  local deadline = moth.clock() + 0.3
  while moth.clock() < deadline do
    fn()
    calls = calls + 1
  end
  calls = math.ceil(calls / 60)
  for _ = 1, 100 do
    local start = moth.clock()
    for _ = 1, calls do
      fn()
    end
    best = math.min(best, (moth.clock() - start) / calls / repetitions)
  end
  return best
end

local function adds()
  for _ = 1, FRAME do
    local _ = a + b
  end
end

local work = {}

function work.add()
  return best_time(arg[2] == "scope" and function() moth.scope(adds) end or adds, FRAME)
end

---@param count integer
---@return number
local function under_modes(count)
  if count == 0 then return work.add() end
  local mode = moth.mode({ name = "forwarding", fallback = function(_, call) return call:forward() end })
  return moth.with(mode, under_modes, count - 1)
end

function work.one_mode() return under_modes(1) end

function work.three_modes() return under_modes(3) end

function work.wrapper()
  local Forwarding = moth.wrapper({
    name = "forwarding",
    fallback = function(self, call) return self:wrap(self:unwrap(call):forward()) end,
  })
  a, b = Forwarding:wrap(a), Forwarding:wrap(b)
  return work.add()
end

--- 40 functions of 10 call sites each, under LuaJIT's default limits. A flush of the trace cache is a failure.
function work.call_sites()
  local calls, source = {}, { "local moth, a, b, m, i, k, w = ... local parts = {}" }
  for line in io.lines(here .. "call_sites.txt") do
    calls[#calls + 1] = line:match("^([^#].-) | ")
  end
  for site = 0, 399 do
    if site % 10 == 0 then source[#source + 1] = "parts[#parts + 1] = function() local _" end
    source[#source + 1] = "_ = " .. calls[site % #calls + 1] .. (site % 10 == 9 and " end" or "")
  end
  source[#source + 1] = "return function() for p = 1, #parts do parts[p]() end end"
  local m, i, flushes = moth.rand({ 4, 4 }), moth.randperm(4), 0
  local program = assert(loadstring(table.concat(source, "\n")))(moth, a, b, m, i, a:gt(b), a:clone())
  require("jit.opt").start("maxmcode=512", "maxtrace=1000")
  jit.flush()
  ---@diagnostic disable-next-line: undefined-field
  jit.attach(function(event) flushes = flushes + (event == "flush" and 1 or 0) end, "trace")
  best_time(program, 400)
  local seconds = best_time(program, 400)
  assert(flushes == 0, "the trace cache was flushed " .. flushes .. " times")
  return seconds
end

function work.network()
  local nn, x = moth.nn, moth.rand({ 1, 64 })
  local model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 8))
  return moth.no_grad(best_time, function() model(x) end, 1)
end

function work.epoch()
  local nn, images, labels = moth.nn, require("idx").fashion_mnist("train")
  local model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))
  local optimizer, order = moth.optim.Adam(model:parameters(), { lr = 1e-3 }), moth.randperm(labels:numel())
  local function step(first)
    local rows = order:slice(1, first, first + 63)
    moth.cross_entropy(model(images:index_select(1, rows)), labels:index_select(1, rows)):backward()
    optimizer:step()
    optimizer:zero_grad()
  end
  local start = moth.clock()
  for first = 1, labels:numel(), 64 do
    moth.scope(step, first)
  end
  return moth.clock() - start
end

if arg[2] == "jit-off" then
  jit.off()
  moth.configure({})
end
print(work[arg[1]]())
