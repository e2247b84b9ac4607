local examples = require("spec.manual.examples")
local files = require("spec.files.support")
local helpers = require("spec.helpers")
local pages = require("spec.manual.pages")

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

  it("tools/reference.lua writes the op reference and the annotations that are committed", function()
    helpers.shell(("mkdir %s/docs %s/annotations"):format(folder, folder))
    assert.same({ "", 0 }, { helpers.launch({ "tools/reference.lua", folder }) })
    for _, path in ipairs({ "docs/ops.md", "annotations/ops.lua" }) do
      assert(files.read(path) == files.read(folder .. path), path .. " is stale; run make reference")
    end
  end)

  -- spec/manual runs every kind of block, but once. This suite also runs under the sanitizers, and on a current LuaJIT.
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
