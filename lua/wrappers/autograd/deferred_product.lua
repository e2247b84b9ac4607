--- A wrapper tensor for an unevaluated `left:matmul(right:t())`: the gradient of the sparse operand of a matrix
--- product. That gradient is often read only at the operand's nonzeros, and the dense matrix may not fit in memory.
local moth = require("moth")

jit.off(true, true)

local Product = moth.wrapper({ name = "deferred product" })

---@param left moth.Tensor
---@param right moth.Tensor
---@return moth.Tensor
local function new(left, right)
  local description = { shape = { left:size(1), right:size(1) }, dtype = left:dtype(), device = left:device() }
  return Product:new(description, { left = left, right = right:to(left:dtype()) }) -- autocast mixes dtypes
end

---@param t moth.Tensor
---@return moth.Tensor
local function materialised(t) return Product:is(t) and t.left:matmul(t.right:t()) or t end

---@type moth.Handler
local function on_dense(_, call) return moth.map(call, materialised):forward() end

local ops = {}

--- Computes only the elements at given (row, column) pairs, unless the dense matrix would take less memory.
function ops.index(self, call)
  local t, rows, columns = call[1], call[2][1], call[2][2]
  local function is_list(index) return index and index:ndim() == 1 and index:dtype() ~= "bool" end
  local is_pairs = #call[2] == 2 and is_list(rows) and is_list(columns)
  if not (self:is(t) and is_pairs) or t:numel() <= rows:numel() * t.left:size(2) then return on_dense(self, call) end
  return (t.left:index({ rows }) * t.right:index({ columns })):sum(2)
end

function ops.transpose(self, call)
  call:infer()
  if call[2] % 3 == call[3] % 3 then return on_dense(self, call) end -- both name the same dimension
  return new(call[1].right, call[1].left)
end

function ops.add(self, call)
  local a, b = call[1], call[2]
  if not (self:is(a) and self:is(b) and call:arg("alpha") == 1) then return on_dense(self, call) end
  return new(moth.cat({ a.left, b.left }, 2), moth.cat({ a.right, b.right }, 2))
end

--- Reporting the tensor as not contiguous makes autograd clone, and so materialise, it before a script gets it.
Product:update({ fallback = on_dense, ops = ops, methods = { is_contiguous = function() return false end } })

return new
