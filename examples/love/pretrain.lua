-- Writes the network that the game starts with, after a minute of flight in still air.
-- usage: moth examples/love/pretrain.lua examples/love/brain.safetensors
local Flock = require("flock")
local moth = require("moth")

local path = arg[1] or error("give the file to write", 0)
moth.seed(1)
local flock, lamps = Flock.new(moth.zeros({ Flock.COUNT, 4 })), { { 2, 2 }, { 11, 2 }, { 6, 6 } }
for _ = 1, 3600 do
  moth.scope(flock.learn, flock, lamps, 0)
  moth.scope(flock.fly, flock, lamps, 0, 1 / 60)
end
moth.save(path, flock.brain:state_dict())
print(("loss %.3f"):format(flock.loss))
