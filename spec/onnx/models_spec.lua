--- Networks from both of PyTorch's exporters, beside ONNX Runtime; see files/models.py.
local helpers = require("spec.support.helpers")
local moth = require("moth")
local onnx = require("moth.onnx")

local recorded = moth.load("spec/onnx/files/models.npz")

local function load(name) return moth.load("spec/onnx/files/" .. name .. ".onnx") end

local function input_of(name, i) return recorded[("%s.onnx/%d/0"):format(name, i or 1)] end

local function check(name, fn)
  for i = 1, 2 do
    local outputs = { fn(input_of(name, i)) }
    assert.equal(name:find("recurrent") and 2 or 1, #outputs)
    for j, got in ipairs(outputs) do
      local wanted = recorded[("%s.onnx/%d/%d"):format(name, i, j)]
      assert.same(wanted:shape(), got:shape())
      assert.is_true(got:to("float32"):allclose(wanted, 0, 1e-5))
    end
  end
end

for name in ("recurrent convolutional transformer unet"):gsub("%S+", "%0_script %0_export"):gmatch("%S+") do
  describe("the ONNX model " .. name, function()
    local model = load(name)

    it("matches at other sizes than it was exported for", function() check(name, model) end)

    it("compiles without a break", function()
      local compiled = moth.compile(function(x) return moth.no_grad(model, x) end)
      check(name, compiled)
      assert.same({}, moth.compile_stats(compiled).breaks)
    end)

    it("becomes a graph with its names and dynamic dimensions", function()
      local graph = helpers.saved_and_loaded(onnx.trace(model))
      assert.same({ { "x" }, model.outputs[1].name }, { graph.input_names, graph.output_names[1] })
      assert.equal("batch", graph.inputs[1].dynamic[1])
      check(name, graph)
    end)

    it("shows its ops to a mode", function()
      local flops = require("moth.modes.flops")()
      check(name, function(x) return moth.with(flops, model, x) end)
      assert.is_true(flops.total > 0)
    end)

    it("follows a change of dtype", function()
      local wide = load(name):to("float64")
      check(name, function(x) return wide(x:is_floating_point() and x:to("float64") or x) end)
      assert.equal("float64", wide:parameters()[1]:dtype())
    end)

    it("is fine-tuned, with a gradient for each parameter", function()
      local own, losses = load(name), {}
      local optimizer = moth.optim.Adam(own:parameters(), { lr = 0.02, weight_decay = 1e-4 })
      for step = 1, 10 do
        optimizer:zero_grad()
        local loss = (own(input_of(name)) - 0.25):square():mean()
        loss:backward()
        optimizer:step()
        losses[step] = loss:item()
      end
      for key, parameter in own:named_parameters() do
        assert.is_truthy(parameter.grad, key)
      end
      assert.is_true(losses[10] < losses[1] / 2)
    end)
  end)
end

describe("an ONNX model's weights", function()
  it("keep PyTorch's names, and statistics and masks are buffers", function()
    for _, exporter in ipairs({ "_script", "_export" }) do
      local convolutional, transformer = load("convolutional" .. exporter), load("transformer" .. exporter)
      assert.is_true(convolutional.gain:requires_grad() and convolutional.head.weight:requires_grad())
      assert.is_false(convolutional:state_dict()["body.2.running_var"]:requires_grad())
      assert.is_false(transformer.mask:requires_grad())
    end
  end)

  it("are read anew at each call", function()
    local model, x = load("convolutional_export"), input_of("convolutional_export")
    local before, state = model(x), model:state_dict()
    state.gain = moth.tensor(3)
    model:load_state_dict(state)
    assert.is_true(model(x):allclose(before * 2))
    assert.is_true(moth.nn.functional_call(model, { gain = moth.tensor(1.5) }, x):allclose(before))
  end)

  it(
    "can be mapped",
    function() check("unet_export", moth.load("spec/onnx/files/unet_export.onnx", { mmap = true })) end
  )
end)

describe("an ONNX model", function()
  it("runs under vmap", function()
    local model, x = load("transformer_script"), input_of("transformer_script")
    assert.is_true(moth.vmap(model)(x:unsqueeze(2)):squeeze(2):allclose(model(x), 1e-4, 1e-5))
  end)

  it("calls one op for a layer that its exporter has spelled out", function()
    local text = tostring(onnx.trace(load("transformer_script"), { batch = 2, length = 5 }))
    assert.is_truthy(
      text:find("layer_norm(", 1, true) and text:find("gelu(", 1, true) and text:find("int64[2,5]", 1, true)
    )
    assert.is_nil(text:find("erf(", 1, true))
  end)
end)
