--- The module that `moth.load` gives for an ONNX file.
local Module = require("moth.nn.module")
local Run = require("moth.onnx.run")
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local known = require("moth.onnx.known")
local layer = require("moth.nn.layer")
local moth = require("moth")
local quote = require("moth.io.file_errors").quote
local read_weights = require("moth.onnx.weights")

local raise = errors.raise

jit.off(true, true)

--- An input, an output or a weight. A dimension is a size, a name, or "?" for one that is dynamic and has no name.
---@class moth.onnx.Port
---@field name string
---@field dtype string
---@field shape (integer|string)[]? if the file tells it
---@field is_sequence boolean?
---@field is_optional boolean?

--- What a model runs. Its metatable spares it the search for stray modules.
---@class moth.onnx.Program
---@field graph moth.onnx.Graph
---@field known table<integer, moth.onnx.Known>
---@field paths table<integer, string[]>
local Program = {}

---@class moth.onnx.Model: moth.nn.Module
---@field inputs moth.onnx.Port[]
---@field outputs moth.onnx.Port[]
---@field _program moth.onnx.Program
---@field _single moth.Tensor an empty float32 buffer, which shows where `to` has moved the model
---@field _half moth.Tensor an empty float16 buffer, which has the dtype of `_single` once `to` has converted both
local Model = Module:extend("ONNX")

--- Only `load` passes this, so no script can build a model from parts that were never checked.
local LOADED = {}

---@param token table
---@param description moth.onnx.Description
---@param graph moth.onnx.Graph
---@param constants table<integer, moth.onnx.Constant>
---@param message table the GraphProto
---@param device string
function Model:init(token, description, graph, constants, message, device)
  if not rawequal(token, LOADED) then raise("init: an ONNX model comes from moth.load") end
  local program = setmetatable({ graph = graph }, Program)
  self.inputs, self.outputs, self._program = description.inputs, description.outputs, program
  local function marker(dtype)
    return layer.Buffer(moth.empty({ 0 }, { dtype = dtype, device = device }), { persistent = false })
  end
  self._single, self._half = marker("float32"), marker("float16")
  program.known, program.paths = read_weights(self, graph, constants, message, device)
  self:eval()
end

---@param ports moth.onnx.Port[]
---@return string
local function names_of(ports)
  local names = {}
  for i, port in ipairs(ports) do
    names[i] = quote(port.name)
  end
  return table.concat(names, ", ")
end

---@param self any
---@param method string
local function check_self(self, method)
  errors.check_self(errors.is_table(self) and getmetatable(self._program) == Program and self, method)
end

function Model:extra_repr()
  check_self(self, "extra_repr")
  return ("%s -> %s"):format(names_of(self.inputs), names_of(self.outputs))
end

--- Checks one input. A Lua number or a boolean serves for one without dimensions.
---@param run moth.onnx.Run
---@param port moth.onnx.Port
---@param value any
---@return any
local function checked(run, port, value)
  local dtype, subject = run:dtype(port.dtype), "ONNX: the input " .. quote(port.name)
  if value == nil then return not port.is_optional and raise("%s is missing", subject) or nil end
  if port.is_sequence then return errors.is_table(value) and value or raise("%s must be a list of tensors", subject) end
  if errors.is_scalar(value) and port.shape and not port.shape[1] then
    errors.check_no_fraction("ONNX", value, dtype)
    value = type(value) == "boolean" and (value and 1 or 0) or value
    return (known.new({ dtype == "float32" and known.float32(value) or value }, port.dtype, {}))
  end
  if not moth.is_tensor(value) then raise("%s must be a tensor, got %s", subject, errors.show(value)) end
  if value:dtype() ~= dtype then
    raise('%s must be %s, got %s; convert it by :to("%s")', subject, dtype, value:dtype(), dtype)
  end
  local fits = not port.shape or value:ndim() == #port.shape
  for dim, size in ipairs(port.shape or {}) do
    fits = fits and (type(size) == "string" or value:size(dim) == size)
  end
  if not fits then
    raise("%s must have the shape %s, got %s", subject, layer.show_shape(port.shape), layer.show_shape(value))
  end
  return value
end

--- The arguments of a call in the order of the inputs.
---@param ports moth.onnx.Port[]
---@return any[]
local function in_order(ports, ...)
  local given, first = { ... }, ...
  if select("#", ...) == 1 and errors.is_table(first) and first[1] == nil and (entries(first)(first) or ports[2]) then
    local is_input = {}
    for i, port in ipairs(ports) do
      given[i], is_input[port.name] = first[port.name], true
    end
    for name in entries(first) do
      if not is_input[name] then raise("ONNX: it has no input %s, only %s", errors.show(name), names_of(ports)) end
    end
  elseif table.maxn(given) > #ports then
    raise("ONNX: it takes %d inputs (%s), got %d", #ports, names_of(ports), table.maxn(given))
  end
  return given
end

---@return moth.onnx.Run
function Model:_new_run()
  local values, float = setmetatable({}, { __index = self._program.known }), self._single:dtype()
  local run = { values = values, device = self._single:device(), float = self._half:dtype() == float and float or nil }
  return (setmetatable(run, Run))
end

--- Takes the inputs in order, or in one table by name, and returns the outputs in order.
function Model:forward(...)
  check_self(self, "forward")
  local program, run, inputs = self._program, self:_new_run(), in_order(self.inputs, ...)
  for slot, path in entries(program.paths) do
    local member = self
    for _, key in ipairs(path) do
      member = member[key]
    end
    run.values[slot] = member
  end
  for i, port in ipairs(self.inputs) do
    inputs[i] = checked(run, port, inputs[i])
  end
  return run:main(program.graph, inputs)
end

return {
  Model = Model,
  --- Takes the arguments of `Model:init` after its token.
  ---@return moth.onnx.Model
  load = function(...) return (Model(LOADED, ...)) end,
}
