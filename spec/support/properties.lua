--- Seeded tests of chains of views, broadcasting and overlapping writes, on any device. The model of a view is an array
--- of the positions that it shows of its base.
local VIEWS = require("spec.support.views")
local helpers = require("spec.support.helpers")
local moth = require("moth")
local reference = require("spec.support.reference")

local at, check, integer, pick, random =
  reference.at, reference.check, reference.integer, reference.pick, reference.random

local NAMES = {}
for name in pairs(VIEWS) do
  NAMES[#NAMES + 1] = name
end
table.sort(NAMES)

local function same(value) return value end

local function on(device, array, layout)
  return (reference.arrange(reference.tensor(array, "contiguous"), layout or pick(reference.LAYOUTS), device))
end

local function whole(t)
  local places = reference.array(t:shape(), "int64", function(_, position) return position end)
  return { tensor = t, places = places, text = reference.show({ dtype = t:dtype(), shape = t:shape() }) }
end

--- The view after one more op. `source` maps an index of the result to one of the view.
local function after(view, name, args, shape, source)
  return {
    tensor = moth[name](view.tensor, unpack(args)),
    places = reference.array(shape, "int64", function(index) return at(view.places, source(index)) end),
    text = ("%s:%s%s"):format(view.text, name, helpers.show(args)),
  }
end

--- One to five random views, each of the last.
local function chain(t)
  local view = whole(t)
  for _ = 1, integer(1, 5) do
    local shape, name = view.places.shape, pick(NAMES)
    local dim = integer(1, math.max(#shape, 1))
    if #shape < (name == "diagonal" and 2 or 1) or shape[dim] == 0 then name = "unsqueeze" end
    if #shape < 8 then view = after(view, name, VIEWS[name](shape, dim)) end
  end
  return view
end

--- A view of the given shape, at a random place in a cube, with its dimensions in a random order.
local function window(t, shape)
  local view = whole(t)
  view = after(view, "permute", VIEWS.permute(t:shape()))
  while #view.places.shape > #shape do
    view = after(view, "select", VIEWS.select(view.places.shape, 1))
  end
  for dim, size in ipairs(shape) do
    local step = integer(1, math.floor((t:size(1) - 1) / math.max(size - 1, 1)))
    local first, result = integer(1, t:size(1) - (size - 1) * step), { unpack(view.places.shape) }
    result[dim] = size
    view = after(view, "slice", { dim, first, first + (size - 1) * step, step }, result, function(index)
      local source = { unpack(index) }
      source[dim] = first + (index[dim] - 1) * step
      return source
    end)
  end
  return view
end

local function shown(view, base)
  return reference.map(function(place) return base.values[place] end, base.dtype, view.places)
end

--- The base after an array is written through a view, or nil if the view shows an element twice.
local function written(view, base, array)
  local result, seen = reference.map(same, base.dtype, base), {}
  for position, place in ipairs(view.places.values) do
    if seen[place] then return nil end
    result.values[place], seen[place] = array.values[position], true
  end
  return result
end

local function cube(dtypes)
  return random(pick({ { 9 }, { 600 }, { 4, 4 }, { 5, 5 }, { 37, 37 }, { 3, 3, 3 }, { 3, 3, 3, 3 } }), pick(dtypes))
end

-- Each op with the number of its sources, and what it makes of the elements.
local WRITES = {
  { "copy_", 1, function(_, a) return a end },
  { "add_", 1, function(x, a) return x + a end },
  { "sub_", 1, function(x, a) return x - a end },
  { "mul_", 1, function(x, a) return x * a end },
  { "clamp_", 2, function(x, low, high) return math.min(math.max(x, low), high) end },
}

local PROPERTIES = {
  ["a chain of views shows the right elements, which reshape keeps in order"] = function(device)
    local base = random(reference.shape(), pick(reference.DTYPES))
    local view = chain(on(device, base))
    local expected = shown(view, base)
    check(expected, view.tensor, view.text, 0)
    check(reference.vector(expected.values, base.dtype), view.tensor:reshape({ #expected.values }), view.text, 0)
  end,

  ["a write through a chain changes just those elements, or none if one is shown twice"] = function(device)
    local base = random(reference.shape(), pick(reference.DTYPES))
    local t = on(device, base)
    local view = chain(t)
    local source = random(reference.narrower(view.places.shape), base.dtype)
    local expected = written(view, base, reference.map(same, base.dtype, source, view.places))
    local function write() view.tensor:copy_(on(device, source)) end
    if expected then
      write()
    else
      helpers.raises(write, "copy_", "share memory")
    end
    check(expected or base, t, view.text, 0)
  end,

  ["a chain broadcasts against other tensors, on either side"] = function(device)
    local base = random(reference.shape(), pick(reference.NUMERIC))
    local view = chain(on(device, base))
    local shape = { unpack(view.places.shape) }
    for dim, size in ipairs(shape) do
      shape[dim] = size == 1 and integer(1, 2) or size
    end
    local other, mask = random(reference.narrower(shape), base.dtype), random(reference.narrower(shape), "bool")
    local function chosen(condition, a, b) return condition == 1 and a or b end
    local expected = reference.map(chosen, base.dtype, mask, shown(view, base), other)
    check(expected, moth.where(on(device, mask), view.tensor, on(device, other)), view.text, 0)
    expected = reference.map(function(a, b) return a - b end, base.dtype, other, shown(view, base))
    check(expected, on(device, other) - view.tensor, view.text, 0)
  end,

  ["the gradient of a chain goes to the elements that it shows"] = function(device)
    local base = random(reference.shape(), "float64")
    local t = on(device, base):requires_grad_()
    local view = chain(t)
    if view.text:find("detach") then return assert(not view.tensor:requires_grad(), view.text) end
    local weights, expected =
      random(view.places.shape, "float64"), reference.map(function() return 0 end, "float64", base)
    for position, place in ipairs(view.places.values) do
      expected.values[place] = expected.values[place] + weights.values[position]
    end
    view.tensor:backward(on(device, weights))
    check(expected, t.grad, view.text, 0)
  end,

  ["a write reads sources in the same storage as they were before it"] = function(device)
    local base, write, shape = cube(reference.NUMERIC), pick(WRITES), {}
    for dim = 1, integer(math.max(#base.shape - 1, 1), #base.shape) do
      shape[dim] = integer(math.ceil(base.shape[1] / 3), base.shape[1])
    end
    local t = on(device, base)
    local target, tensors, arrays = window(t, shape), {}, {}
    local text = ("%s into %s"):format(write[1], target.text)
    for i = 1, write[2] do
      local source = window(t, reference.narrower(shape))
      tensors[i], arrays[i], text = source.tensor, shown(source, base), text .. " from " .. source.text
    end
    local result = reference.map(write[3], base.dtype, shown(target, base), unpack(arrays))
    moth[write[1]](target.tensor, unpack(tensors))
    check(written(target, base, result), t, text, 0)
  end,
}

--- Declares the tests, each of `rounds` random cases.
return function(device, rounds)
  for title, property in pairs(PROPERTIES) do
    require("busted").it(("on %s, %s"):format(device, title), function()
      reference.seed(#title)
      for _ = 1, rounds do
        moth.scope(property, device)
      end
    end)
  end
end
