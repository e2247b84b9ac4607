--- The composites that lay elements out in a new shape: repeats, grids, diagonal matrices and shuffles of pixels.
local common = require("moth.builtins.support.common")
local errors = require("moth.internal.errors")
local kits = require("moth.builtins.support.kits")
local moth = require("moth")
local size_math = require("moth.builtins.support.size_math")

jit.off(true, true)

local names, naming = kits.names, kits.naming
local product, resolve, shape_of, raise = common.product, common.resolve, common.shape_of, errors.raise

local builtins = {} ---@type table<string, moth.Builtin>

local MOVES_ONLY = "flops autocast"

-- Repeats

--- The tensor and the dimension of a repeat. Without a dimension, it is the flattened tensor's.
local function repeated_along(x, dim)
  dim = dim and resolve(dim, x:ndim())
  return dim and x:ndim() > 0 and x or x:flatten(), dim or 1
end

local function check_output_size(size, output_size)
  if output_size and output_size ~= size then
    raise("output_size is %.0f, but the repeats give %.0f", output_size, size)
  end
end

local function repeat_evenly(x, repeats, dim, output_size)
  if repeats < 0 then raise("a count cannot be negative, got %.0f", repeats) end
  x, dim = repeated_along(x, dim)
  local shape = x:shape()
  local outer, inner = product(shape, 1, dim), product(shape, dim + 1)
  shape[dim] = shape[dim] * repeats
  check_output_size(shape[dim], output_size)
  return x:reshape({ outer, 1, inner }):expand({ outer, repeats, inner }):clone():view(shape)
end

--- Marks the place after each run, so that the running total of the marks is the index of the source.
local function repeat_each(x, repeats, dim, output_size)
  x, dim = repeated_along(x, dim)
  local size, dtype = x:size(dim), repeats:dtype()
  if
    repeats:ndim() > 1
    or repeats:numel() ~= size and repeats:numel() ~= 1
    or dtype ~= "int64" and dtype ~= "int32"
  then
    raise("needs one count or %.0f, of int64 or int32, got %s of %s", size, shape_of(repeats), dtype)
  end
  repeats:ge(0):assert_all("a count cannot be negative")
  local counts = repeats:to(x:device()):expand({ size })
  local total = counts:sum():item()
  check_output_size(total, output_size)
  local marks = moth
    .zeros({ total + 1 }, { dtype = "int64", device = x:device() })
    :scatter_add(1, counts:cumsum(1) + 1, 1)
  return x:index_select(dim, marks:narrow(1, 1, total):cumsum(1) + 1)
end

local REPEATED = " repeats, dim? dim=None, *, int? output_size=None) -> Tensor"
builtins.repeat_interleave = {
  schema = "(Tensor x, int" .. REPEATED,
  composite = repeat_evenly,
  named = function(call, x) return call[3] and #x > 0 and x or { false } end,
  nested = function(call, x)
    return kits.dimensions.regular(call, x, kits.dimensions.chosen(call, x), kits.packed.key:unwrap(call))
  end,
  lacks = MOVES_ONLY,
}
builtins["repeat_interleave.each"] =
  { schema = "(Tensor x, Tensor" .. REPEATED, tags = "data_dependent", composite = repeat_each }

builtins.kron = {
  schema = "(Tensor a, Tensor b) -> Tensor",
  named = kits.unified_names,
  flops = function(out) return out:numel() end,
  lacks = "nested autocast",
}

--- Repeats both factors in full, as broadcasting them would take twice the dimensions.
function builtins.kron.composite(a, b)
  local tiled = b:tile(a:shape())
  for back = 1, b:ndim() do
    a = repeat_evenly(back > a:ndim() and a:unsqueeze(1) or a, b:size(-back), -back)
  end
  return a * tiled
end

-- Grids

local function meshgrid(tensors, indexing)
  errors.check(indexing == "ij" or indexing == "xy", "meshgrid", "indexing", '"ij" or "xy"', indexing)
  if not tensors[1] then raise("needs at least one tensor") end
  local function axis(i) return indexing == "xy" and tensors[2] and i <= 2 and 3 - i or i end
  local shape, grids = {}, {}
  for i, t in ipairs(tensors) do
    if t:ndim() > 1 then raise("needs vectors, but tensor %d is %s", i, shape_of(t)) end
    common.check_same_dtype(tensors[1], t)
    shape[axis(i)] = t:numel()
  end
  for i, t in ipairs(tensors) do
    local lined = {}
    for dim = 1, #shape do
      lined[dim] = dim == axis(i) and shape[dim] or 1
    end
    grids[i] = t:view(lined):expand(shape):clone()
  end
  return grids
