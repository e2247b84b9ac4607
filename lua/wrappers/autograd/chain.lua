--- The chain rule for one edge of a node: runs its rule on the gradient of the node's result. See nodes.lua for the
--- terms.
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local metadata = require("moth.wrappers.autograd.metadata")
local nodes = require("moth.wrappers.autograd.nodes")
local reads = require("moth.wrappers.autograd.reads")
local saved = require("moth.wrappers.autograd.saved")
local tensor = require("moth.internal.tensor")

local getmetatable, is_tensor, signature_of, type = getmetatable, tensor.is_tensor, metadata.signature, type
local Cell, ITEM, VALUES, value_of = saved.Cell, nodes.ITEM, reads.VALUES, saved.value

local chain = {}

--- An argument or a result as a rule gets it, from what the node has kept.
---@param value any
---@param read integer|false
---@param caller string
---@param name string of the op
---@return any
local function restored(value, read, caller, name)
  if read ~= VALUES or type(value) ~= "table" then return value end
  if getmetatable(value) == Cell then return (value_of(value, caller, name)) end
  local items = {}
  for i = 1, table.maxn(value) do
    items[i] = restored(value[i], read, caller, name)
  end
  return items
end

---@param node moth.Node
---@param plan moth.Plan
---@param caller string
---@param i integer
---@return any ... the arguments from position `i` on, which is at least 4
local function further_arguments(node, plan, caller, i)
  local value = restored(node[6][i], plan.reads[i], caller, plan.name)
  if i == plan.op.arg_count then return value end
  return value, further_arguments(node, plan, caller, i + 1)
end

--- A node's arguments from the second on.
---@param node moth.Node
---@param plan moth.Plan
---@param caller string
---@return any ...
local function later_arguments(node, plan, caller)
  local read, name, count = plan.reads, plan.name, plan.op.arg_count
  if count == 1 then return end
  local second = restored(node[4], read[2], caller, name)
  if count == 2 then return second end
  local third = restored(node[5], read[3], caller, name)
  if count == 3 then return second, third end
  if count == 4 then return second, third, (restored(node[6], read[4], caller, name)) end
  if type(node[6]) ~= "table" then return second, third, node[6], plan.op.defaults[5] end
  return second, third, further_arguments(node, plan, caller, 4)
end

--- Calls the node's `add_vjp`; see lua/builtins/init.lua.
---@param node moth.Node
---@param total moth.Tensor
---@param grad moth.Tensor
---@param caller string
function chain.add_to(node, total, grad, caller)
  local plan = getmetatable(node)
  plan.add_vjp(total, grad, later_arguments(node, plan, caller))
end

--- Takes the same view of `t` as the node's op took of its argument; nil if there is none that can be written.
---@param node moth.Node
---@param t moth.Tensor
---@param caller string
---@return moth.Tensor?
function chain.view(node, t, caller)
  local plan = getmetatable(node)
  if plan.needs_contiguous and not t:is_contiguous() then return nil end
  local view = plan.view(t, later_arguments(node, plan, caller))
  return not tensor.overlaps(view) and view or nil
end

--- Calls the node's `vjp_`, likewise.
---@param node moth.Node
---@param grad moth.Tensor
---@param caller string
function chain.overwrite(node, grad, caller)
  local plan = getmetatable(node)
  plan.vjp_(grad, later_arguments(node, plan, caller))
end

--- The gradients of a node's outputs, arranged like its result. An output that was not used has zeros, or false
--- if the op `skips_zeros`.
---@param node moth.Node
---@param gradients table<integer, moth.Tensor>
---@return any
function chain.arranged(node, gradients)
  if node.outputs == nil then return gradients[1] end
  local count, skips = 0, getmetatable(node).op.skips_zeros
  local function arranged(value)
    if type(value) ~= "table" then return value end
    if value.signature then
      count = count + (value.is_float and 1 or 0)
      return value.is_float and (gradients[count] or not skips and metadata.filled(value, 0))
    end
    local items = {}
    for i = 1, table.maxn(value) do
      items[i] = arranged(value[i])
    end
    return items
  end
  return (arranged(node.outputs))
end

--- The name of the argument that an edge leads to.
---@param node moth.Node
---@param at integer where the edge starts
---@return string
function chain.argument(node, at) return getmetatable(node).op.args[node[at + 2] % ITEM].name end

---@param node moth.Node
---@param at integer
---@param caller string
---@param err string
local function blame_rule(node, at, caller, err, ...)
  errors.raise(
    "%s: the rule of %s for '%s' %s",
    caller,
    getmetatable(node).name,
    chain.argument(node, at),
    err:format(...)
  )
end

--- Converts a sparse gradient, which a rule may return for a sparse argument, to a dense one.
---@param t moth.Tensor
---@return moth.Tensor
function chain.strided(t) return (t:is_contiguous() or t:layout() == "strided") and t or t:to_dense() end

--- Whether a size was broadcast to `result`. A trace's dynamic size is compared with 1 only where that decides it.
---@param size integer
---@param result integer
---@return boolean
local function was_broadcast(size, result)
  return not rawequal(size, result) and (rawequal(size, 1) or size ~= result and size == 1)
