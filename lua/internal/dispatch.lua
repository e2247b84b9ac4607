--- The way from a script to a kernel or a handler.
--
-- The code here is shaped for the trace compiler. Each op's function is a closure of one small prototype with a
-- fixed number of parameters, and all that is scripted shares one slow path. Code that is generated for each op, or
-- that takes varargs, makes a large program flush the trace cache over and over, the host's traces too.
local check_result = require("moth.internal.results")
local errors = require("moth.internal.errors")
local foreign = require("moth.internal.foreign")
local layers = require("moth.internal.layers")
local ops = require("moth.internal.ops")
local tensor = require("moth.internal.tensor")

local getmetatable, pcall, type, unpack = getmetatable, pcall, type, unpack
local Tensor, state, adopt, is_freed = foreign.Tensor, foreign.state, tensor.adopt, tensor.is_freed
local quick_call, native_call, native_forward, leave = foreign.quick_call, foreign.call, foreign.forward, foreign.leave
local composites = layers.composites.handlers

local dispatch = {}

-- As in src/dispatch.h and src/lua/calls.c.
local FALLBACK, COMPOSITE = 2, 3
local QUICK_ARGS, QUICK_NIL, QUICK_TENSOR, QUICK_NUMBER, QUICK_BOOLEAN = 4, 0, 1, 2, 3
local NOT_QUICK = 256 -- more than the kinds of four quick arguments add up to

local use_ffi = true

--- The FFI is the faster way in from compiled code, and the slower from the interpreter.
---@param enabled boolean
function dispatch.use_ffi(enabled) use_ffi = enabled end

---@param value any
---@return integer kind
---@return number payload
local function classify(value)
  if value == nil then return QUICK_NIL, 0 end
  if getmetatable(value) == Tensor then return QUICK_TENSOR, value._handle end
  if type(value) == "number" then return QUICK_NUMBER, value end
  if type(value) == "boolean" then return QUICK_BOOLEAN, value and 1 or 0 end
  return NOT_QUICK, 0
end

--- Tries the FFI entry. Gives nil if it declines.
---@param id integer
---@param limit integer 4 to the power of the number of arguments that may be given
---@return moth.Tensor?
local function try_quick(id, limit, a, b, c, d)
  local kind_a, payload_a = classify(a)
  local kind_b, payload_b = classify(b)
  local kind_c, payload_c = classify(c)
  local kind_d, payload_d = classify(d)
  local kinds = kind_a + 4 * kind_b + 16 * kind_c + 64 * kind_d
  if kinds >= limit then return nil end
  local handle = quick_call(state, id, kinds, payload_a, payload_b, payload_c, payload_d)
  if handle > 0 then return (adopt({ _handle = handle })) end
  if handle == 0 then return a end
end

--- Runs an op's composite. Only an in-place op returns its own argument, so any other gives a view of it.
---@param call moth.Call
---@return any
function dispatch.expand(call)
  local details = getmetatable(call)
  local result = composites[details.id](nil, call)
  if details.returns_tensor and not details.written_args then
    for _, i in ipairs(details.tensor_args) do
      if result ~= nil and rawequal(call[i], result) then result = result:view(result:shape()) end
    end
  end
  return result
end

---@param layer moth.Layer
---@param route integer
---@return string
local function describe(layer, route)
  if route == COMPOSITE then return "its composite" end
  return (layer.kind == "backend" and "its kernel for '%s'" or "the handler of '%s'"):format(layer.name)
end

--- Notes the arguments that an op writes, and their versions, before a handler can replace them.
---@param call moth.Call
---@param layer moth.Layer
---@return table
local function note_written(call, layer)
  local written = { versions = {}, mode = layer.kind == "mode" and layer.name }
  for _, i in ipairs(getmetatable(call).written_args) do
    local arg = call[i]
    written[i] = errors.is_table(arg) and { unpack(arg) } or arg
    for _, t in ipairs(errors.is_table(arg) and arg or { arg }) do
      if t then written.versions[t] = t:version() end
    end
  end
  call._written = written
  return written
end

--- Gives the caller its own arguments back, and counts a write that a script made without an op.
---@param details moth.OpDetails
---@param written table
---@param result any
---@param by_script boolean
---@return any
local function restore_written(details, written, result, by_script)
  for t, version in pairs(written.versions) do
    if by_script and not is_freed(t) and t:version() == version then foreign.mark_written(t) end
  end
  for index, i in pairs(details.returned_args) do
    if #details.op.returns == 1 then return written[i] end
    result[index] = written[i]
  end
  return result
end

--- A kernel's results are new tensors, even where a script returns an argument or one that it keeps.
---@param value any a tensor, a list of them, or nil
---@return any
local function renew(value)
  if not errors.is_table(value) then return value and tensor.alias(value) end
  local renewed = {}
  for i, item in ipairs(value) do
    renewed[i] = renew(item)
  end
  return renewed
end

---@param types string[]
---@param result any
---@return any
local function renew_results(types, result)
  if #types == 1 then return types[1] == "Tensor" and renew(result) or result end
  for i, each in ipairs(types) do
    if each == "Tensor" then result[i] = renew(result[i]) end
  end
  return result
end

--- Runs the script that C chose, in the frame that C entered for it.
---@param call moth.Call
---@param layer moth.Layer
---@param route integer
---@return any
local function run(call, layer, route, track, depth)
  local details = getmetatable(call)
  local written = details.written_args and note_written(call, layer)
  local ok, result
  if route == COMPOSITE then
    ok, result = pcall(dispatch.expand, call)
  else
    ok, result = pcall(route == FALLBACK and layer.fallback or layer.handlers[details.id], layer.key, call)
  end
  leave(track, depth)
  if not ok then error(result, 0) end
  if not (details.returns_tensor and getmetatable(result) == Tensor and not is_freed(result)) then
    check_result(details, result, describe(layer, route))
  end
  if layer.kind == "backend" and route ~= COMPOSITE then result = renew_results(details.result_types, result) end
  if written then result = restore_written(details, written, result, route ~= COMPOSITE and layer.kind ~= "mode") end
  return result
end

---@param call moth.Call
---@param written table
local function check_writes_kept(call, written)
  for _, i in ipairs(getmetatable(call).written_args) do
    local now, before = call[i], written[i]
    local same = rawequal(now, before)
    if errors.is_table(before) and errors.is_table(now) then
      same = #now == #before
      for k = 1, #before do
        same = same and rawequal(now[k], before[k])
      end
    end
    if not same then
      call:error("the mode '%s' replaced '%s', so the write to it would be lost", written.mode, call.op.args[i].name)
    end
  end
end

--- Calls the op again on the call's arguments, choosing keys afresh.
---@param call moth.Call
---@return any result one value; a list if the op has several
function dispatch.forward(call)
  local details = getmetatable(call)
  if not (details and details.op) then errors.raise("forward: call it with a colon, as call:forward()") end
  local written = details.written_args and call._written
  if written and written.mode then check_writes_kept(call, written) end
  if use_ffi and details.quick_limit then
    local result = try_quick(details.id, details.quick_limit, call[1], call[2], call[3], call[4])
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
      local result = try_quick(id, limit, a, b, c, d)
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
