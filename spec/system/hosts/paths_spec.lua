--- examples/paths, in this build and under the sanitizers, against a breadth-first search.
local files = require("spec.io.files.support")
local helpers = require("spec.support.helpers")

local SIZE = 320

--- What the program must print for one player, with paths of up to so many steps.
local function searched(player, steps)
  local queue, distances, total = { player * SIZE + player }, { [player * SIZE + player] = 0 }, 0
  for _, cell in ipairs(queue) do
    total = total + distances[cell]
    for _, move in ipairs(distances[cell] < steps and { { -1, 0 }, { 1, 0 }, { 0, -1 }, { 0, 1 } } or {}) do
      local row, column = math.floor(cell / SIZE) + move[1], cell % SIZE + move[2]
      local is_open = row >= 0 and row < SIZE and column >= 0 and column < SIZE and (column % 8 ~= 7 or row % 5 == 0)
      if is_open and not distances[row * SIZE + column] then
        queue[#queue + 1], distances[row * SIZE + column] = row * SIZE + column, distances[cell] + 1
      end
    end
  end
  return ("player at %d: %d cells reached, total distance %d\n"):format(player, #queue, total)
end

describe("the paths example", function()
  for _, case in ipairs({
    { "finds the shortest paths", "", 700 },
    { "has no race", "/tsan", 5 },
    { "has no fault of memory", "/emulated", 5 },
  }) do
    local title, build, steps = unpack(case)
    it(title .. ", in slices and on a worker", function()
      local folder = files.make_folder()
      finally(function() files.remove_folder(folder) end)
      local path = folder .. "paths.mothgraph"
      assert.same({ "", 0 }, { helpers.launch({ "examples/paths/field.lua", path, tostring(steps) }) })
      local wanted = searched(100, steps) .. searched(200, steps) .. searched(300, steps)
      for _, way in ipairs({ "slices", "worker" }) do
        local output, status =
          helpers.shell(("%s%s/paths %s %s"):format(helpers.build, build, helpers.quote(path), way))
        assert.same({ wanted, 0 }, { output:gsub(", after %d+ frames", ""), status })
      end
    end)
  end
end)
