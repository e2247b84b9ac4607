--- Resampling: interpolate, grid_sample and affine_grid. Each element of a result is a weighted sum of its **taps**, the
--- elements of the input that lie around a coordinate. Coordinates count from 0, at the centre of the first element.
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

--- The taps around some coordinates, and their weights, both as {taps, coordinates}. A radius of 1 gives the linear
--- filter, and 2 the cubic one. With `stretch`, the filter is that many times as wide, and its cubic is Pillow's.
---@param centres moth.Tensor a vector
---@param radius integer
---@param stretch number?
---@return moth.Tensor at whole numbers, in a float dtype
---@return moth.Tensor weights
local function filter(centres, radius, stretch)
  local reach = radius * (stretch or 1)
  local steps = windows.counting(size_math.ceil(2 * reach), centres:device()):unsqueeze(2) + 1
  local at = (stretch and (centres - reach):floor() or centres:detach():floor() - reach) + steps
  -- Unlike abs, this has a slope where a coordinate is whole: that of the interval after it.
  local distances = moth.where(at:gt(centres), at - centres, centres - at)
  if stretch then distances = (distances / stretch):clamp(nil, radius) end
  if radius == 1 then return at, 1 - distances end
  local a = stretch and -0.5 or -0.75
  local near = (distances * (a + 2) - (a + 3)) * distances:square() + 1
  return at, moth.where(distances:le(1), near, (distances - 1) * (distances - 2):square() * a)
end

--- The positions, from 0, of the elements that are nearest to whole numbers. NaN gives the first.
---@param at moth.Tensor
---@param size integer
---@return moth.Tensor
local function positions_of(at, size) return at:detach():nan_to_num():clamp(0, size):to("int64"):clamp(nil, size - 1) end

---@return moth.Tensor
local function sum_taps(x, dim, indices, weights)
  local total
  for tap, index in ipairs(indices) do
    local term = x:index_select(dim, index) * weights[tap]
    total = total and total + term or term
  end
  return total
end

--- Sums taps along `dim`. `positions`, from 0, and `weights` are {taps, results}.
---@param x moth.Tensor
---@param dim integer
---@param positions moth.Tensor
---@param weights moth.Tensor
---@return moth.Tensor
local function blend(x, dim, positions, weights)
  for _ = dim + 1, x:ndim() do
    weights = weights:unsqueeze(-1)
  end
  local fuses = fusion.pays(x, product(x:shape(), 1, dim - 1) * positions:numel() * product(x:shape(), dim + 1))
  return (fusion.scope(fuses, sum_taps, x, dim, (positions + 1):unbind(), weights:unbind()))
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
    if align_corners then steps[d] = (old - 1) / size_math.max(new - 1, 1) end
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

--- Resizes one dimension to `count` elements.
---@return moth.Tensor
local function resample(x, dim, count, step, mode, align_corners, antialias)
  local size, radius = x:size(dim), MODES[mode].radius
  local centres = windows.counting(count, x:device()):to(x:dtype() == "float64" and "float64" or "float32")
  local is_aligned = mode == "nearest" or align_corners and not antialias
  centres = (is_aligned and centres or centres + 0.5) * step
  -- PyTorch rounds to float32 first, which decides the coordinates that are whole but for rounding.
  if not radius then return x:index_select(dim, positions_of(centres:to("float32"), size) + 1) end
  local at, weights = filter(is_aligned and centres or centres - 0.5, radius, antialias and size_math.max(step, 1) or nil)
  if antialias then
    weights = weights * at:ge(0):logical_and(at:lt(size))
    weights = weights / weights:sum(1)
  end
  return blend(x, dim, positions_of(at, size), weights)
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
    -- As in PyTorch, only the plain cubic filter moves the elements of a dimension that keeps its size.
    if sizes[d] ~= x:size(d + 2) or not size and mode == "bicubic" and not antialias then
      out = resample(out, d + 2, sizes[d], steps[d], mode, align_corners, antialias)
    end
  end
  return rawequal(out, x) and x:clone() or narrowed(out, x:dtype())
