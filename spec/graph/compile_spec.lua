local ffi = require("ffi")
local helpers = require("spec.support.helpers")
local moth = require("moth")

local close, ints, raises, T = helpers.close, helpers.ints, helpers.raises, moth.tensor

--- A size whose ops run at once, and one whose ops are deferred and fuse.
local SMALL, LARGE = 3, 10000
--- More calls than a plan takes to learn.
local MANY = 10

local function plain(fn) return fn end

local function filled(size, value) return moth.full({ size }, value) end

local function line_here() return debug.getinfo(2, "l").currentline end

--- A test that `scenario(compile, size)` gives the same bits with `moth.compile` as with the plain functions.
local function as_plain(name, scenario)
  it(name, function()
    for _, size in ipairs({ SMALL, LARGE }) do
      local function run(compile)
        moth.seed(1)
        return { scenario(compile, size) }
      end
      close(run(plain), run(moth.compile), 0)
    end
  end)
end

local function particle_step(x, v, g, dt)
  v:add_((g - 0.1 * v) * dt)
  x:add_(v * dt)
  local below = x:lt(0)
  x:copy_(moth.where(below, -x, x))
  v:copy_(moth.where(below, -0.8 * v, v))
end

describe("a compiled function", function()
  as_plain("reads upvalues, fields and cdata anew", function(compile, size)
    local rate, config, host, out = 1, { gain = 1 }, ffi.new("struct { float g; }", 1), {}
    local f = compile(function(x) return (rate % 3 == 0 and -x or x) * rate * config.gain + host.g end)
    for i = 1, MANY do
      out[i] = f(filled(size, 2))
      rate, config.gain, host.g = i, i / 2, i + 0.5
    end
    return out
  end)

  as_plain("rebinds state, swaps buffers and moves through a cache", function(compile, size)
    local now, next, total, cache, at = filled(size, 1), filled(size, 0), filled(size, 0), moth.zeros({ MANY, size }), 0
    local step = compile(function()
      next:copy_(now * 2 + 1)
      now, next, total, at = next, now, total + now, at + 1
      cache[at] = total * at
    end)
    for _ = 1, MANY do
      step()
    end
    return now, total, cache
  end)

  as_plain("takes numbers as numbers, which may decide a dtype", function(compile, size)
    local f, out = compile(function(x, n) return (n ~= 0 and x * n or x) + math.sqrt(n) ^ 0 * n, type(n) end), {}
    for i, n in ipairs({ 2, 0.5, 0, 3, 1.5, 4 }) do
      local result, kind = f(filled(size, 7):to("int64"), n)
      out[i] = { result, result:dtype(), kind }
    end
    return out
  end)

  as_plain("follows a module that changes", function(compile, size)
    local model, out = moth.nn.Sequential(moth.nn.Dropout(0.5), moth.nn.Tanh()), {}
    local f = compile(model)
    for i = 1, MANY do
      out[i] = f(filled(size, i))
      model:train(i % 3 ~= 0)
      model[2] = i > 5 and moth.nn.Identity() or model[2]
    end
    return out
  end)

  as_plain("draws in the stream's order, also what it does not use", function(compile, size)
    local f = compile(function(p) return moth.randn({ size }) and moth.bernoulli(p * 0.5) + moth.rand({ size }) * 2 end)
    return f(filled(size, 1)), f(filled(size, 0.5)), moth.rand({ 2 })
  end)

  as_plain("leaves the writes that came before an error", function(compile, size)
    local x = filled(size, 1)
    local f = compile(function(fails) return x:add_(x * 2) and assert(not fails, "stop") and x:mul_(2) end)
    for i = 1, MANY do
      assert.equal(i % 4 ~= 0, (pcall(f, i % 4 == 0)))
    end
    return x
  end)

  as_plain("has a library's Lua kernel see the elements", function(compile, size)
    local lib = moth.library("compiling")
    lib:def("first(Tensor x) -> Tensor")
    lib:impl("first", "cpu", function(x) return T({ x:get(1) }) end)
    local result = compile(function(x) return x * moth.ops.compiling.first(x * 2 + 1) end)(filled(size, 3))
    lib:close()
    return result
  end)

  as_plain("saves, prints and resizes what it has deferred", function(compile, size)
    return compile(function(x)
      local stem = os.tmpname()
      moth.save(stem .. ".npy", x * 2 + 1)
      local saved = moth.load(stem .. ".npy")
      assert(os.remove(stem) and os.remove(stem .. ".npy"))
      return saved, tostring(x * 3 + 1), (x * 4 + 1):resize_({ 2 }), (x * 5 - 10):nonzero():shape(), (x + 1):data()[2]
    end)(filled(size, 2))
  end)

  as_plain("works around and inside wrappers and transforms", function(compile, size)
    local Wrapper, lazy = helpers.forwarding_wrapper("forwarding"), require("moth.wrappers.lazy")
    local f, x = compile(function(t) return (t * t + 1):log() end), moth.rand({ size })
    local function total(t) return f(t):sum() end
    local wrapped = f(Wrapper:wrap(x))
    assert.is_true(Wrapper:is(wrapped))
    return {
      wrapped,
      f(lazy:wrap(x)):eval(),
      moth.grad(total)(x),
      compile(moth.grad(total))(x),
      { moth.jvp(f, { x }, { x }) },
      moth.vmap(f)(moth.stack({ x, -x })),
      compile(moth.vmap(moth.grad(total)))(moth.stack({ x, -x })),
      moth.trace(f, x)(x * 2),
    }
  end)

  as_plain("gives gradients to a backward pass that comes after it", function(compile, size)
    local w = moth.rand({ size }):requires_grad_()
    local f = compile(function(x) return ((x * w):tanh() * w + 1):log():sum() end)
    for i = 1, MANY do
      local loss = f(filled(size, i))
      if i % 5 == 0 then loss:backward() end
    end
    return w.grad
  end)

  for _, name in ipairs({ "SGD", "Adam", "AdamW" }) do
    it("trains by " .. name .. " with clipping and a schedule, and no break", function()
      local function train(compile)
        moth.seed(1)
        local model = moth.nn.Sequential(moth.nn.Linear(8, 300), moth.nn.Tanh(), moth.nn.Linear(300, 3))
        local optimizer = moth.optim[name](model:parameters(), { lr = 0.1, momentum = name == "SGD" and 0.9 or nil })
        local step = compile(function(x, labels)
          local loss = moth.cross_entropy(model(x), labels)
          loss:backward()
          moth.optim.clip_grad_norm_(model:parameters(), 0.5)
          optimizer:step()
          optimizer:zero_grad()
          return loss:detach()
        end)
        local losses = {}
        for i = 1, 20 do
          optimizer.lr = 0.05 / i
          losses[i] = moth.scope(step, moth.randn({ 10 + i, 8 }), moth.randint(1, 3, { 10 + i }))
        end
        return { losses, model[1].weight, model[3].bias }, step
      end
      local got, step = train(moth.compile)
      close(train(plain), got, 0)
      assert.same({}, moth.compile_stats(step).breaks)
    end)
  end

  it("is given the caller's own arguments, and returns any values", function()
    local x, state = filled(LARGE, 1), { n = 0 }
    local f = moth.compile(function(t, s, ...)
      s.n = s.n + 1
      return t == x and s == state, t, { deep = { t + 1 } }, ...
    end)
    local is_own, t, nested = f(x, state)
    assert.is_true(is_own and t == x and state.n == 1)
    close(filled(LARGE, 2), nested.deep[1])
    assert.equal(5, select("#", f(x, state, nil, nil)))
  end)

  it("raises an op's error at its line, where a pcall catches it", function()
    local x = filled(LARGE, 1)
    local line = line_here() + 2
    local f = moth.compile(function(index, other)
      local ok, rows = pcall(function() return (x * 2):index_select(1, index) + 0 end)
      return ok and rows or rows, x * 2 + other
    end)
    close({ 2 }, (f(ints({ 1 }), x)))
    assert.matches("compile_spec.lua:" .. line .. ": index_select", (f(ints({ LARGE + 1 }), x)), 1, true)
    raises(function() f(ints({ 1 }), filled(2, 1)) end, "compile_spec.lua:" .. line + 1, "add")
    raises(function()
      moth.compile(function(t) return t:floor_divide(t - 1) and nil end)(x:to("int32"))
    end, "zero")
  end)

  it("refuses what is no function", function()
    raises(function() moth.compile(3) end, "compile", "a function")
    raises(function() moth.compile_stats(print) end, "compile_stats", "moth.compile has made")
  end)
end)

