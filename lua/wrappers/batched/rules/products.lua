--- Batches the matrix products. A factor that all examples share meets them in one product.
local batch = require("moth.wrappers.batched.batch")

--- Up to this length, starting a product for each pair of vectors takes longer than multiplying and summing them all.
local SHORT = 64

---@type moth.BatchingRule
local function matmul(level, call)
  local a, b = call[1], call[2]
  local is_alike = a:dtype() == b:dtype()
  local out = is_alike and call:infer() or batch.infer(level, call)
  local a_ndim, b_ndim = a:ndim(), b:ndim()
  if not level:is(b) and b_ndim <= 2 then return a.inner:matmul(b) end
  if not level:is(a) and a_ndim <= 2 and b_ndim == 1 and a:layout() == "strided" then return b.inner:linear(a) end
  if a_ndim + b_ndim == 2 and a:numel() <= SHORT and is_alike and a:is_floating_point() and a:element_size() > 2 then
    return (a.inner * b.inner):sum(2)
  end
  local ndim = math.max(a_ndim, b_ndim, 2)
  a = batch.aligned(level, a, ndim)
  b = level:is(b) and batch.widened(b_ndim == 1 and b.inner:unsqueeze(3) or b.inner, ndim) or b
  local product = a:matmul(b)
  return math.min(a_ndim, b_ndim) > 1 and product or batch.shaped(level, product, out)
end

---@type moth.BatchingRule
local function linear(level, call)
  local x, weight, bias = call[1], call[2], call[3]
  batch.infer(level, call)
  if not (level:is(weight) or level:is(bias)) then return x.inner:linear(weight, bias) end
  local product = x:matmul(weight:t())
  if not bias then return product.inner end
  if bias:dtype() ~= product:dtype() then
    if product:dtype() == x:dtype() and x:dtype() == weight:dtype() then call:infer() end -- no mode has converted them
    bias = bias:to(product:dtype())
  end
  return (product + bias).inner
end

--- Its parts would hold all the differences for the backward pass.
---@type moth.BatchingRule
local function cdist(level, call)
  local a_ndim, b_ndim = call[1]:ndim(), call[2]:ndim()
  if math.min(a_ndim, b_ndim) < 2 then return nil end -- the parts say what is wrong
  for i = 1, 2 do
    call[i] = batch.aligned(level, call[i], math.max(a_ndim, b_ndim))
  end
  return call:forward()
end

return function(rules)
  rules.matmul, rules.linear, rules.cdist = matmul, linear, cdist
end
