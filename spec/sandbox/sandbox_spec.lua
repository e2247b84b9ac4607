local helpers = require("spec.support.helpers")
local moth = require("moth")

local T, close, raises = moth.tensor, helpers.close, helpers.raises

describe("a sandbox", function()
  local sandbox

  --- Runs a function as a mod's, with the view as its first argument.
  local function as_mod(fn, ...)
    return sandbox:take(function(...) return fn(sandbox.moth, ...) end)(...)
  end

  before_each(function() sandbox = moth.sandbox() end)

  it("runs ops, operators and indexing, on the host's own tensors", function()
    local x = T({ 1, 2 })
    local same, y, text = as_mod(function(view, t)
      t[1] = 3
      return t:add_(1), view.cat({ -t, 2 ^ t[2]:view({ 1 }) }) * 2, tostring(t)
    end, x)
    assert.equal(x, same)
    close({ { -8, -6, 16 }, tostring(x) }, { y, text })
  end)

  it("blames the mod's line", function()
    local line = "sandbox_spec.lua:" .. debug.getinfo(1, "l").currentline + 2
    raises(function()
      as_mod(function(view) return view.ones({ 2 }):softmax(5), 1 end)
    end, line .. ": softmax")
  end)

  it("trains a module of the mod's own class", function()
    local loss, weights = as_mod(function(view)
      local Net = view.nn.Module:extend("Net")
      function Net:init()
        self.layer, self.finish = view.nn.Linear(1, 1), view.vmap(view.clone)
        collectgarbage()
      end
      function Net:forward(x) return self.finish(self.layer(x)) end
      local net, x = Net(), view.tensor({ { 1 }, { 2 } })
      local optimizer = view.optim.SGD(net:parameters())
      optimizer.lr = 0.2
      for _ = 1, 150 do
        view.scope(function()
          optimizer:zero_grad()
          view.mse_loss(net(x), x * 3):backward()
          optimizer:step()
        end)
      end
      return view.mse_loss(view.no_grad(net, x), x * 3):item(), net:state_dict()
    end)
    assert.is_true(loss < 1e-3)
    close({ { 3 } }, weights["layer.weight"], 0.02)
  end)

  it("has the transforms and compile", function()
    close(
      { { { 2 }, { 4 } }, { { 3 }, { 6 } } },
      as_mod(function(view, x)
        local scaled = view.compile(function(t, k) return t * k end)
        return { view.vmap(view.grad(function(t) return (t * t):sum() end))(x), scaled(x, 3) }
      end, T({ { 1 }, { 2 } }))
    )
  end)

  it("lets a scope spare the mod's results, in its own tables", function()
    as_mod(function(view)
      local object, dropped = setmetatable({}, {}), nil
      local returned = view.scope(function()
        dropped, object.list = view.ones({ 1 }), { view.ones({ 1 }) }
        return object
      end)
      assert.is_true(returned == object and object.list[1]:item() == 1)
      raises(function() dropped:item() end, "freed")
    end)
  end)

  it("lets a mod write modes and wrappers, with state", function()
    as_mod(function(view)
      local spy = view.mode({
        name = "spy",
        names = {},
        ops = { ones = view.fallthrough },
        fallback = function(self, call)
          table.insert(self.names, call.op.name)
          call[2] = 5
          return call:forward()
        end,
      })
      assert.equal(6, view.with(spy, function() return view.ones({ 1 }) + 1 end):item())
      view.with(spy, view.without, spy, view.zeros, { 1 })
      assert.same({ "add" }, spy.names)
      local Tagged = view.wrapper({
        name = "tagged",
        fallback = function(self, call) return self:wrap(self:unwrap(call):forward(), { tag = call.op.name }) end,
        methods = { describe = function(t) return "made by " .. t.tag end },
      })
      local t = Tagged:wrap(view.ones({ 1 })):neg()
      assert.same({ "made by neg", -1 }, { t:describe(), t.inner:item() })
    end)
  end)

  it("has none of the module's ways out", function()
    local names =
      [[configure cuda decode distributed explain from_dlpack from_pointer graph key library load load_library
      meter op ops reload sandbox save seed testing to_dlpack trace default_generator resize_]]
    for name in names:gmatch("%S+") do
      assert.is_nil(sandbox.moth[name], name)
    end
  end)

  it("hides every member of an object that is not listed, present or future", function()
    local profile, methods = require("moth.modes.profile")(), require("moth.internal.tensor").methods
    methods.added_later = print
    finally(function() methods.added_later = nil end)
    local wrapped = helpers.forwarding_wrapper("host's"):wrap(T({ 1 }), { secret = 1 })
    as_mod(function(view, ...)
      local call
      local catcher = view.mode({ name = "catcher", fallback = function(_, given) call = given end })
      pcall(view.with, catcher, view.ones, { 1 })
      local own = view.wrapper({ name = "own" })
      local linear = view.nn.Linear(1, 1)
      local optimizer = view.optim.SGD(linear:parameters())
      local objects = { call, call.op, catcher, own:wrap(linear.weight), linear, view.nn.Linear, optimizer, ... }
      local names =
        "data revoke added_later secret save include exclude dump _handle _handlers _node _rule _state __index"
      for _, object in ipairs(objects) do
        assert.same({ "userdata", "moth" }, { type(object), getmetatable(object) })
        for name in names:gmatch("%S+") do
          assert.is_nil(object[name], name)
        end
      end
    end, T({ 1 }):requires_grad_(), wrapped, profile, moth.generator(1))
  end)

  it("passes no pointer or unknown object, either way", function()
    local x = T({ 1 })
    raises(function() sandbox:give({ x:data() }) end, "cannot be given this cdata")
    raises(function() sandbox:give(io.stdout) end, "cannot be given this userdata")
    raises(function() sandbox:give(moth) end, "cannot be given this object")
    raises(function() sandbox:give(x.data)(sandbox:give(x)) end, "cdata")
    raises(function() sandbox.moth.neg({ _handle = x._handle }) end, "_handle")
    raises(function() sandbox.moth.neg(moth.sandbox():give(x)) end, "not from this sandbox")
    raises(function() return newproxy(sandbox:give(x)).neg end, "not from this sandbox")
  end)

  it("lets a mod change nothing that the host or another mod uses", function()
    local view, x, budget = sandbox.moth, sandbox:give(T({ 1 })), sandbox:give(require("moth.modes.budget")())
    view.add, view.nn.Linear = nil, nil
    assert.is_not_nil(moth.add and moth.nn.Linear and moth.sandbox().moth.add)
    raises(function() view.nn.ReLU.forward = print end, "cannot set")
    raises(function() view.nn.Sequential:append(view.nn.ReLU()) end, "append")
    raises(function() x._handle = 1 end, "cannot set")
    raises(function() budget.ms = 1e9 end, "cannot set")
    raises(function() view.without(budget, print) end, "the mod's own keys")
    raises(function() view.without("budget", print) end, "the mod's own keys")
  end)

  it("shows no object's own members through a wrapper's methods or fields", function()
    local view, profile = sandbox.moth, sandbox:give(require("moth.modes.profile")())
    local x, own = view.ones({ 1 }), view.wrapper({ name = "own" })
    local hosts = sandbox:give(helpers.forwarding_wrapper("host's"))
    for _, object in ipairs({ profile, own, view.nn.ModuleList }) do
      raises(function() view.wrapper({ name = "w", methods = object }) end, "the methods must be a table")
      raises(function() own:update({ methods = object }) end, "the methods must be a table")
      raises(function() own:wrap(x, object) end, "the fields must be a table")
      raises(function() own:new({ shape = {} }, object) end, "the fields must be a table")
      raises(function() hosts:wrap(x, object) end, "the fields must be a table")
      raises(function() view.mode(object) end, "the definition must be a table")
    end
  end)

  it("lets no wrapper misstate its tensor's size, but has batch_dims and __tostring", function()
    local view = sandbox.moth
    local rows =
      view.wrapper({ name = "rows", batch_dims = 1, methods = { __tostring = function() return "rows" end } })
    local t = rows:wrap(view.ones({ 2, 3 }))
    assert.same({ { 3 }, "rows" }, { t:shape(), tostring(t) })
    raises(function() rows:update({ methods = { numel = print } }) end, 'cannot replace the method "numel"')
    raises(function() rows:wrap(t, { data = print }) end, 'cannot replace the method "data"')
    raises(function() t.ndim = print end, 'cannot replace the method "ndim"')
  end)

  it("leaves the host the names of its keys", function()
    local view = sandbox.moth
    local keys = { view.mode({ name = "autograd" }), view.wrapper({ name = "cpu", below = "autograd" }) }
    assert.equal(require("moth.wrappers.autograd"), moth.key("autograd"))
    assert.same({ "cpu", "wrapper 'mod:cpu'" }, { keys[2].name, tostring(keys[2]) })
    raises(function() view.wrapper({ name = "w", below = "named" }) end, "below must be a wrapper")
  end)

  it("copies the value of an error, either way", function()
    local fault = setmetatable({ code = 1 }, {})
    local _, taken = pcall(as_mod, function() error(fault) end)
    assert.is_true(taken.code == 1 and not getmetatable(taken))
    fault = { code = 2 }
    local x, raising = sandbox:give(T({ 1 })), moth.mode({ name = "raising", fallback = function() error(fault) end })
    for _, fn in ipairs({ x.neg, function() return -x end, function() return x[1] end, function() x[1] = 0 end }) do
      local _, given = pcall(moth.with, raising, fn, x)
      assert.is_true(given.code == 2 and given ~= fault)
    end
  end)

  it("does not show what was in freed memory", function()
    moth.full({ 64 }, 7):free()
    assert.equal(0, sandbox.moth.empty({ 64 }):sum():item())
    local widener = sandbox.moth.mode({ name = "widener", fallback = function(_, call) call[1] = { 64 } end })
    raises(function() sandbox.moth.with(widener, sandbox:give(moth.empty), { 0 }) end, "cannot set 1 of this call")
  end)

  it("lets go of what the mod has dropped", function()
    local function live()
      for _ = 1, 4 do
        collectgarbage()
      end
      return moth.memory().tensors
    end
    local before = live()
    as_mod(function(view)
      local mode, x = nil, view.ones({ 1 })
      mode = view.mode({ name = "cyclic", x = x, fallback = function() return mode, x end })
    end)
    assert.is_true(live() <= before)
  end)
end)
