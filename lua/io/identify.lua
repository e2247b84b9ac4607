local errors = require("moth.internal.errors")
local streams = require("moth.io.streams")

local CONVERT = "convert it to safetensors"
local PICKLE = "a Python pickle that torch.save did not write; save its tensors with that, or " .. CONVERT
--- The number that a legacy file of torch.save starts with, as a binary pickle has it.
local TORCH = "\138\nl\252\156F\249 j\168P\25"
local KNOWN = "a safetensors, NumPy, PyTorch, ONNX or graph file"

--- Patterns for the start of a file, each with its format or a description for the error. The first match decides.
--- A safetensors file starts with a length, which may look like another format's signature, so it is tried early.
local SIGNATURES = {
  { "^\147NUMPY", format = "npy" },
  { "^MOTHGRPH", format = "mothgraph" },
  { "^....%z%z%z%z{", format = "safetensors" },
  { "^PK\3\4", format = "zip" },
  { "^PK\5\6", format = "zip" },
  { "^\8[\1-\63][\18\26\34(2:Br]", format = "onnx" }, -- ir_version, and the tag of another field of a ModelProto
  { "^$", "empty" },
  { "^.?.?.?version https?://git%-lfs", "a Git LFS pointer, not the file itself; fetch that with `git lfs pull`" },
  { "^\128[\2\3]" .. TORCH, format = "torch" },
  { "^\128[\4\5]\149........" .. TORCH, format = "torch" },
  { "^L119547037146038801333356L\n", format = "torch" },
  { "^\128[\2-\5]", PICKLE },
  { "^%(dp%d", PICKLE },
  { "^GGUF", "a GGUF file, which Moth does not read; " .. CONVERT },
  { "^....ORTM", "in ONNX Runtime's own format, which Moth does not read; use the .onnx file that it came from" },
  { "^....TFL3", "a TensorFlow Lite model, which Moth does not read; convert it to ONNX" },
  { "^\137HDF", "an HDF5 file, which Moth does not read; " .. CONVERT },
  { "^\31\139\8", "compressed with gzip; unpack it first" },
  { "^[\239\187\191%s]*<[!?%a][%a-]", "an HTML or XML page, as a failed download leaves; fetch the file again" },
  { '^[\239\187\191%s]*{%s*"%Z*$', format = "index" },
  {
    "^" .. ("."):rep(257) .. "ustar",
    "a tar archive; unpack it, or if PyTorch wrote it before 2017, load and save it there",
  },
  { "^%z%z%z%z%z%z%z%z", "zeros at the start, as an unfinished download is; fetch the file again" },
  { "^........{", format = "safetensors" },
  { "^....%z%z%z%z", format = "safetensors" },
}

local VARINT = "[\128-\255]*[%z\1-\127]"
--- The tags of a ModelProto's fields, which are all numbers or have a length.
local ONNX_TAGS = { ["\8"] = "number", ["("] = "number", [":"] = "graph" }
for _, tag in ipairs({ "\18", "\26", "\34", "2", "B", "r", "\162\1", "\202\1", "\210\1" }) do
  ONNX_TAGS[tag] = "bytes"
end
local MOST_ONNX_FIELDS = 1000

--- Protobuf has no signature, and allows fields in any order. So a model that does not start with its ir_version is
--- known by being a ModelProto's fields from end to end, with a graph among them.
---@param input moth.files.Input
---@return boolean
local function has_onnx_fields(input)
  local at, has_graph = 0, false
  for _ = 1, MOST_ONNX_FIELDS do
    if at >= input.size then break end
    local tag, varint = streams.text(input, at, 12):match(("^(%s)(%s)"):format(VARINT, VARINT))
    if not ONNX_TAGS[tag] then return false end
    local length = 0
    for i = ONNX_TAGS[tag] == "number" and 0 or #varint, 1, -1 do
      length = length * 128 + varint:byte(i) % 128
    end
    at, has_graph = at + #tag + #varint + length, has_graph or ONNX_TAGS[tag] == "graph"
  end
  return has_graph and at == input.size
end

--- The name of the input's format. Raises if it has none of them.
---@param input moth.files.Input
---@return string
return function(input)
  local head = streams.text(input, 0, 262)
  for _, row in ipairs(SIGNATURES) do
    if head:find(row[1]) then return row.format or errors.raise("it is %s", row[2]) end
  end
  if has_onnx_fields(input) then return "onnx" end
  local shown = head:sub(1, 32):gsub("[^ -~]", function(byte) return ("\\x%02x"):format(byte:byte()) end)
  local doubt = #head < 8 and "cut off, or is " or ""
  return errors.raise('it is %snot %s: it starts with "%s"', doubt, KNOWN, shown)
end
