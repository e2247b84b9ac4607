--- The built-in primitives that have no CUDA kernel, and so run on the CPU. The matrix holds their results.
local helpers = require("spec.support.helpers")
local moth = require("moth")

local close, raises = helpers.close, helpers.raises
local DEVICE = os.getenv("MOTH_DEVICE") or "cuda"

local function on_gpu(values, dtype) return moth.tensor(values, { dtype = dtype, device = DEVICE }) end

describe("an op without a CUDA kernel", function()
  it("leaves each result on its GPU", function()
    local x = on_gpu({ 1, 3, 2 })
    local values, indices = x:cummax(1)
    assert.same({ x:device(), x:device() }, { values:device(), indices:device() })
    close({ { 1, 3, 3 }, { 1, 2, 2 } }, { values, indices }, 0)
    assert.equal("fallback", moth.explain("cummax", x, 1)[1].how)
  end)

  it("writes to a view once, and not at all if it fails", function()
    local x, source = on_gpu({ { 1, 2 }, { 3, 4 } }), on_gpu({ 9, 5 })
    local column, version = x:select(2, 1), x:version()
    raises(
      function() column:scatter_reduce_(1, on_gpu({ 1, 3 }, "int64"), source, "amax") end,
      "index 3 is out of range"
    )
    assert.equal(column, column:scatter_reduce_(1, on_gpu({ 2, 2 }, "int64"), source, "amax"))
    close({ { 1, 2 }, { 9, 4 } }, x, 0)
    assert.equal(version + 1, x:version())
  end)

  it("runs among the ops of a compiled function and of a graph", function()
    local function fn(x) return (x + 1):cumprod(1) * 2 end
    local x = on_gpu({ 1, 2, 3 })
    close({ 4, 12, 48 }, moth.compile(fn)(x), 0)
    close({ 4, 12, 48 }, moth.trace(fn, x:zeros_like())(x), 0)
  end)

  it("runs its composite on the GPU, if it has one", function()
    local core = moth.library("core", { fragment = true })
    finally(function() core:close() end)
    core:impl("cumprod", function(x, dim) return x:log():cumsum(dim):exp() end)
    assert.equal("composite", moth.explain("cumprod", on_gpu({ 2 }), 1)[1].how)
  end)

  it("is marked in the list of ops, as no other is", function()
    on_gpu({}) -- loads the backend
    local count = 0
    for line in io.lines("docs/ops.md") do
      local name, kind = line:match("^| `([%w_.:]+)%(.* | (primitive[^|]*) |")
      local dump = name and moth.op(name):dump()
      if dump and dump:find("\n  cpu +kernel") then
        assert.equal(dump:find("\n  cuda +kernel") and "primitive" or "primitive, host", kind, name)
        count = count + 1
      end
    end
    assert.is_true(count > 100)
  end)
end)
