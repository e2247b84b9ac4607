--- tensordot, as one matrix product.
local common = require("moth.builtins.support.common")
local errors = require("moth.internal.errors")

jit.off(true, true)

local product, raise = common.product, errors.raise

local builtins = {} ---@type table<string, moth.Builtin>

local WANTED = "a count, or two lists of as many dimensions"

--- The dimensions of each factor that `dims` pairs up.
---@param dims any a count of the last dimensions of `a` and the first of `b`, or a list for each
---@return integer[]
---@return integer[]
local function paired(dims, a, b)
  if errors.is_integer(dims) then
    local of_a, of_b, most = {}, {}, math.min(a:ndim(), b:ndim())
    if dims < 0 or dims > most then raise("dims must be from 0 to %d, got %s", most, errors.show(dims)) end
    for i = 1, tonumber(dims) do
      of_a[i], of_b[i] = i - tonumber(dims) - 1, i
    end
    return of_a, of_b
  end
  local is_pair = errors.is_table(dims) and #dims == 2 and errors.is_table(dims[1]) and errors.is_table(dims[2])
  errors.check(is_pair and #dims[1] == #dims[2], "tensordot", "dims", WANTED, dims)
  return dims[1], dims[2]
end

--- A factor as a matrix with a column for each term of the sums. Also returns the sizes of its rows and of its columns.
local function as_matrix(t, dims)
  local last = {}
  for i = 1, #dims do
    last[i] = i - #dims - 1
  end
  t = t:movedim(dims, last)
  if #dims > t:ndim() then raise("a 0-d tensor has no dimension to sum over") end
  local shape, count = t:shape(), t:ndim() - #dims
  local kept, summed = { unpack(shape, 1, count) }, { unpack(shape, count + 1) }
  return t:reshape({ product(kept), product(summed) }), kept, summed
end

builtins.tensordot = {
  schema = "(Tensor a, Tensor b, Any dims=None) -> Tensor",
  tags = "autocast_low",
  flops = "decompose",
  lacks = "named nested",
}

function builtins.tensordot.composite(a, b, dims)
  local of_a, of_b = paired(dims == nil and 2 or dims, a, b)
  local left, shape, summed = as_matrix(a, of_a)
  local right, rest, others = as_matrix(b, of_b)
  for i, size in ipairs(summed) do
    if size ~= others[i] then
      local message = "dimension %d of %s does not match dimension %d of %s"
      raise(
        message,
        common.resolve(of_a[i], a:ndim()),
        common.shape_of(a),
        common.resolve(of_b[i], b:ndim()),
        common.shape_of(b)
      )
    end
  end
  return left:matmul(right:t()):view(table.move(rest, 1, #rest, #shape + 1, shape))
end

return builtins
