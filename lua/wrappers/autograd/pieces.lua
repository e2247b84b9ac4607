--- Backward for many slices of one base tensor, such as `unbind` makes. The rule of `select` or `slice` pads each
--- gradient (a "piece") to the base's size, which is quadratic. So pieces are collected in a batch, and scattered by
--- one op.
local moth = require("moth")
local nodes = require("moth.wrappers.autograd.nodes")

local pieces = {}

--- The slices of a base with fewer uses go through their ordinary rules.
local MANY = 16

--- Slices along one dimension of one tensor.
---@class moth.Pieces
---@field nodes moth.Node[]
---@field gradients moth.Tensor[] each with the sliced dimension, also after `select`
---@field length integer the gradients' total size along that dimension

--- For each base's node, a list of its batches, which also maps "output dim" to the batch.
---@alias moth.Batches table<moth.Node, table<integer|string, moth.Pieces>>

--- Adds a node's gradient to its batch, and returns the batch; nil if the node is not one of many slices.
---@param batches moth.Batches
---@param node moth.Node
---@param gradient moth.Tensor
---@param users table<moth.Node, integer> how many uses of each node are yet to be visited
---@return moth.Pieces?
function pieces.put(batches, node, gradient, users)
  local is_slice = node.name == "select" or node.name == "slice"
  if not (is_slice and node.edges[1]) or node.call.op:has_derivative() then return nil end
  local base, output = nodes.edge(node, 1)
  local dim = node.call[2]
  if not (batches[base] or users[base] >= MANY) or type(dim) ~= "number" or node.call[1]:ndim() == 0 then return nil end
  local own, name = batches[base] or {}, output .. " " .. dim
  if not own[name] then
    own[name] = { nodes = {}, gradients = {}, length = 0 }
    batches[base], own[#own + 1] = own, own[name]
  end
  local batch, piece = own[name], node.name == "select" and gradient:unsqueeze(dim) or gradient
  table.insert(batch.nodes, node)
  table.insert(batch.gradients, piece)
  batch.length = batch.length + piece:size(dim)
  return batch
end

--- Whether a batch is as large as its base, and should be flushed: overlapping slices could take far more memory.
---@param batch moth.Pieces
---@return boolean
function pieces.is_full(batch)
  local call = assert(batch.nodes[1].call)
  return batch.length >= call[1]:size(call[2])
end

--- Empties a batch, and returns the gradient of its base.
---@param batch moth.Pieces
---@return moth.Tensor
function pieces.take(batch)
  local x, dim = unpack(assert(batch.nodes[1].call), 1, 2)
  local all, positions = moth.range(1, x:size(dim), { device = x:device() }), {}
  for i, node in ipairs(batch.nodes) do
    positions[i] = moth[node.name](all, 1, unpack(assert(node.call), 3, node.call.n)):flatten()
  end
  local gradient = moth.cat(batch.gradients, dim)
  batch.nodes, batch.gradients, batch.length = {}, {}, 0
  local zeros = moth.zeros(x:shape(), { dtype = gradient:dtype(), device = gradient:device() })
  return zeros:index_add(dim, moth.cat(positions), gradient)
end

return pieces
