--- Runs tables of work on Moth and on its peer, and prints them in Markdown. The two take turns, and each figure is the
--- best of all rounds. A script that uses it is run as: moth SCRIPT MOTH PYTHON [only the rows with this text]
local launcher, python, only = arg[1], arg[2], arg[3] or ""
local here = arg[0]:match("^(.*/)") or "./"

local compare = {}

---@type string[] a row that fails does not stop the others
local failures = {}

---@class bench.Row
---@field title string
---@field work string "FILE FUNCTION [ARGUMENT]...", for work.lua and work.py
---@field peer? string the peer's work, where it differs
---@field lua_peer? string in place of `peer`: work in Lua to compare with
---@field target? number the ratio to reach
---@field rounds? integer in place of the table's
---@field checks_notes? boolean as a table's, for this row

---@class bench.Table
---@field title string
---@field threads integer[] each gets its own columns
---@field peer_threads? integer the peer's, where it does not get as many
---@field rounds integer
---@field rows bench.Row[]
---@field checks_notes? boolean the notes are results, on which the two sides must agree
---@field in_bytes? boolean the figures are bytes rather than seconds
---@field mean? number the target for the geometric mean of the ratios

---@param command string
---@return string
function compare.output_of(command)
  local pipe = assert(io.popen(command))
  local output = pipe:read("*a")
  pipe:close()
  return output
end

---@type table<integer, { requests: file*, answers: file*, versions: string }>
local peers = {}

--- PyTorch takes seconds to start, so one process of it serves all rounds, and answers through a named pipe.
---@param threads integer
local function peer_on(threads)
  if not peers[threads] then
    local path = os.tmpname()
    os.remove(path)
    assert(os.execute("mkfifo " .. path))
    local settings = ("THP_MEM_ALLOC_ENABLE=1 OMP_NUM_THREADS=%d MKL_NUM_THREADS=%d"):format(threads, threads)
    local requests = assert(io.popen(("%s %s -B %swork.py >%s"):format(settings, python, here, path), "w"))
    local answers = assert(io.open(path))
    os.remove(path)
    local versions = answers:read("*l") or error("PyTorch did not start", 0)
    peers[threads] = { requests = requests, answers = answers, versions = versions }
  end
  return peers[threads]
end

---@alias bench.Figure { seconds: number, note: string }

---@param best bench.Figure?
---@param answer string?
---@param what string
---@return bench.Figure
local function better(best, answer, what)
  local number, note = (answer or ""):match("([^%s]+) ([^\n]*)\n?$")
  local seconds = tonumber(number) or error(what .. " failed", 0)
  return best and best.seconds < seconds and best or { seconds = seconds, note = note }
end

---@param work string
---@param threads integer
---@return string
local function run_in_lua(work, threads)
  return compare.output_of(("%s %swork.lua %d %s"):format(launcher, here, threads, work))
end

---@param work string
---@param threads integer
---@return string?
local function run_in_python(work, threads)
  local peer = peer_on(threads)
  peer.requests:write(work, "\n")
  peer.requests:flush()
  local answer = peer.answers:read("*l")
  if not answer then peers[threads] = nil end -- it has ended, and the next row starts another
  return answer
end

---@param row bench.Row
---@param threads integer
---@param spec bench.Table
---@return bench.Figure ours, bench.Figure theirs
local function measure(row, threads, spec)
  local request, run_peer = row.lua_peer or row.peer or row.work, row.lua_peer and run_in_lua or run_in_python
  local ours, theirs
  for _ = 1, row.rounds or spec.rounds do
    ours = better(ours, run_in_lua(row.work, threads), "Moth's " .. row.work)
    theirs = better(theirs, run_peer(request, spec.peer_threads or threads), "The peer's " .. request)
  end
  assert(ours and theirs)
  if not (spec.checks_notes or row.checks_notes) then return ours, theirs end
  local own, other = assert(tonumber(ours.note)), assert(tonumber(theirs.note))
  if math.abs(own - other) > 0.01 * math.abs(other) then
    error(("%s gave %s, not %s"):format(row.work, own, other), 0)
  end
  return { seconds = ours.seconds, note = "" }, { seconds = theirs.seconds, note = "" }
end

