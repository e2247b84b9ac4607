--- What a model can hold besides plain operators, and what can be wrong with its file. These models are written here.
local helpers = require("spec.support.helpers")
local messages = require("moth.onnx.messages")
local moth = require("moth")
local onnx = require("moth.onnx")
local protobuf = require("moth.onnx.protobuf")

local FLOAT, FLOAT16, UINT4, INT4, INT16, INT64, BOOL, STRING = 1, 10, 21, 22, 5, 7, 9, 8

local function words(text)
  local list = {}
  for word in text:gmatch("%S+") do
    list[#list + 1] = word == "-" and "" or word
  end
  return list
end

local function attribute(name, value)
  if type(value) == "string" then return { name = name, type = 3, s = value } end
  if type(value) == "number" then
    return { name = name, type = value % 1 == 0 and 2 or 1, i = math.floor(value), f = value }
  end
  if value.ref then return { name = name, type = 1, ref_attr_name = value.ref } end
  return { name = name, type = value.node and 5 or 7, g = value.node and value, ints = not value.node and value or nil }
end

--- Such as node("y = Add x x").
local function node(text, attributes)
  local outputs, name, inputs = text:match("^(.*)= (%S+)(.*)$")
  local made = { output = words(outputs), input = words(inputs), attribute = {} }
  made.domain, made.op_type = name:match("^(.-)%.?([^.]*)$")
  for key, value in pairs(attributes or {}) do
    table.insert(made.attribute, attribute(key, value))
  end
  return made
end

--- Such as "x:1:n,3 count:7:", with the number of each one's type, and its shape if that is known.
local function ports(text)
  local list = words(text)
  for i, word in ipairs(list) do
    local name, number, colon, sizes = word:match("^([^:]+):?(%d*)(:?)(.*)$")
    local dims = words(sizes:gsub(",", " "))
    for dim, size in ipairs(dims) do
      dims[dim] = tonumber(size) and { dim_value = tonumber(size) } or { dim_param = size }
    end
    local shape = colon ~= "" and { dim = dims } or nil
    list[i] = { name = name, type = { tensor_type = { elem_type = tonumber(number) or FLOAT, shape = shape } } }
  end
  return list
end

local function graph(inputs, outputs, nodes, initializers)
  return { input = ports(inputs), output = ports(outputs), node = nodes, initializer = initializers }
end

local function constant(name, value, number)
  local t = moth.tensor(value, { dtype = ({ [FLOAT16] = "float16", [INT64] = "int64", [BOOL] = "bool" })[number] })
  return { name = name, dims = t:shape(), data_type = number or FLOAT, raw_data = t }
end

local function bytes_of(main, more)
  local model, pieces = more or {}, {}
  model.ir_version, model.graph, model.opset_import = 10, main, model.opset_import or { { version = 21 } }
  local function write(bytes, count) pieces[#pieces + 1] = count and require("ffi").string(bytes, count) or bytes end
  protobuf.write({ write = write }, messages.Model, model)
  return table.concat(pieces)
end

local function model_of(...) return moth.decode(bytes_of(...)) end

local function refuses(text, fn, ...)
  local args = { ... }
  helpers.raises(function() fn(unpack(args)) end, text)
end

local function ints(...) return helpers.ints({ ... }) end

describe("an ONNX model's call", function()
  local model = model_of(graph("a:1:n,2 b:7:", "sum twice", {
    node("sum = Add a wide"),
    node("twice = Add sum sum"),
    node("wide = Cast b", { to = FLOAT }),
  }))
  local a = moth.tensor({ { 1, 2 } })

  it("takes inputs in order or by name, and numbers for scalars; its nodes need not be sorted", function()
    for _, results in ipairs({ { model(a, 3) }, { model({ a = a, b = ints(3)[1] }) } }) do
      assert.same({ { { 4, 5 } }, { { 8, 10 } } }, moth.map(results, moth.totable))
    end
    assert.same({ name = "a", dtype = "float32", shape = { "n", 2 } }, model.inputs[1])
  end)

  it("names the input that is wrong", function()
    refuses('the input "b" is missing', model, a)
    refuses('it has no input "c", only "a", "b"', model, { a = a, c = 1 })
    refuses('it takes 2 inputs ("a", "b"), got 3', model, a, 1, 1)
    refuses('the input "b" must be int64, got float32', model, a, moth.tensor(1))
    refuses('the input "a" must have the shape {n, 2}, got {2}', model, a[1], 1)
    refuses('the input "a" must be a tensor', model, { 1, 2 }, 1)
  end)

  it("has one float dtype after `to`, even if its file mixes them", function()
    local nodes = { node("wide = Mul x v"), node("narrow = Cast wide", { to = FLOAT16 }), node("y = MatMul narrow w") }
    local main = graph("x", "y", nodes, { constant("v", { 2 }), constant("w", { { 3 } }, FLOAT16) })
    assert.equal("float16", model_of(main)(moth.ones({ 1 })):dtype())
    for _, dtype in ipairs({ "float32", "float16", "float64" }) do
      local y = model_of(main):to(dtype)(moth.ones({ 1 }, { dtype = dtype }))
      assert.same({ dtype, 6 }, { y:dtype(), y:item() })
    end
  end)

  it("names the node that fails", function()
    local product = model_of(graph("x", "y", { node("y = MatMul x x") }))
    refuses('node "y" (MatMul): matmul: cannot multiply 2x3 by 2x3', product, moth.ones({ 2, 3 }))
  end)
end)

describe("ONNX's arithmetic on shapes", function()
  local numbers = { constant("half", 0.5), constant("last", { -1 }, INT64), constant("one", { 1 }, INT64) }
  for value, name in pairs({ [2] = "two", [4] = "four" }) do
    table.insert(numbers, constant(name, value, INT64))
  end

  --- For each operator, nodes from the shape `n` to `sizes`, and what that is for the shapes {3}, {5} and {7}.
  local CASES = {
    Clip = { { node("sizes = Clip n - four") }, { { 3 }, { 4 }, { 4 } } },
    OneHot = {
      {
        node("both = Concat one n", { axis = 0 }),
        node("hot = OneHot one two both"),
        node("sizes = Reshape hot last"),
      },
      { { 1, 3 }, { 1, 5 }, { 1, 7 } },
    },
    Round = {
      {
        node("real = Cast n", { to = FLOAT }),
        node("part = Mul real half"),
        node("whole = Round part"),
        node("sizes = Cast whole", { to = INT64 }),
      },
      { { 2 }, { 2 }, { 4 } },
    },
    ScatterElements = {
      { node("both = Concat n n", { axis = 0 }), node("sizes = ScatterElements both last one") },
      { { 3, 1 }, { 5, 1 }, { 7, 1 } },
    },
    Tile = { { node("twice = Add one one"), node("sizes = Tile n twice") }, { { 3, 3 }, { 5, 5 }, { 7, 7 } } },
  }

  for name, case in pairs(CASES) do
    it("reads no tensor for " .. name, function()
      local nodes = { node("n = Shape x"), node("y = ConstantOfShape sizes"), unpack(case[1]) }
      local model = model_of(graph("x:1:n", "y", nodes, numbers))
      local compiled, traced = moth.compile(model), onnx.trace(model)
      for i, shape in ipairs(case[2]) do
        local x = moth.zeros({ 2 * i + 1 })
        assert.same({ shape, shape }, { compiled(x):shape(), traced(x):shape() })
      end
      assert.same({}, moth.compile_stats(compiled).breaks)
    end)
  end

  it("keeps the NaN of a number", function()
    local model = model_of(graph("x:1:", "y z", { node("y = Max x half"), node("z = Clip x half") }, numbers))
    assert.is_true(moth.stack({ model(0 / 0) }):isnan():all():item())
  end)
end)

describe("ONNX's control flow", function()
  it("branches on a size without a break, and on an element with one", function()
    local branches = { then_branch = graph("", "t", { node("t = Neg x") }), else_branch = graph("", "x", {}) }
    local function chooser(first)
      local nodes = { first, node("is = Greater n two"), node("y = If is", branches) }
      return moth.compile(model_of(graph("x:7", "y:7", nodes, { constant("two", 2, INT64) })))
    end
    local by_size, by_sum = chooser(node("n = Size x")), chooser(node("n = ReduceSum x"))
    assert.same({ { 5 }, { -1, 0, 0 } }, { by_size(ints(5)):totable(), by_size(ints(1, 0, 0)):totable() })
    assert.same({ { -5 }, { 1, 0, 0 } }, { by_sum(ints(5)):totable(), by_sum(ints(1, 0, 0)):totable() })
    assert.same({ 0, 1 }, { #moth.compile_stats(by_size).breaks, #moth.compile_stats(by_sum).breaks })
  end)

  it("loops while a condition holds, up to a count, or not at all", function()
    local body = graph("i:7: on:9: v", "more:9: w w:1:", { node("w = Add v v"), node("more = Less w limit") })
    local model =
      model_of(graph("most:7: x:1: limit:1:", "last all", { node("last all = Loop most - x", { body = body }) }))
    for most, all in pairs({ [100] = { 2, 4, 8, 16 }, [2] = { 2, 4 }, [0] = {} }) do
      assert.same({ all[#all] or 1, all }, moth.map({ model(most, 1, 10) }, moth.totable))
    end
  end)

  it("traces a Loop and a Scan of a dynamic length, and differentiates them", function()
    local step = { node("decayed = Mul total rate"), node("next = Add decayed row") }
    local loop = graph("i:7: on:9: total", "on:9: next next", { node("row = Gather x i"), unpack(step) })
    local scan = { body = graph("total row", "next next", step), num_scan_inputs = 1 }
    for _, last in ipairs({ node("y ys = Loop n - zero", { body = loop }), node("y ys = Scan zero x", scan) }) do
      local nodes = { node("n = Size x"), last }
      local model = model_of(graph("x:1:steps", "y ys", nodes, { constant("zero", 0), constant("rate", 0.5) }))
      local x = moth.tensor({ 4, 2, 1 })
      for _, fn in ipairs({ model, onnx.trace(model) }) do
        assert.same({ 3, { 4, 4, 3 } }, moth.map({ fn(x) }, moth.totable))
      end
      model(x):backward()
      assert.equal(6, model.rate.grad:item())
    end
  end)

  it("names the dimensions to fix where a trace cannot follow them", function()
    local nodes = { node("rows = SplitToSequence x"), node("y = ConcatFromSequence rows", { axis = 1 }) }
    local model = model_of(graph("x:1:n+1,1", "y", nodes))
    refuses('with any size for "n+1", which may have to be fixed', onnx.trace, model)
    refuses('no input has a dynamic dimension named "m"', onnx.trace, model, { m = 2 })
    assert.same({ { 1, 2 } }, onnx.trace(model, { ["n+1"] = 2 })(moth.tensor({ { 1 }, { 2 } })):totable())
  end)

  it("says where no size would let it be traced", function()
    local model = model_of(graph("x:1:n", "y:7", { node("y = NonZero x") }))
    refuses('the model runs, but cannot become a graph: node "y" (NonZero)', onnx.trace, model)
  end)

  it("counts as opset 9 does, without reading elements", function()
    local ones = node("ones = ConstantOfShape n")
    ones.attribute = { { name = "value", type = 4, t = constant("", { 1 }, INT64) } }
    local model = model_of(graph("x:1:n", "y:7", { node("n = Shape x"), ones, node("y = NonZero ones") }))
    assert.same({ { 0, 1, 2 } }, onnx.trace(model)(moth.zeros({ 3 })):totable())
  end)

  it("scans along other axes and directions", function()
    local scan = { body = graph("s row", "t t", { node("t = Add s row") }), num_scan_inputs = 1 }
    scan.scan_input_axes, scan.scan_input_directions, scan.scan_output_axes, scan.scan_output_directions =
      { 1 }, { 1 }, { -1 }, { 1 }
    local model = model_of(graph("s0 x", "ys", { node("- ys = Scan s0 x", scan) }))
    assert.same({ { 6, 5, 3 } }, model(moth.zeros({ 1 }), moth.tensor({ { 1, 2, 3 } })):totable())
  end)

  it("passes sequences and optionals", function()
    local main = graph("x maybe", "joined count:7 parts has:9", {
      node("parts = SplitToSequence x", { keepdims = 0 }),
      node("first = SequenceAt parts zero"),
      node("fewer = SequenceErase parts zero"),
      node("turned = SequenceInsert fewer first"),
      node("joined = ConcatFromSequence turned", { axis = 0, new_axis = 1 }),
      node("count = SequenceLength fewer"),
      node("has = OptionalHasElement maybe"),
    }, { constant("zero", 0, INT64) })
    main.input[2].type = { optional_type = { elem_type = main.input[2].type } }
    local results = { model_of(main)(moth.tensor({ 1, 2, 3 })) }
    assert.same({ { 2, 3, 1 }, 2, { 1, 2, 3 }, false }, moth.map(results, moth.totable))
  end)
end)

describe("ONNX's operators", function()
  it("may be the model's own functions, with attributes", function()
    local leak = {
      name = "Leak",
      domain = "own",
      input = { "a" },
      output = { "b" },
      attribute_proto = { attribute("slope", 0.5) },
    }
    leak.node = { node("b = LeakyRelu a", { alpha = { ref = "slope" } }) }
    local main = graph("x", "z", { node("y = own.Leak x"), node("z = own.Leak y", { slope = 0.25 }) })
    assert.same({ -1, 8 }, model_of(main, { functions = { leak } })(moth.tensor({ -8, 8 })):totable())
    leak.node = { node("b = own.Leak a") }
    refuses("nest over 32 deep", model_of, main, { functions = { leak } })
  end)

  it("are all listed if they are lacking, and can be registered", function()
    local branch = graph("", "t", { node("t = StringSplit x") })
    local nodes =
      { node("y = spec.Scale x", { by = 3 }), node("z = If x", { then_branch = branch, else_branch = branch }) }
    refuses('Moth lacks: "StringSplit", "spec.Scale"', model_of, graph("x", "y z", nodes))
    onnx.register("spec.Scale", function(attributes, x) return x * attributes.by end)
    assert.equal(6, model_of(graph("x", "y", { nodes[1] }))(moth.tensor(2)):item())
    require("moth.onnx.operators")["spec.Scale"] = nil
  end)

  it("are refused as the model loads if Moth cannot follow a node", function()
    local function load(...) return model_of(graph("x", "y", { node(...) })) end
    refuses('node "y" (Relu): Moth does not know its attribute "slope"', load, "y = Relu x", { slope = 1 })
    refuses('its attribute "axis" has another type', load, "y = Concat x", { axis = "first" })
    refuses("it lacks the attribute axis", load, "y = Concat x")
    refuses("it lacks the input b", load, "y = Add x")
    refuses("too many", load, "y = Relu x x")
    refuses("Moth has no dtype string", load, "y = Cast x", { to = STRING })
    refuses('nothing gives the value "w"', load, "y = Relu w")
    refuses("cycle", load, "y = Relu y")
    refuses("cycle", load, "y = Identity y")
    refuses('two values have the name "x"', load, "x = Relu x")
    refuses("its opset is 99", model_of, graph("x", "x", {}), { opset_import = { { version = 99 } } })
  end)

  it("include ONNX Runtime's own quantisation to 16 bits", function()
    local nodes = { node("q = com.microsoft.QuantizeLinear x s z"), node("y = com.microsoft.DequantizeLinear q s z") }
    local zero = { name = "z", data_type = INT16, raw_data = "\1\0" }
    local model = model_of(graph("x", "y", nodes, { constant("s", 0.5), zero }))
    assert.same({ 100, 16383 }, model(moth.tensor({ 100.1, 1e6 })):totable())
  end)

  it("run one by one where a group only looks like a layer", function()
    local nodes = { node("p = MatMul x w"), node("y = Add p b") }
    local model = model_of(graph("x", "y", nodes, { constant("w", { { 1, 2 } }), constant("b", { { 10 }, { 20 } }) }))
    assert.same({ { 11, 12 }, { 21, 22 } }, model(moth.ones({ 1, 1 })):totable())
  end)

  it("draw from the default generator", function()
    local nodes = {
      node("u = RandomUniformLike x", { low = 2, high = 3 }),
      node("n = RandomNormal", { shape = { 999 }, mean = 5 }),
    }
    local model = model_of(graph("x", "u n", nodes))
    moth.seed(1)
    local u, n = model(moth.zeros({ 999 }))
    assert.is_true(u:amin():item() >= 2 and u:amax():item() <= 3 and math.abs(n:mean():item() - 5) < 0.2)
    moth.seed(1)
    assert.is_true(model(u):equal(u))
  end)
end)

describe("an ONNX file", function()
  local function value_of(tensor) return model_of(graph("", "w", {}, { tensor }))():totable() end

  it("may hold a tensor as bytes or as a list, in parts, and in 4 bits", function()
    assert.same(
      { 1, 2 },
      value_of({ name = "w", dims = { 2 }, data_type = FLOAT, float_data = { moth.tensor({ 1 }), moth.tensor({ 2 }) } })
    )
    assert.same(
      { 300, -1 },
      value_of({ name = "w", dims = { 2 }, data_type = INT16, int32_data = { "\172\2" .. ("\255"):rep(9) .. "\1" } })
    )
    assert.same({ 1, -1, -8 }, value_of({ name = "w", dims = { 3 }, data_type = INT4, raw_data = "\241\8" }))
    assert.same({ 1, 15, 8 }, value_of({ name = "w", dims = { 3 }, data_type = UINT4, raw_data = "\241\8" }))
  end)

  it("keeps each weight, whatever its name", function()
    local weights, names = {}, "forward inputs a a.b a..b .c"
    for i, name in ipairs(words(names)) do
      weights[i] = constant(name, { i })
    end
    local model = model_of(graph("", names, {}, weights))
    assert.same({ 1, 2, 3, 4, 5, 6 }, moth.cat({ model() }):totable())
    assert.equal(6, #model:parameters())
  end)

  it("gives its metadata", function()
    local bytes = bytes_of(graph("x", "x", {}), { metadata_props = { { key = "names", value = "{0: 'cat'}" } } })
    assert.same({ names = "{0: 'cat'}" }, select(2, moth.decode(bytes, { metadata = true })))
  end)

  it("is refused wherever it is cut off", function()
    local bytes = bytes_of(graph("x", "y", { node("y = Add x w") }, { constant("w", { 1, 2 }) }))
    for length = 1, #bytes - 1 do
      refuses("cut off", moth.decode, bytes:sub(1, length))
    end
  end)

  it("is refused before any weight is read if a later one claims too much", function()
    local huge = { name = "w", dims = { 2 ^ 20, 2 ^ 20 }, data_type = INT64, int64_data = { "\1" } }
    local bytes, before = bytes_of(graph("", "v w", {}, { constant("v", { 1 }), huge })), moth.memory().allocations
    refuses('tensor "w": it has 1 bytes, and 1048576x1048576 int64 takes', moth.decode, bytes)
    assert.equal(before, moth.memory().allocations)
    refuses(
      "it has 1 elements, and its shape needs 2",
      value_of,
      { name = "w", dims = { 2 }, data_type = INT64, int64_data = { "\172\2" } }
    )
  end)

  it("is refused past the limits on fields and depth", function()
    local many = bytes_of(graph("x", "x", {})) .. ("\114\0"):rep(2 ^ 21) -- empty entries of metadata
    local kilobytes = {}
    local function sample()
      collectgarbage()
      table.insert(kilobytes, collectgarbage("count"))
    end
    sample()
    debug.sethook(sample, "", 2 ^ 25)
    finally(debug.sethook)
    refuses("over 2097152 fields", moth.decode, many)
    assert.is_true(#kilobytes > 2 and math.max(unpack(kilobytes)) < kilobytes[1] + 2 ^ 15)
    local main = graph("x", "x", {})
    for _ = 1, 40 do
      main = graph("x", "x", { node("y = If x", { then_branch = main }) })
    end
    refuses("nest over 100 deep", model_of, main)
  end)

  it("finds external data only in its own folder", function()
    local folder = helpers.shell("mktemp -d"):gsub("\n", "")
    finally(function() helpers.shell("rm -r " .. folder) end)
    helpers.shell(
      ("cd %s && mkdir model && printf 'xxAB' | tee outside >model/w && ln -s ../outside model/link"):format(folder)
    )
    local function bytes_for(location, offset)
      local where = { { key = "location", value = location }, { key = "offset", value = offset or "2" } }
      return bytes_of(
        graph("", "w", {}, { { name = "w", dims = { 2 }, data_type = 2, data_location = 1, external_data = where } })
      )
    end
    local function load(...)
      local file = assert(io.open(folder .. "/model/m.onnx", "wb"))
      assert(file:write(bytes_for(...)) and file:close())
      return moth.load(folder .. "/model/m.onnx")
    end
    assert.same({ 65, 66 }, load("w")():totable())
    refuses("folder", load, "../outside")
    refuses("folder", load, folder .. "/outside")
    refuses("folder", load, "link")
    refuses('the file "w": it is cut off', load, "w", "3")
    refuses('the file "lost"', load, "lost")
    refuses("only `load` can find", moth.decode, bytes_for("w"))
  end)
end)
