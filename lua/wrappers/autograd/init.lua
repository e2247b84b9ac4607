--- Reverse-mode autograd, as in PyTorch: `requires_grad_`, `.grad` and `backward`. The dispatch key `autograd` handles
--- each call with a tensor that requires grad, and records the call in a node, PyTorch's `grad_fn`. A wrapper is "above
--- autograd" if its key is dispatched first, so that autograd sees only the wrapper's `inner` tensor.
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local native = require("moth.internal.native")
local keys = require("moth.internal.keys")
local handler_tables = require("moth.internal.handler_tables")
local moth = require("moth")
local ops = require("moth.internal.ops")
local scope = require("moth.internal.scope")
local tensor = require("moth.internal.tensor")

local autograd, NONE = keys.autograd, {}
local SEVERAL = "%s: a '%s' tensor holds several; call it on one of those, or on a plain result"
local is_tensor, methods, rawget, rawset = tensor.is_tensor, tensor.methods, rawget, rawset

--- Loads the code that records, which a program without gradients never needs.
---@type moth.Handler
local function load_and_record(self, call)
  local handle = require("moth.wrappers.autograd.record").handle
  autograd:update({ fallback = handle })
  return (handle(self, call))
end

autograd:update({ fallback = load_and_record })

--- An op's derivative rules by argument name, for a script with its own autograd. Returns false if the op's results
--- never depend on its arguments' values, and nil if the op has no derivative.
---@param op moth.Op
---@return table<string, function>|false|nil
function autograd.rules_of(_, op)
  errors.check(ops.is_op(op), "rules_of", "the argument", "an op, such as call.op", op)
  local rules, copy = require("moth.wrappers.autograd.nodes").rules_of(op), {}
  for name, rule in entries(rules or copy) do
    copy[name] = rule
  end
  return rules and copy
end

--- Makes each node that is recorded while `key` is active store its script line, for `differentiating`.
---@param key moth.Key
function autograd.record_sources(_, key)
  local handlers = handler_tables.of(key)
  errors.check(handlers, "record_sources", "the argument", "a mode or a wrapper", key)
  require("moth.wrappers.autograd.nodes").add_source_reader(assert(handlers))
end

--- The op whose derivative is being computed in this coroutine, if there is one, and the line that called it.
---@return string? name
---@return string? source
function autograd.differentiating()
  local pass = require("moth.wrappers.autograd.walk").running()
  if pass then return getmetatable(pass.node).name, pass.node.source end
end

--- Calls `check` on each gradient that the op being differentiated propagates, with the name of its argument.
---@param check fun(gradient: moth.Tensor, name: string)
function autograd.watch_gradients(_, check)
  errors.check(errors.is_callable(check), "watch_gradients", "the argument", "a function", check)
  local pass = require("moth.wrappers.autograd.walk").running()
  if not pass then errors.raise("watch_gradients: no op is being differentiated") end
  pass.check = check
end

--- The inner tensor of a wrapper above autograd; nil for any other tensor. Raises for a tensor of a transform, since
--- `grad` would not see a backward pass, and `vmap`'s examples would be mixed by one.
---@param t moth.Tensor
---@param caller string
---@return moth.Tensor?
local function inner_of(t, caller)
  if not tensor.is(t, "above_autograd", caller) then return nil end
  local handlers, inner = assert(t._handlers), rawget(t, "inner")
  if handlers.tensors then errors.raise(SEVERAL, caller, handlers.name) end
  local hides_examples = caller == "backward" and inner and inner:ndim() ~= t:ndim()
  if handlers.kind == "level" and caller ~= "grad" and (handlers.key.recorder or hides_examples) then
    errors.raise("%s: it cannot run on a tensor of '%s'; use moth.grad here, or call it outside", caller, handlers.name)
  end
  return inner or errors.raise("%s: this '%s' tensor has no inner one to act on", caller, handlers.name)
end

--- The tensor that autograd sees.
---@param t moth.Tensor
---@param caller string
---@return moth.Tensor
local function unwrapped(t, caller)
  local inner = inner_of(t, caller)
  return inner and unwrapped(inner, caller) or t
end

