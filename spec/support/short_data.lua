local files = require("spec.io.files.support")
local helpers = require("spec.support.helpers")

--- For each file, the bytes of its header and of one item.
local SIZES = { ["-images-idx3-ubyte.gz"] = { 16, 784 }, ["-labels-idx1-ubyte.gz"] = { 8, 1 } }

--- Writes the first `count` images of each part of Fashion-MNIST, and returns the folder. zlib also reads a file that
--- is not compressed.
return function(folder, count)
  local size = string.char(0, 0, math.floor(count / 256), count % 256)
  for _, part in ipairs({ "train", "t10k" }) do
    for kind, sizes in pairs(SIZES) do
      local command = "gzip -dc /usr/share/datasets/fashion-mnist/%s 2>/dev/null | head -c %d"
      local bytes = helpers.shell(command:format(part .. kind, sizes[1] + count * sizes[2]))
      files.write(folder .. "/" .. part .. kind, files.patch(bytes, 4, size))
    end
  end
  return folder
end
