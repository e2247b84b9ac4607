--- `moth.checkpoint`, which trades time for memory. The function is recorded as usual, but its nodes hold **proxies** in
--- place of cells (see saved.lua), which are emptied when it returns. The first rule that needs one runs the function
--- again, and the cells of that run fill the proxies, in order. One call of `checkpoint` is a **region**.
local autograd = require("moth.wrappers.autograd")
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local handler_tables = require("moth.internal.handler_tables")
local moth = require("moth")
local native = require("moth.internal.native")
local saved = require("moth.wrappers.autograd.saved")
local tensor = require("moth.internal.tensor")
local transform = require("moth.internal.call").transform
local walk = require("moth.wrappers.autograd.walk")

jit.off(true, true)

local DIFFERS = "checkpoint: the function computed something else when it ran again; a tensor, a variable or a module "
  .. "that it uses has changed since, so pass those that change as arguments"

---@class moth.Region
---@field args table with cells for the tensors
---@field proxies table<integer, moth.Cell> weak, so that each goes with its nodes
---@field checksums moth.Tensor[][] of the results
---@field rerun fun(): moth.Cell[]

--- One run of a region's function.
---@class moth.Run
---@field mode moth.Mode
---@field serial integer
---@field cells moth.Cell[]
---@field streams table<moth.Generator, [integer, integer]> the state of each that it has drawn from, before it did
---@field region moth.Region? if this is the first run
---@field made table<integer, true> the storages of its results so far

--- The runs that have not returned. A coroutine that waits in one may be abandoned.
---@type table<moth.Run, true>
local open, serial = setmetatable({}, { __mode = "k" }), 0

---@param proxy moth.Cell
---@return moth.Cell
local function resolve(proxy)
  local region = proxy.region
  if proxy.cell then return proxy.cell end
  local cells = moth.unscoped(moth.scope, walk.as_running, nil, region.rerun)
  for i, each in entries(region.proxies) do
    each.cell = cells[i]
  end
  return proxy.cell
end

--- Gives a cell to the innermost run of this coroutine.
---@param cell moth.Cell
---@return moth.Cell
local function intercept(cell)
  local innermost
  for run in entries(open) do
    local is_inside = (not innermost or run.serial > innermost.serial)
      and native.standing(getmetatable(run.mode).native)
    innermost = is_inside and run or innermost
  end
  if not innermost then return cell end
  local held = innermost.region
    and setmetatable({ cell = cell, region = innermost.region, resolve = resolve }, saved.Cell)
  table.insert(innermost.cells, held or cell)
  return held or cell
end

--- Notes the streams that the first run draws from. In the second, a write to a tensor from outside the function, such
--- as a running statistic, goes to a copy, so that it does not happen twice.
---@param run moth.Run
---@param call moth.Call
---@return any
local function watch(run, call)
  for _, i in ipairs(call.op.written_args or {}) do -- an argument is needed again, even if no gradient passes the write
    moth.map(call[i], function(t) saved.preserve(rawget(t, "_base") or t, 0) end)
  end
  if run.region then
    for i, arg in ipairs(call.op.args) do
      local stream = arg.kind == "Generator" and call[i]
      if stream and not run.streams[stream] then run.streams[stream] = { native.generator_state(stream) } end
    end
    return (call:forward())
  end
  local own, known = setmetatable({ unpack(call, 1, call.n) }, call.op), {}
  for _, i in ipairs(call.op.written_args or {}) do
    own[i] = moth.map(call[i], function(t) return run.made[tensor.storage_of(t)] and t or t:clone() end)
  end
  for _, t in ipairs(call:tensors()) do
    known[tensor.storage_of(t)] = true
  end
  local result = own:forward()
  moth.map(result, function(t)
    if not known[tensor.storage_of(t)] then run.made[tensor.storage_of(t)] = true end
  end)
  return result
end

local function pack(...) return { n = select("#", ...), ... } end

--- Calls `fn` with `args`. Returns the cells or proxies of what it saved, and its results.
---@param run table
---@param fn function
---@param args table
---@return moth.Cell[]
---@return table
local function run_once(run, fn, args)
  serial = serial + 1
  run.serial, run.cells, run.made = serial, {}, {}
  run.mode = moth.mode({ name = "checkpoint", fallback = function(_, call) return watch(run, call) end })
  open[run], saved.intercept = true, intercept
  local outcome = pack(errors.try(moth.with, run.mode, fn, unpack(args, 1, args.n)))
  open[run], saved.intercept = nil, nil
  for _ in entries(open) do
    saved.intercept = intercept
  end
  if not outcome[1] then errors.rethrow(outcome[2]) end
  return run.cells, pack(unpack(outcome, 2, outcome.n))
