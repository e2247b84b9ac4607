--- `moth.jvp`, forward mode. A level (see level.lua) computes each op's output tangents as the op runs, and keeps no
--- graph. Ops have only reverse-mode rules. Those are linear in the gradient, so a tangent comes from transposing them.
--- A "probe" is a made-up gradient at which a rule is run for that.
local chain = require("moth.wrappers.autograd.chain")
local errors = require("moth.internal.errors")
local level = require("moth.wrappers.autograd.level")
local moth = require("moth")
local nodes = require("moth.wrappers.autograd.nodes")
local reverse = require("moth.wrappers.autograd.reverse")
local tensor = require("moth.internal.tensor")
local tree = require("moth.internal.tree")
local walk = require("moth.wrappers.autograd.walk")

--- The tangent of the argument that an edge leads to.
---@param node moth.Node
---@param i integer
---@return moth.Tensor
local function tangent_of(node, i)
  local history, output = nodes.edge(node, i)
  return history.tangents[output]
end

--- Converts a tangent to a dense tensor with the shape, dtype and device of `like`.
---@param t moth.Tensor
---@param like moth.Tensor
---@return moth.Tensor
local function widened(t, like) return chain.strided(t):to(like:device(), like:dtype()):expand(like:shape()) end

local NOT_LINEAR = "jvp: the derivative rule of %s is not linear in its gradient, so it has no forward mode"

--- A few units in the last place, relative to the value.
local ROUNDING = { float16 = 2 ^ -8, bfloat16 = 2 ^ -7, float32 = 2 ^ -21, float64 = 2 ^ -50 }

---@param node moth.Node
---@param gap moth.Tensor how far the node's rule is from linear; a gap that overflowed is ignored
---@param allowed moth.Tensor
local function assert_within(node, gap, allowed)
  gap:gt(allowed):logical_and(gap:isfinite()):logical_not():assert_all(NOT_LINEAR:format(node.name))
end

--- Asserts that a library's pointwise rule is linear at this tangent, by scaling the tangent by a power of two. That is
--- exact, but for overflow and underflow, which the test ignores.
---@param node moth.Node
---@param i integer which edge
---@param tangent moth.Tensor
---@param term moth.Tensor the rule's result for `tangent`
local function check_scaling(node, i, tangent, term)
  local again = chain.along(node, i, tangent * -0.5) * -2
  local underflow = term:dtype() == "float16" and 2 ^ -14 or 2 ^ -100
  assert_within(node, (again - term):abs(), term:abs() * (ROUNDING[term:dtype()] or 0) + underflow)
end

--- The output tangent of a pointwise op, whose Jacobians are diagonal, so that each rule is its own transpose.
---@param node moth.Node
---@return moth.Tensor[]? nil if the op is of another kind
local function by_symmetry(node)
  local out, total = node.result, nil
  if not (node.call.op.tags.pointwise and moth.is_tensor(out)) then return nil end
  for i = 1, nodes.edge_count(node) do
    local _, _, input = nodes.edge(node, i)
    if input:ndim() > out:ndim() then return nil end
  end
  for i = 1, nodes.edge_count(node) do
    local tangent = widened(tangent_of(node, i), out)
    local term = chain.along(node, i, tangent)
    if node.call.op:has_derivative() then check_scaling(node, i, tangent, term) end
    total = total and total + term or term
  end
  return { widened(assert(total), out) }
end

--- A probe for the output `t`: unequal numbers, small enough that a rule which clips gradients leaves them alone.
---@param t moth.Tensor
---@param phase number? selects a different sequence
---@return moth.Tensor
local function small_gradient(t, phase)
  local uneven = (moth.range(0, t:numel(), { device = t:device() }):slice(1, 2) + (phase or 0)):sin() + 2
  return (uneven * (t:dtype() == "float16" and 2 ^ -10 or 2 ^ -20)):to(t:dtype()):view(t:shape())
end

local function other_gradient(t) return small_gradient(t, 2) * -0.75 end

--- The probe at which a node's rules are transposed: zeros for a built-in op. A library's rule may be linear and yet
--- branch at 0, as `where(grad:eq(0), 0, grad / x)` does, so its probe is nonzero.
---@param node moth.Node
---@param t moth.Tensor an output
---@return moth.Tensor
local function probe(node, t)
  if node.call.op:has_derivative() then return small_gradient(t) end
  return moth.zeros(t:shape(), { dtype = t:dtype(), device = t:device() })
end

