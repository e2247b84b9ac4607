--- The autograd graph of `backward`, `grad` and `jvp`. A **node** records one call, as PyTorch's `grad_fn` does. The
--- **history** of a tensor is the node that made it. An **edge** leads from a node to the history of an argument. A
--- **rule** is the vector-Jacobian product for one argument. A node's metatable is its **plan**, which all calls of an
--- op share that differentiate the same arguments, and which says what their rules read.
---
--- A node is one array, since a graph may have millions:
---
---     1        when it was made, on the clock of scope.lua; a later node is differentiated first
---     2        the result; nil once the node has been released
---     3 to 5   the first three arguments
---     6        the fourth; or, if the op has more and those are not the defaults, a table of them by position
---     7, 8     the total of its gradient so far, and the number of the pass that has that; see totals.lua
---     9 on     for each edge: the history, the argument's metadata, and its place in the call
---
--- Each tensor in the result and the arguments is a cell (saved.lua), a stand-in (metadata.lua) or false. If the result
--- is not one tensor, each float tensor in it, an **output**, has a small node that leads to the call's: see
--- `nodes.output`.
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local metadata = require("moth.wrappers.autograd.metadata")
local modules = require("moth.internal.modules")
local native = require("moth.internal.native")
local ops = require("moth.internal.ops")
local reads = require("moth.wrappers.autograd.reads")
local scope = require("moth.internal.scope")
local tensor = require("moth.internal.tensor")

local describe, is_tensor, type = metadata.of, tensor.is_tensor, type
local METADATA, VALUES = reads.METADATA, reads.VALUES

--- A leaf's node has no array part.
---@class moth.Node
---@field [integer] any
---@field leaf moth.Tensor?
---@field err string? why a gradient must not reach this leaf
---@field outputs any the stand-ins of its outputs, arranged like its result, unless that is one tensor
---@field source string? the script line that called the op, if a key wants that
---@field place moth.Place? of the module that called the op, if a mode was on
---@field hooks moth.Hooks?
---@field retained moth.Tensor? the tensor whose `.grad` gets its gradient
---@field displaced table<integer, any>? the totals of other passes, by their numbers
---@field is_watched boolean? a wrapper or an outer autograd would see the ops of its rules
---@field is_of_leaf boolean? its result is a view of a leaf

---@alias moth.Saver fun(t: moth.Tensor, owner: integer): moth.Cell

---@class moth.Plan
---@field op moth.Op
---@field name string
---@field rules table<string, function>? nil if the op has no derivative
---@field by_arg function[] the rules, by position
---@field reads (integer|false)[] of the result, at 0, and of each argument; false for one that is kept as it is
---@field is_from_library boolean? the rules are
---@field add_vjp function? of the op's entry in lua/builtins, if only its first argument is differentiated
---@field vjp_ function? of that entry, if its first argument is differentiated
---@field view function? the op, if it is a view
---@field needs_contiguous boolean? to be a view of any tensor of that shape
---@field rearranges boolean? the op only moves elements
---@field needs_buffer boolean? it has only `vjp_`, and its rules get a contiguous gradient

local nodes = {
  --- Where the edges start, and the slots of each. An edge's place is the argument's position, plus ITEM times the
  --- position in that argument if it is a list.
  EDGES = 9,
  EDGE = 3,
  ITEM = 64,
  TOTAL = 7,
  PASS = 8,
}

local EDGES, EDGE, ITEM = nodes.EDGES, nodes.EDGE, nodes.ITEM

--- The op's rules; false if its results never depend on its arguments' values, and nil if it has none.
---@param op moth.Op
---@return table<string, function>|false|nil
---@return true? is_from_library
function nodes.rules_of(op)
  local rules, is_from_library = op:rule("vjp")
  if rules == nil and op.functional then return ops.by_id[op.functional]:rule("vjp") end
  return rules, is_from_library
end

