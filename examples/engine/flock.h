/* A flock: an array of the engine's structs, and the Lua state that steers them in place. Any thread may step
 * it, one at a time. A function that fails gives false, and has printed why. */
#ifndef ENGINE_FLOCK_H
#define ENGINE_FLOCK_H

#include "memory.h"

#include <moth.h>

typedef struct bird {
    float position[2], velocity[2];
    int32_t id;
} bird;

typedef struct flock {
    account *memory;
    bird *birds;
    int count;
    float centre[2]; /* as of the last step */
    struct lua_State *L;
    moth_tensor *position, *velocity; /* over `birds` */
} flock;

/* flock_close must follow, also after a failure. */
bool flock_open(flock *self, account *memory, const char *script, uint64_t seed);
void flock_close(flock *self);

/* Adds birds, which moves the array. */
bool flock_grow(flock *self, int more);

bool flock_step(flock *self, const float target[2]);

#endif
