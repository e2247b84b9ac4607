-- Layers: convolutions and products with the ops that fold into them, and their packed weights.
local ffi = require("ffi")
local helpers = require("spec.support.helpers")
local moth = require("moth")

local nn = moth.nn

local function bytes_in_use()
  collectgarbage()
  collectgarbage()
  return moth.memory().bytes
end

describe("a layer", function()
  before_each(function() moth.seed(5) end)

  for _, level in ipairs({ "portable", "avx2", "avx512" }) do
    it("agrees with float64, and has the plain ops' bits in a plan, with SIMD up to " .. level, function()
      local output = helpers.launch({ "-e", 'require("spec.support.layer_cases")(60)' }, "MOTH_SIMD=" .. level)
      assert.equal("60 cases agree", output)
    end)
  end

  it("takes in batch norm, a residual and the activations, also where the caller holds them all", function()
    local function conv(inputs, size, stride)
      return nn.Sequential(
        nn.Conv2d(inputs, 48, size, { stride = stride, padding = (size - 1) / 2 }),
        nn.BatchNorm2d(48)
      )
    end
    local first, second, shortcut = conv(32, 3, 2):eval(), conv(48, 3, 1):eval(), conv(32, 1, 2):eval()
    local function block(x) return second(first(x):relu_()):add_(shortcut(x)):relu_():max_pool2d(2) end
    local compiled, x = moth.compile(block), moth.randn({ 2, 32, 15, 15 })
    for _ = 1, 7 do
      assert.is_true(moth.scope(moth.no_grad, compiled, x):equal(block(x)))
    end
    assert.equal(4, moth.compile_stats(compiled).kernels)
  end)

  it("reads its input before a write that comes between its ops", function()
    local weight = moth.randn({ 80, 80 })
    local function step(x)
      local y = x:matmul(weight)
      x:mul_(2)
      return (y + x):relu()
    end
    local x = moth.randn({ 64, 80 })
    assert.is_true(moth.trace(step, x:clone())(x:clone()):equal(step(x:clone())))
  end)

  it("gives a script an image that it asks for later, in the usual order", function()
    local weight, x, hidden = moth.randn({ 32, 32, 3, 3 }), moth.randn({ 1, 32, 20, 20 }), nil
    local compiled = moth.compile(function()
      hidden = x:conv2d(weight)
      return hidden:conv2d(weight)
    end)
    for _ = 1, 7 do
      moth.scope(compiled)
    end
    compiled()
    assert.is_true(hidden:equal(x:conv2d(weight)))
  end)

  it("has infinities and NaN just where direct convolution has them", function()
    local weight = moth.rand({ 50, 16, 3, 3 }) + 0.1
    for _, special in ipairs({ math.huge, -math.huge, 0 / 0, 3e38 }) do
      local x = moth.randn({ 2, 16, 9, 9 })
      x[2][3][4]:narrow(1, 5, 1):fill_(special)
      local function layer(t) return t:conv2d(weight:to(t:dtype()) / 2, nil, 1, 1):relu() end
      local exact = layer(x:to("float64"))
      for _, got in ipairs({ layer(x), moth.trace(layer, x)(x) }) do
        assert.is_true(got:isnan():equal(exact:isnan()) and got:isinf():equal(exact:isinf()))
        assert.is_true(got:allclose(exact:to("float32"), { atol = 1e-4, equal_nan = true }))
      end
    end
  end)
end)

