local examples = require("spec.system.manual.examples")
local files = require("spec.io.files.support")
local helpers = require("spec.support.helpers")
local pages = require("spec.system.manual.pages")
local short_data = require("spec.support.short_data")

describe("the manual", function()
  local data, folder

  setup(function() data = short_data(files.make_folder(), 128) end)
  teardown(function() files.remove_folder(data) end)
  before_each(function() folder = files.make_folder() end)
  after_each(function() files.remove_folder(folder) end)

  for _, page in ipairs(pages.all()) do
    if page.blocks[1] then
      it("has examples that do what it says, in " .. page.path, function() examples.check(page, folder, data) end)
    end
  end

  it(
    "shows examples/count.lua as it is",
    function() assert.equal(files.read("examples/count.lua"), pages.blocks(pages.read("README.md"), "lua")[2].text) end
  )

  it("ports a model that takes the weights of its Python twin, and gives the same scores", function()
    local compare = [[
      local recorded = moth.load(%q)
      assert(#model:load_state_dict(recorded, { strict = false }) == 0)
      moth.testing.assert_close(model(recorded.image), recorded.scores)]]
    examples.run_lua(pages.read("docs/pytorch.md"), folder, compare:format(examples.recording))
  end)

  for _, case in ipairs({
    { "", "anything", ":1: nothing runs a block of the kind ''" },
    { "rust", "fn main() {}", ":1: nothing runs a block of the kind 'rust'" },
    { "lua", "assert(false)", "docs/wrong.md:2: assertion failed" },
    { "lua", "print(1 + 1) --> 3", ":2: it prints 2" },
    { "lua", "local x = 2 --> 2", ":2: --> must follow a print" },
    { "lua", "if false then\nprint(2) --> 2\nend", ":3: this line never ran" },
    { "sh", "moth --fast\ntrue", "there is no option --fast" },
    { "sh", "make tea", "no test runs: make tea" },
    { "sh", "ln -s nowhere link", "a link leads nowhere" },
    { "c", "int nobody_compiles_this;", "it is in no source file" },
    { "c", "/* unused.c */", "nothing uses unused.c" },
    { "text", "never printed", "the page prints only" },
    { "prompt", "> 1 + 1\n3", "the prompt answers" },
    { "python", "pass", "PyTorch has not run it" },
  }) do
    it("is not allowed a block that is wrong: " .. case[3], function()
      local page = pages.parse("docs/wrong.md", ("```%s\n%s\n```\n"):format(case[1], case[2]))
      helpers.raises(function() examples.check(page, folder, data) end, case[3])
    end)
  end
end)
