require("spec.support.dlpack")("cpu")

local ffi = require("ffi")
local helpers = require("spec.support.helpers")
local moth = require("moth")

local raises = helpers.raises

describe("DLPack", function()
  it("refuses what has no plain elements", function()
    local x = moth.ones({ 2 })
    raises(function() moth.to_dlpack(x:clone():requires_grad_()) end, "to_dlpack", "detach it first")
    raises(function() moth.to_dlpack(helpers.forwarding_wrapper("held"):wrap(x)) end, "to_dlpack", "'held'")
    raises(function() moth.to_dlpack(x:to_sparse()) end, "to_dlpack", "sparse")
    raises(function() moth.to_dlpack(x:to("meta")) end, "to_dlpack", "no device like meta")
    raises(function() moth.to_dlpack({}) end, "to_dlpack", "expected a tensor")
    local borrowed = moth.from_pointer(ffi.new("float[2]"), { 2 })
    borrowed:revoke()
    raises(function() moth.to_dlpack(borrowed) end, "to_dlpack", "revoked")
  end)

  it("leaves the pointer with the caller if a scan refuses the call", function()
    local x = moth.ones({ 2 })
    local pointer = moth.to_dlpack(x)
    raises(function()
      moth.scan(function() return moth.from_dlpack(pointer) end, x, 1)
    end, "calls from_dlpack")
    collectgarbage()
    collectgarbage()
    assert.equal(2, moth.from_dlpack(pointer):sum():item())
  end)

  it("takes only a pointer", function()
    for _, value in ipairs({ 1, "text", {}, io.stdout, ffi.new("int64_t", 8) }) do
      raises(function() moth.from_dlpack(value) end, "from_dlpack", "a pointer")
    end
    raises(function() moth.from_dlpack(ffi.cast("void *", 0)) end, "from_dlpack", "null")
  end)
end)
