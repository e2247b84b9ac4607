--- The level behind `vmap`. Its tensors look like one example, and their `inner` is the batch: all the examples,
--- along a first dimension. A tensor that is not the level's is the same for every example.
local batch = require("moth.wrappers.batched.batch")
local loop = require("moth.wrappers.batched.loop")
local moth = require("moth")
local pointwise = require("moth.wrappers.batched.pointwise")
local rules = require("moth.wrappers.batched.rules")

local is_tensor = moth.is_tensor

--- A rule returns the batch of results, and may modify the call. To have the op decomposed, it returns nil and leaves
--- the call alone. A call that is wrong for one example may be valid for a batch, so a rule begins with `call:infer()`,
--- unless it has checked the arguments itself.
---@alias moth.BatchingRule fun(level: moth.BatchingLevel, call: moth.Call): any

---@class moth.BatchingLevel: moth.Wrapper
---@field size integer how many examples there are

--- Wraps `t` in the level, but inside any wrappers that have the method `with_inner`, which always stay outermost.
---@param t moth.Tensor
---@param level moth.BatchingLevel
---@return moth.Tensor
local function inside(t, level)
  if t.with_inner then return t:with_inner(inside(batch.inner_of(t), level)) end
  return level:wrap(batch.of(level, t))
end

---@param level moth.BatchingLevel
---@param call moth.Call
---@return any
local function pass_to_wrapper(level, call)
  if call.op.name ~= "batch_norm" or call:arg("training") then batch.check_writes(level, call) end
  return moth.with(level, call.forward, moth.map(call, function(t) return t.with_inner and inside(t, level) or t end))
end

--- Whether any tensor is the level's, and whether any is of a wrapper that stays outside.
---@param level moth.BatchingLevel
---@param call moth.Call
---@return boolean, any
local function survey(level, call)
  local is_batched, has_wrapper = false, false
  for _, t in ipairs(call:tensors()) do
    is_batched, has_wrapper = is_batched or level:is(t), has_wrapper or t.with_inner
  end
  return is_batched, has_wrapper
end

jit.off(survey)

--- `survey` for up to three tensors, without a loop, so that the handler is compiled.
---@return boolean, any
local function survey_small(level, a, b, c)
  return level:is(a) or level:is(b) or level:is(c),
    is_tensor(a) and a.with_inner or is_tensor(b) and b.with_inner or is_tensor(c) and c.with_inner
end

--- The level is active for its whole block, so it also gets calls without batched tensors, and batches the random ones.
---@param level moth.BatchingLevel
---@param call moth.Call
---@return any
local function fallback(level, call)
  local op = call.op
  local is_batched, has_wrapper
  if not op.many_tensors then
    is_batched, has_wrapper = survey_small(level, call[1], call[2], call[3])
  else
    is_batched, has_wrapper = survey(level, call)
  end
  local is_shared = not (is_batched or op.tags.random)
  if is_shared and (op.is_builtin or has_wrapper) then return (call:forward()) end
  if has_wrapper then return (pass_to_wrapper(level, call)) end
  local rule, is_from_library = op:rule("vmap")
  if is_from_library and not is_shared then return (level:wrap(rules.from_library(rule, level, call))) end
  rule = not is_shared and (rule or rules.default(op))
  local result = rule == pointwise.rule and pointwise.directly(level, call) or rule and rule(level, call)
  if result then return (level:wrap(result)) end
  -- A user's op is decomposed even without a batched tensor, as it may call random ops. That would lose a derivative.
  local can_decompose = op.tags.composite and not op:has_derivative()
  if can_decompose and (op.is_builtin or not op.tags.data_dependent) then return (call:decompose()) end
  if is_shared then return (call:forward()) end
  return (level:wrap(loop(level, call)))
end

local methods = {}

--- A backward pass would act on the batch, and give each example the gradients of all.
function methods.backward() moth.raise("backward: it cannot run inside vmap; use moth.grad there") end

local LEVEL = { name = "vmap", level = true, batch_dims = 1, fallback = fallback, methods = methods }

local batched = {}

--- Makes a level. Its caller sets `size`.
---@return moth.BatchingLevel
function batched.new()
  return moth.wrapper(LEVEL) --[[@as moth.BatchingLevel]]
end

--- Finds the batched tensor that another wrapper hides in a result. Only that wrapper knows it, so `t` is copied into
--- an unmaterialised tensor of the level, whose handler captures the source.
---@param level moth.BatchingLevel
---@param t moth.Tensor
---@return moth.Tensor?
function batched.unwrapped(level, t)
  local sink, source = level:new({ shape = t:shape(), dtype = t:dtype(), device = t:device() }), nil
  local function copy(_, call)
    if call[1] ~= sink then return fallback(level, call) end
    source = call[2]
    return sink
  end
  level:update({ ops = { copy_ = copy } })
  moth.with(level, moth.copy_, sink, t)
  return source
end

return batched
