--- Tells which lines or modules hold memory: for each, the bytes of its results that are still allocated, and their
--- peak.
local modes = require("moth.modes")
local moth = require("moth")

---@class moth.MemoryRow
---@field source string? "file:line"
---@field module string? its path, in place of `source` under `by_module`
---@field bytes integer
---@field peak_bytes integer

---@class moth.Memory: moth.Mode
local Memory = {}

local NO_MODULE = "." -- which is no path

--- Runs below autograd and the wrappers, so it also sees the tensors that those make and save.
---@param self moth.Memory
---@param call moth.Call
local function measure(self, call)
  for _, t in ipairs(call:tensors()) do
    self._older:track(t) -- or a view of it would count as new
  end
  local result = call:forward()
  local owner = self.by_module and (self._module_of(call:module()) or NO_MODULE) or call:source()
  if not self._meters[owner] then
    self._meters[owner] = moth.meter()
    table.insert(self._owners, owner)
  end
  if call.op.name ~= "totable" then moth.map(result, function(t) self._meters[owner]:track(t) end) end
  return result
end

--- The lines or modules that have allocated, the highest peak first.
---@return moth.MemoryRow[]
function Memory:rows()
  local rows = {}
  for _, owner in ipairs(self._owners) do
    local row = {}
    row.bytes, row.peak_bytes = self._meters[owner]:bytes()
    row[self.by_module and "module" or "source"] = owner ~= NO_MODULE and owner or nil
    rows[#rows + 1] = row.peak_bytes > 0 and row or nil
  end
  table.sort(rows, function(a, b)
    if a.peak_bytes ~= b.peak_bytes then return a.peak_bytes > b.peak_bytes end
    return (a.source or a.module or NO_MODULE) < (b.source or b.module or NO_MODULE)
  end)
  return rows
end

--- Prints the rows, and under them the host's figures for all tensors.
function Memory:report()
  local rows, lines, all = self:rows(), { { self.by_module and "module" or "line", "live", "peak" } }, moth.memory()
  rows[#rows + 1] = { source = "all tensors", bytes = all.bytes, peak_bytes = all.peak_bytes }
  for i, row in ipairs(rows) do
    local name = row.source or modes.format_module(row.module)
    lines[i + 1] = { name, modes.format_bytes(row.bytes), modes.format_bytes(row.peak_bytes) }
  end
  print(modes.format_table("lrr", lines))
end

--- Forgets all that was allocated so far.
function Memory:reset()
  self._meters, self._owners, self._module_of = {}, {}, modes.module_namer()
end

---@param options { by_module: boolean? }?
---@return moth.Memory
return function(options)
  options = modes.check_options("memory", options, { by_module = "boolean" })
  local memory =
    modes.under_wrappers(measure, { name = "memory", by_module = options.by_module, _older = moth.meter() })
  modes.add_methods(memory, Memory):reset()
  return memory --[[@as moth.Memory]]
end
