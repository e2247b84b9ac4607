--- Counts the floating-point operations of products, convolutions and attention, from their shapes. A multiplication
--- and an addition are two. Other ops count nothing, as in PyTorch's FlopCounterMode.
local modes = require("moth.modes")

--- The product of the sizes of dimensions `first` to `last`; a negative `last` counts from the end.
---@param t moth.Tensor
---@param first integer
---@param last integer
---@return number
local function span(t, first, last)
  local product = 1
  for dim = first, last < 0 and t:ndim() + last + 1 or last do
    product = product * t:size(dim)
  end
  return product
end

--- Only the stored elements of a sparse side are multiplied.
local function product(out, a, b)
  local flops = 2 * out:numel() * a:size(-1)
  for _, side in ipairs({ a, b }) do
    if side:layout() ~= "strided" and flops > 0 then flops = flops * side:values():numel() / side:numel() end
  end
  return flops
end

local function convolution(out, weight) return 2 * out:numel() * span(weight, 2, -1) end

--- Each gets the op's result, and then its arguments.
---@type table<string, fun(out: any, ...: any): number>
local FORMULAS = {
  matmul = product,
  linear = product,
  conv2d = function(out, _, weight) return convolution(out, weight) end,
  conv2d_backward_input = function(_, grad, weight) return convolution(grad, weight) end,
  conv2d_backward_weight = function(out, grad) return convolution(grad, out) end,
  attention = function(out, query, key, value)
    return 2 * span(out, 1, -2) * key:size(-2) * (query:size(-1) + value:size(-1))
  end,
  attention_backward = function(_, grad, query, key, value) -- it works the scores out again
    return 2 * span(grad, 1, -2) * key:size(-2) * (3 * query:size(-1) + 2 * value:size(-1))
  end,
}

--- The built-in composites that have such ops among their parts. Any of a library's may.
local SPLIT = { cdist = true, conv1d = true, dot = true, einsum = true, scaled_dot_product_attention = true }

---@class moth.Flops: moth.Mode
---@field total number
---@field by_op table<string, number>
local Flops = {}

--- Under autograd and the wrappers, splitting a composite bypasses no rule that they have for it.
---@param self moth.Flops
---@param call moth.Call
---@return any
local function count(self, call)
  local name = call.op.name
  if call.op.tags.composite and (SPLIT[name] or name:find("::")) then return call:decompose() end
  local result = call:forward()
  if FORMULAS[name] then
    local flops = FORMULAS[name](result, unpack(call, 1, call.n))
    if not self.by_op[name] then table.insert(self._names, name) end
    self.total, self.by_op[name] = self.total + flops, (self.by_op[name] or 0) + flops
  end
  return result
end

function Flops:reset()
  self.total, self.by_op, self._names = 0, {}, {}
end

--- Prints the count of each op, the largest first.
function Flops:report()
  local function row(name, flops)
    local units = { "FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP" }
    return { name, modes.format_amount(flops, units), ("%.1f%%"):format(100 * flops / math.max(self.total, 1)) }
  end
  local names, rows = self._names, { { "op", "count", "share" } }
  table.sort(names, function(a, b) return self.by_op[a] > self.by_op[b] or self.by_op[a] == self.by_op[b] and a < b end)
  for i, name in ipairs(names) do
    rows[i + 1] = row(name, self.by_op[name])
  end
  rows[#rows + 1] = row("total", self.total)
  print(modes.format_table("lrr", rows))
end

---@param options {}?
---@return moth.Flops
return function(options)
  modes.check_options("flops", options, {})
  local flops = modes.add_methods(modes.under_wrappers(count, { name = "flops" }), Flops)
  flops:reset()
  return flops --[[@as moth.Flops]]
end
