local helpers = require("spec.support.helpers")
local moth = require("moth")
local support = require("spec.io.files.support")

local sample = support.sample

local folder
before_each(function() folder = support.make_folder() end)
after_each(function() support.remove_folder(folder) end)

local function succeeds(...)
  local output, status = helpers.launch({ ... })
  assert.equal(0, status, output)
  return output
end

local function fails(cause, ...)
  local output, status = helpers.launch({ ... })
  assert.equal(1, status, output)
  assert.matches("^moth: [^\n]*\n$", output)
  assert.matches(cause, output, 1, true)
end

local function tables(path)
  return moth.map(moth.load(path), function(t) return t:totable() end)
end

local function save_graph(path)
  local weight = moth.tensor({ { 1, 2 }, { 3, 4 }, { 5, 6 } })
  local graph = moth.trace(
    function(x) return x:linear(weight):tanh() end,
    moth.dynamic(moth.zeros({ 5, 2 }), { "batch" })
  )
  graph = graph:named({ "x" }, { "y" })
  moth.save(path, graph)
  return graph
end

describe("moth convert", function()
  it("flattens a checkpoint by dotted names, and says what it leaves out", function()
    local checkpoint = moth.load(sample("torch/checkpoint.pt"))
    for _, name in ipairs({ "a.safetensors", "a.npz", "a.pt" }) do
      local output = succeeds("convert", sample("torch/checkpoint.pt"), folder .. name)
      assert.equal(
        'moth: convert: left out the values that are not tensors: "epoch", "optimizer.param_groups"\n',
        output
      )
      local flat = tables(folder .. name)
      assert.same(checkpoint.model["4.weight"]:totable(), flat["model.4.weight"])
      assert.same(checkpoint.optimizer.state[0].exp_avg:totable(), flat["optimizer.state.0.exp_avg"])
    end
  end)

  it("takes only what is under a key", function()
    assert.equal("", succeeds("convert", sample("torch/ppo.zip"), folder .. "a.npz", "--only", "policy"))
    assert.same(tables(sample("torch/ppo.zip")).policy, tables(folder .. "a.npz"))
    succeeds("convert", "--only=model.3", sample("torch/checkpoint.pt"), folder .. "b.npz")
    local model = tables(sample("torch/checkpoint.pt")).model
    assert.same({ weight = model["3.weight"], bias = model["3.bias"] }, tables(folder .. "b.npz"))
    succeeds("convert", sample("torch/lacking.pt"), folder .. "c.npy", "--only", "good")
    assert.same({ 1 }, tables(folder .. "c.npy"))
  end)

  it("names a lone tensor after its file, and keeps metadata or says that it cannot", function()
    succeeds("convert", sample("fortran.npy"), folder .. "a.safetensors")
    assert.same({ fortran = tables(sample("fortran.npy")) }, tables(folder .. "a.safetensors"))
    assert.equal("", succeeds("convert", sample("types.safetensors"), folder .. "b.safetensors"))
    assert.same({ format = "pt" }, select(2, moth.load(folder .. "b.safetensors", { metadata = true })))
    assert.matches(
      'left out the metadata: "format"',
      succeeds("convert", sample("types.safetensors"), folder .. "b.pt")
    )
  end)

  it("takes a model to ONNX and back, and to its weights", function()
    local graph, x = save_graph(folder .. "a.mothgraph"), moth.randn({ 7, 2 })
    assert.equal("", succeeds("convert", folder .. "a.mothgraph", folder .. "a.onnx"))
    assert.equal("", succeeds("convert", folder .. "a.onnx", folder .. "b.mothgraph"))
    local back = moth.load(folder .. "b.mothgraph")
    assert.same({ { "x" }, { "y" } }, { back.input_names, back.output_names })
    helpers.close(graph(x):totable(), back(x), 1e-6)
    succeeds("convert", folder .. "a.onnx", folder .. "c.mothgraph", "--size", "batch=4")
    assert.matches("x  float32[4,2]", succeeds("inspect", folder .. "c.mothgraph"), 1, true)
    assert.matches("left out the model's operators", succeeds("convert", folder .. "a.onnx", folder .. "a.npy"))
    assert.equal(21, moth.load(folder .. "a.npy"):sum():item())
  end)

  it("refuses what it cannot do, and writes nothing", function()
    local checkpoint, graph = sample("torch/checkpoint.pt"), sample("version_2.mothgraph")
    fails("it takes two files", "convert", checkpoint)
    fails("OUT must end in", "convert", checkpoint, folder .. "a.txt")
    fails("No such file", "convert", folder .. "absent", folder .. "a.npz")
    fails("holds one tensor, and there are 34", "convert", checkpoint, folder .. "a.npy")
    fails("holds weights, but not the model", "convert", checkpoint, folder .. "a.onnx")
    fails('no tensors under "modle"', "convert", checkpoint, folder .. "a.npz", "--only", "modle")
    fails("convert's filter is --only KEY", "convert", sample("torch/lacking.pt"), folder .. "a.npz")
    fails("constants have no names", "convert", graph, folder .. "a.npz")
    fails("--size is for", "convert", checkpoint, folder .. "a.npz", "--size", "n=1")
    fails("--size needs NAME=N", "convert", graph, folder .. "a.onnx", "--size", "4")
    fails("no option --fast", "convert", "--fast", graph, folder .. "a.onnx")
    assert.equal("", support.list(folder))
  end)

  it("does not replace IN, by any of its names", function()
    local bytes = support.read(sample("torch/checkpoint.pt"))
    local path = support.write(folder .. "a.pt", bytes)
    helpers.shell(("ln -s a.pt %slink.pt"):format(folder))
    for _, pair in ipairs({ { "a.pt", "./a.pt" }, { "a.pt", "link.pt" }, { "link.pt", "a.pt" } }) do
      fails("IN and OUT are the same file", "convert", folder .. pair[1], folder .. pair[2])
    end
    assert.equal(bytes, support.read(path))
  end)
end)

