--- The gradients that a backward pass has summed so far, and the order in which it takes them: the latest node first,
--- so that each has all its terms by then. A node has its total in a slot, and each leaf has a stand-in for that.
---
--- A **buffer** is a contiguous total whose storage nothing else has, so that the pass may write it.
local clear = require("table.clear")
local metadata = require("moth.wrappers.autograd.metadata")
local native = require("moth.internal.native")
local nodes = require("moth.wrappers.autograd.nodes")
local registers = require("moth.wrappers.autograd.registers")
local scope = require("moth.internal.scope")
local tensor = require("moth.internal.tensor")

local drop, is_register, rawget, rshift = registers.drop, registers.is, rawget, bit.rshift
local TOTAL, PASS = nodes.TOTAL, nodes.PASS

---@class moth.Totals
---@field serial integer
---@field in_scratch boolean ops are running in the scratch scope; see registers.lua
---@field allows_scratch boolean no mode, level, wrapper or outer autograd can see the ops on the totals
---@field buffers table<moth.Tensor, true> those that are not registers
---@field narrow table<moth.Node, string> the dtype of each 16-bit total of several terms, which may be kept as float32
---@field stack (moth.Node|false)[] of nodes that have a total, the latest on top. Most new ones belong near there
---@field top integer
---@field heap moth.Node[] the others, but for leaves
---@field count integer of those in the heap
---@field leaves moth.Node[] that have a total
---@field of_leaves table<moth.Node, moth.Node> their stand-ins
---@field stand_ins moth.Node[] in the order of `leaves`, and then those of earlier passes
local Totals = {}
Totals.__index = Totals

local totals, serial = {}, 0

--- Those of a pass that has ended. Making new ones would be a tenth of a small model's pass.
---@type moth.Totals?
local spare

local MOST_SPARE_LEAVES = 256

---@return moth.Totals
function totals.new()
  local self = spare
    or setmetatable({
      in_scratch = false,
      stack = { false, false, false, false },
      top = 0,
      heap = {},
      count = 0,
      buffers = {},
      narrow = {},
      leaves = {},
      of_leaves = {},
      stand_ins = {},
    }, Totals)
  serial, spare = serial + 1, nil
  self.serial, self.allows_scratch = serial, true
  return self
end

--- Leaves these totals, which have all been taken, to the next pass.
function Totals:recycle()
  if #self.leaves > MOST_SPARE_LEAVES then return end
  clear(self.buffers)
  clear(self.leaves)
  clear(self.of_leaves)
  spare = self
end

--- Whether ops on a tensor go straight to a kernel.
---@param t moth.Tensor
---@return boolean
local function is_plain(t) return not (rawget(t, "_handlers") or rawget(t, "_node")) end

totals.is_plain = is_plain

--- Enters or leaves the scratch scope. Either way, it is empty afterwards.
---@param wanted boolean
function Totals:use_scratch(wanted)
  if wanted or self.in_scratch then self.in_scratch = native.scratch(native.state, self.in_scratch, wanted) end
end

--- A tensor that outlasts the scratch scope, for one that an op has just made.
---@param t moth.Tensor
---@param source moth.Tensor|false what it was made of, which it may hold unless it is plain
---@return moth.Tensor
function Totals:lasting(t, source)
  if is_plain(t) then return self.in_scratch and registers.holding(t, self.serial) or t end
  if source and is_register(source) then registers.retire(source) end
  return self.in_scratch and scope.keep(t) or t
end

---@param self moth.Totals
---@param node moth.Node
local function push(self, node)
  local heap, at, time = self.heap, self.count + 1, node[1]
  self.count = at
  while at > 1 and heap[rshift(at, 1)][1] < time do
    heap[at], at = heap[rshift(at, 1)], rshift(at, 1)
  end
  heap[at] = node
end

---@param self moth.Totals
---@return moth.Node
local function pop(self)
  local heap, count = self.heap, self.count - 1
  local top, last, at = heap[1], heap[count + 1], 1
  self.count = count
  rawset(heap, count + 1, false)
  while 2 * at <= count do
    local child = 2 * at < count and heap[2 * at + 1][1] > heap[2 * at][1] and 2 * at + 1 or 2 * at
    if heap[child][1] < last[1] then break end
    heap[at], at = heap[child], child
  end
  if count > 0 then heap[at] = last end
  return top
end

--- Gives a node's slot to this pass, while another has a total there: a hook may start a pass, and a rule may yield.
---@param self moth.Totals
---@param node moth.Node
local function displace(self, node)
  node.displaced = node.displaced or {}
  node.displaced[node[PASS] or 0], node[TOTAL] = node[TOTAL], node.displaced[self.serial] or false
  node.displaced[self.serial] = nil
end

--- The table that has a node's total in this pass.
---@param self moth.Totals
---@param node moth.Node
---@return moth.Node
local function holder_of(self, node)
  if not node[1] then
    if not self.of_leaves[node] then
      local at = #self.leaves + 1
      self.stand_ins[at] = self.stand_ins[at] or { false, false, false, false, false, false, false }
      self.leaves[at], self.of_leaves[node] = node, self.stand_ins[at]
    end
    return self.of_leaves[node]
  end
  if node[PASS] ~= self.serial then
    if node[TOTAL] or node.displaced then displace(self, node) end
    node[PASS] = self.serial
  end
  return node
end

--- A node's total so far.
---@param node moth.Node
---@return any
function Totals:of(node) return holder_of(self, node)[TOTAL] end

