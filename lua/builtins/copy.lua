--- The ops that copy, convert, read and rearrange elements.
local common = require("moth.builtins.support.common")
local errors = require("moth.internal.errors")
local kits = require("moth.builtins.support.kits")
local moth = require("moth")
local size_math = require("moth.builtins.support.size_math")

jit.off(true, true)

local batch, names, naming, packed = kits.batch, kits.names, kits.naming, kits.packed
local dimensions, elements, Rows = kits.dimensions, kits.elements, kits.Rows
local shape_of = common.shape_of
local same, zero = common.same, common.zero
local raise = errors.raise

local builtins = {} ---@type table<string, moth.Builtin>

local MOVES_ONLY = "flops autocast"

builtins.clone =
  { vjp = { x = same }, vmap = kits.stacked, named = kits.same_names, nested = kits.on_values, lacks = MOVES_ONLY }
builtins.to = builtins.clone

builtins.contiguous = { vjp = { x = same }, named = kits.same_names, nested = kits.on_values, lacks = MOVES_ONLY }

function builtins.contiguous.composite(x) return x:is_contiguous() and x or x:clone() end

--- Each example may be contiguous although the batch is not, and then nothing is copied.
function builtins.contiguous.vmap(_, call)
  local x = call[1].inner
  return call[1]:is_contiguous() and x:view(x:shape()) or x:contiguous()
end

builtins.copy_ = { vjp = { x = zero, src = same } }
builtins.fill_ = { vjp = { x = zero, value = same } }
builtins.zero_ =
  { schema = "(Tensor(a!) x) -> Tensor(a!)", tags = "pointwise", composite = function(x) return x:fill_(0) end }
builtins.resize_ = { lacks = "vjp vmap named nested flops autocast" }
builtins.resize_as_ = {
  composite = function(x, other) return x:resize_(other:shape()) end,
  vjp = false,
  lacks = "named nested flops autocast",
}

---@type moth.BatchingRule
local function unreadable(_, call)
  call:error("inside vmap, the elements differ by example; return the tensor, or choose with where")
end

builtins.item = { vmap = unreadable, named = kits.no_names, lacks = "nested" }
builtins.totable =
  { vmap = unreadable, named = kits.no_names, nested = function(_, x) return moth.map(x:unbind(), moth.totable) end }

builtins.cat = {
  vjp = {
    tensors = function(grad, _, tensors, dim)
      local parts, first = {}, 1
      for i = 1, #tensors do
        local t = tensors[i]
        if t:ndim() == grad:ndim() then
          local after = first + t:size(dim)
          parts[i], first = grad:slice(dim, first, after - 1), after
        else
          parts[i] = moth.zeros({ 0 }, { dtype = grad:dtype(), device = grad:device() })
        end
      end
      return parts
    end,
  },
  reads_shapes = true,
  named = kits.unified_names,
  lacks = MOVES_ONLY,
}

--- As in PyTorch, cat accepts an empty 1-d tensor beside any shape, and its dtype takes part in promotion.
function builtins.cat.vmap(level, call)
  local out = call:infer()
  local parts, dim = {}, call[2] > 0 and call[2] or call[2] + #out.shape + 1
  local nothing = batch.shape(level, out.shape)
  nothing[dim + 1] = 0
  for i, t in ipairs(call[1]) do
    parts[i] = t:ndim() == #out.shape and batch.of(level, t) or batch.of(level, t):view(nothing)
  end
  return moth.cat(parts, dim + 1)
end

function builtins.cat.nested(call, x)
  local tensors, chosen = call[1], dimensions.chosen(call, x)
  if not (chosen.has[1] or chosen.has[x._ragged]) then return dimensions.regular(call, x, chosen) end
  local lengths, before, joined, done = {}, {}, {}, 0
  for k, t in ipairs(tensors) do
    packed.check_layout(call, x, t)
    if not chosen.has[1] then packed.check_count(call, x, t) end
    for row, length in ipairs(t._rows.lengths) do
      local run = chosen.has[1] and #lengths + 1 or (row - 1) * #tensors + k
      lengths[run], before[run], joined[row] = length, done, (joined[row] or 0) + length
      done = done + length
    end
  end
  local dim, runs = x._ragged - 1, Rows.new(lengths)
  local values = moth.cat(packed.unwrap(tensors), dim)
  if chosen.has[1] then return packed.make(values, runs, x._ragged) end
  return packed.make(packed.gathered(values, dim, runs, before), Rows.new(joined), x._ragged)
