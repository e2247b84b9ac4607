--- The parts of a graph: values, and the nodes that compute them.
local entries = require("moth.internal.entries")
local last_index = require("moth.internal.last_index")
local tensor = require("moth.internal.tensor")

jit.off(true, true)

--- A tensor or a number in a graph: an input, a constant, or a node's result.
---@class moth.GraphValue
---@field shape integer[]? with `dtype` and `device`, of a tensor; as for the examples; nil where only a run can tell
---@field dtype string?
---@field device string?
---@field dynamic table<integer, string>? of an input: the names of the dimensions that may have other sizes
---@field number boolean? it is a Lua number
---@field example number? what that number was for the examples
---@field is_whole boolean? that number is an integer at every run
---@field is_captured boolean? it is an input of a scan's body, for a tensor that the function has captured
---@field signature integer? of that tensor; see wrappers/autograd/metadata.lua
---@field outside string? in a scan's body, what the value is, if it lies in memory that the body did not make
---@field tensor moth.Tensor? of a constant
---@field version integer? of that tensor, if it is a snapshot
---@field is_literal boolean? nothing else can reach that tensor
---@field node moth.GraphNode? that computes it
local Value = {}

---@class moth.GraphNode
---@field op moth.Op|moth.Intrinsic
---@field args any[] as in the boxed call, with a value for each tensor
---@field results any[] in schema order; that of an in-place op is the value that it wrote
---@field source string? "file:line"
---@field no_grad boolean?
---@field _used moth.GraphValue[]?

local NONE = {}

local form = {}

---@param fields table
---@return moth.GraphValue
function form.value(fields) return setmetatable(fields, Value) end

---@param item any
---@return boolean
function form.is_value(item) return getmetatable(item) == Value end

---@return table list
function form.pack(...) return { n = select("#", ...), ... } end

--- Whether a value tells all about a tensor: it is dense, and no wrapper's.
---@param t moth.Tensor
---@return boolean
function form.is_plain(t)
  tensor.reject(t, "graph.is_plain")
  return not rawget(t, "_handlers") and t:layout() == "strided"
end

---@param t moth.Tensor
---@return moth.GraphValue
function form.value_like(t)
  return form.value({ shape = tensor.example_shape(t), dtype = t:dtype(), device = t:device() })
end

--- Holds the tensor by reference, beyond any scope.
---@param t moth.Tensor
---@return moth.GraphValue
function form.constant(t)
  local value = form.value_like(t)
  value.tensor = t:keep()
  return value
end

--- Copies a node's arguments or results, with `fn` applied to each value.
---@param item any
---@param fn fun(value: moth.GraphValue): any
---@return any
function form.map(item, fn)
  if type(item) ~= "table" then return item end
  if getmetatable(item) then return getmetatable(item) == Value and fn(item) or item end
  local copy = {}
  for key, each in entries(item) do
    copy[key] = form.map(each, fn)
  end
  return copy
end

--- The same for a node's arguments, and faster.
---@param node moth.GraphNode
---@param fn fun(value: moth.GraphValue): any
---@return any[]
function form.map_args(node, fn)
  local count = #node.op.args
  local copy = { unpack(node.args, 1, count) }
  for i = 1, count do
    if type(copy[i]) == "table" then copy[i] = form.map(copy[i], fn) end
  end
  return copy
end

--- The values among a node's arguments or results, in order.
---@param item any
---@param found moth.GraphValue[]?
---@return moth.GraphValue[]
function form.values(item, found)
  found = found or {}
  if getmetatable(item) == Value then
    found[#found + 1] = item
  elseif type(item) == "table" and not getmetatable(item) then
    for i = 1, last_index(item) do
      local each = item[i]
      if getmetatable(each) == Value then
        found[#found + 1] = each
      elseif type(each) == "table" then
        form.values(each, found)
      end
    end
  end
  return found
end

--- Notes in `bound` what each value in `pattern` is, by the same place in `actual`.
---@param pattern any
---@param actual any
---@param bound table<moth.GraphValue, any>
function form.bind(pattern, actual, bound)
  if getmetatable(pattern) == Value then
    bound[pattern] = actual
  elseif type(pattern) == "table" then
    for i = 1, table.maxn(pattern) do
      form.bind(pattern[i], actual[i], bound)
    end
  end
end

--- The values among a finished node's arguments. Like the next two lists, it is only for reading.
---@param node moth.GraphNode
---@return moth.GraphValue[]
function form.used(node)
  node._used = node._used or form.values(node.args)
  return node._used
end

--- The values among a node's results.
---@param node moth.GraphNode
---@return moth.GraphValue[]
function form.made(node) return node.op.returns_tensor and node.results or form.values(node.results) end

--- The values that a node writes.
---@param node moth.GraphNode
---@return moth.GraphValue[]
function form.written(node)
  if not node.op.tags.inplace then return NONE end
  local found = {}
  for _, i in ipairs(node.op.written_args) do
    form.values(node.args[i], found)
  end
  return found
end

--- Whether a call must run even if nothing uses its results: it draws, checks, or may act on an object or the world.
---@param op moth.Op
---@param args any[]
---@return boolean
function form.has_effect(op, args)
  if op.is_scan then return args[1].has_effect end
  for i, arg in ipairs(op.args) do
    if arg.kind == "Any" or (arg.kind == "object" or arg.kind == "Generator") and args[i] ~= nil then return true end
  end
  return op.tags.random or op.tags.side_effects or not (op.returns[1] or op.tags.inplace)
end

--- Such as "float32[2,3]", with any device but the CPU, and the names of an input's dynamic dimensions.
---@param value { shape: integer[]?, dtype: string?, device: string?, number: boolean?, dynamic: table? }
---@return string
function form.type_of(value)
  if not value.shape then return value.number and "number" or "tensor" end
  local device = value.device == "cpu" and "" or "@" .. value.device
  local sizes = {}
  for dim, size in ipairs(value.shape) do
    local name = value.dynamic and value.dynamic[dim]
    sizes[dim] = name == "" and "?" or name or size
  end
  return ("%s[%s]%s"):format(value.dtype, table.concat(sizes, ","), device)
end

Value.__tostring = form.type_of

return form
