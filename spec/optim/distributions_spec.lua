local helpers = require("spec.support.helpers")
local json = require("dkjson")
local moth = require("moth")

local close, raises, D, INF = helpers.close, helpers.raises, moth.distributions, math.huge

local function leaf(list) return moth.tensor(list, { dtype = "float64" }):requires_grad_() end

describe("a distribution has PyTorch's log_prob, entropy, divergence, gradients and fields:", function()
  for line in io.lines("spec/support/recorded/distributions.jsonl") do
    local case = json.decode(line)
    it(case.class .. " " .. line:match('"arguments":(.*),"value"'), function()
      local leaves = { {}, {} }
      for i, arguments in ipairs(case.arguments) do
        for name, list in pairs(arguments) do
          leaves[i][name] = leaf(list)
        end
      end
      local p, q = D[case.class](leaves[1]), D[case.class](leaves[2])
      local results = { p:log_prob(leaf(case.value):detach()), p:entropy(), D.kl_divergence(p, q) }
      close(case.results, results, 1e-7)
      moth.sum(results[1]:sin():sum() + results[2]:sin():sum() + results[3]:sin():sum()):backward()
      close(case.gradients, moth.map(leaves, function(t) return t.grad end), 1e-7)
      for name, expected in pairs(case.fields) do
        close(expected, p[name], 1e-7)
      end
    end)
  end
end)

