local helpers = require("spec.support.helpers")
local moth = require("moth")
local nested = require("moth.wrappers.nested")

local T, close, raises, ints = moth.tensor, helpers.close, helpers.raises, helpers.ints
local F64 = { dtype = "float64" }

local function random_rows(lengths, ...)
  local rows = {}
  for i, length in ipairs(lengths) do
    rows[i] = moth.randn({ length, ... }, F64)
  end
  return rows
end

local function ragged(lengths, ...)
  local total = 0
  for _, length in ipairs(lengths) do
    total = total + length
  end
  return nested:from_packed(moth.randn({ total, ... }, F64), lengths)
end

local function example() return nested:from({ T({ 1 }), moth.zeros({ 0 }), T({ 2, 3, 4 }) }) end

local WEIGHT, BIAS = moth.randn({ 3, 4 }, F64), moth.randn({ 3 }, F64)
local sdpa = moth.scaled_dot_product_attention

local function heads(x) return x:transpose(2, 3) end

-- Each takes a batch of n x length x 2 x 4, and is held to what it gives on each row as a plain batch of one.
-- Those in FILLED have no result for an empty row.
local PROGRAMS = {
  pointwise = function(x) return (x * 2 - x:exp()):gelu():clamp(-1, x) + WEIGHT[1] end,
  where = function(x) return moth.where(x:gt(0), x, 0.5):masked_fill(x:lt(-1), 2) end,
  in_place = function(x) return x:clone():mul_(x):add_(1) end,
  copies = function(x) return (x:ones_like() + x:contiguous() + x:detach():to("float32")):dropout(0) end,
  linear = function(x) return x:linear(WEIGHT, BIAS) end,
  linear_to_one = function(x) return x:linear(WEIGHT[1]) end,
  layer_norm = function(x) return x:layer_norm({ 4 }, WEIGHT[1], WEIGHT[2]) + x:rms_norm({ 2, 4 }) end,
  sum = function(x) return x:sum(2) end,
  sum_kept = function(x) return x - x:sum({ 2, 4 }, true) end,
  sum_regular = function(x) return x:sum(3) end,
  sum_before_ragged = function(x) return heads(x):sum(2) end,
  sum_transposed = function(x) return heads(x):sum(3) end,
  prod = function(x) return x:prod(2) end,
  any = function(x) return x:gt(1):any(2):to("int64") + 2 * x:gt(-1):all(2) end,
  cumsum = function(x) return x:cumsum(2) + x:cumsum(-1) end,
  norm = function(x) return x:norm(2, 2) + x:norm(1, 2) + x:norm(3, { 2, 3 }, true):sum(2) end,
  softmax = function(x) return x:softmax(2) + x:softmax(4) end,
  log_softmax = function(x) return heads(x):log_softmax(-2) end,
  normalize = function(x) return x:normalize(2, 2) + x:normalize(1, -1) end,
  sort = function(x) return x:sort(2) + x:sort(2, true) * 2 + x:argsort(2) end,
  topk = function(x) return (x:topk(2)) end,
  gather = function(x) return x:gather(-1, x:argmax(-1, true)) end,
  regular_copies = function(x) return x:flip(3):roll(1, 4):pad({ 1, 2 }):tril():index_select(4, ints({ 2, 1 })) end,
  regular_views = function(x) return x:narrow(4, 2, 2):select(3, -1):unsqueeze(2):squeeze(2):chunk(2, -1)[2] end,
  view = function(x) return x:view({ x:size(1), -1, 8 }):reshape({ x:size(1), -1, 4, 2 }):permute({ 1, 4, 3, 2 }) end,
  expand = function(x) return x:sum(3, true):expand({ -1, -1, 3, 4 }) end,
  flatten = function(x) return x:flatten(3):flatten(2) end,
  cat_ragged = function(x) return heads(moth.cat({ heads(x), heads(x) * 2, heads(x:sin()) }, 3)) end,
  cat_regular = function(x) return moth.cat({ x, x * 2 }, -1):unsqueeze(3) + moth.stack({ x, x }, 3):sum(-1, true) end,
  matmul = function(x) return x:matmul(WEIGHT:t()):matmul(BIAS) end,
  matmul_right = function(x) return WEIGHT[1]:matmul(x:permute({ 1, 3, 4, 2 })) end,
  matmul_batched = function(x) return x:matmul(x:transpose(3, 4)) end,
  matmul_over_ragged = function(x) return heads(x):matmul(heads(x):transpose(3, 4):matmul(heads(x))) end,
  losses = function(x) return x:mse_loss(x:sin(), { reduction = "none" }) end,
  cross_entropy = function(x) return x:transpose(2, 4):cross_entropy(heads(x:argmin(4)), { reduction = "none" }) end,
  attention = function(x) return sdpa(heads(x), heads(x:sin()), heads(x * 2)) end,
  causal = function(x) return sdpa(heads(x), heads(x), heads(x), { is_causal = true, scale = 0.3 }) end,
  longer_keys = function(x)
    local keys = heads(moth.cat({ x, -x }, 2))
    return sdpa(heads(x), keys, keys:sin())
  end,
  plain_queries = function(x) return sdpa(WEIGHT, heads(x), heads(x)) end,
  plain_keys = function(x) return sdpa(heads(x), WEIGHT, WEIGHT * 2) end,
  shared_heads = function(x)
    local one = heads(x:sum(3, true))
    return sdpa(heads(x), one, one, { enable_gqa = true })
  end,
}
local FILLED = {
  mean = function(x) return x:mean(2) + x:mean({ 2, 3 }, true):sum(2) end,
  var = function(x)
    return x:var(2, false) + x:std({ 2, 3 }, { keepdim = true }):sum(2) + x:var(2, { correction = 0.5 })
  end,
  extremes = function(x) return x:amax(2) + 2 * x:amin(2) + x:norm(math.huge, 2) + x:norm(-1, 2) end,
  max = function(x)
    local values, indices = x:max(2)
    return values * indices + x:argmin(2)
  end,
  integer_extremes = function(x) return (x * 9 - 50):to("int64"):amax(2) + (x * 9 + 50):to("int8"):argmin(2) end,
  ends = function(x) return heads(x):index_select(3, ints({ -1, 1, 1 })) end,
  logsumexp = function(x) return x:logsumexp(2) + x:to("int32"):logsumexp(2) end,
}

