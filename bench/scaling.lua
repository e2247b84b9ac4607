-- How processor time and peak memory grow: each job of scaling_jobs.lua at its usual size, and at ten times that.
-- Each run has a process of its own. It is for Linux, which tells the peak.
-- usage: moth bench/scaling.lua [TEXT]     runs the jobs whose title has that text; by default all
local jobs = require("scaling_jobs")
local moth = require("moth")

--- Caches and the collector make ten times the work cost up to about this many times as much.
local LINEAR = 20
--- Under these, a figure says too little for a ratio.
local LEAST_SECONDS, LEAST_MEGABYTES = 0.002, 1

---@return number
local function peak_megabytes()
  local status = assert(io.open("/proc/self/status"))
  local kilobytes = status:read("*a"):match("VmHWM:%s*(%d+)")
  status:close()
  return kilobytes / 1024
end

--- The time is that of the work. The memory is what the work and its inputs add to a run of size 1.
local function run_here(job, size)
  moth.configure({ threads = 1 })
  job.prepare(1)()
  local before, work = peak_megabytes(), job.prepare(size)
  local start = os.clock()
  work()
  print(os.clock() - start, peak_megabytes() - before)
end

if arg[1] == "--run" then return run_here(jobs[tonumber(arg[2])], tonumber(arg[3])) end

---@return number seconds
---@return number megabytes
local function run_apart(index, size)
  local pipe = assert(io.popen(("'%s' '%s' --run %d %d"):format(arg[-1], arg[0], index, size)))
  local seconds, megabytes = pipe:read("*n", "*n")
  pipe:close()
  return assert(seconds, jobs[index].title .. " failed"), megabytes
end

---@param unit string a format
---@return string cells
local function growth(unit, usual, tenfold, least)
  local ratio = tenfold / math.max(usual, least)
  local shown = usual >= least and ("%.0f"):format(ratio) or ""
  return ("%s | %s | %s%s"):format(unit:format(usual), unit:format(tenfold), shown, ratio > LINEAR and ", short" or "")
end

io.write("\n| Job | Usual size | Time | At ten times | Ratio (target: 10) ")
print("| Peak memory | At ten times | Ratio (target: 10) |")
print("|---|--:|--:|--:|--:|--:|--:|--:|")
for index, job in ipairs(jobs) do
  if job.title:find(arg[1] or "", 1, true) then
    local seconds, megabytes = run_apart(index, job.size)
    local more_seconds, more_megabytes = run_apart(index, 10 * job.size)
    local time = growth("%.0f ms", 1e3 * seconds, 1e3 * more_seconds, 1e3 * LEAST_SECONDS)
    local memory = growth("%.1f MB", megabytes, more_megabytes, LEAST_MEGABYTES)
    print(("| %s | %d | %s | %s |"):format(job.title, job.size, time, memory))
  end
end
