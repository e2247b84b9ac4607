--- Scans, order statistics and rearrangements where the matrix does not reach: corners, other transforms and errors.
local helpers = require("spec.support.helpers")
local moth = require("moth")
local named = require("moth.wrappers.named")
local nested = require("moth.wrappers.nested")

local close, ints, raises = helpers.close, helpers.ints, helpers.raises
local INF, NAN = math.huge, 0 / 0

local function doubles(values) return moth.tensor(values, { dtype = "float64" }) end

local function slopes(fn, x)
  return (moth.grad(function(t) return fn(t):sum() end)(x))
end

describe("a scan", function()
  it("cumprod has its second derivatives at zeros", function()
    -- The sum is a + ab + abc.
    local curvature = moth.hessian(function(x) return x:cumprod(1):sum() end)(doubles({ 0, 0, 3 }))
    close({ { 0, 4, 0 }, { 4, 0, 0 }, { 0, 0, 0 } }, curvature, 0)
  end)

  it("logcumsumexp has a finite gradient over any range, and after -inf", function()
    close({ 0, 1, 1.5, 0.5 }, slopes(function(x) return x:logcumsumexp(1) end, doubles({ -INF, -2000, 2000, 2000 })))
  end)

  it("goes on from one block of a long line to the next", function()
    local steps = moth.range(1, 3000, { dtype = "float64" })
    close(steps:log(), steps:zeros_like():logcumsumexp(1), 1e-12)
    close(1.001 ^ steps, steps:full_like(1.001):cumprod(1), 1e-12)
    close(steps:flip(1), slopes(function(x) return x:cumprod(1) end, steps:ones_like()), 0)
  end)
end)

describe("an order statistic", function()
  it("median gives one value without a dimension, and ties share its gradient", function()
    assert.equal(1, select("#", doubles({ 1, 2 }):median()))
    close({ 0.5, 0, 0.5, 0 }, slopes(moth.median, doubles({ 2, 1, 2, 3 })), 0)
  end)

  it(
    "searchsorted finds a number before the NaNs that end a sequence",
    function() close({ 1, 2, 2, 5 }, doubles({ 1, NAN, NAN, NAN }):searchsorted(doubles({ 0, 2, INF, NAN })), 0) end
  )

  it("unique gives the values alone, unless more is asked for", function()
    local x = ints({ 7, 3, 7 })
    assert.equal(1, select("#", x:unique()))
    close({ { 3, 7 }, { 1, 2 } }, { x:unique({ return_counts = true }) }, 0)
    close({ { 3, 7 }, { 2, 1, 2 }, { 1, 2 } }, { x:unique(true, true, true) }, 0)
  end)

  it("says what is wrong", function()
    local x = moth.ones({ 2, 3 })
    raises(function() ints({}):median() end, "median: dimension 1 of 0 is empty")
    raises(function() x:quantile(1.5) end, "quantile: each q must be from 0 to 1")
    raises(function() x:quantile(0.5, { interpolation = "cubic" }) end, "quantile: interpolation must be", "cubic")
    raises(function() x:searchsorted(moth.ones({ 3, 1 })) end, "searchsorted: needs one sorted vector", "2x3 and 3x1")
    raises(function() x[1]:searchsorted(1, { right = true, side = "left" }) end, "searchsorted: side must be")
    raises(function() ints({ 0, 1 }):bincount() end, "bincount: it counts the values from 1")
    raises(function() doubles({ 1, INF }):histc() end, "histc: the range of the elements is not finite")
    raises(function() x:histc(3, 2, 1) end, "histc: needs finite bounds")
  end)
end)

