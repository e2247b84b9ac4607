--- Finds the first op at which two runs differ. It keeps a **record** of each op on plain tensors: a hash of the
--- results, and a summary for comparisons within a tolerance. docs/modes.md has the format of its files.
local ffi = require("ffi")
local modes = require("moth.modes")
local moth = require("moth")

local HEADER, CHUNK = "moth diverge 1", 2 ^ 15
local RECORD = "^(%S+)\t(%x+)\t(%S+)\t(%S+)\t(%S+)\t([%d,]+)\t(.*)$"

---@class moth.DivergeRecord
---@field call string the op, with the shapes of its results
---@field hash string
---@field mean number of the finite elements
---@field size number the mean of their magnitudes
---@field projection number of those onto fixed random signs, which is about as large
---@field non_finite string the counts of +inf, -inf and NaN, with commas between
---@field source string

---@class moth.Diverge: moth.Mode
---@field records moth.DivergeRecord[]
---@field difference string? the message about the first op that differed
local Diverge = {}

--- The hash is two polynomials, modulo primes that keep their arithmetic exact in doubles.
local PRIME, OTHER_PRIME, FACTOR, OTHER_FACTOR = 2147483647, 2147483629, 1664525, 1103515

local element = ffi.new("union { double real; int64_t whole; uint32_t words[2]; }") --[[@as any]]

--- Adds a number, a boolean, or those in nested lists. All floats are hashed as float64, and all NaNs alike.
---@param totals table
---@param value any
local function add(totals, value)
  if type(value) == "table" then
    for i = 1, #value do
      add(totals, value[i])
    end
    return
  end
  local number = tonumber(value) or value and 1 or 0
  if type(value) == "cdata" or number ~= number then
    element.whole = number == number and value or -1
  else
    element.real = number
  end
  local low, high = element.words[0], element.words[1]
  totals.hash = ((totals.hash * FACTOR + low) % PRIME * FACTOR + high) % PRIME
  totals.other_hash = ((totals.other_hash * OTHER_FACTOR + low) % OTHER_PRIME * OTHER_FACTOR + high) % OTHER_PRIME
  totals.count, totals.random = totals.count + 1, totals.random * 48271 % PRIME
  if number - number == 0 then
    totals.sum, totals.size = totals.sum + number, totals.size + math.abs(number)
    totals.signed = totals.signed + (totals.random > PRIME / 2 and number or -number)
  else
    local kind = number ~= number and 3 or number < 0 and 2 or 1
    totals[kind] = totals[kind] + 1
  end
end

---@param totals table
---@param t moth.Tensor
local function add_tensor(totals, t)
  if t:device() == "meta" then return end
  local flat = (t:layout() == "strided" and t or t:to_dense()):flatten()
  for first = 1, flat:numel(), CHUNK do
    add(totals, flat:slice(1, first, first + CHUNK - 1):totable())
  end
end

--- Whether an op's results may have elements that were never set. The op that uses them shows any difference.
---@param op moth.Op
---@return boolean
local function may_be_unset(op)
  local writes_part = op.tags.inplace and (op.name:find("^index") or op.name:find("scatter"))
  return (op.tags.view or op.tags.uninitialized or writes_part) and true or false
end

