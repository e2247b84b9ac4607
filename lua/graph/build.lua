--- Makes nodes without running them.
local dispatch = require("moth.internal.dispatch")
local errors = require("moth.internal.errors")
local form = require("moth.graph.form")
local handler_tables = require("moth.internal.handler_tables")
local intrinsics = require("moth.graph.intrinsics")
local moth = require("moth")
local native_graph = require("moth.graph.native_graph")
local numbers = require("moth.graph.numbers")
local ops = require("moth.internal.ops")
local sizes = require("moth.graph.sizes")
local tensor = require("moth.internal.tensor")
local transform = require("moth.internal.call").transform

jit.off(true, true)

local build = {}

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

--- What stands for a value in a call that is only checked. A number of which nothing is known counts as a fraction.
---@param value moth.GraphValue
---@return moth.Tensor|number
local function blank_for(value)
  if value.number then return value.example or value.is_whole and 1 or 0.5 end
  if not value.shape then errors.raise("rewrite: only a run can tell the shape of an argument") end
  return sizes.Blank:new({ shape = value.shape, dtype = value.dtype, device = value.device })
end

--- Checks an op's arguments, which have values for tensors, and describes its results.
---@param op moth.Op
---@param args any[]
---@return any
function build.infer(op, args) return op:infer(unpack(form.map(args, blank_for), 1, #op.args)) end

--- The node of an intrinsic that computes with numbers.
---@param op moth.Intrinsic
---@param args any[]
---@return moth.GraphNode
function build.arithmetic(op, args)
  local node, known = { op = op, args = args }, {}
  for i = 1, #op.args do
    known[i] = tonumber(args[i]) or form.is_value(args[i]) and args[i].example or nil
  end
  local example = known[1] and known[#op.args] and op.calculate(known[1], known[2]) or nil
  node.results = { form.value({ number = true, example = example, node = node }) }
  return node
end

---@param given table
---@return boolean
local function has_only_numbers(given)
  for i = 1, given.n do
    if not (type(given[i]) == "number" or form.is_value(given[i]) and given[i].number) then return false end
  end
  return true
end

--- The node for a call as a script would write it, with values for tensors. Raises the op's own errors.
---@param name string
---@param given table the arguments, with their count as `n`
---@return moth.GraphNode
function build.node(name, given)
  local intrinsic = intrinsics[name == "remainder" and "mod" or name]
  if intrinsic and intrinsic.calculate and given.n == #intrinsic.args and has_only_numbers(given) then
    return build.arithmetic(intrinsic, { given[1], given[2] })
  end
  ops.find("rewrite", name)
  local values, tape = {}, {}
  numbers.open(tape)
  given = form.map(moth.map(given, form.constant), function(value)
    local blank = blank_for(value) ---@type any
    if value.number then
      local own = form.value({ number = true, example = blank })
      blank, tape.probes[own] = numbers.tracer(tape, own), value.is_whole and blank
    end
    values[blank] = value
    return blank
  end)
  local call = dispatch.box({ name = name, unpack(ops.matching(name)) }, unpack(given, 1, given.n))
  numbers.close(tape)
  if build.is_read(call) then call:error("a graph cannot have an op that reads elements") end
  local node = { op = call.op, args = {} }
  local function value_of(blank) return values[blank] end
  for i = 1, call.n do
    node.args[i] = numbers.map(moth.map(call[i], value_of), value_of)
  end
  check_devices(node)
  return build.set_results(node, build.infer(node.op, node.args))
end

--- Whether no result is optional, and no argument is the name of a dimension, a cdata or an object.
---@param call moth.Call
---@return boolean
local function is_settled(call)
  for i, parameter in ipairs(call.op.args) do
    local arg = (not parameter.holds_tensors or numbers.is_tracer(call[i])) and call[i]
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
  if tensor.sizes or op.tags.inplace or form.has_effect(op, call) or build.is_read(call) or not is_settled(call) then
    return nil
  end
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
  -- A native composite reads its sizes in C, where none is dynamic.
  if tensor.sizes and not handler_tables.composites.by_op[call.op.id] then return false end
  local device = "cpu"
  for _, t in ipairs(call:tensors()) do
    if t:layout() ~= "strided" then return false end
    if t:device() ~= "cpu" then device = t:device() end
  end
  return not native_graph.has_kernel(call.op.full_name, device)
end

return build
