--- The backward engine: visits a graph's nodes (see nodes.lua) from the latest to the earliest, and hands on their
--- gradients. One such walk is a **pass**. `backward`, `grad` and `jvp` all use it.
local chain = require("moth.wrappers.autograd.chain")
local clear = require("table.clear")
local errors = require("moth.internal.errors")
local metadata = require("moth.wrappers.autograd.metadata")
local modules = require("moth.internal.modules")
local native = require("moth.internal.native")
local nodes = require("moth.wrappers.autograd.nodes")
local registers = require("moth.wrappers.autograd.registers")
local saved = require("moth.wrappers.autograd.saved")
local tensor = require("moth.internal.tensor")
local totals = require("moth.wrappers.autograd.totals")

local along, getmetatable, is_ordinary, rawget = chain.along, getmetatable, metadata.is_ordinary, rawget
local EDGES, EDGE, OUTPUT = nodes.EDGES, nodes.EDGE, nodes.OUTPUT
local is_plain = totals.is_plain

---@class moth.Pass
---@field caller string "backward", "grad" or the like, for errors
---@field retains boolean the graph is not released
---@field totals moth.Totals
---@field grad any of the node that is being differentiated
---@field term moth.Tensor what the rule of the present edge has given
---@field earlier any see `chain.unfitted`
---@field node moth.Node|false the one that is being differentiated
---@field check (fun(gradient: moth.Tensor, name: string))|false called on each gradient that this node hands on
---@field has_run_scripts boolean a hook or a library's rule has run, and may have given a tensor that it keeps
---@field retained { tensor: moth.Tensor, gradient: moth.Tensor }[] for `retain_grad`

local walk, NONE = {}, {}

--- For each coroutine, its outermost pass. A rule may start a nested pass, which modes do not see.
---@type table<thread|string, moth.Pass>
local running = setmetatable({}, { __mode = "kv" })

---@param caller string
---@param retains boolean?
---@return moth.Pass
function walk.new(caller, retains)
  local pass = {
    caller = false,
    retains = false,
    totals = false,
    retained = false,
    node = false,
    check = false,
    grad = false,
    term = false,
    earlier = false,
    has_run_scripts = false,
  }
  pass.caller, pass.retains, pass.totals, pass.retained = caller, retains or false, totals.new(), {}
  return pass
end

--- Calls `fn(pass, a, b)`, during which `walk.running` returns the pass. Without a pass, it returns none.
---@param pass moth.Pass?
---@param fn function
---@return any
function walk.as_running(pass, fn, a, b)
  local thread = coroutine.running() or "main"
  local outer = running[thread]
  running[thread] = pass and (outer or pass)
  local label = pass and modules.label_of_pass and modules.label_of_pass(pass)
  local stack, depth = native.start_pass(label, pass and not pass.retains)
  local ok, result = errors.try(fn, pass, a, b)
  native.leave(stack, depth)
  running[thread] = outer
  if ok then return result end
  if pass then registers.drop_all(pass.totals.serial) end
  errors.rethrow(result)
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
local function show(pass, node, at) pass.check(pass.totals:of(node[at]), chain.argument(node, at)) end

--- Runs a node's hooks on its gradient, and notes the result for `retain_grad`. The hooks get a copy, which they may
--- write.
---@param pass moth.Pass
---@param node moth.Node
---@param grad moth.Tensor
---@return moth.Tensor
local function hooked(pass, node, grad)
  for i, handle in ipairs(node.hooks and node.hooks.handles or NONE) do
    grad, pass.has_run_scripts = i == 1 and grad:clone() or grad, true
    local given = handle.hook(grad)
    if given ~= nil and not (tensor.is_tensor(given) and tensor.describe(given) == tensor.describe(grad)) then
      local got = tensor.is_tensor(given) and tensor.describe(given) or errors.show(given)
      local text = "%s: a hook must return nothing, or a gradient of %s, got %s"
      errors.raise(text, pass.caller, tensor.describe(grad), got)
    end
    grad = given or grad
  end
  if node.retained then table.insert(pass.retained, { tensor = node.retained, gradient = grad }) end
  return grad
end

--- Whether a node's saved indices, if it has any, are plain. Batched ones could not write to a shared buffer.
---@param value any
---@return boolean
local function has_plain_indices(value)
  if type(value) ~= "table" then return true end
  if getmetatable(value) == saved.Cell then return not rawget(saved.value(value, "backward", "an op"), "_handlers") end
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

--- How many views back a gradient is added straight to their source's.
local MOST_VIEWS = 6

