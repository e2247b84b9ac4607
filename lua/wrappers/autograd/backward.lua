--- `Tensor:backward`: walks the graph, and adds to each leaf's `.grad`. No `.grad` changes until every gradient is
--- known.
local errors = require("moth.internal.errors")
local is_freed = require("moth.internal.tensor").is_freed
local master_copy = require("moth.wrappers.autograd.master_copy")
local metadata = require("moth.wrappers.autograd.metadata")
local native = require("moth.internal.native")
local new_table = require("table.new")
local scope = require("moth.internal.scope")
local walk = require("moth.wrappers.autograd.walk")

local inspect, state, ASK_WANTED = native.inspect, native.state, native.constants.ASK_WANTED

--- Adds to a `.grad`. A 16-bit one accumulates in a float32 master copy, which it holds as `_master`.
---@param grad moth.Tensor
---@param term moth.Tensor
local function add_to(grad, term)
  if grad:element_size() > 2 then return grad:add_(term) end
  local master = master_copy(grad, rawget(grad, "_master"))
  scope.note_holder(rawset(grad, "_master", master))
  return grad:copy_(master:add_(term))
end

--- The tensors whose `.grad` a pass adds to, and their gradients. A first one is in memory of its own.
---@param pass moth.Pass
---@return moth.Tensor[] holders
---@return moth.Tensor[] gradients
local function results_of(pass)
  local leaves = pass.totals.leaves
  local holders, gradients = new_table(#leaves + 1, 0), new_table(#leaves + 1, 0)
  for _, node in ipairs(leaves) do
    local leaf, at = node.leaf, #holders + 1
    if leaf then
      holders[at], gradients[at] = leaf, leaf.grad and pass.totals:take(node) or walk.gradient(pass, node)
    else
      pass.totals:discard((pass.totals:take(node)))
    end
  end
  pass.totals:recycle()
  for _, each in ipairs(pass.retained) do
    if not is_freed(each.tensor) then
      table.insert(holders, each.tensor)
      table.insert(gradients, each.gradient:clone())
    end
  end
  return holders, gradients
end

---@param root moth.Tensor
---@param gradient moth.Tensor?
---@param retain_graph boolean?
return function(root, gradient, retain_graph)
  local pass = walk.new("backward", retain_graph)
  pass.totals:add(root._node, gradient or metadata.filled(metadata.of(root), 1))
  walk.run(pass)
  local holders, gradients = results_of(pass)
  for _, t in ipairs(holders) do
    local grad = rawget(t, "_grad")
    if grad and is_freed(grad) then errors.raise("backward: the .grad of a leaf was freed; set it to nil") end
  end
  for i, t in ipairs(holders) do
    if t.grad then
      add_to(t.grad, gradients[i])
    else
      scope.note_holder(rawset(t, "_grad", gradients[i]))
      inspect(state, gradients[i]._handle, ASK_WANTED)
    end
  end
end
