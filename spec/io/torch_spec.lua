local helpers = require("spec.support.helpers")
local moth = require("moth")
local support = require("spec.io.files.support")

local close, raises, int64, read, write, pack =
  helpers.close, helpers.raises, helpers.int64, support.read, support.write, support.pack

local function sample(name) return support.sample("torch/" .. name) end

local function decode(path, options) return moth.decode(read(path), options) end

local function map(path) return moth.load(path, { mmap = true }) end

local function only(pattern)
  return { filter = function(name) return name:find(pattern) end }
end

local function names_of(content)
  local names = {}
  for name in pairs(content) do
    names[#names + 1] = name
  end
  table.sort(names)
  return names
end

local GRID = { { 0, 1, 2, 3 }, { 4, 5, 6, 7 }, { 8, 9, 10, 11 } }
local PLAIN = {
  constants = { false, true, false, false },
  integers = { 0, 255, 65535, -1, 2 ^ 31, -2 ^ 40, 2 ^ 53, -2 ^ 53 },
  floats = { 0.1, -1e300, math.huge },
  text = { "", "größe 重み 😀", "a\\u0041\n\0" },
  bytes = { "", "\0\127\128\255", "ab" },
  keys = { [0] = "zero", [1] = "one", ["1"] = "text", [2.5] = "half", [7] = "seven" },
  sets = { { 3 }, { 4 }, {} },
  shared = { { 1, 2 }, { 1, 2 }, {}, { 1 }, { 1, 2 }, { 1, 2, 3 }, { 1, 2, 3, 4 } },
  collections = { { 1, 2 }, { a = 2 }, { a = { 1 } } },
  torch = { { 2, 3 }, "bfloat16", "cpu", "cuda:1" },
  scalars = { 0.1, 0.5, -3, 2 ^ 32 - 1, true, "é" },
  labels = { { "cat", "größe" }, { "a", 1 } },
}

local function check_values(values)
  assert.same(PLAIN, values.plain)
  assert.same({ { 0, "a" }, 1 }, { next(values.by_pair) })
  assert.is_true(values.large[1] == int64(2 ^ 53) + 1 and values.large[2] == int64(-2 ^ 63))
  local digits = { "9223372036854775808", "-1267650600228229401496703205376", "18446744073709551615" }
  assert.same(digits, { unpack(values.large, 3) })
  local arrays, tensors, views = values.arrays, values.tensors, values.views
  assert.same({ "int32", { { 0, 1, 2 }, { 3, 4, 5 } } }, { arrays[1]:dtype(), arrays[1]:totable() })
  assert.same({ "float64", { { 0, 1, 2 }, { 3, 4, 5 } } }, { arrays[2]:dtype(), arrays[2]:totable() })
  assert.same({ 2.5, {}, { 1 }, { 1, 1 }, { 3, 4 } }, moth.map(tensors, function(t) return t:totable() end))
  assert.same({ {}, { 0, 3 } }, { tensors[1]:shape(), tensors[2]:shape() })
  assert.is_true(rawequal(views.grid, views.again))
  assert.same({ GRID, GRID }, { views.grid:totable(), views.turned:transpose(1, 2):totable() })
  views.grid:add_(100)
  assert.same({ 106, 110 }, views.column:totable())
  assert.same({ { 100, 101, 102, 103 }, { 100, 101, 102, 103 } }, views.wide:totable())
end

local folder
before_each(function() folder = support.make_folder() end)
after_each(function() support.remove_folder(folder) end)

for way, open in pairs({ load = moth.load, decode = decode, ["load with mmap"] = map }) do
  describe(way .. " of a PyTorch file", function()
    it("gives its values, and views that share their storage, in each format and protocol", function()
      for protocol = 0, 5 do
        check_values(open(sample(("protocol_%d.pt"):format(protocol))))
      end
      check_values(open(sample("zipped.pt")))
      check_values(open(sample("unchecked.pt")))
    end)

    it("reads every type", function()
      local widened = { uint16 = "int32", int16 = "int32", uint32 = "int64", uint64 = "int64" }
      local tensors = open(sample("types.pt"))
      assert.equal(13, #names_of(tensors))
      for name, t in pairs(tensors) do
        local values = name == "bool" and { false, true, true } or { 0, 1, 100 }
        assert.same({ widened[name] or name, values }, { t:dtype(), t:totable() })
      end
    end)

    it("widens each 8-bit float to the value that PyTorch gives it", function()
      local from_torch, both = open(sample("float8.pt")), open(sample("float8.safetensors"))
      local function text(t) return table.concat(t:totable(), " ") end -- which tells -0 and NaN too
      assert.equal(5, #names_of(from_torch))
      for name, t in pairs(from_torch) do
        local wanted = text(both[name .. ".wide"])
        assert.same({ "bfloat16", wanted, wanted }, { t:dtype(), text(t), text(both[name]) })
      end
    end)

    it("reads what a GPU or a big-endian machine saved", function()
      local t = open(sample("cuda.pt"))
      assert.same({ "cpu", GRID }, { t:device(), t:totable() })
      assert.same(GRID, open(sample("big_endian.pt")):transpose(1, 2):totable())
    end)

    it("gives a state_dict that the like module takes", function()
      local checkpoint, nn = open(sample("checkpoint.pt")), moth.nn
      for _, assign in ipairs({ false, true }) do
        local model =
          nn.Sequential(nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(8, 8), nn.Linear(8, 8))
        model[5].weight = model[4].weight
        model:load_state_dict(checkpoint.model, { assign = assign })
        close(checkpoint.y:totable(), model:eval()(checkpoint.x), 1e-5)
        model(checkpoint.x):sum():backward()
        moth.optim.SGD(model:parameters(), { lr = 0.1 }):step()
      end
      assert.same({ 3, 1 }, { checkpoint.epoch, checkpoint.optimizer.state[0].step:item() })
      assert.same({ 0.9, 0.999 }, checkpoint.optimizer.param_groups[1].betas)
    end)

    it("reads a model of Stable-Baselines3, whose policy then acts as it does there", function()
      local recorded = moth.load(sample("ppo_actions.npz"))
      for _, name in ipairs({ "ppo.zip", "ppo_deflated.zip" }) do
        local model = open(sample(name))
        local policy = model.policy
        local hidden = recorded.observations
          :linear(policy["mlp_extractor.policy_net.0.weight"], policy["mlp_extractor.policy_net.0.bias"])
          :tanh()
        close(recorded.actions:totable(), hidden:linear(policy["action_net.weight"], policy["action_net.bias"]), 1e-6)
        assert.same({ 0.99, { 4 } }, { model.data.gamma, model.data.policy_kwargs.net_arch })
        assert.matches("^2%.%d+%.%d+$", model._stable_baselines3_version)
        assert.equal(10, model["policy.optimizer"].state[0].step:item())
      end
    end)
  end)
end

describe("the options for a PyTorch file", function()
  it("filter tensors by their dotted names", function()
    local values = moth.load(sample("zipped.pt"), only("^tensors%.5$"))
    assert.same({ {}, PLAIN, { false, false } }, { values.views, values.plain, values.arrays })
    assert.same({ 3, 4 }, values.tensors[5]:totable())
    local model = moth.load(sample("ppo.zip"), only("^policy%.action_net"))
    assert.same({ { "action_net.bias", "action_net.weight" } }, { names_of(model.policy), model.data })
    raises(function() moth.load(sample("cuda.pt"), only("")) end, "no name for the filter")
  end)

  it("put views on a device", function()
    local views = moth.load(sample("zipped.pt"), { device = "meta" }).views
    assert.same({ "meta", { 4, 3 }, { 1, 4 } }, { views.turned:device(), views.turned:shape(), views.turned:strides() })
  end)

  it("map the storages, until the last tensor goes", function()
    if helpers.is_windows then return pending("on Windows a file is read") end
    for _, name in ipairs({ "zipped.pt", "unchecked.pt" }) do
      local path = write(folder .. name, read(sample(name)))
      moth.scope(function()
        local content = moth.load(path, { mmap = true, filter = only("^views").filter })
        assert.is_true(support.resident(path) ~= nil and content.views.grid:numel() == 12)
      end)
      assert.same({ nil, 0 }, { support.resident(path), support.count_open(folder) })
    end
  end)

  it("leave no tensor but those that are returned", function()
    collectgarbage()
    collectgarbage()
    local before = moth.memory().tensors
    local views = moth.load(sample("zipped.pt"), only("^views")).views
    assert.same({ 4, 5 }, { moth.memory().tensors - before, #names_of(views) })
  end)
end)

describe("a PyTorch file that Moth cannot read", function()
  local function refuses(bytes, ...)
    local before = moth.memory()
    moth.configure({ max_bytes = before.bytes + 2 ^ 16 })
    local ok, message = pcall(moth.decode, bytes)
    moth.configure({ max_bytes = 0 })
    raises(function() assert(ok, message) end, "decode: ", ...)
    assert.is_true(moth.memory().tensors <= before.tensors)
  end

  --- A legacy file with these instructions, and perhaps a storage "0" of floats.
  local function legacy(instructions, count, bytes)
    local rest = count and "(V0\nl." .. pack("uint64_t", count) .. bytes or "]."
    return "L119547037146038801333356L\n.I1001\n.}." .. instructions .. "." .. rest
  end

  local function view(count, first, shape, strides)
    local storage = ("(Vstorage\nctorch\nFloatStorage\nV0\nVcpu\nI%.0f\nNtQ"):format(count)
    local function tuple(sizes) return "(" .. sizes:gsub("(%S+) ?", "I%1\n") .. "t" end
    return ("ctorch._utils\n_rebuild_tensor\n(%sI%d\n%s%stR"):format(storage, first, tuple(shape), tuple(strides))
  end

  it("is named, with what to do", function()
    refuses(read(sample("model.pt")), '"torch.nn.modules.linear.Linear"', "state_dict()")
    refuses(read(sample("script.pt")), "TorchScript", "ONNX")
    for name, what in pairs({
      args = '"argparse.Namespace"',
      complex = "ComplexFloatStorage",
      sparse = "to_dense()",
      meta = "on meta",
      negated = "resolve_neg()",
      class = '"torch.nn.modules.linear.Linear"',
      keys = "a key that is None",
    }) do
      raises(
        function() moth.load(sample("lacking.pt"), only(name)) end,
        name .. '", which a filter can leave out',
        what
      )
    end
    assert.same({ "good" }, names_of(moth.load(sample("lacking.pt"), only("good"))))
  end)

  it("runs no code, even where the result is dropped", function()
    local call = ("cos\nmkdir\n(V%smade\ntR"):format(folder)
    refuses(legacy(call), '"os.mkdir"', "runs no code")
    refuses(legacy(call .. "0}"), '"os.mkdir"')
    assert.equal("", support.list(folder))
  end)

  it("may be cut off anywhere", function()
    for _, name in ipairs({ "protocol_0.pt", "protocol_2.pt", "protocol_4.pt", "zipped.pt", "ppo.zip" }) do
      local whole = read(sample(name))
      for length = 30, #whole - 1, math.floor(#whole / 40) do
        refuses(whole:sub(1, length), "cut off")
      end
      refuses(whole:sub(1, -2), "cut off")
    end
  end)

  it("may have a changed element, which the zipped format shows", function()
    local whole = read(sample("cuda.pt"))
    refuses(support.patch(whole, whole:find(pack("float", 10, 11), 1, true), "\1"), "CRC")
  end)

  it("may have a view that its storage cannot hold", function()
    local two = pack("float", 1, 2)
    assert.same({ { 2 }, { 2 } }, moth.decode(legacy(view(2, 1, "2 1", "0 5"), 2, two)):totable())
    refuses(legacy(view(2, 1, "2", "1"), 2, two), "it reaches element 3 of a storage of 2")
    refuses(legacy(view(2, 1, "2", "-1"), 2, two), "a stride is not an integer from 0")
    refuses(legacy(view(2, 0, "2", ""), 2, two), "a stride for each size")
    refuses(legacy(view(2, 0, "1000000 1000000", "0 0"), 2, two), "expanded too far")
    refuses(legacy(view(2, 0, ("1 "):rep(9), ("1 "):rep(9)), 2, two), "9 dimensions")
    refuses(legacy(view(1e12, 0, "2", "1"), 1e12, two), "cut off")
    refuses(legacy(view(2, 0, "2", "1"), 1, two), "do not add up")
    refuses(legacy(view(2, 0, "2", "1")), 'its storage "0" is missing')
  end)

  it("may be past a limit", function()
    assert.equal(1, #moth.decode(legacy(("("):rep(100) .. ("l"):rep(100))))
    refuses(legacy(("("):rep(101) .. ("l"):rep(101)), "nest too deeply: the limit is 100")
    refuses(legacy("]p0\ng0\na"), "hold themselves")
    refuses(legacy("]" .. ("2\134"):rep(60)), "expands too far")
    local again = ("c_codecs\nencode\n(g0\nVlatin1\ntR"):rep(100)
    refuses(legacy("(V" .. ("a"):rep(10000) .. "\np0\n" .. again .. "l"), "expands too far")
    refuses(legacy("(V" .. ("a"):rep(1025) .. "\n" .. view(0, 0, "0", "1") .. "d", 0, ""), "name is too long")
    refuses(legacy("\142" .. pack("uint64_t", 2 ^ 60)), "cut off")
    refuses(legacy("\139" .. pack("uint32_t", 1e5) .. ("\1"):rep(1e5)), "an integer of 100000 bytes")
    assert.same({ 7 }, moth.decode(legacy("(K\7r\255\255\255\255" .. "0j\255\255\255\255l"))) -- a sparse memo
  end)

  it("may have a NaN with any payload", function()
    local values = moth.decode(legacy("(G" .. ("\255"):rep(8) .. "G\255\240" .. ("\0"):rep(6) .. "l"))
    assert.same({ "nan", -math.huge }, { tostring(values[1]), values[2] })
  end)

  it("gives values or a named error after any seeded mutation", function()
    math.randomseed(1)
    for _, name in ipairs({ "protocol_0.pt", "protocol_4.pt", "unchecked.pt" }) do
      local good = read(sample(name))
      for _ = 1, 100 do
        local bytes = support.patch(good, math.random(#good) - 1, string.char(math.random(0, 150)))
        local ok, message = pcall(moth.scope, function() moth.decode(bytes) end)
        assert.is_true(ok or message:find("decode: ") ~= nil and not message:find("moth/"), message)
      end
    end
  end)
end)

describe("a sharded checkpoint", function()
  local function copy(name, to) return write(folder .. (to or name), read(sample(name))) end

  local function index(map_text) return write(folder .. "index.json", ('{"weight_map": {%s}}'):format(map_text)) end

  it("is one table of tensors", function()
    for _, open in ipairs({ moth.load, map }) do
      for _, name in ipairs({ "model.safetensors.index.json", "model.bin.index.json" }) do
        local tensors = moth.map(open(sample(name)), function(t) return t:totable() end)
        assert.same({ a = { 1, 1 }, b = { 0 }, c = GRID }, tensors)
      end
    end
  end)

  it("needs only the shards that a filter wants, and takes no memory unless it has all of those", function()
    local path = copy("model.bin.index.json")
    copy("model-1.bin")
    assert.same({ "a" }, names_of(moth.load(path, only("a"))))
    raises(function() moth.load(path) end, 'shard "model-2.bin": No such file')
    moth.save(folder .. "1.safetensors", { a = moth.zeros({ 2 ^ 18 }) })
    write(folder .. "2.safetensors", read(sample("model-2.safetensors")):sub(1, -2))
    collectgarbage()
    finally(function() moth.configure({ max_bytes = 0 }) end)
    moth.configure({ max_bytes = moth.memory().bytes + 1000 })
    raises(function() moth.load(index('"a": "1.safetensors", "c": "2.safetensors"')) end, '"2.safetensors"', "cut off")
  end)

  it("loses no tensor that the index omits, and misses none that it lists", function()
    copy("model-1.bin", "1")
    assert.same({ "a", "b" }, names_of(moth.load(index('"a": "1"'))))
    raises(function() moth.load(index('"a": "1", "z": "1"')) end, 'shard "1": it has no tensor "z"')
    raises(function() moth.load(index('"a": 1')) end, 'tensor "a": its shard is 1')
    raises(function() moth.load(index('"a": "index.json"')) end, "not a file of tensors by name")
    raises(function() decode(index('"a": "1"')) end, "give its path to load")
  end)

  it("stays in the folder of its index", function()
    local outside = copy("model-1.bin")
    helpers.shell(("cd %s && mkdir model && ln -s ../model-1.bin model/link"):format(folder))
    for name, cause in pairs({
      [outside] = "must be in",
      ["../model-1.bin"] = "must be in",
      link = "a link that leaves",
    }) do
      local path = write(folder .. "model/index.json", ('{"weight_map": {"a": "%s"}}'):format(name))
      raises(function() moth.load(path) end, cause, "the folder")
    end
  end)

  it("may be in a Hugging Face cache, where each file is a link to a blob", function()
    helpers.shell(("cd %s && mkdir -p blobs snapshots/main"):format(folder))
    for i, name in ipairs({ "model.safetensors.index.json", "model-1.safetensors", "model-2.safetensors" }) do
      copy(name, "blobs/" .. i)
      helpers.shell(("ln -s ../../blobs/%d %ssnapshots/main/%s"):format(i, folder, name))
    end
    assert.same({ "a", "b", "c" }, names_of(moth.load(folder .. "snapshots/main/model.safetensors.index.json")))
  end)
end)
