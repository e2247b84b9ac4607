-- Simulates a cloth in real time, and then finds the wind that blows it into a given shape, by gradient descent through
-- every step of the simulation. The cloth is a square grid of points, a metre wide, that hangs from two corners.
local flags = require("flags")
local moth = require("moth")
local picture = require("cloth.picture")

local parser = flags.parser("Simulates a cloth, and finds the wind that blows it into a wave.")
parser:option("--size", "Points along each side.", "21", flags.integer(3))
parser:option("--steps", "Of Adam.", "50", flags.integer(0))
parser:option("--picture", "The SVG file to write.", "cloth.svg")
local options = parser:parse()

local SIZE, ON_DEVICE = options.size, { device = options.device }
local SPACING = 1 / (SIZE - 1)
local FRAMES = 60 -- one second
local SUBSTEPS = math.ceil(SIZE / 2) -- in a frame; a finer grid has stiffer springs, which need shorter steps
local DT = 1 / (FRAMES * SUBSTEPS)
local STIFFNESS = 0.25 / DT ^ 2 -- about half of what would be unstable
local DAMPING = 0.01 / DT -- of the springs
local DRAG = 3 -- of the air
local GRAVITY = moth.tensor({ 0, -9.8, 0 }, ON_DEVICE)

--- Each point has a spring to the point that is so many rows down and columns to the right. The first two resist
--- stretching, the next two shearing, and the last two folding.
local NEIGHBOURS = { { 0, 1 }, { 1, 0 }, { 1, 1 }, { 1, -1 }, { 0, 2 }, { 2, 0 } }

--- 0 for the two corners that are pinned, and 1 for the other points.
local FREE = moth.ones({ SIZE, SIZE, 1 }, ON_DEVICE)
FREE[1][1]:zero_()
FREE[1][SIZE]:zero_()

--- The positions, as rows x columns x 3, of a cloth that is bent like a sheet of paper.
---@param angles moth.Tensor from straight down, of the way from each row to the next
---@return moth.Tensor
local function bent(angles)
  local function walk(steps) return (steps * SPACING):cumsum(1):pad({ 1, 0 }):unsqueeze(2):expand({ SIZE, SIZE }) end
  local across = moth.linspace(0, 1, SIZE, ON_DEVICE):expand({ SIZE, SIZE })
  return moth.stack({ across, walk(angles:cos():neg()), walk(angles:sin()) }, 3)
end

-- The simulation

---@alias Cloth { x: moth.Tensor, v: moth.Tensor }

--- The acceleration of each point by the springs of one direction. Two slices give the two ends of all those springs,
--- and two pads put their forces back on the grid.
---@param cloth Cloth
---@param down integer
---@param right integer
---@return moth.Tensor
local function springs(cloth, down, right)
  local before, after = math.max(-right, 0), math.max(right, 0) -- the columns at which no spring starts
  local function across(t)
    local starts = t:slice(1, 1, SIZE - down):slice(2, 1 + before, SIZE - after)
    local ends = t:slice(1, 1 + down, SIZE):slice(2, 1 + after, SIZE - before)
    return ends - starts
  end
  local offsets, rest = across(cloth.x), SPACING * math.sqrt(down ^ 2 + right ^ 2)
  local stretch = 1 - rest * offsets:square():sum(3, true):rsqrt()
  local pull = STIFFNESS * stretch * offsets + DAMPING * across(cloth.v)
  return pull:pad({ 0, 0, before, after, 0, down }) - pull:pad({ 0, 0, after, before, down, 0 })
end

--- One step of semi-implicit Euler.
---@param cloth Cloth
---@param wind moth.Tensor the velocity of the air at each row
---@return Cloth
local function step(cloth, wind)
  local acceleration = GRAVITY + DRAG * (wind - cloth.v)
  for _, neighbour in ipairs(NEIGHBOURS) do
    acceleration = acceleration + springs(cloth, neighbour[1], neighbour[2])
  end
  local v = (cloth.v + acceleration * DT) * FREE
  return { x = cloth.x + v * DT, v = v }
end

---@param cloth Cloth
---@param wind moth.Tensor
---@return Cloth
local function frame(cloth, wind)
  return (moth.scan(function(state) return step(state, wind) end, cloth, SUBSTEPS))
end

local hanging = { x = bent(moth.zeros({ SIZE - 1 }, ON_DEVICE)), v = moth.zeros({ SIZE, SIZE, 3 }, ON_DEVICE) }
local winds = moth.tensor({ 0, 0, 1 }, ON_DEVICE):expand({ FRAMES, SIZE, 1, 3 }):clone() -- a breeze, to start with

-- In real time: a game keeps one cloth, and a compiled function advances it in place.

local advance = moth.compile(function(cloth, wind)
  for _ = 1, SUBSTEPS do
    local moved = step(cloth, wind)
    cloth.x:copy_(moved.x)
    cloth.v:copy_(moved.v)
  end
end)

--- Plays one second of the winds. Returns the last positions, and the seconds that a frame took.
---@return moth.Tensor, number
local function play()
  local cloth, start = moth.map(hanging, moth.clone), moth.clock()
  for i = 1, FRAMES do
    moth.scope(advance, cloth, winds[i])
  end
  return cloth.x:to("cpu"), (moth.clock() - start) / FRAMES
end

local before, seconds = play()
print(("a frame of %d steps of %d points takes %.2f ms"):format(SUBSTEPS, SIZE ^ 2, seconds * 1e3))

-- Through time: a scan of the frames is one op, whose gradient tells how each frame's wind moves the last positions.

local target = bent(1.3 - 0.8 * moth.linspace(0, 2 * math.pi, SIZE - 1, ON_DEVICE):cos())

--- The mean square of each point's distance from its place in the target, after the last frame.
local loss_and_gradient = moth.value_and_grad(function(tried)
  local last = moth.scan(frame, hanging, tried)
  return (last.x - target):square():sum(3):mean()
end)

local optimizer = moth.optim.Adam({ winds }, { betas = { 0.7, 0.9 } })
for i = 1, options.steps do
  moth.scope(function()
    local loss, gradient = loss_and_gradient(winds)
    winds.grad, optimizer.lr = gradient, 0.5 * (1 - (i - 1) / options.steps)
    optimizer:step()
    if i == 1 or i % 5 == 0 then print(("step %d: loss %.5f"):format(i, loss:item())) end
  end)
end

local after = play()
local distance = (after - target:to("cpu")):norm(2, 3):mean():item()
print(("the points end %.1f cm from the target, on average"):format(100 * distance))
picture.write(options.picture, { "In a breeze", "In the wind that was found", "The target" }, { before, after, target })
print("wrote " .. options.picture)
