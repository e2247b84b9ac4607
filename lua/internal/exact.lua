--- Functions of Lua numbers that give the same bits everywhere, unlike `^` and those of `math` but `sqrt`, which are
--- the C library's. A trace's number is left to `^`.
local exact = {}

---@param base number
---@param exponent integer from 0
---@return number
function exact.power(base, exponent)
  if type(exponent) ~= "number" then return base ^ exponent end
  local result = 1
  while exponent > 0 do
    result, base, exponent = exponent % 2 == 1 and result * base or result, base * base, math.floor(exponent / 2)
  end
  return result
end

---@param x number
---@return number
function exact.inverse_root(x) return type(x) == "number" and 1 / math.sqrt(x) or x ^ -0.5 end

--- By its Taylor series.
---@param x number from -pi / 2 to pi / 2
---@return number
function exact.sin(x)
  local sum = 1
  for n = 22, 2, -2 do
    sum = 1 - sum * x * x / (n * (n + 1))
  end
  return x * sum
end

return exact
