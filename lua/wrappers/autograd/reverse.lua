--- Reverse mode as a transform, for `grad`, `vjp` and `jacrev`. The function runs in a level (see level.lua) that keeps
--- its nodes, which are then walked backward. The **further results** are those after the function's first, which JAX
--- calls auxiliary.
local errors = require("moth.internal.errors")
local level = require("moth.wrappers.autograd.level")
local metadata = require("moth.wrappers.autograd.metadata")
local moth = require("moth")
local nodes = require("moth.wrappers.autograd.nodes")
local saved = require("moth.wrappers.autograd.saved")
local tensor = require("moth.internal.tensor")
local tree = require("moth.internal.tree")
local views = require("moth.wrappers.autograd.views")
local walk = require("moth.wrappers.autograd.walk")

local reverse = {}

---@type moth.Differentiator
local REVERSE = {
  save = saved.of,
  read = views.read,
  write = views.write,
  finish = function(key, node, _, result, outputs)
    local histories = {}
    nodes.keep_result(node, result, saved.of, key.serial)
    for i = 1, #outputs do
      histories[i] = nodes.output(node, i)
    end
    return histories
  end,
}

--- Calls `fn(key, ...)` inside a level that keeps its nodes.
---@param caller string
---@param fn fun(key: moth.Level, ...): ...
---@return any ...
function reverse.run(caller, fn, ...) return level.run(caller, REVERSE, fn, ...) end

--- What a function has left for the backward pass. A **root** is a tensor of its first result.
---@class moth.Recording
---@field caller string
---@field leaves moth.Node[] of its first argument
---@field inputs moth.Structure of that
---@field roots moth.Tensor[] without the level
---@field histories (moth.Node|false)[] of the roots
---@field outputs moth.Structure of the first result
---@field further { n: integer, [integer]: any }

--- Unwraps the function's results from the level.
---@param key moth.Level
---@param recording table
---@param result any
---@return moth.Recording
local function close(key, recording, result, ...)
  local is_valid = moth.is_tensor(result) or recording.takes_trees and tree.is_plain(result)
  local wanted = recording.takes_trees and "a tensor or a table" or "a tensor"
  errors.check(is_valid, key.name, "the function's first result", wanted, result)
  local histories, roots, structure =
    {}, tree.flatten(key.name, result, recording.takes_trees and tree.is_part or moth.is_tensor)
  for i, root in ipairs(roots) do
    roots[i] = level.inside(root, function(t)
      local plain, history = level.open(t, key)
      histories[i] = history or false
      return plain
    end)
  end
  recording.roots, recording.outputs, recording.histories = roots, structure, histories
  recording.further = level.open_all(key, ...)
  return recording
end

--- Calls `f` with a tensor of the level for each leaf of `x`.
---@param key moth.Level
---@param takes_trees boolean the first result may be a table
---@param f function
---@param x any
---@return moth.Recording
local function record(key, takes_trees, f, x, ...)
  local inputs, structure = level.variables(key.name, "the first argument", x)
  local recording = { caller = key.name, takes_trees = takes_trees, leaves = {}, inputs = structure }
  for i, t in ipairs(inputs) do
    recording.leaves[i] = { leaf = t }
    inputs[i] = level.inside(t, level.borrow, key, recording.leaves[i])
  end
  return (close(key, recording, f(tree.unflatten(structure, inputs), ...)))
end

---@param t moth.Tensor
---@param gradient moth.Tensor?
---@return moth.Tensor
local function or_zeros(t, gradient) return gradient or t:zeros_like() end

--- Backpropagates, and returns the gradient of the function's first argument.
---@param recording moth.Recording
---@param seeds table<integer, moth.Tensor> the gradients of some roots, without outer wrappers
---@param retains boolean? the recording will be used again
---@return any
local function pull(recording, seeds, retains)
  local pass, gradients, claimed = walk.new(recording.caller, retains), {}, {}
  for i, history in ipairs(recording.histories) do
    if history and seeds[i] then
      walk.claim(claimed, seeds[i])
      pass.totals:add(history, seeds[i])
    end
  end
  walk.run(pass)
  for i, node in ipairs(recording.leaves) do
    gradients[i] = level.inside(node.leaf, or_zeros, walk.gradient(pass, node, claimed))
  end
  return (tree.unflatten(recording.inputs, gradients))
