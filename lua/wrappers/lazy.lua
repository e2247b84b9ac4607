--- Tensors whose ops are checked at once, and run, fused, only when a value is read.
--
-- A deferred op is a node over snapshots and other nodes' results, so no write can change what it will give. Writes
-- go to memory, which a tensor has once it is evaluated. A result and its deferred views must then share that memory,
-- so these aliases are evaluated together.
local moth = require("moth")

jit.off(true, true)

local graph, autograd = moth.graph, moth.key("autograd")

--- Deferred work is done early when a chain is this long, or holds this much of the tensors that it has read.
local LONGEST_CHAIN, MOST_BYTES, SHORT_CHAIN = 256, 2 ^ 28, 8

--- The views after which `view` cannot fail.
local KEEPS_DENSE = { view = true, reshape = true, squeeze = true, unsqueeze = true, detach = true, to = true }

--- The state of a lazy tensor: `value` while it is deferred, and `tensor` once it is evaluated.
---@class moth.LazyState
---@field value moth.LazyValue?
---@field length integer of the longest chain that leads to it
---@field bytes number of the snapshots along a chain
---@field is_dense boolean
---@field is_read boolean by a later node
---@field requires_grad boolean
---@field wanted boolean? by `eval`
---@field tensor moth.Tensor?
---@field first_version integer? of that tensor

---@class moth.LazyValue: moth.GraphValue
---@field aliases { count: integer, [integer]: moth.LazyState? }? weak: those that a script can reach
---@field has_run boolean? on the way to another value, without being stored

local WEAK = { __mode = "v" }

---@type moth.Wrapper
local lazy

--- The state of a tensor that is still deferred, or nil. A closure holds the state, so that no scope searches its
--- graph.
---@param t moth.Tensor
---@return moth.LazyState?
local function deferred(t)
  local state = rawget(t, "_lazy_state")
  if not state or rawget(t, "inner") then return nil end
  state = state()
  if state.value then return state end
  t.inner = state.tensor
end

