--- Converts between packed rows and padded ones. An op along the ragged dimension runs its plain kernel on padded rows.
local Rows = require("moth.wrappers.nested.rows")
local moth = require("moth")
local packed = require("moth.wrappers.nested.packed")

jit.off(true, true)

local Nested = packed.key

local padding = {}

--- A plain tensor in which each row is as long as the longest.
---@param x moth.NestedTensor
---@param filler any a number, a boolean, or a 0-d tensor like the values
---@return moth.Tensor
function padding.pad(x, filler)
  local values, rows = x.inner:transpose(1, x._ragged - 1), x._rows
  local shape, device = values:shape(), values:device()
  if not moth.is_tensor(filler) then filler = moth.full({}, filler, { dtype = values:dtype(), device = device }) end
  shape[1] = 1
  local cells = moth.cat({ values, moth.expand(filler, shape) }):index_select(1, rows:cells(device):flatten())
  shape[1] = rows.longest
  table.insert(shape, 1, rows.count)
  return cells:view(shape):transpose(2, x._ragged)
end

--- The nested tensor of the leading elements of each row.
---@param padded moth.Tensor
---@param rows moth.Rows
---@param ragged integer
---@return moth.NestedTensor
function padding.unpad(padded, rows, ragged)
  local owners = rows:owners(padded:device())
  local values = padded:transpose(2, ragged):index({ owners, rows:places(owners) })
  return packed.make(values:transpose(1, ragged - 1), rows, ragged)
end

--- A copy of a call, with each nested tensor padded with zeros.
---@param call moth.Call
---@return moth.Call
function padding.with_zeros(call)
  local function padded(t) return Nested:is(t) and padding.pad(t, 0) or t end
  return moth.map(call, padded)
end

--- Rows are padded together if that makes them at most this many times larger, or makes at most this many cells.
local MOST_GROWTH, FEW_CELLS = 4, 4096

--- Lists of rows that can be padded together. The rows of each are under a quarter as long as the longest of the one
--- before, so there are few. Nil if all can be.
---@param all moth.Rows[] of each nested operand
---@return integer[][]?
local function groups_of(all)
  local count, longest, total = all[1].count, 0, 0
  for _, rows in ipairs(all) do
    longest, total = longest + rows.longest, total + rows.total
  end
  if count * longest <= math.max(MOST_GROWTH * total, FEW_CELLS) then return nil end
  local order, sizes = {}, {}
  for row = 1, count do
    order[row], sizes[row] = row, 0
    for _, rows in ipairs(all) do
      sizes[row] = sizes[row] + rows.lengths[row]
    end
  end
  table.sort(order, function(a, b) return sizes[a] > sizes[b] or sizes[a] == sizes[b] and a < b end)
  local groups, group = {}, nil
  for _, row in ipairs(order) do
    local size = group and sizes[group[1]]
    if not group or (size > MOST_GROWTH * sizes[row] and (#group + 1) * size > FEW_CELLS) then
      group = {}
      groups[#groups + 1] = group
    end
    group[#group + 1] = row
  end
  return groups
end

--- Copies the chosen rows of a nested or a plain tensor.
local function take(t, chosen)
  return Nested:is(t) and packed.take(t, chosen) or t:index_select(1, Rows.integers(chosen, t:device()))
end

--- Gives `fn(call)`, where `fn` pads the call's nested tensors and gives a tensor, or a list of them, with a row for
--- each of theirs. If a few long rows would make the padding most of the work, it is run on groups of similar rows.
---@param call moth.Call
---@param x moth.NestedTensor
---@param fn fun(call: moth.Call): any
---@return any
function padding.in_groups(call, x, fn)
  local all = {}
  for _, t in ipairs(call:tensors()) do
    all[#all + 1] = Nested:is(t) and t._rows or nil
  end
  local groups = groups_of(all)
  if not groups then return fn(call) end
  local parts, places, done, is_list = { {}, {} }, {}, 0, false
  for i, group in ipairs(groups) do
    local result = fn(moth.map(call, function(t)
      local has_rows = t:ndim() == x:ndim() and t:size(1) == x:size(1)
      return has_rows and take(t, group) or t
    end))
    is_list = not moth.is_tensor(result)
    parts[1][i], parts[2][i] = unpack(is_list and result or { result })
    for k, row in ipairs(group) do
      places[row] = done + k
    end
    done = done + #group
  end
  local first = take(moth.cat(parts[1]), places)
  return is_list and { first, take(moth.cat(parts[2]), places) } or first
end

return padding
