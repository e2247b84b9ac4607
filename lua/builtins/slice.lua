--- The views of a part of a tensor.
local common = require("moth.builtins.support.common")
local kits = require("moth.builtins.support.kits")
local moth = require("moth")
local raise = require("moth.internal.errors").raise
local size_math = require("moth.builtins.support.size_math")

jit.off(true, true)

local batch, naming, packed, dimensions = kits.batch, kits.naming, kits.packed, kits.dimensions

local builtins = {} ---@type table<string, moth.Builtin>

--- The vmap rule of select and slice.
---@type moth.BatchingRule
local function cut(_, call)
  local x, dim = call[1], call[2]
  local example = size_math.example
  if not (batch.is_dim(x, dim) and math.abs(example(call[3])) <= example(x:size(dim))) then call:infer() end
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

--- Pads a slice's gradient with zeros, of which `before` come first, until dimension `dim` has `size` elements.
---@param grad moth.Tensor
---@param dim integer
---@param before integer
---@param size integer
---@return moth.Tensor
local function placed(grad, dim, before, size)
  local widths, last = {}, 2 * (grad:ndim() + 1 - common.rule_dim(dim, grad:ndim()))
  for i = 1, last - 2 do
    widths[i] = 0
  end
  widths[last - 1], widths[last] = before, size - before - grad:size(dim)
  return grad:pad(widths)
end

builtins.select = {
  vjp = {
    x = function(grad, _, x, dim, index)
      local size = x:size(dim)
      return placed(grad:unsqueeze(dim), dim, index < 0 and index + size or index - 1, size)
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

builtins.slice = {
  vjp = {
    x = function(grad, _, x, dim, first, last, step)
      local size = x:size(dim)
      if step == 1 then
        local before = size_math.max(first < 0 and first + size or first - 1, 0)
        return placed(grad, dim, size_math.min(before, size), size)
      end
      local positions = moth.range(1, size, { device = grad:device() }):slice(1, first, last, step)
      return moth.zeros(x:shape(), { dtype = grad:dtype(), device = grad:device() }):index_add(dim, positions, grad)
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

--- Only a bad dimension goes to `common.resolve`, which words the error, but is not compiled.
local function size_of(x, dim)
  local is_valid = type(dim) == "number" and dim ~= 0 and math.abs(dim) <= x:ndim()
  return (x:size(is_valid and dim or common.resolve(dim, x:ndim())))
end

--- `narrow`, given the size of the dimension.
local function part_of(x, dim, start, length, size)
  local first = start < 0 and start + size + 1 or start
  if start == 0 then raise("indices start at 1, got 0") end
  if first < 1 or length < 0 or first + length - 1 > size then
    raise("%.0f elements from %.0f do not fit a dimension of size %.0f", length, start, size)
  end
  return (x:slice(dim, first, first + length - 1))
end

local function narrow(x, dim, start, length) return (part_of(x, dim, start, length, size_of(x, dim))) end

builtins.narrow = of_slices("dim dim, int start, int length) -> Tensor(a)", narrow)

--- Limits the number of views, of which an empty or a meta tensor could ask for more than fit in memory.
local function check_parts(count)
  count = size_math.fixed(count)
  if count > 2 ^ 24 then raise("it would make %.0f tensors, and one call makes at most 2^24", count) end
  return count
end

local function split_by_sizes(x, sizes, dim)
  local parts, first, size = {}, 1, size_of(x, dim)
  for i = 1, #sizes do
    parts[i], first = part_of(x, dim, first, sizes[i], size), first + sizes[i]
  end
  if first - 1 ~= size then raise("the sizes add up to %.0f, but the dimension has %.0f", first - 1, size) end
  return parts
end

--- `split`, given the size of the dimension. An empty dimension gives one part.
local function split_evenly(x, length, dim, size)
  if length < size_math.min(size, 1) then raise("the size of a part must be at least 1, got %.0f", length) end
  local parts = {}
  for i = 1, size > 0 and check_parts(size_math.ceil(size / length)) or 1 do
    parts[i] = x:slice(dim, (i - 1) * length + 1, size_math.min(i * length, size))
  end
  return parts
end

local function split(x, length, dim) return (split_evenly(x, length, dim, size_of(x, dim))) end

local function chunk(x, chunks, dim)
  if chunks < 1 then raise("the number of chunks must be at least 1, got %.0f", chunks) end
  local size = size_of(x, dim)
  return (split_evenly(x, size_math.ceil(size / chunks), dim, size))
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

common.compile(cut, placed, size_of, part_of, check_parts, split_by_sizes, split_evenly, unbind, narrow, split, chunk)

return builtins