--- Asserts that a library's rules are linear for gradients up to about 2^-5, and give larger ones no more in
--- proportion. So a rule may clip at 1, but may not normalise, round, or drop small gradients. Tiny gradients may lose
--- digits in float16, so the tight comparison is between two sizes that do not.
---@param node moth.Node
local function check_linearity(node)
  local outputs = nodes.outputs(node.result)
  local small, other = moth.map(outputs, small_gradient), moth.map(outputs, other_gradient)
  local function size(t) return t:abs():sum({ dtype = "float64" }) end
  local function scaled(factor)
    return chain.through(node, moth.map(small, function(t) return t * factor end))
  end
  local unit = outputs[1]:dtype() == "float16" and 1 or 2 ^ 10
  local of_small, of_other = chain.through(node, small), chain.through(node, other)
  local of_sum = chain.through(node, moth.tree.map(moth.add, small, other))
  local of_medium, of_large, of_huge = scaled(unit), scaled(unit * 16), scaled(2 ^ 20)
  for i, one in ipairs(of_small) do
    local is_narrow, total, medium = one:element_size() == 2, size(one), size(of_medium[i]) / unit
    local underflow = one:numel() * 2 ^ (is_narrow and -23 or -36)
    local gap = moth.maximum(size(one + of_other[i] - of_sum[i]), size(of_huge[i]) / 2 ^ 20 - total)
    assert_within(node, gap:maximum((medium - total):abs()), (total + size(of_other[i])) / 16 + underflow)
    gap = size(of_large[i] / 16 - of_medium[i]) / unit
    assert_within(node, gap, medium * 2 ^ (is_narrow and -6 or -10) + underflow / unit)
  end
end

--- Runs a node's rules on probes, in a reverse-mode level. Returns the nodes of the rules' results, and as the gradient
--- of each the tangent of the matching argument.
---@param key moth.Level
---@param node moth.Node
---@param leaves moth.Node[] one for each output
---@return moth.Node[] roots
---@return moth.Gradients
local function record_rules(key, node, leaves)
  local probes, roots, seeds = {}, {}, {}
  key.is_linear = true
  for i, t in ipairs(nodes.outputs(node.result)) do
    leaves[i] = { leaf = probe(node, t) }
    probes[i] = level.borrow(leaves[i].leaf, key, leaves[i])
  end
  for i, gradient in ipairs(chain.through(node, probes)) do
    local _, root, output = level.open(gradient, key)
    if root then
      roots[#roots + 1] = not seeds[root] and root or nil
      walk.add(seeds, root, output --[[@as integer]], tangent_of(node, i))
    end
  end
  return roots, seeds
end

--- The output tangents of any op. The rules are linear, so their own backward pass, at any probe, is their transpose.
---@param node moth.Node
---@return moth.Tensor[]
local function by_transposing(node)
  local leaves, tangents = {}, {}
  local roots, gradients = reverse.run("jvp", record_rules, node, leaves)
  if node.call.op:has_derivative() then check_linearity(node) end
  walk.pull(roots, gradients)
  for i, each in ipairs(leaves) do
    tangents[i] = gradients[each] and gradients[each][1] or each.leaf:zeros_like()
  end
  return tangents
end

---@param cursor moth.Cursor
---@param node moth.Node
---@return moth.Node
local function differentiate(cursor, node)
  cursor.node = node
  local tangents = by_symmetry(node) or by_transposing(node)
  for _, tangent in ipairs(node.check and tangents or {}) do
    node.check(tangent, "result")
  end
  return { tangents = tangents }
end

---@param node moth.Node
---@return moth.Node
local function push_forward(node) return (walk.with_cursor(differentiate, node)) end

---@param key moth.Level
---@param result any
---@return any ... the result, its tangent, and the further ones
local function close(key, result, ...)
  local function tangent(t)
    local inner, origin, index = level.open(t, key)
    return origin and origin.tangents[index]:clone() or inner:zeros_like()
  end
  local is_tree = tree.is_plain(result) or moth.is_tensor(result)
  errors.check(is_tree, "jvp", "the function's first result", "a tensor or a table", result)
  local values = level.open_all(key, result, ...)
  return values[1], moth.map(result, function(t) return level.inside(t, tangent) end), unpack(values, 2, values.n)
end

--- A primal that is no tensor has no tangent, but `moth.tree.map` copies such a value into the tangents that it makes.
local function is_no_tangent(primal, value) return value == nil or rawequal(primal, value) end

---@param key moth.Level
---@param f function
---@return any ...
local function run(key, f, primals, tangents)
  key.is_forward = true
  local inputs, structure = level.variables("jvp", "primals", primals)
  local directions = {}
  local path, wanted, found = tree.match(structure, tangents, directions, moth.is_tensor, is_no_tangent)
  if path and wanted then errors.check(false, "jvp", "the tangent of primals" .. path, wanted, found) end
  if path then moth.raise("jvp: there is a tangent for primals%s, which is not a tensor", path) end
  for i, primal in ipairs(inputs) do
    local tangent, expected = level.unwrapped(directions[i]), tensor.describe(level.unwrapped(primal))
    if tensor.describe(tangent) ~= expected then
      local text = "jvp: the tangent of primals%s must be %s, got %s"
      moth.raise(text, tree.path(structure, i), expected, tensor.describe(tangent))
    end
    inputs[i] = level.inside(primal, level.borrow, key, { tangents = { chain.strided(tangent):clone() } })
  end
  local args = tree.unflatten(structure, inputs)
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
  errors.check(errors.is_callable(f), "jvp", "the first argument", "a function", f)
  return level.run("jvp", push_forward, run, f, primals, tangents)
end
