local helpers = require("spec.support.helpers")

describe("the convolutional network", function()
  it("reaches 85% on Fashion-MNIST in one epoch", function()
    local output, status = helpers.launch({ "examples/cnn.lua", "--device", "cpu" })
    assert.equal(0, status, output)
    assert.is_true(tonumber(output:match("test accuracy ([%d.]+)")) >= 85, output)
  end)
end)
