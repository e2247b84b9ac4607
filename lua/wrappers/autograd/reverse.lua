--- `grad` and `value_and_grad`. The function runs in a level (see level.lua) that keeps its nodes, which are then
--- walked backward. The "further results" are those after the function's first, which JAX calls auxiliary.
local errors = require("moth.internal.errors")
local level = require("moth.wrappers.autograd.level")
local moth = require("moth")
local tensor = require("moth.internal.tensor")
local tree = require("moth.internal.tree")
local walk = require("moth.wrappers.autograd.walk")

local reverse = {}

--- Beyond this many gradients, cloning one is cheaper than checking whether it shares storage with an earlier one.
local MOST_COMPARED = 256

---@param node moth.Node
---@return moth.Node
local function kept(node) return node end

--- Calls `fn(key, ...)` inside a level that keeps its nodes.
---@param caller string
---@param fn fun(key: moth.Level, ...): ...
---@return any ...
function reverse.run(caller, fn, ...) return level.run(caller, kept, fn, ...) end

--- Checks the function's results, and unwraps them from the level.
---@param key moth.Level
---@param loss any
---@return { value: moth.Tensor, node: moth.Node?, output: integer?, plain: moth.Tensor } root
---@return table further results
local function close(key, loss, ...)
  errors.check(moth.is_tensor(loss), key.name, "the function's first result", "a tensor", loss)
  if loss:numel() ~= 1 or not loss:is_floating_point() then
    moth.raise("%s: the function must return one float, got %s; sum it first", key.name, tensor.describe(loss))
  end
  local root = {}
  root.value = level.inside(loss, function(t)
    root.plain, root.node, root.output = level.open(t, key)
    return root.plain
  end)
  return root, level.open_all(key, ...)
end

--- Calls `f` with a tensor of the level for each leaf of `x`, and fills `leaves` with the leaves' nodes.
---@param key moth.Level
---@param f function
---@param leaves moth.Node[]
---@param x any
---@return moth.Structure structure of `x`
---@return any ... what `close` gives
local function record(key, f, leaves, x, ...)
  local inputs, structure = level.variables(key.name, "the first argument", x)
  for i, t in ipairs(inputs) do
    leaves[i] = { leaf = t }
    inputs[i] = level.inside(t, level.borrow, key, leaves[i])
  end
  return structure, close(key, f(tree.unflatten(structure, inputs), ...))
end

--- The gradient of the leaf `t`, in memory of its own: a rule may give one tensor to several arguments, or an expanded
--- one, and the caller may write to the gradient.
---@param t moth.Tensor
---@param totals moth.Tensor[]? nil if the result does not depend on `t`
---@param earlier moth.Tensor[] the gradients that were returned without a copy
---@return moth.Tensor
local function gradient_for(t, totals, earlier)
  if not totals then return t:zeros_like() end
  local gradient = totals[1]
  if earlier[MOST_COMPARED] or not gradient:is_contiguous() then return gradient:clone() end
  for _, other in ipairs(earlier) do
    if gradient:shares_storage(other) then return gradient:clone() end
  end
  earlier[#earlier + 1] = gradient
  return gradient
end

--- Runs `f(x, ...)`, and differentiates its first result by `x`.
---@param caller string
---@param f function
---@param x any
---@return moth.Tensor value
---@return any gradient arranged like `x`
---@return { n: integer, [integer]: any } further results
local function differentiate(caller, f, x, ...)
  local leaves, gradients, earlier = {}, {}, {}
  local structure, root, further = reverse.run(caller, record, f, leaves, x, ...)
  if root.node then
    local one = moth.ones(root.plain:shape(), { dtype = root.plain:dtype(), device = root.plain:device() })
    walk.add(gradients, root.node, root.output, one)
    walk.pull({ root.node }, gradients)
  end
  for i, node in ipairs(leaves) do
    leaves[i] = level.inside(node.leaf, gradient_for, gradients[node], earlier)
  end
  return root.value, tree.unflatten(structure, leaves), further
end

--- Makes the transform `grad` or `value_and_grad`.
---@param caller string
---@return function
function reverse.transform(caller)
  return function(f, extra)
    errors.check(errors.is_callable(f), caller, "the argument", "a function", f)
    if extra ~= nil then
      moth.raise("%s: takes only a function, and returns one: call %s(f)(x, ...)", caller, caller)
    end
    return function(x, ...)
      local value, gradient, further = differentiate(caller, f, x, ...)
      if caller == "grad" then return gradient, unpack(further, 1, further.n) end
      return value, gradient, unpack(further, 1, further.n)
    end
  end
end

return reverse
