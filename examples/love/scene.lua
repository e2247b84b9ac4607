--- Draws the world. The moths, the embers and the clouds go to the GPU from the buffers that Moth wrote.
local Embers = require("embers")
local Flock = require("flock")
local hud = require("hud")
local love = require("love")

local graphics = love.graphics

local SCALE = 100 -- pixels to a unit of the world

local SKY = [[
  vec4 effect(vec4 tint, Image clouds, vec2 uv, vec2 pixel) {
    float cloud = smoothstep(-0.4, 1.4, Texel(clouds, uv).r);
    float chance = fract(sin(dot(floor(pixel), vec2(12.9898, 78.233))) * 43758.5453);
    float star = smoothstep(0.9985, 1.0, chance) * (1.0 - cloud) * (1.0 - uv.y);
    vec3 night = mix(vec3(0.015, 0.02, 0.07), vec3(0.07, 0.06, 0.15), uv.y);
    return vec4(night + cloud * mix(vec3(0.07, 0.11, 0.21), vec3(0.16, 0.09, 0.15), uv.y) + star * 0.8, 1.0);
  }]]

local EMBER = [[
  attribute float Y, Age;
  vec4 position(mat4 transform, vec4 vertex) {
    VaryingColor = vec4(mix(vec3(1.0, 0.42, 0.1), vec3(0.75, 0.16, 0.4), Age), (0.08 + 1.6 * Age) * (1.0 - Age));
    return transform * vec4(vertex.x, Y, 0.0, 1.0);
  }]]

local MOTH = [[
  #pragma language glsl3
  attribute vec4 State;
  uniform float time;
  vec4 position(mat4 transform, vec4 vertex) {
    float own = fract(float(love_InstanceID) * 0.618);
    vec2 ahead = normalize(State.zw + 1e-6), aside = vec2(-ahead.y, ahead.x);
    float spread = 0.65 + 0.35 * sin(time * 30.0 + own * 60.0);
    VaryingColor = vec4(mix(vec3(0.55, 0.85, 1.0), vec3(1.0, 0.95, 0.8), own), 0.4 + 0.45 * own);
    vec2 corner = (ahead * vertex.x + aside * vertex.y * spread) * (0.025 + 0.025 * own);
    return transform * vec4(State.xy + corner, 0.0, 1.0);
  }]]

local WINGS = { { 0, 0 }, { 0.9, 1.2 }, { -0.8, 0.7 }, { 0, 0 }, { 0.9, -1.2 }, { -0.8, -0.7 } }

---@class game.Scene
---@field [string] any
local Scene = {}
Scene.__index = Scene

local function new_glow()
  local pixels = love.image.newImageData(256, 256)
  pixels:mapPixel(function(x, y)
    local distance = math.min(math.sqrt((x - 127.5) ^ 2 + (y - 127.5) ^ 2) / 128, 1)
    return 1, 1, 1, (1 - distance) ^ 2 / (1 + 12 * distance) * 2
  end)
  return graphics.newImage(pixels)
end

--- A range of hills, as a strip from its ridge to the bottom of the window.
---@param height number
---@param seed number
local function new_hills(height, seed)
  local strip = {}
  for x = 0, 12.81, 0.04 do
    local ridge = height + love.math.noise(x / 4, seed) * 0.7 + love.math.noise(x * 1.5, seed) * 0.08
    table.insert(strip, { x, ridge })
    table.insert(strip, { x, 7.2 })
  end
  return graphics.newMesh(strip, "strip")
end

--- A mesh for each row of the embers' buffer. The first is drawn, with the others attached.
---@param buffer any
---@return { mesh: any, data: any }[]
local function new_ember_rows(buffer)
  local rows, size = {}, buffer:getSize() / 3
  for i, name in ipairs({ "VertexPosition", "Y", "Age" }) do
    local mesh = graphics.newMesh({ { name, "float", 1 } }, Embers.COUNT, "points", "stream")
    rows[i] = { mesh = mesh, data = love.data.newDataView(buffer, (i - 1) * size, size) }
    if i > 1 then rows[1].mesh:attachAttribute(name, mesh) end
  end
  return rows
end

---@param buffers { moths: any, embers: any, sky: any }
---@return game.Scene
function Scene.new(buffers)
  local self = setmetatable({
    buffers = buffers,
    clouds = graphics.newImage(buffers.sky),
    embers = new_ember_rows(buffers.embers),
    moths = graphics.newMesh({ { "State", "float", 4 } }, Flock.COUNT, "points", "stream"),
    wings = graphics.newMesh(WINGS, "triangles", "static"),
    shaders = { sky = graphics.newShader(SKY), ember = graphics.newShader(EMBER), moth = graphics.newShader(MOTH) },
    glow = new_glow(),
    hills = { new_hills(5.5, 1.3), new_hills(6.15, 7.7) },
  }, Scene)
  self.wings:attachAttribute("State", self.moths, "perinstance")
  return self
end

---@param x number
---@param y number
---@return number x
---@return number y
function Scene.to_world(_, x, y) return x / SCALE, y / SCALE end

function Scene:draw_distance()
  self.clouds:replacePixels(self.buffers.sky)
  graphics.setShader(self.shaders.sky)
  graphics.draw(self.clouds, 0, 0, 0, 12.8 / self.clouds:getWidth(), 7.2 / self.clouds:getHeight())
  graphics.setShader()
  graphics.setColor(0.04, 0.04, 0.1)
  graphics.draw(self.hills[1])
end

---@param x number
---@param y number
---@param radius number
---@param color number[]
function Scene:draw_glow(x, y, radius, color)
  graphics.setBlendMode("add")
  graphics.setColor(color)
  graphics.draw(self.glow, x, y, 0, radius / 128, radius / 128, 128, 128)
end

---@param world game.World
function Scene:draw_fire(world)
  self:draw_glow(Embers.FIRE_X, Embers.FIRE_Y, 4 + 0.4 * love.math.noise(world.time * 4), { 1, 0.4, 0.12 })
  for _, row in ipairs(self.embers) do
    row.mesh:setVertices(row.data)
  end
  graphics.setColor(1, 1, 1)
  graphics.setShader(self.shaders.ember)
  graphics.draw(self.embers[1].mesh)
  graphics.setShader()
  graphics.setBlendMode("alpha")
  graphics.setColor(0.015, 0.015, 0.04)
  graphics.draw(self.hills[2]) -- the fire is behind it
end

---@param world game.World
function Scene:draw_flock(world)
  for _, lamp in ipairs(world.lamps) do
    self:draw_glow(lamp[1], lamp[2], 2.2, { 1, 0.85, 0.55 })
  end
  self.moths:setVertices(self.buffers.moths)
  self.shaders.moth:send("time", world.time)
  graphics.setBlendMode("alpha")
  graphics.setShader(self.shaders.moth)
  graphics.drawInstanced(self.wings, Flock.COUNT)
end

---@param world game.World
---@param status game.Status
function Scene:draw(world, status)
  graphics.push("all")
  graphics.scale(SCALE)
  self:draw_distance()
  self:draw_fire(world)
  self:draw_flock(world)
  graphics.pop()
  hud(world, status)
end

return Scene
