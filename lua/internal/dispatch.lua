--- The Lua half of the dispatcher. An op's **entry** is the function that scripts call. It asks C, which either runs a
--- kernel or returns a key and a **route** (handler, fallback or composite) for Lua to run.
--
-- The code here is shaped for the trace compiler. Each op's function is a closure of one small prototype with a
-- fixed number of parameters, and all Lua handlers share one slow path. Code that is generated for each op, or
-- that reads varargs, makes a large program flush the trace cache over and over, the host's traces too. And what is
-- done for each argument is written out: a helper would get hot before its caller, and split the caller's traces.
local errors = require("moth.internal.errors")
local native = require("moth.internal.native")
local handler_tables = require("moth.internal.handler_tables")
local ops = require("moth.internal.ops")
local results = require("moth.internal.results")
local tensor = require("moth.internal.tensor")

local getmetatable, setmetatable, rawget, type, unpack = getmetatable, setmetatable, rawget, type, unpack
local Tensor, state, adopt, abs, floor = native.Tensor, native.state, tensor.adopt, math.abs, math.floor
local quick_call, native_call, native_forward, leave = native.quick_call, native.call, native.forward, native.leave
local try_call, enter_pending, take_pending = native.try_call, native.enter_pending, native.take_pending
local by_id = ops.by_id
local quick_list, end_trace, xpcall, keep_frames = native.quick_list, native.end_trace, xpcall, native.keep_frames
local composites, all_tables, finish_handler =
  handler_tables.composites.by_op, handler_tables.all, native.finish_handler

local dispatch = {}

local C = native.constants
local FALLBACK, COMPOSITE, IN_PLACE, SCRIPTED = C.ROUTE_FALLBACK, C.ROUTE_COMPOSITE, C.QUICK_IN_PLACE, C.QUICK_SCRIPTED
local NIL, TENSOR, NUMBER, BOOLEAN = C.QUICK_NIL, C.QUICK_TENSOR, C.QUICK_NUMBER, C.QUICK_BOOLEAN
local BOXED, LIST, ROUTES, DEPTHS = C.QUICK_BOXED, C.QUICK_LIST, C.QUICK_ROUTES, C.QUICK_DEPTHS
local VIEW, OBSERVED, MARKS = C.QUICK_VIEW, C.QUICK_OBSERVED, C.QUICK_MARKS

local use_ffi = true

--- The FFI is the faster way in from compiled code, and the slower from the interpreter.
---@param enabled boolean
function dispatch.use_ffi(enabled)
  use_ffi = enabled
  native.set_interprets(not enabled)
end

--- Makes the result of the FFI entry if that is a view, or if autograd has observed the call.
---@param outcome number
---@param a moth.Tensor the first argument
---@return moth.Tensor
---@return boolean is_observed autograd has yet to record it
local function marked_result(outcome, a)
  local handle = floor(abs(outcome))
  local marks = (abs(outcome) - handle) * MARKS
  local result = marks == VIEW and { _handle = 0, _base = false }
    or { _handle = 0, _base = false, _node = false, _saved = false }
  result._handle, result._base = handle, marks ~= OBSERVED and (rawget(a, "_base") or a)
  return outcome < 0 and setmetatable(result, Tensor) or adopt(result), marks ~= VIEW
end

--- Shows autograd a call of the FFI entry, with its arguments as a boxed call would have them.
---@param op moth.Op
---@param result moth.Tensor
---@return moth.Tensor result
local function observe_quick(op, result, a, b, c, d)
  local defaults = op.defaults
  if b == nil then
    b = defaults[2]
  elseif op.has_list and type(b) ~= "table" then
    b = { b }
  end
  if c == nil then c = defaults[3] end
  if d == nil then d = defaults[4] end
  tensor.observe(op, result, a, b, c, d)
  return result
end

--- Finishes a call through a lua_CFunction that autograd has observed.
---@param result moth.Tensor
---@param call moth.Call
---@return moth.Tensor result
local function observed(result, call)
  local op, a, b, c = getmetatable(call), rawget(call, 1), rawget(call, 2), rawget(call, 3)
  if op.arg_count > 4 then
    call[1], call[2], call[3] = false, false, false
  end
  tensor.observe(op, result, a, b, c, op.arg_count > 4 and call or rawget(call, 4))
  return result
end

