--- NumPy's .npz format: a zip archive with one .npy file for each tensor.
local elements = require("moth.io.elements")
local errors = require("moth.internal.errors")
local file_errors = require("moth.io.file_errors")
local npy = require("moth.io.npy")
local streams = require("moth.io.streams")
local zip = require("moth.io.zip")

local raise = errors.raise

local npz = { named = true, options = { compress = "boolean" } }

--- An entry that claims more than this many times its packed size is unpacked once to no place, before any memory is
--- set aside on its word.
local TRUSTED_RATIO = 4

--- The entries that are wanted, in order, by the names of their tensors.
---@param entries moth.files.Entry[]
---@param size integer of the archive
---@param is_wanted fun(name: string): any
---@return { name: string, entry: moth.files.Entry }[]
local function choose(entries, size, is_wanted)
  local members, seen, packed = {}, {}, 0
  for _, entry in ipairs(entries) do
    if entry.name:find("/data%.pkl$") then
      raise("it is a pickle in a zip archive, as torch.save writes, which Moth does not run; convert it to safetensors")
    end
    local name = entry.name:gsub("%.npy$", "")
    if seen[name] then raise("it has two tensors named %s", file_errors.quote(name)) end
    packed = packed + entry.packed
    if packed > size then
      raise(
        "tensor %s: its sizes do not add up: the entries claim more bytes than the file has",
        file_errors.quote(name)
      )
    end
    if entry.size > 0 or not entry.name:find("/$") then -- not a folder
      seen[name] = true
      if is_wanted(name) then members[#members + 1] = { name = name, entry = entry } end
    end
  end
  return members
end

---@param entry moth.files.Entry
---@return moth.files.Array
local function describe(entry)
  return zip.unpacking(entry, function(input)
    local array = npy.describe(input)
    if entry.size > TRUSTED_RATIO * entry.packed then streams.text(input, input.size, 0) end
    return array
  end)
end

---@param input moth.files.Input
---@param deliver moth.files.Deliver
---@param is_wanted fun(name: string): any
function npz.read(input, deliver, is_wanted)
  zip.reading(input, function(entries)
    local members, arrays = choose(entries, input.size, is_wanted), {}
    for i, member in ipairs(members) do
      arrays[i] = file_errors.about_tensor(member.name, describe, member.entry)
    end
    for i, member in ipairs(members) do
      local function read(entry) return elements.read(entry, arrays[i]) end
      file_errors.about_tensor(
        member.name,
        deliver,
        function() return zip.unpacking(member.entry, read) end,
        member.name
      )
    end
  end)
end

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
