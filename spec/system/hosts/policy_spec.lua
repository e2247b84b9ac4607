--- examples/policy, from its ONNX file to the C program. policy.py has recorded policy.txt from ONNX Runtime.
local files = require("spec.io.files.support")
local helpers = require("spec.support.helpers")
local moth = require("moth")

local function numbers_in(text)
  local numbers = {}
  for number in text:gmatch("%-?[%d.]+") do
    numbers[#numbers + 1] = tonumber(number)
  end
  return numbers
end

describe("the policy example", function()
  local folder, path
  before_each(function()
    folder = files.make_folder()
    path = folder .. "policy.mothgraph"
  end)
  after_each(function() files.remove_folder(folder) end)

  local function play() return helpers.shell(("%s/policy %s"):format(helpers.build, helpers.quote(path))) end

  it("plays as on ONNX Runtime, and asks for no memory once it is warm", function()
    assert.same({ "", 0 }, { helpers.launch({ "convert", "examples/policy/policy.onnx", path }) })
    local output, status = play()
    assert.equal(0, status, output)
    local frames = assert(output:match("^(.*\n)0 requests for memory in the second wave\n$"), output)
    local found, wanted = numbers_in(frames), numbers_in(files.read("spec/system/hosts/policy.txt"))
    moth.testing.assert_close(moth.tensor(found), moth.tensor(wanted), { rtol = 0, atol = 5e-4 })
  end)

  it("says what is wrong with another policy", function()
    local function saved(width, ...)
      local position, memory = moth.zeros({ 1, 2 }), moth.zeros({ 1, width })
      local graph = moth.trace(function(...) return ... end, position, moth.dynamic(memory, { "agents" }))
      moth.save(path, graph:named(...))
      return { play() }
    end
    assert.same({ "graph: it has no input named 'position'; it has 'input1', 'input2'\n", 1 }, saved(16))
    local wanted = "graph: input 'memory' must be float32 [agents,8] on cpu, got float32 1x16 on cpu\n"
    assert.same({ wanted, 1 }, saved(8, { "position", "memory" }, { "thrust", "next_memory" }))
  end)
end)
