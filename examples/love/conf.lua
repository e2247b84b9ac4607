-- usage: love examples/love [--headless] [--frames N]
local love = require("love")

function love.conf(settings)
  settings.identity = "moths"
  settings.version = "11.4"
  settings.window.title, settings.window.width, settings.window.height = "Moths", 1280, 720
  settings.window.msaa = 4
  settings.modules.audio, settings.modules.sound, settings.modules.joystick = false, false, false
  for _, word in ipairs(arg) do
    if word == "--headless" then
      settings.modules.window, settings.modules.graphics = false, false
    end
  end
end