--- Where to add to the gradient of the tensor that a node's first edge leads to. For a view that has no gradient yet,
--- that is the same view of its source's, so that `x[i][j]` costs no more than its own elements.
---@param pass moth.Pass
---@param node moth.Node
---@param grad moth.Tensor
---@param depth integer
---@return moth.Tensor?
local function destination(pass, node, grad, depth)
  local sums, history = pass.totals, node[EDGES]
  local total, plan = sums:of(history), getmetatable(history)
  if total and not is_ordinary(total) then return nil end
  local is_view = not total and plan and plan.view and history[EDGES] and not (history.hooks or history.retained)
  local source = is_view and depth < MOST_VIEWS and destination(pass, history, grad, depth + 1)
  local view = source and chain.view(history, source, pass.caller)
  if view and (view:is_contiguous() or not getmetatable(node).needs_contiguous) then return view end
  return (sums:buffer(history, node[EDGES + 1], grad))
end

--- Whether a node took so much of its argument that a trace, which fuses a pad and a sum, should not write in place.
--- A slice of over two thirds has a step of 1, or few elements.
---@param node moth.Node
---@param grad moth.Tensor
---@return boolean
local function is_better_padded(node, grad)
  local name, input = getmetatable(node).name, node[EDGES + 1]
  if not tensor.is_watched or tensor.sizes or input.bytes == 2 then return false end
  return name == "slice" and 3 * grad:numel() > 2 * input.count or name == "select" and 4 * grad:numel() >= input.count
end

--- Differentiates an op that has read a part of a tensor, at the cost of that part. Returns false if the ordinary rule
--- is to run instead. That is as cheap for a first term, and better for a wrapper, a trace or a 16-bit float.
---@param pass moth.Pass
---@param node moth.Node
---@param grad moth.Tensor
---@return boolean
local function step_adding(pass, node, grad)
  local sums, history, input = pass.totals, node[EDGES], node[EDGES + 1]
  local is_first = not (sums:of(history) or history[1] and getmetatable(history).view)
  if is_first and (not is_plain(grad) or input.bytes == 2 or tensor.is_watched) then return false end
  local total = not is_better_padded(node, grad)
    and suits_in_place(node, grad)
    and grad:device() == input.options.device
    and destination(pass, node, grad, 0)
  if not total then return false end
  chain.add_to(node, total, input.bytes == 2 and grad:to("float32") or grad, pass.caller)
  if pass.check then pass.check(total, chain.argument(node, EDGES)) end
  return true
end

--- Differentiates an op that has written a part of its first argument, at the cost of that part: the gradient becomes
--- that argument's, in place.
---@param pass moth.Pass
---@param node moth.Node
---@param grad moth.Tensor
---@param dtype string? of a 16-bit gradient that has come as float32
local function step_overwriting(pass, node, grad, dtype)
  local sums, own, other = pass.totals, EDGES, EDGES + EDGE
  if node[own + 2] ~= 1 then
    own, other = other, own
  end
  if not sums:is_buffer(grad) then grad = sums:replace(grad, grad:clone()) end
  if node[other] then
    sums:add(node[other], sums:lasting(along(node, other, grad, pass.caller), grad))
    if pass.check then show(pass, node, other) end
  end
  if not node[own] then return sums:discard(grad) end
  chain.overwrite(node, grad, pass.caller)
  if dtype then sums.narrow[node[own]] = dtype end
  sums:add(node[own], grad)
  if pass.check then show(pass, node, own) end
end

--- Differentiates a node that has hooks or outputs, or is one, up to its rules. Returns its gradient if those remain.
---@param pass moth.Pass
---@param node moth.Node
---@return any
local function step_openly(pass, node)
  local sums = pass.totals
  sums:use_scratch(false)
  local grad = sums:take(node)
  if node.outputs ~= nil then return (chain.arranged(node, grad)) end
  sums:discard(grad)
  if node.hooks or node.retained then
    pass.node = false
    grad = hooked(pass, node, grad)
    pass.node = node
  end
  if getmetatable(node) ~= OUTPUT then return grad end
  if not sums:of(node[2]) then sums:start(node[2], {}) end
  sums:of(node[2])[node[3]] = grad
  return false
end

--- Takes a node's gradient, and returns it if the node's ordinary rules are to run on it. Only built-in rules on plain
--- tensors run in the scratch scope, where no script can keep what they make.
---@param pass moth.Pass
---@param node moth.Node
---@return any
local function begin(pass, node)
  local sums, plan, grad, dtype = pass.totals, getmetatable(node), nil, nil
  if node[2] == nil then
    local text = "%s: an earlier backward released the graph at %s; pass { retain_graph = true } to it"
    errors.raise(text, pass.caller, plan.name)
  end
  if node.hooks or node.retained or node.outputs ~= nil or plan == OUTPUT then
    grad = step_openly(pass, node)
    if not grad or node.outputs ~= nil then return grad end
  end
  if plan.is_from_library then pass.has_run_scripts = true end
  local total = grad or sums:of(node)
  local overwrites = plan.needs_buffer or plan.vjp_ and suits_in_place(node, total)
  sums:use_scratch(sums.allows_scratch and not plan.is_from_library and not node.is_watched and is_plain(total))
  if not grad then
    grad, dtype = sums:take(node, overwrites)
  end
  if overwrites then
    step_overwriting(pass, node, grad, dtype)
  elseif plan.add_vjp and step_adding(pass, node, grad) then
    sums:discard(grad)
  else
    return grad
  end
  return false
