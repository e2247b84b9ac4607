--- `moth.explain`, which lists the keys that a call reaches, and `op:dump`, which lists what is registered for an op.
local entries = require("moth.internal.entries")
local blocks = require("moth.internal.blocks")
local dispatch = require("moth.internal.dispatch")
local errors = require("moth.internal.errors")
local native = require("moth.internal.native")
local handler_tables = require("moth.internal.handler_tables")
local ops = require("moth.internal.ops")

local explain = {}

---@class moth.Explanation
---@field key string
---@field how "handler"|"fallback"|"composite"|"kernel"
---@field source string

local C = native.constants

---@return string
local function source_of(fn)
  local info = type(fn) == "function" and debug.getinfo(fn, "S")
  return info and info.short_src .. ":" .. info.linedefined or tostring(fn)
end

---@param handlers moth.HandlerTable
---@param route integer
---@param op moth.Op
---@return string how
---@return string source
local function describe(handlers, route, op)
  if route == C.ROUTE_NATIVE or route == C.ROUTE_LIBRARY then
    local found = native.implementations(op.id, handlers.native, true)[1] or native.implementations(op.id)[1]
    return found.how, found.source
  end
  if route == C.ROUTE_FALLBACK then return "fallback", source_of(handlers.fallback) end
  local how = route ~= C.ROUTE_HANDLER and "composite" or handlers.kind == "backend" and "kernel" or "handler"
  op:rule("composite") -- loads a built-in one
  local registered = handler_tables.registered(how == "composite" and handler_tables.composites or handlers, op)
  return how, source_of(assert(registered).origin)
end

--- Enters each key's frame as a real call would, but runs no handler.
---@param call moth.Call
---@param found moth.Explanation[]
local function descend(call, found)
  local _, key, route, stack, depth = native.explain(call.op.id, call)
  local handlers = handler_tables.all[key]
  blocks.run(stack, depth, handlers, function()
    local how, source = describe(handlers, route, call.op)
    found[#found + 1] = { key = handlers.name, how = how, source = source }
    if handlers.kind == "backend" or how == "composite" then return end
    if handlers.kind == "mode" or handlers.kind == "autograd" then return descend(call, found) end
    for _, t in ipairs(call:tensors()) do -- only its handler knows where a tensor without `inner` leads
      if handlers.key:is(t) and not rawget(t, "inner") then return end
    end
    descend(handlers.key:unwrap(call), found)
  end)
end

---@param name string
---@return moth.Explanation[]
function explain.explain(name, ...)
  ops.find("explain", name)
  local found = {}
  descend(dispatch.box({ name = name, unpack(ops.matching(name)) }, ...), found)
  return found
end

---@param op moth.Op
---@return string[]
local function registrations(op)
  op:rule("composite") -- loads a built-in one
  local lines = {}
  local function list(handlers, key, how)
    local registered, found = handler_tables.registered(handlers, op), native.implementations(op.id, handlers.native)
    if registered then table.insert(found, 1, { how = how, source = source_of(registered.origin) }) end
    for i, each in ipairs(found) do
      lines[#lines + 1] = ("  %-12s %-10s %s"):format(key, i > 1 and "overridden" or each.how, each.source)
    end
  end
  for _, handlers in entries(handler_tables.all) do
    if not handlers.removed then list(handlers, handlers.name, handlers.kind == "backend" and "kernel" or "handler") end
  end
  table.sort(lines)
  list(handler_tables.composites, "(any)", "composite")
  return lines
end

---@param name string
---@return string
function explain.dump(name)
  local texts = {}
  for _, op in ipairs(ops.matching(name)) do
    texts[#texts + 1] = table.concat({ op.schema, unpack(registrations(op)) }, "\n")
  end
  if not texts[1] then errors.raise("dump: %s has gone, as its library was closed", name) end
  return table.concat(texts, "\n")
end

return explain
