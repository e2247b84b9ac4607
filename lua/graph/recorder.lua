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
local tensor = require("moth.internal.tensor")

jit.off(true, true)

local is_read, number_in = build.is_read, form.number_in

local GUARD, WEAK = "trace (reads)", { __mode = "k" }

---@class moth.Recorder
---@field mode moth.Mode
---@field low moth.Wrapper its tensors stand for numbers
---@field nodes moth.GraphNode[]
---@field values table<moth.Tensor, moth.GraphValue>
---@field assigned table<moth.Tensor, boolean> whether the script has set their `.grad`
---@field viewed_numbers table<moth.Tensor, moth.Tensor> vmap gives a number a dimension before it gives it a dtype
---@field uses_grad boolean? the script has used a `.grad`
---@field unrepeatable string? what the function has done that a replay would not do again
---@field has_stand_ins boolean?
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
function Recorder:on_alias(t, alias) self.values[alias] = self.values[t] end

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
  if self.low:is(t) then return t.value() end
  self.values[t] = self.values[t] or form.constant(t)
  return self.values[t]
end

--- A node without its results. It joins the others only once it has them, as a script may catch an error on the way.
---@param call moth.Call
---@return table
function Recorder:node_for(call)
  local args = moth.map({ unpack(call, 1, call.n) }, function(t) return self:value_of(t) end)
  return { op = call.op, args = args, source = self.source, no_grad = self.no_grad or nil }
end

--- A composite is split unless the backend has a kernel for it, or its own derivative would be lost.
---@param call moth.Call
---@return boolean
function Recorder:splits(call)
  if not build.has_parts(call) or call.op:has_derivative() then return false end
  for _, t in ipairs(call.op.tags.pointwise and call:tensors() or {}) do
    -- Its parts would take a number for a float.
    if self.low:is(t) then return not numbers.has_only_integers(self, call) end
  end
  return true
end

---@param call moth.Call
---@param result any
---@param has_numbers boolean
---@return moth.GraphNode
function Recorder:finished_node(call, result, has_numbers)
  local node = self:node_for(call)
  if call.op.name == "tensor" then -- its elements are not read from Lua again
    node.op, node.args = moth.op("clone"), { form.constant(result:clone()) }
    node.args[1].is_literal = true
  end
  local promotes = has_numbers and not call.op.tags.inplace and moth.is_tensor(result) and result:dtype() ~= "bool"
  for _, t in ipairs(promotes and numbers.has_only_integers(self, call) and call:tensors() or {}) do
    if self.low:is(t) then t.value().whole = form.is_whole(number_in(t)) end
  end
  local returned = call.op.returned_args
  node.results = {}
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

--- Runs a call and records it.
---@param call moth.Call
---@param has_numbers boolean
---@return any
function Recorder:run(call, has_numbers)
  local plain = call
  if has_numbers then
    plain = setmetatable({ unpack(call, 1, call.n) }, getmetatable(call))
    for i = 1, call.n do
      plain[i] = moth.map(call[i], function(t) return self.low:is(t) and number_in(t) or t end)
    end
  end
  local result = plain:forward()
  if not self.stopped then table.insert(self.nodes, self:finished_node(call, result, has_numbers)) end
  return result
end

---@param call moth.Call
---@return any
function Recorder:record(call)
  local has_numbers = false
  for i = 1, call.n do -- an option may be one too
    has_numbers = has_numbers or self.low:is(call[i])
  end
  for _, t in ipairs(call:tensors()) do
    has_numbers = has_numbers or self.low:is(t)
    if rawget(t, "_handlers") and not (self.low:is(t) or self.stopped) then -- what it holds would pass for a constant
      errors.raise(
        "trace: a graph cannot stand for the function, as it uses the wrapper '%s', which is below autograd",
        t._handlers.name
      )
    end
  end
  local calculated = has_numbers and numbers.calculate(self, call)
  if calculated then return calculated end
  if not self.stopped then
    if is_read(call) then refuse(call.op.name) end
    if call.op.name:find("^resize_") then call:error("cannot change a shape inside trace; make a new tensor") end
    if has_numbers and call.op.name == "range" then call:error("a number argument cannot decide a size; capture it") end
    if self:splits(call) then return call:decompose() end
  end
  local viewed = call.op.name == "view" and self.low:is(call[1]) and call[1]
  local unrounded = call.op.name == "to" and call[1]:version() == 0 and self.viewed_numbers[call[1]]
  if unrounded then call[1] = numbers.filled(self, unrounded, call[1]:shape(), "float64") end
  local result = self:run(has_numbers and numbers.with_tensors(self, call) or call, has_numbers)
  if viewed then self.viewed_numbers[result] = viewed end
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
  self.values, self.assigned, self.viewed_numbers =
    setmetatable({}, WEAK), setmetatable({}, WEAK), setmetatable({}, WEAK)
  self.grad_enabled = moth.is_grad_enabled()
  local guard = moth.wrapper({ name = GUARD, fallback = function(_, call) return self:guard(call) end })
  self.low = moth.wrapper({
    name = "trace",
    below = "autograd",
    methods = { __tostring = function(t) return ("a number input (%.14g while recording)"):format(number_in(t)) end },
    fallback = function(_, call) return self:record(call) end,
  })
  self.mode = moth.mode({
    name = "trace",
    fallback = function(_, call)
      if not self.stopped and is_read(call) then refuse(call.op.name) end
      self.no_grad = self.grad_enabled and not moth.is_grad_enabled()
      self.source = call:source()
      if self.has_stand_ins and call.op.name == "tensor" then
        return moth.with(guard, moth.with, self.low, numbers.literal, self, call)
      end
      return moth.with(guard, moth.with, self.low, call.forward, call)
    end,
  })
  tensor.watchers[self], tensor.is_watched = true, true
  return self
end
