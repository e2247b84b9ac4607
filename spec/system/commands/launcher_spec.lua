local helpers = require("spec.support.helpers")

local launch, quote = helpers.launch, helpers.quote

local NEG = "require('moth').ones({ 2 }):neg()"

--- A mode's file, which prints its label and how many calls it saw.
local COUNTER = [[
  return function(options)
    return require("moth").mode({
      name = "counter", count = 0, label = options and options.label or "count",
      fallback = function(self, call)
        self.count = self.count + 1
        if options and options.loud then io.write(self.label, " ") end
        return call:forward()
      end,
      report = function(self) print(self.label .. "=" .. self.count) end,
    })
  end
]]

local folder

local function file(name, text)
  local path = folder .. "/" .. name
  local out = assert(io.open(path, "w"))
  out:write(text)
  out:close()
  return path
end

describe("the launcher", function()
  setup(function() folder = helpers.shell("mktemp -d"):match("[^\n]+") end)
  teardown(function() helpers.shell("rm -r " .. quote(folder)) end)

  it("runs each -e and then the script, with its arguments", function()
    local script = file("args.lua", "print(Greeting, #arg, arg[0]:match('args.lua'), arg[1], ...)")
    local words = { "-e", "Greeting = 'a'", "-e", "Greeting = Greeting .. 'b'", script, "-e", "two words" }
    assert.same({ "ab\t2\targs.lua\t-e\t-e\ttwo words\n", 0 }, { launch(words) })
  end)

  it(
    "reads a script from standard input",
    function()
      assert.same({ "tensor(7.)\n", 0 }, { launch({ "-", "7" }, "echo 'print(require[[moth]].tensor(... + 0))' |") })
    end
  )

  it("finds modules beside the script", function()
    file("sibling.lua", "return 42")
    assert.same({ "42\n", 0 }, { launch({ file("main.lua", "print((require('sibling')))") }) })
  end)

  it("answers --help and --version", function()
    assert.matches("^usage: moth .*profile", (launch({ "--help" })))
    assert.matches("moth " .. require("moth").version, launch({ "--version" }), 1, true)
  end)

  it("shows an error with the script's lines and none of its own", function()
    local output, status = launch({ file("bad.lua", "local moth = require('moth')\nmoth.ones({ 2 }):softmax(5)") })
    assert.equal(1, status)
    assert.matches("^moth: [^\n]*bad%.lua:2: softmax: ", output)
    assert.not_matches("internal", output)
  end)

  it("shows the script's lines inside a block", function()
    local code =
      "local moth = require('moth')\nlocal function layer()\nerror('boom')\nend\nmoth.scope(function()\nlayer()\nend)"
    local output = launch({ file("deep.lua", code) })
    assert.matches("boom\n  from [^\n]*:3: in function 'layer'\n  from [^\n]*:6: [^\n]*\n  from [^\n]*:5: ", output)
  end)

  it("keeps a compiled loop over a table from skipping entries", function()
    local code = [[
      local row, skipped = { 1, 2, 3, 4, 5 }, 0
      local rows = { a = row, b = row, c = row, d = row, e = row }
      local function leave_the_trace(...) for _ = 1, 100 do end end
      for _ = 1, 100000 do
        leave_the_trace()
        local by_pairs, by_next = 0, 0
        for _, each in pairs(rows) do for _ in pairs(each) do end by_pairs = by_pairs + 1 end
        for _, each in next, rows do for _ in next, each do end by_next = by_next + 1 end
        skipped = skipped + 10 - by_pairs - by_next
      end
      print(skipped, next({}), select(2, pcall(function() pairs() end)))]]
    local wanted = "0\tnil\t(command line):11: bad argument #1 to 'pairs' (table expected, got nil)\n"
    assert.same({ wanted, 0 }, { launch({ "-e", code }) })
  end)

  it("prepares a LuaJIT that has no compiler", function()
    local code = "jit.opt, package.loaded['jit.opt'] = nil, nil require('moth').prepare_luajit() print(1)"
    assert.same({ "1\n", 0 }, { launch({ "-e", code }) })
  end)

  describe("on Ctrl-C", function()
    -- The script signals itself, without a branch, so that a compiled loop stays on its trace.
    local START = [[
      local moth, ffi = require("moth"), require("ffi")
      ffi.cdef("int raise(int);")
      local x, signals = moth.ones({ 4 }), ffi.new("int[3]", 0, 2, 0)
      local function press_at(i) ffi.C.raise(signals[math.min(math.max(i - 4999, 0), 2)]) end
    ]]
    local WITH_SIGINT = "env --default-signal=INT" -- a shell's background jobs ignore it

    for _, body in ipairs({ "x:add_(x)", "moth.ones({ 2 })", "moth.scope(x.exp, x)" }) do
      it("raises an error that a script can catch, in a loop of " .. body, function()
        local code = START .. "print(pcall(function() for i = 1, 1e5 do press_at(i) %s end end)) print(x:numel())"
        local wanted = "false\t%(command line%):%d: interrupted by Ctrl%-C\n4\n$"
        local output, status = launch({ "-e", code:format(body) }, WITH_SIGINT)
        assert.equal(0, status, output)
        assert.matches(wanted, output)
      end)
    end

    it("prints the reports, and ends by the signal", function()
      local words = { "--mode", file("counter.lua", COUNTER), "-e", START .. "press_at(5000) print('went on')" }
      local output, status = launch(words, WITH_SIGINT)
      assert.equal(130, status, output)
      assert.matches("^moth: [^\n]*interrupted by Ctrl%-C\n.*count=1\n", output)
      assert.not_matches("went on", output)
    end)

    it("leaves the old file and no draft, in the middle of a save", function()
      local code = [[
        local path = "%s/saves/w.safetensors"
        moth.save(path, { a = x })
        local pressing = moth.mode({ name = "press", ops = { copy_ = function() press_at(5000) end } })
        print(pcall(moth.with, pressing, moth.save, path, { a = x, b = x:slice(1, 1, -1, 2) }))
        print(moth.load(path).b)]]
      helpers.shell("mkdir " .. quote(folder .. "/saves"))
      local output = launch({ "-e", START .. code:format(folder) }, WITH_SIGINT)
      assert.matches("^false\t[^\n]*interrupted by Ctrl%-C\nnil\n$", output)
      assert.equal("w.safetensors\n", (helpers.shell("ls " .. quote(folder .. "/saves"))))
    end)
  end)

  it("runs a built-in mode with options", function()
    local trace = folder .. "/run.json"
    local output, status = launch({ "--mode", "profile:by_line,trace=" .. trace, "-e", NEG })
    assert.equal(0, status)
    assert.matches("\nneg +1 [^\n]*%(command line%):1\n", output)
    assert.matches('"name":"neg"', (helpers.shell("cat " .. quote(trace))))
  end)

  it("runs a file that returns a mode, whatever its fields are named", function()
    local definition = "{ name = 'm', include = {}, ops = { item = function() return 5 end } }"
    local mode = file("plain.lua", "return require('moth').mode(" .. definition .. ")")
    assert.same({ "5\n", 0 }, { launch({ "--mode=" .. mode, "-e", "print(" .. NEG .. ":item())" }) })
  end)

  it("puts a later mode inside an earlier one", function()
    local mode = file("counter.lua", COUNTER)
    local words = { "--mode", mode .. ":label=a,loud", "--mode", mode .. ":label=b,loud", "-e", NEG }
    assert.same({ "b a b a a=2\nb=2\n", 0 }, { launch(words) })
  end)

  for _, case in ipairs({
    { "", 0 },
    { "os.exit(3)", 3, env = "ASAN_OPTIONS=detect_leaks=0" }, -- this leaves the state open
    { "os.exit(0, true)", 0 },
    { "error('boom')", 1 },
  }) do
    it(("reports once, and ends with status %d, after '%s'"):format(case[2], case[1]), function()
      local words = { "--mode", file("counter.lua", COUNTER), "-e", NEG, "-e", case[1] }
      local output, status = launch(words, case.env)
      assert.same({ 1, case[2] }, { select(2, output:gsub("count=2\n", "")), status })
    end)
  end

  it("ends cleanly with blocks open and finalizers that use tensors", function()
    local code = [[
      local moth = require("moth")
      Late, Job = newproxy(true), coroutine.wrap(moth.scope)
      Job(moth.no_grad, coroutine.yield, moth.ones({ 2 }))
      getmetatable(Late).__gc = function() print((pcall(moth.ones, { 2 }))) end]]
    assert.same({ "true\n", 0 }, { launch({ "-e", code }) })
  end)

  for _, case in ipairs({
    { { "--fast" }, "--fast" },
    { { "-e" }, "-e needs" },
    { { "no_such_script.lua" }, "no_such_script.lua" },
    { { "-e", "print(1)", "-e", "end" }, "(command line):1" },
    { { "--mode", "profiel", "-e", "print(1)" }, "profile" },
    { { "--mode", "profile:fast", "-e", "print(1)" }, "by_line" },
    { { "--mode", "budget", "-e", "print(1)" }, "coroutine" },
    { { "--mode", "nan:fast", "-e", "print(1)" }, "takes none" },
    { { "--mode", "/dev/null", "-e", "print(1)" }, "must return a mode" },
  }) do
    it("refuses in one line: moth " .. table.concat(case[1], " "), function()
      local output, status = launch(case[1])
      assert.equal(1, status)
      assert.matches("^moth: [^\n]*\n$", output)
      assert.matches(case[2], output, 1, true)
    end)
  end
end)

