--- **Intrinsics** are the nodes of a graph that call no op: they compute with numbers and sizes, and check what a trace
--- has assumed. Each has the fields of an op that a graph reads. replay.lua and src/graph/intrinsics.c run them.
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local native = require("moth.internal.native")

jit.off(true, true)

---@class moth.Intrinsic: moth.Op
---@field is_intrinsic true
---@field calculate (fun(a: number, b: number): number)? of one that takes and gives numbers

---@type table<string, moth.Intrinsic>
local intrinsics = {}

---@param name string
---@param parameters string their names
---@param returns string? the kind of the result; without one, it is a check, which must always run
local function define(name, parameters, returns)
  local args = {}
  for parameter in parameters:gmatch("%S+") do
    args[#args + 1] = { name = parameter }
  end
  local op = { name = name, full_name = "@" .. name, is_intrinsic = true, args = args, tags = {}, returned_args = {} }
  op.returns = { returns and { kind = returns } }
  intrinsics[name] = op --[[@as moth.Intrinsic]]
end

local UNARY = {
  neg = function(a) return -a end,
  floor = function(a) return math.floor(a) end,
  whole = function(a) return a % 1 == 0 and math.abs(a) <= 2 ^ 53 and 1 or 0 end,
}

local NOT_DETERMINISTIC =
  "cannot run in a deterministic context, as it is the C library's pow; multiply, or use a tensor"

local BINARY = {
  add = function(a, b) return a + b end,
  sub = function(a, b) return a - b end,
  mul = function(a, b) return a * b end,
  div = function(a, b) return a / b end,
  mod = function(a, b) return a % b end,
  pow = function(a, b)
    if native.is_deterministic() then errors.raise("graph: ^ on a number %s", NOT_DETERMINISTIC) end
    return a ^ b
  end,
  eq = function(a, b) return a == b and 1 or 0 end,
  lt = function(a, b) return a < b and 1 or 0 end,
  le = function(a, b) return a <= b and 1 or 0 end,
  max = function(a, b) return a > b and a or b end,
  min = function(a, b) return a < b and a or b end,
}

for parameters, functions in entries({ a = UNARY, ["a b"] = BINARY }) do
  for name, calculate in entries(functions) do
    define(name, parameters, "Scalar")
    intrinsics[name].calculate = calculate
  end
end

define("check", "number expected message")
define("check_shape", "x shape message")
define("size", "x dim", "Scalar")
define("stride", "x dim", "Scalar")
define("offset", "view base", "Scalar")
define("blank", "shape dtype", "Tensor")
define("infer", "op args", "Tensor")

return intrinsics
