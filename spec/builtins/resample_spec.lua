--- What the samples of interpolate, grid_sample and affine_grid do not show.
local helpers = require("spec.support.helpers")
local moth = require("moth")

local close, raises, T = helpers.close, helpers.raises, moth.tensor
local INF, NAN = math.huge, 0 / 0

local function ones(...) return moth.ones({ ... }) end

describe("interpolate", function()
  it("copies an input that keeps its size", function()
    local x = T({ { { 1, INF, 2 } } })
    local y = x:interpolate(3, { mode = "linear" })
    close(x, y, 0)
    assert.is_false(y:shares_storage(x))
  end)

  it("gives the same when its taps are fused, and the same gradient", function()
    moth.seed(1)
    local x, grid = moth.randn({ 64, 4, 9, 9 }), moth.randn({ 64, 12, 12, 2 })
    for _, fn in ipairs({
      function(t) return t:interpolate({ 20, 30 }, { mode = "bicubic" }) end,
      function(t) return t:grid_sample(grid:narrow(1, 1, t:size(1))) end,
    }) do
      local whole, part = x:clone():requires_grad_(), x:narrow(1, 1, 1):clone():requires_grad_()
      local large, small = fn(whole), fn(part);
      (large:square():sum() + small:square():sum()):backward()
      close({ small[1], part.grad[1] }, { large[1], whole.grad[1] }, 1e-4)
    end
  end)

  it("refuses bad arguments", function()
    local x = ones(1, 1, 2, 2)
    raises(function() x:interpolate() end, "resample_spec.lua", "interpolate: needs either size or scale_factor")
    raises(function() x:interpolate(2, 2) end, "either size or scale_factor")
    raises(function() x:interpolate({ 2, 2, 2 }) end, "for 2 dimensions, got 3")
    for _, factor in ipairs({ 0.25, -1, NAN, INF }) do
      raises(function() x:interpolate(nil, factor) end, "cannot resize 1x1x2x2")
    end
    raises(function() x:interpolate(3, { mode = "cubic" }) end, "mode must be", '"cubic"')
    raises(function() x:interpolate(3, { mode = "linear" }) end, '"linear" needs 3 dimensions')
    raises(function() x:interpolate(3, { align_corners = true }) end, '"nearest" takes no align_corners')
    raises(function() x:interpolate(3, { antialias = true }) end, "antialias needs")
    raises(function() x:interpolate(3, { recompute_scale_factor = true }) end, "needs scale_factor")
    raises(function() x:to("uint8"):interpolate(3, { mode = "bilinear" }) end, "float dtype, got uint8")
    raises(function() ones(2, 2):interpolate(3) end, "{batch, channels} and 1 to 3 sizes")
    raises(function() ones(1, 1, 0):interpolate(3) end, "above 0, got 1x1x0")
  end)
end)

describe("grid_sample", function()
  it("undoes the identity's affine_grid", function()
    local x, identity = moth.range(1, 12):view({ 1, 1, 3, 4 }):to("float32"), moth.eye(2, 3):unsqueeze(1)
    for _, mode in ipairs({ "nearest", "bilinear", "bicubic" }) do
      close(x, x:grid_sample(identity:affine_grid(x:shape()), mode))
      close(x, x:grid_sample(identity:affine_grid(x:shape(), true), mode, "reflection", true))
    end
  end)

  it("has the slope of the next interval at an element, and none at the border", function()
    local grid = T({ { { { -1, 0 }, { 0, 0 }, { 1, 0 } } } }):requires_grad_()
    T({ { { { 1, 2, 7 } } } }):grid_sample(grid, "bilinear", "border", true):sum():backward()
    close({ 0, 5, 0 }, grid.grad[1][1]:select(2, 1))
  end)

  it("reads nothing of the input far outside it, and gives NaN for NaN", function()
    local grid = T({ { { { -9, 0 }, { 1e30, 0 }, { NAN, 0 } } } })
    close({ 0, 0, NAN }, T({ { { { INF, NAN } } } }):grid_sample(grid):flatten())
    close({ 3, 4, NAN }, T({ { { { 3, 4 } } } }):grid_sample(grid, { padding_mode = "border" }):flatten())
  end)

  it("and affine_grid refuse bad arguments", function()
    local x, grid = ones(1, 1, 2, 2), ones(1, 3, 3, 2)
    raises(function() x:grid_sample(ones(2, 3, 3, 2)) end, "grid_sample", "{1, height, width, 2}, got 2x3x3x2")
    raises(function() x:grid_sample(grid:to("float64")) end, "float32 and float64")
    raises(function() x:grid_sample(grid, "linear") end, "mode must be")
    raises(function() ones(1, 1, 2, 2, 2):grid_sample(ones(1, 1, 1, 1, 3), "bicubic") end, "for images")
    raises(function() x:grid_sample(grid, { padding_mode = "wrap" }) end, "padding_mode must be")
    raises(function() ones(2, 2, 3):affine_grid({ 1, 1, 2, 2 }) end, "affine_grid", "got 2x2x3 and {1, 1, 2, 2}")
    raises(function() ones(1, 2, 3):affine_grid({ 1, 1, 0, 2 }) end, "above 0")
  end)
end)
