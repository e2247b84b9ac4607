--- Runs the deferred ops. The modes that have an `on_kernel` see each kernel, as their handlers have seen each op.
local errors = require("moth.internal.errors")
local handler_tables = require("moth.internal.handler_tables")
local native = require("moth.internal.native")

--- One pass of a plan: an op, or several that are fused.
---@class moth.Kernel
---@field ops string[] the names of its first 256 ops
---@field numbers integer[] for each of those, `modes.deferred_count()` just after it was called
---@field device string
---@field bytes integer that it writes
---@field _modes moth.Mode[]
---@field _passed integer how many of those have seen it; one more once it has run
local Kernel = {}
Kernel.__index = Kernel

--- Passes the kernel to the next mode, or runs it. It runs once, however often this is called.
function Kernel:forward()
  errors.check_self(self, "forward")
  self._passed = self._passed + 1
  local mode = self._modes[self._passed]
  if mode then
    mode:on_kernel(self)
  elseif self._passed == #self._modes + 1 then
    native.run_kernel()
  end
end

--- The coroutines that are inside an `on_kernel`, whose own ops must not start another.
local observing = setmetatable({}, { __mode = "k" })

--- The modes that are on, among the keys with these numbers.
---@return moth.Mode[]?
local function observers_among(...)
  local modes
  for i = 1, select("#", ...) do
    local handlers = handler_tables.all[select(i, ...)]
    local mode = handlers and handlers.key
    if mode and mode.on_kernel and not (modes and modes[mode]) and native.standing(handlers.native) then
      modes = modes or {}
      modes[#modes + 1], modes[mode] = mode, true
    end
  end
  return modes
end

---@param modes moth.Mode[]
---@param returned userdata?
local function run_observed(modes, returned)
  for kernel in native.next_kernel, returned do
    kernel._modes, kernel._passed = modes, 0
    setmetatable(kernel, Kernel)
    while kernel._passed <= #modes do
      kernel:forward()
    end
  end
end

---@param returned userdata? the state of the compiled function, if that has returned and its results are known
return function(returned)
  local modes = observers_among(native.entered_modes())
  local thread = modes and coroutine.running() or observing
  if not modes or observing[thread] then return native.flush(returned) end
  observing[thread] = true
  local ok, raised = errors.try(run_observed, modes, returned)
  observing[thread] = nil
  if ok then return end
  native.flush(returned)
  errors.rethrow(raised)
end
