--- What spec/fuzz has found.
local helpers = require("spec.support.helpers")
local moth = require("moth")

local raises = helpers.raises

local function lying(methods)
  local wrapper = helpers.forwarding_wrapper("lying")
  wrapper:update({ methods = methods })
  return wrapper:wrap(moth.ones({ 3 }))
end

describe("a wrapper whose methods lie", function()
  it("cannot have more dimensions hidden than it has", function()
    local t, batched = lying({ ndim = function() return 8 end }), moth.wrapper({ name = "batched", batch_dims = 5 })
    raises(function() batched:wrap(t) end, "hides 5 dimensions, but the tensor has 1")
  end)

  it("cannot keep a comparison going for ever", function()
    local t = lying({ totable = function(self) return self end })
    raises(function() moth.testing.assert_close(t, t) end, "totable: a handler has returned a tensor")
  end)

  it("cannot have bytes saved that are not its own", function()
    local path = os.tmpname()
    os.remove(path)
    raises(function()
      moth.save(path .. ".npy", lying({ numel = function() return 9999 end }))
    end, "do not match")
    raises(function()
      moth.save(path .. ".npy", lying({ shape = function() return { 2 ^ 40, 2 ^ 40 } end }))
    end, "too large")
  end)
end)

describe("a snapshot that is resized", function()
  it("no longer depends on the storage that it shared", function()
    local source = moth.tensor({ 1, 2 })
    local snapshot = moth.graph.snapshot(source).tensor:resize_({ 1000 })
    local view = snapshot:narrow(1, 1, 2)
    source:add_(1):free()
    snapshot:fill_(5)
    assert.same({ 5, 5 }, view:totable())
  end)
end)

describe("a key that only a finalizer can reach", function()
  it("works, in the finalizer and afterwards", function()
    local log, rescued = {}, nil
    local function abandon()
      local proxy = newproxy(true)
      local spy = helpers.spy("spy", log)
      getmetatable(proxy).__gc = function() rescued = { spy, moth.with(spy, moth.ones, {}) } end
    end
    abandon()
    for _ = 1, 4 do
      collectgarbage()
      moth.mode({ name = "heir" }) -- it would take the place of a key that was freed
    end
    moth.with(rescued[1], moth.neg, rescued[2])
    assert.same({ "spy:ones", "spy:neg" }, log)
  end)
end)

describe("a call that would never end is refused", function()
  it("for a table with a far key", function()
    local far = { moth.ones({}), [2 ^ 40] = 1 }
    raises(function() moth.optim.SGD(far) end, "is not a list")
    raises(function() moth.graph.values(far) end, "is not a list")
    raises(function() moth.testing.gradcheck(moth.neg, far) end, "is not a list")
  end)

  it('for a dimension named "..."', function()
    local t = require("moth.wrappers.named"):wrap(moth.ones({ 4 }), { names = { "N" } })
    raises(function() t:unflatten(1, { { "A", 2 }, { "...", 2 } }) end, "cannot be the name")
  end)
end)

describe("an error that native code has replaced by its own", function()
  it("is let go", function()
    local library, held = moth.library("core", { fragment = true }), setmetatable({}, { __mode = "v" })
    finally(function() library:close() end)
    local sparse, fault = moth.ones({ 2 }):to_sparse(), {}
    held[1] = fault
    library:impl("neg", "cpu", function() error(fault) end)
    raises(function() return -sparse end, "neg: ", "an error that is no string")
    fault = nil
    collectgarbage()
    assert.is_nil(held[1])
  end)
end)

describe("a kernel that returns a tensor for an op of no result", function()
  it("is not recorded", function()
    local library = moth.library("chatty")
    finally(function() library:close() end)
    library:def("look(Tensor x) -> ()")
    library:impl("look", "cpu", moth.neg)
    assert.same({}, { moth.ops.chatty.look(moth.ones({ 1 }):requires_grad_()) })
  end)
end)

