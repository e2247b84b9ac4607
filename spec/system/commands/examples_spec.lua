local examples = require("spec.system.manual.examples")
local files = require("spec.io.files.support")
local helpers = require("spec.support.helpers")
local moth = require("moth")
local pages = require("spec.system.manual.pages")
local short_data = require("spec.support.short_data")

describe("an example or a tool:", function()
  local folder

  before_each(function() folder = files.make_folder() end)
  after_each(function() files.remove_folder(folder) end)

  it("the Fashion-MNIST example names a file that is missing or cut off", function()
    local name = "/train-images-idx3-ubyte.gz"
    assert.matches("cannot open " .. folder, (helpers.launch({ "examples/fashion_mnist.lua", "1", folder })), 1, true)
    helpers.shell(("head -c 9999 /usr/share/datasets/fashion-mnist%s >%s"):format(name, folder .. name))
    assert.matches(name .. " is damaged", (helpers.launch({ "examples/fashion_mnist.lua", "1", folder })), 1, true)
  end)

  it("the Fashion-MNIST example names a file that does not fit, and reads files that are unpacked", function()
    short_data(folder, 64)
    local images, labels = folder .. "/t10k-images-idx3-ubyte.gz", folder .. "/t10k-labels-idx1-ubyte.gz"
    local function train() return helpers.launch({ "examples/fashion_mnist.lua", "1", folder }) end
    local function refused(path, bytes, cause)
      local good = files.read(path)
      files.write(path, bytes)
      local output, status = train()
      assert.equal(1, status, output)
      assert.matches(path .. " " .. cause, output, 1, true)
      files.write(path, good)
    end
    refused(images, "", "is not an IDX file")
    refused(images, "<!DOCTYPE html>", "is not an IDX file")
    refused(images, files.read(labels), "must hold images of 28x28, but has the shape 64")
    refused(images, files.patch(files.read(images), 4, "\0\0\0\0"), "has the unusable shape 0x28x28")
    refused(images, files.patch(files.read(images), 4, "\255\255\255\255"), "has the unusable shape 4294967295x28x28")
    refused(labels, files.patch(files.read(labels), 7, "\63"):sub(1, -2), "must hold a label for each of the 64 images")
    refused(labels, files.patch(files.read(labels), 8, "\10"), "has the label 10")

    local accuracy = assert(train():match("test accuracy.*"))
    assert(os.rename(images, images:sub(1, -4)))
    assert.equal(accuracy, train():match("test accuracy.*"))
  end)

  it("the Fashion-MNIST example names a checkpoint that is finished, or of another model", function()
    local path = folder .. "run.safetensors"
    local words = { "examples/fashion_mnist.lua", "1", short_data(folder, 64), "--checkpoint", path }
    helpers.launch(words)
    assert.same({ path .. " is already at epoch 1; ask for more epochs to go on\n", 0 }, { helpers.launch(words) })
    local model = moth.nn.Linear(2, 2)
    moth.distributed.save_checkpoint(path, { model = model, optimizer = moth.optim.Adam(model:parameters()) }, 1)
    local output, status = helpers.launch(words)
    assert.equal(1, status)
    assert.matches("load_checkpoint: " .. path .. ": model: ", output, 1, true)
  end)

  it("tools/reference.lua writes the references, the annotations and the chart that are committed", function()
    helpers.shell(("mkdir %s/docs %s/annotations"):format(folder, folder))
    assert.same({ "", 0 }, { helpers.launch({ "tools/reference.lua", folder }) })
    for _, path in ipairs({ "docs/ops.md", "annotations/ops.lua", "docs/header.md", "docs/speed.svg" }) do
      assert(files.read(path) == files.read(folder .. path), path .. " is stale; run make reference")
    end
  end)

  -- spec/system/manual runs each kind of block once. This suite also runs under the sanitizers, and on a newer LuaJIT.
  for _, page in ipairs(pages.all()) do
    if pages.blocks(page, "lua")[1] then
      it("the Lua of " .. page.path .. " runs", function() examples.run_lua(page, folder) end)
    end
  end
end)

describe("examples/count.lua", function()
  it("counts", function()
    local code = 'local _ = require("moth").ones({ 2 }) * 3'
    assert.same({ "2 ops\n", 0 }, { helpers.launch({ "--mode", "examples/count.lua", "-e", code }) })
  end)
end)