describe("a plan", function()
  it("serves any sizes and numbers", function()
    local function policy(x, gain) return ((x * gain + 1):tanh() * x):sum(2) end
    local f, all = moth.compile(policy), moth.randn({ 200, 50 })
    for rows = 100, 200 do
      close(policy(all:narrow(1, 1, rows), rows / 7), f(all:narrow(1, 1, rows), rows / 7), 0)
    end
    assert.same({ calls = 101, plans = 1, kernels = 2, breaks = {} }, moth.compile_stats(f))
  end)

  it("runs hundreds of ops as one kernel, and none whose result is unused", function()
    local function long(x)
      for i = 1, 60 do
        x = x * 0.5 + i
        x:cumsum(1)
      end
      return x
    end
    local f, x = moth.compile(long), moth.rand({ LARGE })
    for _ = 1, MANY do
      close(long(x), moth.scope(f, x), 0)
    end
    assert.equal(1, moth.compile_stats(f).kernels)
  end)

  it("takes in a compiled call inside another", function()
    local inner = moth.compile(function(x) return x * 2 + 1 end)
    local outer = moth.compile(function(x) return inner(inner(x)):neg() end)
    close(filled(LARGE, -7), outer(filled(LARGE, 1)))
    assert.same({ 1, 0 }, { moth.compile_stats(outer).kernels, moth.compile_stats(inner).plans })
  end)

  it("raises the error of an op that is a break", function()
    local x = moth.ones({ 3 })
    helpers.raises(moth.compile(function() return x:indices() end), "indices")
    finally(function() moth.configure({ max_bytes = 0 }) end)
    local many = x:expand({ 1e6, 3 })
    collectgarbage()
    collectgarbage()
    moth.configure({ max_bytes = moth.memory().bytes + 1e6 })
    helpers.raises(moth.compile(function() return many:nonzero() end), "out of memory")
  end)

  it("reports each break once, with its line and reason", function()
    for _, size in ipairs({ SMALL, LARGE }) do
      local line = line_here() + 2
      local f = moth.compile(function(x)
        local scale = (x + 1):sum():item()
        return (x * scale):nonzero(), scale
      end)
      for _ = 1, MANY do
        f(filled(size, 1))
      end
      local breaks = moth.compile_stats(f).breaks
      assert.same({ 2, "item", "nonzero" }, { #breaks, breaks[1].reason, breaks[2].reason })
      assert.matches("compile_spec.lua:" .. line .. "$", breaks[1].source)
      assert.matches("compile_spec.lua:" .. line + 1 .. "$", breaks[2].source)
    end
  end)

  it("keeps the bits of a sum or a product whose operand it has to copy", function()
    local x, w = moth.randn({ 2048, 32 }), moth.randn({ 32, 32 })
    w:data()
    local function f()
      local sums, row = x:t():sum(1), (x * 2):narrow(1, 1, 1):matmul(w:t())
      return x:neg_():get(1, 1) and sums, row, x:neg_()
    end
    close({ f() }, { moth.compile(f)() }, 0)
  end)

  it("takes no more memory in its first calls than the plain function", function()
    finally(function() moth.configure({ max_bytes = 0 }) end)
    local x = moth.rand({ 512, 512 })
    local f = moth.compile(function()
      for _ = 1, 200 do
        x:add_((x:roll(1, 1) - x) * 0.1)
      end
    end)
    moth.empty_cache()
    moth.configure({ max_bytes = moth.memory().bytes + 100 * 2 ^ 20 })
    local mean = x:mean():item()
    moth.scope(f)
    close(mean, x:mean():item())
  end)

  it("holds no more than a bounded part of a long call's memory", function()
    local x, most = filled(2 ^ 20, 1), 0
    local before = moth.memory().bytes
    local total = moth.compile(function(sum)
      for _ = 1, 200 do
        local noise = moth.rand_like(x)
        sum:add_(noise * 0):add_(1)
        noise:free()
        most = math.max(most, moth.memory().bytes - before)
      end
      return sum
    end)(moth.zeros_like(x))
    assert.equal(200, total:get(1))
    assert.is_true(most < 200e6, most)
  end)
end)

describe("a result that a compiled function does not return", function()
  --- Each call leaves `x * 2` in `seen`, and then adds 1 to x. The value of the last call is 2 * calls.
  local function leaving(finish)
    local x, box = filled(LARGE, 1), {}
    local step = moth.compile(function()
      box.seen = finish(x * 2)
      x:add_(1)
    end)
    return step, box
  end

  it("is right in a plan's first calls, though its input has changed", function()
    local step, box = leaving(plain)
    step()
    step()
    close(filled(LARGE, 4), box.seen)
  end)

  it("is stored once it has been used, or if it is kept", function()
    for _, is_kept in ipairs({ false, true }) do
      local step, box = leaving(is_kept and filled(1, 0).keep or plain)
      for i = 1, MANY do
        step()
        collectgarbage()
        if i == 1 and not is_kept then close(filled(LARGE, 2), box.seen) end
      end
      close(filled(LARGE, 2 * MANY), box.seen)
    end
  end)

  it("raises and names keep if it was never used, and can no longer be computed", function()
    local step, box = leaving(plain)
    for _ = 1, MANY do
      step()
      collectgarbage()
    end
    raises(function() return box.seen + 1 end, "compile_spec.lua", "result of mul", "keep()")
    step()
    close(filled(LARGE, 2 * MANY + 2), box.seen)
  end)

  it("is computed late if its inputs are as they were", function()
    local x, seen = filled(LARGE, 1), nil
    local step = moth.compile(function() seen = (x * 2 + 1):view({ -1, 2 })[3] end)
    for _ = 1, MANY do
      step()
      collectgarbage()
    end
    close({ 3, 3 }, seen)
  end)

  it("is stored if it is made some tensor's .grad", function()
    local w, x = filled(LARGE, 0):requires_grad_(), filled(LARGE, 1)
    local step = moth.compile(function()
      w.grad = x * 2
      x:add_(1)
    end)
    for _ = 1, MANY do
      step()
      collectgarbage()
    end
    close(filled(LARGE, 2 * MANY), w.grad)
  end)

  it("is stored if it is a clone, is made in unscoped, is a returned key, or is smaller than its input", function()
    local x, box = filled(LARGE, 1), {}
    local step = moth.compile(function()
      box.clone, box.sums = x:clone(), (x * 1):expand({ 4, LARGE }):sum(1)
      moth.unscoped(function() box.unscoped = x * 2 end)
      return { [x * 3] = x:add_(1) }
    end)
    for _ = 1, MANY do
      box.key = next(step())
      collectgarbage()
    end
    assert.same({ 10, 20, 30, 40 }, { box.clone:get(1), box.unscoped:get(1), box.key:get(1), box.sums:get(1) })
  end)

  it("is stored if autograd has saved it, whatever other backward passes there are", function()
    local w, other, x = filled(LARGE, 1):requires_grad_(), filled(LARGE, 1):requires_grad_(), filled(LARGE, 0)
    local step = moth.compile(function(retains)
      local loss = (w * (x + 1)):sum();
      (retains and loss or other:square():sum()):backward({ retain_graph = retains })
      return loss, x:add_(1)
    end)
    for _, retains in ipairs({ false, true }) do
      local loss
      for _ = 1, MANY do
        loss, w.grad = step(retains), nil
        collectgarbage()
      end
      loss:backward()
      close(x, w.grad)
    end
  end)

  it("lasts while its call waits in a coroutine, and another call returns", function()
    local x = filled(LARGE, 1)
    local step = moth.compile(function(waits)
      local doubled = x * 2
      x:add_(1)
      return waits and coroutine.yield() and doubled + 1
    end)
    local job
    for _ = 1, MANY do
      job = coroutine.wrap(step)
      job(true)
      step(false)
      collectgarbage()
    end
    close(filled(LARGE, 4 * MANY - 1), job(true))
  end)

  it("outlasts free and the end of a scope while an op needs it", function()
    local f = moth.compile(function(x)
      local doubled = x * 2
      local sum = moth.scope(function() return doubled * 3 + x end)
      doubled:free()
      x:free()
      raises(function() return doubled + 1 end, "freed")
      return sum
    end)
    close(filled(LARGE, 7), f(filled(LARGE, 1)))
  end)

  it("is computed for a coroutine's resumer, and sees none of its later writes", function()
    local x = filled(LARGE, 1)
    local job = coroutine.wrap(moth.compile(function()
      local before = x * 2 + 1
      coroutine.yield(x:add_(1) * 10)
      return before + x
    end))
    close(filled(LARGE, 20), job())
    x:fill_(100)
    close(filled(LARGE, 103), job())
  end)
end)

describe("host memory in a compiled function", function()
  it("is written in place, with no memory asked of the host once warm", function()
    local count, step, g = 3000, moth.compile(particle_step), T({ 0, -9.8, 0 })
    local structs = ffi.new("float[?]", count * 8)
    local x = moth.from_pointer(structs, { count, 3 }, { byte_strides = { 32, 4 } }):copy_(moth.rand({ count, 3 }))
    local v = moth.from_pointer(structs + 4, { count, 3 }, { byte_strides = { 32, 4 }, owner = structs })
    local plain_x, plain_v = x:clone(), v:copy_(moth.randn({ count, 3 })):clone()
    for _ = 1, 2 * MANY do
      particle_step(plain_x, plain_v, g, 0.1)
    end
    local before
    for frame = 1, 2 * MANY do
      moth.scope(step, x, v, g, 0.1)
      before = frame == MANY and moth.memory().allocations or before
    end
    assert.equal(before, moth.memory().allocations)
    assert.is_true(x:equal(plain_x) and v:equal(plain_v))
    assert.same({ 0, 1 }, { structs[3], moth.compile_stats(step).kernels })
    x:revoke()
    raises(function() step(x, v, g, 0.1) end, "revoked")
  end)

  as_plain("may be refilled between ops", function(compile, size)
    local floats, out = ffi.new("float[?]", size), {}
    local host = moth.from_pointer(floats, { size })
    local f = compile(function(sum)
      for i = 1, 3 do
        floats[1] = floats[1] + i
        sum = sum * 2 + host:expand({ 2000, size }):narrow(1, 1, sum:size(1))
      end
      return sum
    end)
    for i = 1, MANY do
      out[i] = f(moth.zeros({ size == SMALL and 2000 or 1, size }))
    end
    return out
  end)

  it("may be released once its tensor has ended", function()
    local floats = ffi.new("float[?]", LARGE)
    local function use(host, ending)
      local sum = moth.scope(function() return (host or moth.from_pointer(floats, { LARGE })) * 2 + 1 end)
      if ending then host:free() end
      floats[5] = 100
      return sum
    end
    local borrowing, freeing = moth.compile(use), moth.compile(use)
    for i = 1, MANY do
      floats[5] = i < MANY and 100 or 1
      assert.equal(2 * floats[5] + 1, borrowing():get(6))
      floats[5] = i < MANY and 100 or 1
      assert.equal(2 * floats[5] + 1, freeing(moth.from_pointer(floats, { LARGE }), true):get(6))
    end
  end)

  it("raises if a function starts to write there only after its first calls, and then defers no more", function()
    local floats = ffi.new("float[?]", LARGE)
    local host = moth.from_pointer(floats, { LARGE })
    local f = moth.compile(function(refills)
      local before = host * 2 + 1
      if refills then ffi.fill(floats, 4 * LARGE, 0) end
      return before
    end)
    for _ = 1, MANY do
      f(false)
    end
    host:fill_(1)
    raises(function() f(true) end, "compile_spec.lua", "wrote through a pointer")
    host:fill_(1)
    close(filled(LARGE, 3), f(true))
  end)

  it("is probed again when the function takes another course", function()
    local floats = ffi.new("float[?]", LARGE)
    local host = moth.from_pointer(floats, { LARGE })
    local f = moth.compile(function(other, value)
      local before = other and host - 1 or host * 2
      floats[7] = value or floats[7]
      return before + 1
    end)
    for i = 1, MANY do
      f(i == MANY)
    end
    for value = 1, MANY do
      assert.equal(value - 1, f(true, value):get(8))
    end
  end)
end)

describe("a mode around a compiled function", function()
  local function shade(x) return ((x * 2 + 1):tanh()) end

  it("sees each op, and then the kernel that they fuse into", function()
    local log, f = {}, moth.compile(shade)
    local spy = helpers.spy("spy", log)
    function spy.on_kernel(_, kernel)
      log[#log + 1] = ("%s on %s, %d bytes"):format(table.concat(kernel.ops, " "), kernel.device, kernel.bytes)
    end
    close(shade(filled(LARGE, 0.1)), moth.with(spy, f, filled(LARGE, 0.1)), 0)
    assert.same({ "spy:mul", "spy:add", "spy:tanh", "mul add tanh on cpu, 40000 bytes" }, log)
  end)

  it("leaves the results right if its on_kernel raises", function()
    local x = filled(LARGE, 1)
    local failing = moth.mode({ name = "failing", on_kernel = function() error("no kernels") end })
    raises(function()
      moth.with(failing, moth.compile(function() x:add_(x * 2) end))
    end, "no kernels")
    close(filled(LARGE, 3), x)
  end)

  it("profiles the kernels that run, with their lines", function()
    local profile = require("moth.modes.profile")({ by_line = true })
    local line = line_here() + 2
    local f = moth.compile(function(x)
      local y = x * 2 + 1
      return y:tanh():neg():prod() + 0
    end)
    moth.with(profile, f, filled(40000, 1))
    local rows = {}
    for _, row in ipairs(profile:rows()) do
      rows[row.op] = row
    end
    assert.matches(("compile_spec.lua:%d-%d"):format(line, line + 1), rows["fused mul, add, tanh +1"].source, 1, true)
    assert.same({ 1, 4, 6 }, { rows.prod.calls, rows.prod.bytes, rows["(deferring)"].calls })
  end)

  it("under budget, yields between the kernels too", function()
    local x, budget = filled(40000, 1), require("moth.modes.budget")({ ms = 0 })
    local function count_yields(fn)
      local job, yields = coroutine.create(moth.with), 0
      local _, result = assert(coroutine.resume(job, budget, fn, x))
      while coroutine.status(job) == "suspended" do
        yields, result = yields + 1, select(2, assert(coroutine.resume(job)))
      end
      assert.equal(40001, result:get(-1))
      return yields
    end
    local function f(t) return (t * 1):cumsum(1) + 1 end
    assert.equal(count_yields(f) + 3, count_yields(moth.compile(f)))
  end)

  it("under memory, stores each result as the plain function does", function()
    local memory = require("moth.modes.memory")()
    local result = moth.with(memory, moth.compile(shade), filled(LARGE, 0))
    assert.same({ 4 * LARGE, 3 * 4 * LARGE }, { result:numel() * 4, memory:rows()[1].peak_bytes })
  end)
end)
