local helpers = require("spec.support.helpers")
local messages = require("moth.onnx.messages")
local moth = require("moth")
local programs = require("spec.onnx.export_programs")
local protobuf = require("moth.onnx.protobuf")
local streams = require("moth.io.streams")

local nn, raises = moth.nn, helpers.raises

local stem = os.tmpname()
local path = stem .. ".onnx"
os.remove(stem)

local function exported(graph)
  moth.save(path, graph)
  return moth.load(path)
end

--- The graph's message in the file.
local function message_of(graph)
  moth.save(path, graph)
  return streams.reading(path, protobuf.read, messages.Model).graph
end

local function rows(count, width) return moth.dynamic(moth.ones({ count, width }), { "rows" }) end

local function as_tensor(item)
  if moth.is_tensor(item) then return item end
  return moth.tensor(item, { dtype = type(item) == "boolean" and "bool" or "float64" })
end

--- A program's graph, traced for the size 2, and its inputs and outputs for two others.
local function job_for(name)
  moth.seed(1)
  local fn, inputs = programs[name]()
  local job = { name = name, graph = moth.trace(fn, inputs(2, moth.dynamic)), runs = {} }
  for i, size in ipairs({ 3, 4 }) do
    job.runs[i] = { inputs(size, function(t) return t end) }
    job.runs[i].expected = moth.no_grad(job.graph.run, job.graph, { unpack(job.runs[i]) })
  end
  return job
end

