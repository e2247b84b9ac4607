--- The rules and tags by which a library's op works under the transforms.
local helpers = require("spec.support.helpers")
local moth = require("moth")
local named = require("moth.wrappers.named")
local nested = require("moth.wrappers.nested")

local close, raises, T = helpers.close, helpers.raises, moth.tensor

describe("a library's op", function()
  local lib, runs
  before_each(function()
    lib, runs = moth.library("ruled"), 0
  end)
  after_each(function() lib:close() end)

  local function define(schema, kernel, tags)
    local name = schema:match("^%w+")
    lib:def(schema, { tags = tags })
    lib:impl(name, "cpu", function(...)
      runs = runs + 1
      return kernel(...)
    end)
    return moth.ops.ruled[name]
  end

  it("runs once under vmap by its rule, which learns which arguments are batched", function()
    local seen
    local f = define(
      "f(Tensor x, Tensor[] more, float k) -> (Tensor, Tensor)",
      function(x, more, k) return x * k, more[1] + more[2] end
    )
    local rule = lib:rule("f", "vmap", function(batched, x, more, k)
      seen = batched
      return f(x, more, k)
    end)
    local function each(x, shared) return f(x, { shared, x }, 2) end
    local x, expected = T({ { 1, 2, 3 } }), { { { 2 }, { 4 }, { 6 } }, { { 11 }, { 12 }, { 13 } } }
    close(expected, { moth.vmap(each, { 2, false })(x, T({ 10 })) })
    assert.same({ { true, { false, true }, false }, 1 }, { seen, runs })
    rule:remove()
    close(expected, { moth.vmap(each, { 2, false })(x, T({ 10 })) })
    assert.equal(4, runs)
  end)

  it("skips its vmap rule where nothing is batched, and has its results checked", function()
    local f = define("f(Tensor x) -> Tensor", moth.neg)
    lib:rule("f", "vmap", function(_, x) return x:sum(1) end)
    close({ 0, 1 }, moth.vmap(function(x) return x + f(T(1)) end)(T({ 1, 2 })))
    raises(function() moth.vmap(f)(moth.ones({ 2, 3 })) end, "ruled::f", "must return the batch of 2 first, got {3}")
  end)

  it("names its result by its rule", function()
    local f = define("f(Tensor x, str last) -> Tensor", function(x) return x:t() end)
    local x = named:wrap(moth.ones({ 2, 3 }), { names = { "N", "C" } })
    raises(function() f(x, "B") end, "does not support names")
    lib:rule("f", named, function(names, _, last) return { names[1][2], last } end)
    assert.same({ "C", "B" }, f(x, "B").names)
    raises(function() f(x, "C") end, "ruled::f", '"C" stands twice')
  end)

  it("takes nested tensors, and a script's wrapper, by their rules", function()
    local f, Own = define("f(Tensor x) -> Tensor", moth.neg), moth.wrapper({ name = "own" })
    lib:rule("f", "nested", function(x) return x:with_inner(f(x:values())) end)
    lib:rule("f", Own, function(x) return Own:wrap(f(x.inner)) end)
    assert.same({ { -1 }, { -2, -3 } }, f(nested:from({ T({ 1 }), T({ 2, 3 }) })):totable())
    close({ -1 }, f(Own:wrap(T({ 1 }))).inner)
  end)

  it("counts its flops by its rule", function()
    local f, flops = define("f(Tensor x, int k) -> Tensor", moth.mul), require("moth.modes.flops")()
    lib:rule("f", "flops", function(out, _, k) return k * out:numel() end)
    moth.with(flops, f, moth.ones({ 5 }), 3)
    assert.same({ ["ruled::f"] = 15 }, flops.by_op)
  end)

  it("takes its defaults from the tag along_dim", function()
    local f = define("f(Tensor x, dim dim) -> Tensor", moth.cumsum, { along_dim = true })
    lib:impl("f", "meta", moth.cumsum)
    local x = T({ { 1, 2 }, { 3, 4 } })
    close({ { 1, 3 }, { 3, 7 } }, moth.vmap(f)(x, 1))
    assert.equal(1, runs)
    assert.same({ "N", "C" }, f(named:wrap(x, { names = { "N", "C" } }), "C").names)
    close({ { { 1, 3 }, { 3, 7 } } }, f(nested:from({ x }), 3))
    raises(function() f(nested:from({ x }), 2) end, "along the ragged dimension")
  end)

  it("is converted by autocast as its tag says", function()
    local low = define("low(Tensor x) -> Tensor", moth.clone, { autocast_low = true })
    local plain, autocast = define("plain(Tensor x) -> Tensor", moth.clone), require("moth.modes.autocast")()
    assert.same(
      { "bfloat16", "float32" },
      { moth.with(autocast, low, T(1)):dtype(), moth.with(autocast, plain, T(1)):dtype() }
    )
  end)

  it("refuses a rule for what is no transform, and one that is no function", function()
    define("f(Tensor x) -> Tensor", moth.neg)
    raises(function() lib:rule("f", "vamp", print) end, "rule: the transform must be", '"vmap"', '"vamp"')
    raises(function() lib:rule("f", "vmap", {}) end, "rule: the last argument must be a function")
    raises(function() lib:rule("g", "vmap", print) end, "rule: there is no op")
  end)
end)

describe("a built-in op", function()
  it("takes a library's rule in place of its own, until that is removed", function()
    local core = moth.library("core", { fragment = true })
    core:rule("neg", "vmap", function(_, x) return x * 7 end)
    local changed = moth.vmap(moth.neg)(T({ 1 }))
    core:close()
    close({ { 7 }, { -1 } }, { changed, moth.vmap(moth.neg)(T({ 1 })) })
  end)
end)
