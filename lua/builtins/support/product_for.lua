--- The product that gives the gradient of a matrix, for the derivatives of products and of solvers.
local moth = require("moth")
local size_math = require("moth.builtins.support.size_math")

local function is_sparse(x) return not x:is_contiguous() and x:layout() ~= "strided" end

--- `left:matmul(right)`, as the gradient of a factor of this shape that may have been broadcast. Where the products of
--- all its copies would be larger than the operands, they are added up within one product.
local function product_for(shape, left, right)
  local ndim, example = math.max(left:ndim(), right:ndim()), size_math.example
  local rows_here, columns = example(left:size(-2)), example(right:size(-1))
  local is_large = rows_here * columns > (rows_here + columns) * example(left:size(-1))
  if ndim == 2 or #shape < 2 or not is_large or is_sparse(left) or is_sparse(right) then return left:matmul(right) end
  local function batch_of(own) return ("abcdef"):sub(ndim - own + 1, ndim - 2) end
  local kept = batch_of(#shape):gsub("().", function(dim) return rawequal(shape[dim], 1) and "" or nil end)
  if #kept == ndim - 2 then return left:matmul(right) end
  local equation = ("%sij,%sjk->%sik"):format(batch_of(left:ndim()), batch_of(right:ndim()), kept)
  return moth.einsum(equation, left, right:to(left:dtype())):reshape(shape)
end

return product_for