end

builtins.stack = {
  vjp = { tensors = function(grad, _, _, dim) return grad:unbind(dim) end },
  named = kits.with_new_dim,
  nested = kits.decomposed,
  lacks = "flops autocast",
}

function builtins.stack.vmap(level, call)
  call:infer()
  return moth.stack(moth.map(call[1], function(t) return batch.of(level, t) end), batch.dim(call[2]))
end

--- This checks the shapes itself, as the shape rule would see only a bound for the size of a ragged dimension.
function builtins.stack.composite(tensors, dim)
  if not tensors[1] then raise("needs at least one tensor") end
  local parts, shape = {}, shape_of(tensors[1])
  for i, each in ipairs(tensors) do
    local own = shape_of(each)
    if own ~= shape then raise("tensor %d has the shape {%s}, but the first has {%s}", i, own, shape) end
    parts[i] = each:unsqueeze(dim)
  end
  return moth.cat(parts, dim)
end

--- The entry of a composite that moves elements, and keeps each dimension's place.
---@param schema string
---@param composite function
---@param nested moth.NestedRule?
---@return moth.Builtin
local function moving(schema, composite, nested)
  return { schema = schema, composite = composite, named = kits.same_names, nested = nested, lacks = MOVES_ONLY }
end

--- Clones `x` if the op had nothing to change, since the result must not alias it.
local function copied(result, x) return result == x and x:clone() or result end

local function flip(x, dims)
  local result, chosen = x, common.resolve_all(dims, x:ndim())
  for dim = 1, x:ndim() do
    if chosen[dim] then result = result:index_select(dim, moth.range(x:size(dim), 1, -1, { device = x:device() })) end
  end
  return copied(result, x)
end

builtins.flip = moving("(Tensor x, dim[] dims) -> Tensor", flip, kits.on_shared_dims)

--- `shift % size`, which alone would round a huge shift.
local function wrapped(shift, size)
  local rest = type(shift + size) == "number" and math.fmod(shift, size) or shift
  return rest % size
end

local function roll(x, shifts, dims)
  if #shifts ~= math.max(#dims, 1) then raise("needs a shift for each dimension, got %d for %d", #shifts, #dims) end
  if not dims[1] then return roll(x:flatten(), shifts, { 1 }):view(x:shape()) end
  local result = x
  for i, given in ipairs(dims) do
    local dim = common.resolve(given, x:ndim())
    local size = x:ndim() > 0 and x:size(dim) or 0
    local staying = wrapped(-shifts[i], size_math.max(size, 1))
    if not rawequal(staying, 0) then
      result = moth.cat({ result:slice(dim, staying + 1), result:slice(dim, 1, staying) }, dim)
    end
  end
  return copied(result, x)
end

builtins.roll = moving("(Tensor x, int[] shifts, dim[] dims=[]) -> Tensor", roll, kits.on_shared_dims)

