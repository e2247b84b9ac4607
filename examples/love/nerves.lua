--- A mode that is on while the moths steer. Edit it as the game runs: it reloads when it is saved.
local moth = require("moth")

local NERVES = 0.8 -- try 0, and 8

return moth.mode({
  name = "nerves",
  fallback = moth.fallthrough,
  ops = {
    -- The network ends in a tanh, whose result is the steering.
    tanh = function(_, call)
      local steering = call:forward()
      return steering + (moth.rand_like(steering) - 0.5) * NERVES
    end,
  },
})
