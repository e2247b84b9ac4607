--- Records the ops of a block, views, writes and backward passes too, as a graph. `moth.trace` does the same for a
--- function, whose arguments become the graph's inputs.
local modes = require("moth.modes")
local moth = require("moth")

---@class moth.Trace: moth.Mode
---@field graph fun(self: moth.Trace, ...: moth.Tensor): moth.Graph of what has run so far, with these outputs
---@field report fun(self: moth.Trace) prints that

---@return moth.Trace
return function()
  local mode, graph_of = moth.graph.recorder()
  return modes.add_methods(mode --[[@as moth.Trace]], {
    graph = function(_, ...) return graph_of(...) end,
    report = function() print(graph_of()) end,
  })
end