builtins.tile = {
  schema = "(Tensor x, int[] dims) -> Tensor",
  named = function(call, x) return naming.unify(call, x, names.none(#call[2])) end,
  lacks = "nested " .. MOVES_ONLY,
}

--- Tiles one dimension at a time, as one expand for all could exceed the limit on dimensions.
function builtins.tile.composite(x, counts)
  local result, shape, inner = x, x:shape(), 1
  for _ = #shape + 1, #counts do
    table.insert(shape, 1, 1)
  end
  for dim = #shape, 1, -1 do
    local count, outer = counts[dim - #shape + #counts] or 1, common.product(shape, 1, dim - 1)
    if count < 0 then raise("a count cannot be negative, got %.0f", count) end
    inner = inner * shape[dim]
    if count ~= 1 then result = result:reshape({ outer, 1, inner }):expand({ outer, count, inner }):clone() end
    shape[dim], inner = shape[dim] * count, inner * count
  end
  return copied(result, x):view(shape)
end

---@param is_cleared "gt"|"lt" how the column of an element that is cleared compares with that of the diagonal
---@return function
local function triangle(is_cleared)
  return function(x, diagonal)
    if x:ndim() < 2 then raise("needs at least 2 dimensions, got %s", shape_of(x)) end
    local options = { device = x:device() }
    local on_diagonal = moth.range(1, x:size(-2), options):unsqueeze(2) + diagonal
    return x:masked_fill(moth[is_cleared](moth.range(1, x:size(-1), options), on_diagonal), 0)
  end
end

local function on_matrices(call, x) return elements.on_last(call, x, 2) end

builtins.tril = moving("(Tensor x, int diagonal=0) -> Tensor", triangle("gt"), on_matrices)
builtins.triu = moving("(Tensor x, int diagonal=0) -> Tensor", triangle("lt"), on_matrices)

--- Where each element comes from, when a dimension of this size is padded with its own elements. As in PyTorch, a
--- circle leaves out what is cropped, and a reflection does not.
---@return moth.Tensor
local function sources(size, before, after, mode, device)
  local at = moth.range(1 - before, size + after, { device = device })
  if mode == "replicate" then return at:clamp(1, size) end
  if mode == "reflect" then return size - (size - 1 - (at - 1):abs()):abs() end
  local first = 1 - size_math.min(before, 0)
  return (at - first) % size_math.max(size + size_math.min(after, 0) - first + 1, 1) + first
end

--- Passes `t` through `step(t, dim, sources)` for each dimension of `shape` that has a width.
local function by_sources(t, shape, widths, mode, step)
  for back = 1, #widths / 2 do
    local before, after, dim = widths[2 * back - 1], widths[2 * back], #shape + 1 - back
    if before ~= 0 or after ~= 0 then t = step(t, dim, sources(shape[dim], before, after, mode, t:device())) end
  end
  return t
end

local function added_to_sources(grad, shape, widths, mode)
  return by_sources(grad, shape, widths, mode, function(t, dim, index)
    local sizes = t:shape()
    sizes[dim] = shape[dim]
    return common.blank(t, sizes):index_add(dim, index, t)
  end)
end

builtins.pad = {
  vjp = {
    x = function(grad, _, x, widths, mode)
      if mode ~= "constant" then return added_to_sources(grad, x:shape(), widths, mode) end
      local opposite = {}
      for i = 1, #widths do
        opposite[i] = -widths[i]
      end
      return grad:pad(opposite)
    end,
  },
  vmap = kits.stacked,
  named = kits.same_names,
  nested = function(call, x) return elements.on_last(call, x, math.ceil(#call[2] / 2)) end,
  lacks = MOVES_ONLY,
}

--- A negative width crops.
function builtins.pad.composite(x, widths, mode, value)
  common.infer("pad", x, widths, mode, value)
  if mode ~= "constant" then return copied(by_sources(x, x:shape(), widths, mode, moth.index_select), x) end
  local result, filler = x, moth.full({}, value or 0, { dtype = x:dtype(), device = x:device() })
  for back = 1, #widths / 2 do
    local before, after, shape = widths[2 * back - 1], widths[2 * back], result:shape()
    local dim = #shape + 1 - back
    local length = shape[dim] + size_math.min(before, 0) + size_math.min(after, 0)
    local function margin(width)
      shape[dim] = size_math.max(width, 0)
      return filler:expand(shape)
    end
    if before ~= 0 or after ~= 0 then
      local middle = length == shape[dim] and result or result:narrow(dim, 1 - size_math.min(before, 0), length)
      result = moth.cat({ margin(before), middle, margin(after) }, dim)
    end
  end
  return copied(result, x)
end

return builtins
