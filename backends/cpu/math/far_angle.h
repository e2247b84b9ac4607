/* Reduces a large angle by the digits of 2 / pi, as by Payne and Hanek. */
#ifndef MOTH_FAR_ANGLE_H
#define MOTH_FAR_ANGLE_H

/* Gives x less the nearest multiple of pi / 2, and the last two bits of that multiple. `x` is at least 1. */
double far_angle(double x, unsigned *quarters);

#endif
