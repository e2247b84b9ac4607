--- Tensors whose ops are checked at once, and run, fused, only when a value is read.
--
-- A deferred op is a node over snapshots and other nodes' results, so no write can change what it will give. Writes
-- go to memory, which a tensor has once it is evaluated. A result and its deferred views must then share that memory,
-- so they form a family, which is evaluated together.
local moth = require("moth")

jit.off(true, true)

local graph, autograd = moth.graph, moth.key("autograd")

--- Deferred work is done early when a chain is this long, or holds this much of the tensors that it has read.
local LONGEST_CHAIN, MOST_BYTES, SHORT_CHAIN = 256, 2 ^ 28, 8

--- The views after which `view` cannot fail.
local KEEPS_DENSE = { view = true, reshape = true, squeeze = true, unsqueeze = true, detach = true, to = true }

--- What a deferred tensor is. It has `value` at first, and `tensor` instead once it is evaluated.
---@class moth.LazyState
---@field value moth.LazyValue?
---@field tensor moth.Tensor?
---@field first_version integer? of that tensor
---@field wanted boolean? by `eval`

---@class moth.LazyValue: moth.GraphValue
---@field family { count: integer, [integer]: moth.LazyState? }? weak: those that a script can reach
---@field length integer? of the longest chain that leads to it
---@field bytes number? of the snapshots along a chain
---@field is_dense boolean?
---@field is_read boolean? by a later node
---@field has_run boolean? on the way to another value, without being stored
---@field requires_grad boolean?

local WEAK = { __mode = "v" }

---@type moth.Wrapper
local lazy

--- Nil unless the tensor is still deferred. The state is behind a function, so that no scope searches its graph.
---@param t moth.Tensor
---@return moth.LazyState?
local function deferred(t)
  if not lazy:is(t) or t.inner or not t.state then return nil end
  local state = t.state()
  t.inner = state.tensor
  return not state.tensor and state or nil
end

