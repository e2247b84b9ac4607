--- Operators that read a shape, or that arrange elements by sizes and axes.
local common = require("moth.builtins.support.common")
local errors = require("moth.internal.errors")
local known = require("moth.onnx.known")
local moth = require("moth")
local numbers = require("moth.graph.numbers")
local size_math = require("moth.builtins.support.size_math")
local support = require("moth.onnx.operators.support")

local dim_of, dims_of, sizes_of = support.dim, support.dims, support.sizes
local max, min, product, raise = size_math.max, size_math.min, common.product, errors.raise

jit.off(true, true)

local operators = {} ---@type table<string, moth.onnx.Operator>

local function sized(run, x) return known.is(x) and x or run:tensor(x) end

operators.Shape = {
  "@ x:any | start=0 end?",
  function(run, a, x)
    local ndim = sized(run, x):ndim()
    local function clamped(axis) return math.min(math.max(axis < 0 and axis + ndim or axis, 0), ndim) end
    return known.new(sizes_of(x, clamped(a.start) + 1, clamped(a["end"] or ndim)), "int64")
  end,
}

operators.Size = { "@ x:any", function(run, _, x) return known.new({ sized(run, x):numel() }, "int64", {}) end }

operators.Reshape = {
  "x:data shape:list | allowzero=0",
  function(a, x, shape)
    local sizes = {}
    for dim, size in ipairs(shape) do
      local is_copied = a.allowzero == 0 and rawequal(size, 0)
      sizes[dim] = is_copied and x:size(dim_of(dim - 1, x:ndim())) or size
    end
    return x:reshape(sizes)
  end,
}

operators.Flatten = {
  "x:data | axis=1",
  function(a, x)
    local shape, dim = x:shape(), a.axis == x:ndim() and a.axis + 1 or dim_of(a.axis, x:ndim())
    return x:reshape({ product(shape, 1, dim - 1), product(shape, dim) })
  end,
}

operators.Squeeze = {
  "x:data axes:list?",
  function(_, x, axes)
    local shape, dims = x:shape(), dims_of(axes and axes[1] and axes or nil, x:ndim())
    table.sort(dims)
    for i = #dims, 1, -1 do
      local size = shape[dims[i]]
      if axes and axes[1] and numbers.plain(size) ~= 1 then
        raise("the axis %d has the size %d, not 1", dims[i] - 1, size)
      end
      if axes and axes[1] or size == 1 then table.remove(shape, dims[i]) end
    end
    return x:reshape(shape)
  end,
}

