--- Resampling: `Resize`, one axis at a time, and sampling on a grid.
local common = require("moth.builtins.support.common")
local errors = require("moth.internal.errors")
local known = require("moth.onnx.known")
local moth = require("moth")
local numbers = require("moth.graph.numbers")
local size_math = require("moth.builtins.support.size_math")
local support = require("moth.onnx.operators.support")

local along, choose, float32, raise = support.along, support.choose, known.float32, errors.raise

jit.off(true, true)

local operators = {} ---@type table<string, moth.onnx.Operator>

---@class moth.onnx.Axis
---@field from integer the input's size
---@field to integer the output's
---@field scale number
---@field low number? of the region of interest
---@field high number?

--- Where the output's positions `i` lie in the input. They are float32, as in ONNX Runtime, since a rounding to the
--- nearest element depends on the last bit.
---@type table<string, fun(i: moth.Tensor, axis: moth.onnx.Axis): moth.Tensor>
local COORDINATES = {}

function COORDINATES.asymmetric(i, axis) return i / axis.scale end

function COORDINATES.half_pixel(i, axis) return (i + 0.5) / axis.scale - 0.5 end

function COORDINATES.tf_half_pixel_for_nn(i, axis) return (i + 0.5) / axis.scale end

function COORDINATES.pytorch_half_pixel(i, axis)
  local unless_single = size_math.min(axis.to - 1, 1)
  return COORDINATES.half_pixel(i, axis) * unless_single
end

function COORDINATES.half_pixel_symmetric(i, axis)
  local offset = axis.from / 2 * (1 - float32(axis.to / float32(axis.scale * axis.from)))
  return (COORDINATES.half_pixel(i:to("float64"), axis) + offset):to("float32")
end

function COORDINATES.align_corners(i, axis) return i * (axis.from - 1) / size_math.max(axis.to - 1, 1) end

function COORDINATES.tf_crop_and_resize(i, axis)
  local last = axis.from - 1
  if axis.to == 1 then return i + (axis.low + axis.high) / 2 * last end
  return i * (axis.high - axis.low) * last / (axis.to - 1) + axis.low * last
end

local ROUNDINGS = {
  round_prefer_floor = function(at) return (at - 0.5):ceil() end,
  round_prefer_ceil = function(at) return (at + 0.5):floor() end,
  floor = function(at) return at:floor() end,
  ceil = function(at) return at:ceil() end,
  before_opset_11 = function(at, axis) return axis.scale < 1 and at:ceil() or at:floor() end,
}

--- For each mode, how far its filter reaches, and its weight at a distance.
local FILTERS = {
  nearest = false,
  linear = { 1, function(d) return (1 - d):clamp(0) end },
  cubic = {
    2,
    function(d, a)
      local near, far = ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
      return moth.where(d:le(1), near, moth.where(d:lt(2), far, 0))
    end,
  },
}

---@param axis moth.onnx.Axis
---@return moth.Tensor resized
---@return moth.Tensor at the coordinates in the input
local function resize_axis(a, x, dim, axis)
  local at = choose(a, "coordinate_transformation_mode", COORDINATES)(support.iota(axis.to, x, "float32"), axis)
  local function taken(positions) return x:index_select(dim, positions:clamp(0, axis.from - 1):to("int64") + 1) end
  local filter = choose(a, "mode", FILTERS)
  if not filter then return taken(choose(a, "nearest_mode", ROUNDINGS)(at, axis)), at end
  local stretch = a.antialias ~= 0 and size_math.min(axis.scale, 1) or 1
  local radius = size_math.fixed(size_math.ceil(filter[1] / stretch))
  local taps = (support.iota(2 * radius, x, "float32") + (1 - radius)):unsqueeze(2) + at:floor()
  local weights = filter[2]((taps - at):abs() * stretch, a.cubic_coeff_a)
  if a.exclude_outside ~= 0 then weights = weights * taps:ge(0) * taps:lt(axis.from) end
  if a.exclude_outside ~= 0 or a.antialias ~= 0 then weights = weights / weights:sum(1) end
  local y
  for k = 1, 2 * radius do
    local term = taken(taps[k]) * along(weights[k], dim, x:ndim())
    y = y and y + term or term
  end
  return y, at
