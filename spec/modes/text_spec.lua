-- Names and strings that a user chooses come out as the same text, or are refused.
local helpers = require("spec.support.helpers")
local json = require("moth.io.json")
local moth = require("moth")
local support = require("spec.io.files.support")

local raises, x = helpers.raises, moth.ones({ 1 })

local TEXT, CONTROLS, ZERO, STRAY = [["]; }\N\\ <b>&lt; %s é蛾]], "a\n\27b", "a\0b", "a\233b"
local SHOWN = { [TEXT] = TEXT, [CONTROLS] = [[a\010\027b]], [STRAY] = [[a\233b]] }

--- A function, in a file of this name, that runs one op.
local function in_file(name) return assert(loadstring("return function(x) return (x:neg()) end", "@" .. name))() end

describe("text", function()
  local folder
  before_each(function() folder = support.make_folder() end)
  after_each(function() support.remove_folder(folder) end)

  local function through(extension, value, options)
    moth.save(folder .. "a." .. extension, value, options)
    return moth.load(folder .. "a." .. extension, { metadata = true })
  end

  it("is refused as the name of a library, an op or an argument", function()
    local lib = moth.library("texts")
    finally(function() lib:close() end)
    for _, text in ipairs({ TEXT, CONTROLS, STRAY }) do
      raises(function() moth.library(text) end, "letters, digits and underscores")
      raises(function() lib:def(text .. "(Tensor x) -> Tensor") end, "bad schema")
      raises(function() lib:def("f(Tensor " .. text .. ") -> Tensor") end, "bad schema")
    end
  end)

  it("names a script in the profiler's trace, and in the log", function()
    for name, shown in pairs(SHOWN) do
      local profile, logged = require("moth.modes.profile")({ by_line = true }), nil
      local log = require("moth.modes.log")({ write = function(line) logged = line end })
      moth.with(profile, moth.with, log, in_file(name), x)
      profile:save(folder .. "a.json")
      local file = assert(io.open(folder .. "a.json"))
      assert.equal(shown .. ":1", assert(json.decode(file:read("*a"))).traceEvents[1].args.source)
      file:close()
      assert.equal(shown .. ":1: neg(float32[1]) -> float32[1]", logged)
    end
  end)

  it("is one line of a graph's text, which Lua reads back", function()
    for _, text in ipairs({ TEXT, CONTROLS, ZERO, STRAY }) do
      local graph = moth.trace(function() return text end)
      assert.same({ text, text }, { graph(), loadstring(tostring(graph):match("^graph%(%)\n  ([^%c\233]*)$"))() })
    end
  end)

  it("is escaped for Graphviz, and a long label broken into lines", function()
    local dot = moth.trace(function(t) return in_file('a\\N"&\233')(t), '"];\\N&lt;\n\233' end, x):to_dot()
    assert.matches([[tooltip="a\\\\N\"&amp;\\\\233:1"]], dot, 1, true)
    assert.matches([[label="return %2, \"\\\"];\\\\N&amp;lt;\\010\\233\""]], dot, 1, true)
    local long = moth.trace(function() return ("蛾"):rep(100) end):to_dot()
    assert.matches(("蛾"):rep(64) .. [[\n" + "]] .. ("蛾"):rep(36) .. [[\""]], long, 1, true)
  end)

  it("names tensors and metadata in files, as far as each format has room", function()
    for _, text in ipairs({ TEXT, CONTROLS }) do
      local tensors, metadata = through("safetensors", { [text] = x }, { metadata = { [text] = text .. ZERO } })
      assert.same({ text, { [text] = text .. ZERO } }, { next(tensors), metadata })
    end
    assert.equal(TEXT, (next((through("npz", { [TEXT] = x })))))
    raises(function() through("npz", { [CONTROLS] = x }) end, "cannot name a zip entry")
    raises(function() through("safetensors", { a = x }, { metadata = { a = STRAY } }) end, "not UTF-8")
  end)

  it("keys the inputs of a saved graph, and is its result", function()
    local function traced(key, result)
      return moth.trace(function(inputs) return { [key] = -inputs[key] }, result end, { [key] = x })
    end
    for key, result in pairs({ [TEXT] = TEXT, [CONTROLS] = CONTROLS, [ZERO] = STRAY }) do
      local outputs, got = through("mothgraph", traced(key, result))({ [key] = x })
      assert.same({ -1, result }, { outputs[key]:item(), got })
    end
    raises(function() through("mothgraph", traced(STRAY, "")) end, "not UTF-8")
    raises(function() through("mothgraph", traced("a", ZERO)) end, "cannot hold a result with a zero byte")
  end)
end)