---@param call moth.Call
---@param result any
---@return moth.DivergeRecord
local function record_of(call, result)
  local op, shapes, outputs = call.op, {}, { result }
  local totals = { 0, 0, 0, hash = 1, other_hash = 1, random = 1, count = 0, sum = 0, size = 0, signed = 0 }
  if op.name == "totable" or type(result) ~= "table" and type(result) ~= "string" then
    add(totals, table.remove(outputs))
  end
  for i, arg in ipairs(op.args) do
    outputs[#outputs + 1] = arg.written and not rawequal(call[i], result) and call[i] or nil
  end
  for _, t in ipairs((moth.tree.flatten(outputs))) do
    shapes[#shapes + 1] = modes.format_shape(t)
    if not may_be_unset(op) then add_tensor(totals, t) end
  end
  local count = math.max(totals.count, 1)
  return {
    call = op.name .. table.concat(shapes),
    hash = ("%08x%08x"):format(totals.hash, totals.other_hash),
    mean = totals.sum / count,
    size = totals.size / count,
    projection = totals.signed / math.sqrt(count),
    non_finite = table.concat(totals, ","),
    source = call:source(),
  }
end

--- How a record differs from that of the other run, if it does.
---@param own moth.DivergeRecord
---@param other moth.DivergeRecord?
---@param tolerance number?
---@return string?
local function difference(own, other, tolerance)
  if not other then return "the other run had ended" end
  if own.call ~= other.call then return ("it is %s, but was %s at %s"):format(own.call, other.call, other.source) end
  if own.hash == other.hash then return nil end
  if own.non_finite ~= other.non_finite then
    return ("its counts of +inf, -inf and NaN are %s, but were %s"):format(own.non_finite, other.non_finite)
  end
  local gap = math.max(math.abs(own.mean - other.mean), math.abs(own.size - other.size))
  gap = math.max(gap, math.abs(own.projection - other.projection))
  if tolerance and gap - tolerance * (1 + other.size) <= 0 then return nil end
  return ("its result differs by about %.3g, where the elements are about %.3g"):format(gap, other.size)
end

local COPIES = { to = true, clone = true, contiguous = true, empty = true }

--- Under a tolerance, either run may convert or copy where the other does not.
---@param self moth.Diverge
---@param record moth.DivergeRecord?
---@return boolean
local function is_skipped(self, record)
  return self.tolerance ~= nil and record ~= nil and COPIES[record.call:match("^[%w_]*")] or false
end

--- The other run's next record that counts.
---@param self moth.Diverge
---@return moth.DivergeRecord?
local function expected(self)
  while is_skipped(self, self._against[self._position]) do
    self._position = self._position + 1
  end
  return self._against[self._position]
end

---@param self moth.Diverge
---@param call moth.Call
local function watch(self, call)
  local result = call:forward()
  local record = moth.scope(record_of, call, result)
  table.insert(self.records, record)
  if not self._against or self.difference or is_skipped(self, record) then return result end
  local how = difference(record, expected(self), self.tolerance)
  self._position = self._position + 1
  if not how then return result end
  self.difference = ("%s: %s: the runs diverge at op %d: %s"):format(record.source, call.op.name, #self.records, how)
  return call:error("the runs diverge at op %d: %s", #self.records, how)
end

---@param caller string
---@param path any
local function check_path(caller, path)
  if type(path) == "string" and path:find("^%Z+$") then return end
  moth.raise("%s: the path must be the name of a file, got %s", caller, modes.format_text(tostring(path)))
end

--- Writes the records, for a later run's `against`. A failure leaves an older file whole.
---@param path string
function Diverge:save(path)
  check_path("save", path)
  local file, err = io.open(path .. ".part", "wb")
  if not file then return moth.raise("save: cannot write %s", err) end
  local ok = file:write(HEADER, "\n")
  for _, r in ipairs(self.records) do
    local numbers = ("%.17g\t%.17g\t%.17g\t%s"):format(r.mean, r.size, r.projection, r.non_finite)
    ok = ok and file:write(r.call, "\t", r.hash, "\t", numbers, "\t", modes.format_text(r.source), "\n")
  end
  ok = ok and file:write(#self.records, " ops\n")
  local is_whole = file:close() and ok
  local lost_old = is_whole and jit.os == "Windows" and os.remove(path) -- there os.rename replaces no file
  if is_whole and os.rename(path .. ".part", path) then return end
  if not lost_old then os.remove(path .. ".part") end
  moth.raise("save: could not write all of %s", path)
end

---@param path string
---@return moth.DivergeRecord[]
local function load(path)
  check_path("diverge", path)
  local file, err = io.open(path, "rb")
  local text = file and file:read("*a")
  if file then file:close() end
  if not text then return moth.raise("diverge: cannot read %s", err or path) end
  local lines, records = text:gsub("^\239\187\191", ""):gmatch("[^\r\n]+"), {}
  if lines() ~= HEADER then moth.raise("diverge: %s does not start with '%s'", path, HEADER) end
  for line in lines do
    if tonumber(line:match("^(%d+) ops%s*$")) == #records then return records end
    local call, hash, mean, size, projection, non_finite, source = line:match(RECORD)
    local record = { call = call, hash = hash, source = source, non_finite = non_finite }
    record.mean, record.size, record.projection = tonumber(mean), tonumber(size), tonumber(projection)
    if not (record.mean and record.size and record.projection) then break end
    records[#records + 1] = record
  end
  return moth.raise("diverge: %s is damaged or cut off after %d ops", path, #records)
end

--- Prints how the comparison has ended, and saves the records if the option `save` names a file.
function Diverge:report()
  local left = self._against and not self.difference and expected(self)
  if left then
    print(
      ("The runs agree in %d ops, but the other went on with %s at %s."):format(#self.records, left.call, left.source)
    )
  elseif self._against then
    print(self.difference or ("The runs agree in all %d ops."):format(#self.records))
  end
  if self._path then self:save(self._path) end
  if self._path or not self._against then
    print(
      ("%d ops were recorded%s."):format(#self.records, self._path and " in " .. self._path or "; save=FILE keeps them")
    )
  end
end

--- `against` is another such mode, or a file from its `save`. `save` is a file for `report` to write.
---@param options { against: (moth.Diverge|string)?, tolerance: number?, save: string? }?
---@return moth.Diverge
return function(options)
  options = modes.check_options("diverge", options, { against = "any", tolerance = "number", save = "string" })
  local against, tolerance = options.against, options.tolerance
  if tolerance and (tolerance < 0 or tolerance ~= tolerance) then
    moth.raise("diverge: tolerance must be from 0, got %s", tolerance)
  end
  if options.save then check_path("diverge", options.save) end
  local records = type(against) == "string" and load(against)
    or type(against) == "table" and rawget(against, "_is_diverge") and against.records
  if against ~= nil and not records then
    moth.raise("diverge: against must be a diverge mode, or the name of a file")
  end
  local mode = modes.under_wrappers(watch, { name = "diverge", records = {}, tolerance = tolerance, _position = 1 })
  mode._against, mode._path, mode._is_diverge = records, options.save, true
  return modes.add_methods(mode, Diverge) --[[@as moth.Diverge]]
end
