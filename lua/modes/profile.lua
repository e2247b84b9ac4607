--- Times every op: a table by op, script line or module, and a trace file that Perfetto opens. An op on a GPU is timed
--- there, between two events, which are read in batches so that the script does not wait for each op.
--- What a compiled function defers is timed when it runs, as the kernels of its plan.
local modes = require("moth.modes")
local moth = require("moth")

local clock, is_tensor, deferred_count = moth.clock, moth.is_tensor, modes.deferred_count

local GPU_BATCH, NAMED_OPS = 512, 3
--- More ops than a compiled function defers at once, so that their numbers can wrap around.
local MOST_DEFERRED = 2 ^ 15
local EVENT = '{"name":%s,"cat":"op","ph":"X","pid":1,"tid":%d,"ts":%.3f,"dur":%.3f%s}'

---@class moth.ProfileRow
---@field op string or "fused" and the first ops of a kernel, or "(deferring)" for the calls that only recorded ops
---@field source string? "file:line", with `by_line`
---@field module string? its path, with `by_module`
---@field calls integer
---@field seconds number
---@field bytes integer of the results

---@class moth.Profile: moth.Mode
local Profile = {}

---@return integer
local function bytes_of(result)
  if is_tensor(result) then return result:numel() * result:element_size() end
  local bytes = 0
  for _, item in ipairs(type(result) == "table" and is_tensor(result[1]) and result or {}) do
    bytes = bytes + bytes_of(item)
  end
  return bytes
end

--- The GPU that a value, or the first tensor of a list, is on or names.
---@return string?
local function gpu_of(value)
  if type(value) == "table" and not is_tensor(value) then value = value[1] end
  local device = is_tensor(value) and value:device() or value
  return type(device) == "string" and device:sub(1, 4) == "cuda" and device or nil
end

--- The GPU that will run a call, if one can. Otherwise the op raises an error of its own, or a Lua handler runs it.
---@param call moth.Call|{ n: 1, [1]: string }
---@return string? device
---@return moth.cuda.Event? now
local function start_on_gpu(call)
  for i = 1, call.n do
    local device = gpu_of(call[i])
    if device then
      local ok, event = pcall(moth.cuda.record_event, device)
      return ok and device or nil, event
    end
  end
end

---@param self moth.Profile
---@param row moth.ProfileRow
---@param start number
---@param seconds number
---@param device string|false the GPU
local function add_time(self, row, start, seconds, device)
  local events, at = self._events, 4 * self._event_count
  if self._event_count < self.max_events then
    events[at + 1], events[at + 2], events[at + 3], events[at + 4] = row, start, seconds, device
  end
  row.seconds, self._event_count = row.seconds + seconds, self._event_count + 1
end

--- Waits for the GPUs, and reads their events. One more event on each ties its time to the host's clock.
---@param self moth.Profile
local function settle(self)
  local pending, marks, times = self._pending, {}, {}
  self._pending = {}
  for _, each in ipairs(pending) do
    local device = each.device
    if not marks[device] then
      marks[device] = moth.cuda.record_event(device)
      moth.cuda.synchronize(device)
      times[device] = clock()
    end
    local start = times[device] - each.first:seconds_until(marks[device])
    add_time(self, each.row, start, each.first:seconds_until(each.last), device)
  end
end

