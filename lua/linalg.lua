--- `moth.linalg`: the ops named `linalg_*`, without that prefix.
local moth = require("moth")

local NAMES = "cholesky det eigh eigvalsh inv lstsq pinv qr slogdet solve solve_triangular svd svdvals trace"

local linalg = {} ---@type table<string, function>
for name in NAMES:gmatch("%S+") do
  linalg[name] = moth["linalg_" .. name]
end

return linalg
