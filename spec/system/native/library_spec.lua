-- A library stays loaded, and other specs list the ops and devices. So these run in a process of their own.
local helpers = require("spec.support.helpers")
local moth = require("moth")

local close, raises = helpers.close, helpers.raises

local function plugin(name) return ("%s/tests/plugins/lib%s.so"):format(helpers.build, name) end

local function collect()
  for _ = 1, 4 do
    collectgarbage()
  end
end

describe("load_library", function()
  it("names what is wrong with a file", function()
    raises(
      function() moth.load_library(plugin("missing")) end,
      "library_spec.lua:",
      "load_library",
      "plugins/" .. (helpers.is_windows and "missing.dll" or "libmissing.so")
    )
    raises(function() moth.load_library("spec/support/helpers.lua") end, "cannot load spec/support/helpers.lua")
    raises(function() moth.load_library(plugin("stranger")) end, "is not a library for Moth")
    raises(function() moth.load_library(plugin("future")) end, "version 3 of Moth's ABI", "rebuild it")
    raises(function() moth.load_library() end, "the path must be a string")
  end)

  it("names a function that this version lacks", function()
    if helpers.is_windows then return pending("Wine loads a DLL whose imports are missing") end
    raises(function() moth.load_library(plugin("mismatched")) end, "moth_kernel_add_2", "rebuild it")
  end)

  it("leaves nothing of a library that fails to start", function()
    local before = moth.list_ops()
    for _ = 1, 2 do
      raises(function() moth.load_library(plugin("failing")) end, "the dongle is missing")
    end
    assert.same(before, moth.list_ops())
    assert.is_nil(moth.ops.failing)
    raises(function() moth.key("failing_mode") end, "there is no mode or wrapper")
    raises(function() moth.empty({ 1 }, { device = "failing_device" }) end, "there is no device")
    close(-1, -moth.tensor(1))
    moth.library("failing"):close()
  end)

  it("loads a library in C++", function()
    moth.load_library(plugin("cpp"))
    close({ 1, 1 }, moth.ops.cpp.twice(moth.ones({ 1 })))
    raises(function() moth.ops.cpp.twice(moth.ones({ 1 }), "N") end, "given by name")
  end)

  it("loads a library once", function()
    local namesake = moth.mode({ name = "probe_toy" })
    moth.with(namesake, moth.load_library, plugin("probe"))
    local dump = moth.op("probe::axpy"):dump()
    moth.load_library(plugin("probe"))
    assert.equal(dump, moth.op("probe::axpy"):dump())
    assert.matches("composite%s+tests/plugins/probe.c:%d+", dump)
    raises(function() moth.library("probe") end, "owned already", "probe.c:")
  end)
end)

