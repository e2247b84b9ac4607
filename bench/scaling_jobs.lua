-- The ways in which a job can grow, for scaling.lua. `prepare(size)` makes a job's inputs, and returns its work.
local moth = require("moth")

local nn = moth.nn

---@type { title: string, size: integer, prepare: fun(size: integer): function }[]
local jobs = {}

local function prepared(title, size, prepare) jobs[#jobs + 1] = { title = title, size = size, prepare = prepare } end

local function job(title, size, work)
  prepared(title, size, function(n)
    return function() work(n) end
  end)
end

local function list_of(count, make)
  local list = {}
  for i = 1, count do
    list[i] = make(i)
  end
  return list
end

local function small() return moth.ones({ 4 }) end

local function leaf() return small():requires_grad_() end

local function repeated(count, fn, x)
  for _ = 1, count do
    x = fn(x)
  end
  return x
end

local function forward(_, call) return call:forward() end

local function new_mode() return moth.mode({ name = "idle", fallback = forward }) end

local function new_wrapper()
  return moth.wrapper({
    name = "idle",
    fallback = function(self, call) return self:wrap(self:unwrap(call):forward()) end,
  })
end

-- ---- Gradients ----

job("backward: ops in a chain", 1e4, function(n) repeated(n, moth.sin, leaf()):sum():backward() end)

job("backward: uses of one tensor", 1e4, function(n)
  local w = leaf()
  repeated(n, function(total) return total + w end, w):sum():backward()
end)

job("backward: leaves", 3e3, function(n) moth.cat(list_of(n, leaf)):sum():backward() end)

job("backward: writes to one tensor", 3e3, function(n) repeated(n, moth.sin_, leaf() * 1):sum():backward() end)

job(
  "backward: rows of 256 from `unbind`",
  500,
  function(n) moth.stack(moth.ones({ n, 256 }):requires_grad_():unbind()):sum():backward() end
)

job("backward: scopes in one graph", 3e3, function(n)
  moth.scope(function()
    repeated(n, function(x) return moth.scope(moth.sin, x) end, leaf()):sum():backward()
  end)
end)

job("grad: ops", 5e3, function(n)
  moth.grad(function(x) return repeated(n, moth.sin, x):sum() end)(small())
end)

job("grad: tensors in its argument", 2e3, function(n)
  moth.grad(function(list) return moth.cat(list):sum() end)(list_of(n, small))
end)

job("jvp: ops", 3e3, function(n)
  moth.jvp(function(x) return repeated(n, moth.sin, x) end, small(), small())
end)

job("jvp: tensors of 256 in a `cat`", 500, function(n)
  local list = list_of(n, function() return moth.ones({ 256 }) end)
  moth.jvp(function(named) return moth.cat(named.list) end, { list = list }, { list = list })
end)

-- ---- Tensors ----

job("Live tensors", 2e4, function(n) list_of(n, small) end)

job("Tensors in a scope", 5e4, function(n) moth.scope(repeated, n, moth.neg, small()) end)

job("Tensors that a scope returns", 2e4, function(n) moth.scope(list_of, n, small) end)

job("Tensors kept from a scope", 1e4, function(n)
  moth.scope(list_of, n, function() return small():keep() end)
end)

job("Scopes in a scope, each giving a leaf a gradient", 500, function(n)
  moth.scope(list_of, n, function()
    local w = leaf()
    moth.scope(function() w:sum():backward() end)
    return w
  end)
end)

job("Tensors in `stack`, `cat` and `unbind`", 1e4, function(n) moth.cat(moth.stack(list_of(n, small)):unbind()) end)

prepared("Elements in `tensor` and `totable`", 4e5, function(n)
  local numbers = list_of(n, math.sin)
  return function() moth.tensor(numbers):totable() end
end)

-- ---- Files ----

local function through_file(format, content)
  local reserved = os.tmpname()
  local path = reserved .. "." .. format
  moth.save(path, content)
  local loaded = moth.load(path)
  os.remove(path)
  os.remove(reserved)
  return loaded
end

for _, format in ipairs({ "safetensors", "npz", "pt" }) do
  prepared(("Tensors in a .%s file, saved and loaded"):format(format), 1e3, function(n)
    local tensors = {}
    for i = 1, n do
      tensors["layer." .. i] = small()
    end
    return function() through_file(format, tensors) end
  end)
end

-- ---- Networks ----

local function layer() return nn.Linear(2, 2) end

job("Layers in a module: making it, `to`, and its state", 500, function(n)
  local model = nn.ModuleList(list_of(n, layer)):to("float64"):eval()
  model:load_state_dict(model:state_dict())
  return tostring(model)
end)

prepared("Groups of an optimizer: making it, a step, and its state", 1e3, function(n)
  local groups = list_of(n, function()
    local w = leaf()
    w.grad = small()
    return { params = { w } }
  end)
  return function()
    local optimizer = moth.optim.Adam(groups)
    optimizer:step()
    optimizer:load_state_dict(optimizer:state_dict())
  end
end)

-- ---- Dispatch ----

job("Ops in a library: defined, called and closed", 1e3, function(n)
  local library, x = moth.library("scaling"), small()
  for i = 1, n do
    library:def(("op%d(Tensor x) -> Tensor"):format(i))
    library:impl("op" .. i, moth.neg)
    moth.ops.scaling["op" .. i](x)
  end
  library:close()
end)

job("Modes and wrappers, each used once", 2e3, function(n)
  list_of(n, function()
    local mode = new_mode()
    return { mode, moth.with(mode, moth.neg, new_wrapper():wrap(small())) }
  end)
end)

job("Nested modes, around 1,000 ops", 20, function(n)
  local function nest(depth)
    if depth == 0 then return repeated(1000, moth.neg, small()) end
    return moth.with(new_mode(), nest, depth - 1)
  end
  nest(n)
end)

local function wrapped(depth)
  return repeated(depth, function(t) return new_wrapper():wrap(t) end, small())
end

job("Nested wrappers, around 300 ops", 40, function(n) repeated(300, moth.neg, wrapped(n)) end)

job("Nested wrappers, around 10 errors", 40, function(n)
  local t = wrapped(n)
  list_of(10, function() return pcall(moth.view, t, { 3 }) end)
end)

job("Coroutines that wait inside a block, each with 100 ops", 100, function(n)
  local mode = new_mode()
  local function work() return coroutine.yield(), repeated(100, moth.neg, small()) end
  local waiting = list_of(n, function() return coroutine.create(moth.with) end)
  for _ = 1, 2 do
    for _, each in ipairs(waiting) do
      assert(coroutine.resume(each, mode, work))
    end
  end
end)

job("Nested coroutines with a block each, around 10,000 ops", 10, function(n)
  local function nest(depth)
    if depth == 0 then return repeated(1e4, moth.neg, small()) end
    return coroutine.wrap(moth.no_grad)(nest, depth - 1)
  end
  nest(n)
end)

job("Depth of the Lua stack, under 100 backward passes with autocast and 100 errors", 500, function(n)
  local w, keeper = moth.ones({ 2, 2 }):requires_grad_(), new_mode()
  keeper:update({ fallback = function(_, call) error(call) end })
  local _, faulty = pcall(moth.with, keeper, moth.view, w, { 3 })
  local function work()
    w:matmul(w):sum():backward()
    return pcall(faulty.forward, faulty)
  end
  local function descend(depth) return (depth == 0 and list_of(100, work) or descend(depth - 1)) end
  moth.with(require("moth.modes.autocast")(), descend, n)
end)

-- ---- Graphs ----

local function chain_of(count)
  return function(x) return repeated(count, moth.sin, x) end
end

job(
  "trace: ops, saved, loaded and replayed",
  2e3,
  function(n) through_file("mothgraph", moth.trace(chain_of(n), small()))(small()) end
)

job("compile: ops", 2e3, function(n) moth.compile(chain_of(n))(small()) end)

job("lazy: ops", 2e3, function(n) chain_of(n)(require("moth.wrappers.lazy"):wrap(small())):eval() end)

job("compile: tensors of 5,000 in one step", 200, function(n)
  local all = list_of(n, function() return moth.ones({ 5000 }) end)
  moth.compile(function()
    moth.map(all, function(x) return x:mul_(2):add_(1) end)
  end)()
end)

job("compile: breaks", 1e3, function(n)
  moth.compile(repeated)(n, function(x) return x * (x + 1):amax():item() % 3 end, moth.ones({ 5000 }))
end)

job("compile: points, each paired with 1,000", 1e4, function(n)
  moth.compile(function(x) return (x:unsqueeze(2) - x:slice(1, 1, 1000)):square():sum(3):sum(2) end)(
    moth.rand({ math.max(n, 1000), 3 })
  )
end)

job("scan: steps, with the gradient", 2e4, function(n)
  moth.grad(function(x)
    return moth.scan(function(y) return y:sin() end, x, n):sum()
  end)(small())
end)

job("scan: ops in its step", 500, function(n) moth.scan(chain_of(n), small(), 8) end)

-- ---- Models ----

job(
  "Nodes in an ONNX file, saved, loaded and run",
  1e3,
  function(n) through_file("onnx", moth.trace(chain_of(n), small()))(small()) end
)

job("Steps of an LSTM, with the gradient", 2e3, function(n) nn.LSTM(4, 8)(moth.ones({ n, 1, 4 })):sum():backward() end)

job("Rows that are written through views, with the gradient", 2e3, function(n)
  local path, w = moth.zeros({ n + 1, 4 }), leaf()
  for i = 1, n do
    path[i + 1] = path[i] + w
  end
  path:sum():backward()
end)

job("Checkpoints in a chain", 500, function(n)
  repeated(n, function(x) return moth.checkpoint(chain_of(3), x) end, leaf()):sum():backward()
end)

job("Matrices of 3x3 in `svd`", 1e4, function(n) moth.linalg.svd(moth.rand({ n, 3, 3 })) end)

job("The length of an FFT", 1e5, function(n) moth.fft.rfft(moth.ones({ n })) end)

return jobs
