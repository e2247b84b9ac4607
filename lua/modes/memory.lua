--- Tells which lines hold memory: for each, the bytes of its results that are still allocated, and their peak.
local modes = require("moth.modes")
local moth = require("moth")

---@class moth.MemoryRow
---@field source string "file:line"
---@field bytes integer
---@field peak_bytes integer

---@class moth.Memory: moth.Mode
local Memory = {}

--- Runs below autograd and the wrappers, so it also sees the tensors that those make and save.
---@param self moth.Memory
---@param call moth.Call
local function measure(self, call)
  for _, t in ipairs(call:tensors()) do
    self._older:track(t) -- or a view of it would count as new
  end
  local result, source = call:forward(), call:source()
  if not self._meters[source] then
    self._meters[source] = moth.meter()
    table.insert(self._sources, source)
  end
  if call.op.name ~= "totable" then moth.map(result, function(t) self._meters[source]:track(t) end) end
  return result
end

--- The lines that have allocated, the highest peak first.
---@return moth.MemoryRow[]
function Memory:rows()
  local rows = {}
  for _, source in ipairs(self._sources) do
    local bytes, peak = self._meters[source]:bytes()
    rows[#rows + 1] = peak > 0 and { source = source, bytes = bytes, peak_bytes = peak } or nil
  end
  table.sort(
    rows,
    function(a, b) return a.peak_bytes > b.peak_bytes or a.peak_bytes == b.peak_bytes and a.source < b.source end
  )
  return rows
end

--- Prints the rows, and under them the host's figures for all tensors.
function Memory:report()
  local rows, lines, all = self:rows(), { { "line", "live", "peak" } }, moth.memory()
  rows[#rows + 1] = { source = "all tensors", bytes = all.bytes, peak_bytes = all.peak_bytes }
  for i, row in ipairs(rows) do
    lines[i + 1] = { row.source, modes.format_bytes(row.bytes), modes.format_bytes(row.peak_bytes) }
  end
  print(modes.format_table("lrr", lines))
end

--- Forgets all that was allocated so far.
function Memory:reset()
  self._meters, self._sources = {}, {}
end

---@param options {}?
---@return moth.Memory
return function(options)
  modes.check_options("memory", options, {})
  local memory = modes.under_wrappers(measure, { name = "memory", _older = moth.meter() }) --[[@as moth.Memory]]
  modes.add_methods(memory, Memory):reset()
  return memory
end
