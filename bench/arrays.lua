--- Single ops on large tensors of float32. arrays.py is its twin.
local moth = require("moth")
local timing = require("timing")

local SECONDS = 0.25
local WEIGHT_BYTES = 128e6 -- more than a processor's cache holds

local work = {}

--- A scope frees each result at once, as Python's reference counts do.
---@param fn function
---@return number
local function best(fn, a, b, c)
  local function discarding() fn(a, b, c) end
  return timing.best(function() moth.scope(discarding) end, SECONDS)
end

--- From -4 to 4, and quicker to make than one of random numbers.
---@param rows integer
---@param columns integer
local function matrix(rows, columns) return moth.rand({ rows, 1 }) * 4 - moth.rand({ columns }) * 4 end

local SQUARE = {
  add = function(x, y) return x + y end,
  exp = function(x) return x:exp() end,
  tanh = function(x) return x:tanh() end,
  sum = function(x) return x:sum() end,
  sum_first = function(x) return x:sum(1) end,
  softmax = function(x) return x:softmax(-1) end,
  layer_norm = function(x, _, row) return x:layer_norm(row:shape(), row, row) end,
  amax = function(x) return x:amax(2) end,
  argmax = function(x) return x:argmax(2) end,
  randn = function(x) return x:randn_like() end,
  transpose = function(x) return x:t():contiguous() end,
}

---@param op string
---@param size integer
function work.square(op, size) return best(SQUARE[op], matrix(size, size), matrix(size, size), moth.rand({ size })) end

---@param points integer
function work.translate(points) return best(moth.add, matrix(points, 3), moth.rand({ 3 })) end

function work.matmul(m, k, n) return best(moth.matmul, matrix(m, k), matrix(k, n)) end

--- Products of pairs of small square matrices, as in skinning.
---@param count integer
---@param size integer
function work.stacks(count, size)
  return best(moth.matmul, moth.rand({ count, size, size }), moth.rand({ count, size, size }))
end

--- A product with weights that come from memory, as a large model's do.
function work.weights(m, k, n, transposed)
  local x, layers = matrix(m, k), {}
  for i = 1, math.ceil(WEIGHT_BYTES / (4 * k * n)) do
    layers[i] = transposed and matrix(n, k):t() or matrix(k, n)
  end
  return best(function()
    for _, weight in ipairs(layers) do
      x:matmul(weight)
    end
  end) / #layers
end

return work
