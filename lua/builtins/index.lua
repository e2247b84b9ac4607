--- The ops that read or write at the positions in index tensors. Under vmap, any of their tensors may be batched.
local common = require("moth.builtins.support.common")
local kits = require("moth.builtins.support.kits")
local moth = require("moth")
local raise = require("moth.internal.errors").raise
local size_math = require("moth.builtins.support.size_math")

jit.off(true, true)

local batch, names, naming, packed = kits.batch, kits.names, kits.naming, kits.packed
local dimensions, Rows = kits.dimensions, kits.Rows
local shape_of = common.shape_of
local blank, same = common.blank, common.same

local builtins = {} ---@type table<string, moth.Builtin>

local MOVES_ONLY = "flops autocast"

--- The batch of a tensor, in which a 0-d example is 1-d.
local function rows_of(level, t) return batch.widened(batch.of(level, t), 1) end

--- Moves `t` to `device`: a 0-d CPU tensor may be mixed with tensors of another device, but a batch of them may not.
local function on(t, device) return t:device() == device and t or t:to(device) end

--- Adapts a vmap rule to the in-place form. A 0-d example is computed out of place and copied, since a write through a
--- view of it would have no gradient.
---@param rule moth.BatchingRule
---@return moth.BatchingRule
local function in_place(rule)
  return function(level, call)
    batch.check_writes(level, call)
    if call[1]:ndim() > 0 then return rule(level, call) end
    local functional = setmetatable({ unpack(call, 1, call.n) }, moth.op(call.op.name:sub(1, -2)))
    return call[1]:copy_(functional:forward()).inner
  end
end

