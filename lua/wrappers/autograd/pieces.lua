--- The gradients of many slices of one tensor, such as `unbind` makes. By its rule, each would become a tensor of the
--- whole's size, and the time would grow with the square of their number. So they are put in place together.
local moth = require("moth")
local nodes = require("moth.wrappers.autograd.nodes")

local pieces = {}

--- A tensor with fewer uses is left to the rules.
local MANY = 16

--- Slices along one dimension of one tensor.
---@class moth.Pieces
---@field nodes moth.Node[]
---@field gradients moth.Tensor[] each with that dimension
---@field length integer of them all, along it

--- For the node of each tensor, a list of the batches of its outputs, which also has them by output and dimension.
---@alias moth.Batches table<moth.Node, table<integer|string, moth.Pieces>>

--- Puts a node's gradient in its batch, and gives that; or nil, if the node is not one of many slices.
---@param batches moth.Batches
---@param node moth.Node
---@param gradient moth.Tensor
---@param users table<moth.Node, integer> how many uses of each node are yet to be visited
---@return moth.Pieces?
function pieces.put(batches, node, gradient, users)
  local is_slice = node.name == "select" or node.name == "slice"
  if not (is_slice and node.edges[1]) or node.call.op:has_derivative() then return nil end
  local whole, output = nodes.edge(node, 1)
  local dim = node.call[2]
  if not (batches[whole] or users[whole] >= MANY) or type(dim) ~= "number" or node.call[1]:ndim() == 0 then
    return nil
  end
  local own, name = batches[whole] or {}, output .. " " .. dim
  if not own[name] then
    own[name] = { nodes = {}, gradients = {}, length = 0 }
    batches[whole], own[#own + 1] = own, own[name]
  end
  local batch, piece = own[name], node.name == "select" and gradient:unsqueeze(dim) or gradient
  table.insert(batch.nodes, node)
  table.insert(batch.gradients, piece)
  batch.length = batch.length + piece:size(dim)
  return batch
end

--- Whether the batch holds as much memory as the whole, which slices that overlap could far exceed.
---@param batch moth.Pieces
---@return boolean
function pieces.is_full(batch)
  local call = assert(batch.nodes[1].call)
  return batch.length >= call[1]:size(call[2])
end

--- Empties a batch, and gives the gradient of the whole.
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
  return moth
    .zeros(x:shape(), { dtype = gradient:dtype(), device = gradient:device() })
    :index_add(dim, moth.cat(positions), gradient)
end

return pieces