--- Tries the FFI entry. Returns the result, or else nil and whether C selected a Lua handler. Beside a result, true
--- means that autograd has observed the call. A table that is no tensor is passed as handle 0, which C rejects. In
--- compiled code the arguments' kinds are constants.
---@param id integer
---@param flags integer BOXED and LIST, or 0
---@return moth.Tensor? result
---@return boolean? scripted
local function try_quick(id, flags, a, b, c, d)
  local ta, tb, tc, td = type(a), type(b), type(c), type(d)
  local ka = ta == "table" and TENSOR or ta == "number" and NUMBER
  local kb = tb == "table" and TENSOR or b == nil and NIL or tb == "number" and NUMBER or tb == "boolean" and BOOLEAN
  local kc = c == nil and NIL or tc == "number" and NUMBER or tc == "table" and TENSOR or tc == "boolean" and BOOLEAN
  local kd = d == nil and NIL or td == "number" and NUMBER or td == "table" and TENSOR or td == "boolean" and BOOLEAN
  if not (ka and kb and kc and kd) then return nil end
  local pa = ka == TENSOR and (rawget(a, "_handle") or 0) or a
  local pb = kb == TENSOR and (rawget(b, "_handle") or 0) or kb == NUMBER and b or b and 1 or 0
  local pc = kc == TENSOR and (rawget(c, "_handle") or 0) or kc == NUMBER and c or c and 1 or 0
  local pd = kd == TENSOR and (rawget(d, "_handle") or 0) or kd == NUMBER and d or d and 1 or 0
  local outcome = quick_call(state, id, flags + ka + 4 * kb + 16 * kc + 64 * kd, pa, pb, pc, pd)
  if floor(outcome) ~= outcome then return marked_result(outcome, a) end
  if outcome > SCRIPTED or outcome < 0 then
    local result = { _handle = 0 } -- see Note [Table templates] in tensor.lua
    result._handle = outcome < 0 and -outcome or outcome
    return outcome < 0 and setmetatable(result, Tensor) or adopt(result)
  end
  if outcome == IN_PLACE then return a end
  return nil, outcome == SCRIPTED
end

---@param call moth.Call
local function run_native_composite(_, call) return (native.decompose(getmetatable(call).id, call)) end

--- Runs an op's composite. The built-in ones are not compiled, and a trace that ran into one would fail. LuaJIT would
--- then give up on the function where that trace began, which all handlers share. So traces end here.
---@param call moth.Call
---@return any result
---@return moth.Call call returned to keep it on Lua's stack, where an error finds the composite's name
local function run_composite(call)
  end_trace()
  return (composites[getmetatable(call).id] or run_native_composite)(nil, call), call
end

---@param value any an argument
local function decomposer_of(value)
  local handlers = getmetatable(value) == Tensor and rawget(value, "_handlers")
  return handlers and handlers.methods.decompose
end

---@param value any an argument
local function is_special(value) return decomposer_of(value) or tensor.authority(value, "shape") end

--- A composite's arithmetic fails on the size "ragged", with a message of Lua's that names no cause.
---@param call moth.Call
---@return any
local function run_composite_on_ragged(call)
  local ok, result = errors.try(run_composite, call)
  if ok then return result end
  if not (type(result) == "string" and result:find("^moth/.*string")) then errors.rethrow(result) end
  call:error("its decomposition needs the size of a ragged dimension; forward the call instead")
end

--- Runs a composite above the backends, where the first tensor with a `decompose` method may give the result instead.
---@param call moth.Call
---@return any
function dispatch.decompose(call)
  local op, a, b, c = getmetatable(call), rawget(call, 1), rawget(call, 2), rawget(call, 3)
  local is_usual = not (op.many_tensors or is_special(a) or is_special(b) or is_special(c))
  if is_usual then return (run_composite(call)) end
  local tensors = call:tensors()
  for _, t in ipairs(tensors) do
    if decomposer_of(t) then
      local own = setmetatable({ unpack(call, 1, call.n) }, op) -- a copy, as the method may unwrap a written argument
      local result = decomposer_of(t)(t, own)
      if result ~= nil then return result end
      break
    end
  end
  for _, t in ipairs(tensors) do
    if tensor.authority(t, "shape") then return (run_composite_on_ragged(call)) end
  end
  return (run_composite(call))
end

