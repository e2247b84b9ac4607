--- `moth.with` and `moth.without`. A **block** is a function that runs with a key included or excluded, in a frame of
--- the coroutine's mode stack. C returns a frame as that `stack` and a `depth`.
local errors = require("moth.internal.errors")
local modules = require("moth.internal.modules")
local native = require("moth.internal.native")
local handler_tables = require("moth.internal.handler_tables")

local xpcall, leave, keep_frames = xpcall, native.leave, native.keep_frames

local blocks = {}

local function pass(...) return ... end

--- Calls `fn`, but not as a tail call, which would make the pcall around it several times slower.
---@param fn function|table
---@return any ...
function blocks.shim(fn, ...) return pass(fn(...)) end

local shim = blocks.shim

--- Leaves a block's frame. The third argument, such as its handler table, is passed only to keep that alive until now.
---@param ok boolean
local function finish(stack, depth, _, ok, ...)
  leave(stack, depth)
  if not ok then errors.rethrow(...) end
  return ...
end

--- Calls `fn` in a frame that has been entered, and leaves the frame, also on an error.
---@param anchor table? is kept alive until the end
---@param fn function|table
---@return any ...
function blocks.run(stack, depth, anchor, fn, ...)
  return finish(stack, depth, anchor, xpcall(shim, keep_frames, fn, ...))
end

--- Calls `fn` with `key` included, and returns its results.
---@param key moth.Key
---@param fn function|table
---@return any ...
function blocks.with(key, fn, ...)
  local handlers = handler_tables.of(key)
  if type(key) == "function" then errors.raise("with: got a function instead of a mode; if it makes one, call it") end
  errors.check(handlers, "with", "the first argument", "a mode or a wrapper", key)
  errors.check(errors.is_callable(fn), "with", "the second argument", "a function", fn)
  ---@cast handlers moth.HandlerTable
  local stack, depth = native.enter(handlers.native, true)
  if handlers.kind == "mode" then modules.may_be_watched = true end
  return blocks.run(stack, depth, handlers, fn, ...)
end

--- Calls `fn` with `key` excluded, and returns its results. A name stands for every key that has it.
---@param key moth.Key|string
---@param fn function|table
---@return any ...
function blocks.without(key, fn, ...)
  local found = handler_tables.find(key)
  errors.check(found[1], "without", "the first argument", "a mode, a wrapper or the name of one", key)
  errors.check(errors.is_callable(fn), "without", "the second argument", "a function", fn)
  if not found[2] and found[1].kind == "backend" then
    errors.raise("without: the backend '%s' cannot be excluded", key)
  end
  local stack, depth = native.enter(found[1].native, false)
  for i = 2, #found do
    native.enter(found[i].native, false)
  end
  return blocks.run(stack, depth, nil, fn, ...)
end

return blocks
