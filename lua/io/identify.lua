local errors = require("moth.internal.errors")
local streams = require("moth.io.streams")

local CONVERT = "convert it to safetensors"

--- Patterns for the start of a file, each with its format or a description for the error. The first match decides.
--- A safetensors file starts with a length, which may look like another format's signature, so it is tried early.
local SIGNATURES = {
  { "^\147NUMPY", format = "npy" },
  { "^MOTHGRPH", format = "mothgraph" },
  { "^....%z%z%z%z{", format = "safetensors" },
  { "^PK\3\4", format = "npz" },
  { "^PK\5\6", format = "npz" },
  { "^$", "empty" },
  { "^.?.?.?version https?://git%-lfs", "a Git LFS pointer, not the file itself; fetch that with `git lfs pull`" },
  { "^\128[\2-\5]", "a Python pickle, which Moth does not run; " .. CONVERT },
  { "^%(dp%d", "a Python pickle, which Moth does not run; " .. CONVERT },
  { "^GGUF", "a GGUF file, which Moth does not read; " .. CONVERT },
  { "^\137HDF", "an HDF5 file, which Moth does not read; " .. CONVERT },
  { "^\31\139\8", "compressed with gzip; unpack it first" },
  { "^[\239\187\191%s]*<[!?%a][%a-]", "an HTML or XML page, as a failed download leaves; fetch the file again" },
  { '^%s*{%s*"[^%z]*$', "JSON text, such as a model's index or settings, not its tensors" },
  { "^%z%z%z%z%z%z%z%z", "zeros at the start, as an unfinished download is; fetch the file again" },
  { "^........{", format = "safetensors" },
  { "^....%z%z%z%z", format = "safetensors" },
}

--- The name of the input's format. Raises if it has none of them.
---@param input moth.files.Input
---@return string
return function(input)
  local head = streams.text(input, 0, 64)
  for _, row in ipairs(SIGNATURES) do
    if head:find(row[1]) then return row.format or errors.raise("it is %s", row[2]) end
  end
  local shown = head:sub(1, 32):gsub("[^ -~]", function(byte) return ("\\x%02x"):format(byte:byte()) end)
  local doubt = #head < 8 and "cut off, or is " or ""
  return errors.raise('it is %snot a safetensors, .npy or .npz file: it starts with "%s"', doubt, shown)
end
