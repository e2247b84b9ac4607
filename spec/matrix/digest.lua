--- PyTorch's results in a few numbers each, as record.lua writes them to pytorch.txt.
--
-- A line is a call and then, after tabs, its outcome for each list of dtypes: `int8,int32=T[2,3] 1.25 -0.5`. T is the
-- dtype under test, and the numbers are two weighted sums of the elements. Several results are joined by ";".
local reference = require("spec.support.reference")

local digest = { PATH = "spec/matrix/pytorch.txt" }

--- An element as it is summed. A float's error stays relative, so that a large one hides no other.
local function term(value, is_float)
  if not is_float then return value % 1009 end
  if value - value ~= 0 then return value ~= value and 1500 or value > 0 and 1000 or -1250 end
  return value < 0 and -math.log(1 - value) or math.log(1 + value)
end

--- The weights are a sine and a cosine, so no element escapes both sums.
local function sums(array)
  local first, second, is_float = 0, 0, reference.is_float(array.dtype)
  for position, value in ipairs(array.values) do
    local size, angle = term(value, is_float), position * position % 10007
    first, second = first + size * math.sin(angle), second + size * math.cos(angle)
  end
  return first, second
end

--- The decimals that are written, and how far a sum may be off. Rounding errors add up as a random walk does.
local function precision(array, slack)
  local tolerance = reference.tolerance(array.dtype)
  local decimals = tolerance > 0 and math.ceil(-math.log10(tolerance)) or 2
  return decimals, 10 ^ -decimals + tolerance * slack * math.sqrt(#array.values)
end

local function heading(case, array)
  return ("%s[%s]"):format(array.dtype == case.dtype and "T" or array.dtype, table.concat(array.shape, ","))
end

local function has_sums(case, array) return array.values[1] and not case.group.values end

function digest.write(case, arrays)
  local parts = {}
  for i, array in ipairs(arrays) do
    local number = (" %%.%df"):format((precision(array, 0)))
    parts[i] = heading(case, array) .. (has_sums(case, array) and number:rep(2):format(sums(array)) or "")
  end
  return table.concat(parts, ";")
end

local recorded

local function load()
  recorded = {}
  for line in io.lines(digest.PATH) do
    recorded[line:match("^[^\t]*")] = line
  end
  return recorded
end

local function find(case)
  for dtypes, text in ((recorded or load())[case.call] or ""):gmatch("\t([%w,]+)=([^\t]*)") do
    if dtypes:find("%f[%w]" .. case.dtype .. "%f[%W]") then return text end
  end
  error("no result is recorded; run spec/matrix/record.lua", 0)
end

--- Asserts that arrays are what PyTorch gave for a case.
function digest.check(case, arrays, slack)
  local expected, count, agrees = find(case), 0, true
  for wanted, first, second in expected:gmatch("([^ ;]+) ?([^ ;]*) ?([^ ;]*)") do
    count = count + 1
    local array = arrays[count]
    agrees = agrees and array and heading(case, array) == wanted
    if agrees and has_sums(case, array) then
      local allowed, own_first, own_second = select(2, precision(array, slack)), sums(array)
      agrees = math.abs(own_first - first) <= allowed and math.abs(own_second - second) <= allowed
    end
  end
  if not agrees or count ~= #arrays then
    error(("expected %s, got %s"):format(expected, digest.write(case, arrays)), 0)
  end
end

return digest
