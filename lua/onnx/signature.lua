--- An operator's **signature** lists its inputs, and after a `|` its attributes: "x axes:list? | keepdims=1".
---
--- An input may be optional, `?`, or repeated, `...`. It reaches the function as a tensor, or else by its kind:
---
--- list, number  as Lua numbers. Older opsets have many of these as an attribute of the same name, which serves too
--- scalar        as a Lua number if it is a known one, and otherwise as a tensor
--- state         as a tensor that is not trained
--- data          as a known value (known.lua), if all of this kind are known and the lists have no dynamic size
--- any           as it is, which may be a sequence
--- setting       as it is, where the operator will read its elements
---
--- The input `@` is none of the node's, and stands for the run (run.lua). An attribute is a number, or else a `list`,
--- a `string`, `strings`, a `tensor`, a `graph`, or some `other` that is not read. It is required, or has a default,
--- `=`, or is optional, `?`.
local errors = require("moth.internal.errors")

---@class moth.onnx.Parameter
---@field name string
---@field kind string
---@field is_optional boolean
---@field is_repeated boolean
---@field default any

---@class moth.onnx.Operator
---@field [1] string its signature
---@field [2] fun(attributes: table, ...): ...
---@field folds boolean? known inputs give known results, which a `data` input implies
---@field check fun(attributes: table)? raises, as the model loads, for attributes that Moth cannot follow
---@field may_give_none boolean? an output may be an optional that is empty
---@field takes_any boolean? attributes that the signature does not list, as a script's operator does
---@field inputs moth.onnx.Parameter[]?
---@field attributes table<string, moth.onnx.Parameter>?
---@field takes_run boolean?

local signature = {}

---@return moth.onnx.Parameter
local function parameter(word, usual_kind)
  local name, kind, mark, default = word:match("^([%w_]+):?(%a*)([?.=]*)(.*)$")
  default = mark == "=" and (tonumber(default) or default) or nil
  kind = kind ~= "" and kind or type(default) == "string" and "string" or usual_kind
  return { name = name, kind = kind, is_optional = mark ~= "", is_repeated = mark == "...", default = default }
end

--- Gives an operator its `inputs` and `attributes`, on its first use.
---@param operator moth.onnx.Operator
---@return moth.onnx.Operator
function signature.parse(operator)
  if operator.inputs then return operator end
  local run, inputs, attributes = operator[1]:match("^(@?)([^|]*)|?(.*)$")
  operator.inputs, operator.attributes, operator.takes_run = {}, {}, run ~= ""
  for word in attributes:gmatch("%S+") do
    local each = parameter(word, "number")
    operator.attributes[each.name] = each
  end
  for word in inputs:gmatch("%S+") do
    local each = parameter(word, "tensor")
    table.insert(operator.inputs, each)
    operator.folds = operator.folds or each.kind == "data"
    if each.kind == "list" or each.kind == "number" or each.kind == "scalar" then
      operator.attributes[each.name] = parameter(each.name .. "?", each.kind == "list" and "list" or "number")
    end
  end
  return operator
end

--- The parameter that takes a node's input `i`.
---@param operator moth.onnx.Operator
---@param i integer
---@return moth.onnx.Parameter
function signature.input(operator, i)
  local last = operator.inputs[#operator.inputs]
  return operator.inputs[i] or last and last.is_repeated and last or errors.raise("it has %d inputs, too many", i)
end

return signature