describe("a native library", function()
  local probe, counter, tagged, script, step
  local x = moth.tensor({ 1, 2, 3 })

  lazy_setup(function()
    moth.load_library(plugin("probe"))
    probe, counter, tagged = moth.ops.probe, moth.key("native_counter"), moth.key("native_tagged")
    script = moth.library("script")
    script:def("step(Tensor x) -> Tensor")
    script:impl("step", function(t) return step(t) end)
  end)

  --- How much one of the library's counts grows while `fn` runs, and its result.
  local function counted(index, fn, ...)
    local before = probe.counts()[index]
    local result = fn(...)
    return probe.counts()[index] - before, result
  end

  it("counts the same calls as a mode and a wrapper in Lua, on batch_norm", function()
    local input = moth.randn({ 4, 3, 2 })
    local function normalize(wrap)
      local mean, var, weight = moth.zeros({ 3 }), moth.ones({ 3 }), x:clone():requires_grad_()
      local out = moth.batch_norm(wrap(input), mean, var, wrap(weight), nil, true)
      local gradient = (out * out):sum()
      gradient:backward()
      return { out:totable(), mean:totable(), var:totable(), weight.grad:totable() }
    end
    local function plain(t) return t end
    local expected, log, Lua = normalize(plain), {}, helpers.forwarding_wrapper("lua")
    assert.same(expected, moth.with(helpers.spy("lua", log), normalize, plain))
    assert.same({ #log, expected }, { counted(1, moth.with, counter, normalize, plain) })
    assert.same(expected, normalize(function(t) return Lua:wrap(t) end))
    assert.same({ Lua.calls, expected }, { counted(2, normalize, probe.tag) })
    assert.is_true(#log > 10 and Lua.calls >= 4)
  end)

  it("passes every kind of value through a mode", function()
    moth.with(counter, function()
      local list, generator = { 1 }, moth.generator(3)
      assert.equal(list, probe.echo(list))
      close({ { 1, 2 }, { 3 } }, x:split(2))
      close({ { 3, 2 }, { 3, 2 } }, { x:topk(2) })
      close(moth.rand({ 2 }, { generator = moth.generator(3) }), moth.rand({ 2 }, { generator = generator }))
      close({ 3, 2 }, generator:get_state())
      local y = x:clone()
      assert.equal(y, y:add_(1))
      assert.equal(1, y:version())
    end)
  end)

  it("splits composites of either language", function()
    local log, w = {}, x:clone():requires_grad_()
    local parts = moth.mode({ name = "parts", ops = { mul = function(_, call) return call[1] * 10 end } })
    close({ 11, 22, 33 }, moth.with(parts, probe.axpy, x, 2, x))
    probe.axpy(w, 2, w):sum():backward()
    close({ 3, 3, 3 }, w.grad)
    local calls = counted(1, moth.with, helpers.spy("s", log), moth.with, counter, moth.stack, { x, x })
    assert.equal("s:cat", log[#log])
    assert.equal(#log, calls)
    assert.is_true(moth.op("probe::axpy").tags.composite)
  end)

  it("interleaves with scripts in hot loops", function()
    local log, Lua = {}, helpers.forwarding_wrapper("lua")
    local inner, outer = helpers.spy("inner", log), helpers.spy("outer", log)
    local nested = Lua:wrap(probe.tag(Lua:wrap(x)))
    step = function(t) return t + 1 end
    probe.set_extras(true)
    local function loop(t)
      local total = 0
      for _ = 1, 400 do
        total = total + (t + t):sum():item() + t:sign():sum():item() + probe.via_kernel(t):sum():item()
      end
      return total
    end
    for _, t in ipairs({ x, nested }) do
      assert.equal(12000, loop(t))
      local calls, total = counted(1, moth.with, outer, moth.with, counter, moth.with, inner, moth.scope, loop, t)
      assert.same({ 3600, 12000 }, { calls, total })
    end
    assert.equal(4 * 3600, #log)
    probe.set_extras(false)
    close({ 1, 1, 1 }, x:sign())
  end)

  it("lets an error through without a leak", function()
    local thrown = {}
    collect()
    local before = moth.memory()
    step = function() error(thrown) end
    for _ = 1, 200 do
      assert.equal(thrown, select(2, pcall(moth.with, counter, probe.via_kernel, probe.tag(x))))
    end
    step = function(t) return t:matmul(moth.ones({ 2 })) end
    raises(function() probe.via_composite(x) end, "library_spec.lua:", "matmul")
    step = probe.via_composite
    raises(function() probe.via_composite(x) end, "nested 100 deep")
    step = coroutine.yield
    raises(coroutine.wrap(function() probe.via_composite(x) end), "yield across")
    collect()
    assert.same({ before.tensors, before.bytes }, { moth.memory().tensors, moth.memory().bytes })
    assert.equal(0, (counted(1, moth.neg, x)))
  end)

  it("follows coroutines", function()
    local job = coroutine.wrap(function()
      moth.with(counter, function()
        while true do
          coroutine.yield((counted(1, moth.neg, x)))
        end
      end)
    end)
    step = function(t) return t * job() end
    for _ = 1, 3 do
      close(x, probe.via_kernel(x))
      assert.equal(0, (counted(1, moth.neg, x)))
    end
  end)

  it("lends a C caller's generator to a script", function()
    local kept
    local keeper = moth.mode({
      name = "keeper",
      ops = {
        rand = function(_, call)
          kept = call:arg("generator")
          return call:forward()
        end,
      },
    })
    close(moth.rand({ 3 }, { generator = moth.generator(7) }), moth.with(keeper, probe.draw))
    close({ 7, 3 }, kept:get_state())
  end)

  it("checks what native code returns", function()
    raises(function() probe.wrong(x) end, "probe::wrong", "returned 7", "-> Tensor")
    assert.not_equal(x, probe.same(x))
    raises(function() probe.on_cuda(x) end, "'cpu' has no kernel", "handled by cuda")
    script:def("native(Tensor x) -> int")
    assert.equal(7, moth.ops.script.native(x))
  end)

  it("has objects with methods, each freed once", function()
    collect()
    local freed = counted(3, function()
      local w = x:clone():requires_grad_()
      local box = probe.Box(moth.wrapper({ name = "noted" }):wrap(w * 2, { note = "kept" }))
      collect()
      assert.equal("kept", box:get().note)
      box:get().inner:sum():backward()
      close({ 2, 2, 2 }, w.grad)
      assert.equal(box, moth.with(helpers.spy("s", {}), moth.with, counter, box.itself, box))
      assert.is_nil(probe.itself(nil))
      assert.is_nil(box.axpy)
      assert.matches("^probe::Box: 0x", tostring(box))
      raises(function() probe.get(x) end, "must be probe::Box, got a tensor")
      raises(function() moth.neg(box) end, "got probe::Box")
      local scoped = moth.scope(function() return probe.Box(w * 2) end)
      raises(function() scoped:get() end, "was freed")
    end)
    assert.equal(2, freed + counted(3, collect))
  end)

  it("has a wrapper that scripts can see into", function()
    collect()
    local t = probe.tag(x)
    assert.is_true(tagged:is(t + 1) and tagged:unwrap(t) == x)
    assert.matches("^native_tagged%(tensor", tostring(t))
    raises(function() tagged:wrap(x) end, "is native")
    raises(function() counter:update({}) end, "is native")
    local layers = moth.with(counter, moth.explain, "add", t, 1)
    assert.same({ "fallback", "fallback", "kernel" }, { layers[1].how, layers[2].how, layers[3].how })
    assert.matches("probe.c:%d+", layers[2].source)
    assert.equal(1, (counted(4, t.free, t)))
  end)

  it("has a wrapper below autograd, which is lifted above a tensor of its own that requires grad", function()
    local function order(t)
      local layers = moth.explain("neg", t)
      return layers[1].key .. " " .. layers[2].key
    end
    local t = probe.lower(x):requires_grad_()
    assert.equal("autograd native_low", order(t))
    t:square():sum():backward()
    assert.same({ 2, 4, 6 }, t.grad:totable())
    local inner = x:clone()
    local held = probe.lower(inner)
    inner:requires_grad_()
    assert.equal("native_low", moth.explain("neg", held)[1].key);
    (held * 3):sum():backward()
    assert.same({ 3, 3, 3 }, inner.grad:totable())
  end)

  it("has a level, which ranks by its block, and whose tensors raise afterwards", function()
    local level, log = moth.key("native_level"), {}
    local escaped = moth.with(helpers.spy("outer", log), moth.with, level, function()
      local t = x + 1
      assert.is_true(level:is(t))
      local layers = moth.with(helpers.spy("inner", log), moth.explain, "neg", t)
      assert.same({ "inner", "native_level", "outer" }, { layers[1].key, layers[2].key, layers[3].key })
      return t
    end)
    raises(function() return -escaped end, "escaped", "native_level")
  end)

  it("has a backend with its own memory", function()
    local t = moth.tensor({ { 1, 2 }, { 3, 4 } }, { device = "probe_toy:1" })
    assert.equal("probe_toy:1", t:device())
    assert.same({ { 1, 3 }, { 2, 4 } }, t:t():to("probe_toy"):totable())
    raises(function() return -t end, "'probe_toy' has no kernel")
    collect() -- the mode that had its name
    local core = moth.library("core", { fragment = true })
    core:impl("neg", "probe_toy", function(y) return (-y:to("cpu")):to(y:device()) end)
    assert.same({ -1, -2 }, (-t[1]):totable())
    core:close()
  end)

  it("comes and goes while a script holds its function", function()
    probe.set_extras(true)
    local same = moth.ops.extra.same
    probe.set_extras(false)
    raises(function() same(x) end, "has gone")
    assert.is_nil(moth.ops.extra.same)
    probe.set_extras(true)
    close(x, same(x))
    assert.matches("kernel%s+tests/plugins/probe.c", moth.op("sign"):dump())
    assert.matches("overridden%s+backends/cpu", moth.op("sign"):dump())
    probe.set_extras(false)
  end)
end)

describe("a careless library", function()
  local careless
  local x = moth.tensor({ 1, 2, 3 })

  lazy_setup(function()
    moth.load_library(plugin("careless"))
    careless = moth.ops.careless
  end)

  it("runs no kernel without the results of its shape rule", function()
    raises(function() careless.unmade(x) end, "careless::unmade", "its shape rule returned nil as result 1")
    raises(function() careless.hollow(x) end, "its shape rule returned a malformed value")
    raises(function() careless.shapeless(x) end, "a result needs a shape")
  end)

  it("writes into the argument that the schema returns", function()
    for _, write in ipairs({ careless.fill_, careless.trust_, function(out) return careless.into(x, out) end }) do
      local out = moth.zeros({ 3 })
      assert.equal(out, write(out))
      close({ 7, 7, 7 }, out)
    end
    raises(function() careless.fill_(x:to("float16")) end, "float32 result of shape 3 into a float16 tensor")
    raises(function() careless.into(x, moth.zeros({ 2 })) end, "shape 3 into a float32 tensor of shape 2")
  end)

  it("gives no graph to a tensor that a kernel was given, or has kept", function()
    local w, plain = x:clone():requires_grad_(), x:clone()
    assert.not_equal(plain, careless.list({ plain, w })[1])
    careless.previous(plain)
    close(plain, careless.previous(w))
    assert.is_false(plain:requires_grad())
  end)

  it("gets a null pointer for none", function() assert.is_false(careless.is_given(nil)) end)

  it("has a kernel checked that a built-in op runs as a step", function()
    local y = x:clone()
    local function shift() y:narrow(1, 1, 2):copy_(y:narrow(1, 2, 2)) end
    collect()
    local before = moth.memory().tensors
    careless.set_clone(true)
    shift()
    careless.set_clone(false)
    raises(shift, "copy_", "returned a malformed value")
    careless.set_clone(nil)
    collect()
    assert.equal(before, moth.memory().tensors)
  end)

  it("does not compile a typed kernel whose function takes other types", function()
    local output, status = helpers.shell([[echo '#include "moth.h"
      moth_status half(moth_call *call, float k);
      MOTH_TYPED_KERNEL(typed, half, FLOAT);' | cc -Isrc -fsyntax-only -xc -]])
    assert.not_equal(0, status)
    assert.matches("half does not take (moth_call *, FLOAT)", output, 1, true)
  end)
end)

describe("examples/plugin", function()
  it("runs as it was built against the installed header", function()
    if helpers.is_windows then return pending("spec/system/windows builds it against the zip") end
    local folder = helpers.build .. "/tests/installed"
    local output, status = helpers.shell(("cd %s/plugin && ../bin/moth main.lua"):format(folder))
    assert(status == 0, output)
    assert.matches("overlap fell", output)
  end)
end)
