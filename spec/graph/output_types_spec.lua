local form = require("moth.graph.form")
local moth = require("moth")
local native_graph = require("moth.graph.native_graph")
local support = require("spec.io.files.support")

local function dynamic(shape, names) return moth.dynamic(moth.ones(shape), names) end

describe("the outputs in a graph file", function()
  local folder, path
  before_each(function()
    folder = support.make_folder()
    path = folder .. "g.mothgraph"
  end)
  after_each(function() support.remove_folder(folder) end)

  --- What the file of a graph says of its outputs, with ? for a size that varies.
  local function saved_types(graph)
    moth.save(path, graph)
    local texts = {}
    for i, each in ipairs(native_graph.read(path, true).output_types) do
      texts[i] = form.type_of(each)
    end
    return table.concat(texts, " ")
  end

  local function expect(wanted, fn, ...)
    assert.equal(wanted, saved_types(moth.trace(fn, ...)))
    assert.equal(wanted, saved_types(moth.load(path)))
  end

  it("have dtypes and shapes", function()
    local function fn(x, k) return x:t(), x:argmax(), k * 2, "text" end
    expect("float32[3,2] int64[] number number", fn, moth.ones({ 2, 3 }), 1)
  end)

  it("have the names of the inputs' dimensions, also where the examples have one size", function()
    local function fn(x) return x:permute({ 3, 2, 1 }), x:sum(2), x:reshape({ x:size(1), -1, 1 }):reshape(x:shape()) end
    for size = 1, 2 do
      local wanted = ("float32[%d,time,batch] float32[batch,%d] float32[batch,time,%d]"):format(size, size, size)
      expect(wanted, fn, dynamic({ size, size, size }, { "batch", "time" }))
    end
  end)

  it("vary where they only happen to equal an input's size", function()
    local function fn(x, y)
      local n = x:size(1)
      return x:slice(1, 1, 100000), x:slice(1, 1, 1), moth.ones({ n - n % 2 }), moth.cat({ x, y }), x:flatten()
    end
    local x, y = dynamic({ 4, 1 }, { "n" }), dynamic({ 0, 1 }, { "m" })
    expect("float32[?,1] float32[?,1] float32[?] float32[?,1] float32[n]", fn, x, y)
  end)

  it("follow a scan, a gradient and a convolution", function()
    local function fn(start, pushes, images)
      local last, rows = moth.scan(
        function(c, push) return c + push, c:unsqueeze(2):expand({ c:size(1), 2 }) end,
        start,
        pushes
      )
      local slope = moth.grad(function(v) return v:sin():slice(1, 1, 1):mul_(2):sum() end)(start)
      local kernel = moth.ones({ 4, 1, 3, 3 })
      return last, rows, slope, moth.conv2d(images, kernel, nil, { padding = 1 }), moth.conv2d(images, kernel)
    end
    local wanted = "float32[n] float32[steps,n,2] float32[n] float32[n,4,8,width] float32[n,4,6,?]"
    local images = dynamic({ 3, 1, 8, 8 }, { "n", [4] = "width" })
    expect(wanted, fn, dynamic({ 3 }, { "n" }), dynamic({ 5, 3 }, { "steps", "n" }), images)
  end)

  it("keep a dtype that a number input decides", function()
    local x = moth.dynamic(moth.range(1, 3), { "n" })
    expect("int64[n] float32[n]", function(t, a, b) return t * a, t * b end, x, 2, 0.5)
  end)

  it("vary if a guard lets no other size be tried", function()
    expect("float32[?]", function(x) return x:unbind(1)[1] end, dynamic({ 2, 3 }, { "n" }))
  end)

  it("are described once a file of an earlier version is saved again", function()
    assert.equal("float32[1] bool[2] number", saved_types(moth.load(support.sample("version_1.mothgraph"))))
    assert.equal("float32[agents] float32[steps]", saved_types(moth.load(support.sample("version_2.mothgraph"))))
  end)
end)
