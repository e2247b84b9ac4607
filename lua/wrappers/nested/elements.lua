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

--- Also for a loss, or a comparison, that may give one number for all the elements.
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
local function on_last(call, x, used)
  for i = 2, call.n do
    if Nested:is(call[i]) then refuse(call, "'%s' cannot be nested", call.op.args[i].name) end
  end
  if x._ragged > x:ndim() - used then refuse(call, "it would act across the ragged dimension of %s", show_shape(x)) end
  return make(Nested:unwrap(call):forward(), x._rows, x._ragged)
end

---@type table<string, moth.NestedRule>
local rules = {}
elements.rules = rules

for name in
  ("mse_loss binary_cross_entropy_with_logits allclose assert_all max.other min.other adam_step_"):gmatch("%S+")
do
  rules[name] = elements.pointwise
end

local UNARY = "clone contiguous detach to bernoulli dropout one_hot embedding "
  .. "empty_like zeros_like ones_like full_like rand_like randn_like"
for name in UNARY:gmatch("%S+") do
  rules[name] = function(call, x) return on_last(call, x, 0) end
end

function rules.linear(call, x)
  if call[3] and call[3]:ndim() > 1 then refuse(call, "the bias must be a vector, got %s", show_shape(call[3])) end
  return on_last(call, x, 1)
end

function rules.layer_norm(call, x) return on_last(call, x, #call[2]) end
rules.rms_norm = rules.layer_norm

function rules.tril(call, x) return on_last(call, x, 2) end
rules.triu = rules.tril

function rules.pad(call, x) return on_last(call, x, math.ceil(#call[2] / 2)) end

--- The classes are dimension 2, so the values are a batch of one.
function rules.cross_entropy(call, x)
  local scores, target = call[1], call[2]
  local missing = scores:ndim() - target:ndim()
  if x ~= scores or not Nested:is(target) or x._ragged == 2 or target._ragged ~= x._ragged - missing then
    local wanted = "needs nested scores with the classes in dimension 2, as transpose(2, 3) gives, and a nested target"
    call:error("%s; got %s and %s", wanted, show_shape(scores), show_shape(target))
  end
  if Nested:is(call:arg("weight")) then refuse(call, "'weight' cannot be nested") end
  packed.check_lengths(call, x, target)
  local losses = moth.map(call, function(t) return Nested:is(t) and t.inner:unsqueeze(1) or t end):forward()
  return losses:ndim() == 0 and losses or make(losses:select(1, 1), x._rows, x._ragged - 1)
end

function rules.equal(call)
  local a, b = call[1], call[2]
  local alike = Nested:is(a) and Nested:is(b) and a._ragged == b._ragged and a._rows.signature == b._rows.signature
  return alike and a.inner:equal(b.inner)
end

return elements
