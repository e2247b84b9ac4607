--- Random layers of odd shapes. The plain ops must agree with float64, and plans must have the plain ops' bits.
local moth = require("moth")

local function between(low, high) return moth.randint(low, high, {}):item() end

local function pick(list) return list[between(1, #list)] end

local function maybe(value) return between(0, 1) == 1 and value or nil end

local function weights(shape) return moth.randn(shape) / math.sqrt(moth.empty(shape):numel() / shape[1]) end

--- Each takes the shape of a result and its dimension of channels, and gives a function and its tensors.
local STEPS = {
  function() return moth.relu end,
  function() return moth.relu_ end,
  function() return moth.gelu end,
  function() return moth.hardswish end,
  function()
    return function(y) return y:hardtanh_(-0.5, 1) end
  end,
  function()
    return function(y) return 2 - y:clamp(nil, 0.75) end
  end,
  function()
    return function(y) return y:sigmoid() * y end
  end,
  function(shape) return moth.add_, moth.randn(shape) end,
  function(shape)
    return function(y, other) return other:sub(y, { alpha = 0.5 }) end, moth.randn(shape)
  end,
  function(shape, dim)
    for d = 1, #shape do
      shape[d] = (d == dim or (d < dim and dim < #shape and maybe(true))) and shape[d] or 1
    end
    return moth.mul, moth.randn(shape)
  end,
  function(shape, dim)
    shape[dim] = 1
    return moth.maximum, moth.randn(shape)
  end,
  function(shape, dim)
    if dim ~= 2 then return moth.neg end
    local rows = moth.rand({ 4, shape[2] }) + 0.5
    return function(y, by) return y:batch_norm(by[1], by[2], by[3], by[4]) end, rows
  end,
}

local function convolution(x)
  local channels, kind = x:size(-3), between(1, 6)
  local is_odd = kind == 6 or (kind <= 3 and between(1, 3) == 1)
  local groups = kind == 1 and channels or (kind == 2 and channels % 2 == 0) and 2 or 1
  local outputs = kind == 1 and channels * pick({ 1, 1, 1, 2 }) or groups * pick({ 12, 19, 32, 37, 48, 70 })
  local kernel = kind == 3 and { 1, 1 } or kind < 6 and maybe({ 3, 3 }) or { between(1, 4), between(1, 5) }
  local stride, dilation = is_odd and { between(1, 3), between(1, 2) } or 1, is_odd and between(1, 2) or 1
  local padding = {}
  for d = 1, 2 do
    local least = math.ceil((dilation * (kernel[d] - 1) + 1 - x:size(d - 3)) / 2)
    padding[d] = math.max(kind == 3 and 0 or between(0, 2), least)
  end
  local function call(y, weight, bias) return y:conv2d(weight, bias, stride, padding, dilation, groups) end
  return call, weights({ outputs, channels / groups, kernel[1], kernel[2] }), maybe(moth.randn({ outputs }))
end

local function pooling()
  local size, stride, ceil_mode = between(2, 3), maybe(between(1, 2)), maybe(true)
  return function(y) return y:max_pool2d(size, { stride = stride, padding = 1, ceil_mode = ceil_mode }) end
end

local function product(x)
  local weight = weights({ pick({ 33, 48, 65, 130 }), x:size(-1) })
  weight = maybe(weight:t():contiguous():t()) or weight
  if maybe(true) then return moth.matmul, weight:t() end
  return moth.linear, weight, maybe(moth.randn({ weight:size(1) }))
end

local function random_input(is_image)
  local batch = maybe(between(1, 3))
  local shape = is_image and { pick({ 1, 3, 13, 24, 34, 64, 200 }), between(1, 14), between(1, 19) }
    or { pick({ 17, 25, 49, 107, 290 }), pick({ 67, 128, 200 }) }
  local x = moth.randn(batch and { batch, unpack(shape) } or shape)
  if is_image then return between(1, 4) == 1 and x:movedim(-3, -1):contiguous():movedim(-1, -3) or x end
  return between(1, 4) == 1 and moth.cat({ x, x }, -1):narrow(-1, 2, shape[2]) or x
end

--- A few heads with their steps, as a function of an input in any dtype. It gives its last value, and perhaps another.
local function random_network(x, is_image)
  local calls, y = {}, x
  local function add(fn, a, b)
    calls[#calls + 1], y = { fn, a, b }, fn(y, a, b)
  end
  for i = 1, between(1, 3) do
    add((not is_image and product or (i > 1 and between(1, 3) == 1) and pooling or convolution)(y))
    for _ = 1, between(0, 4) do
      add(pick(STEPS)(y:shape(), is_image and y:ndim() - 2 or y:ndim()))
    end
  end
  local also = maybe(between(1, #calls))
  return function(value)
    local function like(t) return t and t:to(value:dtype()) end
    local values = {}
    for i, call in ipairs(calls) do
      local arguments = { like(call[2]), like(call[3]) }
      value = call[1](value, unpack(arguments))
      values[i] = value
    end
    return moth.cat({ value:flatten(), also and values[also]:flatten() or nil })
  end
end

local function check(seed)
  moth.seed(seed)
  local is_image = seed % 4 > 0
  local x = random_input(is_image)
  local network = random_network(x, is_image)
  local plain, exact = network(x), network(x:to("float64"))
  local error = (plain - exact):abs():amax():item() / (1 + exact:abs():amax():item())
  assert(error < 3e-6, ("case %d is off by %g"):format(seed, error))
  local compiled, graph = moth.compile(function() return moth.scope(network, x) end), moth.trace(network, x)
  for call = 1, 3 do
    moth.configure({ threads = call })
    assert(compiled():equal(plain), ("case %d differs when compiled, in call %d"):format(seed, call))
    assert(graph(x):equal(plain), ("case %d differs as a graph, in call %d"):format(seed, call))
  end
end

return function(count)
  for seed = 1, count do
    moth.scope(check, seed)
  end
  io.write(count, " cases agree")
end
