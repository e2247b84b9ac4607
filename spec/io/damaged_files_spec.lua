local helpers = require("spec.support.helpers")
local moth = require("moth")
local support = require("spec.io.files.support")

local raises, sample, read, pack, patch = helpers.raises, support.sample, support.read, support.pack, support.patch
local npy, safetensors = support.npy, support.safetensors

describe("a file that is damaged or foreign", function()
  local folder
  before_each(function() folder = support.make_folder() end)
  after_each(function()
    moth.configure({ max_bytes = 0 })
    support.remove_folder(folder)
  end)

  --- Both ways of reading must name the cause, with little memory to spend, and keep nothing.
  local function refuses(bytes, ...)
    local path, before = support.write(folder .. "w.bin", bytes), moth.memory()
    moth.configure({ max_bytes = before.bytes + 2 ^ 16 })
    raises(function() moth.load(path) end, "load: " .. path .. ": ", ...)
    raises(function() moth.decode(bytes) end, "decode: ", ...)
    moth.configure({ max_bytes = 0 })
    assert.is_true(moth.memory().tensors <= before.tensors)
  end

  local function entry(name, dtype, shape, first, last)
    return ('"%s":{"dtype":"%s","shape":[%s],"data_offsets":[%s,%s]}'):format(name, dtype, shape, first, last)
  end

  local function holding(bytes, ...) return safetensors("{" .. table.concat({ ... }, ",") .. "}", ("\0"):rep(bytes)) end

  it("is blamed once, at the script's line", function()
    local message = raises(function() moth.load(sample("objects.npz")) end)
    local wanted = 'load: spec/io/files/objects.npz: tensor "labels": its dtype is "|O" (pickled Python objects; '
      .. "if they are strings, save them with astype(str)), which Moth does not have; a filter can leave it out"
    assert.equal(wanted, message:match("^spec/io/damaged_files_spec.lua:%d+: (.*)"))
  end)

  it("may be no file at all", function()
    helpers.shell("mkfifo " .. folder .. "pipe")
    raises(function() moth.load(folder .. "absent.npy") end, "absent.npy: No such file")
    raises(function() moth.load(folder) end, "it is a folder")
    raises(function() moth.load(folder .. "pipe") end, "not a regular file")
    raises(function() moth.load(sample("fortran.npy") .. "\0.txt") end, "load: the path must be the name of a file")
    raises(function() moth.load() end, "load: the path must be", "got nil")
    raises(function() moth.decode({}) end, "decode: the first argument must be a string")
    assert.equal(0, support.count_open(folder))
  end)

  it("is named for what it is", function()
    refuses("", "it is empty")
    refuses(
      "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n",
      "Git LFS pointer",
      "git lfs pull"
    )
    refuses(read(sample("pickle.pkl")), "pickle")
    refuses(("x"):rep(257) .. "ustar", "a tar archive")
    refuses("\28\0\0\0TFL3", "TensorFlow Lite")
    refuses(":-) is no graph, though it starts with the tag of one", "is not a safetensors")
    refuses("\n<!DOCTYPE html>\n<html>", "HTML")
    refuses("GGUF\3\0\0\0" .. ("\0"):rep(16), "GGUF")
    refuses("\31\139\8\0\0\0\0\0\0\3", "gzip")
    refuses('{"data":{"total_size": 1}}', "JSON text")
    refuses(("\0"):rep(100), "zeros")
    refuses(
      "Entry not found\n",
      'not a safetensors, NumPy, PyTorch, ONNX or graph file: it starts with "Entry not found\\x0a"'
    )
    refuses("\147NUM", "cut off")
  end)

  it("may have a dtype that Moth lacks", function()
    refuses(read(sample("complex.npy")), '"<c16" (complex numbers)')
    refuses(read(sample("object.npy")), "pickled Python objects")
    refuses(read(sample("structured.npy")), "structured", "('x', '<f4')")
    refuses(read(sample("huge_uint64.npz")), 'tensor "hashes": it is uint64, with a value that is too large')
    refuses(holding(1, entry("scale", "F4", 2, 0, 1)), 'tensor "scale": its dtype is "F4"')
  end)

  it("may be safetensors with a bad header", function()
    refuses(("\255"):rep(8) .. "{}", "its header claims", "too large")
    refuses(pack("uint64_t", 9e7) .. "{}", "cut off: its header needs 90000008 bytes, and there are 10")
    refuses(safetensors('{"w":'), "not a valid JSON object")
    refuses(safetensors("[]"), "it is an array")
    refuses(safetensors('{"\255":1}'), "not a valid JSON object")
    refuses(safetensors('{"w":' .. ("["):rep(1e5)), "depth")
    refuses(safetensors('{"w":' .. ("["):rep(2000) .. ("]"):rep(2000) .. "}"), 'tensor "w"', "a dtype and a shape")
    refuses(safetensors('{"__metadata__":{"step":3}}'), 'metadata "step" must be a string')
    refuses(holding(1, entry("w", "U8", 1, 0, 1), entry("w", "U8", 1, 0, 1)), "duplicate", '"w"')
  end)

  it("may be safetensors with sizes that do not add up", function()
    refuses(holding(8, entry("w", "F32", 3, 0, 8)), 'tensor "w"', "3 float32 needs 12 bytes, and its offsets span 8")
    refuses(holding(8, entry("w", "F32", 1e12, 0, 4e12)), 'tensor "w": the file is cut off')
    refuses(holding(0, entry("w", "F32", "4294967296,4294967296", 0, 0)), 'tensor "w": its shape is too large')
    refuses(holding(0, entry("w", "F32", "0,9007199254740993", 0, 0)), 'tensor "w": its shape is too large')
    refuses(holding(1, entry("w", "U8", "1,1,1,1,1,1,1,1,1", 0, 1)), 'tensor "w": it has 9 dimensions')
    for _, size in ipairs({ "-1", "1.5", '"1"', "null", "[1]" }) do
      refuses(holding(1, entry("w", "U8", size, 0, 1)), 'tensor "w": a size in its shape must be an integer from 0')
    end
    refuses(holding(1, entry("w", "U8", 1, 1, 0)), 'tensor "w": its data_offsets')
    refuses(holding(1, entry("w", "U8", 1, -1, 0)), 'tensor "w": its data_offsets')
    refuses(
      holding(3, entry("a", "U8", 2, 0, 2), entry("b", "U8", 2, 1, 3)),
      'tensor "b": its bytes overlap those of "a"'
    )
    refuses(holding(3, entry("a", "U8", 1, 0, 1), entry("b", "U8", 1, 2, 3)), 'tensor "b": there is a gap')
    refuses(holding(3, entry("a", "U8", 1, 0, 1)), "the last 2 bytes belong to no tensor")
  end)

  it("may be a bad .npy", function()
    local good = read(sample("version_2.npy"))
    refuses(good:sub(1, -2), "cut off: 2x3x4 float32 needs 96 bytes, and 95 follow")
    refuses(good .. "more", "do not add up: 4 bytes follow its 2x3x4 float32")
    refuses(good .. good:sub(1, -2), 'tensor "2": it is cut off')
    refuses(npy("<U0", "(100000000000,)", ""), "too much text")
    refuses(npy("<U1", "(100000000000, 0)", ""), "too much text")
    refuses(npy("<U1", "()", "\0\0\0\1"), "no character 16777216")
    refuses(patch(good, 6, "\4"), "its version is 4.0")
    refuses(patch(good, 8, "\255\255\255\255"), "its header claims 4294967295 bytes")
    refuses(npy("<f4", "(100000000000,)", ""), "cut off")
    refuses(npy("<f4", "(" .. ("9"):rep(400) .. ",)", ""), "shape")
    refuses(npy("<f4", "(-1,)", ""), "an integer from 0, got -1")
    refuses(npy("<f4", "(2 3)", ""), "a tuple of integers")
    refuses(support.npy_of("{'descr': '<f4', 'shape': ()}", "1234"), "descr, fortran_order and shape")
  end)

  it("may be a bad .npz", function()
    local good = read(sample("shapes.npz"))
    refuses(good:sub(1, -30), "cut off")
    refuses(patch(good, good:match(".*()empty") - 1, "E"), "damaged", "inconsistent")
    refuses(patch(good, good:find("PK\1\2") - 3, "\1"), 'tensor "counting"', "CRC")
    refuses((good:gsub("\147NUMPY", "plain ")), 'tensor "scalar": it is not a NumPy array')
    refuses((read(sample("little_endian.npz")):gsub("int16%.npy", "int32.npy")), 'two tensors named "uint32"')
  end)

  it("may have a zip entry that lies about its size", function()
    local function lying(content, size, packed)
      local block = "\1" .. pack("uint16_t", #content, 65535 - #content) .. content -- deflate's way to store
      local fields = pack("uint16_t", 20, 0, 8, 0, 33)
        .. pack("uint32_t", 0, packed or #block, size)
        .. pack("uint16_t", 5, 0)
      local member, row = "PK\3\4" .. fields .. "w.npy" .. block, "PK\1\2\20\0" .. fields .. ("\0"):rep(14) .. "w.npy"
      return member .. row .. "PK\5\6" .. pack("uint16_t", 0, 0, 1, 1) .. pack("uint32_t", #row, #member) .. "\0\0"
    end
    local huge, small = npy("|u1", "(4000000000,)", ""), npy("|u1", "(1,)", "x")
    refuses(lying(huge, #huge + 4e9), 'tensor "w"', "zip entry")
    refuses(lying(huge, #huge + 4e9, 4e9), 'tensor "w"', "more bytes than the file has")
    refuses(lying(small .. "more", #small), 'tensor "w"', "zip entry")
  end)

  it("may be too large for the memory allowed", function()
    moth.save(folder .. "a.npz", { a = moth.ones({ 2 }), b = moth.zeros({ 2 ^ 18 }) }, { compress = true })
    collectgarbage()
    collectgarbage()
    refuses(read(folder .. "a.npz"), 'tensor "b": out of memory for 262144 elements')
  end)

  it("gives tensors or a named error after any seeded mutation, and leaks nothing", function()
    math.randomseed(1)
    local path, before = folder .. "w.bin", moth.memory().tensors
    for _, name in ipairs({ "shapes.safetensors", "version_2.npy", "shapes.npz", "names.npz" }) do
      local good = read(sample(name))
      for _ = 1, 150 do
        local at, kind = math.random(#good) - 1, math.random(4)
        local bytes = kind == 1 and good:sub(1, at)
          or patch(good, at, string.char(math.random(0, kind == 2 and 255 or 127)))
        support.write(path, bytes)
        local ok, message = pcall(moth.scope, function() moth.load(path) end)
        assert.is_true(
          ok and kind > 1 or message:find("load: " .. path, 1, true) ~= nil and not message:find("moth/"),
          message
        )
      end
    end
    assert.equal(0, support.count_open(folder))
    assert.is_true(moth.memory().tensors <= before)
  end)
end)

describe("a library that is absent", function()
  it("is named, with what to do", function()
    local absent = require("moth.io.bind")("libabsent", { "libabsent.so.1" }, { start = "void (*)(void)" })
    raises(
      function() absent.start() end,
      "needs the library libabsent; install it",
      helpers.is_windows and "absent.dll" or "libabsent.so.1"
    )
  end)
end)
