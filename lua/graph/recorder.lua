--- Records the ops of a block as nodes, while they run.
--
-- It takes three keys. The mode, on top, sees what the script asks for and in which gradient state. The recording is
-- done below autograd, so that it has every tensor which a backward pass can use, and gets wrappers' work as plain
-- ops. Between them, just under the modes, the third lets through the reads that an enclosing mode, such as `nan`,
-- makes for itself.
local entries = require("moth.internal.entries")
local build = require("moth.graph.build")
local errors = require("moth.internal.errors")
local form = require("moth.graph.form")
local moth = require("moth")
local numbers = require("moth.graph.numbers")
local sizes = require("moth.graph.sizes")
local tensor = require("moth.internal.tensor")

jit.off(true, true)

local is_read = build.is_read

local GUARD, WEAK = "trace (reads)", { __mode = "k" }

---@class moth.Recorder: moth.SizedTape
---@field mode moth.Mode
---@field assigned table<moth.Tensor, boolean> whether the script has set their `.grad`
---@field uses_grad boolean? the script has used a `.grad`
---@field unrepeatable string? what the function has done that a replay would not do again
---@field stopped boolean? nothing more is recorded or refused
---@field grad_enabled boolean when it was made
---@field no_grad boolean? of the call that is on its way down
---@field source string? likewise
local Recorder = {}
Recorder.__index = Recorder

---@param name string
local function refuse(name)
  errors.raise(
    "%s: cannot read a tensor's elements inside trace, as a replay would keep this run's; use ops such as where, or "
      .. "return the tensor and read it outside",
    name
  )
end

--- Raises if `data()` is being called by the traced script, rather than by a kernel or an enclosing mode.
---@param t moth.Tensor
function Recorder:on_data(t)
  local mine = self.mode.name
  for _, handlers in ipairs(self.stopped and {} or moth.explain("totable", t)) do
    if handlers.key == GUARD then return end
    if handlers.key == mine then refuse("data") end
  end
end

---@param t moth.Tensor
---@param alias moth.Tensor
function Recorder:on_alias(t, alias)
  self.values[alias] = self.values[t]
  sizes.on_alias(t, alias)
end

--- Raises if native code above the recorder calls an op, as it has read its sizes in C, where none is dynamic.
---@param call moth.Call
function Recorder:on_native_call(call)
  for _, t in ipairs(self.shapes and call:tensors() or {}) do
    if sizes.probe_of(t) then call:error("inside trace, a native composite or handler cannot take dynamic sizes") end
  end
end

---@param t moth.Tensor whose `.grad` is being used
---@param is_assignment boolean?
function Recorder:on_grad(t, is_assignment)
  self.uses_grad = true
  self.assigned[t] = self.assigned[t] or is_assignment
end

---@param what string
function Recorder:on_unrepeatable(_, what) self.unrepeatable = what end

--- A tensor that no recorded op has made is a constant.
---@param t moth.Tensor
---@return moth.GraphValue
function Recorder:value_of(t)
  self.values[t] = self.values[t] or form.constant(t)
  return self.values[t]
end

---@param call moth.Call
---@param result any
---@return moth.GraphNode
function Recorder:node_for(call, result)
  local node = { op = call.op, args = {}, results = {}, source = self.source, no_grad = self.no_grad or nil }
  local function value_of(t) return self:value_of(t) end
  if call.op.name == "tensor" then -- its elements are not read from Lua again
    node.op, node.args = moth.op("clone"), { form.constant(result:clone()) }
    node.args[1].is_literal = true
  else
    for i = 1, call.n do
      node.args[i] = numbers.map(moth.map(call[i], value_of), numbers.argument, self)
    end
  end
  local returned = call.op.returned_args
  for i = 1, #call.op.returns do
    node.results[i] = returned[i] and node.args[returned[i]]
      or moth.map(#call.op.returns == 1 and result or result[i], function(t)
        self.values[t] = form.value_like(t)
        self.values[t].node = node
        return self.values[t]
      end)
  end
  return node
end

--- Runs a call, and records it once that has worked, as a script may catch an error.
---@param call moth.Call
---@return any
function Recorder:record(call)
  local plain = numbers.without_tracers(call)
  if self.stopped then return (plain:forward()) end
  for _, t in ipairs(call:tensors()) do
    if rawget(t, "_handlers") then -- what it holds would pass for a constant
      errors.raise(
        "trace: a graph cannot stand for the function, as it uses the wrapper '%s', which is below autograd",
        t._handlers.name
      )
    end
  end
  if is_read(call) then refuse(call.op.name) end
  if call.op.name:find("^resize_") then call:error("cannot change a shape inside trace; make a new tensor") end
  for i = 1, call.op.name == "range" and 3 or 0 do
    if not numbers.probe(call[i]) then call:error("a number input cannot decide a size; capture it") end
  end
  -- A composite is split unless the backend has a kernel for it, or its own derivative would be lost.
  if build.has_parts(call) and not call.op:has_derivative() then return (call:decompose()) end
  local result = plain:forward()
  if plain ~= call then numbers.guard_dtype(call, result) end
  local node = self:node_for(call, result)
  table.insert(self.nodes, node)
  if self.shapes then sizes.follow(self, node) end
  return result
end

--- What the modes have sent on.
---@param call moth.Call
---@return any
function Recorder:guard(call)
  if self.stopped or not is_read(call) then return call:forward() end
  self.stopped = true
  local ok, result = pcall(call.forward, call)
  self.stopped = false
  if not ok then error(result, 0) end
  return result
end

function Recorder:stop()
  self.stopped = true
  tensor.watchers[self] = nil
  sizes.close(self)
  numbers.close(self)
end

--- The inputs and constants whose `.grad` the nodes have made or used.
---@return moth.GraphGradient[]
function Recorder:gradients()
  local found = {}
  for t, value in entries(self.values) do
    local gradient = not value.node and self.values[rawget(t, "_grad") or false]
    if gradient then found[#found + 1] = { leaf = value, gradient = gradient, replaces = self.assigned[t] } end
  end
  return found
end

---@return moth.Recorder
return function()
  local self = setmetatable({ nodes = {} }, Recorder)
  self.values, self.assigned = setmetatable({}, WEAK), setmetatable({}, WEAK)
  numbers.open(self)
  self.grad_enabled = moth.is_grad_enabled()
  local guard = moth.wrapper({ name = GUARD, fallback = function(_, call) return self:guard(call) end })
  local low =
    moth.wrapper({ name = "trace", below = "autograd", fallback = function(_, call) return self:record(call) end })
  self.mode = moth.mode({
    name = "trace",
    fallback = function(_, call)
      if not self.stopped and is_read(call) then refuse(call.op.name) end
      self.no_grad = self.grad_enabled and not moth.is_grad_enabled()
      self.source = call:source()
      if call.op.name == "tensor" and self.numbers[1] then
        return moth.with(guard, moth.with, low, numbers.literal, call, call.forward)
      end
      return moth.with(guard, moth.with, low, call.forward, call)
    end,
  })
  self.keys = { [self.mode] = true, [low] = true }
  for _, key in ipairs({ self.mode, guard, low }) do
    getmetatable(key).keeps_scans = true
  end
  tensor.watchers[self], tensor.is_watched = true, true
  return self
end
