--- What the specs of the examples share. They are too slow to run under every setting, so they are not named *_spec.
local files = require("spec.io.files.support")

package.path = "examples/?.lua;" .. package.path

local support = { recorded = "spec/system/models/recorded/", write = files.write }

--- An `it` for specs that need a model's files. They are skipped if the server is unreachable or refuses, and any
--- other error of the download fails them.
function support.needing(download, it, pending)
  local ok, result = pcall(download)
  local line = tostring(result):match("[^\n]*")
  local unavailable = not ok and (line:find(": the server is unreachable %(") or line:find(": the server refuses %("))
  return function(name, body)
    if unavailable then return pending(name .. " (" .. line .. ")") end
    it(name, function() body(ok and result or error(result, 0)) end)
  end
end

--- Python's ids, counted from 1.
function support.from_python(ids)
  local shifted = {}
  for i, id in ipairs(ids) do
    shifted[i] = id + 1
  end
  return shifted
end

--- A folder that goes when the spec ends.
function support.scratch(finally)
  local folder = files.make_folder():gsub("/$", "")
  finally(function() files.remove_folder(folder) end)
  return folder
end

--- Asserts that two tensors differ nowhere by more than `bound`.
function support.within(bound, expected, got)
  local gap = (got:to("float64") - expected):abs():amax():item()
  assert(table.concat(got:shape(), "x") == table.concat(expected:shape(), "x"), "the shapes differ")
  assert(gap <= bound, ("they differ by %g"):format(gap))
end

return support
