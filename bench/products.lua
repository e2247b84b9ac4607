--- Linear layers in each precision. products.py is its twin. The note of each is the mean magnitude of its result.
local moth = require("moth")
local quantized = require("moth.wrappers.quantized")
local timing = require("timing")

local SECONDS = 0.4
local BITS = { q8 = 8, q4 = 4 }

local work = {}

--- From -0.5 to 0.5, and the same in both twins.
---@param rows integer
---@param columns integer
local function matrix(rows, columns)
  local steps = moth.range(1, rows * columns, { dtype = "int64" })
  return ((steps * steps % 1009):to("float32") / 1009 - 0.5):view({ rows, columns })
end

---@param fn fun(): moth.Tensor
---@return number, number
local function timed(fn)
  local function discarding() fn() end
  return timing.best(function() moth.scope(discarding) end, SECONDS), fn():to("float32"):abs():mean():item()
end

---@param kind string a dtype, or "q8" or "q4" for quantised weights with a float32 input
function work.linear(kind, m, k, n)
  local x, weight = matrix(m, k), matrix(n, k)
  if BITS[kind] then
    weight = quantized:from(weight, { bits = BITS[kind] })
  else
    x, weight = x:to(kind), weight:to(kind)
  end
  return timed(function() return x:linear(weight) end)
end

function work.convert(from, to, rows)
  local x = matrix(rows, rows):to(from)
  return timed(function() return x:to(to) end)
end

--- The gradients of a float32 network of three square layers.
---@param dtype string float32, or that of autocast
function work.training(dtype, batch, width)
  local x, weights = matrix(batch, width), {}
  for i = 1, 3 do
    weights[i] = (matrix(width, width) / 8):requires_grad_()
  end
  local function loss()
    local y = x
    for _, weight in ipairs(weights) do
      weight.grad = nil
      y = y:linear(weight):relu()
    end
    return y:sum()
  end
  local autocast = dtype ~= "float32" and require("moth.modes.autocast")({ dtype = dtype })
  return timed(function()
    local total = autocast and moth.with(autocast, loss) or loss()
    total:backward()
    return weights[1].grad
  end)
end

return work
