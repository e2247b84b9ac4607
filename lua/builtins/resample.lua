--- Resampling: interpolate, grid_sample and affine_grid. Each element of a result is a weighted sum of its **taps**,
--- the elements of the input around a coordinate. Coordinates count from 0, at the centre of the first element.
local common = require("moth.builtins.support.common")
local errors = require("moth.internal.errors")
local fusion = require("moth.builtins.support.fusion")
local kits = require("moth.builtins.support.kits")
local moth = require("moth")
local size_math = require("moth.builtins.support.size_math")
local windows = require("moth.builtins.support.windows")

jit.off(true, true)

local narrowed, product, shape_of, widened = common.narrowed, common.product, common.shape_of, common.widened
local raise = errors.raise

local builtins = {} ---@type table<string, moth.Builtin>

--- Keys' cubic convolution kernel, for distances up to 2.
---@param distance moth.Tensor
---@param a number its slope at 1
---@return moth.Tensor
local function cubic(distance, a)
  local near = (distance * (a + 2) - (a + 3)) * distance:square() + 1
  return moth.where(distance:le(1), near, (distance - 1) * (distance - 2):square() * a)
end

--- The taps around a vector of coordinates. A radius of 1 gives the linear filter, and 2 the cubic one. At a whole
--- coordinate, a weight has the slope of the interval after it.
---@param centres moth.Tensor
---@param radius integer
---@return moth.Tensor first the coordinates of the first taps, which the others follow
---@return moth.Tensor[] weights
local function taps_around(centres, radius)
  local before, weights = centres:detach():floor(), {}
  local fraction = centres - before
  if radius == 1 then return before, { 1 - fraction, fraction } end
  for i, distance in ipairs({ 1 + fraction, fraction, 1 - fraction, 2 - fraction }) do
    weights[i] = cubic(distance, -0.75)
  end
  return before - 1, weights
end

--- Turns coordinates into int64, rounding down. Those beyond 0 or `last` become that, and NaN becomes 0.
---@param at moth.Tensor
---@param last integer
---@return moth.Tensor
local function positions_of(at, last) return at:detach():clamp(0, 2 ^ 53):nan_to_num():to("int64"):minimum(last) end

--- Lays a vector along the dimension that is `back` from the end, for broadcasting.
---@param vector moth.Tensor
---@param back integer from 1 to 3
---@return moth.Tensor
local function along(vector, back) return vector:view({ unpack({ vector:numel(), 1, 1 }, 1, back) }) end

