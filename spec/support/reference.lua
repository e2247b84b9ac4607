--- Tensors in plain Lua, computed in the most obvious way, and seeded generators of inputs for them.
--- An array is { shape, dtype, values }, with its values in row-major order and a bool as 0 or 1.
local input = require("moth.testing.input")
local moth = require("moth")

local reference = {}

reference.FLOATS, reference.NUMERIC, reference.DTYPES = input.FLOATS, input.NUMERIC, input.ALL
reference.is_float = input.is_float
reference.LAYOUTS = { "contiguous", "reversed", "shuffled", "stepped", "padded" }

local FORMATS = {
  float16 = { digits = 11, lowest = -24, highest = 16, tolerance = 1e-3 },
  bfloat16 = { digits = 8, lowest = -133, highest = 128, tolerance = 8e-3 },
  float32 = { digits = 24, lowest = -149, highest = 128, tolerance = 2e-6 },
  float64 = { tolerance = 1e-13 },
}
local RANGES = { uint8 = { 0, 2 ^ 8 }, int8 = { -2 ^ 7, 2 ^ 8 }, int32 = { -2 ^ 31, 2 ^ 32 } }

--- The relative error that one op may make in a dtype.
function reference.tolerance(dtype) return FORMATS[dtype] and FORMATS[dtype].tolerance or 0 end

--- To the nearest integer, and a tie to the even one.
function reference.round(x)
  local low = math.floor(x)
  return (x - low > 0.5 or (x - low == 0.5 and low % 2 == 1)) and low + 1 or low
end

--- A number as a dtype holds it.
function reference.cast(x, dtype)
  if dtype == "bool" then return (x and x ~= 0) and 1 or 0 end
  if type(x) == "boolean" then return x and 1 or 0 end
  local format, range = FORMATS[dtype], RANGES[dtype]
  if not format then
    x = x < 0 and math.ceil(x) or math.floor(x)
    return range and (x - range[1]) % range[2] + range[1] or x
  end
  if not format.digits or x - x ~= 0 then return x end
  local unit = 2 ^ math.max(select(2, math.frexp(x)) - format.digits, format.lowest)
  x = reference.round(x / unit) * unit
  return math.abs(x) >= 2 ^ format.highest and x * math.huge or x
end

function reference.numel(shape)
  local count = 1
  for _, size in ipairs(shape) do
    count = count * size
  end
  return count
end

--- Counts through a shape, giving the position and the index. The index is one table, which changes.
function reference.indices(shape)
  local index, position, count = {}, 0, reference.numel(shape)
  for dim = 1, #shape do
    index[dim] = 1
  end
  return function()
    for dim = position > 0 and #shape or 0, 1, -1 do
      index[dim] = index[dim] % shape[dim] + 1
      if index[dim] > 1 then break end
    end
    position = position + 1
    if position <= count then return position, index end
  end
end

--- Where an index lies among the values of a shape, which is broadcast to meet it.
function reference.position(shape, index)
  local position, skipped = 0, #index - #shape
  for dim = 1, #shape do
    position = position * shape[dim] + (shape[dim] > 1 and index[dim + skipped] - 1 or 0)
  end
  return position + 1
end

function reference.at(array, index) return array.values[reference.position(array.shape, index)] end

--- The array whose elements are `element(index, position)`.
function reference.array(shape, dtype, element)
  local values, cast = {}, reference.cast
  for position, index in reference.indices(shape) do
    values[position] = cast(element(index, position), dtype)
  end
  return { shape = shape, dtype = dtype, values = values }
end

