--- Further forms of primitives. As composites, they need no more of a backend, and cost the plain form nothing.
local common = require("moth.builtins.common")
local errors = require("moth.internal.errors")
local library = require("moth.internal.library")
local moth = require("moth")

jit.off(true, true) -- each caller would take a copy of a composite into the trace cache, and gain little

local raise = errors.raise

--- Whether `a` and `b` promote to an integer dtype, or to bool.
local function are_integers(a, b)
  local function is_integer(x)
    if moth.is_tensor(x) then return not x:is_floating_point() end
    return type(x) == "boolean" or errors.is_integer(x)
  end
  return (moth.is_tensor(a) or moth.is_tensor(b)) and is_integer(a) and is_integer(b)
end

local function div(a, b, mode)
  if mode == "floor" then return moth.floor_divide(a, b) end
  errors.check(mode == "trunc", "div", "rounding_mode", '"trunc" or "floor"', mode)
  if not are_integers(a, b) then return moth.div(a, b):trunc() end
  local floored = moth.floor_divide(a, b) -- a float would round a large integer
  return floored + floored:lt(0):logical_and(moth.remainder(a, b))
end

local function div_in_place(a, b, mode)
  if mode == "floor" then return a:floor_divide_(b) end
  errors.check(mode == "trunc", "div_", "rounding_mode", '"trunc" or "floor"', mode)
  return are_integers(a, b) and a:copy_(div(a, b, mode)) or a:div_(b):trunc_()
end

local function round(x, decimals)
  common.check_float(x)
  local wide, scale = common.widened(x), 10 ^ math.abs(decimals)
  local rounded = decimals < 0 and (wide / scale):round() * scale or (wide * scale):round() / scale
  return common.narrowed(rounded, x:dtype())
end

local function scaled(source, alpha)
  if not source:is_floating_point() and alpha % 1 ~= 0 then
    raise("alpha must be an integer for %s, got %g", source:dtype(), alpha)
  end
  return alpha == 1 and source or common.narrowed(source * alpha, source:dtype())
end

local function index_add(x, dim, index, source, alpha) return x:index_add(dim, index, scaled(source, alpha)) end

local function index_add_(x, dim, index, source, alpha) return x:index_add_(dim, index, scaled(source, alpha)) end

local function one_hot(x)
  if x:numel() == 0 then raise("an empty tensor does not tell how many classes there are; pass num_classes") end
  return x:one_hot(math.max(tonumber(x:to("int64"):amax():item()), 1))
end

local POINTWISE = { pointwise = true }
local ADDED = "x, dim dim, Tensor index, Tensor source, *, float alpha) -> "

library.define_builtins({
  { "div.mode(Tensor|Scalar a, Tensor|Scalar b, *, str rounding_mode) -> Tensor", div, tags = POINTWISE },
  { "div_.mode(Tensor(a!) a, Tensor|Scalar b, *, str rounding_mode) -> Tensor(a!)", div_in_place, tags = POINTWISE },
  { "round.decimals(Tensor x, *, int decimals) -> Tensor", round, tags = POINTWISE },
  {
    "round_.decimals(Tensor(a!) x, *, int decimals) -> Tensor(a!)",
    function(x, decimals) return x:copy_(round(x, decimals)) end,
    tags = POINTWISE,
  },
  { "max.other(Tensor x, Tensor other) -> Tensor", function(x, other) return x:maximum(other) end },
  { "min.other(Tensor x, Tensor other) -> Tensor", function(x, other) return x:minimum(other) end },
  { "index_add.alpha(Tensor " .. ADDED .. "Tensor", index_add },
  { "index_add_.alpha(Tensor(a!) " .. ADDED .. "Tensor(a!)", index_add_ },
  { "one_hot.inferred(Tensor x) -> Tensor", one_hot, tags = { data_dependent = true } },
})