describe("a tensor that has with_inner but no inner one", function()
  it("is refused by grad, jvp and vmap", function()
    local hollow = require("moth.wrappers.named"):new({ shape = { 1 } })
    raises(function() moth.grad(moth.sum)(hollow) end, "needs an inner one")
    raises(function() moth.jvp(moth.sum, moth.ones({ 1 }), hollow) end, "needs an inner one")
    local add = moth.vmap(function(x) return x + hollow end)
    raises(function() add(moth.ones({ 2, 1 })) end, "needs an inner one")
  end)
end)

describe("a misused function says what is wrong", function()
  local library = moth.library("misused", { fragment = true })
  local registration, layer = library:def("gone() -> ()"), moth.nn.Linear(1, 1)
  local optimizer = moth.optim.SGD(layer:parameters())
  library:close()

  it("if it is a method that was called with a dot", function()
    for _, method in ipairs({
      registration.remove,
      layer.init,
      layer.forward,
      layer.extra_repr,
      layer.eval,
      layer.extend,
      moth.nn.Sequential.forward,
      optimizer.zero_grad,
      optimizer.add_param_group,
    }) do
      helpers.raises(method, "with a colon")
      if method ~= layer.forward and method ~= layer.extra_repr then
        helpers.raises(function() method({ params = {} }) end, "with a colon")
      end
    end
  end)

  it("if it is to make more layers than memory could hold", function()
    raises(function() moth.nn.GRU(1, 1, 2 ^ 40) end, "num_layers must be an integer from 1 to 65536")
  end)

  it("if the values do not suit a format", function()
    helpers.raises(function() moth.raise("%d", {}) end, 'raise: the values do not suit the format "%d"')
    helpers.raises(function() moth.raise("100%") end, "100%")
  end)

  it("if options inherit a value of the wrong type", function()
    local function inheriting(options) return setmetatable({}, { __index = options }) end
    local budget = require("moth.modes.budget")
    assert.equal(5, budget(inheriting({ ms = 5 })).ms)
    helpers.raises(function() budget(inheriting({ ms = {} })) end, "ms must be a number, got a table")
  end)
end)

describe("a value that only looks right", function()
  it("is refused as the fields of a wrapper tensor, if it is a null pointer", function()
    local wrapper, null = helpers.forwarding_wrapper("w"), require("ffi").cast("void *", 0)
    raises(function() wrapper:wrap(moth.ones({ 1 }), null) end, "wrap: the fields must be a table")
    raises(function() wrapper:new({ shape = { 1 } }, null) end, "new: the fields must be a table")
  end)

  it("is refused as an argument of a call that a handler decomposes", function()
    local function spoil(_, call)
      call[1] = {}
      return call:decompose()
    end
    local mode, x = moth.mode({ name = "spoils", ops = { reshape = spoil } }), moth.ones({ 2 })
    raises(function() moth.with(mode, moth.reshape, x, { 2, 1 }) end, "reshape: argument 'x' must be Tensor")
  end)

  it("is refused as the rate of an optimizer that a scheduler steps", function()
    local optimizer = moth.optim.SGD({ moth.ones({ 1 }):requires_grad_() }, { lr = 1 })
    optimizer.lr = {}
    raises(function() moth.optim.lr_scheduler.LinearLR(optimizer) end, "the optimizer's lr must be a number")
  end)

  it("is refused as the parts of an ONNX model", function()
    local Model = require("moth.onnx.model").Model
    raises(function() Model({ inputs = {} }, 0) end, "an ONNX model comes from moth.load")
    raises(function() Model.extra_repr({ _program = {} }) end, "extra_repr: call it with a colon")
  end)

  it("is refused as an optimizer, and as a child that was put in behind a module's back", function()
    local optimizer, model = moth.optim.SGD({ moth.ones({ 1 }):requires_grad_() }, { lr = 1 }), moth.nn.Sequential()
    raises(function() optimizer.state_dict({ _rule = {} }) end, "state_dict: call it with a colon")
    table.insert(model, {})
    raises(function() model(moth.ones({ 1 })) end, "Sequential: child 1 must be a module")
  end)
end)