describe("a module that loads on first use", function()
  it("is tried again after that has run out of stack", function()
    local code = [[
      local x = require("moth").ones({ 1 })
      local function dive() pcall(dive) x = type(x) == "table" and select(2, assert(pcall(tostring, x))) or x end
      dive()
      print(x)]]
    assert.same({ "tensor({1.})\n", 0 }, { launch({ "-e", code }) })
  end)
end)

describe("the prompt", function()
  --- What the prompt prints for these lines, without its banner and its marks.
  local function answers(lines, words)
    local output, status = launch(words or {}, ("printf %%s %s |"):format(quote(table.concat(lines, "\n"))))
    assert.equal(0, status, output)
    return (output:gsub("^moth [^\n]*\n", ""):gsub(">?> ", ""):gsub("\n+$", ""))
  end

  it("prints tensors, lists and several values, and keeps globals", function()
    local lines = { "x = moth.tensor({ 1, 2 })", "x * 2", "x:shape(), nil, 'a'", "{ w = x, [3] = { 'b' } }" }
    local shown = 'tensor({2., 4.})\n{ 2 }\tnil\ta\n{ [3] = { "b" }, w = tensor({1., 2.}) }'
    assert.equal(shown, answers(lines))
  end)

  it(
    "waits for the rest of a statement or an expression",
    function() assert.equal("1\n2\n3", answers({ "for i = 1, 2 do", "print(i)", "end", "1 +", "2" })) end
  )

  it("goes on after an error of any kind", function()
    local output = answers({ "moth.ones({ 2 }):softmax(5)", ")", "error({})", "t = {} t.t = t", "t", "if true then" })
    assert.matches("^softmax: [^\n]*\nstdin:1: [^\n]*\n{}\n{ t = {...} }\nstdin:1: 'end' expected", output)
  end)

  it("keeps a local for the next lines", function()
    local lines =
      { "local a, b = 1, 2", "local function f()", "local a = 5 return a + b end", "f(), a", "local a", "a" }
    assert.equal("7\t1\nnil", answers(lines))
  end)

  it("completes names in a terminal, and remembers lines in the next run", function()
    local home = helpers.shell("mktemp -d"):match("[^\n]+")
    finally(function() helpers.shell("rm -r " .. quote(home)) end)
    local function typed(keys)
      local script = "(until grep -qs '> ' %s; do sleep 0.1; done; printf %s) | HOME=%s timeout 60 script -qfec %s %s"
      local screen = home .. "/screen"
      os.remove(screen)
      return helpers.shell(script:format(screen, quote(keys), home, quote(helpers.build .. "/moth"), screen))
    end
    assert.matches("\n0%.75%s", typed("print(moth.nn.Softs\t()(moth.linspa\t(3, 3, 1)):item()) os.exit()\n"))
    assert.matches("\n0%.75%s", typed("\16\n")) -- Ctrl-P
  end)

  it("opens after -e with -i, under the modes", function()
    local output = answers({ "x:matmul(x)" }, { "--mode", "flops", "-i", "-e", "x = require('moth').ones({ 3 })" })
    assert.matches("^tensor%(3%.%)\n.*total +6 FLOP", output)
  end)
end)

