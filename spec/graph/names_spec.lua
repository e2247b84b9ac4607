local moth = require("moth")

describe("the names of a graph", function()
  local x = moth.ones({ 2 })
  local function names_for(...)
    return moth.trace(function() end, ...).input_names
  end

  it("come from keys, or else from positions", function()
    assert.same({ "input1", "input2" }, names_for(x, "fixed", nil, 2))
    assert.same({ "obs", "state.x", "input3" }, names_for({ obs = x, state = { x = x } }, x))
    assert.same({ "input1", "2.w", "layers.1" }, names_for({ x, { w = x }, layers = { x } }))
    assert.same({ "input1", "input2", "input3" }, names_for({ [""] = x, ["a\0b"] = x }, { [true] = x }))
    local graph = moth.trace(function(t) return t, { value = t:sum(), done = true } end, x)
    assert.same({ "output1", "done", "value" }, graph.output_names)
  end)

  it("are unique", function()
    assert.same({ "x", "x_3", "x_3_3" }, names_for({ x = x, x_3 = x }, { x = x }))
    assert.same({ "input2", "input2_2" }, names_for({ input2 = x }, x))
  end)

  it("can be replaced, and then survive each change and a file", function()
    local graph = moth.trace(function(given, k) return given.a:relu() * k, 7 end, { a = x }, 2)
    local named = graph:named({ "größe", 'the "k"' }):named(nil, { "y", "seven" })
    assert.same({ { "a", "input2" }, { "output1", "output2" } }, { graph.input_names, graph.output_names })
    local path = os.tmpname()
    finally(function()
      os.remove(path)
      os.remove(path .. ".mothgraph")
    end)
    moth.save(path .. ".mothgraph", named)
    local loaded = moth.load(path .. ".mothgraph")
    for _, each in ipairs({ named, named:optimize(), named:rewrite(function() end), loaded }) do
      assert.same({ { "größe", 'the "k"' }, { "y", "seven" } }, { each.input_names, each.output_names })
      assert.same({ 3, 3 }, each({ a = x }, 3):totable())
    end
  end)

  it("must be as many as there are values, and different texts", function()
    local graph = moth.trace(moth.add, x, x)
    assert.error_matches(function() graph:named({ "a" }) end, "the input names must be a list of 2")
    assert.error_matches(function() graph:named(nil, "y") end, "the output names must be a list of 1")
    assert.error_matches(function() graph:named({ "a", 2 }) end, "the name of input 2 must be text")
    assert.error_matches(function() graph:named({ "a", "a" }) end, "inputs 1 and 2 are both named 'a'")
  end)
end)
