local helpers = require("spec.support.helpers")
local json = require("dkjson")
local moth = require("moth")

local close, raises, nn = helpers.close, helpers.raises, moth.nn

local function doubles(list) return moth.tensor(list, { dtype = "float64" }) end

--- Makes the layers and tensors that a part of a recorded case describes. `leaves` has those that require grad.
local function build(value, leaves)
  if type(value) ~= "table" then return value end
  if value.class then return nn[value.class](unpack(build(value.arguments))):to("float64") end
  if value.values then
    return value.leaf and leaves[value.leaf] or moth.tensor(value.values, { dtype = value.dtype })
  end
  local built = {}
  for key, item in pairs(value) do
    built[key] = build(item, leaves)
  end
  return built
end

--- Calls a layer on multiples of the leaves, which it may overwrite.
local function results_of(module, case, leaves, scale)
  return { module(unpack(build(case.inputs, moth.map(leaves, function(leaf) return leaf * scale end)))) }
end

describe("a layer gives PyTorch's results, gradients and state:", function()
  local covered = { Module = true, ModuleDict = true, ModuleList = true, Sequential = true, init = true }
  for line in io.lines("spec/support/recorded/layers.jsonl") do
    local case = json.decode(line)
    covered[case.class] = true
    it(case.class .. " " .. line:match('"arguments":(.*),"inputs"'), function()
      local module, state, leaves, names, total = build(case), {}, {}, {}, 0
      for name, value in pairs(case.before) do
        state[name] = doubles(value)
      end
      module:load_state_dict(state)
      for _, input in ipairs(case.inputs) do
        if type(input) == "table" and input.leaf then leaves[input.leaf] = doubles(input.values):requires_grad_() end
      end
      results_of(module, case, leaves, 0.5)
      local results, variables = results_of(module, case, leaves, 1), { unpack(leaves) }
      close(case.training, results, 1e-8)
      for _, result in ipairs(results) do
        total = total + result:sin():sum()
      end
      total:backward()
      for name, parameter in module:named_parameters() do
        names[#names + 1], variables[#variables + 1] = name, parameter
      end
      assert.same(case.parameters, names)
      close(case.gradients, moth.map(variables, function(t) return t.grad end), 1e-8)
      for name, t in module:named_buffers() do
        close(case.buffers[name], t, 1e-8)
      end
      close(case.evaluating or case.training, results_of(module:eval(), case, leaves, 1), 1e-8)
    end)
  end

  it("every layer has a case", function()
    for name, value in pairs(getmetatable(nn).whole()) do
      local is_recurrent = name:find("^RNN") or name:find("^LSTM") or name:find("^GRU") -- they have their own spec
      assert(covered[name] or is_recurrent or type(value) == "function", name)
    end
  end)
end)

describe("moth.nn", function()
  it("loads attention, transformers and init on first use", function()
    local code = [[
      local nn = require("moth").nn
      local function is_loaded(name) return package.loaded["moth.nn." .. name] ~= nil end
      print(is_loaded("initializers"), is_loaded("attention"), nn.Unknown)
      print(nn.MultiheadAttention._name, is_loaded("transformer"))]]
    assert.equal("false\tfalse\tnil\nMultiheadAttention\tfalse\n", (helpers.launch({ "-e", code })))
  end)
end)

describe("attention", function()
  local function ones(...) return moth.ones({ ... }) end

  before_each(function() moth.seed(1) end)

  it("hides the later keys if it is causal and has no mask", function()
    local x, later, padding =
      moth.randn({ 3, 1, 4 }), ones(3, 3):triu(1):to("bool"), moth.tensor({ { false, true, false } })
    for _, attention in ipairs({ nn.MultiheadAttention(4, 2), nn.MultiheadAttention(4, 2, { add_bias_kv = true }) }) do
      for _, need_weights in ipairs({ true, false }) do
        close(
          { attention(x, x, x, nil, need_weights, later) },
          { attention(x, x, x, nil, need_weights, { is_causal = true }) }
        )
        close(
          (attention(x, x, x, padding, true, later)),
          (attention(x, x, x, padding, need_weights, { is_causal = true }))
        )
      end
    end
  end)

  it("drops weights only in training", function()
    local attention, x = nn.MultiheadAttention(4, 1, 0.5), moth.randn({ 40, 4 })
    close(0.5, select(2, attention(x, x, x)):eq(0):to("float32"):mean(), 0.03)
    local dropped = attention(x, x, x, { need_weights = false })
    local out, weights = attention:eval()(x, x, x)
    close({ out, ones(40) }, { attention(x, x, x, { need_weights = false }), weights:sum(2) })
    assert.is_false(dropped:allclose(out, 0, 1e-3))
  end)

  it("starts as PyTorch's does", function()
    local attention = nn.MultiheadAttention(96, 2)
    close({ 0.125, 96 ^ -0.5 }, { attention.in_proj_weight:amax(), attention.out_proj.weight:amax() }, 1e-4)
    assert.is_false(attention.in_proj_bias:any():item() or attention.out_proj.bias:any():item())
  end)

  it("in a transformer runs under each transform, at any length, and in 16 bits", function()
    local model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 3, { batch_first = true }), 2):eval()
    local function encode(x) return model(x, { src_key_padding_mask = x:select(-1, 1):gt(1), is_causal = true }) end
    local x = moth.randn({ 2, 5, 4 }):clamp(-1, 1)
    x[1][3] = 2
    local expected, graph = encode(x), moth.trace(encode, moth.dynamic(ones(3, 6, 4), { "batch", "length" }))
    close({ expected, expected, expected }, { graph(x), moth.vmap(encode)(x), moth.compile(encode)(x) }, 1e-4)
    close(expected, moth.with(require("moth.modes.autocast")(), encode, x), 0.05)
    model:to("bfloat16")
    close(expected, encode(x:to("bfloat16")), 0.05)
    local light = nn.TransformerDecoderLayer(4, 2, { device = "meta" })
    assert.same({ 2, 5, 4 }, light(x:to("meta"), x:to("meta")):shape())
  end)

  it("in a stack has copies of the layer, with its class, ties, hooks and frozen parameters", function()
    local first, calls = nn.TransformerEncoderLayer:extend("Own")(4, 2, 4), 0
    first.linear2.weight = first.linear1.weight
    first.norm1:requires_grad_(false):register_forward_hook(function() calls = calls + 1 end)
    local stack = nn.TransformerEncoder(first, 2)
    local last = stack.layers[2]
    assert.same({ tostring(first), 2 * #first:parameters() }, { tostring(last), #stack:parameters() })
    close(first:parameters(), last:parameters(), 0)
    assert.is_false(last.linear1.weight:shares_storage(first.linear1.weight) or last.norm1.weight:requires_grad())
    stack(ones(1, 4))
    assert.equal(2, calls)
  end)

  it("refuses bad arguments and inputs", function()
    local attention, x = nn.MultiheadAttention(4, 2), ones(3, 2, 4)
    raises(function() nn.MultiheadAttention(4, 3) end, "nn_spec.lua", "3 heads do not divide")
    raises(function() attention(x) end, "MultiheadAttention: key must be a tensor, got nil")
    raises(function() attention(x, ones(3, 1, 4), x) end, "{L, N, 4}, {S, N, 4} and {S, N, 4}", "{3, 1, 4}")
    raises(function() attention(x, x, x, ones(3, 2)) end, "key_padding_mask must be {2, 3}, got {3, 2}")
    raises(function() attention(x, x, x, { attn_mask = ones(2, 3, 3) }) end, "attn_mask must be {4, 3, 3}")
    raises(function() attention(x, x, x, ones(2, 3):to("int64")) end, "bool or a float", "int64")
    raises(function() attention(x, x, x, { mask = x }) end, 'no option "mask"', "attn_mask")
    raises(function() nn.TransformerEncoderLayer(4, 2, { activation = "elu" }) end, "activation must be")
    raises(function() nn.TransformerEncoder(nn.TransformerEncoderLayer, 2) end, "encoder_layer must be a module")
  end)
end)

describe("a ModuleDict", function()
  local function names(dict)
    local list = {}
    for name, module in dict:items() do
      list[#list + 1] = rawequal(module, dict[name]) and name
    end
    return list
  end

  it("sorts a table by name, and keeps the order of pairs and of later assignments", function()
    local dict = nn.ModuleDict({ b = nn.Linear(1, 1), c = nn.ReLU(), d = nn.Tanh() })
    dict.a, dict.c = nn.Tanh(), nil
    assert.same({ "b", "d", "a" }, names(dict))
    assert.same({ 1, 1 }, dict:state_dict()["b.weight"]:shape())
    assert.same({ "z", "y" }, names(nn.ModuleDict({ { "z", nn.ReLU() }, { "y", nn.ReLU() } })))
    assert.same({}, names(nn.ModuleDict()))
  end)

  it("refuses what is no module, and a name that is taken", function()
    raises(function() nn.ModuleDict({ a = 1 }) end, 'ModuleDict: "a" must be a module')
    raises(function() nn.ModuleDict({ nn.ReLU() }) end, "each name must be")
    raises(function() nn.ModuleDict({ training = nn.ReLU() }) end, "not yet in use", "training")
    raises(function() nn.ModuleDict(nn.ReLU()) end, "a table of modules")
  end)
end)

describe("a layer", function()
  it("starts as PyTorch's does", function()
    moth.seed(1)
    for _, module in ipairs({
      nn.Linear(100, 400),
      nn.Conv1d(20, 400, 5),
      nn.Conv2d(8, 400, 5, { groups = 2 }),
      nn.Conv3d(25, 400, { 2, 1, 2 }),
      nn.ConvTranspose1d(400, 400, 5, { groups = 20 }),
    }) do
      close({ 0.1, -0.1 }, { module.weight:amax(), module.weight:amin() }, 1e-4)
      close({ 0.1, -0.1 }, { module.bias:amax(), module.bias:amin() }, 3e-3)
    end
    local rows = nn.Embedding(200, 100, 3).weight
    close({ 0, 1 }, { rows:mean(), rows:std() }, 0.02)
    assert.is_false(rows[3]:any():item())
    for _, module in ipairs({
      nn.LayerNorm(2),
      nn.BatchNorm2d(2),
      nn.GroupNorm(1, 2),
      nn.InstanceNorm2d(2, { affine = true }),
    }) do
      close({ { 1, 1 }, { 0, 0 } }, module:parameters())
    end
    close({ { 1, 1 } }, nn.RMSNorm(2):parameters())
    close({ { 0.25 }, { 2, 2 } }, { nn.PReLU().weight, nn.PReLU(2, 2).weight })
  end)

  it("is made on a device, in a dtype", function()
    local place = { device = "meta", dtype = "float16" }
    local model = nn.Sequential(nn.Embedding(5, 2, 1, place), nn.Conv1d(3, 2, 1, place), nn.BatchNorm1d(2, place))
    for name, t in pairs(model:state_dict()) do
      assert.same({ "meta", name:find("tracked") and "int64" or "float16" }, { t:device(), t:dtype() })
    end
    assert.same({ 4, 2, 2 }, model(moth.empty({ 4, 3 }, { dtype = "int64", device = "meta" })):shape())
  end)

  it("drops elements only in training", function()
    for _, inplace in ipairs({ false, true }) do
      local dropout, x = nn.Dropout(0.75, inplace), moth.ones({ 4000 })
      local y = dropout(x)
      assert.equal(inplace, x == y)
      close({ 4, 0.75 }, { y:amax(), y:eq(0):to("float32"):mean() }, 0.02)
      close({ 1, 1 }, dropout:eval()(moth.ones({ 2 })))
    end
  end)

  it("takes a bias later, and gives one up", function()
    local linear = nn.Linear(2, 1, { bias = false })
    linear.bias = moth.ones({ 1 })
    close({ 1 }, linear:state_dict().bias)
    linear.bias = nil
    assert.equal(1, #linear:parameters())
  end)

  it("refuses bad arguments and inputs", function()
    raises(function() nn.Linear(0, 2) end, "nn_spec.lua", "Linear: in_features must be a positive integer, got 0")
    raises(function() nn.Linear(2) end, "out_features", "got nil")
    raises(function() nn.Linear(2, 2, { biass = false }) end, "biass", "bias, device, dtype")
    raises(function() nn.Linear(2, 2, true, { bias = false }) end, "bias is given twice")
    raises(function() nn.Linear(2, 2, true, "cpu") end, "at most 3 arguments")
    raises(function() nn.Linear(2, 2, { dtype = "int64" }) end, "int64")
    raises(function() nn.Conv2d(1, 1, { 3, 3, 3 }) end, "Conv2d", "kernel_size", "a list of 2")
    raises(function() nn.Conv2d(1, 1, 3, { padding = "full" }) end, "padding", '"same"')
    raises(function() nn.Conv1d(4, 6, 3, { groups = 4 }) end, "4 groups")
    raises(function() nn.Conv1d(1, 1, 3, 2, "same") end, "Conv1d: the stride must be 1")
    raises(function() nn.GroupNorm(2, 3) end, "2 groups do not divide 3 channels")
    raises(function() nn.ConvTranspose1d(1, 1, 2, 2)(moth.ones({ 1, 2 }), { 6 }) end, "from 4 to 5, got 6")
    raises(function() nn.InstanceNorm2d(2)(moth.ones({ 2, 2 })) end, "InstanceNorm2d", "{C, H, W}, got {2, 2}")
    raises(function() nn.Embedding(3, 2, 0) end, "padding_idx", "from 1 to 3")
    raises(function() nn.Dropout(1.5) end, "from 0 to 1")
    raises(function() nn.MaxPool2d(2, { return_indices = true }) end, "return_indices must be false")
    raises(function() nn.Linear(3, 2)(moth.ones({ 4 })) end, "linear", "nn_spec.lua")
    raises(function() nn.GELU()("x") end, "gelu", "nn_spec.lua")
    local norm = nn.BatchNorm2d(2)
    raises(function() norm(moth.ones({ 3, 2 })) end, "BatchNorm2d", "{N, C, H, W}", "{3, 2}")
    raises(function() norm(moth.ones({ 2, 3, 1, 1 })) end, "batch_norm")
    assert.equal(0, norm.num_batches_tracked:item())
  end)
end)

describe("16-bit running statistics", function()
  local WAYS = {
    plain = function(norm) return norm end,
    scoped = function(norm)
      return function(x) return moth.scope(norm, x) end
    end,
    compiled = function(norm)
      local compiled = moth.compile(norm)
      return function(x) return moth.no_grad(compiled, x) end
    end,
    traced = moth.trace,
    differentiated = function(norm)
      return moth.grad(function(x) return norm(x):sum() end)
    end,
  }

  for name, way in pairs(WAYS) do
    it("do not saturate when " .. name, function()
      local norm = nn.BatchNorm1d(1, { momentum = 0.01 }):to("bfloat16")
      local x = moth.tensor({ { 99 }, { 101 } }, { dtype = "bfloat16" })
      local run = way(norm, x)
      for _ = 1, 800 do
        assert.equal("bfloat16", run(x):dtype())
      end
      local state = norm:state_dict()
      assert.same({ 100, 2 }, { state.running_mean:item(), state.running_var:item() })
      assert.same({ "bfloat16", 5 }, { state.running_mean:dtype(), #moth.tree.flatten(state) })
      norm.running_mean:zero_()
      run(x)
      assert.equal(1, norm.running_mean:item())
    end)
  end
end)
