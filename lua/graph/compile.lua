--- `moth.compile`. A compiled function runs its Lua in a frame where C defers ops (src/graph/recorder.h), and they run
--- when it returns, or at a **break**, where something needs their elements.
local blocks = require("moth.internal.blocks")
local dispatch = require("moth.internal.dispatch")
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local flush = require("moth.graph.flush")
local moth = require("moth")
local native = require("moth.internal.native")
local tensor = require("moth.internal.tensor")

local getmetatable, rawget, select, type, xpcall = getmetatable, rawget, select, type, xpcall
local Tensor, shim, keep_frames, inspect, state =
  native.Tensor, blocks.shim, native.keep_frames, native.inspect, native.state
local enter_compiled, leave_compiled, ASK_WANTED =
  native.enter_compiled, native.leave_compiled, native.constants.ASK_WANTED

---@class moth.CompileStats
---@field calls integer
---@field plans integer that have been built
---@field kernels integer that the last call ran, fused or not
---@field breaks { source: string?, reason: string }[] of all calls, each once

---@class moth.Compiled
---@field native userdata
---@field breaks { source: string?, reason: string }[]
---@field is_listed table<string, true>
---@field returns_much boolean? it has once returned too much to search

--- By compiled function, and by the address of its C state.
---@type table<function, moth.Compiled>, table<lightuserdata, moth.Compiled>
local by_function, by_address = setmetatable({}, { __mode = "k" }), setmetatable({}, { __mode = "v" })

--- Runs the deferred ops. With a reason, that is a break of the running function.
---@param reason string?
function native.take_break(reason)
  local self = reason and by_address[native.compiled_address()]
  if self then
    local source = errors.position()
    local name = ("%s %s"):format(source, reason)
    if not self.is_listed[name] then table.insert(self.breaks, { source = source, reason = reason }) end
    self.is_listed[name] = true
  end
  flush()
end

--- Makes a call that has had to wait for the deferred ops.
---@param call moth.Call
---@param is_break boolean
---@return any
function native.resume_call(call, is_break)
  native.take_break(is_break and call.op.name or nil)
  if is_break then native.excuse_break() end
  return (dispatch.call_boxed(call.op, call)) -- a failure in the FFI entry would use up the excuse
end

--- A function may return its whole world, and searching that would take longer than the copies that a break makes.
local MOST_SEARCHED = 2000

--- Has the tensors in a table stored, those in wrappers and in `.grad` too.
---@param value table
---@param search { left: integer, [table]: true }
local function want_all(value, search)
  local pending = { value }
  while pending[1] and search.left > 0 do
    value = table.remove(pending)
    local is_tensor = getmetatable(value) == Tensor
    if is_tensor then inspect(state, value._handle, ASK_WANTED) end
    for key, item in entries(value) do
      search.left = search.left - 1
      if search.left <= 0 then return end
      if
        type(item) == "table"
        and not search[item]
        and not (is_tensor and key ~= "_grad" and tensor.is_reserved(key))
      then
        search[item], pending[#pending + 1] = true, item
      end
      if type(key) == "table" and not search[key] then
        search[key], pending[#pending + 1] = true, key
      end
    end
  end
end

--- Has a call's results stored. Returns whether it has found them all.
---@param self moth.Compiled
---@return boolean
local function want(self, ...)
  local search
  for i = 1, select("#", ...) do
    local value = select(i, ...)
    if getmetatable(value) == Tensor and not rawget(value, "_handlers") then
      inspect(state, value._handle, ASK_WANTED)
    elseif type(value) == "table" and not self.returns_much then
      search = search or { left = MOST_SEARCHED }
      want_all(value, search)
      self.returns_much = search.left <= 0
    end
  end
  return not self.returns_much
end

--- After an error, the ops before it still run, and their own errors give way to it.
---@param self moth.Compiled
---@param ok boolean
local function finish(self, stack, depth, ok, ...)
  if leave_compiled(stack, depth, self.native) then
    if ok then
      flush(want(self, ...) and self.native or nil)
    else
      pcall(flush)
    end
  end
  if not ok then errors.rethrow(...) end
  return ...
end

local compile = {}

--- Makes a function that does what `fn` does, with its large ops fused.
---@generic F: function
---@param fn F
---@return F
function compile.compile(fn)
  errors.check(errors.is_callable(fn), "compile", "the argument", "a function", fn)
  local self = { native = native.new_compiled(), breaks = {}, is_listed = {} }
  local function compiled(...)
    local stack, depth = enter_compiled(self.native)
    return finish(self, stack, depth, xpcall(shim, keep_frames, fn, ...))
  end
  by_function[compiled], by_address[native.compiled_address(self.native)] = self, self
  return compiled
end

---@param ok boolean
local function finish_fused(stack, depth, ok, ...)
  native.leave(stack, depth)
  if ok then
    native.flush()
    return ...
  end
  pcall(native.flush)
  errors.rethrow(...)
end

--- Calls a composite's function in a scope, with its ops fused. The scope frees the intermediate results before the
--- plan runs, so it stores none of them. Modes have seen the composite, and do not see its kernels.
---@param fn function
---@return any ...
function compile.fused_scope(fn, ...)
  local stack, depth = native.enter_fused()
  if not depth then return moth.scope(fn, ...) end
  return finish_fused(stack, depth, errors.try(moth.scope, fn, ...))
end

--- What a compiled function has done so far.
---@param fn function
---@return moth.CompileStats
function compile.compile_stats(fn)
  local self = by_function[fn]
  errors.check(self, "compile_stats", "the argument", "a function that moth.compile has made", fn)
  local calls, plans, kernels = native.compiled_stats(self.native)
  local breaks = {}
  for i, each in ipairs(self.breaks) do
    breaks[i] = { source = each.source, reason = each.reason }
  end
  return { calls = calls, plans = plans, kernels = kernels, breaks = breaks }
end

return compile
