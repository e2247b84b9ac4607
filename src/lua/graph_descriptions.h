/* Converts between a graph and its description, a Lua table (lua/graph/native_graph.lua). Both functions
 * raise. */
#ifndef MOTH_GRAPH_DESCRIPTIONS_H
#define MOTH_GRAPH_DESCRIPTIONS_H

#include "bridge.h"
#include "graph/graph.h"

/* Builds and finishes a new graph. The stack has two values, of which the first is the description. It pushes
 * a table that lists the constants, and has whatever else the graph needs alive. */
void description_read(lua_State *L, bridge *self, moth_graph *graph);

void description_push(lua_State *L, bridge *self, const moth_graph *graph);

#endif
