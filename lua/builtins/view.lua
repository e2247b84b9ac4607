--- The views. Under vmap, the result is a view of the batch just where that of an example would be one.
local common = require("moth.builtins.support.common")
local kits = require("moth.builtins.support.kits")
local moth = require("moth")
local overlaps = require("moth.internal.tensor").overlaps
local raise = require("moth.internal.errors").raise
local size_math = require("moth.builtins.support.size_math")

jit.off(true, true)

local batch, names, naming, packed = kits.batch, kits.names, kits.naming, kits.packed
local dimensions, Rows = kits.dimensions, kits.Rows
local product, resolve = common.product, common.resolve
local blank, inverse_of, same = common.blank, common.inverse_of, common.same

local builtins = {} ---@type table<string, moth.Builtin>

-- Other shapes

local function reshaped_back(grad, _, x) return grad:reshape(x:shape()) end

--- The product of up to 7 sizes, unrolled because a loop would keep the handler from being compiled.
---@param s integer[]
---@return integer
local function count(s)
  return (s[1] or 1) * (s[2] or 1) * (s[3] or 1) * (s[4] or 1) * (s[5] or 1) * (s[6] or 1) * (s[7] or 1)
end

--- The vmap rule of view and reshape.
---@type moth.BatchingRule
local function rearranged(level, call)
  local x, shape = call[1], call[2]
  local is_whole = not shape[8] and count(shape) == x:numel()
  call[1], call[2] = x.inner, batch.shape(level, is_whole and shape or call:infer().shape)
  return (call:forward())
end

---@type moth.BatchingRule
local function viewed(level, call) return (batch.shaped(level, call[1].inner, call:infer())) end

--- A dimension keeps its name if it keeps its size, and its place among the elements.
---@type moth.NameRule
local function reshaped_names(call, x)
  local function spans_of(t)
    local spans, before = {}, 1
    for dim, size in ipairs(t:shape()) do
      spans[dim], before = ("%s after %.0f"):format(size, before), before * (tonumber(size) or -1)
    end
    return spans
  end
  return function(result)
    local list, spans = names.none(result:ndim()), spans_of(result)
    for dim, span in ipairs(spans_of(call[1])) do
      local at = names.find(spans, span)
      if at then
        list[at], spans[at] = x[dim], false
      elseif x[dim] then
        call:error("it does not support names on a dimension that it changes, here %q; %s", x[dim], naming.DROP_THEM)
      end
    end
    return list
  end
end

