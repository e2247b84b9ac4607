--- The ops that pick, join and rearrange the elements of nested tensors.
local Rows = require("moth.wrappers.nested.rows")
local dimensions = require("moth.wrappers.nested.dimensions")
local moth = require("moth")
local packed = require("moth.wrappers.nested.packed")

jit.off(true, true)

local Nested, make, refuse, show_shape = packed.key, packed.make, packed.refuse, packed.show_shape

---@type table<string, moth.NestedRule>
local rules = {}

---@param x moth.NestedTensor
---@param first integer
---@param last integer
---@return moth.Tensor
local function values_of_rows(x, first, last)
  local offsets = x._rows.offsets
  return x.inner:narrow(x._ragged - 1, offsets[first] + 1, offsets[last + 1] - offsets[first])
end

--- An index from 1 up.
---@param call moth.Call
---@param index integer
---@param count integer
---@param row integer? that it is in, unless it picks one
---@return integer
local function resolved(call, index, count, row)
  if index == 0 then call:error("indices start at 1, got 0") end
  if math.abs(index) > count then
    call:error("index %.0f is out of range for %.0f %s", index, count, row and "elements in row " .. row or "rows")
  end
  return index > 0 and index or index + count + 1
end

--- A rule for an op with one dimension, given those for where that is the first, and the ragged one.
---@param on_rows moth.NestedRule
---@param on_ragged moth.NestedRule?
---@return moth.NestedRule
local function picking(on_rows, on_ragged)
  return function(call, x)
    if x ~= call[1] or Nested:is(call[3]) then refuse(call, "the index cannot be nested") end
    local chosen = dimensions.chosen(call, x)
    if chosen.has[1] then return on_rows(call, x) end
    if not chosen.has[x._ragged] then return dimensions.regular(call, x, chosen, Nested:unwrap(call)) end
    if on_ragged then return on_ragged(call, x) end
    call:error("there is no view along the ragged dimension of %s; index_select copies from it", show_shape(x))
  end
end

local function by_parts() end

for name in ("unbind narrow split chunk"):gmatch("%S+") do
  rules[name] = picking(by_parts)
end

rules.select = picking(function(call, x)
  local row = resolved(call, call[3], x._rows.count)
  return values_of_rows(x, row, row)
end)

rules.slice = picking(function(call, x)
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
  return make(values_of_rows(x, first, last), Rows.new(lengths), x._ragged)
end)

--- The index of an `index_select`, read on the host, where the lengths are.
---@param call moth.Call
---@return integer[]
local function indices_of(call)
  local index = call[3]
  if index:ndim() > 1 or not (index:dtype() == "int64" or index:dtype() == "int32") then
    call:error("the index must be a vector of int32 or int64, got %s of %s", show_shape(index), index:dtype())
  end
  return index:flatten():totable()
end

---@type moth.NestedRule
local function some_rows(call, x)
  local chosen = indices_of(call)
  for i, index in ipairs(chosen) do
    chosen[i] = resolved(call, index, x._rows.count)
  end
  return packed.take(x, chosen)
end

--- As many come from each row, so the result is plain.
---@type moth.NestedRule
local function some_of_each_row(call, x)
  local indices, rows, places, shape = indices_of(call), x._rows, {}, x:transpose(2, x._ragged):shape()
  for row, length in ipairs(rows.lengths) do
    for _, index in ipairs(indices) do
      places[#places + 1] = rows.offsets[row] + resolved(call, index, length, row)
    end
  end
  shape[2] = #indices
  local picked = x.inner:transpose(1, x._ragged - 1):index_select(1, Rows.integers(places, x:device()))
  return picked:view(shape):transpose(2, x._ragged):contiguous()
end

rules.index_select = picking(some_rows, some_of_each_row)

function rules.totable(_, x) return moth.map(x:unbind(), moth.totable) end

function rules.cat(call, x)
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
  local values = moth.cat(Nested:unwrap(tensors), dim)
  if chosen.has[1] then return make(values, runs, x._ragged) end
  return make(packed.gathered(values, dim, runs, before), Rows.new(joined), x._ragged)
end

function rules.permute(call, x)
  local given = dimensions.chosen(call, x).given
  if #given ~= x:ndim() then call:error("needs each of %d dimensions, got %d", x:ndim(), #given) end
  if given[1] ~= 1 then refuse(call, "the rows of a nested tensor must stay its first dimension") end
  local order, ragged = {}, 0
  for dim = 2, #given do
    order[dim - 1], ragged = given[dim] - 1, given[dim] == x._ragged and dim or ragged
  end
  return make(x.inner:permute(order), x._rows, ragged)
end

---@param sizes integer[]
---@param first integer
---@param last integer
---@return integer
local function product(sizes, first, last)
  local total = 1
  for dim = first, last do
    total = total * sizes[dim]
  end
  return total
end

--- The shape has the number of rows first, and -1 for the ragged dimension. Each side of that is reshaped by itself.
function rules.view(call, x)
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
    call:error("cannot make %s into {%s}; %s", show_shape(x), table.concat(shape, ", "), rule)
  end
  shape[ragged] = x._rows.total
  return make(moth[call.op.name](x.inner, { unpack(shape, 2) }), x._rows, ragged)
end
rules.reshape = rules.view

function rules.expand(call, x)
  local shape = call[2]
  if #shape ~= x:ndim() or shape[x._ragged] ~= -1 or shape[1] ~= -1 and shape[1] ~= x:size(1) then
    local rule = "keep the rows first, and write -1 for the ragged dimension"
    call:error("cannot expand %s to {%s}; %s", show_shape(x), table.concat(shape, ", "), rule)
  end
  return make(x.inner:expand({ unpack(shape, 2) }), x._rows, x._ragged)
end

function rules.flatten(call, x)
  local first, last = packed.dimension(call, call[2], x:ndim()), packed.dimension(call, call[3], x:ndim())
  local rows, ragged = x._rows, x._ragged
  if first > last then call:error("start_dim %d is after end_dim %d", first, last) end
  if first == last then return x:view(x:shape()) end
  if first == 1 and ragged == 2 then return x.inner:flatten(1, last - 1) end
  if first == 1 or first < ragged and last >= ragged then
    refuse(call, "it would move elements past the ragged dimension of %s", show_shape(x))
  end
  if first == ragged then
    local lengths, factor = {}, product(x:shape(), first + 1, last)
    for row, length in ipairs(rows.lengths) do
      lengths[row] = length * factor
    end
    rows = Rows.new(lengths)
  end
  return make(x.inner:flatten(first - 1, last - 1), rows, last < ragged and ragged - (last - first) or ragged)
end

function rules.squeeze(call, x)
  if dimensions.chosen(call, x).has[x._ragged] then
    call:error("the ragged dimension of %s has no one size; list the others to squeeze", show_shape(x))
  end
end

for name in ("transpose t unsqueeze stack normalize"):gmatch("%S+") do
  rules[name] = by_parts
end

return rules