end

-- Grids

--- Moves coordinates into the input, unless the padding is zeros. At and beyond the border their gradient is 0.
---@param at moth.Tensor
---@param size integer
---@return moth.Tensor
local function brought_inside(at, size, padding_mode, align_corners)
  if padding_mode == "zeros" then return at end
  if padding_mode == "reflection" then
    local edge, period = align_corners and 0 or 0.5, 2 * (align_corners and size_math.max(size - 1, 1) or size)
    local phase = (at + edge):abs() % period
    at = phase:minimum(period - phase) - edge
  end
  return moth.where(at:gt(0):logical_and(at:lt(size - 1)), at, at:detach():clamp(0, size - 1))
end

--- The taps along one dimension, for a vector of coordinates from -1 to 1.
---@return moth.Tensor at
---@return moth.Tensor weights
local function grid_taps(coordinates, size, mode, padding_mode, align_corners)
  local centres = (coordinates + 1) * ((align_corners and size - 1 or size) / 2) - (align_corners and 0 or 0.5)
  if mode == "bicubic" then
    local at, weights = filter(centres, 2)
    return brought_inside(at, size, padding_mode, align_corners), weights
  end
  centres = brought_inside(centres, size, padding_mode, align_corners)
  if mode == "bilinear" then return filter(centres, 1) end
  local at = centres:round():unsqueeze(1)
  return at, at:nan_to_num() * 0 + 1 -- through which the grid gets its gradient, of zeros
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
  local is_mode = mode == "bilinear" or mode == "nearest" or mode == "bicubic" and dims == 2
  errors.check(is_mode, "grid_sample", "mode", '"bilinear", "nearest" or, for images, "bicubic"', mode)
  local is_padding = padding_mode == "zeros" or padding_mode == "border" or padding_mode == "reflection"
  errors.check(is_padding, "grid_sample", "padding_mode", '"zeros", "border" or "reflection"', padding_mode)

  -- The taps outside the input read a margin of zeros. A weight of 0 would not hide an infinity.
  local margin, points = padding_mode == "zeros" and 1 or 0, widened(grid):flatten(1, -2)
  local padded = margin == 1 and widened(x):pad({ unpack({ 1, 1, 1, 1, 1, 1 }, 1, 2 * dims) }) or widened(x)
  local examples = windows.counting(x:size(1), x:device()):unsqueeze(2)
  local positions = examples:expand({ x:size(1), product(grid:shape(), 2, dims + 1) }):flatten():unsqueeze(1)
  local weights
  for dim = 3, x:ndim() do -- a point has its coordinates in the opposite order
    local at, own = grid_taps(points:select(2, 2 - dim), x:size(dim), mode, padding_mode, align_corners)
    positions = ((positions * padded:size(dim)):unsqueeze(2) + positions_of(at + margin, padded:size(dim))):flatten(1, 2)
    weights = weights and (weights:unsqueeze(2) * own):flatten(1, 2) or own
  end
  local out = blend(padded:transpose(1, 2):flatten(2), 2, positions, weights)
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
    local count, shape = sizes[dims + 1 - back], { unpack({ -1, 1, 1 }, 1, back) }
    if count < 1 then raise("the sizes must be above 0, got {%s}", size_math.show(size, ", ")) end
    local doubled = (windows.counting(count, theta:device()) * 2 - (count - 1)):to(wide:dtype())
    axes[back] = (doubled / (align_corners and size_math.max(count - 1, 1) or count)):view(shape):expand(sizes)
  end
  axes[dims + 1] = axes[1]:ones_like()
  local grid = moth.stack(axes, -1):flatten(1, -2):matmul(wide:transpose(2, 3))
  sizes[dims + 1] = dims
  return narrowed(grid:view({ size[1], unpack(sizes) }), theta:dtype())
end

return builtins
