--- Draws cloths side by side in an SVG file, as shaded quadrilaterals from the farthest to the nearest.
local moth = require("moth")

local picture = {}

local WIDTH, HEIGHT, SCALE = 300, 290, 175 -- of a panel, and of a metre, in pixels
local FINE = 5 -- units in a pixel, so that whole numbers place a corner well enough
local TURN, TILT = 0.95, 0.38 -- of the camera, in radians
local COLOURS = { [0] = { 226, 92, 66 }, { 250, 224, 184 } }
local QUAD_STYLE = "path { fill: currentColor; stroke: currentColor; stroke-width: 4; stroke-linejoin: round }"
local LIGHT = moth.tensor({ 0.3, 0.8, 0.52 })

--- Its columns are the directions to the right, downwards and towards the camera.
local VIEW = moth
  .tensor({
    { math.cos(TURN), 0, math.sin(TURN) },
    { -math.sin(TURN) * math.sin(TILT), -math.cos(TILT), math.cos(TURN) * math.sin(TILT) },
    { -math.sin(TURN) * math.cos(TILT), math.sin(TILT), math.cos(TURN) * math.cos(TILT) },
  })
  :t()

--- The quadrilaterals of a cloth, and its two pins.
---@param x moth.Tensor rows x columns x 3
---@return string
local function shapes_of(x)
  local size, points = x:size(1), (x:matmul(VIEW) * SCALE * FINE):totable()
  local top, bottom = x:slice(1, 1, -2), x:slice(1, 2)
  local normals = moth.cross(bottom:slice(2, 2) - top:slice(2, 1, -2), top:slice(2, 2) - bottom:slice(2, 1, -2), 3)
  local shades = (0.45 + 0.55 * (normals:matmul(LIGHT) / normals:norm(2, 3)):abs()):totable()
  local quads, shapes = {}, {}
  for i = 1, size - 1 do
    for j = 1, size - 1 do
      local corners, depth = { points[i][j], points[i][j + 1], points[i + 1][j + 1], points[i + 1][j] }, 0
      for k, corner in ipairs(corners) do
        corners[k], depth = ("%.0f,%.0f"):format(corner[1], corner[2]), depth + corner[3]
      end
      local check = math.floor((i - 1) * 5 / (size - 1)) + math.floor((j - 1) * 5 / (size - 1))
      local colour, shade = COLOURS[check % 2], shades[i][j]
      local paint = ("#%02x%02x%02x"):format(colour[1] * shade, colour[2] * shade, colour[3] * shade)
      local text = ('<path d="M%sz" color="%s"/>'):format(table.concat(corners, " "), paint)
      quads[#quads + 1] = { depth = depth, text = text }
    end
  end
  table.sort(quads, function(a, b) return a.depth < b.depth end)
  for i, quad in ipairs(quads) do
    shapes[i] = quad.text
  end
  for _, pin in ipairs({ points[1][1], points[1][size] }) do
    shapes[#shapes + 1] = ('<circle cx="%.0f" cy="%.0f" r="%d"/>'):format(pin[1], pin[2], 4 * FINE)
  end
  return table.concat(shapes, "\n")
end

---@param path string
---@param captions string[]
---@param cloths moth.Tensor[] the positions of each
function picture.write(path, captions, cloths)
  local file = assert(io.open(path, "w"))
  local size = ('width="%d" height="%d"'):format(#cloths * WIDTH, HEIGHT)
  file:write('<svg xmlns="http://www.w3.org/2000/svg" ', size, ' fill="#dde3ee">\n')
  file:write("<style>", QUAD_STYLE, "</style>\n")
  file:write("<rect ", size, ' rx="8" fill="#1c2333"/>\n')
  for i, cloth in ipairs(cloths) do
    local left = (i - 1) * WIDTH
    file:write(('<g transform="translate(%d,80) scale(%g)">\n'):format(left + 28, 1 / FINE))
    file:write(shapes_of(cloth:to("cpu")), "\n</g>\n")
    local caption = '<text x="%d" y="%d" text-anchor="middle" font-family="sans-serif" font-size="15">%s</text>\n'
    file:write(caption:format(left + WIDTH / 2, HEIGHT - 16, captions[i]))
  end
  file:write("</svg>\n")
  assert(file:close())
end

return picture
