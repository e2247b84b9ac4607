--- The tensors of a level (see level.lua), and how they follow writes. Each has these fields:
---
---     _origin    its history, or nil for a constant
---     _version   the version of its elements when `_origin` was set
---     _is_lent   true if `detach` or a view under `no_grad` may write its elements, which is not recorded
---     _borrowed  true if the elements are the caller's, which the function may not write
---
--- A function may write a tensor of the level into one that is not, such as a result of `zeros`. The base of that one
--- is then **promoted**: it gets a **shadow**, a tensor of the level that stands for it from then on. A level that has
--- promoted a tensor is no longer dormant, as any call may have that one or a view of it.
local entries = require("moth.internal.entries")
local metadata = require("moth.wrappers.autograd.metadata")
local moth = require("moth")
local native = require("moth.internal.native")
local saved = require("moth.wrappers.autograd.saved")
local scope = require("moth.internal.scope")
local tensor = require("moth.internal.tensor")
local views = require("moth.wrappers.autograd.views")

local version_of, storage_of, rawget, rawset = tensor.deep_version, tensor.storage_of, rawget, rawset

local inspect, state, ASK_LINEAGE = native.inspect, native.state, native.constants.ASK_LINEAGE

local tracked = {}

--- A number for a tensor's storage and lineage; see Note [Lineages] in src/core/tensor.h.
---@param t moth.Tensor
---@return number
local function lineage_of(t) return storage_of(t) + inspect(state, t._handle, ASK_LINEAGE) % 509 / 512 end

--- The tensor that an outer wrapper wraps.
---@param t moth.Tensor
---@return moth.Tensor
function tracked.inner_of(t)
  if not t.inner then moth.raise("a tensor that has with_inner needs an inner one; use wrap") end
  return t.inner
end

--- A tensor without its outer wrappers.
---@param t moth.Tensor
---@return moth.Tensor
function tracked.unwrapped(t) return t.with_inner and tracked.unwrapped(tracked.inner_of(t)) or t end

--- Applies `fn(t, a, b)` to the tensor inside any outer wrappers, and wraps the result in them again.
---@param t moth.Tensor
---@param fn function
---@return moth.Tensor
function tracked.inside(t, fn, a, b)
  if t.with_inner then return t:with_inner(tracked.inside(tracked.inner_of(t), fn, a, b)) end
  return fn(t, a, b)
end

--- Gives a tensor of a level its history, as of its present elements.
---@param t moth.Tensor
---@param history any
---@return moth.Tensor t
function tracked.mark(t, history)
  rawset(t, "_origin", history or nil)
  rawset(t, "_version", version_of(t.inner))
  return t
end

local mark = tracked.mark

--- As `mark`, for a tensor that is older than its history, which a scope must then spare.
---@param t moth.Tensor
---@param history any
function tracked.renew(t, history) scope.note_holder(mark(t, history)) end

--- Tells `moth.scope` that a new tensor's history may hold a call's tensors.
---@param t moth.Tensor
---@param call moth.Call
function tracked.note_links(t, call)
  for _, input in ipairs(scope.is_open and call:tensors() or {}) do
    scope.note_link(t, input)
  end
end

--- Wraps one of the caller's tensors in the level, without copying it.
---@param t moth.Tensor
---@param key moth.Level
---@param history any unless it is a constant
---@return moth.Tensor
function tracked.borrow(t, key, history) return (rawset(mark(key:wrap(t), history), "_borrowed", true)) end

--- Brings a tensor's history up to date. Returns false if its elements have changed in a way that the level has not
--- followed. For a constant, that matters only if the level has recorded a write, which may have reached it.
---@param key moth.Level
---@param t moth.Tensor
---@return boolean
function tracked.rebase(key, t)
  if version_of(rawget(t, "inner") or key:unwrap(t)) == rawget(t, "_version") then return true end
  local base = views.base_of(t)
  if not base and rawget(t, "_is_lent") then return mark(t, rawget(t, "_origin")) and true end
  if not base then return not (rawget(t, "_origin") or key.has_written) end
  if not tracked.rebase(key, base) then return false end
  local history = rawget(base, "_origin")
  local window = history and views.window(t, base)
  if history and not window then return false end
  tracked.renew(t, window and key.recorder.read(history, base, window))
  return true
