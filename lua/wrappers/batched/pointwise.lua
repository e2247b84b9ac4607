--- Batches the ops that work element by element. Their operands are their first three arguments at most.
local batch = require("moth.wrappers.batched.batch")
local moth = require("moth")

local is_tensor = moth.is_tensor

local pointwise = {}

--- Whether the op is one of them.
---@type table<moth.Op, boolean>
local IS_POINTWISE = setmetatable({}, {
  __mode = "k",
  __index = function(known, op)
    known[op] = op.tags.pointwise == true and op.overload == "" and not op.name:find("::") and op.name ~= "fill_"
    return known[op]
  end,
})

--- Whether `operand` goes with the batch of `x` as it goes with each example.
---@param level moth.Level
---@param x moth.Tensor of the level
---@param operand any
---@return boolean
local function goes_with(level, x, operand)
  if not is_tensor(operand) then return true end
  if operand:dtype() ~= x:dtype() or operand:ndim() ~= x:ndim() or operand:numel() ~= x:numel() then return false end
  if x:ndim() == 0 then return level:is(operand) and operand:device() == x:device() end
  return operand:size(-1) == x:size(-1) and (level:is(operand) or not operand.inner)
end

--- The usual call, which needs only to be unwrapped. This has no loop, so that it is compiled with its caller.
---@param level moth.Level
---@param call moth.Call
---@return boolean
function pointwise.is_aligned(level, call)
  if not IS_POINTWISE[call.op] then return false end
  local a, b, c = call[1], call[2], call[3]
  if level:is(a) then return goes_with(level, a, b) and goes_with(level, a, c) end
  return not is_tensor(a) and level:is(b) and not is_tensor(c)
end

local MASKS = { condition = true, mask = true }
local COMPARISONS = { eq = true, ne = true, lt = true, le = true, gt = true, ge = true }

--- The float dtype in which an example's kernel reads a 0-d operand, if it is one. Integers are read whole.
---@param call moth.Call
---@param out moth.Description
---@return string?
local function dtype_read(call, out)
  local name = call.op.name:gsub("_$", "")
  if name == "copy" or name == "fill" then return nil end
  local dtype = call.op.tags.inplace and moth.op(name):infer(unpack(call, 1, call.n)).dtype or out.dtype
  if dtype == "bool" and call.n == 2 then dtype = moth.op("maximum"):infer(call[1], call[2]).dtype end
  if dtype:find("16") and not COMPARISONS[name] then return "float32" end
  return dtype:find("float") and dtype or nil
end

--- Whether the operands have several dtypes, and one is a batch of 0-d tensors.
---@param level moth.Level
---@param call moth.Call
---@return boolean
local function promotes_weakly(level, call)
  local dtype, is_mixed, is_weak = nil, false, false
  for i = 1, 3 do
    local t = call[i]
    if is_tensor(t) and not MASKS[call.op.args[i].name] then
      dtype = dtype or t:dtype()
      is_mixed, is_weak = is_mixed or t:dtype() ~= dtype, is_weak or t:ndim() == 0 and level:is(t)
    end
  end
  return is_mixed and is_weak
end

--- A 0-d tensor promotes weakly, and may be on the CPU beside another device's. A batch of them is 1-d and does
--- neither, so it is converted first.
---@type moth.BatchingRule
function pointwise.rule(level, call, out)
  batch.check_writes(level, call)
  local is_weak = promotes_weakly(level, call)
  local dtype = is_weak and dtype_read(call, out)
  for i = 1, math.min(call.n, 3) do
    local t, arg = call[i], call.op.args[i]
    call[i] = batch.aligned(level, t, #out.shape)
    if is_tensor(t) and t:ndim() == 0 and not arg.written then
      local wanted = not MASKS[arg.name] and dtype or t:dtype()
      if is_weak and not level:is(t) then call[i] = t:view({ 1 }) end
      if call[i]:ndim() > 0 and (wanted ~= t:dtype() or t:device() ~= out.device) then
        call[i] = call[i]:to(out.device, wanted)
      end
    end
  end
  if call.op.name == "fill_" and is_tensor(call[2]) then return call[1]:copy_(call[2]) end
  local result = call:forward()
  return is_weak and result:dtype() ~= out.dtype and result:to(out.dtype) or result
end

jit.off(pointwise.rule)

return pointwise
