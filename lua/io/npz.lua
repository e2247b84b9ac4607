--- Writes NumPy's .npz format: a zip archive with one .npy file for each tensor. archive.lua reads it.
local file_errors = require("moth.io.file_errors")
local npy = require("moth.io.npy")
local zip = require("moth.io.zip")

local npz = { named = true, options = { compress = "boolean" } }

---@param output moth.files.Output
---@param items moth.files.Item[]
---@param options { compress: boolean? }
function npz.write(output, items, options)
  local parts = {}
  for i, item in ipairs(items) do
    local offset = output.size
    file_errors.about_tensor(item.name, npy.write, output, item.tensor)
    parts[i] = { name = item.name .. ".npy", offset = offset, size = output.size - offset }
  end
  zip.pack(output, parts, options.compress)
end

return npz
