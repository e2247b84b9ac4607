--- What modes and errors know of the module that is running.
local helpers = require("spec.support.helpers")
local moth = require("moth")

local nn, raises, with = moth.nn, helpers.raises, moth.with

local function module_of(forward, fields)
  local Class = nn.Module:extend("Custom")
  Class.forward = forward
  local module = Class()
  for name, value in pairs(fields or {}) do
    module[name] = value
  end
  return module
end

local function two_layers()
  local fields = { body = nn.Sequential(nn.Linear(3, 4), nn.Tanh()), head = nn.Linear(4, 1) }
  return module_of(function(self, x) return self.head(self.body(x)) * 2 end, fields)
end

--- A mode that lists "path:op" for the ops that `names` has, and the list.
local function spy(names)
  local log = {}
  local function fallback(_, call)
    if (" " .. names .. " "):find(" " .. call.op.name .. " ") then
      log[#log + 1] = tostring((call:module())) .. ":" .. call.op.name
    end
    return call:forward()
  end
  return moth.mode({ name = "where", fallback = fallback }), log
end

local function paths(names, fn, ...)
  local mode, log = spy(names)
  with(mode, fn, ...)
  return table.concat(log, " ")
end

describe("call:module", function()
  local x = moth.ones({ 2, 3 })

  it("gives the path as state_dict has it, and the module", function()
    local net, found = two_layers(), {}
    assert.equal(
      "body.0:linear body.1:tanh head:linear :mul nil:sum",
      paths("linear tanh mul sum", function() return net(x):sum() end)
    )
    local function note(_, call)
      found[#found + 1] = select(2, call:module())
      return call:forward()
    end
    with(moth.mode({ name = "note", fallback = note }), net, x)
    assert.is_true(found[1] == net.body[1] and found[4] == net)
  end)

  it("passes through lists, names a shared module by its caller, and counts a stray as part of that", function()
    local shared, stray = nn.Tanh(), nn.ReLU()
    local function block()
      return module_of(function(self, t) return stray(self.act(t)) end, { act = shared })
    end
    local list = nn.ModuleList({ block(), block() })
    local net = module_of(function(self, t) return self.blocks[2](self.blocks[1](t)) end, { blocks = list })
    for _ = 1, 2 do
      assert.equal("blocks.0.act:tanh blocks.0:relu blocks.1.act:tanh blocks.1:relu", paths("tanh relu", net, x))
    end
  end)

  it("knows the modules around a mode that is entered inside one", function()
    local mode, log = spy("neg linear")
    local inner = module_of(function(self, t)
      return with(mode, function() return -self.fc(t) end)
    end, {
      fc = nn.Linear(3, 1),
    })
    nn.Sequential(nn.Tanh(), inner)(x)
    assert.same({ "1.fc:linear", "1:neg" }, log)
  end)

  it("serves a wrapper without any mode", function()
    local seen
    local Where = moth.wrapper({
      name = "where",
      fallback = function(self, call)
        seen = call:module()
        return self:unwrap(call):forward()
      end,
    })
    two_layers()(Where:wrap(x))
    assert.equal("body.0", seen)
  end)

  it("names the module whose op is being differentiated, if a mode was on then", function()
    local net = two_layers()
    local seen = "head:matmul head:matmul body.1:tanh_backward body.0:matmul"
    local function backward(y) return paths("matmul tanh_backward", y.backward, y) end
    assert.equal(seen, backward(with(spy(""), net, x):sum()))
    assert.equal((seen:gsub("[%w.]+:", "nil:")), backward(net(x):sum()))
    local slope = moth.grad(function(t) return net(t):sum() end)
    assert.equal("head:matmul body.1:tanh_backward body.0:matmul", paths("matmul tanh_backward", slope, x))
  end)

  it("names the modules that a checkpoint runs again", function()
    local net = module_of(function(self, t) return moth.checkpoint(self.body, t) end, { body = two_layers().body })
    local function step() net(x):sum():backward() end
    assert.equal("body.1:tanh body.1:tanh", paths("tanh", step))
  end)

  it("follows coroutines, and errors", function()
    local pausing = nn.Sequential(module_of(function(_, t) return coroutine.yield() or -t end))
    local failing = nn.Sequential(nn.Linear(5, 1))
    assert.equal(
      "nil:abs 0:neg nil:abs",
      paths("neg abs", function()
        local job = coroutine.wrap(function() return pausing(x) end)
        job()
        x:abs()
        job()
        assert.is_false((pcall(failing, x)))
        x:abs()
      end)
    )
  end)

  it("is named by errors, with a mode or without", function()
    local wrong = moth.ones({ 2, 4 })
    raises(function() two_layers()(wrong) end, "linear", "(in the module body.0)")
    raises(function() with(spy(""), two_layers(), wrong) end, "(in the module body.0)")
    assert.is_nil(select(2, pcall(nn.Linear(3, 1), wrong)):find("in the module"))
    assert.is_nil(select(2, pcall(moth.matmul, wrong, wrong)):find("in the module"))
  end)
end)

describe("by_module", function()
  local x = moth.ones({ 2, 3 })

  it("divides the profile", function()
    local profile, net, calls = require("moth.modes.profile")({ by_module = true }), two_layers(), {}
    with(profile, function() return net(x) + net(x) end)
    for _, row in ipairs(profile:rows()) do
      calls[tostring(row.module) .. ":" .. row.op] = row.calls
    end
    assert.same(
      { ["body.0:linear"] = 2, ["body.1:tanh"] = 2, ["head:linear"] = 2, [":mul"] = 2, ["nil:add"] = 1 },
      calls
    )
  end)

  it("divides the flops, backward too, and keeps two models apart", function()
    local flops, net, other = require("moth.modes.flops")({ by_module = true }), two_layers(), two_layers()
    with(flops, function()
      net(x):sum():backward()
      other(x)
    end)
    assert.same({ ["body.0"] = 96, head = 48, ["body.0 #2"] = 48, ["head #2"] = 16 }, flops.by_module)
  end)

  it("divides the memory", function()
    local memory, peaks = require("moth.modes.memory")({ by_module = true }), {}
    with(memory, two_layers(), x)
    for _, row in ipairs(memory:rows()) do
      peaks[row.module] = row.peak_bytes
    end
    assert.same({ ["body.0"] = 32, ["body.1"] = 32, head = 8, [""] = 8 }, peaks)
  end)
end)

describe("the stats mode", function()
  local new_stats = require("moth.modes.stats")

  local function by_name(stats)
    local rows = {}
    for _, row in ipairs(stats:rows()) do
      rows[row.kind .. " " .. row.module] = row
    end
    return rows
  end

  it("counts each module's outputs and their gradients", function()
    local stats, net = new_stats(), nn.Sequential(nn.Identity(), nn.ReLU())
    for _, values in ipairs({ { -1, 0.25, 0.5, 0 }, { 100, -3, 1 / 0, 2 } }) do
      with(stats, function() net(moth.tensor(values):requires_grad_() * 1):backward(moth.tensor({ 1, 2, 3, 4 })) end)
    end
    local rows = by_name(stats)
    local out, back = rows["activation 1"], rows["gradient 0"]
    assert.same(
      { 8, 0, 100, 102.75 / 7, 3 / 8, 1 / 8 },
      { out.count, out.min, out.max, out.mean, out.dead, out.non_finite }
    )
    assert.same({ low = 0, high = 104, 6, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1 }, out.histogram)
    assert.same({ 8, 0, 4, 3 / 8 }, { back.count, back.min, back.max, back.dead })
    assert.equal(-3, rows["activation 0"].min)
    stats:reset()
    assert.same({}, stats:rows())
  end)

  it("sees whole batches under vmap and grad, and passes over what has no elements", function()
    local stats, net = new_stats(), nn.Sequential(nn.Tanh())
    with(stats, moth.vmap(moth.grad(function(t) return net(t):sum() end)), moth.zeros({ 5, 3 }))
    with(stats, net, moth.empty({ 4 }, { device = "meta" }))
    local rows = by_name(stats)
    assert.same({ 15, 1, 1 }, { rows["activation 0"].count, rows["activation 0"].dead, rows["gradient 0"].mean })
  end)

  it("hides its own ops from other modes, and from a trace", function()
    local net, x = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), moth.ones({ 2 })
    local function step() net(x):backward(x) end
    assert.equal("1:tanh", with(new_stats(), paths, "tanh amax", step))
    assert.equal("1:tanh", paths("tanh amax", with, new_stats(), step))
    helpers.close(net(-x), with(new_stats(), moth.trace, net, x)(-x))
  end)

  it("counts every step of a scan, and a checkpoint once", function()
    local stats, cell = new_stats(), nn.Sequential(nn.Linear(2, 2))
    with(stats, function()
      moth.scan(function(h) return cell(h) end, moth.ones({ 2 }), 7):sum():backward()
    end)
    assert.same({ 14, 14 }, { by_name(stats)["activation 0"].count, by_name(stats)["gradient 0"].count })
    stats:reset()
    local net = module_of(function(self, t) return moth.checkpoint(self.cell, t:tanh()) end, { cell = cell })
    with(stats, function() net(moth.ones({ 2 }):requires_grad_()):sum():backward() end)
    assert.equal(2, by_name(stats)["activation cell.0"].count)
  end)
end)
