--- Makes nodes without running them.
local dispatch = require("moth.internal.dispatch")
local errors = require("moth.internal.errors")
local form = require("moth.internal.graph.form")
local moth = require("moth")
local native = require("moth.internal.graph.native")
local ops = require("moth.internal.ops")

jit.off(true, true)

local build = {}

--- Its tensors stand for values in a call that is only checked.
local Blank = moth.wrapper({ name = "graph value" })

--- Whether a call tells the script something of a tensor's elements, if only by a shape.
---@param call moth.Call
---@return boolean
function build.is_read(call)
  local op = call.op
  if op.tags.data_dependent then return true end
  for _, kind in ipairs(form.details_of(op).result_types) do
    if kind ~= "Tensor" then return true end
  end
  for _, index in ipairs(op.name == "index" and call[2] or {}) do
    if index and index:dtype() == "bool" then return true end
  end
  return false
end

--- Raises for what `infer` leaves to the dispatcher, and for what no node can do.
---@param call moth.Call
function build.check(call)
  if build.is_read(call) then call:error("a graph cannot have an op that reads elements") end
  local device
  for _, t in ipairs(call.op.name == "copy_" and {} or call:tensors()) do
    if t:ndim() > 0 or t:device() ~= "cpu" then
      if device and device ~= t:device() then
        call:error("got tensors on different devices, %s and %s; move one with :to()", device, t:device())
      end
      device = t:device()
    end
  end
end

--- Gives a node new results.
---@param node table
---@param described any as `infer` gives it; nil if that is not known
---@return moth.GraphNode node
function build.set_results(node, described)
  local function value_for(item)
    if item and not item.shape then return { unpack(item, 1, #item) } end
    return form.value({ shape = item and item.shape, dtype = item and item.dtype, device = item and item.device })
  end
  local returned, count = form.details_of(node.op).returned_args, #node.op.returns
  node.results = {}
  for i = 1, count do
    local result = returned[i] and node.args[returned[i]]
    if not result then
      result = value_for(described and (count == 1 and described or described[i]))
      for k, item in ipairs(result) do
        result[k] = value_for(item)
      end
      form.map(result, function(value) value.node = node end)
    end
    node.results[i] = result
  end
  return node
end

---@param value moth.GraphValue
---@return moth.Tensor
local function blank_for(value)
  if not (value.number or value.shape) then errors.raise("rewrite: only a run can tell the shape of an argument") end
  return Blank:new(
    value.number and { shape = {} } or { shape = value.shape, dtype = value.dtype, device = value.device }
  )
end

--- Checks a node's arguments, and describes its results.
---@param node moth.GraphNode
---@return any
function build.infer(node)
  local args = form.map(node.args, function(value)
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
  ops.outline("rewrite", name)
  local values, has_tensors = {}, false
  given = form.map(moth.map(given, form.constant), function(value)
    local blank = blank_for(value)
    values[blank], has_tensors = value, has_tensors or not value.number
    return blank
  end)
  local call = dispatch.box({ name = name, unpack(ops.matching(name)) }, unpack(given, 1, given.n))
  build.check(call)
  local node = { op = call.op, args = moth.map({ unpack(call, 1, call.n) }, function(t) return values[t] end) }
  if next(values) and not has_tensors and form.arithmetic[call.op.name] then
    node.results = { form.value({ number = true, node = node }) }
    return node
  end
  return build.set_results(node, build.infer(node))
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
  return not native.has_kernel(form.name_of(call.op), device)
end

return build
