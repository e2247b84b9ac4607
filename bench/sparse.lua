--- Products of a sparse matrix and a strided one. sparse.py is its twin.
local moth = require("moth")
local timing = require("timing")

local work = {}

---@param size integer
---@param count integer
---@return moth.Tensor
local function scattered(size, count)
  return moth.sparse_coo(moth.randint(1, size, { 2, count }), moth.randn({ count }), { size, size })
end

--- A square matrix with `count` values, by `width` columns.
---@param order "unsorted"|nil
function work.matmul(size, count, width, order)
  local a, b = scattered(size, count), moth.randn({ size, width })
  a = order == "unsorted" and a or a:coalesce()
  return timing.best(function() a:matmul(b):free() end, 0.4)
end

--- The same, and the gradient of the strided factor.
function work.gradient(size, count, width)
  local a, b = scattered(size, count):coalesce(), moth.randn({ size, width }):requires_grad_()
  local grad = moth.randn({ size, width })
  local function step()
    a:matmul(b):backward(grad)
    b.grad = nil
  end
  return timing.best(function() moth.scope(step) end, 0.4)
end

return work
