--- The loop of the recurrent layers, and its derivative. PyTorch has only whole layers, which their own spec compares.
local input = require("moth.testing.input")

local function small(...) return input.between(-1, 1, ...) end

--- A weight that keeps the errors of one step from growing in the next.
local function faint(...) return input.between(-0.1, 0.1, ...) end

return {
  {
    ops = "recurrence",
    dtypes = input.FLOATS,
    pytorch = false,
    large = function(n)
      local batch = math.min(math.floor(n / 110) + 1, 150)
      return { { small(8, batch, 33), small(batch, 11), nil, faint(33, 11), small(33), "gru" } }
    end,
    { small(3, 2, 8), small(2, 2), small(2, 2), small(8, 2), small(8), "lstm" },
    { small(3, 2, 6), small(2, 2), nil, small(6, 2), small(6), "gru" },
    { small(2, 2, 3), small(2, 3), nil, small(3, 3), nil, "tanh" },
    { small(1, 1, 3), small(1, 3), nil, small(3, 3), small(3), "relu" },
    { small(2, 0, 4), small(0, 1), small(0, 1), small(4, 1), nil, "lstm" },
  },
  {
    ops = "recurrence_backward",
    dtypes = input.FLOATS,
    pytorch = false,
    gradient = "rough",
    { small(3, 2, 2), small(2, 2), small(3, 2, 2), small(3, 5, 2, 2), small(2, 2), small(2, 2), small(8, 2), "lstm" },
    { small(3, 2, 2), nil, small(3, 2, 2), small(3, 4, 2, 2), small(2, 2), nil, small(6, 2), "gru" },
    { small(2, 1, 3), nil, small(2, 1, 3), small(2, 0, 1, 3), small(1, 3), nil, small(3, 3), "tanh" },
    { small(2, 1, 3), nil, small(2, 1, 3), small(2, 0, 1, 3), small(1, 3), nil, small(3, 3), "relu" },
  },
}
