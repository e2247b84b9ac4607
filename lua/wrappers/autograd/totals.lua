--- The gradients that a backward pass has summed so far, by node, and the order in which it takes them: the latest node
--- first, so that each has all its terms by then.
---
--- The pass **owns** a total if no other code has that tensor. It adds to such a total in place, and frees a large one
--- as soon as it has been used.
local metadata = require("moth.wrappers.autograd.metadata")
local moth = require("moth")
local native = require("moth.internal.native")
local tensor = require("moth.internal.tensor")

local rawget = rawget

--- The pass owns the tensor, which may be a view of another's storage; or it also owns the contiguous storage.
local TENSOR, BUFFER = 1, 2

--- From this many elements on, freeing a tensor early is worth the time that it takes.
local LARGE = 2 ^ 13

---@class moth.Totals
---@field by_node table<moth.Node, moth.Tensor|table> a table by output, for a node that has outputs
---@field owned table<moth.Node, integer> TENSOR or BUFFER
---@field narrow table<moth.Node, string> the dtype of each 16-bit total of several terms, which may be summed in float32
---@field latest moth.Node|false the node to take next
---@field heap moth.Node[] the others that have a total, but for leaves
---@field count integer of those in the heap
---@field leaves moth.Node[] that have a total
---@field is_unwatched boolean? no mode or level is included, which might keep an op's result
local Totals = {}
Totals.__index = Totals

local totals = { TENSOR = TENSOR, BUFFER = BUFFER, LARGE = LARGE }

---@return moth.Totals
function totals.new()
  local self = { by_node = {}, owned = {}, narrow = {}, latest = false, heap = {}, count = 0, leaves = {} }
  return (setmetatable(self, Totals))
end

--- Whether ops on a tensor go straight to a kernel.
---@param t moth.Tensor
---@return boolean
local function is_plain(t) return not (rawget(t, "_handlers") or rawget(t, "_node")) end

--- Whether nothing but the pass can come to hold what an op makes of `t`.
---@param t moth.Tensor
---@return boolean
function Totals:is_private(t)
  if self.is_unwatched == nil then self.is_unwatched = native.included() == nil end
  return self.is_unwatched and is_plain(t)
end

---@param self moth.Totals
---@param node moth.Node
local function push(self, node)
  local heap, at, time = self.heap, self.count + 1, node[1]
  self.count = at
  while at > 1 and heap[bit.rshift(at, 1)][1] < time do
    heap[at], at = heap[bit.rshift(at, 1)], bit.rshift(at, 1)
  end
  heap[at] = node
end

---@param self moth.Totals
---@return moth.Node
local function pop(self)
  local heap, count = self.heap, self.count - 1
  local top, last, at = heap[1], heap[count + 1], 1
  self.count, heap[count + 1] = count, nil
  while 2 * at <= count do
    local child = 2 * at < count and heap[2 * at + 1][1] > heap[2 * at][1] and 2 * at + 1 or 2 * at
    if heap[child][1] < last[1] then break end
    heap[at], at = heap[child], child
  end
  if count > 0 then heap[at] = last end
  return top
end

--- Gives a node its first term.
---@param node moth.Node
---@param total moth.Tensor|table
function Totals:start(node, total)
  self.by_node[node] = total
  local time, latest = node[1], self.latest
  if not time then
    self.leaves[#self.leaves + 1] = node
  elseif time < (latest and latest[1] or self.count > 0 and self.heap[1][1] or 0) then
    push(self, node)
  else
    if latest then push(self, latest) end
    self.latest = node
  end
end

--- The latest node that has a total, which it then no longer lists.
---@return moth.Node?
function Totals:next()
  local node = self.latest
  self.latest = false
  return node or self.count > 0 and pop(self) or nil
end

--- Whether the pass may write to a total, or give it away.
---@param total moth.Tensor
---@param ownership integer?
---@return boolean
function totals.is_buffer(total, ownership)
  return ownership == BUFFER or ownership == TENSOR and total:is_contiguous() and tensor.is(total, "alone", "backward")
end

local is_buffer = totals.is_buffer

--- Frees a tensor that the pass owns and has used, unless `result`, which was made of it, may hold it.
---@param t moth.Tensor
---@param ownership integer?
---@param result moth.Tensor
function Totals:discard(t, ownership, result)
  if ownership and is_plain(result) and t:numel() >= LARGE and self:is_private(t) then t:free() end
end

--- Adds a term to the gradient of a node. A 16-bit sum would saturate, so from its third term on it is float32.
---@param node moth.Node
---@param term moth.Tensor
---@param ownership integer? of the term
function Totals:add(node, term, ownership)
  local total = self.by_node[node]
  if not total then
    if ownership then self.owned[node] = ownership end
    return self:start(node, term)
  end
  local owned, sum = self.owned[node], total
  if term:element_size() == 2 then
    if self.narrow[node] and total:element_size() == 2 then
      sum, owned = total:to("float32"), BUFFER
    end
    self.narrow[node] = term:dtype()
  end
  local is_alike = is_plain(sum) and is_plain(term) and not tensor.is_watched -- a trace fuses a sum that is not in place
  if is_alike and is_buffer(sum, owned) and sum:element_size() >= term:element_size() then
    sum:add_(term)
  else
    sum = sum + term
    self:discard(total, self.owned[node], sum)
  end
  self.by_node[node], self.owned[node] = sum, (is_alike or metadata.is_ordinary(sum)) and BUFFER or nil
  self:discard(term, ownership, sum)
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
  local total, dtype = self.by_node[node], like.bytes == 2 and "float32" or like.options.dtype
  if not total then
    total = moth.zeros(like.sizes, like.bytes == 2 and { dtype = dtype, device = like:device() } or like.options)
    self:start(node, total)
  elseif not is_buffer(total, self.owned[node]) or total:dtype() ~= dtype then
    local copy = total:to(dtype, { copy = true })
    self:discard(total, self.owned[node], copy)
    total = copy
  end
  total = totals.writable_with(total, term)
  if like.bytes == 2 then self.narrow[node] = like.options.dtype end
  self.by_node[node], self.owned[node] = total, BUFFER
  return total
end

--- Removes a node's total, which is complete. Returns it, and how the pass owns it.
---@param node moth.Node
---@param stays_wide boolean? a 16-bit total may come as float32, and then its own dtype is the third result
---@return any total
---@return integer? ownership
---@return string? dtype
function Totals:take(node, stays_wide)
  local total, ownership = self.by_node[node], self.owned[node]
  self.by_node[node] = nil
  if not ownership and not self.narrow[node] then return total end
  local dtype = self.narrow[node]
  self.owned[node] = nil
  if not dtype then return total, ownership end
  self.narrow[node] = nil
  if stays_wide or total:dtype() == dtype then return total, ownership, dtype end
  local rounded = total:to(dtype)
  self:discard(total, ownership, rounded)
  return rounded, ownership and BUFFER
end

return totals
