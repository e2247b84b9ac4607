/* What building a nest shares with binding it. See planned_nest.h. */
#ifndef MOTH_NEST_BUILDER_H
#define MOTH_NEST_BUILDER_H

#include "planned_nest.h"

/* A leaf without a stream as one word, by which a change is noticed. */
uint64_t word_of_leaf(const moth_value *leaf);

/* Sets a site's place, from that of its parent among `all`. */
void site_find_place(nest_site *self, const nest_site *all, const tape *recorded);

#endif
