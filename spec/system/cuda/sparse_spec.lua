local helpers = require("spec.support.helpers")
local moth = require("moth")

describe("sparse_cuda", function()
  require("spec.support.sparse_properties")(it, "cuda")

  it("gets the calls on a sparse tensor that has moved to a GPU", function()
    local s = moth.eye(2):to_sparse():to("cuda")
    assert.same({ "cuda", "cuda" }, { s:device(), s:indices():device() })
    assert.equal("sparse_cuda", moth.explain("matmul", s, moth.ones({ 2 }, { device = "cuda" }))[1].key)
    helpers.raises(function() s:matmul(moth.ones({ 2 })) end, "matmul", "different devices")
  end)
end)
