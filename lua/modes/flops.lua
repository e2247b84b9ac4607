--- Counts the floating-point operations of products, convolutions and attention, from their shapes. A multiplication
--- and an addition are two. Other ops count nothing, as in PyTorch's FlopCounterMode.
local modes = require("moth.modes")

---@class moth.Flops: moth.Mode
---@field total number
---@field by_op table<string, number>
---@field by_module table<string, number> by path, for the innermost module of each op
local Flops = {}

---@param counts table<string, number>
---@param names string[] the keys of `counts`
---@param name string?
---@param flops number
local function add(counts, names, name, flops)
  if not name then return end
  if not counts[name] then table.insert(names, name) end
  counts[name] = (counts[name] or 0) + flops
end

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
    self.total = self.total + flops
    add(self.by_op, self._ops, name, flops)
    add(self.by_module, self._modules, self._module_of(call:module()), flops)
  end
  return result
end

function Flops:reset()
  self.total, self.by_op, self.by_module = 0, {}, {}
  self._ops, self._modules, self._module_of = {}, {}, modes.module_namer()
end

--- Prints the count of each op, or of each module, the largest first.
function Flops:report()
  local function row(name, flops)
    local units = { "FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP" }
    return { name, modes.format_amount(flops, units), ("%.1f%%"):format(100 * flops / math.max(self.total, 1)) }
  end
  local by_module, rest = self._reports_modules, self.total
  local counts, names = by_module and self.by_module or self.by_op, by_module and self._modules or self._ops
  table.sort(names, function(a, b) return counts[a] > counts[b] or counts[a] == counts[b] and a < b end)
  local rows = { { by_module and "module" or "op", "count", "share" } }
  for i, name in ipairs(names) do
    rows[i + 1], rest = row(by_module and modes.format_module(name) or name, counts[name]), rest - counts[name]
  end
  rows[#rows + 1] = by_module and rest > 0 and row(modes.format_module(nil), rest) or nil
  rows[#rows + 1] = row("total", self.total)
  print(modes.format_table("lrr", rows))
end

--- With `by_module`, the report has a row for each module.
---@param options { by_module: boolean? }?
---@return moth.Flops
return function(options)
  options = modes.check_options("flops", options, { by_module = "boolean" })
  local flops = modes.under_wrappers(count, { name = "flops", _reports_modules = options.by_module })
  modes.add_methods(flops, Flops):reset()
  return flops --[[@as moth.Flops]]
end
