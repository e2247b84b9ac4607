-- Saves the graph that main.c runs. It gives each cell of a map the cost of its cheapest path to a goal.
-- usage: moth field.lua FILE.mothgraph [STEPS], where STEPS is the length of the longest path that it finds
local moth = require("moth")

local SIZE, path, steps = 320, assert(arg[1], "usage: moth field.lua FILE.mothgraph [STEPS]"), tonumber(arg[2]) or 700

---@param cost moth.Tensor of leaving each cell; infinite in a wall
---@param goals moth.Tensor 0 at a goal, and infinite elsewhere
local function field(cost, goals)
  return (
    moth.scan(function(distance)
      local padded = distance:pad({ 1, 1, 1, 1 }, "constant", math.huge)
      local function neighbours(down, right)
        return padded:slice(1, 2 + down, SIZE + 1 + down):slice(2, 2 + right, SIZE + 1 + right)
      end
      local nearest = neighbours(-1, 0):minimum(neighbours(1, 0)):minimum(neighbours(0, -1)):minimum(neighbours(0, 1))
      return distance:minimum(nearest + cost)
    end, goals, steps)
  )
end

local graph = moth.trace(field, moth.ones({ SIZE, SIZE }), moth.zeros({ SIZE, SIZE }))
moth.save(path, graph:named({ "cost", "goals" }, { "distance" }))