local function check_program(program, lengths)
  local rows = random_rows(lengths, 2, 4)
  local function weighted(t) return t:is_floating_point() and t:requires_grad() and (t * t:detach():sin()):sum() end
  local batch = nested:from(rows):requires_grad_()
  local result = program(batch)
  if weighted(result) then weighted(result):backward() end
  local gradient = batch.grad
  for i, row in ipairs(rows) do
    local wanted = program(row:requires_grad_():unsqueeze(1))
    assert.same({ wanted:dtype(), wanted[1]:shape() }, { result:dtype(), result[i]:shape() })
    close(wanted[1], result[i], 1e-6)
    if weighted(wanted) then
      weighted(wanted):backward()
      close(row.grad, gradient[i], 1e-6)
    end
  end
end

--- The ops that get past the wrappers, to autograd and the kernels.
local function count_kernels(fn, ...)
  local counter = moth.wrapper({
    name = "kernels",
    below = "autograd",
    count = 0,
    fallback = function(self, call)
      self.count = self.count + 1
      return call:forward()
    end,
  })
  moth.with(counter, fn, ...)
  return counter.count
end

describe("a nested tensor", function()
  for _, group in ipairs({ { PROGRAMS, { 3, 0, 1, 2, 0 } }, { FILLED, { 3, 1, 2 } } }) do
    for name, program in pairs(group[1]) do
      it("gives each row's result and gradient: " .. name, function()
        moth.seed(1)
        moth.scope(check_program, program, group[2])
      end)
    end
  end

  it("does so for random lengths, no elements at all, and lengths too uneven to pad together", function()
    for seed = 1, tonumber(os.getenv("MOTH_SEEDS")) or 1 do
      moth.seed(seed)
      local lengths = moth.randint(0, 5, { 1 + seed % 4 }):totable()
      for _, program in pairs(PROGRAMS) do
        moth.scope(check_program, program, lengths)
        if seed == 1 then moth.scope(check_program, program, { 0 }) end
      end
    end
    local uneven = moth.randint(1, 2, { 20 }):totable()
    uneven[7], uneven[13] = 230, 9
    for _, program in ipairs({ FILLED.max, PROGRAMS.softmax, PROGRAMS.plain_queries, PROGRAMS.matmul_over_ragged }) do
      moth.scope(check_program, program, uneven)
    end
  end)

  it("gives the same under vmap, grad and jvp", function()
    local x, factors = ragged({ 2, 3, 1 }, 2, 4), T({ 0.5, -1 }, F64)
    for _, programs in ipairs({ PROGRAMS, FILLED }) do
      for name, program in pairs(programs) do
        local function loss(factor) return (program(x * factor):to("float64") + factor):sin():sum() end
        local ok, message = pcall(moth.scope, function()
          local leaves = factors:clone():requires_grad_()
          local losses = moth.stack({ loss(leaves[1]), loss(leaves[2]) })
          losses:sum():backward()
          close({ leaves.grad, losses }, { moth.vmap(moth.grad(loss))(factors), moth.vmap(loss)(factors) })
          close(leaves.grad[1], select(2, moth.jvp(loss, factors[1], T(1, F64))))
        end)
        assert(ok, name .. ": " .. tostring(message))
      end
    end
  end)

  it("calls as many kernels for 300 rows as for 3, forward and backward", function()
    local many = {}
    for i = 1, 300 do
      many[i] = 1 + i % 3
    end
    local function step(program, x)
      local loss = program(x):sum()
      if loss:requires_grad() then loss:backward() end
    end
    for _, programs in ipairs({ PROGRAMS, FILLED }) do
      for name, program in pairs(programs) do
        local function count(lengths) return count_kernels(step, program, ragged(lengths, 2, 4):requires_grad_()) end
        assert.equal(moth.scope(count, { 1, 2, 3 }), moth.scope(count, many), name)
      end
    end
    local x = ragged(many, 4)
    assert.same({ 1, 1 }, { count_kernels(moth.linear, x, WEIGHT, BIAS), count_kernels(moth.add, x, x) })
    assert.equal(1, count_kernels(moth.layer_norm, x, { 4 }))
  end)

  it("needs memory for its elements, not for its rows times the longest", function()
    local lengths = { 20000 }
    for i = 2, 2000 do
      lengths[i] = 1
    end
    local x = nested:from_packed(moth.ones({ 21999 }), lengths)
    collectgarbage()
    moth.configure({ max_bytes = moth.memory().bytes + 2 ^ 23 })
    finally(function() moth.configure({ max_bytes = 0 }) end)
    close(lengths, x:sum(2))
    close(2000, x:softmax(2):sum())
    local shapes = {}
    local function note(_, call)
      shapes[#shapes + 1] = call.op.name == "sum" and call[1]:shape() or nil
      return call:forward()
    end
    moth.with(moth.wrapper({ name = "kernels", below = "autograd", fallback = note }), moth.sum, x, 2)
    assert.same({ { 1, 20000 }, { 1999, 1 } }, shapes)
  end)

  it("has a shape that ops take, but that no arithmetic does", function()
    local x = ragged({ 2, 0, 3 }, 4)
    raises(function() return x:shape()[2] * 4 end, "arithmetic")
    raises(function() return x:shape()[2] < 4 end, "compare")
    raises(function() moth.zeros(x:shape()) end, "zeros")
    close(x:values(), x:view(x:shape()):values())
  end)

  it("describes itself", function()
    local x = ragged({ 2, 0, 3 }, 4)
    assert.same({ { 3, "ragged", 4 }, 3, 20, 3, 4 }, { x:shape(), x:ndim(), x:numel(), x:size(1), x:size(-1) })
    close({ { 2, 0, 3 }, { 0, 2, 2, 5 } }, { x:lengths(), x:offsets() })
    assert.same({ 5, 4 }, x:values():shape())
    assert.same({ true, false }, { x:is_contiguous(), x:transpose(2, 3):is_contiguous() })
    raises(function() x:size(-2) end, "nested_spec.lua", "size: dimension 2 is ragged")
    raises(function() x:size(4) end, "no dimension 4 in 3x(ragged)x4")
    assert.same({ { 1 }, {}, { 2, 3, 4 } }, example():totable())
  end)

  it("has a ragged size that only a shape accepts", function()
    local x = ragged({ 2, 0, 3 }, 4)
    assert.same(x:shape(), x:view(x:shape()):shape())
    raises(function() moth.ones({ 3 }):pad({ 0, x:shape()[2] }) end, "pad", "a list with a string in it")
    raises(function() moth.ones({ 3 }):roll({ x:shape()[2] }) end, "roll", "a list with a string in it")
  end)

  it("pads, and comes back from padding", function()
    close({ { 1, 9, 9 }, { 9, 9, 9 }, { 2, 3, 4 } }, example():to_padded(9))
    close({ { 1, 0, 0, 0 }, { 0, 0, 0, 0 }, { 2, 3, 4, 0 }, { 0, 0, 0, 0 } }, example():to_padded(nil, { 4, 4 }))
    close({ false, true, true }, example():gt(1):to_padded(true)[1])
    assert.is_true(example():equal(nested:from_padded(example():to_padded(9, { 3, 5 }), ints({ 1, 0, 3 }))))
    local x = ragged({ 2, 1 }, 3)
    close(x:to_padded():transpose(2, 3), x:transpose(2, 3):to_padded())
    assert.is_true(x:transpose(2, 3):to_padded():is_contiguous())
    local padded = moth.ones({ 2, 3 }):requires_grad_()
    nested:from_padded(padded, { 2, 1 }):to_padded(5):square():sum():backward()
    close({ { 2, 2, 0 }, { 2, 0, 0 } }, padded.grad)
    assert.same({ 0, 0, 2 }, nested:from_packed(moth.zeros({ 0, 2 }), {}):softmax(2):to_padded():shape())
    raises(function() return example():to_padded(0, { 3, 2 }) end, "to_padded:", "no smaller than 3x3")
  end)

  it("matches rows of equal lengths however they were made, and no others", function()
    close({ { 2 }, {}, { 4, 6, 8 } }, example() + nested:from_packed(T({ 1, 2, 3, 4 }), { 1, -0, 3 }))
    assert.is_true(example():allclose(example()))
    local other = nested:from_packed(T({ 1, 2, 3, 4 }), { 1, 1, 2 })
    assert.is_false(example():equal(other))
    raises(function() return example() + other end, "nested_spec.lua", "add: row 2 has the lengths 0 and 1")
    raises(function() return example() + other:slice(1, 2) end, "3 and 2 rows")
    raises(function() return example() + example():unsqueeze(3) end, "ragged in the same dimension")
  end)

  it("broadcasts a plain tensor by row, and never along the ragged dimension", function()
    close({ { 11 }, {}, { 32, 33, 34 } }, example() + T({ { 10 }, { 20 }, { 30 } }))
    close({ { 11 }, {}, { 12, 13, 14 } }, T({ { 10 } }) + example())
    raises(function() return example() + T({ 1, 2, 3 }) end, "cannot broadcast 3x(ragged) with 3", "size of 1")
    raises(function() return example() + moth.ones({ 4 }) end, "cannot broadcast")
    raises(function() return example() + moth.ones({ 2, 1 }) end, "cannot broadcast")
    raises(function() return moth.ones({ 1 }):add_(example()) end, "into a plain one")
  end)

  it("reduces over all rows", function()
    local x = example()
    close({ 10, 2.5, 4, 5 / 3, { { 10 } } }, { x:sum(), x:mean({ 1, 2 }), x:argmax(), x:var(), x:sum(nil, true) })
    close({ 1.25, 7.5 }, { x:var(false), x:mse_loss(x * 2) })
    local y = ragged({ 2, 3 }, 4)
    close(y:values():mean(1), y:transpose(2, 3):mean({ 1, 3 }))
    raises(function() return y:sum(1) end, "sum: it is not supported across the rows", "to_padded")
    raises(function() return y:sum(4) end, "dimension 4 is out of range for 3")
    raises(function() return y:sum("C") end, "has no names")
    raises(function() return y:transpose(2, 3):argmax() end, "dimension 2 to be the ragged one")
  end)

  it("treats an empty row as an empty tensor", function()
    close({ { 1, 0, 9 }, { 1, 0 / 0, 3 }, { 1, 1, 24 } }, { example():sum(2), example():mean(2), example():prod(2) })
    raises(function() return example():amax(2) end, "amax: row 2 is empty")
  end)

  it("keeps NaN and infinity within their row", function()
    local x = nested:from({ T({ 0 / 0, 1 }), T({ math.huge }), T({ 1, 2, 3 }) })
    close({ { 0 / 0, math.huge, 6 }, { 0 / 0, math.huge, 3 } }, { x:sum(2), x:amax(2) })
    close({ { 2, 1 }, { 1 }, { 1, 2, 3 } }, x:argsort(2))
    close(T({ 1, 2, 3 }):softmax(1), x:softmax(2)[3])
  end)

  it("accumulates 16-bit floats widely", function()
    local x = nested:from_packed(moth.full({ 3001 }, 100, { dtype = "float16" }), { 3000, 1 })
    assert.same({ { 100, 100 }, "float16" }, { x:mean(2):totable(), x:mean(2):dtype() })
  end)

  it("picks, joins and writes rows", function()
    local x = example()
    close({ { 2, 3, 4 }, { 1 }, { 1 } }, x:index_select(1, ints({ -1, 1, 1 })))
    close({ {}, { 2, 3, 4 }, { 1 } }, moth.cat({ x:slice(1, 2), x:split(1)[1] }))
    assert.equal(0, x:slice(1, 3, 2):size(1))
    x[1] = 7
    x:set(3, 2, 8)
    x:unbind()[3]:narrow(1, 1, 1):zero_()
    close({ { { 7 }, {}, { 0, 8, 4 } }, 8, { 7, 0, 8, 4 } }, { x, x:get(3, 2), x:flatten() })
    raises(function() return x[4] end, "index 4 is out of range for 3 rows")
    raises(function() return x:select(2, 1) end, "select: there is no view along the ragged dimension")
    raises(function() return x:index_select(2, ints({ 1 })) end, "index 1 is out of range for 0 elements in row 2")
  end)

  it("sends gradients to the tensors that it was made from", function()
    local a, b = T({ 1 }):requires_grad_(), T({ 1, 2 }):requires_grad_()
    nested:from({ a, b }):square():mean(2):sum():backward()
    close({ { 2 }, { 1, 2 } }, { a.grad, b.grad })
  end)

  it("goes through modules, scopes and modes", function()
    local nn, log = moth.nn, {}
    local model = nn.Sequential(nn.Embedding(9, 4), nn.LayerNorm(4), nn.Linear(4, 3), nn.GELU(), nn.Dropout(0))
    local ids = nested:from({ ints({ 1, 9 }), ints({ 3, 4, 5 }) })
    local out = moth.scope(moth.with, helpers.spy("spy", log), model, ids)
    assert.same({ "spy:embedding", "spy:layer_norm", "spy:linear", "spy:gelu", "spy:dropout" }, log)
    close(model(ids[2]), out[2])
    nn.CrossEntropyLoss()(out:transpose(2, 3), ids:clamp(1, 3)):backward()
    assert.same({ 9, 4 }, model:parameters()[1].grad:shape())
    collectgarbage()
    local before = moth.memory().tensors
    moth.scope(function() out:detach():softmax(2):sum(2) end)
    assert.is_true(moth.memory().tensors <= before)
    assert.same({ 2, 3 }, out:to("meta"):softmax(2):mean(2):shape())
  end)

  it("takes a library's pointwise and composite ops, and refuses what it has no rule for", function()
    local lib = moth.library("ragged_ops")
    finally(function() lib:close() end)
    lib:def("twice(Tensor x) -> Tensor", { tags = { pointwise = true } })
    lib:impl("twice", "cpu", function(x) return x * 2 end)
    lib:def("centred(Tensor x) -> Tensor")
    lib:impl("centred", function(x) return x - x:mean(2, true) end)
    close({ { 0 }, {}, { -2, 0, 2 } }, moth.ops.ragged_ops.centred(moth.ops.ragged_ops.twice(example())))
    local x = ragged({ 2, 3 }, 4)
    raises(function() return x:tile({ 2 }) end, "tile: it does not support nested tensors", ":unbind()")
    raises(function() return x:roll(1, 2) end, "roll: it is not supported along the ragged")
    raises(function() return x:transpose(2, 3):linear(WEIGHT) end, "across the ragged dimension")
    raises(function() return x:matmul(x:transpose(2, 3)) end, "scaled_dot_product_attention")
    raises(function() return x:view({ 2, -1 }) end, "cannot make 2x(ragged)x4 into {2, -1}")
    raises(function() return x:squeeze() end, "squeeze: the ragged dimension")
    raises(function() return x:transpose(1, 2) end, "must stay its first dimension")
    raises(function() return sdpa(x, x, x, moth.ones({ 3, 3 })) end, "no attn_mask")
  end)

  it("says what is wrong with the parts that it is made from", function()
    raises(function() nested:from({}) end, "nested_spec.lua", "from: needs a list")
    raises(function() nested:from({ T({ 1 }), { 2 } }) end, "nested_spec.lua", "row 2 must be a tensor")
    raises(function() nested:from({ T(1) }) end, "row 1 must have 1 or more dimensions")
    raises(function() nested:from({ example() }) end, "none ragged")
    raises(function() nested:from({ T({ { 1 } }), T({ { 1, 2 } }) }) end, "float32 {1} on cpu", "row 2 of float32 {2}")
    raises(function() nested:from_packed(T({ 1 }), { 2 }) end, "add up to 2")
    raises(function() nested:from_packed(T({ 1 }), { 2, -1 }) end, "nested_spec.lua", "length 2 must be an integer")
    raises(function() nested:from_padded(T({ { 1 } }), { 2 }) end, "do not fit 1x1")
    raises(function() nested:wrap(T({ 1 })) end, "nested:from")
  end)

  it("prints its rows", function()
    assert.equal(
      "nested({tensor({1.}),\n        tensor(shape={0}),\n        tensor({2., 3., 4.})})",
      tostring(example())
    )
    local long = tostring(nested:from_packed(moth.range(1, 11), moth.ones({ 11 })))
    assert.matches("tensor({3}),\n        ... 5 more,\n        tensor({9})", long, 1, true)
  end)
end)