describe("a distribution", function()
  before_each(function() moth.seed(1) end)

  it("draws samples of its mean and spread, in the shape that is asked for", function()
    local pair = moth.tensor({ 0.2, 0.7 })
    local all = { D.Normal(pair, 0.5), D.Uniform(-1, pair), D.Bernoulli(pair), D.Bernoulli({ logits = pair }) }
    for _, p in ipairs(all) do
      local samples = p:sample({ 100, 100 })
      assert.same({ { 100, 100, 2 }, { 2 }, { 0, 2 } }, { samples:shape(), p:sample():shape(), p:sample(0):shape() })
      close({ p.mean, p.stddev }, { samples:mean({ 1, 2 }), samples:std({ 1, 2 }) }, 0.02)
      assert.is_true(
        p:sample(9, { generator = moth.generator(3) }):equal(p:sample(9, { generator = moth.generator(3) }))
      )
    end
    local p = D.Categorical(moth.tensor({ { { 1, 0, 3 } }, { { 0, 1, 1 } } }))
    close(p.probs, p:sample({ 100, 100 }):one_hot(3):to("float32"):mean({ 1, 2 }), 0.02)
    assert.same({ { 2, 1 }, { 0, 2, 1 } }, { p:sample({ generator = moth.generator(3) }):shape(), p:sample(0):shape() })
    assert.equal(2, D.Categorical(moth.tensor({ 0, 1 })):sample():item())
    assert.same({ 0 }, D.Categorical(moth.ones({ 0, 3 })):sample():shape())
    local narrow = D.Uniform(moth.ones({}, { dtype = "bfloat16" }), 2)
    assert.is_true(narrow:log_prob(narrow:sample(2000)):eq(0):all():item())
  end)

  it("passes gradients through rsample, and none through sample", function()
    local a, b = leaf(1), leaf(3)
    local drawn = D.Normal(a, b):rsample(4)
    drawn:sum():backward()
    close({ 4, (drawn - 1):sum() / 3 }, { a.grad, b.grad })
    a.grad, b.grad, drawn = nil, nil, D.Uniform(a, b):rsample()
    drawn:backward()
    close({ (3 - drawn) / 2, (drawn - 1) / 2 }, { a.grad, b.grad })
    assert.is_false(D.Normal(a, b):sample():requires_grad())
  end)

  it("is right at outcomes that cannot happen, with finite gradients", function()
    for name, list in pairs({ logits = { 0, -INF, 0 }, probs = { 0.5, 0, 0.5 } }) do
      local given = leaf(list)
      local p, even = D.Categorical({ [name] = given }), D.Categorical(leaf({ 1, 1, 1 }))
      local results = { p:log_prob(1), p:entropy(), D.kl_divergence(p, even), D.kl_divergence(p, p) }
      close({ -math.log(2), math.log(2), math.log(1.5), 0 }, results)
      close({ -INF, INF }, { p:log_prob(2), D.kl_divergence(even, p) })
      moth.stack(results):sum():backward()
      close(name == "logits" and { 0.5, 0, -0.5 } or { 1, given.grad:get(2), -1 }, given.grad)
      assert.is_true(given.grad:isfinite():all():item())
    end
    for name, list in pairs({ logits = { -INF, INF }, probs = { 0, 1 } }) do
      local given = leaf(list)
      local p, even = D.Bernoulli({ [name] = given }), D.Bernoulli(leaf(0.5))
      local results =
        { p:log_prob(p:sample()), p:entropy(), D.kl_divergence(p, p), D.kl_divergence(p, even) - math.log(2) }
      close(moth.zeros({ 4, 2 }), moth.stack(results))
      close({ { -INF, 0 }, { INF, INF }, { -INF, INF } }, { p:log_prob(1), D.kl_divergence(even, p), p.logits })
      moth.stack(results):sum():backward()
      assert.is_true(given.grad:isfinite():all():item())
    end
    close({ -INF, 0, -INF }, D.Uniform(0, 1):log_prob(moth.tensor({ -1, 0, 1 })))
    close(INF, D.kl_divergence(D.Uniform(0, 2), D.Uniform(0, 1)))
  end)

  it("outlives the scopes that use it, and works compiled, traced and under vmap", function()
    local logits = moth.randn({ 2000, 3 })
    local p = moth.scope(D.Categorical, { logits = logits })
    local function surprise(own)
      local q, normal = D.Categorical({ logits = own }), D.Normal(own, 2)
      return q:entropy() - q:log_prob(2) + normal:log_prob(0):sum(-1) + D.Bernoulli({ logits = own }):entropy():sum(-1)
    end
    close(moth.scope(p.entropy, p), moth.scope(p.entropy, p), 0)
    local traced = moth.trace(surprise, moth.dynamic(moth.zeros({ 5, 3 }), { "rows" }))
    for _, transformed in ipairs({ moth.compile(surprise), traced, moth.vmap(surprise) }) do
      assert.is_true(transformed(logits):allclose(surprise(logits)))
    end
    local drawn = moth.vmap(function(own) return D.Categorical(own):sample() end)(moth.eye(3))
    assert.same({ 1, 2, 3 }, drawn:totable())
  end)

  it("refuses bad parameters and values, unless it is told not to check them", function()
    local pair = moth.tensor({ 1, 2 })
    raises(function() D.Normal(0, 0) end, "distributions_spec.lua", "Normal: scale must be above 0")
    raises(function() D.Normal(0 / 0, 1) end, "loc must not be NaN")
    raises(function() D.Normal(0) end, "scale must be a tensor or a number")
    raises(function() D.Normal(helpers.ints({ 1 }), 1) end, "float dtype")
    raises(function() D.Uniform(1, 1) end, "low must be below high")
    raises(function() D.Bernoulli(pair) end, "probs must be from 0 to 1")
    raises(function() D.Bernoulli(0.5):log_prob(0.5) end, "0 or 1")
    raises(function() D.Categorical({ probs = pair, logits = pair }) end, "either probs or logits")
    raises(function() D.Categorical(pair * 0) end, "no row may be all 0")
    raises(function() D.Categorical(-pair) end, "not negative")
    raises(function() D.Categorical({ logits = pair - INF }) end, "all -inf")
    raises(function() D.Categorical(1) end, "a last dimension")
    for _, value in ipairs({ 0, -1, 3, 1.5 }) do
      raises(function() D.Categorical(pair):log_prob(value) end, "count from 1")
    end
    raises(function() D.kl_divergence(D.Normal(0, 1), D.Uniform(0, 1)) end, "a Normal too")
    raises(function() D.kl_divergence(D.Categorical(pair), D.Categorical(moth.ones({ 1 }))) end, "2 categories")
    close(math.log(0.5), D.Bernoulli(0.5, { validate_args = false }):log_prob(0.3))
  end)
end)

describe("a distribution", function()
  it("follows a parameter that is broadcast or promoted, through an optimizer's steps", function()
    for _, scale in ipairs({ 1, moth.ones({ 2, 1 }), moth.ones({}, { dtype = "float64" }) }) do
      local mean = moth.zeros({ 2 }):requires_grad_()
      local normal, optimizer = D.Normal(mean, scale), moth.optim.SGD({ mean }, { lr = 0.5 })
      for _ = 1, 60 do
        optimizer:zero_grad()
        normal:log_prob(3):mean():neg():backward()
        optimizer:step()
      end
      close({ 3, 3 }, mean:detach(), 1e-4)
    end
  end)

  it("takes its sample's shape by name, and refuses other names", function()
    local normal = D.Normal(moth.zeros({ 3 }), 1)
    assert.same({ 5, 3 }, normal:sample({ sample_shape = { 5 } }):shape())
    raises(function() normal:sample({ size = { 5 } }) end, "size")
    raises(function() normal.sample({ 5 }) end, "colon")
    raises(function() normal.entropy() end, "colon")
    raises(function() D.Categorical({ 0.2, 0.8 }) end, "probs must be a tensor")
  end)
end)
