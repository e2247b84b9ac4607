-- Exports every op on its samples, and compares what ONNX Runtime gives with what Moth does. Each sample is exported as
-- it is, with NaN and infinities among its elements, with each of its sizes dynamic, and with each number an input.
--
--   build/moth spec/onnx/export_sweep.lua PYTHON [PATTERN OF OPS]
local cases = require("moth.testing.cases")
local moth = require("moth")
local run_all = require("spec.onnx.export_runtime")

local python, pattern = assert(arg[1], "it needs a Python that has onnx and onnxruntime"), arg[2] or ""

--- NumPy has no bfloat16, so that goes in and out as float32.
local function portable(t) return t:dtype() == "bfloat16" and t:to("float32") or t end

--- The op as a function of a list of inputs, which writes only to copies. A last number replaces the argument `key`.
local function applying(case, key)
  return function(...)
    local inputs, tensors = { ... }, {}
    for i, t in ipairs(case:tensors()) do
      tensors[i] = case.writes and inputs[i]:to(t:dtype()):clone() or inputs[i]:to(t:dtype())
    end
    local args, named = case:arguments(tensors)
    if key then (type(key) == "string" and named or args)[key] = inputs[#inputs] end
    local count = table.maxn(args) + (next(named) and 1 or 0)
    args[count] = next(named) and named or args[count]
    return unpack(moth.map(moth.tree.flatten({ moth[case.name](unpack(args, 1, count)) }), portable))
  end
end

local function resized(case, old, new)
  local tensors = {}
  for i, input in ipairs(case.inputs) do
    local shape = {}
    for dim, size in ipairs(input.shape or {}) do
      shape[dim] = size == old and new or size
    end
    tensors[i] = portable(input:with("", { shape = shape }):make(case.dtype))
  end
  return tensors
end

local function with_extremes(t)
  if not t:is_floating_point() then return t end
  local kinds = moth.randint(1, 12, t:shape())
  return t:masked_fill(kinds:eq(1), 0 / 0):masked_fill(kinds:eq(2), 1 / 0):masked_fill(kinds:eq(3), -1 / 0)
end

--- Adds a job, with the runs that Moth itself takes, if the function can be traced.
local function add(jobs, case, label, fn, examples, runs)
  local is_traced, graph = pcall(moth.trace, fn, unpack(examples))
  local job = { case = case, label = ("%s in %s%s"):format(case.call, case.dtype, label), graph = graph, runs = {} }
  for _, run in ipairs(is_traced and runs or {}) do
    local is_valid, expected = pcall(graph.run, graph, { unpack(run) })
    job.runs[#job.runs + 1], run.expected = is_valid and run or nil, expected
  end
  jobs[#jobs + 1] = job.runs[1] and graph.outputs[1] and job or nil
end

local function add_case(jobs, case)
  local tensors, seen = moth.map(case:tensors(), portable), { [0] = true, true }
  local takes_extremes = (case.op.tags.pointwise or case.group.family == "reduce") and not case.sample.dtype
  local extremes = takes_extremes and moth.map(tensors, with_extremes) or nil
  add(jobs, case, "", applying(case), tensors, { { unpack(tensors) }, extremes })
  if case.dtype ~= "float32" and case.dtype ~= "int64" or cases.functional(case.name) then return end
  for _, input in ipairs(case.inputs) do
    for _, old in ipairs(input.shape or {}) do
      local examples = {}
      for i, t in ipairs(seen[old] and {} or tensors) do
        local names = {}
        for dim, size in ipairs(case.inputs[i].shape or {}) do
          names[dim] = size == old and "n" or nil
        end
        examples[i] = moth.dynamic(t, names)
      end
      if not seen[old] then
        add(
          jobs,
          case,
          ", n for " .. old,
          applying(case),
          examples,
          { resized(case, old, old + 3), resized(case, old, 1) }
        )
      end
      seen[old] = true
    end
  end
  for key, number in pairs(case.sample) do
    local function with(last) return table.move({ last }, 1, 1, #tensors + 1, { unpack(tensors) }) end
    if type(number) == "number" then
      add(
        jobs,
        case,
        ", an input for " .. key,
        applying(case, key),
        with(number),
        { with(number), with(2), with(0.25) }
      )
    end
  end
end

local TOLERANCES = { float16 = 4e-3, bfloat16 = 3e-2, float32 = 2e-5, float64 = 1e-9 }

local function compare(case, expected, got)
  for i, t in ipairs(expected) do
    local is_drawn = case.group.values or case.op.tags.random and case.name ~= "scaled_dot_product_attention"
    local tolerance = t:is_floating_point() and math.max(TOLERANCES[t:dtype()], TOLERANCES[case.dtype] or 0) or 0
    local options = { equal_nan = true, rtol = tolerance, atol = tolerance }
    moth.testing.assert_close(is_drawn and got[i]:zeros_like() or got[i], is_drawn and t:zeros_like() or t, options)
  end
end

--- What became of a job, and why.
local function verdict(job)
  if job.refused then return job.refused:find("ONNX cannot hold") and "refused" or "wrong", job.refused end
  if job.invalid then return "wrong", job.invalid end
  for r, run in ipairs(job.runs) do
    -- At other sizes, a Reshape to those that a guard assumes may fail before the guard has run.
    local failure = run.failure or ""
    if failure:find("trace") or job.label:find("n for") and failure:find("cannot be reshaped") then
      return "guarded", run.failure
    end
    local ok, problem = pcall(compare, job.case, run.expected, run.outputs)
    if not ok then return "wrong", ("run %d: %s"):format(r, run.failure or problem) end
  end
  return "right"
end

local counts, ops_of, jobs = { right = 0, guarded = 0, refused = 0, wrong = 0 }, { refused = {}, guarded = {} }, {}

local function flush()
  run_all(python, jobs)
  for _, job in ipairs(jobs) do
    local kind, why = verdict(job)
    counts[kind] = counts[kind] + 1
    if kind == "wrong" or ops_of[kind] and arg[2] then
      print(("%s: %s: %s"):format(kind, job.label, why:gsub("%s+", " "):sub(1, 400)))
    end
    if ops_of[kind] and ops_of[kind][#ops_of[kind]] ~= job.case.name then table.insert(ops_of[kind], job.case.name) end
  end
  jobs = {}
end

for _, name in ipairs(cases.ops()) do
  for _, case in ipairs(name:find(pattern) and cases.of(name, cases.functional(name) and 2 or math.huge, 2) or {}) do
    add_case(jobs, case)
  end
  if #jobs > 1000 then flush() end
end
flush()
print("refused for some samples: " .. table.concat(ops_of.refused, " "))
print("stopped by a guard at some sizes: " .. table.concat(ops_of.guarded, " "))
print(("%d right, %d guarded, %d refused, %d wrong"):format(counts.right, counts.guarded, counts.refused, counts.wrong))
os.exit(counts.wrong == 0 and 0 or 1)
