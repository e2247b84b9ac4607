-- Runs on the full build, and tries the one that `make small` puts in its folder `small`.
local helpers = require("spec.support.helpers")

local SMALL = helpers.build .. "/small"

local function run(build, code)
  return helpers.shell(("%s/moth -e %s"):format(build, helpers.quote('local moth = require("moth") ' .. code)))
end

local function stripped_size(library)
  local copy = os.tmpname()
  local output = helpers.shell(("strip -o %s %s && stat -c %%s %s"):format(copy, library, copy))
  os.remove(copy)
  return assert(tonumber(output), output)
end

local function make(arguments) return helpers.shell("MAKEFLAGS= make -n BUILD=" .. SMALL .. "/unused " .. arguments) end

local function kept_ops(list)
  local rule = helpers.quote("kept: ; @echo $(KEPT_OPS)")
  local output = helpers.shell(("MAKEFLAGS= make -s --eval %s kept OPS='%s'"):format(rule, list))
  local set = {}
  for name in output:gmatch("%S+") do
    set[name] = true
  end
  return set
end

describe("the size of the library", function()
  it("is under 5 MB in full", function() assert.is_true(stripped_size(helpers.build .. "/libmoth.so") < 5e6) end)

  it("is under 300 KB for matmul, add and relu in float32", function()
    local size = stripped_size(SMALL .. "/libmoth.so")
    assert.is_true(size < 300e3, size .. " bytes")
  end)
end)

describe("a small build", function()
  it("gives the full build's results, for a product too that BLAS would run", function()
    local code = [[
      local a, b = moth.ones({ 300, 300 }), moth.full({ 300, 300 }, 0.5)
      a[2], b[3] = -1, 2
      local y = (a:matmul(b) + moth.tensor({ 0.25 })):relu():add_(1)
      print(y:get(1, 1), y:get(2, 300), y[3]:to("float64"):totable()[7], y)
    ]]
    local output, status = run(SMALL, code)
    assert.same({ run(helpers.build, code) }, { output, status })
    assert.matches("^152.75\t1\t152.75\t", output)
  end)

  it("converts between all dtypes as the full build does", function()
    local code = [[
      local dtypes = "bool uint8 int8 int32 int64 float16 bfloat16 float32 float64"
      local numbers = { 0, 1, -1, 0.1, -2.5, 255, 70000, 2 ^ 24 + 1, -2 ^ 40, 1e300, 0 / 0 }
      local x = moth.tensor(numbers, { dtype = "float64" })
      for from in dtypes:gmatch("%S+") do
        for to in dtypes:gmatch("%S+") do
          for _, value in ipairs(x:to(from):to(to, { copy = true }):totable()) do io.write(tostring(value), " ") end
        end
      end
    ]]
    assert.same({ (run(helpers.build, code)), 0 }, { run(SMALL, code) })
  end)

  it("has modes, wrappers and libraries, which may name what it left out", function()
    local code = [[
      local double = moth.mode({ name = "double", ops = {
        exp = moth.fallthrough, var = moth.fallthrough, relu = function(_, call) return call:forward() + call[1] end,
      } })
      local function open(self, call) return self:unwrap(call):forward() end
      local Plain = moth.wrapper({ name = "plain", fallback = open })
      local game = moth.library("game")
      game:def("next(Tensor x) -> Tensor")
      game:impl("next", function(x) return x:relu() + 1 end)
      print(moth.scope(moth.with, double, moth.relu, moth.ops.game.next(Plain:wrap(moth.ones({})))):item())
    ]]
    assert.same({ "4\n", 0 }, { run(SMALL, code) })
  end)

  it(
    "offers no mode that it left out",
    function()
      assert.matches(
        "The built-in modes are left out of this build.",
        (helpers.shell(SMALL .. "/moth --help")),
        1,
        true
      )
    end
  )

  for code, message in pairs({
    ["x:exp()"] = "exp: this op was left out of this build of Moth; add it to OPS",
    ["x:exp_()"] = "exp_: this op was left out",
    ["x:to('meta'):sum()"] = "sum: this op was left out",
    ["moth.linear(x, x)"] = "linear: this op was left out",
    ["moth.var(x)"] = "var: this op was left out",
    ["local _ = x:to('int32') + 1"] = "add: int32 was left out of this build of Moth; add it to DTYPES",
    ["x:to('float64'):matmul(x:to('float64'))"] = "matmul: float64 was left out",
    ["x:to('cuda')"] = "left out of this build of Moth; add it to BACKENDS",
    ["pcall(require, 'moth.nn') return moth.nn"] = "moth.nn was left out of this build of Moth; build it with",
    ["moth.load('x.npy')"] = "was left out of this build",
    ["x:requires_grad_():relu()"] = "was left out of this build",
  }) do
    it("says what it lacks for " .. code, function()
      local output, status = run(SMALL, "local x = moth.ones({ 2, 2 }) " .. code)
      assert.equal(1, status, output)
      assert.matches("^moth: %(command line%):1: ", output)
      assert.matches(message, output, 1, true)
    end)
  end
end)

describe("the choice of ops", function()
  it("takes in what they run, at any depth, and nothing else", function()
    local kept = kept_ops("argmax rand_like relu_ index")
    for _, name in ipairs({ "argmax", "max", "rand", "relu", "nonzero", "tensor", "item" }) do
      assert.is_true(kept[name], name)
    end
    assert.is_nil(kept.min or kept.add or kept.randn)
  end)

  it("refuses a name that there is not", function()
    assert.matches("OPS cannot be 'matmull'", (make("OPS=matmull")), 1, true)
    assert.matches("DTYPES cannot be 'float'", (make("DTYPES=float")), 1, true)
    assert.matches("BACKENDS must have cpu", (make("BACKENDS=cuda")), 1, true)
  end)

  it("follows a current list of what each op needs", function()
    local printed = helpers.launch({ "tools/selection/needs.lua" })
    assert(printed == helpers.shell("cat tools/selection/needs.mk"), "needs.mk is stale; run make reference")
  end)
end)