describe("a rearrangement", function()
  it("unfold, movedim and unflatten are views, also of a strided tensor", function()
    local x = moth.zeros({ 4, 2 })
    x:t():unfold(2, 2, 2):select(3, 1):add_(1)
    x:movedim(1, 2):unflatten(2, { 2, -1 }):select(2, 2):add_(10)
    close({ { 1, 1 }, { 0, 0 }, { 11, 11 }, { 10, 10 } }, x, 0)
  end)

  it("pad keeps its mode among fused ops", function()
    local function padded(x, mode) return (x * 2):pad({ 2, 1 }, mode) + 1 end
    local x, compiled = moth.range(1, 2 ^ 14, { dtype = "float32" }):view({ 4, -1 }), moth.compile(padded)
    for _, mode in ipairs({ "constant", "reflect", "replicate", "circular", "constant" }) do
      assert.is_true(compiled(x, mode):equal(padded(x, mode)), mode)
    end
  end)

  it("scatter_reduce has its second derivatives at zeros", function()
    local function product(x) return doubles({ 2 }):scatter_reduce(1, ints({ 1, 1, 1 }), x, "prod"):sum() end
    close({ { 0, 6, 0 }, { 6, 0, 0 }, { 0, 0, 0 } }, moth.hessian(product)(doubles({ 0, 0, 3 })), 0)
  end)

  it("says what is wrong", function()
    local x = moth.ones({ 2, 3 })
    raises(
      function() x:pad({ 3, 0 }, "reflect") end,
      'pad: dimension 2 of 2x3 is too short to pad by 3 in the mode "reflect"'
    )
    raises(function() x:slice(2, 4):pad({ 1, 0 }, "circular") end, "pad: dimension 2 of 2x0 is too short")
    raises(function() x:pad({ 1, 0 }, "replicate", 2) end, 'pad: only the mode "constant" takes a value')
    raises(function() x:unfold(2, 4, 1) end, "unfold: a window of 4 does not fit a dimension of size 3")
    raises(function() x:unflatten(2, { 2, -1 }) end, "unflatten: cannot split a size of 3 into {2, -1}")
    raises(function() x:movedim({ 1, 2 }, { 1, 1 }) end, "movedim: dimension 1 is given twice")
    raises(function() x:repeat_interleave(ints({ 1, -1 }), 1) end, "repeat_interleave: a count cannot be negative")
    raises(function() x:repeat_interleave(ints({ 1, 1 }), 2) end, "repeat_interleave: needs one count or 3")
    raises(function() x:tensordot(x, 1) end, "tensordot: dimension 2 of 2x3 does not match dimension 1 of 2x3")
    raises(function() x:tensordot(x, { 1, 2 }) end, "tensordot: dims must be a count, or two lists")
    raises(function() x:index_copy(1, ints({ 1 }), x) end, "index_copy", "the source must be 1x3, got 2x3")
    raises(function() x:masked_scatter(x:gt(0), x[1]) end, "the mask selects more elements than the source has")
    raises(function() x[1]:scatter_reduce(1, ints({ 4 }), x[1], "amax") end, "scatter_reduce: index 4 is out of range")
    raises(function() x[1]:scatter_reduce(1, ints({ 1 }), x[1], "max") end, "scatter_reduce: reduce must be")
    raises(
      function() x:unsqueeze(1):pixel_unshuffle(2) end,
      "pixel_unshuffle: 1x2x3 does not divide into blocks of 2x2"
    )
  end)
end)

describe("under a wrapper", function()
  it("an op takes its list of dimensions by name", function()
    close({ 1, 0 }, moth.vmap(function(x) return x:count_nonzero({ dim = 1 }) end)(ints({ { 0, 2 }, { 0, 0 } })), 0)
  end)

  it("names follow their dimensions", function()
    local x = named:wrap(moth.ones({ 2, 4 }), { names = { "N", "C" } })
    for _, case in ipairs({
      { x:movedim("C", 1), "C", "N" },
      { x:unfold("C", 2, 2), "N", "C", false },
      { moth.unflatten(x, "C", { 2, 2 }), "N", false, false },
      { x:median("C"), "N" },
      { x:quantile(doubles({ 0.5 }), "N"), false, "C" },
      { x:count_nonzero("N"), "C" },
      { x:diag_embed(0, 1, 3), false, "N", false },
      { x:repeat_interleave(2, "C"), "N", "C" },
      { x:glu("C"), "N", "C" },
      { x:histc(2), false },
    }) do
      assert.same({ unpack(case, 2) }, case[1].names)
    end
  end)

  it("the rows of a nested tensor give what each gives alone", function()
    moth.seed(1)
    local rows = { moth.randn({ 3, 4 }), moth.randn({ 1, 4 }) }
    for _, fn in ipairs({
      function(x) return x:cumprod(-2) end,
      function(x) return x:logcumsumexp(-2) end,
      function(x) return (x:cummin(-2)) end,
      function(x) return x:relu():count_nonzero(-2) end,
      function(x) return (x:median(-1)) end,
      function(x) return x:unfold(-1, 2, 1) end,
      function(x) return x:unflatten(-1, { 2, 2 }) end,
      function(x) return x:repeat_interleave(2, -1) end,
      function(x) return x:pad({ 1, 2 }, "reflect") end,
      function(x) return x:diff():prelu(moth.tensor(0.5)):mish() end,
    }) do
      close(moth.map(rows, fn), fn(nested:from(rows)):unbind())
    end
    close(moth.cat(rows):histc(3), nested:from(rows):histc(3), 0)
    close(moth.cat(rows):median(), nested:from(rows):median(), 0)
  end)
end)
