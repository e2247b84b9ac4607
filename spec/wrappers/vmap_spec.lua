--- vmap as a user meets it. spec/matrix holds each op's rule against a loop.
local helpers = require("spec.support.helpers")
local moth = require("moth")

local close, raises, ints, T, vmap = helpers.close, helpers.raises, helpers.ints, moth.tensor, moth.vmap

local function counting(...)
  local x = moth.zeros({ ... })
  return moth.range(1, x:numel(), { dtype = "float32" }):view(x:shape())
end

local function looped(fn, x)
  local results = {}
  for i = 1, x:size(1) do
    results[i] = fn(x[i])
  end
  return moth.stack(results)
end

local function same(value) return value end

describe("vmap", function()
  it("calls the function once, on tensors that look like one example", function()
    local seen = {}
    local y = vmap(function(x)
      seen[#seen + 1] = { x:shape(), x:ndim(), x:numel(), x:strides(), x:is_contiguous() }
      return x:sum()
    end)(counting(2, 3))
    assert.same({ { { 3 }, 1, 3, { 1 }, true } }, seen)
    close({ 6, 15 }, y)
  end)

  it("takes in_dims and out_dims by position or by name", function()
    local x = counting(2, 3)
    close({ 5, 7, 9 }, vmap(moth.sum, -1)(x))
    close({ { 2, 5 }, { 3, 6 }, { 4, 7 } }, vmap(moth.add, { 2, false })(x, T(1)))
    close(x:t(), vmap(same, 1, 2)(x))
    close(x:t(), vmap(same, { out_dims = -1 })(x))
    close(x, vmap(same, { in_dims = { 2 }, out_dims = { 2 } })(x))
    close({ 14, 77 }, vmap(moth.dot, { 1 })(x, x)) -- a missing entry is 1
  end)

  it("maps tables of tensors in and out, and passes other values on", function()
    local x, module = counting(2, 3), moth.nn.ReLU()
    local function fn(args, scale, nothing, layer)
      assert.is_nil(nothing)
      return { total = args.a:sum() * scale, parts = { layer(args.b[1]), args.c } }, "text", nil, args.c
    end
    local in_dims, out_dims = { { b = 2, c = false } }, { { parts = { 2 } }, nil, nil, false }
    local out, text, nothing, c = vmap(fn, in_dims, out_dims)({ a = x, b = { x:t() }, c = T({ 7 }) }, 2, nil, module)
    close({ 12, 30 }, out.total)
    close({ x:t(), { { 7 }, { 7 } } }, out.parts)
    assert.same({ "text", nil, { 7 } }, { text, nothing, c:totable() })
  end)

  it("nests, with each level over its own tensors", function()
    local a, b, c = T({ 1, 2 }), T({ 10, 20, 30 }), T({ 100, 200 })
    local table3 = vmap(function(x)
      return vmap(function(y)
        return vmap(function(z) return x + y + z end)(c)
      end)(b)
    end)(a)
    close(a:view({ 2, 1, 1 }) + b:view({ 3, 1 }) + c, table3)
    local fn = moth.square
    for _ = 1, 8 do
      fn = vmap(fn)
    end
    close(counting(2, 1, 2, 1, 1, 2, 1, 2):square(), fn(counting(2, 1, 2, 1, 1, 2, 1, 2)))
    local function deep(depth) -- more levels than a tensor has dimensions
      if depth == 0 then return T(1) end
      return vmap(function(y) return y * deep(depth - 1) end)(T({ 0.5, 1.5 })):sum()
    end
    close(2 ^ 20, deep(20))
  end)

  it("handles batches of no examples and of one", function()
    local kernel = moth.ones({ 2, 1, 2, 2 })
    local function fn(x) return x:view({ -1 }):cumsum(1):view({ 1, 3, 3 }):conv2d(kernel):flatten():softmax(1):max() end
    for size = 0, 1 do
      assert.same({ size }, vmap(fn)(moth.ones({ size, 9 })):shape())
      local weights = moth.ones({ size, 2, 1, 2, 2 })
      assert.same({ size, 2, 2, 2 }, vmap(moth.conv2d, { false })(moth.ones({ 1, 3, 3 }), weights):shape())
    end
  end)

  it("says what is wrong with its arguments, at the script's line", function()
    local x = counting(2, 3)
    local function refuses(text, fn, in_dims, out_dims, ...)
      local args = { ... }
      raises(function() same(vmap(fn, in_dims, out_dims)(unpack(args))) end, "vmap_spec.lua:", "vmap: ", text)
    end
    refuses("must be a function", x)
    refuses("dimensions start at 1", same, { 0 })
    refuses("got 1.5", same, 1, 1.5)
    refuses("must be a list", same, { x = 1 })
    refuses("in_dims must be a dimension", same, setmetatable({}, { __index = error }))
    refuses("no option 'chunk'", same, { in_dims = 1, chunk = 2 })
    refuses("no argument has a tensor", same, false, nil, x)
    refuses("one size, got 2 and 3", moth.add, { 1, 2 }, nil, x, x)
    refuses("dimension 1 of a tensor with 0", same, nil, nil, T(1))
    refuses("2 entries, for 1 arguments", same, { 1, 1 }, nil, x)
    refuses("in_dims has a table for a tensor", same, { { 1 } }, nil, x)
    refuses("an entry 'b'", same, { { b = 1 } }, nil, { a = x })
    refuses("dimension 3 of a result with 2", same, 1, 3, x)
    refuses("differs by example", same, 1, false, x)
  end)

  it("refuses what is wrong for one example, in that example's terms", function()
    local x = counting(3, 3)
    for _, fn in ipairs({
      function(v) return v:sum(-2) end,
      function(v) return v:sum(2) end,
      function(v) return v:sum("N") end,
      function(v) return v:transpose(1, -2) end,
      function(v) return v:select(1, 4) end,
      function(v) return v:unsqueeze(-3) end,
      function(v) return v:view({ 2 }) end,
      function(v) return v:permute({ 1, -2 }) end,
      function(v) return v[1]:matmul(v) end,
      function(v) return v + moth.ones({ 2 }) end,
      function(v) return v:clone():add_(v:unsqueeze(1)) end,
      function(v) return v:clone():fill_(v) end,
      function(v) return v:softmax(-2) end,
      function(v) return v:layer_norm({ 3, 3 }) end,
      function(v) return v:index({ ints({ 1 }), ints({ 1 }) }) end,
      function(v) return v:view({ 1, 3 }):max_pool2d(1) end,
    }) do
      assert.equal(raises(function() fn(x[1]) end), raises(function() vmap(fn)(x) end))
    end
  end)

  it("promotes as one example does, where a 0-d tensor is weak", function()
    local DTYPES = { "bool", "uint8", "int8", "int64", "float16", "float32", "float64" }
    local function values(dtype) return T({ 0.1, 300, -2.7, 70000 }, { dtype = "float64" }):to("float32"):to(dtype) end
    for _, name in ipairs({ "mul", "div", "lt", "eq", "maximum" }) do
      for _, weak in ipairs(DTYPES) do
        for _, dtype in ipairs(DTYPES) do
          local function beside_row(x) return moth[name](values(dtype), x) end
          local function beside_one(x) return moth[name](x, values(dtype)[1]) end
          for _, fn in ipairs({ beside_row, beside_one }) do
            local expected, got = looped(fn, values(weak)), vmap(fn)(values(weak))
            assert.equal(expected:dtype(), got:dtype())
            close(expected, got, 0)
          end
        end
      end
    end
  end)
end)

describe("indexing under vmap", function()
  it("takes batched indices into a plain tensor, whose gradient adds up", function()
    local weight = counting(3, 2):requires_grad_()
    local rows = vmap(function(i) return moth.embedding(i, weight) end)(ints({ { 3, 1 }, { 1, 1 } }))
    close({ { { 5, 6 }, { 1, 2 } }, { { 1, 2 }, { 1, 2 } } }, rows)
    rows:sum():backward()
    close({ { 3, 3 }, { 0, 0 }, { 1, 1 } }, weight.grad)
  end)

  it("never reaches into the next example", function()
    local x, i = counting(2, 3), ints({ { 4 }, { 1 } })
    raises(function()
      vmap(function(v, k) return v:index({ k }) end)(x, i)
    end, "out of range")
    raises(function()
      vmap(function(v, k) return v:index_select(1, k) end)(x, i)
    end, "out of range")
  end)

  it("selects by a shared mask, and fills by a batched one", function()
    local x = counting(2, 3)
    close({ { 1, 3 }, { 4, 6 } }, vmap(moth.masked_select, { 1, false })(x, T({ true, false, true })))
    close({ { 1, 2, 0 }, { 0, 0, 0 } }, vmap(function(v) return v:index_put({ v:gt(2) }, 0) end)(x))
  end)

  it("refuses sizes and Lua values that would differ by example", function()
    for _, fn in ipairs({
      moth.nonzero,
      moth.totable,
      function(v) return v:get(1) end,
      function(v) return v:equal(v) end,
      function(v) return v:masked_select(v:gt(2)) end,
    }) do
      raises(function() vmap(fn)(counting(2, 3)) end, "vmap_spec.lua:", "inside vmap")
    end
  end)
end)

describe("writes under vmap", function()
  it("reach the batch, also through views", function()
    local x = counting(3, 2)
    local version = x:version()
    vmap(function(v)
      assert.equal(v, v:mul_(2))
      v[1] = v[3]
      v:contiguous():narrow(1, 2, 1):zero_() -- a copy, as the example has gaps
    end, 2)(x)
    close({ { 10, 12 }, { 6, 8 }, { 10, 12 } }, x)
    assert.equal(version + 2, x:version())
    close({ 2, 3 }, vmap(function(v) return moth.zeros_like(v):add_(v):add_(1) end)(T({ 1, 2 })))
  end)

  it("are refused where the examples share the target, which stays as it was", function()
    local shared, mean, variance = moth.zeros({ 3 }), moth.zeros({ 1 }), moth.ones({ 1 })
    for _, fn in ipairs({
      function(v) shared:add_(v) end,
      function(v) shared[1] = v[1] end,
      function(v) shared:index_add_(1, ints({ 1, 2, 3 }), v) end,
      function() shared:copy_(moth.rand({ 3 })) end,
      function(v) v:view({ 3, 1 }):batch_norm(mean, variance, { training = true }) end,
    }) do
      raises(function() vmap(fn)(counting(3, 3)) end, "vmap cannot write")
    end
    close({ { 0, 0, 0 }, { 0 }, { 1 } }, { shared, mean, variance })
  end)

  it("leave alone the shared statistics that are only read", function()
    local x, mean, variance = counting(2, 3, 1):requires_grad_(), moth.zeros({ 1 }), moth.ones({ 1 })
    local function normed(v) return v:batch_norm(mean, variance):batch_norm(mean, variance) end
    vmap(normed)(x):sum():backward()
    close(moth.ones({ 2, 3, 1 }), x.grad, 1e-4)
  end)
end)

describe("random ops under vmap", function()
  local x = moth.zeros({ 2, 3 })

  it("draw for each example of each level, with or without a batched argument", function()
    local half = moth.full({ 64 }, 0.5)
    for _, draw in ipairs({
      function() return moth.rand({ 64 }) end,
      function() return moth.randint(1, 9, { 64 }) end,
      function() return moth.randperm(64) end,
      function() return half:randn_like() end,
      function() return half:dropout() end,
      function() return half:bernoulli() end,
      function() return half:multinomial(64) end,
    }) do
      local rows, seen = vmap(vmap(draw))(x):flatten(1, 2), {}
      for i = 1, 6 do
        local text = helpers.show(rows[i]:totable())
        assert.is_nil(seen[text])
        seen[text] = true
      end
    end
    close({ { 1, 2, 3, 4 }, { 1, 2, 3, 4 } }, (vmap(function() return moth.randperm(4) end)(x):sort()))
  end)

  it("follow their generator, and draw once for all without the level", function()
    local function drawn() return moth.rand({ 2 }, { generator = moth.generator(1) }) end
    close(vmap(drawn)(x), vmap(drawn)(x), 0)
    local rows = vmap(function() return moth.without("vmap", moth.rand, { 4 }) end)(x)
    close(rows[1], rows[2], 0)
  end)
end)

describe("a user's op under vmap", function()
  local lib, calls
  before_each(function()
    lib, calls = moth.library("mapped"), 0
  end)
  after_each(function() lib:close() end)

  local function define(schema, kernel, options)
    local name = schema:match("^[%w_]+")
    lib:def(schema, options)
    lib:impl(name, "cpu", function(...)
      calls = calls + 1
      return kernel(...)
    end)
    return moth.ops.mapped[name]
  end

  it("runs for each example", function()
    local ends = define(
      "ends(Tensor x, Tensor[] more) -> (Tensor, Tensor[], int)",
      function(x, more) return T(x:get(1)), { x + more[1], x + more[2] }, x:numel() end
    )
    local first, sums, count = vmap(function(v) return ends(v, { v, T(1) }) end)(counting(2, 2))
    close({ { 1, 3 }, { { { 2, 4 }, { 6, 8 } }, { { 2, 3 }, { 4, 5 } } }, 2, 2 }, { first, sums, count, calls })
  end)

  it("writes each example, and draws for each", function()
    local double = define("double_(Tensor(a!) x, Tensor y) -> Tensor(a!)", function(x) return x:mul_(2) end)
    local x = counting(2, 2)
    vmap(double)(x, x)
    close({ { 2, 4 }, { 6, 8 } }, x)
    raises(function() vmap(double, { false })(x, x) end, "vmap cannot write")
    local noise = define("noise() -> Tensor", function() return T(calls) end, { tags = { random = true } })
    close({ 3, 4 }, vmap(function() return noise() end)(x))
  end)

  it("must give the same shape for each", function()
    local grown = define("grown(Tensor x) -> Tensor", function(x) return moth.ones({ x:item() }) end)
    raises(function() vmap(grown)(T({ 1, 2 })) end, "mapped::grown", "float32 {1}", "float32 {2} from example 2")
    local read = define("read(Tensor x) -> float", moth.item)
    raises(function() vmap(read)(T({ 1, 2 })) end, "mapped::read", "cannot stack")
  end)

  it("is split if it is composite, unless that would lose its derivative", function()
    lib:def("snap(Tensor x) -> Tensor")
    lib:impl("snap", function(x)
      calls = calls + 1
      return x:round()
    end)
    local x = T({ 0.2, 1.7, 3 }):requires_grad_()
    close({ { 0, 2, 3 }, 1 }, { vmap(moth.ops.mapped.snap)(x), calls })
    lib:derivative("snap", { x = same })
    vmap(moth.ops.mapped.snap)(x):sum():backward()
    close({ 1, 1, 1 }, x.grad)
    assert.same({ 0, 2 }, vmap(moth.ops.mapped.snap)(moth.ones({ 0, 2 })):shape())
  end)
end)

describe("the level of vmap", function()
  it("gives each example its own .grad", function()
    local x = T({ 1, 2 }):requires_grad_()
    x:square():sum():backward()
    close({ 2, 8 }, vmap(function(v) return v * v.grad end)(x))
  end)

  it("lets no tensor escape, also after an error", function()
    local escaped
    local function leak(v)
      escaped = v
      error("stop")
    end
    raises(function() vmap(leak)(T({ 1, 2 })) end, "stop")
    raises(function() return escaped + 1 end, "escaped", "vmap")
    raises(function()
      vmap(function(v) return v + escaped end)(T({ 1, 2 }))
    end, "escaped")
    raises(function()
      vmap(function() return escaped end)(T({ 1, 2 }))
    end, "escaped")
    raises(function()
      vmap(function(v) v:sum():backward() end)(T({ 1 }):requires_grad_())
    end, "use moth.grad")
  end)

  it("returns what a wrapper tensor stands for, if that holds a batched one", function()
    local Scaled = moth.wrapper({
      name = "scaled",
      fallback = function(self, call)
        return moth.map(call, function(t) return self:is(t) and t.inner * t.scale or t end):forward()
      end,
    })
    local fn = vmap(function(v) return Scaled:wrap(T({ 1, 10 }), { scale = v }) end)
    close({ { 2, 20 }, { 3, 30 } }, fn(T({ 2, 3 })))
    close({ 11, 11 }, moth.grad(function(x) return fn(x):sum() end)(T({ 2, 3 })))
  end)

  it("maps over a wrapper's tensors", function()
    local Wrapper = helpers.forwarding_wrapper("outer")
    local y = vmap(function(v) return v:dot(v) end)(Wrapper:wrap(counting(2, 2)))
    assert.is_true(Wrapper:is(y))
    close({ 5, 25 }, y)
  end)

  it("keeps names, and lets the examples share a nested or a sparse tensor", function()
    local named, nested = require("moth.wrappers.named"), require("moth.wrappers.nested")
    local sums = vmap(function(v) return v:sum("C") end)(named:wrap(counting(1, 2, 2), { names = { "B", "C", "L" } }))
    assert.same({ { false, "L" }, { { 4, 6 } } }, { sums.names, sums:totable() })
    local rows, sparse = nested:from({ T({ 1, 2 }), T({ 3 }) }), T({ { 1, 0 }, { 2, 3 } }):to_sparse()
    close({ 9, 12 }, vmap(function(v) return (rows + v):sum() end)(T({ 1, 2 })))
    close({ { 1, 8 }, { 3, 18 } }, vmap(moth.matmul, { false })(sparse, counting(2, 2)))
    local dropped = vmap(function() return nested:from({ moth.ones({ 64 }) }):dropout():to_padded(0) end)(T({ 1, 2 }))
    assert.is_false(dropped[1]:equal(dropped[2]))
    raises(function() vmap(same)(rows) end, "ragged")
    raises(function() vmap(same)(sparse) end, "sparse")
    raises(function() vmap(moth.to_sparse)(counting(2, 2)) end, "sparse tensors cannot be batched")
  end)

  it("leaves it to autocast to make floats agree, and refuses them without it", function()
    local autocast = require("moth.modes.autocast")()
    local function network(x, first, second, bias)
      local hidden = x:linear(first, bias):linear(second, bias):matmul(second)
      return hidden:view({ 1, 2, 1 }):conv2d(moth.ones({ 1, 1, 1, 1 })):flatten():cross_entropy(ints(1))
    end
    local x, weights = counting(2, 2) / 4, counting(2, 2, 2) / 8
    for _, dim in ipairs({ false, 1 }) do
      local weight = dim and weights or weights[2]
      local got = moth.with(autocast, vmap(network, { 1, dim, dim, 1 }), x, weight, weight, x)
      local expected = moth.with(autocast, network, x[2], weights[2], weights[2], x[2])
      assert.equal(expected:dtype(), got:dtype())
      close(expected, got[2], 0.02)
    end
    local narrow = x:to("bfloat16")
    raises(function() vmap(moth.matmul)(x, narrow) end, "float32", "bfloat16")
    raises(function() vmap(moth.linear)(x, weights, narrow) end, "float32", "bfloat16")
  end)

  it("ends under a mode whose unsqueeze adds no dimension", function()
    local calls = 0
    local function unchanged(_, call)
      calls = calls + 1
      return call[1]
    end
    local broken = moth.mode({ name = "broken", ops = { unsqueeze = unchanged } })
    pcall(moth.with, broken, vmap(moth.add), T({ 1, 2 }), counting(2, 3, 4))
    assert.equal(2, calls)
  end)

  it("belongs to its coroutine, and frees its tensors in a scope", function()
    local job = coroutine.wrap(vmap(function(v) return v + coroutine.yield() end))
    job(T({ 1, 2 }))
    assert.same({ 3 }, moth.rand({ 3 }):shape())
    close({ 11, 12 }, job(10))
    local x, fn = counting(2, 3), vmap(function(v) return (v * 2):sum() end)
    collectgarbage()
    collectgarbage()
    local before = moth.memory().tensors
    local y = moth.scope(fn, x)
    assert.equal(before + 1, moth.memory().tensors)
    close({ 12, 30 }, y)
    close(
      { 12, 30 },
      vmap(function(v)
        return moth.scope(function() return (v * 2):sum() end)
      end)(x)
    )
  end)
end)

describe("the clipping example", function()
  it("fits through outliers that ruin a plain fit", function()
    local output, status = helpers.launch({ "examples/clipping.lua" })
    assert.equal(0, status, output)
    assert.is_true(tonumber(output:match("limit inf: error (%S+)")) > 100, output)
    assert.is_true(tonumber(output:match("limit 1: error (%S+)")) < 0.01, output)
  end)
end)