--- Wraps `decompose` so that a key above autograd does not lose the op's own derivative; see decompose_below.lua.
---@param handlers moth.HandlerTable?
---@param decompose fun(call: moth.Call): any
---@return fun(call: moth.Call): any
function dispatch.keeping_derivative(handlers, decompose)
  return function(call) return (require("moth.internal.decompose_below")(handlers, call, decompose)) end
end

--- Calls a handler, or a composite if `handlers` is false, and leaves its frame. Without `call`, the arguments are `a`
--- to `d`. They are boxed only here, so that compiled code need not make a call that is just read and forwarded.
---
--- A trace cannot return through a pcall that began before it did, so this function ends with a lua_CFunction, where
--- a trace can stop. Other traces then jump to this function's instead of each taking a copy of the handler.
---@param handler function
---@param handlers moth.HandlerTable|false
---@param call moth.Call?
---@param op moth.Op
---@return any result
---@return boolean is_usual the result needs no more work
local function attempt(stack, depth, handler, handlers, call, op, a, b, c, d)
  if call then
    a, b, c = call[1], call[2], call[3]
  else
    call = setmetatable({ a, b, c, d }, op) --[[@as moth.Call]]
  end
  local result = handler(handlers and handlers.key or call, call)
  local kind, is_new = handlers and handlers.kind, op.returns_new_tensor
  if is_new and (result == a or result == b or result == c or op.many_tensors and results.is_among(call, result)) then
    result = results.distinct(result, handlers)
  end
  if kind and kind ~= "mode" and op.gives_view then results.set_base(op, result, a) end
  return result,
    (leave(stack, depth, is_new and kind ~= "backend" and getmetatable(result) == Tensor and result._handle))
end

--- Runs the handler or composite that C chose, in the frame that C entered. The call is boxed, or else `a` to `d`.
---@param call moth.Call?
---@param op moth.Op
---@param key number
---@param route integer
local function run(call, op, key, route, stack, depth, a, b, c, d)
  local handlers, written = all_tables[key], nil
  if op.written_args then
    call = call or setmetatable({ a, b, c, d }, op) --[[@as moth.Call]]
    written = results.save_written(call, handlers)
  end
  local ok, result, is_usual
  if route ~= COMPOSITE then
    local handler = route == FALLBACK and handlers.fallback or handlers.by_op[op.id]
    ok, result, is_usual = xpcall(attempt, keep_frames, stack, depth, handler, handlers, call, op, a, b, c, d)
  else
    local body = handlers.kind == "backend" and run_composite or dispatch.decompose
    if handlers.kind ~= "backend" and op:has_derivative() then body = dispatch.keeping_derivative(handlers, body) end
    ok, result, is_usual = xpcall(attempt, keep_frames, stack, depth, body, false, call, op, a, b, c, d)
  end
  if is_usual then return result end -- the interpreter runs what follows the pcall, so it is kept short
  if not ok then
    leave(stack, depth)
    errors.rethrow(result)
  end
  result = finish_handler(op.id, route ~= COMPOSITE and handlers.native, result, written)
  if handlers.kind == "backend" and route ~= COMPOSITE then result = results.renew(op, result) end
  return result
end

--- Finishes a call for which a lua_CFunction has returned more than the result. Without a route, `key` is the boxed
--- call. If it is true, deferred ops must run first.
---@return any
local function finish(value, key, route, stack, depth)
  if key == true then return (native.resume_call(value, route)) end
  if not route then return (observed(value, key)) end
  return run(value, getmetatable(value), key, route, stack, depth)
end

--- Runs the chosen handler or composite for a call that native code has made.
---@param call moth.Call
---@return any
function native.run(call, ...)
  if tensor.sizes then tensor.notify("on_native_call", call) end
  return (run(call, getmetatable(call), ...))
end

--- Calls an op through a lua_CFunction, with all its arguments in schema order.
---@param op moth.Op
---@param call moth.Call
---@return any
local function call_boxed(op, call)
  local value, key, route, stack, depth = native_forward(op.id, call)
  if key then return finish(value, key, route, stack, depth) end
  return value
end

dispatch.call_boxed = call_boxed

