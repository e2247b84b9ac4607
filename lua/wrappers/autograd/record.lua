--- How the key `autograd` records: it makes a node for each call (see nodes.lua), and stores a result's history in the
--- field `_node`. A tensor is **outdated** if a write through another view of its storage has been recorded since its
--- history was set. C sends any call with such a tensor here, where the tensor is rebased (see views.lua).
local blocks = require("moth.internal.blocks")
local errors = require("moth.internal.errors")
local keys = require("moth.internal.keys")
local native = require("moth.internal.native")
local nodes = require("moth.wrappers.autograd.nodes")
local results = require("moth.internal.results")
local saved = require("moth.wrappers.autograd.saved")
local scope = require("moth.internal.scope")
local tensor = require("moth.internal.tensor")
local views = require("moth.wrappers.autograd.views")

local is, is_tensor, rawget, rawset = tensor.is, tensor.is_tensor, rawget, rawset
local mark_grad, note_link, state = native.mark_grad, scope.note_link, native.state

local OBSERVED, DECOMPOSED = native.constants.HANDLER_SCRIPT, native.constants.HANDLER_FALLTHROUGH

local record = { OUTDATED = views.OUTDATED:format("autograd") }

--- Gives a tensor that is older than `history` that history, or none.
---@param t moth.Tensor
---@param history moth.Node?
---@param is_written boolean the other views of its storage become outdated
local function renew(t, history, is_written)
  local before = rawget(t, "_node")
  if before and history and before.retained == t then
    before.retained, history.retained = nil, t
  end
  rawset(t, "_node", history)
  mark_grad(state, t._handle, history ~= nil, is_written)
  scope.note_holder(t)
end

--- Brings a tensor's history up to date. Returns false if that cannot be done.
---@param t moth.Tensor
---@return boolean
function record.rebase(t)
  if not is(t, "outdated", "autograd") then return true end
  local base = views.base_of(t)
  if not base then return false end
  local window = not is(t, "unrecorded", "autograd") and record.rebase(base) and views.window(t, base)
  if window then renew(t, rawget(base, "_node") and views.read(base._node, base, window) or nil, false) end
  return window and true or false
end

--- Records a call that has run; see `tensor.observe`.
---@param op moth.Op
---@param result moth.Tensor
function tensor.observe(op, result, a, b, c, rest)
  local of_a = type(a) == "table" and rawget(a, "_node")
  local of_b = type(b) == "table" and rawget(b, "_node")
  local of_c = type(c) == "table" and rawget(c, "_node")
  rawset(result, "_node", nodes.simple(op, saved.unexposed, 0, result, a, b, c, rest, of_a, of_b, of_c))
  if not scope.is_open then return end
  if is_tensor(a) then note_link(result, a) end
  if is_tensor(b) then note_link(result, b) end
  if is_tensor(c) then note_link(result, c) end
end

---@param t moth.Tensor
---@param arg integer
---@param found { outdated: integer?, replaced: integer? } positions in the call
---@return moth.Node?
local function history_of(t, arg, found)
  if arg == found.replaced then return nil end
  if not record.rebase(t) then found.outdated = arg end
  return rawget(t, "_node") or nil
end

--- Whether `t` is a leaf, or a view of one.
---@param t moth.Tensor
---@return boolean
local function is_of_leaf(t)
  local node = rawget(views.base_of(t) or t, "_node")
  return node and (node.leaf or node.is_of_leaf) and true or false
end

--- Checks that a write to `t` can be recorded. If `t` is a view, returns its base and window, and rebases it, so that
--- its gradient goes straight to the base's.
---@param call moth.Call
---@param t moth.Tensor
---@return moth.Tensor? base
---@return moth.Window?
local function prepare_target(call, t)
  if is_of_leaf(t) then
    call:error("cannot write to a leaf that requires grad, or to a view of one; use moth.no_grad")
  elseif is(t, "unrecorded", call.op.name) then
    call:error("cannot write to a view that was made under no_grad, of a tensor that requires grad; use moth.no_grad")
  end
  local base = views.base_of(t)
  local window = base and record.rebase(base) and views.window(t, base)
  if not (base and window) then return nil end
  if not views.replaces(call.op) then
    renew(t, rawget(base, "_node") and views.read(base._node, base, window) or nil, false)
  end
  return base, window
end

---@param call moth.Call
---@param found { outdated: integer? }
local function check_current(call, found)
  if found.outdated then call:error("'%s' %s", call.op.args[found.outdated].name, record.OUTDATED) end
