--- The keys and values of the tokens that a language model has read.
local moth = require("moth")

---@class text.Cache
---@field layers moth.Tensor[] each {2, batch, heads, capacity, head width}: the keys, then the values
---@field capacity integer
---@field device string
---@field length integer how many positions are filled
---@field ids integer[] the tokens at those positions, where `generate` has filled them
---@field step moth.Graph? for a model that traces the reading of one token
local Cache = {}

---@param layers integer
---@param shape integer[] of each layer's memory
---@param like moth.Tensor for the dtype and the device
---@param positions integer the most that the model has
---@return text.Cache
function Cache.new(layers, shape, like, positions)
  local self = { layers = {}, capacity = shape[4], device = like:device(), length = 0, ids = {} }
  if self.capacity > positions then
    error(("the text needs %d positions, but the model has %d"):format(self.capacity, positions), 0)
  end
  for i = 1, layers do
    self.layers[i] = moth.empty(shape, { dtype = like:dtype(), device = self.device })
  end
  return setmetatable(self, { __index = Cache })
end

--- Where `count` more tokens go. A model adds them to `length` when it has read them.
---@param count integer
---@return moth.Tensor positions from 1
---@return moth.Tensor? mask the positions that each may see, unless that is all
function Cache:next_positions(count)
  local options = { device = self.device }
  local positions = moth.range(1, count, options) + self.length
  return positions, count > 1 and moth.range(1, self.length + count, options):le(positions:unsqueeze(2)) or nil
end

--- A layer's memory, whose last `count` positions are for new tokens.
---@param layer integer
---@param count integer
---@return moth.Tensor
function Cache:memory(layer, count) return (self.layers[layer]:narrow(4, 1, self.length + count)) end

return Cache