function reference.vector(values, dtype)
  return reference.array({ #values }, dtype, function(_, position) return values[position] end)
end

function reference.broadcast(shapes)
  local result = {}
  for _, shape in ipairs(shapes) do
    while #result < #shape do
      table.insert(result, 1, 1)
    end
    for dim, size in ipairs(shape) do
      if size ~= 1 then result[dim + #result - #shape] = size end
    end
  end
  return result
end

--- Applies `fn` to the elements of up to three arrays, which are broadcast.
function reference.map(fn, dtype, a, b, c)
  local at, shape = reference.at, reference.broadcast({ a.shape, b and b.shape, c and c.shape })
  return reference.array(
    shape,
    dtype,
    function(index) return fn(at(a, index), b and at(b, index), c and at(c, index)) end
  )
end

-- Generators

local state = 1

function reference.seed(seed) state = seed end

function reference.integer(low, high)
  state = state * 48271 % 2147483647
  return low + state % (high - low + 1)
end

function reference.pick(list) return list[reference.integer(1, #list)] end

function reference.permutation(count)
  local order = {}
  for i = 1, count do
    table.insert(order, reference.integer(1, i), i)
  end
  return order
end

--- A small shape of `least` to `most` dimensions, which now and then is empty.
function reference.shape(least, most)
  local shape = {}
  for dim = 1, reference.integer(least or 0, most or 4) do
    shape[dim] = reference.integer(1, 25) == 1 and 0 or reference.integer(1, 4)
  end
  return shape
end

--- A shape that broadcasts to the given one.
function reference.narrower(shape)
  local result = { unpack(shape, reference.integer(1, 2) == 1 and 1 or reference.integer(1, #shape + 1)) }
  for dim, size in ipairs(result) do
    result[dim] = reference.integer(1, 3) == 1 and 1 or size
  end
  return result
end

--- Small integers, or eighths in a float dtype: every dtype holds them exactly, and ties are common.
function reference.random(shape, dtype)
  local scale, values = FORMATS[dtype] and 8 or 1, {}
  local low, high = (dtype == "bool" or dtype == "uint8") and 0 or -4 * scale, dtype == "bool" and 1 or 4 * scale
  for position = 1, reference.numel(shape) do
    values[position] = reference.integer(low, high) / scale
  end
  return { shape = shape, dtype = dtype, values = values }
end

-- Between arrays and tensors

--- The shape of a tensor that can hold `shape` in a layout, and a function that gives the view of it.
local function frame_for(shape, layout)
  if layout == "offset" or layout == "spread" then
    local step = layout == "spread" and 2 or 1
    return { step * reference.numel(shape) + 2 }, function(t) return t:slice(1, 2, -2, step):view(shape) end
  end
  local order, stored = reference.permutation(#shape), {}
  for dim, size in ipairs(shape) do
    order[dim] = layout == "shuffled" and order[dim] or layout == "reversed" and #shape + 1 - dim or dim
    stored[order[dim]] = layout == "stepped" and 2 * size or layout == "padded" and size + 2 or size
  end
  return stored,
    function(t)
      t = t:permute(order)
      for dim = 1, #shape do
        t = layout == "stepped" and t:slice(dim, 2, -1, 2) or layout == "padded" and t:slice(dim, 2, -2) or t
      end
      return t
    end
end

--- A copy of a CPU tensor as a view of a larger one, which is also returned, and whose other elements hold 99. Beside
--- the LAYOUTS there are "offset", which is contiguous but not aligned, and "spread", which has its strides doubled.
function reference.arrange(dense, layout, device)
  local stored, view = frame_for(dense:shape(), layout)
  local frame = moth.full(stored, 99, { dtype = dense:dtype() })
  local t = view(frame):copy_(dense)
  if not device then return t, frame end
  frame = frame:to(device)
  return view(frame), frame
end

--- An array as a tensor with one of the LAYOUTS, by default any.
function reference.tensor(array, layout)
  layout = layout or reference.pick(reference.LAYOUTS)
  local dense = moth.tensor(array.values, { dtype = array.dtype }):view(array.shape)
  return layout == "contiguous" and dense or (reference.arrange(dense, layout))
end

function reference.read(t)
  local host = t:device() == "cpu" and t or t:to("cpu")
  return { shape = t:shape(), dtype = t:dtype(), values = host:to("float64"):reshape({ t:numel() }):totable() }
end

function reference.show(array) return ("%s {%s}"):format(array.dtype, table.concat(array.shape, ", ")) end

--- Asserts that a tensor has an array's shape, dtype and values. `slack` multiplies the rounding error that a float
--- dtype is allowed, and 0 demands equality. The error is relative to an element's size plus `floor`, by default 1.
function reference.check(expected, t, label, slack, floor)
  local got = reference.read(t)
  if reference.show(got) ~= reference.show(expected) then
    error(("%s: expected %s, got %s"):format(label, reference.show(expected), reference.show(got)), 2)
  end
  local tolerance = reference.tolerance(expected.dtype) * (slack or 1)
  local options = { rtol = tolerance, atol = tolerance * (floor or 1), equal_nan = true }
  options.msg = ("%s, of %s"):format(label, reference.show(got))
  moth.testing.assert_close(got.values, expected.values, options)
end

return reference