operators.Unsqueeze = {
  "x:data axes:list",
  function(_, x, axes)
    local dims = dims_of(axes, x:ndim() + #axes)
    table.sort(dims)
    for _, dim in ipairs(dims) do
      x = x:unsqueeze(dim)
    end
    return x
  end,
}

operators.Transpose = {
  "x:data | perm:list?",
  function(a, x)
    local order = dims_of(a.perm, x:ndim())
    if #order ~= x:ndim() then raise("perm has %d axes, and the input %d", #order, x:ndim()) end
    if not a.perm then table.sort(order, function(i, j) return i > j end) end
    return x:permute(order)
  end,
}

operators.Concat = {
  "first:data others:data... | axis",
  function(a, first, ...)
    local cat = known.is(first) and known.cat or moth.cat
    return cat({ first, ... }, dim_of(a.axis, first:ndim()))
  end,
}

local function from_end(index, size) return index < 0 and index + size or index end

--- A step that is negative takes the same elements from the flipped tensor.
operators.Slice = {
  "x:data starts:list ends:list axes:list? steps:list?",
  function(_, x, starts, ends, axes, steps)
    local dims = dims_of(axes, x:ndim(), #starts)
    if #ends ~= #starts or #dims ~= #starts then raise("starts, ends and axes must have one length") end
    for i, dim in ipairs(dims) do
      local size, step = x:size(dim), steps and steps[i] or 1
      local first, stop = from_end(starts[i], size), from_end(ends[i], size)
      if step == 0 then raise("a step must not be 0") end
      if step < 0 then
        x, first, stop, step = x:flip(dim), size - 1 - max(first, 0), size - 1 - stop, -step
      end
      first = min(max(first, 0), size)
      stop = numbers.plain(stop) >= 2 ^ 31 - 1 and numbers.plain(size) < 2 ^ 31 and size or max(min(stop, size), first)
      x = x:narrow(dim, first + 1, stop - first)
      x = step == 1 and x or x:slice(dim, 1, x:size(dim), min(step, 2 ^ 31))
    end
    return x
  end,
}

--- The pieces of `x` that have these lengths along a dimension.
---@return any[]
local function pieces(x, dim, lengths)
  local list, first = {}, 1
  for _, length in ipairs(lengths) do
    first = length < 0 and raise("a length must not be negative, got %d", length) or first + length
  end
  if first - 1 ~= x:size(dim) then raise("the lengths add up to %d, and the size is %d", first - 1, x:size(dim)) end
  first = 1
  for i, length in ipairs(lengths) do
    list[i], first = x:narrow(dim, first, length), first + length
  end
  return list
end

operators.Split = {
  "x:data split:list? | axis=0 num_outputs?",
  function(a, x, lengths)
    local dim, count = dim_of(a.axis, x:ndim()), a.output_count
    if not (lengths and lengths[1]) then
      local size, each = x:size(dim), size_math.ceil(x:size(dim) / count)
      lengths = {}
      for i = 1, count do
        lengths[i] = min(i * each, size) - min((i - 1) * each, size)
      end
    end
    return unpack(pieces(x, dim, lengths))
  end,
}

operators.SplitToSequence = {
  "@ x split:setting? | axis=0 keepdims=1",
  function(run, a, x, split)
    local dim = dim_of(a.axis, x:ndim())
    if not split then return a.keepdims == 0 and x:unbind(dim) or x:split(1, dim) end
    return sized(run, split):ndim() == 0 and x:split(run:number(split), dim) or pieces(x, dim, run:items(split))
  end,
}

operators.Expand = {
  "@ x:data shape:list",
  function(run, _, x, target)
    local own, shape = x:shape(), {}
    for from_last = math.max(#own, #target) - 1, 0, -1 do
      local size, wanted = own[#own - from_last] or 1, target[#target - from_last] or 1
      shape[#shape + 1] = numbers.plain(wanted) >= 0 and size_math.broadcast(size, wanted)
        or raise("cannot broadcast the size %d to %d", size, wanted)
    end
    local is_small = known.is(x) and product(shape) > 0 and product(shape) <= known.MOST_ITEMS
    return (is_small and x or run:tensor(x)):expand(shape)
  end,
}

operators.Tile = {
  "@ x:data repeats:list",
  function(run, _, x, repeats)
    local count = known.is(x) and x:ndim() == 1 and #repeats == 1 and repeats[1]
    if not (count and count >= 0 and count * math.max(x:numel(), 1) <= known.MOST_ITEMS) then
      return run:tensor(x):tile(repeats)
    end
    return x:expand({ count, x:numel() }):reshape({ count * x:numel() })
  end,
}

--- Pads `x` by a pair of widths for each of `dims`. A negative width crops.
local function padded(x, dims, widths, mode, value)
  local list, least = {}, x:ndim() + 1
  for i, dim in ipairs(dims) do
    local before, after = widths[i], widths[i + #dims]
    if numbers.is_tracer(before + after) or before < 0 or after < 0 then
      local size = x:size(dim)
      local first = min(-min(before, 0), size)
      local length = max(size + min(after, 0) - first, 0)
      local added = size + before + after - length
      x, before = x:narrow(dim, first + 1, length), min(max(before, 0), added)
      after = added - before
    end
    if not (rawequal(before, 0) and rawequal(after, 0)) then
      list[2 * (x:ndim() - dim) + 1], list[2 * (x:ndim() - dim) + 2] = before, after
      least = math.min(least, dim)
    end
  end
  for i = 1, 2 * (x:ndim() - least + 1) do
    list[i] = list[i] or 0
  end
  if not list[1] then return x end
  if mode ~= "constant" then return (x:pad(list, mode)) end
  if not moth.is_tensor(value) then return (x:pad(list, mode, value)) end
  return (moth.where(moth.ones_like(x, { dtype = "bool" }):pad(list), x:pad(list), value:reshape({})))
end

local PAD_MODES = { constant = "constant", reflect = "reflect", edge = "replicate", wrap = "circular" }

operators.Pad = {
  "x pads:list value:scalar? axes:list? | mode=constant",
  function(a, x, pads, value, axes)
    local dims = dims_of(axes, x:ndim())
    if #pads ~= 2 * #dims then raise("pads must have %d numbers, got %d", 2 * #dims, #pads) end
    return padded(x, dims, pads, support.choose(a, "mode", PAD_MODES), value)
  end,
}

operators.CenterCropPad = {
  "x shape:list | axes:list?",
  function(a, x, shape)
    local dims, widths = dims_of(a.axes, x:ndim()), {}
    for i, dim in ipairs(dims) do
      local added = shape[i] - x:size(dim)
      widths[i] = added < 0 and size_math.ceil(added / 2) or size_math.floor(added / 2)
      widths[i + #dims] = added - widths[i]
    end
    return padded(x, dims, widths, "constant")
  end,
}

operators.DepthToSpace = {
  "x | blocksize mode=DCR",
  function(a, x)
    local block = a.blocksize
    if support.choose(a, "mode", { DCR = true, CRD = false }) then
      x = x:unflatten(2, { block * block, x:size(2) / block ^ 2 }):transpose(2, 3):flatten(2, 3)
    end
    return x:pixel_shuffle(block)
  end,
}

operators.SpaceToDepth = {
  "x | blocksize mode=DCR",
  function(a, x)
    local y = x:pixel_unshuffle(a.blocksize)
    if support.choose(a, "mode", { DCR = false, CRD = true }) then return y end
    return y:unflatten(2, { x:size(2), a.blocksize ^ 2 }):transpose(2, 3):flatten(2, 3)
  end,
}

operators.Trilu = { "x k:number? | upper=1", function(a, x, k) return (a.upper ~= 0 and x.triu or x.tril)(x, k) end }

return operators
