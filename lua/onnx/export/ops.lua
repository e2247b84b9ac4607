--- Finds an op's **rule**, and has those of most ops. A rule gets the `dtype`, `shape` and `ndim` of the op's first
--- result, and then the arguments, with a value for each tensor and each number that varies. Its results are converted
--- to the op's dtypes. If it returns nil, or there is no rule, the op is decomposed.
local entries = require("moth.internal.entries")
local networks = require("moth.onnx.export.networks")
local onnx = require("moth.onnx.export.nodes")
local pointwise = require("moth.onnx.export.pointwise")

jit.off(true, true)

local Equal, Expand, Gather, Greater, IsNaN = onnx.Equal, onnx.Expand, onnx.Gather, onnx.Greater, onnx.IsNaN
local Less, Shape, Transpose, Unsqueeze, Where = onnx.Less, onnx.Shape, onnx.Transpose, onnx.Unsqueeze, onnx.Where
local cast, is_fixed, is_whole = onnx.cast, onnx.is_fixed, onnx.is_whole

local BEYOND = 2 ^ 53 -- any size

---@type table<string, function>
local rules = {}

local function int(item) return cast(item, "int64") end
local function reshaped(x, shape) return onnx.Reshape(x, shape, { allowzero = 1 }) end
local function counting(count) return onnx.Range(0, int(count), 1) end