--- Sums taps along `dim`. Each tap has a vector of indices, and one of weights.
---@param x moth.Tensor
---@param dim integer
---@param indices moth.Tensor[]
---@param weights moth.Tensor[]
---@return moth.Tensor
local function blend(x, dim, indices, weights)
  local function sum()
    local total
    for tap, index in ipairs(indices) do
      local term = x:index_select(dim, index) * along(weights[tap], x:ndim() - dim + 1)
      total = total and total + term or term
    end
    return total
  end
  local elements = product(x:shape(), 1, dim - 1) * indices[1]:numel() * product(x:shape(), dim + 1)
  return (fusion.scope(fusion.pays(x, #indices * elements), sum))
end

--- Returns the number of spatial dimensions.
---@param x moth.Tensor
---@param fewest integer
---@return integer
local function check_images(x, fewest)
  local dims = x:ndim() - 2
  if dims < fewest or dims > 3 or product(x:shape(), 3) == 0 then
    raise("needs an input of {batch, channels} and %d to 3 sizes above 0, got %s", fewest, shape_of(x))
  end
  return dims
end

-- interpolate

--- The radius of each mode's filter, and the number of spatial dimensions that the mode is for.
---@type table<string, { radius: integer?, dims: integer? }>
local MODES = {
  nearest = {},
  ["nearest-exact"] = {},
  area = {},
  linear = { radius = 1, dims = 1 },
  bilinear = { radius = 1, dims = 2 },
  trilinear = { radius = 1, dims = 3 },
  bicubic = { radius = 2, dims = 2 },
}

--- The spatial sizes of the result, and for each the step between coordinates, in elements of the input.
---@return integer[] sizes
---@return number[] steps
local function resized(x, size, scale_factor, align_corners, recompute_scale_factor)
  local given, dims, sizes, steps = size or scale_factor, x:ndim() - 2, {}, {}
  if not given or size and scale_factor then raise("needs either size or scale_factor") end
  if size and recompute_scale_factor then raise("recompute_scale_factor needs scale_factor, rather than size") end
  if #given ~= 1 and #given ~= dims then raise("needs a size or a factor for %d dimensions, got %d", dims, #given) end
  for d = 1, dims do
    local old, number = x:size(d + 2), given[d] or given[1]
    local new = size and number or size_math.floor(old * number)
    if not (new >= 1 and new < 2 ^ 53) then raise("cannot resize %s to a size of %g", shape_of(x), new) end
    sizes[d], steps[d] = new, (size or recompute_scale_factor) and old / new or 1 / number
    if align_corners then steps[d] = size_math.min(new - 1, 1) * (old - 1) / size_math.max(new - 1, 1) end
  end
  return sizes, steps
end

--- Adaptive average pooling, over 1 to 3 dimensions.
---@param x moth.Tensor
---@param sizes integer[]
---@return moth.Tensor
local function by_area(x, sizes)
  if #sizes == 1 then return x:unsqueeze(3):adaptive_avg_pool2d({ 1, sizes[1] }):squeeze(3) end
  if #sizes == 2 then return x:adaptive_avg_pool2d(sizes) end
  local batch, channels, plane = x:size(1), x:size(2), sizes[2] * sizes[3]
  local rows = x:flatten(2, 3):adaptive_avg_pool2d({ sizes[2], sizes[3] }):view({ batch, channels, x:size(3), plane })
  return rows:adaptive_avg_pool2d({ sizes[1], plane }):view({ batch, channels, unpack(sizes) })
end

--- More taps than this, or a dynamic number of them, are a dimension to sum over, rather than an op each.
local MOST_FUSED = 256

--- Resamples a dimension of images by a filter that is `stretch` times as wide. The taps inside the image share all the
--- weight.
---@param x moth.Tensor
---@param dim integer
---@param centres moth.Tensor
---@param radius integer
---@param stretch number
---@return moth.Tensor
local function antialiased(x, dim, centres, radius, stretch)
  local size, shape, taps = x:size(dim), x:shape(), size_math.ceil(2 * radius * stretch)
  local at = (centres - radius * stretch):floor() + (windows.counting(taps, x:device()):unsqueeze(2) + 1)
  local distances = ((at - centres):abs() / stretch):clamp(nil, radius)
  local weights = (radius == 1 and 1 - distances or cubic(distances, -0.5)) * at:ge(0):logical_and(at:lt(size))
  weights = weights / weights:sum(1)
  local indices = positions_of(at, size - 1) + 1
  if type(taps) == "number" and taps <= MOST_FUSED then return blend(x, dim, indices:unbind(), weights:unbind()) end
  shape[dim] = centres:numel()
  table.insert(shape, dim, taps)
  return (x:index_select(dim, indices:flatten()):view(shape) * (dim == 3 and weights:unsqueeze(3) or weights)):sum(dim)
end

--- Resizes one dimension to `count` elements.
---@return moth.Tensor
local function resample(x, dim, count, step, mode, align_corners, antialias)
  local size, radius = x:size(dim), MODES[mode].radius
  local centres = windows.counting(count, x:device()):to(x:dtype() == "float64" and "float64" or "float32")
  local is_aligned = mode == "nearest" or align_corners and not antialias
  centres = (is_aligned and centres or centres + 0.5) * step
  -- PyTorch rounds to float32 first, which decides the coordinates that are whole but for rounding.
  if not radius then return x:index_select(dim, positions_of(centres:to("float32"), size - 1) + 1) end
  centres = is_aligned and centres or centres - 0.5
  if antialias then return antialiased(x, dim, centres, radius, size_math.max(step, 1)) end
  local indices, first, weights = {}, taps_around(centres, radius)
  for tap = 1, #weights do
    indices[tap] = positions_of(first + (tap - 1), size - 1) + 1
  end
  return blend(x, dim, indices, weights)
end

builtins.interpolate = {
  schema = '(Tensor x, int[]? size=None, float[]? scale_factor=None, str mode="nearest", bool? align_corners=None, '
    .. "bool? recompute_scale_factor=None, bool antialias=False) -> Tensor",
  named = kits.same_names,
  lacks = "nested flops autocast",
}

function builtins.interpolate.composite(x, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)
  local dims, kind = check_images(x, 1), MODES[mode]
  local wanted = '"nearest", "nearest-exact", "area", "linear", "bilinear", "trilinear" or "bicubic"'
  errors.check(kind, "interpolate", "mode", wanted, mode)
  if dims ~= (kind.dims or dims) then raise("%q needs %d dimensions, got %s", mode, kind.dims + 2, shape_of(x)) end
  if align_corners ~= nil and not kind.radius then raise("%q takes no align_corners", mode) end
  if antialias and kind.dims ~= 2 then raise('antialias needs the mode "bilinear" or "bicubic", got %q', mode) end
  local sizes, steps = resized(x, size, scale_factor, align_corners, recompute_scale_factor)
  if mode == "area" then return by_area(x, sizes) end
  if kind.radius then common.check_float(x) end
  local out = kind.radius and widened(x) or x
  -- Taps are slowest along the last dimension, so that comes while the tensor is smallest.
  local grows = size_math.example(sizes[dims]) >= size_math.example(x:size(-1))
  for turn = 1, dims do
    local d = grows and dims + 1 - turn or turn
    -- As in PyTorch, a factor too small to change a size still moves the elements, but for these filters.
    if sizes[d] ~= x:size(d + 2) or not (size or kind.radius == 1 or antialias) and steps[d] ~= 1 then
      out = resample(out, d + 2, sizes[d], steps[d], mode, align_corners, antialias)
    end
  end
  return rawequal(out, x) and x:clone() or narrowed(out, x:dtype())
end

-- Grids

--- The taps of each mode along one dimension.
local TAPS = { nearest = 1, bilinear = 2, bicubic = 4 }

--- Mirrors coordinates into the input: at the centres of its outermost elements, or at their outer edges.
---@param at moth.Tensor
---@param size integer
---@param align_corners boolean
---@return moth.Tensor
local function reflected(at, size, align_corners)
  local edge, period = align_corners and 0 or 0.5, 2 * (align_corners and size_math.max(size - 1, 1) or size)
  local phase = (at + edge):abs() % period
  return moth.where(phase:lt(period / 2), phase, period - phase) - edge
end

--- Pads the spatial dimensions by `margin` on both sides.
---@param x moth.Tensor
---@param margin integer
---@return moth.Tensor
local function with_margin(x, margin, padding_mode, align_corners)
  if padding_mode == "zeros" then
    return x:pad({ unpack({ margin, margin, margin, margin, margin, margin }, 1, 2 * x:ndim() - 4) })
  end
  for dim = 3, x:ndim() do
    local size = x:size(dim)
    local at = (windows.counting(size + 2 * margin, x:device()) - margin):to("float64")
    if padding_mode == "reflection" then at = reflected(at, size, align_corners) end
    x = x:index_select(dim, positions_of(at, size - 1) + 1)
  end
  return x
end

--- The taps along one dimension, for a vector of coordinates from -1 to 1.
---@return moth.Tensor first
---@return moth.Tensor[] weights
local function taps_of_axis(coordinates, size, mode, padding_mode, align_corners)
  local at = (coordinates + 1) * ((align_corners and size - 1 or size) / 2) - (align_corners and 0 or 0.5)
  if padding_mode == "reflection" then at = reflected(at, size, align_corners) end
  if mode == "bicubic" then return taps_around(at, 2) end
  if padding_mode ~= "zeros" then -- the gradient is 0 at the border too
    at = moth.where(at:gt(0):logical_and(at:lt(size - 1)), at, at:detach():clamp(0, size - 1))
  end
  if mode == "bilinear" then return taps_around(at, 1) end
  at = at:round()
  return at, { at:nan_to_num() * 0 + 1 } -- through which the grid gets its gradient, of zeros
end

--- The taps of a grid's points. They index one channel of all the examples, with a margin as wide as a point's taps.
---@param grid moth.Tensor
---@param shape integer[] of the input
---@param mode string
---@return moth.Tensor[] indices
---@return moth.Tensor[] weights
local function taps_of_grid(grid, shape, mode, ...)
  local points, margin, stride = widened(grid):flatten(1, -2), TAPS[mode], 1
  local corners, offsets, weights = nil, { 1 }, {}
  for dim = #shape, 3, -1 do -- the order of a point's coordinates
    local first, own = taps_of_axis(points:select(2, #shape + 1 - dim), shape[dim], mode, ...)
    local positions, count = positions_of(first + margin, shape[dim] + margin), #offsets
    corners = corners and corners:add(positions, { alpha = stride }) or positions
    for tap = count * #own, 1, -1 do -- pairs each earlier tap with each of these, and overwrites the earlier ones last
      local earlier, step = (tap - 1) % count + 1, math.floor((tap - 1) / count)
      offsets[tap] = offsets[earlier] + step * stride
      weights[tap] = weights[earlier] and weights[earlier] * own[step + 1] or own[step + 1]
    end
    stride = stride * (shape[dim] + 2 * margin)
  end
  local starts, indices = windows.counting(shape[1], grid:device()):unsqueeze(2) * stride, {}
  for tap, offset in ipairs(offsets) do
    indices[tap] = (corners:view({ shape[1], product(grid:shape(), 2, #shape - 1) }) + (starts + offset)):flatten()
  end
  return indices, weights
end

builtins.grid_sample = {
  schema = '(Tensor x, Tensor grid, str mode="bilinear", str padding_mode="zeros", bool align_corners=False) -> Tensor',
  tags = "autocast_float32",
  named = function(_, x) return { x[1] or false, x[2] or false, unpack({ false, false, false }, 1, #x - 2) } end,
  lacks = "nested flops",
}

function builtins.grid_sample.composite(x, grid, mode, padding_mode, align_corners)
  local dims = check_images(x, 2)
  common.check_float(x)
  common.check_same_dtype(x, grid)
  if grid:ndim() ~= x:ndim() or grid:size(-1) ~= dims or grid:size(1) ~= x:size(1) then
    local wanted = dims == 2 and "height, width, 2" or "depth, height, width, 3"
    raise("an input of %s needs a grid of {%d, %s}, got %s", shape_of(x), x:size(1), wanted, shape_of(grid))
  end
  local is_mode = TAPS[mode] and (mode ~= "bicubic" or dims == 2)
  errors.check(is_mode, "grid_sample", "mode", '"bilinear", "nearest" or, for images, "bicubic"', mode)
  local is_padding = padding_mode == "zeros" or padding_mode == "border" or padding_mode == "reflection"
  errors.check(is_padding, "grid_sample", "padding_mode", '"zeros", "border" or "reflection"', padding_mode)
  local channels = with_margin(widened(x):transpose(1, 2), TAPS[mode], padding_mode, align_corners):flatten(2)
  local out = blend(channels, 2, moth.scope(taps_of_grid, grid, x:shape(), mode, padding_mode, align_corners))
  return narrowed(out:view({ x:size(2), unpack(grid:shape(), 1, dims + 1) }):transpose(1, 2):contiguous(), x:dtype())
end

builtins.affine_grid = {
  schema = "(Tensor theta, int[] size, bool align_corners=False) -> Tensor",
  tags = "autocast_float32",
  flops = "decompose",
  lacks = "named nested",
}

function builtins.affine_grid.composite(theta, size, align_corners)
  local dims, wide = #size - 2, widened(theta)
  common.check_float(theta)
  if dims ~= 2 and dims ~= 3 or not size_math.same_shape(theta:shape(), { size[1], dims, dims + 1 }) then
    local rule = "needs matrices of {N, 2, 3} for a size of {N, C, H, W}, or of {N, 3, 4} for {N, C, D, H, W}"
    raise("%s, got %s and {%s}", rule, shape_of(theta), size_math.show(size, ", "))
  end
  local sizes, axes = { unpack(size, 3) }, {}
  for back = 1, dims do
    local count = sizes[dims + 1 - back]
    if count < 1 then raise("the sizes must be above 0, got {%s}", size_math.show(size, ", ")) end
    local doubled = (windows.counting(count, theta:device()) * 2 - (count - 1)):to(wide:dtype())
    axes[back] = along(doubled / (align_corners and size_math.max(count - 1, 1) or count), back):expand(sizes)
  end
  axes[dims + 1] = axes[1]:ones_like()
  local grid = moth.stack(axes, -1):flatten(1, -2):matmul(wide:transpose(2, 3))
  sizes[dims + 1] = dims
  return narrowed(grid:view({ size[1], unpack(sizes) }), theta:dtype())
end

return builtins
