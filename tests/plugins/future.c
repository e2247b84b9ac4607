/* A library for a later version of the ABI. */
#include "moth.h"

MOTH_EXPORT const moth_library_entry moth_library_main = {MOTH_ABI + 1};
