--- The backward engine: visits a graph's nodes (see nodes.lua) from the latest to the earliest, and hands on their
--- gradients. One such walk is a **pass**. `backward`, `grad` and `jvp` all use it.
local chain = require("moth.wrappers.autograd.chain")
local clear = require("table.clear")
local errors = require("moth.internal.errors")
local metadata = require("moth.wrappers.autograd.metadata")
local native = require("moth.internal.native")
local nodes = require("moth.wrappers.autograd.nodes")
local saved = require("moth.wrappers.autograd.saved")
local scope = require("moth.internal.scope")
local tensor = require("moth.internal.tensor")
local totals = require("moth.wrappers.autograd.totals")

local along, getmetatable, is_ordinary, rawget = chain.along, getmetatable, metadata.is_ordinary, rawget
local EDGES, EDGE, OUTPUT = nodes.EDGES, nodes.EDGE, nodes.OUTPUT
local BUFFER, TENSOR, LARGE = totals.BUFFER, totals.TENSOR, totals.LARGE

---@class moth.Pass
---@field caller string "backward", "grad" or the like, for errors
---@field retains boolean the graph is not released
---@field totals moth.Totals
---@field node moth.Node|false the one that is being differentiated
---@field check (fun(gradient: moth.Tensor, name: string))|false called on each gradient that this node hands on
---@field retained { tensor: moth.Tensor, gradient: moth.Tensor }[] for `retain_grad`

local walk = {}

--- For each coroutine, its outermost pass. A rule may start a nested pass, which modes do not see.
---@type table<thread|string, moth.Pass>
local running = setmetatable({}, { __mode = "kv" })

---@param caller string
---@param retains boolean?
---@return moth.Pass
function walk.new(caller, retains)
  return {
    caller = caller,
    retains = retains or false,
    totals = totals.new(),
    node = false,
    check = false,
    retained = {},
  }
end

--- Calls `fn(pass, a, b)`, during which `walk.running` returns the pass. Without a pass, it returns none.
---@param pass moth.Pass?
---@param fn function
---@return any
function walk.as_running(pass, fn, a, b)
  local thread = coroutine.running() or "main"
  local outer = running[thread]
  running[thread] = pass and (outer or pass)
  local ok, result = errors.try(fn, pass, a, b)
  running[thread] = outer
  if not ok then errors.rethrow(result) end
  return result
end

--- The pass that is differentiating a node in this coroutine.
---@return moth.Pass?
function walk.running()
  local pass = running[coroutine.running() or "main"]
  return pass and pass.node and pass or nil
end

--- Shows a mode the total that an edge has just added to.
---@param pass moth.Pass
---@param node moth.Node
---@param at integer
local function show(pass, node, at) pass.check(pass.totals.by_node[node[at]], chain.argument(node, at)) end

--- Runs a node's hooks on its gradient, and notes the result for `retain_grad`. The hooks get a copy, which they may write.
---@param pass moth.Pass
---@param node moth.Node
---@param grad moth.Tensor
---@return moth.Tensor
local function hooked(pass, node, grad)
  for i, handle in ipairs(node.hooks and node.hooks.handles or {}) do
    grad = i == 1 and grad:clone() or grad
    local given = handle.hook(grad)
    if given ~= nil and not (tensor.is_tensor(given) and tensor.describe(given) == tensor.describe(grad)) then
      local got = tensor.is_tensor(given) and tensor.describe(given) or errors.show(given)
      errors.raise(
        "%s: a hook must return nothing, or a gradient of %s, got %s",
        pass.caller,
        tensor.describe(grad),
        got
      )
    end
    grad = given or grad
  end
  if node.retained then table.insert(pass.retained, { tensor = node.retained, gradient = grad }) end
  return grad
end

