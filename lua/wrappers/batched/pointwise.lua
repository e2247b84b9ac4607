--- The batching rule of pointwise ops, whose operands are among their first three arguments.
local batch = require("moth.wrappers.batched.batch")
local moth = require("moth")

local is_tensor = moth.is_tensor

local pointwise = {}

--- Whether `small` expands to the shape of `large`, from dimension `dim` back. Recursive, as a loop would keep the
--- handler from being compiled.
---@param small moth.Tensor
---@param large moth.Tensor
---@param dim integer negative
---@return boolean
local function expands(small, large, dim)
  if -dim > small:ndim() then return true end
  local size = small:size(dim) -- `rawequal` adds no guard for a trace's dynamic size
  if -dim > large:ndim() or not (rawequal(size, large:size(dim)) or rawequal(size, 1)) then return false end
  return (expands(small, large, dim - 1))
end

--- Whether two tensors need no promotion or transfer, and the second has the shape of the result.
---@param small moth.Tensor
---@param large moth.Tensor
---@return boolean
local function fits(small, large)
  return small:dtype() == large:dtype() and small:device() == large:device() and expands(small, large, -1)
end

--- The fast path for the usual calls, which need no shape inference. Returns nil for the others.
---@param level moth.BatchingLevel
---@param call moth.Call with a batched tensor
---@return moth.Tensor?
function pointwise.directly(level, call)
  local a, b, in_place = call[1], call[2], call.op.tags.inplace
  if is_tensor(call[3]) or in_place and not level:is(a) then return nil end
  local ndim = 0
  if is_tensor(a) and is_tensor(b) then
    local large = fits(b, a) and a or not in_place and fits(a, b) and b
    if not large or call.op.name == "fill_" then return nil end
    ndim = large:ndim()
  end
  call[1], call[2] = batch.aligned(level, a, ndim), batch.aligned(level, b, ndim)
  return (call:forward())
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
---@param level moth.BatchingLevel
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
function pointwise.rule(level, call)
  local out = call:infer()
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
