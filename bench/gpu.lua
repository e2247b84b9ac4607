--- Work on a GPU. Each batch of calls ends with a wait, so the time is that of the GPU. gpu.py is its twin.
--- With MOTH_DEVICE=cpu both run without one, which shows that they agree.
local moth = require("moth")
local timing = require("timing")

local SECONDS, DEVICE = 0.3, os.getenv("MOTH_DEVICE") or "cuda"
local synchronize = DEVICE == "cpu" and function() end or moth.cuda.synchronize

local work = {}

---@param calls integer
---@param fn function
---@return number seconds for each call
local function best(calls, fn, a, b)
  local function batch()
    for _ = 1, calls do
      fn(a, b)
    end
    synchronize()
  end
  batch() -- which loads the kernels
  return timing.best(batch, SECONDS) / calls
end

---@param how "scope"?
function work.launch(how)
  local x = moth.ones({ 4 }, { device = DEVICE })
  local function adds()
    for _ = 1, 20 do
      x:add(x)
    end
  end
  return (how == "scope" and best(20, moth.scope, adds) or best(20, adds)) / 20, x:add(x):sum():item()
end

--- Numbers from -0.4 to 0.6, which are the same on both sides.
---@param dtype string
---@param shape integer[]
local function noise(dtype, shape)
  local count = moth.empty(shape, { device = "meta" }):numel()
  local places = moth.range(1, count, { dtype = "float64", device = DEVICE })
  return moth.scope(function() return ((places:sin() * 43758.5453) % 1 - 0.4):to(dtype):view(shape) end)
end

local SQUARE = {
  add = function(x, y) return x + y end,
  add_row = function(x, y) return x + y[1] end,
  exp = function(x) return x:exp() end,
  gelu = function(x) return x:gelu() end,
  sum = function(x) return x:sum() end,
  sum_first = function(x) return x:sum(1) end,
  sum_last = function(x) return x:sum(2) end,
  argmax = function(x) return x:argmax(2) end,
  softmax = function(x) return x:softmax(-1) end,
  layer_norm = function(x, y) return x:layer_norm({ x:size(2) }, y[1], y[2]) end,
  transpose = function(x) return x:t():contiguous() end,
  sort = function(x) return x:sort() end,
  matmul = function(x, y) return x:matmul(y) end,
  linear = function(x, y) return x:linear(y, y[1]) end,
  chain = moth.compile(function(x, y) return (x * y + 1):relu() * x - y end),
  dots = moth.compile(function(x, y) return (x * y):sum(2) end),
  conv2d = function(x, y) return x:conv2d(y, { padding = 1 }) end,
  attention = function(x, y) return x:scaled_dot_product_attention(y, y, { is_causal = true }) end,
}

--- A scope frees each result at once, as Python's reference counts do.
---@param op string
---@param dtype string
---@param size integer
---@param how "collected"?
function work.square(op, dtype, size, how)
  local shapes = ({
    conv2d = { { 32, 64, size, size }, { 64, 64, 3, 3 } },
    attention = { { 8, 12, size, 64 }, { 8, 12, size, 64 } },
  })[op] or { { size, size }, { size, size } }
  local x, y = noise(dtype, shapes[1]), noise(dtype, shapes[2])
  local result = moth.scope(function() return SQUARE[op](x, y):to("float32"):abs():mean():item() end)
  collectgarbage()
  if how == "collected" then return best(20, SQUARE[op], x, y), result end
  return best(20, moth.scope, function() SQUARE[op](x, y) end), result
end

--- The second of two epochs of the Fashion-MNIST example's step, on noise of that shape, and an early loss.
---@param how "compiled"?
function work.epoch(how)
  local nn, images = moth.nn, noise("float32", { 60000, 784 })
  local labels = images:slice(2, 1, 10):argmax(2)
  local order = moth.range(0, 59999, { device = DEVICE }) * 7919 % 60000 + 1
  local model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10)):to(DEVICE)
  for _, each in ipairs(model:parameters()) do
    moth.no_grad(each.copy_, each, (noise("float32", each:shape()) - 0.1) / 16)
  end
  local optimizer, seconds, early = moth.optim.Adam(model:parameters(), { lr = 1e-3 }), nil, nil
  local function learn(rows)
    local loss = moth.cross_entropy(model(images:index_select(1, rows)), labels:index_select(1, rows))
    loss:backward()
    optimizer:step()
    optimizer:zero_grad()
    return loss
  end
  local run = how and moth.compile(learn) or learn
  local function step(first)
    local loss = run(order:slice(1, first, first + 63))
    early = early or first > 1000 and loss:item()
  end
  for _ = 1, 2 do
    local start = moth.clock()
    for first = 1, labels:numel(), 64 do
      moth.scope(step, first)
    end
    synchronize()
    seconds = moth.clock() - start
  end
  return seconds, early
end

return work
