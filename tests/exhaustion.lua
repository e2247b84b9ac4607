--- The jobs of exhaustion_test.c. Each makes what lasts, and gives a function to try and the number that this gives.
local moth = require("moth")
local refuse = rawget(_G, "refuse")

jit.off()

local jobs = {}

--- What comes back from a file.
local function copy(extension, content)
  local path = os.tmpname()
  os.remove(path)
  moth.save(path .. extension, content)
  local ok, loaded = pcall(moth.load, path .. extension)
  os.remove(path .. extension)
  return ok and loaded or error(loaded, 0)
end

--- With no learning, each step has the same loss, but the optimizer still builds its state.
function jobs.training()
  local model = moth.nn.Linear(2, 9)
  local optimizer = moth.optim.Adam(model:parameters(), { lr = 0 })
  local inputs, classes = moth.zeros({ 9, 2 }), moth.ones({ 9 }, { dtype = "int64" })
  model.bias:detach():fill_(1)
  return function()
    optimizer:zero_grad()
    local loss = moth.cross_entropy(model(inputs):relu(), classes)
    loss:backward()
    optimizer:step()
    return loss:item() + model.bias.grad:get(2)
  end,
    math.log(9) + 1 / 9
end

--- The write shows a kernel that is run twice, after a failure in the middle of a plan. `left` keeps a recipe.
function jobs.compiling()
  local w, x, left = moth.ones({ 70, 70 }), moth.empty({ 70, 70 }), nil
  local function advance(input, k)
    left = input * 2
    input:add_(input * 0 + 1)
    return (input:matmul(w) * k + 1):relu():mean()
  end
  return function()
    local step = moth.compile(advance)
    return step(x:fill_(0), 1):item() + step(x, 2):item() + step(x, 3):item() + left:get(1, 1)
  end,
    71 + 281 + 631 + 4
end

function jobs.files()
  local x = moth.ones({ 5, 5 })
  local graph = moth.trace(function(input) return input + x end, x)
  return function()
    local a = copy(".safetensors", { a = x, b = x }).a
    return copy(".mothgraph", graph)(a + copy(".npy", x:t())):sum():item()
  end,
    75
end

--- The gradient of the sum of w^3 is a second scan, and the graph has a dynamic size and a file.
function jobs.scanning()
  local w = moth.full({ 3 }, 2)
  local function cubes(v)
    local last, all = moth.scan(function(c, x) return c * v * x, c end, v, moth.ones({ 2 }))
    return last:sum() + all[1]:mean() * v:size(1)
  end
  return function()
    return copy(".mothgraph", moth.trace(cubes, moth.dynamic(w:slice(1, 2), { "n" })))(w):item()
      + moth.grad(cubes)(w):sum():item()
  end,
    30 + 39
end

function jobs.registering()
  local x = moth.ones({ 2 }):requires_grad_()
  local function define(library)
    library:def("twice(Tensor x, int[] unused=[1, 2]) -> Tensor")
    library:impl("twice", "cpu", function(input) return input * 2 end)
    library:derivative("twice", { x = function(grad) return grad * 2 end })
    local watch =
      moth.mode({ name = "watch", ops = { ["job::twice"] = function(_, call) return call:forward() + 1 end } })
    return moth.with(watch, moth.ops.job.twice, x):sum():item()
  end
  return function()
    local library = moth.library("job")
    local ok, result = pcall(define, library)
    library:close()
    return ok and result or error(result, 0)
  end,
    6
end

function jobs.wrappers()
  local x = moth.ones({ 2, 9 })
  local lazy, slopes = require("moth.wrappers.lazy"), moth.vmap(moth.grad(function(row) return row:dot(row) end))
  return function()
    local later = lazy:wrap(x) * 2
    x:fill_(1)
    return x:to_sparse():matmul((slopes(x) + later:eval()):t()):sum():item()
  end,
    144
end

--- A stencil and a sum in one loop nest, and a convolution that is a layer with packed weights.
function jobs.fusing()
  local x, weight = moth.ones({ 1, 8, 24, 24 }), moth.ones({ 8, 8, 3, 3 })
  local function advance(images)
    local y = images:conv2d(weight, nil, 1, 1):relu()
    return (y:slice(4, 2) - y:slice(4, 1, -2)):pad({ 1, 0 }):square():sum(4):mean()
  end
  return function()
    local step = moth.compile(advance)
    return step(x):item() - step(x):item() + math.floor(step(x):item())
  end,
    math.floor((22 * 2 * 24 ^ 2 + 2 * 2 * 16 ^ 2) / 24)
end

--- Writes through a view, a hook and a checkpoint, around a recurrent layer whose weights are all 0.
function jobs.differentiating()
  local w, gru = moth.full({ 2 }, 3):requires_grad_(), moth.nn.GRU(2, 2)
  moth.map(gru:parameters(), moth.nn.init.zeros_)
  return function()
    w.grad = nil
    gru:zero_grad()
    local path = moth.zeros({ 2, 2 })
    path[2] = moth.checkpoint(moth.square, w)
    path:register_hook(function(gradient) return gradient * 2 end)
    local loss = path:sum() + gru(path):sum()
    loss:backward()
    return w.grad:sum():item() + moth.hessian(function(v) return v:dot(v) end)(w:detach()):sum():item()
  end,
    24 + 4
end

function jobs.models()
  local layer, x = moth.nn.Linear(32, 2), moth.ones({ 3, 32 })
  local quantized = require("moth.wrappers.quantized")
  moth.map(layer:parameters(), moth.nn.init.ones_)
  return function()
    local model = copy(".onnx", moth.trace(layer, moth.dynamic(x, { "rows" })))
    local weight = quantized:from(copy(".pt", layer:state_dict()).weight)
    return moth.no_grad(model, x):sum():item() + x:linear(weight):round():sum():item()
  end,
    6 * 33 + 6 * 32
end

function jobs.factoring()
  local a, linalg = moth.eye(6, { dtype = "float64" }) * 2, moth.linalg
  return function()
    local values = linalg.svdvals(a)
      + linalg.eigvalsh(a)
      + linalg.solve(a, a[1])
      + linalg.cholesky(a):diagonal():square()
    return moth.fft.irfft(moth.fft.rfft(values)):sum():item() + linalg.det(a:slice(1, 1, 3):slice(2, 1, 3)):item()
  end,
    37 + 8
end

local function is_back_at(before)
  for _ = 1, 4 do
    if moth.memory().tensors == before then return true end
    collectgarbage()
  end
  return moth.memory().tensors == before
end

local function check(job, nth, and_later)
  local try, expected = job()
  refuse(nth, and_later)
  local ok, result = pcall(try)
  local reached = refuse()
  assert(ok or reached and result:find("out of memory"), result)
  assert(not ok or math.abs(result - expected) < 1e-5, "the result is wrong")
  assert(math.abs(try() - expected) < 1e-5, "the next result is wrong")
  return reached
end

--- What a build may lack for a job.
local NEEDS = {
  models = function() copy(".onnx", moth.trace(moth.neg, moth.ones({}))) end,
  factoring = function() return moth.fft.rfft(moth.linalg.svdvals(moth.eye(5))) end,
}

--- Without `nth`, it says whether the build can run the job.
return function(name, nth, and_later)
  if not nth then return not NEEDS[name] or pcall(moth.scope, NEEDS[name]) end
  local before = moth.memory().tensors
  local reached = check(jobs[name], nth, and_later)
  assert(is_back_at(before), "tensors have leaked")
  return reached
end
