/* For libFuzzer: decodes a file of torch.save, or an archive of such files. An odd length gets a filter. */
#define READ                                                                                                 \
    "local filter = #bytes % 2 == 1 and function(name) return #name % 3 > 0 end or nil\n"                    \
    "moth.map({ (moth.decode(bytes, { filter = filter })) }, moth.clone)"

#include "scripted.h"