--- Runs the Lua handler that the FFI entry selected. The interpreter returns through each frame that is under a
--- handler, so the calls that lead to one are tail calls.
---@param op moth.Op
---@param forwarding boolean
---@param list table? what `b` is a copy of, if that has yet to be checked for stray keys
---@return moth.Tensor? nil if `list` needs the lua_CFunction entry
local function run_pending(op, forwarding, a, b, c, d, list)
  local defaults = op.defaults
  local lacks_list = b == nil and op.takes_sizes and defaults[2] == nil
  local is_boxable = not op.has_list or type(b) == "table" or lacks_list -- a number may have to become a list
  local entered = is_boxable and not list and enter_pending(state, forwarding) or 0
  local choice = floor(entered / DEPTHS)
  local key = floor(choice / ROUTES)
  local route, stack, depth = choice - key * ROUTES, true, entered - choice * DEPTHS
  if entered == 0 then
    key, route, stack, depth = take_pending(is_boxable, forwarding, list)
    ---@diagnostic disable-next-line: missing-fields
    if not key then return not list and call_boxed(op, { a, b, c, d }) or nil end
  end
  if b == nil then b = defaults[2] end
  if c == nil then c = defaults[3] end
  if d == nil then d = defaults[4] end
  return run(nil, op, key, route, stack, depth, a, b, c, d)
end

--- Maps a non-number to 0.5, so that C's integer check rejects the list.
---@return number
local function as_item(item) return type(item) == "number" and item or 0.5 end

--- Tries the FFI entry for a call whose second argument is a short list of integers, such as a shape.
---@param id integer
---@param forwarding boolean
---@return moth.Tensor?
local function try_with_list(id, forwarding, a, list, c, d)
  if type(list) ~= "table" or getmetatable(list) then return nil end
  local p, q, r, s, t, u = list[1], list[2], list[3], list[4], list[5], list[6]
  local count = u and 6 or t and 5 or s and 4 or r and 3 or q and 2 or p and 1 or 0 -- a constant, unlike #list
  if list[count + 1] ~= nil or count == 0 and not forwarding then return nil end -- it may be the named arguments
  quick_list(state, count, as_item(p), as_item(q), as_item(r), as_item(s), as_item(t), as_item(u))
  local result, scripted = try_quick(id, forwarding and BOXED + LIST or LIST, a, nil, c, d)
  if not scripted then return result end
  if result then return (observe_quick(by_id[id], result, a, { p, q, r, s, t, u }, c, d)) end
  return run_pending(by_id[id], forwarding, a, { p, q, r, s, t, u }, c, d, not forwarding and list or nil)
end

--- Calls the op again on the call's arguments, choosing keys afresh.
---@param call moth.Call
---@return any result one value; a list if the op has several
function dispatch.forward(call)
  local op = getmetatable(call)
  if not (op and op.tensor_args) then errors.raise("forward: call it with a colon, as call:forward()") end
  local written = op.written_args and call._written
  if written and written.mode then results.check_written(call, written) end
  if use_ffi then
    local a, b, c, d = rawget(call, 1), rawget(call, 2), rawget(call, 3), rawget(call, 4)
    local listed = op.takes_sizes and try_with_list(op.id, true, a, b, c, d)
    if listed then return listed end
    if op.is_quick then
      local result, scripted = try_quick(op.id, BOXED, a, b, c, d)
      if scripted then
        result = result and observe_quick(op, result, a, b, c, d) or run_pending(op, true, a, b, c, d)
      end
      if result then return result end
    end
  end
  local value, key, route, stack, depth = native_forward(op.id, call)
  if key then value = finish(value, key, route, stack, depth) end
  return value
end

--- The first overload that suits the arguments, as a boxed call.
---@param set moth.OverloadSet
---@return moth.Call
function dispatch.box(set, ...)
  local errs, first, differ = {}, nil, false
  for i, op in ipairs(set) do
    local call, err = native.box(op.id, ...)
    if call then return call end
    errs[i] = ("\n  %s\n    %s"):format(ops.by_id[op.id].schema, err)
    first = first or err
    differ = differ or err ~= first
  end
  if not set[1] then errors.raise("%s: the op has gone, as its library was closed", set.name) end
  if differ then errors.raise("%s: the arguments suit none of its forms:%s", set.name, table.concat(errs)) end
  return errors.raise("%s", first)
end

