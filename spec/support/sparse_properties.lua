--- Random sparse tensors on a device, against the strided ones that plain loops make of the same elements.
local helpers = require("spec.support.helpers")
local moth = require("moth")
local reference = require("spec.support.reference")

local SEEDS = tonumber(os.getenv("MOTH_SEEDS")) or 18

local function between(low, high) return moth.randint(low, high, {}):item() end

--- Small whole values, which every dtype adds exactly, at indices that repeat and are in no order.
local function draw(shape, dtype, device)
  local count = reference.numel(shape) > 0 and between(0, 12) or 0
  local indices, values = moth.empty({ #shape, count }, { dtype = "int64" }), moth.randint(0, 3, { count }):to(dtype)
  local dense = moth.zeros(shape, { dtype = dtype })
  for i = 1, count do
    local element = dense
    for dim, size in ipairs(shape) do
      local index = between(1, size) - between(0, 1) * (size + 1)
      indices:set(dim, i, index)
      element = element[index]
    end
    element:add_(values[i])
  end
  local sparse = moth.sparse_coo(indices:to(device), values:to(device), shape)
  return between(0, 1) == 1 and sparse:coalesce() or sparse, dense:to(device)
end

local function agree(expected, got, layout)
  assert(got:layout() == layout, ("the result is %s, not %s"):format(got:layout(), layout))
  assert(got:dtype() == expected:dtype() and got:device() == expected:device(), "another dtype or device")
  helpers.close(expected:shape(), got:shape(), 0)
  helpers.close(expected, got:to_dense(), 0)
  if layout ~= "strided" and got:is_coalesced() then
    helpers.close(got:indices(), moth.sparse_coo(got:indices(), got:values(), got:shape()):coalesce():indices(), 0)
  end
end

local function check_ops(dtype, device)
  local shape = moth.randint(between(0, 5) == 0 and 0 or 1, 4, { between(1, 4) }):totable()
  local s, x = draw(shape, dtype, device)
  local t, y = draw(shape, reference.DTYPES[between(1, #reference.DTYPES)], device)
  local dim, other, row = between(1, #shape), -between(1, #shape), y:sum(1):to(y:dtype())
  agree(x, s, "sparse_coo")
  agree(x:transpose(dim, other), x:transpose(dim, other):to_sparse(), "sparse_coo")
  for _, op in ipairs({
    function(a) return a:clone() end,
    function(a) return a:detach() end,
    function(a) return a:to(y:dtype()) end,
    function(a) return a:to("cpu") end,
    function(a) return a:transpose(dim, other) end,
    function(a) return a:permute(moth.range(1, #shape):roll(1):totable()) end,
    function(a, b) return a + b end,
    function(a, b) return a:to("int32"):sub(b:to("int8"), { alpha = 2 }) end,
    function(a, b) return a * b end,
    function(a) return -(0.5 * a) / 4 end,
    function(a) return a * y end,
    function(a) return row * a end,
  }) do
    agree(op(x, y), op(s, t), "sparse_coo")
  end
  agree(x + row, s + row, "strided")
  agree(x:clone():add_(x), x:clone():add_(s), "strided")
  agree(x:sum(), s:sum(), "strided")
  for _, keepdim in ipairs({ false, true }) do
    agree(x:sum(other, keepdim), s:sum(other, keepdim), #shape > 1 and "sparse_coo" or "strided")
  end
end

local function check_products(dtype, device)
  local m, k, n = between(0, 5), between(0, 5), between(0, 1) == 1 and between(0, 5) or 39
  local s, x = draw({ m, k }, dtype, device)
  local function dense(shape) return moth.randint(0, 3, shape):to(device, dtype) end
  for _, b in ipairs({ dense({ k }), dense({ k, n }), dense({ n, k }):t(), dense({ 2, 3, k, n }) }) do
    agree(x:matmul(b), s:matmul(b), "strided")
  end
  for _, a in ipairs({ dense({ m }), dense({ n, m }), dense({ 2, 1, m }):expand({ 2, n, m }) }) do
    agree(a:matmul(x), a:matmul(s), "strided")
  end
end

---@param it function busted's
---@param device string
return function(it, device)
  for title, check in pairs({ ["pointwise ops, sums and copies"] = check_ops, products = check_products }) do
    it(("%s agree with strided tensors on %s"):format(title, device), function()
      local dtypes = check == check_ops and reference.DTYPES or reference.NUMERIC
      for seed = 1, SEEDS do
        moth.seed(seed)
        local ok, fault = pcall(moth.scope, check, dtypes[seed % #dtypes + 1], device)
        if not ok then error(("seed %d: %s"):format(seed, fault), 0) end
      end
    end)
  end
end
