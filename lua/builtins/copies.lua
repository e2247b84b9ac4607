--- The built-in ops that copy elements into another arrangement, and are made of other ops.
local common = require("moth.builtins.common")
local errors = require("moth.internal.errors")
local library = require("moth.internal.library")
local moth = require("moth")

jit.off(true, true) -- each caller would take a copy of a composite into the trace cache, and gain little

local raise, resolve, shape_of = errors.raise, common.resolve, common.shape_of

--- These ops return a copy even where they have nothing to change.
local function copied(result, x) return result == x and x:clone() or result end

local function flip(x, dims)
  local result, chosen = x, common.resolve_all(dims, x:ndim())
  for dim = 1, x:ndim() do
    if chosen[dim] then result = result:index_select(dim, moth.range(x:size(dim), 1, -1, { device = x:device() })) end
  end
  return copied(result, x)
end

local function roll(x, shifts, dims)
  if #shifts ~= math.max(#dims, 1) then raise("needs a shift for each dimension, got %d for %d", #shifts, #dims) end
  if not dims[1] then return roll(x:flatten(), shifts, { 1 }):view(x:shape()) end
  local result = x
  for i, given in ipairs(dims) do
    local dim = resolve(given, x:ndim())
    local size = x:ndim() > 0 and x:size(dim) or 0
    local staying = size > 0 and math.fmod(-shifts[i], size) % size or 0 -- % alone rounds a huge shift
    if staying > 0 then result = moth.cat({ result:slice(dim, staying + 1), result:slice(dim, 1, staying) }, dim) end
  end
  return copied(result, x)
end

--- One dimension at a time, as all at once would take twice the dimensions that a tensor has.
local function tile(x, counts)
  local result, shape, inner = x, x:shape(), 1
  for _ = #shape + 1, #counts do
    table.insert(shape, 1, 1)
  end
  for dim = #shape, 1, -1 do
    local count, outer = counts[dim - #shape + #counts] or 1, 1
    if count < 0 then raise("a count cannot be negative, got %.0f", count) end
    for before = 1, dim - 1 do
      outer = outer * shape[before]
    end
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

--- A negative width cuts.
local function pad(x, widths, mode, value)
  if mode ~= "constant" then raise('the only mode is "constant", got %s', errors.show(mode)) end
  if #widths % 2 == 1 or #widths > 2 * x:ndim() then
    raise("needs two widths for each of the last dimensions of %s, got %d", shape_of(x), #widths)
  end
  errors.check_no_fraction("pad", value, x:dtype())
  local result, filler = x, moth.full({}, value or 0, { dtype = x:dtype(), device = x:device() })
  for back = 1, #widths / 2 do
    local before, after, shape = widths[2 * back - 1], widths[2 * back], result:shape()
    local dim = #shape + 1 - back
    local length = shape[dim] + math.min(before, 0) + math.min(after, 0)
    if length < 0 then raise("cannot cut %.0f from dimension %d of %s", shape[dim] - length, dim, shape_of(x)) end
    local function margin(width)
      shape[dim] = math.max(width, 0)
      return filler:expand(shape)
    end
    if before ~= 0 or after ~= 0 then
      local middle = length == shape[dim] and result or result:narrow(dim, 1 - math.min(before, 0), length)
      result = moth.cat({ margin(before), middle, margin(after) }, dim)
    end
  end
  return copied(result, x)
end

local function masked_select(x, mask)
  if mask:dtype() ~= "bool" then raise("'mask' must be bool, got %s", mask:dtype()) end
  local shape = common.broadcast(x, mask)
  return x:expand(shape):flatten():index({ mask:expand(shape):flatten() })
end

--- The row at `padding_idx` is read like any other, but gets no gradient.
local function embedding(indices, weight, padding_idx)
  if weight:ndim() ~= 2 then raise("the weight must have 2 dimensions, got %s", shape_of(weight)) end
  local count, shape, flat = weight:size(1), indices:shape(), indices:flatten()
  if not indices:is_floating_point() then -- else index_select has the better complaint
    flat:ge(1):assert_all("indices start at 1, got a smaller one; ids that count from 0 need + 1")
  end
  local rows = weight:index_select(1, flat)
  if padding_idx then
    if padding_idx == 0 or math.abs(padding_idx) > count then
      raise("padding_idx must be a row from 1 to %.0f, or count from the end, got %.0f", count, padding_idx)
    end
    rows = moth.where(flat:eq(padding_idx % (count + 1)):unsqueeze(2), rows:detach(), rows)
  end
  shape[#shape + 1] = weight:size(2)
  return rows:view(shape)
end

library.define_builtins({
  { "flip(Tensor x, dim[] dims) -> Tensor", flip },
  { "roll(Tensor x, int[] shifts, dim[] dims=[]) -> Tensor", roll },
  { "tile(Tensor x, int[] dims) -> Tensor", tile },
  { "tril(Tensor x, int diagonal=0) -> Tensor", triangle("gt") },
  { "triu(Tensor x, int diagonal=0) -> Tensor", triangle("lt") },
  { 'pad(Tensor x, int[] pad, str mode="constant", Scalar? value=None) -> Tensor', pad },
  { "resize_as_", function(x, other) return x:resize_(other:shape()) end },
  { "masked_select(Tensor x, Tensor mask) -> Tensor", masked_select, tags = { data_dependent = true } },
  { "embedding(Tensor indices, Tensor weight, int? padding_idx=None) -> Tensor", embedding },
})
