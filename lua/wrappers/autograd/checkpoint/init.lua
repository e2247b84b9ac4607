--- `moth.checkpoint`, which trades time for memory. The function is recorded as usual, but its nodes hold **proxies**
--- in place of cells (see saved.lua), which are emptied when it returns. The first rule that needs one runs the
--- function again, and the cells of that run fill the proxies, in order. One call of `checkpoint` is a **region**.
local autograd = require("moth.wrappers.autograd")
local contexts = require("moth.internal.contexts")
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local fingerprints = require("moth.wrappers.autograd.checkpoint.fingerprints")
local handler_tables = require("moth.internal.handler_tables")
local moth = require("moth")
local native = require("moth.internal.native")
local run_once = require("moth.wrappers.autograd.checkpoint.run")
local saved = require("moth.wrappers.autograd.saved")
local scope = require("moth.internal.scope")
local tensor = require("moth.internal.tensor")
local walk = require("moth.wrappers.autograd.walk")

jit.off(true, true)

local DIFFERS = "checkpoint: the function computed something else when it ran again; a tensor, a variable or a module "
  .. "that it uses has changed since, so pass those that change as arguments"

--- A scope spares the tensors in these fields, for as long as it spares a proxy.
---@class moth.Region
---@field args table with cells for the tensors
---@field used table<moth.Tensor, true> what the function has captured
---@field draws table see run.lua
---@field before table
---@field fingerprints moth.Fingerprint[]
---@field proxies table<integer, moth.Cell> weak, so that each goes with its nodes
---@field began integer on the clock of the nodes
---@field ended integer
---@field rerun fun(): moth.Cell[]

--- The regions whose proxies are full.
---@type table<moth.Region, true>
local filled = setmetatable({}, { __mode = "k" })

---@param region moth.Region
---@param cells moth.Cell[]
local function fill(region, cells)
  for i, proxy in entries(region.proxies) do
    proxy.cell = cells[i]
  end
  filled[region] = cells[1] and true
end

--- The cell that a proxy stands for. A pass has left behind the later regions, which a retained graph need not hold.
---@param proxy moth.Cell
---@return moth.Cell
local function resolve(proxy)
  local region = assert(proxy.region)
  if proxy.cell then return proxy.cell end
  for other in entries(filled) do
    if other.began >= region.ended then fill(other, {}) end
  end
  fill(region, moth.unscoped(walk.as_running, nil, region.rerun))
  return proxy.cell
end

--- The modes, levels and wrappers that are included now, the lowest first, but for those of checkpoints.
---@return moth.Key[]
local function included_keys()
  local keys = {}
  for _, number in ipairs({ native.included() }) do
    keys[#keys + 1] = handler_tables.all[number].name ~= "checkpoint" and handler_tables.all[number].key or nil
  end
  return keys
end

--- Makes a function that calls `fn` with gradients on, and in the keys and contexts that apply now, and no others.
---@param fn function
---@return function
local function as_now(fn)
  local blocks = { moth.with, autograd }
  for _, key in ipairs(included_keys()) do
    blocks[#blocks + 1], blocks[#blocks + 2] = moth.with, key
  end
  for _, context in ipairs(contexts) do
    blocks[#blocks + 1] = context.applies() and context.enter or nil
  end
  blocks[#blocks + 1] = fn
  return function()
    local call = {}
    for _, number in ipairs({ native.included() }) do
      call[#call + 1], call[#call + 2] = moth.without, handler_tables.all[number].key
    end
    table.move(blocks, 1, #blocks, #call + 1, call)
    return call[1](unpack(call, 2))
  end
end

--- The arguments for the second run. The function gets a copy of each tensor that it has written.
---@param value any
---@param written table<moth.Cell, true>
---@param made table<table, any> what each cell and table has become
---@return any
local function unpacked(value, written, made)
  local is_cell = getmetatable(value) == saved.Cell
  if type(value) ~= "table" or getmetatable(value) and not is_cell then return value end
  if made[value] then return made[value] end
  made[value] = is_cell and saved.value(value, "backward", "checkpoint") or {}
  if is_cell and written[value] then made[value] = made[value]:clone() end
  for key, item in entries(is_cell and {} or value) do
    made[value][key] = unpacked(item, written, made)
  end
  return made[value]
end

--- Calls `fn(...)` and returns its results, but keeps none of the tensors that its derivatives need. A backward pass
--- computes them by calling it again, with the same random numbers and modes.
---@param fn function|table
---@return any ...
return function(fn, ...)
  errors.check(errors.is_callable(fn), "checkpoint", "the first argument", "a function", fn)
  -- A trace has all the ops anyway, and its replay could not draw the same numbers twice.
  if not moth.is_grad_enabled() or tensor.is_watched then return fn(...) end
  local region, cells, versions, written, count = { proxies = setmetatable({}, { __mode = "v" }) }, {}, {}, {}, 0
  region.args = moth.map({ n = select("#", ...), ... }, function(t)
    cells[t], versions[t] = cells[t] or saved.of(t, 0), t:version()
    return cells[t]
  end)
  local function proxy(cell)
    local made = setmetatable({ cell = cell, region = region, resolve = resolve }, saved.Cell)
    region.proxies[count + 1], count = made, count + 1
    return made
  end
  region.draws, region.before, region.began = {}, {}, scope.clock
  local first = { proxy = proxy, draws = region.draws, before = region.before, made = {} }
  for t in entries(cells) do
    first.made[tensor.storage_of(t)] = true
  end
  local results = run_once(first, fn, ...)
  for t, version in entries(versions) do
    written[cells[t]] = not tensor.is_freed(t) and t:version() ~= version or nil
  end
  region.used, region.fingerprints, region.ended = first.used, fingerprints.of(first), scope.clock
  region.rerun = as_now(function()
    local second = { draws = region.draws, before = region.before, made = {} }
    run_once(second, function()
      local args = unpacked(region.args, written, {})
      fn(unpack(args, 1, args.n))
    end)
    fingerprints.check(region.fingerprints, second, DIFFERS)
    return second.cells
  end)
  fill(region, {})
  return unpack(results, 1, results.n)
end
