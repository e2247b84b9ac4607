--- Graph files. Native code reads and writes them (src/graph), since a C host must do without Lua.
local file_errors = require("moth.io.file_errors")
local moth = require("moth")
local native_graph = require("moth.graph.native_graph")
local raise = require("moth.internal.errors").raise
local saved = require("moth.graph.saved")

local mothgraph = { options = {} }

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
function mothgraph.save(path, graph)
  local program, refusal = native_graph.program(saved.describe(graph))
  program = program or raise("%s", refusal)
  file_errors.closing(program.free, program, program.save, program, path)
end

return mothgraph
