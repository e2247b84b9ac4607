--- Tells whether the second run of a checkpoint has saved the same values as the first. A tensor's **fingerprint** is a
--- sample of its elements, which notices a rearrangement, and its norm, which notices a change between the samples.
local moth = require("moth")
local tensor = require("moth.internal.tensor")

jit.off(true, true)

local SAMPLES = 61

local fingerprints = {}

---@alias moth.Fingerprint { sample: moth.Tensor, norm: moth.Tensor, is_narrow: boolean }|false

---@param t moth.Tensor|false
---@return moth.Fingerprint
local function fingerprint_of(t)
  if not t or tensor.is_freed(t) or t:numel() == 0 or t:layout() ~= "strided" then return false end
  local flat = t:flatten():to(t:dtype() == "float64" and "float64" or "float32")
  local sample = flat:slice(1, 1, -1, 2 * math.floor(flat:numel() / SAMPLES / 2) + 1):clone()
  return { sample = sample, norm = moth.dot(flat, flat), is_narrow = t:element_size() == 2 }
end

--- The fingerprints of what a run has saved.
---@param run moth.Run
---@return moth.Fingerprint[]
function fingerprints.of(run)
  local list, known = {}, {}
  for i, cell in ipairs(run.cells) do
    list[i] = not (known[cell] or run.may_differ[cell]) and moth.no_grad(moth.scope, fingerprint_of, cell[1])
    known[cell] = true
  end
  return list
end

--- Raises `message` unless two fingerprints agree, but for the rounding of a GPU that adds in another order.
---@param a table
---@param b table
---@param message string
local function compare(a, b, message)
  if a.sample:numel() ~= b.sample:numel() then moth.raise(message) end
  local allowed = a.is_narrow and 2 ^ -6 or 2 ^ -16
  local sample_differs = (a.sample - b.sample):abs():gt(a.sample:abs():nan_to_num(0, 0):amax() * allowed):any()
  sample_differs:logical_or((a.norm - b.norm):abs():gt(a.norm * allowed)):logical_not():assert_all(message)
end

--- Raises `message` unless what a run has saved has the fingerprints.
---@param expected moth.Fingerprint[]
---@param run moth.Run
---@param message string
function fingerprints.check(expected, run, message)
  if #run.cells ~= #expected then moth.raise(message) end
  for i, own in ipairs(fingerprints.of(run)) do
    if own and expected[i] then moth.no_grad(moth.scope, compare, expected[i], own, message) end
  end
end

return fingerprints