end

--- Reduces a gradient to its input's shape, dtype and device, as PyTorch's `sum_to_size` and `to` would.
---@param node moth.Node
---@param at integer
---@param gradient moth.Tensor
---@param caller string
---@return moth.Tensor
local function fitted(node, at, gradient, caller)
  gradient = chain.strided(gradient)
  local input, ndim, summed = node[at + 1], gradient:ndim(), nil
  local sizes, options = input.sizes, input.options
  local added = ndim - #sizes
  for dim = 1, math.max(ndim, #sizes) do
    local size = added >= 0 and (dim > added and sizes[dim - added] or 1)
    if dim <= added or size and was_broadcast(size, gradient:size(dim)) then
      summed = summed or {}
      summed[#summed + 1] = dim
    elseif not size or size ~= gradient:size(dim) then
      local got = table.concat(gradient:shape(), ", ")
      blame_rule(node, at, caller, "returned the shape {%s}, not {%s}", got, table.concat(sizes, ", "))
    end
  end
  if summed then gradient = gradient:sum(summed[2] and summed or summed[1], added == 0) end
  if summed and added > 0 and #summed > added then gradient = gradient:view(sizes) end
  if gradient:device() ~= options.device then return gradient:to(options.device, options.dtype) end
  return gradient:dtype() == options.dtype and gradient or gradient:to(options.dtype)
end

--- Takes one edge's gradient from what a rule has returned: a list for a list of tensors, or a table of gradients by
--- the names of their arguments. `earlier` gets all that the rule has returned, for the node's other edges.
---@param node moth.Node
---@param at integer
---@param given any
---@param earlier table<string, any>
---@param caller string
---@return moth.Tensor
local function picked(node, at, given, earlier, caller)
  local name, item = chain.argument(node, at), math.floor(node[at + 2] / ITEM)
  if earlier[name] == nil then
    earlier[name] = given
    for each, gradient in entries(errors.is_table(given) and given[name] ~= nil and given or {}) do
      earlier[each] = gradient
    end
  end
  given = earlier[name]
  given = item > 0 and errors.is_table(given) and given[item] or given
  if not is_tensor(given) then blame_rule(node, at, caller, "returned %s, not a tensor", errors.show(given)) end
  return given
end

--- Runs the rule of one edge, unless an earlier one gave its gradient too. The result is not reduced to the argument's
--- shape or dtype.
---@param node moth.Node
---@param at integer where the edge starts
---@param grad any arranged like the node's result
---@param caller string
---@param earlier table<string, any>? what the call for the edge before returned
---@return moth.Tensor gradient
---@return table<string, any>? earlier
function chain.unfitted(node, at, grad, caller, earlier)
  local plan, place = getmetatable(node), node[at + 2]
  if earlier and earlier[chain.argument(node, at)] ~= nil then
    return picked(node, at, nil, earlier, caller), earlier
  end
  local rule, read = plan.by_arg[place < ITEM and place or place % ITEM], plan.reads
  if not rule then errors.raise("%s: %s has no derivative for '%s'", caller, plan.name, chain.argument(node, at)) end
  local version = plan.is_from_library and is_tensor(grad) and grad:version()
  local out, first = restored(node[2], read[0], caller, plan.name), restored(node[3], read[1], caller, plan.name)
  local given = rule(grad, out, first, later_arguments(node, plan, caller))
  if version and grad:version() ~= version then
    blame_rule(node, at, caller, "wrote to its gradient, which others may share")
  end
  if place < ITEM and is_tensor(given) then return given, earlier end
  earlier = earlier or {}
  return picked(node, at, given, earlier, caller), earlier
end

local unfitted = chain.unfitted

--- As `chain.unfitted`, with a gradient that has the argument's shape, dtype and device.
---@param node moth.Node
---@param at integer
---@param grad any
---@param caller string
---@param earlier table<string, any>?
---@return moth.Tensor gradient
---@return table<string, any>? earlier
function chain.along(node, at, grad, caller, earlier)
  local gradient, now = unfitted(node, at, grad, caller, earlier)
  local input = node[at + 1]
  if signature_of(gradient) == input.signature then return gradient, now end
  if input:ndim() == 1 and gradient:ndim() == 2 and gradient:size(2) == input.sizes[1] and gradient:is_contiguous() then
    gradient = gradient:sum(1) -- a bias is common enough to be spared the loop
    if signature_of(gradient) == input.signature then return gradient, now end
  end
  return fitted(node, at, gradient, caller), now
end

--- The gradient for each of a node's edges.
---@param node moth.Node
---@param grad any arranged like the node's result
---@param caller string
---@return moth.Tensor[]
function chain.through(node, grad, caller)
  local gradients, at, earlier = {}, nodes.EDGES, nil
  while node[at] do
    gradients[#gradients + 1], earlier = chain.along(node, at, grad, caller, earlier)
    at = at + nodes.EDGE
  end
  return gradients
end

return chain
