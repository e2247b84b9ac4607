--- The autograd graph of `backward`, `grad` and `jvp`. A "node" records one call, as PyTorch's `grad_fn` does. Its
--- "outputs" are the float tensors in the result. An "edge" leads to the "history" of a tensor argument, which is the
--- node that made the argument. A "rule" is the vector-Jacobian product for one argument.
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local exposed = require("moth.wrappers.autograd.exposed")
local native = require("moth.internal.native")
local new_table = require("table.new")
local ops = require("moth.internal.ops")
local scope = require("moth.internal.scope")
local tensor = require("moth.internal.tensor")

local transform = require("moth.internal.call").transform
local is_exposed, is_tensor = exposed.is, tensor.is_tensor

--- The slots that an edge takes in its node's flat list. A table for each edge would be a third of a graph's memory.
local EDGE = 5

--- A leaf's node has only `leaf`, a released node only `name`, and a node of `jvp` only `tangents`. An ordinary node
--- has eight fields; a ninth would double the size of its table.
---@class moth.Node
---@field leaf moth.Tensor?
---@field name string?
---@field caller string? "backward", "grad" or the like, for errors
---@field source string? the script line that called the op, if a key wants that
---@field check fun(gradient: moth.Tensor, name: string)? called on each gradient that the next pass propagates
---@field is_exposed boolean? the call has an exposed tensor; see exposed.lua
---@field err string? why a gradient must not reach it
---@field base { node: moth.Node, input: moth.Tensor }? of an op whose result may be a view: its base, with its history
---@field call moth.Call?
---@field rules table<string, function>? nil if the op has no derivative
---@field edges any[]? see `nodes.edge`
---@field result any as the handler returned it
---@field versions table<moth.Tensor, integer>? of the arguments and results, when the op ran
---@field tangents moth.Tensor[]? of its outputs
---@field _made_at integer?

local nodes = {}

--- The op's rules; false if its results never depend on its arguments' values, and nil if it has none.
---@param op moth.Op
---@return table<string, function>|false|nil
function nodes.rules_of(op)
  local rules = op:rule("vjp")
  if rules == nil and op.functional then return (ops.by_id[op.functional]:rule("vjp")) end
  return rules
end

--- While any of these keys is active, new nodes store their script line. Nil once all have been collected.
---@type table<moth.HandlerTable, true>?
local source_readers

---@param handlers moth.HandlerTable
function nodes.add_source_reader(handlers)
  source_readers = source_readers or setmetatable({}, { __mode = "k" })
  source_readers[handlers] = true
end

---@param node moth.Node
local function note_source(node)
  local readers = assert(source_readers)
  source_readers = nil
  for reader in entries(readers) do
    source_readers = readers
    if native.standing(reader.native) then
      node.source = errors.position()
      return
    end
  end
end

---@param t moth.Tensor
---@param node moth.Node
local function note_exposure(t, node)
  if is_exposed(t, node.name) then node.is_exposed = true end
end

