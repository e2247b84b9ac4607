/* Steps of loops.lua, each as one loop written by hand. Prints the seconds for a step, and then its note.
 * usage: loops particles|structs|stencil|gravity SIZE */
#include "best.h"

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { PERIOD = 48 /* gravity repeats after whole vectors, so that the loop is SIMD */ };

typedef struct particle {
    float x[3], v[3], mass;
    int32_t id;
} particle;

static const float GRAVITY[] = {0.5F, -9.8F, 0.25F}, DT = 0.01F, SOFTENING = 0.01F;

static long size;
static float *first, *second, *masses, periodic_gravity[PERIOD];
static particle *particles;

static void *zeros(long count, size_t bytes) {
    size_t total = ((size_t)count * bytes / 64 + 1) * 64;
    void *memory = aligned_alloc(64, total);
    if (!memory)
        abort();
    return memset(memory, 0, total);
}

/* Element `i`, from 0, of what loops.lua calls `scattered`. */
static float scattered(long i, double rate) {
    return (float)sin((double)(i + 1) * (double)(i + 1) * rate);
}

static double mean_square(const float *values, long count) {
    double total = 0;
    for (long i = 0; i < count; i++)
        total += (double)values[i] * values[i];
    return total / (double)count;
}

static inline void move(float *x, float *v, float gravity) {
    float speed = *v + (gravity - 0.1F * *v) * DT, place = *x + speed * DT;
    *x = place < 0 ? -place : place;
    *v = place < 0 ? -0.8F * speed : speed;
}

static void step_particles(void) {
    float *restrict x = first, *restrict v = second;
    long start = 0, count = 3 * size;
    for (; start + PERIOD <= count; start += PERIOD) {
        for (int i = 0; i < PERIOD; i++)
            move(&x[start + i], &v[start + i], periodic_gravity[i]);
    }
    for (; start < count; start++)
        move(&x[start], &v[start], GRAVITY[start % 3]);
}

static void step_structs(void) {
    for (particle *each = particles, *end = particles + size; each < end; each++) {
        for (int axis = 0; axis < 3; axis++)
            move(&each->x[axis], &each->v[axis], GRAVITY[axis]);
    }
}

static void step_stencil(void) {
    const float *restrict u = first;
    float *restrict out = second;
    const long n = size;
    for (long row = 1; row < n - 1; row++) {
        for (long i = row * n + 1; i < (row + 1) * n - 1; i++)
            out[i] = u[i] + 0.2F * (u[i - n] + u[i + n] + u[i - 1] + u[i + 1] - 4 * u[i]);
    }
}

/* The positions and the accelerations are stored axis by axis. */
static void step_gravity(void) {
    const long n = size;
    const float *x = first, *y = x + n, *z = y + n;
    for (long i = 0; i < n; i++) {
        float ax = 0, ay = 0, az = 0;
        for (long j = 0; j < n; j++) {
            float dx = x[j] - x[i], dy = y[j] - y[i], dz = z[j] - z[i];
            float inverse = 1 / sqrtf(dx * dx + dy * dy + dz * dz + SOFTENING);
            float pull = masses[j] * inverse * inverse * inverse;
            ax += dx * pull;
            ay += dy * pull;
            az += dz * pull;
        }
        second[i] = ax;
        second[n + i] = ay;
        second[2 * n + i] = az;
    }
}

/* Each of these sets its work up, takes the first step, and returns the note. */

static double start_particles(void) {
    first = zeros(3 * size, sizeof(float));
    second = zeros(3 * size, sizeof(float));
    for (long i = 0; i < 3 * size; i++) {
        first[i] = scattered(i, 0.7);
        second[i] = scattered(i, 0.3);
        periodic_gravity[i % PERIOD] = GRAVITY[i % 3];
    }
    step_particles();
    return mean_square(first, 3 * size) * mean_square(second, 3 * size);
}

static double start_structs(void) {
    particles = zeros(size, sizeof(particle));
    for (long i = 0; i < 3 * size; i++) {
        particles[i / 3].x[i % 3] = scattered(i, 0.7);
        particles[i / 3].v[i % 3] = scattered(i, 0.3);
    }
    step_structs();
    double of_x = 0, of_v = 0;
    for (long i = 0; i < size; i++) {
        of_x += mean_square(particles[i].x, 3) / (double)size;
        of_v += mean_square(particles[i].v, 3) / (double)size;
    }
    return of_x * of_v;
}

static double start_stencil(void) {
    first = zeros(size * size, sizeof(float));
    second = zeros(size * size, sizeof(float));
    for (long i = 0; i < size * size; i++)
        first[i] = scattered(i, 0.7);
    step_stencil();
    return mean_square(second, size * size);
}

static double start_gravity(void) {
    first = zeros(3 * size, sizeof(float));
    second = zeros(3 * size, sizeof(float));
    masses = zeros(size, sizeof(float));
    for (long i = 0; i < 3 * size; i++)
        first[i % 3 * size + i / 3] = scattered(i, 0.7);
    for (long i = 0; i < size; i++)
        masses[i] = (scattered(i, 0.3) + 2) / (float)size;
    step_gravity();
    return mean_square(second, 3 * size);
}

static const struct {
    const char *name;
    double (*start)(void);
    void (*step)(void);
} WORK[] = {{"particles", start_particles, step_particles},
            {"structs", start_structs, step_structs},
            {"stencil", start_stencil, step_stencil},
            {"gravity", start_gravity, step_gravity}};

int main(int count, char **words) {
    size = count == 3 ? strtol(words[2], NULL, 10) : 0;
    for (size_t i = 0; size > 0 && i < sizeof WORK / sizeof *WORK; i++) {
        if (strcmp(words[1], WORK[i].name) == 0) {
            double note = WORK[i].start();
            print_best(WORK[i].step);
            printf("%.4g\n", note);
            return 0;
        }
    }
    fputs("usage: loops particles|structs|stencil|gravity SIZE\n", stderr);
    return 2;
}
