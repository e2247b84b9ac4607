--- `moth.trace`.
local Graph = require("moth.graph.graph")
local capture = require("moth.graph.capture")
local errors = require("moth.internal.errors")
local form = require("moth.graph.form")
local tensor = require("moth.internal.tensor")

--- Runs `fn` on the examples, writes included, and returns the graph of its ops.
---@param fn function
---@param ... any tensors and numbers, which may be in plain tables, are inputs; anything else is fixed
---@return moth.Graph
return function(fn, ...)
  errors.check(errors.is_callable(fn), "trace", "the first argument", "a function", fn)
  for _, example in ipairs((Graph.flatten("trace", Graph.is_input, ...))) do
    if type(example) ~= "number" then
      tensor.reject(example, "trace")
      if not form.is_plain(example) then
        errors.raise("trace: an example must be a plain, dense tensor; the graph can then be called on others")
      end
    end
  end
  local _, graph, err = capture(fn, nil, ...)
  return graph or errors.raise("trace: a graph cannot stand for the function, as %s", err)
end