--- The rules of a node, as a scope runs them: so each gradient is a tensor of its own, and the temporaries are freed.
---@param node moth.Node
---@param grad moth.Tensor
---@param caller string
---@return moth.Tensor[]
local function distinct_gradients(node, grad, caller)
  local gradients, seen = chain.through(node, grad, caller), { [grad] = true }
  for i, gradient in ipairs(gradients) do
    if seen[gradient] and not gradient:requires_grad() then gradients[i] = tensor.alias(gradient) end
    seen[gradient] = true
  end
  return gradients
end

--- Differentiates a node whose tensors are large, and frees what it can at once.
---@param pass moth.Pass
---@param node moth.Node
---@param grad moth.Tensor
---@param ownership integer?
local function step_freeing(pass, node, grad, ownership)
  local gradients, is_recorded = scope.scope(distinct_gradients, node, grad, pass.caller), false
  for _, gradient in ipairs(gradients) do
    is_recorded = is_recorded or rawget(gradient, "_handlers") or rawget(gradient, "_node")
  end
  if not is_recorded then pass.totals:discard(grad, ownership, grad) end
  for i, gradient in ipairs(gradients) do
    pass.totals:add(node[EDGES + EDGE * (i - 1)], gradient, not is_recorded and TENSOR or nil)
  end
end

--- Whether a node's saved indices, if it has any, are plain. Batched ones could not write to a shared buffer.
---@param value any
---@return boolean
local function has_plain_indices(value)
  if type(value) ~= "table" then return true end
  if getmetatable(value) == saved.Cell then return value[1] and not rawget(value[1], "_handlers") end
  for _, item in ipairs(value) do
    if not has_plain_indices(item) then return false end
  end
  return true
end

--- Whether to run one of a node's in-place rules.
---@param node moth.Node
---@param grad moth.Tensor
---@return boolean
local function suits_in_place(node, grad)
  local read = getmetatable(node).reads
  return is_ordinary(grad)
    and (not read[2] or has_plain_indices(node[4]))
    and (not read[3] or has_plain_indices(node[5]))
end

--- Differentiates an op that has read a part of a tensor, at the cost of that part. Returns false if the ordinary rule
--- is to run instead, which is as cheap for the first term.
---@param pass moth.Pass
---@param node moth.Node
---@param grad moth.Tensor
---@param ownership integer?
---@return boolean
local function step_adding(pass, node, grad, ownership)
  local sums, history, input = pass.totals, node[EDGES], node[EDGES + 1]
  local total = sums.by_node[history]
  local is_worthwhile = total and is_ordinary(total)
    or not (total or rawget(grad, "_handlers") or rawget(grad, "_node"))
  if not (is_worthwhile and suits_in_place(node, grad)) or grad:device() ~= input.options.device then return false end
  if not total and (input.bytes == 2 or tensor.is_watched) then return false end
  total = sums:buffer(history, input, grad)
  chain.add_to(node, total, grad:dtype() == total:dtype() and grad or grad:to(total:dtype()), pass.caller)
  sums:discard(grad, ownership, total)
  if pass.check then show(pass, node, EDGES) end
  return true
end

--- Differentiates an op that has written a part of its first argument, at the cost of that part: the gradient becomes
--- that argument's, in place.
---@param pass moth.Pass
---@param node moth.Node
---@param grad moth.Tensor
---@param ownership integer?
---@param dtype string? of a 16-bit gradient that has come as float32
local function step_overwriting(pass, node, grad, ownership, dtype)
  local sums, at, own = pass.totals, EDGES, nil
  if not totals.is_buffer(grad, ownership) then
    local copy = grad:clone()
    sums:discard(grad, ownership, copy)
    grad = copy
  end
  while node[at] do
    if node[at + 2] == 1 then
      own = at
    else
      sums:add(node[at], (along(node, at, grad, pass.caller)))
      if pass.check then show(pass, node, at) end
    end
    at = at + EDGE
  end
  if not own then return end
  chain.overwrite(node, grad, pass.caller)
  if dtype then sums.narrow[node[own]] = dtype end
  sums:add(node[own], grad, BUFFER)
  if pass.check then show(pass, node, own) end
end