describe("the module in plain LuaJIT", function()
  local library = helpers.build .. "/moth.so"

  local function luajit(code)
    -- A sanitized library loads only if the sanitizer's runtime came first.
    local runtime = helpers.shell("ldd " .. quote(library)):match("libasan%S* => (%S+)")
    local preload = runtime and "LD_PRELOAD=" .. quote(runtime) or ""
    return helpers.shell(
      ("%s LUA_PATH= LUA_CPATH=%s luajit -e %s"):format(preload, quote(helpers.build .. "/?.so"), quote(code))
    )
  end

  it("needs no other file, and sets no global", function()
    local code = [[
      setmetatable(_G, { __newindex = function(_, name) error(name) end })
      local moth = require("moth")
      local x = moth.tensor({ 1, 2 }):requires_grad_()
      moth.with(require("moth.modes.profile")(), function() moth.nn.ReLU()(x * x):sum():backward() end)
      print(x.grad)]]
    assert.same({ "tensor({2., 4.})\n", 0 }, { luajit(code) })
  end)

  it("is the same runtime when opened twice", function()
    local code = [[
      local first = require("moth")
      local x = first.ones({ 1 })
      package.loaded.moth = nil
      local second, third = require("moth"), package.loadlib(%q, "luaopen_moth")()
      collectgarbage()
      print(first == second, first == third, third.neg(x))]]
    assert.same({ "true\ttrue\ttensor({-1.})\n", 0 }, { luajit(code:format(library)) })
  end)

  it("leaves the compiler and the collector as the host set them", function()
    local code = "jit.off() collectgarbage('stop') " .. NEG .. " print((jit.status()), collectgarbage('isrunning'))"
    assert.same({ "false\tfalse\n", 0 }, { luajit(code) })
  end)

  it("raises in a finalizer that runs after it has closed", function()
    local code = [[
      Early = newproxy(true)
      local x = require("moth").ones({ 2 })
      getmetatable(Early).__gc = function() print((pcall(x.neg, x)), (pcall(x.numel, x)), (pcall(x.totable, x))) end]]
    assert.same({ "false\tfalse\tfalse\n", 0 }, { luajit(code) })
  end)
end)
