--- What a script can do with ONNX models, besides `moth.load` and `moth.save`. See docs/onnx.md.
local Model = require("moth.onnx.model").Model
local errors = require("moth.internal.errors")
local moth = require("moth")
local operators = require("moth.onnx.operators")

local onnx = {}

--- Adds an operator, or replaces one, for the models that are loaded afterwards. `fn(attributes, inputs...)` gets a
--- node's attributes by name and its inputs as tensors, with nil for one that is left out, and returns its outputs.
---@param name string such as "Celu"; outside ONNX's own domain, such as "com.example.Swirl"
---@param fn fun(attributes: table, ...: moth.Tensor?): ...
function onnx.register(name, fn)
  errors.check(type(name) == "string", "register", "the operator's name", "a string", name)
  errors.check(errors.is_callable(fn), "register", "the second argument", "a function", fn)
  if name == "Constant" or name == "Identity" then
    errors.raise("register: %s is part of the format, and has no function", name)
  end
  operators[name] = { "inputs...", fn, takes_any = true }
end

--- The graph of a model, with the names and the dynamic dimensions of its inputs, and the names of its outputs.
---@param model moth.onnx.Model
---@param sizes table<string, integer>? fixes dimensions, by their names
---@return moth.Graph
function onnx.trace(model, sizes)
  errors.check(moth.nn.isinstance(model, Model), "trace", "the first argument", "a loaded ONNX model", model)
  errors.check(sizes == nil or errors.is_table(sizes), "trace", "the sizes", "a table such as { batch = 1 }", sizes)
  return (require("moth.onnx.trace")(model, sizes or {}))
end

return onnx
