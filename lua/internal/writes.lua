--- The arguments that an in-place op writes, on their way through a handler.
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local foreign = require("moth.internal.foreign")
local is_freed = require("moth.internal.tensor").is_freed

local writes = {}

--- Notes the arguments that an op writes, and their versions, before a handler can replace them.
---@param call moth.Call
---@param layer moth.Layer
---@return table
function writes.note(call, layer)
  local written = { versions = {}, mode = layer.kind == "mode" and layer.name }
  local only_reads = call.op.name == "batch_norm" and not call:arg("training") -- no schema can say that
  for _, i in ipairs(getmetatable(call).written_args) do
    local arg = call[i]
    written[i] = errors.is_table(arg) and { unpack(arg) } or arg
    for _, t in ipairs(errors.is_table(arg) and arg or { arg }) do
      if t and not only_reads then written.versions[t] = t:version() end
    end
  end
  call._written = written
  return written
end

--- Gives the caller its own arguments back, and counts a write that a script made without an op.
---@param op moth.Op
---@param written table
---@param result any
---@param by_script boolean
---@return any
function writes.restore(op, written, result, by_script)
  for t, version in entries(written.versions) do
    if by_script and not is_freed(t) and t:version() == version then foreign.mark_written(t) end
  end
  for index, i in entries(op.returned_args) do
    if #op.returns == 1 then return written[i] end
    result[index] = written[i]
  end
  return result
end

--- Raises if a mode is forwarding the call without the arguments that it was to write.
---@param call moth.Call
---@param written table
function writes.check_kept(call, written)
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

return writes
