--- The backward engine: visits a graph's nodes (see nodes.lua) in reverse topological order, and accumulates their
--- gradients. `backward`, `grad` and `jvp` all use it. A "cursor" tells modes which node is being differentiated.
local chain = require("moth.wrappers.autograd.chain")
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local native = require("moth.internal.native")
local nodes = require("moth.wrappers.autograd.nodes")
local pieces = require("moth.wrappers.autograd.pieces")

local edge, edge_count = nodes.edge, nodes.edge_count

local walk = {}

--- For each node, the gradients of its outputs. `narrow` has the original dtype of each 16-bit sum of several terms.
---@alias moth.Gradients table<moth.Node, { [integer]: moth.Tensor, narrow: table<integer, string>? }>

---@alias moth.Cursor { node: moth.Node? } the node that is being differentiated

--- For each coroutine, the cursor of its outermost walk. A rule may start a nested walk, which modes do not see.
---@type table<thread|string, moth.Cursor>
local cursors = setmetatable({}, { __mode = "kv" })

--- Calls `fn(cursor, ...)`. During the call, `walk.running` returns the cursor's node.
---@param fn fun(cursor: moth.Cursor, a: any, b: any): any
---@return any
function walk.with_cursor(fn, a, b)
  local thread, cursor = coroutine.running() or "main", {}
  if cursors[thread] then return (fn(cursor, a, b)) end
  cursors[thread] = cursor
  local ok, result = errors.try(fn, cursor, a, b)
  cursors[thread] = nil
  if not ok then errors.rethrow(result) end
  return result
end

--- The node that this coroutine is differentiating.
---@return moth.Node?
function walk.running()
  local cursor = cursors[coroutine.running() or "main"]
  return cursor and cursor.node
end

--- Adds to the gradient of one output of a node. A 16-bit sum would saturate, so from its third term on it is float32.
---@param gradients moth.Gradients
---@param node moth.Node
---@param output integer
---@param gradient moth.Tensor
function walk.add(gradients, node, output, gradient)
  local totals = gradients[node] or {}
  local total = totals[output]
  if total and gradient:element_size() == 2 then
    totals.narrow = totals.narrow or {}
    if totals.narrow[output] then total = total:to("float32") end
    totals.narrow[output] = gradient:dtype()
  end
  gradients[node], totals[output] = totals, total and total + gradient or gradient
end

--- Rounds a node's totals to their own dtypes, once they are complete.
---@param totals table
local function narrow(totals)
  for output, dtype in entries(totals.narrow) do
    if totals[output]:dtype() ~= dtype then totals[output] = totals[output]:to(dtype) end
  end
end

--- Adds the gradient of each of a node's edges to the total of the node that the edge leads to.
---@param node moth.Node
---@param given moth.Tensor[]
---@param gradients moth.Gradients
local function propagate(node, given, gradients)
  for i, gradient in ipairs(given) do
    local history, output, _, arg = edge(node, i)
    walk.add(gradients, history, output, gradient)
    if node.check then node.check(gradients[history][output], node.call.op.args[arg].name) end
  end
  if node.check then node.check = nil end
end

--- Counts, for each node from the roots down, the edges that lead to it.
---@param roots moth.Node[]
---@return table<moth.Node, integer>
local function count_users(roots)
  local users, pending = {}, {}
  for i, root in ipairs(roots) do
    users[root], pending[i] = 0, root
  end
  while pending[1] do
    local node = table.remove(pending)
    if node.err then errors.raise("backward: %s", node.err) end
    if node.name and not node.edges then
      errors.raise(
        "backward: an earlier backward released the graph at %s; pass { retain_graph = true } to it",
        node.name
      )
    end
    for i = 1, edge_count(node) do
      local history = edge(node, i)
      if not users[history] then pending[#pending + 1] = history end
      users[history] = (users[history] or 0) + 1
    end
  end
  return users
end

--- Flushes a batch of slices' gradients (see pieces.lua). Modes see this as the backward of the batch's first node.
---@param cursor moth.Cursor
---@param batch moth.Pieces
---@param gradients moth.Gradients
local function propagate_pieces(cursor, batch, gradients)
  local node = batch.nodes[1]
  if not node then return end
  cursor.node = node
  propagate(node, { chain.fitted(node, pieces.take(batch), node.call[1], "x") }, gradients)
end

local NONE = {}

---@param cursor moth.Cursor
---@param roots moth.Node[]
---@param gradients moth.Gradients
---@return moth.Node[]
local function pull(cursor, roots, gradients)
  local users, ready, visited, batches = count_users(roots), {}, {}, {}
  for _, root in ipairs(roots) do
    ready[#ready + 1] = users[root] == 0 and root or nil
  end
  while ready[1] do
    local node = table.remove(ready)
    visited[#visited + 1] = node
    for _, batch in ipairs(batches[node] or NONE) do
      propagate_pieces(cursor, batch, gradients)
    end
    if gradients[node].narrow then narrow(gradients[node]) end
    if node.edges then
      cursor.node = node
      local batch = pieces.put(batches, node, gradients[node][1], users)
      if not batch then
        propagate(node, chain.through(node, gradients[node]), gradients)
      elseif pieces.is_full(batch) then
        propagate_pieces(cursor, batch, gradients)
      end
      gradients[node] = nil
    end
    for i = 1, edge_count(node) do
      local history = edge(node, i)
      users[history] = users[history] - 1
      if users[history] == 0 then ready[#ready + 1] = history end
    end
  end
  return visited
end

--- Backpropagates. `gradients` has those of the roots on entry, and those of the leaves on return.
---@param roots moth.Node[] without duplicates
---@param gradients moth.Gradients
---@return moth.Node[] visited in reverse topological order
function walk.pull(roots, gradients)
  native.start_pass()
  return (walk.with_cursor(pull, roots, gradients))
end

return walk
