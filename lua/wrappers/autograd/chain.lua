--- The chain rule for one node: runs its rules (vector-Jacobian products) on the gradients of its outputs, and returns
--- a gradient for each edge. See nodes.lua for the terms.
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local moth = require("moth")
local nodes = require("moth.wrappers.autograd.nodes")
local tensor = require("moth.internal.tensor")

local transform = require("moth.internal.call").transform
local deep_version, is_freed, edge, edge_count = tensor.deep_version, tensor.is_freed, nodes.edge, nodes.edge_count

local chain = {}

--- A placeholder for a saved tensor that was modified in place. A rule may read its shape; using its values raises.
local Changed = moth.wrapper({
  name = "changed",
  fallback = function(self, call)
    if call.op.tags.factory then return call:decompose() end
    for _, t in ipairs(call:tensors()) do
      if self:is(t) then errors.raise("%s needs a tensor that has been changed in place since", t.user) end
    end
  end,
})

---@param t moth.Tensor
---@param node moth.Node
---@return moth.Tensor
local function checked(t, node)
  local version = node.versions[t]
  if not version or version == deep_version(t) then return t end
  local user = ("%s: %s"):format(node.caller, node.name)
  return Changed:new({ shape = t:shape(), dtype = t:dtype(), device = t:device() }, { user = user })
end

---@param node moth.Node
---@return moth.Call args
---@return any out
local function saved(node)
  local changed = false
  for t, version in entries(node.versions) do
    if is_freed(t) then
      errors.raise("%s: a tensor that %s saved was freed; keep() it, or do not free() it", node.caller, node.name)
    end
    changed = changed or deep_version(t) ~= version
  end
  if changed then return transform(node.call, checked, node), transform(node.result, checked, node) end
  return assert(node.call), node.result
end

---@param t moth.Tensor
---@param by_output table<moth.Tensor, moth.Tensor>
local function looked_up(t, by_output) return by_output[t] or false end

--- The gradients of a node's outputs, arranged like its result. An output that was not used has zeros.
---@param node moth.Node
---@param gradients table<integer, moth.Tensor>
---@return any
local function arranged(node, gradients)
  if moth.is_tensor(node.result) then return gradients[1] end
  local by_output = {}
  for i, t in ipairs(nodes.outputs(node.result)) do
    by_output[t] = gradients[i] or moth.zeros_like(t)
  end
  return (transform(node.result, looked_up, by_output))
end

---@param node moth.Node
---@param arg_name string
---@param err string
local function blame_rule(node, arg_name, err, ...)
  errors.raise("%s: the rule of %s for '%s' %s", node.caller, node.name, arg_name, err:format(...))
end

--- Converts a sparse gradient, which a rule may return for a sparse argument, to a dense one.
---@param t moth.Tensor
---@return moth.Tensor
function chain.strided(t) return (t:is_contiguous() or t:layout() == "strided") and t or t:to_dense() end

--- Reduces a gradient to its input's shape, dtype and device, as PyTorch's `sum_to_size` and `to` would.
---@param node moth.Node
---@param gradient moth.Tensor
---@param input moth.Tensor
---@param arg_name string
---@return moth.Tensor
function chain.fitted(node, gradient, input, arg_name)
  gradient = chain.strided(gradient)
  local ndim, summed = input:ndim(), nil
  local added = gradient:ndim() - ndim
  for dim = 1, math.max(gradient:ndim(), ndim) do
    local size = added >= 0 and (dim > added and input:size(dim - added) or 1)
    if dim <= added or (size == 1 and gradient:size(dim) ~= 1) then
      summed = summed or {}
      summed[#summed + 1] = dim
    elseif not size or size ~= gradient:size(dim) then
      local got, wanted = table.concat(gradient:shape(), ", "), table.concat(input:shape(), ", ")
      blame_rule(node, arg_name, "returned the shape {%s}, not {%s}", got, wanted)
    end
  end
  if summed then gradient = gradient:sum(summed, true):view(input:shape()) end
  if gradient:device() ~= input:device() then return gradient:to(input:device(), input:dtype()) end
  return gradient:dtype() == input:dtype() and gradient or gradient:to(input:dtype())
end

--- Runs the rule for one edge, unless an earlier one gave its gradient too. A rule returns its gradient, or a table
--- of gradients by the names of their arguments.
---@param node moth.Node
---@param i integer which edge
---@param by_name table<string, any> the gradients that rules have already returned for this `grad`
---@param call moth.Call
---@return moth.Tensor gradient
---@return moth.Tensor input
---@return string arg_name
local function run_rule(node, i, by_name, call, grad, out)
  local _, _, input, arg, item = edge(node, i)
  local name = call.op.args[arg].name --[[@as string]]
  if by_name[name] == nil then
    local rule = node.rules and node.rules[name]
      or errors.raise("%s: %s has no derivative for '%s'", node.caller, node.name, name)
    local version = moth.is_tensor(grad) and grad:version()
    local given = rule(grad, out, unpack(call, 1, call.n))
    if version and grad:version() ~= version then
      blame_rule(node, name, "wrote to its gradient, which others may share")
    end
    by_name[name] = given
    if errors.is_table(given) and given[name] ~= nil then
      for each, gradient in entries(given) do
        by_name[each] = gradient
      end
    end
  end
  local given = by_name[name]
  given = item and errors.is_table(given) and given[item] or given
  if not moth.is_tensor(given) then blame_rule(node, name, "returned %s, not a tensor", errors.show(given)) end
  return given, input, name
end

--- Runs the rule of one edge on `grad`, without reducing the result to the input's shape or dtype.
---@param node moth.Node of an op with one result, which has just run
---@param i integer which edge
---@param grad moth.Tensor
---@return moth.Tensor
function chain.along(node, i, grad) return (run_rule(node, i, {}, assert(node.call), grad, node.result)) end

--- The gradient for each of a node's edges, from those of its outputs.
---@param node moth.Node
---@param gradients table<integer, moth.Tensor>
---@return moth.Tensor[]
function chain.through(node, gradients)
  local call, out = saved(node)
  local grad, by_name, given = arranged(node, gradients), {}, {}
  for i = 1, edge_count(node) do
    given[i] = chain.fitted(node, run_rule(node, i, by_name, call, grad, out))
  end
  return given
end

return chain
