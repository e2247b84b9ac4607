--- Makes nodes without running them.
local dispatch = require("moth.internal.dispatch")
local errors = require("moth.internal.errors")
local form = require("moth.graph.form")
local moth = require("moth")
local native_graph = require("moth.graph.native_graph")
local ops = require("moth.internal.ops")
local transform = require("moth.internal.call").transform

jit.off(true, true)

local build = {}

--- Its tensors stand for values in a call that is only checked.
local Blank = moth.wrapper({ name = "graph value" })

local NONE = {}

--- Whether a call tells the script something of a tensor's elements, if only by a shape.
---@param call moth.Call
---@return boolean
function build.is_read(call)
  for _, result in ipairs(call.op.returns) do
    if result.kind ~= "Tensor" then return true end
  end
  for _, index in ipairs(call.op.name == "index" and call[2] or NONE) do
    if index and index:dtype() == "bool" then return true end
  end
  return call.op.tags.data_dependent or false
end

--- Raises for what `infer` leaves to the dispatcher.
---@param node moth.GraphNode
local function check_devices(node)
  local device
  for _, value in ipairs(node.op.name == "copy_" and {} or form.used(node)) do
    if value.shape and (value.shape[1] or value.device ~= "cpu") then
      if device and device ~= value.device then
        local name = node.op.name
        errors.raise("%s: got tensors on different devices, %s and %s; move one with :to()", name, device, value.device)
      end
      device = value.device
    end
  end
end

--- Makes a description, or each in a list, a value.
---@param described table
---@param node moth.GraphNode
---@return any
local function as_result(described, node)
  for i, item in ipairs(described) do
    described[i] = as_result(item, node)
  end
  if not described.shape then return described end
  described.node = node
  return form.value(described)
end

--- Gives a node new results.
---@param node table
---@param described any as `infer` gives it, which this uses up; nil if that is not known
---@return moth.GraphNode node
function build.set_results(node, described)
  local returned, count = node.op.returned_args, #node.op.returns
  node.results = count == 1 and { described } or described or {}
  for i = 1, count do
    local item = node.results[i]
    node.results[i] = returned[i] and node.args[returned[i]]
      or item and as_result(item, node)
      or form.value({ node = node })
  end
  return node
end

---@param value moth.GraphValue
---@return moth.Tensor
local function blank_for(value)
  if not (value.number or value.shape) then errors.raise("rewrite: only a run can tell the shape of an argument") end
  if value.number then return (rawset(Blank:new({ shape = {} }), form.NUMBER, 1)) end
  return Blank:new({ shape = value.shape, dtype = value.dtype, device = value.device })
end

--- Checks a node's arguments, and describes its results.
---@param node moth.GraphNode
---@return any
function build.infer(node)
  local args = form.map_args(node, function(value)
    if not value.number then return blank_for(value) end
    return value.whole and 1 or 0.5
  end)
  return node.op:infer(unpack(args, 1, #node.op.args))
end

--- The node for a call as a script would write it, with values for tensors. Raises the op's own errors.
---@param name string
---@param given table the arguments, with their count as `n`
---@return moth.GraphNode
function build.node(name, given)
  ops.find("rewrite", name)
  local values, has_tensors = {}, false
  given = form.map(moth.map(given, form.constant), function(value)
    local blank = blank_for(value)
    values[blank], has_tensors = value, has_tensors or not value.number
    return blank
  end)
  local call = dispatch.box({ name = name, unpack(ops.matching(name)) }, unpack(given, 1, given.n))
  if build.is_read(call) then call:error("a graph cannot have an op that reads elements") end
  local node = { op = call.op, args = moth.map({ unpack(call, 1, call.n) }, function(t) return values[t] end) }
  check_devices(node)
  if next(values) and not has_tensors and form.arithmetic[call.op.name] then
    node.results = { form.value({ number = true, node = node }) }
    return node
  end
  return build.set_results(node, build.infer(node))
end

--- Whether no result is optional, and no argument is the name of a dimension or a trace's number.
---@param call moth.Call
---@return boolean
local function is_settled(call)
  for i, parameter in ipairs(call.op.args) do
    local arg = not parameter.holds_tensors and call[i]
    if getmetatable(arg) and (type(arg) ~= "string" or parameter.kind == "dim") then return false end
  end
  for _, result in ipairs(call.op.returns) do
    if result.optional then return false end
  end
  return true
end

--- Checks a call, and makes its node. Gives nil unless running the call later is the same as running it now.
---@param call moth.Call
---@param value_of fun(t: moth.Tensor): moth.GraphValue
---@return moth.GraphNode?
function build.deferred(call, value_of)
  local op = call.op
  if op.tags.inplace or form.has_effect(op, call) or build.is_read(call) or not is_settled(call) then return nil end
  local ok, described = pcall(call.infer, call)
  if not ok then -- either the call is wrong, or its shapes cannot be told without its elements or its kernel
    if (tostring(described):match(".*:%d+: (.*)") or ""):find("meta") then return nil end
    error(described, 0)
  end
  local args = { unpack(call, 1, call.n) }
  for i = 1, call.n do
    if type(args[i]) == "table" then args[i] = transform(args[i], value_of) end
  end
  local node = { op = false, args = false, results = false, no_grad = false, _used = false } -- Note [Table templates]
  node.op, node.args = op, args
  check_devices(node)
  return build.set_results(node, described)
end

--- Whether a graph should hold a call's parts: it is a composite, and the backend has no kernel for it.
---@param call moth.Call
---@return boolean
function build.has_parts(call)
  if not call.op.tags.composite then return false end
  local device = "cpu"
  for _, t in ipairs(call:tensors()) do
    if t:layout() ~= "strided" then return false end
    if t:device() ~= "cpu" then device = t:device() end
  end
  return not native_graph.has_kernel(call.op.full_name, device)
end

return build
