--- Streams of random numbers. Any random op takes one as its argument `generator`.
local errors = require("moth.internal.errors")
local native = require("moth.internal.native")
local tensor = require("moth.internal.tensor")
local core = require("moth.internal.library").namespaces.core

---@class moth.Generator
local Generator = {}

local generator = {
  --- What a random op draws from if it is given no other.
  ---@type moth.Generator
  default = native.generator(true),
}

---@return integer seed
---@return integer position
local function state_of(self, caller)
  local seed, position = native.generator_state(self)
  if not seed then errors.raise("%s: call it on a generator, with a colon", caller) end
  return seed, position
end

local metatable = getmetatable(generator.default)
metatable.__index = Generator

function metatable:__tostring()
  local seed, position = state_of(self, "tostring")
  return ("generator: seed %s, position %s"):format(errors.digits(seed), errors.digits(position))
end

---@param self moth.Generator
---@return moth.Generator
local function restart(self, seed, caller)
  errors.check(errors.is_integer(seed), caller, "the seed", "an integer", seed)
  native.generator_state(self, seed, 0)
  tensor.notify("on_unrepeatable", self, "seeds a generator; do that outside")
  return self
end

--- Restarts the default stream of random numbers.
---@param seed integer
function generator.seed(seed) restart(generator.default, seed, "seed") end

--- Makes a stream of random numbers that nothing else draws from.
---@param seed integer
---@return moth.Generator
function generator.new(seed) return restart(native.generator(false), seed, "generator") end

--- Starts the stream again.
---@param seed integer
---@return moth.Generator self
function Generator:manual_seed(seed)
  state_of(self, "manual_seed")
  return restart(self, seed, "manual_seed")
end

---@return integer
function Generator:initial_seed() return (state_of(self, "initial_seed")) end

--- The seed and the position in its stream, as a tensor, which a checkpoint can hold.
---@return moth.Tensor
function Generator:get_state() return (core.tensor({ state_of(self, "get_state") }, { dtype = "int64" })) end

--- Resumes the stream from where `get_state` was called, on this generator or another.
---@param state moth.Tensor
---@return moth.Generator self
function Generator:set_state(state)
  state_of(self, "set_state")
  local suits = tensor.is_tensor(state) and state:dtype() == "int64" and state:ndim() == 1 and state:numel() == 2
  local seed, position = unpack(suits and state:totable() or {})
  suits = errors.is_integer(seed) and position >= 0
  errors.check(suits, "set_state", "the state", "the two int64 that get_state gives", state)
  native.generator_state(self, seed, position)
  return self
end

return generator