end

--- Gives the tensors that a call has made their history.
---@param call moth.Call
---@param t moth.Tensor
---@param history moth.Node
local function attach(call, t, history)
  rawset(t, "_node", history)
  mark_grad(state, t._handle, true, false)
  if not scope.is_open then return end
  for _, input in ipairs(call:tensors()) do
    note_link(t, input)
  end
end

--- Records an in-place call. A target that is not returned, such as a running statistic, has no gradient. If such a
--- target requires grad, or the op has no rules, it gets a history without rules, so that a gradient through it raises.
---@param call moth.Call
---@param rules table<string, function>?
---@return any
local function record_write(call, rules)
  local targets, unreturned = nodes.write_targets(call)
  local bases, windows, found = {}, {}, {}
  for _, t in ipairs(targets) do
    bases[t], windows[t] = prepare_target(call, t)
  end
  local is_view = bases[call[1]] ~= nil
  found.replaced = is_view and views.replaces(call.op) and 1 or nil
  local node, mask = nodes.linked(call, history_of, found)
  if targets[1] then check_current(call, found) end
  if not (node[nodes.EDGES] or is_view and rawget(bases[call[1]], "_node")) then return (call:forward()) end
  for _, t in ipairs(unreturned) do
    if rawget(t, "_node") then rules = nil end
  end
  nodes.keep_arguments(node, call.op, call, rules, mask, saved.of, 0)
  for _, t in ipairs(targets) do
    local base = rawget(t, "_base") or t
    -- The copies are recorded, and so a checkpoint that has one as its argument records again as it did at first.
    if saved.has_cells(base) then blocks.with(keys.autograd, saved.preserve, base, 0) end
  end
  local result = call:forward()
  local outputs = nodes.outputs(result)
  for _, t in ipairs(not rules and unreturned or {}) do
    outputs[#outputs + 1] = t
  end
  nodes.keep_result(node, rules and result or outputs, saved.of, 0)
  for _, t in ipairs(targets) do
    windows[t] = windows[t] or false
  end
  for i, t in ipairs(outputs) do
    local history, base, window = nodes.output(node, i), bases[t], windows[t]
    if window == nil then
      attach(call, t, history)
    else
      renew(t, history, true)
    end
    if base and window then
      local written = node[nodes.EDGES] and history or nil
      renew(base, views.write(rawget(base, "_node") or nil, base, written, t, window), false)
    end
  end
  return result
end

--- Whether the op could be observed from now on: see `tensor.observe`.
---@param op moth.Op
---@return boolean
local function is_observable(op)
  for i = 3, op.is_plain and op.arg_count or 0 do
    if op.args[i].list then return false end -- the FFI entry may take a number for it
  end
  return (nodes.is_simple(op))
end

--- The fallback of the key.
---@param call moth.Call
---@return any
function record.handle(_, call)
  local op = call.op
  local rules = nodes.rules_of(op)
  if rules == false then return call:forward() end
  if not rules and op.tags.composite then
    if op.is_builtin and not op.written_args then native.observe(op.id, DECOMPOSED) end
    return (call:decompose())
  end
  if op.written_args then return (record_write(call, rules)) end
  if rules and not op.many_tensors and is_observable(op) then native.observe(op.id, OBSERVED) end
  local found = {}
  local node, mask = nodes.linked(call, history_of, found)
  if not (node[nodes.EDGES] or found.outdated) then return (call:forward()) end
  nodes.keep_arguments(node, op, call, rules, mask, saved.of, 0)
  local result = call:forward()
  if op.returns_tensor and (rawget(result, "_node") or results.is_among(call, result)) then
    result = tensor.alias(result)
  end
  local outputs = nodes.outputs(result)
  if not (outputs[1] and op.returns[1]) then return result end -- a handler may return what its schema does not
  check_current(call, found)
  nodes.keep_result(node, errors.is_table(result) and { unpack(result, 1, table.maxn(result)) } or result, saved.of, 0)
  local viewed = call[op.returns[1].view_of]
  for i, t in ipairs(outputs) do
    local history = nodes.output(node, i)
    if is_tensor(viewed) and t:shares_storage(viewed) and is_of_leaf(viewed) then history.is_of_leaf = true end
    if getmetatable(node).is_from_library then rawset(t, "_base", nil) end
    attach(call, t, history)
  end
  return result
end

return record
