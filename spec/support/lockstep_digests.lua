--- Prints a line for each op: a hash of the results and gradients of its samples in a deterministic context, or
--- "refused". usage: lockstep_digests.lua plain|compiled THREADS
local cases = require("moth.testing.cases")
local moth = require("moth")

local is_compiled = arg[1] == "compiled"
moth.configure({ deterministic = true, threads = tonumber(arg[2]), cc = false })

--- Enough elements to be fused; and for a reduction, a product or a convolution, to be several tasks.
local LARGE, LARGEST = 4099, 140001
local SPLIT = " sum mean matmul linear conv2d mse_loss "

--- Each byte has a weight of its own. All NaNs count alike.
local function digest(t)
  local own = (t:is_floating_point() and t:detach():nan_to_num(12345) or t):contiguous()
  if own:numel() == 0 then return 0 end
  local bytes = moth.from_pointer(own:data(), { own:numel() * own:element_size() }, { dtype = "uint8", owner = own })
  return (moth.randint(1, 65521, bytes:shape(), { generator = moth.generator(1) }) * bytes):sum():item()
end

local function outcome(case)
  local results, tensors = case:outcome(case:tensors()), case:tensors()
  local variables = (case.is_rough or case.group.gradient == "none") and {} or case:variables(tensors)
  for _, i in ipairs(variables) do
    tensors[i]:requires_grad_()
  end
  local loss = variables[1] and case:loss(tensors)
  if not loss then return results end
  loss:backward()
  for _, i in ipairs(variables) do
    results[#results + 1] = tensors[i].grad
  end
  return results
end

local function hash_of(case)
  local hash = 0
  case:tensors()
  for _, t in ipairs((is_compiled and moth.compile(outcome) or outcome)(case)) do
    hash = (hash * 65521 + digest(t)) % 4294967291
  end
  return hash
end

local function line_of(name)
  local lists = { cases.of(name, math.huge, 1), cases.of(name, 1, 1, LARGE), cases.of(name, "float64", "", LARGE) }
  lists[4] = SPLIT:find(" " .. name .. " ", 1, true) and cases.of(name, 1, 1, LARGEST) or nil
  local hash = 0
  for _, list in ipairs(lists) do
    for _, case in ipairs(list) do
      hash = case.group.values == "undefined" and hash or (hash * 65521 + moth.scope(hash_of, case)) % 4294967291
    end
  end
  return hash
end

for _, name in ipairs(cases.ops()) do
  if cases.groups[name] then
    local ok, line = pcall(line_of, name)
    print(name, ok and line or line:find("cannot run in a deterministic context") and "refused" or error(line, 0))
  end
end
