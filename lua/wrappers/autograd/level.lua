--- Levels, as in functorch: each call of `grad` or `jvp` makes a new wrapper, its **level**, which wraps the inputs and
--- records ops on them in nodes (see nodes.lua). The wrapped tensors may belong to outer levels, so transforms nest. An
--- **outer wrapper** has the method `with_inner`, as named tensors do, and always stays outside a level's wrapper.
--- tracked.lua has the level's tensors, and level_handler.lua records their ops.
local autograd = require("moth.wrappers.autograd")
local errors = require("moth.internal.errors")
local handle = require("moth.wrappers.autograd.level_handler")
local held = require("moth.internal.held")
local moth = require("moth")
local native = require("moth.internal.native")
local tensor = require("moth.internal.tensor")
local tracked = require("moth.wrappers.autograd.tracked")
local tree = require("moth.internal.tree")
local views = require("moth.wrappers.autograd.views")

local rebase = tracked.rebase

---@class moth.Level: moth.Wrapper
---@field serial integer
---@field recorder moth.Differentiator
---@field promoted table<integer, moth.Tensor>? see tracked.lua
---@field is_linear boolean? jvp is transposing a rule, which may not read or detach its gradient
---@field has_written boolean? the level has recorded an in-place op

local level = { inside = tracked.inside, borrow = tracked.borrow, unwrapped = tracked.unwrapped }

--- Flattens what `grad` or `jvp` differentiates by: a float tensor, or a tree with such leaves.
---@param caller string
---@param name string what errors call the value
---@param value any
---@return moth.Tensor[] leaves
---@return moth.Structure
function level.variables(caller, name, value)
  local leaves, structure = tree.arguments(caller, value, tree.is_variable)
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

--- The handler of `copy_`. An unmaterialised destination only captures the source, for `level.open`.
---@param key moth.Level
---@param call moth.Call
---@return any
local function copy(key, call)
  local sink = call[1]
  if not key:is(sink) or rawget(sink, "inner") then return handle(key, call) end
  rawset(sink, "_source", key.promoted and tracked.shadow(call[2], key) or call[2])
  return sink
end

--- Unwraps a tensor that is leaving the level, and also returns its history, if any. Another wrapper may hide a tensor
--- of the level, so any other tensor is copied into an unmaterialised one, which captures the hidden tensor.
---@param t moth.Tensor
---@param key moth.Level
---@return moth.Tensor
---@return any
function level.open(t, key)
  if not key:is(t) then
    local sink = key:new({ shape = t:shape(), dtype = t:dtype(), device = t:device() })
    t = rawget(sink:copy_(t), "_source")
  end
  if not key:is(t) then return t end
  if not rebase(key, t) then moth.raise("%s: a result " .. views.OUTDATED, key.name, key.name) end
  return t.inner, rawget(t, "_origin")
end

--- `moth.map`, which goes into compounds.
---@param value any
---@param fn fun(t: moth.Tensor): moth.Tensor
---@return any
function level.map(value, fn)
  return (moth.map(value, function(t) return held.map(t, fn) end))
end

--- Packs the values, with each tensor in them unwrapped from the level.
---@param key moth.Level
---@return { n: integer, [integer]: any }
function level.open_all(key, ...)
  return (level.map({ n = select("#", ...), ... }, function(t) return (level.inside(t, level.open, key)) end))
end

--- The level of a tensor that has an inner one; nil for any other value on which a level's method is called.
---@param t any
---@return moth.Level?
local function level_of(t)
  local key = moth.is_tensor(t) and rawget(t, "inner") and t._handlers.key --[[@as moth.Level]]
  return key and key.recorder and key or nil
end

local METHODS = {}

---@param t moth.Tensor
---@return boolean
function METHODS.requires_grad(t)
  local key = level_of(t)
  if not key then return (tensor.methods.requires_grad(t)) end
  return rebase(key, t) and rawget(t, "_origin") and true or t.inner:requires_grad()
end

--- The hook gets the gradient of the innermost `grad` that the tensor depends on.
---@param t moth.Tensor
---@param hook function
---@return moth.HookHandle
function METHODS.register_hook(t, hook)
  local key = level_of(t)
  if not key then return (tensor.methods.register_hook(t, hook)) end
  local history = not key.recorder.is_forward and rebase(key, t) and rawget(t, "_origin")
  if not history then return (t.inner:register_hook(hook)) end
  return (require("moth.internal.hooks")(history, "hooks", hook, "register_hook"))
end

---@param t moth.Tensor
---@return string
function METHODS.__tostring(t) return ("%s(%s)"):format(t._handlers.name, tostring(t.inner)) end

local OPS, serial = { copy_ = copy }, 0

--- `grad` works under an outer `no_grad`: grad mode is on for the function, and this mode turns it off below the level.
local OuterNoGrad =
  moth.mode({ name = "no_grad", fallback = function(_, call) return moth.no_grad(call.forward, call) end })
getmetatable(OuterNoGrad).keeps_scans = true -- see `scan.is_watched` in graph/scan/op.lua

---@param key moth.Level
---@return any ...
local function ended(key, ...)
  tracked.drop_shadows(key)
  return ...
end

--- Calls `fn(key, ...)` in a new level. The level is dormant: it gets only the calls that have one of its tensors.
---@param name string
---@param recorder moth.Differentiator
---@param fn fun(key: moth.Level, ...): ...
---@return any ...
function level.run(name, recorder, fn, ...)
  local key = moth.wrapper({ name = name, level = true, ops = OPS, fallback = handle, methods = METHODS })
  ---@cast key moth.Level
  serial = serial + 1
  key.recorder, key.serial = recorder, serial
  native.set_dormant(getmetatable(key).native, true)
  if moth.is_grad_enabled() then return ended(key, moth.with(key, fn, key, ...)) end
  return ended(key, moth.with(OuterNoGrad, moth.with, autograd, moth.with, key, fn, key, ...))
end

return level
