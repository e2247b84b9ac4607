--- The text over the scene: the figures, the keys and, while it is on, the profiler's table.
local graphics = require("love").graphics

---@class game.Status
---@field frames integer
---@field milliseconds number of tensor work in a frame
---@field message string about the mode's file
---@field is_fault boolean?
---@field rows moth.ProfileRow[]? of the last 30 frames

local BRIGHT, DIM, FAULT, BAR = { 0.95, 0.93, 0.88 }, { 0.6, 0.62, 0.72 }, { 1, 0.45, 0.4 }, { 1, 0.55, 0.2, 0.35 }
local MARGIN, LINE, MOST_ROWS = 20, 20, 8

local font, title_font = graphics.newFont(14), graphics.newFont(24)

---@param rows moth.ProfileRow[]
---@param top number
local function draw_profile(rows, top)
  local count = math.min(#rows, MOST_ROWS)
  local function line(i, op, calls, time)
    graphics.print(op, MARGIN + 10, top + 8 + i * LINE)
    graphics.printf(calls, MARGIN + 210, top + 8 + i * LINE, 60, "right")
    graphics.printf(time, MARGIN + 270, top + 8 + i * LINE, 100, "right")
  end
  graphics.setColor(0, 0, 0, 0.55)
  graphics.rectangle("fill", MARGIN, top, 380, (count + 1) * LINE + 14, 6)
  graphics.setColor(DIM)
  line(0, "op or fused kernel", "calls", "µs a frame")
  for i = 1, count do
    local row = rows[i]
    graphics.setColor(BAR)
    graphics.rectangle("fill", MARGIN + 6, top + 8 + i * LINE, 368 * row.seconds / rows[1].seconds, LINE - 3)
    graphics.setColor(BRIGHT)
    line(i, row.op, ("%.0f"):format(row.calls / 30), ("%.0f"):format(row.seconds / 30 * 1e6))
  end
end

---@param world game.World
---@param status game.Status
return function(world, status)
  local width, bottom = graphics.getWidth() - 2 * MARGIN, graphics.getHeight() - MARGIN - 14
  local figures = ("%.2f ms of tensor work a frame     loss %.3f"):format(status.milliseconds, world.flock.loss)
  if world.sky.progress < 1 then figures = figures .. ("     clouds %.0f%%"):format(100 * world.sky.progress) end
  graphics.setColor(BRIGHT)
  graphics.setFont(title_font)
  graphics.print("2,000 moths, 100,000 embers", MARGIN, MARGIN - 4)
  graphics.setFont(font)
  graphics.setColor(DIM)
  graphics.print(figures, MARGIN, MARGIN + 28)
  graphics.print("Mouse: move a lamp     F: forget how to fly     S: new sky     P: profiler", MARGIN, bottom)
  graphics.setColor(status.is_fault and FAULT or DIM)
  graphics.printf(status.message, MARGIN, status.is_fault and bottom - 2 * LINE or bottom, width, "right")
  if status.rows then draw_profile(status.rows, MARGIN + 60) end
end
