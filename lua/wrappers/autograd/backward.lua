--- `Tensor:backward`: walks the graph, adds to each leaf's `.grad`, and releases the nodes. Nothing changes until every
--- gradient is known, so a pass that raises can be run again.
local errors = require("moth.internal.errors")
local is_freed = require("moth.internal.tensor").is_freed
local master_copy = require("moth.wrappers.autograd.master_copy")
local moth = require("moth")
local scope = require("moth.internal.scope")
local walk = require("moth.wrappers.autograd.walk")

--- Adds to a `.grad`. A 16-bit one accumulates in a float32 master copy, which it holds as `_master`.
---@param grad moth.Tensor
---@param term moth.Tensor
local function add_to(grad, term)
  if grad:element_size() > 2 then return grad:add_(term) end
  local master = master_copy(grad, rawget(grad, "_master"))
  scope.note_holder(rawset(grad, "_master", master))
  return grad:copy_(master:add_(term))
end

--- Adds each leaf's gradient to its `.grad`. A first gradient is cloned, as a rule may return a view or a shared
--- tensor.
---@param leaves moth.Tensor[]
---@param gradients moth.Gradients
local function accumulate(leaves, gradients)
  local firsts = {}
  for i, leaf in ipairs(leaves) do
    if leaf.grad and is_freed(leaf.grad) then errors.raise("backward: the .grad of a leaf was freed; set it to nil") end
    firsts[i] = not leaf.grad and gradients[leaf._node][1]:clone()
  end
  for i, leaf in ipairs(leaves) do
    if firsts[i] then
      rawset(leaf, "_grad", firsts[i])
      scope.note_holder(leaf)
    else
      add_to(leaf.grad, gradients[leaf._node][1])
    end
  end
end

---@param root moth.Tensor
---@param gradient moth.Tensor?
---@param retain_graph boolean?
return function(root, gradient, retain_graph)
  gradient = gradient or moth.ones(root:shape(), { dtype = root:dtype(), device = root:device() })
  local gradients, leaves = { [root._node] = { [root._output] = gradient } }, {}
  local visited = walk.pull({ root._node }, gradients)
  for _, node in ipairs(visited) do
    leaves[#leaves + 1] = node.leaf
  end
  accumulate(leaves, gradients)
  for _, node in ipairs(retain_graph and {} or visited) do
    -- The node of a view of a leaf stays: it needs no saved values, and a script may reuse the view at each step.
    if node.edges and not (node.base and node.base.node.leaf) then
      node.call, node.edges, node.result, node.versions = nil, nil, nil, nil
    end
  end
end
