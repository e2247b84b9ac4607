--- Counts the floating-point operations of products, convolutions and attention, from their shapes. A multiplication
--- and an addition are two. Other ops count nothing, as in PyTorch's FlopCounterMode.
local modes = require("moth.modes")

---@class moth.Flops: moth.Mode
---@field total number
---@field by_op table<string, number>
local Flops = {}

--- Runs below autograd and the wrappers, so decomposing a composite here bypasses none of their rules.
---@param self moth.Flops
---@param call moth.Call
local function count(self, call)
  local name, formula = call.op.name, call.op:rule("flops")
  if call.op.tags.composite and (formula == "decompose" or not (formula or call.op.is_builtin)) then
    return call:decompose()
  end
  local result = call:forward()
  if formula then
    local flops = formula(result, unpack(call, 1, call.n))
    if type(flops) ~= "number" then call:error("its flops rule must return a number, got %s", type(flops)) end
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
