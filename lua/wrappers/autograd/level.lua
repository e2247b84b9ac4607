--- Levels, as in functorch: each call of `grad` or `jvp` makes a new wrapper, its "level", which wraps the inputs and
--- records ops on them in nodes (see nodes.lua). The wrapped tensors may belong to outer levels, so transforms nest. An
--- "outer wrapper" has the method `with_inner`, as named tensors do, and always stays outside a level's wrapper.
--
-- A tensor of the level has these fields:
--   _origin    the node that made the tensor, or nil for a constant; `_index` says which of the node's outputs it is
--   _version   the version of the elements when `_origin` was set
--   _borrowed  true if the elements are the caller's, which a write would change without a record
local autograd = require("moth.wrappers.autograd")
local errors = require("moth.internal.errors")
local native = require("moth.internal.native")
local moth = require("moth")
local nodes = require("moth.wrappers.autograd.nodes")
local tensor = require("moth.internal.tensor")
local tree = require("moth.internal.tree")

local version_of, rawget, rawset = tensor.deep_version, rawget, rawset

---@class moth.Level: moth.Wrapper
---@field differentiates fun(node: moth.Node): moth.Node maps a new node to the `_origin` of its outputs
---@field is_linear boolean? jvp is transposing a rule, which may not read or detach its gradient
---@field is_forward boolean? the level is jvp's, and keeps no nodes
---@field has_written boolean? the level has recorded an in-place op

local level = {}

local CAPTURED = "%s uses a tensor of '%s' that is not one of the op's Tensor arguments, so its derivative would be "
  .. "lost; pass it as an argument, or detach it"

--- Composites whose rules exist only to save memory in reverse mode. Forward mode takes less by decomposing them.
local DECOMPOSED_IN_JVP = { cdist = true }

---@param t moth.Tensor of a level
---@param origin moth.Node?
---@param index integer?
---@param version integer
---@return moth.Tensor t
local function mark(t, origin, index, version)
  rawset(t, "_origin", origin)
  rawset(t, "_index", index)
  rawset(t, "_version", version)
  return t
end

--- Whether `t` was written through another view since its node was recorded. For a constant, that matters only if the
--- level has recorded a write, which may have made the constant depend on an input.
---@param key moth.Level
---@param t moth.Tensor
---@param version integer the current version of `t`
---@return boolean?
local function is_outdated(key, t, version)
  return version ~= rawget(t, "_version") and (rawget(t, "_origin") ~= nil or key.has_written)
end

--- The tensor that an outer wrapper wraps.
---@param t moth.Tensor
---@return moth.Tensor
local function inner_of(t) return t.inner or moth.raise("a tensor that has with_inner needs an inner one; use wrap") end

--- A tensor without its outer wrappers.
---@param t moth.Tensor
---@return moth.Tensor
function level.unwrapped(t) return t.with_inner and level.unwrapped(inner_of(t)) or t end

--- Flattens what `grad` or `jvp` differentiates by: a float tensor, or a tree with such leaves.
---@param caller string
---@param name string what errors call the value
---@param value any
---@return moth.Tensor[] leaves
---@return moth.Structure
function level.variables(caller, name, value)
  local leaves, structure = tree.flatten(caller, value, tensor.is_tensor)
  if not leaves[1] and not (tree.is_plain(value) and not structure.keys[1]) then
    local hint = type(value) == "table" and " (for a module, see nn.functional_call)" or ""
    errors.check(false, caller, name, "a tensor or a plain table of them" .. hint, value)
  end
  for i, t in ipairs(leaves) do
    if not t:is_floating_point() then
      moth.raise("%s: %s%s needs a float dtype, got %s", caller, name, tree.path(structure, i), t:dtype())
    end
  end
  return leaves, structure
end

--- Applies `fn(t, a, b)` to the tensor inside any outer wrappers, and wraps the result in them again.
---@param t moth.Tensor
---@param fn function
---@return moth.Tensor
function level.inside(t, fn, a, b)
  if t.with_inner then return t:with_inner(level.inside(inner_of(t), fn, a, b)) end
  return fn(t, a, b)
end

--- Wraps one of the caller's tensors in the level, without copying it.
---@param t moth.Tensor
---@param key moth.Level
---@param origin moth.Node? unless it is a constant
---@return moth.Tensor
function level.borrow(t, key, origin)
  local own = mark(key:wrap(t), origin, 1, version_of(t))
  rawset(own, "_borrowed", true)
  return own
