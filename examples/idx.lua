--- Reads Fashion-MNIST (by Zalando Research; MIT licence) from its IDX files, gzipped or not.
local ffi = require("ffi")
local moth = require("moth")

ffi.cdef([[
void *gzopen(const char *path, const char *mode);
int gzread(void *file, void *into, unsigned bytes);
int gzclose(void *file);
]])
local zlib = ffi.load(({ Windows = "zlib1", OSX = "z" })[ffi.os] or "libz.so.1")

local idx = { folder = "/usr/share/datasets/fashion-mnist" }

local CLASSES, MAX_BYTES = 10, 2 ^ 31 - 1 -- gzread counts in an int

--- An IDX file of bytes has 0, 0, 8 and the number of dimensions, then each size, big-endian, then the elements.
---@param file ffi.cdata*
---@return moth.Tensor?
---@return string? fault
local function read_bytes(file)
  local word, shape, count = ffi.new("uint8_t[4]"), {}, 1
  if zlib.gzread(file, word, 4) ~= 4 or word[0] ~= 0 or word[1] ~= 0 or word[2] ~= 8 then
    return nil, "is not an IDX file of bytes; did its download fail?"
  end
  for dim = 1, word[3] do
    if zlib.gzread(file, word, 4) ~= 4 then return nil end
    shape[dim] = ((word[0] * 256 + word[1]) * 256 + word[2]) * 256 + word[3]
    count = count * shape[dim]
  end
  if count == 0 or count > MAX_BYTES then return nil, ("has the unusable shape %s"):format(table.concat(shape, "x")) end
  local t = moth.empty(shape, { dtype = "uint8" })
  -- Reading on to the end makes zlib verify its checksum.
  if zlib.gzread(file, t:data(), count) == count and zlib.gzread(file, word, 1) == 0 then return t end
end

--- Reads `stem`.gz, or else `stem`.
---@param stem string
---@return moth.Tensor
---@return string path
local function read(stem)
  for _, path in ipairs({ stem .. ".gz", stem }) do
    local file = zlib.gzopen(path, "rb")
    if file ~= nil then
      local t, fault = read_bytes(file)
      if zlib.gzclose(file) ~= 0 or not t then error(path .. " " .. (fault or "is damaged or cut off"), 0) end
      return t, path
    end
  end
  error("cannot open " .. stem .. ".gz; Debian has it in dataset-fashion-mnist", 0)
end

--- The images, as rows of pixels from 0 to 1, and their classes, from 1.
---@param part "train"|"t10k"
---@param folder string?
---@return moth.Tensor images
---@return moth.Tensor labels
function idx.fashion_mnist(part, folder)
  local prefix = (folder or idx.folder) .. "/" .. part
  return moth.scope(function()
    local images, images_path = read(prefix .. "-images-idx3-ubyte")
    local labels, labels_path = read(prefix .. "-labels-idx1-ubyte")
    local images_shape, labels_shape = table.concat(images:shape(), "x"), table.concat(labels:shape(), "x")
    if not images_shape:find("^%d+x28x28$") then
      error(("%s must hold images of 28x28, but has the shape %s"):format(images_path, images_shape), 0)
    elseif labels_shape .. "x28x28" ~= images_shape then
      local message = "%s must hold a label for each of the %d images of %s, but has the shape %s"
      error(message:format(labels_path, images:size(1), images_path, labels_shape), 0)
    end
    local highest = labels:amax():item()
    if highest >= CLASSES then
      error(("%s has the label %d, but the classes are 0 to %d"):format(labels_path, highest, CLASSES - 1), 0)
    end
    return images:flatten(2) / 255, labels:to("int64") + 1
  end)
end

return idx
