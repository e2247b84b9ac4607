--- Reads PNG files with libspng, and JPEG files with TurboJPEG.
local ffi = require("ffi")
local hub = require("hub")
local moth = require("moth")

ffi.cdef([[
struct spng_ihdr { uint32_t width, height; uint8_t depth, colour, compression, filter, interlace; };
void *spng_ctx_new(int flags);
void spng_ctx_free(void *png);
int spng_set_png_buffer(void *png, const void *bytes, size_t size);
int spng_get_ihdr(void *png, struct spng_ihdr *header);
int spng_decode_image(void *png, void *into, size_t size, int format, int flags);
const char *spng_strerror(int status);

void *tjInitDecompress(void);
int tjDestroy(void *jpeg);
int tjDecompressHeader3(void *jpeg, const void *bytes, unsigned long size, int *width, int *height, int *sampling,
                        int *colours);
int tjDecompress2(void *jpeg, const void *bytes, unsigned long size, void *into, int width, int pitch, int height,
                  int format, int flags);
const char *tjGetErrorStr2(void *jpeg);
]])
local SPNG_FMT_RGB8 = 4
local TJPF_RGB, TJPF_CMYK, TJCS_CMYK, TJFLAG_STOPONWARNING, TJFLAG_LIMITSCANS = 0, 11, 3, 8192, 32768
local ORIENTATION_TAG = 0x112

local MAX_PIXELS = 2 ^ 28 -- a file of a few bytes can claim any size

---@param name string
---@param package string
local function library(name, package)
  local ok, loaded = pcall(ffi.load, name)
  return ok and loaded or error(("reading it needs %s, which Debian has in %s"):format(name, package), 0)
end

---@return moth.Tensor
local function new_image(height, width, channels)
  if height * width > MAX_PIXELS then error(("%d x %d pixels are too many"):format(width, height), 0) end
  return moth.empty({ height, width, channels }, { dtype = "uint8" })
end

-- They are kept here because a library is unloaded when it is collected, and its finalizers must still run.
local spng, turbo

---@param bytes string
---@return moth.Tensor
local function decode_png(bytes)
  spng = spng or library("libspng.so.0", "libspng0")
  local png, header = ffi.gc(spng.spng_ctx_new(0), spng.spng_ctx_free), ffi.new("struct spng_ihdr[1]")
  local function check(status)
    if status ~= 0 then error("the PNG is damaged: " .. ffi.string(spng.spng_strerror(status)), 0) end
  end
  check(spng.spng_set_png_buffer(png, bytes, #bytes))
  check(spng.spng_get_ihdr(png, header))
  local pixels = new_image(header[0].height, header[0].width, 3)
  check(spng.spng_decode_image(png, pixels:data(), pixels:numel(), SPNG_FMT_RGB8, 0))
  return pixels
end

---@param bytes string
---@return moth.Tensor
local function decode_jpeg(bytes)
  turbo = turbo or library("libturbojpeg.so.0", "libturbojpeg0")
  local jpeg, header = ffi.gc(turbo.tjInitDecompress(), turbo.tjDestroy), ffi.new("int[4]")
  local function check(status)
    if status ~= 0 then error("the JPEG is damaged: " .. ffi.string(turbo.tjGetErrorStr2(jpeg)), 0) end
  end
  check(turbo.tjDecompressHeader3(jpeg, bytes, #bytes, header, header + 1, header + 2, header + 3))
  local width, height, in_inks = header[0], header[1], header[3] >= TJCS_CMYK
  if width == 0 then error("the JPEG is damaged: it has no image", 0) end
  local pixels, format = new_image(height, width, in_inks and 4 or 3), in_inks and TJPF_CMYK or TJPF_RGB
  local strict = TJFLAG_STOPONWARNING + TJFLAG_LIMITSCANS -- else a file that is cut off ends in grey
  check(turbo.tjDecompress2(jpeg, bytes, #bytes, pixels:data(), width, 0, height, format, strict))
  if not in_inks then return pixels end
  -- As Adobe's programs write them, 255 is no ink.
  return (pixels:slice(3, 1, 3):to("float32") * pixels:slice(3, 4) / 255):round():to("uint8")
end

--- The EXIF orientation of a JPEG, from 1 to 8. EXIF is a TIFF file in an APP1 segment, and a damaged one counts as 1.
---@param bytes string
---@return integer
local function orientation_of(bytes)
  local at = 3
  while not bytes:find("^\255\225..Exif%z%z", at) do
    local high, low = bytes:match("^\255[^\218](.)(.)", at) -- the pixels start at the marker 218
    if not high then return 1 end
    at = at + 2 + 256 * high:byte() + low:byte()
  end
  local tiff = bytes:sub(at + 10, at + 1 + 256 * bytes:byte(at + 2) + bytes:byte(at + 3))
  local function integer(offset, size)
    local digits, value = tiff:sub(offset + 1, offset + size), 0
    for digit in (tiff:find("^II") and digits:reverse() or digits):gmatch(".") do
      value = 256 * value + digit:byte()
    end
    return value
  end
  local directory = math.min(integer(4, 4), #tiff)
  for entry = directory + 2, directory + 12 * integer(directory, 2), 12 do
    local value = integer(entry + 8, 2)
    if integer(entry, 2) == ORIENTATION_TAG and value >= 1 and value <= 8 then return value end
  end
  return 1
end

--- Turns and mirrors a photograph as its camera recorded.
---@param pixels moth.Tensor
---@param orientation integer
---@return moth.Tensor
local function upright(pixels, orientation)
  if orientation >= 5 then pixels = pixels:transpose(1, 2) end
  if orientation % 4 == 3 or orientation % 4 == 0 then pixels = pixels:flip(1) end
  if orientation % 4 == 2 or orientation % 4 == 3 then pixels = pixels:flip(2) end
  return pixels
end

local image = {}

--- The pixels, as uint8 of {height, width, 3}. Alpha is dropped, and 16 bits are cut to the higher 8.
---@param path string
---@return moth.Tensor
function image.read(path)
  local bytes = hub.read(path)
  local decode = bytes:find("^\137PNG") and decode_png or bytes:find("^\255\216") and decode_jpeg
  if not decode then error(path .. ": it is neither a PNG nor a JPEG", 0) end
  local ok, result = pcall(decode, bytes)
  if not ok then error(path .. ": " .. tostring(result), 0) end
  return decode == decode_jpeg and upright(result, orientation_of(bytes)) or result
end

return image
