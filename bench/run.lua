-- Prints Moth beside PyTorch, on one thread. The two take turns, and each figure is the best of all rounds.
-- usage: moth bench/run.lua MOTH PYTHON [only the rows with this text]
local moth = require("moth")

local launcher, python, only = arg[1], arg[2], arg[3] or ""
local here = arg[0]:match("^(.*/)") or "./"
local ROUNDS = 7

-- The title, the work in work.lua and in work.py, and the ratio to reach.
local ROWS = {
  { "4-element add, in a scope", "add scope", "add", 12 },
  { "4-element add, collected", "add", "add", 5 },
  { "under 1 mode, in a scope", "one_mode scope", "one_mode", 10 },
  { "under 1 mode, collected", "one_mode", "one_mode", 10 },
  { "under 3 modes, in a scope", "three_modes scope", "three_modes", 8 },
  { "under 3 modes, collected", "three_modes", "three_modes", 8 },
  { "through a wrapper, in a scope", "wrapper scope", "wrapper", 10 },
  { "through a wrapper, collected", "wrapper", "wrapper", 10 },
  { "JIT off", "add jit-off", "add", 2 },
  { "JIT off, under 1 mode", "one_mode jit-off", "one_mode", 3 },
  { "400 call sites, for each op", "call_sites", "call_sites", 4 },
  { "64-128-128-8 network", "network", "network", 6 },
  { "Fashion-MNIST epoch", "epoch", "epoch", 1.5 },
  { "  with PyTorch's fused Adam", "epoch", "epoch_fused" },
}

---@param command string
---@return string
local function output_of(command)
  local pipe = assert(io.popen(command))
  local output = pipe:read("*a")
  pipe:close()
  return output
end

-- PyTorch takes seconds to start, so one process of it serves all rounds, and answers through a named pipe.
local pipe_path = os.tmpname()
os.remove(pipe_path)
assert(os.execute("mkfifo " .. pipe_path))
local requests = assert(io.popen(("OMP_NUM_THREADS=1 %s %swork.py >%s"):format(python, here, pipe_path), "w"))
local answers = assert(io.open(pipe_path))
os.remove(pipe_path)

---@param request string
---@return string
local function ask_pytorch(request)
  requests:write(request, "\n")
  requests:flush()
  return answers:read("*l") or error("PyTorch failed on " .. request, 0)
end

---@param seconds number
---@return string
local function duration(seconds)
  if seconds < 1e-4 then return ("%.0f ns"):format(seconds * 1e9) end
  return ("%.0f ms"):format(seconds * 1e3)
end

io.write(output_of(launcher .. " --version"), output_of("sed -n 's/^model name\\t*: //p' /proc/cpuinfo | head -n 1"))
print("PyTorch " .. ask_pytorch("version") .. "\n")
local LINE = "%-30s %10s %10s %7s %7s%s"
print(LINE:format("work", "Moth", "PyTorch", "ratio", "target", ""))
for _, row in ipairs(ROWS) do
  local title, own, peer, target = tostring(row[1]), row[2], tostring(row[3]), tonumber(row[4])
  if title:find(only, 1, true) then
    local ours, theirs = math.huge, math.huge
    for _ = 1, ROUNDS do
      local seconds = tonumber(output_of(("%s %swork.lua %s"):format(launcher, here, own)))
      ours = math.min(ours, seconds or error("Moth failed on " .. own, 0))
      theirs = math.min(theirs, assert(tonumber(ask_pytorch(peer))))
    end
    local ratio, verdict = theirs / ours, target and theirs / ours < target and "  short" or ""
    print(LINE:format(title, duration(ours), duration(theirs), ("%.2f"):format(ratio), target or "", verdict))
    io.flush()
  end
end
requests:close()

-- The time includes starting a shell, and the process ends when it has printed its peak memory.
local FIRST_OP = [[-e 'local _ = require("moth").ones({ 4 }) + 1
  print(io.open("/proc/self/status"):read("*a"):match("VmHWM:%s*(%d+)"))']]
local fastest, kilobytes = math.huge, 0
for _ = 1, 30 do
  local start = moth.clock()
  kilobytes = assert(tonumber(output_of("exec " .. launcher .. " " .. FIRST_OP)))
  fastest = math.min(fastest, moth.clock() - start)
end
print(
  ("\nStart-up to the first op: %.1f ms and %.1f MB (targets: 10 ms, 15 MB)"):format(fastest * 1e3, kilobytes / 1024)
)