end

--- A copy of the call, in which the tensors inside outer wrappers are wrapped in the level.
---@param call moth.Call
---@param key moth.Level
---@return moth.Call
local function lifted(call, key)
  return moth.map(call, function(t) return t.with_inner and level.inside(t, level.borrow, key) or t end)
end

---@param result any
---@param key moth.Level
---@return any
local function constants(result, key)
  local function constant(t) return t:is_floating_point() and mark(key:wrap(t), nil, nil, version_of(t)) or t end
  return moth.map(result, constant)
end

--- Saves an argument's version in the node, and adds its edge. Returns true if an outer wrapper must handle the call
--- first.
---@param node moth.Node
---@param t moth.Tensor
---@param arg integer
---@param item integer?
---@param key moth.Level
---@return boolean?
local function note_input(node, t, arg, item, key)
  if not key:is(t) then
    node.versions[t] = version_of(t)
    return t.with_inner ~= nil
  end
  local inner, origin = rawget(t, "inner") or key:unwrap(t), rawget(t, "_origin")
  local version = version_of(inner)
  if is_outdated(key, t, version) then
    moth.raise("%s: '%s' " .. tensor.OUTDATED, node.name, node.call.op.args[arg].name, key.name)
  end
  node.versions[inner] = version
  if origin then nodes.add_edge(node, origin, rawget(t, "_index"), inner, arg, item) end
end

--- Runs a call as if its tensors were constants.
---@param key moth.Level
---@param call moth.Call
---@return any
local function run_unrecorded(key, call)
  local targets = {}
  for _, t in ipairs(nodes.write_targets(call)) do
    if key:is(t) and not is_outdated(key, t, version_of(t.inner)) then table.insert(targets, t) end
  end
  local result = key:unwrap(call):forward()
  for _, t in ipairs(targets) do
    rawset(t, "_version", version_of(t.inner))
  end
  return result
end

---@param op moth.Op
---@return boolean
local function returns_written(op)
  for _, result in ipairs(op.returns) do
    if result.written then return true end
  end
  return false
end

--- Runs an in-place call, unless it writes a tensor whose change the level could not record.
---@param key moth.Level
---@param call moth.Call
---@param node moth.Node
---@return moth.Tensor[] outputs
---@return table<moth.Tensor, moth.Tensor> written the level's tensors that it wrote, by their inner ones
local function run_write(key, call, node)
  local targets, written = nodes.write_targets(call), {}
  local only_keeps_statistics = node.rules and not returns_written(call.op)
  for i, t in ipairs(targets) do
    if key:is(t) then
      targets[i], written[t.inner] = t.inner, t
    elseif node.edges[1] and not only_keeps_statistics then
      call:error(
        "cannot write a tensor of '%s' into one from outside it; make a new one instead, or start from zeros_like",
        key.name
      )
    end
    if key:is(t) and only_keeps_statistics and rawget(t, "_origin") then
      call:error("it has no derivative for a tensor that it may write, such as a running statistic; leave those out")
    elseif key:is(t) and rawget(t, "_borrowed") and not only_keeps_statistics then
      call:error("cannot write to a tensor that '%s' was given, or to a view of one; clone it first", key.name)
    end
  end
  key.has_written = key.has_written or node.edges[1] ~= nil
  return nodes.run_write(node, targets), written
end

---@param key moth.Level
---@param call moth.Call
---@param node moth.Node
---@return any
local function record(key, call, node)
  local outputs, made
  node.call = key:unwrap(call)
  if call.op.tags.inplace then
    outputs, made = run_write(key, call, node)
  else
    node.result = node.call:forward()
    outputs, made = nodes.outputs(node.result), {}
  end
  local result = node.result
  if not outputs[1] then return result end
  for _, t in ipairs(outputs) do
    if key:is(t) then call:error(CAPTURED, "its composite", key.name) end
  end
  nodes.seal(node, not key.is_forward)
  local origin = node.edges[1] and key.differentiates(node)
  local is_of_borrowed = moth.is_tensor(call[1]) and rawget(call[1], "_borrowed")
  for i, t in ipairs(outputs) do
    local own = made[t] or key:wrap(t)
    if is_of_borrowed and t:shares_storage(call[1]) then rawset(own, "_borrowed", true) end
    nodes.note_holder(own, node, made[t] ~= nil)
    made[t] = mark(own, origin, i, node.versions[t] or version_of(t))
  end
  return made[result] or moth.map(result, function(t) return made[t] or t end)
