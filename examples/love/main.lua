--- Moths: the part that LÖVE calls. It owns the buffers, the files and the keys; world.lua has the tensor work.
local moth = require("moth")
moth.prepare_luajit() -- see docs/embedding.md

local World = require("world")
local love = require("love")

local MODE_FILE, LOOK_EVERY = "nerves.lua", 0.25

local world, scene, profile, frames_left
local mode_text, since_look = "", 0
local status = { frames = 0, milliseconds = 0, message = "Edit " .. MODE_FILE .. " and save it" }

function love.load(arguments)
  frames_left = tonumber(table.concat(arguments, " "):match("%-%-frames (%d+)")) or math.huge
  moth.configure({ threads = 1 })
  local buffers = {
    moths = love.data.newByteData(World.MOTH_BYTES),
    embers = love.data.newByteData(World.EMBER_BYTES),
    sky = love.image.newImageData(World.SKY_WIDTH, World.SKY_HEIGHT, "r32f"),
  }
  -- Only love.filesystem sees into a .love archive, so Moth is given the files' contents.
  mode_text = love.filesystem.read(MODE_FILE)
  local weights = moth.decode((love.filesystem.read("brain.safetensors")))
  world = World.new(buffers, weights, love.filesystem.load(MODE_FILE)())
  scene = love.graphics and require("scene").new(buffers)
end

--- Reloads the mode if its file has changed. A version that cannot steer the flock is refused too.
local function look_at_mode_file()
  local text = love.filesystem.read(MODE_FILE)
  if not text or text == mode_text then return end
  mode_text = text
  local _, fault = moth.reload(world.mode, MODE_FILE, {
    read = love.filesystem.read,
    check = function() moth.scope(world.try_mode, world) end,
  })
  status.message, status.is_fault = fault or ("Reloaded " .. MODE_FILE), fault ~= nil
  print(status.message)
end

function love.update(dt)
  dt = scene and math.min(dt, 1 / 30) or 1 / 60
  since_look = since_look + dt
  if since_look >= LOOK_EVERY then
    since_look = 0
    look_at_mode_file()
  end

  local start = moth.clock()
  if profile then
    moth.with(profile, world.step, world, dt)
  else
    world:step(dt)
  end
  status.frames = status.frames + 1
  local weight = math.max(1 / status.frames, 0.05)
  status.milliseconds = status.milliseconds + ((moth.clock() - start) * 1000 - status.milliseconds) * weight

  if profile and status.frames % 30 == 0 then
    status.rows = profile:rows()
    profile:reset()
  end
  frames_left = frames_left - 1
  if frames_left == 0 then
    local summary = "%d frames, %.2f ms of tensor work each; loss %.3f; sky %.0f%% painted"
    print(summary:format(status.frames, status.milliseconds, world.flock.loss, 100 * world.sky.progress))
    love.event.quit()
  end
end

function love.draw() scene:draw(world, status) end

function love.mousemoved(x, y) world:hold_lamp(scene:to_world(x, y)) end

function love.keypressed(key)
  if key == "p" then
    profile, status.rows = not profile and require("moth.modes.profile")({ max_events = 0 }) or nil, nil
  elseif key == "f" then
    world.flock:forget()
  elseif key == "s" then
    world.sky:start()
  elseif key == "escape" then
    love.event.quit()
  end
end