---@param figure bench.Figure
---@param in_bytes boolean?
---@return string
local function show_figure(figure, in_bytes)
  local note = figure.note == "" and "" or " (" .. figure.note .. ")"
  if in_bytes then return ("%.1f MB%s"):format(figure.seconds / 2 ^ 20, note) end
  local amount, units, unit = figure.seconds, { "s", "ms", "µs", "ns" }, 1
  while amount < 0.9995 and unit < #units do
    amount, unit = amount * 1000, unit + 1
  end
  return ("%.3g %s%s"):format(amount, units[unit], note)
end

---@param ratio number
---@param target number?
---@return string
local function show_ratio(ratio, target)
  local suffix = target and ratio < target and ", short" or ""
  return ("%.2f%s"):format(ratio, suffix)
end

---@param title string
---@param columns string[]
---@param target string|number|nil
local function print_row(title, columns, target)
  print(("| %s | %s | %s |"):format(title, table.concat(columns, " | "), target or ""))
  io.flush()
end

---@param spec bench.Table
local function print_heading(spec)
  local columns = {}
  for i, threads in ipairs(spec.threads) do
    local side = #spec.threads == 1 and "Moth" or ("Moth, %d thread%s"):format(threads, threads > 1 and "s" or "")
    columns[i] = side .. (spec.in_bytes and " | Peer | Times less" or " | Peer | Times faster")
  end
  print()
  print_row(spec.title, columns, "Target")
  print("|---|" .. ("--:|"):rep(3 * #spec.threads + 1))
end

--- Whether ONLY= asks for something with this title.
---@param title string
---@return boolean
function compare.is_chosen(title) return title:lower():find(only:lower(), 1, true) ~= nil end

--- Prints the rows that are chosen, by their own title or the table's. The mean needs them all.
---@param spec bench.Table
function compare.table(spec)
  local logs, count, failed_before = {}, 0, #failures
  for _, row in ipairs(spec.rows) do
    if compare.is_chosen(spec.title) or compare.is_chosen(row.title) then
      count = count + 1
      if count == 1 then print_heading(spec) end
      local columns, on_fewer = {}, nil
      for i, threads in ipairs(spec.threads) do
        local measured, ours, theirs = pcall(measure, row, threads, spec)
        if measured then
          if on_fewer and on_fewer.seconds < theirs.seconds then theirs = on_fewer end -- more threads may slow the peer
          on_fewer = theirs
          local ratio = theirs.seconds / ours.seconds
          logs[i] = (logs[i] or 0) + math.log(ratio)
          columns[i] = ("%s | %s | %s"):format(
            show_figure(ours, spec.in_bytes),
            show_figure(theirs, spec.in_bytes),
            show_ratio(ratio, row.target)
          )
        else
          failures[#failures + 1], columns[i] = tostring(ours), "failed | |"
        end
      end
      print_row(row.title, columns, row.target)
    end
  end
  if spec.mean and count == #spec.rows and #failures == failed_before then
    local columns = {}
    for i, total in ipairs(logs) do
      columns[i] = "| | " .. show_ratio(math.exp(total / count), spec.mean)
    end
    print_row("Geometric mean", columns, spec.mean)
  end
end

--- Prints the rows that are chosen of a table that has no peer, on one thread.
---@param spec { title: string, rounds: integer, in_bytes: boolean?, rows: bench.Row[] }
function compare.alone(spec)
  local heading = ("\n| %s | Moth |\n|---|--:|\n"):format(spec.title)
  for _, row in ipairs(spec.rows) do
    if compare.is_chosen(spec.title) or compare.is_chosen(row.title) then
      local best
      for _ = 1, spec.rounds do
        best = better(best, run_in_lua(row.work, 1), "Moth's " .. row.work)
      end
      print(("%s| %s | %s |"):format(heading, row.title, show_figure(best, spec.in_bytes)))
      heading = ""
    end
  end
end

--- Runs a script that prints a table of its own, if that is chosen.
---@param title string
---@param script string
function compare.apart(title, script)
  if not compare.is_chosen(title) then return end
  io.flush()
  local status = os.execute(("%s %s%s"):format(launcher, here, script))
  if status ~= 0 and status ~= true then failures[#failures + 1] = title .. " failed" end
end

--- Prints the versions of both sides, and the processor.
function compare.describe()
  io.write(compare.output_of(launcher .. " --version; sed -n 's/^model name\\t*: //p' /proc/cpuinfo | head -n 1"))
  print(peer_on(1).versions)
end

--- Ends the peer's processes, and raises if a row failed.
function compare.finish()
  for threads, peer in pairs(peers) do
    peer.requests:close()
    peers[threads] = nil
  end
  if failures[1] then error(table.concat(failures, "\n"), 0) end
end

return compare