--- The axes of `x` that are not among `axes`, followed by those.
local function moved_last(x, axes)
  local order, is_moved = {}, {}
  for _, axis in ipairs(axes) do
    is_moved[axis] = true
  end
  for axis = 0, x.ndim - 1 do
    order[#order + 1] = not is_moved[axis] and axis or nil
  end
  return table.move(axes, 1, #axes, #order + 1, order)
end

local function axes_of(x, dims)
  local axes = {}
  for i = 1, dims and dims[1] and #dims or x.ndim do
    axes[i] = x:axis(dims and dims[i] or i)
  end
  return axes
end

--- One of Moth's indices as ONNX counts.
local function from_zero(index)
  if is_fixed(index) then return int(index > 0 and index - 1 or index) end
  return int(index) - int(Greater(index, 0)) + onnx.check(cast(index, "bool"), "indices start at 1, got 0")
end

--- Lets a rule take a 0-d tensor as a vector.
local function on_vectors(rule)
  return function(out, ...)
    local args = { ... }
    for i, arg in entries(args) do
      if onnx.is_value(arg) and arg.ndim == 0 then args[i] = reshaped(arg, { 1 }):like({ shape = { 1 } }) end
    end
    local results = { rule(out, unpack(args, 1, select("#", ...))) }
    for i, result in ipairs(out.ndim == 0 and results or {}) do
      results[i] = reshaped(result, {})
    end
    return unpack(results)
  end
end

-- Making tensors

function rules.full(out, shape, value) return Expand(cast(value, out.dtype), shape) end
function rules.zeros(out, shape) return rules.full(out, shape, 0) end
function rules.ones(out, shape) return rules.full(out, shape, 1) end
function rules.zeros_like(out, x) return rules.full(out, Shape(x), 0) end
function rules.eye(_, n, m) return Equal(Unsqueeze(counting(n), { 1 }), counting(m or n)) end
rules.empty = rules.zeros

function rules.range(_, first, last, step)
  if is_whole(first) and is_whole(last) and is_whole(step) then
    return onnx.Range(int(first), last + (is_fixed(step) and (step > 0 and 1 or -1) or onnx.Sign(step)), step)
  end
  first, last, step = cast(first, "float64"), cast(last, "float64"), cast(step, "float64")
  local steps = (last - first) / step
  return first + cast(counting(onnx.Floor(steps + steps * 2 ^ -48) + 1), "float64") * step
end

function rules.linspace(_, first, last, steps)
  first, last, steps = cast(first, "float64"), cast(last, "float64"), cast(steps, "float64")
  local at, step = cast(counting(steps), "float64"), (last - first) / onnx.Max(steps - 1, 1)
  return Where(Less(at * 2, steps), first + at * step, last - (steps - 1 - at) * step)
end

local function drawn(op_type, dtype, shape) return onnx[op_type](Expand(onnx.widened(0, dtype), shape)) end

function rules.randn(out, shape) return drawn("RandomNormalLike", out.dtype, shape) end

function rules.rand(out, shape)
  local steps = ({ float16 = 2 ^ 11, bfloat16 = 2 ^ 8 })[out.dtype] -- so that none is rounded to 1
  local uniform = drawn("RandomUniformLike", out.dtype, shape)
  return steps and onnx.Floor(uniform * steps) / steps or uniform
end

function rules.randint(_, low, high, shape)
  local count = cast(high, "float64") - cast(low, "float64") + 1
  return int(onnx.Floor(drawn("RandomUniformLike", "float64", shape) * count)) + int(low)
end

function rules.randperm(_, n)
  return onnx.TopK(drawn("RandomUniformLike", "float64", { n }), { n }):output(2, "int64") + 1
end

-- Views and copies

for name in ("clone contiguous detach to to.device"):gmatch("%S+") do
  rules[name] = function(_, x) return x end
end

--- Where -1 stands for a size that is taken to be fixed, the node gets that size, and so checks it.
function rules.view(out, x, shape)
  for dim, size in ipairs(shape) do
    if size == -1 and type(out.shape[dim]) == "number" then shape[dim] = out.shape[dim] end
  end
  return reshaped(x, shape)
end
rules.reshape = rules.view

function rules.squeeze(out, x, dims)
  if dims and dims[1] and #dims == x.ndim - out.ndim then return onnx.Squeeze(x, axes_of(x, dims)) end
  local ones = {}
  for _, axis in ipairs((x.ndim == 0 or dims and not dims[1]) and {} or axes_of(x, dims)) do
    if not is_fixed(x:size(axis)) then return nil end
    ones[#ones + 1] = x:size(axis) == 1 and axis or nil
  end
  return ones[1] and onnx.Squeeze(x, ones) or x
end

function rules.unsqueeze(out, x, dim) return Unsqueeze(x, { dim > 0 and dim - 1 or dim + out.ndim }) end
function rules.permute(_, x, dims) return x.ndim < 2 and x or Transpose(x, { perm = axes_of(x, dims) }) end
function rules.select(_, x, dim, index) return Gather(x, from_zero(index), { axis = x:axis(dim) }) end

function rules.transpose(_, x, a, b)
  local order = axes_of(x)
  order[x:axis(a) + 1], order[x:axis(b) + 1] = x:axis(b), x:axis(a)
  return x.ndim < 2 and x or Transpose(x, { perm = order })
end

function rules.expand(_, x, shape)
  for dim, size in ipairs(shape) do
    shape[dim] = size == -1 and 1 or size
  end
  return Expand(x, shape)
end

function rules.slice(_, x, dim, first, last, step)
  first = is_fixed(first) and (first > 0 and first - 1 or first) or int(first) - int(Greater(first, 0))
  last = is_fixed(last) and (last == -1 and BEYOND or last < 0 and last + 1 or last)
    or Where(Equal(last, -1), BEYOND, int(last) + int(Less(last, 0)))
  return onnx.Slice(x, { first }, { last }, { x:axis(dim) }, { step })
end

function rules.diagonal(_, x, offset, a, b)
  local order, shape = moved_last(x, { x:axis(a), x:axis(b) }), {}
  for i = 1, x.ndim - 2 do
    shape[i] = x:size(order[i])
  end
  local rows, columns = int(x:size(x:axis(a))), int(x:size(x:axis(b)))
  local down, right = onnx.Max(-int(offset), 0), onnx.Max(int(offset), 0)
  local at = counting(onnx.Min(rows - down, columns - right)) * (columns + 1) + (down * columns + right)
  shape[#shape + 1] = rows * columns
  return Gather(reshaped(Transpose(x, { perm = order }), shape), at, { axis = -1 })
end

function rules.unfold(out, x, dim, size, step)
  if x.ndim == 0 then return Expand(x, { size }) end
  if size == 0 then return onnx.refuse("its windows are empty") end
  local axis = x:axis(dim)
  local at = Unsqueeze(onnx.Range(0, x:size(axis) - int(size) + 1, int(step)), { 1 }) + counting(size)
  return Transpose(Gather(x, at, { axis = axis }), { perm = moved_last(out, { axis + 1 }) })
end

function rules.as_strided(_, x, shape, strides, offset)
  local at = int(offset)
  for dim, size in ipairs(shape) do
    at = Unsqueeze(at, { -1 }) + counting(size) * int(strides[dim])
  end
  return Gather(onnx.Reshape(x, { -1 }), at)
end

function rules.cat(out, tensors, dim)
  local parts = {}
  for _, t in ipairs(tensors) do
    parts[#parts + 1] = t.ndim == out.ndim and cast(t, out.dtype) or nil
  end
  return onnx.node("Concat", parts, { axis = dim > 0 and dim - 1 or dim })
end

local PADDINGS = { constant = "constant", reflect = "reflect", replicate = "edge" }

function rules.pad(_, x, widths, mode, value)
  local pads = {}
  for axis = 0, x.ndim - 1 do
    local before, after = widths[2 * (x.ndim - axis) - 1] or 0, widths[2 * (x.ndim - axis)] or 0
    local may_cut = not (is_fixed({ before, after }) and before >= 0 and after >= 0)
    if not PADDINGS[mode] or may_cut and mode ~= "constant" then return nil end
    if may_cut then
      local first, last = onnx.Max(-int(before), 0), x:size(axis) + onnx.Min(int(after), 0)
      x, before, after = onnx.Slice(x, { first }, { last }, { axis }):like(x), onnx.Max(before, 0), onnx.Max(after, 0)
    end
    pads[axis + 1], pads[axis + 1 + x.ndim] = before, after
  end
  return x.ndim == 0 and x or onnx.Pad(x, pads, cast(value or 0, x.dtype), { mode = PADDINGS[mode] })
end

-- Indexing

--- Writes `values` to the elements of `x` that `read` would pick from it. Of repeated ones, the last wins.
---@param x moth.onnx.Value
---@param read fun(t: moth.onnx.Value): moth.onnx.Value
---@param values moth.onnx.Value
---@param reduction string?
---@return moth.onnx.Value
local function put(x, read, values, reduction)
  local at, flat = read(reshaped(counting(onnx.Size(x)), Shape(x)):like(x)), { -1 }
  values = onnx.Reshape(Expand(cast(values, x.dtype), Shape(at)), flat)
  local attributes = { reduction = reduction or "none" }
  return reshaped(onnx.ScatterElements(onnx.Reshape(x, flat), onnx.Reshape(at, flat), values, attributes), Shape(x))
end

function rules.index(_, x, indices)
  local axes, list, axis, ndim, sum = {}, {}, 0, 0, nil
  for _, index in ipairs(indices) do
    local is_mask = index and index.dtype == "bool"
    for row = 0, is_mask and index.ndim - 1 or 0 do
      axes[#axes + 1], axis = index and axis or nil, axis + 1
      list[#axes] = is_mask and Gather(onnx.NonZero(index), int(row)) or index and from_zero(index) or list[#axes]
    end
    ndim = math.max(ndim, is_mask and 1 or index and index.ndim or 0)
  end
  if not axes[2] then return axes[1] and Gather(x, list[1], { axis = axes[1] }) or x end
  for _, index in ipairs(list) do
    sum = sum and sum + index or index
  end
  for i, index in ipairs(list) do
    list[i] = Unsqueeze(Expand(index, Shape(sum)), { -1 })
  end
  local kept, order = { unpack(moved_last(x, axes), 1, x.ndim - #axes) }, {}
  local picked = onnx.GatherND(Transpose(x, { perm = moved_last(x, kept) }), onnx.node("Concat", list, { axis = -1 }))
  local before = axes[#axes] - axes[1] == #axes - 1 and axes[1] or 0 -- the indices' shape replaces adjacent axes
  for i = 0, ndim + #kept - 1 do
    order[i + 1] = i < before and ndim + i or i < before + ndim and i - before or i
  end
  return before > 0 and Transpose(picked, { perm = order }) or picked
end

function rules.index_put(out, x, indices, values, accumulate)
  values = cast(values, x.dtype)
  local mask = not indices[2] and indices[1] and indices[1].dtype == "bool" and indices[1]
  if mask and mask.ndim == x.ndim and not (accumulate or (values.ndim or 0) > 0) then return Where(mask, values, x) end
  return put(x, function(t) return rules.index(out, t, indices) end, values, accumulate and "add" or nil)
end

local function selected(_, x, dim, index) return Gather(x, from_zero(index), { axis = x:axis(dim) }) end

rules.index_select = on_vectors(selected)

rules.index_add = on_vectors(function(out, x, dim, index, source)
  return put(x, function(t) return selected(out, t, dim, index) end, source, "add")
end)

rules.gather = on_vectors(
  function(_, x, dim, index) return onnx.GatherElements(x, from_zero(index), { axis = x:axis(dim) }) end
)

--- A source may be a number, or larger than the index.
local function scattered(x, dim, index, source, reduction)
  local at, zeros = from_zero(index), Shape(index) * 0
  source = onnx.is_value(source) and source.shape and onnx.Slice(source, zeros, Shape(index))
    or Expand(cast(source, x.dtype), Shape(index))
  return onnx.ScatterElements(x, at, source, { axis = x:axis(dim), reduction = reduction or "none" }):like(x)
end

rules.scatter = on_vectors(function(_, x, dim, index, source) return scattered(x, dim, index, source) end)
rules.scatter_add = on_vectors(function(_, x, dim, index, source) return scattered(x, dim, index, source, "add") end)

local REDUCTIONS = { sum = "add", mean = "add", prod = "mul", amax = "max", amin = "min" }

rules.scatter_reduce = on_vectors(function(_, x, dim, index, source, reduce, include_self)
  local function filled(t, number) return Expand(cast(number, t.dtype), Shape(t)):like(t) end
  x, source = onnx.widened(x), onnx.widened(source)
  local start = include_self and x or scattered(x, dim, index, ({ sum = 0, mean = 0, prod = 1 })[reduce] or source)
  local result = scattered(start, dim, index, source, REDUCTIONS[reduce])
  if reduce == "mean" then
    local counts = onnx.Max(scattered(filled(x, include_self and 1 or 0), dim, index, 1, "add"), 1)
    return x:is_float() and result / counts or pointwise.formulas.floor_divide(result, counts)
  end
  if not (x:is_float() and reduce:find("^am")) then return result end
  local function nans(t) return Where(IsNaN(t), t, 0):like(t) end
  return result + scattered(nans(start), dim, index, nans(source), "add")
end)

function rules.one_hot(_, x, classes)
  local fits = onnx.And(Greater(x, 0), onnx.LessOrEqual(int(x), int(classes)))
  return Equal(Unsqueeze(int(x) + onnx.check(fits, "one_hot: a class is out of range"), { -1 }), counting(classes) + 1)
end

-- Reductions. ONNX leaves open what its extremes do with NaN, so that is found apart.

local function reduced(op_type, t, x, dims, keep) return onnx[op_type](t, axes_of(x, dims), { keepdims = keep }) end

local function any(t, ...) return Greater(reduced("ReduceSum", int(t), ...), 0) end

for name, op_type in entries({ sum = "ReduceSum", prod = "ReduceProd" }) do
  rules[name] = on_vectors(function(out, x, dims, keep) return reduced(op_type, cast(x, out.dtype), x, dims, keep) end)
end

rules.mean = on_vectors(function(out, x, dims, keepdim)
  local count, wide = 1, onnx.widened(x, out.dtype)
  for _, axis in ipairs(axes_of(x, dims)) do
    count = count == 1 and x:size(axis) or count * x:size(axis)
  end
  if is_fixed(count) and count > 0 then return reduced("ReduceMean", wide, x, dims, keepdim) end
  return reduced("ReduceSum", wide, x, dims, keepdim) / cast(count, wide.dtype)
end)

rules.any = on_vectors(function(_, x, dims, keepdim) return any(cast(x, "bool"), x, dims, keepdim) end)
rules.all = on_vectors(function(_, x, dims, keep) return onnx.Not(any(onnx.Not(cast(x, "bool")), x, dims, keep)) end)

for name, suffix in entries({ max = "Max", min = "Min" }) do
  local function extreme(_, x, dims, keepdim)
    if x.dtype == "int64" then -- ONNX Runtime's reductions misorder some past 2^31
      local axes = axes_of(x, dims)
      for _, axis in ipairs(axes) do
        x = onnx.GatherElements(x, onnx["Arg" .. suffix](x, { axis = axis }), { axis = axis })
      end
      return keepdim and x or onnx.Squeeze(x, axes)
    end
    local found = reduced("Reduce" .. suffix, x, x, dims, keepdim)
    return x:is_float() and Where(any(IsNaN(x), x, dims, keepdim), 0 / 0, found) or found
  end
  rules["a" .. name] = on_vectors(extreme)
  rules[name] = on_vectors(function(out, x, dim, keepdim)
    local line, along = dim and x or onnx.Reshape(x, { -1 }), { axis = dim and x:axis(dim) or 0, keepdims = keepdim }
    local at = onnx["Arg" .. suffix](line, along)
    if x:is_float() then at = Where(any(IsNaN(x), x, { dim }, keepdim), onnx.ArgMax(IsNaN(line), along), at) end
    local values = extreme(out, x, { dim }, keepdim)
    return values, (dim and at or reshaped(at, Shape(values))) + 1
  end)
end

rules.cumsum = on_vectors(function(out, x, dim) return onnx.CumSum(cast(x, out.dtype), int(x:axis(dim))) end)

--- NaN is the largest, so it is ranked as an infinity, and that as the largest finite number.
local function ranked(_, x, k, dim, largest)
  local keys, axis = onnx.widened(x), x:axis(dim)
  if x:is_float() then keys = Where(IsNaN(keys), math.huge, onnx.Min(keys, pointwise.LARGEST[keys.dtype])) end
  local shape, may_be_empty = {}, false
  for i, size in ipairs(x.shape) do
    shape[i], may_be_empty = i == axis + 1 and k or x:size(i - 1), may_be_empty or type(size) ~= "number"
  end
  -- Without any lines, the TopK of ONNX Runtime crashes, so it then gets one.
  if may_be_empty then keys = onnx.Pad(keys, onnx.Concat(Shape(x) * 0, int(Equal(Shape(x), 0)), { axis = 0 })) end
  local at = onnx.TopK(keys, { shape[axis + 1] }, { axis = axis, largest = largest }):output(2, "int64")
  if may_be_empty then at = onnx.Slice(at, Shape(x) * 0, shape) end
  return onnx.GatherElements(x, at, { axis = axis }), at + 1
end

rules.topk = on_vectors(ranked)
rules.sort = on_vectors(function(out, x, dim, descending) return ranked(out, x, nil, dim, descending) end)

--- For float64, ONNX Runtime loses a NaN.
for name, op_type in entries({ softmax = "Softmax", log_softmax = "LogSoftmax" }) do
  rules[name] = on_vectors(
    function(out, x, dim)
      return out.dtype ~= "float64" and onnx[op_type](cast(x, out.dtype), { axis = x:axis(dim) }) or nil
    end
  )
end

return {
  put = put,
  ---@param op moth.Op
  ---@return function?
  rule_for = function(op)
    return op.is_builtin and (rules[op.full_name] or networks[op.full_name] or pointwise.rule_for(op)) or nil
  end,
}
