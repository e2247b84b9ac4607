--- Work whose time goes to dispatch rather than arithmetic. small.py is its twin.
local moth = require("moth")
local timing = require("timing")

local here = arg[0]:match("^(.*/)") or "./"

local FRAME = 20 -- ops in one scope
local a, b, m = moth.rand({ 4 }), moth.rand({ 4 }), moth.rand({ 4, 4 })
local plain = b

--- Each runs FRAME ops. In the mix, each op has `a`, `b` or a result of those, which a wrapper's row wraps.
local FRAMES = {}

function FRAMES.add()
  for _ = 1, FRAME do
    local _ = a + b
  end
end

function FRAMES.mix()
  for _ = 1, FRAME / 10 do
    local x = (a * 0.5 + plain):tanh()
    local y = (x - b):relu() / plain
    local _, _ = (x * y):sum(), m:matmul(-y)
  end
end

local work = {}

---@param ops "add"|"mix"
---@param how? "scope"|"jit-off"
---@return number
function work.plain(ops, how)
  if how == "jit-off" then
    jit.off()
    moth.configure({})
  end
  local frame = FRAMES[ops]
  return timing.best(how == "scope" and function() moth.scope(frame) end or frame) / FRAME
end

---@param count integer
---@param ops "add"|"mix"
---@param how? "scope"|"jit-off"
---@return number
function work.modes(count, ops, how)
  if count == 0 then return work.plain(ops, how) end
  local mode = moth.mode({ name = "forwarding", fallback = function(_, call) return call:forward() end })
  return moth.with(mode, work.modes, count - 1, ops, how)
end

---@param ops "add"|"mix"
---@param how? "scope"
function work.wrapper(ops, how)
  local Forwarding = moth.wrapper({
    name = "forwarding",
    fallback = function(self, call) return self:wrap(self:unwrap(call):forward()) end,
  })
  a, b = Forwarding:wrap(a), Forwarding:wrap(b)
  return work.plain(ops, how)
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
  local i, flushes = moth.randperm(4), 0
  local program = assert(loadstring(table.concat(source, "\n")))(moth, a, b, m, i, a:gt(b), a:clone())
  require("jit.opt").start("maxmcode=512", "maxtrace=1000")
  jit.flush()
  ---@diagnostic disable-next-line: undefined-field
  jit.attach(function(event) flushes = flushes + (event == "flush" and 1 or 0) end, "trace")
  timing.best(program)
  local seconds = timing.best(program) / 400
  assert(flushes == 0, "the trace cache was flushed " .. flushes .. " times")
  return seconds
end

function work.network()
  local nn, x = moth.nn, moth.rand({ 1, 64 })
  local model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 8))
  return moth.no_grad(timing.best, function() model(x) end)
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

return work
