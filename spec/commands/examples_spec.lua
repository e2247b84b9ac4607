local helpers = require("spec.helpers")

local function read(path)
  local file = assert(io.open(path))
  local text = file:read("*a")
  file:close()
  return text
end

describe("the Fashion-MNIST example", function()
  it("names a file that is missing or cut off", function()
    local folder = helpers.shell("mktemp -d"):gsub("\n", "")
    finally(function() helpers.shell("rm -r " .. folder) end)
    local name = "/train-images-idx3-ubyte.gz"
    assert.matches("cannot open " .. folder, (helpers.launch({ "examples/fashion_mnist.lua", "1", folder })), 1, true)
    helpers.shell(("head -c 9999 /usr/share/datasets/fashion-mnist%s >%s"):format(name, folder .. name))
    assert.matches(name .. " is damaged", (helpers.launch({ "examples/fashion_mnist.lua", "1", folder })), 1, true)
  end)
end)

describe("the README's mode", function()
  it("is examples/count.lua, and counts", function()
    assert.matches(read("README.md"):match("```lua\n(.-)```"), read("examples/count.lua"), 1, true)
    local code = 'local _ = require("moth").ones({ 2 }) * 3'
    assert.same({ "2 ops\n", 0 }, { helpers.launch({ "--mode", "examples/count.lua", "-e", code }) })
  end)
end)

describe("the manual", function()
  for page in helpers.shell("grep -l '```lua' docs/*.md"):gmatch("[^\n]+") do
    it("has examples that run, in " .. page, function()
      local code = { 'local moth = require("moth")' }
      for block in read(page):gmatch("```lua\n(.-)```") do
        code[#code + 1] = block
      end
      local output, status = helpers.launch({ "-e", table.concat(code, "\n") })
      assert.equal(0, status, output)
    end)
  end
end)

describe("tools/reference.lua", function()
  it("writes the op reference and the annotations that are committed", function()
    local folder = helpers.shell("mktemp -d"):gsub("\n", "")
    finally(function() helpers.shell("rm -r " .. folder) end)
    helpers.shell(("mkdir %s/docs %s/annotations"):format(folder, folder))
    assert.same({ "", 0 }, { helpers.launch({ "tools/reference.lua", folder }) })
    for _, path in ipairs({ "docs/ops.md", "annotations/ops.lua" }) do
      assert(read(path) == read(folder .. "/" .. path), path .. " is stale; run make reference")
    end
  end)
end)
