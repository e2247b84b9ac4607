local helpers = require("spec.support.helpers")
local moth = require("moth")

local T, close, ints, raises = moth.tensor, helpers.close, helpers.ints, helpers.raises

local INDICES = { { 2, 1, 2, 1 }, { 3, 2, 3, 1 } }

--- { { 4, 2, 0 }, { 0, 0, 4 } }, with a duplicate.
local function example(values) return moth.sparse_coo(ints(INDICES), values or T({ 1, 2, 3, 4 }), { 2, 3 }) end

describe("a sparse tensor", function()
  require("spec.support.sparse_properties")(it, "cpu")

  it("has a layout and a backend of its own, and is on the device of its parts", function()
    local s = example()
    assert.same(
      { "sparse_coo", "cpu", "float32", { 2, 3 }, 6 },
      { s:layout(), s:device(), s:dtype(), s:shape(), s:numel() }
    )
    assert.equal("strided", s:to_dense():layout())
    local layer = moth.explain("matmul", moth.ones({ 2, 2 }), s)[1]
    assert.same({ "sparse_cpu", "kernel" }, { layer.key, layer.how })
    raises(function() moth.zeros({ 1 }, { device = "sparse_cpu" }) end, "there is no device 'sparse_cpu'")
  end)

  it("keeps duplicates until coalesce adds them up and sorts them", function()
    local s = example()
    close({ INDICES, { 1, 2, 3, 4 }, false }, { s:indices(), s:values(), s:is_coalesced() })
    s = s:coalesce()
    close({ { { 1, 1, 2 }, { 1, 2, 3 } }, { 4, 2, 4 }, true }, { s:indices(), s:values(), s:is_coalesced() })
    close({ { 4, 2, 0 }, { 0, 0, 4 } }, s)
  end)

  it("adds duplicates in their own dtype, and with a wide sum", function()
    local function repeated(x) return moth.sparse_coo(ints({ { 1 } }):expand({ 1, x:numel() }), x, { 1 }) end
    close({ 1 }, repeated(T({ 0.6, 0.6 })):to("int32"):to_dense())
    close(1, repeated(T({ true, true })):sum())
    close({ 4096 }, repeated(moth.ones({ 4096 }, { dtype = "float16" })):to_dense())
  end)

  it("stores NaN, also where it meets a zero that another does not store", function()
    local s = T({ 0, 0 / 0, 2, math.huge, 5 }):to_sparse()
    close({ { 2, 3, 4, 5 } }, s:indices())
    local product = s * T({ 1, 0, 1, 0, 0 }):to_sparse()
    close({ { 2, 3, 4 } }, product:indices())
    close({ 0, 0 / 0, 2, 0 / 0, 0 }, product:to_dense())
  end)

  it("takes a factor that is expanded to a vast shape, in no time", function()
    local shape = { 2 ^ 24, 2 ^ 24 }
    local s = moth.sparse_coo(moth.ones({ 2, 1 }, { dtype = "int64" }), moth.tensor({ 3 }), shape)
    assert.equal(6, (s * moth.tensor(2):expand(shape)):sum():item())
    raises(function() return s / moth.tensor(0):expand(shape) end, "would become NaN")
  end)

  it("raises where a zero that it does not store would become NaN", function()
    local s = T({ { 0, 1 }, { 0, 2 } }):to_sparse()
    for _, factor in ipairs({
      math.huge,
      1e39,
      0 / 0,
      T(-math.huge),
      T({ math.huge, 1 }),
      T({ { 1, 1 }, { 0 / 0, 1 } }),
    }) do
      raises(function() return s * factor end, "mul: a zero that is not stored would become NaN")
      raises(function() return factor * s end, "mul: a zero that is not stored would become NaN")
    end
    for _, divisor in ipairs({ 0, 1e-50, 0 / 0, T(0), T({ 0, 1 }), T({ { 1 }, { 0 } }), ints({ 0, 1 }) }) do
      raises(function() return s / divisor end, "div: a zero that is not stored would become NaN")
    end
  end)

  it("agrees with the strided op wherever its zeros stay zeros", function()
    local x = T({ { 0, 1 }, { 0, 2 } })
    for _, other in ipairs({ T({ 1, 0 }), T({ 1, math.huge }), T({ { 2, 0 / 0 }, { 3, 1 } }), T({ 3e38, 3e38 }) }) do
      close({ x * other, x / other }, { (x:to_sparse() * other):to_dense(), (x:to_sparse() / other):to_dense() })
    end
    close(x / math.huge, (x:to_sparse() / math.huge):to_dense())
    close({ math.huge }, (T({ 1 }):to_sparse() / 0):to_dense())
  end)

  it("may be far larger than memory", function()
    local size = 2 ^ 26
    local s = moth.sparse_coo(ints({ { size, 1, size }, { size - 1, size, -2 } }), T({ 1, 2, 3 }), { size, size })
    close({ { 1, size - 1, size, size }, { size, size, 1, size - 1 } }, (s + s:t()):indices(), 0)
    close({ 2, 4 }, s:sum(2):values())
    close(20, (s * s):sum())
  end)

  it("copies its parts, gives a copy of its indices, and a view of its values", function()
    local indices, values = ints({ { 1, 2 } }), T({ 1, 2 })
    local s = moth.sparse_coo(indices, values, { 2 })
    local copy = s:clone()
    indices:fill_(99)
    values:fill_(99)
    s:indices():fill_(99)
    s:values():mul_(10)
    close({ { 10, 20 }, 1, { 1, 2 } }, { s, s:version(), copy })
  end)

  it("refuses indices that are out of range, and parts that do not fit", function()
    local function refuses(indices, values, shape, message)
      raises(function() moth.sparse_coo(indices, values, shape) end, "sparse_coo: " .. message)
    end
    refuses(ints({ { 1 }, { 4 } }), T({ 1 }), { 2, 3 }, "index 4 is out of range for dimension 2, of size 3")
    refuses(ints({ { 1, -3 } }), T({ 1, 1 }), { 2 }, "index -3 is out of range for dimension 1")
    refuses(ints({ { 1 } }), T({ 1 }), { 0 }, "index 1 is out of range")
    refuses(ints({ { -1, 0, 1 } }), T({ 1, 1, 1 }), { 2 }, "indices start at 1, got 0")
    refuses(T({ { 1 } }), T({ 1 }), { 2 }, "indices must be int64 or int32")
    refuses(ints({ 1 }), T({ 1 }), { 2 }, "needs 2-d indices and 1-d values")
    refuses(ints({ { 1, 2 } }), T({ 1 }), { 2, 2 }, "the indices must be 2x1")
    refuses(ints({ { 1 } }), T({ 1 }), { -1 }, "bad shape")
    refuses(ints({ { 1 }, { 1 } }), T({ 1 }), { 2 ^ 30, 2 ^ 30 }, "bad shape")
    refuses(moth.ones({ 9, 1 }, { dtype = "int64" }), T({ 1 }), { 1, 1, 1, 1, 1, 1, 1, 1, 1 }, "a tensor has at most 8")
    raises(function() T(1):to_sparse() end, "to_sparse: a sparse tensor needs at least one dimension")
  end)

  it("says what it cannot do", function()
    local s = example()
    raises(function() s:exp() end, "exp: the backend 'sparse_cpu' has no kernel", ":to_dense()")
    raises(function() s:view({ 6 }) end, "view: the backend 'sparse_cpu' has no kernel")
    raises(function() s:resize_({ 6 }) end, "resize_: the backend 'sparse_cpu' has no kernel")
    raises(function() s:mul_(2) end, "mul_: the backend 'sparse_cpu' has no kernel")
    raises(function() s:add_(s) end, "add_: cannot write to a sparse tensor")
    raises(function() return s + s:t() end, "add: cannot broadcast 2x3 with 3x2")
    raises(function() return s * moth.ones({ 4, 2, 3 }) end, "mul: a sparse tensor does not broadcast")
    raises(function() return 1 / s end, "div: cannot divide by a sparse tensor")
    raises(function() s:sum(3) end, "sum: dimension 3 is out of range")
    raises(function() s:transpose(0, 1) end, "transpose: dimensions start at 1")
    raises(function() s:matmul(s:t()) end, "matmul: cannot multiply two sparse tensors")
    raises(function() s:matmul(moth.ones({ 2, 2 })) end, "matmul: cannot multiply 2x3 by 2x2")
    raises(function() s:sum(1):matmul(moth.ones({ 3 })) end, "matmul: a sparse factor must be 2-d")
    raises(function() s:to("meta") end, "to: there are no sparse tensors on meta")
    raises(function() s:strides() end, "strides: a sparse_coo tensor has none")
    raises(function() s:data() end, "data:", ":to_dense()")
    raises(function() s:to_dense():values() end, "values: needs a sparse tensor")
    local path = os.tmpname()
    raises(function() moth.save(path .. ".safetensors", { s = s }) end, "sparse", ":to_dense()")
    os.remove(path)
  end)

  it("gives what a strided one does in every op, or an error", function()
    local function calls(s, x) return { { s }, { s, s }, { x, s }, { s, 1 }, { { x, s } }, { x, { s } } } end
    local function dense(t) return t:to_dense() end
    local agreed = 0
    for _, name in ipairs(moth.list_ops()) do
      local tags = moth.op(name).tags
      for i = 1, moth[name] and 6 or 0 do
        local x = T({ { 1, 0 }, { 0, 2 } })
        local s = x:to_sparse()
        local ok, got = pcall(moth[name], unpack(calls(s, x + 1)[i]))
        if not ok then assert.matches(name:gsub("_$", "") .. "_?: ", got) end
        local has_peer, expected = pcall(moth[name], unpack(calls(x:clone(), x + 1)[i]))
        if ok and has_peer and not (tags.random or tags.uninitialized) then
          moth.testing.assert_close(moth.map(got, dense), moth.map(expected, dense), { msg = name, equal_nan = true })
          agreed = agreed + 1
        end
        if not tags.inplace then close(x, s) end
      end
    end
    assert(agreed >= 30, agreed .. " calls agreed")
  end)

  it("multiplies to the same bits on any number of threads", function()
    moth.seed(1)
    local s = moth.sparse_coo(moth.randint(1, 301, { 2, 12000 }), moth.randn({ 12000 }), { 301, 301 })
    local b = moth.randn({ 301, 70 })
    finally(function() moth.configure({ threads = 0 }) end)
    for _, a in ipairs({ s, s:coalesce() }) do
      moth.configure({ threads = 1 })
      local alone = a:matmul(b)
      moth.configure({ threads = 3 })
      assert.is_true(alone:equal(a:matmul(b)) and alone:allclose(a:to_dense():matmul(b), 1e-4, 1e-4))
    end
  end)

  it("is one op to a mode, and goes inside a wrapper", function()
    local s, log = example(), {}
    moth.with(helpers.spy("spy", log), function() return (s + s):to_dense() end)
    assert.same({ "spy:add", "spy:to_dense" }, log)
    local wrapped = helpers.forwarding_wrapper("forwarding"):wrap(s) * 2
    assert.equal("sparse_coo", wrapped:layout())
    close({ 12, 8 }, wrapped:matmul(moth.ones({ 3 })))
  end)

  it("may be an input of a compiled function, or be captured by one", function()
    local s = example()
    local f = moth.compile(function(a) return (2 * a):matmul(s:t():to_dense()) + 1 end)
    close({ { { 41, 1 }, { 1, 33 } }, { { 81, 1 }, { 1, 65 } } }, { f(s:to_dense()), f(s + s) })
  end)

  it("frees its parts, also when an op fails", function()
    collectgarbage()
    local before = moth.memory().tensors
    moth.scope(function()
      local s = example()
      assert.is_false(pcall(moth.sparse_coo, ints({ { 3 } }), T({ 1 }), { 2 }))
      return (s * s + s):t():matmul(moth.ones({ 2 })):sum():item()
    end)
    assert.is_true(moth.memory().tensors <= before)
  end)

  it("prints what it stores", function()
    assert.equal(
      "sparse_coo(indices={{2, 1, 2, 1},\n                    {3, 2, 3, 1}},\n"
        .. "           values={1., 2., 3., 4.},\n           shape={2, 3})",
      tostring(example())
    )
    assert.matches('values={},%s+shape={2}, dtype="int8"', tostring(moth.zeros({ 2 }, { dtype = "int8" }):to_sparse()))
  end)
end)

