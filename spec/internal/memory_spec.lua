local ffi = require("ffi")
local helpers = require("spec.support.helpers")
local moth = require("moth")

local close, raises, T, scope = helpers.close, helpers.raises, moth.tensor, moth.scope

local MB = 2 ^ 20

local function megabytes(count) return moth.empty({ count * MB }, { dtype = "uint8" }) end

--- What is in use once the garbage has gone.
local function settled()
  for _ = 1, 4 do
    collectgarbage()
  end
  return moth.memory()
end

local function assert_freed(t)
  raises(function() t:neg() end, "neg", "freed", "keep")
end

describe("memory", function()
  after_each(function()
    moth.configure({ threads = 0, max_bytes = 0, gc = "auto", entry = "auto" })
    collectgarbage("restart")
  end)

  describe("in a scope", function()
    it("is freed at once, also on an error", function()
      local before = settled()
      scope(function() megabytes(1):fill_(1) end)
      raises(function()
        scope(function() error("boom " .. megabytes(1):numel()) end)
      end, "boom")
      local after = moth.memory()
      assert.same({ before.tensors, before.bytes }, { after.tensors, after.bytes })
    end)

    it("is spared for results, in tables and objects too", function()
      local lost
      local a, none, b = scope(function(x)
        lost = x + 1
        local object = setmetatable({ deep = { (x * 10)[2] }, keyed = { [x * 3] = true } }, {})
        object.itself = object
        return x * 2, nil, object
      end, T({ 1, 2 }))
      close({ { 2, 4 }, 20, { 3, 6 } }, { a, b.deep[1], (next(b.keyed)) })
      assert.is_nil(none)
      assert_freed(lost)
    end)

    it("is spared for results under any key", function()
      local result = moth.scope(function() return { _handlers = moth.ones({ 1 }), _made_at = moth.ones({ 1 }) } end)
      assert.equal(2, (result._handlers + result._made_at):item())
    end)

    it("passes with a result to the enclosing scope", function()
      local inner
      scope(function()
        inner = scope(moth.ones, { 2 })
        close({ 1, 1 }, inner)
      end)
      assert_freed(inner)
    end)

    it("stays with an outer tensor that an inner scope returns", function()
      local x = T({ 1 })
      scope(function() scope(moth.add_, x, 1) end)
      close({ 2 }, x)
    end)

    it("is spared through all scopes by keep and unscoped", function()
      local kept, made, inside
      scope(scope, function()
        kept = T(1):keep()
        moth.unscoped(function()
          made = T(2)
          scope(function() inside = T(3) end)
        end)
      end)
      close({ 1, 2 }, { kept, made })
      assert_freed(inside)
    end)

    it("is spared for a survivor's wrapper fields and gradient", function()
      local W, old, kept = helpers.forwarding_wrapper("w"), T({ 0 }), nil
      local result = scope(function()
        old.grad = T({ 1 })
        kept = W:wrap(T({ 2 })):keep()
        return W:wrap(T({ 3 }), { extra = { T({ 4 }) } })
      end)
      close({ { 1 }, { 2 }, { 3 }, { 4 } }, { old.grad, kept, result, result.extra[1] })
    end)

    it("is spared for a field that a kept wrapper gains before the scope ends", function()
      local kept
      scope(function()
        kept = helpers.forwarding_wrapper("w"):wrap(T(1)):keep()
        kept.extra = T(2)
      end)
      close(2, kept.extra)
    end)

    it("needs nothing from the allocator once warm", function()
      local x, w = moth.ones({ 8, 16 }), moth.ones({ 16, 16 })
      local function frame() moth.cat({ x:matmul(w) + 1, x }):relu():sum() end
      local function allocations_after(frames)
        for _ = 1, frames do
          scope(frame)
        end
        return moth.memory().allocations
      end
      assert.equal(allocations_after(10), allocations_after(300))
    end)

    it("survives a collection in the middle", function()
      local outside = {}
      scope(function()
        for i = 1, 50 do
          moth.ones({ 2 })
          if i % 25 == 0 then collectgarbage() end
          outside[i] = moth.unscoped(T, i)
        end
      end)
      close(moth.range(1, 50), moth.stack(outside))
    end)
  end)

  describe("that is freed", function()
    it("raises at each use, even once its place is taken", function()
      local x, others = T({ 1, 2 }), {}
      x:free()
      for i = 1, 100 do
        others[i] = T({ i })
      end
      x:free()
      for _, method in ipairs({ "shape", "numel", "dtype", "totable", "data", "keep", "requires_grad_", "backward" }) do
        raises(function() x[method](x) end, method, "freed")
      end
      raises(function() moth.cat({ others[1], x }) end, "cat", "freed")
      raises(function() helpers.forwarding_wrapper("w"):wrap(x) end, "wrap", "freed")
      assert.equal("tensor(freed)", tostring(x))
      close(moth.range(1, 100), moth.cat(others))
    end)

    it("lasts as long as a view", function()
      local before, base = settled().bytes, megabytes(1):fill_(7)
      local view = base[1]
      base:free()
      assert.same({ 7, true }, { view:item(), moth.memory().bytes >= before + MB })
      view:free()
      assert.equal(before, moth.memory().bytes)
    end)

    it("by a handler in the middle of a call is an error", function()
      local function careless(_, call)
        call[1]:free()
        return call:forward()
      end
      raises(
        function() moth.with(moth.mode({ name = "careless", fallback = careless }), moth.add_, T(1), 1) end,
        "add_",
        "freed"
      )
    end)
  end)

  describe("left to the collector", function()
    --- How many megabytes were in use at most, while 4 at a time were made and dropped.
    local function peak_of_dropping(count)
      local before, peak = settled().bytes, 0
      for _ = 1, count do
        megabytes(4)
        peak = math.max(peak, moth.memory().bytes - before)
      end
      return peak / MB
    end

    it("is all returned, cycles through wrappers and graphs too", function()
      local W, before = helpers.forwarding_wrapper("w"), settled()
      local function litter()
        local t = W:wrap(moth.ones({ 100 }):requires_grad_(), { list = {} })
        t.list[1] = t * t
        t:exp():sum():backward()
      end
      coroutine.wrap(litter)()
      local after = settled()
      assert.same({ before.tensors, before.bytes }, { after.tensors, after.bytes })
    end)

    it("does not pile up", function() assert.is_true(peak_of_dropping(200) < 200) end)

    it("piles up with gc = manual", function()
      moth.configure({ gc = "manual" })
      assert.equal(160, math.floor(peak_of_dropping(40)))
      assert.is_true(moth.memory().peak_bytes >= 160 * MB)
    end)

    it("does not restart a collector that the host stopped", function()
      collectgarbage("stop")
      for _ = 1, 20 do
        megabytes(4)
      end
      assert.is_false(collectgarbage("isrunning"))
    end)

    it("is not taken from a tensor in use", function()
      for _, entry in ipairs({ "ffi", "c" }) do
        moth.configure({ entry = entry })
        local x = T({ 0 })
        for _ = 1, 2000 do
          x = (x + 2):view({ 1 }) - 1
          collectgarbage("step")
        end
        close({ 2000 }, x)
      end
    end)
  end)

  describe("that is cached", function()
    -- Each script starts with 200 MB in the cache of a process of its own.
    local function run(code)
      local start = [[
        local moth = require("moth")
        local ffi = require("ffi")
        ffi.cdef("int K32GetProcessMemoryInfo(intptr_t, size_t *, int); void Sleep(int); int usleep(int);")
        local function resident()
          if ffi.os ~= "Windows" then return io.open("/proc/self/status"):read("*a"):match("VmRSS:%s*(%d+)") / 1024 end
          local counters = ffi.new("size_t[9]", 72)
          assert(ffi.C.K32GetProcessMemoryInfo(-1, counters, 72) ~= 0)
          return tonumber(counters[2]) / 2 ^ 20
        end
        local function sleep(ms) if ffi.os == "Windows" then ffi.C.Sleep(ms) else ffi.C.usleep(ms * 1000) end end
        local function fill() local all = {} for i = 1, 50 do all[i] = moth.ones({ 1e6 }) end end
        local function frame() moth.scope(fill) end
        local function requests_of(fn) local n = moth.memory().allocations fn() return moth.memory().allocations - n end
        frame()
        local full = resident()
      ]]
      return (helpers.launch({ "-e", start .. code }, "ASAN_OPTIONS=quarantine_size_mb=0"))
    end

    it(
      "goes back at once by empty_cache, garbage too",
      function()
        assert.equal(
          "true\ttrue\n",
          run([[
        moth.ones({ 2e7 })
        moth.empty_cache()
        print(resident() < full - 150, requests_of(frame) >= 50)]])
        )
      end
    )

    it(
      "goes back once work has gone on without it",
      function()
        assert.equal(
          "true\n",
          run([[
        local x, deadline = moth.ones({ 4 }), moth.clock() + 60
        repeat for _ = 1, 1000 do x:add_(1) end until resident() < full - 150 or moth.clock() > deadline
        print(resident() < full - 150)]])
        )
      end
    )

    it(
      "stays for a steady loop, also across a pause",
      function()
        assert.equal(
          "0\n",
          run([[
        print(requests_of(function()
          local finish = moth.clock() + 2.5
          repeat frame() until moth.clock() > finish
          sleep(2500)
          frame()
        end))]])
        )
      end
    )
  end)

  describe("with a limit", function()
    before_each(function() moth.configure({ max_bytes = settled().bytes + 8 * MB }) end)

    it("runs out with an error, and recovers", function()
      local held = megabytes(6)
      raises(function() held:neg() end, "neg", "memory", "memory_spec.lua")
      held:free()
      assert.equal(6 * MB, megabytes(6):numel())
    end)

    it("collects before it gives up, unless gc = manual", function()
      local function churn()
        for _ = 1, 5 do
          megabytes(3)
        end
      end
      assert.has_no.errors(churn)
      moth.configure({ gc = "manual" })
      raises(churn, "memory")
    end)

    it("counts neither views nor meta tensors", function()
      assert.equal(2 ^ 40, T({ 1 }):expand({ 2 ^ 40 }):numel())
      assert.equal(2 ^ 40, moth.zeros({ 2 ^ 40 }, { device = "meta" }):numel())
    end)

    it("leaks nothing wherever a step runs out", function()
      local w, failures = moth.ones({ 64, 64 }):requires_grad_(), 0
      local function step()
        moth.cat({ w:matmul(w):softmax(2), w }):max(1):sum():backward()
        w.grad:free()
        w.grad = nil
      end
      local before = settled().bytes
      moth.configure({ gc = "manual" })
      for room = 1, 400000, 8000 do
        moth.configure({ max_bytes = before + room })
        local ok, message = pcall(scope, step)
        assert.is_truthy(ok or message:find("memory"), message)
        assert.equal(before, moth.memory().bytes)
        failures = failures + (ok and 0 or 1)
      end
      assert.is_true(failures > 5 and failures < 50)
    end)
  end)

  it("is refused for absurd sizes", function()
    for _, shape in ipairs({ { 2 ^ 40, 2 ^ 40 }, { 2 ^ 53, 512 }, { 2 ^ 63 }, { -1 }, { 0 / 0 }, { 1 / 0 } }) do
      raises(function() moth.zeros(shape) end, "zeros")
    end
  end)

  it("has its settings checked", function()
    for name, value in pairs({ threads = -1, max_bytes = 0.5, gc = "off", entry = 1, thread = 1 }) do
      raises(function() moth.configure({ [name] = value }) end, "configure", name)
    end
  end)

  it("holds the same random numbers after the same seed, on any number of threads", function()
    local function draw(seed, threads)
      moth.configure({ threads = threads })
      moth.seed(seed)
      return moth.rand({ 2 ^ 18 })
    end
    assert.same({ true, false }, { draw(7, 1):eq(draw(7, 2)):all():item(), draw(7, 1):eq(draw(8, 1)):all():item() })
  end)

  describe("of the host", function()
    local function floats() return ffi.new("float[4]", 1, 2, 3, 4) end

    it("is used in place, in an array of structs too", function()
      local bodies = ffi.new("struct { float x, y, vx, vy; int id; }[2]", { { 0, 0, 1, 2, 7 }, { 1, 1, 3, 4, 8 } })
      local start, options = ffi.cast("float *", bodies), { byte_strides = { 20, 4 }, owner = bodies }
      moth.from_pointer(start, { 2, 2 }, options):add_(moth.from_pointer(start + 2, { 2, 2 }, options))
      assert.same({ 4, 5, 3, 8 }, { bodies[1].x, bodies[1].y, bodies[1].vx, bodies[1].id })
    end)

    it("is reached by data, with its type and offset", function()
      local x = helpers.ints({ { 1, 2 }, { 3, 4 } })
      x[2]:data()[1] = -9
      close({ { 1, 2 }, { 3, -9 } }, x)
      assert.equal("int64", moth.from_pointer(x:data(), { 4 }, { owner = x }):dtype())
      raises(function() x:to("meta"):data() end, "data", "meta")
    end)

    it("keeps its owner alive for as long as a view lives", function()
      local weak = setmetatable({}, { __mode = "v" })
      local view = scope(function()
        local owner = { floats() }
        weak[1] = owner
        return moth.from_pointer(ffi.cast("float *", owner[1]), { 4 }, { owner = owner })[4]
      end)
      settled()
      assert.same({ true, 4 }, { weak[1] ~= nil, view:item() })
      view:free()
      settled()
      assert.is_nil(weak[1])
    end)

    it("is out of reach once revoked: by views and wrappers, while a graph has its copy", function()
      local x = moth.from_pointer(floats(), { 4 })
      local view, wrapped, copy = x[1], helpers.forwarding_wrapper("w"):wrap(x), x:clone()
      local w = T(2):requires_grad_()
      local loss = (x * w):sum()
      x:revoke()
      for _, t in ipairs({ x, view, wrapped }) do
        raises(function() t:neg() end, "neg", "revoked")
        raises(function() t:totable() end, "revoked")
        raises(function() t:data() end, "data", "revoked")
      end
      loss:backward()
      close(10, w.grad)
      close({ 1, 2, 3, 4 }, copy)
      raises(function() copy:revoke() end, "revoke")
    end)

    for _, case in ipairs({
      { "pointer", 1234, { 1 } },
      { "null", ffi.cast("float *", nil), { 1 } },
      { "16", floats(), { 5 } },
      { "16", floats(), { 2 }, { byte_strides = { 16 } } },
      { "-1", floats(), { -1 } },
      { "stride", floats(), { 2 }, { byte_strides = { 6 } } },
      { "stride", floats(), { 2 }, { byte_strides = { -4 } } },
      { "byte_strides", floats(), { 2, 2 }, { byte_strides = { 4 } } },
      { "aligned", ffi.cast("char *", floats()) + 1, { 1 }, { dtype = "float32" } },
      { "dtype", ffi.new("short[2]"), { 2 } },
      { "strides", floats(), { 2 }, { strides = { 1 } } },
    }) do
      it("is refused with a word about " .. case[1], function()
        raises(function() moth.from_pointer(unpack(case, 2)) end, "from_pointer", case[1])
      end)
    end
  end)
end)

describe("the interpreter's temporaries in a scope", function()
  it("keep their identity, however many there are, and stay freed", function()
    moth.configure({ entry = "c" })
    finally(function() moth.configure({ entry = "auto" }) end)
    local zero, former = moth.tensor(0), {}
    for _ = 1, 2 do
      local survivor = moth.scope(function()
        local made = {}
        for i = 1, 3000 do
          made[i] = zero + i
        end
        for i = 1, 3000 do
          assert(moth.item(made[i]) == i and (not former[i] or tostring(former[i]) == "tensor(freed)"))
        end
        former = made
        return zero - 1
      end)
      assert.equal(-1, survivor:item())
    end
  end)
end)
