--- The files of `torch.save`. Each has a pickle, in which a tensor is a view of a **storage**, and the bytes of those.
--- In the zipped format these are entries. In the legacy format, five pickles are followed by the storages.
local elements = require("moth.io.elements")
local errors = require("moth.internal.errors")
local file_errors = require("moth.io.file_errors")
local json = require("moth.io.json")
local machine = require("moth.io.pickle.machine")
local pickle = require("moth.io.pickle")
local readers = require("moth.io.readers")
local streams = require("moth.io.streams")
local zip = require("moth.io.zip")

local quote, raise = file_errors.quote, errors.raise

local torch = { named = true, options = {} }

--- How many more elements than its storage an expanded tensor may have.
local MOST_REPEATED = 2 ^ 28
local LEGACY_VERSION, COUNT_BYTES = 1001, 8

--- The bytes of a storage.
---@class moth.files.Record
---@field size integer
---@field swapped boolean?
---@field open fun(fn: function, ...: any): any calls `fn` with them as its input

---@param storage moth.pickle.Node
---@return integer
local function bytes_of(storage)
  if storage.kind == "foreign" then raise("it holds %s", storage.what) end
  return elements.measure({ type = storage.type, shape = { storage.size }, offset = 0 })
end

--- Checks a tensor or a whole storage against its record.
---@param node moth.pickle.Node
---@param records table<string, moth.files.Record>
---@return moth.files.View view
---@return moth.files.Array base of all the storage's elements
---@return boolean is_whole the view is the base in another shape
local function describe(node, records)
  local storage = node.storage or node
  local record = records[storage.key] or raise("its storage %s is missing", quote(storage.key))
  if record.size ~= bytes_of(storage) then
    raise("its sizes do not add up: its storage needs %.0f bytes, and has %.0f", bytes_of(storage), record.size)
  end
  local size, shape, strides, first = math.floor(record.size / node.type.size), node.shape, node.strides, node.first
  if node == storage then
    shape, strides, first = { size - storage.start }, { 1 }, 0
  end
  local is_list = machine.kind(shape) == "list" and machine.kind(strides) == "list"
  machine.check(is_list and #shape == #strides, "the tensor needs a stride for each size")
  machine.check(errors.is_whole(first, 0) and errors.is_whole(storage.start, 0), "the tensor has no offset")
  local view = { type = node.type, shape = shape, strides = strides, first = first + storage.start, offset = 0 }
  local numel = elements.measure(view) / node.type.size
  local last, expected = view.first, view.first == 0 and 1 or 0 / 0
  for dim = #shape, 1, -1 do
    machine.check(errors.is_whole(strides[dim], 0), "a stride is not an integer from 0")
    last = last + (shape[dim] - 1) * strides[dim]
    expected = (shape[dim] == 1 or strides[dim] == expected) and expected * shape[dim] or 0 / 0
  end
  if numel > 0 and last >= size then
    raise("its sizes do not add up: it reaches element %.0f of a storage of %.0f", last + 1, size)
  end
  if numel > size + MOST_REPEATED then
    raise("it is expanded too far: %s has over %d elements more than its storage", elements.show(view), MOST_REPEATED)
  end
  return view, { type = node.type, shape = { size }, offset = 0, swapped = record.swapped }, expected == size
end

--- Checks all the tensors that are wanted, and then reads them into their places.
---@param content moth.pickle.Content
---@param records table<string, moth.files.Record>
---@param reader moth.files.Reader
---@return any
local function fill(content, records, reader)
  local plans, uses, made = {}, {}, {}
  for _, place in ipairs(content.places) do
    local node = place.node
    if node.kind ~= "array" and not plans[node] then
      local view, base, is_whole = file_errors.about_tensor(place.name, describe, node, records)
      local key = (node.storage or node).key
      local id = node.type.name .. " " .. key
      plans[node] = { view = view, base = base, is_whole = is_whole, record = records[key], id = id }
      uses[id] = (uses[id] or 0) + 1
    end
  end
  local function read(node, name)
    local plan = plans[node]
    if not plan then
      return reader.deliver(name, node.array, elements.read, streams.of_string(node.bytes), node.array)
    end
    local is_alone = plan.is_whole and uses[plan.id] == 1
    if is_alone then plan.base.shape = plan.view.shape end
    made[plan.id] = made[plan.id] or reader.deliver(name, plan.base, plan.record.open, elements.read, plan.base)
    return is_alone and made[plan.id] or reader.view(made[plan.id], plan.view)
  end
  for _, place in ipairs(content.places) do
    made[place.node] = made[place.node] or read(place.node, place.name)
    place.table[place.key] = made[place.node]
  end
  return content[1]
end

--- Reads the legacy format. Its pickles are a signature, a version, facts about the machine, the content, and the keys
--- of the storages. Each storage has a count of its elements, and is little-endian on every machine.
---@param input moth.files.Input
---@param reader moth.files.Reader
---@return any
function torch.read(input, reader)
  local version = pickle.read(input, machine.skip(input, 0), readers.describing())
  if version[1] ~= LEGACY_VERSION then raise("its version is %s, not %d", errors.show(version[1]), LEGACY_VERSION) end
  local content = pickle.read(input, machine.skip(input, version.after), reader)
  local keys = pickle.read(input, content.after, readers.describing())
  local records, at = {}, keys.after
  for _, key in ipairs(machine.check(type(keys[1]) == "table" and keys[1], "its storages are not listed")) do
    local storage = machine.check(content.storages[key], "it lists a storage that nothing uses")
    local start, bytes = at + COUNT_BYTES, bytes_of(storage)
    if start + bytes > input.size then
      raise("it is cut off: a storage ends at byte %.0f, and the file at %d", start + bytes, input.size)
    end
    local count, part = streams.unpack_number(streams.text(input, at, COUNT_BYTES)), streams.part(input, start, bytes)
    if count ~= storage.size then
      raise("its sizes do not add up: a storage of %.0f elements claims %.0f", storage.size, count)
    end
    records[key], at = { size = bytes, open = function(fn, ...) return fn(part, ...) end }, start + bytes
  end
  if at < input.size then raise("its sizes do not add up: the last %d bytes belong to no tensor", input.size - at) end
  return fill(content, records, reader)
end

--- PyTorch's other archives, by an entry in their folder.
local OTHER_ARCHIVES = {
  ["constants.pkl"] = "a TorchScript archive, whose code Moth does not run; export the model to ONNX, or save "
    .. "torch.jit.load(path).state_dict()",
  ["archive_format"] = "a program from torch.export, which Moth does not run; export the model to ONNX, or save "
    .. "torch.export.load(path).state_dict",
  [".data/extern_modules"] = "a torch.package archive, whose code Moth does not run; export the model to ONNX, or "
    .. "save its state_dict()",
}

--- The folder in which a zip archive has the entries of `torch.save`, if it does. Raises for PyTorch's other archives.
---@param entries moth.files.Entry[]
---@return string?
function torch.find_folder(entries)
  local found
  for _, entry in ipairs(entries) do
    local folder, name = entry.name:match("^([^/]*/)(.*)")
    if OTHER_ARCHIVES[name] then raise("it is %s", OTHER_ARCHIVES[name]) end
    found = found or name == "data.pkl" and folder or nil
  end
  return found
end

local function whole_text(input)
  if input.size > machine.LONGEST then raise("its pickle is too large: the limit is %d bytes", machine.LONGEST) end
  return streams.text(input, 0, input.size)
end

--- Reads the zipped format.
---@param entries moth.files.Entry[]
---@param folder string
---@param reader moth.files.Reader
---@return any
function torch.read_zipped(entries, folder, reader)
  local by_name = {}
  for _, entry in ipairs(entries) do
    if by_name[entry.name] then raise("it has two entries named %s", quote(entry.name)) end
    by_name[entry.name] = entry
  end
  local main, order = by_name[folder .. "data.pkl"], by_name[folder .. "byteorder"]
  local has_checksums = main.crc ~= 0 -- PyTorch has an option to write none

  local function open(entry, may_map, fn, ...)
    local part = (may_map and entry.archive.input.mmap or not has_checksums) and zip.part(entry)
    if part then return fn(part, ...) end
    return zip.consuming(entry, fn, ...)
  end

  local byteorder = order and open(order, false, streams.text, 0, 10) or "little"
  if byteorder ~= "little" and byteorder ~= "big" then raise("its byte order is %s", quote(byteorder)) end
  local content, records = pickle.read(streams.of_string(open(main, false, whole_text)), 0, reader), {}
  for _, place in ipairs(content.places) do
    local key = (place.node.storage or place.node).key
    local entry = key and by_name[folder .. "data/" .. key]
    if entry then
      records[key] =
        { size = entry.size, swapped = byteorder == "big", open = function(...) return open(entry, true, ...) end }
    end
  end
  return fill(content, records, reader)
end

-- ---- Writing ----

--- _rebuild_tensor_v2(the reference ("storage", class, key, device, size), 0, shape, strides, False, OrderedDict())
local TENSOR = "ctorch._utils\n_rebuild_tensor_v2\n((%sctorch\n%s\n%s%s%stQK\0(%st(%st\137"
  .. "ccollections\nOrderedDict\n)RtR"

local function pickled_string(text) return "X" .. streams.pack_number(#text, 4) .. text end

local function pickled_integer(number) return "\138\8" .. streams.pack_number(number, 8) end

--- The instructions that make a contiguous tensor over all of a storage.
---@param t moth.Tensor
---@param key string
---@return string
local function pickled_tensor(t, key)
  local shape, sizes, strides, stride = t:shape(), {}, {}, 1
  for dim = #shape, 1, -1 do
    sizes[dim], strides[dim], stride =
      pickled_integer(shape[dim]), pickled_integer(stride), stride * math.max(shape[dim], 1)
  end
  return TENSOR:format(
    pickled_string("storage"),
    elements.find_type("name", t:dtype()).torch,
    pickled_string(key),
    pickled_string("cpu"),
    pickled_integer(math.max(t:numel(), 1)),
    table.concat(sizes),
    table.concat(strides)
  )
end

--- Writes the zipped format, with a dictionary of tensors.
---@param output moth.files.Output
---@param items moth.files.Item[]
function torch.write(output, items)
  local parts, instructions = {}, { "\128\2}" }
  local function add(name, write, ...)
    local offset = output.size
    write(...)
    parts[#parts + 1] = { name = "archive/" .. name, offset = offset, size = output.size - offset }
  end
  for i, item in ipairs(items) do
    json.quote(item.name) -- raises unless it is UTF-8
    instructions[i + 1] = pickled_string(item.name) .. pickled_tensor(item.tensor, tostring(i)) .. "s"
  end
  add("data.pkl", output.write, table.concat(instructions) .. ".")
  add("byteorder", output.write, "little")
  add("version", output.write, "3\n")
  for i, item in ipairs(items) do
    local t = item.tensor
    if t:numel() == 0 then -- libzip takes a range of no bytes for the whole file
      add("data/" .. i, output.write, ("\0"):rep(t:element_size()))
    else
      add("data/" .. i, file_errors.about_tensor, item.name, elements.write, output, t)
    end
  end
  zip.pack(output, parts)
end

return torch
