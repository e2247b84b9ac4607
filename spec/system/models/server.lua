--- An HTTP server on loopback, which gives prepared replies while a command runs.
local ffi = require("ffi")

ffi.cdef([[
struct mock_address { uint16_t family; uint8_t port[2], host[4], unused[8]; };
struct mock_poll { int fd; short events, ready; };
int socket(int domain, int type, int protocol);
int bind(int fd, const void *address, uint32_t size);
int getsockname(int fd, void *address, uint32_t *size);
int listen(int fd, int backlog);
int accept(int fd, void *address, uint32_t *size);
long recv(int fd, void *into, size_t size, int flags);
long send(int fd, const void *bytes, size_t size, int flags);
int poll(void *fds, unsigned long count, int milliseconds);
int fileno(void *file);
int close(int fd);
]])
local C, AF_INET, SOCK_STREAM, POLLIN, MSG_NOSIGNAL, EINTR = ffi.C, 2, 1, 1, 0x4000, 4

local Server = {}

--- Takes a free port. Connections to it are refused until `run` is given a reply.
function Server.open()
  local fd, address =
    C.socket(AF_INET, SOCK_STREAM, 0), ffi.new("struct mock_address", AF_INET, { 0 }, { 127, 0, 0, 1 })
  assert(C.bind(fd, address, 16) == 0 and C.getsockname(fd, address, ffi.new("uint32_t[1]", 16)) == 0)
  return setmetatable({ fd = fd, port = 256 * address.port[0] + address.port[1] }, { __index = Server })
end

function Server:close() C.close(self.fd) end

--- A reply with a status, a body and headers. Without headers, it has the body's length.
function Server.reply(status, body, headers)
  return ("HTTP/1.1 %d Mock\r\nConnection: close\r\n%s\r\n\r\n%s"):format(
    status,
    headers or "Content-Length: " .. #body,
    body
  )
end

function Server:answer(reply)
  local client, buffer, request = C.accept(self.fd, nil, nil), ffi.new("char[4096]"), ""
  repeat
    local count = C.recv(client, buffer, 4096, 0)
    assert(count > 0, "the request broke off")
    request = request .. ffi.string(buffer, count)
  until request:find("\r\n\r\n")
  C.send(client, reply, #reply, MSG_NOSIGNAL)
  C.close(client)
  return request
end

--- Runs a shell command, and answers its requests with `replies` in turn. Returns its output, status and requests.
function Server:run(command, replies)
  if replies[1] then assert(C.listen(self.fd, 1) == 0) end
  -- The output comes all at once, so the command has ended when the pipe is ready.
  local pipe, requests = assert(io.popen(('output=$(%s 2>&1); printf %%s "$output:$?"'):format(command))), {}
  local fds = ffi.new("struct mock_poll[2]", { { C.fileno(pipe), POLLIN }, { self.fd, POLLIN } })
  repeat
    assert(C.poll(fds, replies[1] and 2 or 1, -1) > 0 or ffi.errno() == EINTR)
    if fds[1].ready ~= 0 then requests[#requests + 1] = self:answer(replies[#requests + 1] or "") end
  until fds[0].ready ~= 0
  local output, status = pipe:read("*a"):match("^(.*):(%d+)$")
  pipe:close()
  return output, tonumber(status), requests
end

return Server
