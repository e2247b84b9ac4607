--- Reads Fashion-MNIST (by Zalando Research; MIT licence) from its gzipped IDX files.
local ffi = require("ffi")
local moth = require("moth")

ffi.cdef([[
void *gzopen(const char *path, const char *mode);
int gzread(void *file, void *into, unsigned bytes);
int gzclose(void *file);
]])
local zlib = ffi.load("libz.so.1")

local idx = { folder = "/usr/share/datasets/fashion-mnist" }

--- An IDX file of bytes has 0, 0, 8 and the number of dimensions, then each size, big-endian, then the elements.
---@param file ffi.cdata*
---@return moth.Tensor?
local function read_bytes(file)
  local word, shape = ffi.new("uint8_t[4]"), {}
  if zlib.gzread(file, word, 4) ~= 4 or word[0] ~= 0 or word[1] ~= 0 or word[2] ~= 8 then return nil end
  for dim = 1, word[3] do
    if zlib.gzread(file, word, 4) ~= 4 then return nil end
    shape[dim] = ((word[0] * 256 + word[1]) * 256 + word[2]) * 256 + word[3]
  end
  local t = moth.empty(shape, { dtype = "uint8" })
  -- Reading on to the end makes zlib verify its checksum.
  if zlib.gzread(file, t:data(), t:numel()) == t:numel() and zlib.gzread(file, word, 1) == 0 then return t end
end

---@param path string
---@return moth.Tensor
function idx.read(path)
  local file = zlib.gzopen(path, "rb")
  if file == nil then error("cannot open " .. path .. "; Debian has it in dataset-fashion-mnist", 0) end
  local t = read_bytes(file)
  if zlib.gzclose(file) ~= 0 or not t then error(path .. " is damaged, or is not an IDX file of bytes", 0) end
  return t
end

--- The images, as rows of pixels from 0 to 1, and their classes, from 1.
---@param part "train"|"t10k"
---@param folder string?
---@return moth.Tensor images
---@return moth.Tensor labels
function idx.fashion_mnist(part, folder)
  local prefix = (folder or idx.folder) .. "/" .. part
  return moth.scope(
    function()
      return idx.read(prefix .. "-images-idx3-ubyte.gz"):flatten(2) / 255,
        idx.read(prefix .. "-labels-idx1-ubyte.gz"):to("int64") + 1
    end
  )
end

return idx