--- Sets a node's total. Its slot is looked up afresh, as an op may have yielded to another pass.
---@param node moth.Node
---@param total moth.Tensor|table
function Totals:put(node, total)
  holder_of(self, node)[TOTAL] = total
  if not is_plain(total) then self.allows_scratch = false end
end

--- Gives a node its first term.
---@param node moth.Node
---@param total any a tensor; or a table by output, for a node that has outputs
function Totals:start(node, total)
  self:put(node, total)
  local time, stack, top = node[1], self.stack, self.top
  if not time then return end
  local passed = top == 0 and 0
    or stack[top][1] < time and 0
    or (top == 1 or stack[top - 1][1] < time) and 1
    or (top == 2 or stack[top - 2][1] < time) and 2
  if not passed then return (push(self, node)) end
  if passed >= 1 then stack[top + 1] = stack[top] end
  if passed == 2 then stack[top] = stack[top - 1] end
  stack[top + 1 - passed], self.top = node, top + 1
end

--- The latest node that has a total, which it then no longer lists.
---@return moth.Node|false
function Totals:next()
  local stack, top = self.stack, self.top
  if self.count > 0 and (top == 0 or self.heap[1][1] > stack[top][1]) then return (pop(self)) end
  local node = top > 0 and stack[top]
  if node then
    stack[top], self.top = false, top - 1
  end
  return node
end

---@param total moth.Tensor
---@return boolean
function Totals:is_buffer(total)
  if is_register(total) then return (registers.is_alone(total)) end
  return self.buffers[total] or false
end

--- Lets go of a total or a term that has been used.
---@param t moth.Tensor
function Totals:discard(t)
  if is_register(t) then
    drop(t)
  elseif self.buffers[t] then
    self.buffers[t] = nil
  end
end

--- Takes a new, contiguous tensor as a buffer in place of `old`.
---@param old moth.Tensor|false
---@param new moth.Tensor
---@return moth.Tensor
function Totals:replace(old, new)
  new = self:lasting(new, old)
  if not is_register(new) and metadata.is_ordinary(new) then self.buffers[new] = true end
  if old then self:discard(old) end
  return new
end

--- Adds a term to the gradient of a node, and takes the term over. A 16-bit sum would saturate, so from its third term
--- on it is float32.
---@param node moth.Node
---@param term moth.Tensor
function Totals:add(node, term)
  local total = holder_of(self, node)[TOTAL]
  if not total then return (self:start(node, term)) end
  local size = term:element_size()
  if size == 2 then
    if self.narrow[node] and total:element_size() == 2 then total = self:replace(total, total:to("float32")) end
    self.narrow[node] = term:dtype()
  end
  -- A trace fuses only a sum that is not in place.
  local is_in_place = is_plain(total) and is_plain(term) and not tensor.is_watched and self:is_buffer(total)
  if is_in_place and (not self.narrow[node] or total:element_size() >= size) then
    total:add_(term)
  else
    total = self:replace(total, total + term)
  end
  self:put(node, total)
  if is_plain(total) then self:discard(term) end
end

--- Whether `t` has all the wrappers of `other`, and so can be written with it.
---@param t moth.Tensor?
---@param other moth.Tensor?
---@return boolean
local function covers(t, other)
  local wanted = other and rawget(other, "_handlers")
  if not (other and wanted) then return true end
  if not (t and rawget(t, "_handlers")) then return false end
  return covers(rawget(t, "inner"), t._handlers == wanted and rawget(other, "inner") or other)
end

--- A buffer, or a copy of it with the wrappers that it needs to be written with `term`: that of `vmap`, for example.
---@param buffer moth.Tensor
---@param term moth.Tensor
---@return moth.Tensor
function totals.writable_with(buffer, term)
  return covers(buffer, term) and buffer or buffer + term:zeros_like():sum({ dtype = buffer:dtype() })
end

--- The total of a node as a buffer to which `term` can be added, in place. It starts as zeros.
---@param node moth.Node
---@param like moth.Metadata
---@param term moth.Tensor
---@return moth.Tensor
function Totals:buffer(node, like, term)
  local total, dtype = holder_of(self, node)[TOTAL], like.bytes == 2 and "float32" or like.options.dtype
  if not total then
    total = self:replace(false, metadata.filled(like, 0))
    if like.bytes == 2 then total = self:replace(total, total:to(dtype)) end
    self:start(node, total)
  elseif not self:is_buffer(total) or total:dtype() ~= dtype or is_register(total) and not self.in_scratch then
    total = self:replace(total, total:dtype() == dtype and total:clone() or total:to(dtype))
  end
  if not covers(total, term) then total = self:replace(total, totals.writable_with(total, term)) end
  if like.bytes == 2 then self.narrow[node] = like.options.dtype end
  self:put(node, total)
  return total
end

--- Removes a node's total, which is complete, and returns it. Outside the scratch scope that is no register.
---@param node moth.Node
---@param stays_wide boolean? a 16-bit total may come as float32, and then its own dtype is the second result
---@return any total
---@return string? dtype
function Totals:take(node, stays_wide)
  local holder, dtype = holder_of(self, node), self.narrow[node]
  local total = holder[TOTAL]
  holder[TOTAL] = false
  if dtype then
    self.narrow[node] = nil
    if not stays_wide and total:dtype() ~= dtype then total = self:replace(total, total:to(dtype)) end
  end
  if self.in_scratch or not (total and is_register(total)) then return total, dtype end
  local is_buffer, ordinary = registers.is_alone(total), registers.released(total)
  self.buffers[ordinary] = is_buffer or nil
  return ordinary, dtype
end

return totals