end

reverse.pull = pull

--- Calls `f(x, ...)`, whose first result may be a table, and records it.
---@param caller string
---@param f function
---@param x any
---@return moth.Recording
function reverse.record(caller, f, x, ...) return (reverse.run(caller, record, true, f, x, ...)) end

--- Checks the arguments of a transform that takes a function and gives one.
---@param caller string
---@param f any
---@param extra any
function reverse.check_function(caller, f, extra)
  errors.check(errors.is_callable(f), caller, "the argument", "a function", f)
  if extra ~= nil then
    errors.raise("%s: takes only a function, and returns one: call %s(f)(x, ...)", caller, caller)
  end
end

--- Makes the transform `grad` or `value_and_grad`.
---@param caller string
---@return function
local function transform(caller)
  return function(f, extra)
    reverse.check_function(caller, f, extra)
    return function(x, ...)
      local recording = reverse.run(caller, record, false, f, x, ...)
      local value, further = recording.roots[1], recording.further
      local held = level.unwrapped(value) -- one complex number holds two floats
      if held:numel() ~= 1 or not held:is_floating_point() then
        moth.raise("%s: the function must return one float, got %s; sum it first", caller, tensor.describe(held))
      end
      local gradient = pull(recording, { metadata.filled(metadata.of(held), 1) })
      if caller == "grad" then return gradient, unpack(further, 1, further.n) end
      return value, gradient, unpack(further, 1, further.n)
    end
  end
end

reverse.grad, reverse.value_and_grad = transform("grad"), transform("value_and_grad")

--- Checks a tree of tangents or gradients against the tensors that they belong to. Returns them as a list, without
--- their outer wrappers.
---@param caller string
---@param kind string "tangent" or "gradient"
---@param name string what errors call the tensors
---@param tensors moth.Tensor[]
---@param structure moth.Structure of the tensors
---@param given any
---@return moth.Tensor[]
function reverse.matched(caller, kind, name, tensors, structure, given)
  local list = {}
  local function is_absent(own, value) return value == nil or rawequal(own, value) end -- moth.tree.map copies it
  local path, wanted, found = tree.match(structure, given, list, moth.is_tensor, is_absent)
  if path and wanted then errors.check(false, caller, ("the %s of %s%s"):format(kind, name, path), wanted, found) end
  if path then moth.raise("%s: there is a %s for %s%s, which is not a tensor", caller, kind, name, path) end
  for i, t in ipairs(tensors) do
    list[i] = level.unwrapped(list[i])
    local expected, got = tensor.describe(level.unwrapped(t)), tensor.describe(list[i])
    if got ~= expected then
      moth.raise("%s: the %s of %s%s must be %s, got %s", caller, kind, name, tree.path(structure, i), expected, got)
    end
  end
  return list
end

--- `moth.vjp` calls `f(x, ...)`. It returns the first result, a function from a gradient of that to the gradient of
--- `x`, and any further results.
---@param f function
---@param x any
---@return any value
---@return fun(gradient: any): any pull_back
---@return any ...
function reverse.vjp(f, x, ...)
  errors.check(errors.is_callable(f), "vjp", "the first argument", "a function", f)
  local recording = reverse.record("vjp", f, x, ...)
  local roots, outputs, further = recording.roots, recording.outputs, recording.further
  local function pull_back(gradient)
    return (reverse.pull(recording, reverse.matched("vjp", "gradient", "the result", roots, outputs, gradient), true))
  end
  return tree.unflatten(outputs, roots), pull_back, unpack(further, 1, further.n)
end

return reverse
