local helpers = require("spec.support.helpers")
local moth = require("moth")
local support = require("spec.io.files.support")

local close, raises, sample, read, write, pack =
  helpers.close, helpers.raises, support.sample, support.read, support.write, support.pack

local folder
before_each(function() folder = support.make_folder() end)
after_each(function() support.remove_folder(folder) end)

local function integers(least, most) return { { least, 1, 2 }, { 3, 100, most } } end
local FLOATS = { { -1.5, 0.25, 1000 }, { math.huge, -math.huge, 0 / 0 } }

--- What the samples hold, by the type in the file: the dtype that it is read as, and its values.
local TYPES = {
  bool = { "bool", { { true, false, false }, { true, true, false } } },
  uint8 = { "uint8", integers(0, 255) },
  int8 = { "int8", integers(-128, 127) },
  uint16 = { "int32", integers(0, 65535) },
  int16 = { "int32", integers(-32768, 32767) },
  uint32 = { "int64", integers(0, 2 ^ 32 - 1) },
  int32 = { "int32", integers(-2 ^ 31, 2 ^ 31 - 1) },
  uint64 = { "int64", integers(0, 2 ^ 53) },
  int64 = { "int64", integers(-2 ^ 53, 2 ^ 53) },
  float16 = { "float16", FLOATS },
  float32 = { "float32", FLOATS },
  float64 = { "float64", FLOATS },
}

local function check_types(tensors)
  for name, wanted in pairs(TYPES) do
    assert.same({ name, wanted[1], { 2, 3 } }, { name, tensors[name]:dtype(), tensors[name]:shape() })
    close(wanted[2], tensors[name], 0)
  end
end

local function counting(...)
  local shape, count = { ... }, 1
  for _, size in ipairs(shape) do
    count = count * size
  end
  return moth.range(0, count - 1):to("float32"):view(shape)
end

local function same_elements(a, b)
  assert.same({ a:dtype(), a:shape() }, { b:dtype(), b:shape() })
  assert.equal(0, a:ne(b):sum():item())
end