end

---@param base moth.Tensor
---@param key moth.Level
---@return moth.Tensor?
local function shadow_of(base, key) return rawget(base, "_shadows") and base._shadows[key] end

--- The base of a tensor, or else the tensor; but the promoted one in place of an outer level's shadow.
---@param t moth.Tensor
---@return moth.Tensor
local function real_base(t)
  local base = views.base_of(t) or t
  return rawget(base, "_is_shadow") and base.inner or base
end

--- Copies what the level has saved of a tensor's storage, before a write to it. An outer level may have promoted it.
---@param key moth.Level
---@param t moth.Tensor without the level
function tracked.preserve(key, t)
  local base = real_base(t)
  saved.preserve(base, key.serial)
  if rawget(t, "_base") then saved.preserve(t._base, key.serial) end -- that one may have been freed
  for _, shadow in entries(rawget(base, "_shadows") or {}) do
    saved.preserve(shadow, key.serial)
  end
end

--- Promotes the base of a tensor that is not of the level.
---@param key moth.Level
---@param t moth.Tensor
function tracked.promote(key, t)
  local base = real_base(t)
  if key:is(t) or shadow_of(base, key) then return end
  if not metadata.is_ordinary(base) then -- its views need not share its storage, or even exist yet
    local text = "cannot write a tensor of '%s' into one of '%s'; make that one from it, as with zeros_like"
    moth.raise(text, key.name, base._handlers.name)
  end
  local shadows = rawget(base, "_shadows") or {}
  shadows[key] = rawset(mark(key:wrap(base)), "_is_shadow", true)
  scope.note_holder(rawset(base, "_shadows", shadows))
  key.promoted = key.promoted or setmetatable({}, { __mode = "v" })
  key.promoted[lineage_of(base)] = base
  native.set_dormant(getmetatable(key).native, false)
end

--- The tensor of the level that stands for `t`, if its base has been promoted; else `t`.
---@param t moth.Tensor
---@param key moth.Level
---@return moth.Tensor
function tracked.shadow(t, key)
  local promoted = not key:is(t) and key.promoted[lineage_of(t)]
  if not promoted or tensor.is_freed(promoted) then return t end
  if t.with_inner then return (tracked.inside(t, tracked.shadow, key)) end
  local base = real_base(t)
  local shadow = shadow_of(base, key)
  if not shadow then moth.raise("a tensor " .. views.OUTDATED, key.name) end
  return base == t and shadow or rawset(key:wrap(t), "_base", shadow) -- it has no version, and so is yet to be rebased
end

--- A call with shadows in place of the promoted tensors; nil if it then has no tensor of the level.
---@param key moth.Level
---@param call moth.Call
---@return moth.Call?
function tracked.shadowed(key, call)
  local is_involved = false
  local shadowed = moth.map(call, function(t)
    local own = tracked.shadow(t, key)
    is_involved = is_involved or own ~= t or key:is(t)
    return own
  end)
  return is_involved and shadowed or nil
end

---@param t moth.Tensor
---@param key moth.Level
---@return moth.Tensor
local function lifted_one(t, key)
  t = key.promoted and tracked.shadow(t, key) or t
  return key:is(t) and t or tracked.borrow(t, key)
end

--- A copy of the call, in which the tensors inside outer wrappers are of the level.
---@param key moth.Level
---@param call moth.Call
---@return moth.Call
function tracked.lifted(key, call)
  return moth.map(call, function(t) return t.with_inner and tracked.inside(t, lifted_one, key) or t end)
end

--- Lets the promoted tensors outlive a level without its graph.
---@param key moth.Level
function tracked.drop_shadows(key)
  for _, base in entries(key.promoted or {}) do
    if rawget(base, "_shadows") then base._shadows[key] = nil end
  end
end

return tracked
