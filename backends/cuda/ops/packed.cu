/* Each pointwise op's own kernel, for the type that the Makefile names by -DELEMENT. */
#include "pointwise.cuh"

#ifndef ELEMENT
#define ELEMENT float
#endif

template bool try_packed<ELEMENT>(const job &, const scalar_call &, moth_status *);
