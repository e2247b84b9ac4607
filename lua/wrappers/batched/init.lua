--- The level behind `vmap`. Its tensors look like one example, and their `inner` is the batch: all the examples,
--- along a first dimension. A tensor that is not the level's is the same for every example.
local batch = require("moth.wrappers.batched.batch")
local loop = require("moth.wrappers.batched.loop")
local moth = require("moth")
local pointwise = require("moth.wrappers.batched.pointwise")

--- A rule gets a call that is valid for one example, and the description of that example's result. It may change the
--- call. It returns the batch of results or, leaving the call as it was, nil to have the op split.
---@alias moth.BatchingRule fun(level: moth.Level, call: moth.Call, out: any): any

---@class moth.Level: moth.Wrapper
---@field size integer how many examples there are

---@param op moth.Op
---@return moth.BatchingRule?
local function rule_of(op)
  if op.name:find("::", 1, true) or op.overload ~= "" and op.tags.composite then return nil end
  return require("moth.wrappers.batched.rules")[op.name] or op.tags.pointwise and pointwise.rule or nil
end

--- A wrapper with the method `with_inner` stays outside the level, and comes back to it with what it wraps.
---@param t moth.Tensor
---@param level moth.Level
---@return moth.Tensor
local function inside(t, level)
  if t.with_inner then return t:with_inner(inside(t.inner, level)) end
  return level:wrap(batch.of(level, t))
end

---@param level moth.Level
---@param call moth.Call
---@return any
local function pass_to_wrapper(level, call)
  batch.check_writes(level, call)
  return moth.with(level, call.forward, moth.map(call, function(t) return t.with_inner and inside(t, level) or t end))
end

--- Splitting an op would lose a derivative of its own.
---@param op moth.Op
---@return boolean
local function can_split(op) return op.tags.composite and not op:has_derivative() end

---@param level moth.Level
---@param call moth.Call
---@return any
local function answer(level, call)
  local op, is_batched, has_wrapper = call.op, false, false
  for _, t in ipairs(call:tensors()) do
    is_batched, has_wrapper = is_batched or level:is(t), has_wrapper or t.with_inner
  end
  local is_builtin = not op.name:find("::", 1, true)
  if not (is_batched or op.tags.random) then
    if is_builtin or op.tags.data_dependent or not can_split(op) then return call:forward() end
    return call:decompose() -- its parts may be random
  end
  if is_batched and has_wrapper then return pass_to_wrapper(level, call) end
  local rule = rule_of(op)
  local result = rule and rule(level, call, not batch.needs_elements(call) and call:infer())
  if result then return level:wrap(result) end
  if can_split(op) and (is_builtin or not op.tags.data_dependent) then return call:decompose() end
  return level:wrap(loop(level, call))
end

jit.off(answer)

---@param level moth.Level
---@param call moth.Call
---@return any
local function fallback(level, call)
  if pointwise.is_aligned(level, call) then return (level:wrap(level:unwrap(call):forward())) end
  return (answer(level, call))
end

local methods = {}

--- It would act on the batch, and give the gradient of every example to each.
function methods.backward() error("backward: it cannot run inside vmap; use moth.grad there", 2) end

local LEVEL = { name = "vmap", level = true, batch_dims = 1, fallback = fallback, methods = methods }

--- Makes a level. Its caller sets `size`.
---@return moth.Level
return function()
  return moth.wrapper(LEVEL) --[[@as moth.Level]]
end
