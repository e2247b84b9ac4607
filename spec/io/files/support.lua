--- What the specs of tensor files share: the samples, a scratch folder, and files built byte by byte.
local ffi = require("ffi")
local helpers = require("spec.support.helpers")

local support = {}

--- The pattern of the error for a write past `prlimit --fsize`. Wine reports a general failure.
support.TOO_LARGE = helpers.is_windows and "[Ff]ail" or "File too large"

function support.sample(name) return "spec/io/files/" .. name end

function support.read(path)
  local file = assert(io.open(path, "rb"))
  local bytes = file:read("*a")
  file:close()
  return bytes
end

function support.write(path, bytes)
  local file = assert(io.open(path, "wb"))
  assert(file:write(bytes))
  assert(file:close())
  return path
end

function support.make_folder() return (helpers.shell("mktemp -d"):gsub("\n", "/")) end

function support.remove_folder(folder) helpers.shell("rm -rf " .. helpers.quote(folder)) end

function support.list(folder) return (helpers.shell("LC_ALL=C ls -A " .. helpers.quote(folder))) end

--- The bytes of a list of values of a C type.
function support.pack(ctype, ...)
  local values = ffi.new(ctype .. "[?]", select("#", ...), { ... })
  return ffi.string(values, ffi.sizeof(values))
end

function support.safetensors(header, data) return support.pack("uint64_t", #header) .. header .. (data or "") end

function support.npy(descr, shape, data)
  return support.npy_of(("{'descr': '%s', 'fortran_order': False, 'shape': %s, }\n"):format(descr, shape), data)
end

function support.npy_of(header, data) return "\147NUMPY\1\0" .. support.pack("uint16_t", #header) .. header .. data end

--- `bytes`, with others in their place from `at`, counted from 0.
function support.patch(bytes, at, others) return bytes:sub(1, at) .. others .. bytes:sub(at + #others + 1) end

--- Under Wine, /proc/self is its server, which opens all files.
local function own_folder() return "/proc/" .. helpers.shell("echo $PPID"):match("%d+") end

--- How many files of the folder this process has open.
function support.count_open(folder)
  return select(2, helpers.shell("ls -l " .. own_folder() .. "/fd"):gsub(folder:gsub("%p", "%%%0"), ""))
end

--- The bytes of a file that this process has in memory, or nil if it has not mapped it.
function support.resident(path)
  local maps = support.read(own_folder() .. "/smaps")
  local at = maps:find(path, 1, true)
  return at and 1024 * tonumber(maps:match("Rss:%s*(%d+)", at))
end

return support
