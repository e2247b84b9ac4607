--- What a GPU does apart from giving the CPU's numbers: transfers, memory, events.
local helpers = require("spec.support.helpers")
local moth = require("moth")
local support = require("spec.system.cuda.support")

local close, raises, cuda = helpers.close, helpers.raises, moth.cuda
local ints, is_emulated, it_if = support.ints, support.is_emulated, support.it_if
local GPU = { device = "cuda" }

describe("a GPU", function()
  it("is named cuda, or cuda:N", function()
    assert.is_true(cuda.is_available())
    assert.equal("cuda", moth.ones({ 1 }, { device = "cuda:0" }):device())
    local count = cuda.device_count()
    raises(function() moth.ones({ 1 }):to("cuda:" .. count) end, "no device", "the last is cuda:" .. count - 1)
    for _, name in ipairs({ "cuda:", "cuda:-1", "cuda:x", "cuda:0:0", "cuda:99999999999" }) do
      raises(function() moth.ones({ 1 }):to(name) end, "there is no device")
    end
    raises(function() cuda.synchronize("cpu") end, "cpu is not a GPU")
    raises(function() cuda.memory(0) end, "memory", 'such as "cuda:0"')
  end)

  it("keeps its memory from scripts, but prints", function()
    local x = moth.tensor({ 1, 2 }, GPU)
    raises(function() x:data() end, "data", "cuda")
    assert.equal('tensor({1., 2.}, device="cuda")', tostring(x))
  end)

  it("copies to and from the host in any layout and dtype", function()
    local source = moth.range(1, 24):view({ 2, 3, 4 })
    local layouts = {
      function(t) return t end,
      function(t) return t:transpose(1, 3):contiguous():transpose(1, 3) end,
      function(t) return moth.stack({ t, t }, -1):select(-1, 2) end,
    }
    for _, way in ipairs({ { "cpu", "cuda" }, { "cuda", "cpu" } }) do
      for _, from in ipairs(layouts) do
        for _, to in ipairs(layouts) do
          for _, dtype in ipairs({ "int64", "float16" }) do
            local target = to(moth.zeros({ 2, 3, 4 }, { dtype = dtype, device = way[2] }))
            close(source, target:copy_(from(source:to(way[1]))))
            close(source[2][1]:expand({ 2, 3, 4 }), target:copy_(from(source:to(way[1]))[2][1]))
          end
        end
      end
    end
  end)

  it("has read the host's tensor when `to` returns", function()
    local host = moth.ones({ 100000 })
    local there = host:to("cuda")
    host:zero_()
    assert.equal(100000, there:sum():item())
  end)

  it("saves and loads", function()
    local path, x = os.tmpname(), moth.randn({ 40, 50 }, GPU):t()
    moth.save(path .. ".safetensors", { x = x })
    local loaded = moth.load(path .. ".safetensors", GPU).x
    os.remove(path)
    os.remove(path .. ".safetensors")
    assert.equal("cuda", loaded:device())
    assert.is_true(loaded:equal(x))
  end)

  it("gives the CPU's permutations", function()
    for _, n in ipairs({ 0, 1, 2, 3, 257, 5000 }) do
      local here = moth.randperm(n, { generator = moth.generator(n) })
      assert.is_true(here:equal(moth.randperm(n, { generator = moth.generator(n), device = "cuda" }):to("cpu")))
    end
  end)

  it("wraps integers as the CPU does, in plain ops and in fused ones", function()
    local large = moth.tensor(
      { 3037000500, -3037000501, 2 ^ 62, -2 ^ 62, 3, -2 ^ 63, 2 ^ 62, 2 ^ 62 },
      { dtype = "int64" }
    )
    local function pointwise(x)
      local y = x:roll(4, 1)
      return moth.stack({
        x:square():sign(),
        x ^ helpers.int64(3),
        -x,
        x:abs(),
        x + y,
        x - y,
        x * y,
        x:add(y, { alpha = helpers.int64(3) }),
      })
    end
    local function others(x)
      local square, image = x:view({ 2, 4 }), x:view({ 1, 1, 2, 4 })
      local first = moth.ones({ 8 }, { dtype = "int64", device = x:device() })
      return {
        x:sum(),
        x:abs():sum(),
        x:prod(),
        x:abs():cumsum(1),
        square:matmul(square:t()),
        x:index_add(1, first, x:abs()),
        image:conv2d(image, x:slice(1, 6, 6)),
        image:conv_transpose2d(image),
        image:abs():avg_pool2d(2),
        x:slice(1, 6, 6):view({ 1, 1, 1 }):avg_pool2d(1, { divisor_override = -1 }),
      }
    end
    for _, fn in ipairs({ pointwise, moth.compile(pointwise), others }) do
      moth.testing.assert_close(fn(large:to("cuda")), fn(large), { check_device = false })
    end
  end)

  it_if(is_emulated, "the emulator", "of compute capability 7.5 works, and an older one is not available", function()
    local code = [[local x = moth.full({ 2, 3 }, 1.5, { dtype = "bfloat16", device = "cuda" })
      print(moth.cuda.is_available(), x:matmul(x:t()):sum():item())]]
    assert.equal("true\t27\n", support.apart(code, "MOTH_EMULATED_SM=75"))
    local output = support.apart("print(moth.cuda.is_available(), pcall(moth.ones, { 1 }, GPU))", "MOTH_EMULATED_SM=70")
    assert.matches("^false\tfalse\t.*compute capability 7.5", output)
  end)

  it("counts past 2^32", function()
    local x = moth.range(1, 6, GPU):view({ 1, 2, 3 }):expand({ 2 ^ 33, 2, 3 })
    close({ { 1, 2, 3 }, { 4, 5, 6 } }, x:index_select(1, ints({ 2 ^ 33 }))[1])
  end)

  it_if(cuda.memory().total_bytes > 2 ^ 35, "32 GB", "takes tensors of more than 2^32 elements", function()
    moth.scope(function()
      local rows = 2 ^ 22 + 1
      local x = moth.ones({ rows, 1025 }, { dtype = "uint8", device = "cuda" })
      x:set(-1, -1, 7)
      assert.equal(x:numel() + 6, x:sum():item())
      assert.equal(x:numel(), x:argmax():item())
      local y = x:t():contiguous()
      assert.equal(14, y:t():add_(x):get(-1, -1))
      assert.equal(2 * rows + 12, y:sum(2):get(-1))
      assert.equal(rows + 6, x:sum(1):get(-1))
      assert.equal(7, x:index_select(1, ints({ rows })):get(1, -1))
    end)
  end)
end)

