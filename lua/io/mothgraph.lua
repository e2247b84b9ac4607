--- Graph files. Native code reads and writes them (src/graph), since a C host must do without Lua.
local entries = require("moth.internal.entries")
local file_errors = require("moth.io.file_errors")
local moth = require("moth")
local native_graph = require("moth.graph.native_graph")
local raise = require("moth.internal.errors").raise
local saved = require("moth.graph.saved")

local mothgraph = {}

---@param input moth.files.Input
---@param options moth.files.ReadOptions
---@return any graph
---@return table<string, string>? metadata
function mothgraph.read(input, options)
  if options.filter then raise("it holds a graph, with no names for the filter") end
  local source = assert(input.path or input.bytes)
  local graph = saved.restore(moth.unscoped(native_graph.read, source, input.path ~= nil, options.device))
  if options.metadata then return graph, {} end
  return graph
end

---@param path string
---@param graph any
---@param options table<string, any>
function mothgraph.save(path, graph, options)
  for name, value in entries(options) do
    if value then raise("a .mothgraph file has no option %s", name) end
  end
  local program, refusal = native_graph.program(saved.describe(graph))
  if not program then raise("%s", refusal) end
  file_errors.closing(assert(program).free, program, assert(program).save, program, path)
end

return mothgraph
