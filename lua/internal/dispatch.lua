--- The way from a script to a kernel or a handler.
--
-- The code here is shaped for the trace compiler. Each op's function is a closure of one small prototype with a
-- fixed number of parameters, and all that is scripted shares one slow path. Code that is generated for each op, or
-- that takes varargs, makes a large program flush the trace cache over and over, the host's traces too. And what is
-- done for each argument is written out: a helper would get hot before its caller, and split the caller's traces.
local errors = require("moth.internal.errors")
local foreign = require("moth.internal.foreign")
local layers = require("moth.internal.layers")
local ops = require("moth.internal.ops")
local results = require("moth.internal.results")
local tensor = require("moth.internal.tensor")
local writes = require("moth.internal.writes")

local getmetatable, setmetatable, pcall, rawget, type, unpack = getmetatable, setmetatable, pcall, rawget, type, unpack
local Tensor, state, adopt = foreign.Tensor, foreign.state, tensor.adopt
local quick_call, native_call, native_forward, leave = foreign.quick_call, foreign.call, foreign.forward, foreign.leave
local quick_leave, take_pending, all_details = foreign.quick_leave, foreign.take_pending, ops.details
local composites = layers.composites.handlers

local dispatch = {}

-- As in src/dispatch.h and src/lua/calls.c.
local FALLBACK, COMPOSITE = 2, 3
local QUICK_ARGS, TENSOR, NUMBER, BOOLEAN = 4, 1, 2, 3
local IN_PLACE, SCRIPTED = 0, 2

-- A table that is no tensor has no handle, and C declines it. OTHER is more than four kinds add up to.
local OTHER = 256
local KINDS = { ["nil"] = 0, table = TENSOR, number = NUMBER, boolean = BOOLEAN }
for _, name in ipairs({ "string", "function", "userdata", "cdata", "thread" }) do
  KINDS[name] = OTHER
end

local use_ffi = true

--- The FFI is the faster way in from compiled code, and the slower from the interpreter.
---@param enabled boolean
function dispatch.use_ffi(enabled) use_ffi = enabled end

--- Tries the FFI entry. Gives its result, or else whether it has left the call to a script.
---@param id integer
---@param limit integer 4 to the power of the number of arguments that may be given
---@return moth.Tensor? result
---@return boolean? scripted
local function try_quick(id, limit, a, b, c, d)
  local ka, kb, kc, kd = KINDS[type(a)], KINDS[type(b)], KINDS[type(c)], KINDS[type(d)]
  local pa = ka == TENSOR and rawget(a, "_handle") or ka == NUMBER and a or ka == BOOLEAN and a and 1 or 0
  local pb = kb == TENSOR and rawget(b, "_handle") or kb == NUMBER and b or kb == BOOLEAN and b and 1 or 0
  local pc = kc == TENSOR and rawget(c, "_handle") or kc == NUMBER and c or kc == BOOLEAN and c and 1 or 0
  local pd = kd == TENSOR and rawget(d, "_handle") or kd == NUMBER and d or kd == BOOLEAN and d and 1 or 0
  local kinds = ka + 4 * kb + 16 * kc + 64 * kd
  if kinds >= limit then return nil end
  local outcome = quick_call(state, id, kinds, pa, pb, pc, pd)
  if outcome > SCRIPTED then return (adopt({ _handle = outcome })) end
  if outcome < 0 then return (setmetatable({ _handle = -outcome }, Tensor)) end
  if outcome == IN_PLACE then return a end
  return nil, outcome == SCRIPTED
end

--- Runs an op's composite.
---@param call moth.Call
---@return any result
---@return moth.Call call which so stays on the stack, where an error finds the composite's name
function dispatch.expand(call) return composites[getmetatable(call).id](nil, call), call end

--- Leaves the handler's frame, and checks what it returned. No trace can return through the pcall of a handler that
--- has reached another script, so this is a function of its own, where the compiler can start again.
---@param details moth.OpDetails
---@param layer moth.Layer
---@param route integer
---@param ok boolean
---@param result any
---@return any
local function conclude(details, layer, route, track, depth, ok, result)
  local handle = type(result) == "table" and rawget(result, "_handle") or 0
  local is_live
  if use_ffi then
    is_live = quick_leave(state, track, depth, handle)
  else
    is_live = leave(track, depth, handle)
  end
  if not ok then error(result, 0) end
  if not (is_live and details.returns_tensor) then results.check(details, result, layer, route == COMPOSITE) end
  if layer.kind == "backend" and route ~= COMPOSITE then result = results.renew(details.result_types, result) end
  return result
end

