--- Operators that take or put elements by tensors of indices.
local common = require("moth.builtins.support.common")
local errors = require("moth.internal.errors")
local known = require("moth.onnx.known")
local moth = require("moth")
local support = require("moth.onnx.operators.support")

local along, dim_of, from_one, iota = support.along, support.dim, support.from_one, support.iota
local joined, product, sizes_of = support.joined, common.product, support.sizes

jit.off(true, true)

local operators = {} ---@type table<string, moth.onnx.Operator>

local function position(index) return index < 0 and index or index + 1 end

operators.Gather = {
  "@ x:any indices:any | axis=0",
  function(run, a, x, indices)
    local is_fixed = known.is(indices) and indices.items[1] and not known.has_tracer(indices.items)
    x = known.is(x) and is_fixed and x or run:tensor(x)
    indices = known.is(indices) and indices or run:tensor(indices)
    local dim = dim_of(a.axis, x:ndim())
    if known.is(indices) and indices:ndim() == 0 then
      return x:select(dim, position(known.doubles(indices.items[1])))
    end
    local shape = joined(sizes_of(x, 1, dim - 1), indices:shape(), sizes_of(x, dim + 1))
    if not known.is(x) then return x:index_select(dim, from_one(run:tensor(indices)):flatten()):reshape(shape) end
    local parts = {}
    for i, index in ipairs(indices.items) do
      parts[i] = x:select(dim, position(tonumber(index))):unsqueeze(dim)
    end
    return known.cat(parts, dim):reshape(shape)
  end,
  folds = true,
}

operators.GatherElements = {
  "x indices | axis=0",
  function(a, x, indices) return x:gather(dim_of(a.axis, x:ndim()), from_one(indices)) end,
}

--- A tensor of indices for each of the first `batch` dimensions, and for each that the last of `indices` lists.
---@return moth.Tensor[]
local function coordinates(indices, batch)
  local list = {}
  for dim = 1, batch do
    list[dim] = along(iota(indices:size(dim), indices) + 1, dim, indices:ndim() - 1)
  end
  return joined(list, from_one(indices):unbind(-1))
end

operators.GatherND = {
  "x indices | batch_dims=0",
  function(a, x, indices) return x:index(coordinates(indices, a.batch_dims)) end,
}

local REDUCTIONS = { none = false, add = "sum", mul = "prod", max = "amax", min = "amin", mean = "mean" }

local function scatter(a, x, dim, indices, updates)
  local reduction = support.choose(a, "reduction", REDUCTIONS)
  if reduction == "sum" then return (x:scatter_add(dim, indices, updates)) end
  return reduction and x:scatter_reduce(dim, indices, updates, reduction) or x:scatter(dim, indices, updates)
end

--- PyTorch's exporter replaces a size of a shape by this operator.
operators.ScatterElements = {
  "@ x:data indices:data updates:data | axis=0 reduction=none",
  function(run, a, x, indices, updates)
    local dim = dim_of(a.axis, x:ndim())
    local is_shape = known.is(x) and x:ndim() == 1 and a.reduction == "none" and indices:numel() == updates:numel()
    if not is_shape or known.has_tracer(indices.items) then
      return scatter(a, run:tensor(x), dim, from_one(run:tensor(indices)), run:tensor(updates))
    end
    local items = known.items(x)
    for i, index in ipairs(indices.items) do
      items[x:position(1, position(tonumber(index)))] = updates.items[i]
    end
    return known.new(items, x.type)
  end,
}

operators.Scatter = operators.ScatterElements

operators.ScatterND = {
  "x indices updates | reduction=none",
  function(a, x, indices, updates)
    local list, shape = coordinates(indices, 0), x:shape()
    if a.reduction == "none" or a.reduction == "add" then return x:index_put(list, updates, a.reduction == "add") end
    local rows, width = product(shape, 1, #list), product(shape, #list + 1)
    local targets = (iota(rows, x) + 1):view(sizes_of(x, 1, #list)):index(list):reshape({ -1, 1 })
    updates = updates:reshape({ targets:size(1), width })
    return scatter(a, x:reshape({ rows, width }), 1, targets:expand(updates:shape()), updates):view(shape)
  end,
}

operators.TensorScatter = {
  "cache update starts? | axis=-2 mode=linear",
  function(a, cache, update, starts)
    local ndim = cache:ndim()
    local dim = dim_of(a.axis, ndim)
    local targets = along(iota(update:size(dim), cache), dim, ndim) + (starts and along(starts, 1, ndim) or 0)
    if support.choose(a, "mode", { linear = false, circular = true }) then targets = targets % cache:size(dim) end
    return cache:scatter(dim, (targets + 1):expand(update:shape()), update)
  end,
}

operators.Compress = {
  "x condition | axis?",
  function(a, x, condition)
    local chosen = condition:nonzero():flatten()
    return a.axis and x:index_select(dim_of(a.axis, x:ndim()), chosen) or x:flatten():index_select(1, chosen)
  end,
}

operators.NonZero = { "x", function(_, x) return x:nonzero():t() - 1 end }

operators.OneHot = {
  "@ indices:any depth:number values:setting | axis=-1",
  function(run, a, indices, depth, values)
    local count = type(depth) == "number" and math.floor(depth) or depth
    local hot = known.is(indices) and indices:numel() == 1 and known.is(values) and indices.items[1]
    if errors.is_whole(hot, 0) and errors.is_whole(count, 0) and count <= known.MOST_ITEMS and a.axis == -1 then
      local items = {}
      for i = 1, count do
        items[i] = values:select(1, i == hot + 1 and 2 or 1).items[1]
      end
      return known.new(items, values.type, joined(indices:shape(), { count }))
    end
    indices, values = run:tensor(indices), run:tensor(values)
    local ndim = indices:ndim() + 1
    local dim = dim_of(a.axis, ndim)
    indices = indices:to("int64"):unsqueeze(dim)
    local is_hot = moth.where(indices:lt(0), indices + count, indices):eq(along(iota(count, indices), dim, ndim))
    return moth.where(is_hot, values[2], values[1])
  end,
  folds = true,
}

operators.ReverseSequence = {
  "x lengths | batch_axis=1 time_axis=0",
  function(a, x, lengths)
    local ndim = x:ndim()
    local dim = dim_of(a.time_axis, ndim)
    local steps = along(iota(x:size(dim), x), dim, ndim)
    lengths = along(lengths, dim_of(a.batch_axis, ndim), ndim)
    return x:gather(dim, moth.where(steps:lt(lengths), lengths - steps, steps + 1):expand(x:shape()))
  end,
}

return operators
