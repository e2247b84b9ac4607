--- Forward mode: a level that turns each node into the tangents of its outputs at once, and keeps no graph.
local chain = require("moth.wrappers.autograd.chain")
local level = require("moth.wrappers.autograd.level")
local moth = require("moth")
local nodes = require("moth.wrappers.autograd.nodes")
local reverse = require("moth.wrappers.autograd.reverse")
local variables = require("moth.wrappers.autograd.variables")

---@param edge moth.Edge
---@return moth.Tensor
local function tangent_of(edge) return edge.node.tangents[edge.output] end

--- Like a gradient, a tangent is always strided.
---@param t moth.Tensor
---@param like moth.Tensor
---@return moth.Tensor
local function widened(t, like) return chain.strided(t):to(like:device(), like:dtype()):expand(like:shape()) end

--- The Jacobians of a pointwise op are diagonal, so each rule is its own transpose.
---@param node moth.Node
---@return moth.Tensor[]? nil if the op is of another kind
local function by_symmetry(node)
  local out, total = node.result, nil
  if not (node.call.op.tags.pointwise and moth.is_tensor(out)) then return nil end
  for _, edge in ipairs(node.edges) do
    if edge.input:ndim() > out:ndim() then return nil end
  end
  for _, edge in ipairs(node.edges) do
    local part = chain.along(node, edge, widened(tangent_of(edge), out))
    total = total and total + part or part
  end
  return {
    widened(total --[[@as moth.Tensor]], out),
  }
end

--- Records the rules of a node on gradients of zeros. Gives what they return, each seeded with its argument's tangent.
---@param key moth.Level
---@param node moth.Node
---@param leaves moth.Node[] one for each output
---@return moth.Node[] roots
---@return moth.Gradients
local function record_rules(key, node, leaves)
  local zeros, roots, seeds = {}, {}, {}
  key.is_linear = true
  for i, t in ipairs(node.outputs) do
    leaves[i] = { leaf = moth.zeros(t:shape(), { dtype = t:dtype(), device = t:device() }) }
    zeros[i] = level.borrow(leaves[i].leaf, key, leaves[i])
  end
  for i, gradient in ipairs(chain.through(node, zeros)) do
    local _, root, output = level.open(gradient, key)
    if root then
      roots[#roots + 1] = not seeds[root] and root or nil
      chain.add(seeds, root, output --[[@as integer]], tangent_of(node.edges[i]))
    end
  end
  return roots, seeds
end

--- The rules are linear in their gradient, so their own gradient is the transpose, wherever it is taken.
---@param node moth.Node
---@return moth.Tensor[]
local function by_transposing(node)
  local leaves, tangents = {}, {}
  local roots, gradients = reverse.run("jvp", record_rules, node, leaves)
  chain.pull(roots, gradients)
  for i, each in ipairs(leaves) do
    tangents[i] = gradients[each] and gradients[each][1] or each.leaf
  end
  return tangents
end

---@param node moth.Node
---@return moth.Node
local function push_forward(node)
  local tangents = by_symmetry(node) or by_transposing(node)
  for _, tangent in ipairs(node.check and tangents or {}) do
    node.check(tangent, "result")
  end
  return { tangents = tangents }
end

chain.differentiators[push_forward] = true

---@param key moth.Level
---@param primal moth.Tensor
---@param tangent any
---@param path string
---@return moth.Tensor
local function paired(key, primal, tangent, path)
  if not moth.is_tensor(tangent) then variables.reject("jvp", "the tangent of " .. path, "a tensor", tangent) end
  while tangent.with_inner do
    tangent = tangent.inner
  end
  return level.inside(primal, function(t)
    if nodes.describe(tangent) ~= nodes.describe(t) then
      moth.raise("jvp: the tangent of %s must be %s, got %s", path, nodes.describe(t), nodes.describe(tangent))
    end
    return level.borrow(t, key, { tangents = { chain.strided(tangent):clone() } })
  end)
end

---@param key moth.Level
---@param result any
---@return any ... the result, its tangent, and the further ones
local function close(key, result, ...)
  local function tangent(t)
    local inner, origin, index = level.open(t, key)
    return origin and origin.tangents[index]:clone() or inner:zeros_like()
  end
  local is_plain = type(result) == "table" and not getmetatable(result)
  if not (is_plain or moth.is_tensor(result)) then
    variables.reject("jvp", "the function's first result", "a tensor or a table", result)
  end
  local values = level.open_all(key, result, ...)
  return values[1], moth.map(result, function(t) return level.inside(t, tangent) end), unpack(values, 2, values.n)
end

---@param key moth.Level
---@param f function
---@return any ...
local function run(key, f, primals, tangents)
  local args = variables.map("jvp", "primals", primals, function(...) return paired(key, ...) end, tangents)
  if moth.is_tensor(args) or args[1] == nil then return close(key, f(args)) end
  return close(key, f(unpack(args)))
end

--- Gives `f(primals)`, its derivative in the direction of `tangents`, and any further results of `f`. A list of
--- primals is the list of arguments; a tensor, or a table with names, is the only one.
---@param f function its first result is a tensor or a table of them
---@param primals moth.Tensor|table
---@param tangents moth.Tensor|table arranged like `primals`
---@return any value
---@return any tangent
---@return any ...
return function(f, primals, tangents)
  variables.check_function("jvp", "the first argument", f)
  return level.run("jvp", push_forward, run, f, primals, tangents)
end
