--- The fallback of a level (see level.lua): records each call on the level's tensors, and wraps its result.
local moth = require("moth")
local native = require("moth.internal.native")
local nodes = require("moth.wrappers.autograd.nodes")
local results = require("moth.internal.results")
local saved = require("moth.wrappers.autograd.saved")
local scope = require("moth.internal.scope")
local tensor = require("moth.internal.tensor")
local tracked = require("moth.wrappers.autograd.tracked")
local views = require("moth.wrappers.autograd.views")

local is_tensor, version_of = tensor.is_tensor, tensor.deep_version
local mark, rebase, rawget, rawset = tracked.mark, tracked.rebase, rawget, rawset

--- What makes the histories of a level's tensors, which are nodes in reverse mode and tangents in forward mode.
---@class moth.Differentiator
---@field save moth.Saver
---@field finish fun(key: moth.Level, node: moth.Node, call: moth.Call, result: any, outputs: moth.Tensor[]): any[]
---@field read fun(history: any, base: moth.Tensor, window: moth.Window): any see `views.read`
---@field write fun(history: any, base: moth.Tensor, written: any, view: moth.Tensor, window: moth.Window): any
---@field is_forward boolean?

local CAPTURED = "%s uses a tensor of '%s' that is not one of the op's Tensor arguments, so its derivative would be "
  .. "lost; pass it as an argument, or detach it"

--- Composites whose rules exist only to save memory in reverse mode. Forward mode takes less by decomposing them.
local DECOMPOSED_IN_JVP = { cdist = true }

---@param result any
---@param key moth.Level
---@return any
local function constants(result, key)
  return moth.map(result, function(t) return t:is_floating_point() and mark(key:wrap(t)) or t end)
end

--- What `history_of` finds out about a call.
---@alias moth.Survey { key: moth.Level, call: moth.Call, replaced: integer?, is_outranked: boolean? }

--- An argument's history. An outer wrapper must handle the call first.
---@param t moth.Tensor
---@param arg integer
---@param survey moth.Survey
---@return any
local function history_of(t, arg, survey)
  local key = survey.key
  if not key:is(t) then
    survey.is_outranked = survey.is_outranked or t.with_inner ~= nil
    return nil
  end
  if arg == survey.replaced then return nil end
  if not rebase(key, t) then survey.call:error("'%s' " .. views.OUTDATED, survey.call.op.args[arg].name, key.name) end
  return rawget(t, "_origin")
end

--- Runs a call as if its tensors were constants.
---@param key moth.Level
---@param call moth.Call
---@return any
local function run_unrecorded(key, call)
  local bases = {}
  for _, t in ipairs(call.op.written_args and nodes.write_targets(call) or bases) do
    local base = key:is(t) and (views.base_of(t) or t)
    if base and rebase(key, base) then table.insert(bases, base) end
  end
  local result = key:unwrap(call):forward()
  for _, base in ipairs(bases) do
    mark(base, rawget(base, "_origin"))
  end
  local source = call[1]
  if (call.op.gives_view or call.op.name == "detach") and key:is(source) and not rawget(source, "_borrowed") then
    moth.map(result, function(view)
      if not view:shares_storage(source) then return end
      rawset(views.base_of(source) or source, "_is_lent", true)
      if call.op.gives_view then native.mark_unrecorded(view) end
    end)
  end
  return result
end

