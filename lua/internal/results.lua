--- What a script returns for an op: checked against the schema, and made distinct from the op's arguments.
local errors = require("moth.internal.errors")
local foreign = require("moth.internal.foreign")
local tensor = require("moth.internal.tensor")

local is_tensor, is_scalar, is_integer = tensor.is_tensor, errors.is_scalar, errors.is_integer

local results = {}

---@param value any
---@return boolean
local function is_string(value) return type(value) == "string" end

---@type table<string, fun(value: any, wanted: moth.Parameter): boolean>
local SUITS = {
  Tensor = function(value) return is_tensor(value) and not tensor.is_freed(value) end,
  Scalar = is_scalar,
  ["Tensor|Scalar"] = function(value) return is_tensor(value) or is_scalar(value) end,
  int = is_integer,
  float = function(value) return type(value) == "number" end,
  bool = function(value) return type(value) == "boolean" end,
  dim = function(value) return is_integer(value) or is_string(value) end,
  str = is_string,
  dtype = is_string,
  device = is_string,
  Generator = function(value) return foreign.generator_state(value) ~= nil end,
  Any = function() return true end,
  object = function(value, wanted) return foreign.class_of(value) == wanted.class end,
}

---@param value any
---@return string
local function show(value)
  if is_tensor(value) and tensor.is_freed(value) then return "a freed tensor" end
  return errors.show(value)
end

--- Says what is wrong with one result, if anything is.
---@param op moth.Op
---@param index integer
---@param value any
---@return string?
local function fault_in(op, index, value)
  local wanted, suits = op.returns[index], SUITS[op.returns[index].kind]
  if value == nil and wanted.optional then return nil end
  if not wanted.list then return not suits(value, wanted) and show(value) or nil end
  if not errors.is_table(value) then return show(value) end
  for i = 1, #value do
    local absent = value[i] == false and wanted.optional_items
    if not absent and not suits(value[i], wanted) then
      return ("a list whose item %d is %s"):format(i, show(value[i]))
    end
  end
end

--- Raises unless `result` is what the schema promises: one value, or a list of several.
---@param op moth.Op
---@param result any
---@param layer moth.Layer
---@param is_composite boolean
function results.check(op, result, layer, is_composite)
  local count, fault = #op.returns, nil
  if count == 1 then
    fault = fault_in(op, 1, result)
  elseif count > 1 and not errors.is_table(result) then
    fault = ("%s instead of a list of its %d results"):format(show(result), count)
  elseif count > 1 then
    fault = #result > count and ("%d results"):format(#result) or nil
    for i = 1, count do
      local wrong = fault_in(op, i, result[i])
      fault = fault or wrong and ("%s as result %d"):format(wrong, i)
    end
  end
  if not fault then return end
  local who = (layer.kind == "backend" and "its kernel for '%s'" or "the handler of '%s'"):format(layer.name)
  local promise = op.schema:match("%->%s*(.*)")
  errors.raise(
    "%s: %s returned %s, but the schema says %s",
    op.name,
    is_composite and "its composite" or who,
    fault,
    promise
  )
end

---@param call moth.Call
---@param result any
---@return boolean
function results.is_among(call, result)
  for _, t in ipairs(call:tensors()) do
    if t == result then return true end
  end
  return false
end

--- Only an in-place op returns its own argument, so where a script does, the caller gets a view of it. A wrapper
--- need not handle `view`, so its tensor is copied instead, unless autograd must see the step.
---@param t any
---@param layer moth.Layer|false whose handler returned it
---@return any
function results.distinct(t, layer)
  if not is_tensor(t) or tensor.is_freed(t) then return t end
  if rawget(t, "_layer") and (rawget(t, "_layer") == layer or not rawget(t, "_node")) then return tensor.alias(t) end
  return t:view(t:shape())
end

--- A kernel's results are new tensors, even where a script returns an argument or one that it keeps.
---@param value any a tensor, a list of them, or nil
---@return any
local function renew(value)
  if not errors.is_table(value) then return value and tensor.alias(value) end
  local renewed = {}
  for i, item in ipairs(value) do
    renewed[i] = renew(item)
  end
  return renewed
end

---@param op moth.Op
---@param result any
---@return any
function results.renew(op, result)
  if op.result_count == 1 then return op.returns[1].kind == "Tensor" and renew(result) or result end
  for i, each in ipairs(op.returns) do
    if each.kind == "Tensor" then result[i] = renew(result[i]) end
  end
  return result
end

return results
