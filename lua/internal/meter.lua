--- `moth.meter`: counts the bytes of chosen tensors for as long as they take memory, without keeping them alive.
local errors = require("moth.internal.errors")
local native = require("moth.internal.native")

---@class moth.Meter
local Meter = {}

local NOT_A_METER = "%s: call it on a meter, with a colon"

--- Counts the whole storage of `t` until its last view has gone. A storage counts on the first meter that tracks it,
--- and the host's memory on none.
---@param t moth.Tensor
function Meter:track(t)
  if not native.meter_track(self, t) then errors.raise(NOT_A_METER, "track") end
end

---@return integer live
---@return integer peak
function Meter:bytes()
  local live, peak = native.meter_bytes(self)
  if not live then errors.raise(NOT_A_METER, "bytes") end
  return live, peak
end

---@return moth.Meter
return function()
  local meter = native.meter()
  getmetatable(meter).__index = Meter
  return meter
end
