--- NumPy's .npz format: a zip archive with one .npy file for each tensor.
local elements = require("moth.io.elements")
local file_errors = require("moth.io.file_errors")
local npy = require("moth.io.npy")
local streams = require("moth.io.streams")
local zip = require("moth.io.zip")

local quote, raise = file_errors.quote, require("moth.internal.errors").raise

local npz = { named = true, options = { compress = "boolean" } }

--- An entry that claims more than this many times its packed size gets a dry run, which checks that claim before
--- its tensor is allocated.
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
    if seen[name] then raise("it has two tensors named %s", quote(name)) end
    packed = packed + entry.packed
    if packed > size then
      raise("tensor %s: its sizes do not add up: the entries claim more bytes than the file has", quote(name))
    end
    if entry.size > 0 or not entry.name:find("/$") then -- not a folder
      seen[name] = true
      if is_wanted(name) then members[#members + 1] = { name = name, entry = entry } end
    end
  end
  return members
end

---@param input moth.files.Input of an entry
---@param packed integer the entry's bytes in the archive
---@return moth.files.Array
local function describe(input, packed)
  local array = npy.describe(input)
  if input.size > TRUSTED_RATIO * packed then streams.text(input, input.size, 0) end
  return array
end

---@param input moth.files.Input
---@param deliver moth.files.Deliver
---@param is_wanted fun(name: string): any
function npz.read(input, deliver, is_wanted)
  zip.reading(input, function(entries)
    local members, arrays = choose(entries, input.size, is_wanted), {}
    for i, member in ipairs(members) do
      arrays[i] = file_errors.about_tensor(member.name, zip.unpacking, member.entry, describe, member.entry.packed)
    end
    for i, member in ipairs(members) do
      deliver(member.name, zip.unpacking, member.entry, elements.read, arrays[i])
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