--- The history of a tensor that autograd sees, if it has one.
---@param t moth.Tensor
---@param caller string
---@return moth.Node?
local function history_of(t, caller)
  local record = tensor.is(t, "outdated", caller) and require("moth.wrappers.autograd.record")
  if record and not record.rebase(t) then errors.raise("%s: the tensor %s", caller, record.OUTDATED) end
  return rawget(t, "_node") or nil
end

--- The float tensors that a tensor holds, if its wrapper declares them; see internal/held.lua.
---@param t any
---@return moth.Tensor[]?
local function float_parts(t)
  if not (is_tensor(t) and rawget(t, "_handlers") and t._handlers.tensors) then return nil end
  local floats = {}
  for _, part in ipairs((require("moth.internal.held").parts(t))) do
    floats[#floats + 1] = part:is_floating_point() and part or nil
  end
  return floats
end

---@param parts moth.Tensor[]
---@param test fun(t: moth.Tensor): any
---@return boolean
local function has_any(parts, test)
  for _, part in ipairs(parts) do
    if test(part) then return true end
  end
  return false
end

local function requires_grad(t) return t:requires_grad() end

local function grad_of(t) return t.grad end

local function grad_or_zeros(t) return t:is_floating_point() and (t.grad or t:zeros_like()) or t end

--- Makes a tensor a leaf whose gradient `backward` computes or, with false, stops that.
---@param t moth.Tensor
---@param wanted boolean?
---@return moth.Tensor t
function methods.requires_grad_(t, wanted)
  errors.check(wanted == nil or type(wanted) == "boolean", "requires_grad_", "the argument", "true or false", wanted)
  local parts = float_parts(t)
  for _, part in ipairs(parts or NONE) do
    part:requires_grad_(wanted)
  end
  if parts then return t end
  local target = unwrapped(t, "requires_grad_")
  local node = history_of(target, "requires_grad_")
  if wanted == false and node then
    if not node.leaf then errors.raise("requires_grad_: only a leaf can stop requiring grad; use detach") end
    node.leaf = nil
    rawset(target, "_hooks", node.hooks)
    rawset(target, "_node", nil)
    native.mark_grad(native.state, target._handle, false, false)
  elseif wanted ~= false and not node then
    if not target:is_floating_point() then
      errors.raise("requires_grad_: needs a float dtype, got %s", target:dtype())
    end
    rawset(target, "_node", { leaf = target, hooks = rawget(target, "_hooks") })
    rawset(target, "_base", nil)
    native.mark_grad(native.state, target._handle, true, false)
    keys.lift_holders(target)
  end
  return t
end

---@param t moth.Tensor
---@return boolean
function methods.requires_grad(t)
  local parts = float_parts(t)
  if parts then return has_any(parts, requires_grad) end
  if tensor.is(t, "above_autograd", "requires_grad") and rawget(t, "inner") then return t.inner:requires_grad() end
  if tensor.is(t, "outdated", "requires_grad") and not require("moth.wrappers.autograd.record").rebase(t) then
    return true
  end
  return rawget(t, "_node") and true or false
end

--- Calls `hook(gradient)` in each backward pass, once the tensor's gradient is complete. It may return another.
---@param t moth.Tensor
---@param hook fun(gradient: moth.Tensor): moth.Tensor?
---@return moth.HookHandle
function methods.register_hook(t, hook)
  local inner = tensor.is(t, "above_autograd", "register_hook") and rawget(t, "inner")
  if float_parts(t) then errors.raise(SEVERAL, "register_hook", t._handlers.name) end
  if inner then return (inner:register_hook(require("moth.wrappers.autograd.hook_inside")(t, hook))) end
  tensor.notify("on_unrepeatable", t, "registers a hook; do that outside")
  local node = history_of(t, "register_hook") or errors.raise("register_hook: the tensor does not require grad")
  return (require("moth.internal.hooks")(node, "hooks", hook, "register_hook"))
end

--- Makes `backward` add to `.grad` of a tensor that is not a leaf.
---@param t moth.Tensor
---@return moth.Tensor t
function methods.retain_grad(t)
  local target = unwrapped(t, "retain_grad")
  local node = history_of(target, "retain_grad") or errors.raise("retain_grad: the tensor does not require grad")
  if not node.leaf then node.retained = target end
  return t
end

---@param t moth.Tensor
---@param gradient any
---@param caller string
---@return moth.Tensor gradient without the wrappers that `gradient_of` puts around one
local function checked_gradient(t, gradient, caller)
  errors.check(is_tensor(gradient), caller, "the gradient", "a tensor", gradient)
  while gradient.with_inner and gradient.inner and not t.with_inner do
    gradient = gradient.inner
  end
  if tensor.describe(gradient) ~= tensor.describe(t) then
    errors.raise("%s: the gradient must be %s, got %s", caller, tensor.describe(t), tensor.describe(gradient))
  end
  return gradient
end

--- Whether a wrapper tensor has no inner tensor for autograd to see, like a lazy one that has not been evaluated.
---@param t moth.Tensor
---@return boolean
local function is_unmaterialised(t)
  if not tensor.is(t, "above_autograd", "grad") then return false end
  return not rawget(t, "inner") or is_unmaterialised(t.inner)
end

--- The `.grad` of a tensor, wrapped as the tensor is if its wrapper changes the shape or adds names.
---@param t moth.Tensor
---@return moth.Tensor?
local function gradient_of(t)
  local inner = inner_of(t, "grad")
  if not inner then return rawget(t, "_grad") end
  local gradient = gradient_of(inner)
  if gradient and t.with_inner then return t:with_inner(gradient) end
  return t._handlers.batch_dims > 0 and t._handlers.key:wrap(gradient) or gradient
end

tensor.properties.grad = {
  get = function(t)
    local parts = float_parts(t)
    if parts then return has_any(parts, grad_of) and require("moth.internal.held").map(t, grad_or_zeros) or nil end
    tensor.notify("on_grad", t)
    return not is_unmaterialised(t) and gradient_of(t) or nil
  end,
  set = function(t, gradient)
    local parts = float_parts(t)
    if parts then
      local given = gradient == nil and NONE or t._handlers.key:is(gradient) and float_parts(gradient)
      errors.check(given, "grad", "the gradient", ("a '%s' tensor"):format(t._handlers.name), gradient)
      for i, part in ipairs(parts) do
        part.grad = assert(given)[i]
      end
      return
    end
    if gradient == nil and is_unmaterialised(t) then return end
    t = unwrapped(t, "grad")
    tensor.notify("on_grad", t, true)
    if gradient ~= nil then
      gradient = checked_gradient(t, gradient, "grad")
      scope.note_holder(t)
      native.inspect(native.state, gradient._handle, native.constants.ASK_WANTED)
    elseif rawget(t, "_node") and t._node.leaf and not rawget(t, "_handlers") then
      scope.drop_holder(t)
    end
    rawset(t, "_grad", gradient)
  end,
}

--- Adds to `.grad` of each leaf the gradient of this tensor. Without `gradient`, the tensor has one element. The
--- graph is released, unless `retain_graph` is set.
---@param t moth.Tensor
---@param gradient moth.Tensor|table?
---@param options { retain_graph: boolean? }?
function methods.backward(t, gradient, options)
  if options == nil and errors.is_table(gradient) then
    gradient, options = nil, gradient
  end
  options = errors.options("backward", options, { retain_graph = "boolean" })
  local inner = inner_of(t, "backward")
  if inner then return inner:backward(gradient, options) end -- its wrapper may have a method of its own
  if not history_of(t, "backward") then
    tensor.notify("on_grad", t) -- a scan has a better reason to give
    errors.raise("backward: the tensor does not depend on any that requires grad")
  end
  if gradient ~= nil then
    gradient = unwrapped(checked_gradient(t, gradient, "backward"), "backward")
    gradient = moth.without(autograd, moth.clone, gradient) -- the caller may pass a .grad that this pass changes
  elseif t:numel() ~= 1 then
    local shape = table.concat(tensor.example_shape(t), ", ")
    errors.raise("backward: a tensor of {%s} needs a gradient; or sum it first", shape)
  end
  moth.without(autograd, require("moth.wrappers.autograd.backward"), t, gradient, options.retain_graph)
end

return autograd
