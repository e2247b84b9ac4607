--- The recurrent layers and their cells, on the op `recurrence`.
local errors = require("moth.internal.errors")
local layer = require("moth.nn.layer")
local moth = require("moth")
local tensor = require("moth.internal.tensor")
local tree = require("moth.nn.tree")

local COUNT, FLAG, shape_of = layer.COUNT, layer.FLAG, tensor.example_shape
local GATES = { tanh = 1, relu = 1, gru = 3, lstm = 4 }

--- Makes the parameters of one layer and direction, uniform within 1 / sqrt(hidden_size).
---@param self moth.nn.Module
---@param cell string
---@param suffix string of their names
---@param features integer of the input
---@param place table
local function add_weights(self, cell, suffix, features, place)
  local size = self.hidden_size
  local function uniform(columns)
    return layer.Parameter(moth.rand({ GATES[cell] * size, columns }, place):mul_(2):sub_(1):div_(math.sqrt(size)))
  end
  self["weight_ih" .. suffix] = uniform(features)
  self["weight_hh" .. suffix] = uniform(size)
  for _, name in ipairs({ "bias_ih" .. suffix, "bias_hh" .. suffix }) do
    self[name] = self.bias and uniform() or nil
    tree.declare(self, name, "parameter")
  end
end

--- Runs one layer in one direction, on steps x batch x features. Returns each step's h, and the last c.
---@param self moth.nn.Module
---@param cell string
---@param suffix string
---@param x moth.Tensor
---@param h moth.Tensor? zeros by default
---@param c moth.Tensor?
---@return moth.Tensor, moth.Tensor, moth.Tensor
local function run(self, cell, suffix, x, h, c)
  local inputs = x:linear(self["weight_ih" .. suffix], self["bias_ih" .. suffix])
  if not h then
    h = moth.zeros({ x:size(2), self.hidden_size }, { dtype = inputs:dtype(), device = inputs:device() })
    c = cell == "lstm" and h or nil
  end
  return inputs:recurrence(h, c, self["weight_hh" .. suffix], self["bias_hh" .. suffix], cell)
end

--- Checks an input, which has `ndim` dimensions with a batch. Returns whether it has one.
---@param self moth.nn.Module
---@param x any
---@param ndim integer
---@return boolean is_batched
local function check_input(self, x, ndim)
  errors.check(moth.is_tensor(x), self._name, "the input", "a tensor", x)
  local shape = shape_of(x)
  if #shape ~= ndim and #shape ~= ndim - 1 or shape[#shape] ~= self.input_size then
    local wanted = "%s: the input must have %d or %d dimensions, the last of size %d, got {%s}"
    errors.raise(wanted, self._name, ndim - 1, ndim, self.input_size, table.concat(shape, ", "))
  end
  return #shape == ndim
end

