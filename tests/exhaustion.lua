--- The jobs of exhaustion_test.c. Each makes what lasts, and gives a function to try and the number that this gives.
local moth = require("moth")
local refuse = rawget(_G, "refuse")

jit.off()

local jobs = {}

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
  local path = os.tmpname()
  os.remove(path)
  local x = moth.ones({ 5, 5 })
  local graph = moth.trace(function(input) return input + x end, x)
  local function copy(extension, content)
    moth.save(path .. extension, content)
    local ok, loaded = pcall(moth.load, path .. extension)
    os.remove(path .. extension)
    return ok and loaded or error(loaded, 0)
  end
  return function()
    local a = copy(".safetensors", { a = x, b = x }).a
    return copy(".mothgraph", graph)(a + copy(".npy", x:t())):sum():item()
  end,
    75
end

--- The gradient of the sum of w^3 is a second scan, and the graph has a dynamic size and a file.
function jobs.scanning()
  local path, w = os.tmpname(), moth.full({ 3 }, 2)
  os.remove(path)
  local function cubes(v)
    local last, all = moth.scan(function(c, x) return c * v * x, c end, v, moth.ones({ 2 }))
    return last:sum() + all[1]:mean() * v:size(1)
  end
  return function()
    moth.save(path .. ".mothgraph", moth.trace(cubes, moth.dynamic(w:slice(1, 2), { "n" })))
    local ok, loaded = pcall(moth.load, path .. ".mothgraph")
    os.remove(path .. ".mothgraph")
    return (ok and loaded or error(loaded, 0))(w):item() + moth.grad(cubes)(w):sum():item()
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

return function(name, nth, and_later)
  local before = moth.memory().tensors
  local reached = check(jobs[name], nth, and_later)
  assert(is_back_at(before), "tensors have leaked")
  return reached
end
