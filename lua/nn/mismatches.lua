--- Collects what is wrong with a table of tensors that is to be loaded, so that one error can list it all.
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local tensor = require("moth.internal.tensor")

---@class moth.Mismatches
---@field missing string[]
---@field private state table<string, moth.Tensor>
---@field private taken table<string, true>
---@field private errs string[]
local Mismatches = {}
Mismatches.__index = Mismatches

---@param state any
---@return moth.Mismatches
function Mismatches.of(state)
  errors.check(errors.is_table(state), "load_state_dict", "the state", "a table of tensors by name", state)
  return setmetatable({ state = state, taken = {}, missing = {}, errs = {} }, Mismatches)
end

---@param name string
---@param format string
function Mismatches:add(name, format, ...) table.insert(self.errs, name .. " " .. format:format(...)) end

--- The tensor of that name, if it is there and has the shape.
---@param name string
---@param shape integer[]
---@return moth.Tensor?
function Mismatches:take(name, shape)
  local value, wanted = self.state[name], table.concat(shape, ", ")
  self.taken[name] = true
  if value == nil then
    table.insert(self.missing, name)
  elseif not tensor.is_tensor(value) then
    self:add(name, "must be a tensor, got %s", errors.show(value))
  elseif tensor.is_freed(value) or tensor.is(value, "revoked", "load_state_dict") then
    self:add(name, "was freed")
  elseif table.concat(value:shape(), ", ") ~= wanted then
    self:add(name, "must have the shape {%s}, got {%s}", wanted, table.concat(value:shape(), ", "))
  elseif value:device() == "meta" then
    self:add(name, "is on meta, so it has no elements")
  else
    return value
  end
end

--- Raises if anything was wrong. Names that are missing, or that were not taken, count only if `strict`.
---@param strict boolean
---@return string[] missing
---@return string[] unexpected
function Mismatches:finish(strict)
  local unexpected, lines = {}, self.errs
  for name in entries(self.state) do
    if not self.taken[name] then unexpected[#unexpected + 1] = tostring(name) end
  end
  table.sort(unexpected)
  if strict and self.missing[1] then lines[#lines + 1] = "missing: " .. table.concat(self.missing, ", ") end
  if strict and unexpected[1] then lines[#lines + 1] = "unexpected: " .. table.concat(unexpected, ", ") end
  if lines[1] then
    errors.raise("load_state_dict: the state does not fit, so nothing was loaded\n  %s", table.concat(lines, "\n  "))
  end
  return self.missing, unexpected
end

return Mismatches