---@param op moth.Op
---@param rules table<string, function>?
---@param mask integer has the bit 2^i for each argument i that is differentiated
---@return moth.Plan
local function new_plan(op, rules, mask)
  local plan = { op = op, name = op.name, rules = rules, by_arg = {}, is_stamped = true }
  plan.reads = { [0] = reads.NOTHING } ---@type (integer|false)[]
  for i, arg in ipairs(op.args) do
    plan.by_arg[i] = rules and math.floor(mask / 2 ^ i) % 2 == 1 and rules[arg.name] or false
    plan.reads[i] = arg.holds_tensors and reads.NOTHING
  end
  for _, rule in ipairs(plan.by_arg) do
    for i = 0, rule and op.arg_count or -1 do
      plan.reads[i] = plan.reads[i] and math.max(plan.reads[i], reads.of(rule, i + 2))
    end
  end
  plan.is_from_library = select(2, nodes.rules_of(op)) or false
  if not rules or plan.is_from_library then return plan end
  local entry = op.functional and ops.by_id[op.functional] or op
  plan.add_vjp, plan.vjp_ = mask == 2 and entry:rule("add_vjp"), plan.by_arg[1] and entry:rule("vjp_")
  plan.view = op.tags.view and op.returns_tensor and ops.sets[op.name].call
  plan.needs_contiguous = op.name == "view" or op.name == "reshape" or op.name == "as_strided"
  plan.rearranges = op.gives_view or op.name == "cat" or op.name == "stack"
  if entry:rule("reads_shapes") then plan.reads[1] = METADATA end
  return plan
end

jit.off(new_plan)

---@param op moth.Op
---@param rules table<string, function>?
---@param mask integer
---@return moth.Plan
local function plan_of(op, rules, mask)
  local plan = op.plans[mask]
  if plan and plan.rules == rules then return plan end
  op.plans[mask] = new_plan(op, rules, mask)
  return op.plans[mask]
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

---@param node moth.Node
local function note_place(node)
  local place = modules.place(true)
  if place then node.place = place end
end

--- A node with room for so many edges; more may be added. Saved bytecode would drop nils from these constructors.
---@param edges integer
---@return moth.Node
local function blank(edges)
  if edges <= 1 then return { 0, false, false, false, false, false, false, 0, false, false, false } end
  if edges == 2 then
    return { 0, false, false, false, false, false, false, 0, false, false, false, false, false, false }
  end
  return {
    0,
    false,
    false,
    false,
    false,
    false,
    false,
    0,
    false,
    false,
    false,
    false,
    false,
    false,
    false,
    false,
    false,
  }
end

nodes.blank = blank

--- Gives a node its plan and its time.
---@param node moth.Node
---@param plan table
---@return moth.Node node
local function stamp(node, plan)
  local now = scope.clock + 1
  scope.clock, node[1] = now, now
  if source_readers then note_source(node) end
  if modules.may_be_watched and modules.place then note_place(node) end
  return (setmetatable(node, plan))
end

nodes.stamp = stamp

--- What a node keeps of an argument or a result.
---@param node moth.Node
---@param value any
---@param read integer|false
---@param save moth.Saver
---@param owner integer
---@return any
local function kept(node, value, read, save, owner)
  if not read or type(value) ~= "table" then return value end
  if read ~= VALUES and read ~= METADATA then return false end
  if is_tensor(value) then
    if read == VALUES and (rawget(value, "_handlers") or owner ~= 0 and rawget(value, "_node")) then
      node.is_watched = true
    end
    return read == VALUES and save(value, owner) or describe(value)
  end
  local items = {}
  for i = 1, table.maxn(value) do
    items[i] = kept(node, value[i], read, save, owner)
  end
  return items
end

--- Whether the calls of an op that has rules are **simple**: the rules are built in, and the op has one result, writes
--- nothing, and has its tensors among the first three arguments.
---@param op moth.Op
---@return boolean
function nodes.is_simple(op)
  return op.is_builtin and op.returns_new_tensor and not op.many_tensors and not op:has_derivative() or false
end