describe("the gradient through a sparse tensor", function()
  local function weighted(y) return (y * moth.range(1, y:numel()):view(y:shape()):sin()):sum() end

  local programs = {
    function(s, x) return s:matmul(x:t()) end,
    function(s, x) return x:t():matmul(s) end,
    function(s, x) return s:matmul(x[1]) + x[2]:matmul(s:t()) end,
    function(s, x) return moth.linear(x, s) end,
    function(s, x) return (s * x + s * s - 2 * s):to_dense() end,
    function(s, x) return x + s / x:sum() end,
    function(s, x) return s:sum(1):to_dense() * x + s:sum() end,
  }

  it("is that of the strided program, for the values and for the other operands", function()
    for _, program in ipairs(programs) do
      local gradients = {}
      for i, build in ipairs({
        example,
        function(values) return moth.zeros({ 2, 3 }):index_put(ints(INDICES):unbind(1), values, true) end,
      }) do
        local values, x = T({ 1, 2, 3, 4 }):requires_grad_(), T({ { 1, 5, 2 }, { -3, 0, 7 } }):requires_grad_()
        weighted(program(build(values), x)):backward()
        assert.equal("strided", x.grad:layout())
        gradients[i] = { values.grad, x.grad }
      end
      close(gradients[2], gradients[1])
    end
  end)

  it("reaches the values of a factor that is far larger than memory", function()
    local size = 2 ^ 19
    local x, corner = moth.zeros({ size, 1 }), T({ { 2 }, { 3 }, { 5 } })
    x:narrow(1, 1, 3):copy_(corner)
    local function loss(values, dense)
      local s = moth.sparse_coo(ints(INDICES), values, { dense:size(1), dense:size(1) }):coalesce()
      local twice = s:matmul(s:t():matmul(dense))
      return twice:square():sum() + dense:t():matmul(s):sum() + moth.linear(dense:t(), s):square():sum()
    end
    local values = T({ 1, 2, 3, 4 }):requires_grad_()
    loss(values, x):backward()
    close(moth.grad(loss)(values, corner), values.grad)
  end)

  it("is that of the strided program for stacks of factors, and to the second order", function()
    local x, y = moth.randn({ 2, 9, 2 }), moth.randn({ 2, 2, 8 })
    local function second(build)
      local function loss(values)
        local s = build(moth.sparse_coo(ints(INDICES), values, { 8, 9 }))
        return s:matmul(x):sin():sum() + y:matmul(s):sin():sum()
      end
      local values = T({ 1, 2, 3, 4 })
      return { moth.jvp(moth.grad(loss), values, values) }
    end
    close(second(moth.to_dense), second(moth.coalesce), 1e-3)
  end)

  it("reaches the values under autocast", function()
    local function loss(values) return example(values):matmul(T({ 1, 2, 4 })):sum() end
    close({ 4, 2, 4, 1 }, moth.with(require("moth.modes.autocast")(), moth.grad(loss), T({ 1, 2, 3, 4 })))
  end)

  it("is strided, and right where nothing is stored", function()
    local x, s, b = moth.eye(2):requires_grad_(), moth.eye(2):to_sparse():requires_grad_(), T({ 3, 5 })
    x:to_sparse():matmul(b):sum():backward()
    s:matmul(b):sum():backward()
    close({ { { 3, 5 }, { 3, 5 } }, { { 3, 5 }, { 3, 5 } }, "strided" }, { x.grad, s.grad, s.grad:layout() })
    assert.equal(3, moth.grad(function(own) return own:matmul(b):sum() end)(s:detach()):data()[0])
  end)

  it("passes through values only once the tensor is coalesced", function()
    local values = T({ 1, 2, 3, 4 }):requires_grad_()
    raises(function() example(values):values():sum():backward() end, ":coalesce()")
    example(values):coalesce():values():square():sum():backward()
    close({ 8, 4, 8, 8 }, values.grad)
  end)

  it("is an error if the values have changed since", function()
    local s, b = example(), moth.ones({ 3 }):requires_grad_()
    local loss = s:matmul(b):sum()
    s:values():zero_()
    raises(function() loss:backward() end, "changed in place")
  end)

  it("works under grad, jvp and vmap", function()
    local function loss(values) return example(values):matmul(T({ 1, 10, 100 })):square():sum() end
    close({ 80000, 480, 80000, 48 }, moth.grad(loss)(T({ 1, 2, 3, 4 })))
    local function squares(values) return (example(values) * example(values)):matmul(T({ 1, 10, 100 })) end
    close({ { 56, 1600 }, { 40, 800 } }, { moth.jvp(squares, T({ 1, 2, 3, 4 }), T({ 1, 1, 0, 0 })) })
    close({ { 4, 0 }, { 2, 0 }, { 0, 4 } }, moth.vmap(function(x) return example():matmul(x) end)(moth.eye(3)))
  end)
end)
