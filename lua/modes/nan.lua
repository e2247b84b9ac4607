--- Raises at the op that first makes a NaN: one whose result has a NaN, though none of its tensors had. In a backward
--- pass it names the forward op, and the line that called that.
local autograd = require("moth.wrappers.autograd")
local modes = require("moth.modes")
local moth = require("moth")

---@param test fun(t: moth.Tensor): moth.Tensor
---@param t moth.Tensor
local function holds_anywhere(test, t)
  if t:layout() ~= "strided" then t = t:coalesce():values() end
  return test(t):any():item()
end

--- Whether `test` holds for an element of any tensor in a tensor, a list or a call. A tensor whose elements cannot
--- be read, as in a trace or on meta, has none.
---@param test fun(t: moth.Tensor): moth.Tensor
local function has(value, test)
  local found = false
  moth.map(value, function(t)
    while t.inner do -- under vmap, that is the whole batch
      t = t.inner --[[@as moth.Tensor]]
    end
    if found or not t:is_floating_point() then return end
    if t:device():find("^cuda") then moth.cuda.synchronize(t:device()) end -- pcall must not hide an earlier op's error
    local is_readable, holds = pcall(moth.scope, holds_anywhere, test, t)
    found = is_readable and holds
  end)
  return found
end

--- The arguments that a call writes.
---@param call moth.Call
---@return any[]
local function written(call)
  local list = {}
  for i, parameter in ipairs(call.op.args) do
    list[#list + 1] = parameter.written and call[i] or nil
  end
  return list
end

---@type moth.Handler
local function check(self, call)
  local outputs = written(call)
  local had_nan = outputs[1] and has(call, moth.isnan) -- afterwards is too late
  local result = call:forward()
  if had_nan or call.op.tags.view or call.op.tags.uninitialized then return result end
  if not has(outputs[1] and { result, outputs } or result, moth.isnan) then return result end
  if not outputs[1] and has(call, moth.isnan) then return result end
  local forward_op, source = autograd:differentiating()
  if not forward_op then
    call:error(has(call, moth.isinf) and "made a NaN, and was given an infinity" or "made a NaN")
  end
  -- A derivative may make a NaN and then mask it, so only one that reaches the gradient is an error.
  autograd:watch_gradients(function(gradient, argument)
    if not moth.without(self, has, gradient, moth.isnan) then return end
    local where = source and "called at " .. source or "called outside the mode"
    call:error("made a NaN in the gradient for '%s' of %s, which was %s", argument, forward_op, where)
  end)
  return result
end

---@param options {}?
---@return moth.Mode
return function(options)
  modes.check_options("nan", options, {})
  local mode = moth.mode({ name = "nan", fallback = check })
  autograd:record_sources(mode)
  return mode
end