for way, open in pairs({
  load = moth.load,
  decode = function(path, options) return moth.decode(read(path), options) end,
}) do
  describe(way, function()
    it("reads every type, in either byte order and Fortran order, compressed or not", function()
      check_types(open(sample("little_endian.npz")))
      check_types(open(sample("big_endian_fortran.npz")))
      local tensors, metadata = open(sample("types.safetensors"), { metadata = true })
      check_types(tensors)
      assert.equal("bfloat16", tensors.bfloat16:dtype())
      close(FLOATS, tensors.bfloat16, 0)
      assert.same({ format = "pt" }, metadata)
      assert.equal(1, select("#", open(sample("types.safetensors")))) -- so that it can be a call's last argument
    end)

    it("reads each version of .npy", function()
      for _, name in ipairs({ "version_1.npy", "version_2.npy", "version_3.npy", "fortran.npy" }) do
        same_elements(counting(2, 3, 4), open(sample(name)))
      end
      assert.same({ 1, 2, 6 }, open(sample("fortran.npy")):strides())
    end)

    it("reads 0-d and empty tensors, and keeps names as text", function()
      for _, extension in ipairs({ ".npz", ".safetensors" }) do
        local tensors, metadata = open(sample("shapes" .. extension), { metadata = true })
        assert.same({ {}, 2.5, { 0, 3 } }, { tensors.scalar:shape(), tensors.scalar:item(), tensors.empty:shape() })
        assert.same({}, metadata)
        local names =
          { [""] = 1, ["0"] = 2, ["1e3"] = 3, ['a/b "c"\\'] = 4, ["größe 重み"] = 5, ["x.npy"] = 6, _layer = 7 }
        for name, t in pairs(open(sample("names" .. extension))) do
          assert.equal(names[name], t:item())
          names[name] = nil
        end
        assert.same({}, names)
      end
    end)

    it("lets a filter pass over types that Moth lacks", function()
      local options = { filter = function(name) return name == "good" end }
      assert.same({ 2, 3, 4 }, open(sample("objects.npz"), options).good:shape())
      local header = '{"c":{"dtype":"C64","shape":[1],"data_offsets":[0,8]}}'
      assert.same({}, open(write(folder .. "a", support.safetensors(header, ("\0"):rep(8))), options))
    end)

    it("gives the strings and the JSON that are beside the numbers", function()
      local content = open(sample("strings.npz"))
      same_elements(counting(2, 3, 4), content.good)
      content.good = nil
      assert.same({
        labels = { "cat", "größe" },
        turned = { { "cat", "größe" }, { "", "😀" } },
        bytes = { "a\0b", "c" },
        settings = '{"a": 1}',
        ["empty.json"] = {},
        ["meta.json"] = { classes = { "cat", false }, size = 2 },
        ["notes.txt"] = "[draft]",
      }, content)
      assert.is_nil(getmetatable(content["meta.json"].classes))
    end)

    it("gives a list of the arrays that were saved to one .npy file", function()
      local bytes = read(sample("version_1.npy")) .. support.npy("|S2", "(2,)", "abc\0") .. read(sample("fortran.npy"))
      local arrays = open(write(folder .. "a.npy", bytes))
      assert.same({ 3, { "ab", "c" } }, { #arrays, arrays[2] })
      same_elements(counting(2, 3, 4), arrays[1])
      same_elements(counting(2, 3, 4), arrays[3])
    end)

    it("reads only the tensors that a filter wants", function()
      for _, path in ipairs({ folder .. "/w.safetensors", folder .. "/w.npz" }) do
        moth.save(path, { wanted = moth.ones({ 2 }), large = moth.zeros({ 100000 }, { dtype = "bool" }) })
        local options = { filter = function(name) return name ~= "large" end }
        collectgarbage()
        finally(function() moth.configure({ max_bytes = 0 }) end)
        moth.configure({ max_bytes = moth.memory().bytes + 50000 })
        local tensors = open(path, options)
        moth.configure({ max_bytes = 0 })
        assert.is_nil(tensors.large)
        close({ 1, 1 }, tensors.wanted)
        raises(function() open(sample("fortran.npy"), options) end, "no name for the filter")
      end
    end)

    it("puts tensors on a device", function()
      local before = moth.memory().bytes
      local t = open(sample("shapes.npz"), { device = "meta" }).counting
      assert.same({ "meta", { 2, 3, 4 } }, { t:device(), t:shape() })
      assert.is_true(moth.memory().bytes <= before)
      raises(function() open(sample("fortran.npy"), { device = "float64" }) end, way, "no device 'float64'")
      raises(function() open(sample("fortran.npy"), { devise = "cpu" }) end, way .. ': there is no option "devise"')
    end)
  end)
end

describe("reading", function()
  it("goes by the content, not the name", function()
    same_elements(counting(2, 3, 4), moth.load(write(folder .. "a.safetensors", read(sample("version_1.npy")))))
    check_types(moth.load(write(folder .. "blob", read(sample("types.safetensors")))))
  end)

  it("takes the headers of Python 2 and of other writers", function()
    for _, header in ipairs({
      "{'descr': '<i4', 'fortran_order': False, 'shape': (1L, 2L), }\n",
      "{u'descr': u'=i4', u'fortran_order': False, u'shape': (1, 2)}",
      '{ "shape" : (1,2,) ,"fortran_order":False,"descr":"i4" }  \n',
    }) do
      assert.same({ { 7, -8 } }, moth.decode(support.npy_of(header, pack("int32_t", 7, -8))):totable())
    end
  end)

  it("takes any byte but 0 for true, also in a large file", function()
    local mask = moth.load(write(folder .. "a.npy", support.npy("|b1", "(1048576,)", ("\0\1\2\255"):rep(2 ^ 18))))
    assert.equal(3 * 2 ^ 18, mask:sum():item())
    assert.same({ 0, 1, 1, 1 }, mask:slice(1, 1, 4):to("uint8"):totable())
  end)

  it("keeps all 64 bits of an integer", function()
    local bytes = "\1\0\0\0\0\0\0\127"
    moth.save(folder .. "a.npy", moth.decode(support.npy(">u8", "()", bytes:reverse())))
    assert.equal(bytes, read(folder .. "a.npy"):sub(-8))
  end)

  it("reads safetensors at any alignment, and with a length that looks like another signature", function()
    local entry = '{"__metadata__":null,"w":{"dtype":"F64","shape":[131072],"data_offsets":[0,1048576],"other":1}}'
    for _, length in ipairs({ 200, 201, 204, 0x280, 0x213c }) do -- the last two start as a pickle and as HTML do
      local bytes = support.safetensors(entry .. (" "):rep(length - #entry), pack("double", 1, 2):rep(65536))
      assert.equal(3 * 65536, moth.load(write(folder .. length, bytes)).w:sum():item())
    end
  end)

  it("reads zip64", function()
    assert.matches("PK\6\6", read(sample("zip64.npz")), 1, true)
    same_elements(counting(2, 3, 4), moth.load(sample("zip64.npz")).counting)
  end)

  it("calls no op, and gives its tensors to the open scope", function()
    local log, dropped = {}, nil
    local kept = moth.scope(moth.with, helpers.spy("spy", log), function()
      dropped = moth.load(sample("fortran.npy"))
      return moth.load(sample("big_endian_fortran.npz"))
    end)
    assert.same({}, log)
    check_types(kept)
    raises(function() dropped:sum() end, "was freed")
  end)
end)

describe("a large file", function()
  local MMAP, path = { mmap = true }, nil
  before_each(function()
    path = folder .. "large.safetensors"
    moth.save(path, { a = moth.ones({ 512, 1024 }), b = counting(3) })
  end)

  it("is read by default, so that nothing which happens to it reaches its tensors", function()
    local tensors = moth.load(path)
    assert.is_nil(support.resident(path))
    write(path, "")
    assert.equal(512 * 1024, tensors.a:sum():item())
  end)

  it("is mapped on request, untouched, until its last tensor goes", function()
    if helpers.is_windows then return pending("on Windows a file is read") end
    local before = moth.memory().bytes
    local tensors = moth.load(path, MMAP)
    assert.is_true(moth.memory().bytes <= before)
    assert.same({ 0, 0 }, { support.resident(path), support.count_open(folder) })
    local view = tensors.a:slice(1, 2, 3)
    tensors.a:free()
    tensors.b:free()
    assert.equal(2048, view:sum():item())
    view:free()
    assert.is_nil(support.resident(path))
  end)

  it("is mapped in Fortran order too", function()
    if helpers.is_windows then return pending("on Windows a file is read") end
    local header = "{'descr': '<f4', 'fortran_order': True, 'shape': (2, 131072), }  \n"
    local t = moth.load(write(folder .. "f.npy", support.npy_of(header, pack("float", 1, 2):rep(131072))), MMAP)
    assert.equal(0, support.resident(folder .. "f.npy"))
    assert.same({ 131072, 262144 }, t:sum(2):totable())
  end)

  it("can be trained without changing, and saved over while it is in use", function()
    local bytes, tensors = read(path), moth.load(path, MMAP)
    local w = tensors.a:requires_grad_()
    w:sum():backward()
    moth.no_grad(function() w:add_(w.grad) end)
    assert.is_true(bytes == read(path))
    moth.save(path, { a = w })
    assert.same({ 0, 1, 2 }, tensors.b:totable())
    assert.equal(2 * 512 * 1024, moth.load(path, MMAP).a:sum():item())
  end)

  it("paces the collector, as written pages are memory", function()
    if helpers.is_windows then return pending("on Windows a file is read") end
    for _ = 1, 200 do
      moth.load(path, MMAP)
    end
    assert.is_true(select(2, read("/proc/self/maps"):gsub("large%.safetensors", "")) < 100)
  end)
end)

describe("save", function()
  it("writes what load reads, whatever the case of the extension", function()
    local tensors = moth.load(sample("little_endian.npz"))
    for _, name in ipairs({ "a.safetensors", "b.SafeTensors", "c.npz", "d.NPZ", "e.pt", "f.PTH" }) do
      moth.save(folder .. name, tensors)
      check_types(moth.load(folder .. name))
      moth.save(folder .. name, {})
      assert.same({}, moth.load(folder .. name))
    end
    moth.save(folder .. "e.NPY", counting(2, 3, 4))
    assert.equal(read(sample("version_1.npy")), read(folder .. "e.NPY"))
  end)

  it("keeps metadata, and compresses on request", function()
    local metadata = { step = "12", ['q"\n'] = "é\0\\", _made_at = "noon" }
    moth.save(folder .. "a.safetensors", {}, { metadata = metadata })
    assert.same({ {}, metadata }, { moth.load(folder .. "a.safetensors", { metadata = true }) })
    local zeros = moth.zeros({ 300000 })
    moth.save(folder .. "a.npz", { x = zeros }, { compress = true })
    assert.is_true(#read(folder .. "a.npz") < 3000)
    same_elements(zeros, moth.load(folder .. "a.npz").x)
  end)

  it("still writes, and reads, the files of the first release", function()
    local tensors = moth.load(sample("little_endian.npz"))
    for _, name in ipairs({ "saved.safetensors", "saved.npz" }) do
      check_types(moth.load(sample(name)))
      moth.save(folder .. name, tensors)
    end
    assert.equal(read(sample("saved.safetensors")), read(folder .. "saved.safetensors"))
  end)

  it("gives the same bytes in any time zone", function()
    local code = "local moth = require('moth') moth.save(%q, moth.load('spec/io/files/little_endian.npz'))"
    helpers.launch({ "-e", code:format(folder .. "a.npz") }, "TZ=UTC+11")
    helpers.launch({ "-e", code:format(folder .. "b.npz") }, "umask 077; TZ=UTC-9")
    assert.equal(read(folder .. "a.npz"), read(folder .. "b.npz"))
  end)

  it("takes any strides, wrappers, and tensors that require grad", function()
    local x, Wrapper = counting(2, 3, 4), helpers.forwarding_wrapper("plain")
    local plain =
      { permuted = x:permute({ 3, 1, 2 }), stepped = x:slice(3, 2, 4, 2), expanded = x[1][1]:expand({ 2, 4 }) }
    plain.grad = (x:clone():requires_grad_() * 2):transpose(1, 2)
    local wrapped = Wrapper:wrap(plain)
    for _, name in ipairs({ "a.safetensors", "a.npz" }) do
      for _, tensors in ipairs({ plain, wrapped }) do
        moth.with(helpers.spy("spy", {}), moth.save, folder .. name, tensors)
        for key, t in pairs(plain) do
          same_elements(t, moth.load(folder .. name)[key])
        end
      end
    end
  end)

  it("refuses a ragged tensor", function()
    local rows = require("moth.wrappers.nested"):from({ moth.ones({ 2 }), moth.ones({ 3 }) })
    helpers.raises(function() moth.save(folder .. "a.npy", rows) end, "its dimension 2 is ragged")
    helpers.raises(function() moth.save(folder .. "a.npz", { rows = rows }) end, "its dimension 2 is ragged")
    helpers.raises(function() moth.save(folder .. "a.safetensors", { rows = rows }) end, "its dimension 2 is ragged")
  end)

  it("copies a strided tensor a piece at a time", function()
    local code = [[
      local moth = require("moth")
      local row = moth.range(1, 2 ^ 19 + 2 ^ 10):to("float64")
      local tensors = { row:expand({ 3, -1 }), row:slice(1, 1, 7):expand({ 2 ^ 18 + 1, -1 }) }
      local before = moth.memory().peak_bytes
      for i, t in ipairs(tensors) do moth.save(arg[1] .. i .. ".npy", t) end
      print(moth.memory().peak_bytes - before <= 2 ^ 22)
      for i, t in ipairs(tensors) do print(moth.load(arg[1] .. i .. ".npy"):ne(t):sum():item()) end]]
    assert.equal("true\n0\n0\n", (helpers.launch({ write(folder .. "a.lua", code), folder })))
  end)

  it("keeps a file's mode, gives a new one the usual mode, and follows links", function()
    if helpers.is_windows then return pending("Windows has other modes and links") end
    for _, name in ipairs({ "a.safetensors", "a.npz" }) do
      helpers.shell(
        ("cd %s && touch usual old && chmod 640 old && ln -s old link && ln -s link %s"):format(folder, name)
      )
      helpers.shell(("cd %s && ln -s %snew dangling-%s"):format(folder, folder, name))
      moth.save(folder .. name, { x = counting(2) })
      moth.save(folder .. "dangling-" .. name, { x = counting(3) })
      assert.same({ 2, 3 }, { moth.load(folder .. "old").x:numel(), moth.load(folder .. "new").x:numel() })
      local old, new, usual =
        helpers.shell(("cd %s && stat -c %%a old new usual && rm *"):format(folder)):match("(%d+)\n(%d+)\n(%d+)")
      assert.same({ "640", usual }, { old, new })
    end
  end)

  it("refuses what it cannot write, and leaves the old file whole and nothing else", function()
    local x, freed = counting(2), counting(2)
    freed:free()
    local names = { "a.npy", "a.npz", "a.safetensors" }
    for _, name in ipairs(names) do
      write(folder .. name, "old")
    end
    for _, case in ipairs({
      { "a.npy", x:to("bfloat16"), "NumPy has no bfloat16" },
      { "a.npy", { x = x }, "holds one tensor" },
      { "a.npy", 3, "must be a tensor, got 3" },
      { "a.npy", x, "no option compress", { compress = true } },
      { "a.npz", { a = x, b = x:to("bfloat16") }, 'tensor "b": NumPy has no bfloat16' },
      { "a.npz", { x = x }, "no option metadata", { metadata = {} } },
      { "a.npz", { ["\200"] = x }, "UTF-8" },
      { "a.npz", { ["\237\160\128"] = x }, "UTF-8" },
      { "a.npz", { [("n"):rep(70000)] = x }, "65,536 bytes" },
      { "a.npz", { x }, "must be a string without zero bytes, got 1" },
      { "a.npz", moth.nn.Linear(1, 1), "pass its :state_dict()" },
      { "a.safetensors", moth.nn.Linear(1, 1), "pass its :state_dict()" },
      { "a.safetensors", x, "tensors by name" },
      { "a.safetensors", { a = x, b = x:to("meta") }, 'tensor "b": copy_: a tensor on meta has no elements' },
      { "a.safetensors", { a = { b = x } }, 'tensor "a": it must be a tensor, got a table' },
      { "a.safetensors", { a = freed }, "was freed" },
      { "a.safetensors", { ["\255"] = x }, "not UTF-8" },
      { "a.safetensors", { ["a\0b"] = x }, "zero bytes" },
      { "a.safetensors", { __metadata__ = x }, "keeps that name" },
      { "a.safetensors", {}, 'metadata "step" must be a string, got 3', { metadata = { step = 3 } } },
      { "a.h5", { x = x }, "must end in .safetensors, .npy, .npz, .pt or .pth" },
      { "a.pt", { ["\255"] = x }, "not UTF-8" },
      { "absent/a.npy", x, "its folder does not exist" },
    }) do
      raises(function() moth.save(folder .. case[1], case[2], case[4]) end, "save: " .. folder .. case[1], case[3])
    end
    assert.same({ "a.npy\na.npz\na.safetensors\n", 0 }, { support.list(folder), support.count_open(folder) })
    for _, name in ipairs(names) do
      assert.equal("old", read(folder .. name))
    end
    helpers.shell(("cd %s && mkdir folder.npy && ln -s loop.npy loop.npy"):format(folder))
    raises(function() moth.save(folder .. "folder.npy", x) end, "it is a folder")
    raises(function() moth.save(folder .. "loop.npy", x) end, helpers.is_windows and "resolved" or "ymbolic link")
  end)

  it("leaves the old file whole when the disk takes no more", function()
    -- Under this limit of 4,096 bytes, the last case fits in its draft and fails as libzip packs it.
    for name, count in pairs({ ["a.safetensors"] = 9999, ["a.npz"] = 9999, ["b.npz"] = 990 }) do
      local path = write(folder .. name, "old")
      local code = ("local moth = require('moth') moth.save(%q, { x = moth.ones({ %d }) })"):format(path, count)
      local output = helpers.launch({ "-e", code }, "trap '' XFSZ; prlimit --fsize=4096")
      assert.matches(
        name .. ": .*" .. (name == "b.npz" and helpers.is_windows and "Write error" or support.TOO_LARGE),
        output
      )
      assert.same({ name .. "\n", "old" }, { support.list(folder), read(path) })
      os.remove(path)
    end
  end)

  it("leaves the old file whole when the process is killed in the middle", function()
    local contents = { npy = "x", npz = "{ x = x }", safetensors = "{ x = x }" }
    contents.mothgraph = "moth.trace(function() return -x end)"
    for extension, content in pairs(contents) do
      local path = write(folder .. "a." .. extension, "old")
      local code = ("local moth = require('moth') local x = moth.rand({ 9999 }) moth.save(%q, %s)"):format(
        path,
        content
      )
      local _, status = helpers.launch({ "-e", code }, "prlimit --core=0 --fsize=4096")
      assert.same({ 128 + 25, "old" }, { status, read(path) }) -- SIGXFSZ
    end
  end)

  it("lets a mode yield, and cleans up after a coroutine that is dropped", function()
    local pausing = moth.mode({
      name = "pausing",
      fallback = function(_, call)
        coroutine.yield()
        return call:forward()
      end,
    })
    local x = counting(2, 3):transpose(1, 2)
    local jobs = { coroutine.create(moth.with), coroutine.create(moth.with) }
    assert(coroutine.resume(jobs[1], pausing, moth.save, folder .. "a.npz", { x = x }))
    assert(coroutine.resume(jobs[2], pausing, moth.save, folder .. "b.npz", { x = x }))
    assert(coroutine.resume(jobs[1]))
    jobs[2] = nil
    collectgarbage()
    collectgarbage()
    assert.equal("a.npz\n", support.list(folder))
    same_elements(x, moth.load(folder .. "a.npz").x)
  end)
end)

describe("what Moth saves", function()
  local python = os.getenv("MOTH_PYTHON")
  local lacking = "MOTH_PYTHON is not set, as make test sets that up only with micromamba, mamba or conda"
  if not python then return pending("is read by NumPy and safetensors: " .. lacking) end

  it("is read by NumPy and safetensors", function()
    -- Each dtype's name in safetensors, and the bytes of 1 in it.
    local dtypes = {
      { "bfloat16", "BF16", "803f" },
      { "bool", "BOOL", "01" },
      { "float16", "F16", "003c" },
      { "float32", "F32", "0000803f" },
      { "float64", "F64", "000000000000f03f" },
      { "int32", "I32", "01000000" },
      { "int64", "I64", "0100000000000000" },
      { "int8", "I8", "01" },
      { "uint8", "U8", "01" },
    }
    local tensors, as_numpy, as_safetensors = {}, "", "[('note', 'é\"')]\n"
    for _, row in ipairs(dtypes) do
      local dtype, one, zero = row[1], row[3], ("0"):rep(#row[3])
      tensors[dtype] = moth.tensor({ { 1, 1, 0 }, { 0, 1, 0 } }):to(dtype):transpose(1, 2)
      local rest = " 3x2 " .. table.concat({ one, zero, one, one, zero, zero }) .. "\n"
      as_safetensors = as_safetensors .. dtype .. " " .. row[2] .. rest
      as_numpy = as_numpy .. (dtype == "bfloat16" and "" or dtype .. " " .. dtype .. rest)
    end
    tensors["z/empty"], tensors["é 0-d"] = moth.zeros({ 0, 3 }), moth.tensor(1)
    local odd = "z/empty %s 0x3 \né 0-d %s  0000803f\n"
    as_safetensors, as_numpy = as_safetensors .. odd:format("F32", "F32"), as_numpy .. odd:format("float32", "float32")

    moth.save(folder .. "a.safetensors", tensors, { metadata = { note = 'é"' } })
    tensors.bfloat16 = nil
    moth.save(folder .. "b.npz", tensors)
    moth.save(folder .. "c.npz", tensors, { compress = true })
    moth.save(folder .. "d.npz", {})
    moth.save(folder .. "e.npy", moth.tensor({ 1, 2 }, { dtype = "int8" }))
    local output = helpers.shell(("%s %s %s*"):format(helpers.quote(python), sample("read.py"), folder))
    assert.equal(as_safetensors .. as_numpy .. as_numpy .. "array int8 2 0102\n", output)
  end)
end)
