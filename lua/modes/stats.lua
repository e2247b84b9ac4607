--- Statistics of each module's outputs, its activations, and of their gradients: the range, a histogram, and the shares
--- of zeros and of infinities and NaNs.
local modes = require("moth.modes")
local moth = require("moth")

--- A histogram has BINS equal bins from -radius to radius. The radius doubles as needed, so counts stay exact.
local BINS, SHOWN_BINS = 128, 16
local BARS = { "▁", "▂", "▃", "▄", "▅", "▆", "▇", "█" }

---@class moth.StatsRow
---@field module string its path
---@field kind "activation"|"gradient"
---@field count integer of the elements
---@field min number? of the finite ones, as are `max` and `mean`
---@field max number?
---@field mean number?
---@field dead number the share that is exactly 0
---@field non_finite number the share that is infinite or NaN
---@field histogram { low: number, high: number, [integer]: integer } counts in equal bins from `low` to `high`

---@class moth.Stats: moth.Mode
local Stats = {}

---@param tally table
---@param largest number
local function widen(tally, largest)
  local radius = 2 ^ math.min(math.max(select(2, math.frexp(largest)), -1000), 1023)
  if largest == 0 or radius <= tally.radius then return end
  local bins, ratio = {}, tally.radius / radius
  for i = 1, BINS do
    bins[i] = 0
  end
  for i, count in ipairs(tally.bins) do
    local at = math.floor((i - 0.5 - BINS / 2) * ratio) + BINS / 2 + 1
    bins[at] = bins[at] + count
  end
  tally.bins, tally.radius = bins, radius
end

---@param tally table
---@param t moth.Tensor
local function add_elements(tally, t)
  local all = (t:layout() == "strided" and t or t:to_dense()):detach():to("float64"):flatten()
  local finite = all:isfinite():all():item() and all or all:index({ all:isfinite() })
  local count = finite:numel()
  if count > 0 then
    local low, high, sum = finite:amin():item(), finite:amax():item(), finite:sum():item()
    widen(tally, math.max(-low, high))
    local at = (finite / tally.radius * (BINS / 2)):floor():clamp(-BINS / 2, BINS / 2 - 1):to("int64") + BINS / 2 + 1
    local counts = moth.zeros({ BINS }, { dtype = "int64", device = at:device() }):index_add(1, at, at:ones_like())
    for i, more in ipairs(counts:totable()) do
      tally.bins[i] = (tally.bins[i] or 0) + more
    end
    tally.min, tally.max = math.min(tally.min or low, low), math.max(tally.max or high, high)
    tally.sum, tally.zeros = tally.sum + sum, tally.zeros + finite:eq(0):sum():item()
  end
  tally.count, tally.finite = tally.count + all:numel(), tally.finite + count
end

---@param t moth.Tensor
local function read(t) t:detach():sum():item() end

--- Counts a tensor or, if a transform keeps that from being read, the one inside.
---@param self moth.Stats
---@param name string
---@param kind string
---@param t moth.Tensor
local function add(self, name, kind, t)
  if not moth.is_tensor(t) or t:device() == "meta" then return end
  if t:device():find("^cuda") then moth.cuda.synchronize(t:device()) end -- pcall must not hide an earlier op's error
  if moth.is_tensor(t.inner) and not pcall(moth.scope, read, t) then return add(self, name, kind, t.inner) end
  local key = kind .. " " .. name
  if not self._tally_of[key] then
    self._tally_of[key] =
      { module = name, kind = kind, count = 0, finite = 0, zeros = 0, sum = 0, bins = {}, radius = 2 ^ -1000 }
    table.insert(self._tallies, self._tally_of[key])
  end
  moth.no_grad(moth.scope, add_elements, self._tally_of[key], t)
end

---@param path string
---@param module moth.nn.Module
---@return fun(gradient: moth.Tensor)
function Stats:on_module(path, module, ...)
  local name = self._name_of(path, module) or moth.raise("on_module: it needs a path and a module")
  moth.map({ ... }, function(t) return t:is_floating_point() and add(self, name, "activation", t) end)
  return function(gradient) add(self, name, "gradient", gradient) end
end

--- The bins from the first to the last that has a count, merged into at most SHOWN_BINS.
---@param tally table
---@return table
local function histogram_of(tally)
  local first, last
  for i, count in ipairs(tally.bins) do
    first, last = first or count > 0 and i or nil, count > 0 and i or last
  end
  if not (first and last) then return { low = 0, high = 0 } end
  local merged, width, histogram = math.ceil((last - first + 1) / SHOWN_BINS), tally.radius / (BINS / 2), {}
  for i = first, last do
    local at = math.floor((i - first) / merged) + 1
    histogram[at] = (histogram[at] or 0) + tally.bins[i]
  end
  histogram.low = (first - 1 - BINS / 2) * width
  histogram.high = histogram.low + #histogram * merged * width
  return histogram
end

--- The activations in the order in which their modules first returned, and then the gradients in the order in which
--- they first came.
---@return moth.StatsRow[]
function Stats:rows()
  local rows = {}
  for _, kind in ipairs({ "activation", "gradient" }) do
    for _, tally in ipairs(self._tallies) do
      local count = math.max(tally.count, 1)
      rows[#rows + 1] = tally.kind == kind
          and {
            module = tally.module,
            kind = kind,
            count = tally.count,
            min = tally.min,
            max = tally.max,
            mean = tally.min and tally.sum / tally.finite,
            dead = tally.zeros / count,
            non_finite = (tally.count - tally.finite) / count,
            histogram = histogram_of(tally),
          }
        or nil
    end
  end
  return rows
end

---@param histogram integer[]
---@return string
local function bars_of(histogram)
  local bars, most = {}, math.max(1, unpack(histogram))
  for i, count in ipairs(histogram) do
    bars[i] = BARS[math.ceil(count / most * #BARS)] or " "
  end
  return table.concat(bars)
end

---@param value number?
---@return string
local function show_number(value) return value and ("%.3g"):format(value) or "" end

--- A share that is not 0 never reads as 0.
---@param share number
---@return string
local function show_share(share) return share > 0 and share < 0.001 and "<0.1%" or ("%.1f%%"):format(100 * share) end

function Stats:report()
  local lines = { { "module", "kind", "min", "mean", "max", "dead", "non-finite", "histogram" } }
  for i, row in ipairs(self:rows()) do
    lines[i + 1] = {
      modes.format_module(row.module),
      row.kind,
      show_number(row.min),
      show_number(row.mean),
      show_number(row.max),
      show_share(row.dead),
      show_share(row.non_finite),
      bars_of(row.histogram),
    }
  end
  print(modes.format_table("llrrrrrl", lines))
end

--- Forgets all that was counted.
function Stats:reset()
  self._tallies, self._tally_of = {}, {}
end

---@param options {}?
---@return moth.Stats
return function(options)
  modes.check_options("stats", options, {})
  local stats = moth.mode({ name = "stats", fallback = moth.fallthrough })
  stats._name_of = modes.module_namer()
  modes.add_methods(stats, Stats):reset()
  return stats --[[@as moth.Stats]]
end