--- Runs the script that C chose, in the frame that C entered for it.
---@param call moth.Call
---@param layer moth.Layer
---@param route integer
---@return any
local function run(call, layer, route, track, depth)
  local details = getmetatable(call)
  local written = details.written_args and writes.note(call, layer)
  local a, b, c = rawget(call, 1), rawget(call, 2), rawget(call, 3)
  local ok, result
  if route == COMPOSITE then
    ok, result = pcall(dispatch.expand, call)
  else
    ok, result = pcall(route == FALLBACK and layer.fallback or layer.handlers[details.id], layer.key, call)
  end
  if ok and details.returns_tensor and not written then
    local own = result == a or result == b or result == c or (details.many_tensors and results.is_among(call, result))
    if own then ok, result = pcall(results.distinct, result, route ~= COMPOSITE and layer) end
  end
  result = conclude(details, layer, route, track, depth, ok, result)
  if written then result = writes.restore(details, written, result, route ~= COMPOSITE and layer.kind ~= "mode") end
  return result
end

--- Boxes and runs the call that the FFI entry has left to a script. Gives nil if `call` must do that instead.
---@param details moth.OpDetails
---@param forwarding boolean
---@return moth.Tensor?
local function run_pending(details, forwarding, a, b, c, d)
  if details.has_list then return nil end -- a number may have to become one
  local layer, route, track, depth = take_pending(forwarding)
  if not layer then return nil end
  local defaults = details.defaults
  if b == nil then b = defaults[2] end
  if c == nil then c = defaults[3] end
  if d == nil then d = defaults[4] end
  return (run(setmetatable({ a, b, c, d }, details), layer, route, track, depth))
end

--- Calls the op again on the call's arguments, choosing keys afresh.
---@param call moth.Call
---@return any result one value; a list if the op has several
function dispatch.forward(call)
  local details = getmetatable(call)
  if not (details and details.op) then errors.raise("forward: call it with a colon, as call:forward()") end
  local written = details.written_args and call._written
  if written and written.mode then writes.check_kept(call, written) end
  if use_ffi and details.quick_limit then
    local a, b, c, d = rawget(call, 1), rawget(call, 2), rawget(call, 3), rawget(call, 4)
    local result, scripted = try_quick(details.id, details.quick_limit, a, b, c, d)
    if scripted then result = run_pending(details, true, a, b, c, d) end
    if result then return result end
  end
  local value, layer, route, track, depth = native_forward(details.id, call)
  if layer then value = run(value, layer, route, track, depth) end
  return value
end

--- The first overload that suits the arguments, as a boxed call.
---@param family moth.Family
---@return moth.Call
function dispatch.box(family, ...)
  local faults = {}
  for i, outline in ipairs(family) do
    local call, fault = foreign.box(outline.id, ...)
    if call then return call end
    faults[i] = family[2] and ("\n  %s\n    %s"):format(ops.details[outline.id].op.schema, fault) or fault
  end
  if not family[1] then errors.raise("%s: the op has gone, as its library was closed", family.name) end
  if family[2] then errors.raise("%s: the arguments suit none of its forms:%s", family.name, table.concat(faults)) end
  return errors.raise("%s", faults[1])
end

--- For an op of one form, one result and few arguments. Beyond those, `e` or `f` may name arguments.
---@param outline moth.Outline
---@return function
local function small_entry(outline)
  local id, limit = outline.id, outline.quick and 4 ^ outline.positional_count or 0
  return function(a, b, c, d, e, f)
    if use_ffi and e == nil and f == nil then
      local result, scripted = try_quick(id, limit, a, b, c, d)
      if scripted then result = run_pending(all_details[id], false, a, b, c, d) end
      if result then return result end
    end
    local value, layer, route, track, depth = native_call(id, a, b, c, d, e, f)
    if layer then value = run(value, layer, route, track, depth) end
    return value
  end
end

---@param family moth.Family
---@return function
local function general_entry(family)
  return function(...)
    local outline, value, layer, route, track, depth = family[1], nil, nil, nil, nil, nil
    if outline and not family[2] then
      value, layer, route, track, depth = native_call(outline.id, ...)
    else
      local call = dispatch.box(family, ...)
      outline = ops.outlines[getmetatable(call).id]
      value, layer, route, track, depth = native_forward(outline.id, call)
    end
    if layer then value = run(value, layer, route, track, depth) end
    if outline.result_count == 1 then return value end
    return unpack(value or {}, 1, outline.result_count)
  end
end

--- The Lua function of an op. A `fixed` family never changes.
---@param family moth.Family
---@param fixed boolean
---@return function
function dispatch.entry(family, fixed)
  local outline = family[1]
  if fixed and not family[2] and outline.result_count == 1 and outline.arg_count <= QUICK_ARGS then
    outline.quick_limit = outline.quick and 4 ^ outline.arg_count or nil
    return small_entry(outline)
  end
  return general_entry(family)
end

errors.roles[run], errors.roles[dispatch.forward], errors.roles[dispatch.expand] = "handler", "proxy", "composite"

return dispatch
