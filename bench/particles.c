/* The particle step of compiled.lua, as one loop written by hand. */
#include "best.h"

#include <stdlib.h>

enum { COUNT = 100000 * 3, PERIOD = 48 /* gravity repeats after whole vectors, so that the loop is SIMD */ };

static float x[COUNT], v[COUNT], g[PERIOD];
static volatile float time_step = 0.01F;

static void step(void) {
    const float dt = time_step;
    for (int start = 0; start < COUNT; start += PERIOD) {
        for (int i = 0; i < PERIOD; i++) {
            float speed = v[start + i] + (g[i] - 0.1F * v[start + i]) * dt, place = x[start + i] + speed * dt;
            x[start + i] = place < 0 ? -place : place;
            v[start + i] = place < 0 ? -0.8F * speed : speed;
        }
    }
}

int main(void) {
    static const float gravity[] = {0.5F, -9.8F, 0.25F};
    for (int i = 0; i < COUNT; i++) {
        x[i] = (float)drand48();
        v[i] = (float)drand48();
        g[i % PERIOD] = gravity[i % 3];
    }
    print_best(step);
    return x[0] < 0;
}