--- Checks a state, which may be nil, and returns its h and c with a batch.
---@param self moth.nn.Module
---@param cell string
---@param state any
---@param shape integer[] of h, with a batch
---@param is_batched boolean
---@return moth.Tensor?, moth.Tensor?
local function opened(self, cell, state, shape, is_batched)
  if state == nil then return nil, nil end
  if not is_batched then table.remove(shape, #shape - 1) end
  local function checked(t, name)
    errors.check(moth.is_tensor(t), self._name, name, "a tensor", t)
    local wanted, got = table.concat(shape, ", "), table.concat(shape_of(t), ", ")
    if got ~= wanted then errors.raise("%s: %s must have the shape {%s}, got {%s}", self._name, name, wanted, got) end
    return is_batched and t or t:unsqueeze(-2)
  end
  if cell ~= "lstm" then return checked(state, "the state"), nil end
  errors.check(errors.is_table(state), self._name, "the state", "a list { h, c }", state)
  return checked(state[1], "h"), checked(state[2], "c")
end

local function build_cell(self, cell, place) add_weights(self, cell, "", self.input_size, place) end

--- One step. An LSTM's cell returns h and c, and the others h.
local function step(self, cell, x, state)
  local is_batched = check_input(self, x, 2)
  local h, c = opened(self, cell, state, { is_batched and shape_of(x)[1] or 1, self.hidden_size }, is_batched)
  h, c = run(self, cell, "", (is_batched and x or x:unsqueeze(1)):unsqueeze(1), h, c)
  h = h:squeeze(is_batched and 1 or { 1, 2 })
  if cell == "lstm" then return h, is_batched and c or c:squeeze(1) end
  return h
end

local function directions_of(self) return self.bidirectional and 2 or 1 end

local function suffix_of(depth, direction) return "_l" .. depth - 1 .. (direction == 2 and "_reverse" or "") end

local function build_layers(self, cell, place)
  for depth = 1, self.num_layers do
    local features = depth == 1 and self.input_size or directions_of(self) * self.hidden_size
    for direction = 1, directions_of(self) do
      add_weights(self, cell, suffix_of(depth, direction), features, place)
    end
  end
end

--- A whole sequence. Returns the last layer's h at each step, and the final state.
local function sequence(self, cell, x, state)
  local is_batched, directions = check_input(self, x, 3), directions_of(self)
  x = not is_batched and x:unsqueeze(2) or self.batch_first and x:transpose(1, 2):contiguous() or x
  local steps, batch = unpack(shape_of(x))
  if steps == 0 then errors.raise("%s: the sequence must have at least one step", self._name) end
  local h, c = opened(self, cell, state, { self.num_layers * directions, batch, self.hidden_size }, is_batched)
  local last_h, last_c = {}, {}
  for depth = 1, self.num_layers do
    local outputs = {}
    if depth > 1 and self.training and self.dropout > 0 then x = x:dropout(self.dropout) end
    for direction = 1, directions do
      local i, suffix = #last_h + 1, suffix_of(depth, direction)
      local output, memory = run(self, cell, suffix, direction == 2 and x:flip(1) or x, h and h[i], c and c[i])
      outputs[direction], last_h[i], last_c[i] = direction == 2 and output:flip(1) or output, output[-1], memory
    end
    x = outputs[2] and moth.cat(outputs, 3) or outputs[1]
  end
  local function closed(list) return is_batched and moth.stack(list) or moth.cat(list) end
  x = not is_batched and x:squeeze(2) or self.batch_first and x:transpose(1, 2) or x
  return x, cell == "lstm" and { closed(last_h), closed(last_c) } or closed(last_h)
end

---@param name string
---@param cell string? by default the module's `nonlinearity`, which is then its fourth argument
---@param options moth.nn.Argument[] the arguments after the two sizes
---@param build function
---@param forward function
---@return moth.nn.Module
local function define(name, cell, options, build, forward)
  local signature = { { "input_size", COUNT }, { "hidden_size", COUNT }, unpack(options) }
  if not cell then table.insert(signature, 4, { "nonlinearity", layer.one_of("tanh", "relu"), "tanh" }) end
  local class = layer.define(
    name,
    signature,
    forward,
    function(self, place) build(self, cell or self.nonlinearity, place) end
  )
  function class.forward(self, x, state)
    tree.check_self(self, "forward")
    return forward(self, cell or self.nonlinearity, x, state)
  end
  return class
end

local OF_CELLS = { { "bias", FLAG, true } }
local OF_LAYERS = {
  { "num_layers", layer.DEPTH, 1 },
  { "bias", FLAG, true },
  { "batch_first", FLAG, false },
  { "dropout", layer.FRACTION, 0 },
  { "bidirectional", FLAG, false },
}

return {
  RNN = define("RNN", nil, OF_LAYERS, build_layers, sequence),
  LSTM = define("LSTM", "lstm", OF_LAYERS, build_layers, sequence),
  GRU = define("GRU", "gru", OF_LAYERS, build_layers, sequence),
  RNNCell = define("RNNCell", nil, OF_CELLS, build_cell, step),
  LSTMCell = define("LSTMCell", "lstm", OF_CELLS, build_cell, step),
  GRUCell = define("GRUCell", "gru", OF_CELLS, build_cell, step),
}