--- Hands the gradient of an output on to the node of its call.
---@param sums moth.Totals
---@param node moth.Node
---@param grad moth.Tensor
local function step_output(sums, node, grad)
  local of_call = node[2]
  if not sums.by_node[of_call] then sums:start(of_call, {}) end
  sums.by_node[of_call][node[3]] = grad
end

--- Differentiates a node in one of the ways that are not the usual one. Returns its gradient if that way remains.
---@param pass moth.Pass
---@param node moth.Node
---@param plan moth.Plan
---@return any
local function step_specially(pass, node, plan)
  local sums = pass.totals
  if node[2] == nil then
    local text = "%s: an earlier backward released the graph at %s; pass { retain_graph = true } to it"
    errors.raise(text, pass.caller, plan.name)
  end
  if node.outputs ~= nil then return (chain.arranged(node, (sums:take(node)))) end
  local is_hooked = node.hooks or node.retained
  local overwrites = plan.needs_buffer or plan.vjp_ and suits_in_place(node, sums.by_node[node])
  local grad, ownership, dtype = sums:take(node, overwrites and not is_hooked)
  if is_hooked then
    pass.node = false
    grad, ownership = hooked(pass, node, grad), nil
    pass.node = node
  end
  if plan == OUTPUT then return step_output(sums, node, grad) end
  if overwrites then return step_overwriting(pass, node, grad, ownership, dtype) end
  if plan.add_vjp and step_adding(pass, node, grad, ownership) then return nil end
  local is_large = node[EDGES] and node[EDGES + 1].count >= LARGE
    or not rawget(grad, "_handlers") and grad:numel() >= LARGE
  if is_large and not plan.is_from_library and sums:is_private(grad) then
    return step_freeing(pass, node, grad, ownership)
  end
  return grad
end

--- Drops all that a node holds. That of a view of a leaf stays: it holds no values, and a script may reuse the view.
---@param node moth.Node
---@param plan moth.Plan
local function release(node, plan)
  if plan == OUTPUT or node.is_of_leaf or plan.op.gives_view and node[EDGES] and node[EDGES].leaf then return end
  local time = node[1]
  clear(node)
  node[1] = time
end

--- The one loop of a pass. Each turn takes one edge, as an inner loop would keep it from being compiled well.
---@param pass moth.Pass
local function run(pass)
  local sums, caller = pass.totals, pass.caller
  local node, at, grad, earlier = sums:next(), EDGES, nil, nil
  while node do
    local plan = getmetatable(node)
    if at == EDGES then
      pass.node, earlier = node, nil
      grad = step_specially(pass, node, plan)
    end
    if grad ~= nil and node[at] then
      local gradient
      gradient, earlier = along(node, at, grad, caller, earlier)
      sums:add(node[at], gradient)
      if pass.check then show(pass, node, at) end
      at = at + EDGE
    end
    if grad == nil or not node[at] then
      pass.check = false
      if not pass.retains then release(node, plan) end
      node, at = sums:next(), EDGES
    end
  end
  pass.node = false
end

--- Backpropagates from the totals that the pass has been given. Afterwards it has only those of the leaves.
---@param pass moth.Pass
function walk.run(pass)
  native.start_pass()
  walk.as_running(pass, run)
  local sums = pass.totals
  for _, node in ipairs(sums.leaves) do
    if node.err then errors.raise("%s: %s", pass.caller, node.err) end
    if node.hooks then sums.by_node[node] = hooked(pass, node, (sums:take(node))) end
  end
end

--- A leaf's gradient after `walk.run`, in contiguous memory that nothing else has; nil if none has reached it.
---@param pass moth.Pass
---@param leaf moth.Node
---@return moth.Tensor?
function walk.gradient(pass, leaf)
  local gradient, ownership = pass.totals:take(leaf)
  if not gradient or totals.is_buffer(gradient, ownership) then return gradient end
  local copy = gradient:clone()
  pass.totals:discard(gradient, ownership, copy)
  return copy
end

return walk
