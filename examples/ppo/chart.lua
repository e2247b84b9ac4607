--- Draws a learning curve in an SVG file.
local chart = {}

local WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 640, 320, 56, 610, 44, 268 -- the last four are the edges of the plot
local TICKS = 5

---@param path string
---@param values number[] one for each iteration
---@param most number at the top of the plot
---@param title string
function chart.write(path, values, most, title)
  local file, points = assert(io.open(path, "w")), {}
  local function across(iteration) return LEFT + (RIGHT - LEFT) * iteration / #values end
  local function up(value) return BOTTOM - (BOTTOM - TOP) * value / most end
  local function label(x, y, anchor, text)
    file:write(('<text x="%.0f" y="%.0f" text-anchor="%s">%s</text>\n'):format(x, y, anchor, text))
  end
  local size = ('width="%d" height="%d"'):format(WIDTH, HEIGHT)
  file:write(
    '<svg xmlns="http://www.w3.org/2000/svg" ',
    size,
    ' fill="#dde3ee" font-family="sans-serif" font-size="13">\n'
  )
  file:write("<rect ", size, ' rx="8" fill="#1c2333"/>\n')
  label(LEFT, TOP - 18, "start", title)
  label((LEFT + RIGHT) / 2, HEIGHT - 12, "middle", "Iteration")
  for tick = 0, TICKS do
    local value, iteration = most * tick / TICKS, math.floor(#values * tick / TICKS)
    file:write(('<path d="M%d,%.0fH%d" stroke="#39435c"/>\n'):format(LEFT, up(value), RIGHT))
    label(LEFT - 8, up(value) + 4, "end", value)
    label(across(iteration), BOTTOM + 20, "middle", iteration)
  end
  for i, value in ipairs(values) do
    points[i] = ("%.1f,%.1f"):format(across(i), up(value))
  end
  file:write('<polyline points="', table.concat(points, " "), '" fill="none" stroke="#e25c42" stroke-width="2.5"/>\n')
  file:write("</svg>\n")
  assert(file:close())
end

return chart
