--- The handler of the key `autograd`: records a call in a node (see nodes.lua), and stores the node in each result's
--- `_node`. A tensor is "outdated" if its storage was written through another view, so that its node no longer
--- describes it.
local errors = require("moth.internal.errors")
local native = require("moth.internal.native")
local nodes = require("moth.wrappers.autograd.nodes")
local tensor = require("moth.internal.tensor")

local rawget, rawset = rawget, rawset

local OUTDATED = tensor.OUTDATED:format("autograd")

--- Saves an argument's version in the node, and adds its edge. Returns true if the argument is outdated.
---@param node moth.Node
---@param t moth.Tensor
---@param arg integer
---@param item integer?
---@return boolean
local function note_input(node, t, arg, item)
  node.versions[t] = tensor.deep_version(t)
  local history = rawget(t, "_node")
  if history then nodes.add_edge(node, history, rawget(t, "_output"), t, arg, item) end
  return tensor.is(t, "outdated", node.name)
end

--- Whether `t` is a leaf, or a view of one.
---@param t moth.Tensor
---@return boolean
local function is_of_leaf(t)
  local node = rawget(t, "_node")
  while node and node.base and native.shares_storage(t._handle, node.base.input._handle) do
    node = node.base.node
  end
  return node ~= nil and node.leaf ~= nil
end

---@param node moth.Node
---@param outputs moth.Tensor[]
---@param written boolean
local function attach(node, outputs, written)
  nodes.seal(node, true)
  for i, t in ipairs(outputs) do
    rawset(t, "_node", node)
    rawset(t, "_output", i)
    native.mark_grad(t, true, written)
    nodes.note_holder(t, node, written)
  end
end

---@param call moth.Call
---@param node moth.Node
---@param outdated integer? the position of an outdated argument
---@return any
local function record_write(call, node, outdated)
  local targets = nodes.write_targets(call)
  for _, t in ipairs(targets) do
    if tensor.is(t, "unrecorded", call.op.name) then
      call:error("cannot write to a view that was made under no_grad, of a tensor that requires grad; use moth.no_grad")
    elseif is_of_leaf(t) then
      call:error("cannot write to a leaf that requires grad, or to a view of one; use moth.no_grad")
    end
  end
  if outdated and targets[1] then call:error("'%s' %s", call.op.args[outdated].name, OUTDATED) end
  local outputs = nodes.run_write(node, targets)
  local result = node.result
  attach(node, outputs, true)
  return result
end

---@param call moth.Call
---@return any
return function(_, call)
  local op = call.op
  local rules = nodes.rules_of(op)
  if rules == false then return call:forward() end
  if not rules and call.op.tags.composite then return call:decompose() end
  local node, outdated = nodes.new("backward", call, rules, note_input)
  if op.written_args then return record_write(call, node, outdated) end
  local result = call:forward()
  if op.returns_tensor and (node.versions[result] or rawget(result, "_node")) then result = tensor.alias(result) end
  local outputs = nodes.outputs(result)
  if outputs[1] and call.op.returns[1] then -- a handler may return what its schema does not
    if outdated then call:error("'%s' %s", call.op.args[outdated].name, OUTDATED) end
    node.result = errors.is_table(result) and { unpack(result, 1, table.maxn(result)) } or result
    if node.edges[1] and op.returns[1].view_of then
      local history, _, input = nodes.edge(node, 1)
      node.base = { node = history, input = input }
    end
    attach(node, outputs, false)
  end
  return result
end
