--- Traces an ONNX model on examples that it makes from the shapes which the file declares.
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local file_errors = require("moth.io.file_errors")
local moth = require("moth")

local raise, quote = errors.raise, file_errors.quote

jit.off(true, true)

--- The sizes that are tried, in turn, for a dynamic first dimension and for the other dynamic ones.
local EXAMPLE_SIZES = { { 2, 8 }, { 2, 64 }, { 2, 256 }, { 1, 8 }, { 8, 8 } }

--- The name of a dynamic dimension; nil for a fixed one.
---@param port moth.onnx.Port
---@param dim integer
---@return string?
local function name_of(port, dim)
  local size = port.shape[dim]
  return size == "?" and ("%s_%d"):format(port.name, dim) or type(size) == "string" and size or nil
end

--- The identifier that a graph has for each dynamic dimension, by its name, and the list of those names.
---@param ports moth.onnx.Port[]
---@return table<string, string>
---@return string[]
local function identifiers_of(ports)
  local identifiers, is_taken, names = {}, {}, {}
  for _, port in ipairs(ports) do
    if not port.shape or port.is_sequence then raise("trace: the input %s has no one shape", quote(port.name)) end
    for dim = 1, #port.shape do
      local name = name_of(port, dim)
      if name and not identifiers[name] then
        local identifier = name:gsub("[^%w_]+", "_"):gsub("^%d", "_%0")
        while is_taken[identifier] do
          identifier = identifier .. "_"
        end
        identifiers[name], is_taken[identifier], names[#names + 1] = identifier, true, name
      end
    end
  end
  return identifiers, names
end

--- An example for each input; with `identifiers`, as `moth.dynamic` gives it.
---@param model moth.onnx.Model
---@param fixed table<string, integer>
---@param usual integer[]
---@param identifiers table<string, string>?
---@return any ...
local function examples(model, fixed, usual, identifiers)
  local list, sizes, run = {}, setmetatable({}, { __index = fixed }), model:_new_run()
  for i, port in ipairs(model.inputs) do
    local shape, names = {}, {}
    for dim, size in ipairs(port.shape) do
      local name = name_of(port, dim)
      if name then
        sizes[name] = sizes[name] or usual[math.min(dim, 2)]
        names[dim] = identifiers and not fixed[name] and identifiers[name] or nil
      end
      shape[dim] = name and sizes[name] or size
    end
    list[i] = moth.ones(shape, run:place(port.dtype))
    list[i] = identifiers and moth.dynamic(list[i], names) or list[i]
  end
  return unpack(list)
end

--- Raises if the graph refuses other sizes that the model takes, as it does where a loop has been unrolled.
---@return moth.Graph
local function traced(model, fixed, usual, identifiers)
  local graph = moth.trace(model, examples(model, fixed, usual, identifiers)):optimize()
  moth.scope(moth.no_grad, function(...)
    local ok, refusal = pcall(graph.run, graph, { ... })
    if not ok and pcall(model, ...) then error(refusal, 0) end
  end, examples(model, fixed, { usual[1] + 1, usual[2] * 2 }))
  return graph
end

---@param ports moth.onnx.Port[]
---@return string[]
local function names_of(ports)
  local names = {}
  for i, port in ipairs(ports) do
    names[i] = port.name
  end
  return names
end

---@param model moth.onnx.Model
---@param fixed table<string, integer>
---@return moth.Graph
return function(model, fixed)
  local identifiers, names = identifiers_of(model.inputs)
  for name, size in entries(fixed) do
    if not identifiers[name] then raise("trace: no input has a dynamic dimension named %s", errors.show(name)) end
    errors.check(errors.is_whole(size, 0), "trace", "each size", "an integer from 0", size)
  end
  local dynamic, first_error = {}, nil
  for _, name in ipairs(names) do
    dynamic[#dynamic + 1] = not fixed[name] and quote(name) or nil
  end
  for i = 1, dynamic[1] and #EXAMPLE_SIZES or 1 do
    local ok, graph = pcall(traced, model, fixed, EXAMPLE_SIZES[i], identifiers)
    if ok then return (graph:named(names_of(model.inputs), names_of(model.outputs))) end
    first_error = first_error or graph
  end
  local inputs = { examples(model, fixed, EXAMPLE_SIZES[1]) }
  if pcall(moth.no_grad, model, unpack(inputs)) then
    file_errors.about("trace: the model runs, but cannot become a graph", moth.trace, model, unpack(inputs))
  end
  local subject = "trace: with any size for %s, which may have to be fixed, as by convert's --size"
  return file_errors.about(dynamic[1] and subject:format(table.concat(dynamic, ", ")) or "trace", error, first_error, 0)
end
