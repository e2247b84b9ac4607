--- Lets specs that run under Wine use the shell and the temporary folder of the Linux around it. Wine's current drive
--- is Linux's root, so a path means the same to both.
local ffi = require("ffi")

ffi.cdef([[
int __wine_unix_spawnvp(const char **arguments, int wait);
unsigned GetCurrentProcessId(void);
]])
local ntdll = ffi.load("ntdll")

local wine, names = {}, 0

--- Like Linux's `os.tmpname`, it makes the file. Windows' own gives a name in the root.
function wine.tmpname()
  names = names + 1
  local path = ("%s/%d-%d"):format(assert(os.getenv("MOTH_SCRATCH")), ffi.C.GetCurrentProcessId(), names)
  assert(io.open(path, "wb")):close()
  return path
end

--- Returns all that a command printed, and its exit status.
function wine.shell(command)
  local path = wine.tmpname()
  local arguments = { "/bin/sh", "-c", ("{ %s\n} >%s 2>&1; exit $?"):format(command, path) }
  local status = ntdll.__wine_unix_spawnvp(ffi.new("const char *[4]", arguments), 1)
  local file = assert(io.open(path, "rb"))
  local output = file:read("*a")
  file:close()
  os.remove(path)
  return output, status
end

return wine
