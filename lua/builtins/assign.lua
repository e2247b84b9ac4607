--- The composites that replace the elements which an index or a mask selects, each with its in-place form.
local common = require("moth.builtins.support.common")
local errors = require("moth.internal.errors")
local kits = require("moth.builtins.support.kits")
local moth = require("moth")
local size_math = require("moth.builtins.support.size_math")

jit.off(true, true)

local shape_of, raise = common.shape_of, errors.raise

local builtins = {} ---@type table<string, moth.Builtin>

---@param name string
---@param arguments string those after the first
---@param composite fun(in_place: boolean, x: moth.Tensor, ...: any): moth.Tensor
local function with_in_place(name, arguments, composite)
  for _, suffix in ipairs({ "", "_" }) do
    local tensor = suffix == "_" and "Tensor(a!)" or "Tensor"
    builtins[name .. suffix] = {
      schema = ("(%s x, %s) -> %s"):format(tensor, arguments, tensor),
      tags = "autocast_widest",
      composite = function(...) return composite(suffix == "_", ...) end,
      named = kits.same_names,
      lacks = "nested flops",
    }
  end
end

--- Writes `values` to the slices at `index` along `dim`. A 0-d tensor is computed out of place and copied.
local function put_along(in_place, x, dim, index, values)
  if x:ndim() == 0 then
    local written = x:view({ 1 }):index_put({ index }, values):view({})
    return in_place and x:copy_(written) or written
  end
  local indices = { index:flatten() }
  for _ = 2, common.resolve(dim, x:ndim()) do
    table.insert(indices, 1, false)
  end
  return (in_place and moth.index_put_ or moth.index_put)(x, indices, values)
end

with_in_place("index_copy", "dim dim, Tensor index, Tensor source", function(in_place, x, dim, index, source)
  common.infer("index_add", x, dim, index, source)
  return put_along(in_place, x, dim, index, source)
end)

with_in_place("index_fill", "dim dim, Tensor index, Tensor|Scalar value", function(in_place, x, dim, index, value)
  common.infer("index_select", x, dim, index)
  if not moth.is_tensor(value) then return put_along(in_place, x, dim, index, value) end
  if value:ndim() > 0 then
    raise("the value must be a number or a 0-d tensor, got %s; use index_copy", shape_of(value))
  end
  return put_along(in_place, x, dim, index, common.narrowed(value, x:dtype()))
end)

--- The running count of the mask is the index into the source. A zero before the source serves where that is 0.
with_in_place("masked_scatter", "Tensor mask, Tensor source", function(in_place, x, mask, source)
  if mask:dtype() ~= "bool" then raise("'mask' must be bool, got %s", mask:dtype()) end
  common.check_same_dtype(x, source)
  local shape = common.broadcast(x, mask)
  if in_place and not size_math.same_shape(shape, x:shape()) then
    raise("a mask of %s does not broadcast to %s", shape_of(mask), shape_of(x))
  end
  local counts = mask:expand(shape):flatten():cumsum(1)
  counts:slice(1, -1):le(source:numel()):assert_all("the mask selects more elements than the source has")
  local written = moth.where(mask, source:flatten():pad({ 1, 0 }):index_select(1, counts + 1):view(shape), x)
  return in_place and x:copy_(written) or written
end)
builtins.masked_scatter.named = function(call, x, of) return kits.naming.unify(call, x, of(call[2])) end

return builtins
