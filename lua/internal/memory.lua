--- `moth.configure`, `moth.memory`, and the **sweep**, which frees collected tensors after each collector cycle.
local dispatch = require("moth.internal.dispatch")
local errors = require("moth.internal.errors")
local native = require("moth.internal.native")
local host = require("moth.internal.host")

local memory = {}

local entry = "auto"

local function choose_entry() dispatch.use_ffi(entry == "ffi" or (entry == "auto" and (jit.status()))) end

--- A sentinel is garbage from the start, so its finalizer runs as the next cycle ends, and arms another.
local model, armed = newproxy(true), setmetatable({}, { __mode = "v" })

function native.arm_sweep() armed[1] = armed[1] or newproxy(model) end

getmetatable(model).__gc = function()
  if not native.sweep() then return end
  native.arm_sweep()
  host.drop_released()
  choose_entry() -- a host may switch the compiler on or off at any time
end
native.arm_sweep()
choose_entry()

---@return { tensors: integer, bytes: integer, peak_bytes: integer, allocations: integer }
function memory.report()
  native.arm_sweep()
  local tensors, bytes, peak_bytes, allocations = native.memory()
  return { tensors = tensors, bytes = bytes, peak_bytes = peak_bytes, allocations = allocations }
end

local SETTINGS =
  { threads = "number", max_bytes = "number", gc = "string", entry = "string", cc = "any", deterministic = "boolean" }
local ENTRIES = { auto = true, ffi = true, c = true }

---@class moth.Settings
---@field threads integer?
---@field max_bytes number?
---@field gc "auto"|"manual"?
---@field entry "auto"|"ffi"|"c"?
---@field cc string|false? the C compiler for fused loops
---@field deterministic boolean? each op gives the same bits on every machine, or raises

--- Changes the settings that are given. For `threads` and `max_bytes`, 0 is the default: all processors, no limit.
---@param settings moth.Settings
function memory.configure(settings)
  settings = errors.options("configure", settings, SETTINGS)
  local threads, max_bytes, gc, way = settings.threads, settings.max_bytes, settings.gc, settings.entry
  if max_bytes and max_bytes > 2 ^ 53 then max_bytes = 0 end
  errors.check(not threads or errors.is_whole(threads, 0), "configure", "threads", "an integer from 0", threads)
  errors.check(not max_bytes or errors.is_whole(max_bytes, 0), "configure", "max_bytes", "an integer from 0", max_bytes)
  errors.check(not gc or gc == "auto" or gc == "manual", "configure", "gc", '"auto" or "manual"', gc)
  errors.check(not way or ENTRIES[way], "configure", "entry", '"auto", "ffi" or "c"', way)
  local cc = settings.cc
  errors.check(not cc or type(cc) == "string" and not cc:find("%z"), "configure", "cc", "a command, or false", cc)
  native.configure(threads and math.min(threads, 2 ^ 30), max_bytes, gc and gc == "manual", settings.deterministic)
  if cc ~= nil and native.set_compiler then native.set_compiler(cc) end
  entry = way or entry
  choose_entry()
end

return memory