end

---@param key moth.Level
---@param call moth.Call
---@return any
local function handle(key, call)
  local tags, rules, stopped = call.op.tags, nodes.rules_of(call.op), not moth.is_grad_enabled()
  local reads = tags.data_dependent and not (call.op.returns_tensor and not call.op.returns[1].view_of)
  if key.is_linear and (stopped or reads or rules == false) and not tags.factory then
    moth.raise("jvp: a derivative rule takes the values of its gradient by %s, so it has no transpose", call.op.name)
  end
  if stopped and rules ~= false and not tags.discrete and native.is_in_kernel() then
    for _, t in ipairs(call:tensors()) do
      if key:is(t) and rawget(t, "_origin") then call:error(CAPTURED, "a kernel", key.name) end
    end
  end
  if not stopped and rules == false and tags.factory then return constants(run_unrecorded(key, call), key) end
  if stopped or rules == false then return run_unrecorded(key, call) end
  local node, outranked = nodes.new(key.name, call, rules --[[@as table?]], note_input, key)
  if outranked then return lifted(call, key):forward() end
  local decomposes = not rules or key.is_forward and DECOMPOSED_IN_JVP[node.name] and not call.op:has_derivative()
  if decomposes and tags.composite then return call:decompose() end
  return record(key, call, node)
end

--- The handler of `copy_`. An unmaterialised destination only captures the source, for `level.open`.
---@param key moth.Level
---@param call moth.Call
---@return any
local function copy(key, call)
  local sink = call[1]
  if not key:is(sink) or rawget(sink, "inner") then return handle(key, call) end
  rawset(sink, "_source", call[2])
  return sink
end

--- Unwraps a tensor that is leaving the level, and also returns its node and output index, if any. Another wrapper may
--- hide a tensor of the level, so any other tensor is copied into an unmaterialised one, which captures the hidden
--- tensor.
---@param t moth.Tensor
---@param key moth.Level
---@return moth.Tensor
---@return moth.Node?
---@return integer?
function level.open(t, key)
  if not key:is(t) then
    local sink = key:new({ shape = t:shape(), dtype = t:dtype(), device = t:device() })
    t = rawget(sink:copy_(t), "_source")
  end
  if not key:is(t) then return t end
  if is_outdated(key, t, version_of(t.inner)) then
    moth.raise("%s: a result " .. tensor.OUTDATED, key.name, key.name)
  end
  return t.inner, rawget(t, "_origin"), rawget(t, "_index")
end

--- Packs the values, with each tensor in them unwrapped from the level.
---@param key moth.Level
---@return { n: integer, [integer]: any }
function level.open_all(key, ...)
  return moth.map({ n = select("#", ...), ... }, function(t) return (level.inside(t, level.open, key)) end)
end

---@param t moth.Tensor
---@return boolean
local function requires_grad(t)
  if not moth.is_tensor(t) then moth.raise("requires_grad: call it on a tensor, with a colon") end
  local inner = rawget(t, "inner")
  return rawget(t, "_origin") ~= nil or (inner or t):requires_grad()
end

local OPS = { copy_ = copy }

--- `grad` works under an outer `no_grad`: grad mode is on for the function, and this mode turns it off below the level.
local OuterNoGrad =
  moth.mode({ name = "no_grad", fallback = function(_, call) return moth.no_grad(call.forward, call) end })

--- Calls `fn(key, ...)` in a new level. `moth.without` keeps the level from handling calls that have none of its
--- tensors.
---@param name string
---@param differentiates fun(node: moth.Node): moth.Node
---@param fn fun(key: moth.Level, ...): ...
---@return any ...
function level.run(name, differentiates, fn, ...)
  local methods = { requires_grad = requires_grad }
  function methods.__tostring(t) return ("%s(%s)"):format(name, tostring(t.inner)) end
  local key = moth.wrapper({ name = name, level = true, ops = OPS, fallback = handle, methods = methods })
  key.differentiates = differentiates
  if moth.is_grad_enabled() then return moth.with(key, moth.without, key, fn, key, ...) end
  return moth.with(OuterNoGrad, moth.with, autograd, moth.with, key, moth.without, key, fn, key, ...)
end

return level