--- The nested rule of view and reshape. The shape has the number of rows first, and -1 for the ragged dimension. The
--- dimensions on each side of that one are reshaped separately.
local function nested_view(call, x)
  local shape, own, ragged = { unpack(call[2]) }, x:shape(), 0
  for dim = #shape, 2, -1 do
    ragged = shape[dim] == -1 and dim or ragged
  end
  local fits = ragged > 0
    and shape[1] == own[1]
    and product(shape, 2, ragged - 1) == product(own, 2, x._ragged - 1)
    and product(shape, ragged + 1, #shape) == product(own, x._ragged + 1, #own)
  if not fits then
    local rule = "keep the rows first, write -1 for the ragged dimension, and move no element past it"
    call:error("cannot make %s into {%s}; %s", packed.show_shape(x), table.concat(shape, ", "), rule)
  end
  shape[ragged] = x._rows.total
  return packed.make(moth[call.op.name](x.inner, { unpack(shape, 2) }), x._rows, ragged)
end

for _, name in ipairs({ "view", "reshape" }) do
  builtins[name] = { vjp = { x = reshaped_back }, vmap = rearranged, named = reshaped_names, nested = nested_view }
end

function builtins.reshape.composite(x, shape) return x:contiguous():view(shape) end

builtins.squeeze = {
  vjp = { x = reshaped_back },
  vmap = viewed,
  named = function(call, x)
    local shape, dims = call[1]:shape(), call[2]
    local function is_kept(dim) return shape[dim] ~= 1 or dims and not (dims[1] and naming.has(dims, dim, #x)) end
    return naming.filtered(x, is_kept)
  end,
  nested = function(call, x)
    if dimensions.chosen(call, x).has[x._ragged] then
      call:error("the ragged dimension of %s has no one size; list the others to squeeze", packed.show_shape(x))
    end
  end,
}

function builtins.squeeze.composite(x, dims)
  local chosen, shape = common.resolve_all(dims or {}, x:ndim()), {}
  for dim, size in ipairs(x:shape()) do
    if size ~= 1 or (dims and not chosen[dim]) then shape[#shape + 1] = size end
  end
  return x:view(shape)
end

builtins.unsqueeze = { vjp = { x = reshaped_back }, named = kits.with_new_dim, nested = kits.decomposed }

function builtins.unsqueeze.composite(x, dim)
  local shape = x:shape()
  table.insert(shape, resolve(dim, #shape + 1), 1)
  return x:view(shape)
end

function builtins.unsqueeze.vmap(level, call)
  if not batch.is_dim(call[1], call[2]) then return (viewed(level, call)) end
  return (call[1].inner:unsqueeze(batch.dim(call[2])))
end

builtins.flatten = {
  schema = "(Tensor(a) x, dim start_dim=1, dim end_dim=-1) -> Tensor(a)",
  tags = "view",
  named = function(call, x)
    local first, last = naming.positive(call[2], #x), naming.positive(call[3], #x)
    if #x == 0 then return { false } end
    return first >= last and x or names.spliced(x, first, last, { false })
  end,
}

function builtins.flatten.composite(x, start_dim, end_dim)
  if start_dim == 1 and end_dim == -1 then return x:reshape({ x:numel() }) end
  local first, last, shape = resolve(start_dim, x:ndim()), resolve(end_dim, x:ndim()), { 1 }
  if first > last then raise("start_dim %d is after end_dim %d", first, last) end
  for dim, size in ipairs(x:shape()) do
    local merged = dim > first and dim <= last
    local at = merged and first or dim > last and dim - last + first or dim
    shape[at] = merged and shape[at] * size or size
  end
  return x:reshape(shape)
end

function builtins.flatten.nested(call, x)
  local first, last = packed.dimension(call, call[2], x:ndim()), packed.dimension(call, call[3], x:ndim())
  local rows, ragged = x._rows, x._ragged
  if first > last then call:error("start_dim %d is after end_dim %d", first, last) end
  if first == last then return x:view(x:shape()) end
  if first == 1 and ragged == 2 then return x.inner:flatten(1, last - 1) end
  if first == 1 or first < ragged and last >= ragged then
    packed.refuse(call, "it would move elements past the ragged dimension of %s", packed.show_shape(x))
  end
  if first == ragged then
    local lengths, factor = {}, product(x:shape(), first + 1, last)
    for row, length in ipairs(rows.lengths) do
      lengths[row] = length * factor
    end
    rows = Rows.new(lengths)
  end
  return packed.make(x.inner:flatten(first - 1, last - 1), rows, last < ragged and ragged - (last - first) or ragged)
end

builtins.unflatten = {
  schema = "(Tensor(a) x, dim dim, int[] sizes) -> Tensor(a)",
  tags = "view",
  named = function(call, x)
    local dim = resolve(call[2], #x)
    return #call[3] == 1 and x or names.spliced(x, dim, dim, names.none(#call[3]))
  end,
}

function builtins.unflatten.composite(x, dim, sizes)
  dim = resolve(dim, x:ndim())
  local shape = x:shape()
  if not (shape[1] and sizes[1]) then raise("needs a dimension to split, and at least one size") end
  local whole, known, open = table.remove(shape, dim), 1, nil
  for i, size in ipairs(sizes) do
    table.insert(shape, dim + i - 1, size)
    if size == -1 and not open then
      open = dim + i - 1
    else
      known = size < 0 and 0 / 0 or known * size
    end
  end
  if not (open and known > 0 and whole % known == 0 or not open and known == whole) then
    raise("cannot split a size of %.0f into {%s}", whole, size_math.show(sizes, ", "))
  end
  if open then shape[open] = whole / known end
  return x:view(shape)
end

function builtins.unflatten.nested(call, x)
  local dim = packed.dimension(call, call[2], x:ndim())
  if dim == 1 or dim == x._ragged then packed.refuse(call, "it cannot split the rows or the ragged dimension") end
  return packed.make(x.inner:unflatten(dim - 1, call[3]), x._rows, x._ragged + (dim < x._ragged and #call[3] - 1 or 0))
end

builtins.expand =
  { vjp = { x = same }, named = function(call, x) return naming.unify(call, x, names.none(#call[2])) end }

function builtins.expand.vmap(level, call)
  local shape = call:infer().shape
  return (batch.widened(call[1].inner, #shape):expand(batch.shape(level, shape)))
end

function builtins.expand.nested(call, x)
  local shape = call[2]
  if #shape ~= x:ndim() or shape[x._ragged] ~= -1 or shape[1] ~= -1 and shape[1] ~= x:size(1) then
    local rule = "keep the rows first, and write -1 for the ragged dimension"
    call:error("cannot expand %s to {%s}; %s", packed.show_shape(x), table.concat(shape, ", "), rule)
  end
  return packed.make(x.inner:expand({ unpack(shape, 2) }), x._rows, x._ragged)
end

builtins.detach = { vjp = false, vmap = kits.stacked, named = kits.same_names, nested = kits.on_values }

-- Other orders

local function permuted_names(x, order)
  local permuted = {}
  for i, dim in ipairs(order) do
    permuted[i] = names.find(order, dim) == i and x[naming.positive(dim, #x)] or false
  end
  return permuted
end

builtins.permute = {
  vjp = { x = function(grad, _, _, dims) return grad:permute(inverse_of(dims)) end },
  named = function(call, x) return permuted_names(x, call[2]) end,
}

function builtins.permute.vmap(_, call)
  call:infer()
  local order = batch.dims(call[2])
  table.insert(order, 1, 1)
  return (call[1].inner:permute(order))
end

function builtins.permute.nested(call, x)
  local given = dimensions.chosen(call, x).given
  if #given ~= x:ndim() then call:error("needs each of %d dimensions, got %d", x:ndim(), #given) end
  if given[1] ~= 1 then packed.refuse(call, "the rows of a nested tensor must stay its first dimension") end
  local order, ragged = {}, 0
  for dim = 2, #given do
    order[dim - 1], ragged = given[dim] - 1, given[dim] == x._ragged and dim or ragged
  end
  return packed.make(x.inner:permute(order), x._rows, ragged)
end

local function swapped(x, first, second)
  local result, a, b = { unpack(x) }, naming.positive(first, #x), naming.positive(second, #x)
  if x[a] ~= nil and x[b] ~= nil then
    result[a], result[b] = x[b], x[a]
  end
  return result
end

builtins.transpose = {
  vjp = { x = function(grad, _, _, dim0, dim1) return grad:transpose(dim0, dim1) end },
  named = function(call, x) return swapped(x, call[2], call[3]) end,
  nested = kits.decomposed,
}

function builtins.transpose.composite(x, dim0, dim1)
  local order, a, b = {}, resolve(dim0, x:ndim()), resolve(dim1, x:ndim())
  for dim = 1, x:ndim() do
    order[dim] = dim == a and b or dim == b and a or dim
  end
  return x:permute(order)
end

function builtins.transpose.vmap(level, call)
  local x, a, b = call[1], call[2], call[3]
  if not (batch.is_dim(x, a) and batch.is_dim(x, b)) then return (viewed(level, call)) end -- it is 0-d, or wrong
  return (x.inner:transpose(batch.dim(a), batch.dim(b)))
end

builtins.t = {
  schema = "(Tensor(a) x) -> Tensor(a)",
  tags = "view",
  composite = function(x)
    if x:ndim() > 2 then raise("needs at most 2 dimensions, got %d; use transpose", x:ndim()) end
    return x:transpose(1, -1)
  end,
  named = function(_, x) return swapped(x, 1, -1) end,
  nested = kits.decomposed,
}

--- The permutation that takes the dimensions `source` to `destination`, and leaves the others in their order.
local function moved_order(ndim, source, destination)
  if #source ~= #destination then
    raise("needs a destination for each of %d dimensions, got %d", #source, #destination)
  end
  local moved, order, rest = common.resolve_all(source, ndim), {}, 1
  common.resolve_all(destination, ndim)
  for i, dim in ipairs(destination) do
    order[resolve(dim, ndim)] = resolve(source[i], ndim)
  end
  for dim = 1, ndim do
    while moved[rest] do
      rest = rest + 1
    end
    if not order[dim] then
      order[dim], rest = rest, rest + 1
    end
  end
  return ndim > 0 and order or {}
end

builtins.movedim = {
  schema = "(Tensor(a) x, dim[] source, dim[] destination) -> Tensor(a)",
  tags = "view",
  composite = function(x, source, destination) return x:permute(moved_order(x:ndim(), source, destination)) end,
  named = function(call, x) return permuted_names(x, moved_order(#x, call[2], call[3])) end,
  nested = kits.decomposed,
}

--- The gradient of a tensor of this shape, of which `view` has taken some elements, or some several times.
---@param grad moth.Tensor
---@param shape integer[]
---@param view function
---@return moth.Tensor
local function scattered(grad, shape, view, ...)
  local at = view(moth.range(1, product(shape), { device = grad:device() }):view(shape), ...)
  return blank(grad, { product(shape) }):index_add(1, at:flatten(), grad:flatten()):view(shape)
end

builtins.diagonal = {
  vjp = { x = function(grad, _, x, ...) return scattered(grad, x:shape(), moth.diagonal, ...) end },
  add_vjp = function(total, grad, offset, dim1, dim2) total:diagonal(offset, dim1, dim2):add_(grad) end,
  named = function(call, x) return naming.appended(naming.without(x, { call[3], call[4] }), false) end,
  lacks = "nested",
}

function builtins.diagonal.vmap(_, call)
  call:infer()
  return (call[1].inner:diagonal(call[2], batch.dim(call[3]), batch.dim(call[4])))
end

builtins.unfold = {
  vjp = { x = function(grad, _, x, ...) return scattered(grad, x:shape(), moth.unfold, ...) end },
  named = function(_, x) return naming.appended(x, false) end,
  nested = kits.on_shared_dims,
}

function builtins.unfold.vmap(level, call)
  local out = call:infer()
  return batch.shaped(level, batch.widened(call[1].inner, 1):unfold(batch.dim(call[2]), call[3], call[4]), out)
end

builtins.as_strided = {
  vjp = { x = function(grad, _, x, ...) return scattered(grad, x:shape(), moth.as_strided, ...) end },
  add_vjp = function(total, grad, shape, strides, offset)
    local part = total:as_strided(shape, strides, offset)
    if overlaps(part) then
      total:add_(scattered(grad, total:shape(), moth.as_strided, shape, strides, offset))
    else
      part:add_(grad)
    end
  end,
  lacks = "named nested",
}

function builtins.as_strided.vmap(level, call)
  call:infer()
  local x = call[1]
  return (x.inner:as_strided(batch.shape(level, call[2]), { x:numel(), unpack(call[3]) }, call[4]))
end

common.compile(count, rearranged, viewed, builtins.t.composite)
for _, name in ipairs({ "unsqueeze", "expand", "permute", "transpose", "diagonal" }) do
  common.compile(builtins[name].vmap)
end

return builtins
