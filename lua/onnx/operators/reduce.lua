--- Reductions, and the other operators that work along an axis.
local common = require("moth.builtins.support.common")
local entries = require("moth.internal.entries")
local known = require("moth.onnx.known")
local moth = require("moth")
local size_math = require("moth.builtins.support.size_math")
local support = require("moth.onnx.operators.support")

local dim_of, narrowed, widened = support.dim, common.narrowed, common.widened

jit.off(true, true)

local operators = {} ---@type table<string, moth.onnx.Operator>

--- `amax` or `amin`, which over no elements gives the end of the dtype's range.
local function extreme(op, side)
  return function(x, dims, keep)
    if not support.is_empty(x) then return moth[op](x, dims, keep) end
    return moth.full_like(
      x:sum(dims, keep),
      (support.LIMITS[x:dtype()] or { -math.huge, math.huge })[side],
      { dtype = x:dtype() }
    )
  end
end

local function real(x) return x:is_floating_point() and widened(x) or x:to("float64") end

--- For each, its function of `(x, dims, keepdim)`, and how it combines two known items.
local REDUCTIONS = {
  L1 = { function(x, ...) return x:abs():sum(...) end },
  L2 = { function(x, ...) return real(x):norm(2, ...) end },
  LogSum = { function(x, ...) return real(x):sum(...):log() end },
  LogSumExp = { function(x, ...) return real(x):logsumexp(...) end },
  Max = { extreme("amax", 1), size_math.max },
  Mean = { function(x, ...) return (x:is_floating_point() and x or real(x)):mean(...) end },
  Min = { extreme("amin", 2), size_math.min },
  Prod = { moth.prod, function(a, b) return a * b end },
  Sum = { moth.sum, function(a, b) return a + b end },
  SumSquare = { function(x, ...) return widened(x):square():sum(...) end },
}

for name, reduction in entries(REDUCTIONS) do
  local reduce, combine = unpack(reduction)
  local function compute(run, a, x, axes)
    local keep, is_all = a.keepdims ~= 0, not (axes and axes[1])
    local is_none = is_all and a.noop_with_empty_axes ~= 0
    if combine and known.is(x) and x:ndim() == 1 and x.items[1] and not is_none then
      local total = x:select(1, 1)
      for i = 2, x:numel() do
        total = total and known.map(combine, x.type, total, x:select(1, i))
      end
      if total and support.dims(axes, 1) then return keep and total:unsqueeze(1) or total end
    end
    x = run:tensor(x)
    if is_none or x:ndim() == 0 then return narrowed(reduce(x:unsqueeze(1), { 1 }, false), x:dtype()) end
    return narrowed(reduce(x, support.dims(not is_all and axes or nil, x:ndim()), keep), x:dtype())
  end
  operators["Reduce" .. name] =
    { "@ x:any axes:list? | keepdims=1 noop_with_empty_axes=0", compute, folds = combine ~= nil }
end

for name, op in entries({ ArgMax = "argmax", ArgMin = "argmin" }) do
  local function compute(a, x)
    local dim, keep = dim_of(a.axis, x:ndim()), a.keepdims ~= 0
    if a.select_last_index == 0 then return moth[op](x, dim, keep) - 1 end
    return x:size(dim) - moth[op](x:flip(dim), dim, keep)
  end
  operators[name] = { "x | axis=0 keepdims=1 select_last_index=0", compute }
end

for name, rule in entries({ CumSum = { "cumsum", 0 }, CumProd = { "cumprod", 1 } }) do
  local function compute(a, x, axis)
    local dim, dtype = dim_of(axis, x:ndim()), x:dtype()
    x = a.reverse ~= 0 and x:flip(dim) or x
    if a.exclusive ~= 0 and not support.is_empty(x) then
      x = moth.cat({ moth.full_like(x:narrow(dim, 1, 1), rule[2]), x:narrow(dim, 1, x:size(dim) - 1) }, dim)
    end
    x = narrowed(moth[rule[1]](x, dim), dtype)
    return a.reverse ~= 0 and x:flip(dim) or x
  end
  operators[name] = { "x axis:number | exclusive=0 reverse=0", compute }
end

operators.LogCumSumExp = { "x | axis=0", function(a, x) return x:logcumsumexp(dim_of(a.axis, x:ndim())) end }

local function hardmax(x, dim) return moth.zeros_like(x):scatter(dim, x:argmax(dim, true), 1) end

--- Before opset 13, these work over all dimensions from the axis on.
for name, op in entries({ Softmax = moth.softmax, LogSoftmax = moth.log_softmax, Hardmax = hardmax }) do
  local function compute(a, x)
    local is_old = (a.opset or 13) < 13
    local dim = dim_of(a.axis or is_old and 1 or -1, x:ndim())
    if not is_old or dim == x:ndim() then return op(x, dim) end
    return op(x:flatten(dim), dim):reshape(x:shape())
  end
  operators[name] = { "x | axis?", compute }
end

operators.TopK = {
  "x k:number | axis=-1 largest=1 sorted=1",
  function(a, x, k)
    local values, indices = x:topk(k, dim_of(a.axis, x:ndim()), a.largest ~= 0)
    return values, indices - 1
  end,
}

operators.Unique = {
  "x | axis? sorted=1",
  function(a, x)
    local dim = a.axis and dim_of(a.axis, x:ndim())
    local values, inverse, counts = (dim and x or x:flatten()):unique(true, true, true, dim)
    local positions = support.iota(inverse:numel(), x)
    local firsts = moth.zeros_like(counts):scatter_reduce(1, inverse, positions, "amin", { include_self = false })
    if a.sorted ~= 0 then return values, firsts, inverse - 1, counts end
    local order = firsts:argsort()
    return values:index_select(dim or 1, order), firsts[order], order:argsort()[inverse] - 1, counts[order]
  end,
}

return operators
