--- Which module is running, for `call:module()` and errors. A **place** is a running module with its path from the
--- outermost one.
---
--- Without a mode, a call of a module leaves only its frame on Lua's stack, and that is searched. While a mode is on,
--- each call also enters a frame of the mode stack, whose **label** finds its place at once.
local blocks = require("moth.internal.blocks")
local handler_tables = require("moth.internal.handler_tables")
local modules = require("moth.internal.modules")
local native = require("moth.internal.native")

---@class moth.Place
---@field path string
---@field module moth.nn.Module
---@field outer moth.Place?

--- Autograd's nodes hold places, which a scope need not search; see `scope.clock`.
local Place = { is_stamped = true }

--- By label: a place, or a backward pass. The call that entered the frame keeps it alive.
---@type table<integer, moth.Place|moth.Pass>
local labelled, last_label = setmetatable({}, { __mode = "v" }), 0

--- At least the number of open calls that have no label. An error leaves it too high, which costs only searches.
local unlabelled = 0

local running = {}

---@param value moth.Place|moth.Pass
---@return integer
local function new_label(value)
  last_label = last_label % 2 ^ 30 + 1
  labelled[last_label] = value
  return last_label
end

--- The keys that lead from `from` down to `module`: its first name there, as in `named_modules`.
---@param from moth.nn.Module
---@param module moth.nn.Module
---@param seen table<table, true>
---@return (string|integer)[]?
local function keys_to(from, module, seen)
  if from == module then return {} end
  if seen[from] then return nil end
  seen[from] = true
  local count, record = #from, getmetatable(from)
  for i = 1, count + #record.names do
    local key = i <= count and i or record.names[i - count]
    local child = getmetatable(from[key])
    local keys = type(child) == "table" and child.__call == record.__call and keys_to(from[key], module, seen)
    if keys then return { key, unpack(keys) } end
  end
end

--- The path from `from` down to `module`, after `path`. Nil if `keys` do not lead there.
---@param path string
---@param from any
---@param module moth.nn.Module
---@param keys (string|integer)[]?
---@return string?
local function follow(path, from, module, keys)
  for _, key in ipairs(keys or {}) do
    from = type(from) == "table" and getmetatable(from) and getmetatable(from).names and from[key]
    path = (path == "" and "" or path .. ".") .. (type(key) == "number" and key - 1 or key)
  end
  return keys and rawequal(from, module) and path or nil
end

--- The place of a module that is called at `outer`. One that no running module holds counts as part of its caller.
---@param module moth.nn.Module
---@param outer moth.Place?
---@return moth.Place
local function place_of(module, outer)
  local record, path, from = getmetatable(module), not outer and "" or nil, outer
  while from and not path do
    path = follow(from.path, from.module, module, record.keys)
    if not path then
      record.keys = keys_to(from.module, module, {})
      path = follow(from.path, from.module, module, record.keys)
    end
    from = from.outer
  end
  return path and setmetatable({ 0, path = path, module = module, outer = outer }, Place) or outer --[[@as moth.Place]]
end

---@return moth.Place?
function modules.place()
  local found = modules.watchers > 0 and labelled[native.label()] or nil
  if found and getmetatable(found) ~= Place then return found.node and found.node.place or nil end
  ---@cast found moth.Place?
  if found or unlabelled == 0 then return found end
  local open = native.first_arguments(running.call)
  for i = #open, 1, -1 do
    found = place_of(open[i], found)
  end
  return found
end

modules.label_of_pass = new_label

---@param module moth.nn.Module
---@return any ...
local function forward(module, ...)
  local record = getmetatable(module)
  if record.forward_hooks or record.forward_pre_hooks then return require("moth.nn.hooks").call(module, ...) end
  return module:forward(...)
end

--- Calls `fn(...)` without the modes among `included` from position `first` on.
---@param included number[]
---@param first integer
---@param fn function
local function below(included, first, fn, ...)
  local handlers = handler_tables.all[included[first]]
  if not handlers then return fn(...) end
  if handlers.kind ~= "mode" then return below(included, first + 1, fn, ...) end
  return blocks.without(handlers.key, below, included, first + 1, fn, ...)
end

--- Shows a module's results to the modes that have a method `on_module`, the innermost first.
---@param place moth.Place
---@return any ...
local function shown(place, ...)
  local included = { native.included() }
  for i = #included, 1, -1 do
    local handlers = handler_tables.all[included[i]]
    local method = handlers and handlers.kind == "mode" and rawget(handlers.key, "on_module")
    if method then below(included, i, method, handlers.key, place.path, place.module, ...) end
  end
  return ...
end

---@param place moth.Place
---@param module moth.nn.Module
---@return any ...
local function forward_at(place, module, ...)
  if place.module ~= module then return forward(module, ...) end
  return shown(place, forward(module, ...))
end

---@param module moth.nn.Module
---@return any ...
local function call_labelled(module, ...)
  local place = place_of(module, modules.place())
  local stack, depth = native.mark(new_label(place))
  return blocks.watch(stack, depth, place, forward_at, place, module, ...)
end

local function returned(...)
  unlabelled = unlabelled - 1
  return ...
end

--- Calls a module with its hooks.
---@param module moth.nn.Module
---@return any ...
function running.call(module, ...)
  if modules.watchers > 0 then return call_labelled(module, ...) end
  unlabelled = unlabelled + 1
  return returned(forward(module, ...))
end

return running
