--- What object detectors do with their boxes. Both operators read those, and so are breaks in a compiled call.
local known = require("moth.onnx.known")
local moth = require("moth")
local support = require("moth.onnx.operators.support")

jit.off(true, true)

local operators = {} ---@type table<string, moth.onnx.Operator>

--- The ends of a box along its two axes, and its area.
local function extent(box, is_centered)
  local a, b, c, d = unpack(box)
  if is_centered then
    a, b, c, d = a - c / 2, b - d / 2, a + c / 2, b + d / 2
  end
  return { math.min(a, c), math.max(a, c), math.min(b, d), math.max(b, d), math.abs((c - a) * (d - b)) }
end

local function overlap(p, q)
  local width, height = math.min(p[2], q[2]) - math.max(p[1], q[1]), math.min(p[4], q[4]) - math.max(p[3], q[3])
  if width <= 0 or height <= 0 then return 0 end
  return known.float32(width * height / (p[5] + q[5] - width * height))
end

--- The positions of the boxes that are kept, of those that `order` lists from the best on.
local function survivors(boxes, order, most, threshold)
  local kept = {}
  for _, candidate in ipairs(order) do
    local is_free = #kept < most
    for i = 1, is_free and #kept or 0 do
      is_free = is_free and overlap(boxes[kept[i]], boxes[candidate]) <= threshold
    end
    kept[#kept + 1] = is_free and candidate or nil
  end
  return kept
end

operators.NonMaxSuppression = {
  "@ boxes scores most:number? threshold:number? least_score:number? | center_point_box=0",
  function(run, a, all_boxes, scores, most, threshold, least_score)
    local sorted, orders = scores:detach():sort(3, true)
    local counts, rows = sorted:gt(least_score or -math.huge):sum(3):totable(), {}
    for batch, boxes in ipairs(all_boxes:detach():totable()) do
      for i, box in ipairs(boxes) do
        boxes[i] = extent(box, a.center_point_box ~= 0)
      end
      for class, count in ipairs(counts[batch]) do
        local order = orders[batch][class]:narrow(1, 1, count):totable()
        for _, position in ipairs(survivors(boxes, order, tonumber(most or 0), threshold or 0)) do
          rows[#rows + 1] = { batch - 1, class - 1, position - 1 }
        end
      end
    end
    return moth.tensor(rows, run:place("int64")):view({ #rows, 3 })
  end,
}

--- The matrix that averages, for each of `count` bins from `first` to `last`, bilinear samples of `size` elements.
local function averages(a, x, size, count, first, last)
  local is_centered =
    support.choose(a, "coordinate_transformation_mode", { half_pixel = true, output_half_pixel = false })
  local length = math.max((last - first) * a.spatial_scale, is_centered and -math.huge or 1)
  local samples = math.max(a.sampling_ratio > 0 and a.sampling_ratio or math.ceil(length / count), 0)
  local start = first * a.spatial_scale - (is_centered and 0.5 or 0)
  local at = ((support.iota(count * samples, x, "float64") + 0.5) * (length / count / samples) + start):unsqueeze(2)
  local weights = (1 - (at:clamp(0, size - 1) - support.iota(size, x, "float64")):abs()):clamp(0)
    * at:ge(-1)
    * at:le(size)
  return ((weights:view({ count, samples, size }):sum(2) / math.max(samples, 1)):to(x:dtype()))
end

operators.RoiAlign = {
  "x boxes batches | mode=avg output_height=1 output_width=1 sampling_ratio=0 spatial_scale=1 "
    .. "coordinate_transformation_mode:string?",
  function(a, x, boxes, batches)
    local images, pooled = batches:totable(), {}
    for i, box in ipairs(boxes:detach():totable()) do
      local rows = averages(a, x, x:size(3), a.output_height, box[2], box[4])
      pooled[i] = rows:matmul(x[images[i] + 1]):linear(averages(a, x, x:size(4), a.output_width, box[1], box[3]))
    end
    local shape = { 0, x:size(2), a.output_height, a.output_width }
    return pooled[1] and moth.stack(pooled) or moth.empty(shape, { dtype = x:dtype(), device = x:device() })
  end,
  check = function(a)
    support.choose(a, "mode", { avg = true })
    a.coordinate_transformation_mode = a.coordinate_transformation_mode
      or (a.opset or 16) < 16 and "output_half_pixel"
      or "half_pixel"
  end,
}

return operators
