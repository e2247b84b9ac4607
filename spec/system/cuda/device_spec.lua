--- What a GPU does apart from giving the CPU's numbers: transfers, errors, memory, events.
local helpers = require("spec.support.helpers")
local moth = require("moth")

local close, raises, cuda = helpers.close, helpers.raises, moth.cuda
local GPU = { device = "cuda" }
local is_emulated = cuda.get_device_name():lower():find("emulated") ~= nil

local function ints(list) return helpers.ints(list):to("cuda") end

local function still_works() assert.equal(55, moth.range(1, 10, GPU):sum():item()) end

--- Runs a test where `condition` holds, and otherwise reports it as skipped.
local function it_if(condition, needs, title, test)
  if condition then return it(title, test) end
  pending(("%s: needs %s"):format(title, needs))
end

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

describe("an error on a GPU names its cause, and leaves the GPU usable:", function()
  after_each(still_works)

  it("tensors on different devices", function()
    raises(function() return moth.ones({ 2 }, GPU) + moth.ones({ 2 }) end, "add", "different devices", "cuda and cpu")
    raises(function() moth.ones({ 2 }, GPU):index_select(1, helpers.ints({ 1 })) end, "different devices")
  end)

  it("an index out of range, with nothing written", function()
    local x = moth.zeros({ 3, 4 }, GPU)
    raises(
      function() x:index_select(2, ints({ 1, 5 })) end,
      "device_spec.lua:",
      "index 5 is out of range for dimension 2"
    )
    raises(function() x:gather(1, ints({ { 0 } })) end, "indices start at 1, got 0")
    raises(function() x:index_put_({ ints({ 1, 2 }), ints({ 1, -5 }) }, 1) end, "index -5", "dimension 2, of size 4")
    raises(function() x:scatter_add_(1, ints({ { 1, 4 } }), 1) end, "index 4")
    raises(function() x:index_add_(1, ints({ 1, 2 ^ 40 }), moth.ones({ 2, 4 }, GPU)) end, "index 1099511627776")
    assert.equal(0, x:abs():sum():item())
  end)

  it("a class out of range", function()
    raises(function() ints({ 1, 0 }):one_hot(3) end, "classes run from 1 to 3, got 0")
    raises(function() moth.zeros({ 2, 3 }, GPU):cross_entropy(ints({ 1, 4 })) end, "cross_entropy", "got 4")
  end)

  it("an integer division by zero, with nothing written", function()
    local x = ints({ 7, 8 })
    raises(function() x:remainder_(ints({ 2, 0 })) end, "integer division by zero")
    raises(function() x:floor_divide(0) end, "integer division by zero")
    close({ 7, 8 }, x)
  end)

  it("an integer that overflows beside a Lua number", function()
    local pixels = moth.tensor({ 200, 10 }, { dtype = "uint8", device = "cuda" })
    raises(function() return pixels * 2 end, "mul", "uint8")
    raises(function() pixels:sub_(11) end, "sub_", "uint8")
    close({ { 205, 15 }, { 144, 20 } }, { pixels + 5, pixels * helpers.int64(2) })
  end)

  it("too little memory", function()
    local total = cuda.memory().total_bytes
    raises(function() moth.empty({ total }, GPU) end, "empty: out of memory on cuda", ("of its %.0f"):format(total))
    raises(function() moth.ones({ 1 }, GPU):expand({ total }):sort() end, "sort: out of memory on cuda")
    local held = {}
    raises(function()
      for i = 1, 9 do
        held[i] = moth.empty({ math.floor(total / 32) }, GPU)
      end
    end, "out of memory on cuda")
    for _, t in ipairs(held) do
      t:free()
    end
    moth.empty({ math.floor(total / 8) }, GPU):free() -- the cache gives way to another size
  end)

  for count, cause in pairs({ [-1] = "there is no NVIDIA driver", [0] = "the NVIDIA driver finds no GPU" }) do
    it_if(is_emulated or count == 0, "the emulator", cause, function()
      local output = helpers.launch({
        "-e",
        'local moth = require("moth") print(moth.cuda.is_available(), moth.cuda.device_count())',
        "-e",
        'require("moth").ones(1):to("cuda")',
      }, "CUDA_VISIBLE_DEVICES= MOTH_EMULATED_GPUS=" .. count)
      assert.matches("false\t0", output)
      assert.matches("to: cannot use the device cuda: " .. cause, output)
    end)
  end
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
      local function run(bytes, code)
        local output, status =
          helpers.launch({ "-e", 'moth = require("moth")', "-e", code }, "MOTH_EMULATED_BYTES=" .. bytes)
        assert.same({ "", 0 }, { output, status })
      end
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
    still_works()
    assert.is_true(first:seconds_until(cuda.record_event()) > 0)
    raises(function() first:seconds_until({}) end, "seconds_until", "an event")
  end)
end)
