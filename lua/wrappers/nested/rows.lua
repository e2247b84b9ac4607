--- How a packed buffer divides into rows. The lengths are on the host, so no op waits for a device to learn a length.
--- The index tensors are made anew for each op: one that was kept would outlive its scope, trace or level.
local moth = require("moth")

--- Immutable, so that tensors can share one.
---@class moth.Rows
---@field lengths integer[]
---@field offsets integer[] how many elements come before each row, and then how many there are in all
---@field count integer
---@field total integer
---@field longest integer
---@field signature string equal if the lengths are
local Rows = {}
Rows.__index = Rows

--- Takes ownership of `lengths`.
---@param lengths integer[]
---@return moth.Rows
function Rows.new(lengths)
  local offsets, longest = { 0 }, 0
  for i, length in ipairs(lengths) do
    offsets[i + 1], longest = offsets[i] + length, math.max(longest, length)
  end
  local rows = { lengths = lengths, offsets = offsets, count = #lengths, total = offsets[#offsets], longest = longest }
  rows.signature = table.concat(lengths, ",")
  -- A scope searches a wrapper's fields for tensors. Behind a metatable, these lists are not.
  return setmetatable({}, { __index = setmetatable(rows, Rows) })
end

---@param list integer[]
---@param device string
---@return moth.Tensor
function Rows.integers(list, device) return moth.tensor(list, { dtype = "int64", device = device }) end

--- For each element, the row that it is in: the count of rows that start there or before.
---@param device string
---@return moth.Tensor
function Rows:owners(device)
  local starts = Rows.integers(self.offsets, device) + 1
  local marks = moth.zeros({ self.total + 1 }, { dtype = "int64", device = device }):scatter_add(1, starts, 1)
  return marks:narrow(1, 1, self.total):cumsum(1)
end

--- For each element, its index in a buffer where `before[i]` elements come before row i; by default, in its row.
---@param owners moth.Tensor
---@param before integer[]?
---@return moth.Tensor
function Rows:places(owners, before)
  local shifts, offsets, device = {}, self.offsets, owners:device()
  for i = 1, self.count do
    shifts[i] = (before and before[i] or 0) - offsets[i]
  end
  return Rows.integers(shifts, device):index_select(1, owners) + self.counting(self.total, device)
end

--- The integers from 1 to `count`, which may be 0.
---@param count integer
---@param device string
---@return moth.Tensor
function Rows.counting(count, device) return moth.range(0, count, { device = device }):narrow(1, 2, count) end

--- Which cells of a table of `count` by `longest` hold an element.
---@param device string
---@return moth.Tensor
function Rows:mask(device)
  return Rows.counting(self.longest, device):le(Rows.integers(self.lengths, device):unsqueeze(2))
end

--- For each cell of that table, the index of its element, or else `total + 1`.
---@param device string
---@return moth.Tensor
function Rows:cells(device)
  local before = Rows.integers(self.offsets, device):narrow(1, 1, self.count):unsqueeze(2)
  return moth.where(self:mask(device), before + Rows.counting(self.longest, device), self.total + 1)
end

return Rows