--- The name rule of gather and the scatters: unifies all names but that of `dim`, whose size may differ.
local function indexed(call, x, of)
  local dim = naming.positive(call[2], #x)
  for _, t in ipairs(call:tensors()) do
    if t:ndim() == #x and x[dim] ~= nil then x = naming.unify(call, x, names.spliced(of(t), dim, dim, { false })) end
  end
  return x
end

--- Adds the entries of an op that writes, and of its in-place form, which has the same derivative.
---@param name string
---@param entry moth.Builtin
---@param vmap_in_place moth.BatchingRule?
local function with_in_place(name, entry, vmap_in_place)
  entry.lacks = entry.nested and "flops" or "nested flops"
  builtins[name] = entry
  builtins[name .. "_"] = { vmap = vmap_in_place or in_place(entry.vmap), named = entry.named, lacks = "nested flops" }
end

-- An index for each element. Where indices repeat in a write that does not add, only the last value counts.

--- The vmap rule of gather, scatter and scatter_add.
---@type moth.BatchingRule
local function elementwise(level, call)
  local out = batch.infer(level, call)
  call[1], call[2], call[3] = rows_of(level, call[1]), batch.dim(call[2]), on(rows_of(level, call[3]), out.device)
  if moth.is_tensor(call[4]) then call[4] = on(rows_of(level, call[4]), out.device) end
  return batch.shaped(level, call:forward(), out)
end

builtins.gather = {
  vjp = { x = function(grad, _, x, dim, index) return blank(grad, x:shape()):scatter_add(dim, index, grad) end },
  add_vjp = function(total, grad, dim, index) total:scatter_add_(dim, index, grad) end,
  vmap = elementwise,
  -- A 0-d tensor and a vector may index each other.
  named = function(call, x, of) return #x == call[3]:ndim() and indexed(call, x, of) or of(call[3]) end,
  nested = kits.on_shared_dims,
  lacks = MOVES_ONLY,
}

--- The source of a scatter may be larger than its index, and then only its leading corner is used.
local function into_corner(gathered, shape)
  if gathered:numel() == 0 then return blank(gathered, shape) end
  if common.product(shape) == gathered:numel() then return gathered:reshape(shape) end
  local corner, widths = gathered:ndim() > 0 and gathered or gathered:unsqueeze(1), {}
  for back = 1, #shape do
    widths[2 * back - 1], widths[2 * back] = 0, shape[#shape + 1 - back] - corner:size(-back)
  end
  return corner:pad(widths)
end

--- Reads the gradient at the positions that were written, leaving 0 for a value that a later one overwrote. It numbers
--- the values and writes the numbers in the same way, into memory of which it touches no more than that. A wrapper's
--- indices, such as vmap's, may not write to a plain tensor.
---@param grad moth.Tensor
---@param indices (moth.Tensor|false)[]
---@param read fun(t: moth.Tensor): moth.Tensor
---@param write fun(t: moth.Tensor, values: moth.Tensor, suffix: string): moth.Tensor in place, if the suffix is "_"
---@return moth.Tensor
local function of_last_writes(grad, indices, read, write)
  local gathered, options, is_plain, may_repeat = read(grad), { dtype = "int64", device = grad:device() }, true, false
  for _, index in ipairs(indices) do
    is_plain = is_plain and not (index and rawget(index, "_handlers"))
    may_repeat = may_repeat or index and not rawequal(index:numel(), 1) and index:dtype() ~= "bool"
  end
  if not may_repeat then return gathered end
  local order = moth.range(1, gathered:numel(), options):view(gathered:shape())
  local marks = write(moth[is_plain and "empty" or "zeros"](grad:shape(), options), order, is_plain and "_" or "")
  return moth.where(read(marks):eq(order), gathered, 0)
end

--- The `vjp_` of an op that adds to its first argument.
local function unchanged() end

with_in_place("scatter", {
  vjp = {
    x = function(grad, _, _, dim, index) return grad:scatter(dim, index, 0) end,
    src = function(grad, _, _, dim, index, src)
      local function read(t) return t:gather(dim, index) end
      local function write(t, values, suffix) return moth["scatter" .. suffix](t, dim, index, values) end
      return into_corner(of_last_writes(grad, { index }, read, write), src:shape())
    end,
  },
  vjp_ = function(grad, dim, index) grad:scatter_(dim, index, 0) end,
  vmap = elementwise,
  named = indexed,
  nested = kits.on_shared_dims,
})
with_in_place("scatter_add", {
  vjp = {
    x = same,
    src = function(grad, _, _, dim, index, src) return into_corner(grad:gather(dim, index), src:shape()) end,
  },
  vjp_ = unchanged,
  vmap = elementwise,
  named = indexed,
  nested = kits.on_shared_dims,
})

--- The slopes of each way to reduce: by the elements of `x` and by `values`, which are those of the source that count.
--- `own` is 1 where an element of `x` takes part, and 0 elsewhere. `total` adds a tensor like `values` to one like `x`,
--- and `read` takes the elements of one like `x` that `values` go to.
---@type table<string, fun(parts: table): moth.Tensor|number, moth.Tensor|number>
local SLOPES = {}

function SLOPES.sum() return 1, 1 end

function SLOPES.mean(parts)
  local share = parts.total(parts.own, 1):reciprocal()
  return share, parts.read(share)
end

--- Ties share the gradient evenly. As in PyTorch, an element of `x` that is left out still counts as a tie.
function SLOPES.amax(parts)
  local out = parts.reduce(parts.x, parts.values):detach()
  local x_wins, value_wins = parts.x:eq(out):to(out:dtype()), parts.values:eq(parts.read(out)):to(out:dtype())
  local share = parts.total(x_wins, value_wins):reciprocal()
  return x_wins * share, value_wins * parts.read(share)
end
SLOPES.amin = SLOPES.amax

--- The product of the other factors: that of those which are not 0, times a single other zero, which stays a variable
--- for the second derivative.
function SLOPES.prod(parts)
  local function split(t)
    local is_zero = t:eq(0)
    return { t:masked_fill(is_zero, 1), is_zero:to(t:dtype()), moth.where(is_zero, t, 0) }
  end
  local function others(all, own)
    local zeros = all[2] - own[2]
    return all[1] / own[1] * moth.where(zeros:eq(1), all[3] - own[3], zeros:eq(0))
  end
  local x, values = split(parts.x:masked_fill(parts.own:eq(0), 1)), split(parts.values)
  local all = { parts.reduce(x[1], values[1]), parts.total(x[2], values[2]), parts.total(x[3], values[3]) }
  return others(all, x), others(moth.map(all, parts.read), values)
end

--- The gradients of scatter_reduce's `x`, and of the corner of its source that the index covers.
local function reduced_gradients(grad, x, dim, index, src, reduce, include_self)
  local corner = src:ndim() > 0 and src or src:unsqueeze(1)
  for each = 1, corner:ndim() do
    corner = corner:narrow(each, 1, index:shape()[each] or 1)
  end
  local parts = { x = common.widened(x), values = common.widened(corner):view(index:shape()) }
  function parts.read(t) return t:gather(dim, index) end
  function parts.total(t, values) return t:scatter_add(dim, index, values) end
  local options = { include_self = include_self }
  function parts.reduce(t, values) return t:scatter_reduce(dim, index, values, reduce, options) end
  parts.own = include_self and parts.x:ones_like() or parts.x:ones_like():scatter(dim, index, 0)
  local by_x, by_values = SLOPES[reduce](parts)
  return moth.where(parts.own:eq(0), 0, grad * by_x), parts.read(grad) * by_values
end

with_in_place("scatter_reduce", {
  vjp = {
    x = function(grad, _, ...) return (reduced_gradients(grad, ...)) end,
    src = function(grad, _, x, dim, index, src, ...)
      return into_corner(select(2, reduced_gradients(grad, x, dim, index, src, ...)), src:shape())
    end,
  },
  vmap = elementwise,
  named = indexed,
  nested = kits.on_shared_dims,
})

builtins.take_along_dim = {
  schema = "(Tensor x, Tensor indices, dim? dim=None) -> Tensor",
  named = function(call, x, of) return call[3] and naming.broadcast(call, x, of) or { false } end,
  nested = kits.on_shared_dims,
  lacks = MOVES_ONLY,
}

function builtins.take_along_dim.composite(x, indices, dim)
  if not dim then return x:flatten():gather(1, indices:flatten()) end
  dim = common.resolve(dim, x:ndim())
  if x:ndim() ~= indices:ndim() then
    raise("the indices need as many dimensions as %s, got %s", shape_of(x), shape_of(indices))
  end
  if x:ndim() == 0 then return x:gather(1, indices) end
  local shape = common.broadcast(x:movedim(dim, -1), indices:movedim(dim, -1), 1)
  table.insert(shape, dim, -1)
  return x:expand(shape):gather(dim, indices:expand(shape))
end

-- A list of positions along one dimension

--- A batch of lists of positions along `dim`, spread over the other dimensions of a batch of this shape.
---@param index moth.Tensor of the level
---@param dim integer
---@param shape integer[]
---@param device string
---@return moth.Tensor
local function spread(index, dim, shape, device)
  local lined = { shape[1] }
  shape[dim] = index:numel()
  for each = 2, #shape do
    lined[each] = each == dim and shape[dim] or 1
  end
  return on(index.inner, device):view(lined):expand(shape)
end

--- The index of an `index_select`, read on the host, where the lengths are.
---@param call moth.Call
---@return integer[]
local function indices_of(call)
  local index = call[3]
  if index:ndim() > 1 or not (index:dtype() == "int64" or index:dtype() == "int32") then
    call:error("the index must be a vector of int32 or int64, got %s of %s", packed.show_shape(index), index:dtype())
  end
  return index:flatten():totable()
end

---@type moth.NestedRule
local function some_rows(call, x)
  local chosen = indices_of(call)
  for i, index in ipairs(chosen) do
    chosen[i] = dimensions.position(call, index, x._rows.count)
  end
  return packed.take(x, chosen)
end

--- index_select along the ragged dimension. Each row gives as many elements, so the result is a plain tensor.
---@type moth.NestedRule
local function some_of_each_row(call, x)
  local indices, rows, places, shape = indices_of(call), x._rows, {}, x:transpose(2, x._ragged):shape()
  for row, length in ipairs(rows.lengths) do
    for _, index in ipairs(indices) do
      places[#places + 1] = rows.offsets[row] + dimensions.position(call, index, length, row)
    end
  end
  shape[2] = #indices
  local picked = x.inner:transpose(1, x._ragged - 1):index_select(1, Rows.integers(places, x:device()))
  return picked:view(shape):transpose(2, x._ragged):contiguous()
end

builtins.index_select = {
  vjp = { x = function(grad, _, x, dim, index) return blank(grad, x:shape()):index_add(dim, index, grad) end },
  add_vjp = function(total, grad, dim, index) total:index_add_(dim, index, grad) end,
  named = kits.same_names,
  nested = function(call, x) return dimensions.pick(call, x, some_rows, some_of_each_row) end,
  lacks = MOVES_ONLY,
}

function builtins.index_select.vmap(level, call)
  local out = batch.infer(level, call)
  local x, dim, index = call[1], batch.resolved(call[1], call[2]), call[3]
  if not level:is(index) then return batch.shaped(level, rows_of(level, x):index_select(dim + 1, index), out) end
  if level:is(x) or x:ndim() == 0 then
    x = rows_of(level, x)
    return batch.shaped(level, x:gather(dim + 1, spread(index, dim + 1, x:shape(), out.device)), out)
  end
  local shape = { unpack(out.shape) }
  table.insert(shape, dim, level.size)
  local selected = x:index_select(dim, on(index.inner, out.device):flatten()):view(shape)
  return batch.moved(selected, dim, 1):contiguous()
end

---@type moth.BatchingRule
local function batched_index_add(level, call)
  local out = batch.infer(level, call)
  local x, dim, index = rows_of(level, call[1]), batch.resolved(call[1], call[2]) + 1, call[3]
  local source, name = rows_of(level, call[4]), call.op.name
  if level:is(index) then
    index, name = spread(index, dim, x:shape(), out.device), (name:gsub("index", "scatter"))
  end
  return batch.shaped(level, x[name](x, dim, index, source), out)
end

with_in_place("index_add", {
  vjp = { x = same, source = function(grad, _, _, dim, index) return grad:index_select(dim, index) end },
  vjp_ = unchanged,
  vmap = batched_index_add,
  named = indexed,
})

local function scaled(source, alpha)
  if not source:is_floating_point() and alpha % 1 ~= 0 then
    raise("alpha must be an integer for %s, got %g", source:dtype(), alpha)
  end
  return alpha == 1 and source or common.narrowed(source * alpha, source:dtype())
end

local ADDED = " x, dim dim, Tensor index, Tensor source, *, float alpha) -> "
builtins["index_add.alpha"] = {
  schema = "(Tensor" .. ADDED .. "Tensor",
  composite = function(x, dim, index, source, alpha) return x:index_add(dim, index, scaled(source, alpha)) end,
}
builtins["index_add_.alpha"] = {
  schema = "(Tensor(a!)" .. ADDED .. "Tensor(a!)",
  composite = function(x, dim, index, source, alpha) return x:index_add_(dim, index, scaled(source, alpha)) end,
}

builtins.embedding = {
  schema = "(Tensor indices, Tensor weight, int? padding_idx=None) -> Tensor",
  named = function(call, indices, of) return naming.appended(indices, of(call[2])[2] or false) end,
  nested = kits.on_values,
  lacks = MOVES_ONLY,
}

--- The row at `padding_idx` is read like any other, but gets no gradient.
function builtins.embedding.composite(indices, weight, padding_idx)
  if weight:ndim() ~= 2 then raise("the weight must have 2 dimensions, got %s", shape_of(weight)) end
  local count, shape, flat = weight:size(1), indices:shape(), indices:flatten()
  if not indices:is_floating_point() then -- else index_select raises a better error
    flat:ge(1):assert_all("indices start at 1, got a smaller one; ids that count from 0 need + 1")
  end
  local rows = weight:index_select(1, flat)
  if padding_idx then
    if padding_idx == 0 or size_math.max(padding_idx, -padding_idx) > count then
      raise("padding_idx must be a row from 1 to %.0f, or count from the end, got %.0f", count, padding_idx)
    end
    rows = moth.where(flat:eq(padding_idx % (count + 1)):unsqueeze(2), rows:detach(), rows)
  end
  shape[#shape + 1] = weight:size(2)
  return rows:view(shape)
end

builtins.one_hot = {
  vmap = kits.stacked,
  named = function(_, x) return naming.appended(x, false) end,
  nested = kits.on_values,
  lacks = "flops",
}

local function one_hot(x)
  if x:numel() == 0 then raise("an empty tensor does not tell how many classes there are; pass num_classes") end
  return x:one_hot(math.max(tonumber(x:to("int64"):amax():item()) or 1, 1))
end

builtins["one_hot.inferred"] =
  { schema = "(Tensor x) -> Tensor", tags = "data_dependent discrete", composite = one_hot }

-- Indices for several dimensions, and masks

--- Whether a mask has the sizes of `shape` from dimension `first` on.
local function covers(mask, shape, first)
  local sizes = { unpack(shape, first, first + mask:ndim() - 1) }
  return mask:ndim() > 0 and size_math.same_shape(sizes, mask:shape())
end

--- Replaces each mask among the indices by the positions where it is true, and describes the call's result.
---@param level moth.BatchingLevel
---@param call moth.Call
---@return moth.Description
local function without_masks(level, call)
  local indices, shape = {}, call[1]:shape()
  for _, index in ipairs(call[2]) do
    local is_mask = index and index:dtype() == "bool"
    if is_mask and level:is(index) then
      call:error("inside vmap, a mask would select more for one example than another; use where or masked_fill")
    end
    if is_mask and not covers(index, shape, #indices + 1) then
      local sizes = table.concat(index:shape(), ", ")
      call:error("a mask of {%s} does not match {%s} from dimension %d", sizes, table.concat(shape, ", "), #indices + 1)
    end
    for _, each in ipairs(is_mask and index:nonzero():unbind(2) or { index }) do
      indices[#indices + 1] = each
    end
  end
  call[2] = indices
  return batch.infer(level, call)
end

--- Aligns the batched indices. Also returns the rank to which an example's indices broadcast, and the position of those
--- dimensions in its result: that of the indexed dimensions if they are adjacent, and else 1.
---@param level moth.BatchingLevel
---@param indices (moth.Tensor|false)[]
---@param device string
---@return (moth.Tensor|false)[] indices
---@return integer ndim
---@return integer position
local function batched_indices(level, indices, device)
  local aligned, ndim, position, runs = {}, 0, 1, 0
  for dim, index in ipairs(indices) do
    ndim = math.max(ndim, index and index:ndim() or 0)
    if index and not indices[dim - 1] then
      position, runs = runs == 0 and dim or 1, runs + 1
    end
  end
  for dim, index in ipairs(indices) do
    aligned[dim] = index and level:is(index) and on(batch.widened(index.inner, ndim), device) or index
  end
  return aligned, ndim, position
end

--- The index 1..size for the dimension of the examples. As the first index, it makes the result start with the
--- examples, followed by the broadcast dimensions of the other indices.
local function examples(size, ndim, device) return batch.widened(moth.range(1, size, { device = device }), ndim) end

builtins.index = {
  vjp = { x = function(grad, _, x, indices) return blank(grad, x:shape()):index_put(indices, grad, true) end },
  add_vjp = function(total, grad, indices) total:index_put_(indices, grad, true) end,
  lacks = "named nested " .. MOVES_ONLY,
}

function builtins.index.vmap(level, call)
  local out = without_masks(level, call)
  local x, indices, ndim, position = call[1], batched_indices(level, call[2], out.device)
  if level:is(x) then
    table.insert(indices, 1, examples(level.size, ndim, out.device))
    return batch.moved(x.inner:index(indices), 2, position + 1, ndim):contiguous()
  end
  return batch.moved(x:index(indices), position, 1):contiguous()
end

--- Runs index_put as masked_fill if it has one batched mask and a scalar value; else returns nil.
---@param level moth.BatchingLevel
---@param call moth.Call
---@return moth.Tensor?
local function put_by_mask(level, call)
  local x, mask, value, shape = call[1], call[2][1], call[3], call[1]:shape()
  if #call[2] > 1 or not level:is(mask) or mask:dtype() ~= "bool" then return nil end
  if moth.is_tensor(value) and value:ndim() > 0 or call:arg("accumulate") then return nil end
  if not covers(mask, shape, 1) then return nil end
  call.op:infer(x, {}, value)
  for dim = mask:ndim() + 1, #shape do
    shape[dim] = 1
  end
  return moth[call.op.tags.inplace and "masked_fill_" or "masked_fill"](x, mask:view(shape), value).inner
end

---@type moth.BatchingRule
local function batched_index_put(level, call)
  batch.check_writes(level, call)
  local filled = put_by_mask(level, call)
  if filled then return filled end
  local out = without_masks(level, call)
  local values, indices, ndim, position = call[3], batched_indices(level, call[2], out.device)
  if moth.is_tensor(values) then
    local selected = moth.op("index"):infer(call[1], call[2])
    values = batch.widened(on(batch.of(level, values), out.device), #selected.shape)
    call[3] = batch.moved(values, position + 1, 2, ndim)
  end
  table.insert(indices, 1, examples(level.size, ndim, out.device))
  call[1], call[2] = batch.of(level, call[1]), indices
  return call:forward()
end

with_in_place("index_put", {
  vjp = {
    x = function(grad, _, _, indices, _, accumulate) return accumulate and grad or grad:index_put(indices, 0) end,
    values = function(grad, _, _, indices, _, accumulate)
      local function read(t) return t:index(indices) end
      local function write(t, values, suffix) return moth["index_put" .. suffix](t, indices, values) end
      return accumulate and read(grad) or of_last_writes(grad, indices, read, write)
    end,
  },
  vjp_ = function(grad, indices, _, accumulate)
    if not accumulate then grad:index_put_(indices, 0) end
  end,
  vmap = batched_index_put,
  named = kits.same_names,
}, batched_index_put)

builtins.nonzero = {
  vmap = function(_, call)
    call:error("inside vmap, the size of the result would differ by example; use where or masked_fill")
  end,
  lacks = "named nested",
}

builtins.masked_select = {
  schema = "(Tensor x, Tensor mask) -> Tensor",
  tags = "data_dependent",
  named = function(call, x, of) return naming.broadcast(call, x, of) and { false } end,
  lacks = "nested",
}

function builtins.masked_select.composite(x, mask)
  if mask:dtype() ~= "bool" then raise("'mask' must be bool, got %s", mask:dtype()) end
  local shape = common.broadcast(x, mask)
  return x:expand(shape):flatten():index({ mask:expand(shape):flatten() })
end

common.compile(into_corner, of_last_writes)

return builtins