--- Makes the node of a simple call that has run. It has no loop, so that it compiles into its caller's trace.
---@param op moth.Op
---@param save moth.Saver
---@param owner integer
---@param result moth.Tensor
---@param rest any the fourth argument, or a table of all from there on
---@param of_a any the history of the first argument, or false; and so on
---@return moth.Node
function nodes.simple(op, save, owner, result, a, b, c, rest, of_a, of_b, of_c)
  local mask = (of_a and 2 or 0) + (of_b and 4 or 0) + (of_c and 8 or 0)
  local plan = op.plans[mask]
  if not plan or plan.is_from_library then plan = plan_of(op, nodes.rules_of(op) or nil, mask) end
  local read, at = plan.reads, EDGES
  local node = blank((of_a and 1 or 0) + (of_b and 1 or 0) + (of_c and 1 or 0))
  node[6] = rest
  node[2], node[3] = kept(node, result, read[0], save, owner), kept(node, a, read[1], save, owner)
  node[4], node[5] = kept(node, b, read[2], save, owner), kept(node, c, read[3], save, owner)
  if of_a then
    node[at], node[at + 1], node[at + 2], at = of_a, describe(a), 1, at + EDGE
  end
  if of_b then
    node[at], node[at + 1], node[at + 2], at = of_b, describe(b), 2, at + EDGE
  end
  if of_c then
    node[at], node[at + 1], node[at + 2] = of_c, describe(c), 3
  end
  return (stamp(node, plan))
end

--- Starts the node of a call that is about to run, with an edge for each tensor to which `history_of` gives one.
--- Returns the node, and the mask for `nodes.keep_arguments`.
---@param call moth.Call
---@param history_of fun(t: moth.Tensor, arg: integer, context: any): moth.Node?
---@param context any
---@return moth.Node
---@return integer mask
function nodes.linked(call, history_of, context)
  local node, at, mask = blank(2), EDGES, 0
  for _, i in ipairs(getmetatable(call).tensor_args) do
    local arg, before = call[i], at
    local is_list = type(arg) == "table" and not is_tensor(arg)
    for item = is_list and 1 or 0, is_list and #arg or 0 do
      local t = is_list and arg[item] or arg
      local history = is_tensor(t) and history_of(t, i, context)
      if history then
        node[at], node[at + 1], node[at + 2], at = history, describe(t), i + ITEM * item, at + EDGE
      end
    end
    if at > before then mask = mask + 2 ^ i end
  end
  return node, mask
end

--- Stores in a node what its rules read of the arguments.
---@param node moth.Node
---@param op moth.Op
---@param args any[]
---@param rules table<string, function>?
---@param mask integer
---@param save moth.Saver
---@param owner integer
---@return moth.Node node
function nodes.keep_arguments(node, op, args, rules, mask, save, owner)
  local plan = plan_of(op, rules, mask)
  local read = plan.reads
  node[3], node[4], node[5] =
    kept(node, args[1], read[1], save, owner),
    kept(node, args[2], read[2], save, owner),
    kept(node, args[3], read[3], save, owner)
  node[6] = op.arg_count > 4 and {} or kept(node, args[4], read[4], save, owner)
  for i = 4, op.arg_count > 4 and op.arg_count or 0 do
    node[6][i] = kept(node, args[i], read[i], save, owner)
  end
  return (stamp(node, plan))
end

--- Stores in a node what its rules read of the result. The node is stamped again, as a scope may have opened meanwhile.
---@param node moth.Node
---@param result any
---@param save moth.Saver
---@param owner integer
function nodes.keep_result(node, result, save, owner)
  local plan = getmetatable(node)
  node[2] = kept(node, result, plan.reads[0], save, owner) or false
  if not is_tensor(result) then node.outputs = kept(node, result, METADATA, save, owner) or false end
  scope.clock = scope.clock + 1
  node[1] = scope.clock
end

--- The plan of an output's node, which is `{ time, the call's node, which output it is }`.
nodes.OUTPUT = { name = "an output", is_stamped = true }

--- The history of a call's output.
---@param node moth.Node
---@param index integer
---@return moth.Node
function nodes.output(node, index)
  if node.outputs == nil and index == 1 then return node end
  scope.clock = scope.clock + 1
  return (setmetatable({ scope.clock, node, index, false, false, false, false, 0 }, nodes.OUTPUT))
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

--- The float tensors that a call is about to write. Also returns those of them that it does not return, such as running
--- statistics, for which its rules have no gradient.
---@param call moth.Call
---@return moth.Tensor[] targets
---@return moth.Tensor[] unreturned
function nodes.write_targets(call)
  local op, targets, unreturned = getmetatable(call), {}, {}
  for _, i in ipairs(op.written_args or targets) do
    local is_returned = false
    for result = 1, op.result_count do
      is_returned = is_returned or op.returned_args[result] == i
    end
    collect_floats(call[i], targets)
    if not is_returned then collect_floats(call[i], unreturned) end
  end
  return targets, unreturned
end

return nodes
