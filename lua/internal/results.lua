--- Keeps a Lua handler's results and written arguments to the rules of src/core/protocol.h, where that takes a tensor's
--- or a call's Lua object.
local errors = require("moth.internal.errors")
local tensor = require("moth.internal.tensor")

local results = {}

---@param call moth.Call
---@param result any
---@return boolean
function results.is_among(call, result)
  for _, t in ipairs(call:tensors()) do
    if t == result then return true end
  end
  return false
end

--- Replaces an argument that a handler returned by a view of it, since only an in-place op may return its argument. A
--- wrapper need not handle `view`, so its tensor is aliased instead, unless autograd must record the step.
---@param t any
---@param handlers moth.HandlerTable|false whose handler returned it
---@return any
function results.distinct(t, handlers)
  if not tensor.is_tensor(t) or tensor.is_freed(t) then return t end
  if rawget(t, "_handlers") and (rawget(t, "_handlers") == handlers or not rawget(t, "_node")) then
    return tensor.alias(t)
  end
  return t:view(t:shape())
end

--- Gives a base to the views that a wrapper has made of its own tensor; see Note [Bases] in tensor.lua. A view whose op
--- has been given another derivative gets none, as following a write through it would bypass that.
---@param op moth.Op
---@param view any
---@param source any
function results.set_base(op, view, source)
  if errors.is_table(view) then
    for _, each in ipairs(view) do
      results.set_base(op, each, source)
    end
    return
  end
  local handlers = tensor.is_tensor(view) and not rawget(view, "_base") and rawget(view, "_handlers")
  if not handlers or not tensor.is_tensor(source) or handlers ~= rawget(source, "_handlers") then return end
  if tensor.is_freed(view) or tensor.is_freed(source) or op:has_derivative() then return end
  if tensor.storage_of(view) == tensor.storage_of(source) then
    rawset(view, "_base", rawget(source, "_base") or source)
  end
end

---@param value any a tensor, a list of them, or nil
local function renew(value)
  if not errors.is_table(value) then return value and tensor.alias(value) end
  local renewed = {}
  for i, item in ipairs(value) do
    renewed[i] = renew(item)
  end
  return renewed
end

--- Makes a kernel's results new tensor objects, even where it has returned an argument or a tensor that it keeps.
---@param op moth.Op
---@param result any
---@return any
function results.renew(op, result)
  for i, each in ipairs(op.returns) do
    if each.kind == "Tensor" and not op.returned_args[i] then
      if op.result_count == 1 then return (renew(result)) end
      result[i] = renew(result[i])
    end
  end
  return result
end

--- Saves the arguments that an op writes, by position, before a handler can replace them.
---@param call moth.Call
---@param handlers moth.HandlerTable
---@return table
function results.save_written(call, handlers)
  local written = { mode = handlers.kind == "mode" and handlers.name }
  for _, i in ipairs(getmetatable(call).written_args) do
    written[i] = errors.is_table(call[i]) and { unpack(call[i]) } or call[i]
  end
  call._written = written
  return written
end

--- Raises if a mode is forwarding the call without the arguments that it was to write.
---@param call moth.Call
---@param written table
function results.check_written(call, written)
  for _, i in ipairs(getmetatable(call).written_args) do
    local now, before = call[i], written[i]
    local same = rawequal(now, before)
    if errors.is_table(before) and errors.is_table(now) then
      same = #now == #before
      for k = 1, #before do
        same = same and rawequal(now[k], before[k])
      end
    end
    if not same then
      call:error("the mode '%s' replaced '%s', so the write to it would be lost", written.mode, call.op.args[i].name)
    end
  end
end

return results