--- Adds to a row. `first` is the event from before the work, if that is on a GPU.
---@param self moth.Profile
---@param name string
---@param source string?
---@param module string?
---@param bytes integer
---@param start number
---@param seconds number
---@param device string?
---@param first moth.cuda.Event?
local function add_call(self, name, source, module, bytes, start, seconds, device, first)
  local last = device and moth.cuda.record_event(device)
  local key = source and name .. " " .. source or name
  if module then key = key .. "\0" .. module end
  local row = self._row_of[key]
  if not row then
    row = { op = name, source = source, module = module, calls = 0, seconds = 0, bytes = 0 }
    self._row_of[key], self._rows[#self._rows + 1] = row, row
  end
  row.calls, row.bytes = row.calls + 1, row.bytes + bytes
  if device then
    table.insert(self._pending, { row = row, device = device, first = first, last = last })
    if #self._pending >= GPU_BATCH then settle(self) end
  else
    add_time(self, row, start, seconds, false)
  end
end

--- The kernels that run inside a call have rows of their own, so the call's time starts after the last of them.
---@param self moth.Profile
---@param call moth.Call
local function measure(self, call)
  local source, deferred = self.by_line and call:source() or nil, deferred_count()
  local module = self.by_module and self._module_of(call:module()) or nil
  local device, first = start_on_gpu(call)
  local start = clock()
  local result = call:forward()
  local finish = clock()
  if self._kernel_end > start then
    start, first = self._kernel_end, self._kernel_events[device] or first
  end
  if deferred_count() == deferred then
    add_call(self, call.op.name, source, module, bytes_of(result), start, finish - start, device, first)
    return result
  end
  for number = deferred + 1, (self.by_line or self.by_module) and deferred_count() or 0 do
    self._sources[number % MOST_DEFERRED], self._modules[number % MOST_DEFERRED] = source, module
  end
  add_call(self, "(deferring)", nil, nil, 0, start, finish - start)
  return result
end

--- Such as "game.lua:16-22": the lines of a kernel's ops, in the file of its last.
---@param self moth.Profile
---@param kernel moth.Kernel
---@return string?
local function lines_of(self, kernel)
  local file, low, high
  for i = #kernel.numbers, 1, -1 do
    local own, line = (self._sources[kernel.numbers[i] % MOST_DEFERRED] or ""):match("^(.*):(%d+)$")
    if own and own == (file or own) then
      file, low, high = own, math.min(low or math.huge, line), math.max(high or 0, line)
    end
  end
  return file and ("%s:%d%s"):format(file, low, high > low and "-" .. high or "")
end

---@param kernel moth.Kernel
function Profile:on_kernel(kernel)
  if type(kernel) ~= "table" or not rawget(kernel, "numbers") then moth.raise("on_kernel: it needs a kernel") end
  local ops, source = kernel.ops, self.by_line and lines_of(self, kernel) or nil
  local name = table.concat(ops, ", ", 1, math.min(#ops, NAMED_OPS))
  name = (ops[2] and "fused " or "") .. name .. (#ops > NAMED_OPS and " +" .. #ops - NAMED_OPS or "")
  local device, first = start_on_gpu({ n = 1, kernel.device })
  local start = clock()
  kernel:forward()
  local module = self._modules[(kernel.numbers[#kernel.numbers] or 0) % MOST_DEFERRED]
  add_call(self, name, source, module, kernel.bytes, start, clock() - start, device, first)
  self._kernel_end = clock()
  if device then self._kernel_events[device] = moth.cuda.record_event(device) end
end

--- Forgets all that was measured.
function Profile:reset()
  self._rows, self._row_of, self._events, self._event_count, self._started = {}, {}, {}, 0, clock()
  self._pending, self._sources, self._kernel_end, self._kernel_events = {}, {}, 0, {}
  self._modules, self._module_of = {}, modes.module_namer()
end

--- The totals, the slowest first.
---@return moth.ProfileRow[]
function Profile:rows()
  settle(self)
  local rows = {}
  for _, row in ipairs(self._rows) do
    rows[#rows + 1] = {
      op = row.op,
      source = row.source,
      module = row.module,
      calls = row.calls,
      seconds = row.seconds,
      bytes = row.bytes,
    }
  end
  table.sort(rows, function(a, b) return a.seconds > b.seconds or (a.seconds == b.seconds and a.op < b.op) end)
  return rows
end

---@param seconds number
---@return string
local function duration(seconds) return modes.format_amount(seconds * 1e9, { "ns", "us", "ms", "s" }) end

--- Prints the table, and saves the trace if the option `trace` names a file.
function Profile:report()
  local rows, total = self:rows(), { op = "total", calls = 0, seconds = 0, bytes = 0 }
  local others = { op = ("%d others"):format(#rows - self.top), calls = 0, seconds = 0, bytes = 0 }
  for i, row in ipairs(rows) do
    for _, sum in ipairs({ total, i > self.top and others or nil }) do
      sum.calls, sum.seconds, sum.bytes = sum.calls + row.calls, sum.seconds + row.seconds, sum.bytes + row.bytes
    end
  end
  if #rows > self.top + 1 then rows = table.move(rows, 1, self.top, 1, { [self.top + 1] = others }) end
  rows[#rows + 1] = total
  local lines = { { "op", "calls", "time", "share", "per call", "bytes" } }
  lines[1][#lines[1] + 1] = self.by_module and "module" or nil
  lines[1][#lines[1] + 1] = self.by_line and "line" or nil
  for i, row in ipairs(rows) do
    local share = ("%.1f%%"):format(total.seconds > 0 and 100 * row.seconds / total.seconds or 0)
    local each = duration(row.seconds / math.max(row.calls, 1))
    local line = { row.op, row.calls, duration(row.seconds), share, each, modes.format_bytes(row.bytes) }
    line[#line + 1] = self.by_module and row ~= total and row ~= others and modes.format_module(row.module) or nil
    line[#line + 1], lines[i + 1] = row.source, line
  end
  print(modes.format_table("lrrrrrll", lines))
  if self.trace then
    self:save(self.trace)
    print(("The trace of %d calls is in %s."):format(math.min(self._event_count, self.max_events), self.trace))
  end
end

---@param text string
---@return string
local function json_string(text) return '"' .. modes.format_text(text):gsub('["\\]', "\\%0") .. '"' end

--- Writes the first `max_events` calls in the Trace Event format. The host is thread 1, and "cuda:N" is N + 2.
---@param path string
function Profile:save(path)
  if type(path) ~= "string" or path:find("%z") then
    moth.raise("save: the path must be the name of a file, got %s", modes.format_text(tostring(path)))
  end
  settle(self)
  local file, err = io.open(path, "w")
  if not file then return moth.raise("save: cannot write %s", err) end
  local events, count = self._events, math.min(self._event_count, self.max_events)
  local ok = file:write(('{"otherData":{"dropped_events":%d},"traceEvents":[\n'):format(self._event_count - count))
  for i = 0, count - 1 do
    local row, start, seconds, device = unpack(events, 4 * i + 1, 4 * i + 4)
    local fields = { row.source and '"source":' .. json_string(row.source) }
    fields[#fields + 1] = row.module and '"module":' .. json_string(row.module)
    local args = fields[1] and (',"args":{%s}'):format(table.concat(fields, ",")) or ""
    local thread = device and 2 + (device:match("%d+") or 0) or 1
    local event = EVENT:format(json_string(row.op), thread, (start - self._started) * 1e6, seconds * 1e6, args)
    ok = ok and file:write(i > 0 and ",\n" or "", event)
  end
  ok = ok and file:write("\n]}\n")
  if not (file:close() and ok) then moth.raise("save: could not write all of %s; is the disk full?", path) end
end

--- `by_line` keeps a row for each line that calls an op, and `by_module` for each module.
--- `trace` is a file for `report` to save.
---@param options { by_line: boolean?, by_module: boolean?, trace: string?, max_events: integer? }?
---@return moth.Profile
return function(options)
  local types = { by_line = "boolean", by_module = "boolean", trace = "string", max_events = "number", top = "number" }
  options = modes.check_options("profile", options, types)
  local max_events, top = options.max_events or 250000, options.top or (2 ^ 31)
  for _, name in ipairs({ "max_events", "top" }) do
    local count = options[name] or 0
    if count < 0 or count % 1 ~= 0 then moth.raise("profile: %s must be an integer from 0, got %s", name, count) end
  end
  local profile = moth.mode({
    name = "profile",
    fallback = measure,
    by_line = options.by_line,
    by_module = options.by_module,
    trace = options.trace,
    max_events = max_events,
    top = top,
  }) --[[@as moth.Profile]]
  modes.add_methods(profile, Profile):reset()
  return profile
end
