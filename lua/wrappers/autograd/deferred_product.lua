--- The gradient of a sparse factor: a matrix product that is put off, as it is often read only where the factor has
--- values, and the whole may not fit in memory. It stands for `left:matmul(right:t())`.
local moth = require("moth")

jit.off(true, true)

local Product = moth.wrapper({ name = "deferred product" })

---@param left moth.Tensor
---@param right moth.Tensor
---@return moth.Tensor
local function new(left, right)
  local description = { shape = { left:size(1), right:size(1) }, dtype = left:dtype(), device = left:device() }
  return Product:new(description, { left = left, right = right:to(left:dtype()) }) -- under autocast they differ
end

---@param t moth.Tensor
---@return moth.Tensor
local function whole(t) return Product:is(t) and t.left:matmul(t.right:t()) or t end

---@type moth.Handler
local function on_whole(_, call) return moth.map(call, whole):forward() end

local ops = {}

--- By a list of rows and one of columns, unless the whole is the smaller.
function ops.index(self, call)
  local t, rows, columns = call[1], call[2][1], call[2][2]
  local function is_list(index) return index and index:ndim() == 1 and index:dtype() ~= "bool" end
  local is_pairs = #call[2] == 2 and is_list(rows) and is_list(columns)
  if not (self:is(t) and is_pairs) or t:numel() <= rows:numel() * t.left:size(2) then return on_whole(self, call) end
  return (t.left:index({ rows }) * t.right:index({ columns })):sum(2)
end

function ops.transpose(self, call)
  call:infer()
  if call[2] % 3 == call[3] % 3 then return on_whole(self, call) end -- they are one dimension
  return new(call[1].right, call[1].left)
end

function ops.add(self, call)
  local a, b = call[1], call[2]
  if not (self:is(a) and self:is(b) and call:arg("alpha") == 1) then return on_whole(self, call) end
  return new(moth.cat({ a.left, b.left }, 2), moth.cat({ a.right, b.right }, 2))
end

--- What is not contiguous is copied before a script gets it.
Product:update({ fallback = on_whole, ops = ops, methods = { is_contiguous = function() return false end } })

return new
