--- Solvers, factorisations and FFTs in float32. Each note is a norm of the result. linalg.py is its twin.
local moth = require("moth")
local timing = require("timing")

local work = {}

--- Numbers from -0.5 to 0.5 without a pattern, the same on both sides.
---@param shape integer[]
local function noise(shape)
  local angles = moth.range(1, moth.empty(shape, { device = "meta" }):numel(), { dtype = "float64" })
  return (angles:sin() * 1e4 % 1 - 0.5):to("float32"):view(shape)
end

local function positive_definite(count, n)
  local x = noise({ count, n, n })
  return x:matmul(x:transpose(2, 3)) + moth.eye(n)
end

local function best(fn, a, b)
  local function discarding() fn(a, b) end
  return timing.best(function() moth.scope(discarding) end, 0.4)
end

--- The matrices need pivoting, so some are nearly singular, and the note is of the product with the solutions.
function work.solve(count, n, width)
  local a, b = noise({ count, n, n }), noise({ count, n, width })
  return best(moth.linalg.solve, a, b), a:matmul(moth.linalg.solve(a, b)):norm():item()
end

---@param name string
function work.unary(name, count, n)
  local a = positive_definite(count, n)
  return best(moth.linalg[name], a), moth.linalg[name](a):norm():item()
end

---@param name string
function work.fourier(name, rows, n)
  local x = noise({ rows, n })
  return best(moth.fft[name], x), moth.fft[name](x):view_as_real():abs():sum():item()
end

return work
