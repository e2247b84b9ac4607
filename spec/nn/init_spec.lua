local helpers = require("spec.support.helpers")
local moth = require("moth")

local close, raises, nn = helpers.close, helpers.raises, moth.nn
local init = nn.init

local function parameter(...) return nn.Parameter(moth.full({ ... }, 9)) end

describe("nn.init", function()
  before_each(function() moth.seed(1) end)

  -- A weight of 60x40x5 has a fan_in of 200, and a fan_out of 300. Each row ends in the mean, the std and any bound.
  for _, row in ipairs({
    { "uniform_", { 1, 3 }, 2, 3 ^ -0.5, 3 },
    { "normal_", { { mean = 2, std = 0.5 } }, 2, 0.5 },
    { "trunc_normal_", {}, 0, 0.87963, 2 },
    { "trunc_normal_", { 1, 2, 1, 99 }, 1 + 2 * (2 / math.pi) ^ 0.5, 2 * (1 - 2 / math.pi) ^ 0.5 },
    { "xavier_uniform_", { 2 }, 0, 2 / 250 ^ 0.5, 2 * (6 / 500) ^ 0.5 },
    { "xavier_normal_", {}, 0, 250 ^ -0.5 },
    { "kaiming_uniform_", { 5 ^ 0.5 }, 0, 600 ^ -0.5, 200 ^ -0.5 },
    { "kaiming_normal_", {}, 0, 0.1 },
    { "kaiming_normal_", { { mode = "fan_out", nonlinearity = "tanh" } }, 0, 5 / 3 / 300 ^ 0.5 },
    { "orthogonal_", { 2 }, 0, 2 / 200 ^ 0.5 },
  }) do
    local name, arguments, mean, std, bound = unpack(row)
    it(("%s draws a parameter with a std of %.3f"):format(name, std), function()
      local weight = parameter(60, 40, 5)
      assert(rawequal(weight, init[name](weight, unpack(arguments))) and weight:requires_grad())
      close({ 0, 1 }, { (weight:mean() - mean) / std, weight:std() / std }, 0.03)
      if bound then close(1, weight:amax() / bound, 0.005) end
      local function drawn() return init[name](parameter(3, 2):to("bfloat16"), { generator = moth.generator(7) }) end
      close(drawn(), drawn(), 0)
      assert.same({ 0, 2 }, init[name](parameter(0, 2)):shape())
      assert.equal("meta", init[name](moth.empty({ 3, 2 }, { device = "meta" })):device())
    end)
  end

  it("orthogonal_ makes the rows orthonormal, or the columns if they are fewer, with either sign", function()
    local wide, tall = init.orthogonal_(parameter(3, 2, 4)):flatten(2), init.orthogonal_(parameter(5, 3), 2)
    close({ moth.eye(3), moth.eye(3) * 4 }, { wide:matmul(wide:t()), tall:t():matmul(tall) })
    local positive = 0
    for _ = 1, 100 do
      positive = positive + (init.orthogonal_(parameter(2, 2)):get(1, 1) > 0 and 1 or 0)
    end
    close(0.5, positive / 100, 0.1)
  end)

  it("fills with constants and identities", function()
    close(
      { { 0 }, { 1 }, { 2.5 } },
      { init.zeros_(parameter(1)), init.ones_(parameter(1)), init.constant_(parameter(1), 2.5) }
    )
    close({ { 1, 0, 0 }, { 0, 1, 0 } }, init.eye_(parameter(2, 3)))
    local x = moth.randn({ 1, 4, 3, 3 })
    close(x, x:conv2d(init.dirac_(parameter(4, 2, 3, 5), 2), { padding = "same", groups = 2 }))
  end)

  it("knows the gains", function()
    local gain = init.calculate_gain
    close({ 1, 1, 2 ^ 0.5, 0.75 }, { gain("conv2d"), gain("conv_transpose1d"), gain("relu"), gain("selu") })
    close({ 1.41414286, 1 }, { gain("leaky_relu"), gain("leaky_relu", 1) })
  end)

  it("refuses bad arguments", function()
    raises(function() init.calculate_gain("gelu") end, "init_spec.lua", "nonlinearity must be", '"gelu"')
    raises(function() init.xavier_normal_(parameter(3)) end, "xavier_normal_", "at least 2 dimensions, got {3}")
    raises(function() init.normal_(nn.Linear(1, 1)) end, "normal_: tensor must be a tensor")
    raises(function() init.trunc_normal_(parameter(3), 0, 1, 2, 1) end, "a <= b")
    raises(function() init.trunc_normal_(parameter(3), 9, 0.1) end, "within 7 std")
    raises(function() init.orthogonal_(helpers.ints({ { 1 } })) end, "float dtype, got int64")
    raises(function() init.eye_(parameter(2, 2, 2)) end, "needs a matrix")
    raises(function() init.dirac_(parameter(3, 2, 2), 2) end, "2 groups do not divide 3")
  end)
end)