--- The entry of an op with one overload, one result and few arguments. `e` or `f` may be a table of named arguments.
---@param id integer
---@return function
local function small_entry(id)
  return function(a, b, c, d, e, f)
    local value, key, route, stack, depth = native_call(id, a, b, c, d, e, f)
    if key then value = finish(value, key, route, stack, depth) end
    return value
  end
end

--- The entry for a second argument that is a list of integers. Only C can check a list for stray keys, as in
--- `{ 1, keepdim = true }`, and the FFI entry checks only on the way to a Lua handler, so only wrapper tensors use it.
---@param id integer
---@return function
local function sized_entry(id)
  return function(a, b, c, d, e, f)
    local is_wrapped = use_ffi and e == nil and f == nil and type(a) == "table" and rawget(a, "_handlers")
    local result = is_wrapped and try_with_list(id, false, a, b, c, d)
    if result then return result end
    local value, key, route, stack, depth = native_call(id, a, b, c, d, e, f)
    if key then value = finish(value, key, route, stack, depth) end
    return value
  end
end

--- The entry of an op whose first overload has one result and few arguments, which may all be tensors and numbers.
---
--- The entry declares `...` only because no trace starts at a vararg function. One that did would grow a side trace for
--- each caller that it returns to, and so compile a second copy of much of the program.
---@param id integer
---@param slow function
---@return function
local function quick_entry(id, slow, is_single)
  return function(a, b, c, d, e, f, ...) -- luacheck: no unused
    if use_ffi and e == nil and f == nil then
      local result, scripted = try_quick(id, 0, a, b, c, d)
      if scripted and result then return (observe_quick(by_id[id], result, a, b, c, d)) end
      if scripted then return (run_pending(by_id[id], false, a, b, c, d)) end
      if result then return result end
    elseif is_single and c == nil and d == nil and e == nil and f == nil then
      local value, key, route, stack, depth
      if b == nil then
        value, key, route, stack, depth = native_call(id, a)
      else
        value, key, route, stack, depth = native_call(id, a, b)
      end
      if key then return (finish(value, key, route, stack, depth)) end
      return value
    end
    return (slow(a, b, c, d, e, f))
  end
end

--- The entry of an op such as `slice`, whose fifth argument is seldom given. Lua handlers get the call the slow way.
---@param id integer
---@param slow function
---@return function
local function longer_entry(id, slow)
  return function(a, b, c, d, e, f, ...)
    if
      use_ffi
      and f == nil
      and (e == nil or e == by_id[id].defaults[5])
      and not (type(a) == "table" and rawget(a, "_handlers"))
    then
      local result, is_observed = try_quick(id, 0, a, b, c, d)
      if result then return is_observed and observe_quick(by_id[id], result, a, b, c, d) or result end
    end
    return (slow(a, b, c, d, e, f, ...))
  end
end

---@param set moth.OverloadSet
---@return function
local function general_entry(set)
  return function(...)
    if set.is_native then native.catch_up() end -- it may have been replaced
    local op = set[1]
    local value, key, route, stack, depth
    if op then
      value, key, route, stack, depth = (set[2] and try_call or native_call)(op.id, ...)
    end
    if value == nil then
      local call = dispatch.box(set, ...)
      op = getmetatable(call)
      value, key, route, stack, depth = native_forward(op.id, call)
    end
    if key then value = finish(value, key, route, stack, depth) end
    if op.result_count == 1 then return value end
    if op.result_count > 1 then return unpack(value, 1, op.result_count) end
  end
end

--- The Lua function of an op. A `fixed` overload set never changes.
---@param set moth.OverloadSet
---@param fixed boolean
---@return function
function dispatch.entry(set, fixed)
  local op = set[1]
  if fixed and not set[2] and op.is_plain and op.arg_count == C.QUICK_ARGS + 1 then
    return longer_entry(op.id, general_entry(set))
  end
  local has_one_result = op.result_count == 1 and set[#set].result_count == 1
  if not (fixed and has_one_result and op.arg_count <= C.QUICK_ARGS) then return general_entry(set) end
  local slow = set[2] and general_entry(set) or (op.is_sized and sized_entry or small_entry)(op.id)
  op.is_quick, op.takes_sizes = op.is_plain, op.is_sized
  return op.is_quick and quick_entry(op.id, slow, not set[2]) or slow
end

errors.roles[run], errors.roles[dispatch.forward], errors.roles[run_composite] = "handler", "proxy", "composite"

return dispatch
