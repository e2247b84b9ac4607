-- Prints the tables of `make bench-cuda`.
-- usage: moth bench/run_gpu.lua MOTH PYTHON [only the rows with this text]
package.path = (arg[0]:match("^(.*/)") or "./") .. "?.lua;" .. package.path
local compare = require("compare")

print(os.getenv("MOTH_DEVICE") or require("moth").cuda.get_device_name())
compare.describe()

local rows = {
  { title = "4-element add, in a scope", work = "gpu launch scope", peer = "gpu launch", target = 3 },
  { title = "4-element add, collected", work = "gpu launch", target = 3 },
  {
    title = "exp, float32, 4096², collected",
    work = "gpu square exp float32 4096 collected",
    peer = "gpu square exp float32 4096",
    target = 0.9,
  },
  { title = "An epoch of the Fashion-MNIST example's step", work = "gpu epoch", target = 1.5 },
  {
    title = "That epoch compiled, against a CUDA graph",
    work = "gpu epoch compiled",
    peer = "gpu epoch graph",
    target = 0.9,
  },
}
for _, each in ipairs({
  { "add", "add float32 4096" },
  { "add of a row", "add_row float32 4096" },
  { "gelu", "gelu bfloat16 8192" },
  { "sum", "sum bfloat16 8192" },
  { "sum over the first dimension", "sum_first float32 4096" },
  { "argmax over the last dimension", "argmax float32 4096" },
  { "softmax", "softmax float32 4096" },
  { "layer_norm", "layer_norm float32 4096" },
  { "transposed copy", "transpose float32 4096" },
  { "sort of each row", "sort float32 4096" },
  { "matmul", "matmul float32 1024" },
  { "matmul", "matmul bfloat16 4096" },
  { "linear with a bias", "linear bfloat16 2048" },
  { "five pointwise ops compiled, against torch.compile", "chain bfloat16 8192" },
  { "dot products of rows compiled, against torch.compile", "dots float32 4096" },
  { "conv2d, 3x3, of 32x64 channels", "conv2d bfloat16 56" },
  { "conv2d, 3x3, of 32x64 channels", "conv2d float32 56" },
  { "causal attention, 8x12 heads of 64", "attention bfloat16 1024" },
}) do
  local dtype, size = tostring(each[2]):match(" (%w+) (%d+)")
  rows[#rows + 1] =
    { title = ("%s, %s, %s²"):format(each[1], dtype, size), work = "gpu square " .. each[2], target = 0.9 }
end
compare.table({ title = "On the GPU", threads = { 1 }, rounds = 3, checks_notes = true, rows = rows })

compare.finish()