end

--- The sum of each float result, and the norm by which to judge a difference.
---@param results table
---@return moth.Tensor[][]
local function checksums(results)
  local sums = {}
  for i, t in ipairs(moth.tree.flatten(results)) do
    while t.with_inner do
      t = t.inner --[[@as moth.Tensor]]
    end
    local is_summed = t:is_floating_point() and t:layout() == "strided"
    local wide = is_summed and { dtype = t:dtype() == "float64" and "float64" or "float32" }
    sums[i] = wide and { t:sum(wide), t:abs():sum(wide) } or {}
  end
  return sums
end

--- Raises unless the second run has given the results of the first. A GPU may add in another order.
---@param first moth.Tensor[][]
---@param second moth.Tensor[][]
local function compare(first, second)
  if #first ~= #second then errors.raise(DIFFERS) end
  for i, sums in ipairs(first) do
    for k, sum in ipairs(second[i][1] and sums or {}) do
      (sum - second[i][k]):abs():gt(sums[2] * 2 ^ -18):logical_not():assert_all(DIFFERS)
    end
  end
end

--- The modes and levels that are included now, the lowest first.
---@return moth.Key[]
local function included_keys()
  local keys = { native.included() }
  for i, number in ipairs(keys) do
    keys[i] = handler_tables.all[number].key
  end
  return keys
end

--- Calls `fn` with gradients on, and with these keys included and no others.
---@param keys moth.Key[]
---@param fn function
---@return any ...
local function among(keys, fn)
  local call = {}
  for _, key in ipairs(included_keys()) do
    call[#call + 1], call[#call + 2] = moth.without, key
  end
  for _, key in ipairs({ autograd, unpack(keys) }) do
    call[#call + 1], call[#call + 2] = moth.with, key
  end
  call[#call + 1] = fn
  return call[1](unpack(call, 2))
end

--- Puts streams of random numbers in the given states, and returns those that they had.
---@param states table<moth.Generator, [integer, integer]>
---@return table<moth.Generator, [integer, integer]>
local function exchange(states)
  local before = {}
  for stream, state in entries(states) do
    before[stream] = { native.generator_state(stream) }
    native.generator_state(stream, state[1], state[2])
  end
  return before
end

--- The arguments for the second run. The function gets a copy of each tensor that it has written.
---@param value any
---@param written table<moth.Cell, true>
---@return any
local function unpacked(value, written)
  if getmetatable(value) == saved.Cell then
    local t = saved.value(value, "backward", "checkpoint")
    return written[value] and t:clone() or t
  end
  if type(value) ~= "table" or getmetatable(value) then return value end
  local copy = {}
  for key, item in entries(value) do
    copy[key] = unpacked(item, written)
  end
  return copy
end

--- Calls `fn(...)` and returns its results, but keeps none of the tensors that its derivatives need. A backward pass
--- computes them by calling it again, with the same random numbers and modes.
---@param fn function|table
---@return any ...
return function(fn, ...)
  errors.check(errors.is_callable(fn), "checkpoint", "the first argument", "a function", fn)
  -- A trace has all the ops anyway, and its replay could not draw the same numbers twice.
  if not moth.is_grad_enabled() or tensor.is_watched then return fn(...) end
  local keys, args = included_keys(), pack(...)
  local streams = { [moth.default_generator] = { native.generator_state(moth.default_generator) } }
  local given, written = {}, {}
  local function save(t)
    local cell = saved.of(t, 0)
    given[cell] = { t, t:version() }
    return cell
  end
  local region = { args = transform(args, save), proxies = setmetatable({}, { __mode = "v" }) }
  local proxies, results = run_once({ region = region, streams = streams }, fn, args)
  if not proxies[1] then return unpack(results, 1, results.n) end
  for i, proxy in ipairs(proxies) do
    region.proxies[i], proxy.cell = proxy, nil
  end
  for cell, before in entries(given) do
    written[cell], given[cell] = not tensor.is_freed(before[1]) and before[1]:version() ~= before[2] or nil, nil
  end
  local count = #proxies
  local function on_saved()
    local own = unpacked(region.args, written)
    return fn(unpack(own, 1, own.n))
  end
  region.checksums = moth.no_grad(moth.scope, checksums, results)
  local function again()
    local cells, repeated = run_once({}, on_saved, { n = 0 })
    if #cells ~= count then errors.raise(DIFFERS) end
    moth.no_grad(function() compare(region.checksums, checksums(repeated)) end)
    return cells
  end
  function region.rerun()
    local later = exchange(streams)
    local ok, cells = errors.try(among, keys, again)
    exchange(later)
    return ok and cells or errors.rethrow(cells)
  end
  return unpack(results, 1, results.n)
end
