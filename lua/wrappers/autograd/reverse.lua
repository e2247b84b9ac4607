--- Reverse mode as a level: it keeps its nodes while a function runs, and walks them once it has ended.
local level = require("moth.wrappers.autograd.level")
local moth = require("moth")
local tensor = require("moth.internal.tensor")
local variables = require("moth.wrappers.autograd.variables")
local walk = require("moth.wrappers.autograd.walk")

local reverse = {}

--- Past so many gradients, comparing each with the others would cost more than copying it.
local MOST_COMPARED = 256

---@param node moth.Node
---@return moth.Node
local function kept(node) return node end

--- Calls `fn(key, ...)` inside a level that keeps its nodes.
---@param who string
---@param fn fun(key: moth.Level, ...): ...
---@return any ...
function reverse.run(who, fn, ...) return level.run(who, kept, fn, ...) end

---@param key moth.Level
---@param loss any
---@return { value: moth.Tensor, node: moth.Node?, output: integer?, plain: moth.Tensor } root
---@return table further results
local function close(key, loss, ...)
  if not moth.is_tensor(loss) then variables.reject(key.name, "the function's first result", "a tensor", loss) end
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

--- Calls `f` on tensors of the level, and notes the node of each in `leaves`.
---@param key moth.Level
---@param f function
---@param leaves table<moth.Tensor, moth.Node> by the tensors of the level
---@param x any
---@return any inputs a copy of its first argument, which `f` may change
---@return any ... what `close` gives
local function record(key, f, leaves, x, ...)
  local inputs = variables.map(key.name, "the first argument", x, function(t)
    local node = { leaf = t }
    local own = level.inside(t, level.borrow, key, node)
    leaves[own] = node
    return own
  end)
  return inputs, close(key, f(moth.map(inputs, kept), ...))
end

--- A rule may give one tensor to several arguments, or an expanded one, and the caller may write to what it gets.
---@param gradient moth.Tensor
---@param earlier moth.Tensor[]
---@return moth.Tensor
local function unshared(gradient, earlier)
  if earlier[MOST_COMPARED] or not gradient:is_contiguous() then return gradient:clone() end
  for _, other in ipairs(earlier) do
    if gradient:shares_storage(other) then return gradient:clone() end
  end
  earlier[#earlier + 1] = gradient
  return gradient
end

--- Runs `f(x, ...)`, and differentiates its first result by `x`.
---@param who string
---@param f function
---@param x any
---@return moth.Tensor value
---@return any gradient arranged like `x`
---@return { n: integer, [integer]: any } further results
function reverse.differentiate(who, f, x, ...)
  local leaves, gradients, earlier = {}, {}, {}
  local inputs, root, further = reverse.run(who, record, f, leaves, x, ...)
  if root.node then
    local one = moth.ones(root.plain:shape(), { dtype = root.plain:dtype(), device = root.plain:device() })
    walk.add(gradients, root.node, root.output, one)
    walk.pull({ root.node }, gradients)
  end
  local gradient = moth.map(inputs, function(own)
    local node = leaves[own]
    return level.inside(
      node.leaf,
      function(t) return gradients[node] and unshared(gradients[node][1], earlier) or t:zeros_like() end
    )
  end)
  return root.value, gradient, further
end

--- Checks the arguments of `grad` or `value_and_grad`.
---@param who string
---@param f any
---@param extra any
function reverse.check(who, f, extra)
  variables.check_function(who, "the argument", f)
  if extra ~= nil then moth.raise("%s: takes only a function, and returns one: call %s(f)(x, ...)", who, who) end
end

return reverse
