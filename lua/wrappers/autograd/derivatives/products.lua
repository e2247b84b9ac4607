--- The derivatives of the matrix products and distances.
local deferred_product = require("moth.wrappers.autograd.deferred_product")
local distances = require("moth.builtins.distances")
local moth = require("moth")

---@type table<string, table<string, function>>
local derivatives = {}

--- All the rows of a stack, as one matrix.
local function rows(x)
  local shape, count = x:shape(), 1
  for dim = 1, #shape - 1 do
    count = count * shape[dim]
  end
  return #shape == 2 and x or x:reshape({ count, shape[#shape] })
end

--- A product's gradient with the dimensions that vector factors took away.
local function as_matrix(grad, a, b)
  grad = b:ndim() == 1 and grad:unsqueeze(-1) or grad
  return a:ndim() == 1 and grad:unsqueeze(-2) or grad
end

--- The gradient of a sparse matrix: the sum of the outer products of two stacks' rows.
local function over_rows(left, right) return deferred_product(rows(left):t(), rows(right):t()) end

local function is_sparse(x) return not x:is_contiguous() and x:layout() ~= "strided" end

--- `left:matmul(right)`, as the gradient of a factor that may have been broadcast. Where the products of all its copies
--- would be larger than the operands, they are added up within one product.
local function product_for(factor, left, right)
  local ndim, rows_here, columns = math.max(left:ndim(), right:ndim()), left:size(-2), right:size(-1)
  local is_large = rows_here * columns > (rows_here + columns) * left:size(-1)
  if ndim == 2 or factor:ndim() < 2 or not is_large or is_sparse(left) or is_sparse(right) then
    return left:matmul(right)
  end
  local function batch_of(t) return ("abcdef"):sub(ndim - t:ndim() + 1, ndim - 2) end
  local kept = batch_of(factor):gsub("().", function(dim) return factor:size(dim) == 1 and "" or nil end)
  if #kept == ndim - 2 then return left:matmul(right) end
  local equation = ("%sij,%sjk->%sik"):format(batch_of(left), batch_of(right), kept)
  return moth.einsum(equation, left, right:to(left:dtype())):reshape(factor:shape())
end

derivatives.cdist = { a = distances.gradients, b = distances.gradients }
derivatives.matmul = {
  a = function(grad, _, a, b)
    grad, b = as_matrix(grad, a, b), b:ndim() == 1 and b:unsqueeze(1) or b:transpose(-1, -2)
    return is_sparse(a) and over_rows(grad:transpose(-1, -2), b) or product_for(a, grad, b)
  end,
  b = function(grad, _, a, b)
    grad = as_matrix(grad, a, b)
    if is_sparse(b) then return over_rows(a, grad) end
    local result = b:ndim() <= 2 and rows(a):transpose(1, 2):matmul(rows(grad))
      or product_for(b, a:ndim() == 1 and a:unsqueeze(2) or a:transpose(-1, -2), grad)
    return b:ndim() == 1 and result:squeeze(-1) or result
  end,
}
derivatives.linear = {
  x = function(grad, _, _, weight) return weight:ndim() == 1 and grad:unsqueeze(-1) * weight or grad:matmul(weight) end,
  weight = function(grad, _, x, weight)
    if is_sparse(weight) then return over_rows(grad, x) end
    return rows(weight:ndim() == 1 and grad:unsqueeze(-1) or grad):transpose(1, 2):matmul(rows(x))
  end,
  bias = function(grad) return grad end,
}

return derivatives
