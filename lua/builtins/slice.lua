--- The views of a part of a tensor.
local common = require("moth.builtins.support.common")
local kits = require("moth.builtins.support.kits")
local moth = require("moth")
local raise = require("moth.internal.errors").raise

jit.off(true, true)

local batch, naming, packed, dimensions = kits.batch, kits.naming, kits.packed, kits.dimensions
local blank = common.blank

local builtins = {} ---@type table<string, moth.Builtin>

--- The vmap rule of select and slice.
---@type moth.BatchingRule
local function cut(_, call)
  local x, dim = call[1], call[2]
  if not (batch.is_dim(x, dim) and math.abs(call[3]) <= x:size(dim)) then call:infer() end
  call[1], call[2] = x.inner, batch.dim(dim)
  return (call:forward())
end

---@param x moth.NestedTensor
---@param first integer
---@param last integer
---@return moth.Tensor
local function values_of_rows(x, first, last)
  local offsets = x._rows.offsets
  return x.inner:narrow(x._ragged - 1, offsets[first] + 1, offsets[last + 1] - offsets[first])
end

local function select_rows(call, x)
  local row = dimensions.position(call, call[3], x._rows.count)
  return values_of_rows(x, row, row)
end

local function without_dim(call, x) return naming.without(x, call[2]) end

builtins.select = {
  vjp = {
    x = function(grad, _, x, dim, index)
      local position = moth.full({ 1 }, index, { dtype = "int64", device = x:device() })
      return blank(grad, x):index_add(dim, position, grad:unsqueeze(dim))
    end,
  },
  add_vjp = function(total, grad, dim, index) total:select(dim, index):add_(grad) end,
  vmap = cut,
  named = without_dim,
  nested = function(call, x) return dimensions.pick(call, x, select_rows) end,
}

local function slice_rows(call, x)
  local count, first, last = x:size(1), call[3], call[4]
  if call[5] ~= 1 then
    call:error("rows can only be sliced with a step of 1, as a view; use index_select for a copy")
  end
  if first == 0 then call:error("indices start at 1, got 0") end
  first = math.min(math.max(first < 0 and first + count + 1 or first, 1), count + 1)
  last = math.max(math.min(last < 0 and last + count + 1 or last, count), first - 1)
  local lengths = {}
  for row = first, last do
    lengths[row - first + 1] = x._rows.lengths[row]
  end
  return packed.make(values_of_rows(x, first, last), kits.Rows.new(lengths), x._ragged)
end

local function positions(x, dim) return moth.range(1, x:size(dim), { device = x:device() }) end

builtins.slice = {
  vjp = {
    x = function(grad, _, x, dim, first, last, step)
      return blank(grad, x):index_add(dim, positions(x, dim):slice(1, first, last, step), grad)
    end,
  },
  add_vjp = function(total, grad, dim, first, last, step) total:slice(dim, first, last, step):add_(grad) end,
  vmap = cut,
  named = kits.same_names,
  nested = function(call, x) return dimensions.pick(call, x, slice_rows) end,
}

--- The entry of a composite of `select` or `slice`.
---@param arguments string
---@param composite function
---@return moth.Builtin
local function of_slices(arguments, composite)
  local schema = "(Tensor(a) x, " .. arguments
  local function nested(call, x) return dimensions.pick(call, x, kits.decomposed) end
  return { schema = schema, tags = "view", composite = composite, named = kits.same_names, nested = nested }
end

local function size_of(x, dim) return x:size(common.resolve(dim, x:ndim())) end

local function narrow(x, dim, start, length)
  local size = size_of(x, dim)
  local first = start < 0 and start + size + 1 or start
  if start == 0 then raise("indices start at 1, got 0") end
  if first < 1 or length < 0 or first + length - 1 > size then
    raise("%.0f elements from %.0f do not fit a dimension of size %.0f", length, start, size)
  end
  return x:slice(dim, first, first + length - 1)
end

builtins.narrow = of_slices("dim dim, int start, int length) -> Tensor(a)", narrow)

--- Limits the number of views, of which an empty or a meta tensor could ask for more than fit in memory.
local function check_parts(count)
  if count > 2 ^ 24 then raise("it would make %.0f tensors, and one call makes at most 2^24", count) end
  return count
end

local function split_by_sizes(x, sizes, dim)
  local parts, first, size = {}, 1, size_of(x, dim)
  for i, length in ipairs(sizes) do
    parts[i], first = narrow(x, dim, first, length), first + length
  end
  if first - 1 ~= size then raise("the sizes add up to %.0f, but the dimension has %.0f", first - 1, size) end
  return parts
end

local function split(x, length, dim)
  local sizes, size = {}, size_of(x, dim)
  if length < math.min(size, 1) then raise("the size of a part must be at least 1, got %.0f", length) end
  check_parts(math.ceil(size / math.max(length, 1)))
  for first = 1, math.max(size, 1), math.max(length, 1) do
    sizes[#sizes + 1] = math.min(length, size - first + 1)
  end
  return split_by_sizes(x, sizes, dim)
end

local function chunk(x, chunks, dim)
  if chunks < 1 then raise("the number of chunks must be at least 1, got %.0f", chunks) end
  return split(x, math.ceil(size_of(x, dim) / chunks), dim)
end

builtins.split = of_slices("int split_size, dim dim=1) -> Tensor(a)[]", split)
builtins["split.sizes"] = of_slices("int[] split_size, dim dim=1) -> Tensor(a)[]", split_by_sizes)
builtins.chunk = of_slices("int chunks, dim dim=1) -> Tensor(a)[]", chunk)

local function unbind(x, dim)
  local parts = {}
  for i = 1, check_parts(size_of(x, dim)) do
    parts[i] = x:select(dim, i)
  end
  return parts
end

builtins.unbind = of_slices("dim dim=1) -> Tensor(a)[]", unbind)
builtins.unbind.named = without_dim

common.compile(cut, positions)

return builtins