--- The states to evaluate with `targets`: their aliases, and the intermediates that would be costly to recompute.
---@param targets moth.LazyState[]
---@return moth.LazyState[]
---@return moth.LazyValue[] values of those states
---@return moth.Graph that computes those
local function with_companions(targets)
  local states, values, taken = {}, {}, {}
  local function take(value)
    for i = 1, taken[value.aliases] and 0 or value.aliases.count do
      local state = value.aliases[i]
      if state and state.value then
        states[#states + 1], values[#values + 1] = state, state.value
      end
    end
    taken[value.aliases] = true
  end
  for _, state in ipairs(targets) do
    take(state.value)
  end
  local work = graph.of(values)
  for _, node in ipairs(work.nodes) do
    local is_cheap = node.no_grad and (node.op.tags.pointwise or node.op.tags.view) and node.op.is_builtin
    for _, value in ipairs(graph.values(node.results)) do
      ---@cast value moth.LazyValue
      if value.aliases and (value.has_run or not is_cheap) then take(value) end
      value.has_run = true
    end
  end
  return states, values, #values == #work.outputs and work or graph.of(values)
end

--- Runs the deferred work. Each node has recorded its own grad mode, which the present one must not override.
---@param targets moth.LazyState[]
local function evaluate(targets)
  local states, values, work = with_companions(targets)
  for _, state in ipairs(states) do
    if state.requires_grad and not moth.is_grad_enabled() then return moth.with(autograd, evaluate, targets) end
  end
  local tensors, snapshots = work:run({}), {}
  for i, state in ipairs(states) do
    tensors[i]:keep()
    snapshots[i] = state.is_read and graph.snapshot(tensors[i]) or {}
  end
  for i, state in ipairs(states) do -- nothing can fail from here on
    local value = values[i]
    value.tensor, value.version, value.node, value.aliases = snapshots[i].tensor, snapshots[i].version, nil, nil
    state.tensor, state.first_version, state.value = tensors[i], tensors[i]:version(), nil
  end
end

--- Gives each of these tensors its `inner`.
---@param tensors moth.Tensor[]
local function force(tensors)
  local targets = {}
  for _, t in ipairs(tensors) do
    targets[#targets + 1] = deferred(t)
  end
  if not targets[1] then return end
  moth.without(lazy, evaluate, targets) -- lazy is still active here if the call's tensor holds a higher one
  for _, t in ipairs(tensors) do
    deferred(t)
  end
end

---@param call moth.Call
---@return any
local function run_now(call)
  force(call:tensors())
  local result = lazy:unwrap(call):forward()
  return call.op.tags.inplace and call.op.returns[1] and call.op.returns[1].written and result or lazy:wrap(result)
end

--- Whether the result may share the memory of the first argument.
---@param call moth.Call
---@return boolean
local function may_alias(call)
  if call.op.name == "to" then
    local moves = call.op.overload == "device" and call[2] ~= call[1]:device()
    return not (call:arg("copy") or moves or (call:arg("dtype") or call[1]:dtype()) ~= call[1]:dtype())
  end
  local result = call.op.returns[1]
  return result ~= nil and result.view_of ~= nil
end

--- Whether no tensor is sparse or of another wrapper, whose results no shape rule can predict.
---@param tensors moth.Tensor[]
---@return boolean
local function are_plain(tensors)
  for _, t in ipairs(tensors) do
    if not (deferred(t) or graph.is_plain(lazy:unwrap(t))) then return false end
  end
  return true
end

--- Evaluates the tensors whose chains have grown too long or too heavy.
---@param tensors moth.Tensor[]
local function limit_growth(tensors)
  local overgrown
  for _, t in ipairs(tensors) do
    local state = deferred(t)
    if state and state.length >= (state.bytes > MOST_BYTES and SHORT_CHAIN or LONGEST_CHAIN) then
      overgrown = overgrown or {}
      overgrown[#overgrown + 1] = t
    end
  end
  if overgrown then force(overgrown) end
end

--- The chain length, the bytes held and `requires_grad` of a result of these arguments.
---@param tensors moth.Tensor[]
---@return integer length
---@return number bytes
---@return boolean requires_grad
local function inheritance(tensors)
  local length, held, added, requires_grad = 0, 0, 0, false
  for _, t in ipairs(tensors) do
    local state = deferred(t)
    if state then
      length, held = math.max(length, state.length), math.max(held, state.bytes)
      requires_grad = requires_grad or state.requires_grad
    else
      t = lazy:unwrap(t)
      added, requires_grad = added + t:numel() * t:element_size(), requires_grad or t:requires_grad()
    end
  end
  return length + 1, held + added, requires_grad and moth.is_grad_enabled()
end

---@param t moth.Tensor
---@return moth.GraphValue
local function value_of(t)
  local state = deferred(t)
  if not state then return graph.snapshot(lazy:unwrap(t)) end
  state.is_read = true
  return state.value --[[@as moth.GraphValue]]
end

--- The deferred tensor for a node's result, or a list of them for a list.
---@param value any
---@param node moth.GraphNode
---@param base moth.LazyState? that it is a view of
---@param length integer
---@param bytes number
---@return any
local function tensor_for(value, node, base, length, bytes)
  if not value.shape then
    local list = {}
    for i, each in ipairs(value) do
      list[i] = tensor_for(each, node, base, length, bytes)
    end
    return list
  end
  -- See Note [Table templates] in internal/tensor.lua.
  local state = { value = false, length = 0, bytes = 0, is_dense = false, is_read = false, requires_grad = false }
  local name, aliases = node.op.name, base and base.value.aliases or setmetatable({ false, count = 0 }, WEAK)
  aliases[aliases.count + 1], aliases.count, value.aliases = state, aliases.count + 1, aliases
  state.value, state.length, state.bytes = value, length, bytes
  state.is_dense = not base or name == "contiguous" or (base.is_dense and KEEPS_DENSE[name]) or false
  state.requires_grad = not node.no_grad and name ~= "detach" and value.dtype:find("float") ~= nil
  local like = { shape = false, dtype = false, device = false }
  like.shape, like.dtype, like.device = value.shape, value.dtype, value.device
  return (rawset(lazy:new(like), "_lazy_state", function() return state end))
end

--- Defers a call, or returns nil if it must run now: a view that may fail, or one of evaluated memory, which is free.
---@param call moth.Call
---@param tensors moth.Tensor[]
---@return any
local function defer(call, tensors)
  local base
  if may_alias(call) then
    base = call.op.is_builtin and moth.is_tensor(call[1]) and deferred(call[1])
    if not base or (call.op.name == "view" and not base.is_dense) then return nil end
  end
  local node = graph.node(call, value_of)
  if not node then return nil end
  local length, bytes, requires_grad = inheritance(tensors)
  node.no_grad = not requires_grad
  return tensor_for(#call.op.returns == 1 and node.results[1] or node.results, node, base, length, bytes)
end

local methods = {}

--- The plain tensor. The work is done in this wrapper's handler, below the modes, which have seen each op already.
---@param t moth.Tensor
---@return moth.Tensor
function methods.eval(t)
  local state = deferred(t)
  if state then
    state.wanted = true
    moth.detach(t)
    force({ t }) -- if a mode has kept that call from this wrapper
  end
  return lazy:unwrap(t)
end

---@param t moth.Tensor
---@return boolean
function methods.requires_grad(t)
  local state = deferred(t)
  if state then return state.requires_grad end
  return lazy:unwrap(t):requires_grad()
end

---@param t moth.Tensor
---@param wanted boolean?
---@return moth.Tensor t
function methods.requires_grad_(t, wanted)
  t:eval():requires_grad_(wanted)
  return t
end

---@param t moth.Tensor
function methods.backward(t, gradient, options)
  t:eval():backward(lazy:is(gradient) and gradient:eval() or gradient, options)
end

--- The version counter, which evaluation alone does not advance.
---@param t moth.Tensor
---@return integer
function methods.version(t)
  if deferred(t) then return 0 end
  return lazy:unwrap(t):version() - (t._lazy_state and t._lazy_state().first_version or 0)
end

---@param t moth.Tensor
---@return boolean
function methods.is_contiguous(t)
  local state = deferred(t)
  return state and state.is_dense or t:eval():is_contiguous()
end

---@param t moth.Tensor
---@return integer[]
function methods.strides(t) return t:eval():strides() end

--- The work that reading the tensor would do.
---@param t moth.Tensor
---@return moth.Graph
function methods.graph(t)
  local state = deferred(t)
  return graph.of({ state and state.value or graph.snapshot(lazy:unwrap(t)) }):rewrite(function() end)
end

---@param t moth.Tensor
---@return string
function methods.__tostring(t) return "lazy " .. tostring(t:eval()) end

for name in ("eval requires_grad requires_grad_ backward version is_contiguous strides graph"):gmatch("%S+") do
  local method = methods[name] --[[@as function]]
  methods[name] = function(t, a, b)
    if not lazy:is(t) then moth.raise("%s: call it on a lazy tensor, with a colon", name) end
    return method(t, a, b)
  end
end

lazy = moth.wrapper({
  name = "lazy",
  tensors = false,
  methods = methods,
  fallback = function(_, call)
    local tensors, first = call:tensors(), call.op.name == "detach" and deferred(call[1])
    if (first and first.wanted) or call.op.tags.data_dependent or not are_plain(tensors) then return run_now(call) end
    if call.op.tags.composite and graph.has_parts(call) and not call.op:has_derivative() then
      return call:decompose()
    end
    limit_growth(tensors)
    return defer(call, tensors) or run_now(call)
  end,
})

return lazy
