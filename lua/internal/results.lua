--- Checks what a handler returns against the op's schema.
local errors = require("moth.internal.errors")
local tensor = require("moth.internal.tensor")

local is_tensor = tensor.is_tensor

---@param value any
---@return boolean
local function is_scalar(value) return type(value) == "number" or type(value) == "boolean" end

---@param value any
---@return boolean
local function is_string(value) return type(value) == "string" end

---@param value any
---@return boolean
local function is_integer(value) return errors.is_whole(value, -2 ^ 53) end

---@type table<string, fun(value: any): boolean>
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
  Any = function() return true end,
}

---@param value any
---@return string
local function show(value) return is_tensor(value) and tensor.is_freed(value) and "a freed tensor" or errors.show(value) end

--- Says what is wrong with one result, if anything is.
---@param details moth.OpDetails
---@param index integer
---@param value any
---@return string?
local function fault_in(details, index, value)
  local wanted, suits = details.op.returns[index], SUITS[details.result_types[index]]
  if value == nil and wanted.optional then return nil end
  if not wanted.list then return not suits(value) and show(value) or nil end
  if not errors.is_table(value) then return show(value) end
  for i = 1, #value do
    local absent = value[i] == false and wanted.type:find("?[", 1, true)
    if not absent and not suits(value[i]) then return ("a list whose item %d is %s"):format(i, show(value[i])) end
  end
end

--- Raises unless `result` is what the schema promises: one value, or a list of several.
---@param details moth.OpDetails
---@param result any
---@param who string the script that returned it
return function(details, result, who)
  local op = details.op
  local count, fault = #op.returns, nil
  if count == 1 then
    fault = fault_in(details, 1, result)
  elseif count > 1 and not errors.is_table(result) then
    fault = ("%s instead of a list of its %d results"):format(show(result), count)
  elseif count > 1 then
    fault = #result > count and ("%d results"):format(#result) or nil
    for i = 1, count do
      local wrong = fault_in(details, i, result[i])
      fault = fault or wrong and ("%s as result %d"):format(wrong, i)
    end
  end
  if fault then
    errors.raise("%s: %s returned %s, but the schema says %s", op.name, who, fault, op.schema:match("%-> .*"))
  end
end
