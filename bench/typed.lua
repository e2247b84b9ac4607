--- Work that is called from C, by the programs that tools/bench.mk builds. typed.py is its twin.
local timing = require("timing")

local work = {}

---@param build string the folder of the build
---@return number?
function work.add(build) return timing.printed_by(build .. "/bench/typed_add") end

return work
