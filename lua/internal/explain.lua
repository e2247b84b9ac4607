--- Which layers a call reaches, and what is registered for an op.
local entries = require("moth.internal.entries")
local blocks = require("moth.internal.blocks")
local dispatch = require("moth.internal.dispatch")
local errors = require("moth.internal.errors")
local foreign = require("moth.internal.foreign")
local layers = require("moth.internal.layers")
local ops = require("moth.internal.ops")

local explain = {}

---@class moth.Explanation
---@field key string
---@field how "handler"|"fallback"|"composite"|"kernel"
---@field source string

local C = foreign.constants

---@param fn any
---@return string
local function source_of(fn)
  local info = type(fn) == "function" and debug.getinfo(fn, "S")
  return info and info.short_src .. ":" .. info.linedefined or tostring(fn)
end

---@param layer moth.Layer
---@param route integer
---@param op moth.Op
---@return moth.Explanation
local function describe(layer, route, op)
  if route == C.ROUTE_NATIVE or route == C.ROUTE_LIBRARY then
    local found = foreign.implementations(op.id, layer.native, true)[1] or foreign.implementations(op.id)[1]
    return { key = layer.name, how = found.how, source = found.source }
  end
  if route == C.ROUTE_FALLBACK then
    return { key = layer.name, how = "fallback", source = source_of(layer.fallback) }
  end
  local how = route ~= C.ROUTE_HANDLER and "composite" or layer.kind == "backend" and "kernel" or "handler"
  op:rule("composite") -- loads a built-in one
  local registered = assert(layers.registered(route == C.ROUTE_HANDLER and layer or layers.composites, op))
  return { key = layer.name, how = how, source = source_of(registered.origin) }
end

--- Enters each layer's frame as a real call would, but runs no handler.
---@param call moth.Call
---@param found moth.Explanation[]
local function descend(call, found)
  local _, key, route, stack, depth = foreign.explain(call.op.id, call)
  local layer = layers.all[key]
  blocks.run(stack, depth, layer, function()
    found[#found + 1] = describe(layer, route, call.op)
    if layer.kind == "backend" or found[#found].how == "composite" then return end
    if layer.kind == "mode" or layer.kind == "autograd" then return descend(call, found) end
    for _, t in ipairs(call:tensors()) do -- what lies under a tensor without storage, only its handler knows
      if layer.key:is(t) and not rawget(t, "inner") then return end
    end
    descend(layer.key:unwrap(call), found)
  end)
end

---@param name string
---@return moth.Explanation[]
function explain.explain(name, ...)
  ops.find("explain", name)
  local set, found = ops.matching(name), {}
  descend(dispatch.box({ name = name, unpack(set) }, ...), found)
  return found
end

---@param op moth.Op
---@return string[]
local function registrations(op)
  op:rule("composite") -- loads a built-in one
  local lines = {}
  local function list(into, layer, key, how)
    local registered, found = layers.registered(layer, op), foreign.implementations(op.id, layer.native)
    if registered then table.insert(found, 1, { how = how, source = source_of(registered.origin) }) end
    for i, each in ipairs(found) do
      into[#into + 1] = ("  %-12s %-10s %s"):format(key, i > 1 and "overridden" or each.how, each.source)
    end
  end
  for _, layer in entries(layers.all) do
    if not layer.removed then list(lines, layer, layer.name, layer.kind == "backend" and "kernel" or "handler") end
  end
  table.sort(lines)
  list(lines, layers.composites, "(any)", "composite")
  return lines
end

---@param name string
---@return string
function explain.dump(name)
  local parts = {}
  for _, op in ipairs(ops.matching(name)) do
    parts[#parts + 1] = table.concat({ op.schema, unpack(registrations(op)) }, "\n")
  end
  if not parts[1] then errors.raise("dump: %s has gone, as its library was closed", name) end
  return table.concat(parts, "\n")
end

return explain