--- Makes the node of a call that is about to run. `note(node, t, arg, item, context)` gets each tensor argument, to
--- add its version and its edge. Also returns the position of the last argument for which `note` gave true.
---@param caller string
---@param call moth.Call
---@param rules table<string, function>?
---@param note fun(node: moth.Node, t: moth.Tensor, arg: integer, item: integer?, context: any): boolean?
---@param context any
---@return moth.Node
---@return integer?
function nodes.new(caller, call, rules, note, context)
  local node, positions, flagged = new_table(0, 8), getmetatable(call).tensor_args, nil
  node.name, node.caller, node.call, node.rules = call.op.name, caller, call, rules
  node.edges, node.versions = new_table(EDGE * #positions, 0), new_table(0, #positions + 1)
  if source_readers then note_source(node) end
  for _, i in ipairs(positions) do
    local arg = call[i]
    if is_tensor(arg) then
      if note(node, arg, i, nil, context) then flagged = i end
      note_exposure(arg, node)
    elseif type(arg) == "table" then
      for item = 1, #arg do
        if arg[item] and note(node, arg[item], i, item, context) then flagged = i end
        if arg[item] then note_exposure(arg[item], node) end
      end
    end
  end
  return node, flagged
end

--- Adds an edge, which leads from a recorded op to the history of one of its tensor arguments.
---@param node moth.Node
---@param history moth.Node
---@param output integer
---@param input moth.Tensor
---@param arg integer
---@param item integer?
function nodes.add_edge(node, history, output, input, arg, item)
  local edges = assert(node.edges)
  local at = #edges
  edges[at + 1], edges[at + 2], edges[at + 3], edges[at + 4], edges[at + 5] = history, output, input, arg, item or false
end

---@param node moth.Node
---@return integer
function nodes.edge_count(node) return node.edges and #node.edges / EDGE or 0 end

---@param node moth.Node
---@param i integer
---@return moth.Node history
---@return integer output which of that node's outputs the tensor is
---@return moth.Tensor input
---@return integer arg its position in the call
---@return integer|false item its position in that argument, if it is a list
function nodes.edge(node, i)
  local edges, at = assert(node.edges), (i - 1) * EDGE
  return edges[at + 1], edges[at + 2], edges[at + 3], edges[at + 4], edges[at + 5]
end

--- Adds the float tensors in a result or an argument to a list.
---@param value any
---@param floats moth.Tensor[]
---@return moth.Tensor[] floats
local function collect_floats(value, floats)
  if is_tensor(value) then
    floats[#floats + 1] = value:is_floating_point() and value or nil
  elseif type(value) == "table" then
    for i = 1, table.maxn(value) do
      collect_floats(value[i], floats)
    end
  end
  return floats
end

--- The outputs of a node are the float tensors in its result.
---@param result any
---@return moth.Tensor[]
function nodes.outputs(result) return (collect_floats(result, {})) end

--- The float tensors that a call is about to write.
---@param call moth.Call
---@return moth.Tensor[]
function nodes.write_targets(call)
  local targets = {}
  for _, i in ipairs(getmetatable(call).written_args or targets) do
    collect_floats(call[i], targets)
  end
  return targets
end

---@param t moth.Tensor
---@param before table<moth.Tensor, moth.Tensor>
local function as_before(t, before) return before[t] or t end

--- Runs an in-place call, and saves the values of `targets` from before the write for the rules. A target that is not
--- returned, such as a running statistic, has no gradient. If such a target requires grad, or the op has no rules, the
--- target becomes an output of a node without rules, so that a gradient through it raises.
---@param node moth.Node
---@param targets moth.Tensor[]
---@return moth.Tensor[] outputs
function nodes.run_write(node, targets)
  local call, before, returned = assert(node.call), {}, {}
  for _, t in ipairs(node.rules and targets or before) do
    before[t] = t:clone()
  end
  node.call = transform(call, as_before, before)
  if node.is_exposed and node.rules then node.call = exposed.copied(node.call, node) end
  node.result = call:forward()
  local outputs = nodes.outputs(node.result)
  for _, t in ipairs(outputs) do
    returned[t] = true
  end
  for _, t in ipairs(targets) do
    if not returned[t] and (not node.rules or rawget(t, "_node")) then
      table.insert(outputs, t)
      node.rules = nil
    end
  end
  return outputs
end

---@param t moth.Tensor
---@param node moth.Node
local function note_result(t, node)
  node.versions[t] = tensor.deep_version(t)
  note_exposure(t, node)
end

--- Finishes a node after its call has run: saves the results' versions, and replaces exposed tensors by copies.
---@param node moth.Node
---@param is_kept boolean the rules will run later, rather than at once as in `jvp`
function nodes.seal(node, is_kept)
  node._made_at = scope.clock
  transform(node.result, note_result, node)
  if not (node.is_exposed and is_kept and node.rules and node.edges[1]) then return end
  if not getmetatable(node.call).written_args then node.call = exposed.copied(node.call, node) end
  node.result = exposed.copied(node.result, node)
end

--- Tells `moth.scope` that `t` now refers to `node`, so that the node's saved tensors live as long as `t`.
---@param t moth.Tensor
---@param node moth.Node
---@param written boolean? `t` was written in place, and so is older than the node
function nodes.note_holder(t, node, written)
  if written then return scope.note_holder(t) end
  for input in entries(node.versions) do
    scope.note_link(t, input)
  end
end

return nodes
