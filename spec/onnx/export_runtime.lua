--- Runs exported graphs in ONNX Runtime, many in one process of Python.
local helpers = require("spec.support.helpers")
local moth = require("moth")

local function contents(path)
  local file = io.open(path)
  if not file then return nil end
  local text = file:read("*a")
  file:close()
  return text
end

--- Each job has a `graph` and `runs`, a list of lists of inputs. It gets `refused` if the export raises, and `invalid`
--- if the checker or the runtime rejects the model. Each run gets its `outputs`, or its `failure`.
return function(python, jobs)
  local folder = helpers.shell("mktemp -d"):match("%S+")
  for i, job in ipairs(jobs) do
    local ok, refusal = pcall(moth.save, ("%s/%d.onnx"):format(folder, i), job.graph)
    job.refused = not ok and refusal or nil
    for r, run in ipairs(ok and job.runs or {}) do
      local named = {}
      for k, input in ipairs(run) do
        named[job.graph.input_names[k]] = moth.is_tensor(input) and input or moth.tensor(input, { dtype = "float64" })
      end
      moth.save(("%s/%d-%d-in.npz"):format(folder, i, r), named)
    end
  end
  helpers.shell(("%s spec/onnx/export_runtime.py %s"):format(python, folder))
  for i, job in ipairs(jobs) do
    job.invalid = contents(("%s/%d.txt"):format(folder, i))
    for r, run in ipairs((job.refused or job.invalid) and {} or job.runs) do
      run.failure = contents(("%s/%d-%d.txt"):format(folder, i, r))
      local arrays = not run.failure and moth.load(("%s/%d-%d-out.npz"):format(folder, i, r))
      run.outputs = arrays and {} or nil
      for k = 1, arrays and #job.graph.outputs or 0 do
        run.outputs[k] = arrays["arr_" .. k - 1]
      end
    end
  end
  helpers.shell("rm -r " .. folder)
end
