--- Errors on a GPU.
local helpers = require("spec.support.helpers")
local moth = require("moth")
local support = require("spec.system.cuda.support")

local close, raises, cuda = helpers.close, helpers.raises, moth.cuda
local ints, is_emulated, it_if = support.ints, support.is_emulated, support.it_if
local GPU = { device = "cuda" }

local function still_works() assert.equal(55, moth.range(1, 10, GPU):sum():item()) end

local function raises_later(fn, ...)
  fn()
  raises(cuda.synchronize, "an earlier op was wrong: ", "errors_spec.lua:", ...)
end

describe("an error on a GPU names its cause, and leaves the GPU usable:", function()
  after_each(still_works)

  it("tensors on different devices", function()
    raises(function() return moth.ones({ 2 }, GPU) + moth.ones({ 2 }) end, "add", "different devices", "cuda and cpu")
    raises(function() moth.ones({ 2 }, GPU):index_select(1, helpers.ints({ 1 })) end, "different devices")
  end)

  it("an index out of range, with nothing written", function()
    local x = moth.zeros({ 3, 4 }, GPU)
    raises_later(function() x:index_select(2, ints({ 1, 5 })) end, "index 5 is out of range for dimension 2")
    raises_later(function() x:gather(1, ints({ { 0 } })) end, "indices start at 1, got 0")
    raises_later(
      function() x:index_put_({ ints({ 1, 2 }), ints({ 1, -5 }) }, 1) end,
      "index -5",
      "dimension 2, of size 4"
    )
    raises_later(function() x:scatter_add_(1, ints({ { 1, 4 } }), 1) end, "index 4")
    raises_later(function() x:index_add_(1, ints({ 1, 2 ^ 40 }), moth.ones({ 2, 4 }, GPU)) end, "index 1099511627776")
    raises_later(function() x:narrow(1, 1, 0):index_select(1, ints({ 1 })) end, "of size 0")
    assert.equal(0, x:abs():sum():item())
  end)

  it("a class out of range", function()
    raises_later(function() ints({ 1, 0 }):one_hot(3) end, "one_hot: classes run from 1 to 3, got 0")
    local scores = moth.zeros({ 2, 3 }, GPU)
    for _, bad in ipairs({ 0, 4, -1 }) do
      local classes, message = ints({ 1, bad }), "classes run from 1 to 3, got " .. bad
      raises_later(function() scores:cross_entropy(classes) end, "cross_entropy: " .. message)
      raises_later(function() scores:sum():cross_entropy_backward(scores, classes) end, message)
    end
  end)

  it("the first of several bad ops, at any kind of wait, while good ops still run", function()
    local x, good, bad, worse = moth.zeros({ 3 }, GPU), ints({ 2 }), ints({ 4 }), ints({ 5 })
    local path = os.tmpname()
    for i, wait in ipairs({
      function() x:sum():item() end,
      function() x:to("cpu") end,
      function() x:nonzero() end,
      function() tostring(x) end,
      function() moth.zeros({ 3 }):copy_(x) end,
      function() x:lgamma():logcumsumexp(1) end,
      function() return good % good end,
      function() return good + 1 end,
      function() moth.with(require("moth.modes.nan")(), moth.neg, x) end,
      moth.compile(function() return (x + 1):sum():item() end),
      function() moth.save(path .. ".npy", x) end,
    }) do
      x:index_select(1, bad)
      x:index_select(1, worse)
      x:scatter_add_(1, good, 1)
      raises(wait, "an earlier op was wrong: ", "index 4 is")
      close({ 0, i, 0 }, x)
    end
    assert.is_nil(io.open(path .. ".npy"))
    os.remove(path)
  end)

  it("the op's own line, also under a mode and in a compiled function", function()
    local x, bad = moth.zeros({ 3 }, GPU), ints({ 4 })
    local function take() return x:index_select(1, bad) + 1 end
    local mode = moth.mode({ name = "passes", fallback = function(_, call) return (call:forward()) end })
    for _, fn in ipairs({ take, moth.compile(take), function() return moth.with(mode, take) end }) do
      raises_later(fn, ("errors_spec.lua:%d: index_select: index 4"):format(debug.getinfo(take, "S").linedefined))
    end
  end)

  it_if(is_emulated, "the emulator", "and checking for these makes a training step wait for nothing", function()
    local model, images = moth.nn.Linear(5, 3):to("cuda"), moth.randn({ 9, 5 }, GPU)
    local labels, rows, optimizer = moth.randint(1, 3, { 9 }, GPU), ints({ 2, 7 }), moth.optim.Adam(model:parameters())
    local waits = support.emulator.emulated_waits
    for _ = 1, 3 do
      moth.cross_entropy(model(images:index_select(1, rows)), labels:index_select(1, rows)):backward()
      optimizer:step()
      optimizer:zero_grad()
    end
    assert.equal(waits, support.emulator.emulated_waits)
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

describe("a fault that ends CUDA's context", function()
  it_if(is_emulated, "the emulator", "is named, and not taken for a lack of memory", function()
    local output = support.apart([[
      local x = moth.ones({ 4 }, GPU)
      require("spec.system.cuda.support").emulator.emulated_illegal_access()
      print(select(2, pcall(moth.cuda.synchronize)))
      print(select(2, pcall(moth.ones, { 2 ^ 20 }, GPU)))
      print(select(2, pcall(moth.sort, x)))]])
    assert.equal(3, select(2, output:gsub("failed: an illegal memory access was encountered", "")), output)
    assert.not_matches("out of memory", output)
  end)
end)
