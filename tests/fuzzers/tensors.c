/* For libFuzzer: decodes a safetensors, .npy or .npz file, or loads an index beside the shards in $SHARDS. */
#define READ                                                                                                 \
    "local path = bytes:find('^{') and os.getenv('SHARDS') .. '/index.json'\n"                               \
    "local file = path and assert(io.open(path, 'wb'))\n"                                                    \
    "assert(not file or file:write(bytes) and file:close())\n"                                               \
    "moth.map({ path and moth.load(path, { mmap = true }) or moth.decode(bytes) }, moth.clone)"

#include "scripted.h"
