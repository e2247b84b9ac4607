--- moth.tree, and that everything which takes nested tables agrees with it.
local helpers = require("spec.support.helpers")
local moth = require("moth")

local close, raises, T, tree = helpers.close, helpers.raises, moth.tensor, moth.tree

local function nested(value, depth) return depth == 0 and value or { nested(value, depth - 1) } end

local function bottom(value) return value.label and value or bottom(value[1]) end

describe("moth.tree", function()
  it("lists the tensors in the order of their keys, and keeps all else", function()
    local object = setmetatable({ T(9) }, {})
    local value = { T(1), { T(2) }, [10] = T(3), z = T(5), a = { T(4), "s", 7, false }, object = object }
    local leaves, structure = tree.flatten(value)
    close({ 1, 2, 3, 4, 5 }, leaves)
    local built = tree.unflatten(structure, { "a", "b", false, "d", "e" })
    assert.same({ "a", { "b" }, [10] = false, z = "e", a = { "d", "s", 7, false }, object = object }, built)
    assert.equal(object, built.object)
    assert.equal(3, tree.unflatten(select(2, tree.flatten(T(1))), { 3 }))
    assert.is_nil(tree.unflatten(select(2, tree.flatten(nil)), {}))
  end)

  it("maps over several trees, with the other values of the first", function()
    local shared = { T(1) }
    local sum = tree.map(moth.add, { shared, shared, name = "a" }, { { T(2) }, { T(3) }, name = "b", extra = 1 })
    close({ { 3 }, { 4 } }, { sum[1], sum[2] })
    assert.same({ "a" }, { sum.name, sum.extra })
  end)

  it("says what is wrong, and where", function()
    local x, cyclic = T(1), { w = {} }
    cyclic.w[1] = cyclic
    local _, structure = tree.flatten({ x, x })
    raises(function() tree.flatten(cyclic) end, "tree_spec.lua", 'contain themselves, as the one at ["w"][1] does')
    raises(function() tree.map(moth.add, { x }, { x, cyclic }) end, "tree.map: tables may not contain themselves")
    raises(function() tree.unflatten(structure, { x }) end, "has 2 leaves, got 1")
    raises(function() tree.unflatten(structure, { x, x, x }) end, "has 2 leaves, got 3")
    raises(function() tree.unflatten(structure, { nil, x }) end, "leaf 1 is nil")
    raises(function() tree.unflatten({ x, x }, structure) end, "the structure must be from tree.flatten")
    raises(function() tree.unflatten(structure, x) end, "the leaves must be a list")
    raises(function() tree.map({ x }, moth.neg) end, "the first argument must be a function")
    raises(function() tree.map(moth.add, { w = x }, { v = x }) end, 'tree2["w"] must be a tensor, got nil')
    raises(function() tree.map(moth.add, { { x } }, { x }) end, "tree2[1] must be a table, got a tensor")
    raises(function() tree.map(moth.add, { x }, { x }, { x, { x } }) end, "tree3[2] must be free of tensors")
    raises(function() moth.vmap(moth.neg, { cyclic }) end, "in_dims may not contain themselves")
    raises(function() moth.testing.assert_close(cyclic, cyclic) end, "contain themselves")
  end)

  it("is what map and the transforms see, at any depth", function()
    local function deep(t) return nested({ t, label = "kept", count = 2 }, 300) end
    local function triple(value) return deep(bottom(value)[1] * 3) end
    local function loss(value) return bottom(triple(value))[1]:sum() end
    local x, compiled, path = deep(T({ 1, 2 })), moth.compile(triple), os.tmpname()
    moth.save(path .. ".mothgraph", moth.trace(triple, x))
    for _, result in ipairs({
      moth.map(x, function(t) return t * 3 end),
      tree.map(function(t) return t * 3 end, x),
      tree.map(moth.mul, moth.grad(loss)(x), x),
      select(2, moth.jvp(triple, { x }, { x })),
      moth.vmap(triple)(x),
      moth.vmap(triple, { nested(1, 200) })(x),
      compiled(x),
      compiled(x),
      moth.load(path .. ".mothgraph")(x),
    }) do
      moth.testing.assert_close(result, deep(T({ 3, 6 })))
    end
    assert.is_true(moth.testing.gradcheck(triple, { x }))
    local graph = moth.trace(function() return nested(T(1), 1001) end)
    raises(function() moth.save(path .. ".mothgraph", graph) end, "more than 1000 deep")
    os.remove(path .. ".mothgraph")
    os.remove(path)
  end)

  it("gives no derivative by what is not a tensor", function()
    close({ 2, 6 }, { moth.jvp(moth.mul, { T(1), 2 }, { T(3) }) })
    raises(function() moth.jvp(moth.mul, { T(1), 2 }, { T(3), 1 }) end, "a tangent for primals[2]")
    raises(function() moth.grad(moth.sum)({ 1, 2 }) end, "must be a tensor or a plain table of them")
    raises(function() moth.grad(moth.sum)({ moth.nn.ReLU() }) end, "nn.functional_call")
    assert.same({}, moth.grad(function() return T(1) end)({}))
  end)
end)