--- The states to evaluate with `targets`: their families, and those on the way that would be dear to compute again.
---@param targets moth.LazyState[]
---@return moth.LazyState[]
local function with_companions(targets)
  local states, values, taken = {}, {}, {}
  local function take(value)
    for i = 1, taken[value.family] and 0 or value.family.count do
      local state = value.family[i]
      if state and state.value then
        states[#states + 1], values[#values + 1] = state, state.value
      end
    end
    taken[value.family] = true
  end
  for _, state in ipairs(targets) do
    take(state.value)
  end
  for _, node in ipairs(graph.of(values).nodes) do
    local is_cheap = node.no_grad and (node.op.tags.pointwise or node.op.tags.view) and not node.op.name:find("::")
    for _, value in ipairs(graph.values(node.results)) do
      ---@cast value moth.LazyValue
      if value.family and (value.has_run or not is_cheap) then take(value) end
      value.has_run = true
    end
  end
  return states
end

--- Each node has noted its own gradient state, which the present one must not override.
---@param targets moth.LazyState[]
local function evaluate(targets)
  local states, values, tensors = with_companions(targets), {}, {}
  for i, state in ipairs(states) do
    values[i] = state.value
    if state.value.requires_grad and not moth.is_grad_enabled() then return moth.with(autograd, evaluate, targets) end
  end
  local results, snapshots = graph.of(values):run({}), {}
  for i, value in ipairs(values) do
    tensors[i] = results[i]:keep()
    snapshots[i] = value.is_read and graph.snapshot(tensors[i]) or {}
  end
  for i, state in ipairs(states) do -- nothing can fail from here on
    local value = values[i]
    value.tensor, value.version, value.node, value.family = snapshots[i].tensor, snapshots[i].version, nil, nil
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
  moth.without(lazy, evaluate, targets) -- it is still included here if the call's tensor holds a higher one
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
  return call.op.returns[1].type:find("(", 1, true) ~= nil
end

--- No shape rule knows what another wrapper, or a sparse layout, makes of an op.
---@param call moth.Call
---@return boolean
local function has_only_plain_tensors(call)
  for _, t in ipairs(call:tensors()) do
    if not (deferred(t) or graph.is_plain(lazy:unwrap(t))) then return false end
  end
  return true
end

--- Whether running a call later gives the same as running it now.
---@param call moth.Call
---@return boolean
local function can_wait(call)
  local op = call.op
  if op.tags.random or op.tags.inplace or op.name == "assert_all" or not op.returns[1] then return false end
  for _, index in ipairs(op.name == "index" and call[2] or {}) do
    if index and index:dtype() == "bool" then return false end
  end
  for _, result in ipairs(op.returns) do
    if not result.type:find("^Tensor") or result.optional then return false end
  end
  for i, arg in ipairs(op.args) do
    if arg.type:find("^Any") or type(call[i]) == "userdata" then return false end
    if arg.type:find("^dim") and type(call[i]) == "string" then return false end
  end
  if not may_alias(call) then return true end
  local base = not op.name:find("::") and deferred(call[1]) -- a view of memory that exists costs nothing
  return base and (base.value.is_dense or op.name ~= "view") or false
end

--- Evaluates the arguments whose chains have grown too long or too heavy.
---@param call moth.Call
local function limit_growth(call)
  local overgrown = {}
  for _, t in ipairs(call:tensors()) do
    local state = deferred(t)
    local value = state and state.value
    if value and value.length >= (value.bytes > MOST_BYTES and SHORT_CHAIN or LONGEST_CHAIN) then
      overgrown[#overgrown + 1] = t
    end
  end
  force(overgrown)
end

---@param call moth.Call
---@return any
local function defer(call)
  local length, held, added, requires_grad = 0, 0, 0, false
  local ok, node = pcall(graph.node, call, function(t)
    local state = deferred(t)
    if not state then
      t = lazy:unwrap(t)
      added, requires_grad = added + t:numel() * t:element_size(), requires_grad or t:requires_grad()
      return graph.snapshot(t)
    end
    local value = assert(state.value)
    length, held = math.max(length, value.length), math.max(held, value.bytes)
    value.is_read, requires_grad = true, requires_grad or value.requires_grad or false
    return value
  end)
  if not ok then -- either the call is wrong, or its shapes cannot be told without its elements or its kernel
    local message = tostring(node):match(".*:%d+: (.*)") or ""
    return message:find("meta") and not message:find("different devices") and run_now(call) or error(node, 0)
  end
  node.no_grad = not (requires_grad and moth.is_grad_enabled())
  local base = may_alias(call) and node.args[1]
  local function tensor_for(value)
    if not graph.is_value(value) then
      local list = {}
      for i, each in ipairs(value) do
        list[i] = tensor_for(each)
      end
      return list
    end
    local state = { value = value }
    local family = base and base.family or setmetatable({ count = 0 }, WEAK)
    family[family.count + 1], family.count = state, family.count + 1
    value.family, value.length, value.bytes = family, length + 1, held + added
    value.is_dense = not base or call.op.name == "contiguous" or (base.is_dense and KEEPS_DENSE[call.op.name])
    value.requires_grad = not node.no_grad and call.op.name ~= "detach" and value.dtype:find("float") ~= nil
    local like = { shape = value.shape, dtype = value.dtype, device = value.device }
    return lazy:new(like, { state = function() return state end })
  end
  return tensor_for(#call.op.returns == 1 and node.results[1] or node.results)
end

local methods = {}

--- The plain tensor. The work is done in this wrapper's handler, below the modes, which have seen each op already.
---@param t moth.Tensor
---@return moth.Tensor
function methods.eval(t)
  if not lazy:is(t) then error("eval: call it on a lazy tensor, with a colon", 2) end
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
  if state then return state.value.requires_grad or false end
  return t.inner:requires_grad()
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

--- Evaluation alone is no write.
---@param t moth.Tensor
---@return integer
function methods.version(t)
  if deferred(t) then return 0 end
  return t.inner:version() - (t.state and t.state().first_version or 0)
end

---@param t moth.Tensor
---@return boolean
function methods.is_contiguous(t)
  local state = deferred(t)
  return state and state.value.is_dense or t:eval():is_contiguous()
end

---@param t moth.Tensor
---@return integer[]
function methods.strides(t) return t:eval():strides() end

--- The work that reading the tensor would do.
---@param t moth.Tensor
---@return moth.Graph
function methods.graph(t)
  local state = deferred(t)
  return graph.of({ state and state.value or graph.snapshot(t.inner) }):rewrite(function() end)
end

---@param t moth.Tensor
---@return string
function methods.__tostring(t) return "lazy " .. tostring(t:eval()) end

lazy = moth.wrapper({
  name = "lazy",
  methods = methods,
  fallback = function(_, call)
    local first = call.op.name == "detach" and deferred(call[1])
    if (first and first.wanted) or call.op.tags.data_dependent or not has_only_plain_tensors(call) then
      return run_now(call)
    end
    if graph.has_parts(call) and not call.op:has_derivative() then return call:decompose() end
    limit_growth(call)
    return (can_wait(call) and defer or run_now)(call)
  end,
})

return lazy