describe("a GPU's memory", function()
  it("is counted, and given out again", function()
    collectgarbage()
    collectgarbage()
    local before = cuda.memory().bytes
    local function work()
      local x = moth.zeros({ 1000, 100 }, GPU)
      assert.equal(before + 400000, cuda.memory().bytes)
      x:add(1):sum(1)
    end
    moth.scope(work)
    local reserved = cuda.memory().reserved_bytes
    for _ = 1, 20 do
      moth.scope(work)
    end
    assert.same({ before, reserved }, { cuda.memory().bytes, cuda.memory().reserved_bytes })
    assert.is_true(cuda.memory().peak_bytes >= before + 800000)
  end)

  it("goes back to the driver by empty_cache", function()
    moth.empty_cache()
    local before = cuda.memory().reserved_bytes
    moth.empty({ 2 ^ 23 }, GPU)
    assert.is_true(cuda.memory().reserved_bytes >= 2 ^ 25)
    moth.empty_cache()
    assert.is_true(cuda.memory().reserved_bytes <= before)
  end)

  it_if(
    is_emulated,
    "the emulator",
    "can all go to one tensor, and running short of it changes no random number",
    function()
      local function run(bytes, code) assert.equal("", support.apart(code, "MOTH_EMULATED_BYTES=" .. bytes)) end
      run(2000000000, 'moth.empty({ 1890000000 }, { dtype = "uint8", device = "cuda" })')
      run(
        2100000,
        [[
      local held = moth.empty({ 300000 }, { device = "cuda" })
      assert(not pcall(moth.randperm, 30000, { device = "cuda" }))
      held:free()
      local there = moth.randperm(30000, { device = "cuda" }):to("cpu")
      moth.seed(0)
      assert(there:equal(moth.randperm(30000)))
    ]]
      )
    end
  )

  it("paces the collector", function()
    local most, total = 0, cuda.memory().total_bytes
    for _ = 1, 100 do
      moth.empty({ math.floor(total / 64) }, { dtype = "uint8", device = "cuda" })
      most = math.max(most, cuda.memory().bytes)
    end
    assert.is_true(most < total / 3, most) -- long before any is refused
  end)
end)

describe("two GPUs", function()
  it_if(cuda.device_count() > 1, "a second GPU", "exchange tensors and gradients, but do not mix them", function()
    local x = moth.range(1, 6, { dtype = "float32", device = "cuda" }):view({ 2, 3 }):requires_grad_()
    local y = x:t():to("cuda:1", "float64")
    assert.equal("cuda:1", y:device())
    raises(function() return y + x:t() end, "different devices", "cuda:1")
    y:matmul(y:t()):sum():backward()
    close({ { 12, 12, 12 }, { 30, 30, 30 } }, x.grad)
    assert.equal("cuda", x.grad:device())
    raises(function() cuda.record_event():seconds_until(cuda.record_event("cuda:1")) end, "different devices")
  end)
end)

describe("the profiler", function()
  it("puts a GPU's work on that GPU's track, by its events", function()
    local profile, path = require("moth.modes.profile")(), os.tmpname()
    moth.with(profile, function()
      local x = moth.ones({ 8 }, GPU)
      for _ = 1, 600 do
        x = x + 1
      end
      moth.zeros({ 8 })
    end)
    profile:save(path)
    local file = assert(io.open(path))
    local events, tracks = require("dkjson").decode(file:read("*a")).traceEvents, {}
    file:close()
    os.remove(path)
    for _, event in ipairs(events) do
      tracks[event.name] = event.tid
      assert.is_true(event.dur >= 0)
    end
    assert.equal(602, #events)
    assert.same({ ones = 2, add = 2, zeros = 1 }, tracks)
    local calls = {}
    for _, row in ipairs(profile:rows()) do
      calls[row.op] = row.calls
    end
    assert.same({ ones = 1, add = 600, zeros = 1 }, calls)
  end)

  it("is built on events, which take only each other", function()
    local first = cuda.record_event()
    assert.equal(55, moth.range(1, 10, GPU):sum():item())
    assert.is_true(first:seconds_until(cuda.record_event()) > 0)
    raises(function() first:seconds_until({}) end, "seconds_until", "an event")
  end)
end)
