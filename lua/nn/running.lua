--- Which module is running, for `call:module()` and errors. A **place** is a running module with its path from the
--- outermost one.
---
--- Without a mode, a call of a module leaves only its frame on Lua's stack, and that is searched. While a mode is on,
--- each call also enters a frame of the mode stack, whose **label** finds its place at once.
local blocks = require("moth.internal.blocks")
local call = require("moth.internal.call")
local errors = require("moth.internal.errors")
local handler_tables = require("moth.internal.handler_tables")
local held = require("moth.internal.held")
local modules = require("moth.internal.modules")
local native = require("moth.internal.native")
local tensor = require("moth.internal.tensor")

---@class moth.Place
---@field path string
---@field module moth.nn.Module
---@field outer moth.Place?
---@field is_repeated boolean? it runs inside a backward pass, as a checkpoint's modules do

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

--- The innermost label, or 0; nil if no mode is on.
---@return integer?
local function label_now()
  if not modules.may_be_watched then return nil end
  local label, is_any_on = native.label()
  modules.may_be_watched = label ~= nil or is_any_on
  return label
end

---@param label integer?
---@return moth.Place?
local function place_at(label)
  local found = labelled[label or 0]
  if found and getmetatable(found) ~= Place then return found.node and found.node.place or nil end
  ---@cast found any
  if found or unlabelled == 0 then return found end
  local open = native.first_arguments(running.call)
  for i = #open, 1, -1 do
    found = place_of(open[i], found)
  end
  return found
end

function modules.place(if_watched)
  local label = label_now()
  return (label or not if_watched) and place_at(label) or nil
end

function modules.label_of_pass(pass) return label_now() and new_label(pass) end

---@param module moth.nn.Module
---@return any ...
local function forward(module, ...)
  local record = getmetatable(module)
  if record.forward_hooks or record.forward_pre_hooks then return require("moth.nn.hooks").call(module, ...) end
  return module:forward(...)
end

--- Calls `fn(...)` without the modes and the included wrappers among `included`, from position `first` on.
---@param included number[]
---@param first integer
---@param fn function
local function without_all(included, first, fn, ...)
  local handlers = handler_tables.all[included[first]]
  if not handlers then return fn(...) end
  if handlers.kind == "level" then return without_all(included, first + 1, fn, ...) end
  return blocks.without(handlers.key, without_all, included, first + 1, fn, ...)
end

--- Calls an observer, whose ops no mode sees and no trace records.
---@param fn function
---@return any
local function observe(fn, ...)
  local was_watched = tensor.is_watched
  tensor.is_watched = false
  local ok, result = errors.try(without_all, { native.included() }, 1, fn, ...)
  tensor.is_watched = tensor.is_watched or was_watched
  if not ok then errors.rethrow(result) end
  return result
end

--- Calls a mode's `on_module`, and gives the gradients of the results to the function that it returns, if any. A leaf
--- is left out, as its hook would outlast the graph.
---@param mode moth.Mode
---@param place moth.Place
local function show(mode, place, ...)
  local on_gradient = mode:on_module(place.path, place.module, ...)
  if type(on_gradient) ~= "function" then return end
  local function hook(gradient) observe(on_gradient, gradient) end
  call.map({ ... }, function(t)
    local history = rawget(t, "_node")
    if t:requires_grad() and not (history and history.leaf or held.is_compound(t)) then t:register_hook(hook) end
  end)
end

--- Shows a module's results to the modes that have a method `on_module`, the innermost first.
---@param place moth.Place
---@return any ...
local function shown(place, ...)
  local included = { native.included() }
  for i = #included, 1, -1 do
    local handlers = handler_tables.all[included[i]]
    if handlers and handlers.kind == "mode" and rawget(handlers.key, "on_module") then
      observe(show, handlers.key, place, ...)
    end
  end
  return ...
end

---@param place moth.Place
---@param module moth.nn.Module
---@return any ...
local function forward_at(place, module, ...)
  if place.module ~= module or place.is_repeated then return forward(module, ...) end
  return shown(place, forward(module, ...))
end

---@param label integer of the caller
---@param module moth.nn.Module
---@return any ...
local function call_labelled(label, module, ...)
  local place = place_of(module, place_at(label))
  local caller = labelled[label]
  if caller and (getmetatable(caller) ~= Place or caller.is_repeated) then
    place =
      setmetatable({ 0, path = place.path, module = place.module, outer = place.outer, is_repeated = true }, Place)
  end
  modules.watched_calls = modules.watched_calls + 1
  local stack, depth = native.mark(new_label(place))
  return blocks.run(stack, depth, place, forward_at, place, module, ...)
end

local function returned(...)
  unlabelled = unlabelled - 1
  return ...
end

--- Calls a module with its hooks.
---@param module moth.nn.Module
---@return any ...
function running.call(module, ...)
  local label = modules.may_be_watched and label_now()
  if label then return call_labelled(label, module, ...) end
  unlabelled = unlabelled + 1
  return returned(forward(module, ...))
end

return running
