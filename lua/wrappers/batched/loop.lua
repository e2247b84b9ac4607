--- Batches any op, by calling it for each example and stacking the results.
local batch = require("moth.wrappers.batched.batch")
local moth = require("moth")

jit.off(true, true)

---@param value any
---@return string
local function describe(value)
  if moth.is_tensor(value) then return ("%s {%s}"):format(value:dtype(), table.concat(value:shape(), ", ")) end
  if type(value) == "table" and not getmetatable(value) then return ("a list of %d"):format(table.maxn(value)) end
  return type(value) == "number" and ("%.17g"):format(value) or tostring(value)
end

--- Joins what each example gave: tensors, lists of results, or a value that is the same for all.
---@param values any[]
---@param count integer
---@param call moth.Call
---@return any
local function joined(values, count, call)
  local first = values[1]
  local wanted = describe(first)
  for i = 2, count do
    if describe(values[i]) ~= wanted then
      call:error("vmap cannot stack %s from example 1 and %s from example %d", wanted, describe(values[i]), i)
    end
  end
  if moth.is_tensor(first) then return moth.stack(values, 1) end
  if type(first) ~= "table" or getmetatable(first) then return first end
  local list = {}
  for item = 1, table.maxn(first) do
    local column = {}
    for i = 1, count do
      column[i] = values[i][item]
    end
    list[item] = joined(column, count, call)
  end
  return list
end

--- An empty batch for each description.
---@param out any
---@return any
local function empty(out)
  if type(out) ~= "table" then return out end
  if out.shape then return moth.empty({ 0, unpack(out.shape) }, { dtype = out.dtype, device = out.device }) end
  for i = 1, table.maxn(out) do
    out[i] = empty(out[i])
  end
  return out
end

---@param level moth.BatchingLevel
---@param call moth.Call
---@return any
return function(level, call)
  batch.check_writes(level, call)
  for _, result in ipairs(call.op.returns) do
    if result.view_of and not result.written then
      call:error("vmap cannot stack views into a view; give the op a composite, and no derivative")
    end
  end
  if level.size == 0 then return empty(call:infer()) end
  local results = {}
  for i = 1, level.size do
    results[i] = moth.map(call, function(t) return level:is(t) and t.inner:select(1, i) or t end):forward()
  end
  return joined(results, level.size, call)
end
