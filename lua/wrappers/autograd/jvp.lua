--- `moth.jvp`, forward mode. A level (see level.lua) computes each op's output tangents as the op runs, and keeps no
--- graph. Ops have only reverse-mode rules. Those are linear in the gradient, so a tangent comes from transposing them.
--- A **probe** is a made-up gradient at which a rule is run for that.
local chain = require("moth.wrappers.autograd.chain")
local errors = require("moth.internal.errors")
local held = require("moth.internal.held")
local level = require("moth.wrappers.autograd.level")
local linearity = require("moth.wrappers.autograd.linearity")
local moth = require("moth")
local metadata = require("moth.wrappers.autograd.metadata")
local native = require("moth.internal.native")
local nodes = require("moth.wrappers.autograd.nodes")
local reverse = require("moth.wrappers.autograd.reverse")
local saved = require("moth.wrappers.autograd.saved")
local totals = require("moth.wrappers.autograd.totals")
local tree = require("moth.internal.tree")
local views = require("moth.wrappers.autograd.views")
local walk = require("moth.wrappers.autograd.walk")

local EDGES, EDGE, NONE = nodes.EDGES, nodes.EDGE, {}

--- A tensor's history in forward mode. It `is_own` if nothing else has the tangent's storage, which is contiguous. A
--- write to a part of the tensor then changes the tangent in place.
---@alias moth.Tangent { tangent: moth.Tensor, is_own: boolean? }

--- The tangent of the argument that an edge leads to. What is made of it may be a view of it.
---@param node moth.Node
---@param at integer
---@return moth.Tensor
local function tangent_of(node, at)
  node[at].is_own = false
  return node[at].tangent
end

--- The tangent of `t`, or zeros, in a buffer of its own.
---@param history moth.Tangent?
---@param t moth.Tensor without the level
---@return moth.Tensor
local function buffer_of(history, t)
  if not history then return (t:zeros_like()) end
  if not history.is_own then
    history.tangent, history.is_own = history.tangent:clone(), true
  end
  return history.tangent
end

--- Converts a tangent to a dense tensor with the shape, dtype and device of `like`.
---@param t moth.Tensor
---@param like moth.Tensor
---@return moth.Tensor
local function widened(t, like)
  local signature = metadata.signature(t)
  if signature > 0 and signature == metadata.signature(like) then return t end
  return (chain.strided(t):to(like:device(), like:dtype()):expand(like:shape()))
end

--- The output tangent of a view, or of a write at some indices. Those ops are linear, so they apply to the tangents.
---@param node moth.Node
---@param call moth.Call
---@param out moth.Tensor
---@return moth.Tangent[]? nil if the op is of another kind
local function by_linearity(node, call, out)
  local op, plan = call.op, getmetatable(node)
  if plan.is_from_library or not op.is_builtin or op.name == "as_strided" then return nil end
  local first, args = node[EDGES + 2] == 1 and node[EDGES] or nil, { unpack(call, 1, call.n) }
  if op.tags.view and first and out:layout() == "strided" then
    local name = op.name == "view" and "reshape" or op.name
    return { { tangent = moth[name](chain.strided(tangent_of(node, EDGES)), unpack(args, 2, call.n)) } }
  end
  if not (op.functional and moth.op(op.name:sub(1, -2)):rule("vjp_")) then return nil end
  local source, at = op.name == "index_put_" and 3 or 4, first and EDGES + EDGE or EDGES
  args[source] = node[at] and tangent_of(node, at) or moth.is_tensor(args[source]) and args[source]:zeros_like() or 0
  local buffer = buffer_of(first, out)
  for _, t in ipairs(tree.flatten("jvp", { unpack(args, 2, call.n) }, moth.is_tensor)) do
    buffer = totals.writable_with(buffer, t)
  end
  return { { tangent = moth[op.name](buffer, unpack(args, 2, call.n)), is_own = true } }
end

--- The output tangent of a pointwise op, whose Jacobians are diagonal, so that each rule is its own transpose.
---@param node moth.Node
---@param call moth.Call
---@param out any
---@return moth.Tangent[]? nil if the op is of another kind
local function by_symmetry(node, call, out)
  if not (call.op.tags.pointwise and moth.is_tensor(out)) then return nil end
  local last, total = EDGES, nil
  while node[last + EDGE] do
    last = last + EDGE
  end
  for at = EDGES, last, EDGE do
    if node[at + 1]:ndim() > out:ndim() then return nil end
  end
  for at = EDGES, last, EDGE do
    local tangent = widened(tangent_of(node, at), out)
    local term = chain.unfitted(node, at, tangent, "jvp")
    if call.op:has_derivative() then linearity.check_scaling(node, at, tangent, term) end
    total = total and total + term or term
  end
  return { { tangent = widened(assert(total), out) } }
end

--- The output tangents of an op that has a forward-mode rule, which gets the tangents of the tensors in its one list.
---@param node moth.Node
---@param call moth.Call
---@param result any
---@return moth.Tangent[]? nil if it has none
local function by_rule(node, call, result)
  local rule, tangents, at = call.op:rule("jvp"), {}, EDGES
  if not rule then return nil end
  while node[at] do
    tangents[math.floor(node[at + 2] / nodes.ITEM)], at = tangent_of(node, at), at + EDGE
  end
  local histories = {}
  for i, tangent in ipairs(rule(tangents, result, unpack(call, 1, call.n))) do
    histories[i] = { tangent = tangent }
  end
  return histories
