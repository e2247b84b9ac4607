--- Stands in for the game's main.lua, which is then game.lua. It plays as a user would, and prints what it sees.
local World = require("world")
local love = require("love")

local world, new = nil, World.new
function World.new(...)
  world = new(...)
  return world
end
require("game")

local function frames(count)
  for _ = 1, count do
    coroutine.yield()
  end
end

local function report(name, value) print(("%s=%s"):format(name, value)) end

local function save_mode(text)
  assert(love.filesystem.write("nerves.lua", text)) -- the save folder comes before the game's own
  frames(16)
end

local function without_window()
  love.keypressed("f")
  frames(1)
  report("first_loss", world.flock.loss)
  report("first_sky", world.sky.progress)
  frames(200)
  report("last_loss", world.flock.loss)
  report("last_sky", world.sky.progress)
  report("embers_in_sight", world.embers.y:lt(6.5):sum():item())
  report("tensors", require("moth").memory().tensors)

  local MODE = 'return require("moth").mode({ name = "nerves", ops = { tanh = function(_, call) %s end } })'
  save_mode(MODE:format("return call[1] * 0 + 1"))
  save_mode("return (")
  save_mode(MODE:format("return call.no_such_method()"))
  save_mode(MODE:format("return call[1] * 0 / 0"))
  report("fleeing", world.flock.velocity:amin():item())
end

--- The mean brightness of a square in the next frame.
local function brightness(left, top, size)
  local total
  love.graphics.captureScreenshot(function(pixels)
    total = 0
    for i = 0, size * size - 1 do
      total = total + pixels:getPixel(left + i % size, top + math.floor(i / size))
    end
  end)
  while not total do
    frames(1)
  end
  return total / size ^ 2
end

local function in_window()
  report("dark", brightness(995, 95, 10))
  love.mousemoved(1000, 100)
  report("lamp", brightness(995, 95, 10))
  report("no_fire", brightness(605, 600, 10))
  report("plain", brightness(30, 110, 10))
  love.keypressed("p")
  for _ = 1, 60 do
    love.step(1 / 60)
  end
  report("overlay", brightness(30, 110, 10))
  report("fire", brightness(605, 600, 10))
end

local script = coroutine.wrap(function()
  frames(1);
  (love.graphics and in_window or without_window)()
  love.event.quit()
  frames(math.huge)
end)

love.step = love.update
function love.update()
  love.step(1 / 60)
  script()
end

--- LÖVE's own would wait for a key.
function love.errorhandler(fault)
  print(debug.traceback(fault))
  os.exit(1)
end
