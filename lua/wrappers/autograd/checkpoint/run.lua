--- One **run** of a checkpoint's function. It collects the cells that autograd saves meanwhile (see saved.lua). The
--- second run draws the random numbers that the first did, and does not repeat its writes to older tensors.
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local moth = require("moth")
local native = require("moth.internal.native")
local nodes = require("moth.wrappers.autograd.nodes")
local saved = require("moth.wrappers.autograd.saved")
local storage_of = require("moth.internal.tensor").storage_of
local transform = require("moth.internal.call").transform

jit.off(true, true)

---@class moth.Run
---@field proxy (fun(cell: moth.Cell): moth.Cell)? in the first run, gives what a node holds in place of a cell
---@field draws [integer, integer][] the state of the generator before each random op of the first run
---@field before table<moth.Tensor, moth.Tensor> the older tensors that the first run has written, as they were
---@field copies table<moth.Tensor, moth.Tensor> what the second run writes in their place
---@field statistics table<integer, true> the storages that the present call writes but does not return
---@field may_differ table<moth.Cell, true> the cells of those, which the first run has changed for the second
---@field drawn integer
---@field cells moth.Cell[]
---@field made table<integer, true> the storages of its results so far, and in the first run of its arguments
---@field used table<moth.Tensor, true> the older tensors that it has used
---@field mode moth.Mode
---@field serial integer

--- The runs that have not returned. A coroutine that waits in one may be abandoned.
---@type table<moth.Run, true>
local open, serial = setmetatable({}, { __mode = "k" }), 0

--- Gives a cell to the innermost run of this coroutine.
---@param cell moth.Cell
---@return moth.Cell
local function intercept(cell)
  local innermost
  for run in entries(open) do
    local is_later = not innermost or run.serial > innermost.serial
    innermost = is_later and native.standing(getmetatable(run.mode).native) and run or innermost
  end
  if not innermost then return cell end
  table.insert(innermost.cells, cell)
  innermost.may_differ[cell] = cell[1] and innermost.statistics[storage_of(cell[1])]
  return innermost.proxy and innermost.proxy(cell) or cell
end

--- For the second run: a copy of a tensor as it was before the first run wrote it, or else the tensor.
---@param t moth.Tensor
---@param run moth.Run
---@return moth.Tensor
local function restored(t, run)
  if run.before[t] and not run.copies[t] then
    run.copies[t] = run.before[t]:clone()
    run.made[storage_of(run.copies[t])] = true
  end
  return run.copies[t] or t
end

--- The handler above all other keys. In the second run, a write to an older tensor goes to a copy.
---@param run moth.Run
---@param call moth.Call
---@return any
local function watch(run, call)
  local own, given = run.proxy and call or transform(call, restored, run), {}
  own._written = run.proxy and own._written or nil -- which would forbid that
  for _, t in ipairs(own:tensors()) do
    given[storage_of(t)], run.used[t] = true, not run.made[storage_of(t)] or nil
  end
  for _, i in ipairs(call.op.written_args or {}) do
    own[i] = moth.map(own[i], function(t)
      saved.preserve(rawget(t, "_base") or t, 0) -- an argument is needed again, even if no gradient passes the write
      if run.made[storage_of(t)] then return t end
      if not run.proxy then return t:clone() end
      run.before[t] = run.before[t] or not rawget(t, "_base") and t:clone() or nil
      return t
    end)
  end
  run.statistics = {}
  for _, t in ipairs(select(2, nodes.write_targets(own))) do
    run.statistics[storage_of(t)] = true
  end
  local result = own:forward()
  moth.map(result, function(t)
    if not given[storage_of(t)] then run.made[storage_of(t)] = true end
  end)
  return result
end

--- The generator that a call may draw from, if any.
---@param call moth.Call
---@return moth.Generator?
local function stream_of(call)
  for i, arg in ipairs(call.op.args) do
    if arg.kind == "Generator" then return call[i] or moth.default_generator end
  end
  return not call.op.is_builtin and moth.default_generator or nil
end

--- The handler below the modes, where no other coroutine can draw in the middle of a call.
---@param run moth.Run
---@param call moth.Call
---@return any
local function draw(run, call)
  local stream = stream_of(call)
  if not stream then return (call:forward()) end
  local now = { native.generator_state(stream) }
  run.drawn = run.drawn + 1
  if run.proxy then run.draws[run.drawn] = now end
  if run.proxy or not run.draws[run.drawn] then return (call:forward()) end
  native.generator_state(stream, unpack(run.draws[run.drawn]))
  local ok, result = errors.try(call.forward, call)
  native.generator_state(stream, unpack(now))
  if not ok then errors.rethrow(result) end
  return result
end

local function pack(...) return { n = select("#", ...), ... } end

--- Calls `fn(...)`, and returns its results in a table.
---@param run table with `draws`, `before` and `made`, and `proxy` for a first run; it becomes the moth.Run
---@param fn function|table
---@return { n: integer, [integer]: any }
return function(run, fn, ...)
  serial = serial + 1
  run.serial, run.drawn, run.cells, run.used = serial, 0, {}, {}
  run.copies, run.statistics, run.may_differ = {}, {}, {}
  run.mode = moth.mode({ name = "checkpoint", fallback = function(_, call) return watch(run, call) end })
  local low = moth.wrapper({ name = "checkpoint", fallback = function(_, call) return draw(run, call) end })
  open[run], saved.intercept = true, intercept
  local outcome = pack(errors.try(moth.with, low, moth.with, run.mode, fn, ...))
  open[run], saved.intercept = nil, nil
  for _ in entries(open) do
    saved.intercept = intercept
  end
  if not outcome[1] then errors.rethrow(outcome[2]) end
  return pack(unpack(outcome, 2, outcome.n))
end
