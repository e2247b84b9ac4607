--- The ops that treat each element of a row alike, and so run once, on the packed values.
local moth = require("moth")
local packed = require("moth.wrappers.nested.packed")

jit.off(true, true)

local Nested, make, refuse, show_shape = packed.key, packed.make, packed.refuse, packed.show_shape

local elements = {}

local NONE = {}

--- An operand, laid out to broadcast against the values of `x`. What it has for each row is repeated along that row.
---@param call moth.Call
---@param x moth.NestedTensor
---@param t moth.Tensor
---@return moth.Tensor
local function broadcast(call, x, t)
  if Nested:is(t) then return packed.matching(call, x, t) end
  local missing = x:ndim() - t:ndim()
  local fits = missing >= x._ragged or missing >= 0 and t:size(x._ragged - missing) == 1
  if not fits or missing == 0 and t:size(1) ~= 1 and t:size(1) ~= x:size(1) then
    local rule = "a plain tensor needs a size of 1 at the ragged dimension"
    call:error("cannot broadcast %s with %s%s", show_shape(x), show_shape(t), fits and "" or "; " .. rule)
  end
  if missing > 0 then return t end
  if t:size(1) == 1 then return t:select(1, 1) end
  return t:transpose(1, x._ragged):select(1, 1):index_select(x._ragged - 1, x._rows:owners(t:device()))
end

--- The rule of pointwise ops, and of losses and comparisons, which may reduce all the elements to one number.
---@type moth.NestedRule
function elements.pointwise(call, x)
  for i, arg in ipairs(call.op.tags.inplace and call.op.args or NONE) do
    if arg.written and moth.is_tensor(call[i]) and not Nested:is(call[i]) then
      refuse(call, "cannot write a nested tensor into a plain one")
    end
  end
  local function opened(t) return t == x and x.inner or broadcast(call, x, t) end
  local function closed(t) return t:ndim() == 0 and t or make(t, x._rows, x._ragged) end
  return moth.map(moth.map(call, opened):forward(), closed)
end

--- Runs an op whose first argument is `x`, and that reads its last `used` dimensions together.
---@param call moth.Call
---@param x moth.NestedTensor
---@param used integer
---@return moth.NestedTensor
function elements.on_last(call, x, used)
  for i = 2, call.n do
    if Nested:is(call[i]) then refuse(call, "'%s' cannot be nested", call.op.args[i].name) end
  end
  if x._ragged > x:ndim() - used then refuse(call, "it would act across the ragged dimension of %s", show_shape(x)) end
  return make(Nested:unwrap(call):forward(), x._rows, x._ragged)
end

return elements