end

--- Runs a node's rules on probes, in a reverse-mode level. Gives the pass, as the gradient of each rule's result, the
--- tangent of the matching argument. The probes are zeros for a built-in op. A library's rule may be linear and yet
--- branch at 0, as `where(grad:eq(0), 0, grad / x)` does, so its probes are nonzero.
---@param key moth.Level
---@param node moth.Node
---@param outputs moth.Tensor[]
---@param pass moth.Pass
---@return moth.Node[] leaves one for each output
local function record_rules(key, node, outputs, pass)
  local leaves, probes = {}, {}
  key.is_linear = true
  for i, t in ipairs(outputs) do
    local probe = getmetatable(node).is_from_library and linearity.small_gradient(t)
    leaves[i] = { leaf = probe or moth.zeros(t:shape(), { dtype = t:dtype(), device = t:device() }) }
    probes[i] = level.borrow(leaves[i].leaf, key, leaves[i])
  end
  for i, gradient in ipairs(chain.through(node, chain.arranged(node, probes), "jvp")) do
    local _, root = level.open(gradient, key)
    if root then pass.totals:add(root, tangent_of(node, EDGES + EDGE * (i - 1))) end
  end
  return leaves
end

--- The output tangents of any op. The rules are linear, so their own backward pass, at any probe, is their transpose.
---@param node moth.Node
---@param outputs moth.Tensor[]
---@return moth.Tangent[]
local function by_transposing(node, outputs)
  local pass, histories = walk.new("jvp"), {}
  local leaves = reverse.run("jvp", record_rules, node, outputs, pass)
  if getmetatable(node).is_from_library then linearity.check(node, outputs) end
  walk.run(pass)
  for i, each in ipairs(leaves) do
    histories[i] = { tangent = pass.totals:take(each) or each.leaf:zeros_like() }
  end
  return histories
end

---@param pass moth.Pass?
---@param step { node: moth.Node, call: moth.Call, result: any, outputs: moth.Tensor[] }
---@return moth.Tangent[]
local function differentiate(pass, step)
  local node, call, result = step.node, step.call, step.result
  if pass then pass.node = node end
  local histories = by_symmetry(node, call, result)
    or by_linearity(node, call, result)
    or by_rule(node, call, result)
    or by_transposing(node, step.outputs)
  for _, history in ipairs(pass and pass.check and histories or NONE) do
    assert(pass).check(history.tangent, "result")
  end
  return histories
end

---@type moth.Differentiator
local FORWARD = {
  is_forward = true,
  save = saved.briefly,
  finish = function(key, node, call, result, outputs)
    nodes.keep_result(node, result, saved.briefly, key.serial)
    local step = { node = node, call = call, result = result, outputs = outputs }
    if not native.included() then return (differentiate(nil, step)) end -- no mode could ask what is running
    return (walk.as_running(walk.new("jvp"), differentiate, step))
  end,
  read = function(history, base, window)
    return { tangent = views.through(buffer_of(history, base.inner), window):clone() }
  end,
  write = function(history, base, written, _, window)
    if not (history or written) then return nil end
    local buffer = buffer_of(history, base.inner)
    if written then
      buffer = totals.writable_with(buffer, written.tangent)
      views.through(buffer, window):copy_(written.tangent)
    else
      views.through(buffer, window):zero_()
    end
    return { tangent = buffer, is_own = true }
  end,
}

---@param key moth.Level
---@param result any
---@return any ... the result, its tangent, and the further ones
local function close(key, result, ...)
  local function tangent(t)
    local inner, history = level.open(t, key)
    return history and history.tangent:clone() or inner:zeros_like()
  end
  local is_tree = tree.is_plain(result) or moth.is_tensor(result)
  errors.check(is_tree, "jvp", "the function's first result", "a tensor or a table", result)
  local values = level.open_all(key, result, ...)
  local function tangents(t)
    return held.map(t, function(part)
      local is_constant = part ~= t and not part:is_floating_point()
      return (level.inside(part, is_constant and level.open or tangent, key))
    end)
  end
  return values[1], moth.map(result, tangents), unpack(values, 2, values.n)
end

---@param key moth.Level
---@param f function
---@return any ...
local function run(key, f, primals, tangents)
  local inputs, structure = level.variables("jvp", "primals", primals)
  for i, tangent in ipairs(reverse.matched("jvp", "tangent", "primals", inputs, structure, tangents)) do
    local history = { tangent = chain.strided(tangent):clone() }
    inputs[i] = level.inside(inputs[i], function(t) return rawset(level.borrow(t, key, history), "_borrowed", nil) end)
  end
  local args = tree.unflatten(structure, inputs)
  if moth.is_tensor(args) or args[1] == nil then return close(key, f(args)) end
  return close(key, f(unpack(args)))
end

--- Gives `f(primals)`, its derivative in the direction of `tangents`, and any further results of `f`. A list of
--- primals is the list of arguments; a tensor, or a table with names, is the only one.
---@param f function its first result is a tensor or a table of them
---@param primals moth.Tensor|table
---@param tangents moth.Tensor|table arranged like `primals`
---@return any value
---@return any tangent
---@return any ...
return function(f, primals, tangents)
  errors.check(errors.is_callable(f), "jvp", "the first argument", "a function", f)
  return level.run("jvp", FORWARD, run, f, primals, tangents)
end
