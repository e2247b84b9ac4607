--- Spreads a job over frames: once the job has run for `ms` milliseconds, its coroutine yields before the next op, or
--- the next kernel of a compiled function.
local modes = require("moth.modes")
local moth = require("moth")

---@diagnostic disable-next-line: deprecated (LuaJIT 2.1 has isyieldable)
local clock, running, is_yieldable = moth.clock, coroutine.running, coroutine.isyieldable

--- Only a coroutine that entered the mode is yielded. One that it resumes, such as an iterator, would take the yield
--- for one of its own, and under a C function none can yield.
---@param self moth.Mode
---@param call moth.Call|moth.Kernel
local function pace(self, call)
  if is_yieldable() and self:is_entered() then
    local job, started = running(), self._started
    if started[job] and clock() - started[job] >= self.ms / 1000 then
      coroutine.yield()
      started[job] = nil
    end
    started[job] = started[job] or clock()
  end
  return call:forward()
end

---@param self moth.Mode
---@param kernel moth.Kernel
local function pace_kernel(self, kernel)
  if type(kernel) ~= "table" or not rawget(kernel, "numbers") then moth.raise("on_kernel: it needs a kernel") end
  pace(self, kernel)
end

--- `ms` is a field too, which a host may change between frames.
---@param options { ms: number? }?
---@return moth.Mode
return function(options)
  local ms = modes.check_options("budget", options, { ms = "number" }).ms or 2
  if ms < 0 or ms ~= ms then moth.raise("budget: ms must be a number from 0, got %s", ms) end
  local started = setmetatable({}, { __mode = "k" })
  local budget = moth.mode({ name = "budget", ms = ms, fallback = pace, _started = started })
  return (modes.add_methods(budget, { on_kernel = pace_kernel }))
end