end

local POLICIES = { stretch = false, not_larger = size_math.min, not_smaller = size_math.max }

---@return moth.onnx.Axis[]
local function axes_of(a, x, dims, roi, scales, sizes)
  local axes, given, bound, common_scale =
    {}, sizes or scales or {}, choose(a, "keep_aspect_ratio_policy", POLICIES), nil
  if #given ~= #dims then raise("it needs scales or sizes for %d axes, got %d", #dims, #given) end
  for i, dim in ipairs(dims) do
    local from = x:size(dim)
    local scale = not sizes and scales[i] or rawequal(sizes[i], from) and 1 or float32(sizes[i] / from)
    if not sizes and numbers.plain(scale) <= 0 then raise("a scale must be positive") end
    axes[i] = { from = from, scale = scale, low = roi and roi[i] or 0, high = roi and roi[i + #dims] or 1 }
    axes[i].to = sizes and sizes[i] or rawequal(scale, 1) and from or size_math.floor(float32(from * scale))
    common_scale = sizes and bound and bound(common_scale or scale, scale)
  end
  for _, axis in ipairs(common_scale and axes or {}) do
    axis.scale, axis.to = common_scale, size_math.floor(axis.from * common_scale + 0.5)
  end
  return axes
end

local function resize(a, x, roi, scales, sizes)
  local dims, y = support.dims(a.axes, x:ndim()), x
  local is_cropped = a.coordinate_transformation_mode == "tf_crop_and_resize"
  local axes, outside = axes_of(a, x, dims, roi, scales, sizes and sizes[1] and sizes or nil), nil
  if a.mode ~= "nearest" then y = x:is_floating_point() and common.widened(x) or x:to("float32") end
  for i = #dims, 1, -1 do
    local dim, axis, at = dims[i], axes[i], nil
    local is_kept = rawequal(axis.scale, 1) or dim <= 2 and axis.scale == 1
    if not is_kept or is_cropped and (axis.low ~= 0 or axis.high ~= 1) then
      y, at = resize_axis(a, y, dim, axis)
    end
    if at and is_cropped then
      outside = along(at:lt(0):logical_or(at:gt(axis.from - 1)), dim, x:ndim()):logical_or(outside or false)
    end
  end
  if outside then y = y:masked_fill(outside, a.extrapolation_value) end
  if y:dtype() == x:dtype() or x:is_floating_point() then return common.narrowed(y, x:dtype()) end
  return y:round():clamp(unpack(support.LIMITS[x:dtype()])):to(x:dtype())
end

--- Before opset 11 there are only scales, and fixed choices for the rest.
local function upsample(a, x, scales)
  local old = { coordinate_transformation_mode = "asymmetric", keep_aspect_ratio_policy = "stretch", antialias = 0 }
  old.mode, old.nearest_mode, old.exclude_outside = a.mode == "bilinear" and "linear" or a.mode, "before_opset_11", 0
  return resize(old, x, nil, scales)
end

operators.Upsample = { "x scales:list | mode=nearest", upsample }

operators.Resize = {
  "x roi:list? scales:list? sizes:list? | mode=nearest axes:list? antialias=0 cubic_coeff_a=-0.75 exclude_outside=0 "
    .. "coordinate_transformation_mode=half_pixel extrapolation_value=0 keep_aspect_ratio_policy=stretch "
    .. "nearest_mode=round_prefer_floor",
  function(a, x, ...) return (a.opset == 10 and upsample or resize)(a, x, ...) end,
}

local SAMPLINGS =
  { nearest = "nearest", linear = "bilinear", bilinear = "bilinear", cubic = "bicubic", bicubic = "bicubic" }

operators.GridSample = {
  "x grid | mode=linear padding_mode=zeros align_corners=0",
  function(a, x, grid)
    local mode = choose(a, "mode", SAMPLINGS)
    return x:grid_sample(grid, mode, a.padding_mode, a.align_corners ~= 0)
  end,
}

operators.AffineGrid = {
  "theta size:list | align_corners=0",
  function(a, theta, size) return theta:affine_grid(size, a.align_corners ~= 0) end,
}

return operators
