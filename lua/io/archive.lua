--- Reads any zip archive: a file of `torch.save`, or else a table of its entries by name, as NumPy's .npz and the
--- models of Stable-Baselines3 are.
local elements = require("moth.io.elements")
local entries_of = require("moth.internal.entries")
local file_errors = require("moth.io.file_errors")
local identify = require("moth.io.identify")
local json = require("moth.io.json")
local npy = require("moth.io.npy")
local readers = require("moth.io.readers")
local safetensors = require("moth.io.safetensors")
local streams = require("moth.io.streams")
local torch = require("moth.io.torch")
local zip = require("moth.io.zip")

local quote, raise = file_errors.quote, require("moth.internal.errors").raise

local archive = {}

--- The extensions of the entries that are files of tensors themselves. They are no part of a name.
local FILES = { pt = true, pth = true, ckpt = true, safetensors = true, npz = true }
local FORMATS = { zip = archive, torch = torch, safetensors = safetensors }
local MOST_TEXT = 2 ^ 24

---@class moth.files.Member
---@field name string
---@field entry moth.files.Entry
---@field array moth.files.Array? if it is a .npy file
---@field stand_in any if it is a .npy file of a dtype that Moth lacks
---@field is_file boolean? it is a file of tensors

---@param entry moth.files.Entry
---@param pattern string
local function starts_with(entry, pattern) return zip.unpacking(entry, streams.text, 0, 8):find(pattern) ~= nil end

--- Finds what an entry is. Returns nothing if it is not wanted.
---@param entry moth.files.Entry
---@param reader moth.files.Reader
---@return moth.files.Member?
local function examine(entry, reader)
  local stem, extension = entry.name:match("^(.*)%.(%l+)$")
  local is_file = FILES[extension] or extension == "bin" and starts_with(entry, "^PK\3\4")
  local member = { name = (is_file or extension == "npy") and stem or entry.name, entry = entry, is_file = is_file }
  if is_file then return member end
  if not reader.is_wanted(member.name) then return nil end
  file_errors.about_tensor(member.name, function()
    zip.check_claim(entry)
    local is_array = extension == "npy" or starts_with(entry, "^" .. npy.SIGNATURE)
    if not is_array then return end
    local array, lacking = zip.unpacking(entry, npy.describe)
    if lacking and not reader.stand_in then raise("its dtype is %s; a filter can leave it out", lacking) end
    member.array, member.stand_in = array, lacking and reader.stand_in("its dtype is " .. lacking)
  end)
  return member
end

--- The entries that are wanted, checked as far as their headers go.
---@param entries moth.files.Entry[]
---@param reader moth.files.Reader
---@return moth.files.Member[]
local function choose(entries, reader)
  local members, seen, text, has_tensors = {}, {}, 0, reader.has_filter
  for _, entry in ipairs(entries) do
    local is_folder = entry.size == 0 and entry.name:find("/$") or entry.name:find("^__MACOSX/") -- of Finder's notes
    local member = not is_folder and examine(entry, reader)
    if member then
      if seen[member.name] then raise("it has two tensors named %s", quote(member.name)) end
      local is_text = not (member.array or member.stand_in or member.is_file)
      members[#members + 1], seen[member.name] = member, true
      text, has_tensors = text + (is_text and entry.size or 0), has_tensors or not is_text
      if text > MOST_TEXT then
        local fault = "entry %s: the entries that hold no tensors are too large: the limit is %d bytes in all; "
        raise(fault .. "a filter can leave them out", quote(entry.name), MOST_TEXT)
      end
    end
  end
  if members[1] and not has_tensors then
    raise("it is a zip archive with no file of tensors in it; its first entry is %s", quote(members[1].name))
  end
  return members
end

--- Makes the tables of decoded JSON plain.
local function plain(value)
  for _, item in entries_of(type(value) == "table" and setmetatable(value, nil) or {}) do
    plain(item)
  end
  return value
end

local function read_text(input)
  local text = streams.text(input, 0, input.size)
  return text:find("^%s*[[{]") and plain(json.decode(text)) or text
end

local function read_file(input, reader)
  local format = FORMATS[identify(input)] or raise("it is not a file of tensors by name; unpack it")
  return (format.read(input, reader))
end

---@param member moth.files.Member
---@param reader moth.files.Reader
---@return any
local function read_member(member, reader)
  local name, entry, array = member.name, member.entry, member.array
  if member.stand_in then return member.stand_in end
  if array and array.type.unit then
    return file_errors.about_tensor(name, zip.consuming, entry, npy.read_strings, array)
  end
  if array then return reader.deliver(name, array, zip.consuming, entry, elements.read, array) end
  local subject = "entry " .. quote(entry.name)
  if not member.is_file then return file_errors.about(subject, zip.consuming, entry, read_text) end
  if reader.is_within then raise("%s: it is within two archives; unpack the outer one", subject) end
  return file_errors.about(subject, zip.seeking, entry, read_file, readers.within(reader, name))
end

---@param input moth.files.Input
---@param reader moth.files.Reader
---@return any
function archive.read(input, reader)
  return zip.reading(input, function(entries)
    local folder, content = torch.find_folder(entries), {}
    if folder then return torch.read_zipped(entries, folder, reader) end
    for _, member in ipairs(choose(entries, reader)) do
      content[member.name] = read_member(member, reader)
    end
    zip.compare_names(input)
    return content
  end)
end

return archive
