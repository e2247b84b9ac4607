--- `x[key]` and `x[key] = value` for a key that is a tensor, or a list with an item for each leading dimension. Numbers
--- and ranges take a view, and the tensors among the items then index that.
local errors = require("moth.internal.errors")
local is_list = require("moth.internal.is_list")
local library = require("moth.internal.library")
local native = require("moth.internal.native")
local tensor = require("moth.internal.tensor")

local core, is_tensor = library.namespaces.core, tensor.is_tensor

local indexing = {}

local function is_number(item) return type(item) == "number" or errors.is_integer(item) or errors.is_tracer(item) end

local function is_mask(value) return is_tensor(value) and value:dtype() == "bool" end

local function is_range(item)
  local count = is_list(item) and table.maxn(item)
  return count == 0 or count == 1 and is_number(item[1]) or count == 2 and is_number(item[1]) and is_number(item[2])
end

--- Checks the items. Returns how many dimensions they cover, and the list for the op `index` if there is a tensor.
---@param items any[]
---@return integer
---@return (moth.Tensor|false)[]?
local function survey(items)
  local covered, indices, has_tensor = 0, {}, false
  for i = 1, table.maxn(items) do
    local item = items[i]
    if is_tensor(item) or is_range(item) then
      indices[#indices + 1], has_tensor = is_tensor(item) and item, has_tensor or is_tensor(item)
    elseif not is_number(item) then
      local wanted = "a number, a tensor, or a range: {}, { index } or { first, last }"
      errors.raise("item %d of a tensor's index must be %s; got %s", i, wanted, errors.show(item))
    end
    covered = covered + (is_mask(item) and item:ndim() or 1)
  end
  return covered, has_tensor and indices or nil
end

--- As `slice`, but a range that passes an end of the dimension is an error. An empty one may lie just beyond it.
---@param t moth.Tensor
---@param dim integer
---@return moth.Tensor
local function sliced(t, dim, first, last)
  local size, from, to = t:size(dim), errors.as_number(first), errors.as_number(last)
  if rawequal(from, 0) then errors.raise("a range cannot start at 0, as indices start at 1") end
  if type(from) == "number" and type(to) == "number" then
    local least = math.max(-from, from - 1, -to - 1, to)
    if least > 0 and size < least then
      errors.raise("the range %.14g to %.14g does not fit dimension %d, of size %d", from, to, dim, size)
    end
  end
  return core.slice(t, dim, first, last)
end

--- The view of `t` that the numbers and ranges of a key leave, and the indices into that, if there are any.
---@param t moth.Tensor
---@param key any
---@return moth.Tensor
---@return (moth.Tensor|false)[]?
local function locate(t, key)
  if is_mask(key) and key:ndim() == 0 then return t:unsqueeze(1), { key:unsqueeze(1) } end
  if is_tensor(key) then return t, { key } end
  if not is_list(key) then
    errors.raise("a tensor's index must be a number, a tensor or a list, got %s", errors.show(key))
  end
  local dim, indices = survey(key)
  if dim > t:ndim() then errors.raise("an index for %d dimensions does not fit a tensor of %d", dim, t:ndim()) end
  for i = table.maxn(key), 1, -1 do -- from the last, so that an error names the dimension that the caller means
    local item = key[i]
    if is_number(item) then
      t = core.select(t, dim, item)
    elseif not is_tensor(item) and item[1] then
      t = item[2] and sliced(t, dim, item[1], item[2]) or core.select(t, dim, item[1]):unsqueeze(dim)
    end
    dim = dim - (is_mask(item) and item:ndim() or 1)
  end
  return t, indices
end

--- The only tensor among the indices, aligned to broadcast against `t`, if it is a mask that fits its dimensions.
---@param t moth.Tensor
---@param indices (moth.Tensor|false)[]
---@return moth.Tensor?
local function lone_mask(t, indices)
  local mask, before = nil, 0
  for i, index in ipairs(indices) do
    if index and (mask or not is_mask(index)) then return nil end
    if index then
      mask, before = index, i - 1
    end
  end
  ---@cast mask moth.Tensor
  local shape = tensor.example_shape(t)
  for dim, size in ipairs(tensor.example_shape(mask)) do
    if size ~= shape[before + dim] then return nil end
  end
  for _ = before + mask:ndim() + 1, #shape do
    mask = mask:unsqueeze(-1)
  end
  return mask
end

--- What 0-d tensors pick is a copy, though it reads like a view. It is marked, so that writing to it raises.
---@param t moth.Tensor
---@param key any
---@return moth.Tensor
function indexing.read(t, key)
  local view, indices = locate(t, key)
  if not indices then return rawequal(view, t) and core.view(t, t:shape()) or view end
  local picked = core.index(view, indices)
  for i = 1, #indices do
    if indices[i] and indices[i]:ndim() > 0 then return picked end
  end
  return (native.mark_picked(picked))
end

--- One value under one mask is written by `masked_fill_`, which reads no elements, and so can be traced and fused.
---@param t moth.Tensor
---@param key any
---@param value any a tensor, a number or a boolean
function indexing.write(t, key, value)
  local view, indices = locate(t, key)
  if not indices then return (is_tensor(value) and core.copy_ or core.fill_)(view, value) end
  if is_tensor(value) and (value:dtype() ~= t:dtype() or value:device() ~= t:device()) then
    value = value:to(t:device(), t:dtype())
  end
  local mask = not (is_tensor(value) and value:ndim() > 0) and lone_mask(view, indices)
  if mask then return core.masked_fill_(view, mask, value) end
  return core.index_put_(view, indices, value)
end

return indexing
