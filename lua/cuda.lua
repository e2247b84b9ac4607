--- The GPUs. A device is "cuda", which is the default, or "cuda:N".
local errors = require("moth.internal.errors")
local native = require("moth.internal.native")

---@class moth.cuda
local cuda = {}

---@return string caller
---@return string device
local function checked(caller, device)
  if device == nil then return caller, "cuda" end
  local is_name = type(device) == "string" and not device:find("%z")
  errors.check(is_name, caller, "the device", 'a name such as "cuda:0"', device)
  return caller, device
end

--- The number of GPUs: 0 where the backend, the driver or a GPU is missing.
---@return integer
function cuda.device_count() return (native.device_count("cuda")) end

---@return boolean
function cuda.is_available() return cuda.device_count() > 0 end

--- The name of the hardware.
---@param device string?
---@return string
function cuda.get_device_name(device) return native.describe_device(checked("get_device_name", device)) end

--- Waits until the device has run all ops so far.
---@param device string?
function cuda.synchronize(device) native.synchronize(checked("synchronize", device)) end

--- The bytes in tensors, now and at most; those that Moth holds, its cache included; and those that the device has.
---@param device string?
---@return { bytes: integer, peak_bytes: integer, reserved_bytes: integer, total_bytes: integer }
function cuda.memory(device)
  local bytes, peak_bytes, reserved_bytes, total_bytes = native.device_memory(checked("memory", device))
  return { bytes = bytes, peak_bytes = peak_bytes, reserved_bytes = reserved_bytes, total_bytes = total_bytes }
end

--- A point in a device's queue of ops.
---@class moth.cuda.Event
---@field package _native userdata
local Event = {}
Event.__index = Event

--- Waits until the device has reached both events, and gives its time between them.
---@param later moth.cuda.Event
---@return number
function Event:seconds_until(later)
  if getmetatable(self) ~= Event then errors.raise("seconds_until: call it on an event, with a colon") end
  errors.check(getmetatable(later) == Event, "seconds_until", "the argument", "an event", later)
  return native.measure_events(self._native, later._native)
end

--- Marks the point after all ops so far.
---@param device string?
---@return moth.cuda.Event
function cuda.record_event(device)
  return setmetatable({ _native = native.record_event(checked("record_event", device)) }, Event)
end

return cuda