describe("moth inspect", function()
  it("lists tensors by the types that the file has, and the other values", function()
    local tensors =
      { ["layer.10"] = moth.ones({ 2, 3 }), ["layer.9"] = moth.tensor(true), ["é\27[2J"] = moth.ones({ 0 }) }
    moth.save(folder .. "a.safetensors", tensors, { metadata = { note = "two\nlines" } })
    local wanted = [[
tensors: 3, elements: 7
  layer.9   bool[]
  layer.10  float32[2,3]
  é\027[2J  float32[0]
metadata:
  note  "two\010lines"
]]
    assert.equal(wanted, succeeds("inspect", folder .. "a.safetensors"))
    assert.matches("float8_e5m2 +float8_e5m2%[256%]", succeeds("inspect", sample("torch/float8.pt")))
    assert.matches('\n  labels +{ "cat", "größe" }\n', succeeds("inspect", sample("strings.npz")))
    assert.matches("\n  c  float32%[3,4%]\n", succeeds("inspect", sample("torch/model.bin.index.json")))
    assert.matches(
      'args +cannot be loaded: [^\n]*"argparse.Namespace"',
      succeeds("inspect", sample("torch/lacking.pt"))
    )
    assert.matches('labels +cannot be loaded: its dtype is "|O"', succeeds("inspect", sample("objects.npz")))
    local complex = support.safetensors('{"c":{"dtype":"C64","shape":[1],"data_offsets":[0,8]}}', ("\0"):rep(8))
    assert.matches('c  cannot be loaded: a tensor of "C64"', succeeds("inspect", support.write(folder .. "c", complex)))
    fails("inspect: " .. sample("pickle.pkl") .. ": it is a Python pickle", "inspect", sample("pickle.pkl"))
    fails("it takes one file", "inspect")
  end)

  it("lists a graph's inputs, outputs and ops", function()
    save_graph(folder .. "a.mothgraph")
    local wanted = [[
inputs:
  x  float32[batch,2]
outputs:
  y  float32[batch,3]
tensors: 1, elements: 6
  constant 1  float32[3,2]
operators:
  linear  1
  tanh    1
]]
    assert.equal(wanted, succeeds("inspect", folder .. "a.mothgraph"))
  end)

  it("lists an ONNX model, wherever its version is, and marks the operators that Moth lacks", function()
    moth.save(folder .. "a.onnx", save_graph(folder .. "a.mothgraph"))
    local version, rest = support.read(folder .. "a.onnx"):gsub("Tanh", "Tanx"):match("^(\8.)(.*)$")
    for _, bytes in ipairs({ version .. rest, rest .. version, rest }) do
      local output = succeeds("inspect", support.write(folder .. "blob", bytes))
      assert.matches("^ONNX, opset %d+, from Moth\ninputs:\n  x  float32%[batch,2%]\noutputs:\n  y  ", output)
      assert.matches("\n  Tanx +1, not supported\n", output)
    end
  end)

  it("reads no weights", function()
    local large = moth.ones({ 2 ^ 18 })
    for name, content in pairs({
      ["a.npy"] = large,
      ["a.npz"] = { w = large },
      ["a.pt"] = { w = large },
      ["a.safetensors"] = { w = large },
      ["a.onnx"] = moth.trace(function(x) return x + large end, moth.ones({ 1 })),
      ["a.mothgraph"] = moth.trace(function(x) return x + large end, moth.ones({ 1 })),
    }) do
      moth.save(folder .. name, content)
      local code = 'require("moth").configure({ max_bytes = 1000 }) require("moth.cli.inspect")({ %q })'
      assert.matches("tensors: 1, elements: 262144", succeeds("-e", code:format(folder .. name)))
    end
  end)
end)

describe("a script with the name of a command", function()
  it(
    "runs by its path",
    function() assert.equal("ran\n", succeeds(support.write(folder .. "convert", "print('ran')"))) end
  )
end)
