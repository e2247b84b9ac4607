--- A graph: nodes in the order in which they run, between flat lists of inputs and outputs.
local errors = require("moth.internal.errors")
local form = require("moth.graph.form")
local is_tensor = require("moth.internal.tensor").is_tensor
local names = require("moth.graph.names")
local numbers = require("moth.graph.numbers")
local replay = require("moth.graph.replay")
local tree = require("moth.internal.tree")

jit.off(true, true)

--- A run adds a computed `gradient` to the `.grad` of `leaf`. A constant one must still be its `.grad`.
---@class moth.GraphGradient
---@field leaf moth.GraphValue
---@field gradient moth.GraphValue
---@field replaces boolean? the function had set that `.grad` itself, so it is not added to

--- The structure of the list of a call's arguments or results. `n` counts them, and a nil one has no item.
---@alias moth.Values { keys: integer[], items: table<integer, moth.Structure>, n: integer }

--- It never changes. `rewrite` makes another.
---@class moth.Graph
---@field inputs moth.GraphValue[]
---@field nodes moth.GraphNode[]
---@field outputs any[] values, or numbers, booleans and strings
---@field input_names string[] unique, in the order of `inputs`
---@field output_names string[] unique, in the order of `outputs`
---@field arguments moth.Values where the inputs are among a call's arguments
---@field results moth.Values and the outputs among its results
---@field gradients moth.GraphGradient[]
---@field no_grad boolean? it is not known which of its nodes must have no gradient
---@field uses_grad boolean? the function used a `.grad`
---@field unrepeatable string? what the function did that no replay would; it can then only be looked at
---@field _program moth.graph.Program|false?
---@overload fun(...: any): ...: any
local methods = {}
local metatable = { __index = methods }

local Graph = {}

---@param leaves any[]
---@return moth.Values
local function flat(leaves)
  local positions = {}
  for i = 1, #leaves do
    positions[i] = i
  end
  return { keys = positions, items = positions, n = #leaves }
end

---@param fields table
---@return moth.Graph
function Graph.new(fields)
  fields.arguments = fields.arguments or flat(fields.inputs)
  fields.results = fields.results or flat(fields.outputs)
  fields.input_names = fields.input_names or names.default(fields.arguments, #fields.inputs, "input")
  fields.output_names = fields.output_names or names.default(fields.results, #fields.outputs, "output")
  fields.gradients = fields.gradients or {}
  return setmetatable(fields, metatable)
end

---@param value any
---@return boolean
function Graph.is(value) return getmetatable(value) == metatable end

--- Whether an argument is an input, rather than fixed.
---@param value any
---@return boolean
function Graph.is_input(value) return type(value) == "number" or is_tensor(value) or numbers.is_tracer(value) end

--- Flattens a call's arguments or results.
---@param caller string
---@param is_leaf moth.Predicate
---@return any[] leaves
---@return moth.Values
function Graph.flatten(caller, is_leaf, ...)
  local leaves, structure = tree.flatten(caller, { ... }, is_leaf)
  rawset(structure --[[@as table]], "n", select("#", ...))
  return leaves, structure --[[@as moth.Values]]
end

--- Whether each value is a leaf.
---@param values moth.Values
---@return boolean
function Graph.is_flat(values)
  for i = 1, values.n do
    if values.items[i] ~= i then return false end
  end
  return true
end

local function is_same(fixed, value)
  return rawequal(fixed, value)
    or type(value) == "cdata" and errors.is_integer(value) and errors.is_integer(fixed) and fixed == value
end

local function check_self(self, method)
  if not Graph.is(self) then errors.raise("%s: call it on a graph, with a colon", method) end
end

function metatable:__call(...)
  local inputs, arguments, count = {}, self.arguments, select("#", ...)
  local path = tree.match(arguments, { ... }, inputs, Graph.is_input, is_same)
  if path and count ~= arguments.n then
    errors.raise("graph: it takes %d arguments, as when it was traced, got %d", arguments.n, count)
  elseif path then
    local i = tonumber(path:match("%d+")) --[[@as integer]]
    local input = self.inputs[arguments.items[i]]
    local wanted = input and form.type_of(input) .. ", as" or "the same value, or have the same keys, as"
    errors.raise("graph: argument %d must be %s when it was traced, got %s", i, wanted, errors.show((select(i, ...))))
  end
  return unpack(tree.unflatten(self.results, replay.run(self, inputs)), 1, self.results.n)
end

--- Runs it on a flat list of inputs, and returns the flat list of outputs.
---@param inputs (moth.Tensor|number)[]
---@return any[]
function methods:run(inputs)
  check_self(self, "run")
  local suits = errors.is_table(inputs) and #inputs == #self.inputs
  errors.check(suits, "run", "the inputs", ("a list of %d"):format(#self.inputs), inputs)
  return replay.run(self, inputs)
end

function metatable:__tostring() return require("moth.graph.show").text(self) end

--- The graph in Graphviz's language.
---@return string
function methods:to_dot()
  check_self(self, "to_dot")
  return require("moth.graph.show").dot(self)
end

--- Makes another graph. `rule` gets each node, and returns nothing to keep it, or else the values that replace its
--- results. It makes new nodes with `emit(name, ...)`, which takes values for tensors.
---@param rule fun(node: moth.GraphNode, emit: fun(name: string, ...: any): ...: any): ...: any
---@return moth.Graph
function methods:rewrite(rule)
  check_self(self, "rewrite")
  errors.check(errors.is_callable(rule), "rewrite", "the rule", "a function", rule)
  return Graph.new(require("moth.graph.rewrite").apply(self, rule))
end

--- The same graph with other names for its inputs and outputs. A list that is nil stays as it is.
---@param input_names string[]?
---@param output_names string[]?
---@return moth.Graph
function methods:named(input_names, output_names)
  check_self(self, "named")
  local fields = require("moth.graph.rewrite").fields_like(self, self.nodes, {})
  if input_names ~= nil then fields.input_names = names.checked("named", input_names, #self.inputs, "input") end
  if output_names ~= nil then fields.output_names = names.checked("named", output_names, #self.outputs, "output") end
  return Graph.new(fields)
end

--- The same graph without its dead and repeated work, which a native run leaves out in any case.
---@return moth.Graph
function methods:optimize()
  check_self(self, "optimize")
  return Graph.new(require("moth.graph.rewrite").optimized(self))
end

return Graph
