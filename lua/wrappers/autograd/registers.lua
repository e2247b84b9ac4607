--- Reference counts for the gradients of a backward pass, so that they cost the collector nothing. A **register** is a
--- tensor object that is used again and again, and holds one reference to a C tensor. Rules run in the **scratch
--- scope**, which is cleared after each node. So a gradient is freed as soon as it has been used, and compiled code
--- makes no Lua object for it. No script may get a register, or run in that scope.
local entries = require("moth.internal.entries")
local native = require("moth.internal.native")
local scope = require("moth.internal.scope")
local tensor = require("moth.internal.tensor")

local assign, state, rawget, rawset = native.assign, native.state, rawget, rawset

local registers = {}

local MOST_SPARE = 256

--- A register's field `_user` is the number of the pass that uses it, or 0.
---@type table<moth.Tensor, true>
local all = setmetatable({}, { __mode = "k" })
local spare, spare_count = {}, 0

--- A register with the C tensor of `t`, which is plain.
---@param t moth.Tensor
---@param user integer
---@return moth.Tensor
function registers.holding(t, user)
  local register = spare[spare_count]
  if register then
    spare[spare_count], spare_count = false, spare_count - 1
  else
    register = scope.keep(native.alias(t))
    all[register] = true
  end
  assign(state, register._handle, t._handle)
  return (rawset(register, "_user", user))
end

---@param t moth.Tensor
---@return boolean
function registers.is(t) return rawget(t, "_user") ~= nil end

--- Drops a register's reference.
---@param t moth.Tensor
function registers.drop(t)
  rawset(t, "_user", 0)
  if spare_count < MOST_SPARE then
    assign(state, t._handle, 0)
    spare[spare_count + 1], spare_count = t, spare_count + 1
  else
    native.free(t._handle)
  end
end

--- Drops all the registers of a pass that has failed.
---@param user integer
function registers.drop_all(user)
  for register in entries(all) do
    if rawget(register, "_user") == user then registers.drop(register) end
  end
end

--- Whether a register has the only reference to its storage, and is contiguous.
---@param t moth.Tensor
---@return boolean
function registers.is_alone(t) return (tensor.is(t, "alone", "backward")) end

--- An ordinary tensor in place of a register, which is dropped.
---@param t moth.Tensor
---@return moth.Tensor
function registers.released(t)
  local ordinary = native.alias(t)
  registers.drop(t)
  return ordinary
end

--- Makes a register an ordinary tensor for good, as something else may have come to hold it.
---@param t moth.Tensor
function registers.retire(t) rawset(t, "_user", nil) end

return registers
