/* Ctrl-C in the launcher: an error that a script can catch. */
#ifndef MOTH_INTERRUPT_H
#define MOTH_INTERRUPT_H

#include <lua.h>

/* Handles SIGINT for a state that has Moth open, unless the launcher was started with that signal ignored. */
void interrupt_start(lua_State *L);

/* A Lua function. It drops an interrupt that has not been raised yet. */
int interrupt_cancel(lua_State *L);

/* Gives SIGINT its default action back, before the state closes. */
void interrupt_stop(void);

/* Ends the process by SIGINT if an interrupt was raised, as only then does a shell stop the loop around it.
 */
void interrupt_pass_on(void);

#endif