end

local INDEXING = ', *, str indexing="ij") -> Tensor[]'
builtins.meshgrid =
  { schema = "(Tensor[] tensors" .. INDEXING, composite = meshgrid, lacks = "named nested " .. MOVES_ONLY }
builtins["meshgrid.listed"] = {
  schema = "(Tensor a, Tensor? b=None, Tensor? c=None" .. INDEXING,
  composite = function(a, b, c, indexing) return meshgrid({ a, b or c, b and c }, indexing) end,
}

-- Diagonal matrices

builtins.diag_embed = {
  schema = "(Tensor x, int offset=0, dim dim1=-2, dim dim2=-1) -> Tensor",
  lacks = "nested " .. MOVES_ONLY,
}

function builtins.diag_embed.named(call, x)
  local a, b = resolve(call[3], #x + 1), resolve(call[4], #x + 1)
  local list = names.spliced(naming.leading(x, 1), math.min(a, b), math.min(a, b) - 1, { false })
  return names.spliced(list, math.max(a, b), math.max(a, b) - 1, { false })
end

--- Puts each element in its column of every row, and clears what is off the diagonal.
function builtins.diag_embed.composite(x, offset, dim1, dim2)
  if x:ndim() == 0 then raise("needs at least 1 dimension, got a 0-d tensor") end
  local row = x:pad({ size_math.max(offset, 0), size_math.max(-offset, 0) })
  local columns = moth.range(1, row:size(-1), { device = x:device() })
  local matrices = row:unsqueeze(-2):masked_fill(columns:ne(columns:unsqueeze(2) + offset), 0)
  return matrices:movedim({ -2, -1 }, { dim1, dim2 }):contiguous()
end

builtins.diag = {
  schema = "(Tensor x, int diagonal=0) -> Tensor",
  named = function(_, x) return #x == 1 and { false, false } or { false } end,
  lacks = "nested " .. MOVES_ONLY,
}

function builtins.diag.composite(x, offset)
  if x:ndim() == 1 then return x:diag_embed(offset) end
  if x:ndim() ~= 2 then raise("needs a vector or a matrix, got %s; use diagonal or diag_embed", shape_of(x)) end
  return x:diagonal(offset):clone()
end

-- Pixels

--- The entry of an op that moves blocks of pixels between the channels and the image.
---@param factor string the argument's name
---@param plan fun(c: integer, h: integer, w: integer, r: integer): integer[]?, integer[]?, integer[]? gives the five
---  sizes that an image is split into, their new order, and the result's three sizes; nothing if `r` does not divide
---@return moth.Builtin
local function of_pixels(factor, plan)
  local function composite(x, r)
    if x:ndim() < 3 then raise("needs channels, height and width, got %s", shape_of(x)) end
    if r < 1 then raise("the factor must be at least 1, got %.0f", r) end
    local shape = x:shape()
    local split, order, sizes = plan(x:size(-3), x:size(-2), x:size(-1), r)
    if not (split and order and sizes) then raise("%s does not divide into blocks of %.0fx%.0f", shape_of(x), r, r) end
    local blocks = x:reshape({ product(shape, 1, #shape - 3), unpack(split) }):permute({ 1, unpack(order) })
    return blocks:clone():view(table.move(sizes, 1, 3, #shape - 2, shape))
  end
  return {
    schema = ("(Tensor x, int %s) -> Tensor"):format(factor),
    composite = composite,
    named = kits.same_names,
    nested = function(call, x) return kits.elements.on_last(call, x, 3) end,
    lacks = MOVES_ONLY,
  }
end

builtins.pixel_shuffle = of_pixels("upscale_factor", function(c, h, w, r)
  if c % (r * r) == 0 then return { c / (r * r), r, r, h, w }, { 2, 5, 3, 6, 4 }, { c / (r * r), h * r, w * r } end
end)
builtins.pixel_unshuffle = of_pixels("downscale_factor", function(c, h, w, r)
  if h % r == 0 and w % r == 0 then return { c, h / r, r, w / r, r }, { 2, 4, 6, 3, 5 }, { c * r * r, h / r, w / r } end
end)

return builtins
