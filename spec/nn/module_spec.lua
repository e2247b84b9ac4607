local helpers = require("spec.support.helpers")
local moth = require("moth")

local close, raises, nn = helpers.close, helpers.raises, moth.nn

local Net = nn.Module:extend("Net")

function Net:init(place)
  self.second = nn.Linear(2, 2, place)
  self.scale = nn.Parameter(moth.ones({ 2 }, place))
  self.first = nn.ModuleList({ nn.Linear(2, 2, place), nn.ReLU() })
  self.calls = nn.Buffer(moth.zeros({}, { dtype = "int64" }))
  self.shift = nn.Buffer(moth.zeros({ 2 }), { persistent = false })
  self.constants = { moth.ones({ 2 }) }
  self.first[1].weight = self.second.weight
end

function Net:forward(x)
  self.calls = self.calls + 1
  return self.second(self.first[1](x)) * self.scale + self.shift, self.calls
end

local function names_of(...)
  local names = {}
  for name in ... do
    names[#names + 1] = name
  end
  return names
end

local function keys_of(state)
  local keys = names_of(pairs(state))
  table.sort(keys)
  return keys
end

describe("a module", function()
  it("lists its own tensors and then its children's, in the order of assignment, and a shared one once", function()
    local net = Net()
    assert.same({ "scale", "second.weight", "second.bias", "first.0.bias" }, names_of(net:named_parameters()))
    assert.same({ "calls", "shift" }, names_of(net:named_buffers()))
    assert.same({ "", "second", "first", "first.0", "first.1" }, names_of(net:named_modules()))
    assert.same({ 4, 2, 5 }, { #net:parameters(), #net:buffers(), #net:modules() })
    assert.equal(net.second.weight, net:parameters()[2])
    assert.equal(2, #nn.Sequential(net.second, net.second):parameters())
  end)

  it("keeps a field's place and role when it is assigned again", function()
    local net, scale = Net(), moth.tensor({ 2, 3 }):requires_grad_()
    net.scale, net.second, net.note = nil, nil, moth.ones({ 1 })
    assert.same({ "first.0.weight", "first.0.bias" }, names_of(net:named_parameters()))
    net.second, net.scale = nn.Identity(), scale * 1
    assert.same({ "scale", "first.0.weight", "first.0.bias" }, names_of(net:named_parameters()))
    net(moth.ones({ 2 })):sum():backward()
    close(net.first[1](moth.ones({ 2 })), scale.grad)
  end)

  it("passes on every argument and result, and inherits", function()
    local Twice = Net:extend("Twice")
    function Twice:forward(x, k) return Net.forward(self, x * k) end
    local twice = Twice()
    local y, calls = twice(moth.ones({ 2 }), 2)
    close(Net.forward(twice, moth.full({ 2 }, 2)), y)
    assert.equal(1, calls:item())
  end)

  it("runs a Sequential in order, and lets it grow", function()
    local model = nn.Sequential(nn.Linear(2, 2)):append(nn.ReLU())
    model[3] = nn.Sequential(nn.Linear(2, 1, { bias = false }))
    local state = model:state_dict()
    assert.same({ "0.bias", "0.weight", "2.0.weight" }, keys_of(state))
    state["0.weight"]:copy_(moth.tensor({ { 1, 2 }, { -3, -4 } }))
    state["0.bias"]:fill_(0.5)
    state["2.0.weight"]:fill_(2)
    close({ { 7 } }, model(moth.ones({ 1, 2 })))
  end)

  it("runs a Sequential's named children too", function()
    local model = nn.Sequential(nn.ReLU())
    model.fc = nn.Linear(2, 1, { bias = false })
    model.gain = nn.Parameter(moth.ones({}))
    model.squash = nn.Tanh()
    model:load_state_dict({ ["fc.weight"] = moth.tensor({ { -1, 5 } }), gain = moth.ones({}) })
    close({ math.tanh(-2) }, model(moth.tensor({ 2, -3 })))
  end)

  it("lists only its own tensors on request", function()
    local own, norm = { recurse = false }, nn.BatchNorm1d(2)
    local model = nn.Sequential(norm)
    assert.same({ "scale" }, names_of(Net():named_parameters(own)))
    assert.same(
      { 0, 0, 2, 3 },
      { #model:parameters(own), #model:buffers(own), #norm:parameters(own), #norm:buffers(own) }
    )
    assert.same({}, names_of(model:named_buffers(own)))
    raises(function() model:named_parameters({ prefix = "a" }) end, 'no option "prefix"')
  end)

  it("is an instance of its class and of those that it extends", function()
    local classes = { [nn.Sequential] = true, [nn.ModuleList] = true, [nn.Module] = true, [Net] = false }
    for class, expected in pairs(classes) do
      assert.equal(expected, nn.isinstance(nn.Sequential(), class))
    end
    assert.same({ false, false }, { nn.isinstance(nn.ReLU, nn.Module), nn.isinstance(moth.ones({}), nn.Module) })
    raises(function() nn.isinstance(nn.ReLU(), nn.ReLU()) end, "isinstance", "a class")
  end)

  it("keeps its tensors from a scope", function()
    local net
    moth.scope(function()
      net = Net()
      net(moth.ones({ 2 }))
      net.extra = nn.Parameter(moth.ones({ 1 }))
    end)
    moth.scope(function() net:to("float64") end)
    close({ 1, { 1 }, { 1, 1 }, { 1, 1 } }, { net.calls, net.extra, net.scale, net.constants[1] })
  end)

  it("is collected with its tensors", function()
    local function count()
      for _ = 1, 3 do
        collectgarbage()
      end
      return moth.memory().tensors
    end
    local before = count()
    coroutine.wrap(function() Net():to("float64") end)()
    assert.equal(before, count())
  end)

  it("switches between training and evaluation, through a child's own train", function()
    local net = Net()
    function net.second.train() end
    assert.same({ false, false, true }, { net:eval().training, net.first[2].training, net.second.training })
    assert.is_true(net:train().first[2].training)
  end)

  it("drops gradients, and freezes", function()
    local net = Net()
    net(moth.ones({ 2 })):sum():backward()
    net:zero_grad()
    net.second:requires_grad_(false)
    net(moth.ones({ 2 })):sum():backward()
    assert.is_nil(net.second.bias.grad)
    assert.is_not_nil(net.scale.grad)
    assert.equal(4, #net:parameters())
  end)

  it("prints its children, and the arguments that are not defaults", function()
    local model = nn.Sequential(nn.Conv2d(1, 2, { 3, 1 }, { bias = false }), nn.ModuleList({ nn.GELU("tanh") }))
    local expected = [[
Sequential(
  (0): Conv2d(in_channels=1, out_channels=2, kernel_size={3, 1}, bias=false)
  (1): ModuleList(
    (0): GELU(approximate="tanh")
  )
)]]
    assert.equal(expected, tostring(model))
  end)

  it("refuses what it cannot hold or do", function()
    local net = Net()
    raises(function() nn.Sequential(nn.ReLU(), moth.relu) end, "argument 2", "module")
    raises(function() nn.Sequential(nn.ReLU) end, "argument 1", "module")
    raises(function() nn.ModuleList(nn.ReLU()) end, "a list of modules")
    raises(function() nn.ModuleList({ nn.ReLU(), head = nn.ReLU() }) end, "a list of modules")
    raises(function() net.first[0] = nn.ReLU() end, "must be 3, got 0")
    raises(function() net["a.b"] = nn.ReLU() end, "without dots")
    raises(function() net.to = nn.ReLU() end, "'to' is the name of a method")
    raises(function() net.first(1) end, "module_spec.lua", "ModuleList: it has no forward")
    raises(function() nn.Module(1) end, "no init")
    raises(function() nn.Parameter(helpers.ints({ 1 })) end, "float")
    raises(function() net.load_state_dict({}) end, "with a colon")
    raises(function() Net:parameters() end, "a class")
    net.first[1].owner = net
    raises(function() net:parameters() end, "'first.0.owner' is a module that contains itself")
  end)
end)

describe("a plain table in a module", function()
  local METHODS = "parameters named_parameters buffers state_dict train eval requires_grad_"

  it("may not be all that holds a module, at any depth", function()
    local model = nn.Sequential(nn.Linear(1, 1))
    model[1].blocks = { { attention = nn.Linear(1, 1) } }
    for method in METHODS:gmatch("%S+") do
      raises(function() model[method](model) end, "the plain table '0.blocks' holds a module", "nn.ModuleList")
    end
    raises(function() model:to("float64") end, "to: the plain table")
    raises(function() model:load_state_dict({}) end, "load_state_dict: the plain table")
    assert.same({ "float32", true }, { model[1].weight:dtype(), model.training })
  end)

  it("may not be all that holds a parameter or a buffer", function()
    for _, role in ipairs({ nn.Parameter, nn.Buffer }) do
      local model = nn.Module()
      model.gains = { role(moth.ones({ 1 })) }
      raises(function() model:state_dict() end, "'gains' holds a parameter or buffer")
    end
  end)

  it("may not hold a module as a key, or in a list with a metatable", function()
    local List = { __index = {} }
    for _, holder in ipairs({
      { [nn.ReLU()] = true },
      { [{ nn.ReLU() }] = true },
      setmetatable({ nn.ReLU() }, List),
      { setmetatable({ 1, nn.ReLU() }, List) },
    }) do
      local model = nn.Module()
      model.holder = holder
      raises(function() model:parameters() end, "'holder' holds a module")
      model:zero_grad()
    end
  end)

  it("is searched once by the methods of each step if it is large, and always by state_dict and to", function()
    local model, vocabulary = nn.Linear(1, 1), {}
    for i = 1, 2000 do
      vocabulary[i] = { id = i }
    end
    model.vocabulary = vocabulary
    model:parameters()
    vocabulary[7].layer = nn.ReLU()
    assert.equal(2, #model:parameters())
    for _, method in ipairs({ "state_dict", "to", "parameters" }) do
      raises(function() model[method](model) end, "'vocabulary' holds a module")
    end
  end)

  it("may refer to what is registered elsewhere, and hold anything else", function()
    local model, settings = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1)), { cache = moth.ones({ 1 }) }
    model.settings, model.order = settings, { model[2], model[1], model[1].bias }
    model.settings.self = settings
    model[1].family = { parent = model, sibling = model[2] }
    assert.same({ 4, 2 }, { #model:parameters(), #model[1]:parameters() })
  end)
end)

describe("a module's to", function()
  it("converts floats only, gradients too, and leaves each tensor the same object", function()
    local net = Net()
    local parameters, y = net:parameters(), net(moth.ones({ 2 }))
    y:sum():backward()
    assert.equal(net, net:to("float64"))
    for i, parameter in ipairs(net:parameters()) do
      assert.equal(parameters[i], parameter)
      assert.same(
        { "float64", "float64", true },
        { parameter:dtype(), parameter.grad:dtype(), parameter:requires_grad() }
      )
    end
    assert.same({ "int64", "float64" }, { net.calls:dtype(), net.shift:dtype() })
    close(y, (net(moth.ones({ 2 }, { dtype = "float64" }))))
  end)

  it("takes a device, a dtype or both", function()
    local function after(...)
      local weight = nn.Linear(1, 1, { dtype = "float16" }):to(...).weight
      return weight:device() .. " " .. weight:dtype()
    end
    assert.same({ "cpu float16", "meta float16" }, { after("cpu"), after("meta") })
    assert.same({ "meta float32", "meta float64" }, { after("meta", "float32"), after("meta", { dtype = "float64" }) })
    assert.same({ "cpu bfloat16", "meta float16" }, { after({ dtype = "bfloat16" }), after({ device = "meta" }) })
    assert.same({ "meta float16", "meta float64" }, { after("meta:0"), after("meta:0", "float64") })
    assert.equal("meta", nn.Linear(1, 1, { device = "meta" }):to("float64").weight:device())
    raises(function() after("int64") end, "a float")
    raises(function() after("gpu") end, "gpu")
  end)

  it("frees the old elements, and changes nothing if it fails", function()
    local model = nn.Sequential(nn.Linear(100, 100, { bias = false }))
    collectgarbage()
    local before = moth.memory().bytes
    model:to("float16")
    assert.is_true(moth.memory().bytes <= before - 20000)
    model:append(nn.Linear(1, 1, { device = "meta" }))
    raises(function() model:to("cpu", "float64") end, "meta")
    assert.equal("float16", model[1].weight:dtype())
  end)

  it("makes a graph from before an error", function()
    local net = Net()
    local loss = net(moth.ones({ 2 })):sum()
    net:to("float64")
    raises(function() loss:backward() end, "backward: a parameter was replaced")
  end)

  it("works under a wrapper that puts the conversion off", function()
    local Later = moth.wrapper({
      name = "later",
      ops = {
        to = function(self, call) return self:new({ shape = call[1]:shape(), dtype = "float64" }, { call = call }) end,
      },
      fallback = function(self, call)
        return moth.map(call, function(t) return self:is(t) and t.call:forward() or t end):forward()
      end,
    })
    local norm = nn.RMSNorm(2):requires_grad_(false)
    moth.with(Later, norm.to, norm, "float64")
    assert.is_true(Later:is(norm.weight))
    close({ 2, 2 }, norm.weight * 2)
  end)

  it("converts a wrapper's tensor", function()
    local Wrapper, net = helpers.forwarding_wrapper("forwarding"), Net()
    net.scale = nn.Parameter(Wrapper:wrap(moth.ones({ 2 })))
    net:to("float64")(moth.ones({ 2 }, { dtype = "float64" })):sum():backward()
    assert.is_true(Wrapper:is(net.scale))
    assert.same({ "float64", "float64" }, { net.scale:dtype(), net.scale.grad:dtype() })
  end)
end)

describe("a module's state", function()
  local x = moth.ones({ 2 })

  it("has every name of a shared tensor, detached, and no buffer that is not persistent", function()
    local state = Net():state_dict()
    assert.same({ "calls", "first.0.bias", "first.0.weight", "scale", "second.bias", "second.weight" }, keys_of(state))
    assert.is_false(state.scale:requires_grad())
  end)

  it("goes through a file, with one name for a shared tensor, and is converted", function()
    local source, target, path = Net(), Net():to("float64"), os.tmpname()
    finally(function() return os.remove(path), os.remove(path .. ".safetensors") end)
    moth.save(path .. ".safetensors", source:state_dict())
    local state = moth.load(path .. ".safetensors")
    state["second.weight"] = nil
    assert.same({ {}, {} }, { target:load_state_dict(state) })
    close((source(x)), (target(x:to("float64"))))
  end)

  it("is refused with a list of all that is wrong, and then nothing is loaded", function()
    local net, state = Net(), Net():state_dict()
    local before = net.second.weight:clone()
    state.scale, state.calls, state["second.bias"], state["first.0.bias"] = moth.ones({ 1 }), 3, nil, x:clone()
    state.zeta, state.alpha = x, x
    state["first.0.bias"]:free()
    local faults = { "scale must have the shape {2}, got {1}", "calls must be a tensor, got 3", "bias was freed" }
    raises(function() net:load_state_dict(state) end, "missing: second.bias", "unexpected: alpha, zeta", unpack(faults))
    raises(function() net:load_state_dict(state, { strict = false }) end, unpack(faults))
    raises(function() net:load_state_dict(Net({ device = "meta" }):state_dict()) end, "scale is on meta")
    raises(function() net:load_state_dict("net.safetensors") end, "a table of tensors")
    close(before, net.second.weight, 0)
  end)

  it("is refused, with both names, if it has two values for a tied tensor", function()
    for _, assign in ipairs({ false, true }) do
      local net, state = Net(), Net():state_dict()
      local before = net.second.weight:clone()
      state["second.weight"] = state["second.weight"] + 1
      raises(function() net:load_state_dict(state, { assign = assign }) end, "first.0.weight", "second.weight", "tied")
      close(before, net.second.weight, 0)
      state["first.0.weight"], state["second.weight"] = before * (0 / 0), before * (0 / 0)
      net:load_state_dict(state, { assign = assign })
      assert.is_true(net.second.weight:isnan():all():item())
    end
  end)

  it("knows a weight that is tied to the transpose of another", function()
    local coder, weight = nn.Module(), moth.zeros({ 2, 3 })
    coder.encode, coder.decode = nn.Parameter(weight), nn.Parameter(weight:t())
    local values = moth.rand({ 2, 3 })
    raises(function() coder:load_state_dict({ encode = values, decode = values:view({ 3, 2 }) }) end, "tied")
    coder:load_state_dict({ encode = values, decode = values:t():contiguous() })
    close(values, weight, 0)
  end)

  it("may lack names and have others, if it is not strict", function()
    local model = nn.Linear(2, 2)
    assert.same({ { "weight" }, { "other" } }, { model:load_state_dict({ bias = x, other = x }, { strict = false }) })
    close(x, model.bias)
  end)

  it("is assigned with no copy to a module on meta, which stays tied and trainable", function()
    local source, net = Net(), Net({ device = "meta" })
    local state = source:state_dict()
    raises(function() net:load_state_dict(state) end, "scale is on meta in the module", "assign = true")
    moth.scope(function() net:load_state_dict(state, { assign = true }) end)
    assert.is_true(net.scale:data() == source.scale:data())
    assert.equal(net.second.weight, net.first[1].weight)
    net(x):sum():backward()
    source(x):sum():backward()
    close(source.second.weight.grad, net.second.weight.grad, 0)
    assert.is_false(state.scale:requires_grad())
    state.scale = helpers.ints({ 1, 2 })
    raises(function() net:load_state_dict(state, { assign = true }) end, "scale must be a float, got int64")
  end)
end)

describe("apply", function()
  it("visits each module after its children, and returns the module", function()
    local model, seen = nn.Sequential(nn.Sequential(nn.ReLU(), nn.Tanh()), nn.GELU()), {}
    assert(rawequal(model, model:apply(function(module) seen[#seen + 1] = module._name end)))
    assert.same({ "ReLU", "Tanh", "Sequential", "GELU", "Sequential" }, seen)
    raises(function() model:apply() end, "apply: the argument must be a function")
  end)
end)

it("a class whose init is no function says so", function()
  local Broken = nn.Module:extend("Broken")
  Broken.init = 1
  raises(function() Broken() end, "Broken", "init must be a function")
end)

it("a layer names a wrong size in its input or its arguments", function()
  local rows = require("moth.wrappers.nested"):from({ moth.ones({ 2 }), moth.ones({ 3 }) })
  raises(function() nn.GRU(4, 4)(rows) end, "GRU", "ragged")
  raises(function() nn.ConvTranspose1d(1, 1, 2)(moth.ones({ 1, 3 }), { "4" }) end, "output size must be a number")
end)