describe("a packed weight", function()
  local SIZE = 96
  local BYTES, x = 4 * SIZE * SIZE, moth.randn({ 40, SIZE })

  --- Calls a compiled product three times, by when the weight is packed. Gives the bytes that this has kept.
  local multiply = moth.compile(function(weight) return x:linear(weight) end)
  local function use(weight)
    local before = bytes_in_use()
    for _ = 1, 3 do
      assert.is_true(moth.scope(function() return multiply(weight):equal(x:linear(weight)) end))
    end
    return bytes_in_use() - before
  end

  after_each(function() moth.configure({ max_bytes = 0 }) end)

  it("is made once, counts in memory, and is freed with its weight", function()
    local before = bytes_in_use()
    for _ = 1, 3 do -- each at the address of the last
      local weight = moth.randn({ SIZE, SIZE })
      assert.same({ BYTES, 0 }, { use(weight), use(weight) })
      weight:free()
      assert.equal(before, bytes_in_use())
    end
  end)

  it("follows each way in which its weight can change", function()
    local layer = nn.Linear(SIZE, SIZE, { bias = false })
    local weight, optimizer = layer.weight:detach(), moth.optim.Adam(layer:parameters())
    for _, change in ipairs({
      function() weight:mul_(2) end,
      function() weight[3]:fill_(1) end,
      function() weight:t():copy_(weight:clone()) end,
      moth.compile(function() weight:add_(weight:sin() * 2) end),
      function()
        moth.trace(function() weight:neg_() end)
      end,
      function() layer:load_state_dict({ weight = moth.randn({ SIZE, SIZE }) }) end,
      function()
        layer(x):sum():backward()
        optimizer:step()
      end,
      function() weight:resize_({ SIZE / 2, SIZE }) end,
      function() weight:resize_({ 2 * SIZE, SIZE }):fill_(0.5) end,
    }) do
      use(weight)
      local before = x:linear(weight)
      change()
      assert.is_false(x:linear(weight):equal(before))
      use(weight)
    end
  end)

  it("follows a write between two of its uses, in a compiled function and in a graph", function()
    local weight = moth.randn({ SIZE, SIZE })
    local function twice()
      local before = x:linear(weight)
      weight:neg_()
      return before + x:linear(weight)
    end
    for _, fn in ipairs({ moth.compile(twice), moth.trace(twice) }) do
      use(weight)
      for _ = 1, 3 do
        assert.equal(0, fn():abs():amax():item())
      end
      use(weight)
    end
  end)

  it("is not made for a weight that changes at every call", function()
    local weight = moth.randn({ SIZE, SIZE })
    local compiled = moth.compile(function() return x:linear(weight):linear(weight) end)
    local before = bytes_in_use()
    for _ = 1, 6 do
      weight:mul_(0.5)
      moth.scope(compiled):free()
      assert.equal(before, bytes_in_use())
    end
  end)

  it("is not made of host memory, and is dropped once a pointer has been lent", function()
    local floats = ffi.new("float[?]", SIZE * SIZE)
    local borrowed = moth.from_pointer(floats, { SIZE, SIZE }, { dtype = "float32", owner = floats })
    local lent = moth.randn({ SIZE, SIZE })
    assert.same({ 0, BYTES }, { use(borrowed), use(lent) })
    local pointer = ffi.cast("float *", lent:data())
    floats[77], pointer[77] = 5, 5
    assert.same({ 0, -BYTES }, { use(borrowed), use(lent) })
  end)

  it("is not made of a mapped file, which another program may change", function()
    if helpers.is_windows then return pending("on Windows a file is read") end
    local path = os.tmpname()
    moth.save(path .. ".npy", moth.randn({ SIZE, SIZE }))
    local weight, file = moth.load(path .. ".npy", { mmap = true }), assert(io.open(path .. ".npy", "r+b"))
    os.remove(path)
    os.remove(path .. ".npy")
    assert.equal(0, use(weight))
    file:seek("end", -4)
    file:write("\0\0\0\0")
    file:close()
    assert.same({ 0, 0 }, { use(weight), weight:get(SIZE, SIZE) })
  end)

  it("is made of a loaded graph's constant", function()
    local weight = moth.randn({ SIZE, SIZE })
    local graph = helpers.saved_and_loaded(moth.trace(function(t) return t:matmul(weight) end, x))
    local before = bytes_in_use()
    for _ = 1, 3 do
      assert.is_true(moth.scope(function() return graph(x):equal(x:matmul(weight)) end))
    end
    assert.equal(before + BYTES, bytes_in_use())
  end)

  it("is told apart from those of its weight's other views", function()
    local weight = moth.randn({ 2 * SIZE, SIZE })
    for _, view in ipairs({ weight:narrow(1, 1, SIZE), weight:narrow(1, 2, SIZE), weight:narrow(1, 1, SIZE):t() }) do
      assert.equal(BYTES, use(view))
    end
  end)

  it("leaves half of max_bytes free", function()
    local weight, _ = moth.randn({ SIZE, SIZE }), moth.empty({ 1e6 })
    moth.configure({ max_bytes = 2 * bytes_in_use() })
    assert.equal(0, use(weight))
  end)
end)
