local helpers = require("spec.support.helpers")
local moth = require("moth")
local named = require("moth.wrappers.named")

local T, close, raises, ints = moth.tensor, helpers.close, helpers.raises, helpers.ints

local SIZES = { N = 2, C = 3, H = 4, W = 5, O = 6, one = 1 }

--- A random tensor with these names; a number is the size of a dimension that has none.
local function R(...)
  local shape, names = {}, {}
  for i, name in ipairs({ ... }) do
    shape[i], names[i] = SIZES[name] or name, SIZES[name] and name or false
  end
  return named:wrap(moth.rand(shape), { names = names })
end

local function check(names, t)
  assert.same(names, t.names)
  assert.equal(#names, t:ndim())
  for dim, name in ipairs(names) do
    assert.equal(name and SIZES[name] or t:size(dim), t:size(dim))
  end
end

describe("a named tensor", function()
  local x = R("N", "C", "H")

  it("unifies names from the right in pointwise ops", function()
    check({ "N", "C", "H" }, moth.where(x:gt(0.5), 1 - x, moth.ones({ 4 })))
    check({ "N", "C" }, R("N", 3) * R("C"))
    check({ false, "C" }, R("C") + moth.ones({ 2, 1 }))
    check({ "N", "C" }, R("N", 3):max(R("C")))
    raises(
      function() return x + R("W") end,
      "named_spec.lua",
      'add: the names {"N", "C", "H"} and {"W"}',
      '"H" meets "W"'
    )
    raises(function() return R("N", 2) + R("N") end, '"N" is at different places')
    raises(function() return x:allclose(x:rename({ N = "B" })) end, '"N" meets "B"')
  end)

  it("checks names before it writes, and takes those of what is written", function()
    local target = R("N", 3)
    assert.equal(target, target:add_(R("C")))
    check({ "N", "C" }, target)
    local before = target:clone()
    raises(function() target:copy_(R("C"):rename({ "D" })) end, "copy_:")
    assert.is_true(before:equal(target))
    assert.is_nil(moth.ones({ 3 }):add_(R("C")).names)
  end)

  it("takes names for dimensions", function()
    close(x.inner:sum({ 1, 3 }), x:sum({ "N", -1 }))
    close(x.inner:softmax(2), x:softmax("C"))
    close(x.inner:var(3), x:var({ dim = "H" }))
    close(x.inner:permute({ 3, 1, 2 }), x:permute({ "H", "N", "C" }))
    assert.same({ 3, 4 }, { x:size("C"), x:size(-1) })
    raises(function() return x:sum("W") end, 'sum: there is no dimension "W" among {"N", "C", "H"}')
    raises(function() x:size("W") end, "named_spec.lua", 'size: there is no dimension "W"')
  end)

  it("loses the names that a reduction takes", function()
    check({ "N", "H" }, x:mean("C"))
    check({}, x:sum())
    check({}, x:std(false))
    check({ "C" }, x:norm(2, { -1, 1 }))
    assert.same({ "N", "C", "H" }, x:amax("C", true).names)
    local values, indices = x:max("H")
    check({ "N", "C" }, values)
    check({ "N", "C" }, indices)
    check({}, R():sum(1))
  end)

  it("moves names with views", function()
    check({ "H", "C", "N" }, x:transpose("N", -1))
    check({ "C", "N" }, R("N", "C"):t())
    check({ "C", "H" }, x[2])
    check({ "N", "H" }, x:unbind("C")[3])
    check({ "N", false, "C", "H" }, x:unsqueeze(2))
    check({ "N", "C", "H", false }, x:unsqueeze(-1))
    check({ "N", "C" }, R("N", "one", "C", 1):squeeze())
    check({ "N", false }, R("N", "one", 1):squeeze("one"))
    check({ false, "N", "C", "H" }, x:expand({ 7, -1, -1, -1 }))
    check({ "C", false }, x:diagonal(0, "N", "H"))
    check({ "N", false }, x:flatten("C", "H"))
    check({ "N", "C", "H" }, x:view({ 2, 3, -1 }))
    check({ "N", false, false, "C" }, R("N", 4, "C"):reshape({ 2, 2, 2, 3 }))
    assert.same({ x.names, x.names }, { x:narrow("H", 2, 2).names, x:chunk(2, "N")[2].names })
    raises(function() return x:view({ 2, 12 }) end, "view: it does not support names", '"C"', ":rename()")
  end)

  it("checks names in cat, stack and the index ops", function()
    assert.same({ "N", "C" }, moth.cat({ R(2, "C"), moth.ones({ 2, 3 }), R("N", 3) }, "N").names)
    check({ "N", false, "C" }, moth.stack({ R("N", 3), R(2, "C") }, 2))
    raises(function() return moth.cat({ R("N", "C"), R("H", "C") }) end, "cat: the names", '"N" meets "H"')
    close(x:amax("C", true), x:gather("C", x:argmax("C", true)))
    check({}, R("C"):gather("C", ints(2)))
    assert.same(x.names, x:index_select("H", ints({ 1 })).names)
    raises(function() return x:gather("C", x:argmax("C", true):rename({ N = "B" })) end, '"N" meets "B"')
  end)

  it("names products", function()
    check({ "N", "C", "W" }, x:matmul(R("H", "W")))
    check({ "N", "C" }, x:matmul(R("H")))
    check({ "N", "H" }, R("C"):matmul(x))
    check({ "N", "C", false }, x:matmul(moth.ones({ 4, 7 })))
    check({}, R("C"):dot(R("C")))
    check({ "C", "H" }, R("C"):outer(R("H")))
    check({ "N", "C", "O" }, x:linear(R("O", "H"), R("O")))
    check({ "N", "C", "O" }, moth.scaled_dot_product_attention(x, R("N", "W", "H"), R("N", "W", "O")))
    raises(function() return x:matmul(R("N", "H", "W"):rename({ N = "B" })) end, '"N" meets "B"')
    raises(function() return x:matmul(x:transpose("C", "H")) end, 'the name "C" twice')
  end)

  it("aligns by name", function()
    check({ "H", "N", "C" }, x:align_to({ "H", "..." }))
    check({ "C", "one", "H", "N" }, x:align_to({ "C", "one", "H", "N" }))
    check({ "one", false, "N" }, R("N", 3):align_to({ "one", "...", "N" }))
    close(x.inner:transpose(1, 3), x:align_to({ "H", "C", "N" }))
    assert.same({ 1, 3, 1 }, R("C"):align_as(x):shape())
    raises(function() x:align_to({ "N", "C" }) end, "named_spec.lua", "align_to:", "leaves out dimension 3")
    raises(function() x:align_to({ "N", "N", "..." }) end, "stands twice")
    raises(function() x:align_as(x.inner) end, "must have names")
  end)

  it("is renamed, refined, flattened and unflattened", function()
    assert.same({ "C", "N", false }, x:rename({ N = "C", C = "N", H = false }).names)
    assert.same({ "N", "C", "Z" }, x:rename({ "...", "Z" }).names)
    assert.equal(x.inner, x:rename())
    check({ "N", false, "H" }, R("N", 3, 4):refine_names({ "...", "H" }))
    local flat = x:flatten({ "C", "H" }, "F")
    assert.same({ { "N", "F" }, { 2, 12 } }, { flat.names, flat:shape() })
    assert.is_true(x:equal(flat:unflatten("F", { { "C", 3 }, { "H", -1 } })))
    raises(function() x:rename({ W = "Z" }) end, "named_spec.lua", 'rename: there is no dimension "W"')
    raises(function() x:refine_names({ "B", "..." }) end, 'would change "N"')
    raises(function() x:flatten({ "N", "H" }, "F") end, "do not follow each other")
    raises(function() flat:unflatten("F", { 3, 4 }) end, "list of names and sizes")
  end)

  it("checks the names that it is given, and keeps a copy", function()
    local function wrap(names) named:wrap(moth.ones({ 1, 1 }), { names = names }) end
    raises(function() wrap({ "A" }) end, "named_spec.lua", "wrap: needs a name for each of 2 dimensions")
    raises(function() wrap({ "A", "A" }) end, '"A" stands twice')
    raises(function() wrap({ "A", 2 }) end, "name 2 must be a string")
    raises(function() wrap("AB") end, "must be a list")
    raises(function() named:wrap(x, { name = { "A" } }) end, "the only field is names")
    local names = { "A" }
    local t = named:wrap(T({ 1 }), { names = names })
    names[1], (t + 1).names[1] = "B", "C"
    assert.same({ "A" }, t.names)
    assert.equal(x.inner, named:wrap(x, { names = { "A", "B", "C" } }).inner)
  end)

  it("says that an op without a rule does not support names, and how to drop them", function()
    local lib = moth.library("naming")
    finally(function() lib:close() end)
    for name, tags in pairs({ odd = {}, twice = { pointwise = true } }) do
      lib:def(name .. "(Tensor x) -> Tensor", { tags = tags })
      lib:impl(name, "cpu", function(t) return t * 2 end)
    end
    lib:def("total(Tensor x, dim along) -> Tensor")
    lib:impl("total", function(t, along) return t:sum(along) end)
    check({ "N", "H" }, moth.ops.naming.total(moth.ops.naming.twice(x), "C"))
    raises(function() moth.ops.naming.odd(x) end, "naming::odd: it does not support names", ":rename()")
    raises(function() x:nonzero() end, "nonzero: it does not support names")
    close({ { 1 } }, named:wrap(T({ 5 })):nonzero())
  end)

  it("trains modules, in scopes and under modes", function()
    local nn, log = moth.nn, {}
    local model =
      nn.Sequential(nn.Conv2d(3, 2, 1), nn.BatchNorm2d(2), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8, 6))
    model[6].weight = nn.Parameter(named:wrap(model[6].weight:detach(), { names = { "O", false } }))
    local optimizer, images, labels = moth.optim.Adam(model:parameters()), R("N", "C", "H", "W"), ints({ 1, 6 })
    local function step()
      optimizer:zero_grad()
      local scores = model(images)
      check({ "N", "O" }, scores)
      local loss = scores:cross_entropy(labels)
      loss:backward()
      optimizer:step()
      return loss
    end
    local first = moth.scope(step)
    assert.is_true(moth.with(helpers.spy("spy", log), moth.scope, step):item() < first:item())
    assert.equal("spy:conv2d", log[1])
    check({ "N", false }, moth.embedding(named:wrap(labels, { names = { "N" } }), moth.ones({ 6, 2 })))
  end)

  it(
    "prints with its names",
    function()
      assert.equal(
        'named(tensor({{1.}}), names={"N", false})',
        tostring(named:wrap(T({ { 1 } }), { names = { "N", false } }))
      )
    end
  )
end)
