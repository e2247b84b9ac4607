--- Random stacks of modes, wrappers and levels over random programs. As a stack grows, each new layer is held against a
--- loop, finite differences or a plain call of the stack below it: the result is right, or it is a clear error.
local layers = require("spec.support.stacks.layers")
local moth = require("moth")
local random_program = require("spec.support.stacks.programs")
local reference = require("spec.support.reference")

jit.off(true, true)

local SEEDS, FIRST = tonumber(os.getenv("MOTH_SEEDS")) or 16, tonumber(os.getenv("MOTH_FIRST_SEED")) or 1

--- What a layer may say instead of giving a result.
local REFUSALS = {
  "was changed through another view",
  "needs a tensor that has been changed in place",
  "cannot write",
  "a gradient would be lost",
  ": it cannot run",
  "values: it does not support nested tensors", -- under a wrapper that hides the method
  "a graph cannot stand for the function",
}

local names = {}
for name in pairs(layers) do
  names[#names + 1] = name
end
table.sort(names)

local function is_refusal(message)
  for _, text in ipairs(REFUSALS) do
    if message:find(text, 1, true) then return true end
  end
end

local function draw(shape) return moth.randn(shape, { dtype = "float64" }) end

--- Gives how many layers were right, and whether one then refused. `story` tells what has been tried.
local function try(seed, story)
  reference.seed(seed * 7919)
  moth.seed(seed)
  story[1] = random_program()
  local make = assert(
    loadstring(("local moth, k, i, twist = select(1, ...) return function(x, c) %s end"):format(story[1]), "@program")
  )
  local f = make(moth, draw({ 2, 3 }), moth.tensor({ 3, 1 }, { dtype = "int64" }), moth.ops.stacks.twist)
  local args, height = { draw({ 2, 3 }), draw({ 3 }) }, reference.integer(2, 6)
  local result, levels = f(unpack(args)), 0
  for count = 1, height do
    local is_level = levels < 3 and reference.integer(1, 2) == 1
    local name = reference.pick(is_level and { "vmap", "grad", "jvp" } or names)
    if count == height then name = reference.pick({ name, name, name, "backward", "backward", "no_grad" }) end
    local clashes = (name == "backward" or name == "no_grad") and story.has_backward
    if clashes or name == "no_grad" and count < height then name = "scope" end
    story.has_backward = story.has_backward or name == "backward"
    levels = levels + (is_level and 1 or 0)
    story[#story + 1] = name
    local ok, under, suiting, expected, summary = pcall(layers[name], f, args, result)
    if ok then
      ok, result = pcall(under, unpack(suiting))
    end
    if not ok then
      local message = tostring(suiting and result or under)
      assert(is_refusal(message), message)
      return count - 1, true
    end
    moth.testing.assert_close(summary and summary(result) or result, expected, { rtol = 1e-4, atol = 1e-6 })
    f, args = under, suiting
  end
  return height, false
end

describe("a random stack over a random program", function()
  it("is right, or is a clear error", function()
    local lib = moth.library("stacks")
    finally(function() lib:close() end)
    lib:def("twist(Tensor x, Tensor by) -> Tensor")
    lib:impl("twist", "cpu", function(x, by) return x:sin():roll(1, -1) * by end)
    lib:impl("twist", "meta", function(x) return x:clone() end)
    lib:derivative("twist", {
      x = function(grad, _, x, by) return (grad * by):roll(-1, -1) * x:cos() end,
      by = function(grad, _, x) return grad * x:sin():roll(1, -1) end,
    })
    local right, refused, failures = 0, 0, {}
    for seed = FIRST, FIRST + SEEDS - 1 do
      local story = {}
      local ok, count, has_refused = pcall(try, seed, story)
      if ok then
        right, refused = right + count, refused + (has_refused and 1 or 0)
      else
        failures[#failures + 1] = ("seed %d, under %s: %s\n%s"):format(
          seed,
          table.concat(story, " < ", 2),
          count,
          story[1]
        )
      end
    end
    assert(not failures[1], table.concat(failures, "\n\n"))
    local counts = ("%d stacks were refused, and %d layers were right"):format(refused, right)
    assert(refused <= SEEDS / 4 + 1 and right >= 2 * SEEDS, counts)
  end)
end)
