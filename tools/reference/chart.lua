--- The README's chart, from the tables of `make bench` and `make bench-cuda` in docs/performance.md.

--- Each has the start of a table's title, a row's title, and the label: the job, and the fastest peer for it.
local ROWS = {
  { "Small work", "4-element add, in a scope", "A 4-element add without gradients", "PyTorch" },
  { "Small work", "4-element add under 1 mode", "That add under a mode", "PyTorch" },
  { "Gradients: forward", "A chain of 100 4-element ops, for each op", "Small ops with gradients", "PyTorch" },
  { "Small work", "An epoch of the Fashion-MNIST example", "An epoch of the demo", "PyTorch" },
  {
    "Compiled gradients",
    "A training step of an 8-64-64-2 network, batch 32, against JAX",
    "A small training step",
    "JAX",
  },
  { "Gradients: forward", "A transformer's training step", "A transformer's training step", "PyTorch" },
  { "Large arrays", "Geometric mean", "Ops on large arrays, in the mean", "PyTorch or NumPy" },
  {
    "Compiled",
    "64-128-128-8 network, one input, against ONNX Runtime",
    "A small network on one input",
    "ONNX Runtime",
  },
  { "Compiled inference", "ResNet-18, one image", "ResNet-18", "ONNX Runtime" },
  { "Compiled inference", "MobileNetV2 from an ONNX file", "MobileNetV2", "ONNX Runtime" },
  { "SmolLM2-135M, against", "A token in 8 bits", "A token of SmolLM2 in 8 bits", "llama.cpp" },
  { "SmolLM2-135M, against", "A token in 4 bits", "A token of SmolLM2 in 4 bits", "llama.cpp" },
  { "Simulation loops", "100,000 particles, against Numba", "A step of 100,000 particles", "Numba" },
  { "Simulation loops", "Gravity of 900 bodies, against Numba", "Gravity of 900 bodies", "Numba" },
  { "On the GPU", "That epoch compiled, against a CUDA graph", "GPU: an epoch of the demo", "PyTorch's CUDA graph" },
  { "On the GPU", "conv2d, 3x3, of 32x64 channels, bfloat16, 56²", "GPU: a convolution", "PyTorch" },
  { "On the GPU", "causal attention, 8x12 heads of 64, bfloat16, 1024²", "GPU: attention", "PyTorch" },
}

local WIDTH, ROW, TOP, LEVEL, DOUBLING = 820, 22, 34, 520, 56 -- in pixels; LEVEL is where the ratio is 1

--- The first "Times faster" of a row, which is that of one thread.
---@param page string
---@return number
local function ratio_in(page, heading, title)
  for lines in page:gsub("\n\n", "\n\n\n"):gmatch("\n(| .-\n)\n") do
    local row = lines:sub(3, #heading + 2) == heading and lines:find("\n| " .. title .. " |", 1, true)
    if row then return assert(tonumber(lines:match("^\n|[^|]*|[^|]*|[^|]*| ([%d.]+)", row))) end
  end
  error(("docs/performance.md has no row '%s' under '%s'"):format(title, heading))
end

return function()
  local file = assert(io.open("docs/performance.md"))
  local page = file:read("*a")
  file:close()
  local bottom, lines = TOP + #ROWS * ROW, {}
  local function add(format, ...) lines[#lines + 1] = format:format(...) end
  local function place(ratio) return LEVEL + DOUBLING * math.log(ratio, 2) end
  add(
    '<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="13">',
    WIDTH,
    bottom + 30
  )
  add('<rect width="100%%" height="100%%" fill="white"/>')
  add('<text x="%d" y="20" text-anchor="middle">How many times as fast as the fastest peer</text>', LEVEL + DOUBLING)
  for _, ratio in ipairs({ 0.5, 1, 2, 4, 8, 16 }) do
    add('<path d="M%.0f %dV%d" stroke="%s"/>', place(ratio), TOP, bottom, ratio == 1 and "#444" or "#ddd")
    add('<text x="%.0f" y="%d" text-anchor="middle" fill="#666">%g</text>', place(ratio), bottom + 17, ratio)
  end
  for i, row in ipairs(ROWS) do
    local ratio, y = ratio_in(page, row[1], row[2]), TOP + (i - 1) * ROW
    local left, right = math.min(place(ratio), LEVEL), math.max(place(ratio), LEVEL)
    add('<text x="12" y="%d">%s</text><text x="270" y="%d" fill="#666">%s</text>', y + 15, row[3], y + 15, row[4])
    add(
      '<rect x="%.0f" y="%d" width="%.0f" height="14" fill="%s"/>',
      left,
      y + 4,
      math.max(right - left, 1),
      ratio < 1 and "#d55e00" or "#0072b2"
    )
    add('<text x="%.0f" y="%d">%s</text>', right + 5, y + 15, (ratio < 10 and "%.2f" or "%.1f"):format(ratio))
  end
  return table.concat(lines, "\n") .. "\n</svg>\n"
end