--- Runs a call whose node has been started. Returns the result without the level, its outputs, and their histories.
---@param key moth.Level
---@param call moth.Call unwrapped
---@param node moth.Node
---@param unreturned moth.Tensor[]? further outputs
---@return any result
---@return moth.Tensor[] outputs
---@return any[] histories
local function run_recorded(key, call, node, unreturned)
  local result = call:forward()
  local outputs = nodes.outputs(result)
  for _, t in ipairs(outputs) do
    if key:is(t) then call:error(CAPTURED, "its composite", key.name) end
  end
  if unreturned then table.move(unreturned, 1, #unreturned, #outputs + 1, outputs) end
  if not (outputs[1] and node[nodes.EDGES]) then return result, outputs, {} end
  return result, outputs, key.recorder.finish(key, node, call, unreturned and outputs or result, outputs)
end

--- A call's result, in the level.
---@param key moth.Level
---@param call moth.Call
---@param result any
---@param outputs moth.Tensor[]
---@param histories any[]
---@param made table<moth.Tensor, moth.Tensor> the outputs that are in the level already, by their inner tensors
---@return any
local function wrapped(key, call, result, outputs, histories, made)
  local first = call[1]
  local is_of_borrowed = moth.is_tensor(first) and rawget(first, "_borrowed")
  for i, t in ipairs(outputs) do
    if not made[t] then
      made[t] = mark(key:wrap(t), histories[i])
      if is_of_borrowed and t:shares_storage(first) then rawset(made[t], "_borrowed", true) end
      tracked.note_links(made[t], call)
    end
  end
  return made[result] or moth.map(result, function(t) return made[t] or t end)
end

local handle

--- Checks that the level can record a write to `t`, and prepares it as record.lua does.
---@param key moth.Level
---@param call moth.Call
---@param t moth.Tensor of the level
---@return moth.Tensor? base
---@return moth.Window?
local function prepare_target(key, call, t)
  if rawget(t, "_borrowed") then
    call:error("cannot write to a tensor that '%s' was given, or to a view of one; clone it first", key.name)
  end
  local base = views.base_of(t)
  local window = base and rebase(key, base) and views.window(t, base)
  if not (base and window) then return nil end
  if not views.replaces(call.op) then
    mark(t, rawget(base, "_origin") and key.recorder.read(base._origin, base, window))
  end
  return base, window
end

--- Records an in-place call. A target that the op does not return, such as a running statistic, stays a constant.
---@param key moth.Level
---@param call moth.Call
---@param rules table<string, function>?
---@return any
local function record_write(key, call, rules)
  local targets, unreturned = nodes.write_targets(call)
  local is_statistic, bases, windows, made, outsider = {}, {}, {}, {}, nil
  for _, t in ipairs(rules and unreturned or {}) do
    is_statistic[t] = true
    if key:is(t) and rawget(t, "_origin") then
      call:error("it has no derivative for a tensor that it may write, such as a running statistic; leave those out")
    end
  end
  for _, t in ipairs(targets) do
    if key:is(t) and not is_statistic[t] then
      made[t.inner], bases[t], windows[t] = t, prepare_target(key, call, t)
    elseif not is_statistic[t] then
      outsider = t
    end
  end
  local survey = { key = key, call = call, replaced = bases[call[1]] and views.replaces(call.op) and 1 or nil }
  local node, mask = nodes.linked(call, history_of, survey)
  if outsider and (node[nodes.EDGES] or survey.is_outranked) then
    tracked.promote(key, tracked.unwrapped(outsider))
    if not survey.is_outranked then return (handle(key, call)) end
  end
  if survey.is_outranked then return (tracked.lifted(key, call):forward()) end
  for _, t in ipairs(targets) do
    saved.preserve(rawget(t, "_base") or t, 0) -- the arguments of a checkpoint
  end
  local plain = key:unwrap(call)
  local save = key.recorder.is_forward and saved.unexposed or saved.of
  nodes.keep_arguments(node, call.op, plain, rules, mask, save, key.serial)
  for _, t in ipairs(key:unwrap(targets)) do
    tracked.preserve(key, t)
  end
  key.has_written = key.has_written or node[nodes.EDGES] ~= false
  local result, outputs, histories = run_recorded(key, plain, node, not rules and key:unwrap(unreturned) or nil)
  for i, inner in ipairs(outputs) do
    local t = made[inner]
    local base = t and bases[t]
    if t then tracked.renew(t, histories[i]) end
    if base then tracked.renew(base, key.recorder.write(rawget(base, "_origin"), base, histories[i], t, windows[t])) end
  end
  for _, t in ipairs(unreturned) do
    if is_statistic[t] and key:is(t) then mark(views.base_of(t) or t) end
  end
  return (wrapped(key, call, result, outputs, histories, made))
end

--- Records a call that writes no argument.
---@param key moth.Level
---@param call moth.Call
---@param rules table<string, function>?
---@return any
local function record(key, call, rules)
  local op, survey = call.op, { key = key, call = call }
  local node, mask = nodes.linked(call, history_of, survey)
  if survey.is_outranked then return (tracked.lifted(key, call):forward()) end
  local plain = key:unwrap(call)
  nodes.keep_arguments(node, op, plain, rules, mask, key.recorder.save, key.serial)
  local result, outputs, histories = run_recorded(key, plain, node)
  if not outputs[1] then return result end
  return (wrapped(key, call, result, outputs, histories, {}))
end

--- An argument without the level, and its history or false. Gives nil for a history that takes more work to find.
---@param value any
---@param handlers moth.HandlerTable of the level
---@return any
---@return any
local function opened(value, handlers)
  local own = type(value) == "table" and rawget(value, "_handlers")
  if not own then return value, false end
  if own ~= handlers and not value.with_inner then return value, false end
  if own ~= handlers then return value, nil end
  local inner = rawget(value, "inner")
  if not inner or version_of(inner) ~= rawget(value, "_version") then return value, nil end
  return inner, rawget(value, "_origin") or false
end

--- Records the usual call as `record` does, but without a loop, so that it is compiled. Returns nil for any other.
---@param key moth.Level
---@param call moth.Call that is simple; see `nodes.is_simple`
---@return moth.Tensor?
local function record_simply(key, call)
  local op, handlers = call.op, getmetatable(key)
  local a, of_a = opened(rawget(call, 1), handlers)
  local b, of_b = opened(rawget(call, 2), handlers)
  local c, of_c = opened(rawget(call, 3), handlers)
  if of_a == nil or of_b == nil or of_c == nil or not (of_a or of_b or of_c) or op.arg_count > 5 then return nil end
  local d, e = rawget(call, 4), rawget(call, 5)
  local plain = setmetatable({ a, b, c, d, e }, op) --[[@as moth.Call]]
  local result = plain:forward()
  if key:is(result) then call:error(CAPTURED, "its composite", key.name) end
  if not result:is_floating_point() then return result end
  local rest = op.arg_count == 5 and { false, false, false, d, e } or d
  local node = nodes.simple(op, key.recorder.save, key.serial, result, a, b, c, rest, of_a, of_b, of_c)
  local history = key.recorder.is_forward and key.recorder.finish(key, node, plain, result, { result })[1] or node
  local own = mark(key:wrap(result), history)
  if op.returns[1].view_of and rawget(call[1], "_borrowed") and result:shares_storage(a) then
    rawset(own, "_borrowed", true)
  end
  if is_tensor(a) then scope.note_link(own, call[1]) end
  if is_tensor(b) then scope.note_link(own, call[2]) end
  if is_tensor(c) then scope.note_link(own, call[3]) end
  return own
end

--- In forward mode, takes a view of a tensor that is being filled. Its tangent would be a copy, so that is put off
--- until it is used: the view has no version, and so is yet to be rebased. Returns nil for any other call.
---@param key moth.Level
---@param call moth.Call
---@return moth.Tensor?
local function view_of_buffer(key, call)
  local base = views.base_of(call[1]) or call[1]
  local history = key:is(base) and rawget(base, "_origin")
  if not (history and history.is_own and call.op.returns_tensor) or call.op:has_derivative() then return nil end
  local view = key:unwrap(call):forward()
  return view:shares_storage(base) and rawset(key:wrap(view), "_base", base) or nil
end

--- Whether a call has a tensor of an outer wrapper.
---@param call moth.Call
---@return boolean
local function has_outer_wrapper(call)
  for _, t in ipairs(call:tensors()) do
    if t.with_inner then return true end
  end
  return false
end

---@param key moth.Level
---@param call moth.Call
---@return any
function handle(key, call)
  if key.promoted then
    local shadowed = tracked.shadowed(key, call)
    if not shadowed then return (call:forward()) end
    call = shadowed
  end
  local op = call.op
  local tags, rules, stopped = op.tags, nodes.rules_of(op), not native.is_grad_enabled()
  local reads = tags.data_dependent and not (op.returns_tensor and not op.returns[1].view_of)
  if key.is_linear and (stopped or reads or rules == false) and not tags.factory then
    moth.raise("jvp: a derivative rule takes the values of its gradient by %s, so it has no transpose", op.name)
  end
  if stopped and rules ~= false and not tags.discrete and native.is_in_kernel() then
    for _, t in ipairs(call:tensors()) do
      if key:is(t) and rawget(t, "_origin") then call:error(CAPTURED, "a kernel", key.name) end
    end
  end
  if not stopped and rules == false and tags.factory then return constants(run_unrecorded(key, call), key) end
  if stopped or rules == false then return run_unrecorded(key, call) end
  local decomposes = not rules or key.recorder.is_forward and DECOMPOSED_IN_JVP[op.name] and not op:has_derivative()
  if decomposes and tags.composite and not has_outer_wrapper(call) then return call:decompose() end
  ---@cast rules table<string, function>?
  if op.written_args then return (record_write(key, call, rules)) end
  local result = key.recorder.is_forward and op.gives_view and op.tags.view and view_of_buffer(key, call)
    or rules and nodes.is_simple(op) and record_simply(key, call)
    or record(key, call, rules)
  if op.gives_view then results.set_base(op, result, call[1]) end -- that may be a shadow
  return result
end

return handle