local function check_outputs(expected, got)
  assert.equal(#expected, #got)
  for i, item in ipairs(expected) do
    local tolerance = as_tensor(item):is_floating_point() and 1e-4 or 0
    moth.testing.assert_close(got[i], as_tensor(item), { rtol = tolerance, atol = tolerance, equal_nan = true })
  end
end

local NAMES = {}
for name in pairs(programs) do
  NAMES[#NAMES + 1] = name
end
table.sort(NAMES)

describe("an exported model", function()
  after_each(function() os.remove(path) end)

  for _, name in ipairs(NAMES) do
    it("gives Moth's results at other sizes, for " .. name, function()
      local job = job_for(name)
      -- A file holds no shapes but those of the inputs, so the graph that it gives is the harder case.
      local model = exported(name:find("resnet") and job.graph or helpers.saved_and_loaded(job.graph))
      for _, run in ipairs(job.runs) do
        local inputs = {}
        for i, input in ipairs(run) do
          inputs[i] = as_tensor(input)
        end
        check_outputs(run.expected, { moth.no_grad(model, unpack(inputs)) })
      end
    end)
  end

  it("has the graph's names, and those of dynamic sizes where they are certain", function()
    local function step(state) return { x = state.x:exp():t(), top = state.x:slice(1, 1, 100) } end
    local graph, shown = message_of(moth.trace(step, { x = rows(4, 3) })), {}
    for _, value in ipairs({ graph.input[1], unpack(graph.output) }) do
      local sizes = {}
      for i, dim in ipairs(value.type.tensor_type.shape.dim) do
        sizes[i] = dim.dim_value or dim.dim_param
      end
      shown[value.name] = sizes
    end
    assert.same({ x = { "rows", 3 }, x_out = { 3, "rows" }, top = { "", 3 } }, shown)
  end)

  it("has whole operators, and each weight once", function()
    local layer = nn.Linear(4, 4)
    local net = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.Flatten(), layer, layer):eval()
    local graph, operators = message_of(moth.trace(net, moth.ones({ 1, 1, 4, 4 }))), {}
    for _, node in ipairs(graph.node) do
      operators[#operators + 1] = node.op_type ~= "Constant" and node.op_type or nil
    end
    assert.same({ "Conv", "BatchNormalization", "MaxPool", "Reshape", "Gemm", "Gemm", "Identity" }, operators)
    assert.equal(8, #graph.initializer)
  end)

  it("draws its own numbers, at each node and each step", function()
    local function draw(x)
      local _, steps = moth.scan(function() return nil, moth.rand({ 2 }) end, nil, 2)
      return moth.randn_like(x), moth.randn_like(x), moth.randint(3, 5, { 200 }), steps
    end
    local a, b, integers, steps = exported(moth.trace(draw, rows(2, 100)))(moth.ones({ 40, 100 }))
    helpers.close({ 0, 2 }, { (a - b):mean():item(), (a - b):var():item() }, 0.2)
    assert.same({ 3, 4, 5 }, (integers:unique()):totable())
    assert.is_false(steps[1]:equal(steps[2]))
  end)

  it("is the same under a mode, which sees none of the work", function()
    local graph, log = moth.trace(function(x) return x:matmul(x:t()) end, rows(2, 3)), {}
    moth.with(require("moth.modes.autocast")(), moth.with, helpers.spy("spy", log), moth.save, path, graph)
    assert.is_nil(table.concat(log, " "):find("matmul"))
    local x = moth.randn({ 4, 3 })
    helpers.close(graph(x), moth.load(path)(x))
  end)
end)

--- Functions that must fail for their second input, with the text that ONNX Runtime then shows.
local GUARDED = {
  { function(x) return x:unbind()[2] end, rows(2, 3), moth.ones({ 3, 3 }), "was traced for 2 parts" },
  { function(x) return x:squeeze() end, rows(2, 3), moth.ones({ 1, 3 }), "the trace took a branch" },
  { function(x) return x * x:slice(1, 1, 2):size(1) end, rows(4, 3), moth.ones({ 1, 3 }), "must keep its rank" },
  { function(k) return helpers.ints({ 1 }) * k end, 2, as_tensor(0.5), "gives another dtype" },
  { function(i) return i:embedding(moth.eye(3)) end, helpers.ints({ 1 }), helpers.ints({ 0 }), "indices start at 1" },
  { function(i) return moth.eye(3):index({ i }) end, helpers.ints({ 1 }), helpers.ints({ 0 }), "indices start at 1" },
  { function(i) return 5 % i end, helpers.ints({ 1 }), helpers.ints({ 0 }), "division by zero" },
}

describe("the export", function()
  after_each(function() os.remove(path) end)

  local function refused(fn, example, ...)
    local graph = moth.trace(fn, example)
    raises(function() moth.save(path, graph) end, ...)
    assert.is_nil(io.open(path))
  end

  it("keeps guards and checks", function()
    for _, case in ipairs(GUARDED) do
      local model = exported(moth.trace(case[1], case[2]))
      raises(function() model(case[3]) end, "range")
    end
  end)

  it("lists each op that it cannot translate, with its line", function()
    local line = debug.getinfo(1, "l").currentline
    local function fn(x)
      local y = x:lgamma()
      return y:cumprod(1), x:digamma() and x:to("float64"):tan() * 2
    end
    local function at(offset, text) return ("export_spec.lua:%d: %s"):format(line + offset, text) end
    local tan = at(3, "tan: ONNX Runtime lacks it for float64")
    refused(fn, rows(2, 3), at(2, "lgamma: it has no translation"), at(3, "cumprod: it has no translation"), tan)
  end)

  it("splits a library's composite, and refuses its primitive", function()
    local library = moth.library("exporting")
    finally(function() library:close() end)
    library:def("twice(Tensor x) -> Tensor")
    library:impl("twice", function(x) return x * 2 end)
    library:impl("twice", "cpu", function(x) return x + x end)
    library:def("opaque(Tensor x) -> Tensor")
    library:impl("opaque", "cpu", function(x) return x + 1 end)
    local own = moth.ops.exporting
    refused(function(x) return own.opaque(x):lgamma() end, moth.ones({ 2 }), "opaque: it has no translation", "lgamma")
    helpers.close({ { 2, 2 } }, exported(moth.trace(own.twice, rows(2, 2)))(moth.ones({ 1, 2 })))
  end)

  it("refuses a write that would outlast a run", function()
    refused(function(x) return x[1]:add_(1) end, rows(2, 3), "add_: it writes to the input input1", "write to a clone")
    refused(nn.BatchNorm1d(3), rows(2, 3), "batch_norm: it writes to a captured tensor")
  end)

  it("refuses a write to what is a view only at the traced size", function()
    local function fn(x)
      local y = x + 1
      y:t():reshape({ -1 }):zero_()
      return y
    end
    refused(fn, rows(1, 3), "depends on the sizes")
  end)

  it("refuses a model of 2 GB", function()
    local vast = moth.ones({ 1 }):expand({ 2 ^ 29 })
    refused(function(x) return x + vast[1] end, rows(2, 3), "under 2 GB")
  end)

  it("refuses what is no graph of tensors", function()
    raises(function() moth.save(path, nn.Linear(1, 1)) end, "holds a graph, as moth.trace gives")
    refused(function() end, rows(2, 3), "returns nothing")
    refused(function(x) return x, "word" end, rows(2, 3), "the output output2: it is a string")
  end)
end)

describe("ONNX Runtime", function()
  local python = os.getenv("MOTH_PYTHON")
  local lacking = "MOTH_PYTHON is not set, as make test sets that up only with micromamba, mamba or conda"
  if not python then return pending("runs what Moth exports: " .. lacking) end

  it("runs what Moth exports with the same results, and stops at its guards", function()
    local jobs = {}
    for i, case in ipairs(GUARDED) do
      jobs[i] = { graph = moth.trace(case[1], case[2]), runs = { { case[3] } }, text = case[4] }
    end
    for _, name in ipairs(NAMES) do
      jobs[#jobs + 1] = job_for(name)
    end
    require("spec.onnx.export_runtime")(python, jobs)
    for _, job in ipairs(jobs) do
      assert.is_nil(job.refused or job.invalid, job.name)
      for _, run in ipairs(job.runs) do
        if job.text then
          assert.matches(job.text, run.failure, 1, true)
        else
          local ok, problem = pcall(check_outputs, run.expected, run.outputs)
          assert(ok, ("%s: %s"):format(job.name, run.failure or tostring(problem)))
        end
      end
    end
  end)
end)