end

--- Whether a node only rearranges leaves, as `cat({ a, b:t() })` does.
---@param node moth.Node
---@param depth integer
---@return boolean
local function rearranges_leaves(node, depth)
  if not node[1] or node.is_of_leaf then return true end
  if not getmetatable(node).rearranges or not node[EDGES] or depth == MOST_VIEWS then return false end
  if not node[EDGES + EDGE] then return (rearranges_leaves(node[EDGES], depth + 1)) end
  local at = EDGES
  while node[at] and rearranges_leaves(node[at], depth + 1) do
    at = at + EDGE
  end
  return not node[at]
end

--- Drops all that a node holds. One that rearranges leaves stays: it holds no values, and a script may reuse its
--- result.
---@param node moth.Node
local function release(node)
  local plan = getmetatable(node)
  if plan == OUTPUT or node.is_of_leaf or plan.rearranges and rearranges_leaves(node, 0) then return end
  local time = node[1]
  clear(node)
  node[1] = time
end

local BEGIN, RULE, ADD, FINISH = 1, 2, 3, 4

--- The one loop of a pass. Each turn takes one small step, so that its traces add up over the steps' cases, rather than
--- multiply.
---@param pass moth.Pass
local function run(pass)
  local sums, step, at = pass.totals, BEGIN, EDGES
  pass.node = sums:next()
  while pass.node do
    local node = pass.node --[[@as moth.Node]]
    if step == RULE then
      local gradient, earlier = along(node, at, pass.grad, pass.caller, pass.earlier)
      pass.term, pass.earlier, step = sums:lasting(gradient, pass.grad), earlier, ADD
    elseif step == ADD then
      sums:add(node[at], pass.term)
      if pass.check then show(pass, node, at) end
      at = at + EDGE
      step = node[at] and RULE or FINISH
    elseif step == BEGIN then
      pass.grad, pass.earlier, at = begin(pass, node), false, EDGES
      if pass.grad and not sums.in_scratch then sums:discard(pass.grad) end -- a rule may hand it on
      step = pass.grad and node[at] and RULE or FINISH
    else
      if pass.grad then sums:discard(pass.grad) end
      if not pass.retains then release(node) end
      pass.node, pass.check, step = sums:next(), false, BEGIN
    end
  end
  sums:use_scratch(false)
  for _, node in ipairs(sums.leaves) do
    if node.err then errors.raise("%s: %s", pass.caller, node.err) end
    sums:start(node, hooked(pass, node, (sums:take(node))))
  end
end

--- Backpropagates from the totals that the pass has been given. Afterwards it has only those of the leaves.
---@param pass moth.Pass
function walk.run(pass)
  if native.included() then pass.totals.allows_scratch = false end
  walk.as_running(pass, run)
end

--- The plain tensor in a tensor's wrappers; nil if one of those has no inner tensor.
---@param t moth.Tensor?
---@return moth.Tensor?
local function innermost(t)
  if not (t and rawget(t, "_handlers")) then return t end
  return (innermost(rawget(t, "inner")))
end

--- Adds the storage of a tensor's elements to a set. Says whether it was new, and the tensor is contiguous.
---@param storages table<integer, true>
---@param t moth.Tensor
---@return boolean
function walk.claim(storages, t)
  local plain = innermost(t)
  if not plain then return false end
  local storage = tensor.storage_of(plain)
  local is_new = not storages[storage]
  storages[storage] = true
  return is_new and plain:is_contiguous() and t:is_contiguous()
end

--- A leaf's gradient after `walk.run`, in contiguous memory that nothing else has; nil if none has reached it. A
--- built-in rule gives a new tensor or a view of its gradient. So one that is no buffer, as under `vmap`, needs no copy
--- unless it lies where a seed or another leaf's gradient does.
---@param pass moth.Pass
---@param leaf moth.Node
---@param claimed table<integer, true>? the storages of those; see `walk.claim`
---@return moth.Tensor?
function walk.gradient(pass, leaf, claimed)
  local gradient = pass.totals:take(leaf) or nil
  if not gradient or pass.totals:is_buffer(gradient) then return gradient end
  return claimed and not pass.has_run_scripts and walk.claim(claimed, gradient) and gradient or gradient:clone()
end

return walk
