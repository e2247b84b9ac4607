--- Times every op: a table by op or by script line, and a trace file that Perfetto opens.
local moth = require("moth")

local clock, is_tensor = moth.clock, moth.is_tensor

---@class moth.ProfileRow
---@field op string
---@field source string? "file:line", with `by_line`
---@field calls integer
---@field seconds number
---@field bytes integer of the results

---@class moth.Profile: moth.Mode
local Profile = {}

---@param result any
---@return integer
local function bytes_of(result)
  if is_tensor(result) then return result:numel() * result:element_size() end
  local bytes = 0
  for _, item in ipairs(type(result) == "table" and is_tensor(result[1]) and result or {}) do
    bytes = bytes + bytes_of(item)
  end
  return bytes
end

---@param call moth.Call
---@return any
function Profile:fallback(call)
  local name, source = call.op.name, self.by_line and call:source() or nil
  local start = clock()
  local result = call:forward()
  local seconds = clock() - start
  local key = source and name .. " " .. source or name
  local row = self._row_of[key]
  if not row then
    row = { op = name, source = source, calls = 0, seconds = 0, bytes = 0 }
    self._row_of[key], self._rows[#self._rows + 1] = row, row
  end
  row.calls, row.seconds, row.bytes = row.calls + 1, row.seconds + seconds, row.bytes + bytes_of(result)
  local events, count = self._events, self._event_count
  if count < self.max_events then
    events[3 * count + 1], events[3 * count + 2], events[3 * count + 3] = row, start, seconds
  end
  self._event_count = count + 1
  return result
end

--- Forgets all that was measured.
function Profile:reset()
  self._rows, self._row_of, self._events, self._event_count, self._started = {}, {}, {}, 0, clock()
end

--- The totals, the slowest first.
---@return moth.ProfileRow[]
function Profile:rows()
  local rows = {}
  for _, row in ipairs(self._rows) do
    rows[#rows + 1] = { op = row.op, source = row.source, calls = row.calls, seconds = row.seconds, bytes = row.bytes }
  end
  table.sort(rows, function(a, b) return a.seconds > b.seconds or (a.seconds == b.seconds and a.op < b.op) end)
  return rows
end

---@param amount number
---@param step number
---@param units string[]
---@return string
local function scaled(amount, step, units)
  local i = 1
  while amount >= step and units[i + 1] do
    amount, i = amount / step, i + 1
  end
  return (i == 1 and "%.0f %s" or "%.1f %s"):format(amount, units[i])
end

---@param seconds number
---@return string
local function duration(seconds) return scaled(seconds * 1e9, 1000, { "ns", "us", "ms", "s" }) end

--- Prints the table, and saves the trace if the option `trace` names a file.
function Profile:report()
  local rows, total = self:rows(), { op = "total", calls = 0, seconds = 0, bytes = 0 }
  local width = #total.op
  for _, row in ipairs(rows) do
    total.calls, total.seconds, total.bytes =
      total.calls + row.calls, total.seconds + row.seconds, total.bytes + row.bytes
    width = math.max(width, #row.op)
  end
  local function line(op, ...)
    print((("%s %9s %10s %7s %10s %10s  %s"):format(op .. (" "):rep(width - #op), ...):gsub(" +$", "")))
  end
  line("op", "calls", "time", "share", "per call", "bytes", self.by_line and "line" or "")
  rows[#rows + 1] = total
  for _, row in ipairs(rows) do
    local share = ("%.1f%%"):format(total.seconds > 0 and 100 * row.seconds / total.seconds or 0)
    local each, bytes =
      duration(row.seconds / math.max(row.calls, 1)), scaled(row.bytes, 1000, { "B", "kB", "MB", "GB", "TB" })
    line(row.op, row.calls, duration(row.seconds), share, each, bytes, row.source or "")
  end
  if self.trace then
    self:save(self.trace)
    print(("The trace of %d calls is in %s."):format(math.min(self._event_count, self.max_events), self.trace))
  end
end

---@param text string
---@return string
local function json_string(text)
  return '"' .. text:gsub('[%c"\\]', function(c) return ("\\u%04x"):format(c:byte()) end) .. '"'
end

--- Writes the first `max_events` calls in the Trace Event format.
---@param path string
function Profile:save(path)
  if type(path) ~= "string" then error("save: the path must be a string, got " .. tostring(path), 2) end
  local file, fault = io.open(path, "w")
  if not file then error("save: cannot write " .. fault, 2) end
  local events, count = self._events, math.min(self._event_count, self.max_events)
  local ok = file:write(('{"otherData":{"dropped_events":%d},"traceEvents":[\n'):format(self._event_count - count))
  for i = 0, count - 1 do
    local row, start, seconds = events[3 * i + 1], events[3 * i + 2], events[3 * i + 3]
    local args = row.source and (',"args":{"source":%s}'):format(json_string(row.source)) or ""
    local event = '%s{"name":%s,"cat":"op","ph":"X","pid":1,"tid":1,"ts":%.3f,"dur":%.3f%s}'
    ok = ok
      and file:write(
        event:format(i > 0 and ",\n" or "", json_string(row.op), (start - self._started) * 1e6, seconds * 1e6, args)
      )
  end
  ok = ok and file:write("\n]}\n")
  if not (file:close() and ok) then error(("save: could not write all of %s; is the disk full?"):format(path), 2) end
end

local OPTIONS = { by_line = "boolean", trace = "string", max_events = "number" }

--- `by_line` keeps a row for each line that calls an op. `trace` is a file for `report` to save.
---@param options { by_line: boolean?, trace: string?, max_events: integer? }?
---@return moth.Profile
return function(options)
  if options ~= nil and type(options) ~= "table" then error("profile: the options must be a table", 2) end
  ---@type table<string, any>
  local definition = { name = "profile", max_events = 250000 }
  for name, value in next, options or {} do
    if not OPTIONS[name] then
      error(("profile: there is no option %s; the options are by_line, max_events, trace"):format(name), 2)
    end
    if type(value) ~= OPTIONS[name] then
      error(("profile: %s must be a %s, got %s"):format(name, OPTIONS[name], value), 2)
    end
    definition[name] = value
  end
  if definition.max_events < 0 or definition.max_events % 1 ~= 0 then
    error("profile: max_events must be an integer from 0, got " .. definition.max_events, 2)
  end
  for _, name in ipairs({ "fallback", "reset", "rows", "report", "save" }) do
    definition[name] = Profile[name]
  end
  local profile = moth.mode(definition) --[[@as moth.Profile]]
  profile:reset()
  return profile
end
